"""What a prediction gives away about its own quality. It is noted in passing, and no window waits for it."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.transforms import grid
from rankwise.segmentation.transforms.logits import Logits, Span

# So many of a network's convolutions, and of each one's channels, describe how a scan looks to it.
LAYERS, CHANNELS = 8, 16
MOST_SAMPLES = 28  # along each axis of a layer's output
# Under this, a probability is the background's hum, which grows with the field of view and not with the mistakes.
LEAST_PROBABILITY = 0.05

Traits = dict[str, list[float]]


@dataclass
class Evidence:
    """By class, of those that were found: `expected_dice`, an ensemble's `agreement`, and `centres` in millimetres.

    `appearance` has, for each network, the logarithm of some channels' deviations by layer.
    """

    expected_dice: dict[str, float]
    agreement: dict[str, float]
    centres: Traits
    appearance: list[Traits]
    doubtful_voxel: list[int]
    is_blank: bool


class Witness:
    """Follows one case: the networks' layers while `listening`, their `votes` in each window, and the final logits."""

    def __init__(self, labels: Labels, networks: Sequence[nn.Module]) -> None:
        self.labels, self.layers = labels, [_layers(network) for network in networks]
        self.sums: dict[Any, Tensor] = {}

    def _add(self, key: Any, values: Tensor) -> None:
        self.sums[key] = self.sums[key] + values if key in self.sums else values

    @contextmanager
    def listening(self, member: int) -> Iterator[None]:
        def note(name: str, thread: int, _layer: nn.Module, _inputs: Any, output: Tensor) -> None:
            if thread == threading.get_ident():  # another thread may be predicting another case
                steps = (slice(None, None, -(-side // MOST_SAMPLES)) for side in output.shape[2:])
                part = output.detach().as_subclass(Tensor)[(slice(None), slice(CHANNELS), *steps)].float().contiguous()
                means = [power.flatten(2).mean(2) for power in (part, part.square())]
                self._add((member, name), torch.stack([torch.ones_like(means[0]), *means]).sum(1))

        with ExitStack() as hooks:
            for name, layer in self.layers[member].items():
                hooks.enter_context(layer.register_forward_hook(partial(note, name, threading.get_ident())))
            yield

    def _masks(self, logits: Tensor) -> Tensor:
        return (logits > 0 if self.labels.paint else logits[1:] == logits.amax(0)).float()

    def vote(self, windows: Tensor) -> Tensor:
        """One member's masks, without the windows' rims, which count for next to nothing in the result."""
        inner: Any = (slice(side // 8, side - side // 8) for side in windows.shape[2:])
        return self._masks(windows.detach().as_subclass(Tensor)[(..., *inner)].movedim(1, 0))

    def count(self, votes: Tensor) -> None:
        """From the sum of all members' `vote`: how often two agree on a voxel, and how often they could."""
        pairs = [votes * (votes - 1), votes * (len(self.layers) - 1)]
        self._add("pairs", torch.stack([part.flatten(1).sum(1) for part in pairs]))

    def see(self, logits: Tensor, corner: Sequence[int], shape: Sequence[int]) -> None:
        """A block of the final logits, whose whole has `shape`."""
        chances = logits.sigmoid() if self.labels.paint else logits.softmax(0)[1:]
        chances, masks = torch.threshold_(chances, LEAST_PROBABILITY, 0.0), self._masks(logits)
        right, wrong = chances * masks, (chances - masks).abs_()
        rows = torch.stack([part.flatten(2).sum(2) for part in (right, wrong)])
        self._add("voxels", rows.double().sum(2))  # so that it does not matter where the blocks end
        both = torch.cat([masks, wrong.sum(0, keepdim=True)])
        flat = both.sum(1)
        for axis, profile in enumerate((both.flatten(2).sum(2), flat.sum(2), flat.sum(1))):
            margins = corner[axis], shape[axis] - corner[axis] - profile.shape[1]
            self._add(axis, nn.functional.pad(profile, margins))

    def evidence(self, image: Tensor, geometry: grid.Geometry) -> Evidence:
        sums = _on_host(self.sums)
        names = self.labels.output_names[0 if self.labels.paint else 1 :]
        profiles = [sums.get(axis, np.zeros((len(names) + 1, 1))) for axis in range(3)]
        found = {name: at for at, name in enumerate(names) if profiles[0][at].any()}
        spacing, expected, agreement, centres = grid.spacing(geometry, image.shape[1:])[1], {}, {}, {}
        for name, at in found.items():
            right, wrong = sums["voxels"][:, at]
            expected[name] = float(np.nan_to_num(2 * right / max(2 * right + wrong, 1e-9)))
            places = (np.average(np.arange(one.shape[1]), weights=one[at]) for one in profiles)
            centres[name] = [float(place * step) for place, step in zip(places, spacing, strict=True)]
            if "pairs" in sums and sums["pairs"][1, at] >= profiles[0][at].sum():  # else it lies in the rims
                agreement[name] = float(sums["pairs"][0, at] / sums["pairs"][1, at])
        appearance = [
            {name: _log_deviations(*sums[member, name]) for name in layers if (member, name) in sums}
            for member, layers in enumerate(self.layers)
        ]
        doubtful = [int(one[-1].argmax()) if one[-1].any() else one.shape[1] // 2 for one in profiles]
        is_blank = all(low == high for low, high in map(torch.aminmax, image))
        return Evidence(
            expected, agreement, centres, appearance, _stored(doubtful, image.shape[1:], geometry), is_blank
        )


class Witnessed(Logits):
    """Logits that show each row to a witness as it is first read."""

    def __init__(self, logits: Logits, witness: Witness) -> None:
        self.logits, self.witness = logits, witness
        self.shape, self.channels, self.most_rows = logits.shape, logits.channels, logits.most_rows

    def columns(self) -> tuple[int, int]:
        return self.logits.columns()

    def column(self, y: Span, z: Span) -> Callable[[int, int], Tensor]:
        inner, seen = self.logits.column(y, z), 0

        def read(start: int, stop: int) -> Tensor:
            nonlocal seen
            rows, first = inner(start, stop), max(seen, start)
            if first < stop:
                self.witness.see(rows.detach()[:, first - start :], (first, y[0], z[0]), self.shape)
                seen = stop
            return rows

        return read

    def on_host(self) -> Logits:
        for key in ("voxels", 0, 1, 2):  # the reader starts again
            self.witness.sums.pop(key, None)
        return Witnessed(self.logits.on_host(), self.witness)


def _on_host(sums: dict[Any, Tensor]) -> dict[Any, np.ndarray]:
    """With one copy from each device."""
    found: dict[Any, np.ndarray] = {}
    for device in {values.device for values in sums.values()}:
        own = {key: values for key, values in sums.items() if values.device == device}
        flat = torch.cat([values.flatten().double() for values in own.values()]).cpu().numpy()
        parts = np.split(flat, np.cumsum([values.numel() for values in own.values()])[:-1])
        found |= {key: part.reshape(own[key].shape) for key, part in zip(own, parts, strict=True)}
    return found


def _layers(network: nn.Module) -> dict[str, nn.Module]:
    """Evenly spread from the input to the output. Heads and shortcuts have kernels of one voxel."""
    kinds = nn.Conv2d, nn.Conv3d
    every = [pair for pair in network.named_modules() if isinstance(pair[1], kinds) and max(pair[1].kernel_size) > 1]
    return dict(every[round(place)] for place in np.linspace(0, len(every) - 1, min(LAYERS, len(every))))


def _log_deviations(count: np.ndarray, total: np.ndarray, squares: np.ndarray) -> list[float]:
    variances = np.nan_to_num(squares / count - (total / count) ** 2).clip(0)
    return list((np.log(variances + 1e-6) / 2).tolist())


def _stored(voxel: Sequence[int], shape: Sequence[int], geometry: grid.Geometry) -> list[int]:
    """From the network's grid to that of the case's file."""
    turned, stored = np.ones(4), grid.stored(geometry)
    for index, size, (axis, start, stop) in zip(voxel, shape, grid.extent(geometry), strict=True):
        turned[axis] = np.clip((start + (index + 0.5) * (stop - start) / size) // 1, 0, geometry["shape"][axis] - 1)
    place = np.linalg.solve(stored.affine, stored.oriented(geometry["orientation"]).affine @ turned)
    return [round(float(index)) for index in place[:3]]

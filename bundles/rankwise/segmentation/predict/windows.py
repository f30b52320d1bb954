"""Sliding-window prediction whose memory does not grow with voxels times classes.

MONAI's inferer holds the whole volume's logits: 59 GiB for 512 x 512 x 600 voxels and 100 classes. This one sweeps the
first axis and keeps only the rows that windows still add to. If even those are too many, it cuts the other two axes
into columns, and repeats the windows that straddle a cut. The result is the same either way.
"""

import itertools
import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from monai.inferers import Inferer
from torch.nn import functional as F

from rankwise.core.ranks import heartbeat
from rankwise.core.ranks.devices import send
from rankwise.errors import UserError
from rankwise.segmentation.networks.heads import heads_of
from rankwise.segmentation.plan.plan import Plan
from rankwise.segmentation.transforms.logits import Logits, Span

logger = logging.getLogger(__name__)

# A case that takes this long says how far it is.
LINE_SECONDS = 60.0

Forward = Callable[[torch.Tensor], torch.Tensor]
SLICES_AT_ONCE = 8  # one alone is too little work for a pass


def usual_batch_size(device: torch.device) -> int:
    return 1 if device.type == "cpu" else 2


def windows(size: int, patch: int, overlap: float, placement: str = "centred") -> dict[int, torch.Tensor]:
    """One axis's evenly spread windows: each one's start, and Gaussian weights that add up to 1 at every voxel."""
    is_nnunets = placement == "nnunet"
    if size <= patch:
        start = (size - patch + 1) // 2 if is_nnunets else (size - patch) // 2
        return {start: torch.ones(patch)}
    count = math.ceil((size - patch) / max(patch * (1 - overlap), 1)) + 1
    starts = np.round(np.linspace(0, size - patch, count)).astype(int).tolist()
    centre = patch // 2 if is_nnunets else (patch - 1) / 2
    bell = torch.exp(-0.5 * ((torch.arange(patch) - centre) / (patch / 8)) ** 2)
    total = torch.zeros(size)
    for start in starts:
        total[start : start + patch] += bell
    return {start: bell / total[start : start + patch] for start in starts}


@dataclass
class WindowLogits(Logits):
    """Logits that are computed as they are read. `device` is the network's and `stitch_device` that of the sums."""

    inferer: "SlidingWindow"
    image: torch.Tensor
    predictor: Forward
    channels: int
    device: torch.device
    stitch_device: torch.device

    def __post_init__(self) -> None:
        self.shape = self.image.shape[1:]
        sides = zip(self.shape, self.inferer.patch_size, strict=True)
        self.axes = [windows(size, patch, self.inferer.overlap, self.inferer.placement) for size, patch in sides]
        self.depth = min(self.shape[0], self.inferer.patch_size[0] + self.most_rows)
        self.done, self.shown = 0, time.monotonic()
        self.of_blank: dict[tuple[float, ...], torch.Tensor] = {}  # the last blank window's logits, by its values

    def on_host(self) -> Logits:
        logger.warning("A volume of %s does not fit on the device, so it is stitched on the host.", tuple(self.shape))
        return replace(self, stitch_device=torch.device("cpu"))

    def columns(self) -> tuple[int, int]:
        counts, sizes = [1, 1], list(self.shape[1:])
        most = self.inferer.stitch_memory_gb * 2**30 / (4 * self.channels * self.depth)
        while math.prod(sizes) > most and max(sizes) > 8:
            axis = int(np.argmax(sizes))
            counts[axis] += 1
            sizes[axis] = math.ceil(self.shape[1 + axis] / counts[axis])
        return counts[0], counts[1]

    def column(self, y: Span, z: Span) -> Callable[[int, int], torch.Tensor]:
        patch = self.inferer.patch_size
        ring = torch.zeros((self.channels, self.depth, y[1] - y[0], z[1] - z[0]), device=self.stitch_device)
        image = send(self.image, self.stitch_device)
        weights = [{start: send(bell, ring.device) for start, bell in axis.items()} for axis in self.axes]
        ys, zs = ([s for s in self.axes[a] if lo - patch[a] < s < hi] for a, (lo, hi) in ((1, y), (2, z)))
        waiting, touched = list(self.axes[0]), 0

        def read(start: int, stop: int) -> torch.Tensor:
            nonlocal touched
            while waiting and waiting[0] < stop:
                x = waiting.pop(0)
                end = min(x + patch[0], self.shape[0])
                for rows in self._rows(ring, touched, end):
                    rows.zero_()
                touched, corners = end, list(itertools.product([x], ys, zs))
                while corners:
                    for output in self._next(image, corners):
                        self._add(ring, output, corners.pop(0), [(0, self.shape[0]), y, z], weights)
                        self._advance()
                    del output  # it would split the memory that the next window needs
                    heartbeat.safe_point()
            first_rows, wrapped = self._rows(ring, start, stop)
            return torch.cat([first_rows, wrapped], dim=1) if wrapped.numel() else first_rows

        return read

    def _advance(self) -> None:
        self.done += 1
        if time.monotonic() - self.shown > LINE_SECONDS:
            self.shown, least = time.monotonic(), math.prod(map(len, self.axes))
            logger.info("This case: %d of about %d windows", self.done, max(least, self.done))

    def _blank(self, corner: Sequence[int]) -> tuple[float, ...]:
        """Each channel's value in a window that holds nothing else, as in padding. Asking a GPU would stall it."""
        if not self.image.is_cpu:
            return ()
        part = self._part(self.image, corner)
        first = part[:, :1, :1, :1]
        is_blank = all((values == first).all() for values in (part[:, ::8, ::8, ::8], part))
        return tuple(first.flatten().tolist()) if is_blank else ()

    def _next(self, image: torch.Tensor, corners: Sequence[Sequence[int]]) -> torch.Tensor:
        if (values := self._blank(corners[0])) in self.of_blank:
            return self.of_blank[values]
        logits = self._predict(image, corners)
        if values:
            self.of_blank = {values: logits[:1]}
        return logits

    def _predict(self, image: torch.Tensor, corners: Sequence[Sequence[int]]) -> torch.Tensor:
        """The logits of the first few windows: as many as the inferer's batch, or as fit."""

        def attempt() -> torch.Tensor:
            return self.predictor(torch.stack([self._window(image, corner) for corner in corners[:count]]))

        count = wanted = min(self.inferer.batch_size or usual_batch_size(self.device), len(corners))
        logits = None
        while logits is None and count > 1:
            with suppress(torch.OutOfMemoryError):
                logits = attempt()
            count = count // 2 if logits is None else count
        if count < wanted:
            logger.warning("%d windows at once do not fit on the device. Going on with %d.", wanted, count)
            self.inferer.batch_size = count
        logits = attempt() if logits is None else logits
        if list(logits.shape) != (expected := [count, self.channels, *self.inferer.patch_size]):
            raise UserError(f"The network returns the shape {list(logits.shape)}, not {expected}. Check network_def.")
        return logits

    def _rows(self, ring: torch.Tensor, start: int, stop: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Views of a run of rows: those up to the ring's end, and those that wrap around."""
        first = start % self.depth
        last = first + stop - start
        return ring[:, first:last], ring[:, : max(last - self.depth, 0)]

    def _part(self, image: torch.Tensor, corner: Sequence[int]) -> torch.Tensor:
        sides = zip(corner, self.inferer.patch_size, strict=True)
        return image[(slice(None), *(slice(max(start, 0), start + size) for start, size in sides))]

    def _window(self, image: torch.Tensor, corner: Sequence[int]) -> torch.Tensor:
        sides = list(zip(corner, self.inferer.patch_size, self.shape, strict=True))
        margins = [m for start, size, end in reversed(sides) for m in (max(-start, 0), max(start + size - end, 0))]
        return F.pad(send(self._part(image, corner), self.device).float(), margins)

    def _add(
        self,
        ring: torch.Tensor,
        output: torch.Tensor,
        corner: Sequence[int],
        spans: Sequence[Span],
        axes: Sequence[dict[int, torch.Tensor]],
    ) -> None:
        kept = [
            slice(max(low - start, 0), min(high - start, size))
            for start, size, (low, high) in zip(corner, self.inferer.patch_size, spans, strict=True)
        ]
        x, y, z = (axis[start][part] for axis, start, part in zip(axes, corner, kept, strict=True))
        weights, output = x[:, None, None] * y[:, None] * z, output[(slice(None), *kept)].to(ring.device)
        row, top, left = (start + part.start - low for start, part, (low, _) in zip(corner, kept, spans, strict=True))
        first_rows, wrapped = self._rows(ring[:, :, top : top + len(y), left : left + len(z)], row, row + len(x))
        cut = first_rows.shape[1]
        first_rows.addcmul_(output[:, :cut], weights[:cut])
        wrapped.addcmul_(output[:, cut:], weights[cut:])


class SlidingWindow(Inferer):
    """nnU-Net's sliding window: evenly spread patches, blended with Gaussian weights.

    Args:
        channels: the network's outputs.
        batch_size: windows per forward pass, or None to suit the device. It halves when the device's memory runs out.
        stitch_memory_gb: the most that the running sums may take. Less means more windows are repeated.
        placement: `nnunet` has the weights' peak on voxel `patch // 2`, and pads a small image more at its far end.
    """

    def __init__(
        self,
        patch_size: Sequence[int],
        channels: int,
        overlap: float = 0.5,
        batch_size: int | None = 1,
        stitch_memory_gb: float = 3.0,
        placement: str = "centred",
    ) -> None:
        self.placement = placement
        self.patch_size = list(patch_size)
        self.channels = channels
        self.overlap = overlap
        self.batch_size = batch_size
        self.stitch_memory_gb = stitch_memory_gb

    @classmethod
    def from_plan(cls, plan: Plan, **changes: Any) -> "SlidingWindow":
        changes = {"placement": plan.window_placement, **changes}
        batch = SLICES_AT_ONCE if 1 in plan.patch_size else None
        return cls(**{"patch_size": plan.patch_size, "channels": plan.out_channels, "batch_size": batch, **changes})

    def lazily(self, image: torch.Tensor, predictor: Forward, device: torch.device) -> Logits:
        """The logits of a (C, x, y, z) image that may stay on the host."""
        return WindowLogits(self, image, predictor, self.channels, device, device)

    def __call__(self, inputs: torch.Tensor, network: Callable, *args: object, **kwargs: object) -> torch.Tensor:
        """All the logits of a batch at once, as other MONAI inferers give them."""

        def predict(batch: torch.Tensor) -> torch.Tensor:
            return heads_of(network, network(batch, *args, **kwargs), final_only=True)[0]

        images = torch.as_tensor(inputs).as_subclass(torch.Tensor)
        return torch.stack([self.lazily(image, predict, image.device).whole() for image in images])

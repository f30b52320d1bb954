"""The device stage: nnU-Net's intensity augmentation, on a float `image`, wherever that lies.

MONAI's counterparts draw other values (one for all channels, or not evenly about 1), make noise on the host, and wrap
every sample in a `MetaTensor` even when they do not fire. These may work in place.

`alter` works on `x`, some channels along its first axis. A CPU takes one at a time, which stays in its cache, with
Python numbers as amounts. A device takes all that were chosen in a batch at once, with a tensor for each amount.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.transforms import Randomizable
from torch import Tensor
from torch.nn import functional as F

from rankwise.core.ranks.devices import send
from rankwise.errors import UserError
from rankwise.segmentation.data.labels import IGNORED, Labels
from rankwise.segmentation.transforms.batched import Batched, Slot, run
from rankwise.segmentation.transforms.sample import Sample

Chosen = Mapping[tuple[int, int], Sequence[float]]  # amounts, by sample and channel


class _Channels(Batched):
    def batch(self, batch: Sample, slots: Sequence[Slot]) -> Sample:
        image = batch["image"]
        chosen = self.choose(image.shape[1:], slots)
        if image.is_cpu and len(image) == 1:
            self.change_each(image, chosen)
        elif len(chosen) == image.shape[:2].numel() and image.is_contiguous():
            self.change_all(image.flatten(0, 1), list(chosen.values()))
        elif chosen:
            places = tuple(send(torch.tensor(list(chosen)), image.device).T)
            self.change_all(x := image[places], list(chosen.values()))
            image[places] = x
        return batch

    def choose(self, shape: Sequence[int], slots: Sequence[Slot]) -> Chosen:
        return {(sample, channel): () for sample in range(len(slots)) for channel in range(shape[0])}

    def change_each(self, image: Tensor, chosen: Chosen) -> None:
        for (sample, channel), amounts in chosen.items():
            self.alter(image[sample, channel : channel + 1], *amounts)

    def change_all(self, x: Tensor, amounts: Sequence[Sequence[float]]) -> None:
        columns = send(torch.tensor(amounts, dtype=x.dtype), x.device).T if amounts[0] else ()
        self.alter(x, *(_per_channel(column, x) for column in columns))

    def alter(self, x: Tensor, *amounts: Any) -> None:
        raise NotImplementedError


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.ndim - 1))


def _flat(x: Tensor) -> Tensor:
    """A single channel becomes a vector, for which a CPU has faster reductions."""
    return x.flatten(1).squeeze(0)


def _range(x: Tensor) -> list[Tensor]:
    return [_per_channel(end, x) for end in (x.aminmax() if len(x) == 1 else x.flatten(1).aminmax(dim=1))]


def _mean(x: Tensor) -> Tensor:
    return x.mean(tuple(range(1, x.ndim)), keepdim=True)


def _mean_and_deviation(x: Tensor, count: Tensor | int) -> tuple[Tensor, Tensor]:
    """Of `count` values among zeros. On a CPU `torch.std` is many times slower, and these are normalised already."""
    flat = _flat(x)
    mean = flat.sum(-1) / count
    deviation = (torch.linalg.vecdot(flat, flat) / count - mean.square()).clamp_min(1e-14).sqrt()
    return _per_channel(mean, x), _per_channel(deviation, x)


def _nonzero(values: Tensor) -> Tensor:
    """A mask in the values' own type. On a CPU, making and applying one of booleans is several times slower."""
    return torch.ne(values, 0, out=torch.empty_like(values))


class _RandChannels(Randomizable, _Channels):
    """With probability `prob`, changes each channel with probability `channel_prob`, by an amount from `range`."""

    shares_amount = False  # among a sample's channels

    def __init__(self, prob: float, range: Sequence[float], channel_prob: float = 1.0) -> None:
        self.prob = prob
        self.low, self.high = range
        self.channel_prob = channel_prob

    def choose(self, shape: Sequence[int], slots: Sequence[Slot]) -> Chosen:
        chosen = {}
        for sample, slot in enumerate(slots):
            if slot.R.random() < self.prob:
                shared = [slot.R.uniform(self.low, self.high)] if self.shares_amount else []
                for channel in range(shape[0]):
                    if slot.R.random() < self.channel_prob:
                        chosen[sample, channel] = self.amounts(slot.R, len(shape) - 1, *shared)
        return chosen

    def amounts(self, state: np.random.RandomState, axes: int, *shared: float) -> Sequence[float]:
        """A channel's amounts. By default one, below and above 1 with equal chance."""
        below = self.low < 1 and (state.random() < 0.5 or self.high <= 1)
        return [state.uniform(self.low, min(self.high, 1)) if below else state.uniform(max(self.low, 1), self.high)]


class RandNoised(_RandChannels):
    """Adds Gaussian noise. `range` is that of its deviation, which nnU-Net's code calls a variance."""

    shares_amount = True

    def batch(self, batch: Sample, slots: Sequence[Slot]) -> Sample:
        # Never at once: a generator fills one tensor, and a channel's noise must not depend on its batch.
        self.change_each(batch["image"], self.choose(batch["image"].shape[1:], slots))
        return batch

    def amounts(self, state: np.random.RandomState, axes: int, *shared: float) -> Sequence[float]:
        return [*shared, state.randint(2**31)]

    def alter(self, x: Tensor, *amounts: Any) -> None:
        deviation, seed = amounts
        generator = torch.Generator("cpu" if x.is_meta else x.device).manual_seed(int(seed))
        x.add_(torch.randn(x.shape, generator=generator, device=x.device), alpha=deviation)


class _RandFilter(_RandChannels):
    """A linear filter along each axis in turn. In a batch each is a matrix: what `alter` does to the identity."""

    def change_all(self, x: Tensor, amounts: Sequence[Sequence[float]]) -> None:
        filtered = x
        for axis, size in enumerate(x.shape[1:], start=1):
            matrices = torch.eye(size, dtype=x.dtype).repeat(len(x), 1, 1)
            for matrix, own in zip(matrices, amounts, strict=True):
                self.alter(matrix.view([size if side in (0, axis) else 1 for side in range(x.ndim)]), *own)
            # The filtered axis goes last, so that after all of them the order is as before.
            filtered = filtered.reshape(len(x), size, -1).mT @ send(matrices, x.device)
        x.copy_(filtered.view(x.shape))


class RandBlurd(_RandFilter):
    """Gaussian blur, with a sigma for each axis."""

    def amounts(self, state: np.random.RandomState, axes: int, *shared: float) -> Sequence[float]:
        return [state.uniform(self.low, self.high) for _ in range(axes)]

    def alter(self, x: Tensor, *amounts: Any) -> None:
        for axis, (size, sigma) in enumerate(zip(x.shape[1:], amounts, strict=True), start=1):
            radius = math.ceil(3 * sigma)
            weights = [math.exp(-0.5 * (offset / sigma) ** 2) for offset in range(-radius, radius + 1)]
            edges = [[x.narrow(axis, end, 1)] * radius for end in (0, size - 1)]
            padded = torch.cat([*edges[0], x, *edges[1]], axis)
            torch.mul(padded.narrow(axis, 0, size), weights[0] / sum(weights), out=x)
            for offset, weight in enumerate(weights[1:], start=1):
                x.add_(padded.narrow(axis, offset, size), alpha=weight / sum(weights))


class RandLowResolutiond(_RandFilter):
    """Shrinks by nearest neighbour and grows back linearly, except along `thick_axis`."""

    def __init__(self, prob: float, range: Sequence[float], channel_prob: float, thick_axis: int | None = None) -> None:
        super().__init__(prob, range, channel_prob)
        self.thick_axis = thick_axis

    def amounts(self, state: np.random.RandomState, axes: int, *shared: float) -> Sequence[float]:
        return [state.uniform(self.low, self.high)]

    def alter(self, x: Tensor, *amounts: Any) -> None:
        small = [n if axis == self.thick_axis else max(1, round(n * amounts[0])) for axis, n in enumerate(x.shape[1:])]
        coarse = F.interpolate(x[None], small, mode="nearest-exact")
        x.copy_(F.interpolate(coarse, x.shape[1:], mode="trilinear")[0])


class RandBrightnessd(_RandChannels):
    def alter(self, x: Tensor, *amounts: Any) -> None:
        x.mul_(*amounts)


class RandShiftd(_RandChannels):
    """Adds one offset to all channels."""

    shares_amount = True

    def amounts(self, state: np.random.RandomState, axes: int, *shared: float) -> Sequence[float]:
        return shared

    def alter(self, x: Tensor, *amounts: Any) -> None:
        x.add_(*amounts)


class RandScaled(RandShiftd):
    """Multiplies all channels by 1 plus one offset."""

    def alter(self, x: Tensor, *amounts: Any) -> None:
        x.mul_(1 + amounts[0])


class RandBlobd(_RandChannels):
    """Adds a large, soft blob whose height is from `range`, as a full stomach or a coil's glare would.

    Instance norm cancels a change to the whole image, but such a blob dims all else. `radii` are shares of the patch.
    """

    def __init__(self, prob: float, range: Sequence[float], radii: Sequence[float] = (0.1, 0.3)) -> None:
        super().__init__(prob, range)
        self.smallest, self.largest = radii

    def amounts(self, state: np.random.RandomState, axes: int, *shared: float) -> Sequence[float]:
        height, centre = state.uniform(self.low, self.high), state.random(axes)
        return [height, *centre, *state.uniform(self.smallest, self.largest, axes)]

    def alter(self, x: Tensor, *amounts: Any) -> None:
        blob, axes = amounts[0], x.ndim - 1
        for axis, size in enumerate(x.shape[1:], start=1):
            places = ((torch.arange(size, device=x.device) + 0.5) / size).view(-1, *[1] * (axes - axis))
            blob = blob * torch.exp(-(((places - amounts[axis]) / amounts[axes + axis]) ** 4).clamp_max(20))
        x.add_(blob)


class RandContrastd(_RandChannels):
    """Stretches about the mean, within the channel's range."""

    def alter(self, x: Tensor, *amounts: Any) -> None:
        (low, high), mean = _range(x), _mean(x)
        x.sub_(mean).mul_(*amounts).add_(mean).clamp_(low, high)


class RandGammad(_RandChannels):
    """A power law over the channel's range, of the inverted image if asked. Mean and deviation are kept."""

    def __init__(self, prob: float, range: Sequence[float], invert: bool = False) -> None:
        super().__init__(prob, range)
        self.invert = invert

    def alter(self, x: Tensor, *amounts: Any) -> None:
        sign, count = -1 if self.invert else 1, x.shape[1:].numel()
        mean, deviation = _mean_and_deviation(x, count)
        low, high = _range(x)
        x.sub_(high if self.invert else low).mul_(sign / (high - low).clamp_min(1e-7))
        x.clamp_min_(1e-20).log_().mul_(*amounts).exp_()
        x.sub_(_mean(x))
        x.mul_(sign * deviation / _mean_and_deviation(x, count)[1]).add_(mean)


class NormalizePatchd(_Channels):
    """Standardises each channel's non-zero voxels within the patch, as the published BraTS recipe does."""

    def alter(self, x: Tensor, *amounts: Any) -> None:
        inside = _nonzero(x)
        mean, deviation = _mean_and_deviation(x, inside.sum(tuple(range(1, x.ndim))).clamp_min(1))
        scale = 1 / deviation.masked_fill(deviation <= 1e-3, 1)
        torch.addcmul(inside.mul_(-mean * scale), x, scale, out=x)


class KeepZerosd(Randomizable, Batched):
    """Runs `transforms`, and then puts back the zeros outside the body in `channels`."""

    def __init__(self, transforms: Sequence[Any], channels: Sequence[int]) -> None:
        self.transforms = transforms
        self.channels = channels

    def batch(self, batch: Sample, slots: Sequence[Slot]) -> Sample:
        inside = [_nonzero(batch["image"][:, index]) for index in self.channels]
        batch = run(self.transforms, batch, slots)
        for index, mask in zip(self.channels, inside, strict=True):
            batch["image"][:, index].mul_(mask)
        return batch


class LabelsToRegionsd(Batched):
    """Turns labels into a mask for each class where classes overlap, and otherwise does nothing.

    A label is one channel of indices, or a channel for each label value, whose shares add up in a region. One that
    already has a channel for each region is left alone.
    """

    def __init__(self, labels: Labels) -> None:
        self.regions = labels.class_indices if labels.paint else []
        self.values = len(labels.values)
        self.ignore = labels.ignore is not None

    def batch(self, batch: Sample, slots: Sequence[Slot]) -> Sample:
        if not self.regions:
            return batch
        label = batch["label"]
        channels = label.shape[1]
        if channels > 1 and (channels == self.values) == (channels == len(self.regions)):
            raise UserError(
                f"The label has {channels} channels, for {self.values} values in {len(self.regions)} regions, so their "
                "meaning is unclear. Give it one for each region, and take LabelsToRegionsd out of device_transforms."
            )
        if 1 < channels == len(self.regions):
            return batch
        regions, hits = label.new_zeros((len(label), len(self.regions), *label.shape[2:])), torch.empty_like(label)
        for mask, members in zip(regions.split(1, dim=1), self.regions, strict=True):
            for index in members:  # `eq` is vectorised only if the result has the label's type
                mask += torch.eq(label, index, out=hits) if channels == 1 else label[:, index : index + 1]
        if channels == 1 and label.is_floating_point():
            between = label.frac() != 0
            if label.is_cpu and between.any():
                raise UserError("The label's indices are not whole numbers. Interpolate it with mode nearest.")
            regions.masked_fill_(between, torch.nan)  # asking a device would be a wait, so there the loss stops the run
        if channels == 1 and self.ignore:
            regions.masked_fill_(label == IGNORED, IGNORED)
        return {**batch, "label": regions}

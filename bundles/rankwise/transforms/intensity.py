"""The device stage: nnU-Net's intensity augmentation, on one sample's float `image`, wherever that lies.

MONAI's counterparts draw other values (one for all channels, or not evenly about 1), make noise on the host, and wrap
every sample in a `MetaTensor` even when they do not fire. These may work in place.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from monai.transforms import Randomizable, Transform
from torch.nn import functional as F

from rankwise.datalist.labels import IGNORED, Labels


class _RandChannels(Randomizable, Transform):
    """With probability `prob`, changes each channel with probability `channel_prob`, by an amount from `range`."""

    def __init__(self, prob: float, range: Sequence[float], channel_prob: float = 1.0) -> None:
        self.prob = prob
        self.low, self.high = range
        self.channel_prob = channel_prob

    def __call__(self, data: Mapping[str, Any]) -> Mapping[str, Any]:
        if self.R.random() < self.prob:
            self.begin()
            for channel in data["image"]:
                if self.R.random() < self.channel_prob:
                    self.change(channel)
        return data

    def begin(self) -> None:
        """Draw what the channels share."""

    def change(self, channel: torch.Tensor) -> None:
        raise NotImplementedError

    def draw(self) -> float:
        return float(self.R.uniform(self.low, self.high))

    def draw_about_one(self) -> float:
        """Below and above 1 with equal chance."""
        below = self.low < 1 and (self.R.random() < 0.5 or self.high <= 1)
        return float(
            self.R.uniform(self.low, min(self.high, 1)) if below else self.R.uniform(max(self.low, 1), self.high)
        )


class RandNoised(_RandChannels):
    """Adds Gaussian noise. `range` is that of its deviation, which nnU-Net's code calls a variance."""

    def begin(self) -> None:
        self.deviation = self.draw()

    def change(self, channel: torch.Tensor) -> None:
        generator = torch.Generator(channel.device).manual_seed(int(self.R.randint(2**31)))
        channel.add_(torch.randn(channel.shape, generator=generator, device=channel.device), alpha=self.deviation)


class RandBlurd(_RandChannels):
    """Gaussian blur, with a sigma for each axis."""

    def change(self, channel: torch.Tensor) -> None:
        for axis, size in enumerate(channel.shape):
            sigma = self.draw()
            radius = math.ceil(3 * sigma)
            weights = [math.exp(-0.5 * (offset / sigma) ** 2) for offset in range(-radius, radius + 1)]
            edges = [[channel.narrow(axis, end, 1)] * radius for end in (0, size - 1)]
            padded = torch.cat([*edges[0], channel, *edges[1]], axis)
            torch.mul(padded.narrow(axis, 0, size), weights[0] / sum(weights), out=channel)
            for offset, weight in enumerate(weights[1:], start=1):
                channel.add_(padded.narrow(axis, offset, size), alpha=weight / sum(weights))


class RandBrightnessd(_RandChannels):
    def change(self, channel: torch.Tensor) -> None:
        channel.mul_(self.draw_about_one())


class RandShiftd(_RandChannels):
    """Adds one offset to all channels."""

    def begin(self) -> None:
        self.offset = self.draw()

    def change(self, channel: torch.Tensor) -> None:
        channel.add_(self.offset)


class RandScaled(RandShiftd):
    """Multiplies all channels by 1 plus one offset."""

    def change(self, channel: torch.Tensor) -> None:
        channel.mul_(1 + self.offset)


class RandContrastd(_RandChannels):
    """Stretches about the mean, within the channel's range."""

    def change(self, channel: torch.Tensor) -> None:
        (low, high), mean = channel.aminmax(), channel.mean()
        channel.sub_(mean).mul_(self.draw_about_one()).add_(mean).clamp_(low, high)


class RandLowResolutiond(_RandChannels):
    """Shrinks by nearest neighbour and grows back linearly, except along `thick_axis`."""

    def __init__(self, prob: float, range: Sequence[float], channel_prob: float, thick_axis: int | None = None) -> None:
        super().__init__(prob, range, channel_prob)
        self.thick_axis = thick_axis

    def change(self, channel: torch.Tensor) -> None:
        scale = self.draw()
        small = [n if axis == self.thick_axis else max(1, round(n * scale)) for axis, n in enumerate(channel.shape)]
        coarse = F.interpolate(channel[None, None], small, mode="nearest-exact")
        channel.copy_(F.interpolate(coarse, channel.shape, mode="trilinear")[0, 0])


def _mean_and_deviation(values: torch.Tensor, count: torch.Tensor | int) -> tuple[torch.Tensor, torch.Tensor]:
    """Of `count` values among zeros. On a CPU `torch.std` is many times slower, and these are normalised already."""
    flat = values.flatten()
    mean = flat.sum() / count
    return mean, (flat.dot(flat) / count - mean.square()).clamp_min(1e-14).sqrt()


def _nonzero(values: torch.Tensor) -> torch.Tensor:
    """A mask in the values' own type. On a CPU, making and applying one of booleans is several times slower."""
    return torch.ne(values, 0, out=torch.empty_like(values))


class RandGammad(_RandChannels):
    """A power law over the channel's range, of the inverted image if asked. Mean and deviation are kept."""

    def __init__(self, prob: float, range: Sequence[float], invert: bool = False) -> None:
        super().__init__(prob, range)
        self.invert = invert

    def change(self, channel: torch.Tensor) -> None:
        sign = -1 if self.invert else 1
        mean, deviation = _mean_and_deviation(channel, channel.numel())
        low, high = channel.aminmax()
        channel.sub_(high if self.invert else low).mul_(sign / (high - low).clamp_min(1e-7))
        channel.clamp_min_(1e-20).log_().mul_(self.draw_about_one()).exp_()
        channel.sub_(channel.mean())
        channel.mul_(sign * deviation / _mean_and_deviation(channel, channel.numel())[1]).add_(mean)


class NormalizePatchd(Transform):
    """Standardises each channel's non-zero voxels within the patch, as the published BraTS recipe does."""

    def __call__(self, data: Mapping[str, Any]) -> Mapping[str, Any]:
        for channel in data["image"]:
            inside = _nonzero(channel)
            mean, deviation = _mean_and_deviation(channel, inside.sum().clamp_min(1))
            scale = 1 / torch.where(deviation > 1e-3, deviation, 1)
            torch.addcmul(inside.mul_(-mean * scale), channel, scale, out=channel)
        return data


class KeepZerosd(Randomizable, Transform):
    """Runs `transforms`, and then puts back the zeros outside the body in `channels`."""

    def __init__(self, transforms: Sequence[Any], channels: Sequence[int]) -> None:
        self.transforms = transforms
        self.channels = channels

    def __call__(self, data: Mapping[str, Any]) -> Mapping[str, Any]:
        inside = [_nonzero(data["image"][index]) for index in self.channels]
        for transform in self.transforms:
            if isinstance(transform, Randomizable):
                transform.set_random_state(state=self.R)
            data = transform(data)
        for index, mask in zip(self.channels, inside, strict=True):
            data["image"][index].mul_(mask)
        return data


class LabelsToRegionsd(Transform):
    """Turns label indices into a mask for each class where classes overlap, and otherwise does nothing."""

    def __init__(self, labels: Labels) -> None:
        self.regions = labels.class_indices if labels.paint else []
        self.ignore = labels.ignore is not None

    def __call__(self, data: Mapping[str, Any]) -> Mapping[str, Any]:
        if not self.regions:
            return data
        label = data["label"][0]
        regions, hits = label.new_zeros((len(self.regions), *label.shape)), torch.empty_like(label)
        for mask, members in zip(regions, self.regions, strict=True):
            for member in members:
                mask += torch.eq(label, member, out=hits)  # vectorised only if the result has the label's type
        return {**data, "label": regions.masked_fill_(label == IGNORED, IGNORED) if self.ignore else regions}

"""nnU-Net's U-Net, with a plain or a residual encoder, in 3D or slice by slice."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from rankwise.errors import UserError

SLOPE = 0.01


class NnUNet(nn.Module):
    """Computes what nnU-Net's `PlainConvUNet` and `ResidualEncoderUNet` do, and names its tensors as they do.

    Its state dict is theirs without the second names of tensors (`decoder.encoder.` and `all_modules.`), and without
    the heads that are not built. MONAI's DynUNet cannot stand in: it decodes with the kernels of the next deeper stage.

    Args:
        kernel_size, strides: three numbers for each stage of the encoder.
        filters: each stage's width. This and the next two may list more stages than there are.
        blocks: each encoder stage's convolutions, or its residual blocks; one number serves all.
        decoder_convs: each decoder stage's convolutions, the deepest first; one number serves all.
        heads: the outputs in training, from fine to coarse. Otherwise, and with one head, it returns a bare tensor.
        conv_bias: of convolutions that a norm follows. It changes no output, but nnU-Net's weights have it.
        slice_axis: makes it a 2D network that sees each slice across this axis alone. Kernels and strides are 1 there.
    """

    final_output = 0

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sequence[Sequence[int]],
        strides: Sequence[Sequence[int]],
        filters: Sequence[int],
        blocks: int | Sequence[int] = 2,
        decoder_convs: int | Sequence[int] = 2,
        residual: bool = False,
        heads: int = 1,
        conv_bias: bool = True,
        slice_axis: int | None = None,
    ) -> None:
        super().__init__()
        stages = len(strides)
        if stages < 2 or np.shape(strides) != (stages, 3) or np.shape(kernel_size) != (stages, 3):
            raise ValueError("kernel_size and strides need three numbers for each of at least two stages.")
        if not 1 <= heads < stages:
            raise ValueError(f"heads is {heads}, but {stages} stages can have from 1 to {stages - 1}.")
        if slice_axis is not None and any(sides[slice_axis] != 1 for sides in (*kernel_size, *strides)):
            raise ValueError(f"kernel_size and strides must be 1 along slice_axis {slice_axis}.")
        self.kernel_size = [list(kernel) for kernel in kernel_size]
        self.strides = [list(stride) for stride in strides]
        self.filters = _for_stages("filters", filters, stages)
        self.slice_axis = slice_axis
        shape = self.kernel_size, self.strides, self.filters
        self.encoder = _Encoder(in_channels, *shape, _for_stages("blocks", blocks, stages), residual, conv_bias)
        convs = _for_stages("decoder_convs", decoder_convs, stages - 1)
        self.decoder = _Decoder(out_channels, *shape, convs, heads, conv_bias)
        for layer in self.modules():
            if isinstance(layer, nn.Conv3d | nn.ConvTranspose3d):
                nn.init.kaiming_normal_(layer.weight, a=SLOPE)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def check_patch_size(self, patch: Sequence[int]) -> None:
        """Raise a `UserError` that offers a size, unless the network can take `patch`."""
        check_multiples(patch, np.prod(self.strides, axis=0), self.slice_axis)

    def forward(self, x: Tensor) -> Tensor | list[Tensor]:
        axis, samples = self.slice_axis, x.shape[0]
        if axis is not None:  # as samples of their own, so that no norm pools them
            x = x.movedim(axis + 2, 1).flatten(0, 1).unsqueeze(axis + 2)
        logits = self.decoder(self.encoder(x))
        if axis is not None:
            stacks = [head.squeeze(axis + 2).unflatten(0, (samples, -1)) for head in logits]
            logits = [stack.movedim(1, axis + 2).contiguous() for stack in stacks]
        if len(logits) == 1:
            return logits[0]
        return logits


def check_multiples(patch: Sequence[int], divisors: np.ndarray, slice_axis: int | None = None) -> None:
    """Every side must survive a U-Net's halvings, and its norms need two voxels at the bottom."""
    pooled = np.arange(3) != slice_axis
    if (patch % divisors).any() or (patch // divisors)[pooled].prod() < 2:
        fitting = np.maximum(-(-np.array(patch) // divisors), np.where(pooled, 2, 1)) * divisors
        raise UserError(
            f"patch_size {list(patch)} does not suit the network, whose strides need multiples of "
            f"{divisors.tolist()} with more than one voxel left. Use {','.join(map(str, fitting))}."
        )


def _for_stages(name: str, values: int | Sequence[int], stages: int) -> list[int]:
    chosen = [values] * stages if isinstance(values, int) else list(values[:stages])
    if len(chosen) < stages or min(chosen) < 1:
        raise ValueError(f"{name} is {values}, but needs a positive number for each of {stages} stages.")
    return chosen


def _named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def _normed(inputs: int, outputs: int, kernel: Sequence[int], stride: Sequence[int], bias: bool) -> nn.Sequential:
    x, y, z = kernel
    conv = nn.Conv3d(inputs, outputs, (x, y, z), _triple(stride), (x // 2, y // 2, z // 2), bias=bias)
    return _named(conv=conv, norm=nn.InstanceNorm3d(outputs, affine=True))


def _activated(inputs: int, outputs: int, kernel: Sequence[int], stride: Sequence[int], bias: bool) -> nn.Sequential:
    layers = _normed(inputs, outputs, kernel, stride, bias)
    layers.add_module("nonlin", nn.LeakyReLU(SLOPE, inplace=True))
    return layers


def _triple(sides: Sequence[int]) -> tuple[int, int, int]:
    return sides[0], sides[1], sides[2]


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: Sequence[int], stride: Sequence[int], bias: bool) -> None:
        super().__init__()
        self.conv1 = _activated(inputs, outputs, kernel, stride, bias)
        self.conv2 = _normed(outputs, outputs, kernel, (1, 1, 1), bias)
        nn.init.zeros_(self.conv2.get_parameter("norm.weight"))  # so that the block starts as its shortcut
        self.skip = nn.Sequential()
        if max(stride) > 1:
            self.skip.append(nn.AvgPool3d(_triple(stride), _triple(stride)))
        if inputs != outputs:
            self.skip.append(_normed(inputs, outputs, (1, 1, 1), (1, 1, 1), bias=False))
        self.nonlin = nn.LeakyReLU(SLOPE, inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.nonlin(self.conv2(self.conv1(x)) + self.skip(x))


def _stack(
    count: int,
    inputs: int,
    outputs: int,
    kernel: Sequence[int],
    stride: Sequence[int],
    bias: bool,
    residual: bool = False,
) -> nn.Sequential:
    """Layers of one width, of which the first has the stride."""
    name, layer = ("blocks", _Residual) if residual else ("convs", _activated)
    first = layer(inputs, outputs, kernel, stride, bias)
    rest = (layer(outputs, outputs, kernel, (1, 1, 1), bias) for _ in range(count - 1))
    return _named(**{name: nn.Sequential(first, *rest)})


class _Encoder(nn.Module):
    def __init__(
        self,
        channels: int,
        kernels: list[list[int]],
        strides: list[list[int]],
        filters: list[int],
        counts: list[int],
        residual: bool,
        bias: bool,
    ) -> None:
        super().__init__()
        self.stem = _stack(1, channels, filters[0], kernels[0], (1, 1, 1), bias) if residual else nn.Identity()
        inputs = [filters[0] if residual else channels, *filters[:-1]]
        stages = (
            _stack(*stage, bias, residual) for stage in zip(counts, inputs, filters, kernels, strides, strict=True)
        )
        self.stages = nn.ModuleList(stage if residual else nn.Sequential(stage) for stage in stages)

    def forward(self, x: Tensor) -> list[Tensor]:
        """Each stage's features."""
        x, features = self.stem(x), []
        for stage in self.stages:
            x = stage(x)
            features.append(x)
        return features


class _Decoder(nn.Module):
    """Its lists begin at the deepest stage."""

    def __init__(
        self,
        classes: int,
        kernels: list[list[int]],
        strides: list[list[int]],
        filters: list[int],
        counts: list[int],
        heads: int,
        bias: bool,
    ) -> None:
        super().__init__()
        self.heads = heads
        self.stages, self.transpconvs, self.seg_layers = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for count, level in zip(counts, reversed(range(len(counts))), strict=True):
            width, stride = filters[level], _triple(strides[level + 1])
            self.transpconvs.append(nn.ConvTranspose3d(filters[level + 1], width, stride, stride))
            self.stages.append(_stack(count, 2 * width, width, kernels[level], (1, 1, 1), bias))
            self.seg_layers.append(nn.Conv3d(width, classes, 1) if level < heads else nn.Identity())

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        """The logits, from fine to coarse. It empties `features`, so that prediction frees each map once it is used."""
        logits: list[Tensor] = []
        x = features.pop()
        for grow, stage, head in zip(self.transpconvs, self.stages, self.seg_layers):  # noqa: B905  (for TorchScript)
            x = torch.cat([grow(x), features.pop()], dim=1)
            for layer in stage.convs:  # type: ignore[union-attr]
                x = layer(x)
            if len(features) < (self.heads if self.training else 1):
                logits.insert(0, head(x))
        return logits

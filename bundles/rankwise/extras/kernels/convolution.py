"""Convolutions for activations that lie channels-last."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rankwise.extras.kernels.layout import channels_last, in_fp32, is_eager_cpu_batch, needs_fp32
from rankwise.extras.kernels.winograd import winograd_by_tile, winograd_conv

# For one sample with no more channels x depth x height, `conv3d` passes over oneDNN for a kernel three times slower.
SMALLEST_FOR_ONEDNN = 20480
LEAST_PLANE_FOR_TILES = 2000  # voxels. For fewer, reordering the weights for each tile costs more than the cache saves


class ChannelsLastConv3d(nn.Conv3d):
    """`Conv3d` that picks the fastest of several equivalent forms."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not is_eager_cpu_batch(input):
            return super()._conv_forward(input, weight, bias)
        if torch.is_autocast_enabled("cpu") and needs_fp32(input, weight):
            return in_fp32(self._conv_forward, input, weight, bias)
        x = channels_last(input)
        if self.groups == 1 and self.dilation == (1, 1, 1) and self.padding_mode == "zeros":
            if self.kernel_size == self.stride == (1, 1, 1) and self.padding == (0, 0, 0):
                return _point_conv(x, weight.flatten(1), bias)
            if _is_fp32(x) and self.kernel_size == (3, 3, 3) and self.padding == (1, 1, 1):
                return _cube_conv(x, weight, bias, self.stride)
            for axis in range(3):
                if x.shape[1 + axis] == self.kernel_size[axis] == 1 and self.padding[axis] == 0:
                    return _slice_conv(x, weight, bias, axis, self.stride, self.padding)
        return super()._conv_forward(x.movedim(-1, 1), weight, bias)


class ChannelsLastConvTranspose3d(nn.ConvTranspose3d):
    """`ConvTranspose3d` as one matrix product, when the blocks that it paints do not overlap."""

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        tiles = self.kernel_size == self.stride and self.padding == self.output_padding == (0, 0, 0)
        dense = self.groups == 1 and self.dilation == (1, 1, 1)
        if not (tiles and dense and output_size is None and is_eager_cpu_batch(input)):
            return super().forward(input, output_size)
        bias = None if self.bias is None else self.bias.repeat(math.prod(self.stride))
        y = F.linear(channels_last(input), self.weight.movedim(1, -1).flatten(1).T, bias)
        y = y.unflatten(-1, (*self.stride, -1)).permute(0, 1, 4, 2, 5, 3, 6, 7)
        return y.flatten(5, 6).flatten(3, 4).flatten(1, 2).movedim(-1, 1)


def _add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return (y if bias is None else y + bias).movedim(-1, 1)


def _is_fp32(x: Tensor) -> bool:
    return x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def _point_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Classes do not fill whole vectors, so they come out channels-first, as the loss and the windows want them."""
    if len(weight) % 8 == 0:
        return F.linear(x, weight, bias).movedim(-1, 1)
    if torch.is_grad_enabled():  # so that the gradient goes back channels-last
        return F.linear(x, weight, bias).movedim(-1, 1).contiguous()
    y = torch.bmm(weight.expand(len(x), -1, -1), x.flatten(1, 3).mT)
    return (y if bias is None else y.add_(bias[:, None].to(y.dtype))).unflatten(2, x.shape[1:4])


def _slice_conv(x: Tensor, weight: Tensor, bias: Tensor | None, axis: int, stride: Any, padding: Any) -> Tensor:
    """Of a (B, D, H, W, C) volume that is one slice thick. As 3D it takes up to four times as long."""
    in_plane = (sides[:axis] + sides[axis + 1 :] for sides in (stride, padding))
    y = F.conv2d(x.squeeze(1 + axis).movedim(-1, 1), weight.squeeze(2 + axis), bias, *in_plane)
    return channels_last(y).unsqueeze(1 + axis).movedim(-1, 1)


def _cube_conv(x: Tensor, weight: Tensor, bias: Tensor | None, stride: tuple[int, ...]) -> Tensor:
    """A padded 3x3x3 convolution of a (B, D, H, W, C) volume. The thresholds come from timing each form."""
    batch, depth, height, width, channels = x.shape
    voxels = depth * height * width
    needs_gradient = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    if stride == (1, 1, 1):
        if channels < (8 if needs_gradient else 4):
            return _add_bias(_stacked_conv(x, weight, stride), bias)
        # On a small map, transforming the weights costs more than it saves; so does transforming a narrow one forward.
        if channels >= 8 and depth >= 8 and voxels >= 1000 and (needs_gradient or len(weight) > 8):
            by_tile = not needs_gradient and height * width >= LEAST_PLANE_FOR_TILES
            return (winograd_by_tile if by_tile else winograd_conv)(x, weight, bias).movedim(-1, 1)
    if not needs_gradient:
        return torch.mkldnn_convolution(x.movedim(-1, 1), weight, bias, (1, 1, 1), stride, (1, 1, 1), 1)
    if batch == 1 and channels * depth * height <= SMALLEST_FOR_ONEDNN and voxels >= 500:
        return _add_bias(_stacked_conv(x, weight, stride), bias)
    return F.conv3d(x.movedim(-1, 1), weight, bias, stride, padding=1)


def _stacked_conv(x: Tensor, weight: Tensor, stride: tuple[int, ...]) -> Tensor:
    """As a 2D convolution of a batch of planes, each with its two neighbours as extra channels."""
    padded, depth = F.pad(x, (0, 0, 0, 0, 0, 0, 1, 1)), x.shape[1]
    planes = torch.cat([padded[:, first : first + depth : stride[0]] for first in range(3)], dim=-1)
    result = F.conv2d(planes.flatten(0, 1).movedim(-1, 1), weight.transpose(1, 2).flatten(1, 2), None, stride[1:], 1)
    return channels_last(result).unflatten(0, planes.shape[:2])

"""MedNeXt's layers that treat each channel alone, for activations that lie channels-last."""

import functools
import operator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rankwise.extras.kernels.instance_norm import instance_norm
from rankwise.extras.kernels.layout import channels_last, in_fp32, is_eager_cpu_batch, needs_fp32


def is_depthwise(layer: nn.Module) -> bool:
    if isinstance(layer, nn.GroupNorm):
        return layer.affine and layer.num_groups == layer.num_channels
    if not isinstance(layer, nn.Conv3d | nn.ConvTranspose3d):
        return False
    is_centred = layer.padding == tuple((side - 1) / 2 for side in layer.kernel_size)
    is_plain = layer.dilation == (1, 1, 1) and layer.padding_mode == "zeros" and not any(layer.output_padding)
    return is_centred and is_plain and 1 < layer.groups == layer.in_channels == layer.out_channels


class DepthwiseConv3d(nn.Conv3d):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not is_eager_cpu_batch(input):
            return super()._conv_forward(input, weight, bias)
        return _depthwise(channels_last(input), weight, bias, self.stride)


class DepthwiseConvTranspose3d(nn.ConvTranspose3d):
    """As an ordinary convolution, with the kernel mirrored, of the input spread out between zeros."""

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if output_size is not None or not is_eager_cpu_batch(input):
            return super().forward(input, output_size)
        sides = [(side - 1) * step + 1 for side, step in zip(input.shape[2:], self.stride, strict=True)]
        spread = input.new_zeros(len(input), *sides, self.in_channels)
        spread[:, :: self.stride[0], :: self.stride[1], :: self.stride[2]] = input.movedim(1, -1)
        return _depthwise(spread, self.weight.flip(2, 3, 4), self.bias, (1, 1, 1))


class DepthwiseGroupNorm(nn.GroupNorm):
    """With a group for each channel, it is an instance norm."""

    def forward(self, input: Tensor) -> Tensor:
        if not is_eager_cpu_batch(input):
            return super().forward(input)
        return instance_norm(input, self.weight, self.bias, self.eps)


def _depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, stride: tuple[int, ...]) -> Tensor:
    """Of a (B, D, H, W, C) volume. oneDNN has a fast backward pass only in 2D, so training sums 2D convolutions."""
    if torch.is_autocast_enabled("cpu") and needs_fp32(x.movedim(-1, 1), weight):
        return in_fp32(functools.partial(_depthwise, stride=stride), x, weight, bias)
    margin, *padding = (side // 2 for side in weight.shape[2:])
    if not (weight.requires_grad and torch.is_grad_enabled()):
        return F.conv3d(x.movedim(-1, 1), weight, bias, stride, (margin, *padding), groups=len(weight))
    padded = F.pad(x, (0, 0, 0, 0, 0, 0, margin, margin))

    def plane_of_kernel(index: int) -> Tensor:
        planes = padded[:, index : index + x.shape[1] : stride[0]].flatten(0, 1).contiguous().movedim(-1, 1)
        return F.conv2d(planes, weight[:, :, index], None if index else bias, stride[1:], padding, groups=len(weight))

    total = functools.reduce(operator.add, map(plane_of_kernel, range(weight.shape[2])))
    return channels_last(total).unflatten(0, (len(x), -1)).movedim(-1, 1)

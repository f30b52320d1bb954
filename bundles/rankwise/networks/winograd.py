"""A 3x3x3 convolution by Winograd's algorithm along the first axis, which needs half the multiplications."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from rankwise.networks.layout import channels_last

# Winograd's F(4, 3), as in Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks": a tile of four output
# planes takes six 2D convolutions instead of twelve. The input matrix is B^T without its outer columns, which belong
# to the neighbouring tiles and hold one entry each: 4 in the first row and 1 in the last.
_INPUT = [[0, -5, 0, 1], [-4, -4, 1, 1], [4, -4, -1, 1], [-2, -1, 2, 1], [2, -1, -2, 1], [4, 0, -5, 0]]
_KERNEL_TIMES_24 = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
_OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]


def winograd_conv(x: Tensor, weight: Tensor) -> Tensor:
    depth = x.shape[1]
    if depth % 4:
        return winograd_conv(F.pad(x, (0, 0, 0, 0, 0, 0, 0, -depth % 4)), weight)[:, :depth].contiguous()
    kernels = torch.tensordot(weight.new_tensor(_KERNEL_TIMES_24) / 24, weight.permute(2, 0, 3, 4, 1), dims=1)
    pairs = zip(_WinogradInput.apply(x), kernels, strict=True)
    return _WinogradOutput.apply(len(x), *(_conv_planes(planes, kernel.movedim(-1, 1)) for planes, kernel in pairs))


def _conv_planes(planes: Tensor, weight: Tensor) -> Tensor:
    """A 3x3 convolution of (N, H, W, C) planes."""
    return channels_last(F.conv2d(planes.movedim(-1, 1), weight, padding=1))


def _spread(matrix: Tensor, volume: Tensor) -> Tensor:
    """Mix each tile of a (B, D, H, W, C) volume into six planes: (6, B * D / 4, H, W, C)."""
    tiles = volume.reshape(-1, 4, volume.shape[2:].numel())
    planes = volume.new_empty(6, len(tiles), *volume.shape[2:])
    # `mm` writes strided rows directly, where `bmm` would need a second pass to sort the planes.
    for tile, out in zip(tiles, planes.flatten(2).unbind(1), strict=True):
        torch.mm(matrix, tile, out=out)
    return planes


def _collect(matrix: Tensor, planes: tuple[Tensor, ...], batch: int) -> Tensor:
    """The transpose of `_spread`."""
    volume = planes[0].new_empty(batch, 4 * len(planes[0]) // batch, *planes[0].shape[1:])
    for index, out in enumerate(volume.view(len(planes[0]), 4, -1)):
        torch.mm(matrix, torch.stack([part[index] for part in planes]).flatten(1), out=out)
    return volume


class _WinogradInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, ...]:
        ctx.batch = len(x)
        planes = _spread(x.new_tensor(_INPUT), x)
        by_sample = planes.unflatten(1, (ctx.batch, -1))
        by_sample[0, :, 1:].add_(x[:, 3:-1:4], alpha=4)
        by_sample[5, :, :-1].add_(x[:, 4::4])
        return planes.unbind()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        grad = _collect(grads[0].new_tensor(_INPUT).T, grads, ctx.batch)
        grad[:, 3:-1:4].add_(grads[0].unflatten(0, (ctx.batch, -1))[:, 1:], alpha=4)
        grad[:, 4::4].add_(grads[5].unflatten(0, (ctx.batch, -1))[:, :-1])
        return grad


class _WinogradOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, batch: int, *planes: Tensor) -> Tensor:
        return _collect(planes[0].new_tensor(_OUTPUT), planes, batch)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_spread(grad.new_tensor(_OUTPUT).T, grad)

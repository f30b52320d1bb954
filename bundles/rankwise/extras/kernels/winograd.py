"""A 3x3x3 convolution by Winograd's algorithm along the first axis, which needs about half the multiplications.

A tile of m output planes takes m + 2 two-dimensional convolutions instead of 3m. See Lavin and Gray, "Fast Algorithms
for Convolutional Neural Networks", whose F(m, 3) this is.
"""

from collections.abc import Iterable
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.polynomial.polynomial import polyfromroots
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from rankwise.extras.kernels.layout import channels_last

# Where the polynomials are evaluated, besides infinity. A tile of m takes the first m + 1; a longer one rounds badly.
POINTS = (0, 1, -1, 0.5, -2, 2, -0.5)
TILES = (6, 5, 4)


@cache
def _matrices(tile: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """What transforms a tile's m + 2 input planes, the kernel's three planes, and the products into m output planes."""
    points = np.array(POINTS[: tile + 1])
    others = [np.delete(points, index) for index in range(len(points))]
    inputs = np.array([*(np.append(polyfromroots(roots), 0) for roots in others), polyfromroots(points)])
    scales = np.array([np.prod(point - roots) for point, roots in zip(points, others, strict=True)])
    kernels = np.vstack([np.vander(points, 3, increasing=True) / scales[:, None], np.eye(3)[-1]])
    return inputs, kernels, np.vstack([np.vander(points, tile, increasing=True), np.eye(tile)[-1]]).T


def _kernels(weight: Tensor, tile: int) -> list[Tensor]:
    mixed = torch.tensordot(weight.new_tensor(_matrices(tile)[1]), weight.permute(2, 0, 3, 4, 1), dims=1)
    return [kernel.movedim(-1, 1) for kernel in mixed]


def _products(planes: Iterable[Tensor], kernels: list[Tensor], bias: Tensor | None) -> list[Tensor]:
    """Every output plane has the product at the point 1 once, so that one brings the bias."""
    return [
        channels_last(F.conv2d(plane.movedim(-1, 1), kernel, bias if index == POINTS.index(1) else None, padding=1))
        for index, (plane, kernel) in enumerate(zip(planes, kernels, strict=True))
    ]


def winograd_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve a contiguous (B, D, H, W, C) volume, with a padding of one."""
    depth = x.shape[1]
    tile = min(TILES, key=lambda m: (depth % m > 0, -(-depth // m) * (m + 2)))  # padding costs two copies
    padded = F.pad(x, (0, 0, 0, 0, 0, 0, 0, -depth % tile)) if depth % tile else x
    result = _Output.apply(len(x), *_products(_Input.apply(padded, tile), _kernels(weight, tile), bias))
    return result[:, :depth].contiguous() if depth % tile else result


def winograd_by_tile(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The same without gradients, a tile at a time: that stays in the processor's cache, and takes no memory."""
    depth, tile = x.shape[1], TILES[0]
    inputs, _, outputs = map(x.new_tensor, _matrices(tile))
    kernels, result = _kernels(weight, tile), x.new_empty(*x.shape[:-1], len(weight))
    for sample, start in product(range(len(x)), range(0, depth, tile)):
        low, high = max(start - 1, 0), min(start + tile + 1, depth)
        planes = inputs[:, low - start + 1 : high - start + 1] @ x[sample, low:high].flatten(1)
        products = torch.cat(_products(planes.view(-1, 1, *x.shape[2:]), kernels, bias))
        target = result[sample, start : start + tile].flatten(1)
        torch.mm(outputs[: len(target)], products.flatten(1), out=target)
    return result


def _spread(matrix: Tensor, volume: Tensor) -> Tensor:
    """Mix each tile of a (B, D, H, W, C) volume into m + 2 planes: (m + 2, B * D / m, H, W, C)."""
    tiles = volume.reshape(-1, matrix.shape[1], volume.shape[2:].numel())
    planes = volume.new_empty(len(matrix), len(tiles), *volume.shape[2:])
    for tile, out in zip(tiles, planes.flatten(2).unbind(1), strict=True):
        out.copy_(matrix @ tile)  # into rows that lie far apart, `mm` itself can take ten times as long
    return planes


def _collect(matrix: Tensor, planes: tuple[Tensor, ...], batch: int) -> Tensor:
    """The transpose of `_spread`."""
    volume = planes[0].new_empty(batch, len(matrix) * len(planes[0]) // batch, *planes[0].shape[1:])
    for index, out in enumerate(volume.view(len(planes[0]), len(matrix), -1)):
        torch.mm(matrix, torch.stack([part[index] for part in planes]).flatten(1), out=out)
    return volume


class _Input(torch.autograd.Function):
    """The matrix's outer columns belong to the neighbouring tiles. Each holds one entry, in its corner."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tile: int) -> tuple[Tensor, ...]:
        ctx.batch, matrix = len(x), _matrices(tile)[0]
        planes = _spread(x.new_tensor(matrix[:, 1:-1]), x)
        by_sample = planes.unflatten(1, (ctx.batch, -1))
        by_sample[0, :, 1:].add_(x[:, tile - 1 : -1 : tile], alpha=matrix[0, 0])
        by_sample[-1, :, :-1].add_(x[:, tile::tile])
        return planes.unbind()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        tile = len(grads) - 2
        matrix = _matrices(tile)[0]
        grad = _collect(grads[0].new_tensor(matrix[:, 1:-1]).T, grads, ctx.batch)
        grad[:, tile - 1 : -1 : tile].add_(grads[0].unflatten(0, (ctx.batch, -1))[:, 1:], alpha=matrix[0, 0])
        grad[:, tile::tile].add_(grads[-1].unflatten(0, (ctx.batch, -1))[:, :-1])
        return grad, None


class _Output(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, batch: int, *planes: Tensor) -> Tensor:
        ctx.matrix = planes[0].new_tensor(_matrices(len(planes) - 2)[2])
        return _collect(ctx.matrix, planes, batch)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_spread(ctx.matrix.T, grad)

"""Instance norm for activations that lie channels-last."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from rankwise.extras.kernels.layout import channels_last, is_eager_cpu_batch


class ChannelsLastInstanceNorm3d(nn.InstanceNorm3d):
    """`InstanceNorm3d` without the stock one's round trip through the contiguous layout."""

    def is_faster_for(self, input: Tensor) -> bool:
        usual = is_eager_cpu_batch(input) and input.shape[1] == self.num_features and input.shape[2:].numel() > 1
        return usual and not self.track_running_stats

    def forward(self, input: Tensor, pool: Any = None) -> Tensor:
        """`pool` is for an input that is a slab of a patch; see `extras/split/norm.py`."""
        if not self.is_faster_for(input):
            return super().forward(input)
        return instance_norm(input, self.weight, self.bias, self.eps, pool)


def instance_norm(volume: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, pool: Any = None) -> Tensor:
    """Half precision is read and written as it is, and summed in fp32."""
    ones = volume.new_ones(volume.shape[1], dtype=torch.promote_types(volume.dtype, torch.float32))
    weight, bias = ones if weight is None else weight.to(ones), ones * 0 if bias is None else bias.to(ones)
    return _InstanceNorm.apply(volume, weight, bias, eps, pool)


def _rows(volume: Tensor) -> Tensor:
    """(B, C, D, H, W) as (B, D * H, W * C). Working on whole rows keeps the vector units busy."""
    return channels_last(volume).flatten(3).flatten(1, 2)


def _along_row(values: Tensor, rows: Tensor) -> Tensor:
    """(B, C) values as (B, 1, W * C)."""
    return values[:, None].repeat(1, 1, rows.shape[2] // values.shape[1])


def _by_channel(results: Iterable[Sequence[Tensor]], channels: int) -> list[Tensor]:
    """Each sample's several results by column, as several (B, columns / C, C) tensors."""
    return [torch.stack(parts).unflatten(1, (-1, channels)) for parts in zip(*results, strict=True)]


def _moments(columns: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """Running statistics of the type of `like` make the kernel give its results in that."""
    mean, variance = like.new_zeros(2, columns.shape[1])
    return torch.batch_norm_update_stats(columns, mean, variance, 0)


def _affine(rows: Tensor, scale: Tensor, shift: Tensor, out: Tensor) -> None:
    """With (B, C) factors. Batch norm alone can apply fp32 to half precision in one pass."""
    factors = zip(_along_row(scale, rows)[:, 0], _along_row(shift, rows)[:, 0], strict=True)
    for sample, target, (slope, offset) in zip(rows, out, factors, strict=True):
        plain = torch.zeros_like(slope), torch.ones_like(slope), False, 0, 0
        torch.native_batch_norm(sample, slope, offset, *plain, out=(target, slope.new_empty(0), slope.new_empty(0)))


class _InstanceNorm(torch.autograd.Function):
    """Batch norm's kernels sum down each column without a temporary copy. A channel's columns are pooled after."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float, pool: Any) -> Tensor:
        # The result must not be a view: an in-place activation on a view makes autograd copy the gradient twice.
        result, rows = torch.empty_like(x, memory_format=torch.channels_last_3d), _rows(x)
        # The kernel adds one value at a time, so a column is one voxel's depth: long runs of one value would drift.
        columns = (_moments(sample.view(x.shape[2], -1), weight) for sample in rows)
        means, variances = _by_channel(columns, len(weight))
        mean = means.mean(1)
        variance = (variances + (means - mean[:, None]).square()).mean(1)
        if pool:
            mean, variance = pool.moments(mean, variance)
        ctx.pool, inverse_std = pool, (variance + eps).rsqrt()
        scale = inverse_std * weight
        ctx.save_for_backward(rows, mean, inverse_std, scale)
        _affine(rows, scale, bias - mean * scale, _rows(result))
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        rows, mean, inverse_std, scale = ctx.saved_tensors
        result, grads = torch.empty_like(grad, memory_format=torch.channels_last_3d), _rows(grad)
        samples = zip(grads, rows, _along_row(mean, rows)[:, 0], _along_row(inverse_std, rows)[:, 0], strict=True)
        columns = (
            torch.ops.aten.native_batch_norm_backward(g, x, None, None, None, m, i, True, 0, [False, True, True])[1:]
            for g, x, m, i in samples
        )
        weight_grad, bias_grad = (sums.sum(1) for sums in _by_channel(columns, mean.shape[1]))
        voxels = grad.shape[2:].numel()
        pooled = ctx.pool.means(weight_grad / voxels, bias_grad / voxels) if ctx.pool else ()
        weight_sum, bias_sum = [part * voxels for part in pooled] or (weight_grad, bias_grad)
        scale = scale.to(grad.dtype).to(scale.dtype)  # as it will be applied, so that the terms still cancel
        slope = -scale * inverse_std * weight_sum / voxels
        shift = -scale * bias_sum / voxels - mean * slope
        _affine(rows, slope, shift, _rows(result))
        _rows(result).addcmul_(grads, _along_row(scale.to(grad.dtype), rows))
        return result, weight_grad.sum(0), bias_grad.sum(0), None, None

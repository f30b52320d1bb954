"""Instance norm for activations that lie channels-last."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from rankwise.networks.layout import channels_last, is_eager_cpu_batch


class ChannelsLastInstanceNorm3d(nn.InstanceNorm3d):
    """`InstanceNorm3d` without the stock one's round trip through the contiguous layout."""

    def forward(self, input: Tensor) -> Tensor:
        usual = is_eager_cpu_batch(input) and input.shape[1] == self.num_features and input.shape[2:].numel() > 1
        if not usual or self.track_running_stats:
            return super().forward(input)
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        weight = x.new_ones(self.num_features) if self.weight is None else self.weight
        bias = x.new_zeros(self.num_features) if self.bias is None else self.bias
        return _InstanceNorm.apply(x, weight, bias, self.eps).to(input.dtype)


def _channel_mean(x: Tensor) -> Tensor:
    """The (B, C) means of a (B, D, H, W, C) volume. Adding whole rows first keeps the vector units busy."""
    return x.flatten(1, 2).sum(1).sum(1) / x.shape[1:4].numel()


def _as_row(values: Tensor, x: Tensor) -> Tensor:
    """(B, C) values repeated along a row of `x`, so that a broadcast's inner loop spans the row and not one voxel."""
    return values[:, None, None, None].repeat(1, 1, 1, x.shape[3], 1)


class _InstanceNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        # The result must not be a view: an in-place activation on a view makes autograd copy the gradient twice.
        result = torch.empty_like(x, memory_format=torch.channels_last_3d)
        x = channels_last(x)
        centred = x - _as_row(_channel_mean(x), x)
        out = torch.mul(centred, centred, out=result.movedim(1, -1))
        inverse_std = (_channel_mean(out) + eps).rsqrt()
        scale = inverse_std * weight
        ctx.save_for_backward(centred, inverse_std, scale)
        torch.addcmul(_as_row(bias[None], x), centred, _as_row(scale, x), out=out)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        centred, inverse_std, scale = ctx.saved_tensors
        grad = channels_last(grad)
        out = grad * centred
        shift, slope = _channel_mean(grad), _channel_mean(out) * inverse_std
        torch.addcmul(_as_row(-scale * shift, grad), centred, _as_row(-scale * slope * inverse_std, grad), out=out)
        out.addcmul_(grad, _as_row(scale, grad))
        voxels = grad.shape[1:4].numel()
        return out.movedim(-1, 1), slope.sum(0) * voxels, shift.sum(0) * voxels, None

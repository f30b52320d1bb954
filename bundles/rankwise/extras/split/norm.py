"""Instance norm of a slab, by the whole patch's statistics."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rankwise.extras.split.team import Team

SPACE = (2, 3, 4)


@dataclass
class Pool:
    """From means over this rank's slab, which has `share` of the voxels, to those over the patch."""

    team: Team
    share: float

    def means(self, *means: Tensor) -> tuple[Tensor, ...]:
        return self.team.summed(torch.stack(means) * self.share).unbind()

    def moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        first, second = self.means(mean.double(), variance + mean.double().square())  # fp32 would cancel below
        return first.to(mean.dtype), (second - first.square()).clamp_min(0).to(mean.dtype)


class _Normalise(torch.autograd.Function):
    """Like the plain layer, it computes in fp32 and keeps only its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float, pool: Pool) -> Tensor:
        variance, mean = torch.var_mean(x.to(weight.dtype), SPACE, correction=0)
        mean, variance = (part[..., None, None, None] for part in pool.moments(mean, variance))
        inverse_std = (variance + eps).rsqrt()
        scale = inverse_std * weight.view(-1, 1, 1, 1)
        ctx.pool = pool
        ctx.save_for_backward(x, mean, inverse_std, scale)
        return torch.addcmul(bias.view(-1, 1, 1, 1) - mean * scale, x, scale).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, inverse_std, scale = ctx.saved_tensors
        normal = (x - mean).mul_(inverse_std)
        sums = (grad * normal).sum(SPACE), grad.sum(SPACE, dtype=normal.dtype)
        slope, shift = (
            part[..., None, None, None] for part in ctx.pool.means(*(s / x.shape[2:].numel() for s in sums))
        )
        result = normal.mul_(-slope).sub_(shift).add_(grad).mul_(scale)
        return result.to(x.dtype), sums[0].sum(0), sums[1].sum(0), None, None


def normalise(norm: Any, pool: Pool, x: Tensor) -> Tensor:
    if hasattr(norm, "is_faster_for") and norm.is_faster_for(x):  # the CPU's kernel
        return type(norm).forward(norm, x, pool)  # type: ignore[no-any-return]
    ones = x.new_ones(x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))
    weight, bias = ones if norm.weight is None else norm.weight, ones * 0 if norm.bias is None else norm.bias
    return _Normalise.apply(x, weight, bias, norm.eps, pool)  # type: ignore[no-any-return]

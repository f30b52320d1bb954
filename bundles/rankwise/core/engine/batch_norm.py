"""BatchNorm over the global batch, on any backend. torch's `SyncBatchNorm` needs GPUs, and every rank."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from rankwise.core.ranks import world


def can_span(layer: nn.Module) -> bool:
    return type(layer).forward is _BatchNorm.forward


class BatchNorm(_BatchNorm):
    """What a `SyncBatchNorm` becomes, lest it wait for ranks that sit out or that do not time a pass."""

    def _check_input_dim(self, input: Tensor) -> None:
        pass


class GlobalBatchNorm:
    """`group` is the process group that shares the batch, or None."""

    def __init__(self, network: nn.Module, group: Any) -> None:
        layers = [] if group is None else filter(can_span, network.modules())
        self.forwards, self.group = {layer: partial(self._forward, layer) for layer in layers}, group

    @contextmanager
    def applied(self, counts: bool = True) -> Iterator[None]:
        """For a forward and backward pass. Unless this rank's samples count, it only takes part in the sums."""
        self.counts = counts
        for layer, forward in self.forwards.items():
            vars(layer)["forward"] = forward
        try:
            yield
        finally:
            for layer in self.forwards:
                del layer.forward

    def _forward(self, layer: Any, x: Tensor) -> Tensor:
        if not layer.training and layer.running_mean is not None:
            return type(layer).forward(layer, x)
        with torch.no_grad():
            variance, mean = torch.var_mean(x.float(), [0, *range(2, x.ndim)], correction=0)
            # In doubles, the mean of squares less the squared mean loses nothing that a float would show.
            sums = torch.stack([torch.ones_like(mean), mean, variance]).double()
            sums[2] += sums[1] ** 2
            sums *= x[:, 0].numel() if self.counts else 0
            world.sum_over(self.group, sums)
            count, mean = sums[0], sums[1] / sums[0]
            count, mean, variance = count.float(), mean.float(), (sums[2] / count - mean**2).clamp(min=0).float()
            if layer.training and layer.running_mean is not None:
                layer.num_batches_tracked += 1
                rate = 1 / layer.num_batches_tracked if layer.momentum is None else layer.momentum
                layer.running_mean.lerp_(mean, rate)
                layer.running_var.lerp_(variance * count / (count - 1).clamp(min=1), rate)
        return _Normalise.apply(x, layer.weight, layer.bias, mean, variance + layer.eps, count, self.group, self.counts)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *whole: Any) -> Tensor:
        ctx.save_for_backward(x, weight, mean, variance)
        ctx.whole = whole
        return torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, 0.0, False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        (x, weight, mean, variance), (count, group, counts) = ctx.saved_tensors, ctx.whole
        axes, column, scale = [0, *range(2, x.ndim)], (-1, *[1] * (x.ndim - 2)), variance.rsqrt()
        gradient, normalised = gradient.float(), (x - mean.view(column)).mul_(scale.view(column))
        own = torch.stack([(gradient * normalised).sum(axes), gradient.sum(axes)])
        world.sum_over(group, sums := own.clone())
        slope, offset = (part.view(column) for part in sums / count)
        scale = (scale if weight is None else scale * weight) * float(counts)
        of_x = normalised.mul_(-slope).add_(gradient).sub_(offset).mul_(scale.view(column)).to(x.dtype)
        of_parameters = [part if needed else None for part, needed in zip(own, ctx.needs_input_grad[1:], strict=False)]
        return of_x, *of_parameters, *[None] * 5

"""Losses as functions of the global batch, whoever holds which part of it."""

from collections.abc import Callable
from typing import Any

import torch
from monai import losses
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from rankwise.errors import UserError

Statistics = list[tuple[Tensor, ...]]  # for each output of the network, tensors with a row a sample
# With their default reduction and without `batch`, these are means over the samples.
SAMPLE_MEANS = (losses.DiceLoss, losses.DiceCELoss, losses.DiceFocalLoss, losses.FocalLoss, losses.TverskyLoss)


class GlobalBatchLoss(nn.Module):
    """Marks a loss that needs the whole global batch at once, as batch Dice and contrastive losses do.

    Ranks exchange what the loss's `statistics` method returns, and its `reduce` method gets all rows. A loss without
    those methods gets everyone's predictions and targets, which takes far more memory. Under accumulation the network
    runs forward twice, and the gradient stays exact.

    Args:
        enabled: False makes it an ordinary per-sample loss, so that a config can leave the choice to the plan.
    """

    def __init__(self, loss: Callable, enabled: bool = True) -> None:
        super().__init__()
        self.loss = loss
        self.enabled = enabled

    def forward(self, prediction: Any, target: Any, **further: Tensor) -> Tensor:
        return self.loss(prediction, target, **further)


def _pools(part: Any) -> str | None:
    """The argument, if any, that makes a loss more than the mean of its samples' own."""
    if getattr(part, "batch", False) is True:
        return "batch=True"
    return "reduction=sum" if getattr(part, "reduction", None) == "sum" else None


class Objective(nn.Module):
    """A loss in two halves: `statistics` of this rank's samples, and `reduce` over those of any samples."""

    def __init__(self, loss: Any) -> None:
        super().__init__()
        self.is_marked = isinstance(loss, GlobalBatchLoss) and loss.enabled
        self.loss: Any = loss.loss if isinstance(loss, GlobalBatchLoss) else loss
        self.has_statistics = hasattr(self.loss, "statistics") and callable(getattr(self.loss, "reduce", None))
        self.parts = list(self.loss.modules()) if isinstance(self.loss, nn.Module) else [self.loss]
        pooling = next(filter(None, map(_pools, self.parts)), None)
        if pooling and not self.is_marked:
            raise UserError(
                f"The loss has {pooling}, so its value would depend on the number of ranks. "
                'Wrap it: {"_target_": "rankwise.GlobalBatchLoss", "loss": {...}}.'
            )
        has_weights = any(getattr(part, "weight", None) is not None for part in self.parts)
        self.is_sample_mean = type(self.loss) in SAMPLE_MEANS and not pooling and not has_weights

    @property
    def spans_batch(self) -> bool:
        return self.is_marked and not self.is_sample_mean

    def statistics(self, output: Any, target: Any) -> Statistics:
        output = tree_map_only(Tensor, lambda part: part.float() if part.is_floating_point() else part, output)
        target = tree_map_only(Tensor, lambda part: part.float() if part.dtype == torch.bool else part, target)
        if self.has_statistics:
            return [tuple(self.loss.statistics(output, target))]
        if self.is_sample_mean:
            return [(self.loss(output, target).mean()[None],)]
        self._leaves, self._shape = tree_flatten((output, target))
        rows = tuple(leaf for leaf in self._leaves if isinstance(leaf, Tensor))
        if self.spans_batch:
            return [rows]
        # One sample at a time: class weights, for one, would otherwise be normalised over whatever shares the pass.
        return [(torch.stack([self._of(sample) for sample in zip(*(part.split(1) for part in rows), strict=True)]),)]

    def _of(self, rows: tuple[Tensor, ...]) -> Tensor:
        tensors = iter(rows)
        leaves = [next(tensors) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        return self.loss(*tree_unflatten(leaves, self._shape)).mean()

    def reduce(self, statistics: Statistics) -> Tensor:
        if self.has_statistics:
            return self.loss.reduce(*statistics[0])
        return self._of(statistics[0]) if self.spans_batch else statistics[0][0].mean()

    def forward(self, output: Any, target: Any, **further: Tensor) -> Tensor:
        return self.reduce(self.statistics(output, target, **further))

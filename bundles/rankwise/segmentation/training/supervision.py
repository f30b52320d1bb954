"""A segmentation loss over all outputs of a network."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.core.engine.objective import Objective, Statistics
from rankwise.errors import UserError
from rankwise.segmentation.networks.heads import heads_of
from rankwise.segmentation.training.losses import DiceCELoss


class DeepSupervision(Objective):
    """The user's loss, over all outputs of a deeply supervised network with weights 1, 1/2, 1/4 and so on.

    Args:
        ignores_voxels: the labels have an ignore value, which the loss must know of.
        network: whose outputs these are, for when their sizes do not tell which is the final one.
    """

    def __init__(self, loss: Any, ignores_voxels: bool = False, network: nn.Module | None = None) -> None:
        super().__init__(loss)
        self.heads_of = partial(heads_of, network)
        function = getattr(self.loss, "statistics" if self.has_statistics else "forward", self.loss)
        self.further_arguments = list(inspect.signature(function).parameters)[2:]
        self.further_keys: list[str] = []
        self.needs_annotated = False
        self.own_losses = [part for part in self.parts if isinstance(part, DiceCELoss)]
        if ignores_voxels and not getattr(self.loss, "ignore", False):
            raise UserError("The labels have an ignore value, but the loss has no `ignore`. Use rankwise.DiceCELoss.")

    @property
    def spans_batch(self) -> bool:
        return self.is_marked or (self.has_statistics and any(part.pools_voxels for part in self.own_losses))

    def takes(self, key: str) -> bool:
        """Whether the loss names a sample's `key`, such as a weight map, among its further arguments."""
        return key in self.further_arguments

    def expect_undrawn(self) -> None:
        """Some cases lack a class that may be in them. Refuse a loss that cannot be told which."""
        if not self.takes("annotated"):
            name = getattr(self.loss, "__name__", type(self.loss).__name__)
            package = str(getattr(self.loss, "__module__", "")).partition(".")[0]
            raise UserError(
                f"Not every class is annotated in every case, and the loss {name} of {package} would count the undrawn "
                "ones as background. Use rankwise.DiceCELoss, or a loss that takes the argument `annotated`."
            )
        self.needs_annotated = True

    def statistics(self, output: Any, target: Any, **further: Tensor) -> Statistics:
        if self.needs_annotated and "annotated" not in further:
            raise UserError("A transform dropped the sample's `annotated`, which partial labels need. Keep that key.")
        takes_names = isinstance(output, Mapping) and self.has_statistics and not isinstance(self.loss, DiceCELoss)
        heads = [output] if takes_names else self.heads_of(output)
        self.further_keys = list(further)
        statistics = []
        for head in heads:
            given = [target, *further.values()]
            if len(heads) > 1:
                given = [
                    downsampled(part, head.shape) if part.shape[2:] == target.shape[2:] else part for part in given
                ]
            statistics.append(self._statistics(head, *given))
        return statistics

    def _statistics(self, head: Any, truth: Any, *further: Tensor) -> tuple[Tensor, ...]:
        if self.has_statistics:
            return tuple(self._call(self.loss.statistics, head, truth, *further))
        rows = (head.float(), truth.float(), *further)
        if self.spans_batch:
            return rows
        # One sample at a time: class weights, for one, would otherwise be normalised over whatever shares the pass.
        samples = zip(*(part.split(1) for part in rows), strict=True)
        return (torch.stack([self._call(self.loss, *sample).mean() for sample in samples]),)

    def _call(self, loss: Callable, head: Any, truth: Any, *further: Tensor) -> Any:
        return loss(head, truth, **dict(zip(self.further_keys, further, strict=True)))

    def reduce(self, statistics: Statistics) -> Tensor:
        weights = [0.5**level for level in range(len(statistics))]
        losses = torch.stack([weight * self._reduce(rows) for weight, rows in zip(weights, statistics, strict=True)])
        return losses.sum() / sum(weights)

    def _reduce(self, rows: Sequence[Tensor]) -> Tensor:
        if self.has_statistics:
            return self.loss.reduce(*rows)
        return self._call(self.loss, *rows).mean() if self.spans_batch else rows[0].mean()


def downsampled(target: Tensor, shape: Sequence[int]) -> Tensor:
    """Nearest neighbour, as a view."""
    steps = [full // small for full, small in zip(target.shape[2:], shape[2:], strict=True)]
    return target[(slice(None), slice(None), *(slice(step // 2, None, step) for step in steps))]

"""`batch_scale`: what an optimiser must change when one step stands for several. docs/performance.md has the gains."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from rankwise.errors import UserError

ADJUSTABLE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
LARGEST_SHOWN = 4  # to keep the Dice; `auto` stops here


def least_to_occupy(teams: int, batch: int, steps_per_epoch: int) -> int:
    """`auto`. A team is the ranks that share a patch."""
    return min(-(-teams // batch), LARGEST_SHOWN, steps_per_epoch)


class Scaled:
    """Refuses an optimiser that it cannot adjust."""

    def __init__(self, optimizer: torch.optim.Optimizer, scale: int) -> None:
        if scale > 1 and not isinstance(optimizer, ADJUSTABLE):
            raise UserError(
                f"batch_scale can adjust SGD, Adam and AdamW, but the optimizer is {type(optimizer).__name__}. "
                "Leave batch_scale at 1, and set global_batch_size, steps_per_epoch and learning_rate yourself."
            )
        self.optimizer, self.scale = optimizer, scale

    def values(self, group: dict[str, Any]) -> dict[str, Any]:
        """What takes the place of a parameter group's values. Running averages forget as fast for each sample."""
        scale = self.scale
        if isinstance(self.optimizer, torch.optim.SGD):
            # In all, a gradient moves the weights by lr / (1 - momentum), which must grow with the batch.
            momentum = group["momentum"]
            return {"lr": group["lr"] * scale * sum(momentum**age for age in range(scale)), "momentum": momentum**scale}
        # Adam divides by the gradient's noise, which already falls with the root of the batch.
        values = {"lr": group["lr"] * scale**0.5, "betas": tuple(beta**scale for beta in group["betas"])}
        if group.get("decoupled_weight_decay"):
            values["weight_decay"] = group["weight_decay"] * scale**0.5
        return values

    @contextmanager
    def applied(self) -> Iterator[None]:
        groups = self.optimizer.param_groups if self.scale > 1 else []
        changes = [self.values(group) for group in groups]
        kept = [{key: group[key] for key in change} for group, change in zip(groups, changes, strict=True)]
        try:
            for group, change in zip(groups, changes, strict=True):
                group.update(change)
            yield
        finally:
            for group, values in zip(groups, kept, strict=True):
                group.update(values)

    def changes(self) -> dict[str, list[Any]]:
        """The first group's values, as the recipe's and the run's. The rate is the one before any schedule."""
        group = self.optimizer.param_groups[0]
        group = {**group, "lr": float(group.get("initial_lr", group["lr"]))}
        values = self.values(group) if self.scale > 1 else {}
        return {key: [group[key], value] for key, value in values.items() if value != group[key]}

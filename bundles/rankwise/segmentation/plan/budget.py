"""`minutes`: the arithmetic that turns the time left into a schedule."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

LENGTH = ("epochs", "steps_per_epoch")
# A short schedule still lowers its learning rate in about this many stages.
FEWEST_EPOCHS, LONGEST_EPOCH = 50, 250
# Validations before the last may take this share of the time. They show whether the model is still improving.
VALIDATING_SHARE, MOST_VALIDATIONS = 0.04, 4


@dataclass(frozen=True)
class Cost:
    """Seconds for one of the recipe's steps, for one validation, for the caching still to do, and for self-training."""

    step: float
    validation: float
    caching: float = 0.0
    labelling: float = 0.0

    def seconds(self, steps: int) -> float:
        return self.caching + self.labelling + steps * self.step + self.validation

    def steps(self, seconds: float) -> int:
        return max(0, math.floor((seconds - self.seconds(0)) / self.step))


def schedule(cost: Cost, seconds: float, most_steps: int, given: Mapping[str, Any], batch_scale: int) -> dict[str, int]:
    """`epochs`, `steps_per_epoch` and `val_interval` that fill `seconds`. Those that are `given` stay."""
    epochs, length, interval = (given.get(name) for name in (*LENGTH, "val_interval"))
    validations = 1 + min(MOST_VALIDATIONS - 1, math.floor(VALIDATING_SHARE * seconds / max(cost.validation, 1e-9)))
    if interval and epochs:
        validations = math.ceil(epochs / interval)
    steps = min(most_steps, cost.steps(seconds - (validations - 1) * cost.validation))
    shortest = max(batch_scale, min(LONGEST_EPOCH, steps // FEWEST_EPOCHS))
    length = length or (max(batch_scale, steps // epochs) if epochs else shortest)
    if interval and not epochs:  # then each epoch bears its share of a validation
        steps = min(most_steps, replace(cost, step=cost.step + cost.validation / (interval * length)).steps(seconds))
    epochs = epochs or max(1, steps // length)
    return {"epochs": epochs, "steps_per_epoch": length, "val_interval": interval or math.ceil(epochs / validations)}

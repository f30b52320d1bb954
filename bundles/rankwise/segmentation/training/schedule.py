"""Stepping a learning rate's schedule."""

import warnings
from typing import Any

from ignite.engine import Events
from torch.optim.lr_scheduler import ReduceLROnPlateau


class Schedule:
    """Steps `lr_scheduler` to where the run stands, each `epoch` or each `step`. A plateau goes by `state.scores`.

    A resumed run replays the schedule instead of loading it. That is exact, and lets `epochs` grow.
    """

    def __init__(self, lr_scheduler: Any, interval: str = "epoch") -> None:
        self.scheduler, self.interval = lr_scheduler, interval
        self.taken = 0

    def attach(self, engine: Any) -> None:
        if self.scheduler is not None:
            self.first_rates = [group["lr"] for group in self.scheduler.optimizer.param_groups]
            engine.add_event_handler(Events.ITERATION_STARTED, self._catch_up)

    def _catch_up(self, engine: Any) -> None:
        state, by_score = engine.state, isinstance(self.scheduler, ReduceLROnPlateau)
        steps = (state.iteration - 1) * getattr(engine.data_loader, "batch_scale", 1)
        due = steps if self.interval == "step" and not by_score else state.epoch - 1
        if due and not self.taken:  # a checkpoint has the rates of its own step
            for group, rate in zip(self.scheduler.optimizer.param_groups, self.first_rates, strict=False):
                group["lr"] = rate
        while self.taken < due:
            self.taken += 1
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of|Seems like")  # that the optimiser has not stepped
                if not by_score:
                    self.scheduler.step()
                elif self.taken in state.scores:
                    self.scheduler.step(state.scores[self.taken] * (1 if self.scheduler.mode == "max" else -1))

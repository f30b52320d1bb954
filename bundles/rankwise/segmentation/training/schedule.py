"""Handlers that decide when things happen: the learning rate's steps, validation and stopping."""

import logging
import warnings
from typing import Any

from ignite.engine import Events
from monai.handlers import EarlyStopHandler
from torch.optim.lr_scheduler import ReduceLROnPlateau

from rankwise.core.engine.stock import every_handler
from rankwise.core.engine.trainer import Trainer, TrainingEvents
from rankwise.core.ranks import heartbeat, world
from rankwise.errors import Stopped
from rankwise.segmentation.training.patience import Patience

logger = logging.getLogger(__name__)


class Schedule:
    """Steps `lr_scheduler` to where the run stands, by the option `lr_interval`.

    A resumed run replays the schedule instead of loading it. That is exact, and lets `epochs` grow.
    """

    def __init__(self, lr_scheduler: Any) -> None:
        self.scheduler = lr_scheduler
        self.taken = 0

    def attach(self, trainer: Trainer) -> None:
        trainer.recipe["lr_scheduler"] = self.scheduler
        if self.scheduler is not None:
            trainer.add_event_handler(Events.ITERATION_STARTED, self._catch_up)

    def _catch_up(self, trainer: Trainer) -> None:
        state, by_score = trainer.state, isinstance(self.scheduler, ReduceLROnPlateau)
        by_step = trainer.job.options.lr_interval == "step" and not by_score
        due = (state.iteration - 1) * trainer.batch_scale if by_step else state.epoch - 1
        while self.taken < due:
            self.taken += 1
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of|Seems like")  # that the optimiser has not stepped
                if not by_score:
                    self.scheduler.step()
                elif self.taken in state.scores:
                    self.scheduler.step(state.scores[self.taken] * (1 if self.scheduler.mode == "max" else -1))
        if state.extension:
            (epochs, rate), state.extension = state.extension, None
            gentle, before = trainer.gentle_start, trainer.last_step_of(epochs)
            rate *= gentle.factor(state.iteration - 1, before)
            now = trainer.optimizer.param_groups[0]["lr"] * gentle.factor(state.iteration, trainer.total_steps)
            logger.info(
                "Extending the run from %d to %d epochs. The schedule is now that of a %d-epoch run, so the learning "
                "rate goes from %.3g to %.3g.",
                *(epochs, state.max_epochs, state.max_epochs, rate, now),
            )


class Validator:
    """Runs `validator` on all ranks every `interval` epochs and after the last. `state.summary` has the result."""

    def __init__(self, validator: Any, interval: int) -> None:
        self.validator = validator
        self.interval = interval
        self.handlers = getattr(validator, "handlers", [])  # so that checkpoints find those with state

    def attach(self, trainer: Trainer) -> None:
        trainer.state.validation_preprocessing = self.validator.loader.preprocessing  # what the plan records
        trainer.recipe["key_metric"] = getattr(self.validator, "key", None)
        for handler in every_handler(self.handlers):
            if isinstance(handler, EarlyStopHandler):
                handler.set_trainer(trainer)
        trainer.add_event_handler(TrainingEvents.READY, lambda: self.validator.loader.prepare())
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._validate)
        Patience(self.interval).attach(trainer)

    def _validate(self, trainer: Trainer) -> None:
        state = trainer.state
        state.summary = None
        if not len(self.validator.loader.dataset.data) or (
            state.epoch % self.interval and state.epoch < state.max_epochs
        ):
            return
        with trainer.job.clock.measure("validating"), trainer.average.applied():
            trainer.share_weights()
            self.validator.run(state.epoch)
        state.summary, state.scores[state.epoch] = self.validator.state.summary, self.validator.state.metrics["score"]


class Stopper:
    """Stops all ranks after the same step, once any of them has had a signal or `max_minutes` are over."""

    def attach(self, trainer: Trainer) -> None:
        trainer.pause_when(lambda: heartbeat.stop_reason, self._stop)

    @staticmethod
    def _stop() -> None:
        raise Stopped(next(filter(None, world.gather(heartbeat.stop_reason))))

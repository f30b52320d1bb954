"""Validating now and then, and ending a run whose validations have stopped improving."""

import logging
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from ignite.engine import Events
from monai.handlers import EarlyStopHandler

from rankwise.core.engine.events import last
from rankwise.core.engine.stock import every_handler
from rankwise.core.ranks import world
from rankwise.core.ranks.job import Job
from rankwise.segmentation.report.scores import describe
from rankwise.segmentation.training.average import WeightAverage
from rankwise.wording import counted

logger = logging.getLogger(__name__)


def best_epoch(scores: Mapping[int, float]) -> int:
    return max(scores, key=scores.__getitem__, default=0)


def is_spent(state: Any, patience: int | None) -> bool:
    """Whether the run ends before its last epoch. That follows from the scores, which every checkpoint holds."""
    since = sum(epoch > best_epoch(state.scores) for epoch in state.scores)
    return patience is not None and state.epoch < state.max_epochs and since >= patience


class Validator:
    """Runs `validator` on all ranks every `interval` epochs and after the last.

    The trainer's `state.scores` has each one's score by epoch: the metric `score`, or else the key metric.
    Its `state.calibration` is that of the latest, and no part of a checkpoint.

    Args:
        average: validate with these weights.
        patience: end the run after this many validations in a row with no better score.
    """

    def __init__(
        self, validator: Any, interval: int, average: WeightAverage | None = None, patience: int | None = None
    ) -> None:
        self.validator, self.interval, self.average, self.patience = validator, interval, average, patience
        self.handlers = getattr(validator, "handlers", [])  # so that checkpoints find those with state

    def attach(self, engine: Any) -> None:
        engine.state.scores, engine.state.ended_by = {}, None
        engine.state_dict_user_keys.extend(["scores", "ended_by"])
        for handler in every_handler(self.handlers):
            if isinstance(handler, EarlyStopHandler):
                handler.set_trainer(engine)
        last(engine, Events.STARTED, self._begin)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._validate)
        engine.add_event_handler(Events.COMPLETED, self._note_end)

    @property
    def has_cases(self) -> bool:
        dataset = self.validator.data_loader.dataset
        return len(getattr(dataset, "data", dataset)) > 0

    def _begin(self, engine: Any) -> None:
        state, before_last = engine.state, (engine.state.max_epochs - 1) // self.interval
        if state.ended_by and is_spent(state, self.patience):
            message = "This run finished at step %d, so there is nothing to do. Raise patience to extend it."
            logger.info(message, state.iteration)
            state.is_finished = engine.should_terminate = True
        if getattr(state, "is_finished", False):
            return
        state.ended_by = None
        if hasattr(self.validator.data_loader, "prepare"):
            self.validator.data_loader.prepare()
        if self.patience and not self.has_cases:
            logger.warning("patience has no effect, since this run has no validation cases.")
        elif self.patience and before_last <= self.patience and not state.iteration:
            message = "patience %d has no effect on %s before the last. Lower val_interval."
            logger.warning(message, self.patience, counted(before_last, "validation"))
        self._decide(engine)  # for a run that was killed between its last validation and its end

    def _validate(self, engine: Any) -> None:
        state, result = engine.state, self.validator.state
        if not self.has_cases or (state.epoch % self.interval and state.epoch < state.max_epochs):
            return
        with self.average.applied() if self.average else nullcontext():
            self.validator.run(state.epoch)
        state.scores[state.epoch] = result.metrics["score" if "score" in result.metrics else result.key_metric_name]
        state.calibration = getattr(result, "calibration", None)
        if "score" in result.metrics:
            best = best_epoch(state.scores)
            note = "The best so far." if best == state.epoch else f"The best is epoch {best}."
            logger.info("Validation after epoch %d: %s. %s", state.epoch, describe(result.summary), note)
        self._decide(engine)

    def _decide(self, engine: Any) -> None:
        if world.gather(is_spent(engine.state, self.patience))[0]:
            validations = counted(self.patience or 0, "validation")
            reason = f"patience: no gain in {validations} after epoch {best_epoch(engine.state.scores)}"
            logger.info("Ending after epoch %d (%s).", engine.state.epoch, reason)
            if Job.active:
                Job.active.reason = reason
            engine.terminate()

    def _note_end(self, engine: Any) -> None:
        engine.state.ended_by = "patience" if is_spent(engine.state, self.patience) else None

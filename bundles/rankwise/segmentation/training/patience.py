"""The option `patience`: ending a run whose validations have stopped improving."""

import logging
from collections.abc import Mapping

from rankwise.core.engine.trainer import Trainer, TrainingEvents
from rankwise.core.ranks import world
from rankwise.wording import counted

logger = logging.getLogger(__name__)


def _best(scores: Mapping[int, float]) -> int:
    return max(scores, key=scores.__getitem__, default=0)


def is_spent(trainer: Trainer) -> bool:
    """Whether the run ends before its last epoch. That follows from the scores, which every checkpoint holds."""
    state, patience = trainer.state, trainer.job.options.patience
    best = _best(state.scores)
    return bool(patience) and state.epoch < state.max_epochs and sum(e > best for e in state.scores) >= patience


class Patience:
    """Ends the run after `patience` validations in a row with no better score. `Validator` attaches it.

    Args:
        interval: epochs between validations.
    """

    def __init__(self, interval: int) -> None:
        self.interval = interval

    def attach(self, trainer: Trainer) -> None:
        if trainer.job.options.patience:
            trainer.add_event_handler(TrainingEvents.READY, self._warn)
            # At READY too, for a run that was killed between its last validation and its end.
            trainer.add_event_handler(TrainingEvents.READY, self._decide)
            trainer.add_event_handler(TrainingEvents.EPOCH_CLOSED, self._decide)

    def _warn(self, trainer: Trainer) -> None:
        patience, before_last = trainer.job.options.patience, (trainer.state.max_epochs - 1) // self.interval
        if not trainer.planner.data.part("val"):
            logger.warning("patience has no effect, since this run has no validation cases.")
        elif before_last <= patience and not trainer.state.is_resumed:
            validations = counted(before_last, "validation")
            logger.warning(
                "patience %d has no effect on %s before the last. Lower val_interval.", patience, validations
            )

    @staticmethod
    def _decide(trainer: Trainer) -> None:
        if world.gather(is_spent(trainer))[0]:
            validations = counted(trainer.job.options.patience, "validation")
            trainer.job.reason = f"patience: no gain in {validations} after epoch {_best(trainer.state.scores)}"
            logger.info("Ending after epoch %d (%s).", trainer.state.epoch, trainer.job.reason)
            trainer.should_terminate = True

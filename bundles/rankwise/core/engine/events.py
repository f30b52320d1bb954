"""Listening to any ignite engine in the same way, ours and MONAI's alike."""

from collections.abc import Callable
from typing import Any

from ignite.engine import EventEnum, Events


class TrainingEvents(EventEnum):
    STEP_KNOWN = "step_known"  # `state.last_step` is new. On a GPU, the next step is under way by then
    STEPS_DONE = "steps_done"  # after an epoch's last step. Unlike EPOCH_COMPLETED, a resumed run never repeats it


def first(engine: Any, event: Events, action: Callable) -> None:
    """Call `action` before the event's other handlers."""
    engine.add_event_handler(event, action)
    engine._event_handlers[event].insert(0, engine._event_handlers[event].pop())


def last(engine: Any, event: Events, action: Callable) -> None:
    """Call `action` after the event's other handlers, even those that are attached later."""

    @engine.on(Events.STARTED)
    def add() -> None:
        if not engine.has_event_handler(action, event):
            engine.add_event_handler(event, action)


def on_begin(engine: Any, action: Callable[[Any], object]) -> None:
    """Call `action` once a run, when it has been resumed and set up. A run that was finished already never begins."""
    due = []
    engine.add_event_handler(Events.STARTED, lambda: due.append(action))

    @engine.on(Events.EPOCH_STARTED | Events.COMPLETED)
    def begin() -> None:
        if due:
            due.clear()
            action(engine)


def last_step_of(engine: Any, epoch: int | None = None) -> int:
    """Left out, `epoch` is the run's last."""
    epoch = engine.state.max_epochs if epoch is None else epoch
    return int(engine.loader.last_step_of(epoch) if hasattr(engine, "loader") else epoch * engine.state.epoch_length)


def pause_when(engine: Any, condition: Callable[[], object], action: Callable[[], None]) -> None:
    """Once `condition` holds on any rank, all call `action` after the same step, with nothing under way."""
    if hasattr(engine, "pauses"):
        return engine.pauses.append((condition, action))  # it asks along with the step's numbers, so no GPU waits
    from rankwise.core.engine.stock_steps import pause_between_steps  # our trainer needs none of it

    pause_between_steps(engine, condition, action)

"""What our trainer has and MONAI's own lack: `STEP_KNOWN`, pauses, and a list of handlers."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from ignite.engine import Events
from monai.handlers import CheckpointSaver, EarlyStopHandler, LrScheduleHandler, MetricLogger, ValidationHandler

from rankwise.core.engine.events import TrainingEvents, last
from rankwise.core.engine.steps import QueuedStep, settle
from rankwise.core.engine.stock import with_state
from rankwise.core.ranks import heartbeat, world
from rankwise.core.ranks.clock import Mark, clock
from rankwise.errors import Stopped

CPU = torch.device("cpu")
WITH_STATE = (CheckpointSaver, EarlyStopHandler, LrScheduleHandler, MetricLogger, ValidationHandler)


def report_steps(engine: Any) -> None:
    marks: list[Mark] = []
    engine.register_events(*TrainingEvents)
    engine.add_event_handler(Events.GET_BATCH_STARTED | Events.GET_BATCH_COMPLETED, lambda: marks.append(Mark(CPU)))

    @engine.on(Events.ITERATION_COMPLETED)
    def report() -> None:
        state, ranks, began, fetched, done = engine.state, world.current().size, marks[0], marks[-1], Mark(CPU)
        marks.clear()
        outputs = state.output if isinstance(state.output, list) else [state.output]
        samples = len(outputs if outputs is state.output else state.output["image"])
        values = torch.tensor([torch.as_tensor(outputs[0]["loss"]).item() / ranks, 0], dtype=torch.float64)
        clock.seconds["data"] += (waited := began.seconds_until(fetched))
        clock.seconds["compute"] += fetched.seconds_until(done)
        place = state.iteration, state.epoch, float(engine.optimizer.param_groups[0]["lr"]), samples * ranks
        state.last_step = settle(QueuedStep(*place, values, began, fetched, done, waited, ()), [], ranks)[0]
        heartbeat.beat()
        engine.fire_event(TrainingEvents.STEP_KNOWN)


def pause_between_steps(engine: Any, condition: Callable[[], object], action: Callable[[], None]) -> None:
    def ask() -> None:
        try:  # ignite cannot resume between an epoch's last step and its end
            if engine.state.iteration % engine.state.epoch_length and any(world.gather(bool(condition()))):
                action()
        except Stopped:
            engine.fire_event(Events.INTERRUPT)
            raise

    last(engine, Events.ITERATION_COMPLETED, ask)


def holders_of_state(engine: Any) -> dict[str, Any]:
    """Without them a resumed run would begin its schedule again, and put worse weights in the place of its best."""
    return with_state(_stock_handlers(engine))


def _stock_handlers(engine: Any) -> list[Any]:
    """MONAI's handlers on the engine and on its validators, which keep no list of them."""
    calls = (inspect.unwrap(call) for listed in engine._event_handlers.values() for call, _, _ in listed)
    owners = dict.fromkeys(getattr(call, "__self__", call) for call in calls)
    found = [owner for owner in owners if isinstance(owner, WITH_STATE)]
    validators = [one.validator for one in found if isinstance(one, ValidationHandler) and one.validator]
    return [*found, *(inner for validator in validators for inner in _stock_handlers(validator))]

"""Teaching one of MONAI's own trainers to fire `STEP_KNOWN`, and to pause."""

from collections.abc import Callable
from typing import Any

import torch
from ignite.engine import Events

from rankwise.core.engine.events import TrainingEvents, last
from rankwise.core.engine.steps import QueuedStep, settle
from rankwise.core.ranks import heartbeat, world
from rankwise.core.ranks.clock import Mark, clock
from rankwise.errors import Stopped

CPU = torch.device("cpu")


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

"""A step's numbers, read when the device has them. Until then the host goes on queueing the next step."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from rankwise.core.engine.events import TrainingEvents
from rankwise.core.ranks import world
from rankwise.core.ranks.clock import Mark, clock


@dataclass
class Step:
    """A finished step, the same on all ranks. The lists have an entry for each rank that trains."""

    loss: float
    seconds: float
    data_seconds: list[float]
    compute_seconds: list[float]
    sync_seconds: list[float]
    number: int = 0
    epoch: int = 0
    learning_rate: float = 0.0
    samples: int = 0
    is_finite: bool = True  # both the loss and the gradient


@dataclass
class QueuedStep:
    """`values` are this rank's share of the loss and the gradient's norm, on the host once the device is `done`."""

    number: int
    epoch: int
    learning_rate: float
    samples: int
    values: Tensor
    began: Mark
    fetched: Mark
    done: Mark
    fetch_seconds: float
    syncs: Sequence[tuple[Mark, Mark]]
    halos: Sequence[tuple[Mark, Mark]] = ()


def settle(queued: QueuedStep | None, votes: Sequence[bool], training_ranks: int) -> tuple[Step | None, list[bool]]:
    """Gather a step's numbers, and with them whether any rank has cast each vote. All ranks must call this."""
    if queued is None:
        with clock.measure("waiting"):
            return None, world.gather_numbers(list(votes)).any(dim=0).tolist() if votes else []
    with clock.measure("compute"):
        seconds = queued.began.seconds_until(queued.done)
    # A late batch costs nothing while the device still has the last step to do.
    data = min(queued.fetch_seconds, queued.began.seconds_until(queued.fetched))
    sync, halo = (sum(start.seconds_until(end) for start, end in marks) for marks in (queued.syncs, queued.halos))
    own = [data, seconds - data - sync - halo, sync + halo, sync, halo]
    reached = time.perf_counter()
    with clock.measure("waiting"):
        rows = world.gather_numbers([*queued.values.tolist(), *own, *votes])
    if queued.done.event is None:  # a CPU stands still meanwhile
        seconds += time.perf_counter() - reached
    losses, norms, *times = rows[:training_ranks, :7].T.tolist()
    # The last rank to reach a collective waits for nobody, so its time there is communication alone.
    communication, exchange = min(*times[3], sync), min(*times[4], halo)
    clock.move(communication, "compute", "communication")
    clock.move(exchange, "compute", "halo_exchange")
    clock.move(sync + halo - communication - exchange, "compute", "waiting")
    clock.move(queued.fetch_seconds - data, "data", "compute")
    is_finite = all(map(math.isfinite, losses + norms))
    place = queued.number, queued.epoch, queued.learning_rate, queued.samples
    return Step(sum(losses), seconds, times[0], times[1], times[2], *place, is_finite), rows[:, 7:].any(dim=0).tolist()


def on_step(engine: Any, action: Callable) -> None:
    """Call `action` at `STEP_KNOWN`, which an engine of MONAI's is taught to fire. All ranks must ask."""
    if TrainingEvents.STEP_KNOWN not in engine._allowed_events:
        from rankwise.core.engine.stock_steps import report_steps  # our trainer needs none of it

        report_steps(engine)
    engine.add_event_handler(TrainingEvents.STEP_KNOWN, action)

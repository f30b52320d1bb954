"""Saying where the time goes.

A rank's time in `diagnosis.json` is divided into `start_up` (imports, checking, planning and caching), `data` (waiting
for the loader, and the rank's own transforms), `compute`, `communication` and `halo_exchange` (as far as computing does
not hide them), `waiting` (for a slower rank), `validating`, `saving` and `other` (handlers). `steady_seconds` has the
figures that the verdict rests on.
"""

import logging
import os
import time
from pathlib import Path
from typing import Any

from ignite.engine import Events

from rankwise import owned
from rankwise.core.engine.events import last_step_of, on_begin
from rankwise.core.engine.steps import on_step
from rankwise.core.handlers.records import WARM_UP_STEPS
from rankwise.core.ranks import cores, resources, world
from rankwise.core.ranks.clock import PARTS, STEP_PARTS, clock
from rankwise.core.ranks.job import Job

logger = logging.getLogger(__name__)


class Diagnosis:
    """Gathers all ranks' times, names the limit after `early_steps` and at the end, and writes `diagnosis.json`.

    The verdict rests on stretches of steps alone: what happens between epochs falls unevenly on the ranks.
    """

    def __init__(self, output_dir: str | os.PathLike, early_steps: int = 30) -> None:
        self.path, self.early_steps = Path(output_dir, "diagnosis.json"), early_steps

    def attach(self, engine: Any) -> None:
        on_begin(engine, self._begin)
        engine.add_event_handler(Events.EPOCH_STARTED, self._open_stretch)
        on_step(engine, self._after_step)
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: self._report(engine, aloud=False))
        engine.add_event_handler(Events.COMPLETED | Events.INTERRUPT, lambda: self._report(engine, aloud=True))

    def _begin(self, engine: Any) -> None:
        self.started = Job.active.started if Job.active else time.time()
        self.start_up_seconds = time.time() - self.started
        self.at_start = clock.read()  # a host application runs one trainer many times
        self.steps, self.reached = 0, engine.state.iteration
        self.card: tuple[str, int] | None = None
        self.in_steps = dict.fromkeys((*STEP_PARTS, "without_a_core"), 0.0)
        self.stretch: tuple[dict[str, float], cores.Threads] | None = None

    def _open_stretch(self, engine: Any) -> None:
        if self.reached < last_step_of(engine, engine.state.epoch):
            self.stretch = clock.read(), cores.read_threads()

    def _close_stretch(self) -> None:
        if self.stretch:
            (before, threads), now, self.stretch = self.stretch, clock.read(), None
            for part in STEP_PARTS:
                self.in_steps[part] += now.get(part, 0.0) - before.get(part, 0.0)
            self.in_steps["without_a_core"] += cores.seconds_without_a_core(threads, cores.read_threads())

    def _after_step(self, engine: Any) -> None:
        step = engine.state.last_step
        self.steps, self.reached, left = self.steps + 1, step.number, last_step_of(engine) - step.number
        if self.steps == WARM_UP_STEPS and left >= WARM_UP_STEPS:
            self.in_steps, self.stretch = dict.fromkeys(self.in_steps, 0.0), None
        if step.number == last_step_of(engine, step.epoch):
            self._close_stretch()
        if self.steps == self.early_steps and left:
            self._report(engine, aloud=True)
        if self.stretch is None:
            self._open_stretch(engine)

    def _report(self, engine: Any, aloud: bool) -> None:
        self._close_stretch()
        loader = getattr(engine, "loader", engine.data_loader)
        seconds = {part: total - self.at_start.get(part, 0.0) for part, total in clock.read().items()}
        seconds["start_up"] = self.start_up_seconds
        mine = {
            "rank": world.current().rank,
            "wall_seconds": round(time.time() - self.started, 3),
            "seconds": {part: round(seconds.get(part, 0.0), 3) for part in PARTS},
            "steady_seconds": {part: round(value, 4) for part, value in self.in_steps.items()},
        }
        if aloud and engine.state.device.type == "cuda":  # the driver takes a while to answer
            from rankwise.core.ranks import cards

            self.card = cards.users(engine.state.device)
        with clock.measure("waiting"):
            ranks, slots, used = zip(*world.gather([mine, len(getattr(loader, "slots", [0])), self.card]), strict=True)
        for rank, card in zip(ranks, used, strict=True):
            rank["device_is_shared"] = bool(card) and card[1] > sum(other[0] == card[0] for other in used if other)
        if not (world.current().is_leader and self.steps):
            return
        from rankwise.core.handlers.verdict import Circumstances, diagnose  # only rank 0 needs it

        dataset = getattr(loader, "dataset", None)
        circumstances = Circumstances(
            slots := tuple(filter(None, slots)),
            getattr(loader, "workers", getattr(loader, "num_workers", 0)),
            cache_exceeds_memory=getattr(dataset, "stored_bytes", 0) > resources.available_memory_bytes(),
            device_is_shared=any(rank["device_is_shared"] for rank in ranks),
            ranks_per_patch=getattr(loader, "team_size", 1),
            has_batch_scale=hasattr(loader, "batch_scale"),
        )
        bound, sentence = diagnose([rank["steady_seconds"] for rank in ranks[: len(slots)]], circumstances)
        if aloud:
            logger.info("%s", sentence)
        report = {"bound": bound, "summary": sentence, "steps": self.steps, "wall_seconds": mine["wall_seconds"]}
        with clock.measure("saving"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            owned.write_json(self.path, {**report, "ranks": ranks})

"""Recording a few steps with torch's profiler."""

import logging
import os
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Events

from rankwise import owned
from rankwise.core.engine.events import last_step_of, on_begin
from rankwise.core.engine.steps import on_step
from rankwise.core.handlers.records import WARM_UP_STEPS
from rankwise.core.ranks import world
from rankwise.core.ranks.clock import clock
from rankwise.files import sha256

logger = logging.getLogger(__name__)


class Profiler:
    """Records `steps` steps after the warm-up, as a Chrome trace for each rank in `output_dir/profile`."""

    def __init__(self, output_dir: str | os.PathLike, steps: int) -> None:
        self.folder, self.steps = Path(output_dir, "profile"), steps
        self.profiler: Any = None

    def attach(self, engine: Any) -> None:
        if self.steps:
            on_begin(engine, self._begin)
            on_step(engine, lambda engine: self._after(engine.state.last_step.number))
            engine.add_event_handler(Events.COMPLETED | Events.INTERRUPT, self._finish)

    def _begin(self, engine: Any) -> None:
        left = last_step_of(engine) - (done := engine.state.iteration)
        steps = min(self.steps, left)
        self.first = done + min(WARM_UP_STEPS, left - steps)
        self.last = self.first + steps
        self._after(done)

    def _after(self, step: int) -> None:
        if step == self.last:
            self._finish()
        elif step == self.first:
            self.profiler = torch.profiler.profile()
            self.profiler.start()

    def _finish(self) -> None:
        if self.profiler is None:
            return
        path = self.folder / f"rank_{world.current().rank}.json"
        with clock.measure("saving"):
            self.profiler.stop()
            path.parent.mkdir(parents=True, exist_ok=True)
            owned.remove(path)
            self.profiler.export_chrome_trace(str(path))
            owned.sign(path, sha256(path))
        self.profiler = None
        logger.info("The profiler's traces are in %s; open them in Perfetto.", path.parent)

"""Showing how a run is doing."""

import logging
import math
import sys
import time
from datetime import timedelta
from typing import Any

from ignite.engine import Events
from tqdm import tqdm

from rankwise.core.engine.events import last_step_of, on_begin
from rankwise.core.engine.steps import Step, on_step
from rankwise.core.ranks import world
from rankwise.wording import counted

logger = logging.getLogger(__name__)


class ProgressLogger:
    """Shows loss, speed and time left: a bar on a terminal, and a plain line every `line_seconds` in the log."""

    def __init__(self, line_seconds: float = 30.0) -> None:
        self.line_seconds = line_seconds

    def attach(self, engine: Any) -> None:
        on_begin(engine, self._open)
        on_step(engine, self._after_step)
        engine.add_event_handler(Events.COMPLETED | Events.INTERRUPT, lambda: self.bar.close())

    def _open(self, engine: Any) -> None:
        self.total, self.first = last_step_of(engine), engine.state.iteration
        self.steps: list[Step] = []
        self.shown = self.began = time.monotonic()
        layout, is_seen = "{percentage:3.0f}%|{bar}| {desc}", world.current().is_leader and sys.stderr.isatty()
        self.bar = tqdm(total=self.total, initial=self.first, disable=not is_seen, bar_format=layout)

    def _after_step(self, engine: Any) -> None:
        state, now, step = engine.state, time.monotonic(), engine.state.last_step
        self.steps.append(step)
        line_is_due = now - self.shown >= self.line_seconds or step.number in (self.first + 1, self.total)
        if self.bar.disable and not line_is_due:
            return
        losses = [step.loss for step in self.steps if math.isfinite(step.loss)] or [math.nan]
        speed = sum(step.samples for step in self.steps) / sum(step.seconds for step in self.steps)
        left = timedelta(seconds=round((now - self.began) / (step.number - self.first) * (self.total - step.number)))
        text = f"Epoch {step.epoch}/{state.max_epochs}, step {step.number}/{self.total}: "
        text += f"loss {sum(losses) / len(losses):.4f}, {speed:.4g} samples/s, {left} left"
        if skipped := getattr(state, "skipped_steps", 0):
            text += f"; {counted(skipped, 'step')} skipped as not finite"
        self.bar.set_description_str(text, refresh=False)
        self.bar.update()
        if line_is_due:
            if world.current().is_leader:
                logger.info("%s", text)
            self.shown, self.steps = now, []

"""Handlers that keep the record of a run. Rank 0 writes it."""

import logging
import math
import sys
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

from ignite.engine import Events
from tqdm import tqdm

import rankwise
from rankwise import owned
from rankwise.core.engine.trainer import Trainer, TrainingEvents
from rankwise.core.handlers.records import MetricsLog, Record, read_records
from rankwise.core.ranks import world
from rankwise.errors import UserError
from rankwise.reading import read_json
from rankwise.segmentation.plan import trust
from rankwise.segmentation.report.scores import describe
from rankwise.wording import counted

logger = logging.getLogger(__name__)


def step_record(trainer: Trainer) -> Record:
    """The step that has just ended. Its times are means over the ranks that train."""
    step = trainer.state.last_step
    times = {"data_s": step.data_seconds, "compute_s": step.compute_seconds, "sync_s": step.sync_seconds}
    return {
        "kind": "train",
        "step": step.number,
        "epoch": step.epoch,
        "loss": step.loss if math.isfinite(step.loss) else None,
        "lr": step.learning_rate,
        "samples_per_second": round(trainer.loader.global_batch_size / step.seconds, 4),
        **{name: round(sum(seconds) / len(seconds), 6) for name, seconds in times.items()},
        **({} if step.is_finite else {"skipped": True}),
    }


def validation_record(trainer: Trainer) -> Record | None:
    """The validation of the epoch that has just ended, if it had one."""
    state = trainer.state
    return state.summary and {"kind": "validation", "step": state.iteration, "epoch": state.epoch, **state.summary}


class MetricsWriter:
    """Writes `metrics.jsonl` and TensorBoard's events, and in `run.json` the options and each start of the run."""

    def attach(self, trainer: Trainer) -> None:
        if world.current().is_leader:
            trainer.add_event_handler(TrainingEvents.READY, self._open)
            trainer.add_event_handler(TrainingEvents.STEP_KNOWN, lambda: self.log.add(step_record(trainer)))
            trainer.add_event_handler(Events.EPOCH_COMPLETED, self._after_epoch)
            trainer.add_event_handler(Events.COMPLETED | Events.INTERRUPT, lambda: self.log.close())

    def _open(self, trainer: Trainer) -> None:
        job, state = trainer.job, trainer.state
        last = {"train": state.iteration, "validation": state.iteration - state.epoch_is_open}
        last["epoch"] = last["validation"]
        kept = [r for r in read_records(job.output_dir) if job.hosted or 0 < r["step"] <= last.get(r["kind"], 0)]
        self.log = MetricsLog(job.output_dir, kept)
        starts: list[Any] = []
        with suppress(UserError):
            starts = read_json(job.output_dir / "run.json")["starts"] if state.is_resumed else []
        start = {"time": time.strftime("%Y-%m-%d %H:%M:%S"), "step": state.iteration, "ranks": world.current().size}
        start |= {"device": job.device.type, "precision": job.precision, "threads": job.threads, "workers": job.workers}
        start |= {**state.tuning["chosen"], "ranks_per_patch": job.options.ranks_per_patch}
        run = {"version": rankwise.__version__, "options": vars(job.options), "starts": [*starts, start]}
        run["batch_scale"] = {"value": trainer.batch_scale, "changes": trainer.scaled_values()}
        owned.write_json(job.output_dir / "run.json", {**run, **job.provenance})
        trust.remember(job.output_dir / "run.json", job.provenance, trainer.plan.network)

    def _after_epoch(self, trainer: Trainer) -> None:
        if metrics := trainer.state.recorded:  # those of training
            self.log.add({"kind": "epoch", "step": trainer.state.iteration, "epoch": trainer.state.epoch, **metrics})
        if record := validation_record(trainer):
            self.log.add(record)


class ProgressLogger:
    """Shows loss, speed and time left: a bar on a terminal, and a plain line every `line_seconds` in the log."""

    def __init__(self, line_seconds: float = 30.0) -> None:
        self.line_seconds = line_seconds

    def attach(self, trainer: Trainer) -> None:
        if world.current().is_leader:
            trainer.add_event_handler(TrainingEvents.READY, self._open)
            trainer.add_event_handler(TrainingEvents.STEP_KNOWN, self._after_step)
            trainer.add_event_handler(Events.EPOCH_COMPLETED, self._after_epoch)
            trainer.add_event_handler(Events.COMPLETED | Events.INTERRUPT, lambda: self.bar.close())
            trainer.add_event_handler(
                Events.COMPLETED, lambda: logger.info("Models are in %s.", trainer.job.models_dir)
            )

    def _open(self, trainer: Trainer) -> None:
        state = trainer.state
        self.total, self.first = trainer.total_steps, state.iteration
        self.steps: list[Any] = []
        self.shown = self.began = time.monotonic()
        layout = "{percentage:3.0f}%|{bar}| {desc}"
        self.bar = tqdm(total=self.total, initial=self.first, disable=not sys.stderr.isatty(), bar_format=layout)

    @staticmethod
    def _after_epoch(trainer: Trainer) -> None:
        state = trainer.state
        if state.summary:
            best = max(state.scores, key=state.scores.get)
            note = "The best so far." if best == state.epoch else f"The best is epoch {best}."
            logger.info("Validation after epoch %d: %s. %s", state.epoch, describe(state.summary), note)

    def _after_step(self, trainer: Trainer) -> None:
        state, now, step = trainer.state, time.monotonic(), trainer.state.last_step
        self.steps.append(step)
        line_is_due = now - self.shown >= self.line_seconds or step.number in (self.first + 1, self.total)
        if self.bar.disable and not line_is_due:
            return
        losses = [step.loss for step in self.steps if math.isfinite(step.loss)] or [math.nan]
        speed = len(self.steps) * trainer.loader.global_batch_size / sum(step.seconds for step in self.steps)
        left = timedelta(seconds=round((now - self.began) / (step.number - self.first) * (self.total - step.number)))
        text = f"Epoch {step.epoch}/{state.max_epochs}, step {step.number}/{self.total}: "
        text += f"loss {sum(losses) / len(losses):.4f}, {speed:.4g} samples/s, {left} left"
        if state.skipped_steps:
            text += f"; {counted(state.skipped_steps, 'step')} skipped as not finite"
        self.bar.set_description_str(text, refresh=False)
        self.bar.update()
        if line_is_due:
            logger.info("%s", text)
            self.shown, self.steps = now, []

"""Making a run's records, and writing them."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ignite.engine import Events
from monai.utils import ensure_tuple

from rankwise.core.engine.events import last, last_step_of, on_begin
from rankwise.core.engine.metrics import plain
from rankwise.core.engine.steps import on_step
from rankwise.core.handlers.records import KINDS, MetricsLog, Record, read_records
from rankwise.core.ranks import world


class Recorder:
    """Makes a run's records, and on rank 0 hands them to a subclass's `open`, `add` and `close`.

    Args:
        validator: the evaluator whose results are recorded, or a list of them.
    """

    def __init__(self, validator: Any = None) -> None:
        self.validator, self.is_open = validator, False

    def attach(self, engine: Any) -> None:
        self.engine = engine
        on_step(engine, self._after_step)
        on_begin(engine, lambda _: self._record(None))
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._after_epoch)
        last(engine, Events.COMPLETED, partial(self._close, True))
        engine.add_event_handler(Events.INTERRUPT, self._close, False)
        for validator in ensure_tuple(self.validator or ()):
            validator.add_event_handler(Events.COMPLETED, self._after_validation)

    def _record(self, record: Record | None) -> None:
        if world.current().is_leader and not self.is_open:
            self.is_open = True
            self.open(self.engine)
        if record and self.is_open:
            self.add(record)

    def _after_step(self, engine: Any) -> None:
        """Its times are means over the ranks that train."""
        step = engine.state.last_step
        times = {"data_s": step.data_seconds, "compute_s": step.compute_seconds, "sync_s": step.sync_seconds}
        record = {"kind": "train", "step": step.number, "epoch": step.epoch, "loss": plain(step.loss)}
        record |= {"lr": step.learning_rate, "samples_per_second": round(step.samples / step.seconds, 4)}
        record |= {name: round(sum(seconds) / len(seconds), 6) for name, seconds in times.items()}
        self._record(record if step.is_finite else {**record, "skipped": True})

    def _after_epoch(self) -> None:
        state = self.engine.state
        if metrics := getattr(state, "recorded", None) or plain(state.metrics):  # those of training
            self._record({"kind": "epoch", "step": state.iteration, "epoch": state.epoch, **metrics})

    def _after_validation(self, validator: Any) -> None:
        summary = getattr(validator.state, "summary", None)
        summary = summary or {"cases": len(validator.data_loader.dataset), **plain(validator.state.metrics)}
        if self.engine.state.epoch:  # else the evaluator runs on its own
            place = {"step": self.engine.state.iteration, "epoch": validator.state.epoch}
            self._record({"kind": "validation", **place, **summary})

    def _close(self, is_finished: bool) -> None:
        if self.is_open:
            self.is_open = False
            self.close(is_finished)

    open: Callable[[Any], None]
    add: Callable[[Record], None]
    close: Callable[[bool], None]


class MetricsWriter(Recorder):
    """Writes `metrics.jsonl`. Steps that a resumed run repeats are there once.

    Args:
        tensorboard: mirror the records in TensorBoard's events.
        appends: keep all earlier records, for a host application that runs the trainer again and again.
    """

    def __init__(
        self, output_dir: str | os.PathLike, validator: Any = None, tensorboard: bool = False, appends: bool = False
    ) -> None:
        super().__init__(validator)
        self.folder, self.tensorboard, self.appends = Path(output_dir), tensorboard, appends

    def open(self, engine: Any) -> None:
        step = engine.state.iteration
        repeats_end = getattr(engine.state, "epoch_is_open", False) and step == last_step_of(engine, engine.state.epoch)

        def is_kept(record: Record) -> bool:
            if record["step"] == step and record["kind"] != "train" and repeats_end:
                return False
            return record["kind"] in KINDS and record["step"] <= step and step > 0

        kept = [record for record in read_records(self.folder) if self.appends or is_kept(record)]
        self.log = MetricsLog(self.folder, kept, self.tensorboard)

    def add(self, record: Record) -> None:
        self.log.add(record)

    def close(self, is_finished: bool) -> None:
        self.log.close()

"""Saving all that a run needs to go on, and going on from it."""

import itertools
import logging
import os
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from ignite.engine import Events
from monai.handlers import EarlyStopHandler

from rankwise.bundle import settings
from rankwise.core.engine.stock import every_handler
from rankwise.core.engine.trainer import Trainer, TrainingEvents
from rankwise.core.handlers import checkpoints
from rankwise.core.ranks import world
from rankwise.errors import UserError
from rankwise.files import remove_partial_files
from rankwise.reading import read_json
from rankwise.segmentation.training import patience
from rankwise.wording import counted

logger = logging.getLogger(__name__)


class Checkpointer:
    """Rank 0 writes checkpoints in the background and chooses the one that all ranks continue from.

    It keeps the state of every handler that has `state_dict` and `load_state_dict`: rank 0's, which all ranks load.
    Under a host application it does nothing.

    Args:
        components: further ids in the config whose arguments must not change between the parts of a run.
    """

    def __init__(self, components: Sequence[str] = ()) -> None:
        self.ids = components
        self.writer = ThreadPoolExecutor(1, "checkpoints")
        self.writing: Future | None = None
        self.saved_at = self.write_seconds = 0.0

    def attach(self, trainer: Trainer) -> None:
        if trainer.job.hosted:
            notice = "The caller supplies the cases or runs the trainer itself, so this run keeps no checkpoints."
            trainer.add_event_handler(Events.STARTED, lambda: logger.warning(notice))
            return
        self.trainer, self.folder = trainer, trainer.job.output_dir / "checkpoints"
        self.handler_states: dict[str, Any] = {}
        trainer.add_event_handler(Events.STARTED, self._resume)
        trainer.add_event_handler(TrainingEvents.READY, self._begin)
        trainer.pause_when(self._is_due, self._save)
        trainer.add_event_handler(TrainingEvents.EPOCH_CLOSED, self._after_epoch)
        trainer.add_event_handler(Events.INTERRUPT, lambda: self._save(wait=True))
        trainer.add_event_handler(TrainingEvents.CLOSED, lambda: self._save(finished=True, wait=True))

    def _resume(self, trainer: Trainer) -> None:
        self.settings = settings.collect(trainer, {id: trainer.job.describe(id) for id in self.ids})
        payload = world.bytes_from_leader(checkpoints.newest_sound(self.folder) if world.current().is_leader else None)
        if not payload:
            return
        saved, state, job = checkpoints.parse(payload), trainer.state, trainer.job
        if changes := self._changes(saved):
            if saved["step"] == 0:
                return  # there is nothing to lose, as after running out of memory in the first step
            raise UserError(
                f"Cannot continue the run in {job.output_dir}: {'; '.join(changes)}. "
                "Change that back, or choose another output_dir."
            )
        trainer.resume(saved)
        self.handler_states = saved["handlers"]
        if not saved["samples_rare"]:  # it began before rare classes were drawn more often
            trainer.loader.rare = None
        limit = "patience" if saved["is_out_of_patience"] else "epochs"
        is_reached = patience.is_spent(trainer) if limit == "patience" else saved["epochs"] == state.max_epochs
        if saved["finished"] and is_reached:
            state.is_finished = True
            logger.info(
                "This run finished at step %d, so there is nothing to do. Raise %s to extend it.", job.step, limit
            )
            return
        logger.info("Resuming after step %d, which ran on %s.", job.step, counted(saved["ranks"], "rank"))
        if saved["precision"] != job.precision:
            logger.warning("The run was in %s and continues in %s.", saved["precision"], job.precision)
        if job.options.cache_mode == "partitioned" and saved["ranks"] != world.current().size:
            logger.warning("The partitioned cache is resharded for this number of ranks, so batches will differ.")

    def _changes(self, saved: dict[str, Any]) -> list[str]:
        job, epochs = self.trainer.job, self.trainer.state.max_epochs
        before, now = dict(saved["settings"]), dict(self.settings)
        if saved["format_version"] == 1:
            before = settings.of_format_1(before, now)
            for name, value in world.from_leader(self._planned_spacing).items():
                before[f"the data's {name}"], now[f"the data's {name}"] = value, self.trainer.plan.data[name]
        before = {key: before.get(key, value) for key, value in now.items()}  # `components` may have changed
        if epochs != saved["epochs"]:  # the schedule's numbers follow its length
            for side in (before, now):
                side["lr_scheduler"] = settings.class_name(side.get("lr_scheduler"))
        if epochs < saved["epochs"]:
            before["epochs"], now["epochs"] = saved["epochs"], epochs
        if job.options.batch_scale != "auto":  # which keeps what the run began with
            before["batch_scale"], now["batch_scale"] = saved["batch_scale"], job.options.batch_scale
        if saved["precision_option"] != job.options.precision:  # `auto` may mean something else on other hardware
            before["precision"], now["precision"] = saved["precision"], job.precision
        return list(itertools.islice(settings.differences(before, now), settings.MOST_DIFFERENCES))

    def _planned_spacing(self) -> dict[str, Any]:
        """A checkpoint of format 1 has no grids, but these sums of its plan follow from the cases' spacing."""
        path = self.trainer.job.models_dir / "plan.json"
        data = read_json(path)["data"] if path.is_file() else {}
        return {name: data[name] for name in ("median_spacing", "preprocessed_voxels") if name in data}

    def _begin(self, trainer: Trainer) -> None:
        if world.current().is_leader:
            remove_partial_files(self.folder)
        for name, handler in self._with_state().items():  # only now, since a handler may reset itself at STARTED
            if name in self.handler_states:
                handler.load_state_dict(self.handler_states[name])
        self.saved_at = time.monotonic()
        if not trainer.state.is_resumed:
            self._save(wait=True)  # from here on, the folder knows whose run it holds

    def _with_state(self) -> dict[str, Any]:
        """By class and count, so that other handlers may come and go around them."""
        found: dict[str, Any] = {}
        for handler in every_handler(self.trainer.handlers):
            holder = handler._handler if isinstance(handler, EarlyStopHandler) else handler
            if hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict"):
                names = (f"{type(handler).__name__} {count}" for count in itertools.count(1))
                found[next(name for name in names if name not in found)] = holder
        return found

    def _is_due(self) -> bool:
        if self.writing and self.writing.done():
            self.writing.result()  # a full disk ends the run now, not at the next save
        seconds = self.trainer.job.options.checkpoint_interval_seconds
        return world.current().is_leader and time.monotonic() - self.saved_at >= seconds

    def _after_epoch(self) -> None:
        """Short epochs of a large network would otherwise spend their time on checkpoints."""
        if self.write_seconds < 1 or time.monotonic() - self.saved_at > 5 * self.write_seconds:
            self._save()

    def _save(self, finished: bool = False, wait: bool = False) -> None:
        if not world.current().is_leader:
            return
        job = self.trainer.job
        with job.clock.measure("saving"):
            if self.writing:
                self.writing.result()
            state = checkpoints.snapshot(self.trainer.progress())
            checkpoints.refuse_unless_finite(state["network"])
            state |= {"finished": finished, "ranks": world.current().size, "precision_option": job.options.precision}
            state["samples_rare"] = self.trainer.loader.rare is not None
            state["is_out_of_patience"] = patience.is_spent(self.trainer)
            handlers = {name: checkpoints.loadable(one.state_dict(), name) for name, one in self._with_state().items()}
            state |= {"settings": self.settings, "handlers": handlers}
            self.saved_at, self.writing = time.monotonic(), self.writer.submit(self._write, state)
            if wait:
                self.writing.result()

    def _write(self, state: dict[str, Any]) -> None:
        began = time.monotonic()
        with suppress(FileNotFoundError), open(self.folder.parent / "metrics.jsonl", "rb") as metrics:
            os.fsync(metrics.fileno())  # after a power cut, the log must reach at least as far as the checkpoint
        checkpoints.save(self.folder, state)
        self.write_seconds = time.monotonic() - began

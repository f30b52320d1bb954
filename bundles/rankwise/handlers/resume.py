"""Saving all that a run needs to go on, and going on from it."""

import itertools
import logging
import os
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
from ignite.engine import Events

from rankwise.config import parser
from rankwise.engine.trainer import Trainer, TrainingEvents
from rankwise.errors import UserError
from rankwise.files import remove_partial_files
from rankwise.handlers import settings
from rankwise.outputs import checkpoints
from rankwise.runtime import world

logger = logging.getLogger(__name__)

# The schedule sets the rate again, and the rest is about the device, not the mathematics.
NOT_RESTORED = ("lr", "fused", "foreach", "capturable")


class Checkpointer:
    """Rank 0 writes checkpoints in the background and chooses the one that all ranks continue from.

    List it after the handlers whose files a checkpoint vouches for. Under a host application it does nothing.

    Args:
        components: ids in the config whose arguments must not change between the parts of a run.
    """

    def __init__(self, components: Sequence[str] = ()) -> None:
        self.ids = components
        self.writing: Future | None = None
        self.saved_at = self.write_seconds = 0.0

    def attach(self, trainer: Trainer) -> None:
        if trainer.job.hosted:
            notice = "The caller supplies the cases or runs the trainer itself, so this run keeps no checkpoints."
            trainer.add_event_handler(Events.STARTED, lambda: logger.warning(notice))
            return
        self.trainer, self.folder = trainer, trainer.job.output_dir / "checkpoints"
        self.components = {id: parser.resolved_config(id) for id in self.ids}
        trainer.add_event_handler(Events.STARTED, self._resume)
        if world.current().is_leader:
            self.writer = ThreadPoolExecutor(1, "checkpoints")
            trainer.add_event_handler(TrainingEvents.READY, self._begin)
            trainer.add_event_handler(Events.ITERATION_COMPLETED, self._after_step)
            trainer.add_event_handler(Events.EPOCH_COMPLETED, self._after_epoch)
            trainer.add_event_handler(Events.INTERRUPT, lambda: self._save(trainer.state.epoch_is_open, wait=True))
            trainer.add_event_handler(Events.COMPLETED, lambda: self._save(False, finished=True, wait=True))

    def _resume(self, trainer: Trainer) -> None:
        self.settings = settings.collect(trainer, self.components)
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
        trainer.network.load_state_dict(saved["network"])
        _load_optimizer(trainer.optimizer, saved["optimizer"])
        if saved["scaler"]:
            trainer.grad_scaler.load_state_dict(saved["scaler"])
        job.step = state.iteration = saved["step"]
        state.epoch, state.epoch_is_open, state.scores = saved["epoch"], saved["epoch_is_open"], saved["scores"]
        state.is_resumed = True
        if saved["epochs"] < state.max_epochs:
            state.extension = saved["epochs"], saved["optimizer"]["param_groups"][0]["lr"]
            state.epoch_is_open = state.iteration < state.epoch * state.epoch_length or state.epoch_is_open
        elif saved["finished"]:
            state.is_finished = True
            logger.info("This run finished at step %d, so there is nothing to do. Raise epochs to extend it.", job.step)
            return
        logger.info("Resuming after step %d, which ran on %d ranks.", job.step, saved["ranks"])
        if saved["precision"] != job.precision:
            logger.warning("The run was in %s and continues in %s.", saved["precision"], job.precision)
        if job.options.cache_mode == "partitioned" and saved["ranks"] != world.current().size:
            logger.warning("The partitioned cache is resharded for this number of ranks, so batches will differ.")

    def _changes(self, saved: dict[str, Any]) -> list[str]:
        job, epochs = self.trainer.job, self.trainer.state.max_epochs
        before, now = dict(saved["settings"]), dict(self.settings)
        if epochs != saved["epochs"]:  # the schedule's numbers follow its length
            for side in (before, now):
                side["lr_scheduler"] = isinstance(side.get("lr_scheduler"), dict) and side["lr_scheduler"]["_target_"]
        if epochs < saved["epochs"]:
            before["epochs"], now["epochs"] = saved["epochs"], epochs
        if saved["precision_option"] != job.options.precision:  # `auto` may mean something else on other hardware
            before["precision"], now["precision"] = saved["precision"], job.precision
        return list(itertools.islice(settings.differences(before, now), settings.MOST_DIFFERENCES))

    def _begin(self, trainer: Trainer) -> None:
        remove_partial_files(self.folder)
        self.saved_at = time.monotonic()
        if not trainer.state.is_resumed:
            self._save(False, wait=True)  # from here on, the folder knows whose run it holds

    def _after_step(self, trainer: Trainer) -> None:
        if self.writing and self.writing.done():
            self.writing.result()  # a full disk ends the run now, not at the next save
        if time.monotonic() - self.saved_at >= trainer.job.options.checkpoint_interval_seconds:
            self._save(True)

    def _after_epoch(self) -> None:
        """Short epochs of a large network would otherwise spend their time on checkpoints."""
        if self.write_seconds < 1 or time.monotonic() - self.saved_at > 5 * self.write_seconds:
            self._save(False)

    def _save(self, epoch_is_open: bool, finished: bool = False, wait: bool = False) -> None:
        trainer, job = self.trainer, self.trainer.job
        with job.clock.measure("saving"):
            if self.writing:
                self.writing.result()
            state = {
                "step": trainer.state.iteration,
                "epoch": trainer.state.epoch,
                "epochs": trainer.state.max_epochs,
                "epoch_is_open": epoch_is_open,
                "finished": finished,
                "scores": dict(trainer.state.scores),
                "ranks": world.current().size,
                "precision": job.precision,
                "precision_option": job.options.precision,
                "settings": self.settings,
                "network": checkpoints.snapshot_weights(trainer.network),
                "optimizer": checkpoints.snapshot(trainer.optimizer.state_dict()),
                "scaler": trainer.grad_scaler.state_dict(),
            }
            self.saved_at, self.writing = time.monotonic(), self.writer.submit(self._write, state)
            if wait:
                self.writing.result()

    def _write(self, state: dict[str, Any]) -> None:
        began = time.monotonic()
        with suppress(FileNotFoundError), open(self.folder.parent / "metrics.jsonl", "rb") as metrics:
            os.fsync(metrics.fileno())  # after a power cut, the log must reach at least as far as the checkpoint
        checkpoints.save(self.folder, state)
        self.write_seconds = time.monotonic() - began


def _load_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    groups = [
        {**theirs, **{key: ours[key] for key in NOT_RESTORED if key in ours}}
        for theirs, ours in zip(saved["param_groups"], optimizer.param_groups, strict=True)
    ]
    optimizer.load_state_dict({**saved, "param_groups": groups})
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            # Fused kernels walk raw memory, so a moment must lie in memory as its parameter does.
            if isinstance(value, torch.Tensor) and value.shape == parameter.shape and value.ndim > 1:
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)

"""Saving all that a run needs to go on, and going on from it."""

import itertools
import json
import logging
import os
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Events

from rankwise.core.engine.events import first, last, pause_when
from rankwise.core.handlers import checkpoints, code
from rankwise.core.ranks import world
from rankwise.core.ranks.clock import clock
from rankwise.errors import UserError
from rankwise.files import remove_partial_files
from rankwise.wording import counted

logger = logging.getLogger(__name__)
MOST_DIFFERENCES = 4
# These are about the device, not the mathematics.
NOT_RESTORED = ("fused", "foreach", "capturable")


class Recipe:
    """What must stay the same for a resumed run to be the same run: `values`, which JSON can hold, and the samples."""

    source = "__main__"  # text that names the modules of the user's own code, which must stay the same too

    def __init__(self, **values: Any) -> None:
        self.values = values

    def describe(self, engine: Any) -> dict[str, Any]:
        """All ranks are asked."""
        samples = engine.loader.describe() if hasattr(engine, "loader") else {}
        return dict(json.loads(json.dumps({**self.values, **samples, "epoch_length": engine.state.epoch_length})))

    def upgrade(self, saved: dict[str, Any]) -> dict[str, Any]:
        """A checkpoint of an earlier format in today's."""
        raise UserError("output_dir holds the checkpoints of another kind of run. Choose another.")

    def differences(self, saved: dict[str, Any], now: dict[str, Any], engine: Any) -> Iterator[str]:
        for name in now | saved["settings"]:
            if (before := saved["settings"].get(name)) != now.get(name):
                yield f"{name} was {json.dumps(before)[:120]} and is now {json.dumps(now.get(name))[:120]}"


class Checkpointer:
    """Continues the run in `folder`, and saves it every `interval_seconds`, after each epoch and on a stop.

    It keeps the engine with its network, optimiser and MONAI's handlers. Our trainer adds every other handler's state.
    Rank 0 writes its own states, in the background, and all ranks load those.

    Args:
        objects: anything else with `state_dict` and `load_state_dict`, by name.
        recipe: a run refuses to continue under another.
    """

    def __init__(
        self,
        folder: str | os.PathLike,
        interval_seconds: float = 600,
        objects: Mapping[str, Any] | None = None,
        recipe: Recipe | None = None,
    ) -> None:
        if type(interval_seconds) not in (int, float) or not interval_seconds >= 0:
            raise UserError(f"checkpoint_interval_seconds cannot be {interval_seconds!r}. Set it to a number from 0.")
        if taken := {"format_version", "step", "engine", "finished", "ranks", "settings"} & {*(objects or ())}:
            raise UserError(f"A checkpoint uses the name {min(taken)!r} itself. Give the object another.")
        self.folder, self.interval_seconds = Path(folder), interval_seconds
        self.objects, self.recipe = dict(objects or {}), recipe or Recipe()
        self.writer = ThreadPoolExecutor(1, "checkpoints")
        self.writing: Future | None = None
        self.saved_at = self.write_seconds = 0.0
        self.saved: dict[str, Any] = {}
        self.before_epoch_end: dict[str, Any] | None = None

    def attach(self, engine: Any) -> None:
        self.engine, engine.state.is_resumed = engine, False
        engine.add_event_handler(Events.STARTED, self._resume)
        last(engine, Events.STARTED, self._load_objects)  # again, after any handler that loads pretrained weights
        last(engine, Events.EPOCH_STARTED, self._claim_folder)
        pause_when(engine, self._is_due, self._save)
        first(engine, Events.EPOCH_COMPLETED, self._hold)
        last(engine, Events.EPOCH_COMPLETED, self._after_epoch)
        first(engine, Events.INTERRUPT, lambda: self._save(wait=True))
        last(engine, Events.COMPLETED, self._finish)

    def _resume(self, engine: Any) -> None:
        state, self.saved_at = engine.state, time.monotonic()
        self.objects |= {name: vars(engine)[name] for name in ("network", "optimizer") if name in vars(engine)}
        if not hasattr(engine, "loader"):
            from rankwise.core.engine.stock_steps import holders_of_state  # our trainer saves its handlers itself

            self.objects |= holders_of_state(engine)
        self.settings, self.is_claimed = self.recipe.describe(engine), False
        self.code = code.digests(self.recipe.source)
        payload = world.bytes_from_leader(checkpoints.newest_sound(self.folder) if world.current().is_leader else None)
        if not payload:
            return
        saved = checkpoints.parse(payload)
        if saved["format_version"] < checkpoints.FORMAT_VERSION:
            saved = self.recipe.upgrade(saved)
        step, epochs = saved["step"], saved["engine"]["max_epochs"]
        changes = code.changes(saved["settings"].pop("code", {}), self.code)[:MOST_DIFFERENCES]
        changes += list(itertools.islice(self.recipe.differences(saved, self.settings, engine), MOST_DIFFERENCES))
        if state.max_epochs < epochs:
            changes.append(f"epochs was {epochs} and is now {state.max_epochs}")
        changes += [f"the checkpoint has no {name}" for name in self.objects.keys() - saved.keys()]
        if changes and step == 0:
            return  # there is nothing to lose, as after running out of memory in the first step
        if changes:
            raise UserError(
                f"Cannot continue the run in {self.folder.parent}: {'; '.join(changes)}. "
                "Change that back, or choose another output_dir."
            )
        self.saved, self.is_claimed = saved, True
        self._load_objects(keep=True)
        state.is_resumed, state.earlier_epochs, state.earlier_ranks = True, epochs, saved["ranks"]
        engine.load_state_dict({**saved["engine"], "max_epochs": state.max_epochs})
        # A handler that has ended the run decides for itself whether it goes on.
        state.is_finished = saved["finished"] and epochs == state.max_epochs and not getattr(state, "ended_by", None)
        if state.is_finished:
            logger.info("This run finished at step %d, so there is nothing to do. Raise epochs to extend it.", step)
            engine.terminate()
        else:
            logger.info("Resuming after step %d, which ran on %s.", step, counted(saved["ranks"], "rank"))

    def _load_objects(self, _: Any = None, keep: bool = False) -> None:
        for name, target in self.objects.items() if self.saved else ():
            state = self.saved[name]
            if isinstance(target, torch.optim.Optimizer):
                for theirs, ours in zip(state["param_groups"], target.param_groups, strict=True):
                    theirs |= {key: ours[key] for key in NOT_RESTORED if key in ours}
            target.load_state_dict(state)
        self.saved = self.saved if keep else {}

    def _claim_folder(self) -> None:
        if world.current().is_leader and not self.writing:
            remove_partial_files(self.folder)
        if not self.is_claimed:
            self.is_claimed = True
            self._save(wait=True)  # from here on, the folder knows whose run it holds

    def _is_due(self) -> bool:
        if self.writing and self.writing.done():
            self.writing.result()  # a full disk ends the run now, not at the next save
        return world.current().is_leader and time.monotonic() - self.saved_at >= self.interval_seconds

    def _state(self) -> dict[str, Any]:
        objects = {name: source.state_dict() for name, source in self.objects.items()}
        return {**objects, "step": self.engine.state.iteration, "engine": self.engine.state_dict()}

    def _hold(self) -> None:
        """A run that is stopped in a validation repeats the epoch's end, so a scheduler must not have stepped yet."""
        self.before_epoch_end = checkpoints.snapshot(self._state(), deep=False)

    def _after_epoch(self) -> None:
        """Short epochs of a large network would otherwise spend their time on checkpoints."""
        self.before_epoch_end = None
        if self.write_seconds < 1 or time.monotonic() - self.saved_at > 5 * self.write_seconds:
            self._save()

    def _finish(self) -> None:
        self._save(finished=True, wait=True)

    def _save(self, finished: bool = False, wait: bool = False) -> None:
        if not world.current().is_leader:
            return
        with clock.measure("saving"):
            if self.writing:
                self.writing.result()
            state = checkpoints.snapshot(self.before_epoch_end or self._state())
            checkpoints.refuse_unless_finite(state.get("network", {}))
            state.update(finished=finished, ranks=world.current().size, settings={**self.settings, "code": self.code})
            self.saved_at, self.writing = time.monotonic(), self.writer.submit(self._write, state)
            if wait:
                self.writing.result()

    def _write(self, state: dict[str, Any]) -> None:
        began = time.monotonic()
        with suppress(FileNotFoundError), open(self.folder.parent / "metrics.jsonl", "rb") as metrics:
            os.fsync(metrics.fileno())  # after a power cut, the log must reach at least as far as the checkpoint
        checkpoints.save(self.folder, state)
        self.write_seconds = time.monotonic() - began

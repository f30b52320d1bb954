"""Handlers that say where the time goes."""

import logging
import time
from typing import Any

import torch
from ignite.engine import Events

from rankwise import owned
from rankwise.core.engine.trainer import Trainer, TrainingEvents
from rankwise.core.handlers.verdict import PARTS, STEP_PARTS, Circumstances, diagnose
from rankwise.core.ranks import cores, resources, world
from rankwise.files import sha256
from rankwise.segmentation.report.run import WARM_UP_STEPS

logger = logging.getLogger(__name__)

# Our own CUDA context and NCCL's buffers are not in torch's books either.
FOREIGN_DEVICE_BYTES = 3 * 2**30


def _steps_left(trainer: Trainer) -> int:
    return trainer.total_steps - trainer.job.step


class Diagnosis:
    """Gathers all ranks' times, names the limit after `early_steps` and at the end, and writes `diagnosis.json`.

    The verdict rests on stretches of steps alone: what happens between epochs falls unevenly on the ranks.
    """

    def __init__(self, early_steps: int = 30) -> None:
        self.early_steps = early_steps

    def attach(self, trainer: Trainer) -> None:
        trainer.add_event_handler(TrainingEvents.READY, self._begin)
        trainer.add_event_handler(Events.EPOCH_STARTED, self._open_stretch)
        trainer.add_event_handler(TrainingEvents.STEP_KNOWN, self._after_step)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: self._report(trainer, aloud=False))
        trainer.add_event_handler(Events.COMPLETED | Events.INTERRUPT, lambda: self._report(trainer, aloud=True))

    def _begin(self, trainer: Trainer) -> None:
        self.start_up_seconds = time.time() - trainer.job.started
        self.at_start = trainer.job.clock.read()  # a host application runs one trainer many times
        self.steps = 0
        self.in_steps = dict.fromkeys((*STEP_PARTS, "without_a_core"), 0.0)
        self.stretch: tuple[dict[str, float], cores.Threads] | None = None

    def _open_stretch(self, trainer: Trainer) -> None:
        if trainer.job.step < trainer.last_step_of(trainer.state.epoch):
            self.stretch = trainer.job.clock.read(), cores.read_threads()

    def _close_stretch(self, trainer: Trainer) -> None:
        if self.stretch:
            (before, threads), now, self.stretch = self.stretch, trainer.job.clock.read(), None
            for part in STEP_PARTS:
                self.in_steps[part] += now.get(part, 0.0) - before.get(part, 0.0)
            self.in_steps["without_a_core"] += cores.seconds_without_a_core(threads, cores.read_threads())

    def _after_step(self, trainer: Trainer) -> None:
        self.steps += 1
        if self.steps == WARM_UP_STEPS and _steps_left(trainer) >= WARM_UP_STEPS:
            self.in_steps, self.stretch = dict.fromkeys(self.in_steps, 0.0), None
        if trainer.state.last_step.number == trainer.last_step_of(trainer.state.last_step.epoch):
            self._close_stretch(trainer)
        if self.steps == self.early_steps and _steps_left(trainer):
            self._report(trainer, aloud=True)
        if self.stretch is None:
            self._open_stretch(trainer)

    def _report(self, trainer: Trainer, aloud: bool) -> None:
        self._close_stretch(trainer)
        job, training = trainer.job, trainer.loader.training_ranks
        seconds = {part: total - self.at_start.get(part, 0.0) for part, total in job.clock.read().items()}
        seconds["start_up"] = self.start_up_seconds
        mine = {
            "rank": world.current().rank,
            "wall_seconds": round(time.time() - job.started, 3),
            "seconds": {part: round(seconds.get(part, 0.0), 3) for part in PARTS},
            "steady_seconds": {part: round(value, 4) for part, value in self.in_steps.items()},
            "device_is_shared": _device_is_shared(job.device),
        }
        with job.clock.measure("waiting"):
            ranks = world.gather(mine)
        if not (world.current().is_leader and self.steps):
            return
        circumstances = Circumstances(
            [len(trainer.loader.slots_of(rank)) for rank in range(training)],
            job.workers,
            cache_exceeds_memory=trainer.state.cache_bytes > resources.available_memory_bytes(),
            device_is_shared=any(rank["device_is_shared"] for rank in ranks),
            ranks_per_patch=job.options.ranks_per_patch,
        )
        bound, sentence = diagnose([rank["steady_seconds"] for rank in ranks[:training]], circumstances)
        if aloud:
            logger.info("%s", sentence)
        report = {"bound": bound, "summary": sentence, "steps": self.steps, "wall_seconds": mine["wall_seconds"]}
        with job.clock.measure("saving"):
            owned.write_json(job.output_dir / "diagnosis.json", {**report, "ranks": ranks})


def _device_is_shared(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    free, total = torch.cuda.mem_get_info(device)
    return total - free - torch.cuda.memory_reserved(device) > FOREIGN_DEVICE_BYTES


class Profiler:
    """Records the option `profile_steps` steps after the warm-up, as a Chrome trace for each rank in `profile/`."""

    def __init__(self) -> None:
        self.profiler: Any = None

    def attach(self, trainer: Trainer) -> None:
        if trainer.job.options.profile_steps:
            trainer.add_event_handler(TrainingEvents.READY, self._begin)
            trainer.add_event_handler(TrainingEvents.STEP_KNOWN, self._after_step)
            trainer.add_event_handler(Events.COMPLETED | Events.INTERRUPT, self._finish)

    def _begin(self, trainer: Trainer) -> None:
        steps = min(trainer.job.options.profile_steps, _steps_left(trainer))
        self.first = trainer.job.step + min(WARM_UP_STEPS, _steps_left(trainer) - steps)
        self.last = self.first + steps
        self._after_step(trainer)

    def _after_step(self, trainer: Trainer) -> None:
        if trainer.job.step == self.last:
            self._finish(trainer)
        elif trainer.job.step == self.first:
            self.profiler = torch.profiler.profile()
            self.profiler.start()

    def _finish(self, trainer: Trainer) -> None:
        if self.profiler is None:
            return
        path = trainer.job.output_dir / "profile" / f"rank_{world.current().rank}.json"
        with trainer.job.clock.measure("saving"):
            self.profiler.stop()
            path.parent.mkdir(parents=True, exist_ok=True)
            owned.remove(path)
            self.profiler.export_chrome_trace(str(path))
            owned.sign(path, sha256(path))
        self.profiler = None
        logger.info("The profiler's traces are in %s; open them in Perfetto.", path.parent)

"""Handlers that say where the time goes."""

import logging
import time
from typing import Any

import torch
from ignite.engine import Events

from rankwise.engine.trainer import Trainer, TrainingEvents
from rankwise.files import write_json
from rankwise.outputs.diagnosis import PARTS, STEP_PARTS, Circumstances, diagnose
from rankwise.runtime import resources, world
from rankwise.runtime.clock import seconds_without_a_core
from rankwise.sampling.order import slots_of

logger = logging.getLogger(__name__)

# The first steps pay for compiling, autotuning and filling the loader's queue.
WARM_UP_STEPS = 3
# Our own CUDA context and NCCL's buffers are not in torch's books either.
FOREIGN_DEVICE_BYTES = 3 * 2**30


class Diagnosis:
    """Gathers all ranks' times, names the limit after `early_steps` and at the end, and writes `diagnosis.json`."""

    def __init__(self, early_steps: int = 30) -> None:
        self.early_steps = early_steps

    def attach(self, trainer: Trainer) -> None:
        trainer.add_event_handler(TrainingEvents.READY, self._begin)
        trainer.add_event_handler(Events.EPOCH_STARTED, self._skip_wait)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._after_step)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: self._report(trainer, aloud=False))
        trainer.add_event_handler(Events.COMPLETED | Events.INTERRUPT, lambda: self._report(trainer, aloud=True))

    def _begin(self, trainer: Trainer) -> None:
        self.start_up_seconds = time.time() - trainer.job.started
        self.steps = 0
        self._start_counting(trainer)

    def _start_counting(self, trainer: Trainer) -> None:
        self.before, self.without_a_core = trainer.job.clock.read(), 0.0
        self._skip_wait()

    def _skip_wait(self) -> None:
        """Waiting for a core counts during steps only."""
        self.waited = seconds_without_a_core()

    def _after_step(self, trainer: Trainer) -> None:
        self.steps += 1
        waited = seconds_without_a_core()
        self.without_a_core += waited - self.waited
        self.waited = waited
        state = trainer.state
        if self.steps == WARM_UP_STEPS and state.iteration + WARM_UP_STEPS <= state.max_epochs * state.epoch_length:
            self._start_counting(trainer)
        if self.steps == self.early_steps:
            self._report(trainer, aloud=True)

    def _report(self, trainer: Trainer, aloud: bool) -> None:
        job, loader, seconds = trainer.job, trainer.loader, trainer.job.clock.read()
        steady = {part: seconds.get(part, 0.0) - self.before.get(part, 0.0) for part in STEP_PARTS}
        mine = {
            "steady": {**steady, "without_a_core": self.without_a_core},
            "seconds": {
                part: round({**seconds, "start_up": self.start_up_seconds}.get(part, 0.0), 3) for part in PARTS
            },
            "wall_seconds": round(time.time() - job.started, 3),
            "device_is_shared": _device_is_shared(job.device),
        }
        ranks = world.gather(mine)
        if not (world.current().is_leader and self.steps):
            return
        circumstances = Circumstances(
            [len(slots_of(rank, len(ranks), loader.global_batch_size)) for rank in range(loader.training_ranks)],
            job.workers,
            cache_exceeds_memory=loader.dataset.stored_bytes > resources.available_memory_bytes(),
            device_is_shared=any(rank["device_is_shared"] for rank in ranks),
        )
        bound, sentence = diagnose([rank["steady"] for rank in ranks[: loader.training_ranks]], circumstances)
        if aloud:
            logger.info("%s", sentence)
        report = {"bound": bound, "summary": sentence, "steps": self.steps, "wall_seconds": mine["wall_seconds"]}
        parts = [{"rank": n, "wall_seconds": r["wall_seconds"], "seconds": r["seconds"]} for n, r in enumerate(ranks)]
        write_json(job.output_dir / "diagnosis.json", {**report, "ranks": parts})


def _device_is_shared(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    free, total = torch.cuda.mem_get_info(device)
    return total - free - torch.cuda.memory_reserved(device) > FOREIGN_DEVICE_BYTES


class Profiler:
    """Records the option `profile_steps` steps after the warm-up, as a Chrome trace for each rank in `profile/`."""

    def attach(self, trainer: Trainer) -> None:
        if trainer.job.options.profile_steps:
            trainer.add_event_handler(TrainingEvents.READY, self._begin)
            trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: self.profiler.step())
            trainer.add_event_handler(Events.COMPLETED | Events.INTERRUPT, lambda: self.profiler.stop())

    def _begin(self, trainer: Trainer) -> None:
        state, steps = trainer.state, trainer.job.options.profile_steps
        path = trainer.job.output_dir / "profile" / f"rank_{world.current().rank}.json"

        def export(profiler: Any) -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            profiler.export_chrome_trace(str(path))
            logger.info("The profiler's traces are in %s; open them in Perfetto.", path.parent)

        warm_up = min(WARM_UP_STEPS, max(state.max_epochs * state.epoch_length - state.iteration - steps, 0))
        schedule = torch.profiler.schedule(wait=0, warmup=warm_up, active=steps, repeat=1)
        self.profiler = torch.profiler.profile(schedule=schedule, on_trace_ready=export)
        self.profiler.start()

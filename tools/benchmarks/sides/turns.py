"""The handler by which a job takes its turns; see `benchmarks.turns`."""

import os
import time
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Events

from benchmarks.sides import meters
from rankwise.core.ranks.clock import clock


class Turns:
    """A finished turn leaves a file for each process. `sizes` are the sides' numbers of processes."""

    def __init__(self, folder: str, sizes: list[int], side: int, rounds: int, steps: int) -> None:
        self.folder, self.sizes, self.side, self.rounds, self.steps = Path(folder), sizes, side, rounds, steps
        self.turn, self.began = -1, 0.0
        self.kept: dict[int, int] = {}
        self.result: dict[str, Any] = {"steps": [], "losses": []}

    def attach(self, trainer: Any) -> None:
        self.hooks = torch.autograd.graph.saved_tensors_hooks(self._note, lambda tensor: tensor)
        trainer.add_event_handler(Events.ITERATION_STARTED(once=1), self._before_first)
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=1), self._after_first)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._after_step)
        trainer.state.turns = self.result

    def _note(self, tensor: torch.Tensor) -> torch.Tensor:
        self.kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    def _before_first(self) -> None:
        self.hooks.__enter__()

    def _after_first(self, trainer: Any) -> None:
        self.hooks.__exit__()
        weights = {parameter.untyped_storage().data_ptr() for parameter in trainer.network.parameters()}
        self.result["activation_mib"] = sum(size for at, size in self.kept.items() if at not in weights) / 2**20

    def _after_step(self, trainer: Any) -> None:
        timed, step = trainer.state.iteration - meters.WARM_UP_STEPS, trainer.state.last_step
        self.result["losses"].append(step.loss)
        if timed > 0:
            parts = {part: seconds - self.parts.get(part, 0.0) for part, seconds in clock.read().items()}
            self.result["steps"].append({"seconds": time.perf_counter() - self.began, **parts})
        if timed >= 0 and timed % self.steps == 0:
            (self.folder / f"turn{self.turn}_{os.getpid()}").touch()
            last = self.rounds * len(self.sizes)  # at the end, wait too: saving would disturb the others
            self.turn = min(timed // self.steps * len(self.sizes) + self.side, last)
            needed = self.sizes[(self.turn - 1) % len(self.sizes)] if self.turn else sum(self.sizes)
            while len(list(self.folder.glob(f"turn{self.turn - 1}_*"))) < needed:
                time.sleep(0.05)
            self.result["peak_mib"] = meters.peak_mib()
        self.parts: dict[str, float] = clock.read()
        self.began = time.perf_counter()

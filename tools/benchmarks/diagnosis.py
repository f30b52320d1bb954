"""What the diagnosis says of a healthy run, and what it costs: `python -m benchmarks.diagnosis`, on an idle machine.

Two ranks train the quick DynUNet recipe on phantoms of Hippocampus's size. Costs are timed directly on rank 0, since a
share this small would be lost in the noise between two runs.
"""

import json
import time
import timeit
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import workspace
from rankwise.files import write_json
from rankwise.reading import read_json
from rankwise_tools import catalogue
from rankwise_tools.running.launch import bundle_command, run_ranks

EPOCHS, STEPS_PER_EPOCH = 3, 25


class Stopwatch:
    """A handler that times the methods of `Diagnosis` and `Reporter`, and the clock's work in a step."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.seconds: dict[str, float] = defaultdict(float)

    def attach(self, trainer: Any) -> None:
        from ignite.engine import Events

        import rankwise

        if rankwise.whoami().is_leader:
            for handlers in trainer._event_handlers.values():
                handlers[:] = [(self._timed(handler), *arguments) for handler, *arguments in handlers]
            trainer.add_event_handler(Events.COMPLETED, self._write)

    def _timed(self, handler: Callable) -> Callable:
        def timed(*arguments: Any, **named: Any) -> None:
            began = time.perf_counter()
            handler(*arguments, **named)
            self.seconds[handler.__qualname__] += time.perf_counter() - began

        return timed if getattr(handler, "__qualname__", "").startswith(("Diagnosis.", "Reporter.")) else handler

    def _write(self, trainer: Any) -> None:
        from rankwise.core.ranks.clock import Clock, Mark

        clock = Clock()

        def clock_work() -> None:
            for part in ("data", "compute", "waiting", "waiting"):
                with clock.measure(part):
                    Mark(trainer.job.device)

        self.seconds["clock"] = timeit.timeit(clock_work, number=trainer.state.iteration)
        write_json(self.path, self.seconds)


def run() -> dict[str, Any]:
    with workspace.scratch() as root:
        stopwatch = {"_target_": "benchmarks.diagnosis.Stopwatch", "path": str(root / "costs.json")}
        write_json(root / "overlay.json", {"+train#handlers": [stopwatch]})
        configs = catalogue.config_files("dynunet_ddp", quick=True, overlay=str(root / "overlay.json"), ranks=2)
        flags = {"dataset_dir": workspace.organs()["raw"], "cache_dir": root / "cache", "output_dir": root / "run"}
        command = bundle_command(configs, {**flags, "epochs": EPOCHS, "steps_per_epoch": STEPS_PER_EPOCH})
        quietly = ["sh", "-c", 'PYTHONPATH=$0 exec "$@" >&2', str(workspace.ROOT / "tools")]
        if run_ranks([*quietly, *command], 2):
            raise RuntimeError("The run failed; its message is above.")
        found, costs = read_json(root / "run" / "diagnosis.json"), read_json(root / "costs.json")
    ranks = found["ranks"]
    training = ranks[0]["wall_seconds"] - ranks[0]["seconds"]["start_up"]
    return {
        "bound": found["bound"],
        "steady_seconds": [rank["steady_seconds"] for rank in ranks],
        "parts_over_wall": [sum(rank["seconds"].values()) / rank["wall_seconds"] for rank in ranks],
        "diagnosis_share": sum(seconds for name, seconds in costs.items() if "Reporter" not in name) / training,
        "seconds": costs,
    }


if __name__ == "__main__":
    print(json.dumps(run(), indent=4))

"""Two jobs on one machine, through `rankwise folds` and started naively: `python -m benchmarks.shared_machine`.

The quick DynUNet recipe on phantoms of Hippocampus's size. Speeds are samples a second, over steps during which all
jobs were training. A naive job is plain `python -m monai.bundle run`, which takes the whole machine for its own.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import workspace
from rankwise.segmentation.report.run import Run
from rankwise_tools import catalogue
from rankwise_tools.arguments import as_flags
from rankwise_tools.running.launch import bundle_command
from rankwise_tools.running.scale import ENDLESS, watch

STEPS = 50
NAIVE_STEPS = 10  # they can take seconds each


def _speeds(commands: Sequence[Sequence[str]], folders: Sequence[Path], steps: int) -> list[float]:
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    processes = [subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) for command in commands]

    def check() -> None:
        if any(process.poll() is not None for process in processes):
            raise RuntimeError("A job ended early; its message is above.")

    try:
        return watch(folders, steps, check)
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            process.wait()


def run() -> dict[str, Any]:
    """`kept` is the slower job's speed over that of one job alone, started the same way."""
    with workspace.scratch() as root:
        flags = {"dataset_dir": workspace.organs()["raw"], "cache_dir": root / "cache", **ENDLESS}

        def in_slots(name: str, folds: list[int]) -> list[float]:
            own = as_flags({**flags, "slots": 2, "folds": ",".join(map(str, folds)), "output_dir": root / name})
            command = [sys.executable, "-m", "rankwise_tools", "folds", "dynunet_ddp", "--quick", *own]
            return _speeds([command], [root / name / f"fold_{fold}" for fold in folds], STEPS)

        def naively(names: list[str], steps: int) -> list[float]:
            configs = catalogue.config_files("dynunet_ddp", quick=True)
            commands = [bundle_command(configs, {**flags, "output_dir": root / name}) for name in names]
            return _speeds(commands, [root / name for name in names], steps)

        def side(alone: list[float], two: list[float], folder: Path) -> dict[str, Any]:
            return {"alone": alone[0], "two": two, "kept": min(two) / alone[0], "bound": Run(folder).diagnosis["bound"]}

        return {
            "folds": side(in_slots("alone", [0]), in_slots("two", [0, 1]), root / "two" / "fold_0"),
            "naive": side(naively(["a"], STEPS), naively(["b", "c"], NAIVE_STEPS), root / "b"),
        }


if __name__ == "__main__":
    print(json.dumps(run(), indent=4))

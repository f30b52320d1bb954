"""Dice for a budget, and how much of it a run takes: `python -m benchmarks.minutes [--minutes 5 15 45] [TASK ...]`.

Each run is one command from a cold cache, on two cores or one GPU. Tune on other folds than the one that you quote.
"""

import argparse
import subprocess
import sys
import time
from typing import Any

from benchmarks import workspace
from benchmarks.processes import usable_cores
from benchmarks.quick_curves import yardstick
from rankwise.core.handlers.records import read_records
from rankwise.reading import read_json

TASKS = ("Task04_Hippocampus", "ACDC", "OpenKBP", "CHAOS")


def one_run(task: str, minutes: float, bundle: str, fold: int) -> dict[str, Any]:
    with workspace.scratch() as scratch:
        command = ["taskset", "--cpu-list", ",".join(map(str, usable_cores()[:2]))] if not workspace.has_cuda() else []
        command += [sys.executable, "-m", "rankwise_tools", "launch", bundle, f"--nproc={2 if command else 1}"]
        command += [f"--dataset_dir={workspace.public(task)}", f"--fold={fold}", f"--minutes={minutes}"]
        began = time.monotonic()
        subprocess.run(
            [*command, f"--output_dir={scratch}/run", f"--cache_dir={scratch}/cache"], stdout=sys.stderr, check=True
        )
        share = (time.monotonic() - began) / 60 / minutes
        last = [record for record in read_records(scratch / "run") if record["kind"] == "validation"][-1]
        recipe = read_json(scratch / "run/models/plan.json")["budget"]["recipe"]
    return {
        "recipe": recipe,
        "steps": last["step"],
        "of the budget": f"{share:.0%}",
        "Dice": f"{last['mean_dice']:.4f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.minutes", description=__doc__)
    parser.add_argument("tasks", nargs="*", default=TASKS, metavar="TASK")
    parser.add_argument("--minutes", nargs="+", type=float, default=[15])
    parser.add_argument("--bundle", default="dynunet_ddp")
    parser.add_argument("--fold", type=int, default=0)
    given = parser.parse_args()
    print(f"{workspace.machine()}. A stock convolution takes {yardstick():.3f} s.\n")
    print("| task | minutes | recipe | steps | of the budget | mean Dice |\n" + "| --- " * 6 + "|")
    for task in given.tasks:
        for minutes in given.minutes:
            row = [task, f"{minutes:g}", *one_run(task, minutes, given.bundle, given.fold).values()]
            print(f"| {' | '.join(map(str, row))} |", flush=True)


if __name__ == "__main__":
    main()

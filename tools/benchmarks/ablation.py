"""What a change to `--quick` does to the Dice: `python -m benchmarks.ablation ACDC '{}' '{"batch_scale": 4}' ...`.

Each JSON object has one run's options, and under `plan` the fields to change in its plan. Every run gets one core, so
compare steps and not seconds. Make choices on another `--fold` than the one that you quote.
"""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import Queue
from typing import Any

from benchmarks import workspace
from benchmarks.processes import measured, usable_cores
from rankwise.files import write_json
from rankwise.reading import read_json
from rankwise.segmentation.report.run import Run
from rankwise_tools import catalogue
from rankwise_tools.arguments import as_flags
from rankwise_tools.running.launch import bundle_command

Options = dict[str, Any]
PLANNED_BY = ("cache_dir", "gpu_memory_gb", "patch_size", "preset")


def _edited_plan(options: Options, bundle: str, path: Path) -> Path:
    flags = as_flags({name: value for name, value in options.items() if name in PLANNED_BY})
    words = ["check", options["dataset_dir"], "--bundle", bundle, "--quick", "--output", path, *flags]
    measured([sys.executable, "-m", "rankwise_tools", *words])
    write_json(path, read_json(path) | options["plan"])
    return path


def validations(runs: Sequence[Options], bundle: str = "dynunet_ddp") -> Iterator[dict[str, Any]]:
    """Each run's last one."""
    cores: Queue[int] = Queue()
    for core in usable_cores():
        cores.put(core)

    def last(options: Options) -> dict[str, Any]:
        core = cores.get()
        try:
            with workspace.scratch() as scratch:
                own = {"plan": _edited_plan(options, bundle, scratch / "plan.json")} if "plan" in options else {}
                files = catalogue.config_files(bundle, quick=True)
                command = bundle_command(files, {**options, **own, "output_dir": scratch / "run"})
                measured(["taskset", "--cpu-list", core, *command])
                return Run(scratch / "run").validations[-1]
        finally:
            cores.put(core)

    with ThreadPoolExecutor(cores.qsize()) as pool:
        yield from pool.map(last, runs)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.ablation", description=__doc__)
    parser.add_argument("task")
    parser.add_argument("changes", nargs="+", type=json.loads, metavar="JSON")
    parser.add_argument("--bundle", default="dynunet_ddp")
    parser.add_argument("--fold", type=int, default=1)
    given = parser.parse_args()
    shared = {"dataset_dir": workspace.public(given.task), "cache_dir": workspace.folder() / "cache"}
    runs = [{**shared, "fold": given.fold, "val_interval": 10**6, **change} for change in given.changes]
    for change, last in zip(given.changes, validations(runs, given.bundle), strict=True):
        print(json.dumps({"change": change, "mean_dice": last["mean_dice"], "dice": last["dice"]}), flush=True)


if __name__ == "__main__":
    main()

"""Dice against time on Hippocampus's fold 0, from each command's start: `python -m benchmarks.dice_curve`.

Every side starts with nothing cached and has two cores, or with CUDA one GPU and all cores. Ours validates on the
clock. The plain script, with the same network, patch, batch, optimiser and kinds of augmentation, trains until
`BUDGET_SECONDS` are over, and its snapshots are scored afterwards.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks import workspace
from benchmarks.processes import call, usable_cores
from rankwise.core.handlers.records import read_records
from rankwise.segmentation.data.listing import Case
from rankwise.segmentation.data.splits import nnunet_split
from rankwise_tools import catalogue

BUDGET_SECONDS = 180.0
SHORT_SCHEDULE = Path(__file__).with_name("short_schedule.json")
Curve = list[dict[str, float]]


def quick_run(data: Path, *flags: str) -> tuple[Curve, dict[str, Any]]:
    """The curve of `dynunet_ddp --quick`, and its last validation."""
    cuda = workspace.has_cuda()
    cores, times, lines = usable_cores()[: None if cuda else 2], [], []
    with workspace.scratch() as scratch:
        command = [sys.executable, "-m", "rankwise_tools", "launch", "dynunet_ddp", f"--nproc={1 if cuda else 2}"]
        command += [*flags, f"--dataset_dir={data}", f"--output_dir={scratch}/run", f"--cache_dir={scratch}/cache"]
        command += ["--quick"]
        started = time.time()
        with subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        ) as process:
            for line in process.stdout or ():
                lines.append(line)
                if "Validation after epoch" in line:
                    times.append(time.time() - started)
        if process.returncode:
            raise RuntimeError("".join(lines))
        scores = [record for record in read_records(scratch / "run") if record["kind"] == "validation"]
    curve = [{"seconds": t, "steps": s["step"], "dice": s["mean_dice"]} for t, s in zip(times, scores, strict=True)]
    return curve, scores[-1]


def rankwise() -> Curve:
    return quick_run(workspace.hippocampus_source(), f"--overlay={SHORT_SCHEDULE}")[0]


def monai_with_our_recipe() -> Curve:
    files = (catalogue.find("dynunet_ddp") / "configs" / "quick.json", SHORT_SCHEDULE)
    recipe = {key: value for file in files for key, value in json.loads(file.read_text()).items()}
    task = {**workspace.hippocampus(), "batch": recipe["global_batch_size"], "filters": recipe["network_def#filters"]}
    task["patch"] = recipe["patch_size"]
    adamw = {"lr": recipe["learning_rate"], **{key: recipe["optimizer"][key] for key in ("weight_decay", "betas")}}
    cases = [Case(label.name.removesuffix(".nii.gz"), []) for label in task["raw"].glob("labelsTr/*")]
    arguments = {"task": task, "validation": nnunet_split(cases)[0]["val"], "budget": BUDGET_SECONDS, "adamw": adamw}
    cores = None if workspace.has_cuda() else 2
    curve: Curve = call("stock", "dice_curve", cores, started=time.time(), points=4, **arguments)
    return curve


def run() -> dict[str, Any]:
    return {side.__name__: side() for side in (rankwise, monai_with_our_recipe)}


if __name__ == "__main__":
    print(json.dumps(run(), indent=4))

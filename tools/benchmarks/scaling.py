"""Two ranks against two independent jobs of one rank, with the same batch on each: `python -m benchmarks.scaling`."""

import json
from typing import Any

from benchmarks import workspace
from benchmarks.processes import call_many, usable_cores
from rankwise_tools.launch import gpu_count


def run(steps: int | None = None) -> dict[str, Any]:
    on_gpus = gpu_count() >= 2
    task, cores = (workspace.brains(), len(usable_cores()) // 2) if on_gpus else (workspace.organs(), 1)
    shared: dict[str, Any] = {"steps": steps or (100 if on_gpus else 12), "device": "auto" if on_gpus else "cpu"}
    with workspace.scratch() as scratch:
        apart = call_many("ours", "training", 2, cores, task=task, scratch=scratch, **shared)
        task = {**task, "batch": 2 * task["batch"]}
        together = call_many("ours", "training", 2, cores, one_job=True, task=task, scratch=scratch, **shared)
    independent, joint = sum(job["patches_per_second"] for job in apart), together[0]["patches_per_second"]
    return {
        "independent_patches_per_second": independent,
        "patches_per_second": joint,
        "efficiency": joint / independent,
    }


if __name__ == "__main__":
    print(json.dumps(run(), indent=4))

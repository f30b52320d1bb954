"""Two ranks against two independent jobs of one rank, with the same batch on each: `python -m benchmarks.scaling`."""

import json
from statistics import mean
from typing import Any

from benchmarks import workspace
from benchmarks.processes import call_many, usable_cores
from rankwise_tools.running.launch import gpu_count

ROUNDS = 4
BATCH_PER_RANK = 2


def _two_processes(one_job: bool, steps: int | None) -> list[dict[str, Any]]:
    on_gpus = gpu_count() >= 2
    task, cores = (workspace.brains(), len(usable_cores()) // 2) if on_gpus else (workspace.organs(), 1)
    task = {**task, "batch": BATCH_PER_RANK * (2 if one_job else 1)}
    shared: dict[str, Any] = {"steps": steps or (100 if on_gpus else 12), "device": "auto" if on_gpus else "cpu"}
    with workspace.scratch() as scratch:
        return call_many("ours", "training", 2, cores, one_job, task=task, scratch=scratch, **shared)


def _round(steps: int | None, ranks_first: bool) -> dict[str, float]:
    results = {one_job: _two_processes(one_job, steps) for one_job in (ranks_first, not ranks_first)}
    apart, together = results[False], results[True]
    slower = [max(pair) for pair in zip(*(job["step_seconds"] for job in apart), strict=True)]
    return {
        # What the two jobs would have made, had each waited for the other after every step, at no other cost.
        "lockstep_patches_per_second": 2 * BATCH_PER_RANK / mean(slower),
        "independent_patches_per_second": sum(job["patches_per_second"] for job in apart),
        **{key: together[0][key] for key in ("patches_per_second", "communication_share", "waiting_share")},
    }


def run(steps: int | None = None) -> dict[str, Any]:
    """Means over rounds in which the sides take turns to go first, so that a machine's drift hits both sides."""
    rounds = [_round(steps, ranks_first=index % 2 == 0) for index in range(ROUNDS)]
    means = {key: mean(figures[key] for figures in rounds) for key in rounds[0]}
    efficiency = means["patches_per_second"] / means["independent_patches_per_second"]
    return {**means, "efficiency": efficiency, "rounds": rounds}


if __name__ == "__main__":
    print(json.dumps(run(), indent=4))

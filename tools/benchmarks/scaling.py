"""Two ranks against two independent jobs of one rank, with the same batch on each: `python -m benchmarks.scaling`.

The ranks and the jobs are all alive, and take turns of a few steps. Ranks wait for each other after every step, and
independent jobs do not, which on uneven cores is most of the loss.
"""

import json
from statistics import mean
from typing import Any

from benchmarks import turns, workspace
from benchmarks.processes import usable_cores
from rankwise_tools.running.launch import gpu_count

BATCH_PER_RANK = 2
CAUSES = ("communication", "waiting", "compute")


def per_step(processes: list[dict[str, Any]], part: str = "seconds") -> float:
    return mean(step.get(part, 0.0) for process in processes for step in process["steps"])


def run(steps: int | None = None, rounds: int = 12) -> dict[str, Any]:
    """`lost` divides all that the ranks fall short by among the parts of their step that are longer."""
    on_gpus = gpu_count() >= 2
    task, cores = (workspace.brains(), len(usable_cores()) // 2) if on_gpus else (workspace.organs(), 1)
    options, steps = {"device": "auto" if on_gpus else "cpu"}, steps or (25 if on_gpus else 3)
    sides = [turns.Side({**task, "batch": BATCH_PER_RANK * ranks}, 2, ranks == 2, options, cores) for ranks in (2, 1)]
    together, apart = turns.run(sides, rounds, steps)
    rate, independent = 2 * BATCH_PER_RANK / per_step(together), sum(BATCH_PER_RANK / per_step([job]) for job in apart)
    lost = {part: (per_step(together, part) - per_step(apart, part)) / per_step(together) for part in CAUSES}
    slower = [max(step["seconds"] for step in pair) for pair in zip(*(job["steps"] for job in apart), strict=True)]
    return {
        "patches_per_second": rate,
        "independent_patches_per_second": independent,
        # What the two jobs would have made, had each waited for the other after every step, at no other cost.
        "lockstep_patches_per_second": 2 * BATCH_PER_RANK / mean(slower),
        "efficiency": rate / independent,
        "lost": {**lost, "other": 1 - rate / independent - sum(lost.values())},
    }


if __name__ == "__main__":
    print(json.dumps(run(), indent=4))

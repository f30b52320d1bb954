"""Naming what limits a run, from each rank's seconds."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

STEP_PARTS = ("data", "compute", "communication", "waiting")
PARTS = ("start_up", *STEP_PARTS, "validating", "saving", "other")

# Shares of the time in steps. Healthy runs stay well below these.
DATA_SHARE = 0.3
COMMUNICATION_SHARE = 0.25
WAITING_SHARE = 0.2
WITHOUT_A_CORE_SHARE = 0.2


@dataclass
class Circumstances:
    """What the remedy depends on. `slots` has each training rank's patches per step."""

    slots: Sequence[int]
    workers: int
    cache_exceeds_memory: bool = False
    device_is_shared: bool = False


def diagnose(ranks: Sequence[Mapping[str, float]], run: Circumstances) -> tuple[str, str]:
    """Return `bound` and a sentence. `ranks` has the training ranks' `STEP_PARTS` and `without_a_core`."""
    step = max(statistics.fmean(sum(rank[part] for part in STEP_PARTS) for rank in ranks), 1e-9)
    data, compute, communication = (statistics.fmean(rank[part] for rank in ranks) / step for part in STEP_PARTS[:3])
    starved = max(rank["without_a_core"] for rank in ranks) / step
    busy = [rank["data"] + rank["compute"] for rank in ranks]
    slowest = busy.index(max(busy))
    lag = (busy[slowest] - statistics.median(busy[:slowest] + busy[slowest + 1 :] or busy)) / step
    if run.device_is_shared:
        return "contention", "Another job is using this job's GPU: give each its own with CUDA_VISIBLE_DEVICES."
    if starved > WITHOUT_A_CORE_SHARE and data < DATA_SHARE:
        return "contention", (
            f"The cores are shared with another job, or with too many ranks and workers ({starved:.0%} of the time "
            "is spent waiting for one): give each job cores of its own, as `rankwise folds --slots` does."
        )
    if lag > WAITING_SHARE:
        uneven = run.slots[slowest] > min(run.slots)
        remedy = f"make global_batch_size a multiple of {len(ranks)}" if uneven else "check its device, cores and disk"
        return "straggler", f"Rank {slowest} is slow, and the others wait {lag:.0%} of the time for it: {remedy}."
    if data > DATA_SHARE and run.cache_exceeds_memory:
        return "data", (
            f"The run is data-bound ({data:.0%} of the time) because the cache does not fit in memory: put cache_dir "
            "on a fast local disk, or on several nodes set cache_mode to partitioned."
        )
    if data > DATA_SHARE:
        return "data", (
            f"The run is data-bound ({data:.0%} of the time is spent waiting for data): raise num_workers from "
            f"{run.workers}, and give the job a core for each."
        )
    if communication > COMMUNICATION_SHARE:
        return "communication", (
            f"The run is communication-bound ({communication:.0%} of the time is spent exchanging gradients): raise "
            "global_batch_size, or run one job per device with `rankwise folds`."
        )
    return "compute", (
        f"The run is compute-bound ({compute:.0%} of the time), as it should be: more or faster devices speed it up, "
        "with a global_batch_size of at least their number."
    )

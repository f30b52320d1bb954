"""Naming what limits a run, from each rank's seconds."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rankwise.core.ranks.clock import STEP_PARTS

# Shares of the time in steps. Healthy runs stay well below these.
DATA_SHARE = 0.3
COMMUNICATION_SHARE = 0.25
WAITING_SHARE = 0.2
WITHOUT_A_CORE_SHARE = 0.2
HANDLER_SHARE = 0.3

Seconds = Mapping[str, float]


@dataclass
class Circumstances:
    """What the remedy depends on. `slots` has each training rank's patches per step."""

    slots: Sequence[int]
    workers: int
    cache_exceeds_memory: bool = False
    device_is_shared: bool = False
    ranks_per_patch: int = 1
    has_batch_scale: bool = True  # and the other options of our own bundles


def diagnose(ranks: Sequence[Seconds], run: Circumstances) -> tuple[str, str]:
    """Return `bound` and a sentence. `ranks` has the training ranks' `STEP_PARTS` and `without_a_core`."""
    ranks = [{"halo_exchange": 0.0, **rank} for rank in ranks]
    step = max(statistics.fmean(sum(rank[part] for part in STEP_PARTS) for rank in ranks), 1e-9)
    shares = [{part: seconds / step for part, seconds in rank.items()} for rank in ranks]
    mean = {part: statistics.fmean(rank[part] for rank in shares) for part in STEP_PARTS}
    busy = [rank["data"] + rank["compute"] + rank["other"] for rank in shares]
    slowest = busy.index(max(busy))
    # With an uneven batch most ranks may be the slow ones, so the measure is the mean wait and not the median.
    lag = busy[slowest] - statistics.fmean(busy[:slowest] + busy[slowest + 1 :] or busy)
    # A cause comes before what it looks like: shared cores make a slow rank, and a slow rank makes the others wait.
    if sentence := _contention(shares, mean["data"], lag, run):
        return "contention", sentence
    if lag > WAITING_SHARE:
        return "straggler", _straggler(shares, slowest, lag, run)
    if mean["data"] > DATA_SHARE and run.cache_exceeds_memory:
        return "data", (
            f"The run is data-bound ({mean['data']:.0%} of the time) because the cache does not fit in memory: put "
            "cache_dir on a fast local disk, or on several nodes set cache_mode to partitioned."
        )
    if mean["data"] > DATA_SHARE:
        return "data", (
            f"The run is data-bound ({mean['data']:.0%} of the time is spent waiting for data): raise num_workers "
            f"from {run.workers}, and give the job a core for each."
        )
    if mean["halo_exchange"] > max(COMMUNICATION_SHARE - mean["communication"], mean["communication"]):
        return "communication", (
            f"The run is communication-bound ({mean['halo_exchange']:.0%} of the time is spent exchanging halos): "
            "lower ranks_per_patch, keep a patch's ranks within one node, or use batch_scale instead."
        )
    larger = "batch_scale or global_batch_size, or run one job per device with `rankwise folds`"
    if mean["communication"] > COMMUNICATION_SHARE:
        return "communication", (
            f"The run is communication-bound ({mean['communication']:.0%} of the time is spent exchanging gradients): "
            f"raise {larger if run.has_batch_scale else 'batch_size, or use fewer ranks'}."
        )
    if mean["other"] > HANDLER_SHARE:
        return "compute", (
            f"Handlers take {mean['other']:.0%} of the time in steps: run those in train#handlers less often, or "
            f"find the slow one with {'profile_steps' if run.has_batch_scale else 'rankwise.Profiler'}."
        )
    return "compute", (
        f"The run is compute-bound ({mean['compute']:.0%} of the time), as it should be: more or faster devices speed "
        f"it up, and {'batch_scale' if run.has_batch_scale else 'a larger batch_size'} occupies more of them."
    )


def _contention(shares: Sequence[Seconds], data: float, lag: float, run: Circumstances) -> str | None:
    if run.device_is_shared:
        return "Another job is using this job's GPU: give each its own, as `rankwise folds --slots` does."
    starved = [number for number, rank in enumerate(shares) if rank["without_a_core"] > WITHOUT_A_CORE_SHARE]
    worst = min(max(rank["without_a_core"] for rank in shares), 1)
    if not starved or max(data, lag) > 2 * worst:  # then the greater part of the loss has another cause
        return None
    if run.workers and data > DATA_SHARE:  # the rivals are its own busy workers
        return None
    whose = "The cores" if len(starved) == len(shares) else f"The cores of rank {', '.join(map(str, starved))}"
    return (
        f"{whose} are shared with another job, or with too many ranks and workers ({worst:.0%} of the time is spent "
        "waiting for one): give each job cores of its own, as `rankwise folds --slots` does."
    )


def _straggler(shares: Sequence[Seconds], slowest: int, lag: float, run: Circumstances) -> str:
    if run.slots[slowest] > min(run.slots):
        option = "global_batch_size" if run.has_batch_scale else "batch_size"
        remedy = f"it has more patches, so make {option} a multiple of {len(shares) // run.ranks_per_patch}"
    elif shares[slowest]["data"] - min(rank["data"] for rank in shares) > lag / 2:
        remedy = "its data comes late, so check its node's cache_dir and raise num_workers"
    else:
        remedy = "check its device and what else runs on its node"
    return f"Rank {slowest} is slow, and the others wait {lag:.0%} of the time for it: {remedy}."

"""Time and memory to cache 22 BraTS cases on two ranks, against `CacheDataset`: `python -m benchmarks.brats_cache`.

Each MONAI rank builds a `CacheDataset` of the cropped cases. Our time includes checking the data and planning.
"""

import json
from typing import Any

from benchmarks import workspace
from benchmarks.processes import call_many


def run(cases: int = workspace.BRATS_CASES) -> dict[str, Any]:
    """Ours includes checking the data and planning. Imports count on neither side."""
    data = workspace.brats(cases)
    stock = call_many("stock", "start_up", 2, data=data)
    with workspace.scratch() as scratch:
        cold, warm = (call_many("ours", "start_up", 2, one_job=True, data=data, scratch=scratch) for _ in range(2))
    stock_seconds, cold_seconds, warm_seconds = (max(rank["seconds"] for rank in job) for job in (stock, cold, warm))
    mib = sum(rank["mib"] for rank in cold)
    return {
        "monai": {"seconds": stock_seconds, "mib_each_rank": stock[0]["mib"]},
        "rankwise": {"cold_seconds": cold_seconds, "warm_seconds": warm_seconds, "mib_both_ranks": mib},
        "cold_ratio": cold_seconds / stock_seconds,
        "warm_ratio": warm_seconds / stock_seconds,
        "memory_ratio": mib / stock[0]["mib"],
    }


if __name__ == "__main__":
    print(json.dumps(run(), indent=4))

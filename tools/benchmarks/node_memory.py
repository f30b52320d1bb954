"""The memory that a node holds for 22 BraTS cases, with four ranks against one: `python -m benchmarks.node_memory`.

Each job starts from a cold cache, and every rank then reads every voxel. The figure is the sum over ranks of the PSS
of the mapped cases and of all the anonymous memory that a rank has gained since it began to read data.
"""

import json
from collections import Counter
from typing import Any

from benchmarks import workspace
from benchmarks.processes import call_many


def _measure(ranks: int, cases: int) -> dict[str, float]:
    with workspace.scratch() as scratch:
        results = call_many("ours", "start_up", ranks, one_job=True, data=workspace.brats(cases), scratch=scratch)
        tally = Counter((scratch / "tally").read_text().split())
    return {"mib": sum(rank["mib"] for rank in results), "cases": len(tally), "preprocessed": tally.total()}


def run(cases: int = workspace.BRATS_CASES) -> dict[str, Any]:
    one, four = _measure(1, cases), _measure(4, cases)
    return {"one_rank": one, "four_ranks": four, "memory_ratio": four["mib"] / one["mib"]}


if __name__ == "__main__":
    print(json.dumps(run(), indent=4))

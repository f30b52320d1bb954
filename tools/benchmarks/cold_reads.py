"""One 64^3 patch from each case of a cache that is on disk but not in memory: `python -m benchmarks.cold_reads`.

Bytes are the kernel's count of disk reads. We read whole rows, so the ratio grows with the case's last side over the
patch's. The checksum that a job reads at its start counts in the warm start, and not here.
"""

import json
from typing import Any

from benchmarks import workspace
from benchmarks.processes import call


def run() -> dict[str, Any]:
    with workspace.scratch() as scratch:
        arguments: dict[str, Any] = {"data": workspace.brats(4), "scratch": scratch, "side": 64}
        ours, stock = (call(side, "cold_reads", **arguments) for side in ("ours", "stock"))
    return {
        "rankwise": ours,
        "monai": stock,
        "read_ratio": ours["bytes_read"] / ours["patch_bytes"],
        "speedup": ours["patches_per_second"] / stock["patches_per_second"],
    }


if __name__ == "__main__":
    print(json.dumps(run(), indent=4))

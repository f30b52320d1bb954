"""The BraTS recipe's 128^3 patches on one core, ours against `CacheDataset`: `python -m benchmarks.loader`.

Four cases are in memory. Both sides crop, flip, z-score, scale, shift and make region masks, and MONAI has
`copy_cache=False` and no metadata tracking. Our crop and flips are also timed alone, since that is all that a worker
does for a GPU.
"""

import json
from typing import Any

from benchmarks import workspace
from benchmarks.processes import call


def run(seconds: float = 8) -> dict[str, Any]:
    data = workspace.brats(4)
    with workspace.scratch() as scratch:
        ours = call("ours", "brats_loader", data=data, scratch=scratch, seconds=seconds)
    stock = call("stock", "brats_loader", data=data, seconds=seconds)
    tuned = call("stock", "brats_loader", data=data, seconds=seconds, tuned=True)
    speedup = ours["patches_per_second"] / stock["patches_per_second"]
    return {"rankwise": ours, "monai": stock, "monai_tuned": tuned, "speedup": speedup}


if __name__ == "__main__":
    print(json.dumps(run(), indent=4))

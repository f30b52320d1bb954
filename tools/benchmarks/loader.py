"""The BraTS recipe's 128^3 patches on one core, ours against `CacheDataset`: `python -m benchmarks.loader`."""

import json
from typing import Any

from benchmarks import workspace
from benchmarks.processes import call


def run(seconds: float = 4) -> dict[str, Any]:
    data = workspace.brats(4)
    with workspace.scratch() as scratch:
        ours = call("ours", "brats_loader", data=data, scratch=scratch, seconds=seconds)
    stock = call("stock", "brats_loader", data=data, seconds=seconds)
    return {"rankwise": ours, "monai": stock, "speedup": ours["patches_per_second"] / stock["patches_per_second"]}


if __name__ == "__main__":
    print(json.dumps(run(), indent=4))

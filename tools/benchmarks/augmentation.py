"""nnU-Net's full augmentation of 128^3 patches on one core: `python -m benchmarks.augmentation`.

Costly steps fire at random, so this row is the noisiest.
"""

import json
from typing import Any

from benchmarks import workspace
from benchmarks.processes import call


def run(seconds: float = 20) -> dict[str, Any]:
    task = workspace.brains()
    preprocessed = workspace.nnunet_preprocessed(task)
    with workspace.scratch() as scratch:
        ours = call("ours", "augmentation", task=task, scratch=scratch, seconds=seconds / 2)
        peer = call("nnunet", "augmentation", task=task, preprocessed=preprocessed, scratch=scratch, seconds=seconds)
    return {"rankwise": ours, "nnunet": peer, "speedup": ours["patches_per_second"] / peer["patches_per_second"]}


if __name__ == "__main__":
    print(json.dumps(run(), indent=4))

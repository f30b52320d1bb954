"""One Hippocampus case from the shell to its mask, against a bare `import monai`: `python -m benchmarks.one_case`.

The model is the quick recipe's after one step. Each figure is the median of runs that take turns.
"""

import json
import sys
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import workspace
from benchmarks.processes import measured

ROUNDS = 5
RANKWISE = [sys.executable, "-m", "rankwise_tools"]


def run() -> dict[str, float]:
    data = workspace.hippocampus_source()

    def train(path: Path) -> None:
        flags = ["--quick", "--epochs=1", "--steps_per_epoch=1", f"--cache_dir={workspace.folder() / 'cache'}"]
        measured([*RANKWISE, "train", data, *flags, f"--output_dir={path}"])

    predict = [*RANKWISE, "predict", workspace.kept("models/one_case", train), min(data.glob("imagesTr/[!.]*"))]
    with workspace.scratch() as scratch:
        commands: Any = (
            [[*predict, f"--output_dir={scratch}/{n}"], [sys.executable, "-c", "import monai"]] for n in range(ROUNDS)
        )
        ours, bare = zip(*([measured(command)["seconds"] for command in pair] for pair in commands), strict=True)
    return {"seconds": median(ours), "import_seconds": median(bare)}


if __name__ == "__main__":
    print(json.dumps(run(), indent=4))

"""Eight labelled ACDC cases with the rest unlabelled, against the eight alone: `python -m benchmarks.self_training`.

Each seed draws eight of the fold's training cases, of as many patients. Both sides train for the same steps, on one
core each, and are scored on the fold's validation cases. Make choices on another `--fold` than the one that you quote.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import ablation, short_runs, workspace
from rankwise.reading import read_json

LABELLED_CASES = 8


def _sides(folder: Path, fold: int, seed: int, steps: int) -> list[dict[str, Any]]:
    """The options with the unlabelled cases, and without."""
    data, random = workspace.public("ACDC").absolute(), np.random.RandomState(seed)
    split = read_json(data / "splits_final.json")[fold]
    patients = {name.partition("_")[0]: name for name in random.permutation(split["train"]).tolist()}
    labelled = [*patients.values()][:LABELLED_CASES]
    (scans := folder / f"scans_{seed}").mkdir()
    for name in {*split["train"]} - {*labelled}:
        (scans / f"{name}_0000.nii.gz").symlink_to(data / "imagesTr" / f"{name}_0000.nii.gz")
    few = short_runs.write_datalist(folder / f"{seed}.json", labelled, split["val"], channel="_0000")
    options = {"dataset_dir": data, "datalist": few, "cache_dir": workspace.folder() / "cache", "seed": seed}
    options |= {"gpu_memory_gb": 0.25, "epochs": steps // 25, "val_interval": steps}
    return [{**options, "unlabelled": scans}, options]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.self_training", description=__doc__)
    parser.add_argument("--fold", type=int, default=0)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=600)
    given = parser.parse_args()
    with workspace.scratch() as folder:
        runs = [side for seed in given.seeds for side in _sides(folder, given.fold, seed, given.steps)]
        scores = [round(last["mean_dice"], 4) for last in ablation.validations(runs)]
    both, alone = scores[::2], scores[1::2]
    gain = round(statistics.mean(both) - statistics.mean(alone), 4)
    print(json.dumps({"alone": alone, "with_unlabelled": both, "gain": gain}))


if __name__ == "__main__":
    main()

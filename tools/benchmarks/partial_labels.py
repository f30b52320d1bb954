"""Partial labels against taking what was not drawn for background: `python -m benchmarks.partial_labels [SEED ...]`.

A third of the organs in the training cases of OpenKBP's fold 0 are erased at random. For each seed, two runs train on
those same files, one with the record of what was drawn and one without. The validation cases keep all their organs.

Cases are cut to their organs, for a small DynUNet and 1,000 steps. The gain is modest, as a sample's own Dice hardly
punishes predicting a class that its label lacks, and it is lost with a patch too narrow to see both sides of the neck.
"""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from benchmarks import workspace
from rankwise.files import write_json
from rankwise.reading import read_json
from rankwise.segmentation.data.listing import Case
from rankwise.segmentation.data.splits import nnunet_split
from rankwise_tools import catalogue
from rankwise_tools.data.phantoms import save
from rankwise_tools.running.launch import bundle_command

MARGIN = 4  # voxels around a case's organs; the rest is cut off, so that a run takes minutes on one core
SIDES = ("unknown", "background")


def write_datasets(root: Path) -> None:
    source = workspace.public("OpenKBP")
    description = read_json(source / "dataset.json")
    organs = {name: value for name, value in description["labels"].items() if value}
    names = sorted(path.name.removesuffix(".nii.gz") for path in source.glob("labelsTr/*.nii.gz"))
    training = nnunet_split([Case(name, []) for name in names])[0]["train"]
    pairs = [(name, organ) for name in sorted(training) for organ in organs]
    withheld = {pairs[index] for index in np.random.RandomState(0).permutation(len(pairs))[: len(pairs) // 3]}
    for name in names:
        files = f"imagesTr/{name}_0000.nii.gz", f"labelsTr/{name}.nii.gz"
        image, label = (nib.Nifti1Image.from_filename(source / file) for file in files)
        box = tuple(slice(max(at.min() - MARGIN, 0), at.max() + 1 + MARGIN) for at in np.nonzero(label.get_fdata()))
        image, values = image.slicer[box], label.get_fdata()[box].astype(np.uint8)
        values[np.isin(values, [value for organ, value in organs.items() if (name, organ) in withheld])] = 0
        for side in SIDES:
            for file, array in zip(files, (np.asarray(image.dataobj), values), strict=True):
                save(root / side / file, array, image.affine)
    annotated = {name: [organ for organ in organs if (name, organ) not in withheld] for name in training}
    write_json(root / "unknown" / "dataset.json", {**description, "annotated": annotated})
    write_json(root / "background" / "dataset.json", description)


def dice(side: str, seed: int) -> dict[str, list[float]]:
    """By organ, for each validation case. The run is kept, so one that was stopped continues."""
    data, run = workspace.kept("openkbp_withheld", write_datasets), workspace.folder() / f"withheld_{side}_{seed}"
    flags = {"seed": seed, "dataset_dir": data / side, "output_dir": run, "cache_dir": data / "cache"}
    configs = [*catalogue.config_files("dynunet_ddp"), str(Path(__file__).with_suffix(".json"))]
    subprocess.run(bundle_command(configs, flags), check=True, stdout=sys.stderr)
    found: dict[str, list[float]] = {}
    for row in read_json(run / "validation.json")["rows"]:
        found.setdefault(row["class"], []).append(row["dice"])
    return found


def run(seeds: Sequence[int]) -> dict[str, Any]:
    runs = [[dice(side, seed) for side in SIDES] for seed in seeds]
    table = np.array([[list(own.values()) for own in pair] for pair in runs])  # seeds, sides, organs, cases
    gains = (table[:, 0] - table[:, 1]).mean(axis=(0, 1))
    resampled = np.random.RandomState(0).choice(gains, (10_000, len(gains))).mean(axis=1)
    return {
        "sides": SIDES,
        "by_organ": dict(zip(runs[0][0], table.mean(axis=(0, 3)).T.tolist(), strict=True)),
        "by_seed": dict(zip(seeds, table.mean(axis=(2, 3)).tolist(), strict=True)),
        "mean": table.mean(axis=(0, 2, 3)).tolist(),
        "gain": gains.mean(),
        "gain_interval": np.percentile(resampled, [2.5, 97.5]).tolist(),
        "cases": len(gains),
        "cases_that_gain": int((gains > 0).sum()),
    }


if __name__ == "__main__":
    print(json.dumps(run([int(seed) for seed in sys.argv[1:]] or [0, 1, 2]), indent=4))

"""The small models that imports are compared on, and the calls that have nnU-Net train them and predict."""

import json
import shutil
import subprocess
from pathlib import Path

import nibabel as nib
import numpy as np

from rankwise import Predictor
from rankwise_tools.importing.command import import_model

HEART = {
    "spacing": [10.0, 3.0, 3.0],
    "patch_size": [8, 48, 40],
    "features": [8, 16, 32],
    "strides": [[1, 1, 1], [1, 2, 2], [2, 2, 2]],
    "kernels": [[1, 3, 3], [1, 3, 3], [3, 3, 3]],
}
CHEST = {
    "spacing": [10.0, 4.0, 4.0],
    "patch_size": [8, 64, 64],
    "features": [8, 16, 32, 32],
    "strides": [[1, 1, 1]] + [[1, 2, 2]] * 3,
    "kernels": [[1, 3, 3]] * 3 + [[3, 3, 3]],
}
SLICES = {
    "spacing": [3.0, 3.0],
    "patch_size": [64, 56],
    "batch_size": 6,
    "features": [8, 16, 32],
    "strides": [[1, 1], [2, 2], [2, 2]],
    "kernels": [[3, 3]] * 3,
}
HEAD = {
    "spacing": [5.0, 7.0, 7.0],
    "patch_size": [32, 24, 24],
    "features": [8, 16, 32],
    "strides": [[1, 1, 1], [2, 2, 2], [2, 2, 2]],
    "kernels": [[3, 3, 3]] * 3,
}
REGIONS = {
    "labels": {"background": 0, "heart": [1, 2, 3], "left_ventricle": [2, 3], "cavity": 3, "ignore": 4},
    "regions_class_order": [1, 2, 3],
}
# By dataset: its source, the number of training cases, changes to dataset.json, and the arguments of the training.
REAL = {
    "Dataset101_Heart": ("ACDC", 24, {}, {"configurations": {"3d_fullres": HEART, "2d": SLICES}, "folds": [0, 1]}),
    "Dataset102_Head": (  # one mirror axis, as a scan has 200 windows
        "OpenKBP",
        8,
        {},
        {"configurations": {"3d_fullres": HEAD}, "residual": True, "folds": [0, 1], "mirror_axes": [2]},
    ),
    "Dataset103_Regions": ("ACDC", 24, REGIONS, {"configurations": {"3d_fullres": HEART}, "folds": [0, 1]}),
}


def call(python, folder, calls):
    """Run functions of `nnunet_reference`, given as (name, arguments), in one process."""
    (request := folder / "calls.json").write_text(json.dumps(calls, default=str))
    script = Path(__file__).with_name("nnunet_reference.py")
    done = subprocess.run([python, script, request], capture_output=True, text=True, check=False)
    assert not done.returncode, done.stdout[-2000:] + done.stderr[-3000:]


def copy_cases(source, target, part, changes=None):
    """The slice `part` of a raw dataset's cases."""
    labels = sorted(source.glob("labelsTr/*.nii.gz"))[part]
    for label in labels:
        for file in (label, source / "imagesTr" / label.name.replace(".nii", "_0000.nii")):
            (target / file.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target / file.parent.name / file.name)
    description = json.loads((source / "dataset.json").read_text()) | {"numTraining": len(labels), **(changes or {})}
    (target / "dataset.json").write_text(json.dumps(description))
    return target


def training_call(data, folder, name):
    source, cases, changes, arguments = REAL[name]
    raw = copy_cases(data / source, folder / "raw" / name, slice(cases), changes)
    return "train", {"raw": raw, "results": folder / "results", **arguments}


def agreement(first, second):
    """The share of equal voxels among those that either mask calls foreground, and how many those are."""
    either = (first > 0) | (second > 0)
    return float((first == second)[either].mean()), int(either.sum())


def compare(python, data, folder, name, cases=4):
    """The `agreement` on the source's last cases, by model, folds, mirroring and case."""
    images = copy_cases(data / REAL[name][0], folder / "unseen" / name, slice(-cases, None)) / "imagesTr"
    calls, found = [], {}
    for model in sorted((folder / "results" / name).glob("*__*")):
        for folds, mirror in (([0], False), ([0], True), ([0, 1], False)):
            output = folder / "masks" / name / f"{model.name}_{len(folds)}_{mirror}"
            calls.append({"model": model, "images": images, "output": output, "folds": folds, "mirror": mirror})
    call(python, folder, [("predict", arguments) for arguments in calls])
    for one in calls:
        import_model(str(one["model"]), str(run := one["output"] / "run"), folds=str(one["folds"]), storage_order="any")
        predictor = Predictor.load(run, "cpu", "fp32", tta=one["mirror"])
        for theirs in sorted(one["output"].glob("*.nii.gz")):
            ours = predictor.predict(images / theirs.name.replace(".nii", "_0000.nii"))
            masks = (np.asarray(mask.dataobj) for mask in (ours, nib.load(theirs)))
            found[one["output"].name, theirs.name] = agreement(*masks)
    return found

"""Records `nnunet_models.zip`: tiny models that nnU-Net has trained on phantoms, unseen cases, and its masks of them.

Run it as `python tests/record_nnunet_models.py NNUNET_PYTHON`.
"""

import json
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
from nibabel import orientations

import nnunet_models
from rankwise_tools.data import phantoms

FILE = Path(__file__).with_name("nnunet_models.zip")
TRAINING_CASES = 5
PLAIN = "Dataset001_Thick/nnUNetTrainer__nnUNetPlans__3d_fullres"
SLICES = "Dataset001_Thick/nnUNetTrainer__nnUNetPlans__2d"
RESIDUAL = "Dataset002_Regions/nnUNetTrainer__nnUNetResEncUNetMPlans__3d_fullres"
CASCADE = "Dataset003_Cascade/nnUNetTrainer__nnUNetPlans__3d_cascade_fullres"
# By the name of the masks' folder: the model, its folds, and whether it mirrors.
MASKS = {
    "plain": (PLAIN, [0], False),
    "plain_mirrored": (PLAIN, [0], True),
    "two_folds": (PLAIN, [0, 1], False),
    "slices": (SLICES, [0], False),
    "slices_mirrored": (SLICES, [0], True),
    "residual": (RESIDUAL, [0], False),
    "residual_mirrored": (RESIDUAL, [0], True),
    "cascade": (CASCADE, [0], False),
    "cascade_of_two_folds_mirrored": (CASCADE, [0, 1], True),
}
# Shape, spacing and storage order. The first dataset's slices lie across y, so nnU-Net transposes its axes.
THICK = [((30, 9, 27), (1.0, 5.0, 1.1), "LPS")] * TRAINING_CASES + [
    ((41, 15, 34), (0.7, 3.3, 0.9), "LPS"),  # several windows, and slices that fall midway between two
    ((17, 7, 17), (1.1, 5.0, 1.1), "LPS"),  # padded by odd amounts
    ((29, 19, 29), (0.9, 2.5, 1.3), "LPS"),  # thick only at the target's spacing
]
ROUND = [((24, 22, 20), (1.5, 1.5, 1.5), "RAS")] * TRAINING_CASES + [
    ((31, 27, 24), (1.2, 1.3, 1.4), "PIL"),
    ((19, 23, 13), (1.9, 1.5, 2.1), "LAS"),
]


def write_dataset(folder, name, grids, description):
    for index, (shape, spacing, order) in enumerate(grids):
        image, label = phantoms.organ(index, shape)
        affine = np.zeros((4, 4))
        for axis, (world, sign) in enumerate(orientations.axcodes2ornt(order)):
            affine[int(world), axis], affine[3, 3] = sign * spacing[axis], 1
        channels = [image, (300 - image // 2), image.clip(0, 255)][: len(description["channel_names"])]
        is_training = index < TRAINING_CASES
        images = folder / "raw" / name / "imagesTr" if is_training else folder / "images" / name
        for number, channel in enumerate(channels):
            channel[:2] = channel[:, :, -1:] = channel[:7, :, :5] = channel[12, 3, 9] = 0  # a margin, a corner, a hole
            phantoms.save(images / f"case{index}_{number:04d}.nii.gz", channel, affine)
        if is_training:
            label[:, 0] = description["labels"].get("ignore", 0)
            phantoms.save(images.with_name("labelsTr") / f"case{index}.nii.gz", label, affine)
    description |= {"numTraining": TRAINING_CASES, "file_ending": ".nii.gz"}
    (folder / "raw" / name / "dataset.json").write_text(json.dumps(description))
    return {"raw": folder / "raw" / name, "results": folder / "results", "steps": 60}


def trainings(folder):
    labels = {"background": 0, "organ": 1, "lesion": 2}
    thick = write_dataset(
        folder, "Dataset001_Thick", THICK, {"channel_names": {"0": "CT", "1": "T2"}, "labels": labels}
    )
    shared = {"features": [4, 6, 8], "use_mask_for_norm": [False, True]}
    volume = {"spacing": [5.0, 1.1, 1.0], "patch_size": [8, 20, 16], **shared}
    volume |= {"strides": [[1, 1, 1], [1, 2, 2], [2, 2, 1]], "kernels": [[1, 3, 3], [1, 3, 1], [3, 3, 3]]}
    plane = {"spacing": [1.1, 1.0], "patch_size": [20, 16], "batch_size": 8, **shared}
    plane |= {"strides": [[1, 1], [2, 2], [2, 1]], "kernels": [[3, 3], [3, 1], [3, 3]]}
    yield {**thick, "configurations": {"3d_fullres": volume}, "folds": [0, 1]}
    yield {**thick, "configurations": {"2d": plane}}
    volume = volume | {"use_mask_for_norm": [False, False]}  # see `plans.cascade`
    coarse = volume | {"spacing": [5.0, 1.9, 1.7], "patch_size": [8, 12, 12], "next_stage": "3d_cascade_fullres"}
    stages = {"3d_lowres": coarse, "3d_cascade_fullres": volume | {"previous_stage": "3d_lowres"}}
    cascade = write_dataset(
        folder, "Dataset003_Cascade", THICK, {"channel_names": {"0": "CT", "1": "T2"}, "labels": labels}
    )
    yield {**cascade, "configurations": stages, "folds": [0, 1]}
    description = {
        "channel_names": {"0": "T1", "1": "rescale_to_0_1", "2": "rgb_to_0_1"},
        "labels": {"background": 0, "organ": [1, 2], "lesion": 2, "ignore": 3},
        "regions_class_order": [1, 2],
        "overwrite_image_reader_writer": "NibabelIOWithReorient",
    }
    volume = {"spacing": [1.6, 1.5, 1.4], "patch_size": [16, 12, 16], "features": [4, 6, 6]}
    volume |= {"strides": [[1, 1, 1], [2, 2, 2], [2, 1, 2]], "kernels": [[3, 3, 3], [3, 1, 3], [1, 3, 3]]}
    for what in ("data", "probabilities"):
        volume |= {f"resampling_fn_{what}": "resample_torch_fornnunet", f"resampling_fn_{what}_kwargs": {}}
    regions = write_dataset(folder, "Dataset002_Regions", ROUND, description)
    yield {
        **regions,
        "configurations": {"3d_fullres": volume},
        "residual": True,
        "mirror_axes": [0, 1],
    }


def main(python):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        calls = [("train", arguments) for arguments in trainings(folder)]
        for masks, (model, folds, mirror) in MASKS.items():
            places = {"model": folder / "results" / model, "images": folder / "images" / model.partition("/")[0]}
            calls.append(("predict", {**places, "output": folder / "masks" / masks, "folds": folds, "mirror": mirror}))
        nnunet_models.call(python, folder, calls)
        kept = [
            "results/*/*/plans.json",
            "results/*/*/dataset.json",
            "results/**/*_final.pth",
            "images/*/*",
            "masks/*/*.gz",
        ]
        with zipfile.ZipFile(FILE, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(path for pattern in kept for path in folder.glob(pattern)):
                archive.write(path, path.relative_to(folder))


if __name__ == "__main__":
    main(sys.argv[1])

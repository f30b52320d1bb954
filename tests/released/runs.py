"""The commands that `make.py` gives the released code, and that the tests give today's."""

import csv
import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from ignite.engine import Events

import harness

HERE = Path(__file__).parent
# Stands in the archives for the folder that they were made in.
PLACE = "/released"
# Another CPU adds in another order, and a voxel whose classes are nearly tied may then change sides.
TOLERANCES = {"loss": 2e-4, "lr": 1e-9, "scores": 3e-3}
TABLE_TOLERANCE = {"abs": 5e-3, "rel": 0.01}
MASK_TOLERANCE = 1e-3

DYNUNET = {"epochs": 2, "steps_per_epoch": 5, "global_batch_size": 4, "network_def#filters": [4, 8, 8, 8, 8, 8]}
SWIN = {"epochs": 2, "steps_per_epoch": 3, "global_batch_size": 2, "feature_size": 12, "patch_size": [32, 64, 32]}
ONE_EPOCH = {"quick": True, "epochs": 1, "steps_per_epoch": 3, "global_batch_size": 2}
NARROW = {**DYNUNET, "network_def#filters": [2, 4, 4, 4, 4, 4]}
AVERAGED = {**NARROW, "epochs": 6, "steps_per_epoch": 10, "ema_decay": 0.8, "patience": 2, "batch_scale": 2}
FINISHED = {**DYNUNET, "quick": True, "steps_per_epoch": 40, "learning_rate": 0.02}

# Overrides by the released ids. `make.py` checks that leaving out any one of them changes the outcome.
OVERRIDES = {
    "recipe": {
        "seed": 3,
        "fold": 1,
        "learning_rate": 0.03,
        "lr_interval": "step",
        "mirror_axes": [1],
        "patch_size": [8, 16, 8],
        "patches_per_case": 2,
        "max_grad_norm": 0.4,
        "preprocessing#transforms#2#spacing": [1.0, 1.25, 1.0],
        "patch_transforms#0#foreground_share": 0.9,
        "extra_transforms": [{"_target_": "RandShiftIntensityd", "keys": "image", "offsets": 1.0, "prob": 1.0}],
        "device_transforms#0#transforms#0#prob": 1.0,
        "loss#loss#lambda_ce": 0.5,
        "optimizer#momentum": 0.8,
        "lr_scheduler#total_iters": 20,
    },
    "wiring": {
        "options#seed": 5,
        "options#learning_rate": 0.03,
        "options#patch_size": [8, 16, 8],
        "train#dataset#data": "$@data.training[:3]",
        "train#dataloader#patches_per_case": 2,
        "train#dataloader#stages#device": ["@device_transforms#1"],
        "train#trainer#max_grad_norm": 0.4,
        "train#trainer#max_epochs": 1,
        "train#trainer#loss_function": {"_target_": "rankwise.DiceCELoss", "lambda_ce": 2},
        "validate#dataset#data": "$@data.training[3:]",
        "validate#inferer#overlap": 0.1,
        "validate#evaluator#mirror_axes": [0],
    },
}
EVALUATION_OVERRIDES = {
    "fold": 2,
    "options#tta": True,
    "mirror_axes": [0, 2],
    "validate#inferer#patch_size": [8, 16, 8],
    "validate#handlers#1#tolerance_mm": 0.5,
}
INFERENCE_OVERRIDES = {
    "options#patch_size": [8, 16, 8],
    "inferer#overlap": 0.1,
    "evaluator#mirror_axes": [1],
    "preprocessing#transforms#1#rules": [{"scheme": "window", "low": 60, "high": 140}],
    "postprocessing#transforms#1#classes": ["organ", "lesion"],
}

# name: (bundle, data, flags). A name with no commit in it is of 37923a1.
RUNS = {
    "dynunet": ("dynunet_ddp", "mr", DYNUNET),
    "dynunet_quick": ("dynunet_ddp", "mr", {**DYNUNET, "quick": True}),
    "dynunet_regions": ("dynunet_ddp", "regions", {**DYNUNET, "network_def#filters": [2, 2, 2, 2, 2, 2]}),
    "brats": ("swin_unetr_brats", "brains", SWIN),
    "btcv": ("swin_unetr_btcv", "ct", SWIN),
    "pretrain": ("swin_unetr_pretrain", "ct/imagesTr", {**SWIN, "patch_size": [64, 32, 32]}),
    "brats_quick": ("swin_unetr_brats", "brains", ONE_EPOCH),
    "btcv_quick": ("swin_unetr_btcv", "ct", ONE_EPOCH),
    "pretrain_quick": ("swin_unetr_pretrain", "ct/imagesTr", ONE_EPOCH),
    "finished": ("dynunet_ddp", "mr", FINISHED),
    "fine_tuned": ("dynunet_ddp", "mr", {"epochs": 1, "steps_per_epoch": 3, "global_batch_size": 2, "seed": 1}),
    "overridden": ("dynunet_ddp", "mr", DYNUNET),
    "dynunet_4877515": ("dynunet_ddp", "mr", NARROW),
    "averaged_4877515": ("dynunet_ddp", "mr", AVERAGED),
    "quick_4877515": ("dynunet_ddp", "mr", {**NARROW, "quick": True}),
    "finished_4877515": ("dynunet_ddp", "mr", FINISHED),
}
# The step after which each run was stopped: in the second epoch, after one validation.
STOPS = {"dynunet": 7, "dynunet_quick": 7, "dynunet_regions": 7, "brats": 4, "btcv": 4, "pretrain": 4}
STOPS |= {"dynunet_4877515": 7, "averaged_4877515": 7, "quick_4877515": 7}
# In `nnunet_models.zip`, the model whose imported plan is recorded.
NNUNET = "results/Dataset001_Thick/nnUNetTrainer__nnUNetPlans__3d_fullres"
IMAGES = {"mr": "mr/imagesTr", "ct": "ct/imagesTr", "brains": "brains"}


def start(name, root, output, task="train", bundles=None, overlay=None, **changes):
    """Start a task of one of `RUNS`, on the data in `root`. `bundles` is a folder with copies of the bundles."""
    bundle, data, flags = RUNS[name]
    flags = {"precision": "fp32", **({**flags, "val_interval": 1} if task == "train" else {}), **changes}
    data = root / "data" / (IMAGES[data] if task == "inference" else data)
    overlay = dict(overlay or {})
    if name == "averaged_4877515" and task == "train":
        overlay["+train#handlers"] = [{"_target_": "released.runs.CountSteps"}, *overlay.get("+train#handlers", [])]
    return harness.start(task, data, output, bundle=bundles / bundle if bundles else bundle, overlay=overlay, **flags)


def unpack(name, root):
    """Unpack an archive as if it had been made in `root`."""
    shutil.unpack_archive(HERE / f"{name}.tar.xz", root)
    for path in (root / name).rglob("*.json"):
        path.write_text(path.read_text().replace(f'"{PLACE}', json.dumps(str(root))[:-1]))
    return root / name


def outcome(folder):
    """The numbers of a training run, in the released fields."""
    steps, validations = harness.records(folder), harness.records(folder, "validation")
    return {
        "steps": [[record["step"], record["epoch"]] for record in steps],
        "loss": [record["loss"] for record in steps],
        "lr": [record["lr"] for record in steps],
        "validated": [[record["step"], record["epoch"], record["cases"]] for record in validations],
        "scores": [score for record in validations for score in record.get("dice", {"": record.get("loss")}).values()],
    }


def weight_sums(folder):
    """Of each tensor in the last model. Unlike the losses, they show an average of the weights."""
    return [float(tensor.sum()) for tensor in torch.load(folder / "models/model_final.pt", weights_only=True).values()]


def differences(ours, theirs):
    """The parts of two outcomes that differ by more than their tolerance."""
    expected = {k: pytest.approx(v, abs=TOLERANCES[k]) if k in TOLERANCES else v for k, v in theirs.items()}
    return {key: (ours[key], theirs[key]) for key in theirs if ours[key] != expected[key]}


def table(folder):
    """The released columns of `cases.csv`, by case, class and column."""
    with open(folder / "cases.csv") as file:
        rows = list(csv.DictReader(file))
    columns = ("dice", "hd95", "surface_dice")
    return {f"{row['case']} {row['class']} {c}": float(row[c]) if row[c] else None for row in rows for c in columns}


def masks(folder):
    return {path.name: np.asarray(nib.load(path).dataobj) for path in sorted(folder.glob("*.nii.gz"))}


def share_that_differs(ours, theirs):
    assert ours and list(ours) == list(theirs)
    return max(float((ours[name] != theirs[name]).mean()) for name in ours)


class NoteBatches:
    """A handler that writes down the size of each batch that a DynUNet gets."""

    def __init__(self, path):
        self.path = path

    def attach(self, engine):
        torch.nn.modules.module.register_module_forward_pre_hook(self.note)

    def note(self, module, inputs):
        if type(module).__name__ == "DynUNet":
            with open(self.path, "a") as file:
                print(len(inputs[0]), file=file)


class CountSteps:
    """A handler with a state, which it prints at the end."""

    def __init__(self):
        self.steps = 0

    def attach(self, engine):
        engine.add_event_handler(Events.ITERATION_COMPLETED, self.count)
        engine.add_event_handler(Events.COMPLETED, lambda: print(f"Counted {self.steps} steps.", flush=True))

    def count(self):
        self.steps += 1

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]

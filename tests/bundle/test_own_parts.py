"""A user's own network, loss, optimiser, schedule and transforms."""

import json

import nibabel as nib
import pytest
import torch
from monai.networks.nets import SegResNet

import forms
import harness
from harness import losses, records, start

OVERLAY = {
    "network_def": {
        "_target_": "SegResNet",
        "in_channels": "$@active_plan.in_channels",
        "out_channels": "$@active_plan.out_channels",
        "init_filters": 8,
        "blocks_down": [1, 1, 1],
        "blocks_up": [1, 1],
    },
    "loss": {"_target_": "DiceFocalLoss", "to_onehot_y": True, "softmax": True},
    "extra_transforms": [{"_target_": "RandBiasFieldd", "keys": "image", "prob": 0.5}],
    "device_transforms#0#transforms#0": {
        "_target_": "OneOf",
        "transforms": [{"_target_": "Lambdad", "keys": "image", "func": "$lambda x: x + torch.randn_like(x)"}],
    },
    "optimizer": {"_target_": "torch.optim.Adam", "params": "$@network.parameters()", "lr": "$@options.learning_rate"},
    "lr_scheduler": {"_target_": "torch.optim.lr_scheduler.StepLR", "optimizer": "@optimizer", "step_size": 1},
}
SHORT = {**harness.TINY, "steps_per_epoch": 3, "patch_size": "16,16,16", "learning_rate": 0.002}


def plan_of(run):
    return json.loads((run / "models/plan.json").read_text())


@pytest.fixture(scope="module")
def own_run(dataset, tmp_path_factory):
    return start("train", dataset, tmp_path_factory.mktemp("own"), overlay=OVERLAY, **SHORT).succeed().folder


def test_the_losses_are_the_same_on_two_ranks_and_every_part_is_used(dataset, own_run, tmp_path):
    start("train", dataset, tmp_path / "two", overlay=OVERLAY, ranks=2, num_workers=1, **SHORT).succeed()
    assert losses(tmp_path / "two") == pytest.approx(losses(own_run), abs=1e-4)
    assert [record["lr"] for record in records(own_run)] == pytest.approx([2e-3] * 3 + [2e-4] * 3)
    start("train", dataset, tmp_path / "plain", overlay={**OVERLAY, "extra_transforms": []}, **SHORT).succeed()
    assert losses(tmp_path / "plain") != pytest.approx(losses(own_run), abs=1e-4)


def test_the_model_is_evaluated_and_predicts_without_the_overlay(dataset, own_run, tmp_path):
    model = own_run / "models/model.pt"
    network = SegResNet(out_channels=3, init_filters=8, blocks_down=[1, 1, 1], blocks_up=[1, 1])
    network.load_state_dict(torch.load(model, weights_only=True))
    start("evaluate", dataset, tmp_path / "scores", checkpoint=model, precision="fp32").succeed()
    best = max(record["mean_dice"] for record in records(own_run, "validation"))
    assert records(tmp_path / "scores", "validation")[0]["mean_dice"] == pytest.approx(best, abs=1e-4)
    image = dataset / "imagesTr/case_001.nii.gz"
    flags = {"checkpoint": model, "precision": "fp32", "patch_size": "16,28,16"}  # one window holds the whole case
    start("inference", image, tmp_path / "masks", **flags).succeed()
    voxels = torch.from_numpy(nib.load(image).get_fdata()).float()
    margins = [(patch - side + 1) // 2 for patch, side in zip((16, 28, 16), voxels.shape, strict=True)]
    box = tuple(slice(margin, margin + side) for margin, side in zip(margins, voxels.shape, strict=True))
    window = torch.zeros(16, 28, 16)
    window[box] = (voxels - voxels.mean()) / voxels.std()
    expected = network.eval()(window[None, None])[0].argmax(0)[box].numpy()
    mask = nib.load(tmp_path / "masks" / image.name).get_fdata()
    assert len({*expected.flat}) > 1 and (mask == expected).mean() > 0.998  # cases are kept in half precision


@pytest.mark.parametrize("run", ["own_run", "reference_run"])
def test_fine_tuning_on_other_data_keeps_the_architecture_and_spares_left_and_right(run, request, tmp_path):
    source = request.getfixturevalue(run)
    forms.decathlon(
        tmp_path / "data", forms.organs(5, (40, 12, 12)), labels=("bg", "kidney_left", "kidney_right", "cyst")
    )
    flags = {"epochs": 1, "steps_per_epoch": 1, "global_batch_size": 1, "learning_rate": 1e-12, "precision": "fp32"}
    start("train", tmp_path / "data", tmp_path, pretrained=source / "models/model.pt", **flags).succeed()
    assert plan_of(tmp_path)["network"] == {**plan_of(source)["network"], "out_channels": 4}
    before, after = (torch.load(folder / "models/model.pt", weights_only=True) for folder in (source, tmp_path))
    kept = [name for name in before if before[name].shape == after[name].shape]
    assert len(kept) > 0.7 * len(before)
    torch.testing.assert_close([after[name] for name in kept], [before[name] for name in kept], atol=1e-6, rtol=0)
    assert (plan_of(source)["mirror_axes"], plan_of(tmp_path)["mirror_axes"]) == ([0, 1, 2], [1, 2])

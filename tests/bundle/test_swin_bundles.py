"""The three Swin UNETR bundles, end to end."""

import json

import nibabel as nib
import numpy as np
import pytest
import torch

from harness import assert_same_run, command, losses, mishap, records, start
from rankwise.segmentation.networks.swin import SwinUNETR
from rankwise_tools.data import phantoms

SHORT = {"quick": True, "epochs": 1, "steps_per_epoch": 3, "precision": "fp32"}
SMALL_BRAIN = (48, 60, 32)


def run(bundle, data, output, **flags):
    return start("train", data, output, bundle=f"swin_unetr_{bundle}", **{**SHORT, **flags})


@pytest.fixture(scope="module")
def brains(tmp_path_factory):
    return phantoms.write_brats(tmp_path_factory.mktemp("brats"), 5, "brats2021", SMALL_BRAIN)


@pytest.fixture(scope="module")
def brats_run(brains, tmp_path_factory):
    return run("brats", brains, tmp_path_factory.mktemp("brats_run")).succeed()


@pytest.fixture(scope="module")
def pretraining(dataset, tmp_path_factory):
    return run("pretrain", dataset / "imagesTr", tmp_path_factory.mktemp("pretraining")).succeed().folder


def test_a_short_run_with_labels_takes_muon(brats_run, pretraining):
    last = (max(folder.glob("checkpoints/step_*.pt")) for folder in (brats_run.folder, pretraining))
    states = [torch.load(path, weights_only=True)["optimizer"]["state"].values() for path in last]
    assert [all("exp_avg_sq" in state for state in each) for each in states] == [False, True]


def test_a_blank_margin_does_not_coarsen_a_short_run_on_ct(tmp_path):
    for index in range(2):
        image, label = phantoms.organ(index, (48, 48, 48))
        for kind, array, blank in (("images", image, -1024), ("labels", label, 0)):
            padded = np.pad(array, 40, constant_values=blank)
            phantoms.save(tmp_path / f"data/{kind}Tr/case_{index}.nii.gz", padded, np.diag([2, 2, 2, 1]))
    flags = ["--bundle", "swin_unetr_btcv", "--quick", "--patch_size", 64, "--output", tmp_path / "plan.json"]
    command("check", tmp_path / "data", *flags).succeed()
    assert json.loads((tmp_path / "plan.json").read_text())["spacing"] == [1.5, 1.5, 2.0]


@pytest.mark.parametrize(("coding", "ranks"), [("brats2023", 2), ("decathlon", 1)])
def test_brats_is_the_same_in_every_coding_and_on_two_ranks(brats_run, tmp_path, coding, ranks):
    data = phantoms.write_brats(tmp_path / "data", 5, coding, SMALL_BRAIN)
    job = run("brats", data, tmp_path / "run", ranks=ranks).succeed()
    assert f"Label coding: {coding}" in job.output and "Label coding: brats2021" in brats_run.output
    assert losses(job.folder) == pytest.approx(losses(brats_run.folder), abs=1e-3 if ranks > 1 else 0)
    ours, theirs = (records(folder, "validation")[0]["dice"] for folder in (job.folder, brats_run.folder))
    assert list(ours) == ["TC", "WT", "ET"] and ours == pytest.approx(theirs, abs=5e-3 if ranks > 1 else 0)
    assert json.loads((job.folder / "models/plan.json").read_text())["channels"] == ["FLAIR", "T1ce", "T1", "T2"]


def test_brats_predictions_use_the_training_coding_unless_asked(brats_run, tmp_path):
    data, masks = phantoms.write_brats(tmp_path / "data", 1, "brats2023", SMALL_BRAIN), {}
    for coding in ("auto", "decathlon"):
        flags = {"checkpoint": brats_run.folder / "models/model.pt", "output_coding": coding}
        start("inference", data, tmp_path / coding, bundle="swin_unetr_brats", **flags).succeed()
        masks[coding] = np.asarray(nib.load(tmp_path / coding / "BraTS-GLI-00000-000.nii.gz").dataobj)
    assert 4 in masks["auto"] and 3 not in masks["auto"]
    assert np.array_equal(np.array([0, 2, 1, -1, 3])[masks["auto"]], masks["decathlon"])


def test_btcv_takes_its_classes_from_the_data_and_is_the_same_on_two_ranks(tmp_path):
    data = phantoms.write_decathlon(tmp_path / "data", 5, (30, 40, 30), modality="CT")
    for ranks in (1, 2):
        run("btcv", data, tmp_path / str(ranks), ranks=ranks, gradient_checkpointing=ranks == 2).succeed()
    assert losses(tmp_path / "2") == pytest.approx(losses(tmp_path / "1"), abs=1e-3)
    assert list(records(tmp_path / "1", "validation")[0]["dice"]) == ["organ", "lesion"]
    plan = json.loads((tmp_path / "1/models/plan.json").read_text())
    assert (plan["spacing"], plan["normalization"]) == ([1.5, 1.5, 2], [{"scheme": "window", "low": -175, "high": 250}])


def test_pretraining_is_the_same_when_split_and_accumulated(dataset, pretraining, tmp_path):
    run("pretrain", dataset / "imagesTr", tmp_path, ranks=2, micro_batch_size=1).succeed()
    assert losses(tmp_path) == pytest.approx(losses(pretraining), abs=1e-3)
    ours, theirs = (records(folder, "validation")[0] for folder in (tmp_path, pretraining))
    assert (ours["loss"], ours["cases"]) == (pytest.approx(theirs["loss"], abs=1e-3), 2)


def test_pretraining_resumes_bit_for_bit(dataset, pretraining, tmp_path):
    overlay = mishap("SIGTERM", 1, tmp_path)
    assert run("pretrain", dataset / "imagesTr", tmp_path / "run", overlay=overlay).wait().codes == [75]
    run("pretrain", dataset / "imagesTr", tmp_path / "run", overlay=overlay).succeed()
    assert_same_run(tmp_path / "run", pretraining)


def test_every_pretrained_encoder_tensor_arrives_unchanged(dataset, pretraining, tmp_path):
    flags = {"pretrained": pretraining / "models/model.pt", "feature_size": 48, "steps_per_epoch": 1, "fold": "all"}
    job = run("btcv", dataset, tmp_path, **flags).succeed()
    source = torch.load(flags["pretrained"], weights_only=True)
    encoder = {name: tensor for name, tensor in source.items() if name.startswith("swinViT.")}
    arrived = torch.load(tmp_path / "checkpoints/step_000000000.pt", weights_only=True)["network"]
    torch.testing.assert_close({n: t for n, t in arrived.items() if n.startswith("swinViT.")}, encoder, atol=0, rtol=0)
    assert f"{len(encoder)} tensors" in job.output


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Weights as the research scripts save them, with no plan."""
    path = tmp_path_factory.mktemp("published") / "model.pt"
    torch.save({"epoch": 1, "best_acc": np.float64(0.5), "state_dict": SwinUNETR(4, 3, 12).state_dict()}, path)
    return path


def test_published_weights_run_with_the_published_preprocessing(brains, published, tmp_path):
    flags = {"bundle": "swin_unetr_brats", "checkpoint": published, "patch_size": "32,64,32"}
    job = start("evaluate", brains, tmp_path, **flags).succeed()
    assert "nonzero_zscore" in job.output and records(tmp_path, "validation")[0]["cases"] == 1


def test_a_bare_state_dict_is_asked_for_its_order(brains, brats_run, tmp_path):
    model = brats_run.folder / "models/model.pt"
    state = torch.load(model, weights_only=True)
    state |= {key: state[key][[2, 0, 1]] for key in state if key.startswith("out.")}
    state |= {key: tensor.flip(1) for key, tensor in state.items() if tensor.ndim == 5 and tensor.shape[1] == 4}
    torch.save(state, tmp_path / "bare.pt")
    plan = json.loads(model.with_name("plan.json").read_text())
    flags = {"bundle": "swin_unetr_brats", "checkpoint": tmp_path / "bare.pt", "precision": "fp32"}
    assert "--weights_channels" in start("evaluate", brains, tmp_path / "asked", **flags).wait().error
    flags |= {"weights_channels": "T2,T1,T1ce,FLAIR", "weights_classes": "ET,TC,WT", "legacy_merging": False}
    job = start("evaluate", brains, tmp_path / "told", patch_size=plan["patch_size"], **flags).succeed()
    ours, theirs = (records(folder, "validation")[0]["dice"] for folder in (job.folder, brats_run.folder))
    assert ours == pytest.approx(theirs, abs=1e-3) and len({*ours.values()}) == 3


def test_fine_tuning_published_weights_keeps_their_patch_merging(dataset, published, tmp_path):
    job = run("btcv", dataset, tmp_path, pretrained=published, steps_per_epoch=1, fold="all").succeed()
    assert "adapted" in job.output
    assert json.loads((tmp_path / "models/plan.json").read_text())["network"]["legacy_merging"] is True


def test_a_plan_file_does_not_hide_the_patch_merging_of_pretrained_weights(brains, brats_run, published, tmp_path):
    flags = {"plan": brats_run.folder / "models/plan.json", "pretrained": published, "steps_per_epoch": 1}
    run("brats", brains, tmp_path, fold="all", **flags).succeed()
    assert json.loads((tmp_path / "models/plan.json").read_text())["network"]["legacy_merging"] is True


def test_mistakes_name_the_option(brains, published, tmp_path):
    assert "patch_size" in run("brats", brains, tmp_path / "a", patch_size="48,48,48").wait().error
    assert "feature_size" in run("brats", brains, tmp_path / "b", pretrained=published, feature_size=24).wait().error


@pytest.mark.slow
@pytest.mark.parametrize("bundle", ["brats", "btcv", "pretrain"])
def test_the_published_network_and_recipe_take_a_step(bundle, brains, tmp_path):
    """At a smaller patch and batch, for time."""
    data = brains if bundle == "brats" else phantoms.write_decathlon(tmp_path / "data", 2, (40, 40, 40), modality="CT")
    flags = {"quick": False, "steps_per_epoch": 1, "fold": "all", "global_batch_size": 2}
    run(bundle, data, tmp_path / "run", patch_size="64,32,32", **flags).succeed()
    before = torch.load(tmp_path / "run/checkpoints/step_000000000.pt", weights_only=True)["network"]
    after = torch.load(tmp_path / "run/models/model.pt", weights_only=True)
    name = "swinViT.patch_embed.proj.weight"
    assert len(after[name]) == 48 and not torch.equal(after[name], before[name])

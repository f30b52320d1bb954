"""Pre-training as a masked autoencoder, and the gentle start of fine-tuning."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import harness
import rankwise
from rankwise import HiddenVoxelLoss, NnUNet, Plan, Predictor, RandHideBlocksd, SwinUNETR, UserError, as_autoencoder
from rankwise.bundle.options import read_options
from rankwise.segmentation.networks.weights import load_weights, read_weights
from rankwise.segmentation.training.gentle_start import GentleStart
from rankwise_tools import catalogue
from rankwise_tools.data import phantoms

SWIN = {"quick": True, "epochs": 1, "steps_per_epoch": 2, "global_batch_size": 2, "patch_size": [32, 64, 32]}


def hide(image, seed, **options):
    return RandHideBlocksd(**options).set_random_state(seed)({"image": image})


def pretrain(data, output, overlay=None, **flags):
    overlay = {**harness.TINY_NETWORK, **(overlay or {})}
    return harness.start("pretrain", data / "imagesTr", output, overlay=overlay, **{**harness.TINY, **flags})


def first_weights(run):
    return torch.load(run / "checkpoints/step_000000000.pt", weights_only=True)["network"]


def rates(run):
    return [record["lr"] for record in harness.records(run)]


def test_whole_blocks_are_hidden_in_every_channel():
    image, shares = torch.rand(2, 20, 40, 10) + 1, []
    for seed in range(20):
        sample = hide(image, seed)
        hidden = sample["label"][2].bool()
        assert torch.equal(sample["label"][:2], image) and torch.equal(sample["image"], image * ~hidden)
        blocks = hidden.view(10, 2, 10, 4, 10, 1)
        assert (blocks == blocks[:, :1, :, :1]).all()
        shares.append(hidden.float().mean())
    assert 0.6 <= min(shares) < 0.67 and 0.83 < max(shares) <= 0.9
    assert torch.equal(hide(image, 1)["image"], hide(image, 1)["image"])


@pytest.mark.parametrize("share", [[0.001, 0.001], [0.999, 0.999]])
@pytest.mark.parametrize("shape", [(7, 5, 1), (2, 1, 1), (23, 9, 14)])
def test_any_patch_has_a_hidden_and_a_visible_part(shape, share):
    assert hide(torch.ones(1, *shape), 0, share=share, blocks=4)["image"].unique().tolist() == [0, 1]


@pytest.mark.parametrize("options", [{"blocks": 1}, {"blocks": 2.5}, {"share": 0.75}, {"share": [60, 90]}], ids=str)
def test_a_mask_that_cannot_work_is_refused(options):
    with pytest.raises(UserError, match=f"The mask's {next(iter(options))} is"):
        RandHideBlocksd(**options)


def test_the_loss_is_each_samples_squared_error_where_it_is_hidden():
    torch.manual_seed(0)
    label = torch.stack([hide(torch.randn(2, 8, 8, 8), seed)["label"] for seed in range(2)])
    errors = torch.tensor([[1.0, 3.0], [2.0, 2.0]]).view(2, 2, 1, 1, 1)
    output = torch.where(label[:, 2:].bool(), label[:, :2] + errors, 100)
    assert HiddenVoxelLoss()(output, label).item() == pytest.approx((5 + 4) / 2)


def residual_unet(inputs, outputs):
    return NnUNet(inputs, outputs, [[3] * 3] * 2, [[1] * 3, [2] * 3], [4, 8], residual=True)


@pytest.mark.parametrize("build", [residual_unet, lambda *ends: SwinUNETR(*ends, 12)], ids=["residual", "swin"])
def test_only_the_encoder_is_carried_over_even_if_the_head_would_fit(build, tmp_path):
    source, target = as_autoencoder(build(2, 2)), build(2, 2)
    for parameter in source.parameters():
        parameter.data.fill_(7)
    torch.save(source.state_dict(), tmp_path / "renamed.pth")
    weights = read_weights(tmp_path / "renamed.pth")
    load_weights(target, weights, exact=False)
    carried = {name for name, parameter in target.named_parameters() if (parameter == 7).all()}
    assert carried == {name for name, _ in target.named_parameters() if not name.startswith(("decoder", "out."))}
    with pytest.raises(UserError, match="segments nothing"):
        load_weights(target, weights, exact=True)


def test_a_network_with_no_known_encoder_is_refused():
    with pytest.raises(UserError, match=r"not Conv3d's.*resenc_m"):
        as_autoencoder(torch.nn.Conv3d(1, 1, 1))


def test_the_start_is_gentle_only_after_an_autoencoder_or_when_asked():
    def factors(after, **options):
        start = GentleStart.of(read_options(**options), after)
        return [start.factor(step, 40) for step in (1, 2, 4, 40)]

    assert factors(False) == factors(True, warmup_share=0, finetune_lr_factor=1) == [1] * 4
    assert factors(True) == pytest.approx([0.025, 0.05, 0.1, 0.1])
    assert factors(False, warmup_share=0.05, finetune_lr_factor=0.5) == [0.25, 0.5, 0.5, 0.5]


def test_the_bundles_share_one_overlay():
    overlays = [json.loads(path.read_text()) for path in harness.ROOT.glob("bundles/*/configs/pretrain.json")]
    rest = [{key: value for key, value in one.items() if key not in ("preset", "data#kind")} for one in overlays]
    assert len(rest) == 3 and rest[0] == rest[1] == rest[2]
    files = catalogue.config_files("dynunet_ddp", "pretrain", quick=True, ranks=2)
    assert [file.rpartition("/")[2][:-5] for file in files] == ["train", "pretrain", "multi_gpu_train", "quick"]


def test_brats_channels_come_in_the_order_of_fine_tuning(tmp_path):
    entries = [{"image": f"imagesTr/c{index}.nii.gz", "label": f"labelsTr/c{index}.nii.gz"} for index in range(2)]
    for entry in entries:
        phantoms.save(tmp_path / entry["image"], np.ones((4, 4, 4, 4), np.float32), np.eye(4))
        phantoms.save(tmp_path / entry["label"], np.ones((4, 4, 4), np.uint8), np.eye(4))
    modalities = dict(enumerate(["FLAIR", "T1w", "t1gd", "T2w"]))
    (tmp_path / "dataset.json").write_text(json.dumps({"modality": modalities, "training": entries}))
    kind = json.loads((catalogue.find("swin_unetr_brats") / "configs/pretrain.json").read_text())["data#kind"]
    ours, theirs = (rankwise.Data(read_options(dataset_dir=tmp_path), one).listing for one in (kind, "brats"))
    assert ours.channels == theirs.channels and ours.cases[0].channels == theirs.cases[0].channels != [0, 1, 2, 3]


@pytest.fixture(scope="module")
def pretrained(dataset, tmp_path_factory):
    return pretrain(dataset, tmp_path_factory.mktemp("autoencoder")).succeed().folder


@pytest.fixture(scope="module")
def tuned(pretrained, dataset, tmp_path_factory):
    flags = {"pretrained": pretrained / "models/model.pt", "steps_per_epoch": 10}
    return harness.train(dataset, tmp_path_factory.mktemp("tuned"), **flags).succeed().folder


def test_fine_tuning_starts_gently_from_the_encoder(pretrained, tuned):
    before, after = (record["loss"] for record in harness.records(pretrained, "validation"))
    assert after < before
    theirs, ours = torch.load(pretrained / "models/model.pt", weights_only=True), first_weights(tuned)
    same = {key for key in ours if torch.equal(ours[key], theirs[key])}
    assert same == {key for key in ours if key.startswith("encoder.")} and Plan.beside(tuned / "models/model.pt").labels
    assert rates(tuned) == pytest.approx([0.0005] + [0.001] * 9 + [0.001 * 0.5**0.9] * 10)


@pytest.mark.slow
def test_pretraining_is_the_same_on_three_ranks_and_after_a_stop(pretrained, dataset, tmp_path):
    shared = pretrain(dataset, tmp_path / "three", ranks=3, micro_batch_size=1).succeed().folder
    assert harness.losses(shared) == pytest.approx(harness.losses(pretrained), abs=1e-4)
    ours, theirs = ([r["loss"] for r in harness.records(run, "validation")] for run in (shared, pretrained))
    assert ours == pytest.approx(theirs, abs=1e-4)
    overlay = harness.mishap("SIGUSR1", 3, tmp_path)
    assert pretrain(dataset, tmp_path / "run", overlay).wait().codes == [75]
    harness.assert_same_run(pretrain(dataset, tmp_path / "run", overlay).succeed().folder, pretrained)


@pytest.mark.slow
def test_fine_tuning_resumes_exactly_and_only_with_its_own_start(pretrained, tuned, dataset, tmp_path):
    flags = {"pretrained": pretrained / "models/model.pt", "steps_per_epoch": 10}
    flags["overlay"] = harness.mishap("SIGUSR1", 1, tmp_path)
    assert harness.train(dataset, tmp_path / "run", **flags).wait().codes == [75]
    error = harness.train(dataset, tmp_path / "run", finetune_lr_factor=0.5, **flags).wait().error
    assert "finetune_lr_factor was 0.1 and is now 0.5" in error
    harness.assert_same_run(harness.train(dataset, tmp_path / "run", **flags).succeed().folder, tuned)


@pytest.mark.slow
def test_pretraining_can_take_the_plan_of_the_labelled_data(tuned, dataset, tmp_path):
    plan = Plan.load(tuned / "models/plan.json")
    plan = replace(plan, spacing=[1.25] * 3).with_network(heads=len(plan.network["strides"]) - 1)
    plan.save(tmp_path / "plan.json")
    run = pretrain(dataset, tmp_path / "run", plan=tmp_path / "plan.json", epochs=1).succeed().folder
    saved = Plan.load(run / "models/plan.json")
    assert (saved.spacing, saved.labels) == ([1.25] * 3, None)
    assert saved.network == {**plan.network, "out_channels": 1, "heads": 1}


@pytest.mark.slow
def test_an_autoencoder_is_no_segmentation_model(pretrained, dataset, tmp_path):
    model = pretrained / "models/model.pt"
    with pytest.raises(UserError, match="Fine-tune it"):
        Predictor.load(pretrained)
    assert "Fine-tune it" in harness.start("evaluate", dataset, tmp_path / "a", checkpoint=model).wait().error
    assert "as --pretrained" in harness.train(dataset, tmp_path / "b", plan=model.with_name("plan.json")).wait().error
    assert "Share its models/" in harness.command("pack", pretrained, "--output", tmp_path / "model.zip").error
    error = pretrain(dataset, tmp_path / "c", **{"loss#loss#sigmoid": True}).wait().error
    assert "loss#loss#sigmoid does nothing in pre-training" in error


@pytest.mark.slow
@pytest.mark.parametrize("bundle", ["swin_unetr_btcv", "swin_unetr_brats"])
def test_swin_unetr_is_pretrained_alike_on_two_ranks_and_fine_tuned_from_a_bare_copy(bundle, dataset, tmp_path):
    is_brats = "brats" in bundle
    data = phantoms.write_brats(tmp_path / "brats", 5, shape=(30, 36, 24)) if is_brats else dataset
    flags = {**SWIN, "bundle": bundle, "precision": "fp32", "fold": "all"}
    job = harness.start("pretrain", data, tmp_path / "first", **flags).succeed()
    assert "is not used" not in job.output
    if not is_brats:
        shared = harness.start("pretrain", data, tmp_path / "two", ranks=2, **flags).succeed()
        assert harness.losses(shared.folder) == pytest.approx(harness.losses(job.folder), abs=1e-4)
    model = shutil.copy(job.folder / "models/model.pt", tmp_path / "encoder.pt")
    flags["finetune_lr_factor"] = "auto"  # as in the full recipe
    flags |= {"weights_channels": "FLAIR,T1ce,T1,T2"} if is_brats else {}
    second = harness.start("train", data, tmp_path / "second", pretrained=model, **flags).succeed().folder
    theirs, ours = torch.load(model, weights_only=True), first_weights(second)
    assert all(torch.equal(ours[key], theirs[key]) != key.startswith(("decoder", "out.")) for key in ours)
    assert rates(second)[0] == pytest.approx(0.1 * rates(job.folder)[0])
    plans = [Plan.load(run / "models/plan.json") for run in (job.folder, second)]
    assert len({str([plan.channels, plan.spacing, plan.normalization]) for plan in plans}) == 1

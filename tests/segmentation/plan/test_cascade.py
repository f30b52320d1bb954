"""A plan's `cascade`: when it is chosen, and what training and prediction make of it."""

import json
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import torch

import harness
from harness import assert_same_run, losses, mishap
from rankwise import Plan, Predictor, SlidingWindow, UserError
from rankwise.core.cache.codec import Boxed
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.data.survey import Record
from rankwise.segmentation.plan import cascade
from rankwise.segmentation.plan.plan import refuse_other_preprocessing
from rankwise.segmentation.predict.cascade import SURE, in_two_stages
from rankwise.segmentation.sampling.cascade import every, for_a_stage
from rankwise_tools.data import phantoms

LABELS = Labels.of_dataset({}, [0, 1])
PLAN = Plan("dynunet_ddp", ["MR"], LABELS, "RAS", [1.0] * 3, "cubic", [{"scheme": "zscore"}], [64, 64, 32], 2, {})
LEARNS = {"quick": True, "patch_size": [16] * 3, "epochs": 6, "steps_per_epoch": 25, "val_interval": 6}


def record(shape=(200, 200, 64), box=(60, 60, 40), voxels=20_000):
    labelled = {"label_values": [0, 1], "label_voxels": [0, voxels], "label_shape": list(box)}
    return Record(list(shape), list(shape), [1.0] * 3, [], True, 0, "", **labelled)


def test_a_compact_organ_in_a_large_case_gets_steps_at_which_a_patch_spans_the_case():
    healthy = replace(record(box=(200, 200, 64), voxels=0), has_foreground=False)
    assert cascade.steps(PLAN, [record(), healthy, healthy]) == [3, 3, 2]
    assert cascade.steps(replace(PLAN, spacing=[0.5, 1.0, 2.0]), [record()]) == [6, 3, 1]


@pytest.mark.parametrize(
    "case",
    [record(shape=(110, 110, 64)), record(box=(150, 150, 40)), record(voxels=1000), record(box=(150, 150, 4))],
    ids=["the patch has context", "the labels are scattered", "a class is tiny", "the labels are flat"],
)
def test_there_is_one_stage_where(case):
    assert cascade.steps(PLAN, [case]) is None


def test_models_with_and_without_it_are_not_averaged():
    with pytest.raises(UserError, match="other preprocessing"):
        refuse_other_preprocessing(PLAN, replace(PLAN, cascade=[2, 2, 2]), "model.pt")


def test_a_boxed_label_is_thinned_like_its_image():
    random = np.random.RandomState(0)
    for _ in range(200):
        label, steps = np.zeros((1, 9, 10, 11), np.uint8), random.randint(1, 5, 3)
        x, y, z = random.randint(8, size=3)
        label[:, x : x + 4, y : y + 1, z : z + 5] = 1
        label *= random.randint(1, 9, label.shape, np.uint8)
        firsts = random.randint(steps)
        assert np.array_equal(every(Boxed.of(label), steps, firsts), every(label, steps, firsts))


def test_a_quarter_of_the_samples_is_coarse_and_half_are_centred():
    image = np.arange(8**3).reshape(1, 8, 8, 8)
    case = {"image": image, "label": image % 7, "annotated": np.ones(2, bool), "foreground": [np.array([5])]}
    samples = [for_a_stage(case, [2, 2, 1], seed) for seed in range(1000)]
    coarse = [sample for sample in samples if sample["image"].shape == (1, 4, 4, 8)]
    assert len(coarse) == pytest.approx(250, abs=40)
    assert sum("centres" in sample for sample in samples) == pytest.approx(500, abs=50)
    assert {sample["image"].flat[0] for sample in coarse} == {0, 8, 64, 72}
    assert all((s["label"] == s["image"] % 7).all() and "annotated" in s and "foreground" not in s for s in coarse)


def two_stages(image, labels=LABELS, **settings):
    """With a network that takes what is positive for foreground. Also its windows, of both stages."""
    seen = []

    def network(windows):
        seen.append(windows)
        return windows if labels.paint else torch.cat([-windows, windows], 1)

    def windows(part):
        return SlidingWindow([8] * 3, labels.outputs, **settings).lazily(part, network, torch.device("cpu"))

    return in_two_stages(image, windows, windows, [4] * 3, [8] * 3, labels), seen


@pytest.mark.parametrize("corner", [0, 13, 25])
@pytest.mark.parametrize("labels", [LABELS, replace(LABELS, paint=[(0, 1)])], ids=["classes", "regions"])
def test_the_fine_stage_looks_only_near_what_the_coarse_one_found(corner, labels):
    image = torch.full((1, 30, 31, 32), -1.0)
    image[(0, *[slice(corner, corner + 5)] * 3)] = 1
    expected = image[0] > 0
    image[0, 1, 29, 2] = 1  # between the coarse voxels
    logits, seen = two_stages(image, labels)
    assert torch.equal(labels.decide(logits.whole()) > 0, expected)
    assert len(seen) <= 1 + 27 < 7**3


def test_it_is_the_same_in_any_columns():
    image = torch.full((1, 40, 40, 40), -1.0)
    image[:, 5:30, 20:38, 4:30] = torch.rand(25, 18, 26, generator=torch.Generator().manual_seed(0))
    whole, (cut, _) = two_stages(image)[0].whole(), two_stages(image, stitch_memory_gb=5e-5)
    assert min(cut.columns()) > 1 and whole[0, 39, 0, 39] == SURE
    for y, z in (((0, 9), (0, 40)), ((10, 25), (20, 40))):
        torch.testing.assert_close(cut.on_host().column(y, z)(0, 12), whole[:, :12, slice(*y), slice(*z)])


def test_if_the_coarse_stage_finds_nothing_the_fine_one_looks_everywhere():
    image = torch.full((1, 16, 16, 16), -1.0)
    image[0, 1, 2, 3] = 1
    assert LABELS.decide(two_stages(image)[0].whole()).nonzero().tolist() == [[1, 2, 3]]


def write_walls(root):
    """The thin wall of a ball, somewhere in a case that is 27 times the patch."""
    for index in range(5):
        random = np.random.RandomState(index)
        radius = np.linalg.norm(np.indices([48] * 3).T - random.uniform(15, 33, 3), axis=-1)
        ball = radius < 14.5
        wall = ball & (radius > 13.1)
        image = (100 + 60 * wall + 20 * ball + random.normal(0, 10, ball.shape)).astype(np.int16)
        phantoms.save(root / f"imagesTr/case_{index}.nii.gz", image, np.eye(4))
        phantoms.save(root / f"labelsTr/case_{index}.nii.gz", wall.astype(np.uint8), np.eye(4))
    return root


@pytest.fixture(scope="module")
def walls(tmp_path_factory):
    return write_walls(tmp_path_factory.mktemp("walls"))


@pytest.fixture(scope="module")
def run(walls, tmp_path_factory):
    return harness.start("train", walls, tmp_path_factory.mktemp("run"), **LEARNS).succeed()


def test_a_thin_wall_is_learnt_by_one_run_and_predicted_by_one_model(run, walls):
    assert json.loads((run.folder / "models/plan.json").read_text())["cascade"] == [3, 3, 3]
    assert "It is a cascade" in run.output
    (name,) = json.loads((run.folder / "split.json").read_text())[0]["val"]
    predictor, windows = Predictor.load(run.folder), []
    predictor.networks[0].register_forward_hook(lambda *_: windows.append(1))
    mask = np.asarray(predictor.predict(walls / f"imagesTr/{name}.nii.gz").dataobj)
    truth = np.asarray(nib.load(walls / f"labelsTr/{name}.nii.gz").dataobj)
    dice = 2 * (mask & truth).sum() / (mask.sum() + truth.sum())
    assert 0.9 < dice == pytest.approx(harness.records(run.folder, "validation")[-1]["mean_dice"], abs=1e-4)
    assert len(windows) < 5**3


@pytest.mark.slow
def test_it_resumes_bit_for_bit_and_is_the_same_on_two_ranks(run, walls, tmp_path):
    broken = harness.start("train", walls, tmp_path / "one", overlay=mishap("SIGTERM", 40, tmp_path), **LEARNS).wait()
    assert broken.codes[0]
    harness.start("train", walls, broken.folder, **LEARNS).succeed()
    assert_same_run(broken.folder, run.folder)
    two = harness.start("train", walls, tmp_path / "two", ranks=2, **LEARNS).succeed()
    assert losses(two.folder)[0] == pytest.approx(losses(run.folder)[0], abs=1e-4)
    assert losses(two.folder) == pytest.approx(losses(run.folder), abs=0.02)


@pytest.mark.slow
def test_a_packed_bundle_predicts_in_two_stages(run, walls, tmp_path):
    packed = tmp_path / "model.zip"
    harness.command("pack", run.folder, "--output", packed).succeed()
    harness.command("predict", packed, walls / "imagesTr", "--output_dir", tmp_path / "masks").succeed()
    assert Predictor.load(packed).plan.cascade == [3, 3, 3]
    expected = Predictor.load(run.folder).predict(walls / "imagesTr/case_0.nii.gz")
    assert np.array_equal(nib.load(tmp_path / "masks/case_0.nii.gz").dataobj, expected.dataobj)

"""The estimated Dice, the flags, and the record that calibrates them."""

import csv
import json
import shutil
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.inferers import SliceInferer

import forms
import harness
from rankwise import Plan, Postprocessing, Predictor, Preprocessing, SlidingWindow
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.predict import calibration, measures
from rankwise.segmentation.predict.evidence import Evidence
from rankwise_tools.data.phantoms import organ, save

SHAPE = (40, 20, 12)


@pytest.fixture(scope="module")
def plan(reference_run):
    plan = Plan.beside(reference_run / "models/model.pt")
    return replace(plan, normalization=[{"scheme": "none"}], spacing=[1, 1, 1], patch_size=[8, 8, 8], data={})


class Echo(torch.nn.Module):
    """Takes the image, less `shift`, for the first class's logit."""

    def __init__(self, shift=0, outputs=3):
        super().__init__()
        self.shift, self.outputs = shift, outputs

    def forward(self, x):
        return torch.cat([x * 0, x - self.shift, x * 0 - 50][-self.outputs :], 1)


def echo(plan, *networks, record=None):
    parts = Preprocessing.of(plan), SlidingWindow(plan.patch_size, plan.out_channels)
    return Predictor(
        plan, networks or [Echo()], *parts, Postprocessing([], plan), torch.device("cpu"), "fp32", records=record or []
    )


def scene():
    """A sure block, with a doubtful line of three voxels through (30, 4, 9) along each axis."""
    logits = np.full(SHAPE, -20, np.float32)
    logits[4:20, 8:16, 2:8] = 20
    logits[29:32, 4, 9] = logits[30, 3:6, 9] = logits[30, 4, 8:11] = 1
    return logits


def record_of(**changes):
    usual = {"usual_dice": 0.9, "dice_deviation": 0.01, "rightly_empty": 0, "patch_size": [8, 8, 8]}
    return usual | {"cases": 4, "overconfidence": {"organ": 1}} | changes


@pytest.mark.parametrize("regions", [False, True])
@pytest.mark.parametrize("codes", ["RAS", "SLA"])
def test_the_estimate_is_the_expected_dice_and_the_doubt_lies_on_the_files_grid(plan, codes, regions):
    if regions:
        plan = replace(plan, labels=Labels([0, 1, 2], {"organ": [1, 2], "lesion": [2]}, [[0, 1], [1, 2]]))
    logits, affine = forms.turned(scene(), np.eye(4), codes)
    review = echo(plan, Echo(outputs=plan.out_channels), record=[record_of()]).review(logits, affine)
    chances = 1 / (1 + np.exp(-logits.astype(float)))
    expected = 2 * chances[logits > 0].sum() / ((logits > 0).sum() + chances.sum())
    np.testing.assert_array_equal(review.mask, logits > 0)
    assert 1 - review.estimated_dice == pytest.approx(1 - expected, rel=1e-3)
    assert review.by_class == {"organ": review.estimated_dice, "lesion": None} and not review.flags
    assert (affine @ [*review.doubtful_voxel, 1])[:3].tolist() == [30, 4, 9]


def test_members_that_disagree_are_not_trusted_however_sure_their_average_is(plan):
    logits, records = np.where(scene() > 0, 60.0, -20), [record_of()] * 2
    logits[4:10, 8:16, 2:8] = 200
    same = echo(plan, Echo(), Echo(), record=records).review(logits, np.eye(4))
    split = echo(plan, Echo(), Echo(80), record=records).review(logits, np.eye(4))
    np.testing.assert_array_equal(same.mask, split.mask)
    assert same.estimated_dice > 0.99 and not same.flags
    assert split.estimated_dice == pytest.approx(2 * 6 / (6 + 16), abs=0.04)
    assert split.flags == ["the estimated Dice is low"]


def test_an_empty_mask_is_doubted_unless_validation_saw_those_to_be_right(plan):
    nothing = np.minimum(scene(), -10), np.eye(4)
    assert echo(plan, record=[record_of()]).review(*nothing).flags == ["nothing was found"]
    assert echo(plan, record=[record_of(rightly_empty=1)]).review(*nothing).flags == []
    with pytest.warns(UserWarning, match="uncalibrated"):
        assert echo(plan).review(np.zeros(SHAPE) - 5, np.eye(4)).flags[0] == "the scan is blank"


def test_absent_regions_score_only_beside_something_that_was_found(plan):
    plan = replace(plan, labels=replace(Labels.of_brats("brats2023"), coding=None))
    nothing = np.minimum(scene(), -10)
    network = torch.nn.Sequential(Echo(), torch.nn.Threshold(0, -20))
    empty, found = (echo(plan, network, record=[record_of()]).review(one, np.eye(4)) for one in (nothing, scene()))
    assert (empty.estimated_dice, empty.flags) == (0, ["nothing was found"])
    assert found.by_class["ET"] == 1


def test_an_ensemble_of_2d_networks_under_monais_inferer(plan):
    network = torch.nn.Conv2d(1, 3, 3, padding=1)
    predictor = echo(plan, network, network)
    predictor.inferer = SliceInferer(roi_size=SHAPE[:2], spatial_dim=2)
    with torch.no_grad():
        evidence = predictor.segment(predictor._preprocess(nib.Nifti1Image(scene(), np.eye(4))))["evidence"]
    assert {*evidence.agreement.values()} <= {1} and len(evidence.appearance[1][""]) == 3


def test_a_record_of_few_cases_gives_way_unless_the_plan_is_read_only(plan, tmp_path, monkeypatch, caplog):
    with pytest.warns(UserWarning, match="uncalibrated"):
        assert not echo(plan, record=[record_of(cases=3)]).review(scene(), np.eye(4)).calibrated
    network, files = torch.nn.Linear(1, 1), [tmp_path / "model.pt", tmp_path / "model_final.pt"]
    plan.save(tmp_path / "plan.json")
    assert calibration.keep(files, network.state_dict(), record_of(cases=3))
    assert calibration.keep(files[:1], network.state_dict(), record_of(cases=5))
    monkeypatch.setattr("os.access", lambda *_: False)
    assert not calibration.keep(files, network.state_dict(), record_of()) and "read-only" in caplog.text
    monkeypatch.undo()
    assert calibration.beside(files[:1], [network])[0]["cases"] == 5


def test_a_fitted_record_corrects_the_estimate_and_knows_what_is_usual(plan):
    random = np.random.default_rng(0)

    def case(expected=0.97, look=0, side=1):
        centres = {"organ": random.normal(0, 2, 3).tolist(), "lesion": random.normal([20 * side, 0, 0], 2).tolist()}
        appearance = [{"layer": random.normal(look, 0.1, 64).tolist()}]
        return Evidence({"organ": expected, "lesion": expected}, {}, centres, appearance, [0, 0, 0], False)

    def review(evidence, plan=plan):
        geometry = {"affine": np.eye(4), "spacing": [1, 1, 1]}
        return measures.review(
            {"pred": np.array([[[1, 2]]]), "geometry": geometry, "evidence": evidence}, plan, [record]
        )

    losses = random.uniform(0.02, 0.04, 20)
    cases = [(case(1 - loss), {"organ": 1 - 2 * loss, "lesion": 1 - 5 * loss}) for loss in losses]
    record = calibration.fit(cases, plan.patch_size)
    assert review(case()).by_class == pytest.approx({"organ": 0.94, "lesion": 0.85}, abs=0.005)
    assert not any(review(case()).flags for _ in range(100))
    assert review(case(expected=0.92)).flags == ["the estimated Dice is low"]
    assert review(case(look=0.25)).flags == [measures.UNLIKE["appearance"]]
    assert review(case(side=-1)).flags == [measures.UNLIKE["layout"]]
    assert not review(case(look=0.25), replace(plan, patch_size=[16, 8, 8])).flags
    assert not {"appearance", "layout"} & {*calibration.fit(cases[:3], plan.patch_size)}


def test_a_record_serves_only_its_weights_and_evaluating_supplies_one(dataset, reference_run, tmp_path):
    for name in ("model.pt", "model_final.pt"):
        assert Predictor.load(reference_run / "models" / name).records[0]["cases"] == 2
    model = shutil.copytree(reference_run / "models", tmp_path / "models") / "model.pt"
    torch.save({name: 1.01 * value for name, value in torch.load(model, weights_only=True).items()}, model)
    shutil.copy(reference_run / "split.json", tmp_path)
    harness.start("evaluate", dataset, tmp_path / "trained_on", checkpoint=model, fold="all").succeed()
    assert Predictor.load(model).records == [None]
    calibration.keep([model], torch.load(model, weights_only=True), record_of(cases=3))

    data, images = tmp_path / "data", tmp_path / "data/images"
    for seed in range(100, 106):
        for part, array in zip(("images", "labels"), organ(seed, (14, 26, 14)), strict=True):
            save(data / part / f"new{seed}.nii.gz", array, np.eye(4))
    first = harness.start("inference", images, tmp_path / "out", checkpoint=model).succeed()
    masks = {path.name: nib.load(path).get_fdata() for path in first.folder.glob("*.nii.gz")}
    assert "uncalibrated" in first.output
    harness.start("evaluate", data, tmp_path / "scores", checkpoint=model, fold="all", ranks=2).succeed()
    assert "new10" not in model.with_name("plan.json").read_text()
    assert Predictor.load(model).records[0]["cases"] == 6
    assert Predictor.load(model.with_name("model_final.pt")).records[0]["cases"] == 2

    save(images / "noise.nii.gz", np.random.default_rng(0).normal(size=(14, 26, 14)), np.eye(4))
    job = harness.start("inference", images, tmp_path / "out", checkpoint=model, ranks=2).succeed()
    np.testing.assert_equal({name: nib.load(job.folder / name).get_fdata() for name in masks}, masks)
    text = (job.folder / "review.csv").read_text()
    rows = list(csv.DictReader(text.splitlines()))
    estimates, flagged = [float(row["estimated_dice"]) for row in rows], [row["case"] for row in rows if row["flags"]]
    assert text.startswith("case,estimated_dice,flags\n") and len(rows) == 7 and estimates == sorted(estimates)
    assert [row["case"] for row in rows if "unlike the training data" in row["flags"]] == ["noise"]
    assert "uncalibrated" not in job.output and f"a look, worst first: {', '.join(flagged)}." in job.output
    own = Predictor.load(model).review(images / f"{rows[0]['case']}.nii.gz")
    assert (own.estimated_dice, "; ".join(own.flags)) == (pytest.approx(estimates[0], abs=1e-5), rows[0]["flags"])

    moved = images.rename(tmp_path / "moved")
    assert "Wrote 0" in harness.start("inference", moved, job.folder, checkpoint=model).succeed().output
    assert (job.folder / "review.csv").read_text() == text
    notes = json.loads((job.folder / ".rankwise/review.json").read_text())
    assert [note["images"] for note in notes] == [[str(moved / f"{row['case']}.nii.gz")] for row in rows]

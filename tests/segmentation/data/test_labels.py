"""Label values with gaps, regions and an ignore value, from the files to the predictions."""

import json

import nibabel as nib
import numpy as np
import pytest
import torch

import forms
import harness
from rankwise.errors import UserError
from rankwise.limits import MOST_CLASSES
from rankwise.segmentation.data.labels import IGNORED, Labels
from rankwise.segmentation.report.table import read_table

LEARN = {"epochs": 1, "steps_per_epoch": 40, "global_batch_size": 2, "learning_rate": 0.02, "quick": True}


def recoded(cases, values, kind=np.int16):
    return {name: (image, np.array(values, kind)[label], affine) for name, (image, label, affine) in cases.items()}


@pytest.mark.parametrize("values", [[0, 1, 2, 4], [0, 255], [0, 205, 420], [0, -1, 70_000], [*range(MOST_CLASSES + 1)]])
def test_values_survive_the_way_to_indices_and_back(values):
    labels, array = Labels.of_dataset({}, values), np.array(values)
    indices = labels.to_indices(array)
    assert sorted(indices) == list(range(len(values)))
    logits = torch.eye(len(values))[:, indices.tolist()]
    assert labels.to_values(labels.decide(logits).numpy()).tolist() == values


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ({"labels": {str(value): f"c{value}" for value in range(MOST_CLASSES + 2)}}, f"1 to {MOST_CLASSES}"),
        ({"labels": {"0": "background"}}, "0 classes"),
        ({"labels": {"background": 0, "liver": "one"}}, "'liver' has the value 'one'"),
        ({"labels": {"liver": 0, "background": 1}}, "background has the value 1"),
        ({"labels": {"background": 0, "liver": []}}, "'liver' has the value"),
        ({"labels": {"background": 0, "all": [1, 2], "core": 2}}, "regions_class_order"),
    ],
)
def test_labels_that_cannot_work(description, message):
    with pytest.raises(UserError, match=message):
        Labels.of_dataset(description, ())


def test_a_tie_goes_to_the_first_class_and_nan_to_the_background():
    logits = torch.tensor([[0, 0, 0], [0, 1, torch.nan], [0, 1, 0]])
    assert Labels.of_dataset({}, [0, 1, 2]).decide(logits).tolist() == [0, 1, 0]


def test_regions_are_painted_in_their_order():
    declared = {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "tip": 3, "ignore": 4}
    labels = Labels.of_dataset({"labels": declared, "regions_class_order": [1, 2, 3]}, ())
    assert labels.decide(torch.tensor([[-1, 1, 1, 1], [-1, -1, 1, 1], [-1, -1, -1, 1.0]])).tolist() == [0, 1, 2, 3]
    assert labels.to_indices(np.array([3, 4])).tolist() == [3, IGNORED]


def train_and_score(root, **flags):
    """Train, evaluate, and return the run's losses, its rows of scores and the saved predictions."""
    run = harness.train(root / "data", root / "run", **LEARN | flags).succeed().folder
    flags = {"checkpoint": run / "models/model.pt", "save_predictions": "true"}
    harness.start("evaluate", root / "data", root / "scores", score_seen=True, **flags).succeed()
    saved = {path.name[:-7]: np.asarray(nib.load(path).dataobj) for path in (root / "scores").glob("*.nii.gz")}
    return harness.losses(run), read_table(root / "scores/cases.csv"), saved


def dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def test_gaps_and_floats_change_nothing_but_the_values_written(tmp_path):
    cases = forms.organs(6)
    image, label, affine = cases["case_000"]
    cases["small"] = (image[4:9, 5:12, 4:10], label[4:9, 5:12, 4:10], affine)
    cases["empty"], cases["no_lesion"] = (image + 1, label * 0, affine), (image + 2, np.minimum(label, 1), affine)
    forms.decathlon(tmp_path / "plain/data", cases)
    forms.folders(tmp_path / "gaps/data", recoded(cases, [0, 205, 420], np.float32))
    (losses, rows, saved), (own_losses, own_rows, own_saved) = (
        train_and_score(tmp_path / name, fold="all") for name in ("plain", "gaps")
    )
    assert own_losses == losses
    assert [row["dice"] for row in own_rows] == [row["dice"] for row in rows]
    assert sorted(own_saved) == sorted(cases)
    for name, prediction in own_saved.items():
        np.testing.assert_array_equal(prediction, np.array([0, 205, 420])[saved[name]])
        assert prediction.shape == cases[name][0].shape
    assert dice(own_saved["case_000"] == 205, label == 1) > 0.5


def test_nnunet_regions_with_an_ignore_value_and_its_own_split(tmp_path):
    cases = forms.organs(6)
    for _, label, _ in cases.values():
        label[:, :6] = 3
    split = [{"train": list(cases)[:4], "val": list(cases)[4:]}]
    labels = {"background": 0, "whole": [1, 2], "lesion": 2, "ignore": 3}
    forms.nnunet(tmp_path / "data", cases, split, labels=labels, regions_class_order=[1, 2])
    _, rows, saved = train_and_score(tmp_path, epochs=2)
    assert json.loads((tmp_path / "run/models/plan.json").read_text())["network"]["out_channels"] == 2
    assert [(row["case"], row["class"]) for row in rows] == [
        (n, c) for n in split[0]["val"] for c in ("whole", "lesion")
    ]
    for row in rows:
        prediction, truth = saved[row["case"]], cases[row["case"]][1]
        assert prediction.max() <= 2
        masks = [np.isin(array[:, 6:], labels[row["class"]]) for array in (prediction, truth)]
        assert row["dice"] == pytest.approx(dice(*masks), abs=1e-6)
        assert row["dice"] > 0.6 or row["class"] == "lesion"

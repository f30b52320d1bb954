"""`rankwise score`, the table's numbers, and the choice of post-processing."""

import csv
import math
import shutil

import nibabel as nib
import numpy as np
import pytest

import harness
from rankwise.errors import UserError
from rankwise.files import write_json
from rankwise.reading import read_json
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.report.predictions import write_prediction
from rankwise.segmentation.report.table import read_table
from rankwise_tools.data import phantoms
from rankwise_tools.results import postprocessing
from rankwise_tools.results.masks import Pair
from rankwise_tools.results.score import score

LABELS = Labels([0, 1, 2], {"organ": [1], "lesion": [2]})


def cubes(*placed):
    """Each of `placed` is (value, x of the corner, side)."""
    mask = np.zeros((32, 12, 12), np.uint8)
    for value, x, side in placed:
        mask[x : x + side, 2 : 2 + side, 2 : 2 + side] = value
    return mask


def pair(root, name, prediction, truth, affine=None):
    paths = [root / folder / f"{name}.nii.gz" for folder in ("predicted", "true")]
    for path, mask in zip(paths, (prediction, truth), strict=True):
        phantoms.save(path, mask, np.eye(4) if affine is None else affine)
    return Pair(name, *map(str, paths))


def scored(root, **flags):
    score(str(root / "predicted"), str(root / "true"), output=str(root / "cases.csv"), **flags)
    return read_table(root / "cases.csv")


def test_known_scores_in_millimetres_with_names_that_stay_text(tmp_path, capsys):
    pair(tmp_path, "=1+1", cubes((1, 4, 8), (2, 20, 2)), cubes((1, 2, 8)), np.diag([3.0, 1, 1, 1]))
    pair(tmp_path, "<script>", cubes((1, 2, 8)), cubes((1, 2, 8)))
    write_json(tmp_path / "dataset.json", {"labels": {"0": "background", "1": "organ", "2": "@lesion"}})
    rows = [[row[key] for key in ("case", "class", "dice", "hd95")] for row in scored(tmp_path)]
    assert rows == [
        ["<script>", "organ", 1.0, 0.0],
        ["<script>", "@lesion", None, None],
        ["=1+1", "organ", 0.75, 6.0],
        ["=1+1", "@lesion", 0.0, pytest.approx(math.hypot(96, 12, 12))],
    ]
    assert list(csv.reader((tmp_path / "cases.csv").read_text().splitlines()))[-1][:2] == ["'=1+1", "'@lesion"]
    shown = capsys.readouterr()
    assert "0.8750 ± 0.1768" in shown.out


def test_a_missing_mask_is_an_error_unless_its_case_was_not_asked_for(tmp_path):
    for name in "abc":
        pair(tmp_path, name, cubes((1, 2, 8)), cubes((1, 2, 8)))
    (tmp_path / "predicted/c.nii.gz").unlink()
    for flags in ({}, {"cases": "a,c"}):
        with pytest.raises(UserError, match="1 case has no prediction, such as c"):
            scored(tmp_path, **flags)
    assert [row["case"] for row in scored(tmp_path, cases="b")] == ["b"]


def test_a_value_that_no_label_has_is_scored_only_if_the_dataset_names_it(tmp_path):
    pair(tmp_path, "a", cubes((1, 2, 8), (2, 20, 2)), cubes((1, 2, 8)))
    assert [row["dice"] for row in scored(tmp_path)] == [1, None]
    write_json(tmp_path / "dataset.json", {"labels": {"organ": 1, "lesion": 2}})
    assert [row["dice"] for row in scored(tmp_path)] == [1, 0]


def predicted(root, name, mask, labels):
    (root / "predicted").mkdir(exist_ok=True)
    write_prediction(root / f"predicted/{name}.nii.gz", mask, np.eye(4), labels=labels)


@pytest.mark.parametrize(
    ("classes", "truth", "dice"),
    [
        ({"Lesion": 1, "Organ": 2}, [(2, 2, 8), (1, 20, 4)], {"Lesion": 1, "Organ": 1}),
        ({"organ": 1}, [(1, 2, 8)], {"organ": 1}),
        ({"lesion": 1, "never drawn": 2}, [(1, 20, 4)], {"lesion": 1, "never drawn": None}),
    ],
)
def test_our_masks_bring_their_classes_names(tmp_path, classes, truth, dice):
    predicted(tmp_path, "a", cubes((1, 2, 8), (2, 20, 4)), LABELS)
    phantoms.save(tmp_path / "true/a.nii.gz", cubes(*truth), np.eye(4))
    write_json(tmp_path / "dataset.json", {"labels": classes})
    assert {row["class"]: row["dice"] for row in scored(tmp_path)} == dice


def test_masks_that_number_their_classes_differently_are_not_mixed(tmp_path):
    for name, labels in {"a": LABELS, "b": Labels([0, 1, 2], {"lesion": [1], "organ": [2]})}.items():
        predicted(tmp_path, name, cubes((1, 2, 8)), labels)
        phantoms.save(tmp_path / f"true/{name}.nii.gz", cubes((1, 2, 8)), np.eye(4))
    with pytest.raises(UserError, match=r"a\.nii\.gz has the classes .*b\.nii\.gz has"):
        scored(tmp_path)


def test_two_datasets_labels_are_matched_by_name(tmp_path):
    for name, (organ, lesion) in {"one": (1, 2), "two": (2, 1)}.items():
        phantoms.save(tmp_path / name / "labelsTr/a.nii.gz", cubes((organ, 2, 8), (lesion, 20, 4)), np.eye(4))
        write_json(tmp_path / name / "dataset.json", {"labels": {"organ": organ, "lesion": lesion}})
    score(str(tmp_path / "one/labelsTr"), str(tmp_path / "two/labelsTr"), output=tmp_path / "cases.csv")
    assert [row["dice"] for row in read_table(tmp_path / "cases.csv")] == [1, 1]


@pytest.mark.parametrize(
    ("labels", "values"),
    [(Labels.of_brats("decathlon"), (2, 1, 3)), (Labels([0, 1, 2, 4], {"a": [1], "b": [2], "c": [4]}), (1, 2, 4))],
)
def test_our_masks_are_scored_by_brats_regions(tmp_path, labels, values):
    predicted(tmp_path, "a", cubes(*zip(values, (2, 10, 20), (4, 5, 6), strict=True)), labels)
    phantoms.save(tmp_path / "true/a.nii.gz", cubes((1, 2, 4), (2, 10, 5), (4, 20, 6)), np.eye(4))
    rows = scored(tmp_path, label_coding=None if labels.coding else "brats2021")
    assert {row["class"]: row["dice"] for row in rows} == {"TC": 1, "WT": 1, "ET": 1}


def test_an_inferences_folder_is_scored_by_name_in_either_format_or_both(dataset, reference_run, tmp_path):
    pytest.importorskip("SimpleITK")
    flags = {"checkpoint": reference_run / "models/model.pt", "output_format": "nifti,seg.nrrd"}
    harness.start("inference", dataset / "imagesTr/case_000.nii.gz", tmp_path / "predicted", **flags).succeed()
    mask = nib.load(tmp_path / "predicted/case_000.nii.gz")
    phantoms.save(tmp_path / "true/case_000.nii.gz", np.uint8([0, 2, 1])[np.asarray(mask.dataobj)], mask.affine)
    write_json(tmp_path / "dataset.json", {"labels": {"lesion": 1, "organ": 2}})
    rows = scored(tmp_path)
    assert {(row["case"], row["dice"]) for row in rows if row["dice"] is not None} == {("case_000", 1)}
    (tmp_path / "predicted/case_000.nii.gz").unlink()
    assert scored(tmp_path) == rows


def test_another_axis_order_and_unnamed_classes(tmp_path):
    pair(tmp_path, "a_seg", cubes((5, 2, 8)), cubes((5, 2, 8)))
    (tmp_path / "predicted/a_seg.nii.gz").unlink()
    flipped = np.diag([-1.0, 1, 1, 1])
    flipped[0, 3] = 31
    phantoms.save(tmp_path / "predicted/a.nii", cubes((5, 2, 8))[::-1].astype(np.float32), flipped)
    assert [(row["case"], row["class"], row["dice"]) for row in scored(tmp_path)] == [("a", "label_5", 1.0)]


def test_brats_case_folders_are_scored_by_region(tmp_path):
    phantoms.write_brats(tmp_path / "true", 2, shape=(32, 32, 32))
    (tmp_path / "predicted").mkdir()
    for label in tmp_path.glob("true/*/*_seg.nii.gz"):
        shutil.copy(label, tmp_path / "predicted" / f"{label.parent.name}.nii.gz")
    assert [(row["class"], row["dice"]) for row in scored(tmp_path)] == [("TC", 1), ("WT", 1), ("ET", 1)] * 2


@pytest.mark.parametrize(
    ("name", "mask", "flags", "words"),
    [
        ("b.nii.gz", cubes((1, 2, 8)), {}, "has no label"),
        ("a.nii", cubes((1, 2, 8)), {}, "are the same case"),
        ("a.nii.gz", cubes((1, 2, 8))[1:], {}, "different grids"),
        ("a.nii.gz", cubes((1, 2, 8)) / 2, {}, "not whole numbers"),
        ("a.nii.gz", np.arange(4608, dtype=np.int16).reshape(32, 12, 12), {}, "predicted/a.nii.gz holds 4608"),
        ("a.nii.gz", cubes((9, 2, 8)), {"label_coding": "brats2021"}, "unknown label values"),
        ("a.nii.gz", cubes((1, 2, 8)), {"label_coding": "brats"}, "--label_coding cannot be"),
    ],
)
def test_bad_input_is_named_and_no_table_is_written(tmp_path, name, mask, flags, words):
    pair(tmp_path, "a", cubes((1, 2, 8)), cubes((1, 2, 8)))
    phantoms.save(tmp_path / "predicted" / name, mask, np.eye(4))
    with pytest.raises(UserError, match=words):
        scored(tmp_path, **flags)
    assert not (tmp_path / "cases.csv").exists()


def test_it_gives_the_table_of_an_evaluation(dataset, reference_run, tmp_path):
    model, flags = reference_run / "models/model.pt", {"lesions": "met", "group_pattern": "case", "score_seen": True}
    harness.start("evaluate", dataset, tmp_path, checkpoint=model, save_predictions=True, **flags).succeed()
    shown = harness.command("score", tmp_path, dataset / "labelsTr", "--lesions", "met").output
    assert (tmp_path / "cases.csv").read_text() in shown and "lesion_hd95" in shown
    assert read_json(tmp_path / "patients.json") == [
        sorted({row["case"] for row in read_table(tmp_path / "cases.csv")})
    ]
    next(tmp_path.glob("*.nii.gz")).unlink()
    with pytest.raises(UserError, match="1 case has no prediction"):
        score(str(tmp_path), str(dataset / "labelsTr"))


@pytest.mark.parametrize(
    ("prediction", "truth", "chosen"),
    [
        ([(1, 2, 8), (2, 10, 4)], [(1, 2, 8), (2, 10, 4)], []),
        ([(1, 2, 8), (2, 10, 4), (1, 25, 2)], [(1, 2, 8), (2, 10, 4)], ["foreground"]),
        ([(1, 2, 8), (2, 14, 4), (1, 25, 2)], [(1, 2, 8), (2, 14, 4)], ["organ"]),  # the lesion lies apart
        ([(1, 2, 8), (1, 14, 6), (2, 22, 4), (2, 28, 2)], [(1, 2, 8), (1, 14, 6), (2, 22, 4)], ["lesion"]),
    ],
)
def test_the_largest_component_is_kept_only_where_that_helps(tmp_path, prediction, truth, chosen):
    assert postprocessing.choose([pair(tmp_path, "a", cubes(*prediction), cubes(*truth))], LABELS) == chosen


def test_a_region_is_left_alone_if_the_one_around_it_would_suffer(tmp_path):
    prediction, truth = cubes((4, 2, 4), (2, 6, 8), (4, 14, 2)), cubes((4, 2, 4), (2, 6, 8), (2, 14, 2))
    assert postprocessing.choose([pair(tmp_path, "a", prediction, truth)], Labels.of_brats("brats2021")) == []

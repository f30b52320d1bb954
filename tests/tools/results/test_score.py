"""`rankwise score`, the table's numbers, and the choice of post-processing."""

import csv
import shutil

import numpy as np
import pytest

import harness
from rankwise.errors import UserError
from rankwise.files import write_json
from rankwise.reading import read_json
from rankwise.segmentation.data.labels import Labels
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
    phantoms.save(tmp_path / "true/unpredicted.nii.gz", cubes((1, 2, 8)), np.eye(4))
    write_json(tmp_path / "dataset.json", {"labels": {"0": "background", "1": "organ", "2": "@lesion"}})
    rows = [[row[key] for key in ("case", "class", "dice", "hd95")] for row in scored(tmp_path)]
    assert rows == [
        ["<script>", "organ", 1.0, 0.0],
        ["<script>", "@lesion", None, None],
        ["=1+1", "organ", 0.75, 6.0],
        ["=1+1", "@lesion", 0.0, None],
    ]
    assert list(csv.reader((tmp_path / "cases.csv").read_text().splitlines()))[-1][:2] == ["'=1+1", "'@lesion"]
    shown = capsys.readouterr()
    assert "0.8750 ± 0.1768" in shown.out and "1 label has no prediction" in shown.err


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
    model, flags = reference_run / "models/model.pt", {"lesions": "met", "group_pattern": "case"}
    harness.start("evaluate", dataset, tmp_path, checkpoint=model, save_predictions=True, **flags).succeed()
    shown = harness.command("score", tmp_path, dataset / "labelsTr", "--lesions", "met").output
    assert (tmp_path / "cases.csv").read_text() in shown and "lesion_hd95" in shown
    assert read_json(tmp_path / "patients.json") == [
        sorted({row["case"] for row in read_table(tmp_path / "cases.csv")})
    ]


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

"""Precision, recall, volumes and lesion scores, against the values that `record_scores.py` took from elsewhere."""

import json
import math
import tracemalloc

import numpy as np
import pytest
import torch
from monai.metrics.utils import get_edge_surface_distance

import record_scores
from rankwise.errors import UserError
from rankwise.segmentation.data.labels import IGNORED, Labels
from rankwise.segmentation.report import lesions, scores, table
from tools.results.test_score import cubes, pair, scored

RECORDED = json.loads(record_scores.RECORDED.read_text())
ONE = Labels([0, 1], {"lesion": [1]})
OLD_TABLE = "case,class,dice,hd95,surface_dice\na,organ,0.500000,,0.250000\n"


def row_of(prediction, truth, spacing=(1, 1, 1), lesions=True, labels=ONE):
    return scores.score_case(
        "a", prediction.astype(np.uint8), truth.astype(np.uint8), labels, spacing, lesions=lesions
    )[0]


def assert_recorded(row, key):
    assert {name: row[name] for name in RECORDED[key]} == pytest.approx(RECORDED[key], abs=1e-4)


@pytest.mark.parametrize("rule", record_scores.RULES)
@pytest.mark.parametrize("seed", range(3))
def test_scores_are_those_of_other_implementations(seed, rule):
    assert_recorded(row_of(*record_scores.blobs(seed), record_scores.SPACINGS[seed], rule), f"{seed} {rule}")


@pytest.mark.real_data
@pytest.mark.parametrize(("name", "count"), [("stroke", 18), ("ms07", 37), ("ms19", 98)])
def test_real_lesions(real_data, name, count):
    row = row_of(*record_scores.real(real_data, name))
    assert row["lesions_found"] + row["lesions_missed"] == count
    assert_recorded(row, name)


@pytest.mark.parametrize(
    ("prediction", "truth", "expected"),
    [
        ([], [], [None, None, 0, 0, 0, 0, 0, 1, 1, 0]),
        ([], [(1, 2, 4)], [None, 0, 0, 0.064, 0, 1, 0, 0, 0, 374]),
        ([(1, 2, 1)], [], [0, None, 0.001, 0, 0, 0, 1, 0, 0, 374]),
        ([(1, 2, 4)], [(1, 2, 4), (1, 20, 3)], [1, 64 / 91, 0.064, 0.091, 1, 1, 0, 2 / 3, 1, 0]),  # too small for BraTS
    ],
)
def test_empty_masks_and_small_lesions(prediction, truth, expected):
    row = row_of(cubes(*prediction), cubes(*truth))
    assert [row[column] for column in (*table.VOLUME_COLUMNS, *table.LESION_COLUMNS)] == pytest.approx(expected)


@pytest.mark.parametrize("masks", [([], [(1, 2, 4)]), ([(1, 2, 4)], [])])
def test_a_miss_and_a_false_positive_cost_the_images_diagonal(masks):
    small, large = (row_of(*(cubes(*own) for own in masks), spacing) for spacing in ((1, 2, 3), (20, 2, 3)))
    assert [small["hd95"], small["lesion_hd95"]] == pytest.approx([math.hypot(32, 24, 36), 374])
    assert [large["hd95"], large["lesion_hd95"]] == pytest.approx([math.hypot(640, 24, 36)] * 2)
    assert row_of(*(cubes(*own) for own in masks), labels=Labels.of_brats("brats2021"))["hd95"] == 373.13


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_component_over_many_lesions_has_its_surface_found_once_and_monais_distances(monkeypatch):
    spacing, grid = [0.7, 1.1, 2.3], np.indices((70, 50, 30))
    prediction = np.linalg.norm((grid.T - [35, 24, 14]) / [33, 22, 12], axis=-1).T < 1
    each, expected = [], []
    for x, y, z in [(3, 22, 12), (20, 10, 10), (33, 23, 13), (50, 30, 20), (62, 22, 12)]:
        each.append(lesion := np.zeros_like(prediction))
        lesion[x : x + 4, y : y + 3, z : z + 2] = True
        masks = map(torch.from_numpy, (prediction, lesion))
        found, ways = get_edge_surface_distance(*masks, spacing=spacing, use_subvoxels=True, symmetric=True), []
        for edges, distances, areas in zip(*found, strict=True):
            covered = areas[edges][distances.argsort()].double().cumsum(0)
            ways.append(float(distances.sort().values[covered >= 0.95 * covered[-1]][0]))
        expected.append(max(ways))
    surface, calls = lesions._surface, []
    monkeypatch.setattr(lesions, "_surface", lambda *arguments: calls.append(1) or surface(*arguments))
    assert row_of(prediction, sum(each), spacing, "met")["lesion_hd95"] == pytest.approx(np.mean(expected), abs=1e-4)
    assert len(calls) == len(each) + 1


def test_a_large_organ_takes_a_few_bytes_a_voxel():
    truth = np.zeros((200, 200, 200), bool)
    truth[40:160, 40:160, 40:160] = True
    prediction = np.roll(truth, 2, 0)
    tracemalloc.start()
    try:
        row = lesions.score(prediction, truth, (1, 1, 1), 1, "gli", 347)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert row["lesion_hd95"] == 2 and peak < 10 * truth.size


def test_ignored_voxels_hold_no_lesion():
    labels = Labels([0, 1], {"lesion": [1]}, ignore=2)
    row = row_of(cubes((1, 2, 4), (1, 20, 4)), cubes((1, 2, 4), (IGNORED, 20, 6)), labels=labels)
    assert (row["precision"], row["lesions_false"], row["lesion_dice"]) == (1, 0, 1)


def test_the_command_replaces_an_old_table_and_measures_a_sheared_grid(tmp_path):
    sheared = np.array([[2.0, 0, 0, 0], [0, 1, 1, 0], [0, 0, 3, 0], [0, 0, 0, 1]])
    pair(tmp_path, "a", cubes((1, 2, 4), (1, 20, 2)), cubes((1, 2, 4)), sheared)
    (tmp_path / "cases.csv").write_text(OLD_TABLE)
    assert list(scored(tmp_path)[0]) == [*table.COLUMNS, *table.VOLUME_COLUMNS]
    (row,) = scored(tmp_path, lesions=True)
    assert (row["volume_ml"], row["reference_volume_ml"], row["lesion_dice"]) == (0.432, 0.384, 0.5)
    head, line = (tmp_path / "cases.csv").read_text().splitlines()
    assert head.endswith("_ml,lesions_found,lesions_missed,lesions_false,lesion_f1,lesion_dice,lesion_hd95")
    assert ",1,0,1," in line and table.table_text([row]).splitlines() == [head, line]
    with pytest.raises(UserError, match="--lesions cannot be"):
        scored(tmp_path, lesions="brain")


def test_an_old_table_is_read_and_written_as_it_was(tmp_path):
    (tmp_path / "cases.csv").write_text(OLD_TABLE)
    assert table.is_table(tmp_path / "cases.csv")
    assert table.table_text(table.read_table(tmp_path / "cases.csv")) == OLD_TABLE

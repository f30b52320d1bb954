"""Saying why a run is poor."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage

import harness
from rankwise.segmentation.data.labels import IGNORED, Labels
from rankwise.segmentation.plan.plan import Plan
from rankwise.segmentation.report import findings, mistakes, scores, slices
from rankwise.segmentation.transforms.restore import keep_largest_component
from segmentation.plan.test_quick_plan import record

AFFINE = np.diag([2.0, 2.0, 2.0, 1.0])


def labels_of(*names):
    return Labels.of_dataset({"labels": {"background": 0, **{name: at for at, name in enumerate(names, 1)}}}, ())


def found(pairs, labels, mirror_axes=(), undrawn=()):
    plan = Plan("dynunet_ddp", ["MR"], labels, "RAS", None, "cubic", [{"scheme": "zscore"}], [8] * 3, 2, {})
    plan = replace(plan, mirror_axes=list(mirror_axes))
    cases = [mistakes.examine(f"case{at}", *pair, labels, AFFINE, undrawn) for at, pair in enumerate(pairs)]
    return {one.kind: one for one in findings.of_cases(cases, plan, SimpleNamespace(largest_component=None))}


def cubes(*placed):
    """Each is a value, a first corner and a side."""
    array = np.zeros((40, 40, 40), np.uint8)
    for value, corner, side in placed:
        array[tuple(slice(at, at + side) for at in corner)] = value
    return array


HEART = (1, (2, 2, 2), 10)
LEFT, RIGHT = ((4, 10, 10), 6), ((30, 10, 10), 6)


def test_a_good_prediction_has_no_finding():
    assert not found([(cubes((1, (2, 2, 3), 10)), cubes(HEART))], labels_of("heart"))


def test_far_false_positives_come_with_the_gain_and_the_case_that_would_lose():
    speck, blob = (cubes(HEART, (1, (25, 25, 25), side)) for side in (9, 11))
    finding = found([(speck, cubes(HEART))] * 9 + [(blob, cubes(HEART))], labels_of("heart"))["false_positives"]
    before = (9 * 2000 / 2729 + 2000 / 3331) / 10
    assert "1 components a case are over 10 mm" in finding.text
    assert (
        f"""--largest_component '["heart"]' would raise mean Dice here from {before:.3f} to 0.900""" in finding.remedy
    )
    assert "harm 1 case, most of all case9: from 0.600 to 0.000" in finding.remedy


def test_the_largest_component_is_not_advised_for_a_class_of_several_parts():
    truth = cubes(HEART, (1, (2, 20, 2), 10))
    finding = found([(truth + cubes((1, (30, 30, 30), 6)), truth)], labels_of("lesion"))["false_positives"]
    assert "would gain under" in finding.remedy


def test_what_is_undrawn_or_ignored_is_no_mistake():
    prediction, labels = cubes(HEART, (2, (25, 25, 25), 9)), labels_of("heart", "liver")
    assert "false_positives" in found([(prediction, cubes(HEART))], labels)
    assert not found([(prediction, cubes(HEART))], labels, undrawn=["liver"])
    assert not found([(prediction, cubes(HEART, (IGNORED, (25, 25, 25), 9)))], labels)


def test_a_class_that_is_never_found_is_named_with_its_rival():
    finding = found([(cubes(HEART), cubes(HEART, (2, (4, 4, 4), 3)))] * 2, labels_of("heart", "scar"))["never_found"]
    assert finding.text == "Never found: scar (labelled in 2 cases; mostly taken for heart)."


@pytest.mark.parametrize("names", [("kidney_left", "kidney_right"), ("first", "second")])
@pytest.mark.parametrize(("axes", "remedy"), [([0, 1, 2], "--mirror_axes 1,2"), ([1], "rankwise preview")])
def test_swapped_sides(names, axes, remedy):
    truth, swapped = cubes((1, *LEFT), (2, *RIGHT)), cubes((2, *LEFT), (1, *RIGHT))
    (finding,) = found([(truth, truth), (swapped, truth)], labels_of(*names), axes).values()
    assert "in 1 of 2 cases, most in case1 (100%" in finding.text and remedy in finding.remedy


@pytest.mark.parametrize(
    ("names", "other", "are_sides"),
    [
        (("Parotid_Lt", "Parotid_Rt"), ((12, 20, 20), 4), True),
        (("kidney_left", "lung_right"), RIGHT, False),
        (("LeftParotid", "Brainstem"), RIGHT, False),
        (("RV", "MYO"), ((11, 10, 10), 6), False),  # alike and side by side, but not about the middle
        (("spleen", "liver"), ((30, 10, 10), 7), False),
    ],
)
def test_only_a_pair_has_sides(names, other, are_sides):
    truth, swapped = cubes((1, *LEFT), (2, *other)), cubes((2, *LEFT), (1, *other))
    assert ("swapped_sides" in found([(swapped, truth)], labels_of(*names))) == are_sides


def test_classes_above_each_other_are_no_sides():
    truth, swapped = (cubes((a, (4, 4, 4), 6), (b, (4, 4, 30), 6)) for a, b in ((1, 2), (2, 1)))
    assert "swapped_sides" not in found([(swapped, truth)], labels_of("upper", "lower"))


@pytest.mark.parametrize("seed", range(5))
def test_the_gain_is_that_of_really_keeping_the_largest_component(seed):
    random, labels = np.random.default_rng(seed), labels_of("a", "b")
    noise = [ndimage.gaussian_filter(random.normal(size=(24, 20, 16)), 1) for _ in range(2)]
    prediction, truth = (np.digitize(one, [0.15, 0.25]).astype(np.uint8) for one in (noise[0], sum(noise) / 1.4))
    largest = mistakes.examine("case", prediction, truth, labels, AFFINE)["largest"]
    for name, values in {"a": [1], "b": [2], "foreground": [1, 2]}.items():
        parts = ndimage.label(np.isin(prediction, values), np.ones((3, 3, 3)))[0]
        kept = np.where((parts > 0) & (parts != np.bincount(parts[parts > 0]).argmax()), 0, prediction)
        np.testing.assert_array_equal(keep_largest_component(prediction, values), kept)
        dice = {row["class"]: row["dice"] for row in scores.score_case("case", kept, truth, labels)}
        assert largest[name] == pytest.approx({kind: dice[kind] for kind in "ab" if name in (kind, "foreground")})


@pytest.mark.parametrize(
    ("dice", "losses", "text"),
    [
        ([0.5, 0.7, 0.75, 0.8], [], "from 0.750 after epoch 3 to 0.800 after epoch 4"),
        ([0.5, 0.8, 0.8, 0.805], [], None),
        ([0.8], np.linspace(2, 1, 80), "loss was still falling"),
        ([0.8], np.exp(-np.arange(80) / 4), None),
    ],
)
def test_scores_that_still_rise(dice, losses, text):
    validations = [{"mean_dice": value, "epoch": epoch} for epoch, value in enumerate(dice, 1)]
    told = findings.of_curves(SimpleNamespace(validations=validations, steps=[{"loss": x} for x in losses]), 4)
    assert [text in one.text and "--epochs 8" in one.remedy for one in told] == [True] * bool(text)


def test_the_slice_with_the_most_error_is_not_the_one_with_the_most_label():
    truth, prediction = cubes(HEART), cubes(HEART, (1, (25, 25, 25), 4))
    geometry = {"orientation": "RAS", "affine": AFFINE.tolist(), "box": [[0, 40]] * 3, "shape": [40] * 3}
    case = {"geometry": geometry, "image": np.zeros((1, 40, 40, 40)), "truth": truth, "pred": prediction}
    views = slices.Views(case, labels_of("heart"))
    labelled, wrong = views.most_labelled(), views.most_wrong()
    assert [(piece.truth.sum(), piece.prediction.sum()) for piece in (labelled, wrong)] == [(100, 100), (0, 16)]
    assert slices.Views({**case, "pred": truth}, labels_of("heart")).most_wrong() is None


def test_a_poor_run_says_so_alike_on_any_number_of_ranks(dataset, reference_run, tmp_path):
    job = harness.train(dataset, tmp_path, ranks=2).succeed()
    ours, theirs = (json.loads((run / "validation.json").read_text())["findings"] for run in (tmp_path, reference_run))
    assert ours and [(one["kind"], one["classes"]) for one in ours] == [(one["kind"], one["classes"]) for one in theirs]
    assert all(one["text"] in job.output for one in ours)
    assert all(text in (tmp_path / "report.html").read_text() for text in ("What holds the score back", "most error"))


@pytest.mark.parametrize(("last_loss", "kinds"), [(0.2, ["overfitting"]), (0.9, [])])
def test_a_score_that_falls_with_the_loss_is_overfitting(last_loss, kinds):
    validations = [{"mean_dice": value, "epoch": epoch} for epoch, value in enumerate([0.6, 0.8, 0.7], 1)]
    steps = [{"loss": loss, "epoch": epoch} for epoch, loss in enumerate([1, 0.5, last_loss], 1)]
    assert [one.kind for one in findings.of_curves(SimpleNamespace(validations=validations, steps=steps), 3)] == kinds


@pytest.mark.parametrize(
    ("dice", "cases", "spacing", "expected"),
    [
        (0.4, 30, [1, 1, 3], {"too_small": "lesion (Dice 0.40) is 2.0 voxels across"}),
        (0.4, 5, [1, 1, 1], {"too_few_cases": "lesion (Dice 0.40) is in 5 of 5 training cases"}),
        (0.4, 30, None, {}),
        (0.9, 5, [1, 1, 3], {}),
    ],
)
def test_a_poor_class_gets_its_likely_cause(dice, cases, spacing, expected):
    plan = Plan("dynunet_ddp", ["MR"], labels_of("lesion"), "RAS", spacing, "cubic", [], [8] * 3, 2, {})
    told = list(findings.of_classes({"lesion": dice}, [record([50] * 3, [1.0] * 3, 6)] * cases, plan))
    assert [one.kind for one in told] == list(expected) and all(expected[one.kind] in one.text for one in told)

"""No axis is mirrored along which one class would turn into another."""

import numpy as np
import pytest

import forms
from rankwise import Data, NnUNetRules, Planner
from rankwise.bundle.options import read_options
from rankwise.segmentation.data import layouts, volumes
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.data.survey import measure
from rankwise.segmentation.plan.mirroring import sided, unsafe_axes

LOW, MIDDLE, HIGH = slice(2, 8), slice(9, 15), slice(16, 22)


@pytest.mark.parametrize(
    ("names", "is_sided"),
    [
        (["left atrium"], True),
        (["kidney_right", "liver"], True),
        (["LeftLung"], True),
        (["rkid", "lkid"], True),
        (["Parotid_L", "Parotid_R"], True),
        (["Parotid_Lt"], True),
        (["liver", "lesion", "rib", "heart"], False),
        (["bright spot", "Anterior"], False),
    ],
)
def test_sided_names(names, is_sided):
    assert bool(sided(names)) is is_sided


def mirror_axes(root, boxes, order="RAS"):
    """`boxes(n)` has the place of each value in case n."""
    cases = {}
    for n in range(8):
        label = np.zeros((24, 24, 24), np.uint8)
        for value, box in boxes(n).items():
            label[box] = value
        image = (np.random.default_rng(n).normal(0, 9, label.shape) + 100 * (label > 0)).astype(np.int16)
        cases[f"c{n}"] = (forms.turned(image, np.eye(4), order)[0], *forms.turned(label, np.eye(4), order))
    forms.folders(root, cases)
    options = read_options(dataset_dir=root, cache_mode="off")
    planner = Planner(options, Data(options), NnUNetRules(options, "dynunet_ddp"), "train")
    planner.prepare()
    return planner.plan().mirror_axes


@pytest.mark.parametrize("order", ["RAS", "SLP"])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_twins_along_any_axis_however_they_are_stored(axis, order, tmp_path):
    boxes = {value: tuple(side if k == axis else MIDDLE for k in range(3)) for value, side in ((1, LOW), (5, HIGH))}
    assert mirror_axes(tmp_path, lambda n: boxes, order) == [k for k in range(3) if k != axis]


@pytest.mark.parametrize(
    ("boxes", "expected"),
    [
        (lambda n: {1 + n % 2: ((LOW, HIGH)[n % 2], MIDDLE, MIDDLE)}, [1, 2]),
        (lambda n: {1: (slice(2, 12), MIDDLE, MIDDLE), 2: (slice(12, 22), MIDDLE, MIDDLE)}, [1, 2]),
        (lambda n: {1 + n % 2: (LOW, MIDDLE, MIDDLE), 2 - n % 2: (HIGH, MIDDLE, MIDDLE)}, [0, 1, 2]),
        (lambda n: {1: (slice(6, 18),) * 3, 2: (MIDDLE,) * 3}, [0, 1, 2]),
        (lambda n: {1: (slice(2, 16),) * 3, 2: (slice(19, 22), slice(8, 11), slice(8, 11))}, [0, 1, 2]),
    ],
    ids=["one side in each case", "touching halves", "on either side by chance", "nested", "of unlike size"],
)
def test_other_arrangements(boxes, expected, tmp_path):
    assert mirror_axes(tmp_path, boxes) == expected


def test_places_are_the_moments_of_each_value():
    mask, spacing = np.random.default_rng(0).choice([0, 3, 40], (5, 6, 7)), np.array([0.5, 1, 3])
    mask[0] = 0
    found = volumes.places(mask, [[1, 5], [0, 6], [0, 7]], [0, 3, 40], spacing)
    for value, place in zip((3, 40), found[1:], strict=True):
        mm = (np.argwhere(mask == value) - [2, 2.5, 3]) * spacing
        assert place == pytest.approx([*mm.mean(0), *np.sqrt(mm.var(0) + spacing**2 / 12)], abs=1e-3)


@pytest.mark.real_data
@pytest.mark.parametrize(("name", "expected"), [("Task04_Hippocampus", []), ("OpenKBP", [0]), ("CHAOS", [0])])
def test_real_classes_without_their_names(name, expected, real_data):
    records = [measure(case) for case in layouts.discover(str(real_data / name), None, True).cases[:10]]
    labels = Labels.of_dataset({}, {value for record in records for value in record.label_values})
    assert list(unsafe_axes(labels, records)) == expected

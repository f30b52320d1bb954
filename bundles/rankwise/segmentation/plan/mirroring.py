"""The axes along which mirroring would turn one class into another.

Two classes are mirror images if they are of like size, level with each other, and the same way round in four cases of
five.
"""

import itertools
import re
from collections.abc import Iterable

import numpy as np

from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.data.survey import Record

DIRECTIONS = ("left to right", "front to back", "head to foot")  # of the axes in RAS order
USUAL_SHARE = 0.8  # of the cases, which must have the two classes the same way round
FEWEST_PAIRS = 3
LEAST_GAP = 1.0  # between the centres, in the sum of both deviations. Two halves of a block have 1.7
MOST_SKEW = 0.5  # how far apart the centres may be along the other axes, in gaps
MOST_SIZE_RATIO = (2.0, 1.25, 1.25)  # of the deviations. A body's two sides differ more than chance likenesses do


def sided(names: Iterable[str]) -> list[str]:
    """The names that say left or right, or differ from another in just an l and an r, as lkid and rkid do."""
    spaced = {name: re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", name).lower().strip() for name in names}
    found = set()
    for name in spaced.values():
        if re.search(r"\b(left|right|[lr]t\b)|(left|right)$", name) and not name.endswith(("bright", "cleft")):
            found.add(name)
        if twins := {re.sub(pattern, "r", name) for pattern in (r"^l", r"l$", r"\bl\b")} & {*spaced.values()} - {name}:
            found |= {name, *twins}
    return [name for name in spaced if spaced[name] in found]


def _axis_between(one: np.ndarray, other: np.ndarray) -> int | None:
    """That along which two values are each other's mirror image. Each has its place in each case, or NaN."""
    offsets = (one - other)[:, :3]
    offsets = offsets[~np.isnan(offsets[:, 0])]
    one, other = (places[~np.isnan(places[:, 0])] for places in (one, other))
    if len(offsets) < min(FEWEST_PAIRS, len(one), len(other)):  # a case has one or the other, as with a tumour's side
        count = max(len(one), len(other))
        offsets = np.resize(one[:, :3], (count, 3)) - np.resize(other[:, :3], (count, 3))
    gaps, sizes = np.abs(np.median(offsets, 0)), np.median(one[:, 3:], 0) / np.median(other[:, 3:], 0)
    axis = int(gaps.argmax())
    is_usual = abs(np.sign(offsets[:, axis]).mean()) >= 2 * USUAL_SHARE - 1
    is_apart = gaps[axis] >= LEAST_GAP * sum(np.median(places[:, 3 + axis]) for places in (one, other))
    is_level = np.linalg.norm(np.delete(gaps, axis)) <= MOST_SKEW * gaps[axis]
    is_alike = np.abs(np.log(sizes)).max() <= np.log(MOST_SIZE_RATIO[axis])
    return axis if is_usual and is_apart and is_level and is_alike else None


def unsafe_axes(labels: Labels, records: Iterable[Record]) -> dict[int, str]:
    """By axis in RAS order, the reason. Names count as well, since a class's twin need not have been drawn."""
    cases = [dict(zip(record.label_values or (), record.label_places, strict=True)) for record in records]
    drawn = [value for value in labels.values[1:] if any(value in case for case in cases)]
    places = {value: np.array([case.get(value, [np.nan] * 6) for case in cases]) for value in drawn}
    names = {value: f"label {value}" for value in drawn} | {v[0]: n for n, v in labels.classes.items() if len(v) == 1}
    unsafe = {0: f"the class names {words} look sided"} if (words := sided(labels.classes)) else {}
    for one, other in itertools.combinations(drawn, 2):
        if (axis := _axis_between(places[one], places[other])) is not None:
            unsafe.setdefault(axis, f"{names[one]} and {names[other]} are each other's mirror image")
    return unsafe

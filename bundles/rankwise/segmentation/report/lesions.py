"""Scores that count each lesion once, whatever its size: those of ISLES 2022 and of BraTS 2023.

By ISLES, a component of the label is found if it has a predicted voxel, and a predicted one is false if it has no
labelled voxel. F1 is found / (found + missed / 2 + false / 2), and 1 if both masks are empty.

By BraTS, parts of the label that touch once dilated are one lesion, whose prediction is every component that meets the
dilation. A missed lesion or a false component counts as Dice 0 and 374 mm, or the image's diagonal if that is longer.
Its HD95 weights the surface by area, so for a single lesion it can differ from the column `hd95`.
"""

import statistics
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from monai.metrics.utils import get_code_to_measure_table
from scipy import ndimage
from scipy.spatial import KDTree

from rankwise.segmentation.transforms.components import Box

# By BraTS task: how often the label is dilated, and the mm³ up to which a lesion is left out.
RULES = {"gli": (3, 50.0), "men": (1, 50.0), "met": (1, 2.0)}
USUAL_RULE = "gli"
MISS_HD95_MM = 374.0  # the diagonal of BraTS's volumes; a larger image charges its own


class Surface(NamedTuple):
    """The pieces that part a mask's voxels from the others."""

    points: np.ndarray  # (pieces, 3), in mm
    areas: np.ndarray


def components(mask: np.ndarray) -> tuple[np.ndarray, int]:
    """Numbered from 1, in the smallest type that can. Voxels that share a corner are connected."""
    numbers, count = ndimage.label(mask, np.ones((3, 3, 3)))
    return numbers.astype(np.min_scalar_type(count)), count


def _met(parts: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The components that have a voxel in `mask`."""
    numbers = np.unique(parts[mask])
    return numbers[numbers > 0]


def _surface(mask: np.ndarray, box: Box, spacing: Sequence[float], area_of_code: np.ndarray) -> Surface:
    """Of a mask that was cut out at `box`. Each corner's eight voxels are the bits of its code, as in MONAI."""
    codes = np.pad(mask, 1).view(np.uint8)
    codes = codes[:-1] * 16 + codes[1:]
    codes = codes[:, :-1] * 4 + codes[:, 1:]
    codes = codes[:, :, :-1] * 2 + codes[:, :, 1:]
    corners = np.nonzero((codes != 0) & (codes != 255))
    return Surface((np.stack(corners, axis=1) + [side.start for side in box]) * spacing, area_of_code[codes[corners]])


def _percentile(points: np.ndarray, areas: np.ndarray, targets: np.ndarray, area: float) -> float:
    """The distance from `targets` within which the points have this much area."""
    distances = KDTree(targets, leafsize=32).query(points)[0]
    order = distances.argsort()
    return float(distances[order[np.searchsorted(areas[order].cumsum(), area)]])


def _hd95(lesion: Surface, predicted: Surface) -> float:
    """Each piece is weighted by its area.

    A piece's distance from the lesion is that from its centre, give or take its radius. So of a prediction that is far
    larger, only the shell that holds the percentile is searched, and only the nearest shell can be the lesion's target.
    """
    centre = lesion.points.mean(axis=0)
    slack = 2 * np.linalg.norm(lesion.points - centre, axis=1).max() + 1  # and 1 for the shells of whole millimetres
    offsets = predicted.points - centre
    shells = np.sqrt(np.einsum("ij,ij->i", offsets, offsets)).astype(int)
    targets = predicted.points[shells <= shells.min() + slack]
    outwards = _percentile(*lesion, targets, 0.95 * lesion.areas.sum())
    area = 0.95 * predicted.areas.sum()
    shells -= np.searchsorted(np.bincount(shells, predicted.areas).cumsum(), area)
    in_doubt, area = np.abs(shells) <= slack, area - predicted.areas[shells < -slack].sum()
    return max(outwards, _percentile(predicted.points[in_doubt], predicted.areas[in_doubt], lesion.points, area))


def _lesion_wise(
    parts: np.ndarray, truth: np.ndarray, spacing: Sequence[float], voxel_mm3: float, rule: str, miss_mm: float
) -> list[tuple[float, float]]:
    """Dice and HD95 of each lesion that counts, and of each false component."""
    dilations, least_mm3 = RULES[rule]
    reaches, _ = components(ndimage.binary_dilation(truth, ndimage.generate_binary_structure(3, 2), dilations))
    boxes, matched, scores = ndimage.find_objects(parts), set(), []
    area_of_code = get_code_to_measure_table(list(spacing))[0].double().numpy()

    @cache
    def measured(part: int) -> tuple[int, np.ndarray, np.ndarray]:
        """Components share no corner, so the surface of several is theirs together."""
        mask = parts[boxes[part - 1]] == part
        return int(np.count_nonzero(mask)), *_surface(mask, boxes[part - 1], spacing, area_of_code)

    for number, box in enumerate(ndimage.find_objects(reaches), start=1):
        reach = reaches[box] == number
        matched |= {*(own := _met(parts[box], reach).tolist())}
        lesion = truth[box] & reach
        if round((size := np.count_nonzero(lesion)) * voxel_mm3, 3) <= least_mm3:
            continue
        if not own:
            scores.append((0.0, miss_mm))
            continue
        sizes, points, areas = zip(*map(measured, own), strict=True)
        hd95 = _hd95(_surface(lesion, box, spacing, area_of_code), Surface(np.vstack(points), np.hstack(areas)))
        scores.append((float(2 * np.count_nonzero(parts[box][lesion]) / (size + sum(sizes))), hd95))
    return scores + [(0.0, miss_mm)] * (len(boxes) - len(matched))


def score(
    prediction: np.ndarray, truth: np.ndarray, spacing: Sequence[float], voxel_mm3: float, rule: str, diagonal_mm: float
) -> dict[str, Any]:
    """From two masks of one class. If they are cropped, they need a margin of the rule's dilations."""
    (parts, predicted), (lesions, true) = components(prediction), components(truth)
    found, false = len(_met(lesions, prediction)), predicted - len(_met(parts, truth))
    del lesions
    each = _lesion_wise(parts, truth, spacing, voxel_mm3, rule, max(MISS_HD95_MM, diagonal_mm))
    dices, distances = zip(*each or [(1.0, 0.0)], strict=True)
    return {
        "lesions_found": found,
        "lesions_missed": true - found,
        "lesions_false": false,
        "lesion_f1": 2 * found / (found + true + false) if true or false else 1.0,
        "lesion_dice": statistics.fmean(dices),
        "lesion_hd95": statistics.fmean(distances),
    }

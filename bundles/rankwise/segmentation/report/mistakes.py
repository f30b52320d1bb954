"""How one prediction differs from its label, in a few numbers that ranks can exchange."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from rankwise.core.cache.boxed import nonzero_box
from rankwise.segmentation.data.labels import IGNORED, Labels
from rankwise.segmentation.report import scores
from rankwise.segmentation.transforms.components import Boxes, Components
from rankwise.segmentation.transforms.restore import FOREGROUND

FAR_MM = 10.0
# A smaller share of a class that is taken for another is not recorded.
LEAST_TAKEN = 0.02

Case = dict[str, Any]


def examine(
    name: str,
    prediction: np.ndarray,
    truth: np.ndarray,
    labels: Labels,
    affine: np.ndarray,
    undrawn: Collection[str] = (),
) -> Case:
    """From two arrays of label indices. The result has the case's `name`, and:

    `classes`: for each that is drawn, its `dice`; the voxels that are `true`, `predicted` and `both`; the predicted
    `far_parts` and their `far_voxels`; how many true voxels are `taken_for` other classes; and the label's `box`,
    as its centre from the image's middle and its size.
    `largest`: for a class or the foreground, each Dice that changes if only its largest component is kept.
    """
    sides = nonzero_box([prediction, truth])
    shift = np.array(sides)[:, 0] - (np.array(truth.shape) - 1) / 2
    prediction, truth = (array[tuple(slice(*side) for side in sides)] for array in (prediction, truth))
    counts, spacing = _counted(prediction, truth), np.linalg.norm(affine[:3, :3], axis=0)
    every = dict(zip(labels.classes, labels.class_indices, strict=True))
    drawn = {kind: members for kind, members in every.items() if kind not in undrawn}

    def dice(counts: np.ndarray, kinds: Collection[str]) -> dict[str, float | None]:
        return {kind: scores.overlap_scores(counts, drawn[kind], labels.empty_score)["dice"] for kind in kinds}

    def changes(parts: Components, members: Sequence[int]) -> dict[str, float | None]:
        if parts.count < 2:
            return {}
        lesser = parts.lesser()
        removed = _counted(*(parts.of(array)[lesser][None, None] for array in (prediction, truth)))
        kept = counts - removed
        kept[:, 0] += removed.sum(axis=1)
        return dice(kept, [kind for kind, own in drawn.items() if not {*own}.isdisjoint(members)])

    classes, largest, predicted_boxes, true_boxes = {}, {}, Boxes(prediction), Boxes(truth)
    for kind, members in every.items():
        parts = Components(prediction, members, predicted_boxes.of(members))
        largest[kind] = changes(parts, members)
        if kind not in drawn:
            continue
        true, row = Components(truth, members, true_boxes.of(members)).boxes(), counts[members].sum(axis=0)
        is_far = np.r_[False, _are_far(parts.boxes(), true, spacing)]
        far = parts.numbers[is_far[parts.numbers] & (parts.of(truth) != IGNORED)] if is_far.any() else np.zeros(0)
        taken = {other: int(row[own].sum()) for other, own in every.items() if {*own}.isdisjoint(members)}
        classes[kind] = {
            "dice": dice(counts, [kind])[kind],
            "true": int(row.sum()),
            "predicted": int(counts[:, members].sum()),
            "both": int(row[members].sum()),
            "far_parts": len(np.unique(far)),
            "far_voxels": len(far),
            "taken_for": {other: voxels for other, voxels in taken.items() if voxels > LEAST_TAKEN * row.sum()},
            "box": _around(true + shift[:, None], affine) if len(true) else None,
        }
    if len(every) > 1 and FOREGROUND not in every:
        largest[FOREGROUND] = changes(Components(prediction != 0, [True]), range(1, len(labels.values)))
    return {"name": name, "classes": classes, "largest": largest}


def _around(boxes: np.ndarray, affine: np.ndarray) -> list[list[float]]:
    """The centre and the size of the box around these, in RAS mm."""
    first, last = boxes[..., 0].min(axis=0), boxes[..., 1].max(axis=0)
    return [(affine[:3, :3] @ (first + last) / 2).tolist(), (np.abs(affine[:3, :3]) @ (last - first + 1)).tolist()]


def _counted(prediction: np.ndarray, truth: np.ndarray) -> np.ndarray:
    counts = scores.confusion(prediction, truth)
    counts[IGNORED] = 0
    return counts


def _are_far(boxes: np.ndarray, true_boxes: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """By the gaps between boxes, which are never wider than those between their voxels."""
    is_far = np.ones(len(boxes), bool)
    for true in true_boxes:
        gaps = np.maximum(np.maximum(boxes[..., 0] - true[:, 1], true[:, 0] - boxes[..., 1]), 0)
        is_far &= np.linalg.norm(gaps * spacing, axis=1) > FAR_MM
    return is_far

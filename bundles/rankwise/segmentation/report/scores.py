"""Scores of one prediction against its label."""

import math
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from monai.metrics.utils import get_edge_surface_distance

from rankwise.core.cache.boxed import nonzero_box
from rankwise.segmentation.data.labels import IGNORED, Labels
from rankwise.segmentation.report import lesions as lesion_scores
from rankwise.segmentation.report.page import number
from rankwise.segmentation.report.table import COLUMNS, Row
from rankwise.segmentation.transforms.components import Boxes
from rankwise.wording import counted

# What BraTS charges when only one of prediction and label is empty: the diagonal of its volumes.
BRATS_WORST_HD95_MM = 373.13
SURFACE_TOLERANCE_MM = 1.0
SUMMARY_FIELDS = {"kind", "step", "epoch", "cases", "loss", "mean_dice", "dice", "key_metric", "score"}


def confusion(prediction: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Voxels by their true index, and then by their predicted one."""
    counts = np.zeros(256 * 256, np.int64)
    box, size = tuple(slice(*side) for side in nonzero_box([prediction, truth])), truth.size
    prediction, truth = prediction[box], truth[box]
    counts[0] = size - truth.size
    step = max(1, 2**23 // truth[..., 0].size)
    for z in range(0, truth.shape[-1], step):
        pairs = truth[..., z : z + step].astype(np.uint16) * 256 + prediction[..., z : z + step]
        counts += np.bincount(pairs.ravel(order="K"), minlength=len(counts))
    return counts.reshape(256, 256)


def _surface_scores(masks: Sequence[np.ndarray], spacing: Sequence[float], tolerance_mm: float) -> tuple[float, float]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        predicted, true = (torch.from_numpy(np.pad(mask, 1)) for mask in masks)
        _, distances, _ = get_edge_surface_distance(predicted, true, spacing=list(spacing), symmetric=True)
    hd95 = max(float(np.percentile(one_way.numpy(), 95)) for one_way in distances)
    return hd95, float((torch.cat(list(distances)) <= tolerance_mm).double().mean())


def overlap_scores(counts: np.ndarray, members: Sequence[int], empty_score: float | None) -> Row:
    """Of one class, from the `confusion`."""
    true, predicted = int(counts[members].sum()), int(counts[:, members].sum())
    if not (true or predicted):
        return dict.fromkeys(("dice", "precision", "recall"), empty_score)
    both = int(counts[np.ix_(members, members)].sum())
    return {
        "dice": 2 * both / (true + predicted),
        "precision": both / predicted if predicted else None,
        "recall": both / true if true else None,
    }


def score_case(
    name: str,
    prediction: np.ndarray,
    truth: np.ndarray,
    labels: Labels,
    spacing: Sequence[float] | None = None,
    tolerance_mm: float = SURFACE_TOLERANCE_MM,
    voxel_ml: float | None = None,
    lesions: bool | str = False,
) -> list[Row]:
    """A row for each class, from two arrays of label indices. Surface and lesion scores need `spacing`.

    None is no score. A class that only one array has gets the image's diagonal as its HD95, which no hit can exceed.

    Args:
        voxel_ml: left out, it follows from `spacing`, which is right unless the grid is sheared.
        lesions: True, or one of `lesions.RULES`.
    """
    voxel_ml = voxel_ml or (math.prod(spacing) / 1000 if spacing else None)
    rule = lesion_scores.USUAL_RULE if lesions is True else lesions or None
    if labels.ignore is not None:
        prediction = np.where(truth == IGNORED, IGNORED, prediction).astype(np.uint8)
    counts = confusion(prediction, truth)
    boxes = Boxes(prediction, truth) if spacing else Boxes()
    diagonal = math.hypot(*np.multiply(truth.shape, spacing or 0))
    rows = []
    for class_name, members in zip(labels.classes, labels.class_indices, strict=True):
        true, predicted = int(counts[members].sum()), int(counts[:, members].sum())
        row: Row = {"case": name, "class": class_name, "dice": None, "hd95": None, "surface_dice": None}
        row |= overlap_scores(counts, members, labels.empty_score)
        if voxel_ml:
            row |= {"volume_ml": predicted * voxel_ml, "reference_volume_ml": true * voxel_ml}
        if spacing and (rule or (true and predicted)):
            window = boxes.of(members, lesion_scores.RULES[rule][0] if rule else 0)
            masks = [np.isin(array[window], members) for array in (prediction, truth)]
        if spacing and voxel_ml and rule:
            row |= lesion_scores.score(masks[0], masks[1], spacing, 1000 * voxel_ml, rule, diagonal)
        if spacing and true and predicted:
            row["hd95"], row["surface_dice"] = _surface_scores(masks, spacing, tolerance_mm)
        elif spacing:
            row["surface_dice"] = row["dice"]
            if true or predicted:
                row["hd95"] = max(diagonal, BRATS_WORST_HD95_MM if labels.coding else 0)
            elif labels.coding:
                row["hd95"] = 0.0
        rows.append(row)
    return rows


def leave_out(rows: Sequence[Row], undrawn: Collection[str]) -> list[Row]:
    """One case's rows, with no score for the classes that were not drawn in it."""
    kept = COLUMNS[:2]
    return [{k: v if k in kept or row["class"] not in undrawn else None for k, v in row.items()} for row in rows]


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return math.fsum(known) / len(known) if known else None


def summarise(rows: Sequence[Row]) -> dict[str, Any]:
    """Each class's mean over cases, and the mean of those."""
    by_class: dict[str, list[float | None]] = {}
    for row in rows:
        by_class.setdefault(row["class"], []).append(row["dice"])
    dice = {name: _mean(values) for name, values in by_class.items()}
    return {"mean_dice": _mean(list(dice.values())), "dice": dice, "cases": len({row["case"] for row in rows})}


def by_case(rows: Sequence[Row]) -> dict[str, dict[str, Any]]:
    """Each case's own summary, from the worst to the best. Cases with no score come last."""
    grouped: dict[str, list[Row]] = {}
    for row in rows:
        grouped.setdefault(row["case"], []).append(row)
    cases = [(name, summarise(own)) for name, own in grouped.items()]
    return dict(sorted(cases, key=lambda case: (case[1]["mean_dice"] is None, case[1]["mean_dice"] or 0, case[0])))


def describe(summary: dict[str, Any]) -> str:
    key, cases = summary.get("key_metric"), counted(summary["cases"], "case")
    if "dice" in summary:
        classes = ", ".join(f"{name} {number(value)}" for name, value in summary["dice"].items())
        own = f"mean Dice {number(summary['mean_dice'])} over {cases} ({classes})"
    else:
        own = f"loss {number(summary['loss'])} over {cases}" if "loss" in summary else cases
    others = [name for name in summary if name not in SUMMARY_FIELDS and not isinstance(summary[name], list | dict)]
    told = [f"{name} {number(summary[name])}" + (" (key metric)" if name == key else "") for name in others]
    return "; ".join([own, *told])


def best_of(validations: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    """The record of the epoch whose weights are `model.pt`."""

    def score(record: dict[str, Any]) -> float:
        if "key_metric" in record:
            return -math.inf if record["score"] is None else record["score"]
        return -record["loss"] if "loss" in record else record.get("mean_dice") or 0.0

    return max(validations, key=score, default=None)

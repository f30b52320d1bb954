"""Scores that count each lesion once, whatever its size: those of ISLES 2022 and of BraTS 2023."""

import statistics
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai.metrics.utils import get_edge_surface_distance
from scipy import ndimage

from rankwise.segmentation.transforms.components import around

# By BraTS task: how often the label is dilated, and the mm³ up to which a lesion is left out.
RULES = {"gli": (3, 50.0), "men": (1, 50.0), "met": (1, 2.0)}
USUAL_RULE = "gli"
MISS_HD95_MM = 374.0


def components(mask: np.ndarray) -> tuple[np.ndarray, int]:
    """Numbered from 1. Voxels that share a corner are connected."""
    return ndimage.label(mask, np.ones((3, 3, 3)))


def _met(parts: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The components that have a voxel in `mask`."""
    numbers = np.unique(parts[mask])
    return numbers[numbers > 0]


def _hd95(masks: Sequence[np.ndarray], spacing: Sequence[float]) -> float:
    """Between the surfaces that part the voxels, each piece weighted by its area."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        predicted, true = (torch.from_numpy(np.pad(mask, 1)) for mask in masks)
        found = get_edge_surface_distance(predicted, true, spacing=list(spacing), use_subvoxels=True, symmetric=True)
    percentiles = []
    for edges, distances, areas in zip(*found, strict=True):
        ordered, order = distances.sort()
        covered = areas[edges][order].double().cumsum(0)
        percentiles.append(float(ordered[torch.searchsorted(covered, 0.95 * covered[-1])]))
    return max(percentiles)


def _lesion_wise(
    parts: np.ndarray, truth: np.ndarray, spacing: Sequence[float], voxel_mm3: float, rule: str
) -> list[tuple[float, float]]:
    """Dice and HD95 of each lesion that counts, and of each false component."""
    dilations, least_mm3 = RULES[rule]
    reaches, _ = components(ndimage.binary_dilation(truth, ndimage.generate_binary_structure(3, 2), dilations))
    boxes, matched, scores = ndimage.find_objects(parts), set(), []
    for number, box in enumerate(ndimage.find_objects(reaches), start=1):
        reach = reaches[box] == number
        matched |= {*(own := _met(parts[box], reach))}
        if round(int((truth[box] & reach).sum()) * voxel_mm3, 3) <= least_mm3:
            continue
        if not len(own):
            scores.append((0.0, MISS_HD95_MM))
            continue
        box = around([box, *(boxes[part - 1] for part in own)])
        masks = np.isin(parts[box], own), truth[box] & (reaches[box] == number)
        scores.append((float(2 * (masks[0] & masks[1]).sum() / np.sum(masks)), _hd95(masks, spacing)))
    return scores + [(0.0, MISS_HD95_MM)] * (len(boxes) - len(matched))


def score(
    prediction: np.ndarray, truth: np.ndarray, spacing: Sequence[float], voxel_mm3: float, rule: str = USUAL_RULE
) -> dict[str, Any]:
    """From two masks of one class. If they are cropped, they need a margin of the rule's dilations."""
    (parts, predicted), (lesions, true) = components(prediction), components(truth)
    found, false = len(_met(lesions, prediction)), predicted - len(_met(parts, truth))
    del lesions
    dices, distances = zip(*_lesion_wise(parts, truth, spacing, voxel_mm3, rule) or [(1.0, 0.0)], strict=True)
    return {
        "lesions_found": found,
        "lesions_missed": true - found,
        "lesions_false": false,
        "lesion_f1": 2 * found / (found + true + false) if true or false else 1.0,
        "lesion_dice": statistics.fmean(dices),
        "lesion_hd95": statistics.fmean(distances),
    }

"""`quick_plan`: a spacing at which a small patch sees much of the case, and the thinnest class is still resolved."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rankwise.segmentation.data.survey import Record
from rankwise.segmentation.plan.plan import PLAINLY_QUICK, Plan, rounded

LEAST_SHARE = 0.15  # a patch that holds less of a case lacks context
# Until a patch holds this share of a median case, voxels grow, as long as so many lie across the thinnest class.
SHARES_AND_VOXELS_ACROSS = ((0.75, 5), (LEAST_SHARE, 3))
# A flat patch's network is laid out as for slices this much thicker, so its costly first stages work within the slice.
SLICES_TAKEN_THICKER = 3
SMALL_PATCH_VOXELS = 200_000  # so that a case stays large whatever the memory
WIDE_FILTERS = [16, 32, 48, 64, 96, 96, 96, 96]
# A run that takes no more patches than this from a large case ends before it has learnt the cases as they are.
PATCHES_TO_LEARN_A_CASE, MOST_AUGMENTATION = 24, 3
IN_PLANE_DEGREES = 15  # a short run has no time to learn every angle
# Where labels fill less of a case, a network that starts at even odds spends its steps on unlearning them.
SPARSE_SHARE, SPARSE_HEAD_BIAS = 0.01, -5
STRIDED = "rankwise.StridedDynUNet"
# An axis that has grown so much is strided, and one that has grown so little is not worth blurring.
GROWTH_TO_STRIDE, GROWTH_TO_RESAMPLE = 1.5, 1.15
MOST_LOGITS = 64  # for each voxel of the first stage, so that the loss stays cheap beside the convolutions
# In a few hundred steps of AdamW, Swin UNETR may never find its smaller classes. It reads no other field.
FOR_SWIN = PLAINLY_QUICK | {"optimizer": "rankwise.Muon"}


def choices(plan: Plan, records: Sequence[Record], patches: int) -> dict[str, Any]:
    """The plan's `quick`, for a run that trains on so many `patches` in all.

    First stages are wider where they are cheap, as within slices, or have much to tell apart, as in large cases.
    Augmentation grows with how often the run comes back to each case. A preset's network is not tuned to large cases.
    """
    is_dynunet = "res_block" in plan.network
    is_large = is_dynunet and are_large(without_blanks(records), math.prod(plan.patch_size))
    is_wide = (is_large or plan.thick_axis is not None) and not plan.network["_target_"].endswith("MedNeXt")
    times_learnt = (patches - 1) // (PATCHES_TO_LEARN_A_CASE * len(records))
    return {
        "filters": WIDE_FILTERS if is_wide else PLAINLY_QUICK["filters"],
        "optimizer": "rankwise.Muon",
        "augmentation": min(max(times_learnt, int(not is_large)), MOST_AUGMENTATION),
        "in_plane_degrees": IN_PLANE_DEGREES,
        "head_bias": SPARSE_HEAD_BIAS if is_dynunet and are_sparse(records) else 0,
    }


def without_blanks(records: Sequence[Record]) -> list[Record]:
    return [replace(record, cropped_shape=record.filled_shape or record.cropped_shape) for record in records]


def thinnest_mm(records: Sequence[Record], values: Collection[int] | None = None) -> np.ndarray:
    """Along each axis, the least of the label values' thicknesses: the mean length of its runs, in a median case."""
    found: dict[int, list[np.ndarray]] = {}
    for record in records:
        for value, voxels, runs in zip(record.label_values or (), record.label_voxels, record.label_runs, strict=False):
            if voxels and (values is None or value in values):
                found.setdefault(value, []).append(voxels / np.array(runs) * record.spacing)
    return np.min([np.median(cases, axis=0) for cases in found.values()], axis=0) if found else np.zeros(3)


def median_spacing(records: Sequence[Record]) -> np.ndarray:
    return np.asarray(np.median([record.spacing for record in records], axis=0))


def median_extent(records: Sequence[Record]) -> np.ndarray:
    return np.asarray(np.median([np.multiply(record.cropped_shape, record.spacing) for record in records], axis=0))


def are_large(records: Sequence[Record], patch_voxels: int) -> bool:
    """Whether a small patch holds too little of a median case at the median spacing."""
    share = SHARES_AND_VOXELS_ACROSS[0][0]
    return bool(
        min(patch_voxels, SMALL_PATCH_VOXELS) < share * (median_extent(records) / median_spacing(records)).prod()
    )


def are_sparse(records: Sequence[Record]) -> bool:
    """Whether the labels fill next to nothing of a median case, as lesions do."""
    shares = [sum(record.label_voxels) / math.prod(record.cropped_shape) for record in without_blanks(records)]
    return bool(np.median(shares) < SPARSE_SHARE)


def spacing(records: Sequence[Record], patch_voxels: int, slice_axis: int | None = None) -> np.ndarray:
    """In RAS order. From the median, the finest axes grow first. A 2D network's `slice_axis` takes no part."""
    chosen, extent = median_spacing(records), median_extent(records)
    seen, thinnest = np.arange(3) != slice_axis, thinnest_mm(records)
    for share, across in SHARES_AND_VOXELS_ACROSS:
        limit = np.maximum(seen * thinnest / across, chosen)
        while patch_voxels < share * (extent / chosen)[seen].prod() and (free := chosen < limit).any():
            chosen = np.minimum(np.maximum(chosen, 1.03 * chosen[free].min()), limit)
    return np.asarray(chosen)


def strided(plan: Plan, records: Sequence[Record]) -> Plan:
    """The same DynUNet over the same field of view, with halved voxels along the axes that were coarsened most."""
    coarse, own = np.array(plan.spacing, float), median_spacing(records)
    growth, stride = coarse / own, np.ones(3, int)
    for axis in np.argsort(-growth, kind="stable"):
        if growth[axis] >= GROWTH_TO_STRIDE and 2 * stride.prod() * plan.out_channels <= MOST_LOGITS:
            stride[axis] = 2
    if stride.max() == 1:
        return plan
    (first, *kernels), (_, *strides) = plan.network["kernel_size"], plan.network["strides"]
    first = np.where(stride > 1, 3, first).tolist()  # or it would pass over every other voxel
    finer = np.where(growth < GROWTH_TO_RESAMPLE, own, coarse / stride)
    plan = replace(plan, spacing=[*map(rounded, finer)], patch_size=(stride * plan.patch_size).tolist())
    return plan.with_network(_target_=STRIDED, kernel_size=[first, *kernels], strides=[stride.tolist(), *strides])

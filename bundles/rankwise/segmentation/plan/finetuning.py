"""Showing an imported model its new training data as it saw the old."""

import logging
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from rankwise.segmentation.data.images import axis_order
from rankwise.segmentation.plan.plan import Plan

logger = logging.getLogger(__name__)

# Data that is finer or coarser than this on some axis is another task, and keeps its own spacing.
MOST_SPACING_FACTOR = 2.5


def follow(plan: Plan, source: Plan, storage_order: str) -> None:
    """Give a plan from data the axes of `source`, and what else of it suits. `storage_order` is the data's."""
    orientation = storage_order if source.is_as_stored else source.orientation
    order = axis_order(plan.orientation, orientation)

    def turned(values: Sequence[Any]) -> list[Any]:
        return [values[axis] for axis in order]

    plan.orientation, plan.patch_size = orientation, turned(plan.patch_size)
    plan.mirror_axes = [axis for axis in source.mirror_axes if order[axis] in plan.mirror_axes]
    plan.thick_axis = None if plan.thick_axis is None else order.index(plan.thick_axis)
    pairs = list(zip(turned(plan.spacing or [None] * 3), source.spacing or [None] * 3, strict=True))
    if all(max(ours / theirs, theirs / ours) <= MOST_SPACING_FACTOR for ours, theirs in pairs if ours and theirs):
        for name in ("spacing", "interpolation", "patch_size", "thick_axis", "global_batch_size", "batch_dice"):
            setattr(plan, name, deepcopy(getattr(source, name)))
        kept = "spacing and patch"
    else:
        plan.spacing = [theirs and (ours or theirs) for ours, theirs in pairs]
        kept = "axes alone, since its spacing is far from this data's"
        if (axis := source.network.get("slice_axis")) is not None:
            plan.patch_size[axis], plan.thick_axis = 1, axis
    # A CT window is fitted to the classes, so it may clip away new ones.
    are_known = plan.labels and source.labels and plan.labels.classes.keys() <= source.labels.classes.keys()
    if are_known and plan.channels == source.channels:
        plan.normalization = deepcopy(source.normalization)
    logger.info("Cases are turned to %s for the imported model, which keeps its %s.", orientation, kept)

"""Showing an imported model its new training data as it saw the old.

Spacing and patch are kept if the new data's spacing is within 2.5 times on each axis, and the normalisation if no
channel and no class is new.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rankwise.segmentation.data import brats
from rankwise.segmentation.data.images import axis_order
from rankwise.segmentation.plan import naming
from rankwise.segmentation.plan.plan import Plan

logger = logging.getLogger(__name__)

# Data that is finer or coarser than this on some axis is another task, and keeps its own spacing.
MOST_SPACING_FACTOR = 2.5


def follow(plan: Plan, source: Plan, storage_order: str) -> Plan:
    """A plan from data with the axes of `source`, and what else of it suits. `storage_order` is the data's."""
    orientation = storage_order if source.is_as_stored else source.orientation
    order = axis_order(plan.orientation, orientation)

    def turned(values: Sequence[Any]) -> list[Any]:
        return [values[axis] for axis in order]

    plan = replace(
        plan,
        orientation=orientation,
        patch_size=turned(plan.patch_size),
        mirror_axes=[axis for axis in source.mirror_axes if order[axis] in plan.mirror_axes],
        thick_axis=None if plan.thick_axis is None else order.index(plan.thick_axis),
    )
    pairs = list(zip(turned(plan.spacing or [None] * 3), source.spacing or [None] * 3, strict=True))
    if all(max(ours / theirs, theirs / ours) <= MOST_SPACING_FACTOR for ours, theirs in pairs if ours and theirs):
        names = ("spacing", "interpolation", "patch_size", "thick_axis", "global_batch_size", "batch_dice")
        plan = replace(plan, **{name: getattr(source, name) for name in names})
        kept = "spacing and patch"
    else:
        plan = replace(plan, spacing=[theirs and (ours or theirs) for ours, theirs in pairs])
        kept = "axes alone, since its spacing is far from this data's"
        if (axis := source.network.get("slice_axis")) is not None:
            patch = [1 if index == axis else side for index, side in enumerate(plan.patch_size)]
            plan = replace(plan, patch_size=patch, thick_axis=axis)
    # A CT window is fitted to the classes, so it may clip away new ones.
    are_known = plan.labels and source.labels and plan.labels.classes.keys() <= source.labels.classes.keys()
    places = naming.positions(source.channels, plan.channels, brats.comparable)
    if are_known and None not in places:
        plan = replace(plan, normalization=[source.normalization[at or 0] for at in places])
    logger.info("Cases are turned to %s for the imported model, which keeps its %s.", orientation, kept)
    return plan

"""Whether a plan needs a `cascade`: a coarse look at the whole case, so that its patches need see only the anatomy."""

import math
from collections.abc import Sequence

import numpy as np

from rankwise.segmentation.data.survey import Record
from rankwise.segmentation.plan import quick
from rankwise.segmentation.plan.plan import Plan

# The labels must lie within this share of a case, or little could be left out.
LARGEST_SHARE = 0.25
# What the coarse look misses is lost, so every class must keep so many of its voxels, and the labels so many planes.
FEWEST_COARSE_VOXELS, FEWEST_COARSE_PLANES = 100, 3
ODD_CASES_PERCENT = 10  # may break each of those rules


def steps(plan: Plan, records: Sequence[Record]) -> list[int] | None:
    """Along each axis, the step at which a patch spans a median case. None where a cascade would not help."""
    labelled = [record for record in quick.without_blanks(records) if record.has_foreground]
    if not (labelled and plan.orientation == "RAS" and plan.spacing and all(plan.spacing)):
        return None
    spacing = np.array(plan.spacing, float)
    patches = np.maximum(quick.median_extent(labelled) / spacing / plan.patch_size, 1)
    chosen = patches.round().astype(int)
    shares = [math.prod(record.label_shape) / math.prod(record.cropped_shape) for record in labelled]
    smallest_mm3 = [min(filter(None, record.label_voxels)) * math.prod(record.spacing) for record in labelled]
    lacks_context = 1 / patches.prod() < quick.LEAST_SHARE
    is_compact = np.percentile(shares, 100 - ODD_CASES_PERCENT) <= LARGEST_SHARE
    is_visible = np.percentile(smallest_mm3, ODD_CASES_PERCENT) >= FEWEST_COARSE_VOXELS * (chosen * spacing).prod()
    sides_mm = np.percentile([np.multiply(each.label_shape, each.spacing) for each in labelled], ODD_CASES_PERCENT, 0)
    is_crossed = (sides_mm >= FEWEST_COARSE_PLANES * chosen * spacing)[chosen > 1].all()
    return chosen.tolist() if lacks_context and is_compact and is_visible and is_crossed else None

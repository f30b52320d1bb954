"""What to say about the order in which voxels are stored, which most of nnU-Net's models take as it comes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rankwise.segmentation.data.images import Volume
from rankwise.segmentation.plan.plan import Plan

REMEDY = "Write its axes, such as LPS, into `orientation` in the model's plan.json, or import the model again."


def ignores_orientation(plan: Plan) -> bool:
    return bool(plan.imported and not plan.imported.get("reader_turns"))


def doubt_about_model(plan: Plan) -> str | None:
    if plan.orientation != "unknown":
        return None
    return (
        "This model expects voxels in its training files' storage order, and that is not known. Images are taken as "
        f"they are stored, as nnU-Net takes them, so one in another order gets a wrong mask. {REMEDY}"
    )


def doubt_about_case(plan: Plan, geometry: Mapping[str, Any]) -> str | None:
    """As the rest of a sentence."""
    if not ignores_orientation(plan) or plan.orientation == "any":
        return None
    volume = Volume(np.empty(0), np.array(geometry["affine"]), geometry.get("header"))
    if plan.orientation == "unknown":
        return f"its mask is wrong unless the training files had its storage order, {volume.axcodes}. {REMEDY}"
    if is_unoriented(volume):
        return f"its header states no storage order, so it is taken to have the training files', {plan.orientation}."
    return None


def is_unoriented(volume: Volume) -> bool:
    return bool(volume.header and not (volume.header["qform_code"] or volume.header["sform_code"]))

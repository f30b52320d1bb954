"""What to say about the order in which voxels are stored, which most of nnU-Net's models take as it comes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rankwise.segmentation.data.images import Volume
from rankwise.segmentation.plan.plan import Plan


def doubt_about_model(plan: Plan) -> str | None:
    if plan.orientation != "unknown":
        return None
    return (
        "This model expects voxels in its training files' storage order, and that is not known. Images are taken as "
        "they are stored, as nnU-Net takes them, so one in another order gets a wrong mask. To state "
        "the order, import the model with --storage_order, giving axes such as LPS or a training image."
    )


def doubt_about_case(plan: Plan, geometry: Mapping[str, Any]) -> str | None:
    """As the rest of a sentence."""
    if not plan.imported or plan.imported.get("reader_turns") or plan.is_as_stored:
        return None
    header, order = geometry.get("header"), Volume(np.empty(0), np.array(geometry["affine"])).axcodes
    theirs = f"the model's training files were {plan.orientation}"
    if header and not (header["qform_code"] or header["sform_code"]):
        return (
            f"its header states no storage order, so it is taken as {order}, and {theirs}. Give it an orientation, or "
            "import the model with --storage_order any to turn nothing."
        )
    if order != plan.orientation:
        return (
            f"its storage order is {order}, and {theirs}. It was turned to match, which nnU-Net would not do; "
            "importing with --storage_order any turns nothing."
        )
    return None

"""A chain that begins as the model zoo's do, with `LoadImaged`, read by the one reader of each format.

The plan's `spacing` and `normalization` apply only through `Resampled` and `Normalized`, so `patch_size` must suit the
chain's own `Spacingd`. Where numbering the labels from 0 changes their values, a step that maps labels is refused.
"""

from collections.abc import Callable, Sequence
from typing import Any

from monai.transforms import EnsureChannelFirstd, LoadImaged

from rankwise.core.cache.datasets import is_random
from rankwise.errors import UserError
from rankwise.segmentation.plan.plan import Plan
from rankwise.segmentation.transforms.preprocess import Compactd, LoadCased


def is_zoos(steps: Sequence[Callable]) -> bool:
    return any(type(step) is LoadImaged for step in steps) and not any(isinstance(step, LoadCased) for step in steps)


def with_own_reader(steps: Sequence[Any], plan: Plan) -> list[Callable]:
    """With `LoadCased` in the place of MONAI's steps that read, and the sample of foreground that patches need."""
    result: list[Callable] = []
    for step in steps:
        if type(step) is LoadImaged:
            foreign = [type(one).__name__ for one in step._loader.readers if not one.__module__.startswith("monai.")]
            if others := [*foreign, *sorted({*map(str, step.keys)} - {"image", "label"})]:
                raise UserError(
                    f"LoadImaged in preprocessing cannot use {others[0]}: rankwise reads each case's image and label "
                    "itself. Leave that out, and read anything else in a step after rankwise.LoadCased.from_plan."
                )
            if not any(isinstance(earlier, LoadCased) for earlier in result):
                result.append(LoadCased.from_plan(plan))
        elif not (isinstance(step, EnsureChannelFirstd) and {*step.keys} <= {"image", "label"}):
            result.append(step)
    if not any(isinstance(step, Compactd) for step in result):
        fixed = next((index for index, step in enumerate(result) if is_random(step)), len(result))
        result.insert(fixed, Compactd.from_plan(plan, halve=False))
    return result

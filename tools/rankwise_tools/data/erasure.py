"""Finding the classes that are too small or too thin for the spacing that a plan resamples to."""

from collections.abc import Iterator, Sequence

import numpy as np

from rankwise.core.cache import fingerprint
from rankwise.core.cache.entries import Store
from rankwise.core.ranks.spread import spread
from rankwise.segmentation.data import images
from rankwise.segmentation.data.data import Data
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.data.listing import Problem
from rankwise.segmentation.data.survey import PEAK_BYTES_PER_VALUE
from rankwise.segmentation.plan.plan import Plan
from rankwise.segmentation.transforms import resample
from rankwise.wording import counted

LEAST_KEPT_SHARE = 0.5


def erased_classes(label: np.ndarray, labels: Labels, source: Sequence[float], target: Sequence[float]) -> list[str]:
    """Those in `label`'s indices that lose over half their volume. One under a new voxel survives only by luck."""
    shape = [max(1, round(size * old / new)) for size, old, new in zip(label.shape, source, target, strict=True)]
    orders = resample.orders(resample.LINEAR, resample.thick_axis(source, target))
    resized = resample.resize_label(np.ascontiguousarray(label), shape, orders)
    before, after = (np.bincount(array[array > 0], minlength=256) for array in (label, resized))
    due = before * resized.size / label.size
    return [
        name
        for name, members in zip(labels.classes, labels.class_indices, strict=True)
        if 0 < due[members].sum() < 1 or after[members].sum() < LEAST_KEPT_SHARE * due[members].sum()
    ]


def erasures(data: Data, plan: Plan) -> Iterator[Problem]:
    """Resample the label of each case that the plan makes coarser. What is found is kept in the cache."""
    labels, spacing, records = plan.labels, plan.spacing, data.checked.records
    if not (labels and spacing):
        return
    axes = [next(at for at, code in enumerate(plan.orientation) if code in pair) for pair in ("RL", "AP", "SI")]
    targets = {  # a 2D plan keeps each case's own slices
        name: [spacing[axis] or own for axis, own in zip(axes, record.spacing, strict=True)]
        for name, record in records.items()
    }
    cases = [case for case in data.listing.cases if np.less(records[case.name].spacing, targets[case.name]).any()]
    store = None if data.options.cache_mode == "off" else Store(data.options.cache_dir)
    recipe = vars(labels), LEAST_KEPT_SHARE, fingerprint.of_package(__name__)

    def look(index: int) -> list[str]:
        record, target = records[cases[index].name], targets[cases[index].name]
        key = fingerprint.digest("erased", record.label_digest, record.spacing, target, *recipe)
        if not store or (names := store.read_note(key)) is None:
            (label,) = images.read_label(str(cases[index].label)).oriented("RAS").array
            names = erased_classes(labels.to_indices(label), labels, record.spacing, target)
            if store:
                store.write_note(key, names)
        return list(names)

    voxels = max((int(np.prod(records[case.name].shape)) for case in cases), default=0)
    found = spread("Resampling labels", look, range(len(cases)), peak_bytes=voxels * PEAK_BYTES_PER_VALUE)
    for name, members in labels.classes.items():
        if lost := [case.name for index, case in enumerate(cases) if name in found[index]]:
            holders = sum(not {*members}.isdisjoint(record.label_values or ()) for record in records.values())
            sides = " x ".join(f"{side:.4g}" if side else "own" for side in spacing)
            message = (
                f"the planned spacing, {sides} mm, would erase most or all of the class {name} in {len(lost)} of the "
                f"{counted(holders, 'case that has', 'cases that have')} it, such as {lost[0]}. Save the plan with "
                "--output, give it a finer spacing, and train with --plan."
            )
            yield Problem("dataset", message, is_error=False)

"""How large each class is: in a mask, in the training cases, and whether the two go together."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rankwise.segmentation.data.labels import Labels

# Beyond the smallest and the largest training case by this factor, a volume is more likely a fault than a patient.
FAR_FACTOR = 2.0
MUCH_REMOVED = 0.2
SLAB_VOXELS = 2**22

Counts = Mapping[int, int]


def count(mask: np.ndarray, where: np.ndarray | None = None) -> Counter[int]:
    """The voxels of each value but 0; with `where`, only those at which that array is 0."""
    counts: Counter[int] = Counter()
    arrays = [mask] if where is None else [mask, where]
    with np.nditer(arrays, ["external_loop", "buffered"], buffersize=SLAB_VOXELS) as slabs:
        for slab in slabs:
            values: Any = slab if where is None else slab[0][slab[1] == 0]
            values = values[values != 0]
            starts = np.flatnonzero(np.r_[True, values[1:] != values[:-1]][: len(values)])  # runs are far fewer
            kinds, kind_of_run = np.unique(values[starts], return_inverse=True)
            sums = np.bincount(kind_of_run, np.diff(starts, append=len(values)))
            counts.update(dict(zip(kinds.tolist(), map(int, sums), strict=True)))
    return counts


def count_runs(mask: np.ndarray, axis: int) -> Counter[int]:
    """How often each value but 0 begins along `axis`."""
    planes = np.moveaxis(mask, axis, 0)
    return count(planes[0]) + count(planes[1:], where=planes[1:] == planes[:-1]) if len(planes) > 1 else count(mask)


def places(mask: np.ndarray, box: list[list[int]], values: list[int], spacing: Sequence[float]) -> list[list[float]]:
    """For each of the sorted `values` but 0, its centre from the image's, then its deviation along each axis, in mm."""
    inner = mask[tuple(slice(*side) for side in box)]
    profiles = [np.zeros((len(values), side)) for side in inner.shape]
    for z in range(inner.shape[2]):
        x, y = np.nonzero(inner[..., z])
        kinds = np.searchsorted(values, inner[x, y, z])
        for profile, along in zip(profiles, (x, y, z), strict=True):
            profile += np.bincount(kinds * profile.shape[1] + along, minlength=profile.size).reshape(profile.shape)
    centres, deviations = [], []
    for profile, (start, stop), side, step in zip(profiles, box, mask.shape, spacing, strict=True):
        weights, mm = profile / profile.sum(1, keepdims=True).clip(1), (np.arange(start, stop) - (side - 1) / 2) * step
        centres.append(weights @ mm)
        deviations.append(np.sqrt((weights @ mm**2 - centres[-1] ** 2).clip(0) + step**2 / 12))
    return list(np.array([*centres, *deviations]).T.round(4).tolist())


def classes_in(counts: Counts, labels: Labels) -> dict[str, list[int]]:
    """The labels' classes, and one for each value that none of them has, as post-processing may leave."""
    named = {value for members in labels.classes.values() for value in members}
    return labels.classes | {f"label_{value}": [value] for value in sorted(counts.keys() - named)}


def by_class(counts: Counts, classes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    return {name: sum(counts.get(value, 0) for value in members) for name, members in classes.items()}


def removed(before: np.ndarray, after: np.ndarray, labels: Labels, earlier: Mapping[str, float]) -> dict[str, float]:
    """The share of each class that has become background, on top of the shares that it had lost `earlier`."""
    had, lost = (by_class(counts, labels.classes) for counts in (count(before), count(before, where=after)))
    return {name: 1 - (1 - earlier.get(name, 0)) * (1 - lost[name] / max(had[name], 1)) for name in had}


def voxel_ml(affine: Any) -> float:
    return abs(float(np.linalg.det(np.array(affine)[:3, :3]))) / 1000


def ranges(cases: Sequence[Mapping[str, float]]) -> dict[str, dict[str, Any]]:
    """From each case's millilitres by class: the smallest and the largest where it is present, and whether always."""
    found = {}
    for name in dict.fromkeys(name for case in cases for name in case):
        sizes = [case[name] for case in cases if name in case]
        if present := [float(f"{size:.4g}") for size in sizes if size]:
            found[name] = {"smallest": min(present), "largest": max(present), "in_every_case": all(sizes)}
    return found


def doubt_about_size(size_ml: float, usual: Mapping[str, Any] | None) -> str | None:
    """`usual` is the class's entry in `ranges`. The result is the rest of a sentence about the class."""
    if not usual or usual["smallest"] / FAR_FACTOR <= size_ml <= usual["largest"] * FAR_FACTOR:
        return None
    span = f"{usual['smallest']:g} to {usual['largest']:g} ml"
    if size_ml:
        return f"has a volume of {float(f'{size_ml:.4g}'):g} ml, far outside the training cases' {span}"
    return f"was not found, though every training case has it, with {span}" if usual["in_every_case"] else None


def doubt_about_removal(share: float) -> str | None:
    return f"had {share:.0%} of its voxels removed by post-processing" if share >= MUCH_REMOVED else None

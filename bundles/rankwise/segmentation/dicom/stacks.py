"""The volumes within one series: its planes, echoes, phases and time points."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from rankwise.segmentation.dicom.files import normal_of
from rankwise.segmentation.dicom.series import DIMENSIONS, Series, Slice

CLOCKS = ("delay", "at")  # these also differ within a volume, so they only part slices that share a position


def _parallel(slices: Sequence[Slice]) -> list[list[Slice]]:
    groups: list[list[Slice]] = []
    for one in slices:
        for group in groups:
            apart = max(abs(mine - theirs) for mine, theirs in zip(one.plane, group[0].plane, strict=True))
            if one.size == group[0].size and apart < 1e-3:
                group.append(one)
                break
        else:
            groups.append([one])
    return groups


def _places(slices: Sequence[Slice]) -> int:
    return len({tuple(round(value, 2) for value in one.position) for one in slices})


def _volumes(slices: list[Slice], modality: str, name: str = "") -> Iterator[tuple[str, list[Slice]]]:
    """Ordered slices, divided by each dimension whose parts cover the same ground, and named after it.

    Parts that follow one another are the table's steps. MR also fills the gaps of one pass with the next.
    """
    normal, repeats = normal_of(slices[0].plane), _places(slices) < len(slices)
    depths = np.array([one.position for one in slices]) @ normal
    are_passes = modality == "MR" and slices[1:] and np.median(np.diff(depths)) > 0.75 * slices[0].thickness
    for index, word in enumerate(DIMENSIONS):
        parts = defaultdict(list)
        for place, one in enumerate(slices):
            parts[one.dimensions[index]].append(place)
        low, high = depths[[(part[0], part[-1]) for part in parts.values()]].T
        longest = (high - low).argmax()
        shared = np.minimum(high, high[longest]) - np.maximum(low, low[longest])
        changes = sum(one.dimensions[index] != next_.dimensions[index] for one, next_ in pairwise(slices))
        alternate = word not in CLOCKS and changes > 3 * (len(parts) - 1) and (high > low).all()
        may_part = len(parts) > 1 and (repeats or not (are_passes or word in CLOCKS))
        if may_part and (alternate or (repeats and (shared > (high - low) / 3).all())):
            for value, part in parts.items():
                yield from _volumes([slices[place] for place in part], modality, f"{name} [{word} {value}]")
            return
    yield name, slices


def stacks(whole: Series, lone: bool = False) -> Iterator[Series]:
    """Copies of a file count once. Unless `lone`, a single slice is no volume."""
    slices = list({(one.instance, one.frame, one.position): one for one in reversed(whole.slices)}.values())[::-1]
    groups = [group for group in _parallel(slices) if lone or _places(group) > 1]
    for number, group in enumerate(groups, start=1):
        normal = normal_of(group[0].plane)
        group.sort(key=lambda one: float(normal @ one.position))
        for name, part in _volumes(group, whole.modality, f" [plane {number}]" if groups[1:] else ""):
            yield replace(whole, description=whole.description + name, slices=part)

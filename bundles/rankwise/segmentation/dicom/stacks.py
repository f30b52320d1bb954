"""The volumes within one series: its planes, echoes, phases and time points.

Each is named as in `[echo 9]` or `[acquisition 2]`. In CT, `AcquisitionTime` or runs of `InstanceNumber` will do, and
give `[sweep 2]`. Two slices at one position that nothing tells apart are an error.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from rankwise.segmentation.dicom.files import normal_of
from rankwise.segmentation.dicom.series import DIMENSIONS, Series, Slice

# These also differ within a volume, so they only part slices that share a position, or those of a CT that overlap.
CLOCKS = ("delay", "at", "sweep")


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


def _sweeps(slices: Sequence[Slice], depths: np.ndarray) -> list[str]:
    """For each slice, which run of the table it is from, if their numbers show long runs of even steps."""
    runs: list[list[int]] = [[]]
    for place in sorted(range(len(slices)), key=lambda place: slices[place].number):
        if len(runs[-1]) > 1 and abs(depths[[*runs[-1][-2:], place]] @ [1, -2, 1]) > np.ptp(depths[runs[-1][-2:]]) / 4:
            runs.append([])
        runs[-1].append(place)
    is_sound = min(map(len, runs)) > 4 and len({one.number for one in slices}) == len(slices)
    numbers = {place: str(number) for number, run in enumerate(runs, start=1) for place in run}
    return [numbers[place] if is_sound else "" for place in range(len(slices))]


def _volumes(slices: list[Slice], modality: str, name: str = "") -> Iterator[tuple[str, list[Slice]]]:
    """Ordered slices, divided by each dimension whose parts cover the same ground, and named after it.

    Parts that follow one another are the table's steps. MR also fills the gaps of one pass with the next.
    """
    normal, repeats = normal_of(slices[0].plane), _places(slices) < len(slices)
    depths = np.array([one.position for one in slices]) @ normal
    overlap = slices[1:] and np.median(np.diff(depths)) <= 0.75 * slices[0].thickness
    columns: dict[str, Any] = dict(zip(DIMENSIONS, zip(*(one.dimensions for one in slices), strict=True), strict=True))
    if modality == "CT" and overlap:
        columns["sweep"] = _sweeps(slices, depths)
    for word, values in columns.items():
        parts = defaultdict(list)
        for place, value in enumerate(values):
            parts[value].append(place)
        low, high = depths[[(part[0], part[-1]) for part in parts.values()]].T
        longest = (high - low).argmax()
        shared = np.minimum(high, high[longest]) - np.maximum(low, low[longest])
        changes = sum(one != next_ for one, next_ in pairwise(values))
        tells = (modality == "CT" and overlap) if word in CLOCKS else (modality != "MR" or overlap or repeats)
        alternate = tells and changes > 3 * (len(parts) - 1) and (shared > 0).all()
        if len(parts) > 1 and (alternate or (repeats and (shared > (high - low) / 3).all())):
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

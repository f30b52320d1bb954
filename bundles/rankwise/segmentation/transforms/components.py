"""The connected parts of a class, at a cost that follows its own size more than the scan's."""

from collections.abc import Iterable, Sequence
from functools import cached_property, reduce

import numpy as np
from scipy import ndimage

Box = tuple[slice, ...]


def around(boxes: Iterable[Box], margin: int = 0) -> Box:
    sides = zip(*boxes, strict=True)
    return tuple(
        slice(max(min(s.start for s in side) - margin, 0), max(s.stop for s in side) + margin) for side in sides
    )


class Boxes:
    """Where the label indices of some arrays on one grid lie."""

    def __init__(self, *arrays: np.ndarray) -> None:
        self.found = [dict(enumerate(ndimage.find_objects(array), start=1)) for array in arrays]

    def of(self, members: Sequence[int], margin: int = 0) -> Box:
        """The box around all of these; one voxel, if they are absent."""
        boxes = [box for own in self.found for member in members if (box := own.get(member))]
        return around(boxes or [(slice(0, 1),) * 3], margin)


def _planes(mask: np.ndarray, axis: int) -> np.ndarray:
    """Those that hold a voxel, and after each run of them an empty one, which keeps the runs apart."""
    held = np.flatnonzero(mask.any(axis=tuple(other for other in range(3) if other != axis)))
    return np.union1d(held, held[:-1] + 1)


class Components:
    """Of the voxels of `array` that hold `values`. Voxels that share a corner are connected.

    `numbers` counts them from 1, and has only the array's `planes` along each axis.

    Args:
        box: a part of the array that is known to hold all those voxels.
    """

    def __init__(self, array: np.ndarray, values: Sequence[int], box: Box = (slice(0, None),) * 3) -> None:
        mask = reduce(np.logical_or, (array[box] == value for value in values))
        self.box, self.planes_in_box = box, [_planes(mask, axis) for axis in range(3)]
        self.planes = [planes + side.start for planes, side in zip(self.planes_in_box, box, strict=True)]
        self.numbers, self.count = ndimage.label(self._taken(mask), np.ones((3, 3, 3)))

    def _taken(self, part: np.ndarray) -> np.ndarray:
        for axis in np.argsort(-np.abs(part.strides)):  # whole planes of memory first, which copy fastest
            part = part[(slice(None),) * axis + (self.planes_in_box[axis],)]
        return part

    def of(self, array: np.ndarray) -> np.ndarray:
        """An array on the same grid, cut down as `numbers` is."""
        return self._taken(array[self.box])

    @cached_property
    def inside(self) -> np.ndarray:
        return np.asarray(self.numbers > 0)

    def lesser(self) -> np.ndarray:
        """Where all but the largest lie. Of equal ones, the first counts as that."""
        return np.asarray(self.inside & (self.numbers != np.bincount(self.numbers[self.inside], minlength=1).argmax()))

    def boxes(self) -> np.ndarray:
        """(components, 3, 2): each one's first and last index on each axis of the whole array."""
        found = ndimage.find_objects(self.numbers) if self.count else []
        ends = np.array([[(side.start, side.stop - 1) for side in box] for box in found], int).reshape(-1, 3, 2)
        return np.stack([self.planes[axis][ends[:, axis]] for axis in range(3)], axis=1)

"""A label map that is kept as just the box around its foreground."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


def nonzero_box(image: np.ndarray | Sequence[np.ndarray]) -> list[list[int]]:
    """[start, stop] on each axis of the voxels that are non-zero in any channel; everything, if there are none."""
    seen = [np.zeros(size, bool) for size in image[0].shape]
    for channel in image:
        # In the order of memory, forwards, and in slabs that fit the processor's cache.
        forwards = [slice(None, None, -1 if stride < 0 else 1) for stride in channel.strides]
        order = np.argsort(-np.abs(channel.strides))
        array = channel[tuple(forwards)].transpose(order)
        planes, rows, columns = (seen[axis][forwards[axis]] for axis in order)
        step = max(1, 2**17 // array[0].size)
        shadow = np.zeros(array.shape[1:], bool)
        for start in range(0, len(array), step):
            mask = array[start : start + step] != 0
            planes[start : start + step] |= mask.any(axis=(1, 2))
            shadow |= mask.any(axis=0)
        rows |= shadow.any(axis=1)
        columns |= shadow.any(axis=0)
    hits = [np.flatnonzero(axis) if axis.any() else [0, len(axis) - 1] for axis in seen]
    return [[int(hit[0]), int(hit[-1]) + 1] for hit in hits]


@dataclass
class Boxed:
    """A (C, x, y, z) array of `shape` that is zero outside `inside`, whose first voxel lies at `corner`."""

    inside: np.ndarray
    corner: list[int]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, array: np.ndarray) -> "Boxed | None":
        """None for anything but a volume of bytes of which this saves at least half."""
        if array.dtype != np.uint8 or array.ndim != 4 or array.size == 0:
            return None
        box = nonzero_box(array)
        inside = array[(slice(None), *(slice(*side) for side in box))]
        return cls(inside, [start for start, _ in box], array.shape) if 2 * inside.size <= array.size else None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        whole = np.zeros(self.shape, dtype or self.inside.dtype)
        sides = zip(self.corner, self.inside.shape[1:], strict=True)
        whole[(slice(None), *(slice(start, start + size) for start, size in sides))] = self.inside
        return whole

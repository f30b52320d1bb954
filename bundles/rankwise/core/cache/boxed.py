"""A label map that is kept as just the box around its foreground."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rankwise.segmentation.data.images import nonzero_box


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

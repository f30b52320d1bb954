"""The box around an image's non-zero voxels."""

from collections.abc import Sequence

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

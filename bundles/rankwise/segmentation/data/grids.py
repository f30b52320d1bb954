"""Carrying masks and images from one grid to another, by position."""

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from rankwise.core.cache.boxed import nonzero_box
from rankwise.segmentation.data.headers import voxels_apart
from rankwise.segmentation.data.images import Volume

# Where a voxel's centre lies on the border of two others, this gives it to the same one whatever the rounding.
NUDGE = 1e-3


def empty_mask(grid: Volume) -> np.ndarray:
    return np.zeros(grid.shape, bool, order="F")


def as_stored(volume: Volume, grid: Volume) -> np.ndarray | None:
    """The volume's first channel in the grid's axis order, if the two cover the same voxels."""
    turned = volume.oriented(grid.axcodes)
    is_same = turned.shape == grid.shape and voxels_apart(grid.affine, turned.affine, grid.shape) <= 0.1
    return turned.array[0] if is_same else None


def paint(target: np.ndarray, grid: Volume, mask: np.ndarray, affine: np.ndarray) -> tuple[int, int]:
    """Set the voxels of `target` whose centres lie in `mask`. Count the mask's outside the grid, and in all."""
    if not (total := int(np.count_nonzero(mask))):
        return 0, 0
    box, size = np.array(nonzero_box([mask])), np.array(grid.shape)
    mask = mask[tuple(slice(*side) for side in box)]
    to_grid = np.linalg.solve(grid.affine, affine)
    to_grid[:3, 3] = apply_affine(to_grid, box[:, 0])
    corners = apply_affine(to_grid, np.array(list(np.ndindex(2, 2, 2))) * mask.shape - 0.5)
    low, high = corners.min(axis=0), corners.max(axis=0)
    start, stop = np.ceil(low - 0.1).astype(int).clip(0, size), (np.floor(high + 0.1).astype(int) + 1).clip(0, size)
    if (start < stop).all():
        to_mask = np.linalg.inv(to_grid)
        target[tuple(map(slice, start, stop))] |= ndimage.affine_transform(
            mask,
            to_mask[:3, :3],
            apply_affine(to_mask, start) + NUDGE,
            tuple(stop - start),
            order=0,
            mode="grid-constant",
        )
    outside = 0
    if (low < -0.6).any() or (high > size - 0.4).any():
        for z in range(mask.shape[2]):
            points = apply_affine(to_grid, np.argwhere(mask[:, :, z : z + 1]) + np.array([0, 0, z]))
            outside += int(((points < -0.51) | (points > size - 0.49)).any(axis=1).sum())
    return outside, total


def resampled(image: Volume, grid: Volume, fill: float) -> tuple[np.ndarray, np.ndarray]:
    """An image on `grid`, interpolated linearly and `fill` beyond its edge, and which voxels it covers."""
    matrix = np.linalg.solve(image.affine, grid.affine)
    values = np.nan_to_num(image.array[0].astype(np.float32), copy=False, posinf=0, neginf=0)
    array = ndimage.affine_transform(values, matrix, output_shape=grid.shape, order=1, mode="nearest")
    covered = empty_mask(grid)
    paint(covered, grid, np.ones(image.shape, bool), image.affine)
    array[~covered] = fill
    return array, covered

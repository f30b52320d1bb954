"""nnU-Net's rules for spacing, patch, batch and network shape, as pure functions of a few numbers.

The rules break ties by axis position, so callers pass axes in nnU-Net's order: the coarsest first.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

ANISOTROPY = 3
SMALLEST_FEATURE_MAP = 4
ELEMENTS_PER_GB = 5.6e8 / 8  # feature-map elements of one sample that train at batch 2
LARGEST_SHARE_OF_DATA = 0.05  # a batch that covers more of the dataset overfits


@dataclass
class Topology:
    patch: list[int]
    strides: list[list[int]]
    kernels: list[list[int]]

    @property
    def divisors(self) -> np.ndarray:
        return np.prod(self.strides, axis=0)

    @property
    def filters(self) -> list[int]:
        return [min(32 * 2**stage, 320) for stage in range(len(self.strides))]

    def elements(self, classes: int) -> int:
        """Convolution outputs for one sample, nnU-Net's measure of memory: two a stage going down, three going up."""
        voxels = np.prod(np.array(self.patch) // np.cumprod(self.strides, axis=0), axis=1)
        maps = voxels * self.filters
        return int(2 * maps.sum() + 3 * maps[:-1].sum() + classes * voxels[0])


def target_spacing(spacings: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    """The median, except that few thick slices are resampled finer, so that the finest cases lose less."""
    target, size = np.median(spacings, axis=0), np.median(shapes, axis=0)
    axis = int(np.argmax(target))
    in_plane, in_plane_size = np.delete(target, axis).max(), np.delete(size, axis).min()
    if target[axis] > ANISOTROPY * in_plane and ANISOTROPY * size[axis] < in_plane_size:
        finer = np.percentile(spacings[:, axis], 10)
        target[axis] = finer if finer >= in_plane else in_plane + 1e-5
    return target


def topology(spacing: ArrayLike, patch: ArrayLike) -> Topology:
    """Halve the finest axes until the feature maps are small, and round the patch up to fit."""
    spacing, size = np.array(spacing, float), np.array(patch)
    strides, kernels, kernel = [[1, 1, 1]], [], np.ones(3, int)
    while (large := size >= 2 * SMALLEST_FEATURE_MAP).any():
        pooled = large & (spacing / spacing[large].min() < 2)
        if pooled.sum() == 1 and size[pooled][0] < 3 * SMALLEST_FEATURE_MAP:
            break
        kernel[spacing / spacing.min() < 2] = 3
        kernels.append(kernel.tolist())
        stride = 1 + pooled
        strides.append(stride.tolist())
        spacing, size = spacing * stride, -(-size // stride)
    divisors = np.prod(strides, axis=0)
    return Topology((-(-np.array(patch) // divisors) * divisors).tolist(), strides, [*kernels, [3, 3, 3]])


def fit_patch(spacing: np.ndarray, shape: np.ndarray, classes: int, memory_gb: float) -> Topology:
    """Start from a cube in millimetres, and trim the axis that covers most of the median case until it fits."""
    cube = np.round(1 / spacing * (256**3 * spacing.prod()) ** (1 / 3))
    fitted = topology(spacing, np.minimum(cube, shape).astype(int))
    while fitted.elements(classes) > ELEMENTS_PER_GB * memory_gb and max(fitted.patch) > 2 * SMALLEST_FEATURE_MAP:
        patch = np.array(fitted.patch)
        coverage = np.where(patch > fitted.divisors, patch / shape, 0)
        axis = np.argsort(coverage, kind="stable")[-1]
        trial = patch.copy()
        trial[axis] -= fitted.divisors[axis]
        patch[axis] -= topology(spacing, trial).divisors[axis]
        fitted = topology(spacing, patch)
    return fitted


def batch_size(fitted: Topology, shape: np.ndarray, cases: int, classes: int, memory_gb: float) -> int:
    by_memory = round(2 * ELEMENTS_PER_GB * memory_gb / fitted.elements(classes))
    by_data = round(LARGEST_SHARE_OF_DATA * cases * float(shape.prod()) / math.prod(fitted.patch))
    return max(2, min(by_memory, by_data))


def uses_batch_dice(spacing: np.ndarray, shape: np.ndarray, patch: list[int], classes: int, memory_gb: float) -> bool:
    """Whether nnU-Net would add a low-resolution stage: then patches are so small that most lack some class."""
    coarse, voxels = spacing.copy(), float(shape.prod())
    while math.prod(patch) / voxels < 0.25:
        fine = coarse.max() / coarse > 2
        coarse[fine if fine.any() else slice(None)] *= 1.03
        voxels = float((spacing / coarse * shape).prod())
        patch = fit_patch(coarse, np.round(spacing / coarse * shape), classes, memory_gb).patch
    return bool(shape.prod() / voxels >= 2)

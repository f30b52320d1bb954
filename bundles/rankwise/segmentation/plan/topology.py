"""nnU-Net's rules for spacing, patch, batch and network shape, as pure functions of a few numbers.

The rules break ties by axis position, so callers pass axes in nnU-Net's order: the coarsest first.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

ANISOTROPY = 3
SMALLEST_FEATURE_MAP = 4
ELEMENTS_PER_GB = 5.6e8 / 8  # feature-map elements of one sample that train at batch 2
LARGEST_SHARE_OF_DATA = 0.05  # a batch that covers more of the dataset overfits
FIRST_VOXELS = {2: 2048**2, 3: 256**3}  # of the patch that trimming starts from, by its dimensions


@dataclass
class Topology:
    """In two or three dimensions. With a `slice_axis` it is one of two, written as one of three."""

    patch: list[int]
    strides: list[list[int]]
    kernels: list[list[int]]
    slice_axis: int | None = None

    @classmethod
    def around(cls, patch: ArrayLike, strides: list[list[int]], kernels: list[list[int]]) -> "Topology":
        """With the patch rounded up to fit the strides."""
        divisors = np.prod(strides, axis=0)
        return cls((-(-np.array(patch) // divisors) * divisors).astype(int).tolist(), strides, kernels)

    def with_stages(self, fewest: int) -> "Topology":
        missing, kernel = max(0, fewest - len(self.strides)), self.kernels[-1]
        return replace(self, strides=self.strides + [[1, 1, 1]] * missing, kernels=self.kernels + [kernel] * missing)

    def in_slices(self, thickness: int) -> "Topology":
        """A 2D topology, across a new first axis."""
        strides, kernels = ([[1, *sides] for sides in stages] for stages in (self.strides, self.kernels))
        return Topology([thickness, *self.patch], strides, kernels, slice_axis=0)

    @property
    def divisors(self) -> np.ndarray:
        return np.prod(self.strides, axis=0)

    @property
    def filters(self) -> list[int]:
        most = 320 if len(self.patch) == 3 and self.slice_axis is None else 512
        return [min(32 * 2**stage, most) for stage in range(len(self.strides))]

    @property
    def residual_blocks(self) -> list[int]:
        return ([1, 3, 4] + [6] * len(self.strides))[: len(self.strides)]

    @property
    def voxels(self) -> np.ndarray:
        """Of each stage."""
        return np.prod(np.array(self.patch) // np.cumprod(self.strides, axis=0), axis=1)

    def elements(self, classes: int) -> int:
        """Convolution outputs for one sample, nnU-Net's measure of memory: two a stage going down, three going up."""
        maps = self.voxels * self.filters
        return int(2 * maps.sum() + 3 * maps[:-1].sum() + classes * math.prod(self.patch))

    def residual_elements(self, classes: int) -> int:
        """Likewise: a stage has the stem or a shortcut and two a block going down, and two going up."""
        maps = self.voxels * self.filters
        down = maps * (1 + 2 * np.array(self.residual_blocks))
        return int(down.sum() + 2 * maps[:-1].sum() + classes * math.prod(self.patch))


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
    strides, kernels, kernel = [[1] * len(size)], [], np.ones(len(size), int)
    while (large := size >= 2 * SMALLEST_FEATURE_MAP).any():
        pooled = large & (spacing / spacing[large].min() < 2)
        if pooled.sum() == 1 and size[pooled][0] < 3 * SMALLEST_FEATURE_MAP:
            break
        kernel[spacing / spacing.min() < 2] = 3
        kernels.append(kernel.tolist())
        stride = np.where(pooled, 2, 1)
        strides.append(stride.tolist())
        spacing, size = spacing * stride, -(-size // stride)
    return Topology.around(patch, strides, [*kernels, [3] * len(size)])


@dataclass(frozen=True)
class Budget:
    """What a kind of network may take: in each GB, `batch` samples of `elements_per_gb` feature-map elements."""

    elements_per_gb: float
    batch: int = 2
    share_of_data: float = LARGEST_SHARE_OF_DATA
    elements: Callable[[Topology, int], int] = Topology.elements
    layout: Callable[[ArrayLike, ArrayLike], Topology] = topology

    def samples(self, fitted: Topology, classes: int, memory_gb: float) -> float:
        return self.batch * self.elements_per_gb * memory_gb / self.elements(fitted, classes)


DEFAULT = Budget(ELEMENTS_PER_GB)


def fit_patch(
    spacing: np.ndarray, shape: np.ndarray, classes: int, memory_gb: float, budget: Budget = DEFAULT
) -> Topology:
    """Start from a cube in millimetres, and trim the axis that covers most of the median case until two samples fit."""
    cube = np.round(1 / spacing * (FIRST_VOXELS[len(spacing)] * spacing.prod()) ** (1 / len(spacing)))
    first = np.minimum(cube, shape)
    # A median may end in a half. nnU-Net keeps that, but the runs of the default network were planned without it.
    fitted = budget.layout(spacing, first.astype(int) if budget is DEFAULT else first)
    while budget.samples(fitted, classes, memory_gb) < 2 and max(fitted.patch) > 2 * SMALLEST_FEATURE_MAP:
        patch = np.array(fitted.patch)
        coverage = np.where(patch > fitted.divisors, patch / shape, 0)
        axis = np.argsort(coverage, kind="stable")[-1]
        trial = patch.copy()
        trial[axis] -= fitted.divisors[axis]
        patch[axis] -= budget.layout(spacing, trial).divisors[axis]
        fitted = budget.layout(spacing, patch)
    return fitted


def batch_size(
    fitted: Topology, shape: np.ndarray, cases: int, classes: int, memory_gb: float, budget: Budget = DEFAULT
) -> int:
    by_data = round(budget.share_of_data * cases * float(shape.prod()) / math.prod(fitted.patch))
    return max(2, min(round(budget.samples(fitted, classes, memory_gb)), by_data))


def uses_batch_dice(
    spacing: np.ndarray, shape: np.ndarray, patch: list[int], classes: int, memory_gb: float, budget: Budget = DEFAULT
) -> bool:
    """Whether nnU-Net would add a low-resolution stage: then patches are so small that most lack some class."""
    coarse, voxels = spacing.copy(), float(shape.prod())
    while math.prod(patch) / voxels < 0.25:
        fine = coarse.max() / coarse > 2
        coarse[fine if fine.any() else slice(None)] *= 1.03
        voxels = float((spacing / coarse * shape).prod())
        patch = fit_patch(coarse, np.round(spacing / coarse * shape), classes, memory_gb, budget).patch
    return bool(shape.prod() / voxels >= 2)

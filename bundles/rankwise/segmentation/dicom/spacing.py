"""How slices are spaced: evenly up to rounding, unevenly on purpose, or with some of them lost.

Positions within a quarter of a slice of even ones count as even. Blocks of different spacing become a volume at the
finest one. Masks in the DICOM formats lie on the original slices, and the others on that even grid.
"""

import numpy as np

from rankwise.errors import UserError

OFF_PLACE = 0.25  # of a step: how far rounding may have moved a slice. One lost slice moves another by a third or more
WIDE = 1.75  # times another gap: there is room for a slice


def _are_lost(gaps: np.ndarray, numbers: np.ndarray, thicknesses: np.ndarray) -> bool:
    """A wide gap must be one of a run, and the slices' numbers or else their thickness must vouch for it."""
    beside = np.r_[1.5 * gaps[1], gaps, 1.5 * gaps[-2]]  # a run may be cut short at an end
    is_wide, skips = gaps > WIDE * gaps.min(), np.abs(np.diff(numbers))
    is_vouched = (skips == 1) | np.isclose(gaps, (thicknesses[1:] + thicknesses[:-1]) / 2, rtol=0.1)
    is_vouched |= (skips == 0) & (gaps < 1.1 * np.maximum(thicknesses[1:], thicknesses[:-1]))
    return bool(((gaps > WIDE * np.maximum(beside[2:], beside[:-2])) | (is_wide & ~is_vouched)).any())


def _step(gaps: np.ndarray) -> float:
    """The finest spacing. One short gap, where two blocks meet, is none."""
    return float(np.maximum(gaps[1:], gaps[:-1]).min() if len(gaps) > 2 else gaps.min())


def depths(what: str, positions: np.ndarray, numbers: np.ndarray, thicknesses: np.ndarray) -> np.ndarray:
    """The place of each of the ordered slices, in steps of an even grid that runs from the first to the last."""
    if (places := len(np.unique(positions.round(2), axis=0))) < (count := len(positions)):
        raise UserError(
            f"The slices in {what} repeat positions: {count} lie at {places}, as with copies, or phases that no "
            "attribute tells apart. Keep one slice at each position."
        )
    offsets, even = positions - positions[0], np.arange(count, dtype=float)
    if count < 3:
        return even
    length = float(np.linalg.norm(offsets[-1]))
    if np.linalg.norm(offsets - np.linspace(0, offsets[-1], count), axis=1).max() < OFF_PLACE * length / (count - 1):
        return even
    along = offsets @ offsets[-1] / length
    gaps, aside = np.diff(along), np.linalg.norm(offsets - np.outer(along / length, offsets[-1]), axis=1)
    if gaps.min() <= 0 or aside.max() > OFF_PLACE * _step(gaps):
        raise UserError(f"The slices in {what} do not lie along one line. Export each stack as a series of its own.")
    if _are_lost(gaps, numbers, thicknesses):
        raise UserError(
            f"The slices in {what} are unevenly spaced; some may be missing. They lie from {gaps.min():.3g} to "
            f"{gaps.max():.3g} mm apart. Export the series again."
        )
    return np.asarray((along / length * round(length / _step(gaps))).round(6))


def among_slices(places: np.ndarray, depths: np.ndarray) -> np.ndarray:
    """From places on the even grid to fractional numbers of slices. Beyond the ends, the last gap goes on."""
    below = (np.searchsorted(depths, places) - 1).clip(0, len(depths) - 2)
    return np.asarray(below + (places - depths[below]) / (depths[below + 1] - depths[below]))


def evened(array: np.ndarray, depths: np.ndarray) -> np.ndarray:
    """Slices along the last axis, on the even grid: a mask by nearest neighbour, and an image linearly."""
    places = among_slices(np.arange(round(depths[-1]) + 1), depths)
    if array.dtype == bool:
        return array[:, :, (places + 0.499).astype(int)]
    result = np.empty((*array.shape[:2], len(places)), np.float32, order="F")
    for z, (share, below) in enumerate(zip(*np.modf(places), strict=True)):
        result[:, :, z] = array[:, :, int(below)]
        if share:
            result[:, :, z] += share * (array[:, :, int(below) + 1] - result[:, :, z])
    return result

"""Finding out, from what a transform does, whether it leaves voxels where they are said to be."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rankwise.segmentation.transforms.sample import on_grid

MOST_SAMPLES_A_SIDE = 64
TRIAL_SHAPE = (48, 52, 56)
# Of two balls, as shares of each side. No flip or turn takes either to one of them.
TRIAL_PLACES = ((0.25, 0.3, 0.35), (0.7, 0.8, 0.55))
MOST_SHIFT_VOXELS = 0.6  # a filter of even size shifts by a half


def _strides(shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(None, None, -(-size // MOST_SAMPLES_A_SIDE)) for size in shape)


def thinned(array: np.ndarray) -> np.ndarray:
    """A copy of some of the voxels."""
    return array[(slice(None), *_strides(array.shape[1:]))].astype(np.float32)


def is_monotonic(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether each channel only rises, or only falls, with what it was. Then no voxel has moved."""
    if before.shape != after.shape:
        return False
    for old, new in zip(before, after, strict=True):
        steps, noise = np.diff(new.ravel()[old.argsort(axis=None, kind="stable")]), 1e-5 * np.ptp(new)
        if not ((steps >= -noise).all() or (steps <= noise).all()):
            return False
    return True


def contradicts(before: np.ndarray, after: np.ndarray, to_old: np.ndarray) -> bool:
    """Whether `after` lacks the voxels that `to_old` says it has copied. A resampling is taken at its word."""
    whole = to_old[:3].round().astype(int)
    if np.abs(whole[:, :3]).sum() != 3 or np.abs(to_old[:3] - whole).max() * max(after.shape) > 1e-3:
        return False
    axes = (np.arange(size)[part] for size, part in zip(after.shape[1:], _strides(after.shape[1:]), strict=True))
    new = np.stack(np.meshgrid(*axes), -1).reshape(-1, 3)
    old = new @ whole[:, :3].T + whole[:, 3]
    inside = ((old >= 0) & (old < before.shape[1:])).all(axis=1)
    was, now = (x[(slice(None), *at[inside].T)].astype(np.float32) for x, at in ((before, old), (after, new)))
    return bool(was.size) and not np.allclose(was, now, rtol=1e-3, atol=0.01 * np.ptp(was), equal_nan=True)


def _cone(shape: Sequence[int], place: Sequence[float]) -> np.ndarray:
    """1 at `place`, falling to 0 within a few voxels."""
    axes = np.ix_(*(np.arange(size) - int(share * size) for share, size in zip(place, shape, strict=True)))
    return np.clip(1 - np.sqrt(sum(axis**2 for axis in axes)) / max(min(shape) // 10, 1), 0, 1)


def _shifts(response: np.ndarray, cones: Sequence[np.ndarray]) -> Iterator[float]:
    """For each ball, how far from it the strong part of the response around it lies."""
    centres = np.array([np.unravel_index(cone.argmax(), cone.shape) for cone in cones])
    voxels = np.argwhere(response > 0.1 * response.max())
    nearest = np.linalg.norm(voxels[:, None] - centres, axis=2).argmin(axis=1)
    for ball in set(nearest):
        strength = response[tuple((own := voxels[nearest == ball]).T)]
        weights = np.maximum(strength - strength.max() / 2, 0)
        yield float(np.abs(np.average(own, axis=0, weights=weights) - centres[ball]).max())


def moves_voxels(
    apply: Callable[[dict[str, Any]], Mapping[str, Any]], item: Mapping[str, Any], shape: Sequence[int]
) -> bool:
    """Try `apply` on two blank cases of `shape` with a ball in each, and see where the results differ.

    Whatever depends only on position, or on all voxels alike, is the same in both. A filter answers around the balls.
    """
    cones = [_cone(shape, place) for place in TRIAL_PLACES]

    def drawn(like: np.ndarray, cone: np.ndarray) -> np.ndarray:
        low, high = (float(extreme(thinned(like) if like.dtype.kind == "f" else like)) for extreme in (np.min, np.max))
        values = low + (high - low) * (cone if like.dtype.kind == "f" else cone > 0)
        return np.broadcast_to(values, (*like.shape[:-3], *shape)).astype(like.dtype)

    arrays = {key: np.asarray(array) for key, array in on_grid(item, 3).items()}
    first, second = (apply({**item, **{key: drawn(x, cone) for key, x in arrays.items()}}) for cone in cones)
    for key in first.keys() & {"image", "label"}:
        if {first[key].shape[1:], second[key].shape[1:]} != {tuple(shape)}:
            return True
        for response in np.nan_to_num(np.abs(first[key].astype(np.float32) - second[key])):
            shifts = list(_shifts(response, cones))
            # A mask may cut into one ball, but takes it no further than its radius.
            if shifts and (min(shifts) > MOST_SHIFT_VOXELS or max(shifts) > max(min(shape) // 10, 1)):
                return True
    return False

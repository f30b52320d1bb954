"""nnU-Net's resampling, one axis at a time. Grids cover the same extent; edges are repeated.

MONAI's `Spacing` has no cubic interpolation without a second dependency, treats thick slices like any other axis, and
builds a coordinate grid three times the size of the volume.
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import ndimage
from torch.nn.functional import embedding_bag

from rankwise.core.ranks.devices import send
from rankwise.segmentation.plan.topology import ANISOTROPY

NEAREST, LINEAR, CUBIC = 0, 1, 3
SPLINE_MARGIN = 12  # how far the spline filter feels an edge


def thick_axis(source: Sequence[float], target: Sequence[float]) -> int | None:
    """The axis that is too coarse to interpolate along, judged by the source spacing and then by the target's."""
    for spacing in (source, target):
        if max(spacing) / min(spacing) > ANISOTROPY:
            return int(np.argmax(spacing)) if list(spacing).count(max(spacing)) == 1 else None
    return None


def orders(order: int, thick: int | None) -> list[int]:
    return [NEAREST if axis == thick else order for axis in range(3)]


def positions(old: int, new: int) -> np.ndarray:
    """Where the centres of `new` voxels lie among `old` ones."""
    return (np.arange(new) + 0.5) * old / new - 0.5


def nearest_slices(old: int, new: int, library: str) -> np.ndarray:
    """The slice that each of `new` takes in nnU-Net. Midway between two, the rounding errors of its library decide."""
    if library == "torch":
        places = torch.arange(old, dtype=torch.float32)[None, None]
        return torch.nn.functional.interpolate(places, new, mode="nearest-exact")[0, 0].long().numpy()
    return np.floor(old / new * (np.arange(new) + 0.5) - 0.5 + 0.5).astype(int).clip(0, old - 1)


def support(where: np.ndarray, size: int) -> tuple[int, int]:
    """The [start, stop) of the voxels that nearest or linear interpolation at `where` reads."""
    return int(np.clip(np.floor(where[0]), 0, size - 1)), int(np.clip(np.ceil(where[-1]), 0, size - 1)) + 1


def along(values: torch.Tensor, axis: int, where: np.ndarray, order: int) -> torch.Tensor:
    """Interpolate one axis at the positions `where`."""
    size = values.shape[axis]
    if len(where) == size and np.array_equal(where, np.arange(size)):
        return values
    if order == CUBIC:
        margins = [(SPLINE_MARGIN,) * 2 if other == axis else (0, 0) for other in range(values.ndim)]
        padded = np.pad(values.numpy(), margins, mode="edge")
        values = torch.from_numpy(ndimage.spline_filter1d(padded, 3, axis, output=padded))
        where, size = where + SPLINE_MARGIN, values.shape[axis]
    base = np.floor(where + (0.5 if order == NEAREST else 0))
    t = where - base

    def tap(offset: int) -> torch.Tensor:
        indices = torch.from_numpy((base + offset).clip(0, size - 1)).long()
        return values.index_select(axis, send(indices, values.device))

    def weight(numbers: np.ndarray) -> torch.Tensor:
        return send(torch.from_numpy(numbers).to(values.dtype), values.device).view(-1, *[1] * (values.ndim - axis - 1))

    if order == NEAREST:
        return tap(0)
    if order == LINEAR:
        return tap(0).lerp_(tap(1), weight(t))
    result = tap(-1).mul_(weight((1 - t) ** 3 / 6))
    for offset, spline in enumerate((3 * t**3 - 6 * t**2 + 4, -3 * t**3 + 3 * t**2 + 3 * t + 1, t**3)):
        result.addcmul_(tap(offset), weight(spline / 6))
    return result


def at(values: torch.Tensor, where: Sequence[np.ndarray], axis_orders: Sequence[int]) -> torch.Tensor:
    """Interpolate the last three axes, those that shrink first."""
    first = values.ndim - 3
    for axis in sorted(range(3), key=lambda axis: len(where[axis]) / values.shape[first + axis]):
        values = along(values, first + axis, where[axis], axis_orders[axis])
    return values


def logits_at(values: torch.Tensor, where: Sequence[np.ndarray], axis_orders: Sequence[int]) -> torch.Tensor:
    """`at` for (C, x, y, z). On a CPU, each row of the result is written once, as a weighted sum of two whole rows."""
    if not values.is_cpu:
        return at(values, where, axis_orders)
    for axis in (2, 0, 1):  # the last axis has to be turned, so it goes while the slab is small
        size, places = values.shape[axis + 1], where[axis]
        if axis_orders[axis] == NEAREST or np.array_equal(places, np.arange(size)):
            values = along(values, axis + 1, places, NEAREST)
            continue
        turned = values.mT if axis == 2 else values
        before, after = turned.shape[: min(axis + 1, 2)], turned.shape[min(axis + 2, 3) :]
        pairs = torch.from_numpy((np.floor(places)[:, None] + [0, 1]).clip(0, size - 1)).long()
        rows = (size * torch.arange(before.numel())[:, None, None] + pairs).flatten(0, 1)
        weights = values.new_tensor(np.stack([1 - places % 1, places % 1], axis=1)).repeat(before.numel(), 1)
        mixed = embedding_bag(rows, turned.reshape(-1, after.numel()), mode="sum", per_sample_weights=weights)
        values = mixed.view(*before, -1, *after)
        values = values.mT if axis == 2 else values
    return values


def resize(volume: np.ndarray, shape: Sequence[int], axis_orders: Sequence[int]) -> np.ndarray:
    where = [positions(old, new) for old, new in zip(volume.shape, shape, strict=True)]
    resized = at(torch.from_numpy(volume), where, axis_orders).numpy()
    return resized.clip(volume.min(), volume.max(), out=resized) if CUBIC in axis_orders else resized


def resize_label(label: np.ndarray, shape: Sequence[int], axis_orders: Sequence[int]) -> np.ndarray:
    """Interpolate each value's mask and keep the strongest. Masks are cut to their boxes and made one at a time."""
    where = [positions(old, new) for old, new in zip(label.shape, shape, strict=True)]
    strongest = resize((label == 0).astype(np.float32), shape, axis_orders)
    result = np.zeros(shape, label.dtype)
    for value, box in enumerate(ndimage.find_objects(label), start=1):
        if box is None:
            continue
        reached = [np.flatnonzero((w > side.start - 1) & (w < side.stop)) for w, side in zip(where, box, strict=True)]
        if not all(map(len, reached)):
            continue  # thinner than the new voxels, and between their centres
        target = tuple(slice(hit[0], hit[-1] + 1) for hit in reached)
        source = tuple(slice(*support(w[t], size)) for w, t, size in zip(where, target, label.shape, strict=True))
        local = [w[t] - s.start for w, t, s in zip(where, target, source, strict=True)]
        mask = at(torch.from_numpy(label[source] == value).float(), local, axis_orders).numpy()
        result[target][mask >= np.maximum(strongest[target], 1e-6)] = value
        np.maximum(strongest[target], mask, out=strongest[target])
    return result

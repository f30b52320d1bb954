"""The per-patch stage: from a mapped case to one training patch."""

import math
import mmap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.transforms import Randomizable, Transform
from scipy.spatial.transform import Rotation
from torch.nn import functional as F

from rankwise.core.cache.codec import Boxed
from rankwise.core.cache.entries import prefetch
from rankwise.core.ranks.devices import send
from rankwise.segmentation.transforms.batched import Batched, Slot
from rankwise.segmentation.transforms.sample import Sample, arrays, on_grid


def _spans(array: np.ndarray, box: Sequence[slice]) -> list[tuple[int, int]]:
    """The stretches of bytes that hold a box of a (C, x, y, z) array."""
    channel, plane, row, _ = array.strides
    first, length = box[1].start * row, (box[1].stop - box[1].start) * row
    planes = range(box[0].start, box[0].stop)
    if plane - length < 2 * mmap.PAGESIZE:  # the gaps are not worth a request each
        planes, length = planes[:1], (len(planes) - 1) * plane + length
    return [(first + c * channel + x * plane, length) for c in range(len(array)) for x in planes]


def cut(
    array: np.ndarray | Boxed, start: Sequence[int], size: Sequence[int], flips: Sequence[int] = ()
) -> torch.Tensor:
    """Copy a box out of a (C, x, y, z) array, reading nothing else, and mirror it. What lies outside the array is 0."""
    if isinstance(array, Boxed):
        return cut(array.inside, [a - corner for a, corner in zip(start, array.corner, strict=True)], size, flips)
    source = [slice(max(a, 0), max(min(a + n, end), 0)) for a, n, end in zip(start, size, array.shape[1:], strict=True)]
    part = array[(slice(None), *source)]
    result = (np.empty if part.shape[1:] == tuple(size) else np.zeros)((len(array), *size), array.dtype)
    if part.size:
        prefetch(array, _spans(array, source))
        place = [slice(s.start - a, s.stop - a) for s, a in zip(source, start, strict=True)]
        # Reordering whole rows costs nothing, but NumPy would reverse a row one value at a time.
        np.flip(result, tuple(axis + 1 for axis in flips if axis != 2))[(slice(None), *place)] = part
    patch = torch.from_numpy(result)
    if 2 not in flips:
        return patch
    # torch has a vectorised flip for 16-bit integers, but none for half precision.
    return (patch.view(torch.int16) if patch.dtype == torch.float16 else patch).flip(3).view(patch.dtype)


class RandPatchd(Randomizable, Transform):
    """Crops, rotates, scales and mirrors, with one read of the case and at most one resampling.

    Every array on the image's grid moves with it. Only the image is interpolated; the others take the nearest voxel.

    Args:
        foreground_share: the last part of the global batch, whose patches are centred on a random class's voxel as
            far as the case's edges allow. A sample that is drawn for a rare class is centred on that, in any slot.
        thick_axis: rotate and scale only in the plane across this axis, and then by up to `in_plane_degrees`. A single
            slice turns by at most 15 degrees if one of its sides is over 1.5 times the other.
    """

    def __init__(
        self,
        patch_size: Sequence[int],
        foreground_share: float = 0.0,
        rotation_prob: float = 0.0,
        rotation_degrees: float = 30.0,
        scale_prob: float = 0.0,
        scale_range: Sequence[float] = (0.7, 1.4),
        thick_axis: int | None = None,
        mirror_axes: Sequence[int] = (),
        mirror_prob: float = 0.5,
        in_plane_degrees: float = 180.0,
    ) -> None:
        self.size = np.array(patch_size)
        self.foreground_share = foreground_share
        self.rotation_prob = rotation_prob
        self.rotation_degrees = rotation_degrees
        self.scale_prob = scale_prob
        self.scale_range = scale_range
        self.thick_axis = thick_axis
        self.mirror_axes = mirror_axes
        self.mirror_prob = mirror_prob
        self.in_plane_degrees = in_plane_degrees

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        start, matrix = self._start(data), self._matrix()
        moving = on_grid(data, 3)
        volumes = {key: x if isinstance(x, Boxed) else np.asarray(x) for key, x in moving.items()}
        volumes = {key: x if len(x.shape) == 4 else np.reshape(x, (-1, *x.shape[-3:])) for key, x in volumes.items()}
        flips = [axis for axis in self.mirror_axes if self.R.random() < self.mirror_prob]
        if matrix is None:
            patches = {key: cut(array, start.tolist(), self.size.tolist(), flips) for key, array in volumes.items()}
        else:
            matrix[:, flips] *= -1
            patches = self._warp(volumes, start + (self.size - 1) / 2, matrix)
        patches = {key: patch.reshape(*moving[key].shape[:-3], *patch.shape[1:]) for key, patch in patches.items()}
        return {"name": data.get("name"), **arrays(data), **patches}

    def _start(self, data: Mapping[str, Any]) -> np.ndarray:
        slack = np.array(data["image"].shape[1:]) - self.size
        low, high = np.minimum(slack, 0), np.maximum(slack, 0)
        forced = data.get("slot", 0) >= round(data.get("global_batch_size", 1) * (1 - self.foreground_share))
        if not (centres := data.get("centres") or (forced and data.get("foreground"))):
            return np.asarray(self.R.randint(low, high + 1))
        voxels = centres[self.R.randint(len(centres))]
        centre = np.unravel_index(voxels[self.R.randint(len(voxels))], data["image"].shape[1:])
        return np.asarray(np.clip(np.array(centre) - self.size // 2, low, high))

    def _matrix(self) -> np.ndarray | None:
        rotate, scale = self.R.random() < self.rotation_prob, self.R.random() < self.scale_prob
        if not (rotate or scale):
            return None
        in_plane = np.arange(3) != self.thick_axis
        is_oblong_slice = (self.size[~in_plane] == 1).any() and self.size.max() > 1.5 * self.size[in_plane].min()
        in_plane_degrees = min(self.in_plane_degrees, 15.0 if is_oblong_slice else 180.0)
        limits = np.full(3, self.rotation_degrees) if in_plane.all() else in_plane_degrees * ~in_plane
        angles = self.R.uniform(-1, 1, 3) * (limits if rotate else 0)
        factor = self.R.uniform(self.scale_range[0], self.scale_range[1]) if scale else 1.0
        return np.asarray(Rotation.from_euler("xyz", angles, degrees=True).as_matrix() * np.where(in_plane, factor, 1))

    def _warp(
        self, volumes: Mapping[str, np.ndarray | Boxed], centre: np.ndarray, matrix: np.ndarray
    ) -> dict[str, torch.Tensor]:
        reach = np.abs(matrix) @ ((self.size - 1) / 2)
        start = np.maximum(np.floor(centre - reach), 0).astype(int)
        extent = np.minimum(np.ceil(centre + reach) + 1, volumes["image"].shape[1:]).astype(int) - start
        # grid_sample wants (z, y, x), from -1 to 1 across the box.
        steps = torch.tensor((2 * matrix / extent[:, None])[::-1].T.copy(), dtype=torch.float32)
        origin = torch.tensor(((2 * (centre - start) + 1) / extent - 1)[::-1].copy(), dtype=torch.float32)
        x, y, z = ((torch.arange(n) - (n - 1) / 2)[:, None] * step for n, step in zip(self.size, steps, strict=True))
        grid = ((origin + x)[:, None] + y[None])[:, :, None] + z
        patches = {}
        for key, array in volumes.items():
            box = cut(array, start.tolist(), extent.tolist())
            mode = "bilinear" if key == "image" else "nearest"
            # As a batch of slabs, because grid_sample gives each member of a batch to one thread.
            slabs = math.gcd(int(self.size[0]), torch.get_num_threads())
            source = box.float()[None].expand(slabs, -1, -1, -1, -1)
            warped = F.grid_sample(source, grid.unflatten(0, (slabs, -1)), mode, align_corners=False)
            patches[key] = warped.transpose(0, 1).flatten(1, 2).to(torch.float32 if key == "image" else box.dtype)
        return patches


def turned(batch: torch.Tensor, turns: Sequence[int], dims: list[int]) -> torch.Tensor:
    """A copy with each member turned by its own number of quarters."""
    if len(set(turns)) == 1:
        return batch.rot90(turns[0], dims)
    result = batch.clone()
    for count in set(turns) - {0}:
        members = send(torch.tensor([index for index, own in enumerate(turns) if own == count]), batch.device)
        result[members] = batch[members].rot90(count, dims)
    return result


class RandQuarterTurnd(Randomizable, Batched):
    """Turns all on the image's grid by a multiple of 90 degrees in the plane of `axes`; by 180 if its sides differ."""

    def __init__(self, prob: float, axes: Sequence[int] = (0, 1)) -> None:
        self.prob = prob
        self.axes = axes

    def batch(self, batch: Sample, slots: Sequence[Slot]) -> Sample:
        grid = batch["image"].shape[2:]
        is_square = len({grid[axis] for axis in self.axes}) == 1
        turns = [
            (int(slot.R.randint(1, 4)) if is_square else 2) if slot.R.random() < self.prob else 0 for slot in slots
        ]
        if not any(turns):
            return batch
        dims = [axis % len(grid) - len(grid) for axis in self.axes]
        return {**batch, **{key: turned(x, turns, dims) for key, x in on_grid(batch, len(grid)).items()}}

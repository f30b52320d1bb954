"""Resampling for imported models, which agrees with nnU-Net's down to its rounding."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.transforms import Transform

from rankwise.segmentation.data import headers, images
from rankwise.segmentation.transforms import grid, resample
from rankwise.segmentation.transforms.preprocess import Resampled

ROWS_AT_ONCE = 48


class NnUNetResampled(Resampled):
    """`Resampled`, with nnU-Net's unrounded spacings, its choice of slices and its clipping slice by slice.

    Args:
        library: which of nnU-Net's two resamplers to follow, scipy or torch.
        separate: its `force_separate_z` for the image and for the logits. None leaves it to the spacings.
    """

    def __init__(
        self,
        spacing: Sequence[float | None] | None,
        interpolation: str = "cubic",
        masked_channels: Sequence[int] = (),
        library: str = "scipy",
        separate: Sequence[bool | None] = (None, None),
    ) -> None:
        super().__init__(spacing, interpolation, masked_channels)
        if library not in ("scipy", "torch") or len(separate) != 2:
            raise ValueError("library is scipy or torch, and separate has two values")
        self.library, self.separate = library, separate

    def _source(self, geometry: grid.Geometry, shape: Sequence[int]) -> tuple[list[int], list[float]]:
        """The header's own numbers, whose last digits decide a size that falls on a half."""
        axes, rounded = super()._source(geometry, shape)
        stored, header = grid.stored(geometry), geometry.get("header")
        lengths = [float(f"{length:.12g}") for length in np.linalg.norm(stored.affine[:3, :3], axis=0)]
        if header:
            unit = headers.unit_mm(header) * geometry.get("scale", 1)
            lengths = [abs(length) * unit for length in header["pixdim"][1:4]]
        exact = [lengths[images.axis_order(stored.axcodes, geometry["orientation"])[axis]] for axis in axes]
        return axes, [e if math.isclose(e, r, rel_tol=1e-4) else r for e, r in zip(exact, rounded, strict=True)]

    def _size(self, size: int, old: float, new: float) -> int:
        return round(old / new * size)

    def _thick_axis(self, source: Sequence[float], target: Sequence[float]) -> int | None:
        return _separate_axis(source, target, self.separate[0])

    def _way_back(self, axes: Sequence[int], source: Sequence[float], target: Sequence[float]) -> dict[str, Any]:
        thick = _separate_axis(target, source, self.separate[1])
        return {"thick_axis": None if thick is None else axes[thick], "slices_by": self.library}

    def _resize(self, channel: np.ndarray, shape: Sequence[int], thick: int | None) -> np.ndarray:
        if thick is not None:
            channel = channel.take(resample.nearest_slices(channel.shape[thick], shape[thick], self.library), thick)
        values = torch.from_numpy(channel)
        for axis in sorted(range(3), key=lambda axis: shape[axis] / channel.shape[axis]):
            if shape[axis] != channel.shape[axis]:
                values = _stretched(values, axis, shape[axis], self.order)
        across = tuple(axis for axis in range(3) if axis != thick)
        return np.asarray(values.numpy().clip(channel.min(across, keepdims=True), channel.max(across, keepdims=True)))


class CoarseCopyd(Transform):
    """Adds `coarse`: the image and its geometry as `transform` leaves them, for a cascade's first stage."""

    def __init__(self, transform: Resampled) -> None:
        self.transform = transform

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        return {**data, "coarse": self.transform({key: data[key] for key in ("image", "geometry")})}


def on_network_grid(mask: np.ndarray, geometry: grid.Geometry, shape: Sequence[int]) -> np.ndarray:
    """Label indices on the grid of a case's file, as nnU-Net resamples them for the next stage."""
    turned = images.Volume(mask[None], np.array(geometry["affine"])).oriented(geometry["orientation"]).array[0]
    mask, thick = grid.view(turned, geometry), geometry["thick_axis"]
    if thick is not None:
        mask = mask.take(resample.nearest_slices(mask.shape[thick], shape[thick], geometry["slices_by"]), thick)
    return resample.resize_label(np.ascontiguousarray(mask), shape, [resample.LINEAR] * 3)


def _separate_axis(source: Sequence[float], target: Sequence[float], forced: bool | None) -> int | None:
    if forced is None:
        return resample.thick_axis(source, target)
    return int(np.argmax(source)) if forced and list(source).count(max(source)) == 1 else None


def _stretched(values: torch.Tensor, axis: int, size: int, order: int) -> torch.Tensor:
    """Interpolation as a product with a banded matrix, which needs no filtered copy of the volume."""
    old, shape = values.shape[axis], list(values.shape)
    stacked = values.reshape(math.prod(shape[:axis]), old, -1)
    result = values.new_empty(len(stacked), size, stacked.shape[2])
    where = resample.positions(old, size)
    for first in range(0, size, ROWS_AT_ONCE):
        rows = slice(first, first + ROWS_AT_ONCE)
        start, stop = resample.support(where[rows], old)
        start, stop = max(start - resample.SPLINE_MARGIN - 2, 0), min(stop + resample.SPLINE_MARGIN + 2, old)
        band = resample.along(torch.eye(stop - start, dtype=torch.float64), 0, where[rows] - start, order).float()
        band[band.abs() < 1e-9] = 0  # products with the spline's far tail would be denormal, and slow
        if axis == 2:
            result[:, rows, 0] = stacked[:, start:stop, 0] @ band.T
        else:
            result[:, rows] = band @ stacked[:, start:stop]
    return result.view(*shape[:axis], size, *shape[axis + 1 :])

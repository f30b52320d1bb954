"""Where a preprocessed array lies in its case.

A case's `geometry` counts in its voxels, turned to `orientation`. `box` is the part that no step has cropped away. The
array fills that box, unless `extent` says otherwise: for each of the array's axes, the case's axis that it runs along,
and where its first voxel begins and its last one ends. `affine` is in millimetres; `spacing` is `scale` times that,
which is 1 unless the model was trained without converting units.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rankwise.segmentation.data.headers import scaled
from rankwise.segmentation.data.images import Volume

Geometry = Mapping[str, Any]
MOST_DRIFT_VOXELS = 0.01


def extent(geometry: Geometry) -> list[Any]:
    return geometry.get("extent") or [[axis, *side] for axis, side in enumerate(geometry["box"])]


def volumes(item: Mapping[str, Any]) -> list[str]:
    """The keys of the image and of all arrays on its grid."""
    shape = item["image"].shape[1:]
    return [key for key, value in item.items() if isinstance(value, np.ndarray) and value.shape[1:] == shape]


def spacing(geometry: Geometry, shape: Sequence[int]) -> tuple[list[int], list[float]]:
    """The case's axis and the millimetres of a voxel, along each of the array's axes."""
    spans = extent({"box": [[0, size] for size in shape], **geometry})
    steps = [(axis, abs(stop - start) / size) for (axis, start, stop), size in zip(spans, shape, strict=True)]
    return [axis for axis, _ in steps], [geometry["spacing"][axis] * step for axis, step in steps]


def _to_case(geometry: Geometry, shape: Sequence[int]) -> np.ndarray:
    matrix = np.diag([0.0, 0, 0, 1])
    for own, ((axis, start, stop), size) in enumerate(zip(extent(geometry), shape, strict=True)):
        matrix[axis, own] = step = (stop - start) / size
        matrix[axis, 3] = start + step / 2 - 0.5
    return matrix


def stored(geometry: Geometry) -> Volume:
    """The grid of the case's file, with no voxels."""
    nothing = np.broadcast_to(0, (1, *geometry["stored_shape"]))
    return Volume(nothing, np.array(geometry["affine"]), geometry.get("header"))


def affine(geometry: Geometry, shape: Sequence[int]) -> np.ndarray:
    """From the array's indices to RAS millimetres, less any shear, which `Spacingd` would warp away."""
    case = scaled(stored(geometry).oriented(geometry["orientation"]).affine, geometry.get("scale", 1))
    lengths = np.linalg.norm(case[:3, :3], axis=0)
    left, _, right = np.linalg.svd(case[:3, :3] / lengths)
    case[:3, :3] = left @ right * lengths
    return case @ _to_case(geometry, shape)


def moved(geometry: Geometry, old: Sequence[int], new: Sequence[int], to_old: np.ndarray) -> dict[str, Any] | None:
    """The geometry after a step whose voxel indices `to_old` maps to the earlier ones. None if it turned or sheared."""
    matrix, box, spans = _to_case(geometry, old) @ to_old, list(geometry["box"]), []
    for own, size in enumerate(new):
        axis = int(np.abs(matrix[:3, own]).argmax())
        if np.abs(np.delete(matrix[:3, own], axis)).max() * size > MOST_DRIFT_VOXELS:
            return None
        start, stop = (round(float(matrix[axis, 3] + 0.5 + matrix[axis, own] * at), 6) for at in (-0.5, size - 0.5))
        first = max(box[axis][0], math.ceil(min(start, stop) - 0.5))
        box[axis] = [first, max(first, min(box[axis][1], math.floor(max(start, stop) + 0.5)))]
        spans.append([axis, start, stop])
    result = {**geometry, "box": box, "extent": spans}
    if spans == extent({"box": box}):
        del result["extent"]
    return result


def positions(geometry: Geometry, shape: Sequence[int]) -> list[np.ndarray]:
    """For each of the array's axes, where the centres of the box's voxels lie on it, in ascending order."""
    return [
        np.sort((np.arange(*geometry["box"][axis]) + 0.5 - start) * size / (stop - start) - 0.5)
        for (axis, start, stop), size in zip(extent(geometry), shape, strict=True)
    ]


def view(case: np.ndarray, geometry: Geometry) -> np.ndarray:
    """The box of an array on the case's grid, with the order and directions of the preprocessed array's axes."""
    spans = extent(geometry)
    inside = case[tuple(slice(*side) for side in geometry["box"])]
    turned = inside.transpose(*(axis for axis, _, _ in spans), *range(3, case.ndim))
    return turned[tuple(slice(None, None, 1 if start < stop else -1) for _, start, stop in spans)]


def filling_box(array: np.ndarray, geometry: Geometry) -> np.ndarray:
    """A preprocessed channel as an array that fills the box and has the case's axes, by nearest neighbour."""
    if "extent" not in geometry:
        return array
    where = zip(positions(geometry, array.shape), array.shape, strict=True)
    case = np.zeros(geometry["shape"], array.dtype)
    view(case, geometry)[...] = array[np.ix_(*(at.round().astype(int).clip(0, size - 1) for at, size in where))]
    return case[tuple(slice(*side) for side in geometry["box"])]

"""The cached stage. An item's `image` and `label` are NumPy arrays, and its `geometry` records the way back."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.transforms import Transform
from scipy import ndimage

from rankwise.core.cache.boxed import nonzero_box
from rankwise.errors import UserError
from rankwise.limits import MOST_VALUES, memory_for
from rankwise.segmentation.data import headers, images
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.plan import storage
from rankwise.segmentation.plan.chain import PLANNED
from rankwise.segmentation.plan.plan import AS_STORED, Plan
from rankwise.segmentation.transforms import grid, resample
from rankwise.segmentation.transforms.components import around
from rankwise.segmentation.transforms.sample import on_grid
from rankwise.wording import counted

Item = dict[str, Any]
STORED_POSITIONS = 10_000
# The largest rounding error that half precision may cause, as a share of the channel's deviation.
HALF_TOLERANCE = 0.02


def read_label_indices(path: str, labels: Labels, image: images.Volume, image_path: object) -> np.ndarray:
    """A label file as (1, x, y, z) indices, in the axis order of `image`."""
    label = images.read_label(path)
    if message := labels.unknown(images.label_values(label.array), path):
        raise UserError(message)
    return labels.to_indices(images.on_grid_of(image, label, (image_path, path)))


def read_truth(case: Mapping[str, Any], labels: Labels) -> np.ndarray:
    """A preprocessed case's label file as (x, y, z) indices, on the grid of its image's file."""
    geometry, source = case["geometry"], case["source"]
    return read_label_indices(source["label"], labels, grid.stored(geometry), source["image"])[0]


def _naming_the_case(call: Callable[..., Item]) -> Callable[..., Item]:
    @functools.wraps(call)
    def named(self: Any, data: Mapping[str, Any]) -> Item:
        files = data["image"]
        with memory_for(files[0] if isinstance(files, list) else data.get("name", "An image")):
            return call(self, data)

    return named


class _Planned(Transform):
    @classmethod
    def from_plan(cls, plan: Plan, **changes: Any) -> Any:
        """With the arguments that the plan has for it."""
        name = next(kind.__name__ for kind in cls.__mro__ if kind.__name__ in PLANNED)
        return cls(**{argument: getattr(plan, field) for argument, field in PLANNED[name].items()} | changes)


class LoadCased(_Planned):
    """Reads a case's files and turns them to `orientation`, without interpolating. `any` and `unknown` turn nothing.

    Args:
        crop: do what `CropToNonzerod` would do next, which spares a float32 copy of the whole image. With "blank",
            also cut off margins that hold only the image's least value.
    """

    def __init__(
        self, channels: int, labels: Labels | None = None, orientation: str = "RAS", crop: bool | str = False
    ) -> None:
        self.channels = channels
        self.labels = labels
        self.orientation = orientation
        self.crop = crop
        self.unitless_spacing: float | None = None  # the plan's, which `Preprocessing` sets
        self.turns_unoriented = True  # likewise

    @_naming_the_case
    def __call__(self, data: Mapping[str, Any]) -> Item:
        parts, _ = images.read_channels(data["image"], data.get("channels"))
        if len(parts) != self.channels:
            files = len(data["image"]) if isinstance(data["image"], list) else 1
            cine = " If its fourth axis is time, pass --cine true (in Python, cine=True) to predict each frame."
            raise UserError(
                f"{data['image']} has {counted(len(parts), 'channel')}, but the model takes {self.channels}. "
                f"Give it the channels of the training data.{cine if len(parts) > files == self.channels else ''}"
            )
        stays = self.orientation in AS_STORED or (storage.is_unoriented(parts[0]) and not self.turns_unoriented)
        orientation = parts[0].axcodes if stays else self.orientation
        stored, image = parts[0], parts[0].oriented(orientation)
        channels = [part.oriented(orientation).array[0] for part in parts]
        box = nonzero_box(channels) if self.crop else [[0, size] for size in image.shape]
        box = images.filled_box(channels, box) if self.crop == "blank" else box
        scale = headers.as_trained(image.spacing, stored.unit_mm, self.unitless_spacing)
        geometry = {
            "affine": stored.affine.tolist(),
            "header": stored.header,
            "stored_shape": list(stored.shape),
            "orientation": orientation,
            "shape": list(image.shape),
            "spacing": images.Volume(image.array, headers.scaled(image.affine, scale)).spacing,
            "scale": scale,
            "box": box,
            "thick_axis": None,
        }
        item = {**data, "image": _copy_box(channels, box, np.float32), "geometry": geometry}
        item.pop("label", None)
        if self.labels and data.get("label"):
            indices = read_label_indices(data["label"], self.labels, stored, data["image"])
            label = images.Volume(indices, stored.affine).oriented(orientation).array
            item["label"] = _copy_box(label, box, label.dtype)
        return item


class CropToNonzerod(Transform):
    """Crops to the box of voxels that are non-zero in any channel."""

    @_naming_the_case
    def __call__(self, data: Mapping[str, Any]) -> Item:
        box = nonzero_box(data["image"])
        cropped = {key: _copy_box(data[key], box, data[key].dtype) for key in grid.volumes(data)}
        shift = np.eye(4)
        shift[:3, 3] = [start for start, _ in box]
        geometry = grid.moved(data["geometry"], data["image"].shape[1:], cropped["image"].shape[1:], shift)
        return {**data, **cropped, "geometry": geometry}


def _copy_box(channels: np.ndarray | Sequence[np.ndarray], box: Sequence[Sequence[int]], kind: Any) -> np.ndarray:
    """A contiguous copy, made in slabs that fit the processor's cache: reversing all axes at once is far slower."""
    result = np.empty((len(channels), *(stop - start for start, stop in box)), kind)
    for target, channel in zip(result, channels, strict=True):
        part = channel[tuple(slice(*side) for side in box)]
        for y in range(0, part.shape[1], 4):
            target[:, y : y + 4] = part[:, y : y + 4]
    return result


def _standardise(channel: np.ndarray, mask: np.ndarray | None = None) -> None:
    values = channel if mask is None else channel[mask]
    if values.size:
        mean = np.float32(values.mean(dtype=np.float64))
        centred = values - mean
        deviation = math.sqrt(np.einsum("i,i", centred.ravel(), centred.ravel(), dtype=np.float64) / values.size)
        channel -= mean
        channel /= max(deviation, 1e-8)
    if mask is not None:
        channel *= mask


def _fill_holes(mask: np.ndarray) -> np.ndarray:
    """`binary_fill_holes` by labelling, which takes one pass instead of one for each voxel of depth."""
    parts, _ = ndimage.label(np.pad(~mask, 1, constant_values=True))
    return np.asarray(parts[1:-1, 1:-1, 1:-1] != parts[0, 0, 0])


class Normalized(_Planned):
    """Applies one rule to each channel, in place.

    | scheme | what it does |
    | --- | --- |
    | zscore | standardises the channel |
    | masked_zscore | the same inside the body (non-zero in any channel, holes filled), and 0 outside |
    | nonzero_zscore | the same over the channel's own non-zero voxels |
    | ct | clips to `low` and `high`, and standardises by `mean` and `std` |
    | window | maps `low` to 0 and `high` to 1, and clips |
    | rescale, rgb, none | maps the channel's range to 0..1; divides by 255; nothing |
    """

    def __init__(self, rules: Sequence[Mapping[str, Any]]) -> None:
        self.rules = rules

    @_naming_the_case
    def __call__(self, data: Mapping[str, Any]) -> Item:
        image = data["image"]
        masked = any(rule["scheme"] == "masked_zscore" for rule in self.rules)
        body = _fill_holes((image != 0).any(axis=0)) if masked else None
        for channel, rule in zip(image, self.rules, strict=True):
            scheme = rule["scheme"]
            if scheme.endswith("zscore"):
                _standardise(
                    channel, channel != 0 if scheme == "nonzero_zscore" else body if scheme != "zscore" else None
                )
            elif scheme in ("ct", "window", "rescale"):
                low, high = (channel.min(), channel.max()) if scheme == "rescale" else (rule["low"], rule["high"])
                channel.clip(low, high, out=channel)
                channel -= rule["mean"] if scheme == "ct" else low
                channel /= rule["std"] if scheme == "ct" else max(high - low, 1e-8)
            elif scheme == "rgb":
                channel /= 255
        return dict(data)


class Resampled(_Planned):
    """Resamples to `spacing`, which counts in the case's `orientation`; None keeps the present one, also on one axis.

    `masked_channels` stay 0 outside the body.
    """

    def __init__(
        self, spacing: Sequence[float | None] | None, interpolation: str = "cubic", masked_channels: Sequence[int] = ()
    ) -> None:
        self.spacing = spacing
        self.order = {"linear": resample.LINEAR, "cubic": resample.CUBIC}[interpolation]
        self.masked_channels = masked_channels

    @_naming_the_case
    def __call__(self, data: Mapping[str, Any]) -> Item:
        image = data["image"]
        axes, source = self._source(data["geometry"], image.shape[1:])
        target = [(self.spacing and self.spacing[axis]) or own for axis, own in zip(axes, source, strict=True)]
        shape = [max(1, self._size(*side)) for side in zip(image.shape[1:], source, target, strict=True)]
        if tuple(shape) == image.shape[1:]:
            return dict(data)
        if len(image) * math.prod(shape) > MOST_VALUES:
            raise UserError(
                f"{data.get('name', 'An image')} would have the shape {shape} at the spacing {target}; the limit is "
                f"{MOST_VALUES:,} values. Check its spacing, {source}."
            )
        thick = self._thick_axis(source, target)
        resized = np.empty((len(image), *shape), np.float32)
        for index, channel in enumerate(np.ascontiguousarray(image, np.float32)):
            resized[index] = self._resize(channel, shape, thick)
            if index in self.masked_channels:
                resized[index] *= resample.resize(channel != 0, shape, [resample.NEAREST] * 3)
        geometry = {**data["geometry"], **self._way_back(axes, source, target)}
        item, linear = {**data, "image": resized, "geometry": geometry}, resample.orders(resample.LINEAR, thick)
        for key in set(grid.volumes(data)) - {"image"}:
            if key == "label" and data[key].dtype.kind in "iu":
                parts = [resample.resize_label(part, shape, linear) for part in np.ascontiguousarray(data[key])]
            else:  # soft labels, or a map of weights
                parts = [resample.resize(part, shape, linear) for part in np.ascontiguousarray(data[key], np.float32)]
            item[key] = np.stack(parts)
        return item

    def _source(self, geometry: grid.Geometry, shape: Sequence[int]) -> tuple[list[int], list[float]]:
        return grid.spacing(geometry, shape)

    def _size(self, size: int, old: float, new: float) -> int:
        return round(size * old / new)

    def _thick_axis(self, source: Sequence[float], target: Sequence[float]) -> int | None:
        return resample.thick_axis(source, target)

    def _way_back(self, axes: Sequence[int], source: Sequence[float], target: Sequence[float]) -> dict[str, Any]:
        thick = self._thick_axis(source, target)
        return {"thick_axis": None if thick is None else axes[thick]}

    def _resize(self, channel: np.ndarray, shape: Sequence[int], thick: int | None) -> np.ndarray:
        return resample.resize(channel, shape, resample.orders(self.order, thick))


class Compactd(_Planned):
    """Halves the image's precision where that loses nothing that matters, and samples each class's voxels.

    A label becomes bytes only if that keeps its values. All on the image's grid become arrays, which the store maps.

    Args:
        halve: False keeps single precision.
    """

    def __init__(self, labels: Labels | None = None, halve: bool = True) -> None:
        self.halve = halve
        self.classes = labels.class_indices if labels else []
        self.values = len(labels.values) if labels else 0

    @_naming_the_case
    def __call__(self, data: Mapping[str, Any]) -> Item:
        image = torch.as_tensor(np.ascontiguousarray(data["image"]), dtype=torch.float32)
        item = {**data, **{key: np.ascontiguousarray(array) for key, array in on_grid(data, image.ndim - 1).items()}}
        item["image"] = (image.half() if self.halve and all(map(_survives_halving, image)) else image).numpy()
        if "label" in data:
            label = item["label"]
            rounded = label if label.dtype == np.uint8 else np.rint(label).clip(0, 255).astype(np.uint8)
            item["label"] = rounded if rounded is label or np.array_equal(rounded, label) else label
            if len(label) == 1 or len(label) == self.values:
                indices = rounded[0] if len(label) == 1 else label.argmax(0)
                found = _foreground(indices, self.classes)
            else:  # a mask for each region
                found = {at: voxels for at, mask in enumerate(rounded) for voxels in _foreground(mask, [[1]]).values()}
            item["foreground"], item["foreground_class_indices"] = list(found.values()), list(found)
        return item


def _foreground(indices: np.ndarray, classes: Sequence[Sequence[int]]) -> dict[int, np.ndarray]:
    boxes = dict(enumerate(ndimage.find_objects(indices), start=1))
    present = ([index for index in members if boxes.get(index)] for members in classes)
    return {at: _positions(indices, members, boxes) for at, members in enumerate(present) if members}


def _survives_halving(channel: torch.Tensor) -> bool:
    low, high = channel.aminmax()
    largest = max(-float(low), float(high))
    sample = channel.flatten()[:: 1 + channel.numel() // 100_000].numpy()
    if largest == 0:
        return True  # a missing modality
    return largest < 6e4 and max(largest * 2**-11, 2**-25) <= HALF_TOLERANCE * float(sample.std(dtype=np.float64))


def _positions(label: np.ndarray, members: Sequence[int], boxes: Mapping[int, Any]) -> np.ndarray:
    """Flat indices of some of a class's voxels: all of a small class, 1% of a large one."""
    box = around(boxes[member] for member in members)
    part = label[box]
    found = np.flatnonzero(np.logical_or.reduce([part == member for member in members]))
    count = max(STORED_POSITIONS, len(found) // 100)
    if len(found) > count:
        found = found[np.random.default_rng(0).integers(len(found), size=count)]
    places = [index + side.start for index, side in zip(np.unravel_index(found, part.shape), box, strict=True)]
    return np.asarray(np.ravel_multi_index(places, label.shape), np.uint32)

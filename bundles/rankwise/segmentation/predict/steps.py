"""Other people's transforms in a chain whose own steps work on NumPy arrays and record the way back."""

import copy
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import (
    Compose,
    GridDistortiond,
    GridPatchd,
    GridSplitd,
    LazyTrait,
    MapTransform,
    Randomizable,
    Transform,
    Transposed,
)

from rankwise.errors import UserError
from rankwise.segmentation.transforms import grid
from rankwise.segmentation.transforms.batched import reseeders
from rankwise.segmentation.transforms.preprocess import Compactd, Item
from rankwise.segmentation.transforms.sample import on_grid

SPATIAL_MODULES = ("monai.transforms.spatial", "monai.transforms.croppad")
UNTRACKED = (GridDistortiond, GridPatchd, GridSplitd, Transposed)  # they move voxels and leave the affine as it was
CANNOT_UNDO = (
    "{} in preprocessing moves voxels in a way that cannot be undone on a prediction. Flips, quarter turns, scaling, "
    "cropping and padding can. To augment with it, put it in extra_transforms."
)


def name_of(transform: Any) -> str:
    return getattr(transform, "__name__", type(transform).__name__)


def _is_spatial(transform: Any) -> bool:
    if isinstance(transform, Compose):
        return any(map(_is_spatial, transform.transforms))
    return any(base.__module__.startswith(SPATIAL_MODULES) for base in type(transform).__mro__)


class Step(Transform):
    """Runs `transform`, and hands on NumPy arrays with their `geometry`. `compact` is a `Compactd` that came before."""

    is_undone = True

    def __init__(self, transform: Callable, compact: Compactd | None = None) -> None:
        self.transform, self.compact, self.name = transform, compact, name_of(transform)
        if self.is_undone and isinstance(transform, UNTRACKED):
            raise UserError(CANNOT_UNDO.format(self.name))
        guides = (getattr(transform, key, None) for key in ("source_key", "mask_key", "key_dst"))
        if self.is_undone and isinstance(transform, MapTransform) and "image" in transform.keys and "label" in guides:
            raise UserError(
                f"{self.name} in preprocessing needs the label to change the image, and prediction has no label. "
                "Use the image instead, or put it in extra_transforms."
            )

    def __call__(self, data: Any) -> Any:
        if not isinstance(data, Mapping) or "geometry" not in data:  # no `LoadCased` came before
            return self._apply(data)
        if not self.is_undone:  # augmentation expects full precision
            data = {**data, "image": data["image"].astype(np.float32, copy=False)}
        label = data["label"].copy() if "label" in data else None  # the transform may work in place
        item = self._move(data) if _is_spatial(self.transform) else self._change(data)
        if item["image"].dtype != np.float16:
            item["image"] = item["image"].astype(np.float32, copy=False)
        if label is None or "label" not in item:
            return item
        if np.array_equal(whole := item["label"].astype(label.dtype), item["label"]):
            item["label"] = whole
        if np.array_equal(label, item["label"]):
            return item
        if self.is_undone and not _is_spatial(self.transform):
            message = "changes labels for training, but scores use the label files. To score the same, change those."
            warnings.warn(f"{self.name} in preprocessing {message}", stacklevel=2)
        if self.compact:
            item |= {key: value for key, value in self.compact(item).items() if str(key).startswith("foreground")}
        return item

    def _apply(self, data: Any) -> Any:
        transform = self.transform
        if isinstance(transform, MapTransform) and set(transform.keys) - set(data) == {"label"}:
            transform = copy.copy(transform)
            transform.allow_missing_keys = True
        return transform(data, lazy=False) if isinstance(transform, LazyTrait) else transform(data)

    def _one(self, data: Item) -> Item:
        result = self._apply(data)
        items = result if isinstance(result, list) else [result]
        if len(items) != 1 or not isinstance(items[0], Mapping) or "image" not in items[0]:
            raise UserError(f"{self.name} must return one dictionary with the image. If it has num_samples, set 1.")
        return dict(items[0])

    def _change(self, data: Mapping[str, Any]) -> Item:
        shape, geometry = data["image"].shape[1:], copy.deepcopy(data["geometry"])
        item = _as_numpy(self._one(dict(data)))
        item.setdefault("geometry", geometry)
        is_recorded = grid.extent(item["geometry"]) != grid.extent(geometry)
        is_ours = type(self.transform).__module__.startswith("rankwise.")
        if self.is_undone and item["image"].shape[1:] != shape and not (is_recorded or is_ours):
            warnings.warn(
                f"{self.name} changes the image's shape and not its geometry. Masks are misaligned, unless it only "
                "resizes the whole image. Crop and pad with MONAI's transforms, which are undone.",
                stacklevel=2,
            )
        return item

    def _move(self, data: Mapping[str, Any]) -> Item:
        keys, shape = list(on_grid(data, 3)), data["image"].shape[1:]
        affine = grid.affine(data["geometry"], shape)
        arrays = {key: np.array(data[key], np.float32, order="C") for key in keys}
        item = self._one({**data, **{key: MetaTensor(array, torch.tensor(affine)) for key, array in arrays.items()}})
        image = item["image"]
        if not isinstance(image, MetaTensor):
            raise UserError(f"{self.name} can be undone only while MONAI tracks metadata. Call set_track_meta(True).")
        for key in keys:
            is_along = item[key].shape[1:] == image.shape[1:] and torch.allclose(item[key].affine, image.affine)
            if not is_along or key not in getattr(self.transform, "keys", keys):
                raise UserError(f"{self.name} must move {' and '.join(keys)} together. Set its keys to {keys}.")
        old, new = data["geometry"], image.shape[1:]
        geometry = grid.moved(old, shape, new, np.linalg.solve(affine, image.affine.numpy()))
        if geometry is None and self.is_undone:
            raise UserError(CANNOT_UNDO.format(self.name))
        item = _as_numpy({**item, "geometry": geometry or grid.moved(old, shape, new, np.eye(4))})
        if not item["image"].size:
            raise UserError(f"{self.name} leaves nothing of {data.get('name', 'an image')}. Check its arguments.")
        if "label" in keys and data["label"].dtype.kind in "iu":
            if np.abs(item["label"] - item["label"].round()).max() > 1e-3:
                raise UserError(f"{self.name} interpolates between labels. Set its mode for the label to nearest.")
            item["label"] = item["label"].round()
        axes = [[axis for axis, _, _ in grid.extent(side)] for side in (old, item["geometry"])]
        if self.is_undone and axes[0] != axes[1]:
            message = "swaps axes, so the plan's patch_size, mirror_axes and thick_axis count in the new order."
            warnings.warn(f"{self.name} {message}", stacklevel=2)
        return item


def _as_numpy(item: Item) -> Item:
    tensors = {key: value for key, value in on_grid(item, 3).items() if isinstance(value, torch.Tensor)}
    return item | {key: tensor.as_subclass(torch.Tensor).numpy(force=True) for key, tensor in tensors.items()}


class TrainingStep(Step, Randomizable):
    """A step that runs anew for each training sample. Nothing is predicted from it, so it may warp."""

    is_undone = False

    def set_random_state(self, seed: int | None = None, state: Any = None) -> "TrainingStep":
        super().set_random_state(seed, state)
        for reseed in [Randomizable.R.seed, *reseeders(self.transform, set())]:
            reseed(int(self.R.randint(2**31)))
        return self

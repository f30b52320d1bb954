"""Other people's transforms in a chain whose own steps work on NumPy arrays and record the way back.

MONAI's spatial steps see the case's affine, less any shear. The way back follows the affine that they report, which for
`Resized` with `nearest` or `align_corners` is off by up to half a voxel, and what was cropped away is background. After
a swap of axes, `patch_size`, `mirror_axes` and `thick_axis` count in the new order, and `spacing` does not.
"""

import copy
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, LazyTrait, MapTransform, Randomizable, Transform

from rankwise.errors import UserError
from rankwise.segmentation.predict import moves
from rankwise.segmentation.transforms import grid
from rankwise.segmentation.transforms.batched import reseeders
from rankwise.segmentation.transforms.preprocess import Compactd, Item, Resampled
from rankwise.segmentation.transforms.sample import on_grid

SPATIAL_MODULES = ("monai.transforms.spatial", "monai.transforms.croppad")
CANNOT_UNDO = (
    "{} in preprocessing moves voxels in a way that cannot be undone on a prediction. MONAI's own transforms that "
    "flip, turn by quarters, scale, crop and pad are undone, so use those. To augment, put it in extra_transforms."
)


def name_of(transform: Any) -> str:
    return getattr(transform, "__name__", type(transform).__name__)


def is_spatial(transform: Any) -> bool:
    if isinstance(transform, Compose):
        return any(map(is_spatial, transform.transforms))
    return any(base.__module__.startswith(SPATIAL_MODULES) for base in type(transform).__mro__)


class Step(Transform):
    """Runs `transform`, and hands on NumPy arrays with their `geometry`.

    Args:
        compact: a `Compactd` that came before.
        expects_values: it was written for the label files' values, and would get other numbers.
    """

    is_undone = True

    def __init__(self, transform: Callable, compact: Compactd | None = None, expects_values: bool = False) -> None:
        self.expects_values = expects_values
        self.transform, self.compact, self.name = transform, compact, name_of(transform)
        guides = (getattr(transform, key, None) for key in ("source_key", "mask_key", "key_dst"))
        if self.is_undone and isinstance(transform, MapTransform) and "image" in transform.keys and "label" in guides:
            raise UserError(
                f"{self.name} in preprocessing needs the label to change the image, and prediction has no label. "
                "Use the image instead, or put it in extra_transforms."
            )

    def __call__(self, data: Any) -> Any:
        if not isinstance(data, Mapping) or "geometry" not in data:  # no `LoadCased` came before
            result = self._apply(data)
            if isinstance(result, Mapping) and hasattr(result.get("image"), "shape") and "geometry" not in result:
                raise UserError(
                    f"{self.name} gives an image with no record of its grid, so no mask could be put back on that. "
                    "Begin preprocessing with rankwise.LoadCased.from_plan or LoadImaged."
                )
            return result
        if not self.is_undone:  # augmentation expects full precision
            data = {**data, "image": data["image"].astype(np.float32, copy=False)}
        label = data["label"].copy() if "label" in data else None  # the transform may work in place
        item = self._move(data) if is_spatial(self.transform) else self._change(data, label)
        if item["image"].dtype != np.float16:
            item["image"] = item["image"].astype(np.float32, copy=False)
        if label is None or "label" not in item:
            return item
        if np.array_equal(whole := item["label"].astype(label.dtype), item["label"]):
            item["label"] = whole
        if np.array_equal(label, item["label"]):
            return item
        if self.is_undone and not is_spatial(self.transform) and label.shape[1:] == item["label"].shape[1:]:
            if self.expects_values:
                raise UserError(
                    f"{self.name} in preprocessing changes labels, which have been numbered 0, 1, 2 and so on already. "
                    "Leave it out: the data's classes and regions are taught as dataset.json or the bundle has them."
                )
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

    def _change(self, data: Mapping[str, Any], label: np.ndarray | None) -> Item:
        """`label` is a copy of the one in `data`."""
        shape, geometry = data["image"].shape[1:], copy.deepcopy(data["geometry"])
        before = moves.thinned(data["image"]) if self.is_undone else None
        item = _as_numpy(self._one(dict(data)))
        item.setdefault("geometry", geometry)
        if before is None or grid.extent(item["geometry"]) != grid.extent(geometry):
            return item
        if item["image"].shape[1:] != shape:
            if isinstance(self.transform, Resampled):  # the result still fills the same box
                return item
            raise UserError(CANNOT_UNDO.format(self.name))
        is_same = label is None or np.array_equal(label, item.get("label", label))
        if not (is_same and moves.is_monotonic(before, moves.thinned(item["image"]))):
            self._try_out({**data, **({} if label is None else {"label": label})})
        return item

    def _try_out(self, data: Item) -> None:
        for shape in (moves.TRIAL_SHAPE, data["image"].shape[1:]):  # the step may fit only its cases' own
            try:
                has_moved = moves.moves_voxels(lambda trial: _as_numpy(self._one(trial)), data, shape)
            except Exception as error:
                cause = error
                continue
            if has_moved:
                raise UserError(CANNOT_UNDO.format(self.name))
            return
        raise UserError(
            f"{self.name} in preprocessing raised {cause!r} on a blank image with a ball in it, so it is not known "
            "whether it moves voxels. Make it take any image."
        ) from cause

    def _move(self, data: Mapping[str, Any]) -> Item:
        keys, shape = list(on_grid(data, 3)), data["image"].shape[1:]
        affine = grid.affine(data["geometry"], shape)
        arrays = {key: np.array(data[key], np.float32, order="C") for key in keys}
        item = self._one({**data, **{key: MetaTensor(array, torch.tensor(affine)) for key, array in arrays.items()}})
        image = item["image"]
        if not isinstance(image, MetaTensor):
            raise UserError(f"{self.name} can be undone only while MONAI tracks metadata. Call set_track_meta(True).")
        if not image.numel():
            raise UserError(f"{self.name} leaves nothing of {data.get('name', 'an image')}. Check its arguments.")
        if image.ndim != 4:
            raise UserError(CANNOT_UNDO.format(self.name))
        for key in keys:
            is_along = item[key].shape[1:] == image.shape[1:] and torch.allclose(item[key].affine, image.affine)
            if not is_along or key not in getattr(self.transform, "keys", keys):
                raise UserError(f"{self.name} must move {' and '.join(keys)} together. Set its keys to {keys}.")
        old, new = data["geometry"], image.shape[1:]
        geometry = grid.moved(old, shape, new, to_old := np.linalg.solve(affine, image.affine.numpy()))
        if self.is_undone and (geometry is None or moves.contradicts(data["image"], np.asarray(image), to_old)):
            raise UserError(CANNOT_UNDO.format(self.name))
        item = _as_numpy({**item, "geometry": geometry or grid.moved(old, shape, new, np.eye(4))})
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

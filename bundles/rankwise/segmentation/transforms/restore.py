"""From logits on the network's grid to labels on the input's own."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from monai.transforms import Transform

from rankwise.errors import UserError
from rankwise.segmentation.data.images import to_stored_order
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.transforms import grid, resample
from rankwise.segmentation.transforms.components import Components
from rankwise.segmentation.transforms.logits import Logits, WholeLogits

SLAB_VALUES = 2**25
FOREGROUND = "foreground"


class Restored(Transform):
    """Resamples `pred` to the case's grid, decides, and undoes the crop and the turn. The result has label values.

    `pred` is a (C, x, y, z) tensor or `Logits`. It is read in slabs, so memory does not grow with voxels times classes.
    """

    def __init__(self, labels: Labels) -> None:
        self.labels = labels

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        stored = self._restore(data, np.zeros(data["geometry"]["shape"], np.uint8), self.labels.decide)
        affine = np.array(data["geometry"]["affine"])
        meta = {"original_affine": affine, "spatial_shape": stored.shape}  # for MONAI Label
        return {**data, "pred": self.labels.to_values(stored), "image_meta_dict": meta}

    def probabilities(self, data: Mapping[str, Any]) -> np.ndarray:
        """The (x, y, z, outputs) float32 probabilities on the input's grid. What was cropped away is background."""
        result = np.zeros((*data["geometry"]["shape"], self.labels.outputs), np.float32)
        if self.labels.paint:
            return self._restore(data, result, lambda logits: logits.sigmoid().movedim(0, -1))
        result[..., 0] = 1
        return self._restore(data, result, lambda logits: logits.softmax(0).movedim(0, -1))

    @staticmethod
    def _restore(data: Mapping[str, Any], result: np.ndarray, decide: Callable) -> np.ndarray:
        logits, geometry = data["pred"], data["geometry"]
        if not isinstance(logits, Logits):
            logits = WholeLogits(torch.as_tensor(logits).as_subclass(torch.Tensor))
        inside = grid.view(result, geometry)
        fits = not inside.size
        with suppress(torch.OutOfMemoryError):
            fits = fits or _fill(inside, logits, geometry, decide)
        if not fits:  # not in an `except`, whose traceback would keep the device's memory taken
            _fill(inside, logits.on_host(), geometry, decide)
        return to_stored_order(result, geometry["orientation"], np.array(geometry["affine"]))


def _fill(target: np.ndarray, logits: Logits, geometry: grid.Geometry, decide: Callable) -> bool:
    """On a device, slabs are gathered there, since each copy to the host would wait for the network."""
    where, spans = grid.positions(geometry, logits.shape), grid.extent(geometry)
    orders = [resample.NEAREST if axis == geometry["thick_axis"] else resample.LINEAR for axis, _, _ in spans]
    if resample.NEAREST in orders and "slices_by" in geometry and "extent" not in geometry:
        thick = geometry["thick_axis"]
        where[thick] = resample.nearest_slices(logits.shape[thick], len(where[thick]), geometry["slices_by"])
    most_rows = int((logits.most_rows - 2) * abs(spans[0][2] - spans[0][1])) // logits.shape[0]
    parts = [_split(size, count) for size, count in zip(target.shape[1:3], logits.columns(), strict=True)]
    on_device = None
    for ys, zs in itertools.product(*parts):
        y, z = resample.support(where[1][ys], logits.shape[1]), resample.support(where[2][zs], logits.shape[2])
        area = max(len(where[1][ys]) * len(where[2][zs]), (y[1] - y[0]) * (z[1] - z[0]))
        rows = min(SLAB_VALUES // (area * logits.channels), most_rows)
        read = logits.column(y, z)
        for xs in _split(len(target), math.ceil(len(target) / max(rows, 1))):
            x = resample.support(where[0][xs], logits.shape[0])
            local = [where[0][xs] - x[0], where[1][ys] - y[0], where[2][zs] - z[0]]
            slab = decide(resample.logits_at(read(*x), local, orders))
            if slab.device.type == "cpu":
                target[xs, ys, zs] = slab.numpy()
            else:
                on_device = slab.new_empty(target.shape) if on_device is None else on_device
                on_device[xs, ys, zs] = slab
        del read  # frees this column's sums before the next one's are made
    if on_device is not None:
        target[...] = on_device.cpu().numpy()
    return True


def _split(size: int, count: int) -> list[slice]:
    edges = sorted({size * index // count for index in range(count + 1)})
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


def keep_largest_component(prediction: np.ndarray, values: Sequence[int]) -> np.ndarray:
    """Turn all but the largest connected part of the voxels that hold `values` into background."""
    parts = Components(prediction, values)
    if parts.count < 2:
        return prediction
    result = prediction.copy(order="K")
    result[np.ix_(*parts.planes)] = np.where(parts.lesser(), 0, parts.of(prediction))
    return result


class KeepLargestComponentd(Transform):
    """nnU-Net's post-processing, for each of `classes` in turn. `foreground` stands for all classes together.

    Left at None, `classes` are those that the plan has saved, if any.
    """

    def __init__(self, labels: Labels, classes: Sequence[str] | str | None = None) -> None:
        known = {FOREGROUND: labels.values[1:], **labels.classes}
        names = [classes] if isinstance(classes, str) else classes or ()
        if unknown := [name for name in names if name not in known]:
            raise UserError(f"largest_component names {unknown}, but the classes are {list(known)}. Choose among them.")
        self.follows_plan = classes is None
        self.groups = [known[name] for name in names]

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        prediction = data["pred"]
        for values in self.groups:
            prediction = keep_largest_component(prediction, values)
        return {**data, "pred": prediction}

"""Slices with their masks, as a radiologist would hang them."""

import base64
import colorsys
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from nibabel import orientations

from rankwise.segmentation.data.images import Volume
from rankwise.segmentation.data.labels import IGNORED, Labels
from rankwise.segmentation.report import page
from rankwise.segmentation.transforms.grid import filling_box

SIDE_PIXELS = 288
OPACITY = 0.45
# Okabe and Ito's colours, which people with any common colour blindness can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442")
# By the RAS axis that is cut: the plane, and the directions at the picture's top and left.
PLANES = (("sagittal", "S", "A"), ("coronal", "S", "R"), ("axial", "A", "R"))
OPPOSITE = {"R": "L", "A": "P"}


def colour(number: int) -> str:
    if number < len(COLOURS):
        return COLOURS[number]
    return "#" + bytes(round(255 * part) for part in colorsys.hsv_to_rgb(number * 0.618 % 1, 0.65, 0.8)).hex()


@dataclass
class Slice:
    """Bytes in the picture's own order: rows from the top. The masks hold label indices."""

    image: np.ndarray
    truth: np.ndarray
    prediction: np.ndarray
    size_mm: tuple[float, float]  # height and width
    axis: int


def _nearest(old: int, new: int) -> np.ndarray:
    return ((np.arange(new) + 0.5) * old / new).astype(int)


def _resized(plane: np.ndarray, shape: Any) -> np.ndarray:
    return plane[np.ix_(*map(_nearest, plane.shape, shape))]


def main_axis(spacing: np.ndarray) -> int:
    """The RAS axis to cut: the plane is axial, unless the scan has thick slices in another."""
    return int(spacing.argmax()) if spacing.max() > 2 * spacing[2] else 2


def plane_of(array: np.ndarray, axis: int, index: int) -> np.ndarray:
    """Of an RAS array, hung as `PLANES` says, and no larger than a picture."""
    plane = np.moveaxis(array, axis, 0)[index].T[::-1, ::-1]
    return _resized(plane, np.minimum(plane.shape, SIDE_PIXELS))


def size_of(shape: Sequence[int], spacing: np.ndarray, axis: int) -> tuple[float, float]:
    width, height = np.delete(np.multiply(shape, spacing), axis)
    return float(height), float(width)


def fullest(axis: int, mark: Callable[..., np.ndarray], *arrays: np.ndarray) -> int | None:
    """The slice in which `mark` of these arrays holds most often, if in any."""
    others = tuple(other for other in range(3) if other != axis)
    steps = [1 if at == axis else max(size // 128, 1) for at, size in enumerate(arrays[0].shape)]
    for look in dict.fromkeys([tuple(steps), (1, 1, 1)]):  # a coarse look is enough for all but the smallest things
        window = tuple(slice(None, None, step) for step in look)
        if (counts := mark(*(array[window] for array in arrays)).sum(axis=others)).any():
            return int(counts.argmax())
    return None


def is_labelled(mask: np.ndarray) -> np.ndarray:
    return np.asarray((mask != 0) & (mask != IGNORED))


def as_grey(plane: np.ndarray, window: Sequence[float] | np.ndarray) -> np.ndarray:
    low, high = window
    return np.asarray(255 * np.clip((plane.astype(np.float32) - low) / max(high - low, 1e-8), 0, 1)).astype(np.uint8)


class Views:
    """Slices of a validated case, over the first channel as the network saw it.

    `case` has the preprocessed `image` and its `geometry`, and on the file's own grid `truth` (label indices) and
    `pred` (label values).
    """

    def __init__(self, case: Mapping[str, Any], labels: Labels) -> None:
        geometry, self.labels, self.undrawn = case["geometry"], labels, case.get("undrawn", ())
        turn = orientations.ornt_transform(*map(orientations.axcodes2ornt, (geometry["orientation"], "RAS")))
        grids = [Volume(case[key][None], np.array(geometry["affine"])) for key in ("truth", "pred")]
        box = tuple(slice(*side) for side in geometry["box"])
        arrays = [filling_box(np.asarray(case["image"][0]), geometry)]
        arrays += [grid.oriented(geometry["orientation"]).array[0][box] for grid in grids]
        self.image, self.truth, self.prediction = (orientations.apply_orientation(array, turn) for array in arrays)
        self.spacing = np.array(grids[0].oriented("RAS").spacing)
        self.axis = main_axis(self.spacing)

    def most_labelled(self) -> Slice:
        found = (fullest(self.axis, is_labelled, mask) for mask in (self.truth, self.prediction))
        return self._at(next((index for index in found if index is not None), self.truth.shape[self.axis] // 2))

    def most_wrong(self) -> Slice | None:
        """None if no voxel is wrong. Only what is scored counts: not ignored voxels, nor classes that are undrawn."""
        scored, classes = np.zeros((256, len(self.labels.classes)), bool), self.labels.classes
        for at, (name, members) in enumerate(zip(classes, self.labels.class_indices, strict=True)):
            scored[members, at] = name not in self.undrawn
        kinds = np.unique(scored, axis=0, return_inverse=True)[1].ravel().astype(np.uint8)

        def is_wrong(truth: np.ndarray, prediction: np.ndarray) -> np.ndarray:
            wrong = truth != (predicted := self.labels.to_indices(prediction))
            wrong[wrong] = (kinds[truth[wrong]] != kinds[predicted[wrong]]) & (truth[wrong] != IGNORED)
            return np.asarray(wrong)

        index = fullest(self.axis, is_wrong, self.truth, self.prediction)
        return None if index is None else self._at(index)

    def _at(self, index: int) -> Slice:
        axis, shape = self.axis, self.truth.shape
        true, predicted = (plane_of(mask, axis, index) for mask in (self.truth, self.prediction))
        plane = _resized(plane_of(self.image, axis, _nearest(self.image.shape[axis], shape[axis])[index]), true.shape)
        grey = as_grey(plane, np.percentile(plane.astype(np.float32), [0.5, 99.5]))
        return Slice(grey, true, self.labels.to_indices(predicted), size_of(shape, self.spacing, axis), axis)


def picture(grey: np.ndarray, mask: np.ndarray, size_mm: Sequence[float]) -> str:
    """Label indices over an image, as PNG in base64, with square pixels."""
    from PIL import Image

    shape = np.maximum(np.round(np.multiply(size_mm, SIDE_PIXELS / max(size_mm))), 1).astype(int)
    tints = np.array([list(bytes.fromhex(colour(max(index - 1, 0))[1:])) for index in range(256)])
    opacity = OPACITY * is_labelled(mask)[..., None]
    pixels = ((1 - opacity) * grey[..., None] + opacity * tints[mask]).astype(np.uint8)
    file = io.BytesIO()
    Image.fromarray(_resized(pixels, shape)).save(file, "PNG", compress_level=3)
    return base64.b64encode(file.getvalue()).decode()


def draw(piece: Slice) -> dict[str, str]:
    """The plane's name and directions, and the pictures of `label` and `prediction`."""
    masks = {"label": piece.truth, "prediction": piece.prediction}
    drawn = dict(zip(("plane", "top", "left"), PLANES[piece.axis], strict=True))
    return drawn | {name: picture(piece.image, mask, piece.size_mm) for name, mask in masks.items()}


def panel(encoded: str, description: str, caption: str, top: str, left: str, form: str = "png") -> page.Html:
    """A `picture` with its sides marked."""
    sides = ((top, "top"), (left, ""), (OPPOSITE[left], "right"))
    letters = (page.tag("b", letter, kind=kind) for letter, kind in sides)
    marked = page.tag("div", page.image(form, encoded, description), *letters, kind="slice")
    return page.tag("div", marked, page.tag("small", caption))


def legend(labels: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Each label value's name and colour, from a plan's `labels`. With regions, the names of those that hold it."""
    return [
        (" + ".join(name for name, members in labels["classes"].items() if value in members) or str(value), colour(at))
        for at, value in enumerate(labels["values"][1:])
    ]

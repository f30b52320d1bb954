"""One slice of a validated case, with its label and its prediction, as a radiologist would hang it."""

import base64
import colorsys
import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from nibabel import orientations

from rankwise.data.images import Volume
from rankwise.data.labels import IGNORED, Labels
from rankwise.transforms.grid import filling_box

SIDE_PIXELS = 288
OPACITY = 0.45
# Okabe and Ito's colours, which people with any common colour blindness can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442")
# By the RAS axis that is cut: the plane, and the directions at the picture's top and left.
PLANES = (("sagittal", "S", "A"), ("coronal", "S", "R"), ("axial", "A", "R"))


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


def cut(case: Mapping[str, Any], labels: Labels) -> Slice:
    """The slice with the most labelled voxels, over the first channel as the network saw it.

    `case` has the preprocessed `image` and its `geometry`, and on the file's own grid `truth` (label indices) and
    `pred` (label values). The plane is axial, unless the scan has thick slices in another.
    """
    geometry = case["geometry"]
    turn = orientations.ornt_transform(*map(orientations.axcodes2ornt, (geometry["orientation"], "RAS")))
    grids = [Volume(case[key][None], np.array(geometry["affine"])) for key in ("truth", "pred")]
    box = tuple(slice(*side) for side in geometry["box"])
    arrays = [filling_box(np.asarray(case["image"][0]), geometry)]
    arrays += [grid.oriented(geometry["orientation"]).array[0][box] for grid in grids]
    image, truth, prediction = (orientations.apply_orientation(array, turn) for array in arrays)
    spacing = np.array(grids[0].oriented("RAS").spacing)
    axis = int(spacing.argmax()) if spacing.max() > 2 * spacing[2] else 2
    others = tuple(other for other in range(3) if other != axis)
    coarse = tuple(slice(None, None, 1 if at == axis else max(size // 128, 1)) for at, size in enumerate(truth.shape))
    for mask in (truth[coarse], truth, prediction):  # a coarse look is enough for all but the smallest labels
        if (counts := ((mask != 0) & (mask != IGNORED)).sum(axis=others)).any():
            break
    index = int(counts.argmax()) if counts.any() else len(counts) // 2
    places = (_nearest(image.shape[axis], len(counts))[index], index, index)
    planes = [
        np.moveaxis(a, axis, 0)[at].T[::-1, ::-1] for a, at in zip((image, truth, prediction), places, strict=True)
    ]
    height, width = np.multiply(planes[1].shape, spacing[list(others[::-1])])
    grey, true, predicted = (_resized(plane, np.minimum(planes[1].shape, SIDE_PIXELS)) for plane in planes)
    grey = grey.astype(np.float32)
    low, high = np.percentile(grey, [0.5, 99.5])
    grey = (255 * np.clip((grey - low) / max(high - low, 1e-8), 0, 1)).astype(np.uint8)
    return Slice(grey, true, labels.to_indices(predicted), (float(height), float(width)), axis)


def draw(piece: Slice) -> dict[str, str]:
    """The plane's name and directions, and `label` and `prediction` as PNG in base64, with square pixels."""
    from PIL import Image

    shape = np.maximum(np.round(np.multiply(piece.size_mm, SIDE_PIXELS / max(piece.size_mm))), 1).astype(int)
    tints = np.array([list(bytes.fromhex(colour(max(index - 1, 0))[1:])) for index in range(256)])
    drawn = dict(zip(("plane", "top", "left"), PLANES[piece.axis], strict=True))
    for name, mask in (("label", piece.truth), ("prediction", piece.prediction)):
        opacity = OPACITY * ((mask != 0) & (mask != IGNORED))[..., None]
        pixels = ((1 - opacity) * piece.image[..., None] + opacity * tints[mask]).astype(np.uint8)
        file = io.BytesIO()
        Image.fromarray(_resized(pixels, shape)).save(file, "PNG", compress_level=3)
        drawn[name] = base64.b64encode(file.getvalue()).decode()
    return drawn


def legend(labels: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Each label value's name and colour, from a plan's `labels`. With regions, the names of those that hold it."""
    return [
        (" + ".join(name for name, members in labels["classes"].items() if value in members) or str(value), colour(at))
        for at, value in enumerate(labels["values"][1:])
    ]

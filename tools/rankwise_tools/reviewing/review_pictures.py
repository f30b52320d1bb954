"""A predicted case's three slices in which the model doubts most."""

import base64
import io
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from nibabel.affines import apply_affine
from PIL import Image
from scipy import ndimage

from rankwise.core.cache.boxed import nonzero_box
from rankwise.errors import UserError
from rankwise.segmentation.data import images
from rankwise.segmentation.data.images import Volume
from rankwise.segmentation.report import slices
from rankwise_tools.reviewing.corrections import Mask, Predicted

SIDE_PIXELS = 256
OPACITY = 0.15  # inside the outline, so that the scan's own edge shows
SOFT_TISSUE_HU = (-160, 240)
TINTS = np.array([list(bytes.fromhex(slices.colour(max(index - 1, 0))[1:])) for index in range(256)])


def _picture(grey: np.ndarray, mask: np.ndarray, size_mm: tuple[float, float]) -> str:
    """As JPEG in base64: a page has thousands."""
    size = [max(round(side * SIDE_PIXELS / max(size_mm)), 1) for side in size_mm[::-1]]
    grey = np.asarray(Image.fromarray(grey).resize(size, Image.Resampling.BILINEAR))
    mask = np.asarray(Image.fromarray(mask).resize(size, Image.Resampling.NEAREST))
    is_edge = ndimage.maximum_filter(mask, 3) != ndimage.minimum_filter(mask, 3)
    opacity = (slices.is_labelled(mask) * np.where(is_edge, 1, OPACITY))[..., None]
    file, pixels = io.BytesIO(), (1 - opacity) * grey[..., None] + opacity * TINTS[mask]
    Image.fromarray(pixels.astype(np.uint8)).save(file, "JPEG", quality=80, subsampling=0)
    return base64.b64encode(file.getvalue()).decode()


def _window(planes: list[np.ndarray], masks: list[np.ndarray], channel: str) -> Any:
    values, inside = (np.concatenate([plane.ravel() for plane in own]) for own in (planes, masks))
    typical = np.median(values[inside > 0]) if inside.any() else 0
    if channel.lower() == "ct" and values.min() < SOFT_TISSUE_HU[0] < typical < SOFT_TISSUE_HU[1]:
        return SOFT_TISSUE_HU
    return values.min(), np.percentile(values[values > values.min()], 99.5) if values.max() > values.min() else 0


def _frame(predicted: Predicted, frame: int) -> tuple[Volume, Mask]:
    """Of a cine scan, whose mask is a NIfTI file."""
    path = predicted.folder / f"{predicted.draft.case}.nii.gz"
    scan = images.read_volume(predicted.sources[0])
    masks = images.on_grid_of(scan, images.read_volume(path), (predicted.sources[0], path))
    if len(masks) != len(scan.array):
        raise UserError(f"{path} has not as many frames as its scan. Save all of them.")
    scan = replace(scan, array=np.nan_to_num(scan.array[frame : frame + 1], posinf=0, neginf=0))
    return scan, Mask(path, masks[frame].astype(np.int32), predicted.draft.labels, bool(predicted.saved))


def draw(predicted: Predicted, record: Mapping[str, Any]) -> dict[str, Any]:
    """The mask's `path` now, whether it `is_corrected`, its `legend`, and `pictures` in the order of `PLANES`."""
    frame = record.get("doubtful_frame")
    stored, mask = (predicted.channels[0], predicted.mask()) if frame is None else _frame(predicted, frame)
    if unknown := mask.labels.unknown(images.label_values(mask.array), mask.path):
        raise UserError(unknown)
    scan = stored.oriented("RAS")
    indices = Volume(mask.labels.to_indices(mask.array)[None], stored.affine).oriented("RAS").array[0]
    voxel = apply_affine(np.linalg.solve(scan.affine, stored.affine), record["doubtful_voxel"]).round().astype(int)
    voxel = voxel.clip(0, np.subtract(scan.shape, 1))
    filled = (scan.array[0] > scan.array.min()) | (indices > 0)  # blank margins are cut off
    box = [
        slice(min(start, at), max(stop, at + 1)) for (start, stop), at in zip(nonzero_box([filled]), voxel, strict=True)
    ]
    image, indices, voxel = scan.array[0][tuple(box)], indices[tuple(box)], voxel - [side.start for side in box]
    planes, masks = ([slices.plane_of(one, *at) for at in enumerate(voxel)] for one in (image, indices))
    window, spacing = _window(planes, masks, predicted.draft.channels[0]), np.array(scan.spacing)
    numbers = np.take(record["doubtful_voxel"], images.axis_order(stored.axcodes, "RAS")) + 1
    pictures = [
        _picture(slices.as_grey(planes[axis], window), masks[axis], slices.size_of(image.shape, spacing, axis))
        for axis in range(3)
    ]
    return {
        "path": str(mask.path),
        "is_corrected": mask.is_corrected,
        "legend": slices.legend(vars(mask.labels)),
        "pictures": pictures,
        "captions": [f"slice {number} of {size}" for number, size in zip(numbers, scan.shape, strict=True)],
    }

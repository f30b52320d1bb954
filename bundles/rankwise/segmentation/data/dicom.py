"""What ITK gets wrong about DICOM: it gives all slices the first one's grid and step, and all frames its scaling."""

from pathlib import Path
from typing import Any

import numpy as np

from rankwise.errors import UserError

POSITION, ORIENTATION, PIXEL_SPACING = "0020|0032", "0020|0037", "0028|0030"


def even_step(path: object, positions: Any, grids: Any) -> np.ndarray:
    """From the slices' own positions: ITK would spread them evenly over a gap, and straighten a tilted gantry."""
    if not np.allclose(grids, grids[0], atol=1e-3):
        raise UserError(f"The slices in {path} differ in direction or pixel size. Export one stack, without its scout.")
    if (places := len(np.unique(np.round(positions, 3), axis=0))) < len(positions):
        raise UserError(
            f"The slices in {path} repeat positions: {len(positions)} lie at {places}, as with copies, or several "
            "echoes, phases or time points. Keep one slice at each position."
        )
    steps = np.diff(positions, axis=0)
    step = steps.mean(axis=0)
    # Steps that are each nearly right can still add up to put a slice in another's place.
    off, drift = (np.linalg.norm(errors, axis=1).max() for errors in (steps - step, np.cumsum(steps - step, axis=0)))
    if not (off < 0.1 * np.linalg.norm(step) and drift < 0.25 * np.linalg.norm(step)):
        lengths = np.linalg.norm(steps, axis=1)
        raise UserError(
            f"The slices in {path} are unevenly spaced; some may be missing. They lie from {lengths.min():.3g} to "
            f"{lengths.max():.3g} mm apart. Export the series again."
        )
    return np.asarray(step)


def slice_step(path: Path, reader: Any) -> np.ndarray:
    """In LPS, for the series that ITK's `reader` has read."""

    def numbers(index: int, *tags: str) -> list[float]:
        texts = [reader.GetMetaData(index, tag) for tag in tags if tag == POSITION or reader.HasMetaDataKey(index, tag)]
        return [float(number) for text in texts if text.strip() for number in text.split("\\")]

    slices = range(len(reader.GetFileNames()))
    grids = [numbers(index, ORIENTATION, PIXEL_SPACING) for index in slices]
    return even_step(path, [numbers(index, POSITION) for index in slices], grids)


def mend_frames(path: Path, file: str, array: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """The (x, y, frames) values of a multi-frame file, each with its own scaling. Corrects `affine`, in LPS."""
    try:
        import pydicom
    except ImportError:
        raise UserError(f"{path} needs a reader for multi-frame DICOM: pip install pydicom") from None
    content = pydicom.dcmread(file, stop_before_pixels=True, force=True)
    frames, shared = (content.get(f"{kind}FunctionalGroupsSequence") or [] for kind in ("PerFrame", "Shared"))

    def each(group: str, name: str, default: Any) -> np.ndarray:
        items: Any = (
            next((part.get(group)[0] for part in (frame, *shared) if part.get(group)), {}) for frame in frames
        )
        return np.array([item.get(name, default) for item in items], float)

    if (positions := each("PlanePositionSequence", "ImagePositionPatient", [])).size:
        directions = each("PlaneOrientationSequence", "ImageOrientationPatient", [])
        affine[:3, 2] = even_step(path, positions, np.c_[directions, each("PixelMeasuresSequence", "PixelSpacing", [])])
        affine[:3, 3] = positions[0]
    group = "PixelValueTransformationSequence"
    if not any(group in frame for frame in frames):
        return array
    stored = pydicom.dcmread(file, force=True).pixel_array.T
    return (stored * each(group, "RescaleSlope", 1) + each(group, "RescaleIntercept", 0)).astype(np.float32)

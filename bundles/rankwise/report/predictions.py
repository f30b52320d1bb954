"""Label maps as NIfTI files that remember what they were predicted from."""

import gzip
import zlib
from pathlib import Path

import nibabel as nib
import numpy as np

from rankwise.data.headers import Header, to_nifti
from rankwise.data.images import read_volume
from rankwise.errors import UserError
from rankwise.files import atomic

SIGNATURE = "rankwise "


def write_prediction(
    path: Path, labels: np.ndarray, affine: np.ndarray, origin: str = "", header: Header | None = None
) -> None:
    """`origin` is a short digest of the model, options and input."""
    image = to_nifti(labels, affine, header)
    image.header["descrip"] = SIGNATURE + origin
    with atomic(path) as file:
        file.write(gzip.compress(image.to_bytes(), compresslevel=1, mtime=0))


def origin_of(path: Path) -> str | None:
    """The `origin` of a prediction; "" for a file that is absent or damaged; None for someone else's image."""
    try:
        note = nib.load(path).header["descrip"].item().decode(errors="replace")  # type: ignore[index]
    except PermissionError:
        return None
    except (OSError, EOFError, zlib.error, nib.filebasedimages.ImageFileError):
        return ""
    if not note.startswith(SIGNATURE.strip()):
        return None
    try:
        read_volume(path)
    except UserError:
        return ""
    return str(note.removeprefix(SIGNATURE))

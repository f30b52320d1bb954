"""Label maps as NIfTI files that remember what they were predicted from."""

import gzip
from pathlib import Path

import numpy as np

from rankwise import owned
from rankwise.errors import UserError
from rankwise.segmentation.data.headers import Header, to_nifti
from rankwise.segmentation.data.images import read_volume
from rankwise.segmentation.data.masks import SIGNATURE, stamp_of


def write_prediction(
    path: Path, labels: np.ndarray, affine: np.ndarray, origin: str = "", header: Header | None = None
) -> None:
    """`origin` is a short digest of the model, options and input."""
    image = to_nifti(labels, affine, header)
    image.header["descrip"] = SIGNATURE + origin
    owned.write(path, gzip.compress(image.to_bytes(), compresslevel=1, mtime=0))


def origin_of(path: Path) -> str | None:
    """The `origin` of a prediction; "" for one that is absent or damaged; None for someone else's file."""
    stamp = stamp_of(path)
    if stamp is None and path.exists() and not owned.receipt(path):
        return None
    try:
        read_volume(path)
    except UserError:
        return ""
    return stamp

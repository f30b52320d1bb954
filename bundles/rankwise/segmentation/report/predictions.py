"""Label maps as NIfTI files that remember what they were predicted from."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import nibabel as nib
import numpy as np

from rankwise import owned
from rankwise.errors import UserError
from rankwise.segmentation.data.headers import Header, to_nifti
from rankwise.segmentation.data.images import gzip, read_volume
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.data.masks import SIGNATURE, stamp_of

CLASSES = b"rankwise classes "  # starts a comment among the header's extensions


def write_prediction(
    path: Path,
    values: np.ndarray,
    affine: np.ndarray,
    origin: str = "",
    header: Header | None = None,
    labels: Labels | None = None,
) -> None:
    """`origin` is a short digest of the model, options and input. `labels` say what the values mean."""
    image = to_nifti(values, affine, header)
    image.header["descrip"] = SIGNATURE + origin
    if labels:
        image.header.extensions.append(
            nib.nifti1.Nifti1Extension("comment", CLASSES + json.dumps(asdict(labels)).encode())
        )
    owned.write(path, gzip.compress(image.to_bytes(), compresslevel=1, mtime=0))


def labels_of(path: Path) -> Labels | None:
    """The `labels` of a prediction. None for any other file, and where a viewer has dropped them."""
    if stamp_of(path) is not None:
        for extension in getattr(nib.load(path).header, "extensions", ()):
            if extension.get_code() == nib.nifti1.extension_codes["comment"] and extension.get_content().startswith(
                CLASSES
            ):
                with suppress(ValueError, TypeError):
                    return Labels(**json.loads(extension.get_content().removeprefix(CLASSES)))
    return None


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

"""nnU-Net's TIFF stacks and PNG pictures. They say nothing of the patient's sides, so their axes count as ITK's do.

They count where dataset.json has that `file_ending`, or names end in `_0000`. A stack needs `<case>.json` with its
`spacing`, slices first. A 2D picture is one slice of 1 x 1 x 999 mm, whose colours are channels.
"""

import re
from pathlib import Path

import numpy as np

from rankwise.errors import UserError
from rankwise.filenames import companions
from rankwise.limits import MOST_VALUES
from rankwise.reading import read_json

SUFFIX = re.compile(r"\.(tiff?|png)$", re.I)
# A picture is one slice. With nnU-Net's thickness for it, no plan pools or resamples along that axis.
PICTURE_SPACING = [999.0, 1.0, 1.0]


def _spacing(path: Path) -> list[float]:
    """In the array's order, which has the slices first."""
    file, remedy = companions(path)[-1], 'Give it {"spacing": [between slices, between rows, between columns]} in mm.'
    if file == path:
        raise UserError(f"{path} is a TIFF stack, whose spacing must be in <case>.json beside it. {remedy}")
    spacing = content.get("spacing") if isinstance(content := read_json(file), dict) else None
    if not (isinstance(spacing, list) and [isinstance(s, int | float) and s > 0 for s in spacing] == [True] * 3):
        raise UserError(f"{file} has no spacing of three positive numbers. {remedy}")
    return spacing


def _tiff(path: Path) -> np.ndarray:
    try:
        import tifffile
    except ImportError:
        raise UserError(f"{path} needs a reader for TIFF: pip install tifffile") from None
    with tifffile.TiffFile(path) as file:
        series = file.series[0]
        if series.size > MOST_VALUES:
            raise UserError(f"{path} claims a shape of {series.shape}; the limit is {MOST_VALUES:,} values. Crop it.")
        array = series.asarray() if len(file.series) == 1 else np.stack([p.asarray() for p in file.pages])
    return array[None] if array.ndim == 2 else array


def read(path: Path, header_only: bool) -> tuple[np.ndarray, np.ndarray, None]:
    """The array as (x, y, z), with colours last, and its affine."""
    if path.suffix.lower() == ".png":
        from PIL import Image

        with Image.open(path, formats=["PNG"]) as picture:
            array = np.asarray(picture)[None]
    else:
        array = _tiff(path)
    spacing = PICTURE_SPACING if len(array) == 1 and not companions(path)[1:] else _spacing(path)
    array = array.astype(np.uint8) if array.dtype == bool else array
    return array.swapaxes(0, 2), np.diag([-spacing[2], -spacing[1], spacing[0], 1.0]), None

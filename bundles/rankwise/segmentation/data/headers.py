"""The fields of a NIfTI header that say where voxels lie.

Programs choose differently among them, so only a mask that repeats them all lies on its image in every program.

NIfTI's metres and microns, and NRRD's nm, um, cm and m, become millimetres; any other unit in a NRRD file is an error.
A label with no unit may share its image's. There is a warning where sform and qform disagree by over half a voxel, or
neither is set.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.spatialimages import HeaderDataError

from rankwise.errors import UserError

Header = dict[str, Any]
FIELDS = ("qform_code", "sform_code", *(f"quatern_{n}" for n in "bcd"))
FIELDS += tuple(f"{field}_{axis}" for field in ("qoffset", "srow") for axis in "xyz")
TIME = "time"  # no field of NIfTI's; see `timed`
MILLIMETRES = {1: 1000.0, 3: 0.001}  # by the code of a unit: metres, microns
NRRD_UNITS = {  # their spellings, and their millimetres
    r"mm|millimet(er|re)s?|(pixel|voxel)s?|px|none|unknown|\?*": 1.0,
    r"[uµμ]m|microns?|micromet(er|re)s?": 1e-3,
    r"nm|nanomet(er|re)s?": 1e-6,
    r"cm|centimet(er|re)s?": 10.0,
    r"m|met(er|re)s?": 1000.0,
}


def header_of(image: Any) -> Header | None:
    """None for an image that only its affine places."""
    header = image.header
    if not isinstance(header, nib.AnalyzeHeader):
        return None
    if not isinstance(header, nib.Nifti1Header):
        # ITK ignores an Analyze file's origin and takes its axes as LPS. It reads this qform, and nibabel the sform.
        header = nib.Nifti1Header()
        header.set_qform(np.diag([*np.linalg.norm(image.affine[:3, :3], axis=0) * [-1, -1, 1], 1]), "scanner")
        header.set_sform(image.affine, "aligned")
    elif not np.allclose(header.get_best_affine(), image.affine):  # one of them was edited in memory
        header = nib.Nifti1Image(image.dataobj, image.affine, header).header
    fields = {name: header[name].tolist() for name in FIELDS}
    if len(image.shape) == 4:
        fields[TIME] = [float(header["pixdim"][4]), int(header["xyzt_units"]) // 8 * 8, float(header["toffset"])]
    return fields | {
        "pixdim": [*header["pixdim"][:4].tolist(), 1, 1, 1, 1],
        "xyzt_units": int(header["xyzt_units"]) % 8,
    }


def timed(header: Header | None) -> Header | None:
    """For an array that keeps the file's fourth axis as time: with that axis's step, unit and start."""
    if not header or TIME not in header:
        return header
    step, unit, start = header[TIME]
    pixdim = [*header["pixdim"][:4], step, 1, 1, 1]
    return header | {"pixdim": pixdim, "xyzt_units": header["xyzt_units"] + unit, "toffset": start}


def unit_mm(header: Header | None) -> float:
    """The length of the header's unit. One that is not stated is a millimetre."""
    return MILLIMETRES.get(header["xyzt_units"] % 8, 1.0) if header else 1.0


def nrrd_units_mm(path: Path) -> list[float]:
    """The length of the unit along each axis of a NRRD file's space, which ITK passes over."""
    with open(path, "rb") as file:
        header = re.split(rb"\n\r?\n", file.read(2**20), maxsplit=1)[0]
    if not (field := re.search(rb"^(space ?)?units: (.*)", header, re.M | re.I)):
        return [1.0] * 3
    # A lone byte that is no UTF-8 is Latin-1's micro sign.
    names = re.findall(r'"\s*(.*?)\s*"', field[2].decode(errors="replace").replace("\ufffd", "µ").lower())
    if not field[1]:  # these go with `spacings`, and channels or time have one too
        names = [name for name in names if not re.fullmatch(r"|m?s(ec.*)?", name)] if b"\nspacings:" in header else []
    lengths = [next((mm for unit, mm in NRRD_UNITS.items() if re.fullmatch(unit, name)), 0.0) for name in names[:3]]
    if not all(lengths):
        raise UserError(f"{path} has the units {names}. State its lengths in nm, um, mm, cm or m.")
    return [*lengths, 1.0, 1.0, 1.0][:3]


def scaled(affine: np.ndarray, factor: float | Sequence[float]) -> np.ndarray:
    """By one factor, or by one for each axis of the world."""
    return affine * np.append(np.broadcast_to(factor, 3), 1)[:, None]


def _nifti_header(header: Header, shape: tuple[int, ...]) -> nib.Nifti1Header:
    result = nib.Nifti1Header()
    result.set_data_shape(shape)
    for name in header.keys() - {TIME}:
        result[name] = header[name]
    return result


def to_nifti(array: np.ndarray, affine: Any, header: Header | None = None) -> nib.Nifti1Image:
    """Placed by `header`, or without one by `affine`, in millimetres."""
    if header:
        whole = _nifti_header(header, array.shape)
        return nib.Nifti1Image(array, whole.get_best_affine(), whole, dtype=array.dtype)
    image = nib.Nifti1Image(array, np.array(affine))
    image.set_qform(np.array(affine), "scanner")
    image.set_sform(np.array(affine), "scanner")
    image.header.set_xyzt_units("mm")
    return image


def voxels_apart(first: np.ndarray, second: np.ndarray, shape: tuple[int, ...]) -> float:
    """How far two affines put a corner of one array apart."""
    corners = np.array([[*np.multiply(corner, shape), 1] for corner in np.ndindex(2, 2, 2)]).T
    return float(np.abs(np.linalg.solve(first, second) @ corners - corners).max())


def doubt_about(header: Header | None, shape: tuple[int, ...]) -> str | None:
    """Why programs may place this file differently, as the rest of a sentence."""
    if not header or bool(header["qform_code"]) != bool(header["sform_code"]):
        return None
    if not header["sform_code"]:
        return "has neither a qform nor an sform, so its axes are taken as LAS. Set one, if sides matter."
    whole = _nifti_header(header, shape)
    try:
        apart = voxels_apart(whole.get_sform(), whole.get_qform(), shape)
    except (ValueError, HeaderDataError):
        return "has a qform that is no rotation. The sform is used. Correct its header."
    if apart <= 0.5:
        return None
    return (
        f"has a qform and an sform that disagree by up to {apart:.1f} voxels. The sform is used, but ITK and its "
        "viewers may use the qform. Correct the wrong one."
    )


def as_itk_may_place(header: Header, shape: tuple[int, ...]) -> np.ndarray:
    """The affine, in millimetres, by which ITK's viewers may show a file that there is a `doubt_about`."""
    with suppress(ValueError, HeaderDataError):
        if header["qform_code"]:
            return scaled(_nifti_header(header, shape).get_qform(), unit_mm(header))
    return scaled(np.diag([*np.multiply(header["pixdim"][1:4], [-1, -1, 1]), 1]), unit_mm(header))


def as_trained(spacing: Sequence[float], unit: float, unitless_spacing: float | None) -> float:
    """The factor on millimetres for a model that took every header's numbers as millimetres.

    `unitless_spacing` was the longest side of its usual voxel. A file's own numbers stand if they are nearer to that.
    """
    if unitless_spacing is None:
        return 1.0
    return min((1.0, 1 / unit), key=lambda factor: abs(np.log(max(spacing) * factor / unitless_spacing)))

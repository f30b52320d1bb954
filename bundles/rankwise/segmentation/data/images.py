"""Reading a volume in any supported file form, and turning it to a chosen orientation and back.

Files are read with nibabel and SimpleITK, since MONAI's readers (1.6.2, with ITK 5.4) misplace voxels. `NrrdReader`
mirrors a file in left-anterior-superior space, and `ITKReader` stretches a DICOM series over a missing slice and drops
the shear of a tilted gantry. A file that holds less than its header claims is called truncated, before any memory is
taken for it.
"""

import itertools
import math
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel import orientations

from rankwise.core.cache.boxed import nonzero_box
from rankwise.errors import UserError
from rankwise.filenames import PAIR_SUFFIX, SUFFIX, companions
from rankwise.limits import MOST_VALUES, memory_for
from rankwise.segmentation.data import headers, pictures
from rankwise.segmentation.data.headers import Header
from rankwise.wording import counted

try:
    from isal import igzip as gzip  # at least twice as fast
except ImportError:
    import gzip  # type: ignore[no-redef]

ITK_READERS = {".nrrd": "Nrrd", ".nhdr": "Nrrd", ".mha": "Meta", ".mhd": "Meta"}
DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
FROM_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
MOST_GZIP_RATIO = 1032  # deflate cannot compress further
# A slight turn about no special axis, which outweighs the rounding of a header.
TIE_BREAKER = np.eye(3) + 1e-4 * np.array([[0, -1.0, 2.7], [1.0, 0, -6.1], [-2.7, 6.1, 0]])
RESTORE = "Copy or export the file again."


@dataclass
class Volume:
    """`array` is (channels, x, y, z); `affine` takes its voxel indices to RAS millimetres. `header` is its file's.

    `unit_mm` is the length of the unit that the file's own numbers are in.
    """

    array: np.ndarray
    affine: np.ndarray
    header: Header | None = None
    unit_mm: float = 1.0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape[1:]

    @property
    def spacing(self) -> list[float]:
        """Rounded, because float32 headers of one grid differ in their last digits."""
        return [float(f"{length:.6g}") for length in np.linalg.norm(self.affine[:3, :3], axis=0)]

    @property
    def axcodes(self) -> str:
        return "".join(orientations.ornt2axcodes(_closest_axes(self.affine)))

    def oriented(self, axcodes: str) -> "Volume":
        """A view with its axes swapped and flipped to lie closest to `axcodes`. Nothing is interpolated."""
        turn = orientations.ornt_transform(_closest_axes(self.affine), orientations.axcodes2ornt(axcodes))
        array = orientations.apply_orientation(np.moveaxis(self.array, 0, -1), turn)
        return Volume(np.moveaxis(array, -1, 0), self.affine @ orientations.inv_ornt_aff(turn, self.shape))

    def in_unit_of(self, reference: "Volume") -> "Volume":
        """A file that was made from the reference's numbers alone has lost their unit."""
        if self.unit_mm != 1 or reference.unit_mm == 1:
            return self
        factor = headers.as_trained(self.spacing, 1 / reference.unit_mm, max(reference.spacing))
        return replace(self, affine=headers.scaled(self.affine, factor))

    def describe_grid(self) -> str:
        affine = (self.affine[:3].round(3) + 0).tolist()
        return f"shape {self.shape}, {self.axcodes}, spacing {self.spacing}, affine {affine}"


@dataclass(frozen=True)
class InMemory:
    """A nibabel image in the place of a path."""

    image: Any

    def __repr__(self) -> str:
        return str(self.image.get_filename() or "the nibabel image")

    def __deepcopy__(self, memo: Any) -> "InMemory":
        return self


class Image:
    """A scan. `modality` is in DICOM's words. It and `frame`, of reference, are empty where they are unknown."""

    modality = ""
    description = ""
    frame = ""

    @property
    def files(self) -> list[Path]:
        raise NotImplementedError

    @property
    def spellings(self) -> list[str]:
        """What picks this image before others that merely contain it."""
        return [self.description]

    def read(self) -> Volume:
        raise NotImplementedError

    def __fspath__(self) -> str:
        return str(self.files[0])

    def __deepcopy__(self, memo: Any) -> "Image":
        return self


@contextmanager
def reading(path: object) -> Iterator[None]:
    """Name the file in whatever a library raises over it."""
    try:
        with memory_for(path):
            yield
    except UserError:
        raise
    except PermissionError as error:
        raise UserError(f"{path} is unreadable: {error.strerror}. Correct its permissions.") from error
    except Exception as error:  # the readers answer a damaged file with a dozen kinds
        cause = " ".join(str(error).split())[-200:] or type(error).__name__
        raise UserError(f"{path} is truncated or unreadable ({cause}). {RESTORE}") from error


def _closest_axes(affine: np.ndarray) -> np.ndarray:
    """nibabel's `io_orientation`, but the same for any order in which the axes are stored, even at 45 degrees."""
    directions = TIE_BREAKER @ (affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0))
    cosines = np.abs(directions).tolist()
    world = max(itertools.permutations(range(3)), key=lambda axes: sum(cosines[w][v] for v, w in enumerate(axes)))
    return np.array([[w, -1 if directions[w, v] < 0 else 1] for v, w in enumerate(world)])


def axis_order(axcodes: str, wanted: str) -> list[int]:
    """For each axis of `wanted`, the one of `axcodes` that runs along it, in either direction."""
    have, want = (["RLAPSI".index(code) // 2 for code in codes] for codes in (axcodes, wanted))
    return [have.index(axis) for axis in want]


def to_stored_order(array: np.ndarray, axcodes: str, affine: np.ndarray) -> np.ndarray:
    """Undo `Volume.oriented` for a three-dimensional array."""
    turn = orientations.ornt_transform(orientations.axcodes2ornt(axcodes), _closest_axes(affine))
    return orientations.apply_orientation(array, turn)


def check_size(path: object, shape: Sequence[int]) -> None:
    if math.prod(shape) > MOST_VALUES:
        raise UserError(f"{path} claims a shape of {tuple(shape)}; the limit is {MOST_VALUES:,} values. Crop it.")


def _open(path: Path, files: ExitStack) -> Any:
    """Whether a file is gzipped is told by its content: browsers unpack downloads and leave the name."""
    file = files.enter_context(open(path, "rb"))  # noqa: SIM115
    return files.enter_context(gzip.GzipFile(fileobj=file)) if file.peek(2)[:2] == b"\x1f\x8b" else file


def _truncated(path: Path, shape: Sequence[int]) -> UserError:
    return UserError(f"{path} is truncated: its header claims {tuple(shape)}, more than it holds. {RESTORE}")


def _inflates_to(path: Path, size: int) -> bool:
    """Whether a gzip file holds that many bytes. Its last four usually tell, and else they are counted."""
    with open(path, "rb") as file:
        file.seek(-4, os.SEEK_END)
        if int.from_bytes(file.read(), "little") == size % 2**32:
            return True
        file.seek(0)
        with gzip.GzipFile(fileobj=file) as stream:
            while size > 0 and (block := stream.read(2**20)):
                size -= len(block)
    return size <= 0


def _read_nifti(path: Path, header_only: bool) -> tuple[np.ndarray, np.ndarray, Header | None]:
    parts = companions(path)
    paired = bool(PAIR_SUFFIX.search(path.name))
    if paired and len({PAIR_SUFFIX.findall(part.name)[0][0].lower() for part in parts}) < 2:
        raise UserError(f"{path} is one half of a .hdr/.img pair. Put the other half beside it.")
    with ExitStack() as files:
        head = _open(parts[0], files)
        body = _open(parts[-1], files) if paired else head
        start = head.read(544)
        head.seek(0)
        kind: Any
        if nib.Nifti2Header.may_contain_header(start):
            kind = nib.Nifti2Pair if paired else nib.Nifti2Image
        elif nib.Nifti1Header.may_contain_header(start):
            kind = nib.Nifti1Pair if paired else nib.Nifti1Image
        elif paired:
            kind = nib.Spm2AnalyzeImage
        else:
            raise UserError(f"{path} is not a NIfTI file, or is cut off in its header. {RESTORE}")
        holders = {"header": head, "image": body, "mat": None}
        file_map = {name: nib.FileHolder(f"{path}.mat", file) for name, file in holders.items()}
        image = kind.from_file_map(file_map, mmap=False)
        claimed = math.prod(map(int, image.shape)) * image.get_data_dtype().itemsize
        is_packed = isinstance(body, gzip.GzipFile)
        if claimed > parts[-1].stat().st_size * (MOST_GZIP_RATIO if is_packed else 1):
            raise _truncated(path, image.shape)
        if is_packed and not header_only and not _inflates_to(parts[-1], image.dataobj.offset + claimed):
            raise _truncated(path, image.shape)
        check_size(path, image.shape)
        if header_only:
            return np.broadcast_to(np.uint8(0), image.shape), image.affine, None
        array = np.asanyarray(image.dataobj)
        while body.read(2**20):  # gzip compares its checksum only at the end
            pass
    return array, image.affine, headers.header_of(image)


def _read_memory(source: InMemory, header_only: bool) -> tuple[np.ndarray, np.ndarray, Header | None]:
    if source.image.affine is None:
        raise UserError(f"{source} has no affine, so its spacing and orientation are unknown. Give it one.")
    check_size(source, source.image.shape)
    return np.asanyarray(source.image.dataobj), source.image.affine, headers.header_of(source.image)


def _bytes_held(path: Path) -> float:
    """At most how many bytes of voxels a NRRD or MetaImage file has.

    ITK takes the memory for all that a header claims, and returns wrong voxels, and no error, from a damaged stream.
    """
    with open(path, "rb") as file:
        start = file.read(2**20)
    end = re.search(rb"\n\r?\n" if start.startswith(b"NRRD") else rb"ElementDataFile.*\n", start)
    header, body = start[: end.end()] if end else start, companions(path)[-1]
    is_packed = re.search(rb"^(CompressedData\s*=\s*T|encoding:\s*gz)", header, re.M | re.I)
    is_elsewhere = body == path and path.suffix.lower() in (".mhd", ".nhdr")  # in a list of files
    is_plain = not re.search(rb"^(BinaryData\s*=\s*F|encoding:\s*(?!\s|raw|gz))", header, re.M | re.I)
    if is_elsewhere or not is_plain or b"line skip" in header:
        return math.inf
    if not is_packed:
        return body.stat().st_size
    held, stream = 0, zlib.decompressobj(zlib.MAX_WBITS | 32)  # with a zlib or a gzip header
    with open(body, "rb") as file:
        file.seek(len(header) if body == path else 0)
        while not stream.eof and (chunk := file.read(2**16)):
            held += len(stream.decompress(chunk))
        if not stream.eof:
            raise EOFError("its compressed data ends early")
        return math.inf if stream.unused_data or file.read(1) else held  # another stream may follow


def _read_itk(path: Path, header_only: bool) -> tuple[np.ndarray, np.ndarray, Header | None]:
    try:
        import SimpleITK as sitk
    except ImportError:
        raise UserError(f"{path} needs a reader for NRRD and MetaImage: pip install SimpleITK") from None
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    reader: Any = sitk.ImageFileReader()
    reader.SetImageIO(f"{ITK_READERS[path.suffix.lower()]}ImageIO")
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    shape = (*reader.GetSize()[:2], math.prod(reader.GetSize()[2:]), reader.GetNumberOfComponents())
    check_size(path, shape)
    if math.prod(shape) > MOST_GZIP_RATIO * sum(part.stat().st_size for part in companions(path)):
        raise _truncated(path, shape[:-1])
    if header_only:
        return np.broadcast_to(np.uint8(0), shape), np.eye(4), None
    value_bytes = min(sitk.Image([1, 1], reader.GetPixelID()).GetSizeOfPixelComponent(), 4)  # a long may have 4
    if math.prod(shape) * value_bytes > _bytes_held(path):
        raise _truncated(path, shape[:-1])
    image = reader.Execute()
    array, dimensions = sitk.GetArrayFromImage(image), image.GetDimension()
    array = array.transpose(*range(dimensions - 1, -1, -1), *range(dimensions, array.ndim))
    affine = np.eye(4)
    if dimensions >= 3:
        affine[:3, :3] = (np.reshape(image.GetDirection(), (dimensions, dimensions)) * image.GetSpacing())[:3, :3]
        affine[:3, 3] = image.GetOrigin()[:3]
    return array, FROM_LPS @ affine, None


def is_dicom(path: Path) -> bool:
    """Whether an image is that: a folder, or a file that says so by its name or its content."""
    if path.is_dir() or path.suffix.lower() in DICOM_SUFFIXES:
        return True
    if SUFFIX.search(path.name) or not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return file.read(132)[128:] == b"DICM"


def require_pydicom(path: object) -> None:
    if not find_spec("pydicom"):
        raise UserError(f"{path} needs a reader for DICOM: pip install pydicom")


def _read_dicom(path: Path, header_only: bool) -> tuple[np.ndarray, np.ndarray, Header | None]:
    require_pydicom(path)
    from rankwise.segmentation.dicom.index import series_at

    series = series_at(path)
    array = np.broadcast_to(np.uint8(0), series.shape) if header_only else series.read().array[0]
    return array, series.affine, None


def read_volume(path: str | Path | InMemory | Image, header_only: bool = False) -> Volume:
    """Read one file or DICOM folder. With `header_only`, only the array's shape is meaningful."""
    if isinstance(path, Image):
        return path.read()
    reader: Any = _read_memory
    if not isinstance(path, InMemory):
        path = Path(path)
        if not os.path.exists(path):
            raise UserError(f"{path} does not exist. Restore it, or take the case out of the list.")
        reader = _read_dicom if is_dicom(path) else _read_itk if path.suffix.lower() in ITK_READERS else _read_nifti
        reader = pictures.read if pictures.SUFFIX.search(path.name) else reader
    with reading(path):
        array, affine, header = reader(path, header_only)
    if array.dtype.names:  # RGB
        array = np.stack([array[name] for name in array.dtype.names], axis=-1)
    if array.ndim < 3 or array.size == 0 or sum(size > 1 for size in array.shape[3:]) > 1 or array.dtype.kind == "c":
        raise UserError(f"{path} is not a 3D volume of real numbers: it is {array.dtype} {array.shape}. Convert it.")
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise UserError(f"{path} has an affine with no inverse: {affine[:3].tolist()}. Correct its header.")
    array = np.moveaxis(array.reshape(*array.shape[:3], -1), -1, 0)
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    is_nrrd = isinstance(path, Path) and path.is_file() and ITK_READERS.get(path.suffix.lower()) == "Nrrd"
    units = headers.nrrd_units_mm(Path(str(path))) if is_nrrd else [headers.unit_mm(header)] * 3
    return Volume(array, headers.scaled(affine, units), header, units[0])


def on_grid_of(reference: Volume, other: Volume, names: Sequence[object]) -> np.ndarray:
    """`other`'s array in the axis order of `reference`, if the two cover the same voxels up to rounding."""
    turned = other.in_unit_of(reference).oriented(reference.axcodes)
    if turned.shape != reference.shape or headers.voxels_apart(reference.affine, turned.affine, turned.shape) > 0.1:
        raise UserError(
            f"{names[0]} ({reference.describe_grid()}) and {names[1]} ({other.describe_grid()}) are on different "
            "grids. Resample the second onto the first, or correct its header."
        )
    return turned.array


def read_channels(paths: str | Sequence[str], channels: Sequence[int] | None = None) -> tuple[list[Volume], int]:
    """A case's channels on one grid, as integers or float32, and how many values were not finite; they become 0."""
    paths = [paths] if isinstance(paths, str | Path) else paths
    first, *others = (read_volume(path) for path in paths)
    arrays = [first.array, *(on_grid_of(first, v, (paths[0], p)) for v, p in zip(others, paths[1:], strict=True))]
    planes = [plane for array in arrays for plane in array]
    if channels is not None:
        if len(planes) != len(channels):
            named = counted(len(channels), "is named", "are named")
            raise UserError(f"{paths[0]} has {counted(len(planes), 'channel')}, but {named}. Add the rest.")
        planes = [planes[index] for index in channels]
    unusable = 0
    for index, plane in enumerate(planes):
        if plane.dtype.kind == "f":
            planes[index] = plane = plane.astype(np.float32, copy=False)
            if not (finite := np.isfinite(plane)).all():
                unusable += plane.size - np.count_nonzero(finite)
                planes[index] = np.where(finite, plane, np.float32(0))
    return [replace(first, array=plane[None]) for plane in planes], int(unusable)


def read_label(path: str | Path) -> Volume:
    """Read a label map as integers, whatever type it is stored in."""
    volume = read_volume(path)
    array = volume.array
    if len(array) != 1:
        raise UserError(f"{path} has {len(array)} channels, but a label map has one. Merge them into one map.")
    if array.dtype.kind == "f":
        whole = np.rint(array)
        with np.errstate(invalid="ignore"):
            wrong = ~(np.abs(array - whole) < 0.02)  # scaled integers come back a little off
        if wrong.any():
            raise UserError(
                f"{path} holds values that are not whole numbers, such as {array[wrong][0]:g}. "
                "Resample labels with nearest neighbour, and check that this is not an image."
            )
        array = whole.astype(np.int32)
    return replace(volume, array=array)


def label_values(label: np.ndarray) -> list[int]:
    """The sorted distinct values, without sorting every voxel."""
    flat = label.ravel(order="K")
    return np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[0])).tolist()


def filled_box(channels: Sequence[np.ndarray], nonzero: list[list[int]]) -> list[list[int]]:
    """The box `nonzero` without the margins in which every channel has only its least value, as a masked CT has."""
    parts = [channel[tuple(slice(*side) for side in nonzero)] for channel in channels]
    least = [part.min() for part in parts]
    inner = nonzero_box([part != value for part, value in zip(parts, least, strict=True)]) if any(least) else None
    return [[first + at for at in side] for (first, _), side in zip(nonzero, inner, strict=True)] if inner else nonzero

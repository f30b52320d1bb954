"""Opening one DICOM file: whether it is one, whether it is whole, and its frames' attributes and pixels.

Values follow each slice's own rescale, the Modality LUT, or a parametric map's real-world values. `MONOCHROME1` is
inverted, except in CT, PET and SPECT, whose values have a unit.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import RawDataElement, convert_raw_data_element
from pydicom.pixels import apply_modality_lut, pixel_array
from pydicom.tag import Tag

from rankwise.errors import UserError
from rankwise.segmentation.data.images import RESTORE, reading

UNDEFINED_LENGTH = 0xFFFFFFFF
# Their values have a unit, which holds whichever end of the scale is shown as white.
MEASURED = ("CT", "PT", "NM", "RTDOSE")
# For a file without the preamble, by whether its value representations are implicit and it is little-endian.
BARE_SYNTAXES = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}
PLAIN_KINDS = ("CS", "DA", "DS", "IS", "TM", "UI")  # of values that no character set or other element affects
_tag = cache(Tag)


@contextmanager
def opened(path: Path, pixels: bool = True) -> Iterator[Dataset]:
    """pydicom parses values when they are asked for, so those must be read inside too."""
    with reading(path), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pydicom")  # about ill-formed values, as most archives have some
        dataset = pydicom.dcmread(path, stop_before_pixels=not pixels, force=True)
        if "TransferSyntaxUID" not in dataset.file_meta:
            implicit, little = dataset.original_encoding
            dataset.file_meta.TransferSyntaxUID = BARE_SYNTAXES[bool(implicit), bool(little)]
        yield dataset


def cut_element(dataset: Dataset) -> int | None:
    """The tag in whose value the file ends. pydicom returns what there is of it, without a word."""
    for tag in dataset.keys():  # noqa: SIM118  (iterating a dataset parses it)
        raw = dataset.get_item(tag, keep_deferred=True)
        if isinstance(raw, RawDataElement) and len(raw.value or b"") < raw.length < UNDEFINED_LENGTH:
            return int(tag)
    return None


def truncated(path: Path, cause: str = "it ends in the middle of a value") -> UserError:
    return UserError(f"{path} is truncated: {cause}. {RESTORE}")


def require_whole(dataset: Dataset, path: Path) -> None:
    if cut_element(dataset) is not None:
        raise truncated(path)
    if not any(f"{kind}PixelData" in dataset for kind in ("", "Float", "DoubleFloat")):
        raise truncated(path, "its pixels are missing or cut off")


@lru_cache(1024)
def _parsed(raw: RawDataElement) -> Any:
    return convert_raw_data_element(raw).value


def _value(dataset: Dataset, name: str) -> Any:
    """`dataset.get`, which is slow to find a name, and parses anew what all slices of a series share."""
    if (tag := _tag(name)) not in dataset.keys():  # noqa: SIM118
        return None
    raw = dataset.get_item(tag, keep_deferred=True)
    if isinstance(raw, RawDataElement) and 0 < raw.length < 128 and (raw.VR or dictionary_VR(tag)) in PLAIN_KINDS:
        return _parsed(raw._replace(value_tell=0))
    return dataset[tag].value


def text(dataset: Dataset, name: str) -> str:
    value = _value(dataset, name)
    if isinstance(value, pydicom.multival.MultiValue):
        return "\\".join(map(str, value))
    return "" if value is None else str(value).strip(" \0")


def item(**elements: Any) -> Dataset:
    dataset = Dataset()
    dataset.update(elements)  # type: ignore[arg-type]
    return dataset


def items(dataset: Dataset, *names: str) -> list[Dataset]:
    """The items at the end of a chain of nested sequences, any of which may be absent."""
    found = [dataset]
    for name in names:
        found = [item for parent in found for item in _value(parent, name) or ()]
    return found


def instances_in(references: list[Dataset]) -> set[str]:
    return {text(item, "ReferencedSOPInstanceUID") for item in references} - {""}


def frames_in(references: list[Dataset]) -> set[tuple[str, int]]:
    """Instances, each with a frame that counts from 0."""
    pairs = ((item, n) for item in references for n in text(item, "ReferencedFrameNumber").split("\\") if n.isdigit())
    return {(text(item, "ReferencedSOPInstanceUID"), int(number) - 1) for item, number in pairs}


class Frame:
    """One frame's attributes: its own, else those that all frames share, else the file's."""

    def __init__(self, dataset: Dataset, own: Dataset) -> None:
        self.dataset, self.own = dataset, own
        self.groups = [groups for groups in (own, *items(dataset, "SharedFunctionalGroupsSequence")) if groups]

    def get(self, group: str, name: str) -> Any:
        for holder in (*(item for groups in self.groups if group for item in items(groups, group)), self.dataset):
            if (value := _value(holder, name)) is not None and value != "":
                return value
        return None

    def numbers(self, group: str, name: str) -> tuple[float, ...]:
        value = self.get(group, name)
        return () if value is None else tuple(np.array(value, float).ravel().tolist())

    @cached_property
    def position(self) -> tuple[float, ...]:
        return self.numbers("PlanePositionSequence", "ImagePositionPatient")

    @property
    def plane(self) -> tuple[float, ...]:
        """Six direction cosines, then the distances between rows and between columns."""
        directions = self.numbers("PlaneOrientationSequence", "ImageOrientationPatient")
        return directions + self.numbers("PixelMeasuresSequence", "PixelSpacing")


def _add_groups(dataset: Dataset) -> None:
    """Reconstructed SPECT and doses place their frames in older ways, which are put here as enhanced files have it."""
    first = Frame(dataset, Dataset())
    if "TOMO" in (kind := text(dataset, "ImageType")) and "RECON" in kind:
        detectors = (Frame(one, Dataset()) for one in items(dataset, "DetectorInformationSequence"))
        first = next((one for one in detectors if one.position), first)
        numbers = dataset.get("SliceVector") or range(1, int(dataset.NumberOfFrames) + 1)
        depths = (np.ravel(numbers) - 1) * float(dataset.get("SpacingBetweenSlices") or 0)
    else:
        depths = np.array(first.numbers("", "GridFrameOffsetVector"))
        depths -= depths[:1]
    if len(first.position) != 3 or len(first.plane) < 6 or not depths.any():
        return
    directions = item(ImageOrientationPatient=list(first.plane[:6]))
    dataset.SharedFunctionalGroupsSequence = [item(PlaneOrientationSequence=[directions])]
    times = np.broadcast_to(np.ravel(dataset.get("TimeSlotVector") or 1), len(depths)).tolist()
    dataset.PerFrameFunctionalGroupsSequence = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=position)],
            FrameContentSequence=[item(TemporalPositionIndex=time)],
        )
        for position, time in zip(
            (first.position + np.outer(depths, normal_of(first.plane))).round(6).tolist(), times, strict=True
        )
    ]


def frames_of(dataset: Dataset) -> list[Frame]:
    if "NumberOfFrames" in dataset and "PerFrameFunctionalGroupsSequence" not in dataset:
        _add_groups(dataset)
    return [Frame(dataset, own) for own in items(dataset, "PerFrameFunctionalGroupsSequence") or [Dataset()]]


def normal_of(plane: tuple[float, ...]) -> np.ndarray:
    normal = np.cross(plane[:3], plane[3:6])
    return np.asarray(normal / np.linalg.norm(normal))


def placement(plane: tuple[float, ...], position: Any, step: Any) -> np.ndarray:
    """From (column, row, slice) to LPS."""
    affine = np.eye(4)
    affine[:3] = np.c_[np.multiply(plane[:3], plane[7]), np.multiply(plane[3:6], plane[6]), step, position]
    return affine


def stored_pixels(dataset: Dataset, path: Path, index: int) -> np.ndarray:
    """One frame's stored values, as (columns, rows)."""
    syntax = dataset.file_meta.TransferSyntaxUID
    if dataset.BitsAllocated == 1 and not syntax.is_encapsulated:  # such frames need not begin at a byte's edge
        size = dataset.Rows * dataset.Columns
        start, skipped = divmod(index * size, 8)
        packed = np.frombuffer(dataset.PixelData, np.uint8, (skipped + size + 7) // 8, start)
        return np.unpackbits(packed, bitorder="little")[skipped : skipped + size].reshape(dataset.Rows, -1).T
    try:
        return np.asarray(pixel_array(dataset, index=index)).T
    except (RuntimeError, NotImplementedError) as error:
        raise UserError(
            f"{path} is compressed as {syntax.name}, and cannot be decoded ({' '.join(str(error).split())[:300]}). "
            "Export it again, uncompressed."
        ) from error


def values_of(frame: Frame, stored: np.ndarray) -> np.ndarray:
    """In the modality's unit. Where there is none, so that higher values are brighter."""
    dataset, group, names = frame.dataset, "PixelValueTransformationSequence", "Rescale"
    is_map = dataset.get("SOPClassUID") == uid.ParametricMapStorage
    is_negative = dataset.get("PhotometricInterpretation") == "MONOCHROME1" and dataset.get("Modality") not in MEASURED
    if table := dataset.get("ModalityLUTSequence"):
        values = np.asarray(apply_modality_lut(stored, dataset))
        return 2 ** table[0].LUTDescriptor[2] - 1 - values if is_negative else values
    if is_map:
        group, names = "RealWorldValueMappingSequence", "RealWorldValue"
        if table := frame.numbers(group, "RealWorldValueLUTData"):
            return np.take(table, stored.astype(int) - frame.get(group, "RealWorldValueFirstValueMapped"), mode="clip")
    elif is_negative:
        stored = (-1 if dataset.PixelRepresentation else 2**dataset.BitsStored - 1) - stored.astype(np.int64)
    slope = float((frame.numbers(group, f"{names}Slope") or frame.numbers("", "DoseGridScaling") or [1])[0])
    intercept = float(frame.get(group, f"{names}Intercept") or 0)
    if slope == 1 and stored.itemsize <= 2 and intercept.is_integer() and abs(intercept) < 2**30:
        return stored.astype(np.int32) + int(intercept)
    return stored.astype(np.float64) * slope + intercept

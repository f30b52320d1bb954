"""A stack of DICOM slices, and the volume on an even grid that it gives."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydicom import Dataset

from rankwise.errors import UserError
from rankwise.segmentation.data.images import FROM_LPS, Image, Volume, check_size
from rankwise.segmentation.dicom import files, spacing
from rankwise.segmentation.dicom.files import Frame, frames_of, text
from rankwise.wording import counted

# What may tell apart several volumes in one series, each as a word and as the places where files keep it.
DIMENSIONS = {
    "echo": (("MREchoSequence", "EffectiveEchoTime"), ("", "EchoNumbers"), ("", "EchoTime")),
    "b": (("MRDiffusionSequence", "DiffusionBValue"),),
    "time": (("FrameContentSequence", "TemporalPositionIndex"), ("", "TemporalPositionIdentifier")),
    "phase": (
        ("CardiacSynchronizationSequence", "NominalPercentageOfCardiacPhase"),
        ("RespiratorySynchronizationSequence", "NominalPercentageOfRespiratoryPhase"),
    ),
    "stack": (("FrameContentSequence", "StackID"),),
    "acquisition": (("FrameContentSequence", "FrameAcquisitionNumber"), ("", "AcquisitionNumber")),
    "type": (("MRImageFrameTypeSequence", "FrameType"), ("", "ImageType")),
    "delay": (("", "TriggerTime"), ("", "FrameReferenceTime")),
    "at": (("", "AcquisitionTime"),),
}


class Slice(NamedTuple):
    path: Path
    frame: int
    instance: str
    position: tuple[float, ...]
    plane: tuple[float, ...]
    size: tuple[int, int]
    dimensions: tuple[str, ...]
    number: int
    thickness: float


@dataclass(eq=False, repr=False)
class Series(Image):
    """One stack of parallel slices, in order. `fault` is why it cannot be read, where that is known already."""

    uid: str
    study: str
    frame: str = ""
    modality: str = ""
    description: str = ""
    number: str = ""
    date: str = ""
    slices: list[Slice] = field(default_factory=list)
    fault: str = ""
    # Of the whole series, with its localizers and other stacks.
    all_instances: frozenset[str] = frozenset()

    def __repr__(self) -> str:
        words = (self.modality, self.number and f"#{self.number}", self.description and repr(self.description))
        return f"{' '.join(filter(None, words))} ({counted(len(self.slices), 'slice')})"

    @property
    def files(self) -> list[Path]:
        return list(dict.fromkeys(one.path for one in self.slices))

    @property
    def spellings(self) -> list[str]:
        return [self.description, f"#{self.number}"]

    @cached_property
    def instances(self) -> frozenset[str]:
        return frozenset(one.instance for one in self.slices)

    @cached_property
    def depths(self) -> np.ndarray:
        """Where each slice lies along the volume's third axis: at 0, 1, 2, ..., unless they are unevenly spaced."""
        if self.fault:
            raise UserError(self.fault)
        columns = zip(*((one.position, one.number, one.thickness) for one in self.slices), strict=True)
        positions, numbers, thicknesses = map(np.array, columns)
        numbers = numbers if self.files[1:] else np.arange(len(numbers))  # no frame gets lost on its own
        return spacing.depths(f"{self.files[0].parent}, series {self},", positions, numbers, thicknesses)

    @property
    def is_even(self) -> bool:
        return np.array_equal(self.depths, np.arange(len(self.slices)))

    @property
    def shape(self) -> tuple[int, int, int]:
        return (*self.slices[0].size, round(self.depths[-1]) + 1)

    @property
    def affine(self) -> np.ndarray:
        first, steps = self.slices[0], self.shape[2] - 1
        alone = files.normal_of(first.plane) * (first.thickness or 1)
        step = np.subtract(self.slices[-1].position, first.position) / steps if steps else alone
        return FROM_LPS @ files.placement(first.plane, first.position, step)

    def read(self) -> Volume:
        check_size(self.slices[0].path.parent, self.shape)
        array = np.empty((*self.shape[:2], len(self.slices)), np.int16, order="F")
        for path, parts in groupby(enumerate(self.slices), key=lambda part: part[1].path):
            with files.opened(path) as dataset, np.errstate(invalid="ignore"):
                files.require_whole(dataset, path)
                frames = frames_of(dataset)
                for z, one in parts:
                    values = files.values_of(frames[one.frame], files.stored_pixels(dataset, path, one.frame))
                    if array.dtype == np.int16 and not np.array_equal(values, values.astype(np.int16)):
                        array = array.astype(np.float32, order="F")
                    array[:, :, z] = values
        return Volume((array if self.is_even else spacing.evened(array, self.depths))[None], self.affine)


def _dimensions(frame: Frame) -> tuple[str, ...]:
    values = ((frame.get(*place) for place in places) for places in DIMENSIONS.values())
    return tuple(next((str(value) for value in found if value is not None), "") for found in values)


def series_in(dataset: Dataset, path: Path) -> Series:
    """With this file's slices alone. Localizers, mosaics, colour and whatever has no position give none."""
    names = ("SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID", "Modality", "SeriesDescription")
    series = Series(*(text(dataset, name) for name in (*names, "SeriesNumber", "StudyDate")))  # type: ignore[arg-type]
    series.all_instances = frozenset([instance := text(dataset, "SOPInstanceUID")])
    frames, kinds = frames_of(dataset), set(text(dataset, "ImageType").upper().split("\\"))
    is_plain = dataset.get("SamplesPerPixel", 1) == 1 and int(dataset.get("NumberOfFrames") or 1) == len(frames)
    for index, frame in enumerate(frames) if is_plain and not kinds & {"LOCALIZER", "MOSAIC"} else ():
        position, plane, size = frame.position, frame.plane, (dataset.get("Columns", 0), dataset.get("Rows", 0))
        if len(plane) != 8 or not any(plane[:3]) or not (position or "ORIGINAL" in kinds):
            continue
        is_square = abs(np.dot(plane[:3], plane[3:6])) < 0.5 and any(plane[3:6])
        if len(position) == 3 and np.isfinite(position + plane).all() and is_square and all(size + plane[6:]):
            hints = int(_hint(frame, "", "InstanceNumber")), _hint(frame, "PixelMeasuresSequence", "SliceThickness")
            series.slices.append(Slice(path, index, instance, position, plane, size, _dimensions(frame), *hints))
        else:
            series.fault = f"{path} has no sound position, direction or size. Export the series again."
    return series


def _hint(frame: Frame, group: str, name: str) -> float:
    """A number that a slice can do without. 0 where it is absent or no number."""
    try:
        return value if (value := abs(float(frame.get(group, name) or 0))) < 2**31 else 0.0
    except (ValueError, TypeError):
        return 0.0

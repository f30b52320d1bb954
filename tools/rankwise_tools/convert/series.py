"""DICOM images: from slices to stacks, and from a stack to a volume."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydicom import Dataset
from pydicom.pixels import apply_modality_lut

from rankwise.errors import UserError
from rankwise.segmentation.data import dicom
from rankwise.segmentation.data.images import Volume, check_size
from rankwise.wording import counted
from rankwise_tools.convert import dicom_files
from rankwise_tools.convert.dicom_files import Frame, frames_of, text
from rankwise_tools.convert.grids import FROM_LPS
from rankwise_tools.convert.model import Image

# What may tell apart several volumes in one series, each as a word and as the places where files keep it.
DIMENSIONS = {
    "echo": (("MREchoSequence", "EffectiveEchoTime"), ("", "EchoNumbers"), ("", "EchoTime")),
    "b": (("MRDiffusionSequence", "DiffusionBValue"),),
    "time": (("FrameContentSequence", "TemporalPositionIndex"), ("", "TemporalPositionIdentifier")),
    "phase": (("CardiacSynchronizationSequence", "NominalPercentageOfCardiacPhase"),),
    "stack": (("FrameContentSequence", "StackID"),),
    "acquisition": (("", "AcquisitionNumber"),),
    "type": (("MRImageFrameTypeSequence", "FrameType"), ("", "ImageType")),
}


class Slice(NamedTuple):
    path: Path
    frame: int
    instance: str
    position: tuple[float, ...]
    plane: tuple[float, ...]
    size: tuple[int, int]
    dimensions: tuple[str, ...]


@dataclass(eq=False)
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

    def __str__(self) -> str:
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

    def _affine(self) -> np.ndarray:
        first, positions = self.slices[0], np.array([one.position for one in self.slices])
        step = dicom.even_step(f"{first.path.parent}, series {self},", positions, [first.plane])
        return FROM_LPS @ dicom_files.placement(first.plane, positions[0], step)

    def read(self) -> Volume:
        if self.fault:
            raise UserError(self.fault)
        affine, shape = self._affine(), (*self.slices[0].size, len(self.slices))
        check_size(self.slices[0].path.parent, shape)
        array = np.empty(shape, np.int16, order="F")
        for path, parts in groupby(enumerate(self.slices), key=lambda part: part[1].path):
            with dicom_files.opened(path) as dataset:
                dicom_files.require_whole(dataset, path)
                frames = frames_of(dataset)
                for z, one in parts:
                    values = _rescaled(dicom_files.stored_pixels(dataset, path, one.frame), frames[one.frame])
                    with np.errstate(invalid="ignore"):
                        if array.dtype == np.int16 and not np.array_equal(values, values.astype(np.int16)):
                            array = array.astype(np.float32, order="F")
                    array[:, :, z] = values
        return Volume(array[None], affine)


def _rescaled(stored: np.ndarray, frame: Frame) -> np.ndarray:
    if frame.dataset.get("ModalityLUTSequence"):
        return np.asarray(apply_modality_lut(stored, frame.dataset))
    slope, intercept = (frame.get("PixelValueTransformationSequence", f"Rescale{n}") for n in ("Slope", "Intercept"))
    return stored.astype(np.float64) * (1.0 if slope is None else float(slope)) + float(intercept or 0)


def _dimension(frame: Frame, places: Sequence[tuple[str, str]]) -> str:
    values = (frame.get(group, name) if group else frame.dataset.get(name) for group, name in places)
    return next((str(value) for value in values if value is not None), "")


def series_in(dataset: Dataset, path: Path) -> Series:
    """With this file's slices alone. Localizers, mosaics, colour and whatever has no position give none."""
    names = ("SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID", "Modality", "SeriesDescription")
    series = Series(*(text(dataset, name) for name in (*names, "SeriesNumber", "StudyDate")))  # type: ignore[arg-type]
    series.all_instances = frozenset([instance := text(dataset, "SOPInstanceUID")])
    frames, kinds = frames_of(dataset), set(text(dataset, "ImageType").upper().split("\\"))
    is_plain = dataset.get("SamplesPerPixel", 1) == 1 and int(dataset.get("NumberOfFrames") or 1) == len(frames)
    if is_plain and not kinds & {"LOCALIZER", "MOSAIC"}:
        for index, frame in enumerate(frames):
            if len(position := frame.position) == 3 and len(plane := frame.plane) == 8 and any(plane[:3]):
                size, dimensions = (dataset.Columns, dataset.Rows), (_dimension(frame, p) for p in DIMENSIONS.values())
                series.slices.append(Slice(path, index, instance, position, plane, size, tuple(dimensions)))
    return series


def _parallel(slices: Sequence[Slice]) -> list[list[Slice]]:
    groups: list[list[Slice]] = []
    for one in slices:
        for group in groups:
            apart = max(abs(mine - theirs) for mine, theirs in zip(one.plane, group[0].plane, strict=True))
            if one.size == group[0].size and apart < 1e-3:
                group.append(one)
                break
        else:
            groups.append([one])
    return groups


def _places(slices: Sequence[Slice]) -> int:
    return len({tuple(round(value, 2) for value in one.position) for one in slices})


def _volumes(slices: list[Slice]) -> dict[str, list[Slice]]:
    """Slices that repeat positions, divided by the first dimension that leaves no repeats, each part named."""
    for index, word in enumerate(DIMENSIONS) if _places(slices) < len(slices) else ():
        parts = defaultdict(list)
        for one in slices:
            parts[f" [{word} {one.dimensions[index]}]"].append(one)
        if all(_places(part) == len(part) > _places(slices) / 2 for part in parts.values()):
            return parts
    return {"": slices}


def stacks(whole: Series) -> Iterator[Series]:
    """The volumes among all of a series' slices. Copies of a file count once, and a lone slice is no volume."""
    slices = list({(one.instance, one.frame, one.position): one for one in reversed(whole.slices)}.values())[::-1]
    groups = [group for group in _parallel(slices) if _places(group) > 1]
    for number, group in enumerate(groups, start=1):
        normal = dicom_files.normal_of(group[0].plane)
        for word, part in _volumes(group).items():
            yield Series(
                *(whole.uid, whole.study, whole.frame, whole.modality),
                description=whole.description + (f" [plane {number}]" if groups[1:] else "") + word,
                number=whole.number,
                date=whole.date,
                slices=sorted(part, key=lambda one: float(normal @ one.position)),
                fault=whole.fault,
                all_instances=whole.all_instances,
            )

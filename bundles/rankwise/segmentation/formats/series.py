"""The DICOM images that a mask was predicted from, and what a new object takes over from them.

It refers to the frame of reference and the slices of the channel that gives the grid, and a series that lacks those
UIDs fails. Segments are marked `AUTOMATIC`, and the device serial number is a digest of the model and its options.
"""

import io
import re
from dataclasses import replace
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset

import rankwise
from rankwise.errors import UserError
from rankwise.segmentation.data.headers import voxels_apart
from rankwise.segmentation.data.recipe import Channel
from rankwise.segmentation.dicom import files
from rankwise.segmentation.dicom.files import item
from rankwise.segmentation.dicom.index import series_at
from rankwise.segmentation.formats.segmentation import MAKER, Segmentation

IDENTIFIERS = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID", "SOPInstanceUID", "SOPClassUID")
# These may be empty. Anonymisers also drop them, or leave values in them that highdicom would refuse.
IDENTITY: tuple[str, ...] = ("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "ReferringPhysicianName")
IDENTITY += ("AccessionNumber", "StudyID", "StudyDate", "StudyTime")
MOST_NAME_BYTES = 64


def short_name(name: str) -> str:
    """As a DICOM long string, in which a backslash would start a second value."""
    plain = re.sub(r"[\x00-\x1f]", " ", name).replace("\\", "/")
    return plain.encode(errors="replace")[:MOST_NAME_BYTES].decode(errors="ignore")


class Plane(files.Frame):
    """A slice: a file, or with `frame`, which counts from 1, a part of one."""

    def __init__(self, image: Dataset, index: int) -> None:
        frames = image.get("PerFrameFunctionalGroupsSequence")
        super().__init__(image, frames[index] if frames else Dataset())
        self.frame = index + 1 if frames else None

    def placement(self) -> np.ndarray:
        """From (column, row, 1) to LPS millimetres."""
        return files.placement(self.plane, self.position, np.zeros(3))[:3, [0, 1, 3]]

    def reference(self) -> Dataset:
        uids = {f"Referenced{name}": self.dataset.get(name) for name in ("SOPClassUID", "SOPInstanceUID")}
        return item(**uids, **({"ReferencedFrameNumber": self.frame} if self.frame else {}))


class Series:
    """`found` has the mask on the original slices, however they are spaced, and `planes` are those."""

    def __init__(self, found: Segmentation) -> None:
        source, shape = found.source, found.mask.shape
        series = source.grid if isinstance(source, Channel) else series_at(source)
        if shape != series.shape or voxels_apart(series.affine, found.affine, shape) > 0.1:
            raise UserError(f"The slices of {source} do not lie on the grid that was read from it.")
        self.is_even = series.is_even
        self.found = found if self.is_even else replace(found, mask=found.mask[:, :, series.depths.round().astype(int)])
        images = {}
        for path in series.files:
            with files.opened(path, pixels=False) as images[path]:
                files.frames_of(images[path])
            if missing := [name for name in IDENTIFIERS if not images[path].get(name)]:
                raise UserError(f"{path} has no {missing[0]} to refer to.")
        self.images = list(images.values())
        self.planes = [Plane(images[one.path], one.frame) for one in series.slices]
        if len(series.instances) < len(images):
            raise UserError(f"The slices in {source} share a SOPInstanceUID, so they cannot be told apart.")
        self.first = self.images[0]
        self.first.decode()
        self.identity = Dataset({self.first[name].tag: self.first.pop(name) for name in IDENTITY if name in self.first})
        self.first.update(dict.fromkeys(IDENTITY, ""))  # type: ignore[arg-type]

    def sources(self) -> list[Dataset]:
        """The images with only these planes, in order. A multi-frame file may hold other phases too."""
        if self.planes[0].frame and not self.images[1:]:
            self.first.PerFrameFunctionalGroupsSequence = [plane.own for plane in self.planes]
            self.first.NumberOfFrames = len(self.planes)
        return self.images

    def renumber(self, segmentation: Dataset) -> None:
        """From the frames of `sources` to those of the file."""
        chain = "PerFrameFunctionalGroupsSequence", "DerivationImageSequence", "SourceImageSequence"
        for source in {id(one): one for one in files.items(segmentation, *chain)}.values():  # segments share them
            if "ReferencedFrameNumber" in source and not self.images[1:]:
                source.ReferencedFrameNumber = self.planes[source.ReferencedFrameNumber - 1].frame

    def new_object(self, series_number: int) -> dict[str, Any]:
        """The arguments that highdicom takes for any object."""
        is_ascii = all(f"{segment.name}{segment.codes}".isascii() for segment in self.found.segments)
        return {
            "series_instance_uid": pydicom.uid.generate_uid(None),
            "sop_instance_uid": pydicom.uid.generate_uid(None),
            "series_number": series_number,
            "instance_number": 1,
            "series_description": f"Automatic segmentation by {MAKER}",
            "manufacturer": MAKER,
            "manufacturer_model_name": MAKER,
            "software_versions": rankwise.__version__,
            "device_serial_number": self.found.model,
            "specific_character_set": None if is_ascii else "ISO_IR 192",
        }

    def to_bytes(self, dataset: Dataset) -> bytes:
        """With the patient and the study exactly as the source has them, and its character set if that will do."""
        dataset.update(self.identity)
        if not dataset.get("SpecificCharacterSet") and self.first.get("SpecificCharacterSet"):
            dataset.SpecificCharacterSet = self.first.SpecificCharacterSet
        dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
        return file.getvalue()

"""The DICOM images that a mask was predicted from, and what a new object takes over from them."""

import io
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom import Dataset

import rankwise
from rankwise.errors import UserError
from rankwise.segmentation.formats.segmentation import MAKER, Segmentation

IDENTIFIERS = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID", "SOPInstanceUID", "SOPClassUID")
# These may be empty. Anonymisers also drop them, or leave values in them that highdicom would refuse.
IDENTITY: tuple[str, ...] = ("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "ReferringPhysicianName")
IDENTITY += ("AccessionNumber", "StudyID", "StudyDate", "StudyTime")
MOST_NAME_BYTES = 64


def item(**elements: Any) -> Dataset:
    dataset = Dataset()
    dataset.update(elements)  # type: ignore[arg-type]
    return dataset


def short_name(name: str) -> str:
    """As a DICOM long string, in which a backslash would start a second value."""
    plain = re.sub(r"[\x00-\x1f]", " ", name).replace("\\", "/")
    return plain.encode(errors="replace")[:MOST_NAME_BYTES].decode(errors="ignore")


@dataclass
class Plane:
    """A slice: a file, or with `frame`, which counts from 1, a part of one."""

    image: Dataset
    frame: int | None = None

    def get(self, group: str, name: str) -> Any:
        """An attribute, which a multi-frame file has in the functional group `group`."""
        if self.frame is None:
            return self.image.get(name)
        own = self.image.PerFrameFunctionalGroupsSequence[self.frame - 1]
        parts = (own, *self.image.get("SharedFunctionalGroupsSequence", ()))
        return next((part.get(group)[0].get(name) for part in parts if part.get(group)), None)

    def placement(self) -> np.ndarray:
        """From (column, row, 1) to LPS millimetres."""
        position = self.get("PlanePositionSequence", "ImagePositionPatient")
        directions = self.get("PlaneOrientationSequence", "ImageOrientationPatient")
        spacing = self.get("PixelMeasuresSequence", "PixelSpacing")
        if not (position and directions and spacing):
            raise UserError(f"{self.image.filename} lacks a position, an orientation or a pixel spacing.")
        return np.c_[np.reshape(np.array(directions, float), (2, 3)).T * np.array(spacing, float)[::-1], list(position)]

    def reference(self) -> Dataset:
        uids = {"ReferencedSOPClassUID": self.image.SOPClassUID, "ReferencedSOPInstanceUID": self.image.SOPInstanceUID}
        return item(**uids, **({"ReferencedFrameNumber": self.frame} if self.frame else {}))


class Series:
    """`planes` are in the order of the mask's third axis."""

    def __init__(self, found: Segmentation) -> None:
        source, self.found = found.source, found
        files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(source)) if source.is_dir() else [source]
        self.images = [pydicom.dcmread(file, stop_before_pixels=True, force=True) for file in files]
        self.planes: list[Plane] = []
        for image in self.images:
            if missing := [name for name in IDENTIFIERS if not image.get(name)]:
                raise UserError(f"{image.filename!s} has no {missing[0]} to refer to.")
            frames = len(image.get("PerFrameFunctionalGroupsSequence") or ())
            self.planes += [Plane(image, frame + 1) for frame in range(frames)] or [Plane(image)]
        if len({image.SOPInstanceUID for image in self.images}) < len(self.images):
            raise UserError(f"The slices in {source} share a SOPInstanceUID, so they cannot be told apart.")
        self._sort()
        self.first = self.images[0]
        self.first.decode()
        self.identity = Dataset({self.first[name].tag: self.first.pop(name) for name in IDENTITY if name in self.first})
        self.first.update(dict.fromkeys(IDENTITY, ""))  # type: ignore[arg-type]

    def _sort(self) -> None:
        """By position alone, and only if the slices lie where the mask does."""
        to_indices, shape = np.linalg.inv(self.found.lps_affine), self.found.mask.shape
        places = np.array([to_indices[:3] @ np.r_[plane.placement(), [[0, 0, 1]]] for plane in self.planes])
        order = np.argsort(places[:, 2, 2])
        self.planes = [self.planes[index] for index in order]
        sizes = {(image.Columns, image.Rows, len(self.planes)) for image in self.images}
        is_aligned = np.allclose(places[:, :, :2], np.eye(3, 2), atol=0.02)
        if sizes != {shape} or not is_aligned or np.abs(places[order[0], :, 2]).max() > 0.1:
            raise UserError(f"The slices of {self.found.source} do not lie on the grid that was read from it.")

    def new_object(self, series_number: int) -> dict[str, Any]:
        """The arguments that highdicom takes for any object."""
        is_ascii = all(segment.name.isascii() for segment in self.found.segments)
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

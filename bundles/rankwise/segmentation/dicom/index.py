"""Reading the headers of a tree of DICOM files, and sorting the files by patient and series."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydicom import Dataset, uid

from rankwise.errors import UserError
from rankwise.filenames import companions
from rankwise.segmentation.data.images import DICOM_SUFFIXES, reading
from rankwise.segmentation.dicom import files
from rankwise.segmentation.dicom.files import text
from rankwise.segmentation.dicom.series import Series, series_in
from rankwise.segmentation.dicom.stacks import stacks

# By storage class, what reads the files that are wanted besides images.
Readers = Mapping[str, Callable[[Dataset, Path], Sequence[Any]]]
SEGMENTATIONS = (uid.SegmentationStorage, "1.2.840.10008.5.1.4.1.1.66.7")
BARE_START = re.compile(rb"[\x02\x08]\0.\0|\0\x08\0", re.S)  # the first tag of a file without the preamble
NO_VOLUME = "no DICOM volume: no grey slices that say where they lie. Export the whole scan."
PATIENT_ID, SERIES_UID = 0x00100020, 0x0020000E


@dataclass
class Header:
    """What one file holds. Of a file with a `fault`, only what was read whole is filled in."""

    path: Path
    patient: str = ""
    series: Series | None = None
    annotations: Sequence[Any] = ()
    fault: str = ""
    may_be_slice: bool = True


@dataclass
class Patient:
    name: str
    series: list[Series] = field(default_factory=list)
    annotations: list[Any] = field(default_factory=list)
    # By study, a file of each that has images but no volume.
    flat: dict[str, Path] = field(default_factory=dict)


def _patient(dataset: Dataset) -> str:
    return text(dataset, "PatientID") or text(dataset, "PatientName").strip("^") or text(dataset, "StudyInstanceUID")


def _fill(header: Header, dataset: Dataset, readers: Readers, doses: bool) -> None:
    path, cut = header.path, files.cut_element(dataset)
    kinds = text(dataset.file_meta, "MediaStorageSOPClassUID"), text(dataset, "SOPClassUID")
    kind = uid.UID(max(kinds, key=len))
    is_image = "Image Storage" in kind.name or kind == uid.ParametricMapStorage or kind.name == kind
    header.may_be_slice = (is_image and kind not in SEGMENTATIONS) or (doses and kind == uid.RTDoseStorage)
    if cut is None or cut > PATIENT_ID:
        header.patient = _patient(dataset)
    if not (header.may_be_slice or kind in readers):
        return  # a DICOMDIR, a dose, a plan, a report
    if header.may_be_slice and (cut is None or cut > SERIES_UID) and "SeriesInstanceUID" in dataset:
        header.series = Series(text(dataset, "SeriesInstanceUID"), "")
    if cut is not None:
        raise files.truncated(path)
    if kind in readers:
        header.annotations = readers[kind](dataset, path)
    elif "BitsAllocated" in dataset:
        header.series = series_in(dataset, path)
    elif kind.name != kind or "Modality" not in dataset:  # else it is a maker's own kind of file
        raise files.truncated(path, "it ends within its header")


def read_header(path: Path, readers: Readers | None = None, doses: bool = False) -> Header | None:
    """None for a file that is not DICOM, which is told by its content."""
    header, is_named = Header(path), path.suffix.lower() in DICOM_SUFFIXES
    try:
        with reading(path), open(path, "rb") as file:
            start = file.read(132)
        if len(start) < 132 and (is_named or (start and not any(start))):
            raise files.truncated(path, "it ends before its header")
        if start[128:] != b"DICM" and not BARE_START.match(start):
            if is_named:
                raise UserError(f"{path} is damaged, or no DICOM file. Export it again.")
            return None
        with files.opened(path, pixels=False) as dataset:
            _fill(header, dataset, readers or {}, doses)
    except UserError as error:
        header.fault = str(error)
    return header


def patients_in(headers: Sequence[Header], fail: Callable[[Header, str], object]) -> list[Patient]:
    """A damaged slice fails its series, if that is used. `fail` gets any other damaged file, and its likely owner."""
    series: dict[tuple[str, str], Series] = {}
    instances, in_folder, below = (defaultdict[Any, set](set) for _ in range(3))
    patients: dict[str, Patient] = {}
    for header in headers:
        if header.fault or not (header.series or header.annotations):
            continue
        patient = patients.setdefault(header.patient, Patient(header.patient))
        patient.annotations += header.annotations
        for folder in header.path.parents:
            below[folder].add(header.patient)
        if own := header.series:
            if (whole := series.setdefault(key := (header.patient, own.uid), own)) is not own:
                whole.slices += own.slices
                whole.fault = whole.fault or own.fault
            instances[key] |= own.all_instances
            in_folder[header.path.parent].add(key)
            patient.flat.setdefault(own.study, header.path)
    for header in (header for header in headers if header.fault):
        keys = {(header.patient, header.series.uid)} if header.series else in_folder[header.path.parent]
        if header.may_be_slice and len(keys) == 1 and (key := next(iter(keys))) in series:
            series[key].fault = header.fault
        else:
            near = next((below[folder] for folder in header.path.parents if folder in below), set())
            fail(header, header.patient or (next(iter(near)) if len(near) == 1 else ""))
    for key, whole in series.items():
        whole.all_instances = frozenset(instances[key])
        for stack in stacks(whole, lone=len(headers) == 1):
            patients[key[0]].series.append(stack)
            patients[key[0]].flat.pop(stack.study, None)
    return [patients[name] for name in sorted(patients)]


def series_at(path: Path) -> Series:
    """The one volume in a file, or among a folder's own files. A dose counts only where there is no scan."""

    def fail(header: Header, patient: str) -> None:
        raise UserError(header.fault)

    for doses in (False, True):
        headers = [header for file in companions(path) if (header := read_header(file, doses=doses))]
        if found := [series for patient in patients_in(headers, fail) for series in patient.series]:
            break
    if not found:
        raise UserError(f"{path} holds {NO_VOLUME}")
    if found[1:]:
        raise UserError(f"{path} holds {len(found)} DICOM series: {', '.join(map(str, found))}. Keep one in a folder.")
    return found[0]

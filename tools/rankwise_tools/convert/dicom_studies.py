"""Which series each structure set and SEG belongs to. A study with any is an examination.

Structures whose own series is missing are placed on another in the same frame of reference, with a warning, if they fit
its slices. Phases that each have a structure set are separate cases of one patient.
"""

from collections import defaultdict
from collections.abc import Sequence

from rankwise.errors import UserError
from rankwise.segmentation.data.images import Image
from rankwise.segmentation.dicom.index import Patient
from rankwise.segmentation.dicom.series import Series
from rankwise_tools.convert.model import Examination, Findings, listed
from rankwise_tools.convert.references import DicomAnnotation


def _named(annotation: DicomAnnotation, series: Sequence[Series]) -> list[Series]:
    """By the frames or slices that it is drawn on, else by those that it lists, else by the series' UID."""
    found = (
        [one for one in series if any((part.instance, part.frame) in annotation.frames for part in one.slices)]
        or [one for one in series if one.instances & annotation.drawn_on]
        or [one for one in series if one.instances & annotation.lists]
        or [one for one in series if one.uid in annotation.series]
    )
    in_frame = [one for one in found if one.frame == annotation.frame or not (one.frame and annotation.frame)]
    if found and not in_frame:
        raise UserError(
            f"{annotation.path} names the series {found[0]}, but its coordinates are in another frame of reference. "
            "Export the structures with the series that they were drawn on."
        )
    return in_frame


def _bind(patient: Patient, findings: Findings) -> list[tuple[DicomAnnotation, list[Series]]]:
    named = []
    for annotation in patient.annotations:
        try:
            named.append((annotation, _named(annotation, patient.series)))
        except UserError as error:
            findings.fail(patient.name, str(error))
    labelled_frames = {one.frame for _, series in named for one in series}
    bound = [(annotation, series) for annotation, series in named if series]
    for annotation in (annotation for annotation, series in named if not series):
        in_frame = [one for one in patient.series if one.frame == annotation.frame != ""]
        lost = f"{annotation.path} is drawn on another series, which is missing or is no volume"
        if not patient.series:
            findings.warn(patient.name, f"left out: {annotation.path} has structures, but the patient has no series.")
        elif not in_frame:
            findings.fail(
                patient.name,
                f"{lost}, and shares no frame of reference with {listed(patient.series)}. Export that series too.",
            )
        elif annotation.series and annotation.frame in labelled_frames:
            findings.warn(patient.name, f"{lost}. It is left out.")
        else:
            if annotation.series:
                findings.warn(patient.name, f"{lost}. It is placed by position, in the same frame of reference.")
            bound.append((annotation, [one for one in in_frame if one.study == annotation.study] or in_frame))
    return bound


def _reunite(patients: Sequence[Patient]) -> None:
    """Structures that were exported under another id than their series go to that series' patient."""
    owners = defaultdict(list)
    for patient in patients:
        for name in {series.uid for series in patient.series}:
            owners[name].append(patient)
    for patient in (patient for patient in patients if not patient.series):
        for annotation in list(patient.annotations):
            if len(found := [owner for name in annotation.series for owner in owners.get(name, ())]) == 1:
                patient.annotations.remove(annotation)
                found[0].annotations.append(annotation)


def add_examinations(patients: Sequence[Patient], findings: Findings) -> None:
    _reunite(patients)
    for patient in (patient for patient in patients if patient.series or patient.annotations):
        drawn = defaultdict(list)
        for annotation, series in _bind(patient, findings):
            annotation.on = list(series)
            drawn[series[0].study].append(annotation)
        dates = {series.study: series.date for series in patient.series}
        for study in sorted(dates, key=lambda study: (dates[study], study)):
            own: list[Image] = [series for series in patient.series if series.study == study]
            others: list[Image] = [series for series in patient.series if series.study != study]
            is_dated = dates[study] and list(dates.values()).count(dates[study]) == 1
            title = f"{patient.name}, study {dates[study] if is_dated else study}" if others else patient.name
            findings.examinations.append(
                Examination(f"{patient.name} {study}", title, patient.name, own, list(drawn[study]), elsewhere=others)
            )

"""DICOM RT Structure Set, for radiotherapy planning systems."""

from collections.abc import Iterator

import highdicom as hd
import numpy as np
from pydicom import Dataset, uid

import rankwise
from rankwise.segmentation.dicom.files import item
from rankwise.segmentation.formats import codes
from rankwise.segmentation.formats.contours import outlines
from rankwise.segmentation.formats.segmentation import MAKER, Segment, Segmentation
from rankwise.segmentation.formats.series import Series, short_name

SERIES_NUMBER = 901
STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"


def _contours(segment: Segment, series: Series) -> Iterator[Dataset]:
    for index, plane in enumerate(series.planes):
        for corners in outlines(segment.inside(series.found.mask[:, :, index])):
            points = np.c_[corners, np.ones(len(corners))] @ plane.placement().T
            yield item(
                ContourImageSequence=[plane.reference()],
                ContourGeometricType="CLOSED_PLANAR",
                NumberOfContourPoints=len(points),
                ContourData=points.round(6).ravel().tolist(),
            )


def _frame_of_reference(series: Series) -> Dataset:
    images = item(
        SeriesInstanceUID=series.first.SeriesInstanceUID,
        ContourImageSequence=[plane.reference() for plane in series.planes],
    )
    study = item(
        ReferencedSOPClassUID=STUDY_CLASS,
        ReferencedSOPInstanceUID=series.first.StudyInstanceUID,
        RTReferencedSeriesSequence=[images],
    )
    return item(FrameOfReferenceUID=series.first.FrameOfReferenceUID, RTReferencedStudySequence=[study])


def encode(found: Segmentation) -> bytes:
    series = Series(found)
    dataset = hd.SOPClass(
        study_instance_uid=series.first.StudyInstanceUID,
        sop_class_uid=uid.RTStructureSetStorage,
        modality="RTSTRUCT",
        transfer_syntax_uid=uid.ImplicitVRLittleEndian,  # an explicit one limits a contour to 64 KiB
        **series.new_object(SERIES_NUMBER),
    )
    dataset.copy_patient_and_study_information(series.first)
    dataset.OperatorsName = ""
    dataset.FrameOfReferenceUID = series.first.FrameOfReferenceUID
    dataset.PositionReferenceIndicator = series.first.get("PositionReferenceIndicator")
    dataset.ReferencedFrameOfReferenceSequence = [_frame_of_reference(series)]
    dataset.StructureSetLabel, dataset.StructureSetName = MAKER, dataset.SeriesDescription
    dataset.StructureSetDate, dataset.StructureSetTime = dataset.InstanceCreationDate, dataset.InstanceCreationTime
    dataset.ApprovalStatus = "UNAPPROVED"
    dataset.StructureSetROISequence, dataset.ROIContourSequence, dataset.RTROIObservationsSequence = [], [], []
    for number, segment in enumerate(found.segments, start=1):
        region = item(
            ROINumber=number,
            ROIName=short_name(segment.name),
            ReferencedFrameOfReferenceUID=dataset.FrameOfReferenceUID,
            ROIGenerationAlgorithm="AUTOMATIC",
            ROIGenerationDescription=f"{MAKER} {rankwise.__version__}",
        )
        drawing = item(ReferencedROINumber=number, ROIDisplayColor=list(segment.colour))
        if contours := list(_contours(segment, series)):  # the sequence may be absent, but not empty
            drawing.ContourSequence = contours
        dataset.StructureSetROISequence.append(region)
        dataset.ROIContourSequence.append(drawing)
        dataset.RTROIObservationsSequence.append(
            item(ObservationNumber=number, ReferencedROINumber=number, RTROIInterpretedType="", ROIInterpreter="")
        )
        dataset.RTROIObservationsSequence[-1].update(codes.as_dicom(segment.codes, codes.RTSTRUCT_TYPE))
    return series.to_bytes(dataset)

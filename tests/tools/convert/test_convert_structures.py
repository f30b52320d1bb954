"""`rankwise convert` keeps all that is drawn, and knows a structure by its codes as well as its name."""

import numpy as np
import pytest

pydicom = pytest.importorskip("pydicom")
_ = list(map(pytest.importorskip, ("highdicom", "skimage.draw", "nrrd")))

from converting import convert  # noqa: E402
from dicom_phantoms import box, item  # noqa: E402
from tools.convert.test_convert_dicom import FIRST, SECOND, Patient, edit, write_seg  # noqa: E402
from tools.convert.test_convert_files import LIVER, TUMOUR, save, save_segments, scan  # noqa: E402

KIDNEY, LEFT, RIGHT = "SCT^64033007^Kidney", "SCT^7771000^Left", "SCT^24028007^Right"


def column(depths, x=(2, 9)):
    return [box(x, (2, 9), z) for z in depths]


def label_of(*parts):
    label = np.zeros((24, 20, 12), np.uint8)
    for value, (x, z) in enumerate(parts, start=1):
        label[slice(*x), 2:9, slice(*z)] = value
    return label


def code(text, **elements):
    return [
        item(
            **dict(zip(("CodingSchemeDesignator", "CodeValue", "CodeMeaning"), text.split("^"), strict=True)),
            **elements,
        )
    ]


def kidney(side):
    return code(KIDNEY, SegmentedPropertyTypeModifierCodeSequence=code(side))


def coded_seg(patient, *segments):
    """Each segment is a name and its elements."""
    described = [item(SegmentNumber=n, SegmentLabel=name, **own) for n, (name, own) in enumerate(segments, start=1)]
    patient.label[patient.label > len(segments)] = 1
    write_seg(patient, patient.label, patient.affine, SegmentSequence=described)


def typed(sequence):
    return {"SegmentedPropertyTypeCodeSequence": sequence}


@pytest.mark.parametrize(
    ("codes", "classes"),
    [
        ([typed(kidney(RIGHT)), typed(kidney("SRT^G-A101^Left"))], ["Kidney Right", "Kidney Left"]),
        ([typed(code(KIDNEY)), typed(kidney(LEFT))], ["Kidney", "Kidney Left"]),
        ([typed(code(KIDNEY)), typed(code("SCT^367643001^Cyst"))], ["Kidney", "Kidney Cyst"]),
        (
            [{"AnatomicRegionSequence": code(KIDNEY, AnatomicRegionModifierSequence=code(s))} for s in (LEFT, RIGHT)],
            ["Kidney Left", "Kidney Right"],
        ),
    ],
)
def test_segments_of_one_name_with_different_codes(codes, classes, patient, source):
    coded_seg(patient, *(("Kidney", own) for own in codes))
    patient.assert_in(data := convert(source).succeed())
    assert data.classes == classes


def test_one_code_in_two_schemes_is_one_class(patient, source):
    coded_seg(patient, ("Kidney", typed(code(KIDNEY))), ("kidney", typed(code("SRT^T-71000^Kidney"))))
    assert convert(source).succeed().classes == ["Kidney"]


def test_sides_count_across_patients_and_formats(patient, source):
    coded_seg(patient, ("Kidney", typed(kidney(LEFT))))
    (other := Patient(source / "b", 1)).draw({"Kidney": column(range(3, 6))})
    observation = item(ReferencedROINumber=1, RTROIIdentificationCodeSequence=kidney(RIGHT))
    edit(other.structures, lambda dataset: dataset.update({"RTROIObservationsSequence": [observation]}))
    data = convert(source).succeed()
    annotated = data.description["annotated"]
    assert [annotated[data.cases[title]] for title in (FIRST, SECOND)] == [["Kidney Left"], ["Kidney Right"]]


def test_slicers_terminology(source):
    def segment(name, value, kind, side="^^"):
        tags = f"TerminologyEntry:List~SCT^123037004^Anatomical Structure~{kind}~{side}~Regions~^^~^^|"
        return {"Name": name, "LabelValue": value, "Tags": tags}

    tissue, liver = "SCT^85756007^Tissue", "SCT^10200004^Liver"
    label = np.maximum(LIVER, 2 * TUMOUR)
    save_segments(
        source / "a/x.seg.nrrd", label, [segment("Kidney", 1, KIDNEY, LEFT), segment("Kidney", 2, KIDNEY, RIGHT)]
    )
    save_segments(source / "b/x.seg.nrrd", label, [segment("Segment_1", 1, liver), segment("Segment_2", 2, tissue)])
    for case in "ab":
        save(source / case / "ct.nii.gz", scan())
    assert convert(source).succeed().classes == ["Kidney Left", "Kidney Right", "Liver", "Segment_2"]


def retype(patient, kinds):
    def change(dataset):
        for contour, kind in zip(dataset.ROIContourSequence[0].ContourSequence, kinds, strict=True):
            contour.ContourGeometricType = kind

    edit(patient.structures, change)


def test_closed_contours_of_any_type(patient, source):
    contours = column(range(3, 8))
    contours[3] = np.vstack([contours[3], contours[3][0]])
    patient.draw({"Organ": contours, "Isocentre": [[[3, 3, 7]]]}, kinds={"Isocentre": "POINT"})
    retype(patient, ["CLOSED_PLANAR", "INTERPOLATED_PLANAR", "", "OPEN_PLANAR", "CLOSED_NONPLANAR"])
    patient.assert_in(data := convert(source).succeed(), label=label_of(((2, 9), (3, 8))))
    assert "no class is made of points and open lines: Isocentre" in data.text


def test_contours_off_centre_and_beyond_the_ends(patient, source):
    organ = column([2.6, 4.3, 5.45, 5.9])
    patient.draw({"Organ": organ, "Couch": column(range(-2, 14), (20, 22)), "Rail": column(range(5), (30, 33))})
    patient.assert_in(convert(source).succeed(), label=label_of(((2, 9), (3, 7)), ((20, 22), (0, 12))))


def test_a_structure_thinner_than_a_voxel_is_kept(patient, source):
    patient.draw({"Clip": [[[4.1, 5.1, 3], [4.4, 5.1, 3], [4.4, 5.4, 3]]]})
    label = label_of()
    label[4, 5, 3] = 1
    patient.assert_in(convert(source).succeed(), label=label)


def test_a_body_outline_leaves_what_lies_in_it(patient, source):
    patient.draw({"Organ": column(range(3, 6), (4, 7)), "Body": column(range(1, 9))})
    label = 2 * label_of(((2, 9), (1, 9)))
    label[4:7, 2:9, 3:6] = 1
    patient.assert_in(convert(source).succeed(), label=label)
    assert (
        "Organ is wholly covered by Body" in convert(source, source.parent / "ordered", classes="Organ,Body").errors[0]
    )


def with_open_line(patient):
    patient.draw({"Organ": column(range(3, 6))})
    retype(patient, ["CLOSED_PLANAR", "OPEN_PLANAR", "CLOSED_PLANAR"])


def renumbered(number):
    return lambda p: edit(
        p.structures, lambda dataset: dataset.StructureSetROISequence[1].update({"ROINumber": number})
    )


def without_second_segment(kind):
    return lambda p: write_seg(
        p, p.label, p.affine, kind, SegmentSequence=[item(SegmentNumber=1, SegmentLabel="Organ")]
    )


LOSSES = {
    "open": (with_open_line, "are not all closed"),
    "halfway": (lambda p: p.draw({"Organ": column([2.5, 3.5])}), "halfway between"),
    "striped": (lambda p: p.draw({"Organ": column([2, 4, 6])}), "would be striped"),
    "outside": (lambda p: p.draw({"Organ": column([2, 3], (30, 33))}), "lie outside the image"),
    "unnamed": (renumbered(7), "structure 2, but does not name it"),
    "one number": (renumbered(1), "two structures one number"),
    "unnamed frames": (without_second_segment("BINARY"), "segments 2, but does not name them"),
    "unnamed values": (without_second_segment("LABELMAP"), "segments 2, but does not name them"),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_what_would_be_lost_is_refused(loss, patient, source):
    LOSSES[loss][0](patient)
    assert LOSSES[loss][1] in convert(source).errors[0]


def test_voxels_that_slicers_header_does_not_name(source):
    save_segments(source / "a/x.seg.nrrd", np.maximum(LIVER, 2 * TUMOUR), [{"Name": "liver", "LabelValue": 1}])
    save(source / "a/ct.nii.gz", scan())
    assert "segments 2, but does not name them" in convert(source).errors[0]


def test_a_mask_that_resampling_would_erase(source):
    save(source / "a/ct.nii.gz", scan(), np.eye(4))
    speck = np.zeros((9, 9, 9), np.uint8)
    speck[6, 6, 6] = 1
    save(source / "a/masks/clip.nii.gz", speck, np.diag([0.25, 0.25, 0.25, 1]))
    assert "lies between the image's voxels" in convert(source).errors[0]

"""Codes go from a hospital's files to dataset.json, and from there to the masks that a model writes."""

import io
import json

import numpy as np
import pytest

pydicom = pytest.importorskip("pydicom")
hd, *_ = map(pytest.importorskip, ("highdicom", "skimage.draw", "nrrd"))

from converting import convert  # noqa: E402
from rankwise import schema  # noqa: E402
from rankwise.segmentation.data.images import read_volume  # noqa: E402
from rankwise.segmentation.formats import dicom_seg, rtstruct, seg_nrrd  # noqa: E402
from rankwise.segmentation.formats.segmentation import Segment, Segmentation  # noqa: E402
from tools.convert.test_convert_dicom import Patient  # noqa: E402
from tools.convert.test_convert_structures import KIDNEY, LEFT, RIGHT, code, coded_seg, kidney, typed  # noqa: E402

ORGAN = {"category": "SCT^123037004^Anatomical Structure", "type": KIDNEY, "modifier": LEFT}
CYST = {"category": "SCT^49755003^Morphologically Altered Structure", "type": "SCT^367643001^Cyst"}
CYST |= {"region": KIDNEY, "region_modifier": RIGHT}


@pytest.mark.parametrize("module", [dicom_seg, rtstruct, seg_nrrd], ids=["SEG", "RTSTRUCT", "seg.nrrd"])
def test_codes_are_written_and_read_back(module, tmp_path):
    patient = Patient(tmp_path / "export/a")
    patient.structures.unlink()
    segments = [Segment("Niere", [1], (9, 9, 9), ORGAN), Segment("Zyste", [2], (9, 9, 9), CYST)]
    folder = patient.folder / "CT"
    content = module.encode(
        Segmentation(patient.label.astype(np.int16), read_volume(folder).affine, segments, folder, "1")
    )
    folder.with_name("drawn.seg.nrrd" if module is seg_nrrd else "drawn.dcm").write_bytes(content)
    patient.assert_in(data := convert(tmp_path / "export").succeed())
    assert data.description["codes"] == {"Niere": ORGAN, "Zyste": CYST}
    schema.validate(data.description, "datalist", data.folder)
    if module is dicom_seg:
        described = hd.seg.segread(io.BytesIO(content)).get_segment_description(1)
        assert described.segmented_property_type == pydicom.sr.codedict.codes.SCT.Kidney


def test_joined_sides_have_no_side(tmp_path):
    coded_seg(Patient(tmp_path / "export/a"), ("Kidney", typed(kidney(LEFT))), ("Kidney", typed(kidney(RIGHT))))
    (aliases := tmp_path / "aliases.json").write_text(json.dumps({"Kidneys": ["Kidney Left", "Kidney Right"]}))
    assert convert(tmp_path / "export", aliases=aliases).succeed().description["codes"] == {"Kidneys": {"type": KIDNEY}}


@pytest.mark.parametrize(
    ("names", "sequence", "classes"),
    [
        (("Kidney_L", "Niere links"), kidney(LEFT), ["Kidney_L"]),
        (("Kidney", "Niere"), code(KIDNEY), ["Kidney"]),
        (("Kidney_L", "Kidney_R"), code(KIDNEY), ["Kidney_L", "Kidney_R"]),
    ],
)
def test_two_names_are_one_class_only_by_an_exact_code(names, sequence, classes, tmp_path):
    for number, name in enumerate(names):
        coded_seg(Patient(tmp_path / "export" / str(number), number), (name, typed(sequence)))
    assert convert(tmp_path / "export").succeed().classes == classes

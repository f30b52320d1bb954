"""Where irregular series, phases and damaged studies meet structures, in reading and in writing back."""

import io
from pathlib import Path

import numpy as np
import pytest

pydicom = pytest.importorskip("pydicom")
pytest.importorskip("highdicom"), pytest.importorskip("nrrd")

import dicom_phantoms as phantoms  # noqa: E402
from converting import convert  # noqa: E402
from dicom_phantoms import box, item  # noqa: E402
from rankwise import UserError  # noqa: E402
from rankwise.segmentation.data import studies  # noqa: E402
from rankwise.segmentation.data.images import read_volume  # noqa: E402
from rankwise.segmentation.data.recipe import Recipe, Rule  # noqa: E402
from rankwise.segmentation.formats import dicom_seg, rtstruct  # noqa: E402
from rankwise.segmentation.formats.segmentation import Segment, Segmentation  # noqa: E402
from segmentation.dicom import test_reader as made  # noqa: E402
from segmentation.dicom.test_reader import AFFINE, SHAPE, VALUES, rewrite  # noqa: E402

MASK = np.zeros(SHAPE, np.uint8)
MASK[2:6, 1:5, 1:11] = 1


def ct(folder, patient="a", affine=AFFINE, **elements):
    return made.plain(folder, affine, phantoms.study(patient, **elements), modality="CT")


@pytest.mark.parametrize("has_sources", [True, False])
def test_a_seg_on_rounded_positions(has_sources, tmp_path):
    affine = phantoms.placement((0.7, 0.7, 0.625), origin=(1, 2, 3.04))
    slices = ct(tmp_path / "in/ct", affine=affine)
    rewrite(slices, ImagePositionPatient=lambda z: phantoms.decimals((affine @ [0, 0, z, 1])[:3].round(1)))
    (path := tmp_path / "in/seg.dcm").write_bytes(made.written_back(dicom_seg, tmp_path / "in/ct", MASK))
    seg = pydicom.dcmread(path)
    for frame in () if has_sources else seg.PerFrameFunctionalGroupsSequence:
        del frame.DerivationImageSequence
    seg.save_as(path)
    data = convert(tmp_path / "in").succeed()
    assert np.array_equal(data.label().get_fdata(), MASK) and "another grid" not in data.text


def test_a_seg_on_a_coarse_grid_of_its_own_leaves_no_stripes_on_uneven_slices(tmp_path):
    slices, _ = made.uneven(tmp_path / "in/ct", made.UNEVEN)
    shared = {name: slices[0].get(name) for name in phantoms.study()}
    made.plain(coarse := tmp_path / "coarse", AFFINE * [1, 1, 2, 1], shared, VALUES[:, :, :8], "CT")
    seg = pydicom.dcmread(io.BytesIO(made.written_back(dicom_seg, coarse, MASK[:, :, :8])))
    for frame in seg.PerFrameFunctionalGroupsSequence:
        del frame.DerivationImageSequence
    seg.save_as(tmp_path / "in/seg.dcm")
    assert np.flatnonzero(convert(tmp_path / "in").succeed().label().get_fdata()[3, 3]).tolist() == [*range(1, 15)]


def test_a_series_that_training_passed_over_stands_in_for_no_channel(tmp_path):
    for name in "abc":
        shared = phantoms.study(name)
        made.plain(tmp_path / "in" / name / "ct", AFFINE, shared, modality="CT")
        for kind in ("NAC", "AC")[: 1 if name == "c" else 2]:
            slices = made.plain(tmp_path / "in" / name / kind, AFFINE, shared, modality="PT", SeriesDescription=kind)
        if name != "c":
            made.draw(tmp_path / f"in/{name}.dcm", slices, AFFINE, [1, 2])
    description = convert(tmp_path / "in", series="CT,PT").succeed().description
    listing = studies.find(tmp_path / "in", Recipe.from_json(description["dicom"], "it"))
    assert [case.name for case in listing.cases] == ["a", "b"] and "unlabelled" not in description
    assert [one.case for one in listing.problems if one.is_error and "PT 'ac', but" in one.message] == ["c"]


def test_an_island_and_a_hole_that_are_each_off_centre_in_their_own_way(tmp_path):
    parts = [((0, 5), (1, 6), 0.2), ((2, 3), (3, 4), 0.02), ((6, 8), (1, 5), -0.1)]
    drawn = {"Organ": [box(x, y, z + offset) for z in (2, 3, 4) for x, y, offset in parts]}
    phantoms.write_structures(tmp_path / "in/drawn.dcm", drawn, AFFINE, ct(tmp_path / "in/ct"))
    assert convert(tmp_path / "in").succeed().label().get_fdata().sum() == 3 * (25 - 1 + 8)


def test_a_structure_set_of_open_lines_alone_is_mentioned(tmp_path):
    for name in "ab":
        drawn, slices = {f"Organ {name}": [box((0, 3), (1, 5), 2)]}, ct(tmp_path / "in" / name, name)
        phantoms.write_structures(tmp_path / f"in/{name}.dcm", drawn, AFFINE, slices, {"Organ b": "OPEN_PLANAR"})
    assert "b: no class is made of points and open lines: Organ b" in convert(tmp_path / "in").succeed().text


@pytest.mark.parametrize(("shift", "told_by"), [(0.5, "time"), (0, "number"), (0.4, "number"), (0.5, "way back")])
def test_phases_of_a_ct_that_only_times_or_numbers_tell_apart(shift, told_by, tmp_path):
    first, second, _ = made.two_phases(tmp_path, shift, None, "CT", "AcquisitionTime", ("101010", "101050"))
    if told_by != "time":
        slices = first + (second if told_by == "number" else second[::-1])
        rewrite(slices, InstanceNumber=lambda z: z + 1, AcquisitionTime=lambda z: f"1010{z + 10}")
    np.testing.assert_equal(made.volumes_in(tmp_path), [VALUES, VALUES + 1])


def test_the_slabs_of_a_cine_ct_are_no_volumes(tmp_path):
    first, second, _ = made.two_phases(tmp_path, 0)
    rewrite(first + second, AcquisitionNumber=lambda z: z // 6, InstanceNumber=0)
    with pytest.raises(UserError, match="repeat positions"):
        made.volumes_in(tmp_path)


@pytest.mark.parametrize("module", [rtstruct, dicom_seg])
def test_phases_in_one_file_each_get_their_own_structures(module, tmp_path):
    slices = made.plain(folder := tmp_path / "in/scan", AFFINE, phantoms.study())
    pixels = np.concatenate([VALUES.T, VALUES.T + 1]).astype("<i2").tobytes()
    content = made.groups(slices, np.arange(24) % 12) | {"PixelData": pixels}
    for number, own in enumerate(content["PerFrameFunctionalGroupsSequence"]):
        own.FrameContentSequence = [item(TemporalPositionIndex=number // 12 + 1)]
    made.one_file(folder, slices, pydicom.uid.EnhancedMRImageStorage, ["ImageOr"], **content)
    masks = [MASK, MASK[::-1]]
    for case, mask in zip(studies.find(folder, Recipe([Rule()])).cases, masks, strict=True):
        folder.with_name(f"{case.name}.dcm").write_bytes(made.written_back(module, case.image[0], mask))
    data = convert(tmp_path / "in").succeed()
    np.testing.assert_equal([data.label(title).get_fdata() for title in data.cases], masks)
    np.testing.assert_equal([data.image(title).get_fdata() for title in data.cases], [VALUES, VALUES + 1])


@pytest.mark.parametrize("module", [rtstruct, dicom_seg])
def test_a_codes_meaning_keeps_its_letters(module, tmp_path):
    ct(folder := tmp_path / "in/ct", SpecificCharacterSet="ISO_IR 100")
    segment = Segment("Kidney", [1], (9, 9, 9), {"type": "SCT^64033007^腎臓"})
    content = module.encode(Segmentation(MASK, read_volume(folder).affine, [segment], folder, "1"))
    folder.with_name("drawn.dcm").write_bytes(content)
    assert convert(tmp_path / "in").succeed().description["codes"]["Kidney"]["type"] == segment.codes["type"]


DAMAGES = {
    "no positions": lambda slices: rewrite(slices, ImagePositionPatient=None),
    "the last without positions": lambda slices: rewrite(slices[-3:], ImagePositionPatient=None),
    "not a number": lambda slices: rewrite(slices[3:4], ImagePositionPatient=["nan", 0, 0]),
    "one direction": lambda slices: rewrite(slices, ImageOrientationPatient=[1, 0, 0, 1, 0, 0]),
    "no spacing": lambda slices: rewrite(slices, PixelSpacing=[0, 0]),
    "no rows": lambda slices: rewrite(slices, Rows=None),
    "one slice": lambda slices: [Path(one.filename).unlink() for one in slices[1:]],
}


@pytest.mark.filterwarnings("ignore:Invalid value for VR")
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_study_without_a_sound_volume_is_named_and_fails_alone(damage, tmp_path):
    ct(tmp_path / "a")
    DAMAGES[damage](ct(tmp_path / "b", "b"))
    listing = studies.find(tmp_path, Recipe([Rule("CT")]))
    np.testing.assert_array_equal(read_volume(listing.cases[0].image[0]).array[0], VALUES)
    if listing.cases[1:]:
        with pytest.raises(UserError, match="has no sound position"):
            read_volume(listing.cases[1].image[0])
    else:
        assert [(problem.case, problem.is_error) for problem in listing.problems] == [("b", True)]

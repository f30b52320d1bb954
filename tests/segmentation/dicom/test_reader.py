"""One series gives the same voxels on the same grid by every way in, and results go back onto its own slices."""

import io
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

pydicom = pytest.importorskip("pydicom")
pytest.importorskip("highdicom"), pytest.importorskip("nrrd")

from pydicom import uid  # noqa: E402

import dicom_phantoms as phantoms  # noqa: E402
from converting import assert_holds, convert  # noqa: E402
from dicom_phantoms import TO_RAS, box, item  # noqa: E402
from rankwise import UserError  # noqa: E402
from rankwise.segmentation.data import studies  # noqa: E402
from rankwise.segmentation.data.images import read_volume  # noqa: E402
from rankwise.segmentation.data.recipe import Recipe, Rule  # noqa: E402
from rankwise.segmentation.dicom import spacing  # noqa: E402
from rankwise.segmentation.formats import dicom_seg, rtstruct  # noqa: E402
from rankwise.segmentation.formats.segmentation import Segment, Segmentation  # noqa: E402

SHAPE = (9, 7, 12)
VALUES = np.random.default_rng(0).integers(0, 1000, SHAPE)
UNEVEN = [0, 6, 12, 15, 18, 21, 24, 27, 30, 36, 42, 48]
AFFINE = phantoms.placement((1, 1.25, 3), (10, -20, 30))


def rewrite(slices, **elements):
    for z, one in enumerate(slices):
        one.update({name: value(z) if callable(value) else value for name, value in elements.items()})
        one.save_as(one.filename)


def plain(folder, affine, shared, values=VALUES, modality="MR", **elements):
    return phantoms.write_series(folder, values, affine, shared, modality, **elements)


def negative(folder, affine, shared):
    bits = {"BitsStored": 12, "HighBit": 11, "PixelRepresentation": 0, "RescaleIntercept": 0}
    return plain(folder, affine, shared, 4095 - VALUES - 1024, PhotometricInterpretation="MONOCHROME1", **bits)


def signed_negative(folder, affine, shared):
    return plain(
        folder, affine, shared, -1 - VALUES - 1024, PhotometricInterpretation="MONOCHROME1", RescaleIntercept=0
    )


def ct_shown_as_a_negative(folder, affine, shared):
    return plain(folder, affine, shared, modality="CT", PhotometricInterpretation="MONOCHROME1")


def looked_up(folder, affine, shared):
    table = item(LUTDescriptor=[1000, 1024, 16], ModalityLUTType="US")
    table.add_new("LUTData", "US", list(range(999, -1, -1)))
    return plain(folder, affine, shared, 999 - VALUES, ModalityLUTSequence=[table], PixelRepresentation=0)


def with_a_scout(folder, affine, shared):
    slices = plain(folder, affine, shared)
    marks = {"SeriesInstanceUID": slices[0].SeriesInstanceUID, "ImageType": ["DERIVED", "PRIMARY", "LOCALIZER"]}
    plain(folder, phantoms.placement(), shared, VALUES[:, :, :2], name="scout{}", **marks)
    return slices


def one_file(folder, slices, storage, without, **elements):
    whole = {e.keyword: e.value for e in slices[0] if not e.keyword.startswith(("SOP", "ImagePos", "Resc", *without))}
    shutil.rmtree(folder)
    return [phantoms.save(folder / "IM1", storage, whole | elements)]


def groups(slices, order, **more):
    shared = item(
        PlaneOrientationSequence=[item(ImageOrientationPatient=slices[0].ImageOrientationPatient)],
        PixelMeasuresSequence=[item(PixelSpacing=slices[0].PixelSpacing)],
        **more,
    )
    own = [item(PlanePositionSequence=[item(ImagePositionPatient=slices[z].ImagePositionPatient)]) for z in order]
    return {
        "SharedFunctionalGroupsSequence": [shared],
        "PerFrameFunctionalGroupsSequence": own,
        "NumberOfFrames": len(own),
    }


def shuffled_frames(folder, affine, shared):
    slices, order = plain(folder, affine, shared), np.random.default_rng(1).permutation(12)
    pixels = VALUES.T[order].astype("<i2").tobytes()
    return one_file(folder, slices, uid.EnhancedMRImageStorage, ["ImageOr"], PixelData=pixels, **groups(slices, order))


def parametric_map(folder, affine, shared):
    slices, mapping = plain(folder, affine, shared), item(RealWorldValueSlope=4.0, RealWorldValueIntercept=-2.0)
    content = groups(slices, range(12), RealWorldValueMappingSequence=[mapping])
    content |= {"FloatPixelData": ((VALUES.T + 2) / 4).astype("<f4").tobytes(), "BitsAllocated": 32}
    without = ["ImageOr", "PixelData", "PixelRep", "BitsStored", "HighBit"]
    return one_file(folder, slices, uid.ParametricMapStorage, without, **content)


def spect(folder, affine, shared):
    slices = plain(folder, affine, shared)
    start = item(**{name: slices[0].get(name) for name in ("ImagePositionPatient", "ImageOrientationPatient")})
    content = {"Modality": "NM", "ImageType": ["ORIGINAL", "PRIMARY", "RECON TOMO", "EMISSION"], "NumberOfFrames": 12}
    content["SpacingBetweenSlices"] = round(np.linalg.norm(affine[:3, 2]) * np.sign(np.linalg.det(affine)), 6)
    content |= {"DetectorInformationSequence": [start], "PixelData": VALUES.T.astype("<i2").tobytes()}
    return one_file(folder, slices, uid.NuclearMedicineImageStorage, ["ImageOr"], **content)


FORMS = [plain, negative, signed_negative, ct_shown_as_a_negative, looked_up, with_a_scout, shuffled_frames]
FORMS += [parametric_map, spect]


def written_back(module, source, mask):
    affine = read_volume(source).affine
    return module.encode(Segmentation(mask.astype(np.uint8), affine, [Segment("Organ", [1], (9, 9, 9))], source, "1"))


def as_image(volume):
    return nib.Nifti1Image(volume.array[0], volume.affine)


@pytest.mark.parametrize("seed", range(2))
def test_every_way_in_gives_the_same_voxels_and_affine(seed, tmp_path):
    random, found = np.random.default_rng(seed), {}
    for number, form in enumerate(FORMS):
        sides = random.uniform(0.5, 4, 3) * [1, 1, (-1) ** (seed + number // 2)]
        affine = phantoms.placement(sides, random.uniform(-180, 180, 3), random.uniform(-300, 300, 3))
        form(folder := tmp_path / "in" / form.__name__ / "scan", affine, phantoms.study(form.__name__))
        volume = read_volume(folder)
        assert_holds(as_image(volume), VALUES, TO_RAS @ affine)
        module = (rtstruct, dicom_seg)[seed]
        folder.with_name("drawn.dcm").write_bytes(written_back(module, folder, volume.array[0] > 500))
        found[form.__name__] = volume
    data = convert(tmp_path / "in", modality="image").succeed()
    predicted = {case.name: case for case in studies.find(tmp_path / "in", Recipe([Rule()])).cases}
    for name, volume in found.items():
        channel, image = read_volume(predicted[f"{name}_scan"].image[0]), data.image(name)
        np.testing.assert_equal([image.get_fdata(), channel.array[0]], [volume.array[0]] * 2)
        np.testing.assert_equal([image.affine, channel.affine], [volume.affine.astype(np.float32)] * 2)
        np.testing.assert_array_equal(data.label(name).get_fdata(), volume.array[0] > 500)


def places(depths, numbers=None, thickness=0.0):
    numbers = np.arange(len(depths)) if numbers is None else np.array(numbers)
    positions = np.outer(depths, [0, 0.6, 0.8])
    return spacing.depths("it", positions, numbers, np.broadcast_to(thickness, len(depths))).tolist()


@pytest.mark.parametrize("step", [0.45, 0.625, 1.25, 3.27])
def test_rounded_positions_are_even(step):
    assert places((np.arange(200) * step + 0.04).round(1)) == list(range(200))


def test_uneven_slices_lie_on_a_grid_of_the_finest_spacing():
    assert places(UNEVEN) == [depth / 3 for depth in UNEVEN]
    assert places([0, 6, 9, 12, 15, 21]) == [0, 2, 3, 4, 5, 7]
    assert places([0, 5, 10, 15, 15.5, 20.5, 25.5])[-1] == 5  # the joint of two blocks is not their spacing
    assert places([0, 6, 12, 16.5, 19.5, 22.5, 25.5], [0] * 7, [6, 6, 6, 3, 3, 3, 3])[-1] == 8


@pytest.mark.parametrize("depths", [UNEVEN, np.arange(12) * 3, (np.arange(12) * 0.625).round(1)])
@pytest.mark.parametrize("lost", [[1], [3], [5], [8], [10], [4, 5], [4, 6], [3, 5, 6]])
def test_lost_slices_are_refused(depths, lost):
    with pytest.raises(UserError, match="some may be missing"):
        places(np.delete(depths, lost), np.delete(np.arange(12), lost), 3)


@pytest.mark.parametrize("numbers", [range(7), [0] * 7], ids=["numbered anew", "not numbered"])
def test_a_lone_gap_is_a_lost_slice_whatever_the_numbers_say(numbers):
    with pytest.raises(UserError, match="some may be missing"):
        places([0, 3, 6, 12, 15, 18, 21], numbers, 3)


def uneven(folder, depths, patient="a"):
    """Its values are ten times the depth. Returns the slices, and their indices in `AFFINE`."""
    steps = np.divide(depths, 3)
    slices = plain(folder, AFFINE, phantoms.study(patient), np.broadcast_to(np.multiply(depths, 10), SHAPE), "CT")
    rewrite(slices, ImagePositionPatient=lambda z: phantoms.decimals((AFFINE @ [0, 0, steps[z], 1])[:3]))
    return slices, steps


@pytest.mark.parametrize("depths", [UNEVEN, [0, 5, 10, 15, 17, 19, 21, 23, 25, 30, 35, 40]])
def test_uneven_slices_are_resampled_with_their_contours_and_written_back(depths, tmp_path):
    slices, steps = uneven(folder := tmp_path / "in/ct", depths)
    drawn = {"Organ": [box((2, 6), (1, 5), steps[z]) for z in (1, 2, 3, 4)]}
    phantoms.write_structures(structures := tmp_path / "in/drawn.dcm", drawn, AFFINE, slices)
    data = convert(tmp_path / "in").succeed()
    image, label = data.image().get_fdata(), data.label().get_fdata()
    along = np.arange(image.shape[2]) * min(np.diff(depths))
    np.testing.assert_allclose(image, np.broadcast_to(along * 10, image.shape), atol=1e-2)
    np.testing.assert_array_equal(read_volume(folder).array[0], image)
    inside = (along > (depths[0] + depths[1]) / 2) & (along <= (depths[4] + depths[5]) / 2)
    assert label[3, 3].tolist() == inside.tolist() and label.sum() == 16 * inside.sum()
    for module in (rtstruct, dicom_seg):
        structures.write_bytes(written_back(module, folder, label))
        named = pydicom.dcmread(structures)
        parts = named.get("PerFrameFunctionalGroupsSequence") or named.ROIContourSequence
        uids = {e.value for part in parts for e in part.iterall() if e.keyword == "ReferencedSOPInstanceUID"}
        assert uids == {one.SOPInstanceUID for one in slices[1:5]}
        np.testing.assert_array_equal(convert(tmp_path / "in").succeed().label().get_fdata(), label)


def test_a_mask_file_with_a_plane_for_each_uneven_slice_follows_those(tmp_path):
    uneven(tmp_path / "in/p1/ct", UNEVEN)
    mask = np.zeros(SHAPE, np.uint8)
    mask[2:6, 1:5, 3:8] = 1
    nib.save(nib.Nifti1Image(mask, TO_RAS @ AFFINE * [1, 1, 16 / 11, 1]), tmp_path / "in/p1/liver.nii.gz")
    label = convert(tmp_path / "in").succeed().label().get_fdata()
    assert np.flatnonzero(label[3, 3]).tolist() == [5, 6, 7, 8, 9]


def two_phases(folder, shift, shared=None, modality="CT", key="AcquisitionNumber", values=(1, 2), **elements):
    shared, elements = shared or phantoms.study("a"), {"SeriesInstanceUID": uid.generate_uid(), **elements}
    later = AFFINE + np.outer(AFFINE[:, 2], [0, 0, 0, shift])
    first = plain(folder, AFFINE, shared, VALUES, modality, **elements, **{key: values[0]})
    return first, plain(folder, later, shared, VALUES + 1, modality, name="b{}", **elements, **{key: values[1]}), later


def volumes_in(folder):
    return [read_volume(case.image[0]).array[0] for case in studies.find(folder, Recipe([Rule()])).cases]


@pytest.mark.parametrize(
    ("shift", "modality", "name", "values"),
    [
        *((shift, "CT", "AcquisitionNumber", (1, 2)) for shift in (0, 0.5, 0.3, 8.5)),
        (0.5, "MR", "TemporalPositionIdentifier", (1, 2)),
        (0, "MR", "TriggerTime", (0, 300)),
        (0, "CT", "AcquisitionTime", ("101010", "101050")),
    ],
)
def test_phases_in_one_series_are_volumes_of_their_own(shift, modality, name, values, tmp_path):
    two_phases(tmp_path, shift, None, modality, name, values)
    np.testing.assert_equal(volumes_in(tmp_path), [VALUES, VALUES + 1])


@pytest.mark.parametrize(
    ("modality", "numbers"),
    [("CT", lambda z: z // 4), ("CT", lambda z: z), ("CT", lambda z: z // 4 % 2), ("MR", lambda z: z % 2)],
)
def test_table_steps_and_passes_of_mr_are_one_volume(modality, numbers, tmp_path):
    rewrite(plain(tmp_path, AFFINE, phantoms.study(), modality=modality), AcquisitionNumber=numbers)
    np.testing.assert_array_equal(read_volume(tmp_path).array[0], VALUES)


def test_a_seg_names_the_frames_of_its_own_phase(tmp_path):
    slices = plain(tmp_path / "in", AFFINE, phantoms.study())
    content = groups(slices, np.arange(24) // 2) | {"PixelData": VALUES.T.repeat(2, 0).astype("<i2").tobytes()}
    for number, own in enumerate(content["PerFrameFunctionalGroupsSequence"]):
        own.FrameContentSequence = [item(TemporalPositionIndex=number % 2 + 1)]
    one_file(tmp_path / "in", slices, uid.EnhancedMRImageStorage, ["ImageOr"], **content)
    later = studies.find(tmp_path / "in", Recipe([Rule()])).cases[1].image[0]
    seg = pydicom.dcmread(io.BytesIO(written_back(dicom_seg, later, np.broadcast_to(np.arange(12) == 4, SHAPE))))
    assert [e.value for e in seg.iterall() if e.keyword == "ReferencedFrameNumber"] == [10]


def draw(path, slices, affine, depths):
    phantoms.write_structures(path, {"Organ": [box((2, 6), (1, 5), z) for z in depths]}, affine, slices)


def test_each_phase_with_structures_is_a_case_of_one_patient(tmp_path):
    first, second, later = two_phases(tmp_path / "in/a", 0.5)
    draw(tmp_path / "in/a/first.dcm", first, AFFINE, [1, 2])
    shared = phantoms.study("b")
    for phase in (0, 50):
        slices = plain(tmp_path / f"in/b/{phase}", AFFINE, shared, VALUES + phase, "CT", SeriesDescription=f"{phase}%")
        draw(tmp_path / f"in/b/{phase}.dcm", slices, AFFINE, range(3 + phase // 50))
    data = convert(tmp_path / "in").succeed()
    assert [data.label(title).get_fdata().sum() / 16 for title in data.cases] == [2, 3, 4]
    assert [data.image(title).get_fdata().max() - VALUES.max() for title in data.cases] == [0, 0, 50]
    assert list(data.description["patients"].values()) == ["patient_00001", "patient_00002", "patient_00002"]
    (undrawn,) = Path(data.folder, "imagesTs").glob("*.nii.gz")
    np.testing.assert_array_equal(read_volume(undrawn).array[0], VALUES + 1)
    draw(tmp_path / "in/a/second.dcm", second, later, [7])
    data = convert(tmp_path / "in").succeed()
    assert sorted(data.label(title).get_fdata().sum() / 16 for title in data.cases) == [1, 2, 3, 4]
    assert not list(Path(data.folder, "imagesTs").glob("*.nii.gz"))


def test_sequences_of_mr_are_no_phases(tmp_path):
    shared = phantoms.study()
    for name in ("T1 tra", "T2 tra"):
        slices = plain(tmp_path / "in" / name, AFFINE, shared, SeriesDescription=name)
        draw(tmp_path / f"in/{name}.dcm", slices, AFFINE, [1, 2])
    assert "the labelled series is ambiguous" in convert(tmp_path / "in").errors[0]


@pytest.mark.slow
@pytest.mark.parametrize("first", ["monai", "rankwise_tools.convert.conversion"])
def test_a_folder_called_dl_does_no_harm(first, tmp_path):
    (tmp_path / "dl").mkdir()
    for one in plain(tmp_path / "scan", AFFINE, phantoms.study()):
        one.compress(uid.RLELossless)
        one.save_as(one.filename)
    script = f"import {first}; from rankwise.segmentation.data.images import read_volume as read; v = read('scan'); "
    script += "import rankwise.segmentation.formats.dicom_seg, gdcm, dl; print(v.array.sum())"
    assert int(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)) == VALUES.sum()

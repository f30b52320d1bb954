"""Reading files: every form, damaged ones, and other people's."""

import gzip
import shutil
import sys
import tracemalloc
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

import forms
from rankwise import filenames
from rankwise.core.cache.boxed import nonzero_box
from rankwise.errors import UserError
from rankwise.limits import MOST_CLASSES, MOST_VALUES
from rankwise.segmentation.data import images
from rankwise.segmentation.data.listing import Case
from rankwise.segmentation.data.survey import measure
from rankwise_tools.data.phantoms import save

AFFINE = np.array([[0.8, 0, 0, -5], [0, 1.1, 0, 7], [0, 0, 2.5, 11], [0, 0, 0, 1]])
ARRAY = np.random.default_rng(0).integers(0, 900, (7, 9, 11)).astype(np.int16) * (np.arange(11) > 0).astype(np.int16)
NIBABEL_DATA = Path(nib.__file__).parent / "tests" / "data"


@pytest.mark.parametrize("form", forms.FILES)
def test_each_form_gives_the_same_voxels_in_the_same_places(form, tmp_path):
    path = forms.FILES[form](tmp_path / "скан #1", ARRAY, AFFINE, 1)
    volume, not_finite = read_image(str(path))
    assert not_finite == ((ARRAY == 0).sum() if form.startswith("nan") else 0)
    np.testing.assert_array_equal(volume.oriented("RAS").array, ARRAY[None])
    expected = forms.tilted(AFFINE) if form == "oblique" else AFFINE
    np.testing.assert_allclose(volume.oriented("RAS").affine, expected, atol=1e-4)
    assert filenames.stem(path) == "скан #1"
    assert images.read_volume(path, header_only=True).array.size == ARRAY.size


@pytest.mark.parametrize("form", forms.FILES)
@pytest.mark.parametrize("share", [0, 0.1, 0.7, 0.99])
def test_a_truncated_file_is_named(form, share, tmp_path):
    path = forms.FILES[form](tmp_path / "scan", ARRAY, AFFINE)
    body = max(filenames.companions(path), key=lambda part: part.stat().st_size)
    body.write_bytes(body.read_bytes()[: int(share * body.stat().st_size)])
    with pytest.raises(UserError, match=r"scan\..*again"):
        images.read_volume(path)


@pytest.mark.parametrize("form", ["nii.gz", "nrrd", "mha"])
def test_a_changed_byte_in_a_compressed_file_is_noticed(form, tmp_path):
    path = forms.FILES[form](tmp_path / "scan", ARRAY, AFFINE)
    content = bytearray(path.read_bytes())
    content[-300] ^= 0x55
    path.write_bytes(content)
    with pytest.raises(UserError, match="unreadable"):
        images.read_volume(path)


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_header_is_read_or_refused_but_never_crashes(tmp_path):
    sound, random, refused = nib.Nifti1Image(ARRAY, AFFINE).to_bytes(), np.random.default_rng(0), 0
    for _ in range(300):
        content = np.frombuffer(sound, np.uint8).copy()
        content[random.integers(0, 352, 4)] = random.integers(0, 256, 4)
        (tmp_path / "scan.nii").write_bytes(content)
        try:
            assert read_image(str(tmp_path / "scan.nii"))[0].oriented("RAS").array.ndim == 4
        except UserError as error:
            refused += "scan.nii" in str(error)
    assert refused > 30


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_header_that_claims_more_than_the_file_holds_is_refused_before_any_memory_is_taken(pack, tmp_path):
    header = nib.Nifti1Header()
    header.set_data_shape((1000, 1000, 1000))
    (tmp_path / "scan.nii.gz").write_bytes(pack(header.binaryblock + bytes(5000)))
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=r"claims \(1000, 1000, 1000\)"):
            images.read_volume(tmp_path / "scan.nii.gz")
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("kind", "depth"), [(np.int16, 1750), (np.uint8, 3500)])
@pytest.mark.parametrize("end", [-1000, None])
def test_a_cut_gzip_file_that_could_hold_its_claim_is_called_truncated(kind, depth, end, tmp_path, monkeypatch):
    header = nib.Nifti1Header()
    header.set_data_shape((1000, 1000, depth))
    header.set_data_dtype(kind)
    (tmp_path / "scan.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(4_000_000), 0)[:end])
    monkeypatch.setattr(nib.arrayproxy.ArrayProxy, "__array__", lambda *arguments: np.ones(2**60, np.uint8))
    with pytest.raises(UserError, match=r"scan\.nii\.gz is truncated"):
        images.read_volume(tmp_path / "scan.nii.gz")


@pytest.mark.parametrize(("encoding", "pack"), [("raw", bytes), ("gzip", lambda content: gzip.compress(content, 0))])
def test_so_is_a_cut_nrrd_file(encoding, pack, tmp_path, monkeypatch):
    sitk = pytest.importorskip("SimpleITK")
    header = f"NRRD0004\ntype: short\ndimension: 3\nsizes: 1000 1000 1750\nendian: little\nencoding: {encoding}\n\n"
    (tmp_path / "scan.nrrd").write_bytes(header.encode() + pack(bytes(4_000_000)))
    monkeypatch.setattr(sitk.ImageFileReader, "Execute", lambda reader: np.ones(2**60, np.uint8))
    with pytest.raises(UserError, match=r"scan\.nrrd is truncated"):
        images.read_volume(tmp_path / "scan.nrrd")


def test_a_file_of_several_gzip_streams_is_whole(tmp_path):
    content = nib.Nifti1Image(ARRAY, AFFINE).to_bytes()
    (tmp_path / "scan.nii.gz").write_bytes(gzip.compress(content[:900]) + gzip.compress(content[900:]))
    np.testing.assert_array_equal(images.read_volume(tmp_path / "scan.nii.gz").array[0], ARRAY)


@pytest.mark.parametrize(("shape", "fits"), [((512, 512, 1500, 4), True), ((2048, 2048, 513), False)])
def test_the_limit_on_a_volume(shape, fits, tmp_path):
    header = nib.Nifti1Header()
    header.set_data_shape(shape)
    header.set_data_dtype(np.uint8)
    with open(tmp_path / "scan.nii", "wb") as file:
        file.write(header.binaryblock)
        file.truncate(352 + np.prod(shape))  # sparse
    if fits:
        assert images.read_volume(tmp_path / "scan.nii", header_only=True).shape == shape[:3]
    else:
        with pytest.raises(UserError, match=f"the limit is {MOST_VALUES:,}"):
            images.read_volume(tmp_path / "scan.nii")


def read_image(*arguments):
    parts, not_finite = images.read_channels(*arguments)
    return images.Volume(np.concatenate([part.array for part in parts]), parts[0].affine), not_finite


def case_of(folder, label, label_affine=AFFINE):
    save(folder / "image.nii", ARRAY, AFFINE)
    save(folder / "label.nii", label, label_affine)
    return Case("case", [str(folder / "image.nii")], str(folder / "label.nii"))


def test_headers_may_differ_by_rounding_and_axis_order(tmp_path):
    label = (ARRAY > 500).astype(np.uint8)
    exact = measure(case_of(tmp_path, label))
    assert (
        measure(case_of(tmp_path, *forms.turned(label, AFFINE + 1e-4 * np.eye(4)[:, :3] @ np.ones((3, 4)), "SLP")))
        == exact
    )


@pytest.mark.parametrize(
    ("shape", "affine", "shown"),
    [
        ((7, 9, 10), AFFINE, "(7, 9, 10)"),
        ((7, 9, 11), AFFINE + np.eye(4, k=3), "-4.0"),
        ((7, 9, 11), np.eye(4), "[1.0, 1.0, 1.0]"),
        ((7, 9, 11), forms.LPS @ AFFINE, "LPS"),
    ],
)
def test_different_grids_are_an_error_that_shows_both(shape, affine, shown, tmp_path):
    with pytest.raises(UserError, match="different grids") as error:
        measure(case_of(tmp_path, np.zeros(shape, np.uint8), affine))
    first, second = str(error.value).split("label.nii")
    assert "(7, 9, 11), RAS, spacing [0.8, 1.1, 2.5]" in first
    assert shown in second


@pytest.mark.parametrize(
    ("label", "message"),
    [
        (ARRAY / 900, "not whole numbers"),
        (np.where(ARRAY > 0, 1, np.nan), "not whole numbers, such as nan"),
        (ARRAY, f"the limit is {MOST_CLASSES} classes"),
        (np.zeros((*ARRAY.shape, 2), np.uint8), "2 channels"),
        (ARRAY[0], "not a 3D volume"),
    ],
)
def test_what_is_no_label_map_is_refused(label, message, tmp_path):
    with pytest.raises(UserError, match=message):
        measure(case_of(tmp_path, label))


def test_half_a_pair_is_named(tmp_path):
    path = forms.FILES["pair"](tmp_path / "scan", ARRAY, AFFINE)
    path.with_suffix(".img").unlink()
    with pytest.raises(UserError, match="other half"):
        images.read_volume(path)


def test_a_missing_reader_prints_its_install_command(tmp_path, monkeypatch):
    (tmp_path / "scan.nrrd").write_text("NRRD0004")
    monkeypatch.setitem(sys.modules, "SimpleITK", None)
    with pytest.raises(UserError, match="pip install SimpleITK"):
        images.read_volume(tmp_path / "scan.nrrd")


@pytest.mark.parametrize("form", ["nii.gz", "nrrd", "mha"])
def test_channels_in_one_file(form, tmp_path):
    path = forms.FILES[form](tmp_path / "scan", np.stack([ARRAY, -ARRAY], -1), AFFINE)
    np.testing.assert_array_equal(read_image(str(path), [1, 0])[0].array, [-ARRAY, ARRAY])


@pytest.mark.parametrize(("space", "signs"), [("RAS", [1, 1, 1]), ("LAS", [-1, 1, 1]), ("LPS", [-1, -1, 1])])
def test_an_nrrd_in_any_anatomical_space(space, signs, tmp_path):
    pytest.importorskip("SimpleITK")
    columns = [",".join(map(str, column)) for column in (np.diag(signs) @ AFFINE[:3]).T]
    header = f"NRRD0004\ntype: short\ndimension: 3\nspace: {space}\nsizes: 7 9 11\nendian: little\nencoding: raw\n"
    header += "space directions: ({}) ({}) ({})\nspace origin: ({})\n\n".format(*columns)
    (tmp_path / "scan.NRRD").write_bytes(header.encode() + ARRAY.tobytes("F"))
    volume = images.read_volume(tmp_path / "scan.NRRD")
    np.testing.assert_allclose(volume.affine, AFFINE, atol=1e-6)
    np.testing.assert_array_equal(volume.array[0], ARRAY)


GANTRY_TILT = AFFINE + 0.6 * np.outer([0, 1, 0, 0], [0, 0, 1, 0])


@pytest.mark.parametrize("affine", [AFFINE, forms.tilted(AFFINE), GANTRY_TILT, AFFINE @ np.diag([1, 1, -1, 1])])
def test_a_dicom_series_has_each_voxel_in_its_place(affine, tmp_path):
    pytest.importorskip("SimpleITK")
    volume = images.read_volume(forms.write_dicom(tmp_path, ARRAY - 500, affine))
    found = images.on_grid_of(images.Volume(ARRAY[None], affine), volume, ("written", "read"))
    np.testing.assert_array_equal(found[0], ARRAY - 500)
    assert images.read_volume(tmp_path, header_only=True).shape == ARRAY.shape


def test_a_dicom_series_with_a_gap_or_a_neighbour_is_refused(tmp_path):
    pytest.importorskip("SimpleITK")
    with pytest.raises(UserError, match="unevenly spaced"):
        images.read_volume(forms.write_dicom(tmp_path, ARRAY, AFFINE, leave_out=[4]))
    with pytest.raises(UserError, match="2 DICOM series"):
        images.read_volume(forms.write_dicom(tmp_path, ARRAY, AFFINE, series="1.2.826.0.1.3680043.8.498.2"))


def edit_slices(folder, edit):
    """`edit` gets each slice with its index along z."""
    pydicom = pytest.importorskip("pydicom")
    slices = sorted(map(pydicom.dcmread, folder.iterdir()), key=lambda part: float(part.ImagePositionPatient[2]))
    for z, part in enumerate(slices):
        edit(z, part)
        part.save_as(part.filename)
    return folder


@pytest.mark.parametrize("storage", ["2", "4", "128"], ids=["CT", "MR", "PET"])
def test_each_slice_has_its_own_slope(storage, tmp_path):
    def edit(z, part):
        part.SOPClassUID = part.file_meta.MediaStorageSOPClassUID = f"1.2.840.10008.5.1.4.1.1.{storage}"
        part.RescaleSlope, part.RescaleIntercept = slopes[z], -z

    slopes = [1, 0.25, 100, *[0.5] * 8]
    volume = images.read_volume(edit_slices(forms.write_dicom(tmp_path, ARRAY - 1024, AFFINE), edit))
    np.testing.assert_array_equal(volume.array[0], ARRAY * slopes - np.arange(11))


@pytest.mark.real_data
@pytest.mark.parametrize("series", ["PET", "CT", "MR_T1"])
def test_real_series_equal_their_references(series, real_data):
    patient = real_data / "sarcoma_dicom" / "STS_002"
    reference = images.read_volume(next(patient.glob(f"nifti/{series}_image*")))
    found = images.on_grid_of(reference, images.read_volume(patient / series / "image"), "ab")
    np.testing.assert_allclose(found, reference.array, rtol=1e-5)


@pytest.mark.parametrize(
    ("tag", "value", "message"),
    [
        ("ImagePositionPatient", [5, -7, 11], "repeat positions: 11 lie at 10"),
        ("PixelSpacing", [2, 2], "some may be missing"),
        ("ImageOrientationPatient", [0, 1, 0, 0, 0, -1], "some may be missing"),
    ],
)
def test_a_slice_that_does_not_belong_is_refused(tag, value, message, tmp_path):
    edit_slices(forms.write_dicom(tmp_path, ARRAY, AFFINE), lambda z, part: z == 4 and setattr(part, tag, value))
    with pytest.raises(UserError, match=message):
        images.read_volume(tmp_path)


def write_frames(path, heights, slopes=None):
    """`ARRAY` as an enhanced CT file, with a slope of 2 for all frames unless each has its own."""
    pydicom = pytest.importorskip("pydicom")

    def item(**values):
        result = pydicom.Dataset()
        result.update(values)
        return [result]

    (file,) = item(SOPClassUID=pydicom.uid.EnhancedCTImageStorage, Modality="CT", SeriesInstanceUID="1.2.3")
    file.set_pixel_data(ARRAY.T.astype(np.uint16), "MONOCHROME2", 16)
    file.SharedFunctionalGroupsSequence = item(
        PixelMeasuresSequence=item(PixelSpacing=[1.1, 0.8], SliceThickness=2.5),
        PlaneOrientationSequence=item(ImageOrientationPatient=[-1, 0, 0, 0, -1, 0]),
    )
    frames = [item(PlanePositionSequence=item(ImagePositionPatient=[5, -7, float(z)]))[0] for z in heights]
    for part, slope in zip(frames if slopes else file.SharedFunctionalGroupsSequence, slopes or [2], strict=True):
        part.PixelValueTransformationSequence = item(RescaleSlope=slope, RescaleIntercept=-3, RescaleType="HU")
    file.PerFrameFunctionalGroupsSequence = frames
    file.save_as(path, enforce_file_format=True)
    return path


@pytest.mark.parametrize("slopes", [None, [1, 0.25, 100, *[0.5] * 8]])
@pytest.mark.parametrize("step", [2.5, -2.5])
def test_each_frame_has_its_own_slope_and_place(slopes, step, tmp_path):
    path = write_frames(tmp_path / "frames.dcm", 11 + step * np.arange(11), slopes)
    for volume in map(images.read_volume, (path, tmp_path)):
        found = images.on_grid_of(images.Volume(ARRAY[None], AFFINE * [1, 1, step / 2.5, 1]), volume, "ab")
        np.testing.assert_array_equal(found[0], ARRAY * (slopes or 2) - 3)
        np.testing.assert_allclose(volume.affine[:, :3], AFFINE[:, :3], atol=1e-5)


@pytest.mark.parametrize(("last", "message"), [(0, "repeat positions"), (12, "unevenly spaced")])
def test_frames_that_are_no_stack_are_refused(last, message, tmp_path):
    with pytest.raises(UserError, match=message):
        images.read_volume(write_frames(tmp_path / "frames.dcm", [*range(10), last]))


def assert_reads_as_nibabel_does(path):
    theirs, (ours, _) = nib.load(path), read_image(str(path))
    expected = np.nan_to_num(theirs.get_fdata()).reshape(*theirs.shape[:3], -1)
    np.testing.assert_allclose(np.moveaxis(ours.array, 0, -1), expected, rtol=1e-6)
    np.testing.assert_array_equal(ours.affine, theirs.affine)
    assert measure(Case("case", [str(path)])).shape == list(nib.as_closest_canonical(theirs).shape[:3])


@pytest.mark.parametrize("name", ["example4d.nii.gz", "functional.nii", "reoriented_anat_moved.nii", "standard.nii.gz"])
def test_nibabels_own_files(name):
    if not (NIBABEL_DATA / name).exists():
        pytest.skip("this nibabel comes without its test data")
    assert_reads_as_nibabel_does(NIBABEL_DATA / name)


@pytest.mark.parametrize("name", ["row_major.dconn.nii", "analyze.hdr", "nifti2.hdr", "tiny.mnc", "test.mgz"])
def test_nibabels_files_that_are_no_volumes_of_ours_are_named(name):
    with pytest.raises(UserError, match=name):
        images.read_volume(NIBABEL_DATA / name)


def test_pydicoms_own_series(tmp_path):
    pytest.importorskip("SimpleITK")
    pydicom = pytest.importorskip("pydicom")
    files = Path(pydicom.__file__).parent / "data" / "test_files"
    slices = [pydicom.dcmread(path) for path in (files / "dicomdirtests/98892001/CT5N").iterdir()]
    volume = images.read_volume(files / "dicomdirtests/98892001/CT5N")
    assert volume.shape == (16, 16, 5)
    for part in slices:
        index = np.linalg.solve(forms.LPS @ volume.affine, [*map(float, part.ImagePositionPatient), 1])
        np.testing.assert_allclose(index, [0, 0, round(index[2]), 1], atol=1e-3)
        np.testing.assert_array_equal(volume.array[0, ..., round(index[2])].T, part.pixel_array + part.RescaleIntercept)
    shutil.copy(files / "rtdose.dcm", tmp_path)  # many frames in one file
    assert images.read_volume(tmp_path).shape == images.read_volume(tmp_path / "rtdose.dcm").shape == (10, 10, 15)


@pytest.mark.real_data
def test_the_public_awkward_files(real_data):
    paths = [*(real_data / "nifti").iterdir(), *(real_data / "prostate_labels").iterdir()]
    assert len(paths) == 10
    for path in paths:
        assert_reads_as_nibabel_does(path)


@pytest.mark.parametrize("seed", range(30))
def test_the_box_is_the_same_in_any_memory_layout(seed):
    random = np.random.default_rng(seed)
    array = np.zeros((2, *random.choice([1, 3, 70, 90], 3)), np.float32)
    array[0] = -0.0
    array = np.flip(array.transpose(0, *(1 + random.permutation(3))), 1 + np.flatnonzero(random.integers(2, size=3)))
    assert nonzero_box(array) == [[0, size] for size in array.shape[1:]]
    places = random.integers(array.shape, size=(3, 4))
    array[tuple(places.T)] = -1
    assert nonzero_box(array) == np.stack([places.min(0), places.max(0) + 1], axis=1)[1:].tolist()

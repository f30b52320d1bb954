"""`rankwise convert` on what the DICOM standard allows: the right voxels, or a message with the case and the cause."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

pydicom = pytest.importorskip("pydicom")
hd, draw, _ = map(pytest.importorskip, ("highdicom", "skimage.draw", "nrrd"))

from pydicom import uid  # noqa: E402

import dicom_phantoms as phantoms  # noqa: E402
from converting import assert_holds, convert  # noqa: E402
from dicom_phantoms import TO_RAS, box, decimals, item  # noqa: E402
from rankwise.segmentation.data.images import read_volume  # noqa: E402
from rankwise.segmentation.dicom import files  # noqa: E402
from rankwise.segmentation.formats import dicom_seg, rtstruct, seg_nrrd  # noqa: E402
from rankwise.segmentation.formats.segmentation import Segment, Segmentation  # noqa: E402
from rankwise_tools.convert import dicom_index, polygons  # noqa: E402
from segmentation.formats.test_formats import PLACEMENTS, blobs  # noqa: E402

FIRST, SECOND = "MRN-4700", "MRN-4701"
LABELMAP_STORAGE = "1.2.840.10008.5.1.4.1.1.66.7"


class Patient:
    def __init__(self, folder, number=0, **arguments):
        self.folder, self.shared = folder, arguments.pop("shared", None) or phantoms.study(f"MRN-{4700 + number}")
        made = phantoms.write_patient(folder, number, shared=self.shared, **arguments)
        self.image, self.label, self.affine, self.slices = made
        self.files, self.structures = [Path(one.filename) for one in self.slices], folder / "RS.dcm"

    def assert_in(self, data, title=None, label=None):
        assert_holds(data.image(title), self.image, TO_RAS @ self.affine, 1e-6)
        assert_holds(data.label(title), self.label if label is None else label, TO_RAS @ self.affine)

    def draw(self, structures, **arguments):
        phantoms.write_structures(self.structures, structures, self.affine, self.slices, **arguments)


def edit(path, change, **options):
    dataset = pydicom.dcmread(path)
    change(dataset)
    pydicom.dcmwrite(path, dataset, **options)


def test_series_in_every_direction(source):
    patients = [Patient(source / name, n, affine=affine) for n, (name, affine) in enumerate(PLACEMENTS.items())]
    data = convert(source).succeed()
    for patient in patients:
        patient.assert_in(data, patient.shared["PatientID"])
    assert data.classes == ["Organ", "Lesion"] and data.description["channel_names"] == {"0": "CT"}
    assert "warning: MRN-4704: its slices are tilted" in data.text


def test_an_export_with_a_dicomdir_no_suffixes_copies_a_scout_and_other_files(source, tmp_path):
    from pydicom.fileset import FileSet

    patients, disc = [Patient(tmp_path / str(number), number) for number in range(2)], FileSet()
    for one in patients:
        scout = {"SeriesInstanceUID": one.slices[0].SeriesInstanceUID, "ImageType": ["DERIVED", "PRIMARY", "LOCALIZER"]}
        phantoms.write_series(one.folder / "scout", one.image[:, :, :2], one.affine, one.shared, **scout)
        across = {"SeriesInstanceUID": one.slices[0].SeriesInstanceUID}
        phantoms.write_series(one.folder / "key", one.image[:, :, :1], PLACEMENTS["sagittal"], one.shared, **across)
        edit(one.structures, lambda d: d.update({"InstanceNumber": 1, "StructureSetDate": "", "StructureSetTime": ""}))
        for path in sorted(one.folder.rglob("*.dcm"), reverse=True):
            disc.add(path)
    disc.write(source)
    shutil.copytree(patients[0].folder, source / "again")
    phantoms.save(source / "plan", uid.RTPlanStorage, patients[0].shared | {"Modality": "RTPLAN"})
    phantoms.save(source / "dose", uid.RTDoseStorage, patients[0].shared | {"Modality": "RTDOSE"})
    for name, content in {"README.TXT": b"viewer", "LOCKFILE": b"", "viewer.exe": b"MZ" + bytes(range(256))}.items():
        (source / name).write_bytes(content)
    data = convert(source).succeed()
    assert (source / "DICOMDIR").exists() and list(data.cases) == [FIRST, SECOND]
    for title, one in zip(data.cases, patients, strict=True):
        one.assert_in(data, title)


def compressed(syntax):
    return lambda path: edit(path, lambda dataset: dataset.compress(syntax, generate_instance_uid=False))


def as_syntax(syntax):
    def change(dataset):
        list(dataset.iterall())  # parsed, so that it can be written in another way
        dataset.file_meta.TransferSyntaxUID = syntax
        if not syntax.is_little_endian and "PixelData" in dataset:
            dataset.PixelData = np.frombuffer(dataset.PixelData, "<i2").astype(">i2").tobytes()

    return lambda path: edit(path, change)


def without_preamble(path):
    dataset = pydicom.dcmread(path)
    del dataset.file_meta
    dataset.preamble = None
    pydicom.dcmwrite(path, dataset, implicit_vr=True, little_endian=True)


def lossless_jpeg(path):
    import gdcm

    reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
    reader.SetFileName(str(path))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.JPEGLosslessProcess14_1))
    change.SetInput(reader.GetImage())
    assert change.Change()
    writer.SetFileName(str(path))
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    assert writer.Write() and pydicom.dcmread(path).file_meta.TransferSyntaxUID == uid.JPEGLosslessSV1


def test_transfer_syntaxes(source):
    whole = [uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian, uid.DeflatedExplicitVRLittleEndian]
    of_all = [*map(as_syntax, whole), without_preamble]
    of_pixels = [*map(compressed, (uid.RLELossless, uid.JPEGLSLossless, uid.JPEG2000Lossless)), lossless_jpeg]
    patients = [Patient(source / str(n), n, shape=(32, 32, 12)) for n in range(len(of_all + of_pixels))]
    for patient, change in zip(patients, of_all + of_pixels, strict=True):
        for path in patient.files + [patient.structures] * (change in of_all):
            change(path)
    data = convert(source).succeed()
    for patient in patients:
        patient.assert_in(data, patient.shared["PatientID"])


def test_each_slice_has_its_own_rescale(patient, source):
    stored, slopes = patient.image + 1024, np.linspace(0.25, 40, 12).round(3)
    for path, slope in zip(patient.files, slopes, strict=True):
        edit(path, lambda dataset, slope=slope: dataset.update({"RescaleSlope": slope, "RescaleIntercept": 7}))
    patient.image = stored * slopes + 7
    patient.assert_in(convert(source).succeed())


def test_bits_beyond_those_stored_are_no_part_of_a_value(patient, source):
    for z, path in enumerate(patient.files):
        pixels = ((patient.image[:, :, z].T + 1024) | 0x4000).astype("<u2").tobytes()
        changes = {"BitsStored": 12, "HighBit": 11, "PixelRepresentation": 0, "PixelData": pixels}
        edit(path, lambda dataset, changes=changes: dataset.update(changes))
    patient.assert_in(convert(source).succeed())


def test_an_enhanced_file_with_shuffled_frames_and_two_echoes(patient, source):
    first, frames = patient.slices[0], [(z, echo) for z in np.random.default_rng(0).permutation(12) for echo in (5, 9)]
    whole = {element.keyword: element.value for element in first if not element.keyword.startswith(("SOP", "Resc"))}
    shared = item(
        PlaneOrientationSequence=[item(ImageOrientationPatient=whole.pop("ImageOrientationPatient"))],
        PixelMeasuresSequence=[item(PixelSpacing=whole.pop("PixelSpacing"))],
    )
    del whole["ImagePositionPatient"]
    whole |= {"Modality": "MR", "NumberOfFrames": len(frames), "SharedFunctionalGroupsSequence": [shared]}
    whole["PixelData"] = b"".join((patient.image[:, :, z].T - z * echo).astype("<i2").tobytes() for z, echo in frames)
    whole["PerFrameFunctionalGroupsSequence"] = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=patient.slices[z].ImagePositionPatient)],
            PixelValueTransformationSequence=[item(RescaleSlope=1, RescaleIntercept=int(z) * 9)],
            MREchoSequence=[item(EffectiveEchoTime=echo)],
        )
        for z, echo in frames
    ]
    shutil.rmtree(patient.folder / "CT")
    phantoms.save(patient.folder / "IM1", uid.EnhancedMRImageStorage, whole)
    error = convert(source).errors[0]
    assert all(word in error for word in (FIRST, "ambiguous", "echo 5", "echo 9", "--series"))
    patient.assert_in(convert(source, series="echo 9").succeed())


@pytest.mark.parametrize(
    ("encoding", "name"), [("ISO_IR 100", "Rückenmark"), ("ISO_IR 144", "Печень"), (["", "ISO 2022 IR 87"], "肝臓")]
)
def test_character_sets(encoding, name, patient, source):
    patient.draw({name: [box((1, 4), (2, 6), 3)]}, SpecificCharacterSet=encoding)
    assert convert(source).succeed().classes == [name]


def test_holes_islands_keyholes_and_what_encloses_nothing(patient, source):
    outer, hole, island = (box((low, 20 - low), (low, 20 - low), 0)[:, :2] for low in (2, 5, 8))
    keyhole = np.vstack([outer, outer[0], hole[0], hole[::-1]])  # its channel runs through voxels' centres
    crossing = [box((2, 10), (2, 10), 0)[:, :2], box((6, 14), (6, 14), 0)[:, :2]]
    by_slice = {0: [island, hole[::-1], outer], 1: [keyhole], 2: [outer, outer], 3: crossing}
    plain = [np.c_[points, [z] * len(points)] for z, contours in by_slice.items() for points in contours]
    structures = {"plain": plain, "xor": [np.c_[points, [5] * 4] for points in crossing], "never drawn": []}
    structures |= {"marker": [[[3, 3, 7]]], "wire": [box((1, 9), (1, 9), 8)]}
    patient.draw(structures, kinds={"xor": "CLOSEDPLANAR_XOR", "marker": "POINT", "wire": "OPEN_PLANAR"})
    label = np.zeros_like(patient.label)
    label[2:18, 2:18, :3] = 1
    label[5:15, 5:15, :2], label[8:12, 8:12, 0] = 0, 1
    label[2:10, 2:10, [3, 5]] = label[6:14, 6:14, [3, 5]] = 1, 2
    label[6:10, 6:10, 5] = 0
    patient.assert_in(data := convert(source).succeed(), label=label)
    assert data.classes == ["plain", "xor"]


@pytest.mark.parametrize("seed", range(20))
def test_any_polygon_is_filled_as_scikit_image_fills_it(seed):
    points = np.random.default_rng(seed).uniform(-8, 40, (3 + seed, 2))
    np.testing.assert_array_equal(polygons.fill([points], (31, 27)), draw.polygon2mask((31, 27), points))


def test_a_contour_through_centres_holds_them():
    points = np.array([[2, 2], [8, 2], [8, 8], [5, 5], [2, 8]]) + 0.004
    x, y = np.mgrid[:12, :12]
    inside = (abs(x - 5) <= 3) & (y >= 2) & (y <= 5 + abs(x - 5))
    np.testing.assert_array_equal(polygons.fill([points], (12, 12)), inside)


def test_a_contour_too_long_for_an_explicit_file(patient, source):
    corners = box((2, 9), (3, 8), 4)
    edges = [np.linspace(a, b, 2000, endpoint=False) for a, b in zip(corners, np.roll(corners, -1, 0), strict=True)]
    with pytest.warns(UserWarning, match="64 kByte"):
        patient.draw({"long": [np.vstack(edges)]})
    label = np.zeros_like(patient.label)
    label[2:9, 3:8, 4] = 1
    patient.assert_in(convert(source).succeed(), label=label)


def write_seg(patient, label, affine, kind="BINARY", **elements):
    """By hand, in place of the structure set: without empty frames or references to slices, and in reverse order."""
    spacing, is_map = np.linalg.norm(affine[:3, :3], axis=0), kind == "LABELMAP"
    planes = [
        (z, v, label[..., z] if is_map else label[..., z] == v) for v in (1, 2)[is_map:] for z in range(len(label.T))
    ]
    planes = [plane for plane in reversed(planes) if plane[2].any()]
    pixels, bits = np.array([plane.T for _, _, plane in planes], np.uint8), 1 if kind == "BINARY" else 8
    pixels = np.where(pixels, 51, 49).astype(np.uint8) if kind == "FRACTIONAL" else pixels
    names = {0: "Background", 1: "Organ", 2: "Lesion"} if is_map else {1: "Organ", 2: "Lesion"}
    frames = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=decimals((affine @ [0, 0, z, 1])[:3]))],
            **({} if is_map else {"SegmentIdentificationSequence": [item(ReferencedSegmentNumber=value)]}),
        )
        for z, value, _ in planes
    ]
    shared = item(
        PlaneOrientationSequence=[item(ImageOrientationPatient=decimals((affine[:3, :2] / spacing[:2]).T))],
        PixelMeasuresSequence=[item(PixelSpacing=decimals(spacing[1::-1]), SliceThickness=decimals(spacing[2])[0])],
    )
    if len(frames) == 1:
        shared.update(frames.pop())
    content = patient.shared | {
        "Modality": "SEG",
        "SeriesInstanceUID": uid.generate_uid(),
        "ReferencedSeriesSequence": [item(SeriesInstanceUID=patient.slices[0].SeriesInstanceUID)],
        "SegmentationType": kind,
        "SegmentSequence": [item(SegmentNumber=number, SegmentLabel=name) for number, name in names.items()],
        "SharedFunctionalGroupsSequence": [shared],
        **({"PerFrameFunctionalGroupsSequence": frames} if frames else {}),
        **({"MaximumFractionalValue": 100} if kind == "FRACTIONAL" else {}),
        **dict(zip(("NumberOfFrames", "Rows", "Columns"), pixels.shape, strict=True)),
        **{"BitsAllocated": bits, "BitsStored": bits, "HighBit": bits - 1, "PixelRepresentation": 0},
        **{"SamplesPerPixel": 1, "PhotometricInterpretation": "MONOCHROME2"},
        "PixelData": pydicom.pixels.pack_bits(pixels) if bits == 1 else pixels.tobytes(),
    }
    phantoms.save(patient.structures, LABELMAP_STORAGE if is_map else uid.SegmentationStorage, content | elements)


def regridded(label, affine):
    """The same voxels on other grids."""
    step = np.eye(4)
    step[:3, 3] = 1, 1, 0
    yield label[1:, 1:], affine @ step
    yield np.pad(label, 3), affine @ [[1, 0, 0, -3], [0, 1, 0, -3], [0, 0, 1, -3], [0, 0, 0, 1]]
    flip = np.diag([1.0, -1, -1, 1])
    flip[1:3, 3] = np.array(label.shape[1:]) - 1
    yield label[:, ::-1, ::-1], affine @ flip
    yield label.transpose(1, 0, 2), affine[:, [1, 0, 2, 3]]
    yield label.transpose(2, 0, 1), affine[:, [2, 0, 1, 3]]
    finer = np.diag([1 / 3, 1 / 3, 1, 1])
    finer[:2, 3] = -1 / 3
    yield label.repeat(3, 0).repeat(3, 1), affine @ finer


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_seg_on_cropped_padded_flipped_turned_and_finer_grids(kind, source):
    patients = [Patient(source / str(n), n, affine=PLACEMENTS["oblique"], shape=(19, 15, 12)) for n in range(7)]
    for number, patient in enumerate(patients):
        patient.label[:, :, [4, 6, 7]] = 0
        grids = [(patient.label, patient.affine), *regridded(patient.label, patient.affine)]
        write_seg(patient, *grids[number], kind)
    data = convert(source).succeed()
    assert data.classes == ["Organ", "Lesion"]
    for patient in patients:
        patient.assert_in(data, patient.shared["PatientID"])


@pytest.mark.parametrize("drawn", [[5], [3, 5, 7]], ids=["one frame", "every other slice"])
def test_left_out_frames_stay_empty(drawn, patient, source):
    label = np.zeros_like(patient.label)
    label[3:9, 2:7, drawn] = 1
    write_seg(patient, label, patient.affine)
    patient.assert_in(convert(source).succeed(), label=label)


@pytest.mark.parametrize(
    ("kind", "syntax"),
    [("BINARY", uid.ExplicitVRLittleEndian), ("FRACTIONAL", uid.RLELossless), ("LABELMAP", uid.JPEGLSLossless)],
)
def test_seg_as_highdicom_writes_it(kind, syntax, patient, source):
    code = pydicom.sr.coding.Code("85756007", "SCT", "Tissue")
    segments = [hd.seg.SegmentDescription(n, name, code, code, "MANUAL") for n, name in ((1, "Organ"), (2, "Lesion"))]
    about = (uid.generate_uid(), 5, uid.generate_uid(), 1, "maker", "model", "1", "1")
    seg = hd.seg.Segmentation(patient.slices, patient.label.T, kind, segments, *about, transfer_syntax_uid=syntax)
    seg.save_as(patient.structures)
    patient.assert_in(convert(source).succeed())


@pytest.mark.parametrize("module", [dicom_seg, rtstruct, seg_nrrd], ids=["SEG", "RTSTRUCT", "seg.nrrd"])
def test_our_own_masks_convert_back(module, source):
    mask, segments = blobs(4), [Segment("liver", [2], (9, 9, 9)), Segment("левая почка", [300], (9, 9, 9))]
    for name, affine in PLACEMENTS.items():
        phantoms.write_series(folder := source / name / "CT", mask, affine, phantoms.study(name))
        volume = read_volume(folder)
        content = module.encode(Segmentation(volume.array[0].astype(np.int16), volume.affine, segments, folder, "1"))
        folder.with_name("drawn.seg.nrrd" if module is seg_nrrd else "drawn.dcm").write_bytes(content)
    data = convert(source).succeed()
    assert data.classes == ["liver", "левая почка"]
    for name, affine in PLACEMENTS.items():
        assert_holds(data.label(name), np.searchsorted([0, 2, 300], mask), TO_RAS @ affine)


def add_ramp(patient, folder="PET", modality="PT", **elements):
    """A coarser, turned series whose values are linear in position. Returns them on the patient's grid."""
    affine = phantoms.placement((4, 4, 4), (0, 0, 90), (20, -40, 32))

    def ramp(affine, shape):
        return np.tensordot([3, 2, 1], np.tensordot(affine[:3], [*np.indices(shape), np.ones(shape)], 1), 1)

    values, elements = ramp(affine, (12, 13, 13)).round(), {"SeriesDescription": folder, **elements}
    phantoms.write_series(patient.folder / folder, values, affine, patient.shared, modality, **elements)
    return ramp(patient.affine, patient.label.shape)


def test_a_channel_on_another_grid_is_resampled_by_position(patient, source):
    expected = add_ramp(patient)
    data = convert(source, series="PET,ct").succeed()
    assert data.description["channel_names"] == {"0": "PT", "1": "CT"}
    np.testing.assert_allclose(data.image().get_fdata(), expected, atol=1e-3)
    assert_holds(data.image(channel=1), patient.image, TO_RAS @ patient.affine)
    patient.assert_in(convert(source).succeed())  # without --series, the series that is drawn on


def test_a_channel_in_another_frame_of_reference_is_refused(patient, source):
    add_ramp(patient, FrameOfReferenceUID=uid.generate_uid())
    assert f"{FIRST}: PT #1 'PET' (13 slices) is in another frame of reference" in convert(source, series="CT,PT").text


def test_an_ambiguous_channel_is_an_error_that_lists_the_series(patient, source):
    add_ramp(patient, "T1 pre", "MR")
    add_ramp(patient, "T1 post", "MR")
    for term in ("MR", "t1"):
        error = convert(source, series=f"CT,{term}").errors[0]
        assert all(word in error for word in (FIRST, "ambiguous", "'T1 pre'", "'T1 post'"))
    assert convert(source, series="CT,post").succeed().description["channel_names"] == {"0": "CT", "1": "post"}


def test_two_raters_must_be_chosen_between_or_united(patient, source):
    other = np.zeros_like(patient.label)
    other[:2, :3, :2] = 1
    drawn = {"ORGAN": [box((0, 2), (0, 3), z) for z in (0, 1)]}
    phantoms.write_structures(
        patient.folder / "RS2.dcm", drawn, patient.affine, patient.slices, StructureSetLabel="Dr B"
    )
    assert all(word in convert(source).errors[0] for word in (FIRST, "RS.dcm", "RS2.dcm", "--annotations"))
    patient.assert_in(convert(source, annotations="dr b").succeed(), label=other)
    patient.assert_in(convert(source, unite=True).succeed(), label=np.maximum(other, patient.label))


def test_contours_whose_series_has_new_uids_are_placed_by_position(patient, source):
    phantoms.write_series(patient.folder / "CT", patient.image, patient.affine, patient.shared)
    patient.assert_in(data := convert(source).succeed())
    assert f"warning: {FIRST}: " in data.text and "placed by position" in data.text


def test_contours_between_slices_and_slices_without_contours_get_warnings(patient, source):
    fine, sparse = [box((2, 9), (2, 9), z) for z in (2, 2.4, 3)], [box((2, 9), (2, 9), z) for z in (6, 8)]
    patient.draw({"fine": fine, "sparse": sparse})
    label = np.zeros_like(patient.label)
    label[2:9, 2:9, [2, 3, 6, 8]] = 1, 1, 2, 2
    patient.assert_in(data := convert(source).succeed(), label=label)
    assert "fine also has contours between the slices" in data.text and "sparse is drawn on no two" in data.text


def cut(path, share):
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])


def drawn_on_another(spacing=2.5, degrees=(0, 0, 0), **elements):
    def damage(patient):
        affine = phantoms.placement((1, 1.25, spacing), degrees)
        slices = phantoms.write_series(patient.folder / "other", patient.image, affine, patient.shared | elements)
        phantoms.write_structures(
            patient.structures, {"Organ": [box((2, 18), (2, 18), z) for z in (1, 2)]}, affine, slices
        )
        shutil.rmtree(patient.folder / "other")

    return damage


def undecodable(syntax):
    def change(dataset):
        dataset.file_meta.TransferSyntaxUID = syntax
        dataset.PixelData = pydicom.encaps.encapsulate([b"\xff\xd8 not an image "])
        dataset["PixelData"].is_undefined_length = True

    return lambda patient: edit(patient.files[3], change, implicit_vr=False, little_endian=True)


def every_other_missing(patient):
    """What is left is evenly spaced, so only the slices that the contours name can tell."""

    def name_slices(dataset):
        for contour, one in zip(dataset.ROIContourSequence[0].ContourSequence, patient.slices, strict=False):
            contour.ContourImageSequence = [item(ReferencedSOPInstanceUID=one.SOPInstanceUID)]

    patient.draw({"Organ": [box((2, 9), (2, 9), z) for z in range(11)]})
    edit(patient.structures, name_slices)
    for path in patient.files[1::2]:
        path.unlink()


def seg_and(damage):
    return lambda patient: (write_seg(patient, patient.label, patient.affine), damage(patient))


FAULTS = {
    "a missing slice": (lambda p: p.files[5].unlink(), "some may be missing"),
    "missing last slices": (lambda p: [path.unlink() for path in p.files[-4:]], "beyond the series' ends"),
    "every other slice missing": (every_other_missing, "5 slices that are missing"),
    "a SEG's last slices missing": (seg_and(lambda p: [f.unlink() for f in p.files[-4:]]), "beyond the series' ends"),
    "a slice twice": (
        lambda p: phantoms.save(p.folder / "x", uid.CTImageStorage, twin(p.slices[2])),
        "repeat positions",
    ),
    "another frame of reference": (drawn_on_another(FrameOfReferenceUID="1.2.3"), "another series"),
    "another series' thicker slices": (drawn_on_another(5), "another series"),
    "another series' planes": (drawn_on_another(3.7), "another series"),
    "another series' direction": (drawn_on_another(degrees=(20, 0, 0)), "another series"),
    "truncated pixels": (lambda p: cut(p.files[-1], 0.9), "011.dcm is truncated"),
    "a truncated header": (lambda p: cut(p.files[0], 0.2), "000.dcm is truncated"),
    "an empty slice": (lambda p: cut(p.files[0], 0), "000.dcm is truncated"),
    "a truncated structure set": (lambda p: cut(p.structures, 0.9), "RS.dcm is truncated"),
    "a truncated SEG": (seg_and(lambda p: cut(p.structures, 0.95)), "RS.dcm is truncated"),
    "a damaged JPEG": (undecodable(uid.JPEGLosslessSV1), "JPEG Lossless"),
    "no decoder": (undecodable(uid.MPEG2MPML), "compressed as MPEG2"),
    "a maker's own compression": (undecodable(uid.UID("1.2.840.113619.5.99")), "compressed as 1.2.840.113619.5.99"),
}


def twin(dataset):
    return {element.keyword: element.value for element in dataset if not element.keyword.startswith("SOP")}


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    """A patient for each fault, and a sound one."""
    source = tmp_path_factory.mktemp("faults") / "export"
    for number, (name, (damage, _)) in enumerate(FAULTS.items()):
        damage(Patient(source / str(number), shared=phantoms.study(name)))
    sound = Patient(source / "sound")
    return convert(source), sound


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_reported_with_its_case_and_cause(fault, damaged):
    (error,) = [line for line in damaged[0].errors if line.startswith(f"error: {fault}: ")]
    assert FAULTS[fault][1] in error


def test_the_other_cases_are_converted(damaged):
    data, sound = damaged
    assert data.failed and list(data.cases) == [FIRST] and data.description["numTraining"] == 1
    assert len(list(data.folder.glob("*Tr/*.nii.gz"))) == 2
    sound.assert_in(data)


@pytest.mark.parametrize("has_lengths", [True, False])
def test_a_structure_set_is_never_read_in_part(has_lengths, patient):
    def without_lengths(dataset):
        for element in (element for element in dataset.iterall() if element.VR == "SQ"):
            element.is_undefined_length = True
            for one in element.value:
                one.is_undefined_length_sequence_item = True

    if not has_lengths:
        edit(patient.structures, without_lengths)
    content = patient.structures.read_bytes()
    assert dicom_index.read_header(patient.structures).annotations[0].names == ["Organ", "Lesion"]
    for length in [*range(0, len(content), 53), *range(len(content) - 40, len(content))]:
        patient.structures.write_bytes(content[:length])
        assert "RS.dcm is truncated" in dicom_index.read_header(patient.structures).fault, length


def test_a_decoder_that_dies_costs_only_its_case(patient, source, monkeypatch):
    other, decode = Patient(source / "b", 1), files.stored_pixels

    def dying(dataset, path, index):
        return os.kill(os.getpid(), signal.SIGKILL) if path == other.files[2] else decode(dataset, path, index)

    monkeypatch.setattr(files, "stored_pixels", dying)
    patient.assert_in(data := convert(source))
    assert data.errors[0].startswith(f"error: {SECOND}: its process was killed")

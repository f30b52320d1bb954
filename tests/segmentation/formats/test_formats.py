"""Masks as Slicer and DICOM files, read back by other code than wrote them."""

import io
import sys

import numpy as np
import pytest
from scipy import ndimage

pydicom = pytest.importorskip("pydicom")
hd, nrrd, sitk, draw = map(pytest.importorskip, ("highdicom", "nrrd", "SimpleITK", "skimage.draw"))

import dicom_phantoms as phantoms  # noqa: E402
from rankwise import UserError  # noqa: E402
from rankwise.bundle.options import read_options  # noqa: E402
from rankwise.segmentation.data.images import read_volume  # noqa: E402
from rankwise.segmentation.formats import dicom_seg, rtstruct, seg_nrrd  # noqa: E402
from rankwise.segmentation.formats.contours import outlines  # noqa: E402
from rankwise.segmentation.formats.segmentation import Segment, Segmentation  # noqa: E402
from rankwise.segmentation.report.outputs import Outputs  # noqa: E402

SHAPE = (19, 15, 6)  # a slice is no whole number of bytes
TILTED = phantoms.placement()
TILTED[1, 2] = 0.8
PLACEMENTS = {
    "axial": phantoms.placement(),
    "oblique": phantoms.placement(degrees=(21, -13, 37)),
    "reversed": phantoms.placement((0.7, 1.1, -3.0), (8, 5, 170)),
    "sagittal": phantoms.placement(degrees=(90, 0, 90)),
    "tilted gantry": TILTED,
}
PLAIN = {"liver": [2], "never found": [3], "левая почка": [300]}
REGIONS = {"whole": [2, 300], "core": [300], "apart": [3]}


def blobs(seed, shape=SHAPE):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 0.7)
    mask = np.array([0, 2, 300], np.int16)[np.digitize(noise, [-0.1, 0.15])]
    mask[:, :, 1] = 0
    return mask


def predicted(folder, mask, classes):
    """A perfect prediction for a series whose values are its mask."""
    volume = read_volume(folder)
    assert np.array_equal(np.sort(volume.array, None), np.sort(mask, None))
    segments = [Segment(name, values, (200, 40 * place, 0)) for place, (name, values) in enumerate(classes.items())]
    return Segmentation(volume.array[0].astype(np.int16), volume.affine, segments, folder, "model")


def filled(polygons, shape):
    """How many polygons hold each pixel's centre."""
    return sum((draw.polygon2mask(shape, polygon).astype(int) for polygon in polygons), np.zeros(shape, int))


def read_structures(file, affine, shape, names_slice=lambda reference, z: True):
    dataset, masks = pydicom.dcmread(file), {}
    for region, drawing in zip(dataset.StructureSetROISequence, dataset.ROIContourSequence, strict=True):
        assert region.ROINumber == drawing.ReferencedROINumber
        masks[region.ROIName] = np.zeros(shape, int)
        for contour in drawing.get("ContourSequence", ()):
            points = np.reshape(np.array(contour.ContourData, float), (contour.NumberOfContourPoints, 3))
            indices = np.linalg.solve(affine[:3, :3], (points - affine[:3, 3]).T).T
            z = round(indices[0, 2])
            assert np.abs(indices[:, 2] - z).max() < 1e-3 and names_slice(contour.ContourImageSequence[0], z)
            masks[region.ROIName][:, :, z] += filled([indices[:, :2]], shape[:2])
    return dataset, masks


def read_segments(file, affine, shape, names_slice=lambda reference, z: True):
    dataset = pydicom.dcmread(file)
    names = {segment.SegmentNumber: segment.SegmentLabel for segment in dataset.SegmentSequence}
    masks, shared = {name: np.zeros(shape, int) for name in names.values()}, dataset.SharedFunctionalGroupsSequence[0]
    directions = np.reshape(np.array(shared.PlaneOrientationSequence[0].ImageOrientationPatient, float), (2, 3))
    spacing = np.array(shared.PixelMeasuresSequence[0].PixelSpacing, float)
    np.testing.assert_allclose(directions.T * spacing[::-1], affine[:3, :2], atol=1e-4)
    frames = dataset.pixel_array.reshape(-1, dataset.Rows, dataset.Columns)
    for frame, groups in zip(frames, dataset.PerFrameFunctionalGroupsSequence, strict=True):
        x, y, z, _ = np.linalg.solve(affine, [*map(float, groups.PlanePositionSequence[0].ImagePositionPatient), 1])
        assert np.abs([x, y, z - round(z)]).max() < 1e-3
        assert names_slice(groups.DerivationImageSequence[0].SourceImageSequence[0], round(z))
        identification = groups.get("SegmentIdentificationSequence") or shared.SegmentIdentificationSequence
        masks[names[identification[0].ReferencedSegmentNumber]][:, :, round(z)] += frame.T
    return dataset, masks


DICOM = pytest.mark.parametrize(
    ("encode", "read"), [(dicom_seg.encode, read_segments), (rtstruct.encode, read_structures)], ids=["SEG", "RTSTRUCT"]
)


def expected(mask, classes):
    return {name: np.isin(mask, values).astype(int) for name, values in classes.items()}


@pytest.mark.parametrize("seed", range(12))
def test_outlines_fill_to_the_same_pixels_with_holes_islands_and_specks(seed):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(31, 24)), seed % 3 * 0.5)
    inside = noise > np.quantile(noise, (0.15, 0.3, 0.5, 0.9)[seed % 4])
    np.testing.assert_array_equal(filled(outlines(inside), inside.shape), inside)


def test_a_ring_is_one_contour_and_the_island_in_it_another():
    distance = np.hypot(*np.mgrid[-12:13, -12:13])
    inside = (distance < 3) | ((distance > 6) & (distance < 11))
    assert len(outlines(inside)) == 2
    np.testing.assert_array_equal(filled(outlines(inside), inside.shape), inside)


@DICOM
@pytest.mark.parametrize("classes", [PLAIN, REGIONS], ids=["plain", "regions"])
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_dicom_reads_back_on_the_sources_slices(encode, read, classes, placement, tmp_path):
    mask, affine = blobs(0), PLACEMENTS[placement]
    slices = phantoms.write_series(tmp_path, mask, affine, phantoms.study())
    file = io.BytesIO(encode(predicted(tmp_path, mask, classes)))
    dataset, masks = read(file, affine, SHAPE, lambda to, z: to.ReferencedSOPInstanceUID == slices[z].SOPInstanceUID)
    np.testing.assert_equal(masks, expected(mask, classes))
    for name in ("PatientID", "PatientName", "StudyInstanceUID", "StudyDate", "FrameOfReferenceUID"):
        assert dataset.get(name) == slices[0].get(name)
    assert dataset.SeriesInstanceUID != slices[0].SeriesInstanceUID
    if dataset.Modality == "SEG":
        series = dataset.ReferencedSeriesSequence[0]
        assert {segment.SegmentAlgorithmType for segment in dataset.SegmentSequence} == {"AUTOMATIC"}
        assert dataset.SegmentsOverlap == ("YES" if classes is REGIONS else "NO")
    else:
        study = dataset.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence[0]
        series = study.RTReferencedSeriesSequence[0]
        assert {region.ROIGenerationAlgorithm for region in dataset.StructureSetROISequence} == {"AUTOMATIC"}
    assert series.SeriesInstanceUID == slices[0].SeriesInstanceUID


@DICOM
@pytest.mark.parametrize("classes", [PLAIN, REGIONS, {"one": [2]}], ids=["plain", "regions", "one"])
def test_an_empty_mask_keeps_its_classes(encode, read, classes, tmp_path):
    mask = np.zeros(SHAPE, np.int16)
    phantoms.write_series(tmp_path, mask, TILTED, phantoms.study())
    masks = read(io.BytesIO(encode(predicted(tmp_path, mask, classes))), TILTED, SHAPE)[1]
    np.testing.assert_equal(masks, expected(mask, classes))


@DICOM
@pytest.mark.filterwarnings("ignore:Invalid value")
@pytest.mark.parametrize(("classes", "encoding"), [(PLAIN, "ISO_IR 192"), (REGIONS, "ISO_IR 100")])
def test_headers_as_anonymisers_and_scanners_leave_them(encode, read, classes, encoding, tmp_path):
    mask, affine = blobs(1), PLACEMENTS["oblique"]
    shared = phantoms.study(
        SpecificCharacterSet="ISO_IR 100", PatientName="Müller^Jörg", PatientSex="U", StudyDescription="Schädel"
    )
    del shared["AccessionNumber"], shared["StudyID"]
    slices = phantoms.write_series(tmp_path, mask, affine, shared, PatientBirthDate="00000000", SpacingBetweenSlices=-9)
    slices[2].ImageOrientationPatient = phantoms.decimals(np.round(slices[2].ImageOrientationPatient, 5))
    slices[2].save_as(slices[2].filename)
    (tmp_path / "notes.txt").write_text("not a slice")
    dataset, masks = read(io.BytesIO(encode(predicted(tmp_path, mask, classes))), affine, SHAPE)
    np.testing.assert_equal(masks, expected(mask, classes))
    assert (dataset.PatientName, dataset.PatientSex, dataset.StudyDescription) == ("Müller^Jörg", "U", "Schädel")
    assert dataset.SpecificCharacterSet == encoding


@DICOM
@pytest.mark.parametrize("placement", ["oblique", "reversed"])
def test_a_multi_frame_file_is_referred_to_by_frame(encode, read, placement, tmp_path):
    mask, affine, item = blobs(2), PLACEMENTS[placement], phantoms.item
    slices = phantoms.write_series(tmp_path / "single", mask, affine, phantoms.study(), "MR")
    whole = {element.keyword: element.value for element in slices[0] if not element.keyword.startswith("SOP")}
    orientation, spacing = whole.pop("ImageOrientationPatient"), whole.pop("PixelSpacing")
    del whole["ImagePositionPatient"]
    whole |= {"NumberOfFrames": len(slices), "PixelData": mask.T.astype("<i2").tobytes(), "RescaleIntercept": 0}
    whole["SharedFunctionalGroupsSequence"] = [item()]
    whole["PerFrameFunctionalGroupsSequence"] = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=one.ImagePositionPatient)],
            PlaneOrientationSequence=[item(ImageOrientationPatient=orientation)],
            PixelMeasuresSequence=[item(PixelSpacing=spacing, SliceThickness=2)],
        )
        for one in slices
    ]
    phantoms.save(tmp_path / "whole/all.dcm", pydicom.uid.EnhancedMRImageStorage, whole)
    file = io.BytesIO(encode(predicted(tmp_path / "whole", mask, PLAIN)))
    masks = read(file, affine, SHAPE, lambda to, z: to.ReferencedFrameNumber == z + 1)[1]
    np.testing.assert_equal(masks, expected(mask, PLAIN))


@DICOM
def test_slices_with_nothing_to_refer_to_are_refused(encode, read, tmp_path):
    phantoms.write_series(tmp_path, blobs(0), TILTED, phantoms.study(FrameOfReferenceUID=""))
    with pytest.raises(UserError, match="has no FrameOfReferenceUID"):
        encode(predicted(tmp_path, blobs(0), PLAIN))


@pytest.mark.parametrize("classes", [PLAIN, REGIONS], ids=["plain", "regions"])
@pytest.mark.parametrize("placement", ["oblique", "reversed"])
def test_slicers_file_has_names_colours_layers_and_the_grid(classes, placement, tmp_path):
    mask, affine, path = blobs(3), PLACEMENTS[placement], str(tmp_path / "a.seg.nrrd")
    segments = [Segment(name, values, (255, 0, 51)) for name, values in classes.items()]
    with open(path, "wb") as file:
        file.write(seg_nrrd.encode(Segmentation(mask, phantoms.TO_RAS @ affine, segments, tmp_path, "model")))
    (array, header), image = nrrd.read(path), sitk.ReadImage(path)
    np.testing.assert_allclose(np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing(), affine[:3, :3])
    np.testing.assert_allclose(image.GetOrigin(), affine[:3, 3])
    assert array.shape == (SHAPE if classes is PLAIN else (2, *SHAPE))
    layers, masks = array.reshape(-1, *SHAPE), {}
    for place in range(3):
        layer, value = (int(header[f"Segment{place}_{key}"]) for key in ("Layer", "LabelValue"))
        masks[image.GetMetaData(f"Segment{place}_Name")] = layers[layer] == value
        assert header[f"Segment{place}_Color"] == "1.000000 0.000000 0.200000"
    np.testing.assert_equal(masks, expected(mask, classes))
    assert classes is REGIONS or np.array_equal(array, mask)


def test_a_missing_library_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "highdicom", None)
    monkeypatch.delitem(sys.modules, "rankwise.segmentation.formats.rtstruct")
    with pytest.raises(UserError, match="rtstruct needs the package highdicom: pip install highdicom"):
        Outputs(tmp_path, read_options(output_format="rtstruct"))


@pytest.mark.real_data
@DICOM
@pytest.mark.parametrize("series", ["CT", "MR", "PET"])
def test_a_real_tumour_reads_back(encode, read, series, real_data):
    folder = next((real_data / "sarcoma_dicom").glob(f"*/{series}*/image"))
    image = read_volume(folder)
    label = read_volume(next(folder.parents[1].glob(f"nifti/{folder.parent.name}_mask*")))
    mask = label.oriented(image.axcodes).array[0].astype(np.uint8)
    file = io.BytesIO(encode(Segmentation(mask, image.affine, [Segment("tumour", [1], (255, 0, 0))], folder, "model")))
    assert mask.any()
    np.testing.assert_array_equal(read(file, phantoms.TO_RAS @ image.affine, mask.shape)[1]["tumour"], mask)

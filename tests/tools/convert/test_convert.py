"""`rankwise convert` as a command: classes, privacy, continuing, and the public data against its references."""

import gzip
import json
import os
import shutil
import signal
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest

nrrd, pydicom = map(pytest.importorskip, ("nrrd", "pydicom"))

import dicom_phantoms as phantoms  # noqa: E402
import harness  # noqa: E402
from converting import assert_holds, convert  # noqa: E402
from dicom_phantoms import TO_RAS, box  # noqa: E402
from rankwise import UserError  # noqa: E402
from rankwise.segmentation.data.layouts import discover  # noqa: E402
from rankwise_tools.convert import merging  # noqa: E402
from rankwise_tools.convert.classes import folded  # noqa: E402

SPELLINGS = [("Parotid_L", "Cord"), ("parotid l", "SpinalCord"), ("PAROTID-L.",)]


@pytest.fixture
def source(tmp_path):
    """Three patients, in folders that have their names. The structures overlap in 8 voxels."""
    for number, names in enumerate(SPELLINGS):
        folder = tmp_path / "export" / f"Phantom {number}"
        *_, affine, slices = phantoms.write_patient(folder, number)
        drawn = [[box((low, low + 4), (2, 4), z) for z in (3, 4)] for low in (2, 4)]
        phantoms.write_structures(folder / "RS.dcm", dict(zip(names, drawn, strict=False)), affine, slices)
    return tmp_path / "export"


def test_a_name_that_the_terminal_cannot_show_is_escaped(source, tmp_path):
    (aliases := tmp_path / "aliases.json").write_text(json.dumps({"Rückenmark": ["Cord"]}))
    words = [sys.executable, "-m", "rankwise_tools", "convert", source, "--aliases", aliases, "--dry_run"]
    assert rb"R\xfcckenmark" in subprocess.check_output(words, env=os.environ | {"PYTHONIOENCODING": "ascii"})


def states(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


def test_spellings_aliases_order_and_overlaps(source, tmp_path):
    assert convert(source).succeed().classes == ["Parotid_L", "Cord", "SpinalCord"]
    (aliases := tmp_path / "aliases.json").write_text('{"Spinal cord": ["cord"]}')
    data = convert(source, classes="spinal_cord, Parotid_L", aliases=aliases).succeed()
    assert data.description["labels"] == {"background": 0, "spinal_cord": 1, "Parotid_L": 2}
    assert list(data.description["annotated"].values()) == [["spinal_cord", "Parotid_L"]] * 2 + [["Parotid_L"]]
    assert data.label("MRN-4701").get_fdata()[:9, 2, 3].tolist() == [0, 0, 2, 2, 2, 2, 1, 1, 0]
    assert "Parotid_L spinal_cord 16 2: MRN-4700, MRN-4701" in " ".join(data.text.split())
    assert list(convert(source, classes="cord", aliases=aliases).succeed().cases) == ["MRN-4700", "MRN-4701"]


@pytest.mark.parametrize(("one", "other"), [("PTV 5.4", "PTV54"), ("GTV+5", "GTV-5"), ("左肺", "右肺"), ("#", "?")])
def test_names_that_differ_in_meaning_stay_apart(one, other):
    assert folded(one) != folded(other)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"classes": "Parotid_R"}, "No case has Parotid_R. Choose --classes among: Cord"),
        ({"classes": "Cord,cord"}, "one class twice"),
        ({"series": "MR"}, "--series matches none of CT #1 'Axial' (12 slices)"),
        ({"series": True}, "--series needs a value"),
        ({"aliases": "nowhere.json"}, "Cannot read nowhere.json"),
    ],
)
def test_wrong_arguments_write_nothing(flags, message, source):
    data = convert(source, **flags)
    assert data.failed and message in data.text and not data.folder.exists()


def test_the_source_is_unchanged_and_only_the_key_knows_the_patients(source):
    before = states(source)
    data = convert(source).succeed()
    assert states(source) == before
    knowing = []
    for path, (_, content) in states(data.folder).items():
        content = os.fsencode(path.name) + (gzip.decompress(content) if path.suffix == ".gz" else content)
        knowing += [path] * any(word in content for word in (b"MRN", b"Phantom", b"20200102", b"1.2.826"))
    assert knowing == [data.folder / "private/key.json"] and knowing[0].stat().st_mode & 0o077 == 0
    assert data.cases == {f"MRN-470{number}": f"case_0000{number + 1}" for number in range(3)}


def test_a_patients_id_in_a_structures_name_is_refused(source):
    *_, affine, slices = phantoms.write_patient(source / "x", 5)
    phantoms.write_structures(source / "x/RS.dcm", {"GTV_mrn-4705": [box((1, 3), (1, 3), 2)]}, affine, slices)
    assert "holds a patient's id" in convert(source).errors[0]


def test_only_a_folder_of_its_own_is_written(source, tmp_path):
    assert "lies in the source" in convert(source, source / "DATA").text
    (tmp_path / "mine/labelsTr").mkdir(parents=True)
    assert "that convert did not write" in convert(source, tmp_path / "mine").text


def test_a_dry_run_shows_the_table_and_writes_nothing(source):
    data = convert(source, dry_run=True).succeed()
    assert "case_00002 MRN-4701 CT #1 'Axial' (12 slices) 0 parotid l, SpinalCord" in " ".join(data.text.split())
    assert not data.folder.exists()


def test_a_stopped_conversion_continues_to_the_same_files(source, tmp_path, monkeypatch):
    whole, label, parent = convert(source, tmp_path / "whole").succeed(), merging.Merger.label, os.getpid()

    def interrupted(merger):
        if merger.choice.examination.title == "MRN-4702":
            os.kill(parent, signal.SIGINT)
            signal.pause()
        return label(merger)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(merging.Merger, "label", interrupted)
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits none
        try:
            convert(source, num_workers=1)
        finally:
            signal.signal(signal.SIGINT, handler)
    with pytest.raises(UserError, match="not fully converted"):
        discover(str(tmp_path / "DATA"), None, labelled=True)
    before = states(tmp_path / "DATA/imagesTr")
    data = convert(source).succeed()
    assert "2 were there already" in data.text and before.items() <= states(data.folder / "imagesTr").items()
    assert [*map(harness.files_in, (data.folder, whole.folder))] == [harness.files_in(whole.folder)] * 2
    for name in (name for name in harness.files_in(whole.folder) if ".rankwise" not in name):
        assert (data.folder / name).read_bytes() == (whole.folder / name).read_bytes(), name


def test_a_second_run_follows_the_source_and_keeps_names_and_corrections(source):
    first = convert(source, classes="Parotid_L,Cord").succeed()
    names, corrected = first.cases, first.folder / "labelsTr/case_00003.nii.gz"
    corrected.write_bytes(b"a correction")
    shutil.rmtree(source / "Phantom 0")
    *_, affine, slices = phantoms.write_patient(source / "new", shared=phantoms.study("A-1"))
    phantoms.write_structures(source / "new/RS.dcm", {"Cord": [box((1, 3), (1, 3), 2)]}, affine, slices)
    data = convert(source, classes="Parotid_L,Cord").succeed()
    assert data.cases == {"MRN-4701": names["MRN-4701"], "MRN-4702": names["MRN-4702"], "A-1": "case_00004"}
    assert [case.name for case in discover(str(data.folder), None, labelled=True).cases] == list(data.cases.values())
    assert [path.read_bytes() for path in corrected.parent.glob(f"before_*/{corrected.name}")] == [b"a correction"]


@pytest.mark.slow
def test_converted_data_trains_with_each_patient_in_one_fold(tmp_path):
    for number in range(10):
        affine = phantoms.placement((1, 1, 1 - 2 * (number % 2)), (3 * number, 0, 10))
        shared = phantoms.study(f"MRN-{number // 2}", StudyDate=f"202{number}0102")
        phantoms.write_patient(tmp_path / "export" / str(number), number, (16, 28, 16), affine, shared)
    done = harness.command(
        "convert", tmp_path / "export", "--output_dir", tmp_path / "DATA", "--classes", "Organ,Lesion"
    )
    assert done.succeed().output.count("10 cases of 5 patients") == 1
    listed = json.loads((tmp_path / "DATA/splits_final.json").read_text())
    (tmp_path / "DATA/splits_final.json").unlink()  # dataset.json is enough
    run = harness.train(tmp_path / "DATA", tmp_path / "RUN").succeed().folder
    assert json.loads((run / "split.json").read_text()) == listed
    assert sorted(fold["val"] for fold in listed) == [[f"case_{n:05d}", f"case_{n + 1:05d}"] for n in range(1, 10, 2)]
    assert list(harness.records(run, "validation")[-1]["dice"]) == ["Organ", "Lesion"]


def assert_same(image, path, tolerance=0):
    reference = nib.load(path)
    assert_holds(image, reference.get_fdata(), reference.affine, tolerance)


def read_nrrd(path):
    array, header = nrrd.read(str(path))
    affine = np.eye(4)
    affine[:3] = np.c_[header["space directions"][-3:].T, header["space origin"]]
    assert header["space"] == "left-posterior-superior"
    return array, TO_RAS @ affine


@pytest.mark.real_data
def test_organ_masks(real_data, tmp_path):
    organs = ["Brainstem", "SpinalCord", "RightParotid", "LeftParotid", "Mandible"]
    data = convert(real_data / "organ_masks", tmp_path, classes=",".join(organs)).succeed()
    assert len(data.cases) == 8 and data.description["channel_names"] == {"0": "CT"}
    for title, name in data.cases.items():
        folder = real_data / "organ_masks" / title
        assert_same(data.image(title), folder / "ct.nii.gz")
        drawn = [organ for organ in organs if (folder / f"segmentations/{organ}.nii.gz").exists()]
        assert data.description["annotated"][name] == drawn
    for title in ("pt_001", "pt_002"):
        assert_same(data.label(title), real_data / f"OpenKBP/labelsTr/{title}.nii.gz")


@pytest.mark.real_data
@pytest.mark.parametrize(("term", "series"), [("CT", "CT"), ("T1", "MR_T1"), ("PT", "PET")])
def test_sarcoma(term, series, real_data, tmp_path):
    data = convert(real_data / "sarcoma_dicom", tmp_path, series=term).succeed()
    assert list(data.cases) == ["STS_002", "STS_003"] and data.classes == [f"GTV_Mass_{series}"]
    for title in data.cases:
        references = real_data / "sarcoma_dicom" / title / "nifti"
        assert_same(data.image(title), references / f"{series}_image.nii.gz", 1e-6 * (series == "PET"))
        assert_same(data.label(title), references / f"{series}_mask.nii.gz")


@pytest.mark.real_data
def test_stroke(real_data, tmp_path):
    from nibabel.processing import resample_from_to

    data, root = convert(real_data / "lesions/stroke_bids", tmp_path).succeed(), real_data / "lesions/stroke_bids"
    assert_same(data.label(), next(root.rglob("*_msk.nii.gz")))
    assert_same(data.image(), next(root.rglob("*_adc.nii.gz")))
    assert_same(data.image(channel=1), next(root.rglob("*_dwi.nii.gz")))
    flair = nib.load(next(root.rglob("*_flair.nii.gz")))
    expected = resample_from_to(
        nib.Nifti1Image(flair.get_fdata(), flair.affine), data.label(), 1, cval=np.nan
    ).get_fdata()
    inside = ~np.isnan(expected)
    assert inside.mean() > 0.5
    np.testing.assert_allclose(data.image(channel=2).get_fdata()[inside], expected[inside], atol=0.1)


@pytest.mark.real_data
def test_slicer(real_data, tmp_path):
    folder = real_data / "slicer"
    plain, affine = read_nrrd(folder / "Segmentation.seg.nrrd")
    data = convert(folder, tmp_path, annotations="Segmentation.seg").succeed()
    assert_holds(data.image(), *read_nrrd(folder / "CTChest4.nrrd"))
    assert_holds(data.label(), plain, affine)
    sphere = read_nrrd(folder / "SegmentationOverlapping.seg.nrrd")[0][1]
    assert_holds(convert(folder, tmp_path).succeed().label(), np.where(sphere, 8, plain), affine)
    assert (data.classes[0], data.classes[-1]) == ("ribs", "overlapping sphere")


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("classes", "reference", "values"),
    [
        ("Liver", "liver_seg", [1]),
        ("GREEN,LIGHT_BLUE,DARK_BLUE", "partial_overlaps-1", [1, 4, 5]),
        ("ORANGE", "partial_overlaps-2", [2]),
        ("PURPLE", "partial_overlaps-3", [3]),
    ],
)
def test_dcmqi_segments(classes, reference, values, real_data, tmp_path):
    label, affine = read_nrrd(real_data / f"dicom_seg/{reference}.nrrd")
    data = convert(real_data / "dicom_seg", tmp_path, classes=classes).succeed()
    assert np.unique(label).tolist() == [0, *values]
    assert_holds(data.label(), np.searchsorted([0, *values], label), affine)


@pytest.mark.real_data
@pytest.mark.parametrize("kind", ["noppv", "ppv5"])
def test_dcmqi_label_maps(kind, real_data, tmp_path):
    """Their CT is not public, so a blank one stands on the reference's grid."""
    label, affine = read_nrrd(real_data / f"dicom_seg/sparse_labelmap_{kind}_seg.nrrd")
    seg = pydicom.dcmread(path := real_data / f"dicom_seg/sparse-labelmap-{kind}.dcm")
    shared = phantoms.study(seg.PatientID, FrameOfReferenceUID=seg.FrameOfReferenceUID)
    phantoms.write_series(tmp_path / "export", np.zeros(label.shape), TO_RAS @ affine, shared)
    shutil.copy(path, tmp_path / "export")
    data = convert(tmp_path / "export").succeed()
    assert data.classes == ["Liver"] and (label == 1).any()
    assert_holds(data.label(), label == 1, affine)

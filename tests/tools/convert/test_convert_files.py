"""`rankwise convert` on mask files: in folders, in a table, from 3D Slicer and in BIDS."""

import json

import nibabel as nib
import numpy as np
import pytest

nrrd, _ = map(pytest.importorskip, ("nrrd", "pydicom"))

import dicom_phantoms as phantoms  # noqa: E402
from converting import assert_holds, convert  # noqa: E402
from rankwise import UserError  # noqa: E402
from rankwise.segmentation.data.layouts import discover  # noqa: E402

SHAPE, LPS = (12, 10, 8), phantoms.placement(degrees=(10, -5, 20))
RAS = phantoms.TO_RAS @ LPS
LIVER, TUMOUR = np.zeros((2, *SHAPE), np.uint8)
LIVER[1:8, 2:9, 1:6], TUMOUR[6:10, 3:5, 2:4] = 1, 1
BOTH = np.maximum(LIVER, 2 * TUMOUR)


def scan(seed=0):
    return np.random.default_rng(seed).integers(0, 900, SHAPE).astype(np.int16)


def save(path, array, affine=RAS):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(array, affine), path)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{case}/ct.nii.gz", "{case}/segmentations/{name}.nii.gz"),
        ("{case}/image.nii.gz", "{case}/mask_{name}.nii.gz"),
        ("site/{case}/{case}.nii", "site/{case}/{name}.nii"),
        ("{case}/{case}_CT.nii.gz", "{case}/{case}_{name}.nii.gz"),
        ("images/{case}.nii.gz", "labels/{case}/{name}.nii.gz"),
        ("images/{case}.nii.gz", "masks/{name}/{case}.nii.gz"),
        ("{case}.nii.gz", "{case}_{name}_mask.nii.gz"),
    ],
)
def test_a_file_for_each_structure(image, mask, source):
    for seed, case in enumerate(("p1", "p10")):
        save(source / image.format(case=case), scan(seed))
        save(source / mask.format(case=case, name="liver"), LIVER * 255)
    save(source / mask.format(case="p1", name="tumour"), TUMOUR.astype(np.float32))
    data = convert(source).succeed()
    for seed, (title, label) in enumerate(zip(data.cases, (BOTH, LIVER), strict=True)):
        assert_holds(data.image(title), scan(seed), RAS)
        assert_holds(data.label(title), label, RAS)
    assert list(data.description["annotated"].values()) == [["liver", "tumour"], ["liver"]]


def test_masks_are_placed_by_their_headers(source):
    for case in "abc":
        save(source / case / "ct.nii.gz", scan())
    turned, cropped = nib.Nifti1Image(LIVER, RAS).as_reoriented([[2, -1], [0, 1], [1, -1]]), nib.Nifti1Image(LIVER, RAS)
    nib.save(turned, source / "a/liver.nii.gz")
    nib.save(cropped.slicer[1:9, 2:, :7], source / "b/liver.nii.gz")
    save(source / "c/liver.nii.gz", LIVER, np.eye(4))
    data = convert(source)
    assert_holds(data.label("a"), LIVER, RAS)
    assert_holds(data.label("b"), LIVER, RAS)
    assert list(data.cases) == ["a", "b"] and data.errors[0].startswith("error: c: ") and "elsewhere" in data.errors[0]


def test_an_empty_mask_is_absent_and_a_damaged_one_is_an_error(source):
    for case in "ab":
        save(source / case / "ct.nii.gz", scan())
        save(source / case / "masks/liver.nii.gz", LIVER)
        save(source / case / "masks/tumour.nii.gz", 0 * TUMOUR)
    (source / "b/masks/liver.nii.gz").write_bytes((source / "b/masks/liver.nii.gz").read_bytes()[:-20])
    data = convert(source)
    assert data.description["annotated"] == {data.cases["a"]: ["liver", "tumour"]}
    assert data.errors[0].startswith("error: b: ") and "liver.nii.gz is truncated" in data.errors[0]


def test_mask_files_beside_a_dicom_series(source):
    phantoms.write_series(source / "p1/DICOM", scan(), LPS, phantoms.study())
    save(source / "p1/liver.nii.gz", LIVER)
    data = convert(source).succeed()
    assert_holds(data.image(), scan(), RAS)
    assert_holds(data.label(), LIVER, RAS)


def test_visits_in_a_patients_folder_share_a_patient(source):
    for place in ("anna/baseline", "anna/2021-03-04", "ben/baseline"):
        save(source / place / "mr.nii.gz", scan())
        save(source / place / "liver.nii.gz", LIVER)
    assert list(convert(source).succeed().description["patients"].values()) == [f"patient_0000{n}" for n in (1, 1, 2)]


@pytest.fixture
def table(source):
    for seed, name in enumerate(("a_t1", "a_t2", "b_t1", "b_t2", "c_t1", "c_t2")):
        save(source / f"{name}.nii.gz", scan(seed))
    save(source / "x.nii.gz", LIVER)
    save(source / "y.nii.gz", TUMOUR)
    rows = [
        "case;patient;image_t1;image_t2;label_Leber groß;label_tumour;label_date;split",
        "a;Meier;a_t1.nii.gz;a_t2.nii.gz;x.nii.gz;y.nii.gz;2020/01/02;train",
        "b;Meier;b_t1.nii.gz;b_t2.nii.gz;x.nii.gz;NA;2020/01/03;train",
        "c;Schulz;c_t1.nii.gz;c_t2.nii.gz;;y.nii.gz;2020/01/04;test",
    ]
    (source / "cases.csv").write_text("\r\n".join(rows), "utf-8-sig")
    return source / "cases.csv"


@pytest.mark.parametrize("by_folder", [True, False])
def test_a_table_with_a_column_for_each_structure(by_folder, table, tmp_path):
    data = convert(table.parent if by_folder else table, tmp_path / "DATA").succeed()
    for title, label in zip("abc", (BOTH, LIVER, 2 * TUMOUR), strict=True):
        assert_holds(data.label(title), label, RAS)
    assert_holds(data.image("b", 1), scan(3), RAS)
    found = data.description
    assert list(found["annotated"].values()) == [["Leber groß", "tumour"], ["Leber groß"], ["tumour"]]
    assert list(found["patients"].values()) == ["patient_00001", "patient_00001", "patient_00002"]
    assert (found["channel_names"], found["numTraining"]) == ({"0": "t1", "1": "t2"}, 2)
    assert (data.folder / "labelsTs/case_00003.nii.gz").exists()


def test_a_file_that_a_table_names_must_exist(table, tmp_path):
    table.write_text(table.read_text("utf-8").replace("x.nii.gz;NA", "x.nii.gz;z.nii.gz"), "utf-8")
    data = convert(table, tmp_path / "DATA")
    assert list(data.cases) == ["a", "c"] and data.errors[0].startswith("error: b: ") and "z.nii.gz" in data.errors[0]


def save_segments(path, layers, segments, affine=LPS, space="left-posterior-superior"):
    header = {"space": space, "space origin": affine[:3, 3], "space directions": affine[:3, :3].T}
    if layers.ndim == 4:
        header["space directions"] = np.vstack([[np.nan] * 3, header["space directions"]])
    header |= {f"Segment{n}_{key}": str(value) for n, one in enumerate(segments) for key, value in one.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    nrrd.write(str(path), layers, header)


def test_slicers_layers_cropped_grids_and_older_files(source):
    layers, moved = np.stack([3 * LIVER, 3 * TUMOUR]), LPS @ [[1, 0, 0, 1], [0, 1, 0, 2], [0, 0, 1, 1], [0, 0, 0, 1]]
    new = [{"Name": name, "Layer": layer, "LabelValue": 3} for layer, name in enumerate(("liver", "tumour"))]
    unstarted = {
        "Name": "spleen",
        "LabelValue": 4,
        "Extent": "0 -1 0 -1 0 -1",
        "Tags": "Segmentation.Status:notstarted|",
    }
    save_segments(source / "a/Segmentation.seg.nrrd", layers, [*new, unstarted])
    save_segments(source / "b/Segmentation.seg.nrrd", layers[:, 1:11, 2:, 1:], new, moved)
    save_segments(
        source / "c/x.seg.nrrd", layers, [{"Name": "Liver"}, {"Name": "tumour"}], RAS, "right-anterior-superior"
    )
    for case in "abc":
        save(source / case / "3 Abdomen.nii.gz", scan())
    data = convert(source).succeed()
    assert data.classes == ["liver", "tumour"]
    for case in "abc":
        assert_holds(data.label(case), BOTH, RAS)


@pytest.fixture
def bids(source):
    for seed, (subject, session) in enumerate([("01", "a"), ("01", "b"), ("02", "a"), ("03", "a")]):
        folder, name = f"sub-{subject}/ses-{session}/anat", f"sub-{subject}_ses-{session}"
        save(source / folder / f"{name}_T1w.nii.gz", scan(seed) / 7)
        nib.save(nib.Nifti1Image(np.pad(scan(9), 2), RAS).slicer[:, :, :], source / folder / f"{name}_FLAIR.nii.gz")
        save(source / folder / f"../dwi/{name}_dwi.nii.gz", np.stack([scan()] * 3, -1))
        drawn = source / "derivatives/manual" / folder
        if subject == "01":
            save(drawn / f"{name}_label-liver_mask.nii.gz", LIVER)
            save(drawn / f"{name}_space-MNI152_label-tumour_mask.nii.gz", TUMOUR)
        elif subject == "02":
            save(drawn / f"{name}_dseg.nii.gz", 5 * BOTH)
    (source / "derivatives/manual/dseg.tsv").write_text("index\tname\n5\tliver\n10\ttumour\n")
    (source / "dataset_description.json").write_text(json.dumps({"Name": "Livers", "License": "CC0"}))
    return source


def test_bids(bids):
    data = convert(bids).succeed()
    assert list(data.cases) == ["sub-01_ses-a", "sub-01_ses-b", "sub-02_ses-a"]
    for seed, (title, label) in enumerate(zip(data.cases, (LIVER, LIVER, BOTH), strict=True)):
        assert_holds(data.label(title), label, RAS)
        assert_holds(data.image(title, 1), scan(seed) / 7, RAS)
        np.testing.assert_allclose(data.image(title).get_fdata(), np.pad(scan(9), 2)[:12, :10, :8], atol=0.01)
    found = data.description
    assert list(found["patients"].values()) == ["patient_00001", "patient_00001", "patient_00002"]
    assert (found["channel_names"], found["name"], found["licence"]) == ({"0": "FLAIR", "1": "T1w"}, "Livers", "CC0")
    assert "sub-03: left out" in data.text and "another space" in data.text
    assert convert(bids, series="T1w").succeed().description["channel_names"] == {"0": "MR"}


def advice_for(source, **arguments):
    with pytest.raises(UserError) as error:
        discover(**{"dataset_dir": str(source), "datalist": None, "labelled": True, **arguments})
    return str(error.value)


def test_training_on_unconverted_data_gives_the_command(tmp_path):
    phantoms.write_patient(tmp_path / "my dicom/a")
    phantoms.write_series(tmp_path / "series/image", scan(), LPS, phantoms.study())
    for name in ("masks/a/ct", "masks/a/organs/liver", "masks/a/organs/lung", "sides/images/a", "sides/labels/a/liver"):
        save(tmp_path / f"{name}.nii.gz", LIVER)
    save(tmp_path / "sides/labels/a/lung.nii.gz", LIVER)
    save(tmp_path / "layers/images/a.nii.gz", scan())
    save_segments(tmp_path / "layers/labels/a.nrrd", np.stack([LIVER, TUMOUR]), [{"Name": "liver"}])
    save_segments(tmp_path / "slicer/a.seg.nrrd", LIVER, [{"Name": "liver"}])
    assert f"rankwise convert '{tmp_path}/my dicom' --output_dir DATA" in advice_for(tmp_path / "my dicom")
    for name in ("series", "masks", "sides", "layers", "slicer"):
        assert f"rankwise convert {tmp_path / name} --output_dir DATA" in advice_for(tmp_path / name)


def test_training_on_such_a_table_gives_the_command(table):
    assert f"rankwise convert {table} " in advice_for(table) + advice_for(table.parent, datalist=str(table))
    assert f"rankwise convert {table.parent}" in advice_for(table.parent)


def test_training_on_bids_gives_the_command(bids):
    assert f"BIDS data. Make a dataset of it: rankwise convert {bids} " in advice_for(bids)

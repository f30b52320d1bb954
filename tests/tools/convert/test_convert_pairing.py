"""`rankwise convert` pairs images and masks by what they share, and asks where that leaves a doubt."""

import json

import numpy as np
import pytest

_ = list(map(pytest.importorskip, ("nrrd", "pydicom")))

from converting import assert_holds, convert  # noqa: E402
from rankwise_tools.convert.volumes import kind_by_content  # noqa: E402
from tools.convert.test_convert_files import BOTH, LIVER, RAS, TUMOUR, save, scan  # noqa: E402


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("ImageTr/case_{n}/ct", "LabelTr/case_{n}/segmentations/{name}"),
        ("Bilder/p{n}/Aufnahme", "Konturen/p{n}/{name}"),
        ("raw/p{n}", "{name}/p{n}"),
        ("p{n}/original/a", "p{n}/drawn/{name}"),
        ("case{n}_raw", "case{n}_{name}"),
        ("input/abdomen_00{n}", "truth/{name}_{n}"),
    ],
)
def test_folders_and_names_in_any_words(image, mask, source):
    for n in (1, 2):
        save(source / f"{image.format(n=n)}.nii.gz", scan(n))
        save(source / f"{mask.format(n=n, name='liver')}.nii.gz", LIVER)
    save(source / f"{mask.format(n=1, name='tumour')}.nii.gz", TUMOUR)
    data = convert(source).succeed()
    assert data.classes == ["liver", "tumour"] and len({*data.description["patients"].values()}) == 2
    for n, (title, label) in enumerate(zip(data.cases, (BOTH, LIVER), strict=True), start=1):
        assert_holds(data.image(title), scan(n), RAS)
        assert_holds(data.label(title), label, RAS)
    assert f"Paired: {image.format(n=1)}.nii.gz with {mask.format(n=1, name='liver')}.nii.gz" in data.text


@pytest.mark.parametrize("image", ["{kind}/p{n}", "p{n}_{kind}"])
def test_channels_in_any_words_with_a_label_map(image, source):
    for n, label in ((1, BOTH), (2, LIVER)):
        for seed, kind in enumerate(("arterial", "venous")):
            save(source / f"{image.format(n=n, kind=kind)}.nii.gz", scan(2 * n + seed))
        save(source / f"truth/p{n}.nii.gz", label)
    data = convert(source).succeed()
    assert data.description["channel_names"] == {"0": "arterial", "1": "venous"}
    assert data.classes == ["label_1", "label_2"]
    assert_holds(data.image("p2", 1), scan(5), RAS)
    assert_holds(data.label("p2"), LIVER, RAS)


def test_a_mask_is_not_given_to_another_patients_image(source):
    for name in ("p1/ct", "p3/ct"):
        save(source / f"{name}.nii.gz", scan())
    for name in ("p1/liver", "p2/liver"):
        save(source / f"{name}.nii.gz", LIVER)
    data = convert(source)
    assert "p2/liver.nii.gz is a mask without an image" in data.errors[0]
    assert len(list(data.folder.glob("labelsT?/*.nii.gz"))) == 1


def test_a_number_that_two_images_have(source):
    for name in ("north_1", "south_1", "north_2"):
        save(source / f"{name}.nii.gz", scan())
    save(source / "liver_1.nii.gz", LIVER)
    assert "could belong to any of north_1, south_1" in convert(source).errors[0]


@pytest.mark.parametrize("name", ["combined_labels", "label", "everything"])
def test_a_label_map_that_repeats_the_masks(name, source):
    for case, label in (("a", BOTH), ("b", LIVER)):
        save(source / case / "ct.nii.gz", scan())
        save(source / case / f"{name}.nii.gz", 3 * label)
        save(source / case / "segmentations/liver.nii.gz", LIVER)
        save(source / case / "segmentations/tumour.nii.gz", TUMOUR * (case == "a"))
    data = convert(source).succeed()
    assert data.classes == ["liver", "tumour"]
    assert_holds(data.label("a"), BOTH, RAS)


def test_a_label_map_that_adds_to_the_masks(source):
    save(source / "a/ct.nii.gz", scan())
    save(source / "a/label.nii.gz", TUMOUR * LIVER)
    save(source / "a/liver.nii.gz", LIVER)
    assert convert(source).succeed().classes == ["label_1", "liver"]


def test_a_map_of_many_organs_is_no_scan(tmp_path):
    save(tmp_path / "organs.nii", np.arange(100, dtype=np.uint8).reshape(5, 5, 4).repeat(8, 0).repeat(8, 1))
    save(tmp_path / "bytes.nii", (scan() % 100).astype(np.uint8))
    assert [kind_by_content(tmp_path / name) for name in ("organs.nii", "bytes.nii")] == ["map", "image"]


def test_test_folders_stay_test_cases(source):
    for seed, (part, case) in enumerate((("Tr", 1), ("Tr", 2), ("Te", 1))):
        save(source / f"Image{part}/c{case}/ct.nii.gz", scan(seed))
        save(source / f"Label{part}/c{case}/liver.nii.gz", LIVER)
    data = convert(source).succeed()
    assert [path.name for path in data.folder.glob("labelsTs/*.gz")] == [f"{data.cases['test/c1']}.nii.gz"]
    assert_holds(data.image("test/c1"), scan(2), RAS)


def test_a_split_beside_the_source_is_carried_over(source):
    for case in range(3):
        save(source / f"s000{case}/ct.nii.gz", scan(case))
        save(source / f"s000{case}/segmentations/liver.nii.gz", LIVER)
    (source / "meta.csv").write_text("image_id;age;split\ns0000;50;test\ns0001;60;val\ns0002;70;train\n")
    data = convert(source).succeed()
    split = json.loads((data.folder / "splits_final.json").read_text())
    assert split == [{"train": [data.cases["s0002"]], "val": [data.cases["s0001"]]}]
    (source / "test.txt").write_text("s0001\ns0002")
    assert "all cases are for testing" in convert(source).errors[0]


@pytest.mark.parametrize(("entity", "suffix"), [("split", "seg-vert_msk"), ("ce", "mask"), ("side", "vertebrae")])
def test_bids_scans_that_differ_in_any_entity(entity, suffix, source):
    for seed, name in enumerate(("sub-1", f"sub-2_{entity}-a", f"sub-2_{entity}-b")):
        save(source / f"rawdata/{name[:5]}/{name}_ct.nii.gz", scan(seed))
        save(source / f"derivatives/{name[:5]}/{name}_{suffix}.nii.gz", LIVER * (seed + 1))
    data = convert(source).succeed()
    for seed, title in enumerate(data.cases):
        assert_holds(data.image(title), scan(seed), RAS)
        assert_holds(data.label(title), LIVER * (seed + 1), RAS)
    assert list(data.description["patients"].values()) == [f"patient_0000{n}" for n in (1, 2, 2)]


def test_bids_runs_are_told_by_the_masks_grid(source):
    for subject, other in ((1, np.eye(4)), (2, RAS)):
        save(source / f"sub-{subject}/anat/sub-{subject}_run-1_T1w.nii.gz", scan(1), other)
        save(source / f"sub-{subject}/anat/sub-{subject}_run-2_T1w.nii.gz", scan(2))
        save(source / f"derivatives/sub-{subject}/anat/sub-{subject}_mask.nii.gz", LIVER)
    data = convert(source)
    assert_holds(data.image("sub-1"), scan(2), RAS)
    assert "sub-2_mask.nii.gz could belong to any of sub-2_run-1_T1w.nii.gz, sub-2_run-2" in data.errors[0]

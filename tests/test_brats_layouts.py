"""BraTS as it is downloaded: layouts, modalities and label codings."""

import json

import nibabel as nib
import numpy as np
import pytest

from rankwise.bundle.options import read_options
from rankwise.data import images
from rankwise.data.data import Data
from rankwise.errors import UserError
from rankwise_tools.data import phantoms
from rankwise_tools.data.rehearsal import guess_bundle

SHAPE = (24, 24, 20)


def read(root, **options):
    return Data(read_options(dataset_dir=root, cache_mode="off", **options), "brats")


def relabel(path, change):
    phantoms.save(path, change(np.asarray(nib.load(path).dataobj)).astype(np.uint8), nib.load(path).affine)


def assert_is_the_phantom(data):
    labels = data.checked.labels
    assert data.checked.channels == ["FLAIR", "T1ce", "T1", "T2"]
    assert len(data.listing.cases) == 2
    for index, case in enumerate(data.listing.cases):
        modalities, tissue = phantoms.brain(index, SHAPE)
        parts, _ = images.read_channels(case.image, case.channels)
        np.testing.assert_array_equal([part.array[0] for part in parts], [*modalities.values()])
        label = images.read_label(case.label).array[0]
        for region, tissues in {"TC": [1, 3], "WT": [1, 2, 3], "ET": [3]}.items():
            np.testing.assert_array_equal(np.isin(label, labels.classes[region]), np.isin(tissue, tissues))


@pytest.mark.parametrize("coding", phantoms.BRATS_VALUES)
def test_each_release_gives_the_same_channels_and_regions(coding, tmp_path):
    data = read(phantoms.write_brats(tmp_path, 2, coding, SHAPE))
    assert data.checked.labels.coding == coding
    assert_is_the_phantom(data)
    assert guess_bundle(str(tmp_path), None) == ("dynunet_ddp" if coding == "decathlon" else "swin_unetr_brats")


def test_grades_and_other_files_are_passed_over(tmp_path):
    phantoms.write_brats(tmp_path, 2, shape=SHAPE)
    for grade, folder in zip(("HGG", "LGG"), sorted(tmp_path.iterdir()), strict=True):
        for other in (f"{folder.name}_pred_seg.nii.gz", f"._{folder.name}_t1.nii.gz", "ROI_t1.nii.gz", "notes.txt"):
            (folder / other).touch()
        (tmp_path / grade).mkdir()
        folder.rename(tmp_path / grade / folder.name)
    (tmp_path / "survival_data.csv").write_text("BraTS18ID,Age,Survival\nBraTS2021_00000,60,300\n")
    assert_is_the_phantom(read(tmp_path))


def test_a_datalists_modalities_are_matched_by_name_and_its_folds_win(tmp_path):
    phantoms.write_brats(tmp_path / "TrainingData", 2, shape=SHAPE)
    entries = []
    for index, order in enumerate((["t2", "t1", "flair", "t1ce"], ["t1ce", "t1", "t2", "flair"])):
        base = f"TrainingData/BraTS2021_{index:05d}/BraTS2021_{index:05d}"
        entries.append(
            {"fold": 1 - index, "image": [f"{base}_{m}.nii.gz" for m in order], "label": f"{base}_seg.nii.gz"}
        )
    (tmp_path / "folds.json").write_text(json.dumps({"training": entries}))
    data = read(tmp_path, datalist=tmp_path / "folds.json")
    assert_is_the_phantom(data)
    assert [case.name for case in data.part("val")] == ["BraTS2021_00001"]
    assert guess_bundle(str(tmp_path), None) == "swin_unetr_brats"


def test_2023_names_give_the_patient_and_allow_a_cavity(tmp_path):
    phantoms.write_brats(tmp_path, 2, "brats2023", SHAPE)
    relabel(next(tmp_path.glob("*/*-seg.nii.gz")), lambda label: np.where(np.arange(20) == 0, 4, label))
    data = read(tmp_path)
    assert_is_the_phantom(data)
    assert [case.group for case in data.listing.cases] == ["BraTS-GLI-00000", "BraTS-GLI-00001"]


def test_a_missing_modality_names_the_case(tmp_path):
    phantoms.write_brats(tmp_path, 2, shape=SHAPE)
    next(tmp_path.glob("*1/*_t1ce.nii.gz")).unlink()
    with pytest.raises(UserError, match=r"BraTS2021_00001: .* has no T1ce file"):
        read(tmp_path).part("train")


def test_an_ambiguous_coding_is_an_error_that_the_option_settles(tmp_path):
    phantoms.write_brats(tmp_path, 2, shape=SHAPE)
    for path in tmp_path.glob("*/*_seg.nii.gz"):
        relabel(path, lambda label: np.minimum(label, 3))
    with pytest.raises(UserError, match=r"ambiguous.*Set label_coding"):
        read(tmp_path).part("train")
    assert_is_the_phantom(read(tmp_path, label_coding="brats2023"))


@pytest.mark.parametrize("value", [3, 7])
def test_an_unknown_value_names_the_case(value, tmp_path):
    phantoms.write_brats(tmp_path, 3, shape=SHAPE)
    relabel(next(tmp_path.glob("*2/*_seg.nii.gz")), lambda label: np.where(label == 4, value, label))
    with pytest.raises(UserError, match=rf"BraTS2021_00002: .* unknown label values \[{value}\]"):
        read(tmp_path).part("train")

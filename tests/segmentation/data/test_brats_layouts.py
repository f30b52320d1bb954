"""BraTS as it is downloaded: layouts, modalities and label codings."""

import json

import nibabel as nib
import numpy as np
import pytest
import torch

from rankwise.bundle.options import read_options
from rankwise.errors import UserError
from rankwise.segmentation.data import images
from rankwise.segmentation.data.data import Data, Expected
from rankwise.segmentation.data.labels import Labels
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


def edition(root, task, values=(0, 1, 2, 3), extra=0):
    """Two cases named as in that task. `values` are by tissue, and a corner of the first case gets `extra`."""
    phantoms.write_brats(root, 2, "brats2023", SHAPE)
    for index, path in enumerate(sorted(root.glob("*/*-seg.nii.gz"))):
        corner = np.zeros(SHAPE, int)
        corner[0, 0, 0] = 0 if index else extra
        relabel(path, lambda label, corner=corner: np.array(values)[label] + corner)
    for path in sorted(root.rglob("*"), reverse=True):
        path.rename(path.with_name(path.name.replace("BraTS-GLI", task)))
    return root


def test_the_paediatric_task_of_2024_has_its_own_regions(tmp_path):
    data = read(edition(tmp_path, "BraTS-PED", (0, 2, 4, 1), extra=3))
    labels = data.checked.labels
    assert {name: sorted(own) for name, own in labels.classes.items()} == {
        "TC": [1, 2, 3],
        "WT": [1, 2, 3, 4],
        "ET": [1],
    }
    logits = torch.tensor([[-1, -1, 1, 1], [-1, 1, 1, 1], [-1, -1, -1, 1.0]])
    assert labels.to_values(labels.decide(logits).numpy()).tolist() == [0, 4, 2, 1]


@pytest.mark.parametrize(("task", "extra"), [("GLI", 4), ("MET", 4), ("MET", 0), ("MEN", 0), ("SSA", 0)])
def test_the_other_editions_have_the_regions_of_2023(task, extra, tmp_path):
    assert_is_the_phantom(read(edition(tmp_path, f"BraTS-{task}", extra=extra)))


def test_paediatric_cases_without_label_4_are_asked_for_their_coding(tmp_path):
    options = read_options(dataset_dir=edition(tmp_path, "BraTS-PED"), cache_mode="off")
    for model in (None, Labels.of_brats("brats2024ped")):
        with pytest.raises(UserError, match="Set label_coding to brats2023 or brats2024ped"):
            Data(options, "brats", expected=lambda model=model: Expected(labels=model)).part("train")
    assert_is_the_phantom(read(tmp_path, label_coding="brats2023"))


@pytest.mark.parametrize(
    ("task", "message"), [("site", "brats2024ped"), ("BraTS-SSA", "brats2024ped"), ("BraTS-MEN-RT", "MEN-RT has one")]
)
def test_a_label_4_of_unknown_meaning_and_the_radiotherapy_task_are_refused(task, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(edition(tmp_path, task, extra=4)).part("train")


@pytest.mark.parametrize(
    ("names", "coding"),
    [
        (["enhancing tumor", "non-enhancing", "cyst", "edema"], "brats2024ped"),
        (["NETC", "SNFH", "ET", "RC"], "brats2023"),
        (["enhancing tumor", "edema", "necrosis", "cavity"], None),
    ],
)
def test_label_names_settle_the_coding(names, coding, tmp_path):
    edition(tmp_path, "site", extra=4)
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": dict(enumerate(["background", *names]))}))
    labels = read(tmp_path).inspection.labels
    assert (labels and labels.coding) == coding

"""A split or list that lies beside the data is used, or the run stops. No image is opened, so the files are empty."""

import json
import zipfile

import pytest

from rankwise.segmentation.data import splits
from rankwise.segmentation.data.layouts import discover

NAMES = [f"case_{number:02}" for number in range(1, 7)]
TRAIN, VAL, TEST = NAMES[:3], NAMES[3:5], NAMES[5:]
PARTS = {"train": TRAIN, "val": VAL, "test": TEST}
ROWS = [(name, part) for part, names in PARTS.items() for name in names]
THREE = [{"train": [n for n in NAMES if n not in NAMES[k::3]], "val": NAMES[k::3]} for k in range(3)]


def lines(rows, form="{}"):
    return "".join((form.format(*row) if isinstance(row, tuple) else form.format(row)) + "\n" for row in rows)


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (root / name).write_bytes(text if isinstance(text, bytes) else text.encode())


def beside(root, files, names=NAMES, labelled=True, **arguments):
    write(root, {file: "" for n in names for file in (f"imagesTr/{n}_0000.nii.gz", f"labelsTr/{n}.nii.gz")} | files)
    return discover(str(root), None, labelled, **arguments)


def errors(listing):
    return " ".join(problem.message for problem in listing.problems if problem.is_error)


def split_of(listing):
    assert not errors(listing)
    return splits.listed_split(listing.cases) or (listing.split_file and splits.read_split(listing.split_file))


PAIR = "imagesTr/{0}_0000.nii.gz{1}labelsTr/{0}.nii.gz"
ONE_SPLIT = {
    "names": {f"{part}.txt": lines(names) for part, names in PARTS.items()},
    "a folder of lists": {f"splits/{part}_ids.list": lines(names, "{}.h5\r") for part, names in PARTS.items()},
    "pairs of paths": {f"{p}_list.txt": lines([(n, " ") for n in names], PAIR) for p, names in PARTS.items()},
    "only what is held out": {"valid.csv": "id\n" + lines(VAL), "hospital_testset.txt": lines(TEST).encode("utf-16")},
    "one line": {"val.txt": ", ".join(VAL), "trainval.txt": lines(TRAIN + VAL), "holdout.txt": "6"},
    "a column": {"meta.csv": "Our study;;\nimage_id;age;split\n" + lines(ROWS, "{};50;{}")},
    "a column by its values": {"participants.tsv": "participant_id\tcohort\n" + lines(ROWS, "{}\t{}")},
    "row numbers": {
        "sides.csv": ",case,set\n" + lines([(k + 1, *row) for k, row in enumerate(ROWS[::-1])], "{},{},{}")
    },
    "no header": {"assignment.txt": lines(ROWS, "{} {}")},
    "ticks": {"m.csv": "id,is_val,is_test\n" + lines([(n, n in VAL, int(n in TEST)) for n in NAMES], "{},{},{}")},
    "a column for each part": {"split.csv": "train,val,test\ncase_01,case_04,case_06\ncase_02,case_05\ncase_03\n"},
    "JSON": {"our_split.json": PARTS | {"seed": 1}},
    "JSON by case": {"sides.json": dict(ROWS)},
    "JSON of numbers": {"splits.json": {"train_ids": [1, 2, 3], "val_ids": [4, 5], "test_ids": [6]}},
    "YAML": {"data.yaml": "".join(f"{part}:\n" + lines(names, "  - {}") for part, names in PARTS.items())},
    "dataset.json": {"dataset.json": {"channel_names": {"0": "CT"}, "val": VAL, "test": TEST}},
    "lists of files": {f"{p}.csv": "image,label\n" + lines([(n, ",") for n in v], PAIR) for p, v in PARTS.items()},
}
ONE_SPLIT["held-out lists of files"] = {k: v for k, v in ONE_SPLIT["lists of files"].items() if k != "train.csv"}


@pytest.mark.parametrize("form", ONE_SPLIT)
def test_training_validation_and_test_cases(form, tmp_path):
    listing = beside(tmp_path, ONE_SPLIT[form])
    short = [{side: [name[:7] for name in names] for side, names in fold.items()} for fold in split_of(listing)]
    assert short == [{"train": TRAIN, "val": VAL}] and len(listing.cases) == 5
    assert str(tmp_path / "imagesTr/case_06_0000.nii.gz") in [case.image[0] for case in listing.tests]
    assert "split by" in listing.source and "not used" not in listing.source


@pytest.mark.parametrize(
    "files",
    [
        {"my_folds.json": THREE},
        {"splits_final.json": THREE, "splits_final.pkl": "", "splits_copy.json": THREE},
        {"cv.json": {f"fold_{k}": fold for k, fold in enumerate(THREE)}},
        {"cv.json": {f"fold{k}": fold["val"] for k, fold in enumerate(THREE)}},
        {"folds.csv": "BraTS21ID,kfold\n" + lines([(name, k % 3) for k, name in enumerate(NAMES)], "{},{}")},
        {f"splits/fold{k}/{side}.txt": lines(fold[side]) for k, fold in enumerate(THREE) for side in fold},
        {f"val_fold{k}.txt": lines(fold["val"]) for k, fold in enumerate(THREE)},
    ],
)
def test_folds(files, tmp_path):
    assert split_of(beside(tmp_path, files)) == THREE


def test_a_list_of_patients_holds_out_all_their_scans(tmp_path):
    names = [f"patient{patient}_frame{frame}" for patient in (1, 2, 10) for frame in (1, 2)]
    listing = beside(tmp_path, {"test.txt": "Patient1"}, names)
    assert [case.name for case in listing.tests] == names[:2] and len(listing.cases) == 4


def test_cases_that_the_training_list_lacks_are_not_trained_on_and_need_no_label(tmp_path):
    listing = beside(tmp_path, {"train.txt": lines(TRAIN), "imagesTr/extra_0000.nii.gz": ""})
    assert [case.name for case in listing.cases] == TRAIN and not errors(listing)


def test_folders_called_train_and_test(tmp_path):
    kinds = ("flair", "t1", "t1ce", "t2", "seg")
    write(tmp_path, {f"{part}/{name}/{name}_{kind}.nii": "" for name, part in ROWS for kind in kinds})
    assert split_of(discover(str(tmp_path), None, True)) == [{"train": TRAIN, "val": VAL}]


def test_a_folder_of_validation_cases(tmp_path):
    files = {f"{side}Val/{name}.nii": "" for side in ("images", "labels") for name in VAL}
    assert split_of(beside(tmp_path / "data", files, TRAIN)) == [{"train": TRAIN, "val": VAL}]
    write(tmp_path, {"split.json": [{"train": TRAIN[1:], "val": TRAIN[:1]}]})
    assert len(beside(tmp_path / "data", files, TRAIN, begun=tmp_path / "split.json").cases) == 3


def test_test_images_that_are_numbered_like_training_cases(tmp_path):
    listing = beside(tmp_path, {"imagesTs/case_01_0000.nii.gz": "", "test.txt": "case_01"})
    assert len(listing.cases) == 6 and not errors(listing)


STOPS = {
    "other names": ({"test.txt": "liver_6"}, "names 'liver_6', which is no case"),
    "a misspelt name": ({"test.txt": "case_05\ncase_6x"}, "names 'case_6x'"),
    "both sides": ({"train.txt": lines(NAMES), "val.txt": lines(VAL)}, "case_04 is both for training and"),
    "two splits": ({"splits_final.json": THREE, "val.txt": lines(VAL)}, "split in different ways"),
    "two files of folds": ({"a.json": THREE, "b.json": THREE[::-1]}, "split in different ways"),
    "unknown parts": ({"meta.csv": "case,split\n" + lines(NAMES, "{},A")}, "has the fold 'A'"),
    "a pickle": ({"splits_final.pkl": "x"}, ".pkl files are not read"),
    "broken JSON": ({"ours.json": json.dumps(PARTS)[:-1]}, "not valid JSON"),
    "an empty export": ({"cases.csv": ""}, "does not say which"),
    "a broken second list": ({"test.csv": "image,label\n,x.nii\n"}, "names no image"),
    "test images twice": ({"imagesTs/x.nii": "", "imagesTs/x.nii.gz": ""}, "test cases must be known"),
}


@pytest.mark.parametrize("fault", STOPS)
def test_what_cannot_be_followed_stops_a_new_run_only(fault, tmp_path):
    files, message = STOPS[fault]
    assert message in errors(beside(tmp_path / "data", files))
    write(tmp_path, {"split.json": THREE})
    listing = beside(tmp_path / "data", files, begun=tmp_path / "split.json")
    assert not errors(listing) and len(listing.cases) == 6


def test_a_workbook_with_a_split_column(tmp_path):
    with zipfile.ZipFile(tmp_path / "patients.xlsx", "w") as workbook:
        workbook.writestr("xl/sharedStrings.xml", "<si><t>Split</t></si>")
    assert "patients.xlsx seems to split" in errors(beside(tmp_path, {}))


def test_a_given_split_or_list_settles_it(tmp_path):
    listing = beside(tmp_path, {"val.txt": "nobody", "test.txt": lines(TEST)}, has_split=True)
    assert not listing.problems and len(listing.cases) == 6 and [case.name for case in listing.tests] == TEST
    write(tmp_path, {"mine.csv": "image,label\n" + PAIR.format(NAMES[0], ",")})
    assert not discover(str(tmp_path), str(tmp_path / "mine.csv"), True).problems


@pytest.mark.parametrize(("begun", "cases"), [(THREE, 6), ([{"train": TRAIN, "val": VAL}], 5)])
def test_a_run_goes_on_as_it_began(begun, cases, tmp_path):
    write(tmp_path, {"split.json": begun})
    listing = beside(tmp_path / "data", ONE_SPLIT["names"], begun=tmp_path / "split.json")
    assert not errors(listing) and len(listing.cases) == cases
    assert splits.listed_split(listing.cases) == (begun if cases == 5 else None)


def test_pretraining_keeps_the_test_cases_out(tmp_path):
    assert [case.name for case in beside(tmp_path, ONE_SPLIT["a column"], labelled=False).tests] == TEST
    assert "no case" in errors(beside(tmp_path / "other", {"test.txt": "liver_6"}, labelled=False))


def test_ordinary_files_change_nothing(tmp_path):
    files = {
        "participants.tsv": "participant_id\tgroup\tcovid_test\n" + lines(NAMES, "{}\ttest\tyes"),
        "name_mapping.csv": "Grade,BraTS_2019_subject_ID,BraTS_2020_subject_ID\n" + lines(NAMES, "HGG,NA,{}"),
        "name_mapping_validation_data.csv": "BraTS_2020_subject_ID\nBraTS20_Validation_001\n",
        "survival_info.csv": "Brats20ID,Age,Survival_days\n" + lines(TRAIN, "{},60,289"),
        "train_labels.csv": "BraTS21ID,MGMT_value\n" + lines(TRAIN, "{},1"),
        "test_results.csv": "case,fold,dice\n" + lines(VAL, "{},0,0.9"),
        "README.txt": "Split into train, val, test as you like. case_01 is noisy.",
        "folder_notes.txt": "Größe: case_02".encode("cp1252"),
        "test_protocol.txt": "Scan 2 phantoms",
        "config.yaml": "train:\n  epochs: 3\ntest: [flip]\n",
        "clinical.xlsx": "PK",
    }
    listing = beside(tmp_path, files)
    assert not (listing.problems or listing.tests or split_of(listing)) and len(listing.cases) == 6


@pytest.mark.real_data
@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("name", ["ACDC", "CHAOS", "OpenKBP", "Task04_Hippocampus"])
def test_the_public_sets(name, labelled, real_data):
    listing = discover(str(real_data / name), None, labelled)
    assert not listing.problems and len(listing.cases) == len(list((real_data / name / "labelsTr").glob("[!.]*")))

"""A case that is listed for testing is never trained on."""

import json

import pytest

import forms
from rankwise import Data, UserError
from rankwise.bundle.options import read_options
from rankwise_tools.data import phantoms

CASES = forms.organs(7)
FIRST, *OTHERS = CASES


def data_of(root, kind="labelled", **options):
    return Data(read_options(dataset_dir=root, cache_mode="off", **options), kind)


def trained(root, kind="labelled", **options):
    return [case.name for case in data_of(root, kind, **{"fold": "all", **options}).part("train")]


def listed(root, test):
    entries = forms.write_files(root, CASES)
    entries = [entry | {"name": name, "patient": f"P{name}"} for name, entry in zip(CASES, entries, strict=True)]
    (root / "dataset.json").write_text(json.dumps({"training": entries, "test": test}))


def save_test_image(root, name, image):
    (root / "imagesTs").mkdir(exist_ok=True)
    phantoms.save(root / "imagesTs" / name, image, CASES[FIRST][2])


@pytest.mark.parametrize(
    "test",
    [
        f"images/{FIRST}.nii.gz",
        {"image": [f".\\images\\{FIRST}.nii.gz"]},
        "imagesTs/copy.nii",
        {"image": "imagesTs/absent.nii.gz", "patient": f"P{FIRST}"},
    ],
)
def test_by_file_voxels_or_patient(test, tmp_path):
    listed(tmp_path, [])
    whole = data_of(tmp_path).checked.split
    listed(tmp_path, [test])
    save_test_image(tmp_path, "copy.nii", CASES[FIRST][0])
    assert trained(tmp_path) == OTHERS
    assert data_of(tmp_path).checked.split == [
        {"train": [name for name in fold["train"] if name != FIRST], "val": fold["val"]} for fold in whole
    ]


@pytest.mark.parametrize("kind", ["labelled", "unlabelled"])
def test_the_folder_of_test_images(kind, tmp_path):
    forms.nnunet(tmp_path, CASES)
    save_test_image(tmp_path, "copy_0000.nii.gz", CASES[FIRST][0])
    save_test_image(tmp_path, f"{OTHERS[0]}_0000.nii.gz", CASES[FIRST][0] + 1)  # numbered alike, but another scan
    assert sorted(name[-len(FIRST) :] for name in trained(tmp_path, kind)) == OTHERS
    assert len(trained(tmp_path / "imagesTs", "unlabelled")) == 2


def test_pretraining_leaves_out_a_lists_test_images(tmp_path):
    listed(tmp_path, [f"images/{FIRST}.nii.gz"])
    assert trained(tmp_path, "unlabelled") == OTHERS
    assert trained(tmp_path, "unlabelled", datalist=tmp_path / "dataset.json") == OTHERS


@pytest.mark.parametrize("kind", ["labelled", "unlabelled"])
def test_nothing_is_left(kind, tmp_path):
    listed(tmp_path, [f"images/{name}.nii.gz" for name in CASES])
    with pytest.raises(UserError, match=r"of a test case|are for testing"):
        trained(tmp_path, kind)


@pytest.mark.parametrize("kind", ["labelled", "unlabelled"])
def test_a_run_that_began_with_a_test_case_goes_on(kind, tmp_path, caplog):
    listed(root := tmp_path / "data", [f"images/{FIRST}.nii.gz"])
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/step_000000003.pt").touch()
    (tmp_path / "run.json").write_text("{}")
    (tmp_path / "split.json").write_text(json.dumps([{"train": list(CASES), "val": []}]))
    assert trained(root, kind, output_dir=tmp_path) == list(CASES)
    assert "cannot test its model" in caplog.text


def test_a_test_image_that_cannot_be_read_stops_a_new_run(tmp_path):
    forms.nnunet(tmp_path, CASES)
    save_test_image(tmp_path, "copy_0000.nii", CASES[FIRST][0])
    path = tmp_path / "imagesTs/copy_0000.nii"
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(UserError, match=r"A test image must be read.*copy_0000\.nii"):
        trained(tmp_path)


@pytest.mark.parametrize("folder", ["", "imagesTr"])
@pytest.mark.parametrize("form", ["splits_final.json", "val.txt", "more images", "table"])
def test_pretraining_holds_out_what_fine_tuning_does(form, folder, tmp_path):
    forms.nnunet(tmp_path, CASES, split=[{"train": OTHERS[1:], "val": [FIRST, OTHERS[0]]}] * (form[0] == "s"))
    if form == "val.txt":
        (tmp_path / "val.txt").write_text("\n".join(OTHERS[:3]))
        (tmp_path / "test.txt").write_text(FIRST)
    elif form == "more images":
        forms.nnunet(tmp_path, CASES, unlabelled=["a", "b"])
        for number, name in enumerate("ab", 1):
            save_test_image(tmp_path, f"{name}_0000.nii.gz", CASES[FIRST][0] + number)
    elif form == "table":
        rows = [f"{n}x,imagesTr/{n}_0000.nii.gz,labelsTr/{n}.nii.gz,P{at // 2}" for at, n in enumerate(CASES)]
        (tmp_path / "cases.csv").write_text("\n".join(["name,image,label,patient", *rows]))
    tuning, pretraining = data_of(tmp_path, fold=0), data_of(tmp_path / folder, "unlabelled", fold=0)
    own = {side: {case.image[0] for case in tuning.part(side)} for side in ("train", "val")}
    own["train"] |= {str(path) for path in (tmp_path / folder).glob("imagesTs/*")}
    assert {side: {case.image[0] for case in pretraining.part(side)} for side in own} == own

"""Finding cases and their folds. No image is opened, so the files are empty."""

import json
import unicodedata
from pathlib import Path

import pytest

from rankwise.bundle.options import read_options
from rankwise.errors import UserError
from rankwise.reading import read_json, read_text
from rankwise.segmentation.data import data, splits
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.data.layouts import discover
from rankwise.segmentation.data.listing import Case


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def found(listing, root):
    def short(path):
        return path and str(Path(path).relative_to(root))

    return {case.name: (*map(short, case.image), short(case.label)) for case in listing.cases}


def from_list(root, text, name="list.csv", encoding="utf-8", labelled=True):
    (root / name).write_bytes((text if isinstance(text, str) else json.dumps(text)).encode(encoding))
    return discover(str(root), str(root / name), labelled)


def listing_for(root, kind="labelled", channels=None, **options):
    options = read_options(dataset_dir=root, **{"output_dir": root.parent / "out", **options})
    source = data.Data(options, kind, for_inference=channels is not None, expected=lambda: data.Expected(channels))
    return source.listing


def test_folders_are_paired_by_name_whatever_the_ending_or_role(tmp_path):
    touch(tmp_path, "Images/a.NII.GZ", "Images/img7.nii", "Images/b.v2_image.hdr", "Images/b.v2_image.img")
    touch(tmp_path, "masks/a.nrrd", "masks/label7.nii", "masks/b.v2_seg.mha", "masks/._a.nrrd", "masks/notes.txt")
    listing = discover(str(tmp_path), None, True)
    assert not listing.problems
    assert found(listing, tmp_path) == {
        "a": ("Images/a.NII.GZ", "masks/a.nrrd"),
        "b.v2_image": ("Images/b.v2_image.hdr", "masks/b.v2_seg.mha"),
        "img7": ("Images/img7.nii", "masks/label7.nii"),
    }


def test_numbers_are_channels_only_where_the_labels_say_so(tmp_path):
    touch(tmp_path, "images/a_0000.nii", "images/a_0001.nii", "labels/a.nii")
    touch(tmp_path, "images/b_0000.nii", "images/b_0001.nii", "labels/b_0000.nii", "labels/b_0001.nii")
    touch(tmp_path, "images/gap_0000.nii", "images/gap_0002.nii", "labels/gap.nii", "images/x.nii", "labels/y.nii")
    listing = discover(str(tmp_path), None, True)
    assert found(listing, tmp_path)["a"] == ("images/a_0000.nii", "images/a_0001.nii", "labels/a.nii")
    assert found(listing, tmp_path)["b_0001"] == ("images/b_0001.nii", "labels/b_0001.nii")
    assert sorted(problem.case for problem in listing.problems) == ["gap", "x", "y"]


@pytest.mark.parametrize(
    ("files", "kind", "channels", "names"),
    [
        (["s_0000", "s_0001", "s_0002"], "unlabelled", None, ["s_0000", "s_0001", "s_0002"]),
        (["s_0000", "s_0001"], "labelled", ["CT"], ["s_0000", "s_0001"]),
        (["s_0000", "s_0001"], "labelled", ["T2", "ADC"], ["s"]),
        (["a_0000", "b_0000"], "labelled", ["CT"], ["a", "b"]),
        (["a_0000", "a_0001", "b_0000", "b_0001"], "labelled", ["CT"], ["a", "b"]),
        (["p1/image", "p2/image"], "labelled", ["CT"], ["p1_image", "p2_image"]),
    ],
)
def test_the_cases_of_a_folder_without_labels(files, kind, channels, names, tmp_path):
    touch(tmp_path, *(f"{name}.nii.gz" for name in files))
    assert [case.name for case in listing_for(tmp_path, kind, channels).cases] == names


def test_predictions_inside_the_input_folder_are_no_cases(tmp_path):
    touch(tmp_path, "p1/a.nii", "predictions/a.nii.gz", "predictions/inference.log")
    assert found(listing_for(tmp_path, channels=["CT"]), tmp_path) == {"a": ("p1/a.nii", None)}


def test_channels_are_matched_to_the_models_by_name(tmp_path):
    touch(tmp_path, "imagesTs/a_0000.nii", "imagesTs/a_0001.nii")
    (tmp_path / "dataset.json").write_text('{"channel_names": {"1": "T2", "0": "ADC", "remark": "checked"}}')
    assert listing_for(tmp_path, channels=["T2", "adc"]).cases[0].channels == [1, 0]


@pytest.mark.parametrize(
    "spelling",
    [
        "scans/é #1.nii",
        "./scans/é #1.nii",
        ".\\scans\\é #1.nii",
        "C:\\Users\\lab\\study\\scans\\é #1.nii",
        "\\\\server\\share\\scans\\é #1.nii",
        "/old/disk/scans/é #1.nii",
        ' "scans/é #1.nii" ',
        unicodedata.normalize("NFD", "scans/é #1.nii"),
        "{root}/scans/é #1.nii",
    ],
)
def test_spellings_of_a_path(spelling, tmp_path):
    touch(tmp_path, "scans/é #1.nii")
    listing = from_list(tmp_path, [spelling.format(root=tmp_path)], "list.json", labelled=False)
    assert found(listing, tmp_path) == {"é #1": ("scans/é #1.nii", None)}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("image,label,fold,patient\né.nii,l/é.nii,1,007\n", "utf-8"),
        ("image;label;fold;patient\r\né.nii;l/é.nii;1,0;007\r\n;;;\r\n", "utf-8"),
        ("sep=;\nOur study;;;\n\nImage path;Label path;Fold;Patient ID\né.nii;l\\é.nii;1.0;007", "utf-8-sig"),
        ("group\t fold\t mask\t image\r007\t 1\t l/é.nii\t é.nii\r", "utf-16"),
        (',image,image_date,label,split,fold,subject\n0,é.nii,01/02/2024,l/é.nii,train,1,"007"\n', "utf-8"),
    ],
)
def test_tables_as_people_save_them(text, encoding, tmp_path):
    touch(tmp_path, "é.nii", "l/é.nii")
    assert from_list(tmp_path, text, encoding=encoding).cases == [
        Case("é", [str(tmp_path / "é.nii")], str(tmp_path / "l/é.nii"), 1, "007")
    ]


def test_regions_whose_keys_were_sorted_are_refused():
    with pytest.raises(UserError, match="paints core with a value outside it"):
        Labels.of_dataset({"labels": {"background": 0, "core": 2, "whole": [1, 2]}, "regions_class_order": [1, 2]}, ())


def test_unseen_characters_make_no_second_patient(tmp_path):
    listing = from_list(tmp_path, "image,label,patient\na.nii,l.nii,P 1\nb.nii,m.nii,P\xa01\u200b\n")
    assert [case.group for case in listing.cases] == ["P 1", "P 1"]


def test_several_image_columns_are_channels_and_test_rows_do_not_train(tmp_path):
    text = "image_t2,image_adc,label,fold,split\na_t2.nii,a_adc.nii,a.nii,0,train\nb_t2.nii,b_adc.nii,,1,test\n"
    assert found(from_list(tmp_path, text), tmp_path) == {"a": ("a_t2.nii", "a_adc.nii", "a.nii")}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("list.csv", "scan,truth\na.nii,b.nii\n", "no column named image"),
        ("list.csv", "image,label\na.nii,b.nii\n,c.nii\n", "Line 3"),
        ("list.csv", "image,label\na,1.nii,b.nii\n", "Line 2 .* more cells"),
        ("list.csv", "image,label,fold\na.nii,b.nii,second\n", "the fold 'second'"),
        ("list.csv", "image,label\n", "Found no cases"),
        ("list.xlsx", "PK", "Save its sheet as CSV"),
        ("list.json", '{"training": ["C:\\scans\\a.nii"]}', "line 1, column 18.*doubled backslashes"),
        ("list.json", {"training": [{"img": "a.nii"}]}, "At training.0: 'image' is a required"),
        ("list.json", {"dataset": {"a": {"label": "a.nii"}}}, "At dataset.a: 'images' is a required"),
        ("list.json", {"channel_names": {"0": None}}, "At channel_names.0"),
        ("list.json", "3", "the top level"),
    ],
)
def test_a_list_that_cannot_be_read_says_where(name, text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        from_list(tmp_path, text, name)


def test_a_case_without_a_label_of_its_own_is_named(tmp_path):
    listing = from_list(tmp_path, "image,label\na.nii,\nb.nii,b.nii\nc.nii,l/c.nii\n")
    assert [problem.case for problem in listing.problems] == ["a", "b"]


def test_a_list_without_labels_has_the_test_images_that_exist(tmp_path):
    touch(tmp_path, "a.nii", "b.nii")
    listing = from_list(tmp_path, {"training": ["a.nii"], "test": ["b.nii", "c.nii"]}, "list.json", labelled=False)
    assert [case.name for case in listing.cases] == ["a", "b"]


def test_a_list_is_found_in_the_folder_or_may_stand_for_it(tmp_path):
    listed = from_list(tmp_path, "image,label\na.nii,b.nii\n").cases
    assert discover(str(tmp_path), None, True).cases == discover(str(tmp_path / "list.csv"), None, True).cases == listed
    from_list(tmp_path, "image,label\na.nii,b.nii\n", "other.tsv")
    with pytest.raises(UserError, match="Pick one with --datalist"):
        discover(str(tmp_path), None, True)


def test_too_many_cases_are_refused_before_any_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("rankwise.segmentation.data.listing.MOST_CASES", 2)
    touch(tmp_path, "a.nii", "b.nii", "c.nii")
    with pytest.raises(UserError, match="3 cases; the limit is 2"):
        listing_for(tmp_path, "unlabelled")


@pytest.mark.parametrize("name", ["list.csv", "list.json"])
def test_a_long_list_is_refused_before_its_rows_are_looked_at(name, tmp_path, monkeypatch):
    monkeypatch.setattr("rankwise.segmentation.data.listing.MOST_CASES", 2)
    with pytest.raises(UserError, match=f"{name} has 3 cases; the limit is 2"):
        from_list(tmp_path, "image,label\n" + ",faulty\n" * 3 if name == "list.csv" else [0, 0, 0], name)


def folders_with(root, files):
    touch(root, *(f"{folder}/{name}.nii" for folder in ("images", "labels") for name in "ab"))
    for name, text in files.items():
        (root / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return discover(str(root), None, True)


ROWS = "images/a.nii,labels/a.nii,train\nimages/b.nii,labels/b.nii,test\n"
TABLE = "image,label,split\n" + ROWS
A, B = ({"image": f"images/{name}.nii", "label": f"labels/{name}.nii"} for name in "ab")
JSON = json.dumps({"training": [A], "test": [B]})


@pytest.mark.parametrize(
    "files",
    [
        {"cases.csv": TABLE, "dataset.json": '{"channel_names": {"0": "CT"}}'},
        {"cases.txt": TABLE.replace(",", "\t").encode("utf-16")},
        {"cases.json": json.dumps([A, B | {"split": "test"}])},
        {"cases.json": json.dumps({"training": [A | {"Split": "train"}, B | {"Split": "test", "fold": 1}]})},
    ],
)
def test_a_list_beside_folders_keeps_its_test_cases_out(files, tmp_path):
    listing = folders_with(tmp_path, files)
    assert [case.name for case in listing.cases] == ["a"]
    assert listing.source == f"the list {tmp_path / next(iter(files))}"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("cases.csv", "image,label,split\n,,(train or test)\n" + ROWS, "Line 2 of .*cases.csv names no image"),
        ("cases.csv", "image,label,subset\n" + ROWS, "'subset' .* marks test rows"),
        ("cases.csv", "image,label,mask\na.nii,b.nii,c.nii\n", "two labels, b.nii and c.nii"),
        ("cases.json", JSON[:-1] + ",}", "cases.json is not valid JSON"),
        ("cases.json", JSON.replace('"', "'"), "cases.json is not valid JSON"),
        ("cases.json", JSON.replace('"test"', '"training"'), "'training' has two values"),
    ],
)
def test_a_faulty_list_beside_folders_stops_the_run(name, text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        folders_with(tmp_path, {name: text})


def test_files_that_were_not_used_are_named(tmp_path):
    files = {"ages.csv": "file,age\na.nii,3", "notes.json": "[" * 100_000, "sides.csv": "case,split\nb,test"}
    listing = folders_with(tmp_path, files | {"README.txt": "image, label"})
    assert listing.source == "images/ and labels/, split by sides.csv (not used: ages.csv, notes.json)"
    assert [case.name for case in listing.cases] == ["a"] and not listing.problems


def test_a_section_that_would_hold_cases_out_must_have_a_known_name(tmp_path):
    (problem,) = folders_with(tmp_path, {"dataset.json": json.dumps({"training": [A], "val": [B]})}).problems
    assert problem.is_error and "under 'val'" in problem.message


def test_a_second_list_gives_its_test_rows(tmp_path):
    listing = folders_with(tmp_path, {"dataset.json": json.dumps({"training": [A, B]}), "more.csv": TABLE})
    assert [case.name for case in listing.cases] == ["a"] and not listing.problems


BRATS = [f"p/p_{kind}.nii" for kind in ("flair", "t1", "t1ce", "t2", "seg")]


@pytest.mark.parametrize(
    ("files", "labelled"),
    [
        (["images/x.nii", "labels/x.nii", "labels/x.nii.gz"], True),
        (["labels/x_seg.nii", "images/x_image.nii", "images/x_img.nii"], True),
        (["x_0000.nii", "x_0000.nii.gz"], False),
        ([*BRATS, "p/p_seg.nii.gz"], True),
        ([*BRATS, "p/p_t1gd.nii"], False),
    ],
)
def test_two_files_for_one_case(files, labelled, tmp_path):
    touch(tmp_path, *files)
    with pytest.raises(UserError, match="are the same case") as error:
        discover(str(tmp_path), None, labelled, for_inference=not labelled)
    assert files[-1] in str(error.value)


@pytest.mark.parametrize("depth", [101, 900, 100_000])
def test_deeply_nested_json(depth, tmp_path):
    (tmp_path / "deep.json").write_text("[" * depth + "]" * depth)
    with pytest.raises(UserError, match=r"deep\.json is nested over 100 levels"):
        read_json(tmp_path / "deep.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_short_files_in_the_promised_encodings(encoding, tmp_path):
    for word in ("a", "é", "Größe", "ação", "naïve", "Œuvre", "Þór", "5 µm³", "«\xa0Été\xa0»", "Hämäläinen"):
        (tmp_path / "text").write_bytes(f"image,patient\r\na.nii,{word}\r\n".encode(encoding))
        assert read_text(tmp_path / "text") == f"image,patient\na.nii,{word}\n"


@pytest.mark.parametrize(
    ("word", "encoding"), [("李", "gbk"), ("CT肝脏", "gbk"), ("김철수", "cp949"), ("Иванов", "cp1251"), ("é", "cp1252")]
)
def test_no_code_page_is_guessed(word, encoding, tmp_path):
    (tmp_path / "cases.csv").write_bytes(("a.nii,a\n" * 30_000 + f"b.nii,{word}\n").encode(encoding))
    with pytest.raises(UserError, match=r"cases\.csv is not UTF-8.*Save it as UTF-8"):
        read_text(tmp_path / "cases.csv")


def named(*names, **fields):
    return [
        Case(name, [], **{key: values[index] for key, values in fields.items()}) for index, name in enumerate(names)
    ]


def test_listed_folds():
    assert splits.listed_split(named(*"abcd", fold=[0, 1, "training", "validation"])) == [
        {"train": ["b", "c"], "val": ["a"]},
        {"train": ["a", "c"], "val": ["b"]},
    ]
    assert splits.listed_split(named(*"abc", fold=[0, 0, "validation"])) == [{"train": ["a", "b"], "val": ["c"]}]
    with pytest.raises(UserError, match="none for c"):
        splits.listed_split(named(*"abc", fold=[0, 1, None]))
    with pytest.raises(UserError, match=r"no fold 0\. Set fold to 1 or 2 or all"):
        splits.select(splits.listed_split(named(*"ab", fold=[1, 2])), 0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"train": ["a"], "val": ["b"]}, "not of type 'array'"),
        ([], "no folds"),
        ([{"train": ["a"], "validation": ["b"]}], "'val' is a required"),
        ([{"train": ["a"], "val": ["z"]}], r"lacks: \['z'\]"),
        ([{"train": ["a", "b"], "val": ["b"]}], r"both trains and validates on \['b'\]"),
    ],
)
def test_a_wrong_split_file(content, message, tmp_path):
    (tmp_path / "split.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match=message):
        splits.read_split(tmp_path / "split.json", named(*"ab"))


@pytest.mark.real_data
def test_the_published_lists(real_data):
    paths = sorted((real_data / "datalists").glob("*.json"))
    assert len(paths) == 11
    for path in paths:
        content, listing = json.loads(path.read_text()), discover(None, str(path), True)
        entries = [*content["training"], *content.get("validation", [])]
        assert not listing.problems
        assert sorted(found(listing, path.parent).values()) == sorted(
            (entry["image"].removeprefix("./"), entry["label"].removeprefix("./")) for entry in entries
        )
        assert listing.channels == list(content["modality"].values())
        assert ["background", *Labels.of_dataset(listing.description, ()).classes] == list(content["labels"].values())
        split = splits.listed_split(listing.cases)
        assert [len(fold["val"]) for fold in split or ()] == ([6] if "btcv" in path.name else [])
        assert len(discover(None, str(path), False, for_inference=True).cases) == len(content["test"])


def test_names_that_share_only_their_numbers(tmp_path):
    touch(tmp_path, "ImageTr/scan_01.nii", "ImageTr/scan_10.nii", "LabelTr/truth1.nii", "LabelTr/truth10.nii")
    listing = discover(str(tmp_path), None, True)
    assert [Path(case.label).name for case in listing.cases] == ["truth1.nii", "truth10.nii"] and not listing.problems

"""Recognising how a dataset is laid out.

A file in the folder that looks like a list is read in place of the folders, and a fault in it stops the run. Only the
option `datalist`, and a dataset.json that lists cases, come before it. A dataset.json beside a table or folders may
still name the labels and channels. In folders, `img7` pairs with `label7` and `x_image` with `x_seg`. Two files for one
case, such as `x.nii` and `x.nii.gz`, are an error.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path
from typing import Any

from rankwise import schema
from rankwise.errors import UserError
from rankwise.filenames import stem
from rankwise.reading import read_json
from rankwise.segmentation.data import accepted, beside, brats, splits, unconverted
from rankwise.segmentation.data.listing import (
    CHANNEL_NUMBER,
    Case,
    Listing,
    Problem,
    check_count,
    composed,
    image_files,
    images_by_name,
    numbers_in,
    tell_apart,
    two_files,
    visible,
)
from rankwise.segmentation.data.lists import SECTIONS, WORKBOOKS, is_list, part_in, read_list

IMAGE_FOLDERS = ("imagestr", "images", "img", "image", "imagetr")
TEST_FOLDERS = ("imagests", "imagets", "imageste", "imagete", "imagestest")
LABEL_FOLDERS = ("labelstr", "labels", "label", "masks", "segmentations", "labeltr")
FOLDER_OF_IMAGES = "a folder of images"
MOST_NUMBERED_CHANNELS = 8
# BTCV pairs img0001 with label0001, and many hospitals x_image with x_seg.
ROLE = r"(image|img|volume|label|mask|segmentation|seg|gt)"
ROLE_IN_NAME = re.compile(rf"^{ROLE}[-_]?|[-_]{ROLE}$", re.I)
# The storage classes of structure sets, treatment plans, segmentations and reports, as a file's start names them.
DICOM_WITHOUT_SCAN = re.compile(rb"1\.2\.840\.10008\.5\.1\.4\.1\.1\.(481\.[35]|66|88)(?!\d)")


def discover(
    dataset_dir: str | None,
    datalist: str | None,
    labelled: bool,
    for_inference: bool = False,
    has_split: bool = False,
    begun: Path | None = None,
) -> Listing:
    """With `has_split`, the folds come from elsewhere. `begun` is the split of a run that is continued or evaluated."""
    if dataset_dir is None and datalist is None:
        raise UserError("No data was given. Pass --dataset_dir with the dataset's folder.")
    if dataset_dir is not None and not os.path.exists(dataset_dir):
        raise UserError(f"dataset_dir {dataset_dir} does not exist. Pass the folder that holds the dataset.")
    if labelled and datalist is None and os.path.isfile(dataset_dir or ""):
        dataset_dir, datalist = os.path.dirname(dataset_dir or ""), dataset_dir
    bases = [Path(dataset_dir)] if dataset_dir else []
    try:
        if bases:
            unconverted.refuse_unfinished(bases[0])
        if datalist is not None:
            listing = read_list(Path(datalist), [*bases, Path(datalist).parent], labelled, for_inference)
            if bases and "labels" not in listing.description:
                listing.description = {**_description(bases[0]), **listing.description}
        else:
            listing = _labelled(bases[0]) if labelled else _unlabelled(bases[0], for_inference)
        if labelled:
            unconverted.refuse(listing, bases[0] if bases else Path(str(datalist)).parent)
        if bases and bases[0].is_dir():
            if not (listing.list_file or for_inference):
                _add_tests(listing, bases[0])
            if labelled and not listing.list_file:
                _add_validation(listing, bases[0], begun)
            _name_patients(listing)
            if listing.cases and not (datalist or for_inference):
                beside.follow(listing, bases[0], labelled, has_split, begun)
            listing.unused = _unused(listing, bases[0])
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}. Check dataset_dir.") from error
    if not listing.cases and not listing.problems:
        expected = "a dataset.json, images/ and labels/, or BraTS case folders" if labelled else "images"
        remedy = "List some there" if listing.list_file else f"Put {expected} in dataset_dir, or pass --datalist"
        raise UserError(f"Found no cases in {listing.list_file or dataset_dir}. {remedy}.")
    _name_patients(listing)
    listing.problems += [Problem("dataset", doubt, is_error=not (begun or for_inference)) for doubt in listing.doubts]
    listing.cases.sort(key=lambda case: case.name)
    return listing


def _name_patients(listing: Listing) -> None:
    if isinstance(patients := listing.description.get("patients"), dict):
        for case in (case for case in listing.cases + listing.tests if case.group is None and case.name in patients):
            case.group = str(patients[case.name])


def _description(folder: Path) -> dict[str, Any]:
    """The folder's dataset.json. Its cases are checked by whoever reads them."""
    path = folder / "dataset.json"
    content = read_json(path) if path.is_file() else {}
    description = {"training": content} if isinstance(content, list) else content
    no_cases: dict[str, Any] = {key: [] for key in (*SECTIONS, "dataset")}
    schema.validate(description | no_cases if isinstance(description, dict) else content, "datalist", path)
    return dict(description)


def _subfolder(root: Path, names: tuple[str, ...]) -> Path | None:
    folders = {re.sub("[-_ ]", "", path.name.lower()): path for path in visible(root) if path.is_dir()}
    return next((folders[name] for name in names if name in folders), None)


def _unused(listing: Listing, root: Path) -> list[str]:
    used = {os.path.realpath(path) for path in (listing.list_file, listing.split_file) if path}
    tables = [path for path in visible(root) if path.suffix.lower() in (".json", ".csv", ".tsv", *WORKBOOKS)]
    names = [path.name for path in tables if os.path.realpath(path) not in used and not path.is_dir()]
    return [name for name in names if name not in ("dataset.json", *listing.followed)]


def _add_tests(listing: Listing, root: Path) -> None:
    """For cases that are found in folders: those of imagesTs/, and those that dataset.json is testing on."""
    try:
        if folder := _subfolder(root, TEST_FOLDERS):
            listing.tests += _images_below(folder)
        if any(_description(root).get(key) for key in ("test", "testing")):
            listing.tests += read_list(root / "dataset.json", [root], labelled=True).tests
    except (UserError, OSError) as error:
        cause = f"Cannot read {error.filename}: {error.strerror}." if isinstance(error, OSError) else error
        listing.doubts.append(f"The test cases must be known, to keep them out of training. {cause}")


def are_unlabelled(tests: Sequence[Case]) -> bool:
    """Whether these test cases all lie in an imagesTs/ with no labelsTs/ beside it."""
    names = tuple(name.replace("image", "label") for name in TEST_FOLDERS)
    for folder in {Path(case.image[0]).parent for case in tests if os.path.exists(case.image[0])}:
        if folder != _subfolder(folder.parent, TEST_FOLDERS):
            return False
        if (labels := _subfolder(folder.parent, names)) and visible(labels):
            return False
    return True


def _add_validation(listing: Listing, root: Path, begun: Path | None) -> None:
    """The cases of imagesVal/, unless a run has begun without them."""
    images, labels = (_subfolder(root, (f"{side}val", f"{side}va")) for side in ("images", "labels"))
    if images and labels:
        more = _paired(images, labels)
        if not begun or {case.name for case in more.cases} <= splits.names_in(splits.read_split(begun)):
            listing.cases += more.cases
            listing.problems += more.problems


def _from_lists(paths: list[Path], root: Path) -> Listing:
    """One list, or one for each part, as train.csv and val.csv are. `beside` reads the test cases."""
    parts = {part_in(path.stem): path for path in paths}
    if paths[1:] and (len(parts) < len(paths) or None in parts or "training" not in parts):
        raise UserError(f"{root} holds several lists of cases: {[p.name for p in paths]}. Pick one with --datalist.")
    try:
        listing = read_list(parts.get("training", paths[0]), [root], labelled=True)
        if paths[1:] and "validation" in parts:
            more = read_list(parts["validation"], [root], labelled=True)
            listing.cases += [replace(case, fold="validation") for case in more.cases]
            listing.problems += more.problems
    except UserError as error:
        raise UserError(f"{error} If it is no list of cases, move it out of dataset_dir.") from error
    return listing


def _labelled(root: Path) -> Listing:
    description = _description(root)
    images, labels = _subfolder(root, IMAGE_FOLDERS), _subfolder(root, LABEL_FOLDERS)
    lists = list(filter(is_list, visible(root)))
    is_held_out = all(part_in(path.stem) in ("validation", "test") for path in lists)
    if description.get("training") or isinstance(description.get("dataset"), dict):
        listing = read_list(root / "dataset.json", [root], labelled=True)
    elif lists and not (is_held_out and images and labels):
        listing = _from_lists(lists, root)
    elif images and labels:
        listing = _paired(images, labels)
    elif images:
        remedy = f"Put them in labels/ or labelsTr/. {unconverted.hint(root)}".strip()
        raise UserError(f"{root} has {images.name}/ but no folder of labels. {remedy}")
    else:
        listing = brats.find_case_folders(root, labelled=True)
    listing.description = {**description, **listing.description}
    preprocessed = Path(os.environ.get("nnUNet_preprocessed", root.parent.parent / "nnUNet_preprocessed"))  # noqa: SIM112
    files = [root / "splits_final.json", preprocessed / root.name / "splits_final.json"]
    listing.split_file = next(filter(Path.is_file, files), None)
    return listing


def _cases_in(folder: Path, whole_names: set[str] | None = None) -> list[Case]:
    """One case a file, except that `x_0000`, `x_0001` and so on are the channels of `x`, as in nnU-Net."""
    files = images_by_name(folder)
    cases: list[Case] = []
    numbered: dict[str, Case] = {}
    for name, path in files.items():
        base = CHANNEL_NUMBER.sub("", name)
        if base == name or name in (whole_names or ()) or (whole_names is None and f"{base}_0000" not in files):
            cases.append(Case(name, [path]))
        else:
            numbered.setdefault(base, Case(base, [])).image.append(path)
    check_count(len(cases) + len(numbered), folder)
    return [*cases, *numbered.values()]


def split_numbered_cases(listing: Listing) -> None:
    """Take `scan_0000` and `scan_0001` for two cases of one channel, unless the data shows them to be channels."""

    def is_numbered(case: Case) -> bool:
        return len(case.image) > 1 and bool(CHANNEL_NUMBER.search(stem(case.image[0])))

    counts = {len(case.image) for case in listing.cases}
    alike = len(listing.cases) > 1 and len(counts) == 1 and max(counts) <= MOST_NUMBERED_CHANNELS
    if listing.layout == FOLDER_OF_IMAGES and len(listing.channels or ()) < 2 and not alike:
        parts = [
            Case(composed(stem(path)), [path]) for case in filter(is_numbered, listing.cases) for path in case.image
        ]
        listing.cases = sorted([*filterfalse(is_numbered, listing.cases), *parts], key=lambda case: case.name)


def _pair_by_numbers(listing: Listing, labels: dict[str, str]) -> None:
    """For names such as scan_07 and truth_7, if their numbers tell all images apart, and all labels."""
    cases = {numbers_in(case.name): case for case in listing.cases}
    files = {numbers_in(name): path for name, path in labels.items()}
    if len(cases) == len(listing.cases) and len(files) == len(labels) and () not in cases:
        for numbers, case in cases.items():
            case.label = files.get(numbers)
        listing.layout += ", paired by their numbers"


def _paired(images: Path, labels: Path) -> Listing:
    by_name = images_by_name(labels)
    by_core = {ROLE_IN_NAME.sub("", name): path for name, path in by_name.items()}
    listing = Listing(f"{images.name}/ and {labels.name}/", _cases_in(images, {*by_name, *by_core}))
    used: dict[str, Case] = {}
    for case in listing.cases:
        case.label = by_name.get(case.name) or by_core.get(ROLE_IN_NAME.sub("", case.name))
    if not any(case.label for case in listing.cases):
        _pair_by_numbers(listing, by_name)
    for case in listing.cases:
        if case.label and used.setdefault(case.label, case) is not case:
            raise two_files(used[case.label].image[0], case.image[0])
        numbers = [int(found[1]) for path in case.image if (found := CHANNEL_NUMBER.search(stem(path)))]
        if case.label is None:
            message = f"{case.image[0]} has no label in {labels}. Add one of the same name, or move the image away."
            listing.problems.append(Problem(case.name, message))
        elif len(numbers) > 1 and numbers != list(range(len(numbers))):
            message = f"its channels are numbered {numbers}. Number them from _0000 with no gap."
            listing.problems.append(Problem(case.name, message))
    for name, path in by_name.items():
        if path not in used:
            listing.problems.append(Problem(name, f"{path} has no image in {images}. Add it, or move the label away."))
    return listing


def _is_dicom_folder(folder: Path) -> bool:
    files = (path for path in visible(folder) if path.is_file() and path.name != "DICOMDIR")
    others = 0
    for path in files:
        with open(path, "rb") as file:
            start = file.read(256)
        if not DICOM_WITHOUT_SCAN.search(start):
            if path.suffix.lower() == ".dcm" or start[128:132] == b"DICM":
                return True
            if (others := others + 1) == 5:
                break
    return False


def _images_below(folder: Path, depth: int = 4) -> list[Case]:
    if cases := _cases_in(folder):
        return cases
    if _is_dicom_folder(folder):
        return [Case(composed(folder.name), [str(folder)])]
    below = [path for path in visible(folder) if depth and path.is_dir() and path.name.lower() not in LABEL_FOLDERS]
    below = [path for path in below if not (path / "inference.log").exists()]  # it holds predictions
    below = [path for path in below if not (path / accepted.RECORD).exists()]
    return [case for path in below for case in _images_below(path, depth - 1)]


def _unlabelled(root: Path, for_inference: bool) -> Listing:
    if root.is_file():
        return Listing("one image", [Case(composed(stem(root)), [str(root)])], _description(root.parent.parent))
    if (listing := brats.find_case_folders(root, labelled=False)).cases:
        return listing
    tests, images = _subfolder(root, TEST_FOLDERS), _subfolder(root, IMAGE_FOLDERS)
    folders = [folder for folder in (tests, images) if folder and visible(folder)] or [root]
    cases = [case for folder in folders[: 1 if for_inference else None] for case in _images_below(folder)]
    if folders == [root] and image_files(root):  # loose files may lie beside DICOM folders
        series = [folder for folder in visible(root) if folder.is_dir() and _is_dicom_folder(folder)]
        cases += [Case(composed(folder.name), [str(folder)]) for folder in series]
    tell_apart(cases)
    in_dataset = root.name.lower() in (*TEST_FOLDERS, *IMAGE_FOLDERS)
    return Listing(FOLDER_OF_IMAGES, cases, _description(root) or (_description(root.parent) if in_dataset else {}))

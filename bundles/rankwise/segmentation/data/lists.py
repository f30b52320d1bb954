"""Lists of cases: JSON as Decathlon, nnU-Net and MONAI write it, and tables as spreadsheets save them.

A table may be separated by commas, semicolons, tabs or bars, and have title rows and empty rows. Columns that mean
nothing here are ignored. Image columns whose names match no channel take the remaining channels in order.
"""

import csv
import io
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from rankwise import schema
from rankwise.errors import UserError
from rankwise.filenames import SUFFIX, stem
from rankwise.reading import read_json, read_text
from rankwise.segmentation.data.listing import (
    Case,
    Listing,
    Problem,
    check_count,
    composed,
    locate,
    name_from_files,
    tell_apart,
)

COLUMNS = {
    "image": r"(images?|img)(path|file|filename)?\d*",
    "label": r"(labels?|masks?|seg|segmentations?|gt|groundtruth)(path|file|filename)?",
    "name": r"name|case|caseid|casename|id",
    "group": r"(group|patient|subject)(id)?",
    "fold": r"fold|split",
}
PARTS = {"train": "training", "training": "training", "val": "validation", "valid": "validation"}
PARTS |= {"validation": "validation", "test": "test", "testing": "test", "holdout": "test", "heldout": "test"}
NOTHING = ("", "na", "n/a", "nan", "null", "none", "#n/a", "-")
SECTIONS = ("training", "validation", "test", "testing")
WORKBOOKS = (".xlsx", ".xls", ".ods")
FILE_NAME = re.compile(r"\.(nii|hdr|img|nrrd|nhdr|mha|mhd)\b", re.I)
STRUCTURE = re.compile(r"(label|mask|seg)[\W_]+\w", re.I)


def start_of(path: Path) -> str:
    with open(path, "rb") as file:
        return file.read(2**20).replace(b"\0", b"").decode("ascii", "ignore").lower()


def _headers(text: str) -> list[set[str | None]]:
    lines = [line for line in text.splitlines() if line.strip(",;\t| ")][:50]
    titles = [re.split(r"[,;\t|]", line.replace('"', "")) for line in lines if not FILE_NAME.search(line)]
    return [{*map(column_of, row)} for row in titles]


def has_structures(path: Path) -> bool:
    """Whether this is a table with `label_<name>` columns."""
    text = start_of(path)
    return bool(FILE_NAME.search(text)) and any(header >= {"image", "structure"} for header in _headers(text))


def is_list(path: Path) -> bool:
    """By a file's words alone, so that a fault in its syntax or encoding cannot hide what it is."""
    suffix = path.suffix.lower()
    if suffix not in (".json", ".csv", ".tsv", ".txt") or not path.is_file():
        return False
    text = start_of(path)
    has_files = FILE_NAME.search(text)
    if suffix == ".json":
        keys = set(re.findall(r"\b(image|label)[\"']?\s*:", text))
        is_labelled = has_files and keys == {"image", "label"} and "_target_" not in text
        return bool(is_labelled or re.search(r"\btraining\W*\{\W*(image|label)\b", text))
    headers = _headers(text) if has_files or suffix != ".txt" else []
    return any(header >= {"image", "label"} for header in headers)


def words_in(name: str) -> list[str]:
    spelt = re.sub(r"(?i)(hold|held)[-_ ]out", r"\1out", re.sub(r"(?i)trainval", "train_val", name))
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", spelt)]


def part_in(name: str) -> str | None:
    """The one part that the name of a file, folder or key has, as in val_ids, testset and imagesTs."""
    if short := re.fullmatch(r"(?:image|label|mask)s?[-_ ]?(tr|va|ts|te)", name.lower()):
        return {"tr": "training", "va": "validation"}.get(short[1], "test")
    parts = {PARTS.get(re.sub("(set|list|data)$", "", word)) for word in words_in(name)} - {None}
    return parts.pop() if len(parts) == 1 else None


def read_list(path: Path, bases: Sequence[Path], labelled: bool, prefer_test: bool = False) -> Listing:
    """`bases` are the folders that relative paths may start from."""
    if path.suffix.lower() in WORKBOOKS:
        raise UserError(f"The datalist {path} is a workbook. Save its sheet as CSV.")
    description: dict[str, Any] = {}
    if path.suffix.lower() == ".json":
        content = read_json(path)
        description = {"training": content} if isinstance(content, list) else content
        parts = map(description.get, (*SECTIONS, "dataset")) if isinstance(description, dict) else ()
        check_count(sum(len(part) for part in parts if isinstance(part, list | dict)), path)
        schema.validate(description, "datalist", path)
        entries = _json_entries(description, path)
    else:
        entries = read_table(path)
    tests = [entry for entry in entries if fold_of(entry.get("fold"), path) == "test"]
    others = [entry for entry in entries if fold_of(entry.get("fold"), path) != "test"]
    chosen = others if labelled else (tests or others) if prefer_test else entries
    listing = listing_of(chosen, bases, labelled, path)
    if not (labelled or prefer_test):  # many downloads list test images, but lack them
        listing.cases = [case for case in listing.cases if case.fold != "test" or Path(case.image[0]).exists()]
    listing.tests = [] if prefer_test else listing_of(tests, bases, False, path).cases
    titles: list[str] = max((entry.get("titles", []) for entry in chosen), key=len, default=[])
    if len({*titles}) == len(titles) > 1:
        listing.columns = titles
        if odd := next((e for e in chosen if len(e["titles"]) == len(titles) and e["titles"] != titles), None):
            raise UserError(f"{path} has {odd['image']} as {odd['titles']}, and others as {titles}. Give all the same.")
    for key, part in description.items():
        if key not in SECTIONS and isinstance(part, list) and any(isinstance(e, dict) and "image" in e for e in part):
            message = f"the cases under {key!r} in {path} are not used. Name that key training, validation or test."
            if entries and part_in(key):
                listing.doubts.append(message)
            else:
                listing.problems.append(Problem("dataset", message, is_error=not entries))
    listing.description, listing.list_file = description, path
    return listing


def _json_entries(description: dict[str, Any], path: Path) -> list[dict[str, Any]]:
    entries = []
    for section in SECTIONS:
        for listed in description.get(section, []):
            entry = {"image": listed} if isinstance(listed, str) else dict(listed)
            entry["fold"] = _weightiest([value for key, value in entry.items() if column_of(key) == "fold"], path)
            if section != "training" and entry["fold"] != "test":
                entry["fold"] = section
            elif description.get("validation") and entry.get("fold") is None:
                entry["fold"] = "training"
            entries.append(entry)
    if isinstance(outside := description.get("dataset"), dict):  # nnU-Net's way to point outside its folder
        entries += [
            {"name": name, "image": entry["images"], "label": entry.get("label"), "annotated": entry.get("annotated")}
            for name, entry in outside.items()
        ]
    return entries


def listing_of(entries: Sequence[dict[str, Any]], bases: Sequence[Path], labelled: bool, source: object) -> Listing:
    cases, unnamed, problems = [], [], []
    for entry in entries:
        listed = entry["image"] if isinstance(entry["image"], list) else [entry["image"]]
        image = [locate(str(text), bases) for text in listed]
        name = composed(str(entry["name"]).strip()) if entry.get("name") is not None else name_from_files(image)
        if len(image) == 1 and not Path(image[0]).exists():  # the first nnU-Net lists a case without channel numbers
            image = _numbered_channels(Path(image[0])) or image
        label = locate(str(entry["label"]), bases) if labelled and entry.get("label") else None
        group = entry.get("group", entry.get("patient"))
        group = None if group is None else _patient(str(group)) or None
        case = Case(name, image, label, fold_of(entry.get("fold"), source), group, annotated=entry.get("annotated"))
        cases.append(case)
        if entry.get("name") is None:
            unnamed.append(case)
    tell_apart(unnamed)
    for case in cases:
        if labelled and case.label in (None, *case.image):
            message = f"{source} gives it no label of its own. Add one, or take the case out of the list."
            problems.append(Problem(case.name, message))
    return Listing(f"the list {source}", cases, problems=problems)


def _patient(text: str) -> str:
    """Characters that cannot be seen must not make two patients of one."""
    return " ".join("".join(c for c in composed(text) if c.isprintable() or c.isspace()).split())


def _numbered_channels(path: Path) -> list[str]:
    found: list[str] = []
    name = stem(path)
    while (channel := path.with_name(f"{name}_{len(found):04d}{path.name[len(name) :]}")).exists():
        found.append(str(channel))
    return found


def fold_of(value: Any, source: object) -> int | str | None:
    if value is None:
        return None
    text = str(value).strip().lower()
    if number := re.fullmatch(r"(?:fold[ _]?)?\+?(\d+)(?:[.,]0*)?", text):
        return int(number[1])
    if text == "-1":  # a common way to say: never validate on this case
        return "training"
    if text not in PARTS:
        raise UserError(f"{source} has the fold {value!r}. Use a number from 0, or train, validation or test.")
    return PARTS[text]


def _weightiest(values: Sequence[Any], source: object) -> int | str | None:
    """With both a split and a fold, test outweighs a number, and a number outweighs train."""
    folds = [fold_of(value, source) for value in values if str(value).strip().lower() not in NOTHING]
    return max(folds, key=lambda fold: (fold == "test", isinstance(fold, int)), default=None)


@lru_cache(maxsize=1024)
def column_of(title: str) -> str | None:
    plain = re.sub(r"[\W_]", "", title.lower())
    if re.match(r"image[\W_]", title.strip().lower()) and plain not in ("imageid", "imagename"):
        return "image"  # image_t1, image_t2 and so on
    other = "structure" if STRUCTURE.match(title.strip()) else None
    return next((name for name, pattern in COLUMNS.items() if re.fullmatch(pattern, plain)), other)


def _name_in(title: str) -> str:
    """What follows the first word, as in label_liver and image_t2."""
    return re.split(r"[\W_]+", title, maxsplit=1)[-1]


def _is_path(cells: Sequence[str]) -> bool:
    return any(SUFFIX.search(cell) or re.search(r"[^\W\d].*[/\\]|[/\\].*[^\W\d]", cell) for cell in cells)


def rows_in(text: str, delimiter: str, path: Path) -> list[tuple[int, list[str]]]:
    """Those that are not empty, each with its line's number."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise UserError(f"Cannot read the datalist {path}: {error}. Save it as CSV or TSV.") from error
    return [(line, row) for line, row in rows if any(row)]


def read_table(path: Path) -> list[dict[str, Any]]:
    """Rows under the first line that has an `image` column; several such columns are a case's channels, in order.

    `titles` has those channels' names, and `structures` the name and file of each `label_<name>` cell that is filled.
    """
    text = read_text(path)
    tables = [rows_in(text, delimiter, path) for delimiter in ",;\t|"]
    headers = [
        (sum(column_of(cell) is not None for cell in row), -index, rows)
        for rows in tables
        for index, (_, row) in enumerate(rows[:50])
        if "image" in map(column_of, row) and not any(SUFFIX.search(cell) for cell in row)
    ]
    if not headers:
        lines = [line.strip() for line in text.splitlines() if line.strip()]
        if lines and all(SUFFIX.search(line) and len(re.findall(r"\.nii", line, re.I)) < 2 for line in lines):
            check_count(len(lines), path)
            return [{"image": line} for line in lines]
        raise UserError(f"The datalist {path} has no column named image. Name its columns image, label and so on.")
    _, minus_index, rows = max(headers, key=lambda header: header[:2])
    (_, titles), *body = rows[-minus_index:]
    check_count(len(body), path)
    columns = list(map(column_of, titles))
    for index, column in enumerate(columns):  # image_t1 is a channel, but image_date and image_quality are not
        needs_paths = column == "structure" or (column == "image" and columns.count("image") > 1)
        if needs_paths and not any(_is_path(row[index:][:1]) for _, row in body):
            columns[index] = None
        elif column is None and "fold" not in columns:
            parts = {PARTS.get(cell.lower()) for _, row in body for cell in row[index : index + 1]}
            if parts >= {"training", "test"}:
                raise UserError(f"The column {titles[index]!r} of {path} marks test rows. Name it split.")
    entries = []
    for line, row in body:
        if row == titles or (row[0].startswith("#") and not any(SUFFIX.search(cell) for cell in row)):
            continue
        if any(row[len(titles) :]):
            raise UserError(f"Line {line} of {path} has more cells than the header. Put quotes around such values.")
        cells: dict[str, list[str]] = {"image": []}
        names: dict[str, list[str]] = {"image": [], "structure": []}
        for column, title, cell in zip(columns, titles, row, strict=False):
            if column and cell and (column not in ("label", "structure") or cell.lower() not in NOTHING):
                cells.setdefault(column, []).append(cell)
                names.setdefault(column, []).append(title)
        structures = list(zip(map(_name_in, names["structure"]), cells.pop("structure", ()), strict=True))
        if len(labels := [*dict.fromkeys(filter(SUFFIX.search, cells.get("label", ())))]) > 1:
            raise UserError(f"Line {line} of {path} has two labels, {labels[0]} and {labels[1]}. Keep one such column.")
        entry: dict[str, Any] = {key: values if key == "image" else values[0] for key, values in cells.items()}
        if not entry["image"]:
            raise UserError(f"Line {line} of {path} names no image. Add one, or delete the line.")
        entry |= {"titles": list(map(_name_in, names["image"])), "structures": structures}
        entries.append(entry | {"fold": _weightiest(cells.get("fold", ()), f"Line {line} of {path}")})
    return entries

"""Files beside the data that say which cases train, validate and test, and how to tell them from other files."""

import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from rankwise import owned
from rankwise.errors import UserError
from rankwise.reading import read_json, read_text
from rankwise.segmentation.data import lists
from rankwise.segmentation.data.listing import visible

TREES, TABLES = (".json", ".yaml", ".yml"), (".csv", ".tsv", ".txt", ".list", ".lst")
OPAQUE = (*lists.WORKBOOKS, ".pkl", ".pickle", ".npy", ".npz")
SPLIT_WORD = re.compile(r"(data)?splits?|k?folds?|datalists?|partitions?|cv|imagesets")
# With these alone beside such a word, a file's name leaves no doubt: test_ids.txt, but not test_protocol.txt.
FILLER = re.compile(r"(list|id|case|name|file|set|subject|patient|image|scan)s?|data|final|\d+")
REPORT_WORD = re.compile(r"(result|score|metric|log|prediction)s?|dice|readme|summary")
SPLIT_TITLE = re.compile(r"(data|cv|traintest|trainval(test)?)?(split|k?fold|partition)(s|id|name|number|index)?")
YES, NO = ("1", "true", "yes", "y", "x"), ("0", "false", "no", "n", *lists.NOTHING)
EITHER = "training or validation"  # as in trainval.txt
PART = "|".join(lists.PARTS)


class Mark(NamedTuple):
    """`text` stands for a case or a patient. `part` is training, validation or test; of one `fold`, or of all."""

    text: str
    part: str
    fold: int | None = None


def _plain(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def _fold_in(name: str) -> int | None:
    found = re.search(rf"(?:fold|split|cv|{PART})[\W_]?(\d\d?)(?![\d%])|^(\d\d?)$", name.lower())
    return int(found[1] or found[2]) if found else None


def _names_a_split(name: str) -> bool:
    words = [word for word in lists.words_in(name) if not FILLER.fullmatch(word)]
    return bool(words) and all(word in lists.PARTS or SPLIT_WORD.fullmatch(word) for word in words)


def files_in(root: Path) -> list[Path]:
    """Those of the folder itself, and of folders such as splits/ and lists/."""
    files = []
    for path in visible(root):
        if not path.is_dir():
            files.append(path)
        elif any(SPLIT_WORD.fullmatch(word) or word == "lists" for word in lists.words_in(path.name)):
            files += sorted(one for one in [*path.glob("[!.]*"), *path.glob("[!.]*/[!.]*")] if not one.is_dir())
    return [path for path in files if path.suffix.lower() in (*TREES, *TABLES, *OPAQUE)]


def _marked(text: str, value: Any, source: object) -> Mark:
    fold = lists.fold_of(value, source)
    return Mark(text, "validation", fold) if isinstance(fold, int) else Mark(text, str(fold))


def _names_of_entry(tree: dict[Any, Any]) -> list[Any]:
    """Nothing, unless this describes one case."""
    if any(lists.part_in(str(key)) and isinstance(inner, dict | list) for key, inner in tree.items()):
        return []
    return [tree[key] for kind in ("image", "name", "group") for key in tree if lists.column_of(str(key)) == kind]


def _in_tree(tree: Any, source: Path, part: str | None, fold: int | None) -> Iterator[Mark]:
    """Lists of names under keys such as train and fold_0, nested in any order, or a part for each name."""
    if isinstance(tree, list):
        for index, inner in enumerate(tree):
            is_fold = part is None and isinstance(inner, dict) and any(map(lists.part_in, map(str, inner)))
            yield from _in_tree(inner, source, part, index if is_fold and fold is None else fold)
    elif not isinstance(tree, dict):
        if part or fold is not None:
            yield Mark(str(tree), part or "validation", fold)
    elif names := _names_of_entry(tree):
        name = str(names[0][0] if isinstance(names[0], list) and names[0] else names[0])
        own = [_marked(name, value, source) for key, value in tree.items() if lists.column_of(str(key)) == "fold"]
        yield from own or _in_tree(name, source, part, fold)
    else:
        for key, inner in tree.items():
            if isinstance(inner, dict | list) and key not in ("annotated", "labels"):
                number = _fold_in(str(key))
                yield from _in_tree(inner, source, lists.part_in(str(key)) or part, fold if number is None else number)
            elif str(inner).lower() in lists.PARTS:
                yield _marked(str(key), inner, source)


def _splitting_columns(titles: Sequence[str], body: Sequence[Sequence[str]]) -> dict[int, str | None]:
    """By a column's title or values. One of yes and no, such as is_test, has the part that it ticks."""
    found: dict[int, str | None] = {}
    for index, title in enumerate(map(_plain, titles)):
        values = {row[index].lower() for row in body} - {*lists.NOTHING}
        parts = {lists.PARTS.get(value) for value in values}
        if SPLIT_TITLE.fullmatch(title) or ("training" in parts and len(parts - {None}) > 1):
            found[index] = None
        elif (part := lists.PARTS.get(title.removeprefix("is"))) and values <= {*YES, *NO}:
            found[index] = part
    return found


def _in_table(path: Path, part: str | None, fold: int | None, is_case: Callable[[str], bool]) -> Iterator[Mark]:
    text = read_text(path)
    tables = [[row for _, row in lists.rows_in(text, sign, path) if row[0][:1] != "#"] for sign in ",;\t| "]
    rows = max(tables, key=lambda rows: (sum(is_case(cell) for row in rows for cell in row), sum(map(len, rows[-2:]))))
    width = max(map(len, rows), default=1)
    rows = [row + [""] * (width - len(row)) for row in rows]
    # Above the first case, a row with no number, or with a word such as split, is a title. The last names the columns.
    first = next((index for index, row in enumerate(rows) if any(map(is_case, row))), len(rows))
    heads = [
        index
        for index, row in enumerate(rows[:first])
        if not re.search(r"\d", "".join(row)) or any(SPLIT_TITLE.fullmatch(_plain(cell)) for cell in row)
    ]
    start = heads[-1] + 1 if heads else 0
    titles = rows[start - 1] if start else [""] * width
    body = [row for row in rows[start:] if row != titles]
    columns = _splitting_columns(titles, body)
    others = [index for index in range(width) if index not in columns]
    # A spreadsheet's row numbers can pass for the numbers of cases, so any other column comes first.
    named = {index: {row[index] for row in body if is_case(row[index])} for index in others}
    key = max(others, key=lambda i: (any(not cell.isdigit() for cell in named[i]), bool(titles[i]), len(named[i])))
    if columns:
        for row in body:
            for index, ticked in columns.items():
                if ticked and row[index].lower() in YES:
                    yield Mark(row[key], ticked)
                elif not ticked and row[index].lower() not in lists.NOTHING:
                    yield _marked(row[key], row[index], path)
    elif any(map(lists.part_in, titles)) and part in (None, EITHER):  # a column of names for each part
        sides = [(index, side) for index, side in enumerate(map(lists.part_in, titles)) if side]
        yield from (Mark(row[index], side) for row in body for index, side in sides if is_case(row[index]))
    elif part or fold is not None:
        names = body[0] if len(body) == 1 and not start else [row[key] for row in body]
        yield from (Mark(name, part or "validation", fold) for name in names if name)


def _says_split(path: Path) -> bool:
    """By its words alone, so that a fault in its syntax or encoding neither hides a split nor stops for a README."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as workbook:
            sheets = [workbook.read(name) for name in workbook.namelist() if name.endswith(".xml")]
        return any(re.search(rb">(split|fold|train(ing)?)</", sheet, re.I) for sheet in sheets)
    text = lists.start_of(path)
    if path.suffix.lower() in TREES:
        lists_part = rf"\b({PART}|fold[ _]?\d+)(_\w+)?[\"']?\s*:\s*(\[\s*|-\s+)[^\s\]]|:\s*[\"']?(train|training)\b\W*$"
        return bool(re.search(rf"{lists_part}|:\s*[\"']train(ing)?[\"']", text, re.M)) and "_target_" not in text
    rows = [[_plain(cell) for cell in re.split(r"[,;\t|]", line)] for line in text.splitlines()]
    if path.suffix.lower() == ".txt":
        rows += [line.split() for line in text.splitlines() if len(line.split()) == 2]
    rows = [row for row in rows if len(row) > 1]
    if len({lists.PARTS.get(cell) for row in rows for cell in row} - {None}) > 1:
        return True
    titles = [cell for row in rows[:5] for cell in row] if path.suffix.lower() != ".txt" else []
    return any(SPLIT_TITLE.fullmatch(title) or title in ("istest", "isval", "holdout") for title in titles)


def marks_in(path: Path, root: Path, is_case: Callable[[str], bool]) -> list[Mark]:
    """Nothing for an ordinary file. One that plainly splits the cases, but cannot be read so, is an error."""
    place, suffix = path.relative_to(root).with_suffix("").parts, path.suffix.lower()
    words = lists.words_in(path.stem)
    if any(map(REPORT_WORD.fullmatch, words)) or owned.receipt(path):
        return []
    part = (
        EITHER
        if _names_a_split(path.stem) and {*words} & lists.PARTS.keys() == {"train", "val"}
        else lists.part_in(path.stem)
    )
    fold = next((number for name in reversed(place) if (number := _fold_in(name)) is not None), None)
    is_named = _names_a_split(path.stem) or any(map(SPLIT_WORD.fullmatch, words))
    if suffix in OPAQUE:
        if path.name == "splits_final.pkl" and path.with_suffix(".json").is_file():
            return []
        if is_named or (suffix in lists.WORKBOOKS and _says_split(path)):
            raise UserError(
                f"{path} seems to split the cases, but {suffix} files are not read. Save it as CSV or JSON."
            )
        return []
    text, says_split = lists.start_of(path), _says_split(path)
    tokens = re.split(r"[\s,;|\"'\[\]:]+", text) if says_split or is_named or part else []
    mentions = any(is_case(token) for token in tokens if not token.isdigit())
    is_sure = _names_a_split(path.stem) or (suffix != ".txt" and not text.strip())
    is_sure |= says_split and (mentions or is_named or suffix in (".csv", ".tsv"))
    # Facts about the training cases, as in train_labels.csv, need not cover them all.
    is_facts = part == "training" and suffix in (".csv", ".tsv") and bool(re.search(r"[,;\t]", text))
    if not (is_sure or (mentions and (is_named or (part and not is_facts)))):
        return []
    if suffix in TABLES:
        marks = list(_in_table(path, part, fold, is_case))
    else:
        try:
            tree = read_json(path) if suffix == ".json" else yaml.load(read_text(path), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}.") from error
        marks = list(_in_tree(tree, path, part, fold))
    if not marks and path.name != "dataset.json":
        raise UserError(
            f"{path} seems to split the cases, but does not say which are for training, validation or test."
        )
    return marks

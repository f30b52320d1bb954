"""`cases.csv`: a row for each case and class. Tables of earlier releases have only its first columns."""

import codecs
import csv
import io
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rankwise import owned
from rankwise.errors import UserError
from rankwise.reading import read_text
from rankwise.segmentation.data.lists import NOTHING

COLUMNS = ("case", "class", "dice", "hd95", "surface_dice")
VOLUME_COLUMNS = ("precision", "recall", "volume_ml", "reference_volume_ml")
COUNT_COLUMNS = ("lesions_found", "lesions_missed", "lesions_false")
LESION_COLUMNS = (*COUNT_COLUMNS, "lesion_f1", "lesion_dice", "lesion_hd95")
SCORES = (*COLUMNS[2:], *VOLUME_COLUMNS, *LESION_COLUMNS)
MAY_BE_UNDEFINED = ("precision", "recall")  # shares of a volume that may be 0
# Each score's title, and the form of its numbers.
SHOWN = {
    "dice": ("Dice", ".4f"),
    "hd95": ("HD95, mm", ".2f"),
    "surface_dice": ("surface Dice", ".4f"),
    "precision": ("precision", ".4f"),
    "recall": ("recall", ".4f"),
    "volume_ml": ("volume, ml", ".2f"),
    "reference_volume_ml": ("reference volume, ml", ".2f"),
    "lesions_found": ("lesions found", ".2f"),
    "lesions_missed": ("lesions missed", ".2f"),
    "lesions_false": ("false lesions", ".2f"),
    "lesion_f1": ("lesion F1", ".4f"),
    "lesion_dice": ("lesion-wise Dice", ".4f"),
    "lesion_hd95": ("lesion-wise HD95, mm", ".2f"),
}
ALL_CLASSES = "mean of classes"
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")

Row = dict[str, Any]


def scores_in(rows: Sequence[Row]) -> list[str]:
    """The columns of scores that all these rows have."""
    return [score for score in SCORES if all(score in row for row in rows)]


def lacks(row: Row, score: str) -> bool:
    """Whether a class that was scored has an empty cell, as where a table leaves out the HD95 of a miss."""
    return row.get(score) is None and row.get("dice") is not None and score not in MAY_BE_UNDEFINED


def quality_scores(rows: Sequence[Row]) -> list[str]:
    """Those that say how good a mask is, and not how large, and that were measured wherever Dice was."""
    judged = (score for score in scores_in(rows) if score not in COUNT_COLUMNS and not score.endswith("_ml"))
    whole = (score for score in judged if not any(lacks(row, score) for row in rows))
    return [score for score in whole if score == "dice" or any(row[score] is not None for row in rows)]


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return f"'{value}" if value.startswith(FORMULA_STARTS) else value  # a spreadsheet would run it as a formula
    return "" if value is None else f"{value:.6f}" if isinstance(value, float) else str(value)


def table_text(rows: Sequence[Row], columns: Sequence[str] | None = None) -> str:
    columns = columns or ([*COLUMNS[:2], *scores_in(rows)] if rows else COLUMNS)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([columns, *([_cell(row[c]) for c in columns] for row in rows)])
    return text.getvalue()


def write_table(path: Path, rows: Sequence[Row], columns: Sequence[str] | None = None) -> None:
    owned.write(path, table_text(rows, columns).encode(errors="surrogateescape"))


def is_table(path: Path) -> bool:
    with open(path, "rb") as file:
        titles = file.readline(1024).removeprefix(codecs.BOM_UTF8).strip().decode("latin1").split(",")
    return tuple(titles[: len(COLUMNS)]) == COLUMNS and {*titles[len(COLUMNS) :]} <= {*SCORES}


def refuse_foreign_table(path: Path, option: str = "output_dir") -> None:
    owned.refuse_foreign(path, "table of scores", is_table, option)


def _title(cell: str) -> str:
    plain = re.sub(r"[\s-]+", "_", cell.strip().lower())
    return plain if plain in (*COLUMNS, *SCORES, "patient") else cell


def _body(path: Path) -> tuple[list[str], list[tuple[int, list[str]]], str]:
    """The titles, the numbered lines under them, and the delimiter."""
    text = read_text(path)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter)
        try:
            for line in reader:
                if {"case", "class"} <= {*(titles := list(map(_title, line)))}:
                    lines = [(reader.line_num, cells) for cells in reader if "".join(cells).strip() and cells != line]
                    return titles, lines, delimiter
        except csv.Error as error:
            raise UserError(f"Cannot read {path}: {error}. Save it as CSV.") from error
    raise UserError(f"{path} is no table of scores: it needs the columns case and class, and a score such as dice.")


def _number(cell: str, column: str, has_decimal_commas: bool) -> float | None:
    if cell.strip().lower() in NOTHING:
        return None
    if has_decimal_commas and "." in cell:
        raise ValueError  # it may group thousands
    value = float(cell.replace(",", ".") if has_decimal_commas else cell)
    if not math.isfinite(value):
        raise ValueError
    return int(value) if column in COUNT_COLUMNS and value.is_integer() else value


def read_table(path: Path) -> list[Row]:
    """Undo `write_table`, also after a spreadsheet has saved the file. Other columns stay text."""
    titles, lines, delimiter = _body(path)
    if twice := [title for title in (*COLUMNS, *SCORES) if titles.count(title) > 1]:
        raise UserError(f"{path} has two columns named {twice[0]}. Keep one.")
    numbers = (cell for _, cells in lines for title, cell in zip(titles, cells, strict=False) if title in SCORES)
    has_decimal_commas = delimiter != "," and any("," in cell for cell in numbers)
    rows = []
    for number, cells in lines:
        row: Row = dict(zip(titles, cells, strict=False))
        if any(map(str.strip, cells[len(titles) :])) or not (row.get("case") and row.get("class")):
            raise UserError(f"Line {number} of {path} is no row of one case and class. Correct it, or delete it.")
        for title in dict.fromkeys(titles):
            cell = row.get(title, "")
            try:
                row[title] = _number(cell, title, has_decimal_commas) if title in SCORES else cell.removeprefix("'")
            except ValueError:
                remedy = "Write plain numbers with one kind of decimal mark, and leave a missing score empty."
                raise UserError(f"Line {number} of {path} has the {title} {cell!r}. {remedy}") from None
        rows.append(row)
    return rows

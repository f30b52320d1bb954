"""Tables for the terminal."""

import statistics
from collections.abc import Sequence
from typing import Any

from rankwise.report.page import number
from rankwise.report.scores import COLUMNS, Row


def as_text(head: Sequence[Any], rows: Sequence[Sequence[Any]]) -> str:
    lines = [["".join(c if c.isprintable() else "?" for c in str(cell)) for cell in row] for row in (head, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip() for line in lines
    )


def mean_and_deviation(values: Sequence[float | None]) -> dict[str, float | None]:
    """Of the values that exist. The deviation is the sample's."""
    known = [value for value in values if value is not None]
    return {"mean": statistics.fmean(known) if known else None, "std": statistics.stdev(known) if known[1:] else None}


def plus_minus(spread: dict[str, Any], form: str = ".4f") -> str:
    return number(spread["mean"], form) + ("" if spread["std"] is None else f" ± {spread['std']:{form}}")


def by_class(rows: Sequence[Row]) -> dict[str, dict[str, Any]]:
    """Each class's mean and deviation over cases, of each score."""
    return {
        name: {score: mean_and_deviation([r[score] for r in rows if r["class"] == name]) for score in COLUMNS[2:]}
        for name in dict.fromkeys(row["class"] for row in rows)
    }


def class_table(rows: Sequence[Row]) -> tuple[list[str], list[list[str]]]:
    body = [
        [name, plus_minus(own["dice"]), plus_minus(own["hd95"], ".2f"), plus_minus(own["surface_dice"])]
        for name, own in by_class(rows).items()
    ]
    return ["class", "Dice", "HD95, mm", "surface Dice"], body

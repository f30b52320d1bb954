"""The mean and deviation of scores, by class."""

import statistics
from collections.abc import Sequence
from typing import Any

from rankwise.segmentation.report.page import number
from rankwise.segmentation.report.table import SHOWN, Row, quality_scores, scores_in


def mean_and_deviation(values: Sequence[float | None]) -> dict[str, float | None]:
    """Of the values that exist. The deviation is the sample's."""
    known = [value for value in values if value is not None]
    return {"mean": statistics.fmean(known) if known else None, "std": statistics.stdev(known) if known[1:] else None}


def plus_minus(spread: dict[str, Any], form: str = ".4f") -> str:
    return number(spread["mean"], form) + ("" if spread["std"] is None else f" ± {spread['std']:{form}}")


def by_class(rows: Sequence[Row]) -> dict[str, dict[str, Any]]:
    """Each class's mean and deviation over cases, of each score."""
    scores = scores_in(rows)
    return {
        name: {score: mean_and_deviation([r[score] for r in rows if r["class"] == name]) for score in scores}
        for name in dict.fromkeys(row["class"] for row in rows)
    }


def class_table(rows: Sequence[Row]) -> tuple[list[str], list[list[str]]]:
    shown = quality_scores(rows)
    body = [[name, *(plus_minus(own[s], SHOWN[s][1]) for s in shown)] for name, own in by_class(rows).items()]
    return ["class", *(SHOWN[score][0] for score in shown)], body

"""What commands give back to Python. A result that has a folder can be passed on wherever a path is wanted."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from rankwise.wording import counted


class Stopped(Exception):
    """A signal or `max_minutes` ended the work early, and it was saved. The same call continues it."""

    def __init__(self, by_keyboard: bool = False) -> None:
        super().__init__("Stopped before the end. Make the same call again to continue.")
        self.by_keyboard = by_keyboard


@dataclass(frozen=True)
class _Folder:
    output_dir: Path

    def __fspath__(self) -> str:
        return os.fspath(self.output_dir)

    def __truediv__(self, name: str) -> Path:
        return self.output_dir / name


@dataclass(frozen=True)
class Run(_Folder):
    """`model` is the best weights. The scores are theirs on the validation cases, if the run has any."""

    model: Path
    steps: int
    mean_dice: float | None
    dice: dict[str, float | None]


@dataclass(frozen=True)
class Predictions(_Folder):
    """`masks` has the file of each case in the folder, as NIfTI if several formats were written."""

    masks: dict[str, Path] = field(repr=False)


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


@dataclass(frozen=True)
class Scores:
    """`rows` are those of `table`, the `cases.csv` if one was written. `dice` has each class's mean over the cases."""

    output_dir: Path | None  # of an evaluation or a cross-validation
    table: Path | None
    mean_dice: float | None
    dice: dict[str, float | None]
    cases: int
    rows: list[dict[str, Any]] = field(repr=False)

    @classmethod
    def of(cls, rows: Sequence[dict[str, Any]], table: Path | None = None, output_dir: Path | None = None) -> "Scores":
        classes = dict.fromkeys(row["class"] for row in rows)
        dice = {name: _mean(row["dice"] for row in rows if row["class"] == name) for name in classes}
        return cls(output_dir, table, _mean(dice.values()), dice, len({row["case"] for row in rows}), list(rows))

    def __str__(self) -> str:
        mean, *each = ("none" if value is None else f"{value:.4f}" for value in (self.mean_dice, *self.dice.values()))
        classes = ", ".join(map("{} {}".format, self.dice, each))
        return f"mean Dice {mean} over {counted(self.cases, 'case')} ({classes})"

    def __fspath__(self) -> str:
        if self.table is None:
            raise ValueError("These scores are in no file. Pass output= to have one written.")
        return os.fspath(self.output_dir or self.table)

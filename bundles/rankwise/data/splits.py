"""Which cases train and which validate, in each fold. A split has the form of nnU-Net's `splits_final.json`."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rankwise import schema
from rankwise.data import brats
from rankwise.data.listing import Case, Problem, composed
from rankwise.errors import UserError
from rankwise.files import read_json
from rankwise.wording import counted

Split = list[dict[str, list[str]]]
SIDES = ("train", "val")
FOLDS = 5
NNUNET_SEED = 12345


def assign_groups(cases: Sequence[Case], pattern: str | None) -> None:
    """Set each case's patient from `pattern`: its first group in parentheses, or else all that it matches."""
    try:
        expression = re.compile(pattern) if pattern else brats.PATIENT
    except re.error as error:
        raise UserError(f"group_pattern {pattern!r} is not a regular expression: {error}. Correct it.") from error
    for case in cases:
        found = expression.search(case.name)
        if pattern and not found:
            raise UserError(f"group_pattern {pattern!r} does not match the case {case.name}. Make it match every case.")
        if found and (pattern or case.group is None):
            case.group = found[1 if expression.groups else 0]


def _with_validation(cases: Sequence[Case], held_out: set[str]) -> dict[str, list[str]]:
    names = [case.name for case in cases]
    return {"train": [n for n in names if n not in held_out], "val": [n for n in names if n in held_out]}


def nnunet_split(cases: Sequence[Case]) -> Split:
    """scikit-learn's shuffled KFold with nnU-Net's seed, over patients instead of cases where those are known."""
    groups: dict[tuple[bool, str], list[str]] = {}
    for case in sorted(cases, key=lambda case: case.name):
        groups.setdefault((case.group is None, case.group or case.name), []).append(case.name)
    members, order = list(groups.values()), np.arange(len(groups))
    np.random.RandomState(NNUNET_SEED).shuffle(order)
    parts = np.array_split(order, FOLDS)
    return [_with_validation(cases, {name for index in part for name in members[index]}) for part in parts]


def listed_split(cases: Sequence[Case]) -> Split | None:
    """The folds that the datalist itself gives, if any."""
    numbers = [case.fold for case in cases if isinstance(case.fold, int)]
    held_out = {case.name for case in cases if case.fold == "validation"}
    if len(set(numbers)) > bool(held_out):
        cases = [case for case in cases if case.name not in held_out]  # set aside, so no fold may train on them
        if unplaced := [case.name for case in cases if case.fold is None]:
            raise UserError(f"The datalist gives folds, but none for {unplaced[0]}. Give it a number, or train.")
        folds = range(min(max(numbers), 999) + 1)
        return [_with_validation(cases, {case.name for case in cases if case.fold == fold}) for fold in folds]
    return [_with_validation(cases, held_out)] if held_out else None


def names_in(split: Split) -> set[str]:
    return {name for fold in split for part in fold.values() for name in part}


def read_split(path: Path, cases: Sequence[Case] | None = None) -> Split:
    """With `cases`, the split may name no others."""
    content = read_json(path)
    schema.validate(content, "split", path)
    if cases is not None and not content:
        raise UserError(f'{path} has no folds. Write it as [{{"train": [names], "val": [names]}}, ...].')
    split = [{part: sorted({composed(str(n).strip()) for n in fold[part]}) for part in SIDES} for fold in content]
    known = names_in(split) if cases is None else {case.name for case in cases}
    for number, fold in enumerate(split):
        if unknown := sorted({*fold["train"], *fold["val"]} - known):
            raise UserError(
                f"The split {path} names cases that the data lacks: {unknown[:5]}. Use the data's own split."
            )
        if both := sorted({*fold["train"]} & {*fold["val"]}):
            raise UserError(f"Fold {number} of {path} both trains and validates on {both[:5]}. Keep each on one side.")
    return split


def left_out(split: Split, cases: Sequence[Case]) -> list[Problem]:
    known = names_in(split)
    names = [case.name for case in cases if split and case.name not in known]
    message = f"{counted(len(names), 'case is', 'cases are')} in no fold and will not be used, such as {names[:5]}. "
    message += "Add them to the split."
    return [Problem("dataset", message, is_error=False)] if names else []


def leaks(split: Split, keys: dict[str, str | None], what: str, remedy: str) -> list[Problem]:
    """Warnings for cases that share a key, such as their patient, and lie on both sides of a fold."""
    found: dict[str | None, Problem] = {}
    for number, fold in enumerate(split):
        trained = {keys.get(name): name for name in fold["train"]}
        for name in fold["val"]:
            if keys.get(name) is not None and (twin := trained.get(keys[name])):
                message = f"{what} {twin}, which fold {number} trains on, so its score is too good. {remedy}"
                found.setdefault(keys[name], Problem(name, message, is_error=False))
    return list(found.values())


def select(split: Split, fold: int) -> dict[str, list[str]]:
    usable = [number for number, part in enumerate(split) if part["train"] and part["val"]]
    if fold not in usable:
        raise UserError(f"This data has no fold {fold}. Set fold to {' or '.join(map(str, [*usable, 'all']))}.")
    return split[fold]

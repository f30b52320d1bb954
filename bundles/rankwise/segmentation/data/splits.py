"""Which cases train and which validate, in each fold. A split has the form of nnU-Net's `splits_final.json`."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rankwise import schema
from rankwise.errors import UserError
from rankwise.reading import read_json
from rankwise.segmentation.data import brats
from rankwise.segmentation.data.listing import Case, Problem, composed
from rankwise.wording import counted

Split = list[dict[str, list[str]]]
SIDES = ("train", "val")
FOLDS = 5
NNUNET_SEED = 12345
PATIENT_WORD = re.compile(r"(?<![a-z])(?:sub-|(?:patient|participant|subject|subj|sub|pat|pt)[-_ ]?(?=\d))", re.I)
VISIT_WORD = re.compile(r"[-_. ](?:session|ses|frame|visit|timepoint|tp|baseline|follow-?up)(?![a-z])", re.I)
DATE = r"(?:19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d|\d\d[-_.]\d\d[-_.](?:19|20)\d\d"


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
    if len(set(numbers)) > (1 if held_out else 0):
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


def _patterns_for(names: Sequence[str]) -> list[str]:
    """Values for `group_pattern`, made of the words that these names use. The plainest come first."""

    def words(expression: str | re.Pattern[str]) -> list[str]:
        """With any number of the same length in place of each."""
        found = {word.replace(".", r"\.") for name in names for word in re.findall(expression, name)}
        return sorted({re.sub(r"\d+", lambda digits: rf"\d{{{len(digits[0])}}}", word) for word in found})

    ids = "|".join(word + ("[^_]+" if word == "sub-" else r"\d+") for word in words(PATIENT_WORD))
    visits = "|".join([*words(VISIT_WORD), *words(rf"[-_. ](?:{DATE})(?!\d)")])
    days = "|".join(words(rf"^(?:{DATE})[-_. ](?=[A-Za-z])"))
    return [
        *([f"^({ids})", f"^(.*?(?:{ids})|.+)"] if ids else []),
        *([f"^(.+?)(?:{visits}|$)"] if visits else []),
        *([f"^(?:{days})?(.+)"] if days else []),
    ]


def apparent_pattern(names: Sequence[str]) -> str | None:
    """A `group_pattern` for names that plainly show their patients."""
    found = []
    for pattern in _patterns_for(names):
        matches = [match for match in map(re.compile(pattern).search, names) if match]
        count = len({match[1] for match in matches})
        # A few large groups are more often sites or years, unless each has a number, and a word or date after it.
        after = f"[A-Za-z]|{DATE}" if count >= FOLDS else "[A-Za-z]"
        plain = all(re.search(r"\d", match[1]) and re.search(after, match.string[match.end(1) :]) for match in matches)
        if len(matches) == len(names) and count > 1 and (plain or count**2 >= len(names)):
            found.append((count, pattern))
    return min(found, key=lambda candidate: candidate[0])[1] if found else None


def unnamed_patients(split: Split, cases: Sequence[Case]) -> list[Problem]:
    """A warning if nothing gives the patients, yet the names plainly show one on both sides of a fold."""
    names = [case.name for case in cases]
    if not (split and any(case.group is None for case in cases) and (pattern := apparent_pattern(names))):
        return []
    keys: dict[str, str | None] = {name: match[1] for name in names if (match := re.search(pattern, name))}
    if not (leaked := leaks(split, keys, "", "")):
        return []
    example = [name for name in names if keys[name] == keys[leaked[0].case]]
    message = (
        f"names such as {example[0]} and {example[1]} seem to share a patient. That puts "
        f"{counted(len(leaked), 'patient')} on both sides of a fold, so scores will be too good. "
        f"{'Correct the given split, or drop it and pass' if split != nnunet_split(cases) else 'Pass'} "
        f"--group_pattern {shlex.quote(pattern)}"
    )
    return [Problem("dataset", message, is_error=False)]


def select(split: Split, fold: int) -> dict[str, list[str]]:
    usable = [number for number, part in enumerate(split) if part["train"] and part["val"]]
    if fold not in usable:
        raise UserError(f"This data has no fold {fold}. Set fold to {' or '.join(map(str, [*usable, 'all']))}.")
    return split[fold]

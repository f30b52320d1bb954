"""Which cases train and which validate, in each fold. A split has the form of nnU-Net's `splits_final.json`."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from rankwise import schema
from rankwise.errors import UserError
from rankwise.reading import read_json
from rankwise.segmentation.data import kinship
from rankwise.segmentation.data.listing import Case, Problem, composed
from rankwise.wording import counted

Split = list[dict[str, list[str]]]
SIDES = ("train", "val")
FOLDS = 5
NNUNET_SEED = 12345


def _with_validation(cases: Sequence[Case], held_out: set[str]) -> dict[str, list[str]]:
    names = [case.name for case in cases]
    return {"train": [n for n in names if n not in held_out], "val": [n for n in names if n in held_out]}


def nnunet_split(cases: Sequence[Case], families: Mapping[str, str] | None = None) -> Split:
    """scikit-learn's shuffled KFold with nnU-Net's seed, over `families`, or patients. Under five are a fold each."""
    families = families or kinship.families(cases, {})
    groups: dict[str, list[str]] = {}
    for name in sorted(case.name for case in cases):
        groups.setdefault(families[name], []).append(name)
    members, order = list(groups.values()), np.arange(len(groups))
    np.random.RandomState(NNUNET_SEED).shuffle(order)
    parts = np.array_split(order, max(1, min(FOLDS, len(groups))))
    return [_with_validation(cases, {name for index in part for name in members[index]}) for part in parts]


def holding_out(cases: Sequence[Case], families: Mapping[str, str], folds: Sequence[set[str]]) -> Split:
    """Each fold validates on these cases and their families. Empty if none would both train and validate."""
    held = [{families[name] for name in names} for names in folds]
    split = [_with_validation(cases, {name for name in families if families[name] in own}) for own in held]
    return split if any(fold["train"] and fold["val"] for fold in split) else []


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


def without(split: Split, names: Collection[str]) -> Split:
    return [{side: [name for name in fold[side] if name not in names] for side in SIDES} for fold in split]


def extended(split: Split, new: Sequence[str], families: Mapping[str, str], train_only: Collection[str] = ()) -> Split:
    """The split with the `new` cases too, taken in order. No earlier case moves, and a family stays together.

    The first of a family is validated in a fold that follows from its name alone. A single fold only trains on it.
    A case that is `train_only` sits out the fold which validates its family.
    """
    folds = [{side: {*fold[side]} for side in SIDES} for fold in split]
    validating = [fold for fold in folds if fold["val"]]
    members: dict[str, set[str]] = {}
    for name in families.keys() - {*new}:
        members.setdefault(families[name], set()).add(name)
    for name in new:
        kin, own = members.setdefault(families[name], set()), None
        if validating[1:] and name not in train_only:
            draw = hashlib.sha256(name.encode(errors="replace")).digest()
            own = validating[int.from_bytes(draw, "big") % len(validating)]
        for fold in folds:
            if kin & fold["val"] or (not kin and fold is own):
                fold["val"].update(() if name in train_only else [name])
            elif kin & fold["train"] or not kin:
                fold["train"].add(name)
        kin.add(name)
    return [{side: sorted(fold[side]) for side in SIDES} for fold in folds] if new else split


def has_all_of_its_run(path: Path) -> bool:
    """Whether this is a run's split that left out none of the run's cases. Any case that it lacks is then new."""
    plan = path.parent / "models" / "plan.json"
    is_runs = path.name == "split.json" and plan.is_file()
    return is_runs and read_json(plan).get("data", {}).get("cases") == len(names_in(read_split(path)))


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


def parted(split: Split, families: Mapping[str, str]) -> list[Problem]:
    """A note on the validation cases whose patient or image is also on the training side of their fold."""
    pairs = []
    for fold in split:
        trained = {families[name]: name for name in fold["train"]}
        pairs += [(name, trained[families[name]]) for name in fold["val"] if families[name] in trained]
    if not pairs:
        return []
    message = (
        f"the split parts scans of one patient or copies of one image, such as {' and '.join(pairs[0])}, so "
        f"{counted(len(pairs), 'validation case is', 'validation cases are')} left out of the scores. Put them in one "
        "fold, as a new run's default split does. If such names are of different patients, say so with --group_pattern."
    )
    return [Problem("dataset", message, is_error=False)]


def select(split: Split, fold: int) -> dict[str, list[str]]:
    usable = [number for number, part in enumerate(split) if part["train"] and part["val"]]
    if fold not in usable:
        raise UserError(f"This data has no fold {fold}. Set fold to {' or '.join(map(str, [*usable, 'all']))}.")
    return split[fold]

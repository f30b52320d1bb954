"""Following a split that lies beside the data. One that cannot be followed stops the run.

It may be a list for each part or fold (`train.txt`, `splits/fold0/val.txt`), a table with a column such as `split`,
`fold` or `is_test`, JSON or YAML, or case folders under `train/` and `test/`. It cannot be followed if it is
unreadable, a pickle or a workbook, contradicts another, or has a name that is no case while some case goes unnamed.
With the option `datalist` these files are not read, and with `split` only for their test cases.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

from rankwise.errors import UserError
from rankwise.filenames import stem
from rankwise.segmentation.data import accepted, lists, side_files, splits
from rankwise.segmentation.data.listing import CHANNEL_NUMBER, Case, Listing, Problem, composed
from rankwise.segmentation.data.side_files import EITHER, Mark
from rankwise.wording import counted


def _key(text: str) -> str:
    return composed(text).strip().casefold()


class Names:
    """What a list may call the cases: by name or file, or else by patient, folder or the number in a name."""

    def __init__(self, cases: Sequence[Case], root: Path) -> None:
        self.root = root
        self.exact: dict[str, set[str]] = defaultdict(set)
        self.loose: dict[str, set[str]] = defaultdict(set)
        self.numbers: dict[int, set[str]] = defaultdict(set)
        for case in cases:
            name = _key(case.name)
            self.exact[name].add(case.name)
            for file in filter(None, (*case.image, case.label)):
                for key in (os.path.relpath(file, root), stem(file), CHANNEL_NUMBER.sub("", stem(file))):
                    self.exact[_key(key)].add(case.name)
            starts = [name[: gap.start()] for gap in re.finditer(r"[-_. /,]", name)]
            folders = [Path(file).parent.name for file in case.image[:1]] + name.split("/")[1:]
            for key in (case.group or "", *(key for key in (*starts, *folders) if re.search(r"\d", key))):
                self.loose[_key(key)].add(case.name)
            if number := re.search(r"(\d+)\D*$", name):
                self.numbers[int(number[1])].add(case.name)
        self.cases_of = cache(self._cases_of)

    def is_file(self, text: str) -> bool:
        return _key(os.path.relpath(self.root / text, self.root)) in self.exact

    def _cases_of(self, text: str) -> set[str]:
        if not (key := _key(text)):
            return set()
        parts = key.replace("\\", "/").strip("/").split("/")
        bare = re.sub(r"(\.(np[yz]|h5|hdf5|pkl))+$", "", stem(parts[-1]))
        for spelt in (key, *("/".join(parts[start:]) for start in range(len(parts))), bare):
            if len(self.exact.get(spelt, ())) == 1:
                return self.exact[spelt]
        for spelt in (key, bare, *parts[-2:-1]):
            if spelt in self.loose:
                return self.loose[spelt]
        numbered = self.numbers.get(int(key), set()) if re.fullmatch(r"[0-9]{1,18}", key) else set()
        return numbered if len(numbered) == 1 else set()


def _by_folder(cases: Sequence[Case], root: Path) -> Iterator[Mark]:
    """For cases in folders such as train/ and test/. One such word alone is more likely the dataset's name."""

    @cache
    def part_of(folder: str) -> str | None:
        return next(filter(None, map(lists.part_in, reversed(Path(os.path.relpath(folder, root)).parts))), None)

    parts = {case.name: part_of(os.path.dirname(case.image[0]) or ".") for case in cases}
    if len({*parts.values()} - {None}) > 1:
        yield from (Mark(name, part) for name, part in parts.items() if part)


class Said:
    """What the files in `root`, and with `by_folder` the cases' folders, say of the cases of a listing.

    With `has_nnunets`, files in the form of splits_final.json go to `split_files` as they are.
    """

    def __init__(self, listing: Listing, root: Path, by_folder: bool, has_nnunets: bool = True) -> None:
        self.listing, self.root, self.has_nnunets = listing, root, has_nnunets
        apart = {file for case in listing.tests for file in case.image}
        self.cases = [case for case in listing.cases if not (apart and apart.issuperset(case.image))]
        self.apart = [case for case in listing.tests if os.path.exists(case.image[0])]
        self.parts: dict[tuple[str, int | None], set[str]] = defaultdict(set)
        self.sources: list[str] = []
        self.split_files: list[Path] = []
        self.unknown: list[tuple[str, str, str]] = []
        self.faults: list[str] = []
        used = {os.path.realpath(path) for path in (listing.list_file, listing.split_file) if path}
        for path in (path for path in side_files.files_in(root) if os.path.realpath(path) not in used):
            try:
                self._read(path)
            except UserError as error:
                self.faults.append(str(error))
            except OSError as error:
                self.faults.append(f"Cannot read {path}, which may split the cases: {error.strerror}.")
        # A list's test section may have names where it should have files.
        for case in listing.tests:
            if case.image[0].endswith(case.name) and not os.path.exists(case.image[0]):
                self.parts["test", None] |= self.names.cases_of(case.name)
        if by_folder:
            self._add("the folders' names", list(_by_folder(self.cases, root)))

    @cached_property
    def names(self) -> Names:
        return Names(self.cases, self.root)

    def _read(self, path: Path) -> None:
        source = str(path.relative_to(self.root))
        if path.parent == self.root and lists.is_list(path) and source != "dataset.json":
            other = lists.read_list(path, [self.root], labelled=False)
            self.listing.tests += other.cases if lists.part_in(path.stem) == "test" else other.tests
            marks = [_mark_of(case, lists.part_in(path.stem)) for case in other.cases + other.tests]
            marks = self._without_other_tests(marks)
            self.sources += [] if marks else [source]
        else:
            marks = side_files.marks_in(path, self.root, lambda text: bool(self.names.cases_of(text)))
            marks = self._without_other_tests(marks) if source == "dataset.json" else marks
        if self.has_nnunets and _is_nnunets(path, marks, self.cases):
            self.split_files.append(path)
            self.sources.append(source)
        else:
            self._add(source, marks)

    def _without_other_tests(self, marks: Sequence[Mark]) -> list[Mark]:
        """For a list of files, whose test cases are known by those, and need not be among the others."""
        return [mark for mark in marks if mark.part != "test" or self.names.is_file(mark.text)]

    def _add(self, source: str, marks: Sequence[Mark]) -> None:
        self.sources += [source] if marks else []
        apart = Names(self.apart if marks else [], self.root)
        for text, part, fold in marks:
            names = self.names.cases_of(text)
            # Those of imagesTs/ may be numbered like the training cases.
            if part == "test" and apart.cases_of(text) and (not names or _key(text) in apart.exact):
                continue
            self.parts[part, None if part == "test" else fold] |= names
            self.unknown += [] if names else [(source, text, part)]

    @property
    def tests(self) -> set[str]:
        return self.parts["test", None]

    def check(self, only: str | None = None) -> None:
        """A name that is no case, of any part or `only` one, may be meant for a case that nothing names."""
        if self.faults:
            raise UserError(self.faults[0])
        unnamed = sorted({case.name for case in self.cases}.difference(*self.parts.values()))
        for file, text, part in self.unknown if unnamed else ():
            if only in (None, part):
                raise UserError(f"{self.root / file} names {text!r}, which is no case, and does not name {unnamed[0]}.")

    def folds(self) -> dict[str, int | str | None]:
        """For the cases that train or validate. Where the training cases are listed, no other is one."""
        self.check()
        parts, source, everyone = self.parts, " and ".join(self.sources), {case.name for case in self.cases}
        numbered = {fold: names for (part, fold), names in parts.items() if part == "validation" and fold is not None}
        if len(numbered) == 1 and not parts["validation", None]:
            parts["validation", None] = numbered.popitem()[1]
        listed = set().union(*(names for (part, _), names in parts.items() if part == "training"), *numbered.values())
        pool = listed or parts[EITHER, None] or everyone
        folds: dict[str, int | str | None] = {name: "training" if numbered else None for name in pool}
        for fold, names in numbered.items():
            if twice := sorted(name for name in names if isinstance(folds.get(name), int)):
                raise UserError(f"By {source}, {twice[0]} is validated in two folds.")
            folds |= dict.fromkeys(names, fold)
        folds |= dict.fromkeys(parts["validation", None], "validation")
        for fold, names in numbered.items():
            if (trained := parts.get(("training", fold))) and trained - self.tests != listed - names - self.tests:
                raise UserError(f"By {source}, fold {fold} does not train on just the other folds' cases.")
        if both := sorted(parts["validation", None] & listed) if not numbered else []:
            raise UserError(f"By {source}, {both[0]} is both for training and for validation.")
        if not folds.keys() - self.tests:
            raise UserError(f"By {source}, all cases are for testing.")
        return {name: fold for name, fold in folds.items() if name not in self.tests}


def _mark_of(case: Case, part: str | None) -> Mark:
    if isinstance(case.fold, int):
        return Mark(case.image[0], "validation", case.fold)
    return Mark(case.image[0], case.fold or part or "training")


def _is_nnunets(path: Path, marks: Sequence[Mark], cases: Sequence[Case]) -> bool:
    """Whether the file can stand for splits_final.json, whose folds may be any sets of cases."""
    try:
        return bool(marks) and all(mark.part != "test" for mark in marks) and bool(splits.read_split(path, cases))
    except UserError:  # it is read by its marks
        return False


def _validates_alike(one: splits.Split, other: splits.Split) -> bool:
    return len(one) == len(other) and all({*a["val"]} <= {*b["val"]} for a, b in zip(one, other, strict=True))


def _apply(said: Said, listing: Listing, begun: splits.Split) -> None:
    folds, source = said.folds(), " and ".join(said.sources)
    kept = [replace(case, fold=folds[case.name]) for case in said.cases if case.name in folds]
    files = [path for path in (listing.split_file, *said.split_files) if path]
    own = splits.listed_split(listing.cases)
    given = [*([own] if own else []), *map(splits.read_split, files[bool(own and listing.split_file) :])]
    found = [*given, *filter(None, [splits.listed_split(kept)])]
    others = {case.name for case in said.cases} - folds.keys() - said.tests
    if any(not _validates_alike(one, found[0]) for one in found[1:]) or (given and others & splits.names_in(given[0])):
        first = listing.list_file if own else listing.split_file
        raise UserError(f"The cases are split in different ways by {f'{first} and ' if first else ''}{source}.")
    if begun and not (own or listing.split_file):
        is_alike = not found or _validates_alike(begun, found[0])
        if not is_alike or (not given and splits.names_in(begun) - folds.keys()):
            raise UserError(f"The run's own split is not that of {source}.")
    listing.split_file = next(iter(files), None)
    if not given:
        listing.cases = kept
        if others:
            message = f"{counted(len(others), 'case is', 'cases are')} left out, such as {sorted(others)[:5]}, as"
            listing.problems.append(Problem("dataset", f"{message} {source} do not name them.", is_error=False))
    # Whatever is wrong with a case that is left out, such as a missing label, does not matter.
    unused = {case.name for case in said.cases if case.name not in folds and not (given and case.label)}
    listing.cases = [case for case in listing.cases if case.name not in unused]
    listing.problems = [problem for problem in listing.problems if problem.case not in unused]


def follow(listing: Listing, root: Path, labelled: bool, has_split: bool = False, begun: Path | None = None) -> None:
    """Give the cases their folds, and set the test cases aside. Without labels, or with `has_split`, only the latter.

    `begun` is the split of a run that is continued or evaluated. If that was made without these files, it stands.
    """
    said = Said(listing, root, by_folder=not listing.list_file)
    listing.tests += [replace(case, label=None, fold="test") for case in said.cases if case.name in said.tests]
    try:
        if labelled and not has_split and (said.sources or said.faults):
            added = {case.name for case in accepted.cases_in(root)}
            _apply(said, listing, splits.without(splits.read_split(begun), added) if begun else [])
        elif not has_split:
            said.check("test")
    except UserError as error:
        remedy = f"Mend the file, move it out of {root}, or choose with --split or --datalist."
        listing.doubts.append(f"{error} {'So that is not followed.' if begun else remedy}")
    else:
        listing.followed = said.sources if labelled and not has_split else []

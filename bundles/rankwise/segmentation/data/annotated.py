"""Partial labels: which classes were drawn in which case. One that was not is unknown there, and not absent.

A class that is listed but has no voxels is known to be absent. A region is drawn if it is named, or if all its parts
are. An unknown case or class is an error, and so is a label file that holds a class which its list lacks. A class that
no training case has drawn gets a warning.
"""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from rankwise import schema
from rankwise.errors import UserError
from rankwise.filenames import stem
from rankwise.reading import read_json, read_text
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.data.listing import Case, Listing, Problem, composed, image_files, locate, plain_name
from rankwise.segmentation.data.lists import SECTIONS

NO_CLASSES = ("background", "ignore")


@dataclass(frozen=True)
class Drawn:
    """The `names` that `source` lists for a case. `declared` is the dataset's own `labels`."""

    names: Sequence[str]
    declared: Mapping[str, Any]
    source: object

    def _understood(self, labels: Labels) -> tuple[set[str], list[set[int]]]:
        """The classes that are named, and the values of those names that only the dataset has, as oedema in BraTS."""
        spelt = {plain_name(name): name for name in labels.classes} | {name: name for name in labels.classes}
        named, parts = set(), []
        for name in self.names:
            if own := spelt.get(name) or spelt.get(plain_name(name)):
                named.add(own)
            elif plain_name(name) not in NO_CLASSES:
                theirs = Labels.of_dataset(dict(self.declared), ()).classes if self.declared.get("labels") else {}
                values = [members for other, members in theirs.items() if plain_name(other) == plain_name(name)]
                if not values:
                    known = list({**labels.classes, **theirs})
                    raise UserError(f"{self.source} has {name!r} as annotated, which is no class. Use any of {known}.")
                parts.append(set(values[0]))
        return named, parts

    def undrawn(self, labels: Labels) -> list[str]:
        named, parts = self._understood(labels)
        return [
            name
            for name, members in labels.classes.items()
            if name not in named and {*members} != {value for part in parts if part <= {*members} for value in part}
        ]

    def contradicted(self, labels: Labels, found: Collection[int]) -> list[str]:
        """The undrawn classes that a label file with the values `found` has all the same."""
        named, parts = self._understood(labels)
        strays = set(found).difference(*parts, *(labels.classes[name] for name in named))
        return [name for name in self.undrawn(labels) if strays & {*labels.classes[name]} - {0}]


def _names_in(folder: Path) -> set[str]:
    return {composed(stem(path)) for path in image_files(folder)} if folder.is_dir() else set()


class Account:
    """What one dataset.json or datalist says was drawn, under its key `annotated` and in its entries."""

    def __init__(self, path: Path) -> None:
        content = read_json(path) if path.is_file() and '"annotated"' in read_text(path) else {}
        self.path, self.description = path, {"training": content} if isinstance(content, list) else content
        schema.validate(self.description, "datalist", path)
        self.by_name: dict[str, list[str]] = {}
        for key, names in dict(self.description.get("annotated") or {}).items():
            if self.by_name.setdefault(composed(stem(key.strip())), names) != names:
                raise UserError(f"{path} has the case {key.strip()} twice under annotated. Keep one.")
        entries = [entry for part in SECTIONS for entry in self.description.get(part, ()) if isinstance(entry, dict)]
        self.by_label = {
            locate(entry["label"], [path.parent]): entry["annotated"]
            for entry in entries
            if entry.get("label") and entry.get("annotated") is not None
        }
        self.unused = set(self.by_name)
        self.names_in = cache(_names_in)

    def find(self, name: str, label: str, is_own_list: bool) -> Drawn | None:
        """By the case's name or its label file's. Another list may have given it the name of another case."""
        keys = [key for key in (name, composed(stem(label))) if key in self.by_name]
        if keys and not is_own_list and name != composed(stem(label)) and name in self.names_in(Path(label).parent):
            keys = [key for key in keys if key != name]
        self.unused -= {*keys[:1]}
        names = self.by_label.get(os.path.abspath(label), self.by_name[keys[0]] if keys else None)
        return None if names is None else Drawn(names, self.description, self.path)


def find(listing: Listing, further: Sequence[Path] = ()) -> tuple[dict[str, Drawn], list[Problem]]:
    """What was drawn, for the cases of which anything says so, and the entries that seem meant for other cases.

    A case's own entry counts first, then its list, the `further` files, and a dataset.json in or beside the folder of
    its label. So a list of some of a dataset's cases keeps that dataset's record.
    """
    account = cache(Account)
    own = [listing.list_file.absolute()] if listing.list_file and listing.list_file.suffix.lower() == ".json" else []
    asked = [*own, *(path.absolute() for path in further)]
    labelled, drawn = [case for case in listing.cases if case.label], {}
    for case in labelled:
        label = Path(str(case.label)).absolute()
        paths = [*asked, label.parent / "dataset.json", label.parent.parent / "dataset.json"]
        said = [account(path).find(case.name, str(label), path in own) for path in paths]
        if case.annotated is not None:
            drawn[case.name] = Drawn(case.annotated, listing.description, listing.list_file or "Its entry")
        elif first := next(filter(None, said), None):
            drawn[case.name] = first
    if len(drawn) == len(labelled):
        return drawn, []
    return drawn, [problem for path in dict.fromkeys(asked) for problem in _strays(account(path), labelled)]


def _strays(account: Account, cases: Sequence[Case]) -> Iterator[Problem]:
    """A misspelt name would leave its case fully labelled. One that is merely not in use has a label file."""
    if not account.unused:
        return
    folders = {Path(str(case.label)).parent for case in cases}
    folders |= {account.path.parent / name for name in ("labelsTr", "labelsTs")}
    known = {name for folder in folders for name in account.names_in(folder)}
    for name in sorted(account.unused - known - {case.name for case in cases}):
        remedy = "Correct the name, or delete the entry."
        yield Problem("dataset", f"{account.path} has {name!r} under annotated, which is no case. {remedy}")


def faults(name: str, drawn: Drawn, labels: Labels, found: Collection[int]) -> Iterator[Problem]:
    """What is wrong with one case's record, given the values `found` in its label file."""
    try:
        if classes := drawn.contradicted(labels, found):
            message = f"its label holds {' or '.join(classes)}, which {drawn.source} does not have as annotated."
            yield Problem(name, f"{message} Add that there, or erase it from the label.")
    except UserError as error:
        yield Problem(name, str(error))

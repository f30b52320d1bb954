"""The cases that `rankwise accept` has added to a dataset. They lie apart, in the same form beside any layout.

A corrected case is validated in one fold, which follows from its name. An uncorrected one stays a training case even if
it is corrected later, and sits out the fold that validates its patient.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from rankwise import owned, schema
from rankwise.errors import UserError
from rankwise.reading import read_json
from rankwise.segmentation.data import brats, kinship, masks
from rankwise.segmentation.data.listing import Case, Listing, composed, locate

FOLDER, RECORD = "accepted", "accepted.json"
ROUND = re.compile(r"round_(\d+)")
CORRECTED, UNCHANGED = "corrected", "unchanged"


@dataclass
class Entry:
    """One mask of a round; `accepted.schema.json` describes the fields."""

    case: str
    mask: str
    predicted_as: str
    channels: list[str]
    digest: str = ""
    annotated: list[str] | None = None
    patients: list[str] = field(default_factory=list)
    was_test: bool = False

    def paths(self, folder: Path) -> tuple[list[Path], Path]:
        """Of its channels and its label, in its round's folder."""
        images = (folder / self.mask / "images" / f"{self.case}_{at:04d}.nii.gz" for at in range(len(self.channels)))
        return list(images), folder / self.mask / "labels" / f"{self.case}.nii.gz"


@dataclass(kw_only=True)
class Accepted(Case):
    """`entries` are its masks, the first first, and `round` is that of the first. The last is its label."""

    round: int
    entries: list[Entry]

    @property
    def is_corrected(self) -> bool:
        return self.entries[-1].mask == CORRECTED


def rounds(root: Path) -> list[tuple[int, Path]]:
    folders = (root / FOLDER).iterdir() if (root / FOLDER).is_dir() else ()
    return sorted((int(found[1]), path) for path in folders if (found := ROUND.fullmatch(path.name)))


def _entries(folder: Path) -> Iterator[Entry]:
    content = read_json(folder / RECORD)
    schema.validate(content, "accepted", folder / RECORD)
    return (Entry(**entry | {"case": composed(entry["case"])}) for entry in content["cases"])


def cases_in(root: Path) -> list[Accepted]:
    """In the order in which they came."""
    cases: dict[str, Accepted] = {}
    for number, folder in rounds(root.absolute()):
        for entry in _entries(folder):
            case = cases.setdefault(entry.case, Accepted(entry.case, [], round=number, entries=[]))
            images, label = entry.paths(folder)
            *case.image, case.label = (locate(str(path.relative_to(folder)), [folder]) for path in (*images, label))
            case.annotated = entry.annotated
            case.entries.append(entry)
    return list(cases.values())


def channel_order(have: Sequence[str], wanted: Sequence[str] | None, name: str) -> list[int] | None:
    """Where each of a dataset's channels is among those of an accepted case. None if they are in order."""
    own, theirs = ([brats.comparable(channel) for channel in names] for names in (have, wanted or ()))
    if len(own) == 1 or own == theirs or brats.are_unnamed(own):
        return None
    if sorted(own) != sorted(theirs) or len({*own}) < len(own):
        named = f"are {list(wanted)}" if wanted and not brats.are_unnamed(theirs) else "have no names"
        raise UserError(
            f"The accepted case {name} has the channels {list(have)}, but the dataset's {named}. "
            "Give the dataset's those names, in their own order, in dataset.json or with --modality."
        )
    return [own.index(channel) for channel in theirs]


def find_patients(cases: Sequence[Accepted], listing: Listing, pattern: str | None) -> None:
    """Round by round, so that no new name changes who the earlier cases' patients are."""
    names = {case.name for case in listing.cases}
    known = [*listing.cases, *(case for case in listing.tests if case.name not in names)]
    for _, group in groupby(cases, key=lambda case: case.round):
        new = list(group)
        kinship.join([(case, case.entries[0].predicted_as, case.entries[0].patients) for case in new], known, pattern)
        known += new


def add(listing: Listing, cases: Sequence[Accepted], channels: Sequence[str] | None, pattern: str | None) -> None:
    """After the listing's own cases, whose `channels` are in their final order and whose patients are known."""
    for case in cases:
        case.channels = channel_order(case.entries[-1].channels, channels, case.name)
    find_patients(cases, listing, pattern)
    listing.cases += cases
    if cases:
        corrected = sum(case.is_corrected for case in cases)
        listing.layout += f", and {corrected} corrected and {len(cases) - corrected} unchanged in {FOLDER}/"


def among(cases: Sequence[Case]) -> list[Accepted]:
    return [case for case in cases if isinstance(case, Accepted)]


def uncorrected(cases: Sequence[Case]) -> list[str]:
    """Their labels are a model's own answers, so they test nothing. A list may name one where inference left it."""

    def is_uncorrected(case: Case) -> bool:
        if isinstance(case, Accepted):
            return not case.is_corrected
        return bool(case.label and masks.was_predicted(Path(case.label)) and owned.is_ours(Path(case.label)))

    return [case.name for case in cases if is_uncorrected(case)]

"""Cases as a dataset lists them, before any image is opened.

A listed path may have backslashes, and one from another computer is looked up by its tail under `dataset_dir`.
"""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

from rankwise.errors import UserError
from rankwise.filenames import SUFFIX, companions, stem
from rankwise.limits import MOST_CASES
from rankwise.segmentation.data import masks, pictures

CHANNEL_NUMBER = re.compile(r"_(\d{4})$")


@dataclass
class Case:
    """`channels` reorders the stacked files' channels. `fold` is a number, or training or validation."""

    name: str
    image: list[str]
    label: str | None = None
    fold: int | str | None = None
    group: str | None = None
    channels: list[int] | None = None
    annotated: list[str] | None = None  # the classes that were drawn, if its entry in a list says
    aliases: list[str] = field(default_factory=list)  # further ids of its patient, each as a `kinship.token`

    def item(self) -> dict[str, Any]:
        """What the cached transforms get. It leaves out the fold, so that all folds share their entries."""
        item = {"name": self.name, "image": self.image, "label": self.label, "channels": self.channels}
        return {key: value for key, value in item.items() if value is not None}


@dataclass(frozen=True)
class Problem:
    """`message` says what is wrong and how to mend it. A warning does not stop a run."""

    case: str
    message: str
    is_error: bool = True

    def __str__(self) -> str:
        return f"{self.case}: {self.message}"


@dataclass
class Listing:
    """`description` is the dataset's JSON file, if it has one, for its channel and label names.

    `tests` are the cases that the dataset keeps for testing. Their files need not exist. `columns` are the names of
    a table's image columns, if it has several. `followed` are the files beside the data that gave the split, and
    `doubts` say why cases that are meant to be held out might not be.
    """

    layout: str
    cases: list[Case]
    description: dict[str, Any] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    split_file: Path | None = None
    list_file: Path | None = None
    unused: list[str] = field(default_factory=list)
    tests: list[Case] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    followed: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)

    @property
    def source(self) -> str:
        """Where the cases came from, and which files beside them might have listed others."""
        names = ", ".join(self.unused[:10]) + (" and more" if self.unused[10:] else "")
        layout = f"{self.layout}, split by {', '.join(self.followed)}" if self.followed else self.layout
        return f"{layout} (not used: {names})" if names else layout

    @property
    def channels(self) -> list[str] | None:
        names = self.description.get("channel_names") or self.description.get("modality")
        if isinstance(names, dict):
            names = [names[key] for key in sorted(filter(str.isdigit, names), key=int) or names]  # others are remarks
        names = [names] if isinstance(names, str) else names or ()
        # A stray space or full stop after CT would change how it is normalised.
        return [unicodedata.normalize("NFKC", str(name)).strip().rstrip(".") for name in names] or None


def visible(folder: Path) -> list[Path]:
    """A folder's entries without hidden ones, such as the `._*` and `.DS_Store` that macOS leaves."""
    return [folder / name for name in sorted(os.listdir(folder)) if not name.startswith(".") and name != "__MACOSX"]


def _are_data(files: Sequence[Path], folder: Path) -> bool:
    """Most TIFF and PNG files are previews. Those of a dataset are named, described or accompanied as in nnU-Net."""
    description = folder.parent / "dataset.json"
    if description.is_file() and re.search(rb'"file_ending"\s*:\s*"\.(tif|png)', description.read_bytes(), re.I):
        return True
    return all(companions(path)[1:] or re.search(r"_000\d$", stem(path)) for path in files)


def image_files(folder: Path) -> list[Path]:
    """One path for each image: a .hdr/.img pair is listed by its header."""
    files = [path for path in visible(folder) if SUFFIX.search(path.name) and not masks.is_hidden(path)]
    volumes = [path for path in files if not pictures.SUFFIX.search(path.name)]
    files = files if files and not volumes and _are_data(files, folder) else volumes
    headers = {stem(path) for path in files if ".hdr" in path.name.lower()}
    return [path for path in files if not (re.search(r"\.img(\.gz)?$", path.name, re.I) and stem(path) in headers)]


def images_by_name(folder: Path) -> dict[str, str]:
    found: dict[str, str] = {}
    for path in map(str, image_files(folder)):
        if (first := found.setdefault(composed(stem(path)), path)) != path:
            raise two_files(first, path)
    return found


def two_files(first: object, second: object) -> UserError:
    return UserError(f"{first} and {second} are the same case. Move one away.")


def check_count(cases: int, source: object) -> None:
    if cases > MOST_CASES:
        raise UserError(f"{source} has {cases:,} cases; the limit is {MOST_CASES:,}. List fewer.")


def composed(text: str) -> str:
    """macOS stores accents apart from their letters; everyone else joins them."""
    return unicodedata.normalize("NFC", text)


def numbers_in(name: str) -> tuple[int, ...]:
    """Less those of channels, as in T1 and _0000."""
    plain = re.sub(r"(?i)(?<![a-z])t[12](?!\d)|(?<=\d)_000\d$", "", name)
    return tuple(map(int, re.findall(r"\d+", plain)))


def plain_name(name: str) -> str:
    """The name of a class or a channel, less what people vary without meaning anything by it."""
    return re.sub(r"[\s_]+|-(?=\w)", "", unicodedata.normalize("NFKC", name).casefold())


def locate(text: str, bases: Sequence[Path]) -> str:
    """The file that a list means by `text`, or where it should have been."""
    if os.path.exists(plain := os.path.join(bases[0], text)):
        return os.path.abspath(plain)
    spellings = dict.fromkeys(
        unicodedata.normalize(form, spelt)  # type: ignore[arg-type]
        for spelt in (text.strip().strip('"').replace("\\", "/"), text)
        for form in ("NFC", "NFD")
    )
    wanted = os.path.expanduser(next(iter(spellings)))
    candidates = [base / os.path.expanduser(spelt) for base in bases for spelt in (*spellings, text)]
    if re.match(r"[A-Za-z]:/|/", wanted):  # from another computer: look for its tail under the dataset
        parts = wanted.strip("/").split("/")
        starts = range(1, len(parts) - wanted.startswith("/"))  # a bare name is too weak for a path that may be ours
        candidates += [base.joinpath(*parts[start:]) for start in starts for base in bases]
    return os.path.abspath(next((path for path in candidates if os.path.exists(path)), candidates[0]))


def name_from_files(image: Sequence[str]) -> str:
    """A single file's stem, or what the stems of a case's channels have in common, or their folder's name."""
    stems = [stem(path) for path in image]
    if len(stems) == 1:
        return composed(stems[0])
    words = [re.split(r"(?=[-_. ])", name) for name in stems]
    common = takewhile(lambda column: len(set(column)) == 1, zip(*words, strict=False))
    return composed("".join(column[0] for column in common) or Path(image[0]).parent.name)


def tell_apart(cases: Sequence[Case]) -> None:
    """Where files share a name, as in `patient1/image.nii.gz`, put their folders' names in front until they differ."""
    for depth in range(4):
        counts = Counter(case.name for case in cases)
        folders: dict[str, set[str]] = {}
        for case in cases:
            folders.setdefault(case.name, set()).add(_folder_name(case, depth))
        for case in cases:
            if counts[case.name] > 1 and len(folders[case.name]) > 1:
                case.name = f"{_folder_name(case, depth)}_{case.name}"


def _folder_name(case: Case, depth: int) -> str:
    folders = case.image[0].split(os.sep)[:-1]
    return composed(folders[-1 - depth]) if depth < len(folders) else ""

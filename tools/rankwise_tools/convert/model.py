"""What is found in a source, whatever its layout. Nothing here holds voxels."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rankwise.errors import UserError
from rankwise.limits import memory_for
from rankwise.segmentation.data.images import RESTORE, Volume
from rankwise.segmentation.data.listing import Problem

# From a structure's place in `Annotation.names` to its voxels on the grid.
Masks = Callable[[int], np.ndarray]


class Image:
    """A scan. `modality` is in DICOM's words. It and `frame`, of reference, are empty where they are unknown."""

    modality = ""
    description = ""
    frame = ""

    @property
    def files(self) -> list[Path]:
        raise NotImplementedError

    @property
    def spellings(self) -> list[str]:
        """What picks this image before others that merely contain it."""
        return [self.description]

    def read(self) -> Volume:
        raise NotImplementedError


@dataclass(eq=False)
class Annotation:
    """A file of structures. `on` has the series that it may be drawn on, and is empty for files that do not say.

    `codes` are by a structure's place in `names`. `left_out` names what is drawn but encloses nothing.
    """

    path: Path
    names: list[str]
    description: str = ""
    on: list[Image] = field(default_factory=list)
    codes: dict[int, dict[str, str]] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)

    def grid(self) -> Volume | None:
        """The file's own grid, where that is the only way to tell which image it was drawn on."""
        return None

    def open(self, image: Image, grid: Volume, notes: list[str]) -> Masks:
        """Doubts go into `notes`. They are saved with the dataset, so they name no file and no patient."""
        raise NotImplementedError


@dataclass(eq=False)
class Examination:
    """What may become one case. `identity` is the same in every run; `title` is how its owner knows it.

    With `are_channels`, all its images are used unless `--series` chooses.
    """

    identity: str
    title: str
    patient: str
    images: list[Image]
    annotations: list[Annotation]
    are_channels: bool = False
    fold: int | str | None = None
    # Of other studies, or in other frames of reference: only ever further channels, or the reason for an error.
    elsewhere: list[Image] = field(default_factory=list)


@dataclass
class Findings:
    layout: str
    examinations: list[Examination] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    def warn(self, title: str, message: str) -> None:
        self.problems.append(Problem(title, message, is_error=False))

    def fail(self, title: str, message: str) -> None:
        self.problems.append(Problem(title, message))


@dataclass(eq=False)
class Choice:
    """The parts of an examination that make its case. `labelled` is None where only the masks' grid can tell."""

    examination: Examination
    channels: list[Image]
    annotations: list[Annotation]
    labelled: Image | None = None


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file in whatever a library raises over it."""
    try:
        with memory_for(path):
            yield
    except UserError:
        raise
    except Exception as error:  # a damaged file is answered with a dozen kinds
        if isinstance(error, OSError) and error.strerror:
            raise UserError(f"{path} is unreadable: {error.strerror}. Check it and its permissions.") from error
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise UserError(f"{path} is truncated or unreadable ({cause}). {RESTORE}") from error


def refuse_undescribed(values: Iterable[int], path: Path) -> None:
    if strays := sorted(values):
        raise UserError(f"{path} has voxels of the segments {listed(strays)}, but does not name them. Export it again.")


def unless_lost(placed: np.ndarray, was_drawn: object, name: str, path: Path) -> np.ndarray:
    """A structure on its image's grid. One that resampling has erased would count as absent."""
    if was_drawn and not placed.any():
        raise UserError(f"{name} in {path} lies between the image's voxels. Leave it out with --classes.")
    return placed


def has_all_slices(image: Image, named: set[str]) -> bool:
    """Whether the slices that a DICOM file names show the series to be whole. With new UIDs, their number does."""
    present: frozenset[str] = getattr(image, "all_instances", frozenset())
    return bool(named) and (named <= present if named & present else len(named) == len(present))


def listed(things: Iterable[object]) -> str:
    return ", ".join(map(str, things)) or "none"

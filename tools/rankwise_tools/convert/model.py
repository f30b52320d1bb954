"""What is found in a source, whatever its layout. Nothing here holds voxels."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rankwise.errors import UserError
from rankwise.segmentation.data.images import Image, Volume
from rankwise.segmentation.data.listing import Problem

# From a structure's place in `Annotation.names` to its voxels on the grid.
Masks = Callable[[int], np.ndarray]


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

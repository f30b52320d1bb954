"""Telling an inference's own masks from the images that they may lie among."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import nibabel as nib

from rankwise import owned
from rankwise.filenames import SUFFIXES

SIGNATURE = "rankwise "
PROBABILITIES = "probabilities"  # their folder in output_dir
DRAFT = ".draft"  # ends the name of a case's note among the receipts; see `drafts`
_hidden_in: ContextVar[Path | None] = ContextVar("hidden_in", default=None)


def stamp_of(path: Path) -> str | None:
    """What a prediction's header says that it was made from. None for any other file."""
    try:
        note = nib.load(path).header["descrip"].item().decode(errors="replace")  # type: ignore[index]
    except (OSError, EOFError, zlib.error, nib.filebasedimages.ImageFileError, nib.spatialimages.HeaderDataError):
        return None
    return str(note[len(SIGNATURE) :]) if note.startswith(SIGNATURE.strip()) else None


def draft_path(folder: Path, name: str) -> Path:
    return folder / owned.RECEIPTS / f"{name}{DRAFT}"


def was_predicted(path: Path) -> bool:
    """Whether inference wrote a case's mask in this place, whatever has become of it since."""
    names = (path.name.removesuffix(suffix) for suffix in SUFFIXES.values() if path.name.endswith(suffix))
    return any(os.path.exists(draft_path(path.parent, name)) for name in names) and bool(owned.receipt(path))


@contextmanager
def hidden_in(output_dir: Path | None) -> Iterator[None]:
    """Inside, listings leave out the masks in this folder. Those elsewhere may be a second model's input."""
    token = _hidden_in.set(output_dir and output_dir.resolve())
    try:
        yield
    finally:
        _hidden_in.reset(token)


def is_hidden(path: Path) -> bool:
    output_dir, folder = _hidden_in.get(), path.parent
    if not (output_dir and path.name.endswith((SUFFIXES["nifti"], SUFFIXES["seg.nrrd"]))):
        return False
    folder = folder.parent if folder.name.startswith("before_") else folder
    is_there = folder.resolve() in (output_dir, output_dir / PROBABILITIES)
    return is_there and (not path.name.endswith(SUFFIXES["nifti"]) or was_predicted(path) or stamp_of(path) is not None)

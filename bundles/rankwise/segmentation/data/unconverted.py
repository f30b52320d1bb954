"""Recognising data that `rankwise convert` must see first, so that an error can give the command."""

import os
import re
import shlex
from itertools import islice
from pathlib import Path

from rankwise import owned
from rankwise.errors import UserError
from rankwise.filenames import SUFFIX
from rankwise.segmentation.data import brats, lists, pictures
from rankwise.segmentation.data.listing import Listing, visible

# In a dataset's folder while it is being written.
UNFINISHED = f"{owned.RECEIPTS}/converting"
MOST_FOLDERS = 200
TABLE = "a table with a column for each structure"


def _advice(source: Path, kind: str) -> str:
    command = f"rankwise convert {shlex.quote(str(source))} --output_dir DATA"
    return f"It seems to hold {kind}. Make a dataset of it: {command}"


def tables_of_structures(folder: Path) -> list[Path]:
    tables = [path for path in visible(folder) if path.suffix.lower() in (".csv", ".tsv", ".txt") and path.is_file()]
    return list(filter(lists.has_structures, tables))


def _is_dicom(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return path.suffix.lower() == ".dcm" or file.read(132)[128:] == b"DICM"


def _kind(root: Path) -> str | None:
    """From a look at the first folders. A folder of images alone is none of these."""
    kind = None
    for folder, below, names in islice(os.walk(root, followlinks=True), MOST_FOLDERS):
        below[:] = sorted(name for name in below if not name.startswith("."))
        volumes = [name for name in names if SUFFIX.search(name) and not pictures.SUFFIX.search(name)]
        if any(_is_dicom(Path(folder, name)) for name in sorted(name for name in names if not SUFFIX.search(name))[:5]):
            return "DICOM files"
        if any(name.lower().endswith(".seg.nrrd") for name in volumes):
            return "3D Slicer's segmentations"
        parts = Path(folder).relative_to(root).parts
        if volumes and "derivatives" in parts:
            return "BIDS data"
        is_flat_side = len(parts) == 1 and re.match("image|img|label|mask|seg", parts[0], re.I)
        if volumes[1:] and parts and not is_flat_side:
            kind = "a mask file for each structure"
    return TABLE if tables_of_structures(root) else kind


def hint(root: Path) -> str:
    """What to say of a folder in which no labelled case was found. Empty if it holds nothing to convert."""
    kind = _kind(root) if root.is_dir() else None
    return _advice(root, kind) if kind else ""


def _has_layers(path: str | None) -> bool:
    if not (path and path.lower().endswith(".nrrd") and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        start = file.read(2**14)
    return bool(re.search(rb"^dimension: *4", start, re.M)) and b"\nSegment0_" in start


def refuse(listing: Listing, root: Path) -> None:
    """Stop where the labels are in a form that only `rankwise convert` reads."""
    table = listing.list_file if listing.list_file and listing.list_file.suffix.lower() != ".json" else None
    if layered := next((case.label for case in listing.cases if _has_layers(case.label)), None):
        raise UserError(f"{layered} has layers. {_advice(table or root, 'overlapping segments from 3D Slicer')}")
    if any(case.label for case in listing.cases):
        return
    if table and lists.has_structures(table):
        raise UserError(f"{table} has no column named label. {_advice(table, TABLE)}")
    is_brats = listing.cases and listing.layout == brats.LAYOUT  # whose own message names the missing file
    if not (listing.list_file or is_brats) and (advice := hint(root)):
        raise UserError(f"Found no cases with labels in {root}. {advice}")


def refuse_unfinished(root: Path) -> None:
    if os.path.exists(root / UNFINISHED):
        raise UserError(f"{root} is not fully converted. Run the same `rankwise convert` again, or wait for it to end.")

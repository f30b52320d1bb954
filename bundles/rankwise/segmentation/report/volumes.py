"""`volumes.csv` and `review.csv`. Each case leaves a note among the receipts, so a later run can list what it skips."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from rankwise import owned
from rankwise.files import atomic
from rankwise.segmentation.report import table

TABLE = "volumes.csv"
COLUMNS = ("case", "class", "volume_ml", "voxels")
REVIEW = "review.csv"
REVIEW_COLUMNS = ("case", "estimated_dice", "flags")
REVIEW_RECORDS = f"{owned.RECEIPTS}/review.json"  # the notes, in the order of that table
NOTE_SUFFIX = ".volumes"

Note = dict[str, Any]  # case, model, origin, images, files, and the fields of a `Review`


def write_note(folder: Path, note: Note) -> None:
    with atomic(folder / owned.RECEIPTS / f"{note['case']}{NOTE_SUFFIX}", durable=False) as file:
        file.write(json.dumps(note).encode())


def read_notes(folder: Path, model: str) -> dict[str, Note]:
    """By case, those of this model that still have a file. A case without one is predicted again."""
    notes = {}
    for path in (folder / owned.RECEIPTS).glob(f"*{NOTE_SUFFIX}"):
        with suppress(ValueError):  # cut off by a power failure
            note = json.loads(path.read_bytes())
            if note["model"] == model and "flags" in note and any((folder / name).exists() for name in note["files"]):
                notes[note["case"]] = note
    return notes


def _has_columns(columns: Sequence[str], path: Path) -> bool:
    with open(path, "rb") as file:
        return ",".join(columns).encode() in file.readline(1024).replace(b";", b",")


def refuse_foreign_tables(folder: Path) -> None:
    for name, kind, columns in ((TABLE, "predicted volumes", COLUMNS), (REVIEW, "masks to review", REVIEW_COLUMNS)):
        owned.refuse_foreign(folder / name, f"table of {kind}", partial(_has_columns, columns), "output_dir")


def remove_tables(folder: Path) -> None:
    owned.remove(folder / TABLE)
    owned.remove(folder / REVIEW)
    (folder / REVIEW_RECORDS).unlink(missing_ok=True)


def write_tables(folder: Path, notes: Iterable[Note]) -> list[Note]:
    """Return the notes, worst first."""
    ordered = sorted(notes, key=lambda note: note["case"])
    rows = [{"case": note["case"], "frame": None, **row} for note in ordered for row in note["rows"]]
    frame = ["frame"] if any(row["frame"] is not None for row in rows) else []
    table.write_table(folder / TABLE, rows, (*COLUMNS, *frame, "warning", "estimated_dice"))
    ordered.sort(key=lambda note: note["estimated_dice"])
    table.write_table(folder / REVIEW, [note | {"flags": "; ".join(note["flags"])} for note in ordered], REVIEW_COLUMNS)
    with atomic(folder / REVIEW_RECORDS, durable=False) as file:
        file.write(json.dumps(ordered).encode())
    return ordered

"""`volumes.csv`. Each predicted case leaves a note among the receipts, so a later run can list what it skips."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rankwise import owned
from rankwise.files import atomic
from rankwise.segmentation.report import table

TABLE = "volumes.csv"
COLUMNS = ("case", "class", "volume_ml", "voxels")
NOTE_SUFFIX = ".volumes"

Note = dict[str, Any]  # case, model, origin, files, rows, doubts


def write_note(folder: Path, note: Note) -> None:
    with atomic(folder / owned.RECEIPTS / f"{note['case']}{NOTE_SUFFIX}", durable=False) as file:
        file.write(json.dumps(note).encode())


def read_notes(folder: Path, model: str) -> dict[str, Note]:
    """By case, those of this model that still have a file. A case without one is predicted again."""
    notes = {}
    for path in (folder / owned.RECEIPTS).glob(f"*{NOTE_SUFFIX}"):
        with suppress(ValueError):  # cut off by a power failure
            note = json.loads(path.read_bytes())
            if note["model"] == model and any((folder / name).exists() for name in note["files"]):
                notes[note["case"]] = note
    return notes


def _is_table(path: Path) -> bool:
    with open(path, "rb") as file:
        return ",".join(COLUMNS).encode() in file.readline(1024).replace(b";", b",")


def refuse_foreign_table(folder: Path) -> None:
    owned.refuse_foreign(folder / TABLE, "table of predicted volumes", _is_table, "output_dir")


def write_table(folder: Path, notes: Iterable[Note]) -> None:
    ordered = sorted(notes, key=lambda note: note["case"])
    rows = [{"case": note["case"], "frame": None, **row} for note in ordered for row in note["rows"]]
    frame = ["frame"] if any(row["frame"] is not None for row in rows) else []
    table.write_table(folder / TABLE, rows, (*COLUMNS, *frame, "warning"))

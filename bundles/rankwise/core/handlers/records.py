"""`metrics.jsonl`: a record for each step and each validation."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rankwise import owned
from rankwise.files import sha256

Record = dict[str, Any]
# The first steps pay for compiling, autotuning and filling the loader's queue.
WARM_UP_STEPS = 3
KINDS = ("train", "epoch", "validation")
# In its receipt: a run is adding lines to the file, or was killed while it did.
GROWING = "growing"


def read_records(output_dir: Path) -> list[Record]:
    """All whole lines. A killed run may have left half of one."""
    records = []
    with suppress(FileNotFoundError):
        for line in (output_dir / "metrics.jsonl").read_bytes().splitlines():
            with suppress(ValueError):
                if isinstance(record := json.loads(line), dict) and {"kind", "step"} <= record.keys():
                    records.append(record)
    return records


def as_lines(records: Iterable[Record]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def write_records(output_dir: Path, records: Iterable[Record]) -> None:
    path = output_dir / "metrics.jsonl"
    if GROWING in owned.receipt(path) and path.is_file():  # it is the killed run's if it holds nothing but its records
        own = [record for record in read_records(output_dir) if record["kind"] in KINDS]
        if path.read_bytes().rpartition(b"\n")[0] == as_lines(own)[:-1]:
            owned.sign(path, sha256(path))
    owned.write(path, as_lines(records))

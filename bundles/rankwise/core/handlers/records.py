"""`metrics.jsonl`: a record for each step and each validation."""

import hashlib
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


def _lines(records: Iterable[Record]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def write_records(output_dir: Path, records: Iterable[Record]) -> None:
    path = output_dir / "metrics.jsonl"
    if GROWING in owned.receipt(path) and path.is_file():  # it is the killed run's if it holds nothing but its records
        own = [record for record in read_records(output_dir) if record["kind"] in KINDS]
        if path.read_bytes().rpartition(b"\n")[0] == _lines(own)[:-1]:
            owned.sign(path, sha256(path))
    owned.write(path, _lines(records))


class MetricsLog:
    """Starts the file anew with `records`."""

    def __init__(self, output_dir: Path, records: list[Record], tensorboard: bool = False) -> None:
        output_dir.mkdir(parents=True, exist_ok=True)
        write_records(output_dir, records)
        self.path, self.written, self.mirror = output_dir / "metrics.jsonl", hashlib.sha256(_lines(records)), None
        owned.sign(self.path, GROWING)
        self.lines = open(self.path, "ab")  # noqa: SIM115
        if tensorboard:
            from rankwise.core.handlers.tensorboard import TensorBoardLog

            self.mirror = TensorBoardLog(output_dir / "tensorboard", records)

    def add(self, record: Record) -> None:
        self.lines.write(line := _lines([record]))
        self.lines.flush()
        self.written.update(line)
        if self.mirror:
            self.mirror.add(record)

    def close(self) -> None:
        self.lines.close()
        if self.mirror:
            self.mirror.events.close()
        owned.sign(self.path, self.written.hexdigest())

"""`metrics.jsonl`, and the TensorBoard events that mirror it."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter

from rankwise import owned
from rankwise.files import sha256

Record = dict[str, Any]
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
        own = [record for record in read_records(output_dir) if record["kind"] in ("train", "epoch", "validation")]
        if path.read_bytes().rpartition(b"\n")[0] == _lines(own)[:-1]:
            owned.sign(path, sha256(path))
    owned.write(path, _lines(records))


def scalars(record: Record) -> dict[str, float]:
    """A record's measurements by name, such as `train/loss` and `validation/dice/liver`. A null is left out."""
    flat: Record = {}
    for name, value in record.items():
        if name not in ("step", "epoch", "cases"):
            flat |= {f"{name}/{part}": one for part, one in value.items()} if isinstance(value, dict) else {name: value}
    return {f"{record['kind']}/{name}": float(value) for name, value in flat.items() if isinstance(value, int | float)}


class MetricsLog:
    """Starts both files anew with `records`, so that steps which a resumed run repeats are there once."""

    def __init__(self, output_dir: Path, records: list[Record]) -> None:
        write_records(output_dir, records)
        folder = output_dir / "tensorboard"
        for path in folder.glob("events.out.tfevents.*"):
            if "rankwise" in (path.name.split(".")[3], path.suffix[1:]):  # a user's handler may write here too
                path.unlink()
        self.path, self.written = output_dir / "metrics.jsonl", hashlib.sha256(_lines(records))
        owned.sign(self.path, GROWING)
        self.lines = open(self.path, "ab")  # noqa: SIM115
        self.events: Any = SummaryWriter(str(folder), flush_secs=5, filename_suffix=".rankwise")
        for record in records:
            self._add_event(record)

    def _add_event(self, record: Record) -> None:
        """One event for the whole record, since `add_scalar` would take minutes to repeat a long run's."""
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars(record).items()]
        self.events.file_writer.add_summary(Summary(value=values), record["step"])

    def add(self, record: Record) -> None:
        self.lines.write(line := _lines([record]))
        self.lines.flush()
        self.written.update(line)
        self._add_event(record)

    def close(self) -> None:
        self.lines.close()
        self.events.close()
        owned.sign(self.path, self.written.hexdigest())

"""`metrics.jsonl`, and the TensorBoard events that mirror it."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter

from rankwise.files import write_text

Record = dict[str, Any]


def read_records(output_dir: Path) -> list[Record]:
    """All whole lines. A killed run may have left half of one."""
    records = []
    with suppress(FileNotFoundError):
        for line in (output_dir / "metrics.jsonl").read_bytes().splitlines():
            with suppress(ValueError):
                records.append(json.loads(line))
    return records


def write_records(output_dir: Path, records: Iterable[Record]) -> None:
    write_text(output_dir / "metrics.jsonl", "".join(json.dumps(record) + "\n" for record in records))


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
        self.lines = open(output_dir / "metrics.jsonl", "a")  # noqa: SIM115
        self.events: Any = SummaryWriter(str(folder), flush_secs=5, filename_suffix=".rankwise")
        for record in records:
            self._add_event(record)

    def _add_event(self, record: Record) -> None:
        """One event for the whole record, since `add_scalar` would take minutes to repeat a long run's."""
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars(record).items()]
        self.events.file_writer.add_summary(Summary(value=values), record["step"])

    def add(self, record: Record) -> None:
        print(json.dumps(record), file=self.lines, flush=True)
        self._add_event(record)

    def close(self) -> None:
        self.lines.close()
        self.events.close()

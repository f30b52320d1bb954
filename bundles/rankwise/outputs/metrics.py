"""`metrics.jsonl`, and the TensorBoard events that mirror it."""

import json
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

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
    """A record's numbers by name, such as `train/loss` and `validation/dice/liver`."""
    flat = {**record, **{f"dice/{name}": value for name, value in record.get("dice", {}).items()}}
    return {f"{record['kind']}/{name}": value for name, value in flat.items() if isinstance(value, float)}


class MetricsLog:
    """Starts both files anew with `records`, so that steps which a resumed run repeats are there once."""

    def __init__(self, output_dir: Path, records: list[Record]) -> None:
        write_records(output_dir, records)
        folder = output_dir / "tensorboard"
        folder.mkdir(exist_ok=True)
        earlier = sorted(folder.glob("events.out.tfevents.rankwise.*"))
        number = int(earlier[-1].suffix[1:]) + 1 if earlier else 0  # a TensorBoard that is open follows a later name
        for path in earlier:
            path.unlink()
        self.lines = open(output_dir / "metrics.jsonl", "a")  # noqa: SIM115
        self.events = RecordWriter(open(folder / f"events.out.tfevents.rankwise.{number:06d}", "wb"))  # noqa: SIM115
        self.events.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        for record in records:
            self._add_event(record)

    def _add_event(self, record: Record) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars(record).items()]
        event = Event(wall_time=time.time(), step=record["step"], summary=Summary(value=values))
        self.events.write(event.SerializeToString())

    def add(self, record: Record) -> None:
        print(json.dumps(record), file=self.lines, flush=True)
        self._add_event(record)
        self.events.flush()

    def close(self) -> None:
        self.lines.close()
        self.events.close()

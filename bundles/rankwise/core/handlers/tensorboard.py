"""TensorBoard's events, as a mirror of `metrics.jsonl`."""

from pathlib import Path
from typing import Any

from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter

from rankwise.core.handlers.records import Record


def scalars(record: Record) -> dict[str, float]:
    """A record's measurements by name, such as `train/loss` and `validation/dice/liver`. A null is left out."""
    flat: Record = {}
    for name, value in record.items():
        if name not in ("step", "epoch", "cases"):
            flat |= {f"{name}/{part}": one for part, one in value.items()} if isinstance(value, dict) else {name: value}
    return {f"{record['kind']}/{name}": float(value) for name, value in flat.items() if isinstance(value, int | float)}


class TensorBoardLog:
    """Starts anew with `records`."""

    def __init__(self, folder: Path, records: list[Record]) -> None:
        for path in folder.glob("events.out.tfevents.*"):
            if "rankwise" in (path.name.split(".")[3], path.suffix[1:]):  # a user's handler may write here too
                path.unlink()
        self.events: Any = SummaryWriter(str(folder), flush_secs=5, filename_suffix=".rankwise")
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        """One event for the whole record, since `add_scalar` would take minutes to repeat a long run's."""
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars(record).items()]
        self.events.file_writer.add_summary(Summary(value=values), record["step"])

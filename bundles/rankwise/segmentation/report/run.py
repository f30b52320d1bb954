"""Reading what a run has left in its folder. Any file may be missing."""

import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from rankwise.core.handlers.records import WARM_UP_STEPS, Record, read_records
from rankwise.errors import UserError
from rankwise.reading import read_json
from rankwise.segmentation.report import patients
from rankwise.segmentation.report.table import Row, is_table, read_table

VALIDATION_FILE = "validation.json"
BEST_FILE = "validation_best.json"  # the cases' scores in the epoch of `model.pt`


def samples_per_second(steps: list[Record]) -> float | None:
    """Over the time of all these steps, so that a stall counts for as long as it lasted."""
    speeds = [step["samples_per_second"] for step in steps if step.get("samples_per_second")]
    return len(speeds) / sum(1 / speed for speed in speeds) if speeds else None


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        records = read_records(folder)
        self.steps = [record for record in records if record["kind"] == "train"]
        self.validations = [record for record in records if record["kind"] == "validation"]
        self.status, self.diagnosis = self._read("status.json"), self._read("diagnosis.json")
        self.plan, self.validation = self._read("models/plan.json"), self._read(VALIDATION_FILE)
        self.plan.get("data", {}).pop("seen", None)  # a report is passed on, and must not tell who was trained on
        described = self._read("run.json")
        self.options, self.starts = described.get("options", {}), described.get("starts", [])
        self.batch_scale: int = described.get("batch_scale", {}).get("value", 1)

    def _read(self, name: str) -> dict[str, Any]:
        with suppress(UserError):
            if isinstance(content := read_json(self.folder / name), dict):
                return content
        return {}

    @cached_property
    def rows(self) -> list[Row]:
        """The cases of the last validation, or of an evaluation."""
        table = self.folder / "cases.csv"
        return self.validation.get("rows") or (read_table(table) if table.is_file() and is_table(table) else [])

    @property
    def patients(self) -> patients.Patients:
        """Runs of earlier releases, and their cross-validations, have recorded only the pattern."""
        if recorded := [*patients.read(self.folder), *self.validation.get("patients", ())]:
            return recorded
        for path in (self.folder / "run.json", *self.folder.glob("fold_*/run.json")):
            if pattern := self._read(str(path.relative_to(self.folder))).get("options", {}).get("group_pattern"):
                return patients.by_pattern({r["case"] for r in self.rows if re.search(pattern, r["case"])}, pattern)
        return []

    @property
    def last_start(self) -> dict[str, Any]:
        """The last one that took a step. Speed is measured from there, since earlier ones may have had other ranks."""
        reached = self.steps[-1]["step"] if self.steps else 0
        return next((start for start in reversed(self.starts) if start["step"] < reached), {})

    @property
    def samples_per_second(self) -> float | None:
        steps = [step for step in self.steps if step["step"] > self.last_start.get("step", 0)]
        return samples_per_second(steps[WARM_UP_STEPS:] or steps)

    @property
    def batch(self) -> int | None:
        """The patches in a step."""
        return self.plan["global_batch_size"] * self.batch_scale if "global_batch_size" in self.plan else None

    @property
    def step_seconds(self) -> float | None:
        speed, batch = self.samples_per_second, self.batch
        return batch / speed if speed and batch else None

"""Experiment tracking, for `--tracking mlflow`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rankwise.core.handlers.metrics_writer import Recorder
from rankwise.core.handlers.records import Record
from rankwise.segmentation.report.mlflow_log import MlflowLog


class Tracker(Recorder):
    """Rank 0 sends the records of `metrics.jsonl` to one MLflow run, and a resumed run continues that run.

    List it after `MetricsWriter` and `Checkpointer`.

    Args:
        tracking: `tracking_uri`, without which it does nothing, and perhaps `experiment_name` and `run_name`.
        parameters: what MLflow shows as the run's.
    """

    def __init__(
        self, output_dir: str | os.PathLike, tracking: Mapping[str, Any], validator: Any = None, parameters: Any = ()
    ) -> None:
        super().__init__(validator)
        self.output_dir, self.tracking, self.parameters = Path(output_dir), tracking, dict(parameters)

    def attach(self, engine: Any) -> None:
        if self.tracking.get("tracking_uri"):
            super().attach(engine)

    def open(self, engine: Any) -> None:
        uri = os.environ.get("MLFLOW_TRACKING_URI") or str(self.tracking["tracking_uri"])  # as MONAI's own handler
        experiment = str(self.tracking.get("experiment_name") or "monai_experiment")
        self.log = MlflowLog(uri, experiment, self.tracking.get("run_name"), self.output_dir, self.parameters)
        self.log.open(resume=getattr(engine.state, "is_resumed", False))

    def add(self, record: Record) -> None:
        self.log.add(record)

    def close(self, is_finished: bool) -> None:
        self.log.close("FINISHED" if is_finished else "KILLED")

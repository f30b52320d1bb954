"""The MLflow run that mirrors `metrics.jsonl`.

Records go in batches, between steps. MLflow's asynchronous queue would drop what fails, print an error for each batch,
and keep the process from ending while a server hangs.

A stopped run shows as `KILLED` until a resume continues it. A server gets 10 seconds to answer, or
`MLFLOW_HTTP_REQUEST_TIMEOUT`; a database that is named directly has only its driver's limits.
"""

import logging
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rankwise import owned
from rankwise.core.handlers.records import Record, read_records
from rankwise.core.handlers.tensorboard import scalars
from rankwise.errors import UserError
from rankwise.reading import read_json

logger = logging.getLogger(__name__)

# The pause after sending is as long as keeps it to this share of the time, within these bounds.
MOST_SHARE_OF_TIME = 0.004
LEAST_PAUSE_SECONDS, MOST_PAUSE_SECONDS = 5.0, 600.0
PATIENCE_SECONDS = 10  # for one request, and for starting further ones
# Left to itself, MLflow waits a quarter of an hour for a server. It takes these limits only from the environment.
LIMITS = {"MLFLOW_HTTP_REQUEST_TIMEOUT": str(PATIENCE_SECONDS), "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
MOST_METRICS = 1000  # in one request


class MlflowLog:
    """A fault gives one warning, and what was missed is sent when the tracker is back."""

    def __init__(self, uri: str, experiment: str, name: Any, output_dir: Path, params: Mapping[str, Any]) -> None:
        self.uri, self.experiment, self.name = uri, experiment, str(name or output_dir.name)
        self.output_dir, self.params = output_dir, params
        self.run_id: Any = None
        self.client: Any = None
        self.unsent: list[tuple[str, float, int, int]] = []  # the arguments of MLflow's `Metric`
        self.has_warned = False

    def open(self, resume: bool) -> None:
        if resume:
            with suppress(UserError, KeyError):
                self.run_id = read_json(self.output_dir / "mlflow.json")["run_id"]
            for record in read_records(self.output_dir):
                self._queue(record)
        self._send()
        if self.client:
            self.due = time.monotonic() + LEAST_PAUSE_SECONDS  # importing and setting up say nothing of its speed

    def add(self, record: Record | None) -> None:
        if record:
            self._queue(record)
            if time.monotonic() >= self.due:
                self._send()

    def close(self, status: str) -> None:
        self._send(status)
        if self.unsent and not self.has_warned:
            logger.warning("MLflow was too slow to take the last records. They are in metrics.jsonl.")

    def _queue(self, record: Record) -> None:
        for name, value in scalars(record).items():
            key = "/".join(re.sub(r"[^\w\- ]", "_", part) for part in name.split("/", 2))  # what MLflow allows
            self.unsent.append((key, value, int(time.time() * 1000), record["step"]))

    def _send(self, final_status: str | None = None) -> None:
        began, limits = time.monotonic(), {name: value for name, value in LIMITS.items() if name not in os.environ}
        os.environ.update(limits)
        try:
            self.client = self.client or self._connect()
            self._send_metrics()
            if final_status:
                self.client.set_terminated(self.run_id, final_status)
        except Exception as error:
            self.client = None  # a request may have arrived without its answer, so ask again what is there
            if not self.has_warned:
                remedy = " Run `pip install mlflow`." if isinstance(error, ImportError) else ""
                logger.warning("Tracking failed, and training goes on: %s.%s", str(error).rstrip("."), remedy)
            self.has_warned = True
        finally:
            for name in limits:
                del os.environ[name]
        pause = (time.monotonic() - began) / MOST_SHARE_OF_TIME
        self.due = time.monotonic() + min(max(pause, LEAST_PAUSE_SECONDS), MOST_PAUSE_SECONDS)

    def _send_metrics(self) -> None:
        from mlflow.entities import Metric

        # A killed run repeats the steps since its checkpoint.
        self.unsent = [metric for metric in self.unsent if metric[3] > self.last_steps.get(metric[0], 0)]
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.unsent and time.monotonic() < deadline:
            metrics = [Metric(*metric) for metric in self.unsent[:MOST_METRICS]]
            self.client.log_batch(self.run_id, metrics, synchronous=True)
            del self.unsent[:MOST_METRICS]

    def _connect(self) -> Any:
        from mlflow import MlflowClient, MlflowException
        from mlflow.entities import Param

        client, run = MlflowClient(self.uri), None
        try:
            run = self.run_id and client.get_run(self.run_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        if run and run.info.lifecycle_stage == "active":
            client.update_run(self.run_id, "RUNNING")
        else:
            known = client.get_experiment_by_name(self.experiment)
            experiment = known.experiment_id if known else client.create_experiment(self.experiment)
            run = client.create_run(experiment, run_name=self.name)
            self.run_id = run.info.run_id
            owned.write_json(self.output_dir / "mlflow.json", {"run_id": self.run_id})
        if not run.data.params:
            params = [Param(key, str(value)[:500]) for key, value in self.params.items()]
            client.log_batch(self.run_id, params=params, synchronous=True)
        self.last_steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        return client

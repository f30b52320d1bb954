"""Experiment tracking, for `--tracking mlflow`."""

import logging
import os
import re
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any

from ignite.engine import Events

from rankwise.config import parser
from rankwise.engine.trainer import Trainer, TrainingEvents
from rankwise.errors import UserError
from rankwise.files import read_json, write_json
from rankwise.handlers.progress import step_record, validation_record
from rankwise.outputs.metrics import Record, read_records, scalars
from rankwise.runtime import pulse, world

logger = logging.getLogger(__name__)

SEND_SECONDS = 5.0
PATIENCE_SECONDS = 15.0  # the longest that training waits for the tracker, once at its start and once at its end
SQLITE_PATIENCE_SECONDS = 120.0  # a new database that is left in the middle of its set-up stays broken
MOST_METRICS = 1000  # in one request


class Tracker:
    """Rank 0 sends the records of `metrics.jsonl` to one MLflow run, and a resumed run continues that run.

    It acts when the config has `tracking_uri`. A thread does the sending, so a slow or broken tracker costs a warning;
    what it missed is sent when it is back. List it after `MetricsWriter`.
    """

    def __init__(self) -> None:
        uri = parser.value_of("tracking_uri")
        self.uri = uri and (os.environ.get("MLFLOW_TRACKING_URI") or str(uri))  # the order of MONAI's own handler
        self.experiment = str(parser.value_of("experiment_name") or "monai_experiment")
        self.run_name = parser.value_of("run_name")
        self.run_id: str | None = None

    def attach(self, trainer: Trainer) -> None:
        if self.uri and world.current().is_leader:
            trainer.add_event_handler(TrainingEvents.READY, self._open)
            trainer.add_event_handler(TrainingEvents.STEP_KNOWN, lambda: self._add(step_record(trainer)))
            trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: self._add(validation_record(trainer)))
            trainer.add_event_handler(Events.COMPLETED, lambda: self._close("FINISHED"))
            trainer.add_event_handler(Events.INTERRUPT, lambda: self._close("KILLED"))

    def _open(self, trainer: Trainer) -> None:
        self.job, self.note = trainer.job, trainer.job.output_dir / "mlflow.json"
        if trainer.state.is_resumed:
            with suppress(UserError, KeyError):
                self.run_id = read_json(self.note)["run_id"]
        earlier = read_records(self.job.output_dir) if trainer.state.iteration else []
        self.unsent = deque((record, time.time()) for record in earlier)
        self.client: Any = None
        self.status, self.has_warned = "RUNNING", False
        self.ended, self.tried = threading.Event(), threading.Event()
        self.sender = threading.Thread(target=self._keep_sending, name="tracker", daemon=True)
        self.sender.start()
        # Loader workers are forked next, better not in the middle of an import.
        deadline = time.monotonic() + (SQLITE_PATIENCE_SECONDS if self.uri.startswith("sqlite") else PATIENCE_SECONDS)
        while not self.tried.wait(1) and time.monotonic() < deadline:
            pulse.beat()

    def _add(self, record: Record | None) -> None:
        if record:
            self.unsent.append((record, time.time()))

    def _close(self, status: str) -> None:
        self.status = status
        self.ended.set()
        self.sender.join(PATIENCE_SECONDS)
        if self.unsent:
            logger.warning("MLflow lacks the last %d records. They are in metrics.jsonl.", len(self.unsent))

    def _keep_sending(self) -> None:
        while True:
            is_last = self.ended.is_set()
            try:
                self.client = self.client or self._connect()
                self._send()
                if is_last:
                    self.client.set_terminated(self.run_id, self.status)
            except Exception as error:
                self.client = None  # a request may have arrived without its answer, so ask again what is there
                if not self.has_warned:
                    remedy = " Run `pip install mlflow`." if isinstance(error, ImportError) else ""
                    logger.warning("Tracking failed, and training goes on: %s.%s", str(error).rstrip("."), remedy)
                self.has_warned = True
            self.tried.set()
            if is_last:
                return
            self.ended.wait(SEND_SECONDS)

    def _connect(self) -> Any:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        client = MlflowClient(self.uri)
        self.last_steps: dict[str, int] = {}
        if self.run_id and self._has_run(client):
            client.update_run(self.run_id, "RUNNING")
            return client
        known = client.get_experiment_by_name(self.experiment)
        experiment = known.experiment_id if known else client.create_experiment(self.experiment)
        name = str(self.run_name or self.job.output_dir.name)
        self.run_id = client.create_run(experiment, run_name=name).info.run_id
        write_json(self.note, {"run_id": self.run_id})
        options = [Param(key, str(value)[:500]) for key, value in vars(self.job.options).items()]
        client.log_batch(self.run_id, params=options)
        return client

    def _has_run(self, client: Any) -> bool:
        try:
            return bool(client.get_run(self.run_id).info.lifecycle_stage == "active")
        except Exception as error:
            if getattr(error, "error_code", None) != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    def _send(self) -> None:
        from mlflow.entities import Metric

        while self.unsent:
            metrics: list[Any] = []
            taken = 0
            while taken < len(self.unsent) and len(metrics) < MOST_METRICS // 2:
                record, when = self.unsent[taken]
                taken += 1
                for name, value in scalars(record).items():
                    key = "/".join(re.sub(r"[^\w\- ]", "_", part) for part in name.split("/", 2))  # what MLflow allows
                    if record["step"] > self._last_step(key):  # a killed run repeats the steps since its checkpoint
                        metrics.append(Metric(key, value, int(when * 1000), record["step"]))
            self.client.log_batch(self.run_id, metrics)
            for _ in range(taken):
                self.unsent.popleft()

    def _last_step(self, key: str) -> int:
        if key not in self.last_steps:
            self.last_steps[key] = max((m.step for m in self.client.get_metric_history(self.run_id, key)), default=0)
        return self.last_steps[key]

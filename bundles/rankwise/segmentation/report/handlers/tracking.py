"""Experiment tracking, for `--tracking mlflow`."""

import os

from ignite.engine import Events

from rankwise.core.engine.trainer import Trainer, TrainingEvents
from rankwise.core.handlers.progress import step_record, validation_record
from rankwise.core.ranks import world
from rankwise.segmentation.report.mlflow_log import MlflowLog


class Tracker:
    """Rank 0 sends the records of `metrics.jsonl` to one MLflow run, and a resumed run continues that run.

    It acts when the config has `tracking_uri`. List it after `MetricsWriter` and `Checkpointer`.
    """

    def attach(self, trainer: Trainer) -> None:
        uri = trainer.job.tracking.get("tracking_uri")
        self.uri = uri and (os.environ.get("MLFLOW_TRACKING_URI") or str(uri))  # the order of MONAI's own handler
        if self.uri and world.current().is_leader:
            trainer.add_event_handler(TrainingEvents.READY, self._open)
            trainer.add_event_handler(TrainingEvents.STEP_KNOWN, lambda: self.log.add(step_record(trainer)))
            trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: self.log.add(validation_record(trainer)))
            trainer.add_event_handler(TrainingEvents.CLOSED, lambda: self.log.close("FINISHED"))
            trainer.add_event_handler(Events.INTERRUPT, lambda: self.log.close("KILLED"))

    def _open(self, trainer: Trainer) -> None:
        job = trainer.job
        experiment = str(job.tracking["experiment_name"] or "monai_experiment")
        self.log = MlflowLog(str(self.uri), experiment, job.tracking["run_name"], job.output_dir, vars(job.options))
        self.log.open(resume=trainer.state.is_resumed)

"""TensorBoard's events, and `--tracking mlflow` with a database in the test's folder."""

import importlib.util
import os
import signal
import socket

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import harness
from rankwise.core.handlers.records import MetricsLog
from rankwise.core.handlers.tensorboard import scalars
from rankwise.segmentation.report import mlflow_log

needs_mlflow = pytest.mark.skipif(not importlib.util.find_spec("mlflow"), reason="needs the extra test-slow")


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


def test_a_tracker_that_fails_costs_one_warning(dataset, reference_run, tmp_path):
    job = harness.train(dataset, tmp_path, tracking="mlflow", tracking_uri="unknown-scheme://").succeed()
    assert job.output.count("Tracking failed, and training goes on") == 1
    assert harness.losses(tmp_path) == harness.losses(reference_run)


@pytest.mark.slow
@needs_mlflow
def test_one_run_is_written_by_one_rank_and_continued(dataset, tmp_path):
    from mlflow import MlflowClient

    def train(*mishap):
        handlers = [{"_target_": "parts.Mishap", "kind": mishap[0], "step": mishap[1]}] if mishap else []
        flags = {"tracking": "mlflow", "experiment_name": "trial", "run_name": "first", "epochs": 3, "ranks": 2}
        return harness.train(dataset, tmp_path, overlay={"+train#handlers": handlers}, **flags).wait()

    assert train("SIGTERM", 3).codes == [0, 0]
    client = MlflowClient(f"sqlite:///{tmp_path}/mlruns.db")
    experiment = [client.get_experiment_by_name("trial").experiment_id]
    assert [run.info.status for run in client.search_runs(experiment)] == ["KILLED"]
    assert -signal.SIGKILL in train("SIGKILL", 9).codes
    assert "Validation after epoch 3" in train().succeed().output
    (run,) = client.search_runs(experiment)
    assert (run.info.status, run.info.run_name, run.data.params["epochs"]) == ("FINISHED", "first", "3")
    losses = sorted(client.get_metric_history(run.info.run_id, "train/loss"), key=lambda metric: metric.step)
    assert [metric.value for metric in losses] == pytest.approx(harness.losses(tmp_path))
    assert sorted(m.step for m in client.get_metric_history(run.info.run_id, "validation/dice/organ")) == [5, 10, 15]


def step(number, loss=0.5):
    return {"kind": "train", "step": number, "epoch": 1, "loss": loss, "lr": 0.25}


def test_every_measurement_of_a_record_is_a_scalar():
    record = {"kind": "validation", "step": 5, "epoch": 1, "cases": 2, "mean_dice": 0.5, "dice": {"a": 0.5, "b": None}}
    record |= {"val_iou": 0.25, "lesions": 3, "hd95": {"a": 2.0}, "note": "text"}
    expected = {"mean_dice": 0.5, "dice/a": 0.5, "val_iou": 0.25, "lesions": 3.0, "hd95/a": 2.0}
    assert scalars(record) == {f"validation/{name}": value for name, value in expected.items()}
    assert scalars(step(1, loss=None)) == {"train/lr": 0.25}


def test_tensorboard_has_each_step_once_and_other_events_stay(tmp_path):
    (folder := tmp_path / "tensorboard").mkdir()
    (folder / "events.out.tfevents.rankwise.000000").touch()  # as the first release named it
    (users := folder / "events.out.tfevents.1.rankwise-node.7.0").touch()
    for kept, added in ([], [step(1), step(2, None), step(3)]), ([step(1), step(2, None)], [step(3, 0.125), step(4)]):
        log = MetricsLog(tmp_path, kept, tensorboard=True)
        for record in added:
            log.add(record)
        log.close()
    (ours,) = {*folder.iterdir()} - {users}
    losses = EventAccumulator(str(ours), purge_orphaned_data=False).Reload().Scalars("train/loss")
    assert [(event.step, event.value) for event in losses] == [(1, 0.5), (3, 0.125), (4, 0.5)] and users.exists()


@pytest.mark.slow
@needs_mlflow
def test_a_server_that_never_answers_costs_one_warning_and_one_wait(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(mlflow_log.LIMITS, "MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        log = mlflow_log.MlflowLog(f"http://127.0.0.1:{server.getsockname()[1]}", "trial", None, tmp_path, {})
        log.open(resume=False)
        for number in range(1, 100):
            log.add(step(number))
        log.close("FINISHED")
        server.setblocking(False)
        for _ in ("open", "close"):
            server.accept()[0].close()
        with pytest.raises(BlockingIOError):
            server.accept()
    (warning,) = caplog.messages
    assert "Tracking failed" in warning and not {*mlflow_log.LIMITS} & {*os.environ}


@pytest.mark.slow
@needs_mlflow
@pytest.mark.parametrize("arrives", [False, True])
def test_what_a_fault_has_kept_back_is_sent_once(tmp_path, monkeypatch, caplog, arrives):
    from mlflow import MlflowClient

    def fail(*arguments, **keywords):
        if arrives:
            log_batch(*arguments, **keywords)
        raise ConnectionError("no answer")

    monkeypatch.setattr(mlflow_log, "MOST_PAUSE_SECONDS", 0)
    monkeypatch.setattr(mlflow_log, "LEAST_PAUSE_SECONDS", 0)
    monkeypatch.setattr(mlflow_log, "MOST_METRICS", 3)
    log, log_batch = (
        mlflow_log.MlflowLog(f"sqlite:///{tmp_path}/db", "trial", None, tmp_path, {"seed": 1}),
        MlflowClient.log_batch,
    )
    log.open(resume=False)
    for number in range(1, 8):
        monkeypatch.setattr(MlflowClient, "log_batch", fail if 2 <= number <= 4 else log_batch)
        log.add(step(number, None if number == 6 else number / 8))
    log.close("FINISHED")
    losses = MlflowClient(log.uri).get_metric_history(log.run_id, "train/loss")
    assert sorted((loss.step, loss.value) for loss in losses) == [(n, n / 8) for n in (1, 2, 3, 4, 5, 7)]
    assert sum("Tracking failed" in message for message in caplog.messages) == 1

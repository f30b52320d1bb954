"""`--tracking mlflow`, with a database in the test's folder."""

import importlib.util
import signal

import pytest

import harness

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

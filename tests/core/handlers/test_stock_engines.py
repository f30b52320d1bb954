"""Our handlers on MONAI's own trainer."""

import json
import os
import signal

import pytest
import torch
from ignite.engine import Events
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.handlers import CheckpointSaver, LrScheduleHandler, MeanAbsoluteError, ValidationHandler, from_engine

import harness
import rankwise
from rankwise.core.ranks import heartbeat

DATA = [
    {"image": torch.tensor([1.0, 2.0]), "label": torch.tensor([3.0])}
] * 6  # ignite's resume does not keep the order


class Counter:
    def __init__(self):
        self.count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def train(folder, stop_at=None, **recipe):
    torch.manual_seed(0)
    network, counter = torch.nn.Linear(2, 1), Counter()
    optimizer = torch.optim.SGD(network.parameters(), 0.01, momentum=0.9)
    metric = {"error": MeanAbsoluteError(output_transform=from_engine(["pred", "label"]))}
    evaluator = SupervisedEvaluator("cpu", DataLoader(Dataset(DATA[:2])), network, key_val_metric=metric)
    average = rankwise.WeightAverage(network, 0.5)
    handlers = [
        rankwise.PretrainedLoader(network, None),
        rankwise.Schedule(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)),
        rankwise.Validator(evaluator, 1, average),
        rankwise.MetricsWriter(folder, evaluator, tensorboard=True),
        rankwise.ProgressLogger(),
        rankwise.ModelSaver(network, folder / "models", average),
        rankwise.Profiler(folder, 1),
        rankwise.Diagnosis(folder),
        rankwise.Reporter(folder, evaluator),
        rankwise.Checkpointer(
            folder / "checkpoints", 600, {"counter": counter, "average": average}, rankwise.Recipe(**recipe)
        ),
        rankwise.Tracker(folder, {}),
        rankwise.Stopper(),
        rankwise.CpuKernels(network),
    ]
    handlers.insert(0, average)
    loader = DataLoader(Dataset(DATA), batch_size=2)
    trainer = SupervisedTrainer("cpu", 3, loader, network, optimizer, torch.nn.MSELoss(), train_handlers=handlers)

    @trainer.on(Events.ITERATION_STARTED)
    def count():
        counter.count += 1
        if trainer.state.iteration == stop_at:
            os.kill(os.getpid(), signal.SIGUSR1)
            harness.wait_until(lambda: heartbeat.stop_reason)

    with rankwise.Job(folder).open():
        trainer.run()
    return counter.count


def test_monais_scheduler_and_best_score_are_kept_unasked(tmp_path):
    def run(epochs):
        network = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(network.parameters(), 0.01)
        metric = {"error": MeanAbsoluteError(output_transform=from_engine(["pred", "label"]))}
        saver = CheckpointSaver(tmp_path / "best", {"model": network}, save_key_metric=True, key_metric_filename="m.pt")
        loader = DataLoader(Dataset(DATA), batch_size=2)
        evaluator = SupervisedEvaluator("cpu", loader, network, key_val_metric=metric, val_handlers=[saver])
        handlers = [
            LrScheduleHandler(torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)),
            ValidationHandler(1, evaluator),
        ]
        handlers.append(rankwise.Checkpointer(tmp_path / "checkpoints"))
        SupervisedTrainer("cpu", epochs, loader, network, optimizer, torch.nn.MSELoss(), train_handlers=handlers).run()
        return optimizer.param_groups[0]["lr"], (tmp_path / "best/m.pt").read_bytes()

    _, first = run(1)
    assert run(2) == (0.005, first)  # the error falls, and MONAI prefers the higher value


def test_they_record_stop_and_resume(tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    assert train(whole) == 9
    assert [record["step"] for record in harness.records(whole)] == list(range(1, 10))
    assert [(one["step"], one["cases"]) for one in harness.records(whole, "validation")] == [(3, 2), (6, 2), (9, 2)]
    assert json.loads((whole / "diagnosis.json").read_text())["steps"] == 9
    assert {"report.html", "profile/rank_0.json"} <= set(harness.files_in(whole))

    with pytest.raises(SystemExit) as stop:
        train(parts, stop_at=5)
    assert (stop.value.code, harness.status(parts)["state"], len(harness.losses(parts))) == (75, "stopped", 5)
    with pytest.raises(rankwise.UserError, match="width was null and is now 3"):
        train(parts, width=3)
    assert train(parts) == 9
    harness.assert_same_run(parts, whole)
    assert train(parts) == 9
    harness.assert_same_run(parts, whole)

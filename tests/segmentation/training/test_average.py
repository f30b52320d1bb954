"""The options `ema_decay` and `patience`."""

from types import SimpleNamespace

import pytest
import torch
from ignite.engine import Events

import harness
import rankwise
from harness import assert_same_run, losses, mishap, records, status, train
from rankwise.segmentation.training.validator import is_spent


class KeepWeights:
    def attach(self, trainer):
        def keep():
            torch.save(trainer.network.state_dict(), trainer.job.output_dir / f"weights_{trainer.state.iteration}")

        if rankwise.whoami().is_leader:
            trainer.add_event_handler(Events.ITERATION_COMPLETED, keep)


class Scores:
    """Gives the validation of each epoch its score."""

    def __init__(self, scores):
        self.scores = scores

    def attach(self, evaluator):
        def set_score():
            evaluator.state.metrics["score"] = self.scores[evaluator.state.epoch - 1]

        evaluator.add_event_handler(Events.COMPLETED, set_score)


class DieAtTheEnd:
    def attach(self, trainer):
        trainer.add_event_handler(Events.COMPLETED, lambda: rankwise.whoami().is_leader and 1 / 0)


def weights(path):
    return torch.load(path, weights_only=True)


KEEP = {"+train#handlers": [{"_target_": "test_average.KeepWeights"}]}


def assert_saved_average(run, decay, last):
    shares = {step: decay ** (last - step) for step in range(1, last + 1)}
    steps = {step: weights(run / f"weights_{step}") for step in shares}
    expected = {key: sum(shares[s] * steps[s][key] for s in shares) / sum(shares.values()) for key in steps[1]}
    torch.testing.assert_close(weights(run / "models/model_final.pt"), expected)


def test_the_average_is_saved_and_validated_and_leaves_training_alone(dataset, reference_run, tmp_path):
    run = train(dataset, tmp_path / "run", overlay=KEEP, ema_decay=0.8).succeed().folder
    assert losses(run) == losses(reference_run)
    assert_saved_average(run, 0.8, last=10)
    checkpoint = run / "models/model_final.pt"
    harness.start("evaluate", dataset, tmp_path / "scores", checkpoint=checkpoint, precision="fp32").succeed()
    found = (records(folder, "validation")[-1]["dice"] for folder in (tmp_path / "scores", run, reference_run))
    assert next(found) == next(found) != next(found)


@pytest.mark.slow
def test_the_average_resumes_bit_for_bit_and_is_the_same_with_a_rank_that_sits_out(dataset, tmp_path):
    flags = {"ema_decay": 0.9, "global_batch_size": 2}
    straight, broken = train(dataset, tmp_path / "straight", **flags).succeed().folder, tmp_path / "broken"
    for step, group in ((3, "train"), (1, "validate")):
        assert train(dataset, broken, overlay=mishap("SIGTERM", step, tmp_path, group=group), **flags).wait().codes[0]
        (tmp_path / "struck").unlink()
    assert "ema_decay was 0.9 and is now null" in train(dataset, broken, global_batch_size=2).wait().error
    train(dataset, broken, **flags).succeed()
    assert_same_run(broken, straight)
    three = train(dataset, tmp_path / "three", ranks=3, **flags).succeed().folder
    torch.testing.assert_close(*(weights(r / "models/model_final.pt") for r in (three, straight)), atol=1e-4, rtol=0)
    for ours, theirs in zip(records(three, "validation"), records(straight, "validation"), strict=True):
        assert ours["dice"] == pytest.approx(theirs["dice"], abs=2e-3)


@pytest.mark.slow
def test_a_larger_step_forgets_as_much_as_those_that_it_stands_for_also_on_a_split_patch(dataset, tmp_path):
    handlers = KEEP["+train#handlers"] + mishap("SIGTERM", 2, tmp_path)["+train#handlers"]
    run, flags = tmp_path / "run", {"ema_decay": 0.8, "overlay": {"+train#handlers": handlers}}
    train(dataset, run, batch_scale=2, ranks=2, ranks_per_patch=2, **flags).succeed()
    train(dataset, run, batch_scale="auto", **flags).succeed()
    assert_saved_average(run, 0.8**2, last=5)


SCORED = {"+validate#handlers": [{"_target_": "test_average.Scores", "scores": [1, 0, 2, 2, 1, 0, 3, 0, 0]}]}
SHORT = {"epochs": 9, "steps_per_epoch": 2, "global_batch_size": 2}


@pytest.mark.slow
def test_patience_ends_a_run_and_more_of_it_takes_that_up_again(dataset, tmp_path):
    train(dataset, tmp_path, overlay=SCORED, patience=2, **SHORT).succeed()
    reason = "patience: no gain in 2 validations after epoch 3"
    assert status(tmp_path) == {"state": "finished", "step": 10, "reason": reason, "task": "train"}
    assert "Raise patience" in train(dataset, tmp_path, overlay=SCORED, patience=2, **SHORT).succeed().output
    train(dataset, tmp_path, overlay=SCORED, patience=3, **SHORT).succeed()
    assert (status(tmp_path)["state"], len(losses(tmp_path))) == ("finished", 12)


@pytest.mark.slow
def test_patience_counts_across_a_stop_and_a_failure_on_any_ranks(dataset, tmp_path):
    run, flags = tmp_path / "run", {"patience": 2, **SHORT}
    train(dataset, run, overlay=SCORED | mishap("SIGTERM", 9, tmp_path), ranks=2, **flags).succeed()
    dying = {"+train#handlers": [{"_target_": "test_average.DieAtTheEnd"}]}
    assert any(train(dataset, run, overlay=SCORED | dying, ranks=3, **flags).wait().codes)
    train(dataset, run, overlay=SCORED, **flags).succeed()
    assert (status(run)["state"], status(run)["step"], len(records(run, "validation"))) == ("finished", 10, 5)


@pytest.mark.parametrize(
    ("scores", "epochs", "expected"),
    [([1, 1, 0], 9, True), ([1, 0, 2], 9, False), ([1, 0, 2, 1], 9, False), ([1, 1, 0], 3, False)],
)
def test_patience_counts_validations_since_the_first_best_and_leaves_a_last_epoch_alone(scores, epochs, expected):
    state = SimpleNamespace(scores=dict(enumerate(scores, start=1)), epoch=len(scores), max_epochs=epochs)
    assert is_spent(state, 2) == expected

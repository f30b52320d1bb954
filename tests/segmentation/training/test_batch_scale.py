"""`batch_scale` trains on the recipe's samples in fewer steps, whatever the number of ranks."""

import json

import pytest
import torch
from ignite.engine import Events

from harness import assert_same_run, losses, mishap, records, train
from rankwise.errors import UserError
from rankwise.segmentation.training import advice
from rankwise.segmentation.training.batch_scale import LARGEST_SHOWN, Scaled, least_to_occupy


def scaled(kind, scale, **arguments):
    return Scaled(kind([torch.nn.Parameter(torch.ones(1, dtype=torch.float64))], **arguments), scale)


def test_sgd_keeps_its_memory_and_its_distance_for_each_sample():
    values = scaled(torch.optim.SGD, 4, lr=0.01, momentum=0.99, weight_decay=3e-5).changes()
    assert values["momentum"] == [0.99, pytest.approx(0.99**4)]
    assert values["lr"] == [0.01, pytest.approx(0.04 * (1 - 0.99**4) / 0.01)]
    assert scaled(torch.optim.SGD, 4, lr=0.01).changes() == {"lr": [0.01, 0.04]}


def test_adamw_takes_the_root_and_decays_as_much_for_each_sample():
    values = scaled(torch.optim.AdamW, 4, lr=0.006, betas=(0.9, 0.95), weight_decay=0.01).changes()
    assert {key: after for key, (_, after) in values.items()} == {
        "lr": 0.012,
        "betas": (0.9**4, 0.95**4),
        "weight_decay": 0.02,
    }
    assert "weight_decay" not in scaled(torch.optim.Adam, 4, weight_decay=0.01).changes()  # it is part of the loss


@pytest.mark.parametrize("arguments", [{"momentum": 0.99, "nesterov": True}, {}])
def test_sgd_follows_the_recipes_path_down_a_bowl(arguments):
    def end(scale):
        rule = scaled(
            torch.optim.SGD, scale, lr=1e-5 if "nesterov" in arguments else 1e-3, weight_decay=0.3, **arguments
        )
        (weight,) = rule.optimizer.param_groups[0]["params"]
        for _ in range(800 // scale):
            weight.grad = weight.detach() + 1
            with rule.applied():
                rule.optimizer.step()
        return weight.item()

    assert end(1) < 0.2 and end(4) == pytest.approx(end(1), abs=0.01)


def test_a_scheduler_sees_the_recipes_values():
    rule = scaled(torch.optim.AdamW, 4, lr=0.5)
    before = dict(rule.optimizer.param_groups[0])
    with rule.applied():
        assert rule.optimizer.param_groups[0]["lr"] == 1
    assert rule.optimizer.param_groups[0] == before


def test_an_optimiser_without_a_rule_is_refused():
    assert scaled(torch.optim.RMSprop, 1).changes() == {}
    with pytest.raises(UserError, match="RMSprop"):
        scaled(torch.optim.RMSprop, 2)


def test_auto_is_the_least_that_occupies_every_rank():
    assert [least_to_occupy(ranks, 2, 250) for ranks in (1, 2, 3, 4, 5, 8, 64)] == [1, 1, 2, 2, 3, 4, LARGEST_SHOWN]
    assert least_to_occupy(8, 2, 3) == 3


@pytest.mark.parametrize("batch", [1, 2, 3, 9])
def test_each_way_that_is_offered_occupies_every_rank(batch):
    for ranks in range(batch + 1, 65):
        for way in advice.ways_to_occupy(ranks, batch, can_split=True):
            teams, rest = divmod(ranks, way.get("ranks_per_patch", 1))
            assert not rest and teams <= batch * way.get("batch_scale", 1)


def test_the_warning_gives_the_flags(caplog):
    advice.about_idle_ranks(8, 2, 2, {"batch_scale": 1, "ranks_per_patch": 1}, advice.can_split("dynunet_ddp"))
    assert "`--batch_scale 4`" in caplog.text and "`--ranks_per_patch 4`" in caplog.text
    caplog.clear()
    advice.about_idle_ranks(8, 4, 4, {"batch_scale": 1, "ranks_per_patch": 1}, advice.can_split("swin_unetr_btcv"))
    assert "`--batch_scale 2`" in caplog.text and "ranks_per_patch" not in caplog.text


class NoteSamples:
    def attach(self, trainer):
        trainer.add_event_handler(Events.ITERATION_STARTED, self.note)

    def note(self, trainer):
        with open(trainer.job.output_dir / "samples.txt", "a") as file:
            for sample in trainer.state.batch:
                print(sample["name"], float(sample["image"].sum()), int(sample["label"].sum()), file=file)


def test_it_trains_on_the_same_samples_along_the_same_schedule(dataset, tmp_path):
    overlay = {"+train#handlers": [{"_target_": "test_batch_scale.NoteSamples"}], "lr_scheduler#total_iters": 12}
    flags = {"overlay": overlay, "global_batch_size": 2, "steps_per_epoch": 6, "lr_interval": "step"}
    plain = train(dataset, tmp_path / "plain", **flags).succeed().folder
    job = train(dataset, tmp_path / "scaled", batch_scale=4, **flags).succeed()
    assert (job.folder / "samples.txt").read_text() == (plain / "samples.txt").read_text()
    assert [(record["step"], record["epoch"]) for record in records(job.folder)] == [(1, 1), (2, 1), (3, 2)]
    assert [record["step"] for record in records(job.folder, "validation")] == [2, 3]
    noted = json.loads((job.folder / "run.json").read_text())["batch_scale"]
    assert (noted["value"], noted["changes"]["global_batch_size"], noted["changes"]["steps"]) == (4, [2, 8], [12, 3])
    growth = noted["changes"]["lr"][1] / 0.01
    assert [r["lr"] for r in records(job.folder)] == pytest.approx([growth * r["lr"] for r in records(plain)[::4]])
    assert "batch_scale 4 changes global_batch_size 2 to 8" in job.output
    assert "batch_scale was 4 and is now 1" in train(dataset, job.folder, **flags).wait().error


def test_auto_keeps_its_value_on_fewer_ranks_and_resumes_exactly(dataset, tmp_path):
    flags = {"global_batch_size": 1, "overlay": mishap("SIGTERM", 2, tmp_path)}
    run = train(dataset, tmp_path / "auto", ranks=2, batch_scale="auto", **flags).wait().folder
    assert len(losses(run)) in (2, 3)
    train(dataset, run, batch_scale="auto", **flags).succeed()
    (tmp_path / "struck").unlink()
    train(dataset, tmp_path / "stopped", batch_scale=2, **flags).wait()
    stopped = train(dataset, tmp_path / "stopped", batch_scale=2, **flags).succeed().folder
    whole = train(dataset, tmp_path / "whole", batch_scale=2, **flags).succeed().folder
    assert len(losses(whole)) == 5 and losses(run) == pytest.approx(losses(whole), abs=1e-4)
    assert_same_run(stopped, whole)

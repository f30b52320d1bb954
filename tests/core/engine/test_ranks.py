"""The number of ranks changes how fast a run goes, and nothing else."""

import pytest
import torch

import harness
from harness import files_in, losses, records, start, train

BATCH_DICE = {"loss#enabled": True, "loss#loss#batch": True}
MONAI_DICE = {"_target_": "DiceCELoss", "to_onehot_y": True, "softmax": True}


def outputs(folder):
    """The name of an event file goes on with the time and the process."""
    return [name.partition(".tfevents.")[0] for name in files_in(folder)]


@pytest.mark.parametrize(
    "flags",
    [
        {"ranks": 2},
        {"ranks": 3},
        {"ranks": 1, "micro_batch_size": 3, "num_workers": 2},
        {"ranks": 3, "micro_batch_size": 1, "num_workers": 1},
        {"ranks": 2, "cache_mode": "off"},
    ],
    ids=str,
)
def test_same_losses_scores_and_files(dataset, reference_run, tmp_path, flags):
    job = train(dataset, tmp_path, **flags).succeed()
    assert len(losses(tmp_path)) == 10
    assert losses(tmp_path) == pytest.approx(losses(reference_run), abs=1e-4)
    ours, theirs = (records(folder, "validation") for folder in (tmp_path, reference_run))
    assert [record["cases"] for record in ours] == [2, 2]  # fewer than ranks, and still counted once each
    assert [r["mean_dice"] for r in ours] == pytest.approx([r["mean_dice"] for r in theirs], abs=2e-3)
    assert outputs(tmp_path) == outputs(reference_run)
    assert job.output.count("Batch: global 4") == 1
    assert "Key metric" not in job.output


def test_ranks_beyond_the_batch_sit_out_and_validate_with_the_trained_weights(dataset, tmp_path):
    train(dataset, tmp_path / "one", global_batch_size=1, fold=1).succeed()
    job = train(dataset, tmp_path / "three", global_batch_size=1, fold=1, ranks=3).succeed()
    assert "Set global_batch_size to 3" in job.output
    assert losses(tmp_path / "three") == losses(tmp_path / "one")
    assert records(tmp_path / "three", "validation") == records(tmp_path / "one", "validation")


@pytest.mark.parametrize(
    "overlay", [BATCH_DICE, {"loss": {"_target_": "rankwise.GlobalBatchLoss", "loss": {**MONAI_DICE, "batch": True}}}]
)
def test_a_loss_over_the_global_batch_is_exact_when_split_and_accumulated(dataset, reference_run, tmp_path, overlay):
    train(dataset, tmp_path / "whole", overlay=overlay).succeed()
    train(dataset, tmp_path / "split", overlay=overlay, ranks=3, micro_batch_size=1).succeed()
    assert losses(tmp_path / "split") == pytest.approx(losses(tmp_path / "whole"), abs=1e-4)
    assert losses(tmp_path / "whole") != losses(reference_run)
    whole, split = (torch.load(tmp_path / name / "models/model_final.pt") for name in ("whole", "split"))
    torch.testing.assert_close(split, whole, atol=1e-4, rtol=0)


def test_batch_dice_without_the_adapter_is_refused(dataset, tmp_path):
    job = train(dataset, tmp_path, overlay={"loss": {**MONAI_DICE, "batch": True}}).wait()
    assert "rankwise.GlobalBatchLoss" in job.error


def test_gradients_are_reduced_once_a_step_under_accumulation(dataset, tmp_path):
    counter = {"+train#handlers": [{"_target_": "parts.CountReductions", "folder": str(tmp_path)}]}
    train(dataset, tmp_path / "run", overlay=counter, ranks=2, micro_batch_size=1).succeed()
    assert [(tmp_path / f"reductions_{rank}").read_text() for rank in range(2)] == ["10", "10"]


def test_partitioned_ranks_preprocess_only_their_shards_and_take_equal_steps(dataset, tmp_path):
    def own_cache(rank):
        launcher = {"RANK": rank, "WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        return {**launcher, "RANKWISE_CACHE": tmp_path / f"cache{rank}"}

    port = harness.free_port()
    flags = {"cache_mode": "partitioned", "steps_per_epoch": "auto", "fold": "all", "global_batch_size": 3}
    train(dataset, tmp_path / "run", ranks=3, environment=own_cache, **flags).succeed()
    assert [len(list((tmp_path / f"cache{rank}").rglob("*.case"))) for rank in range(3)] == [4, 3, 3]
    assert len(losses(tmp_path / "run")) == 2 * 4
    best, last = (torch.load(tmp_path / "run/models" / name) for name in ("model.pt", "model_final.pt"))
    torch.testing.assert_close(best, last, atol=0, rtol=0)


def test_each_case_is_preprocessed_once_for_all_ranks_and_folds(dataset, tmp_path):
    counted = {"+preprocessing#transforms": [{"_target_": "parts.Tally", "path": str(tmp_path / "tally")}]}
    train(dataset, tmp_path / "a", overlay=counted, ranks=4, epochs=1).succeed()
    train(dataset, tmp_path / "b", overlay=counted, fold=1, patch_size="16,16,16", epochs=1).succeed()
    assert sorted((tmp_path / "tally").read_text().split()) == [f"case_{index:03d}" for index in range(10)]


def test_evaluation_is_the_same_on_one_and_three_ranks(dataset, reference_run, tmp_path):
    for ranks in (1, 3):
        flags = {"checkpoint": reference_run / "models/model.pt", "fold": "all", "precision": "fp32"}
        start("evaluate", dataset, tmp_path / str(ranks), ranks=ranks, **flags).succeed()
    table = (tmp_path / "1/cases.csv").read_text()
    assert table == (tmp_path / "3/cases.csv").read_text()
    assert table.splitlines()[0] == "case,class,dice,hd95,surface_dice,precision,recall,volume_ml,reference_volume_ml"
    assert len(table.splitlines()) == 1 + 10 * 2
    assert outputs(tmp_path / "1") == outputs(tmp_path / "3")

"""The same command again gives the run that would have been."""

import json
import logging
import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

from harness import assert_same_run, files_in, losses, mishap, records, status, train
from rankwise.core.handlers import checkpoints
from rankwise.errors import UserError
from rankwise_tools.data import phantoms


@pytest.fixture
def finished(reference_run, tmp_path):
    return shutil.copytree(reference_run, tmp_path / "run")


def test_killed_in_mid_epoch_and_resumed_bit_for_bit(dataset, reference_run, tmp_path):
    run, overlay = tmp_path / "run", mishap("SIGKILL", 9, tmp_path)
    assert train(dataset, run, overlay=overlay).wait().codes == [-9]
    assert len(losses(run)) == 8
    job = train(dataset, run, overlay=overlay, num_workers=1).succeed()
    assert "Resuming after step 5" in job.output
    assert_same_run(run, reference_run)
    (events,) = (run / "tensorboard").iterdir()
    steps = [e.step for e in EventFileLoader(str(events)).Load() for v in e.summary.value if v.tag == "train/loss"]
    assert steps == list(range(1, 11))
    assert [start["step"] for start in json.loads((run / "run.json").read_text())["starts"]] == [0, 5]


def test_three_ranks_with_dropout_and_batch_norm_resume_bit_for_bit(dataset, tmp_path):
    noisy = {"network_def#dropout": 0.2, "network_def#norm_name": "batch", "ddp": {"bucket_cap_mb": 0.01}}
    job = train(dataset, tmp_path / "straight", overlay=noisy, ranks=3).succeed()
    assert job.output.count("because of dropout.") == 1
    overlay = noisy | mishap("SIGTERM", 3, tmp_path, rank=2)
    train(dataset, tmp_path / "broken", overlay=overlay, ranks=3).succeed()
    assert status(tmp_path / "broken") == {"state": "stopped", "step": 3, "reason": "SIGTERM", "task": "train"}
    train(dataset, tmp_path / "broken", overlay=overlay, ranks=3).succeed()
    assert_same_run(tmp_path / "broken", tmp_path / "straight")


def test_the_scaler_of_half_precision_is_resumed(dataset, tmp_path):
    flags = {"precision": "fp16", "epochs": 1, "steps_per_epoch": 3, "global_batch_size": 1, "fold": "all"}
    flags["patch_size"] = "8,8,8"
    train(dataset, tmp_path / "straight", **flags).succeed()
    assert train(dataset, tmp_path / "broken", overlay=mishap("SIGUSR1", 2, tmp_path), **flags).wait().codes == [75]
    train(dataset, tmp_path / "broken", **flags).succeed()
    assert_same_run(tmp_path / "broken", tmp_path / "straight")
    scalers = [
        torch.load(tmp_path / run / "checkpoints/step_000000003.pt")["engine"]["scaler"]
        for run in ("straight", "broken")
    ]
    assert scalers[0] == scalers[1] != {}


def test_stopped_on_two_ranks_and_continued_on_one_or_three(dataset, tmp_path):
    flags = {"epochs": 2, "steps_per_epoch": 7}
    train(dataset, tmp_path / "straight", ranks=2, **flags).succeed()
    train(dataset, tmp_path / "stopped", ranks=2, overlay=mishap("SIGUSR1", 4, tmp_path, rank=1), **flags).succeed()
    assert len(losses(tmp_path / "stopped")) == 4
    for ranks in (1, 3):
        run = shutil.copytree(tmp_path / "stopped", tmp_path / str(ranks))
        train(dataset, run, ranks=ranks, **flags).succeed()
        assert losses(run) == pytest.approx(losses(tmp_path / "straight"), abs=1e-4)


def test_a_validation_that_was_stopped_is_done_on_resuming(dataset, reference_run, tmp_path):
    run, overlay = tmp_path / "run", mishap("SIGINT", 1, tmp_path, group="validate")
    assert train(dataset, run, overlay=overlay).wait().codes == [75]
    assert (status(run)["step"], records(run, "validation")) == (5, [])
    train(dataset, run, overlay=overlay).succeed()
    assert_same_run(run, reference_run)


def test_a_finished_run_does_nothing_and_more_epochs_extend_it(dataset, reference_run, finished):
    def written():
        return {name: (finished / name).stat().st_mtime_ns for name in files_in(finished) if name != "train.log"}

    before = written()
    assert "nothing to do" in train(dataset, finished).succeed().output
    assert written() == before
    job = train(dataset, finished, epochs=3).succeed()
    assert "from 2 to 3 epochs" in job.output and "learning rate goes from 0.00536 to 0.00372" in job.output
    assert losses(finished)[:10] == losses(reference_run)
    assert records(finished)[-1]["lr"] == pytest.approx(0.01 * (1 - 2 / 3) ** 0.9)
    assert (status(finished)["state"], status(finished)["step"]) == ("finished", 15)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"learning_rate": 0.02}, "learning_rate was 0.01 and is now 0.02"),
        ({"global_batch_size": 2}, "global_batch_size was 4 and is now 2"),
        ({"optimizer#momentum": 0.9}, "optimizer#momentum was 0.99 and is now 0.9"),
        ({"patch_transforms#0#scale_prob": 1}, "patch_transforms#0#scale_prob was 0.2"),
        ({"epochs": 1}, "epochs was 2 and is now 1"),
        ({"resume": "never"}, "already holds a run"),
    ],
)
def test_a_change_to_the_mathematics_is_named(dataset, reference_run, finished, change, named):
    assert named in train(dataset, finished, **change).wait().error
    assert status(finished)["state"] == "finished"
    assert_same_run(finished, reference_run)


def test_moved_data_is_the_same_data_and_changed_data_is_not(dataset, finished, tmp_path):
    moved = shutil.copytree(dataset, tmp_path / "moved")
    assert "nothing to do" in train(moved, finished).succeed().output
    shutil.copy(
        phantoms.write_decathlon(tmp_path / "other", 1, (15, 27, 15), 0) / "imagesTr/case_000.nii.gz",
        moved / "imagesTr",
    )
    shutil.copy(tmp_path / "other/labelsTr/case_000.nii.gz", moved / "labelsTr")
    assert "the case case_000 has changed" in train(moved, finished).wait().error


def test_a_damaged_checkpoint_falls_back_to_the_one_before(dataset, reference_run, finished):
    newest = finished / "checkpoints/step_000000010.pt"
    content = bytearray(newest.read_bytes())
    content[len(content) // 2] ^= 1
    newest.write_bytes(content)
    job = train(dataset, finished).succeed()
    assert "is damaged; falling back to step_000000005.pt" in job.output
    assert_same_run(finished, reference_run)


def test_checkpoint_files(tmp_path, caplog):
    for step in range(5):
        checkpoints.save(tmp_path, {"step": step})
    assert [torch.load(path, weights_only=True) for path in checkpoints.newest_first(tmp_path)] == [
        {"format_version": 3, "step": step} for step in (4, 3, 2)
    ]
    (tmp_path / "step_000000004.pt").write_bytes(b"")
    with caplog.at_level(logging.WARNING):
        assert checkpoints.parse(checkpoints.newest_sound(tmp_path))["step"] == 3
    torch.save({"format_version": 4}, tmp_path / "step_000000009.pt")
    with pytest.raises(UserError, match="newer rankwise"):
        checkpoints.newest_sound(tmp_path)
    for path in checkpoints.newest_first(tmp_path):
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UserError, match="All checkpoints"):
        checkpoints.newest_sound(tmp_path)


def test_another_model_in_the_folder_is_kept(dataset, finished):
    shutil.rmtree(finished / "checkpoints")
    earlier = (finished / "models/model.pt").read_bytes()
    train(dataset, finished, seed=1, epochs=1).succeed()
    (aside,) = finished.glob("models/before_*/model.pt")
    assert aside.read_bytes() == earlier != (finished / "models/model.pt").read_bytes()
    assert len(losses(finished)) == 5

"""However a job ends, it ends on all ranks, soon, and with the cause last on screen."""

import json
import os
import resource
import shutil
import signal

import psutil
import pytest
import torch

import harness
from harness import SLOW_STEPS, assert_same_run, losses, mishap, status, train, wait_until
from rankwise.core.ranks import remedies


def spoil(kind, root):
    if kind == "folder":
        shutil.rmtree(root)
    elif kind == "label":
        (root / "labelsTr/case_003.nii.gz").unlink()
    else:
        (root / "imagesTr/case_004.nii.gz").write_bytes((root / "imagesTr/case_004.nii.gz").read_bytes()[:900])


@pytest.mark.parametrize(
    ("kind", "named"),
    [
        ("folder", "does not exist. Pass the folder"),
        ("label", "labelsTr/case_003.nii.gz does not exist. Restore it"),
        ("image", "imagesTr/case_004.nii.gz is truncated"),
    ],
)
def test_bad_data_ends_every_rank_with_one_message(dataset, tmp_path, kind, named):
    spoil(kind, data := shutil.copytree(dataset, tmp_path / "data"))
    job = train(data, tmp_path / "run", ranks=2).wait()
    assert named in job.error
    assert "Traceback" not in job.output
    assert status(tmp_path / "run")["state"] == "failed" and named in status(tmp_path / "run")["reason"]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"epochs": 0}, "Option epochs cannot be 0"),
        ({"fold": 7}, "no fold 7. Set fold to 0 or 1 or 2 or 3 or 4 or all"),
        ({"patch_size": "17,17,17"}, "patch_size [17, 17, 17] does not suit"),
        ({"device": "cuda"}, "cannot use them"),
    ],
)
def test_an_impossible_option_ends_every_rank(dataset, tmp_path, flags, named):
    assert named in train(dataset, tmp_path, ranks=2, **flags).wait().error


@pytest.mark.skipif(torch.version.cuda is not None, reason="this torch may be able to use a GPU")
def test_gpus_that_torch_cannot_use_stop_the_job(dataset, tmp_path):
    job = train(dataset, tmp_path, environment=lambda _: {"CUDA_VISIBLE_DEVICES": "0"}).wait()
    assert "given GPUs (CUDA_VISIBLE_DEVICES=0)" in job.error and "--device cpu" in job.error


def test_more_ranks_than_cases_cannot_be_partitioned(dataset, tmp_path):
    (tmp_path / "split.json").write_text(json.dumps([{"train": ["case_000"], "val": ["case_001"]}]))
    job = train(dataset, tmp_path / "run", ranks=2, cache_mode="partitioned", split=tmp_path / "split.json").wait()
    assert "2 ranks and 1 case." in job.error


@pytest.mark.parametrize(
    ("kind", "named"),
    [
        ("exception", "KeyError on rank 1: 'the first cause'"),
        ("memory", "Out of device memory. Lower micro_batch_size"),
        ("nan", "The loss is not finite at step 7, whose batch has the cases case_0"),
    ],
)
def test_a_failure_on_one_rank_is_the_last_message_and_spoils_nothing(dataset, reference_run, tmp_path, kind, named):
    run = tmp_path / "run"
    assert named in train(dataset, run, ranks=2, overlay=mishap(kind, 7, tmp_path, rank=1)).wait().error
    assert status(run)["state"] == "failed" and named in status(run)["reason"]
    assert all(weight.isfinite().all() for weight in torch.load(run / "models/model_final.pt").values())
    train(dataset, run).succeed()
    assert losses(run) == pytest.approx(losses(reference_run), abs=1e-4)


def test_a_hang_ends_with_each_ranks_stack(dataset, tmp_path):
    job = train(dataset, tmp_path / "run", ranks=2, overlay=mishap("hang", 2, tmp_path, 1), hang_timeout_seconds=8)
    assert "No rank made progress for 8 seconds" in job.wait().error
    assert all(text in job.output for text in ("Stacks of rank 0", "Stacks of rank 1", "in strike", "gradient.py"))


def test_one_rank_may_wait_longer_than_the_timeout_for_another_that_is_working(dataset, tmp_path):
    slow = {"+preprocessing#transforms": [{"_target_": "parts.Tally", "path": str(tmp_path / "tally"), "seconds": 1.3}]}
    flags = {
        "cache_mode": "partitioned",
        "global_batch_size": 1,
        "fold": "all",
        "epochs": 1,
        "hang_timeout_seconds": 10,
    }
    train(dataset, tmp_path / "run", ranks=2, overlay=slow, **flags).succeed()
    assert len((tmp_path / "tally").read_text().split()) == 10


def test_a_killed_worker_ends_the_job(dataset, tmp_path):
    job = train(dataset, tmp_path, ranks=2, overlay=SLOW_STEPS, num_workers=1, epochs=20).wait_for_step(1)
    family = [psutil.Process(process.pid).children()[0] for process in job.processes]
    family[1].kill()
    assert "DataLoader worker" in job.wait().error
    wait_until(lambda: all(map(harness.is_gone, family)), timeout=30)


def test_a_signal_to_workers_and_ranks_alike_loses_no_step(dataset, tmp_path):
    job = train(dataset, tmp_path, ranks=2, overlay=SLOW_STEPS, num_workers=1, epochs=20).wait_for_step(2)
    ranks = [psutil.Process(process.pid) for process in job.processes]
    for process in [*(worker for rank in ranks for worker in rank.children()), *ranks]:
        process.send_signal(signal.SIGTERM)
    job.succeed()
    saved = torch.load(max(tmp_path.glob("checkpoints/*.pt")), weights_only=True)
    assert status(tmp_path)["state"] == "stopped"
    assert saved["step"] == status(tmp_path)["step"] == len(losses(tmp_path))


def test_a_signal_to_one_rank_stops_all_during_caching(dataset, tmp_path):
    tally = tmp_path / "tally"
    slow = {"+preprocessing#transforms": [{"_target_": "parts.Tally", "path": str(tally), "seconds": 1.5}]}
    job = train(dataset, tmp_path / "run", ranks=2, overlay=slow)
    wait_until(tally.exists)
    os.kill(job.processes[1].pid, signal.SIGUSR1)
    job.succeed()
    assert status(tmp_path / "run")["state"] == "stopped"
    assert len(tally.read_text().split()) < 8


def test_max_minutes_saves_and_stops_and_the_run_goes_on_as_if_it_had_not(dataset, reference_run, tmp_path):
    overlay = {"+train#handlers": [{"_target_": "parts.RunOutOfTime", "step": 3}]}
    assert train(dataset, tmp_path, overlay=overlay, max_minutes=60).wait().codes == [75]
    assert (status(tmp_path)["reason"], status(tmp_path)["step"]) == ("max_minutes", 3)
    assert losses(tmp_path) == losses(reference_run)[:3]
    assert "Resuming after step 3" in train(dataset, tmp_path, max_minutes=60).succeed().output
    assert_same_run(tmp_path, reference_run)


def test_a_full_disk_gets_a_remedy_and_leaves_checkpoints_whole(dataset, reference_run, tmp_path):
    job = train(dataset, tmp_path, overlay=SLOW_STEPS, checkpoint_interval_seconds=0).wait_for_step(2)
    psutil.Process(job.processes[0].pid).rlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    assert "No space left to write" in job.wait().error
    train(dataset, tmp_path).succeed()
    assert_same_run(tmp_path, reference_run)


def test_a_full_dev_shm_gets_a_remedy(dataset, tmp_path):
    overlay = {"extra_transforms": [{"_target_": "parts.FillSharedMemory"}]}
    error = train(dataset, tmp_path, overlay=overlay, num_workers=1).wait().error.strip()
    assert "</torch_" in error and error.endswith(remedies.SHARED_MEMORY)


def test_running_out_of_memory_in_validation_does_not_blame_the_batch(dataset, tmp_path):
    error = train(dataset, tmp_path / "run", overlay=mishap("memory", 1, tmp_path, group="validate")).wait().error
    assert error.startswith("OutOfMemoryError: CUDA out of memory.\nOut of device memory. Validating")
    assert "micro_batch_size" not in error


def test_two_live_jobs_cannot_share_a_folder(dataset, tmp_path):
    first = train(dataset, tmp_path, overlay=SLOW_STEPS, epochs=100).wait_for_step(1)
    try:
        assert f"is in use by process {first.processes[0].pid}" in train(dataset, tmp_path, epochs=100).wait().error
        assert status(tmp_path)["state"] == "running"
    finally:
        first.processes[0].terminate()
    assert first.wait().codes == [75]


def test_a_run_that_failed_in_its_first_step_may_start_again_with_other_options(dataset, tmp_path):
    assert "memory" in train(dataset, tmp_path / "run", overlay=mishap("memory", 1, tmp_path)).wait().error
    train(dataset, tmp_path / "run", patch_size="8,8,8", epochs=1).succeed()
    assert len(losses(tmp_path / "run")) == 5

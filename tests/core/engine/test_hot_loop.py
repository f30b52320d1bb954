"""What would make a GPU wait, counted in whole runs on the `meta` device; and a GPU's way of stepping, on the CPU."""

import json
import math
import shutil
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from ignite.engine import Events

import harness
from extras import test_split
from harness import TINY_NETWORK, assert_same_run, losses, mishap, records, status, train
from meta_device import META, Meter
from rankwise.core.engine.objective import GlobalBatchLoss
from rankwise.extras.split.team import Team
from rankwise.segmentation.training.losses import DiceCELoss
from rankwise_tools.data import phantoms

meter = Meter()


class Count:
    """Writes the meter's counts over the second and third steps, and over the validation."""

    def __init__(self, validator):
        self.validator, self.counts, self.windows = validator, {}, 0

    def attach(self, trainer):
        trainer.add_event_handler(Events.ITERATION_STARTED, self._at_step)
        self.validator.add_event_handler(Events.EPOCH_STARTED, self._before_validation)
        self.validator.add_event_handler(Events.EPOCH_COMPLETED, lambda: self._note("validation", trainer))

    def _at_step(self, trainer):
        meter.new_step()
        if trainer.state.iteration == 2:
            meter.reset()
        if trainer.state.iteration == 4:
            self._note("steps", trainer)

    def _before_validation(self):
        meter.reset()
        self.validator.network.register_forward_hook(self._count_windows)

    def _count_windows(self, network, inputs, output):
        self.windows += len(inputs[0])

    def _note(self, part, trainer):
        found = {"waits": meter.waits, "blocking_copies": meter.blocking_copies, "kernels": meter.kernels}
        self.counts[part] = json.loads(json.dumps({**found, "windows": self.windows}))
        (trainer.job.output_dir / "counts.json").write_text(json.dumps(self.counts))


class Watch:
    def attach(self, trainer):
        trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: trainer.state.output[0]["loss"])


def read_a_value(sample):
    float(sample["image"].sum())
    return sample


def on_meta(words):
    with (
        meter,
        patch("rankwise.core.ranks.resources.choose_device", return_value=META),
        patch("torch.autocast", return_value=nullcontext()),  # `meta` has none
    ):
        harness.bundle_main(words)


def counts(data, folder, bundle="dynunet_ddp", overlay=None, **flags):
    overlay = {**(TINY_NETWORK if bundle == "dynunet_ddp" else {"feature_size": 12}), **(overlay or {})}
    counter = {"_target_": f"{__name__}.Count", "validator": "@validate#evaluator"}
    overlay["+train#handlers"] = [counter, *overlay.get("+train#handlers", ())]
    flags = {"epochs": 1, "steps_per_epoch": 4, "global_batch_size": 2, "num_workers": 0, "precision": "fp32", **flags}
    words = ["run", f"--config_file={harness.configs('train', bundle, overlay=overlay)!r}"]
    words += harness.as_flags({"dataset_dir": data, "output_dir": folder, **flags})
    harness.start_ranks(on_meta, words).wait(400).succeed()
    return json.loads((folder / "counts.json").read_text())


def assert_never_waits(found):
    assert found["kernels"] > 100
    assert (found["waits"], found["blocking_copies"]) == ({}, {})


def test_dynunet_never_waits_in_a_step_or_a_window(dataset, tmp_path):
    always = {f"device_transforms#0#transforms#{index}#prob": 1 for index in range(7)}
    batch_dice = {"loss#enabled": True, "loss#loss#batch": True}
    found = counts(dataset, tmp_path, overlay=always | batch_dice, patch_size="8,8,8", micro_batch_size=1)
    assert_never_waits(found["steps"])
    validation, cases = found["validation"], 2
    assert validation["windows"] > 30
    assert sum(validation["waits"].values()) <= 2 * cases  # for the finished mask, and for its evidence
    assert sum(validation["blocking_copies"].values()) <= cases


@pytest.mark.parametrize("bundle", ["swin_unetr_brats", "swin_unetr_btcv", "swin_unetr_pretrain"])
def test_swin_never_waits_in_a_step_or_a_window(dataset, tmp_path, bundle):
    data = phantoms.write_brats(tmp_path / "brats", 5, shape=(60, 70, 40)) if "brats" in bundle else dataset
    found = counts(data, tmp_path, bundle, patch_size="64,32,32", micro_batch_size=2)
    assert_never_waits(found["steps"])
    validation, cases = found["validation"], records(tmp_path, "validation")[0]["cases"]
    if "pretrain" not in bundle:
        assert sum(validation["waits"].values()) <= 2 * cases  # for the finished mask, and for its evidence
        assert sum(validation["blocking_copies"].values()) <= cases


def test_a_masked_autoencoder_never_waits_in_a_step(dataset, tmp_path):
    overlay = json.loads(Path(harness.configs("pretrain")[-1]).read_text())
    assert_never_waits(counts(dataset, tmp_path, overlay=overlay, patch_size="8,8,8", warmup_share=1)["steps"])


def test_a_scaled_batch_and_an_average_add_no_wait(dataset, tmp_path):
    overlay = {"validate#evaluator#inferer": "$lambda image, _: image.new_zeros(1, 3, *image.shape[2:])"}
    assert_never_waits(
        counts(dataset, tmp_path, overlay=overlay, batch_scale=2, steps_per_epoch=8, ema_decay=0.9)["steps"]
    )


def test_a_split_patch_adds_no_wait():
    """The middle one of three ranks, which has two neighbours. `meta` has no collectives, so they are left out."""
    network, patch_size = test_split.dynunet().to(META), (8, 24, 8)
    image, label = torch.empty(2, *patch_size, device=META), torch.empty(1, *patch_size, device=META).byte()
    with Meter() as own, patch("torch.autocast", return_value=nullcontext()):
        loss = GlobalBatchLoss(DiceCELoss(batch=True))
        gradient = test_split.gradient_of(network, loss, range(2), 2, 1, "fp32", None, Team(1, 3, None, META))
        gradient([{"image": image, "label": label}] * 2, 0, 2)
    assert_never_waits(vars(own))
    assert len(gradient.halos) > 50 and all(parameter.grad.is_meta for parameter in network.parameters())


def test_the_scaler_adds_no_wait(dataset, tmp_path):
    overlay = {"validate#evaluator#inferer": "$lambda image, _: image.new_zeros(1, 3, *image.shape[2:])"}
    assert_never_waits(counts(dataset, tmp_path, overlay=overlay, precision="fp16")["steps"])


def test_a_wait_that_is_put_back_in_is_counted(dataset, tmp_path):
    reader = {"_target_": "test_hot_loop.read_a_value", "_mode_": "callable"}
    overlay = {"+device_transforms": [reader], "+train#handlers": [{"_target_": "test_hot_loop.Watch"}]}
    waits = counts(dataset, tmp_path, overlay=overlay)["steps"]["waits"]
    assert waits.pop("test_hot_loop.py:read_a_value") == 4
    assert list(waits) == ["clock.py:seconds_until"]


def test_the_meter_refuses_what_cuda_would_and_sees_hidden_copies():
    with Meter() as own:
        values = torch.zeros(4, device=META)
        values[[0, 1]], torch.tensor([1.0], device=META), torch.ones(1).to(META, non_blocking=True)
        with pytest.raises(RuntimeError, match="mixes devices"):
            values + torch.ones(4)
        with pytest.raises(RuntimeError, match="learn a shape"):
            values[values > 0]
    assert own.blocking_copies.total() == 3


class AsOnAGpu:
    """Has the CPU read each step's numbers one step late, and notes that it did."""

    def attach(self, trainer):
        from rankwise.core.engine import trainer as module

        module.EAGER_DEVICES = ()
        note = Path(trainer.job.output_dir, "trailed")
        trainer.add_event_handler(
            module.TrainingEvents.STEP_KNOWN, lambda: trainer.state.iteration > trainer.job.step and note.touch()
        )


def trailing(*overlays):
    handlers = [handler for overlay in overlays for handler in overlay["+train#handlers"]]
    return {"+train#handlers": [{"_target_": "test_hot_loop.AsOnAGpu"}, *handlers]}


def test_with_numbers_a_step_late_a_stopped_and_killed_run_resumes_bit_for_bit(dataset, tmp_path):
    run, flags = tmp_path / "run", {"ranks": 2, "checkpoint_interval_seconds": 0}
    train(dataset, tmp_path / "straight", ranks=2).succeed()
    train(dataset, run, overlay=trailing(mishap("SIGTERM", 3, tmp_path, rank=1)), ranks=2).succeed()
    assert (run / "trailed").exists()
    assert (status(run)["state"], status(run)["step"], len(losses(run))) == ("stopped", 3, 3)
    (tmp_path / "struck").unlink()
    assert all(train(dataset, run, overlay=trailing(mishap("SIGKILL", 8, tmp_path)), **flags).wait().codes)
    train(dataset, run, overlay=trailing(), ranks=2).succeed()
    assert_same_run(run, tmp_path / "straight")


def test_a_step_that_is_found_not_finite_late_is_named_and_not_saved(dataset, reference_run, tmp_path):
    run = tmp_path / "run"
    job = train(dataset, run, overlay=trailing(mishap("nan", 7, tmp_path))).wait()
    assert "The loss is not finite at step 7" in job.error
    train(dataset, run).succeed()
    assert_same_run(run, reference_run)


class Overflow:
    """Spoils rank 1's sample in some steps, and keeps each rank's weights and scale after every step."""

    def __init__(self, steps):
        self.steps, self.seen = steps, []

    def attach(self, trainer):
        trainer.add_event_handler(Events.ITERATION_STARTED, self._spoil)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._keep)

    def _spoil(self, trainer):
        if trainer.state.iteration == 1:
            trainer.scaler.load_state_dict({**trainer.scaler.state_dict(), "scale": 4.0})
        if trainer.state.iteration in self.steps and trainer.state.rank == 1:
            trainer.state.batch[0]["image"].fill_(math.inf)

    def _keep(self, trainer):
        weights = torch.cat([value.flatten().double() for value in trainer.network.parameters()]).sum().item()
        sound = all(buffer.isfinite().all() for buffer in trainer.network.buffers())
        self.seen.append([weights, trainer.scaler.get_scale(), sound])
        (trainer.job.output_dir / f"seen_{trainer.state.rank}").write_text(json.dumps(self.seen))


HALF = {"ranks": 2, "precision": "fp16", "epochs": 1, "global_batch_size": 2, "fold": "all", "patch_size": "8,8,8"}


def test_with_fp16_all_ranks_skip_and_count_a_step_that_overflowed_on_one(dataset, tmp_path):
    spoiler = {"_target_": "test_hot_loop.Overflow", "steps": [2, 3]}
    job = train(dataset, tmp_path, overlay={"+train#handlers": [spoiler], "network_def#norm_name": "batch"}, **HALF)
    assert "2 steps skipped" in job.succeed().output
    assert [(r.get("skipped", False), r["loss"] is None) for r in records(tmp_path)] == [
        (step in (2, 3),) * 2 for step in range(1, 6)
    ]
    first, second = (json.loads((tmp_path / f"seen_{rank}").read_text()) for rank in (0, 1))
    weights, scales, sound = zip(*first, strict=True)
    assert first == second and set(scales) == {4.0} and all(sound)
    assert weights[0] == weights[1] == weights[2] != weights[3] != weights[4]
    assert torch.load(max(tmp_path.glob("checkpoints/*.pt")), weights_only=True)["engine"]["skipped_steps"] == 2


def test_with_fp16_a_run_of_such_steps_ends_the_job(dataset, tmp_path):
    spoiler = {"_target_": "test_hot_loop.Overflow", "steps": list(range(2, 40))}
    job = train(dataset, tmp_path, overlay={"+train#handlers": [spoiler]}, **HALF, steps_per_epoch=40).wait()
    assert "not finite at step 26" in job.error and "The 24 steps before it were skipped" in job.error


class Card:
    """Has the CPU tuned as a GPU is, with `seconds` for a pass in each form, and a compiler that rank 1 lacks."""

    def __init__(self, seconds):
        self.seconds = seconds

    def attach(self, trainer):
        from rankwise.segmentation.training import tuning

        def compile(network, dynamic):
            def compiled(image):
                if trainer.state.rank == 1:
                    raise RuntimeError("Failed to find C compiler.")
                return network(image)

            return compiled

        def seconds(one_pass, device):
            one_pass()
            weight = next(weight for weight in trainer.network.parameters() if weight.shape[1:2] > (1,))
            return self.seconds[trainer.state.rank][not weight.is_contiguous()]

        tuning.TIMED_DEVICES, tuning.STEPS_TO_REPAY_COMPILING = ("cpu",), 0
        torch.compile, tuning._seconds = compile, seconds


def last_start(run):
    return json.loads((run / "run.json").read_text())["starts"][-1]


def test_the_slowest_rank_decides_a_failed_compiler_means_eager_for_all_and_the_choice_is_kept(
    dataset, reference_run, tmp_path
):
    def card(seconds, *others):
        return {"+train#handlers": [{"_target_": "test_hot_loop.Card", "seconds": seconds}, *others]}

    run, stop = tmp_path / "run", mishap("SIGTERM", 3, tmp_path)["+train#handlers"]
    job = train(dataset, run, overlay=card([[1, 2], [3, 1]], *stop), ranks=2).succeed()
    assert job.output.count("compiled) failed on rank 1, so no rank runs that way") == 1
    assert "Failed to find C compiler" in job.output
    assert (last_start(run)["channels_last"], last_start(run)["compile"]) == (True, False)
    elsewhere = shutil.copytree(run, tmp_path / "elsewhere")
    job = train(dataset, run, overlay=card([[1, 9], [1, 9]]), ranks=2).succeed()
    assert "Chose" not in job.output and last_start(run)["channels_last"] is True
    train(dataset, elsewhere).succeed()
    assert last_start(elsewhere)["channels_last"] is False
    for folder in (run, elsewhere):
        assert losses(folder) == pytest.approx(losses(reference_run), abs=1e-4)


def test_sync_batch_norm_waits_for_no_rank_that_sits_out_while_passes_are_timed(dataset, tmp_path):
    flags = {"global_batch_size": 2, "epochs": 1, "steps_per_epoch": 2, "patch_size": "8,8,8", "compile": False}
    plain = {"network_def#norm_name": "batch"}
    synced = {"network": "$torch.nn.SyncBatchNorm.convert_sync_batchnorm(@network_def)"}
    synced["+train#handlers"] = [{"_target_": "test_hot_loop.Card", "seconds": [[1, 2]] * 2}]
    train(dataset, tmp_path / "one", overlay=plain, **flags).succeed()
    assert "Chose" in train(dataset, tmp_path / "three", overlay=plain | synced, ranks=3, **flags).succeed().output
    assert losses(tmp_path / "three") == pytest.approx(losses(tmp_path / "one"), abs=1e-4)


def test_swin_is_not_compiled_on_a_cpu(dataset, tmp_path):
    flags = {"feature_size": 12, "patch_size": "64,32,32", "global_batch_size": 1, "steps_per_epoch": 1, "fold": "all"}
    job = harness.start("train", dataset, tmp_path, bundle="swin_unetr_btcv", compile=True, epochs=1, **flags)
    assert "not compiled on a CPU" in job.succeed().output
    assert last_start(tmp_path)["compile"] is False and len(losses(tmp_path)) == 1


def many_cores(words):
    with patch("rankwise.core.ranks.resources.affinity", return_value=list(range(6))):
        harness.bundle_main(words)


def test_ranks_that_do_not_train_give_their_cores_up(dataset, tmp_path):
    words = harness.bundle_words(dataset, tmp_path, global_batch_size=1, epochs=1, steps_per_epoch=1)[2:]
    with patch.dict("os.environ", OMP_NUM_THREADS=""):
        job = harness.start_ranks(many_cores, words, ranks=2).succeed()
    assert "Per rank: 3 threads" in job.output and last_start(tmp_path)["threads"] == 6

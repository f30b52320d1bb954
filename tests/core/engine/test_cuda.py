"""Whole runs on a GPU. `make cuda` runs the classes side by side, and its rehearsal runs them on the CPU."""

import json
import math
import multiprocessing
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
import torch.distributed as dist

import adopting
import card
import harness
from bundle import test_minutes
from card import BACKEND, DEVICE
from harness import losses, records
from rankwise import Predictor
from rankwise_tools.data import phantoms
from rankwise_tools.running.adopt import adopt
from segmentation.plan.test_cascade import write_walls
from tools.running import test_adopt

GPUS = torch.cuda.device_count()
pytestmark = [pytest.mark.cuda, card.needed]

# cuDNN rounds fp32 convolutions to TF32 and picks its algorithms by timing them, so no two runs agree exactly.
CLOSE = 2e-2
NO_NOISE = {"device_transforms#0#transforms#0#prob": 0}  # a GPU draws other noise from the same seed
LIMIT_SECONDS = 1500  # a step may compile, on a machine that is busy with the other classes
FLAGS = {"device": DEVICE, "hang_timeout_seconds": LIMIT_SECONDS}
ONE_CARD = {"ranks": 2, "device": "cpu" if DEVICE == "cpu" else "cuda:0", "backend": "gloo"}


def train(dataset, folder, overlay=None, **flags):
    flags = {**FLAGS, "num_workers": 1, **flags}
    return harness.train(dataset, folder, overlay={**NO_NOISE, **(overlay or {})}, **flags).wait(LIMIT_SECONDS)


def start(*arguments, **flags):
    return harness.start(*arguments, **{**FLAGS, **flags}).wait(LIMIT_SECONDS)


def last_start(folder):
    return json.loads((folder / "run.json").read_text())["starts"][-1]


def touch_the_card():
    torch.ones(1, device=DEVICE).item()


@pytest.fixture(scope="module", autouse=True)
def _ranks_that_can_use_the_card():
    """An import that opens the driver spoils every fork. MONAI imports whatever optional packages a machine has."""
    with pytest.MonkeyPatch.context() as patch:
        if any(harness.start_ranks(touch_the_card).wait(LIMIT_SECONDS).codes):
            patch.setattr(harness, "CONTEXT", multiprocessing.get_context("spawn"))
        yield


@pytest.fixture(scope="module")
def gpu_run(dataset, tmp_path_factory):
    return train(dataset, tmp_path_factory.mktemp("gpu")).succeed().folder


class TestTraining:
    def test_a_gpu_trains_as_the_cpu_does(self, dataset, gpu_run, tmp_path):
        train(dataset, tmp_path, device="cpu").succeed()
        assert (last_start(gpu_run)["device"], last_start(tmp_path)["device"]) == (DEVICE, "cpu")
        assert len(losses(gpu_run)) == 10
        assert losses(gpu_run) == pytest.approx(losses(tmp_path), abs=CLOSE)

    @pytest.mark.parametrize("flags", [{"precision": "auto"}, {"precision": "fp16"}, {"micro_batch_size": 1}], ids=str)
    def test_faster_and_leaner_settings_keep_the_losses(self, dataset, gpu_run, tmp_path, flags):
        train(dataset, tmp_path, **flags).succeed()
        # The scaler of fp16, which `auto` may choose, may skip the first updates.
        steps = 1 if last_start(tmp_path)["precision"] == "fp16" else 10
        assert losses(tmp_path)[:steps] == pytest.approx(losses(gpu_run)[:steps], abs=5 * CLOSE)
        assert len(losses(tmp_path)) == 10

    def test_predictions_agree_with_the_cpus(self, dataset, gpu_run, tmp_path):
        flags = {"checkpoint": gpu_run / "models/model.pt", "precision": "fp32", "tta": True}
        for name, device in (("gpu", DEVICE), ("cpu", "cpu")):
            start("inference", dataset / "imagesTr", tmp_path / name, device=device, **flags).succeed()
        files = sorted((tmp_path / "cpu").glob("*.nii.gz"))
        assert len(files) == 10
        for file in files:
            on_cpu, on_gpu = (np.asarray(nib.load(tmp_path / name / file.name).dataobj) for name in ("cpu", "gpu"))
            assert (on_cpu == on_gpu).mean() > 0.98


def train_in_a_group_of_one(words, counter):
    """One rank needs no process group, so the step is handed one."""
    from rankwise.core.engine import gradient

    place = {"device_id": torch.device("cuda", 0)} if DEVICE == "cuda" else {}
    dist.init_process_group(BACKEND, store=dist.HashStore(), rank=0, world_size=1, **place)
    set_up, reduce, reductions = gradient.Gradient.set_up, dist.all_reduce, []
    gradient.Gradient.set_up = lambda own, scaler, _, ddp: set_up(own, scaler, dist.group.WORLD, ddp)
    dist.all_reduce = lambda tensor, *more, **named: (
        reductions.append(tensor.device.type) or reduce(tensor, *more, **named)
    )
    harness.bundle_main(words)
    Path(counter).write_text(str(reductions.count(DEVICE)))
    dist.destroy_process_group()


class TestRanks:
    def test_two_gloo_ranks_on_one_card_train_as_one_does(self, dataset, gpu_run, tmp_path):
        train(dataset, tmp_path, **ONE_CARD).succeed()
        assert last_start(tmp_path)["device"] == DEVICE
        assert losses(tmp_path) == pytest.approx(losses(gpu_run), abs=CLOSE)
        assert [record["cases"] for record in records(tmp_path, "validation")] == [2, 2]

    @pytest.mark.parametrize("channels_last", [False, True])
    def test_two_gloo_ranks_on_one_card_share_a_patch(self, dataset, gpu_run, tmp_path, channels_last):
        train(dataset, tmp_path, **ONE_CARD, ranks_per_patch=2, channels_last=channels_last).succeed()
        assert losses(tmp_path) == pytest.approx(losses(gpu_run), abs=CLOSE)

    def test_gradients_pass_through_nccl(self, dataset, gpu_run, tmp_path):
        words = harness.bundle_words(dataset, tmp_path / "run", NO_NOISE, **FLAGS, num_workers=1)[2:]
        harness.start_ranks(train_in_a_group_of_one, words, tmp_path / "count").wait(LIMIT_SECONDS).succeed()
        assert int((tmp_path / "count").read_text()) >= 10
        assert losses(tmp_path / "run") == pytest.approx(losses(gpu_run), abs=CLOSE)

    @pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
    @pytest.mark.parametrize("ranks_per_patch", [1, 2])
    def test_two_gpus_train_as_one_does(self, dataset, gpu_run, tmp_path, ranks_per_patch):
        job = train(dataset, tmp_path, ranks=2, ranks_per_patch=ranks_per_patch).succeed()
        assert "cuda:0, cuda:1" in job.output
        assert losses(tmp_path) == pytest.approx(losses(gpu_run), abs=CLOSE)
        assert [record["cases"] for record in records(tmp_path, "validation")] == [2, 2]

    @pytest.mark.parametrize("where", [DEVICE, "cpu"], ids=["gpu", "cpu"])
    def test_a_run_stopped_on_a_gpu_continues_anywhere(self, dataset, gpu_run, tmp_path, where):
        overlay, run = harness.mishap("SIGTERM", 3, tmp_path), tmp_path / "run"
        train(dataset, run, overlay)
        assert harness.status(run)["state"] == "stopped"
        train(dataset, run, overlay, device=where).succeed()
        assert last_start(run)["step"] >= 3
        assert losses(run) == pytest.approx(losses(gpu_run), abs=CLOSE)


class TestCompiling:
    def test_two_compiled_ranks_keep_the_losses(self, dataset, gpu_run, tmp_path):
        overlay = {"+train#handlers": [{"_target_": "card.Trace"}]}
        train(dataset, tmp_path, overlay, compile=True, channels_last=True, **ONE_CARD).succeed()
        assert losses(tmp_path) == pytest.approx(losses(gpu_run), abs=5 * CLOSE)


def dice(folder):
    return records(folder, "validation")[-1]["mean_dice"]


class TestShortRuns:
    def learn(self, data, folder, **flags):
        flags = {"quick": True, "epochs": 3, "steps_per_epoch": 40, "num_workers": 2, **flags}
        return start("train", data, folder, **flags).succeed().folder

    @pytest.mark.parametrize("precision", ["fp16", "bf16"] if DEVICE == "cuda" else ["fp32"])
    def test_muon_learns_and_the_model_scores_the_same_on_the_cpu(self, dataset, tmp_path, precision):
        run = self.learn(dataset, tmp_path / "run", precision=precision, channels_last=True, ema_decay=0.9)
        assert dice(run) > 0.8
        start("evaluate", dataset, tmp_path, checkpoint=run / "models/model_final.pt", device="cpu").succeed()
        assert dice(tmp_path) == pytest.approx(dice(run), abs=CLOSE)

    def test_a_cascade_predicts_as_on_the_cpu(self, tmp_path):
        data = write_walls(tmp_path / "walls")
        run = self.learn(data, tmp_path / "run", patch_size=[16] * 3, epochs=4)
        assert Predictor.load(run, device="cpu").plan.cascade and dice(run) > 0.8
        image = data / "imagesTr/case_0.nii.gz"
        ours, on_cpu = (np.asarray(Predictor.load(run, device=on).predict(image).dataobj) for on in (DEVICE, "cpu"))
        assert (ours != on_cpu).sum() < CLOSE * on_cpu.sum()

    def test_a_scaled_batch_learns_from_unlabelled_scans(self, dataset, tmp_path):
        for index in range(4):
            image, _ = phantoms.organ(100 + index, (14, 26, 14))
            phantoms.save(tmp_path / f"scans/new_{index}.nii.gz", image, np.eye(4))
        run = self.learn(dataset, tmp_path / "run", unlabelled=tmp_path / "scans", batch_scale=2, steps_per_epoch=60)
        assert dice(run) > 0.8 and len(list(run.glob("unlabelled/epoch_2/*.nii.gz"))) == 4

    def test_a_run_is_fitted_to_minutes_by_trials_on_the_card(self, dataset, tmp_path):
        flags = {**FLAGS, "precision": "auto", "num_workers": 2, "minutes": 1.2}
        test_minutes.fitted(dataset, tmp_path, 0.5, **flags).succeed()
        budget = test_minutes.plan_of(tmp_path)["budget"]
        assert len(losses(tmp_path)) == budget["epochs"] * budget["steps_per_epoch"] and dice(tmp_path) > 0.8


class TestPresets:
    @pytest.mark.parametrize("preset", ["resenc_m", "mednext", "2d"])
    def test_a_preset_trains_as_on_the_cpu(self, dataset, tmp_path, preset):
        flags = {"preset": preset, "epochs": 1, "steps_per_epoch": 3}
        train(dataset, tmp_path / "cpu", **flags, device="cpu").succeed()
        train(dataset, tmp_path / "gpu", **flags, precision="auto").succeed()
        assert losses(tmp_path / "gpu")[0] == pytest.approx(losses(tmp_path / "cpu")[0], abs=5 * CLOSE)
        assert all(map(math.isfinite, losses(tmp_path / "gpu"))) and len(records(tmp_path / "gpu", "validation")) == 1


class TestAdopted:
    """A bundle in the zoo's style, with BatchNorm, batch Dice and ignite's metrics."""

    @pytest.fixture
    def start(self, tmp_path_factory):
        adopt(str(bundle := test_adopt.write(tmp_path_factory.mktemp("bundle"))))
        return lambda *words, **flags: adopting.start(bundle, *words, **flags).wait(LIMIT_SECONDS).succeed()

    def test_two_ranks_that_are_stopped_train_as_one_does(self, start, tmp_path):
        exact, two = {"train#trainer#amp": False}, tmp_path / "two"
        assert f"Devices: {DEVICE}" in start(tmp_path / "one", exact).output
        for state in ("stopped", "finished"):
            start(two, exact | harness.mishap("SIGTERM", 4, tmp_path), ranks=2)
            assert harness.status(two)["state"] == state
        assert len(losses(two)) == 9 and losses(two) == pytest.approx(losses(tmp_path / "one"), abs=CLOSE)

    def test_it_trains_and_validates_under_amp(self, start, tmp_path):
        start(tmp_path)
        assert all(map(math.isfinite, losses(tmp_path))) and len(records(tmp_path, "validation")) == 4


class TestSwin:
    @pytest.mark.parametrize("bundle", ["swin_unetr_brats", "swin_unetr_btcv", "swin_unetr_pretrain"])
    def test_the_bundles_train_in_mixed_precision(self, dataset, tmp_path, bundle):
        data = phantoms.write_brats(tmp_path / "brats", 5, shape=(48, 64, 40)) if "brats" in bundle else dataset
        flags = {"epochs": 1, "steps_per_epoch": 4, "num_workers": 2}
        start("train", data, tmp_path / "run", bundle=bundle, quick=True, **flags).succeed()
        assert last_start(tmp_path / "run")["device"] == DEVICE
        assert [math.isfinite(loss) for loss in losses(tmp_path / "run")] == [True] * 4
        assert len(records(tmp_path / "run", "validation")) == 1

    def test_fused_window_attention_has_monais_outputs_and_gradients(self):
        from monai.networks import nets

        from rankwise.segmentation.networks.swin import SwinUNETR

        torch.manual_seed(0)
        stock, ours = (kind(1, 2, feature_size=12).to(DEVICE) for kind in (nets.SwinUNETR, SwinUNETR))
        ours.load_state_dict(stock.state_dict())
        image, results = torch.randn(1, 1, 64, 32, 32, device=DEVICE), []
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            for network in (stock, ours):
                output = network(image)
                output.square().mean().backward()
                results.append([output.detach(), torch.cat([p.grad.flatten() for p in network.swinViT.parameters()])])
        for expected, actual in zip(*results, strict=True):
            assert (actual - expected).norm() < 1e-2 * expected.norm()

"""Whole runs on a GPU. `make cuda` runs them; without a GPU they are skipped."""

import json
import math

import nibabel as nib
import numpy as np
import pytest
import torch

import harness
from harness import losses, records, start, train
from rankwise_tools import phantoms

GPUS = torch.cuda.device_count()
pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not GPUS, reason="needs a GPU, and `-m cuda`")]
two_gpus = pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")

# cuDNN rounds fp32 convolutions to TF32 and picks its algorithms by timing them, so no two runs agree exactly.
CLOSE = 2e-2
NO_NOISE = {"device_transforms#0#transforms#0#prob": 0}  # a GPU draws other noise from the same seed
FEW_WORKERS = {"num_workers": 2}


def last_start(folder):
    return json.loads((folder / "run.json").read_text())["starts"][-1]


@pytest.fixture(scope="module")
def gpu_run(dataset, tmp_path_factory):
    return train(dataset, tmp_path_factory.mktemp("gpu"), overlay=NO_NOISE, **FEW_WORKERS).succeed().folder


def test_a_gpu_trains_as_the_cpu_does(dataset, gpu_run, tmp_path):
    train(dataset, tmp_path, overlay=NO_NOISE, device="cpu").succeed()
    assert (last_start(gpu_run)["device"], last_start(tmp_path)["device"]) == ("cuda", "cpu")
    assert len(losses(gpu_run)) == 10
    assert losses(gpu_run) == pytest.approx(losses(tmp_path), abs=CLOSE)


@pytest.mark.parametrize(
    "flags",
    [{"precision": "auto"}, {"precision": "fp16"}, {"micro_batch_size": 1}, {"compile": True}],
    ids=str,
)
def test_faster_and_leaner_settings_keep_the_losses(dataset, gpu_run, tmp_path, flags):
    train(dataset, tmp_path, overlay=NO_NOISE, **FEW_WORKERS, **flags).wait(300).succeed()
    steps = 1 if flags.get("precision") == "fp16" else 10  # the scaler may skip the first updates
    assert losses(tmp_path)[:steps] == pytest.approx(losses(gpu_run)[:steps], abs=5 * CLOSE)
    assert len(losses(tmp_path)) == 10


@two_gpus
def test_two_gpus_train_as_one_does(dataset, gpu_run, tmp_path):
    job = train(dataset, tmp_path, overlay=NO_NOISE, ranks=2, **FEW_WORKERS).succeed()
    assert "cuda:0, cuda:1" in job.output
    assert losses(tmp_path) == pytest.approx(losses(gpu_run), abs=CLOSE)
    assert [record["cases"] for record in records(tmp_path, "validation")] == [2, 2]


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_run_stopped_on_a_gpu_continues_anywhere(dataset, gpu_run, tmp_path, device):
    stop = {"_target_": "parts.Mishap", "kind": "SIGTERM", "step": 3, "once": str(tmp_path / "once")}
    overlay, run = {**NO_NOISE, "+train#handlers": [stop, {"_target_": "parts.Pace", "seconds": 0.1}]}, tmp_path / "run"
    train(dataset, run, overlay=overlay, **FEW_WORKERS).wait()
    assert harness.status(run)["state"] == "stopped"
    train(dataset, run, overlay=overlay, device=device, **FEW_WORKERS).succeed()
    assert last_start(run)["step"] >= 3
    assert losses(run) == pytest.approx(losses(gpu_run), abs=CLOSE)


def test_predictions_agree_with_the_cpus(dataset, gpu_run, tmp_path):
    flags = {"checkpoint": gpu_run / "models/model.pt", "precision": "fp32", "tta": True}
    for device in ("cuda", "cpu"):
        start("inference", dataset / "imagesTr", tmp_path / device, device=device, **flags).succeed()
    files = sorted((tmp_path / "cpu").glob("*.nii.gz"))
    assert len(files) == 10
    for file in files:
        on_cpu, on_gpu = (np.asarray(nib.load(tmp_path / device / file.name).dataobj) for device in ("cpu", "cuda"))
        assert (on_cpu == on_gpu).mean() > 0.98


@pytest.mark.parametrize("bundle", ["swin_unetr_brats", "swin_unetr_btcv", "swin_unetr_pretrain"])
def test_the_swin_bundles_train_in_mixed_precision(dataset, tmp_path, bundle):
    data = phantoms.write_brats(tmp_path / "brats", 5, shape=(48, 64, 40)) if "brats" in bundle else dataset
    flags = {"epochs": 1, "steps_per_epoch": 4, **FEW_WORKERS}
    start("train", data, tmp_path / "run", bundle=bundle, quick=True, **flags).succeed()
    assert last_start(tmp_path / "run")["device"] == "cuda"
    assert [math.isfinite(loss) for loss in losses(tmp_path / "run")] == [True] * 4
    assert len(records(tmp_path / "run", "validation")) == 1


def test_fused_window_attention_has_monais_outputs_and_gradients():
    from monai.networks import nets

    from rankwise.networks.swin import SwinUNETR

    torch.manual_seed(0)
    stock, ours = nets.SwinUNETR(1, 2, feature_size=12).cuda(), SwinUNETR(1, 2, feature_size=12).cuda()
    ours.load_state_dict(stock.state_dict())
    image, results = torch.randn(1, 1, 64, 32, 32, device="cuda"), []
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for network in (stock, ours):
            output = network(image)
            output.square().mean().backward()
            results.append([output.detach(), torch.cat([p.grad.flatten() for p in network.swinViT.parameters()])])
    for expected, actual in zip(*results, strict=True):
        assert (actual - expected).norm() < 1e-2 * expected.norm()

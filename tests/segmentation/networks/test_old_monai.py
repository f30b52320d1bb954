"""Weights saved by MONAI 1.4.0, in each published layout, compute here what they computed there.

Set RANKWISE_OLD_MONAI_PYTHON to an interpreter with `monai==1.4.0` and `einops`.
"""

import os
import subprocess

import pytest
import torch

import harness
from rankwise.segmentation.networks.swin import SwinUNETR
from rankwise.segmentation.networks.weights import load_weights, read_weights, swin_arguments

pytestmark = pytest.mark.slow

WHOLE_NETWORKS = ["model.pt", "model_backbone.pt"]
ENCODERS = [
    "model_bestValRMSE.pt",
    "model_final_epoch.pt",
    "final_model.pth",
    "model_swinvit.pt",
    "ssl_pretrained_weights.pth",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    python = os.environ.get("RANKWISE_OLD_MONAI_PYTHON")
    if not python:
        pytest.skip("set RANKWISE_OLD_MONAI_PYTHON to an interpreter with MONAI 1.4.0")
    folder = tmp_path_factory.mktemp("old_monai")
    subprocess.run([python, harness.TESTS.joinpath("save_with_old_monai.py"), folder], check=True)
    return folder


@pytest.mark.parametrize("name", WHOLE_NETWORKS + ENCODERS)
@torch.no_grad()
def test_published_layout_gives_the_old_results(folder, name):
    expected, weights = torch.load(folder / "expected.pt"), read_weights(folder / name)
    network = SwinUNETR(**{"out_channels": 2, **swin_arguments(weights)}, legacy_merging=weights.legacy_merging).eval()
    load_weights(network, weights, exact=name in WHOLE_NETWORKS)
    part, result = (network, "logits") if name in WHOLE_NETWORKS else (network.swinViT, "features")
    torch.testing.assert_close(part(expected["image"]), expected[result], atol=1e-4, rtol=0)


@torch.no_grad()
def test_current_merging_would_compute_something_else(folder):
    expected, network = torch.load(folder / "expected.pt"), SwinUNETR(1, 3, 12).eval()
    load_weights(network, read_weights(folder / "model.pt"), exact=True)
    assert (network(expected["image"]) - expected["logits"]).abs().max() > 0.01

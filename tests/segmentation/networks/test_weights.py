"""Reading checkpoints and loading them into networks."""

import argparse
import re

import numpy as np
import pytest
import torch
from monai.networks.nets import DynUNet, SegResNet, UNet

from rankwise.errors import UserError
from rankwise.extras.pretraining.network import SwinPretrainer
from rankwise.segmentation.networks.swin import SwinUNETR
from rankwise.segmentation.networks.weights import Weights, load_weights, read_weights, swin_arguments


def swin(inputs=1, classes=3, feature_size=12):
    return SwinUNETR(inputs, classes, feature_size)


def dynunet(inputs=1, classes=3, filters=(6, 8, 16, 32)):
    strides = [1, 2, 2, 2]
    return DynUNet(3, inputs, classes, [3] * 4, strides, strides[1:], filters, deep_supervision=True, res_block=True)


def segresnet(inputs=1, classes=3):
    return SegResNet(in_channels=inputs, out_channels=classes)


def unet(inputs=1, classes=3):
    return UNet(3, inputs, classes, (4, 8, 16), (2, 2), num_res_units=1)


def weights_of(network):
    return Weights(network.state_dict(), "state dict", False)


def renamed(state, *rules):
    for pattern, replacement in rules:
        state = {re.sub(pattern, replacement, key): value for key, value in state.items()}
    return state


@pytest.fixture
def read(tmp_path):
    def save_and_read(content):
        torch.save(content, tmp_path / "model.pt")
        return read_weights(tmp_path / "model.pt")

    return save_and_read


@pytest.fixture(scope="module")
def trained():
    return swin()


@pytest.mark.parametrize("prefix", ["", "module.", "backbone.", "module._orig_mod."])
@pytest.mark.parametrize("wrapped", [False, True])
def test_whole_network(read, trained, prefix, wrapped):
    state = renamed(trained.state_dict(), ("^", prefix))
    weights = read({"epoch": 3, "best_acc": np.float32(0.8), "state_dict": state} if wrapped else state)
    assert (weights.layout, weights.legacy_merging) == ("research segmentation" if wrapped else "state dict", wrapped)
    assert swin_arguments(weights) == {"feature_size": 12, "in_channels": 1, "out_channels": 3}
    network = swin()
    report = load_weights(network, weights, exact=True)
    torch.testing.assert_close(network.state_dict(), trained.state_dict(), atol=0, rtol=0)
    assert str(report).startswith(f"Loaded {len(state)} tensors, adapted 0 ")


SCRIPT_HEADS = ("^reconstruction_head", "conv")
ENCODER_FILES = {
    "ours": ("state dict", None, []),
    "final_model.pth": ("research pre-training", None, [SCRIPT_HEADS]),
    "model_bestValRMSE.pt": ("research pre-training", "state_dict", [SCRIPT_HEADS, ("^", "module.")]),
    "model_swinvit.pt": ("swinvit encoder", "state_dict", [(r"^(swinViT\.)?", "module."), ("mlp.linear", "mlp.fc")]),
    "ssl_pretrained_weights.pth": ("ssl encoder", "model", [("swinViT", "encoder"), (r"(layers\d)", r"\1.0")]),
}


@pytest.mark.parametrize("name", ENCODER_FILES)
def test_every_encoder_tensor_arrives_unchanged(read, name):
    layout, wrapper, rules = ENCODER_FILES[name]
    pretrainer, network = SwinPretrainer(1, 12), swin()
    state = renamed(pretrainer.state_dict(), *rules)
    weights = read({wrapper: state} if wrapper else state)
    assert (weights.layout, weights.legacy_merging) == (layout, name != "ours")
    assert swin_arguments(weights) == {"feature_size": 12, "in_channels": 1}
    with pytest.raises(UserError, match="lacks"):
        load_weights(network, weights, exact=True)
    report = load_weights(network, weights, exact=False)
    torch.testing.assert_close(network.swinViT.state_dict(), pretrainer.swinViT.state_dict(), atol=0, rtol=0)
    assert len(report.loaded) + len(report.left_out) == len(state)
    assert len(report.loaded) + len(report.missing) == len(network.state_dict())


@pytest.mark.parametrize("build", [swin, dynunet, segresnet, unet])
def test_other_channels_and_classes_are_adapted(build):
    weights, network = weights_of(build(1, 3)), build(4, 2)
    with pytest.raises(UserError, match="has 1 input channel, but the network has 4"):
        load_weights(network, weights, exact=True)
    report = load_weights(network, weights, exact=False)
    assert report.adapted and not report.missing and not report.left_out
    assert all(torch.equal(network.state_dict()[key], weights.tensors[key]) for key in report.loaded)


def test_adapted_inputs_answer_a_repeated_image_as_before():
    old, new, x = dynunet(2).eval(), dynunet(3).eval(), torch.randn(1, 1, 16, 16, 16)
    load_weights(new, weights_of(old), exact=False)
    torch.testing.assert_close(new(x.repeat(1, 3, 1, 1, 1)), old(x.repeat(1, 2, 1, 1, 1)), atol=1e-4, rtol=0)


def test_other_classes_cannot_be_evaluated():
    with pytest.raises(UserError, match="has 3 output channels, but the network has 2"):
        load_weights(dynunet(classes=2), weights_of(dynunet()), exact=True)


@pytest.mark.parametrize("exact", [False, True])
def test_another_network_is_refused(trained, exact):
    with pytest.raises(UserError, match="Set feature_size to 12"):
        load_weights(swin(feature_size=24), weights_of(trained), exact=exact)
    with pytest.raises(UserError, match="another size"):
        load_weights(dynunet(filters=(6, 8, 16, 24)), weights_of(dynunet()), exact=exact)
    with pytest.raises(UserError, match="No tensor"):
        load_weights(dynunet(), weights_of(trained), exact=exact)
    with pytest.raises(UserError, match="no Swin UNETR weights"):
        swin_arguments(weights_of(dynunet()))


def test_unusable_files_are_explained(read, tmp_path):
    path = tmp_path / "model.pt"
    with pytest.raises(UserError, match="no weights file"):
        read_weights(path)
    with pytest.raises(UserError, match=r"Python object \(argparse.Namespace\)"):
        read({"state_dict": dynunet().state_dict(), "args": argparse.Namespace()})
    for content in ({"epoch": 1}, [1], torch.zeros(1)):
        with pytest.raises(UserError, match="holds no weights"):
            read(content)
    read(dynunet().state_dict())
    for damaged in (path.read_bytes()[:5000], b"", b"<html>Not found</html>"):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match=r"model\.pt is damaged"):
            read_weights(path)

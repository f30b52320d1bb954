"""Pretrained weights meet other channels and classes."""

import json
from dataclasses import replace

import pytest
import torch
from torch import nn

import harness
from rankwise import Plan, UserError, build_network
from rankwise.bundle.options import read_options
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.networks.heads import heads_of
from rankwise.segmentation.networks.weights import load_weights, read_weights
from rankwise.segmentation.training.transfer import Transfer

STRIDES = [[1, 1, 1], [2, 2, 2], [2, 2, 2], [2, 2, 2]]
# Some layers are as wide as the 4 outputs, or the 2 channels.
NETWORKS = {
    "DynUNet": {
        "spatial_dims": 3,
        "kernel_size": [3] * 4,
        "strides": STRIDES,
        "upsample_kernel_size": STRIDES[1:],
        "filters": [4, 2, 4, 8],
        "res_block": True,
        "deep_supervision": True,
        "deep_supr_num": 2,
    },
    "rankwise.StridedDynUNet": {
        "spatial_dims": 3,
        "kernel_size": [3] * 4,
        "strides": [[2, 2, 1], [1, 1, 2], 2, 2],
        "upsample_kernel_size": [[1, 1, 2], 2, 2],
        "filters": [4, 2, 4, 8],
        "deep_supervision": True,
        "deep_supr_num": 2,
    },
    "rankwise.NnUNet": {
        "kernel_size": [[3] * 3] * 4,
        "strides": STRIDES,
        "filters": [4, 4, 2, 8],
        "residual": True,
        "heads": 3,
    },
    "MedNeXt": {"init_filters": 4, "blocks_down": [1, 1], "blocks_up": [1, 1], "deep_supervision": True},
    "rankwise.SwinUNETR": {"feature_size": 12},
    "UNet": {"spatial_dims": 3, "channels": [4, 8], "strides": [2], "num_res_units": 1},
}


def labelled(*names):
    return Labels.of_dataset({"labels": ["background", *names]}, ())


def regions(*names):
    values = {name: [*range(at + 1, len(names) + 1)] for at, name in enumerate(names)}
    return Labels.of_dataset({"labels": values, "regions_class_order": [*range(1, len(names) + 1)]}, ())


def plan_for(channels, labels, target="DynUNet"):
    network = {"_target_": target, **NETWORKS[target], "in_channels": len(channels), "out_channels": labels.outputs}
    rules = [{"scheme": "zscore"}] * len(channels)
    return Plan("dynunet_ddp", channels, labels, "RAS", None, "linear", rules, [32] * 3, 1, network)


def transfer(folder, source, plan, is_bare=False, build=build_network, describe=None, **options):
    """The pretrained network, the new one, and the new one's first weights."""
    torch.manual_seed(0)
    old, new = build(source), build(plan)
    for tensor in (*old.parameters(), *new.parameters()):  # or the biases are all alike
        tensor.data += 0.05 * torch.randn_like(tensor)
    torch.save(old.state_dict(), folder / "model.pt")
    if not is_bare:
        source.save(folder / "plan.json")
    fresh, random = {key: tensor.clone() for key, tensor in new.state_dict().items()}, torch.get_rng_state()
    weights = read_weights(folder / "model.pt")
    rearranged = Transfer(new, weights, plan, read_options(**options), describe or (lambda: plan.network)).rearranged()
    load_weights(new, weights, exact=False, rearranged=rearranged)
    assert torch.equal(torch.get_rng_state(), random)
    return old, new, fresh


def assert_same_logits(old, new, channels, outputs, side=16):
    """`channels` and `outputs` give, for each of the new network's, the old one's. A channel of None is noise."""
    image = torch.randn(1, len({*channels} - {None}), side, 32, 32)
    moved = torch.stack([torch.randn_like(image[:, 0]) if at is None else image[:, at] for at in channels], 1)
    with torch.no_grad():
        pairs = list(zip(heads_of(old, old(image)), heads_of(new, new(moved)), strict=True))
    for before, after in pairs:
        for index, at in enumerate(outputs):
            if at is not None:
                torch.testing.assert_close(after[:, index], before[:, at], atol=2e-3, rtol=1e-3)
    return len(pairs)


@pytest.mark.parametrize("target", NETWORKS)
def test_every_head_and_filter_follows_its_name(target, tmp_path):
    source = plan_for(["T2w", "ADC map"], labelled("liver", "Left Kidney", "cyst"), target)
    plan = plan_for(["adc_map", "T2"], labelled("cyst", "liver", "left_kidney"), target)
    old, new, _ = transfer(tmp_path, source, plan)
    heads = assert_same_logits(old, new, [1, 0], [0, 3, 1, 2], 64 if "Swin" in target else 16)
    assert heads == (1 if target in ("UNet", "rankwise.SwinUNETR") else 3)


@pytest.mark.parametrize(
    ("before", "after", "outputs"),
    [
        (labelled("a", "b", "c"), labelled("c", "new", "a"), [0, 3, None, 1]),
        (labelled("a", "b", "c"), labelled("c"), [0, 3]),
        (labelled("a"), labelled("new", "other", "a"), [0, None, None, 1]),
        (labelled("a", "b"), labelled("c", "d"), [None] * 3),
        (labelled("a", "b"), Labels.of_dataset({}, [1, 2]), [None] * 3),
        (Labels.of_dataset({}, [1, 2]), Labels.of_dataset({}, [1, 2]), [None] * 3),
        (Labels.of_dataset({}, [1]), Labels.of_dataset({}, [1]), [0, 1]),
        (labelled("a", "b").in_order(["b", "a"]), labelled("a", "b"), [0, 2, 1]),
        (Labels.of_brats("brats2021"), regions("WT", "TC", "ET"), [1, 0, 2]),
        (regions("organ", "lesion", "core"), labelled("lesion", "organ"), [None, 1, 0]),
    ],
)
def test_a_new_class_starts_afresh(before, after, outputs, tmp_path):
    old, new, fresh = transfer(tmp_path, plan_for(["MR"], before), plan_for(["CT"], after))
    assert_same_logits(old, new, [0], outputs)
    are_new = [at is None for at in outputs]
    for key in (key for key in fresh if key.startswith(("output_block", "deep_supervision_heads"))):
        assert torch.equal(new.state_dict()[key][are_new], fresh[key][are_new])


def test_an_added_channel_changes_nothing_at_first(tmp_path):
    labels = labelled("a")
    old, new, _ = transfer(tmp_path, plan_for(["T1", "T2"], labels), plan_for(["T2", "ADC", "T1"], labels))
    assert_same_logits(old, new, [1, None, 0], [0, 1])


@pytest.mark.parametrize("channels", [["channel_0", "channel_1"], ["PET", "CT"]])
def test_channels_that_no_name_settles_are_asked_for(channels, tmp_path):
    plans = plan_for(channels, labelled("a")), plan_for(["T1", "T2"], labelled("a"))
    with pytest.raises(UserError, match="--weights_channels T1,T2"):
        transfer(tmp_path, *plans)
    assert_same_logits(*transfer(tmp_path, *plans, weights_channels="t2w,T1")[:2], [1, 0], [0, 1])
    filters = transfer(tmp_path, *plans, weights_channels=[])[1].input_block.conv1.conv.weight
    assert torch.equal(filters[:, 0], filters[:, 1])


def test_bare_weights_are_asked_for_their_classes(tmp_path):
    plans = plan_for(["MR"], labelled("a", "b")), plan_for(["MR"], labelled("b", "a"))
    with pytest.raises(UserError, match="--weights_classes b,a"):
        transfer(tmp_path, *plans, is_bare=True)
    with pytest.raises(UserError, match="have 3 outputs"):
        transfer(tmp_path, *plans, is_bare=True, weights_classes="a")
    for names in ("a,b", "background,a,b"):
        assert_same_logits(*transfer(tmp_path, *plans, is_bare=True, weights_classes=names)[:2], [0], [0, 2, 1])
    _, new, fresh = transfer(tmp_path, *plans, is_bare=True, weights_classes=[])
    assert torch.equal(new.output_block.conv.conv.weight, fresh["output_block.conv.conv.weight"])


@pytest.mark.parametrize("width", [5, 3])
def test_a_network_without_a_config_goes_by_its_widths_or_is_refused(width, tmp_path):
    def build(_):
        return nn.Sequential(nn.Conv3d(2, width, 1), nn.ReLU(), nn.ConvTranspose3d(width, 3, 1))

    plans = plan_for(["x", "y"], labelled("a", "b")), plan_for(["y", "x"], labelled("b", "a"))
    flags = {"build": build, "describe": lambda: {"_target_": "<Sequential>"}}
    if width == 3:
        with pytest.raises(UserError, match="cannot be told which tensors"):
            transfer(tmp_path, *plans, **flags)
    else:
        assert_same_logits(*transfer(tmp_path, *plans, **flags)[:2], [1, 0], [0, 2, 1])


def test_a_run_starts_from_its_own_heads(dataset, reference_run, tmp_path):
    source = Plan.load(reference_run / "models/plan.json")
    replace(source, labels=labelled("lesion", "organ")).save(tmp_path / "plan.json")
    (tmp_path / "model.pt").symlink_to(reference_run / "models/model.pt")
    run = harness.train(dataset, tmp_path / "run", pretrained=tmp_path / "model.pt", epochs=1, steps_per_epoch=1)
    first = torch.load(run.succeed().folder / "checkpoints/step_000000000.pt", weights_only=True)["network"]
    key = "output_block.conv.conv.weight"
    assert torch.equal(first[key], torch.load(tmp_path / "model.pt", weights_only=True)[key][[0, 2, 1]])
    assert list(json.loads((run.folder / "models/plan.json").read_text())["labels"]["classes"]) == ["organ", "lesion"]

"""A patch that is split over ranks trains as the whole one does."""

import copy
import json
from types import SimpleNamespace

import pytest
import torch
from monai.engines import SupervisedTrainer
from monai.inferers import SimpleInferer
from monai.losses import DiceFocalLoss
from monai.networks.nets import DynUNet, UNet
from monai.transforms import Identity
from torch import nn

import harness
from harness import losses, mishap, records, train
from rankwise.core.engine.objective import GlobalBatchLoss
from rankwise.core.ranks import world
from rankwise.errors import UserError
from rankwise.extras.split import slabs
from rankwise.extras.split.gradient import SplitGradient, check
from rankwise.extras.split.network import SplitNetwork
from rankwise.extras.split.survey import survey
from rankwise.extras.split.team import Team
from rankwise.segmentation.networks.strided import StridedDynUNet
from rankwise.segmentation.networks.tuned import use_cpu_kernels
from rankwise.segmentation.networks.unet import NnUNet
from rankwise.segmentation.training.gradient import PatchGradient
from rankwise.segmentation.training.losses import DiceCELoss
from rankwise.segmentation.training.supervision import DeepSupervision

CPU = torch.device("cpu")
ONE, TWO, CUBE, FLAT = [1, 1, 1], [2, 2, 2], [3, 3, 3], [1, 3, 3]
BATCH_DICE = {"loss#enabled": True, "loss#loss#batch": True}


def dynunet(kernels=(CUBE,) * 4, strides=(ONE, TWO, TWO, TWO), width=4, kind=DynUNet, **changes):
    settings = {"deep_supervision": True, "deep_supr_num": len(strides) - 2, "deep_supr_output": "list", **changes}
    return kind(3, 2, 3, kernels, strides, strides[1:], [width] * len(strides), trans_bias=True, **settings)


# Name: the network, the patch, and how it is trained.
SETTINGS = {
    "a supervised head among the gathered stages": (dynunet, (8, 8, 16), {}),
    "unequal slabs on the middle axis": (dynunet, (8, 56, 8), {}),
    "anisotropic kernels": (lambda: dynunet([FLAT, FLAT, CUBE], [ONE, [1, 2, 2], TWO]), (14, 4, 4), {}),
    "kernels of five": (lambda: dynunet([[5, 5, 5]] * 3, [ONE, TWO, TWO]), (36, 4, 4), {}),
    "residual blocks": (lambda: dynunet(res_block=True), (40, 8, 8), {}),
    "a first stride": (lambda: dynunet([CUBE] * 3, [TWO] * 3, kind=StridedDynUNet, res_block=True), (56, 8, 8), {}),
    "a residual encoder": (lambda: NnUNet(2, 3, [CUBE] * 3, [ONE, TWO, TWO], [4, 6, 8], 2, 1, True, 2), (20, 4, 8), {}),
    "batch Dice, accumulated": (dynunet, (24, 8, 8), {"batch_dice": True, "micro": 1}),
    "regions and ignored voxels": (dynunet, (24, 8, 8), {"regions": True, "micro": 2}),
    "the CPU's kernels": (lambda: dynunet(width=8), (40, 16, 8), {"precision": "fp32", "tolerance": 2e-3}),
    "partial labels": (dynunet, (24, 8, 8), {"annotated": [True, True, False]}),
    "bf16, with a slab thinner than the kernel": (
        lambda: dynunet([CUBE] * 3, [ONE, TWO, [2, 1, 1]]),
        (16, 8, 8),
        {"precision": "bf16", "tolerance": 0.15},
    ),
    "bf16": (dynunet, (24, 16, 16), {"precision": "bf16", "tolerance": 0.15}),
}


def gradient_of(network, loss, slots, batch, micro, precision, group, team=None):
    """Set up as in a run, but with no data or job around it."""
    size, ranks = team.size if team else 1, min(slots.step, batch)
    plan = SimpleNamespace(ignores_voxels=False, labels=True)
    loader = SimpleNamespace(
        plan=plan, slots=slots, global_batch_size=batch, team_size=size, training_ranks=ranks * size
    )
    optimizer = torch.optim.SGD(network.parameters(), 0)
    trainer = SupervisedTrainer(next(network.parameters()).device, 1, [], network, optimizer, loss)
    trainer.loader, trainer.job, trainer.postprocessing = loader, SimpleNamespace(options=None), Identity()
    trainer.state.recorded = {}
    gradient = (SplitGradient if team else PatchGradient)(trainer)
    gradient.team, gradient.micro_batch_size, gradient.keeps_logits = team, micro, False
    gradient.adopt(precision, None)
    gradient.set_up(torch.amp.GradScaler("cpu", enabled=False), group, {})
    return gradient


def compare(
    make, patch, shares, batch_dice=False, regions=False, micro=3, precision=None, tolerance=1e-5, annotated=None
):
    """With no `precision` the network is in fp64, where only the loss rounds. The reference is never in bf16."""
    me, kind = world.current(), torch.float32 if precision else torch.float64
    torch.manual_seed(0)
    network = make().to(kind)
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    use_cpu_kernels(network, CPU, enabled=precision is not None)
    label = (3, 3, *patch) if regions else (3, 1, *patch)
    labels = torch.randint(3, label, dtype=torch.uint8)
    labels[labels == 2] = 255 if regions else 2
    images = torch.randn(3, 2, *patch, dtype=kind) + torch.linspace(0, 3, patch[0]).view(-1, 1, 1)
    samples = [{"image": image, "label": label} for image, label in zip(images, labels, strict=True)]
    if annotated:
        samples = [{**one, "label": one["label"] % 2, "annotated": torch.tensor(annotated)} for one in samples]
    loss = GlobalBatchLoss(DiceCELoss(sigmoid=regions, batch=batch_dice, ignore=regions), batch_dice)

    def step(precision, slots, group, team=None):
        own = copy.deepcopy(network)
        gradient = gradient_of(own, loss, slots, 3, micro, precision, group, team)
        gradient.keeps_logits = True
        value = gradient([samples[slot] for slot in slots], 0, 3)
        world.sum_over(group, value)
        logits = dict(zip(slots, gradient.logits, strict=True))
        return value, {name: part.grad for name, part in own.named_parameters()}, logits

    team = Team(me.rank % shares, shares, world.first_ranks(me.size, shares), CPU)
    slots = range(me.rank // shares, 3, me.size // shares)
    value, gradients, logits = step(precision or "fp32", slots, world.first_ranks(me.size), team=team)
    plain_value, plain_gradients, plain_logits = step("fp32", range(3), None)
    largest = max(part.abs().max() for part in plain_gradients.values())
    torch.testing.assert_close(value, plain_value, atol=tolerance / 10, rtol=0)
    torch.testing.assert_close(gradients, plain_gradients, atol=float(tolerance * largest), rtol=0)
    for slot, own in logits.items():
        torch.testing.assert_close(own, plain_logits[slot], atol=tolerance * float(own.abs().max()), rtol=0)


def compare_all(shares):
    world.connect()
    for name, (make, patch, settings) in SETTINGS.items():
        print("comparing", name, flush=True)
        compare(make, patch, shares, **settings)
    world.disconnect()


@pytest.mark.parametrize(("ranks", "shares"), [(2, 2), (3, 3), (4, 4), (4, 2)])
def test_loss_logits_and_gradients_are_the_whole_patchs(ranks, shares):
    job = harness.start_ranks(compare_all, shares, ranks=ranks).succeed()
    assert job.output.count("comparing") == ranks * len(SETTINGS)


def test_a_slab_of_one_sample_stays_channels_last():
    network, layouts = dynunet(width=32), []
    use_cpu_kernels(network, CPU, enabled=True)
    split = SplitNetwork(network, (2, 48, 32, 32), Team(0, 2, None, CPU))
    strided = network.downsamples[0].conv1.conv
    strided.register_forward_hook(
        lambda _, __, y: layouts.append(y.is_contiguous(memory_format=torch.channels_last_3d))
    )
    with split.on_slabs():
        network(torch.randn(1, 2, 24, 32, 32))
    assert layouts == [True]


def cut(network, patch, ranks):
    return slabs.choose(survey(network, (2, *patch))[0], ranks)


def test_the_settings_above_cover_every_axis_unequal_slabs_and_gathered_heads():
    networks = [(make(), patch) for make, patch, _ in SETTINGS.values()]
    cuts = [(cut(network, patch, 3), survey(network, (2, *patch))[1]) for network, patch in networks]
    assert {chosen.axis for chosen, _ in cuts} == {0, 1, 2}
    assert any(chosen.coarsest % 3 for chosen, _ in cuts)
    assert any(not chosen.cuts(heads[-1]) for chosen, heads in cuts)


def test_the_cut_is_even_where_it_can_be_and_gathers_thin_stages():
    network = dynunet([CUBE] * 6, [ONE, *[TWO] * 5], width=32)
    assert cut(network, (128, 128, 128), 2) == slabs.Slabs(0, 4, 2)
    assert cut(network, (128, 128, 128), 8) == slabs.Slabs(0, 8, 8)
    odd = cut(network, (96, 96, 96), 2)  # three planes at the bottom would give one rank two thirds of every stage
    assert [odd.planes((1, 2, 96, 96, 96), index) for index in range(2)] == [range(48), range(48, 96)]


class Squeeze(nn.Module):
    def forward(self, x):
        return x * x.mean((2, 3, 4), keepdim=True)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"network": dynunet(norm_name="batch")}, r"layer input_block.norm1 \(BatchNorm3d\)"),
        ({"network": dynunet(dropout=0.1)}, r"layer input_block.conv1.adn.D \(Dropout\)"),
        ({"network": dynunet(deep_supr_output="stack")}, r"network \(DynUNet\): it calls"),
        ({"network": UNet(3, 2, 3, [4, 4], [2])}, r"layer model.2.conv \(ConvTranspose3d\)"),
        ({"network": nn.Sequential(nn.Conv3d(2, 3, 1), Squeeze())}, r"layer 1 \(Squeeze\): it calls mean"),
        ({"network": nn.Sequential(nn.Conv3d(2, 3, 3, padding=2, dilation=2))}, r"layer 0 \(Conv3d\): it is dilated"),
        ({"network": nn.Sequential(nn.Conv3d(2, 3, 3))}, "its sizes"),
        ({"loss": DiceFocalLoss()}, "the loss monai.*DiceFocalLoss"),
        ({"ranks_per_patch": 32}, r"a patch of \[16, 16, 16\] into 32 slabs"),
        ({"compile": True}, "not compiled"),
    ],
)
def test_what_cannot_be_split_is_refused_by_name(changes, words):
    given = SimpleNamespace(
        **{"network": dynunet(), "loss": DiceCELoss(), "ranks_per_patch": 2, "compile": "auto"} | changes
    )
    with pytest.raises(UserError, match=words):
        check(given.network, (2, 16, 16, 16), DeepSupervision(given.loss), SimpleInferer(), given)


def test_a_run_goes_on_with_another_split_and_counts_the_halos(dataset, reference_run, tmp_path):
    overlay = mishap("SIGTERM", 4, tmp_path)
    job = train(dataset, tmp_path / "run", overlay=overlay, ranks=3, ranks_per_patch=2).wait()
    assert "leaves 1 of 3 ranks out" in job.output and "shared by 2 ranks" in job.output
    assert 0 < len(losses(tmp_path / "run")) < 10
    times = json.loads((tmp_path / "run/diagnosis.json").read_text())["ranks"]
    assert [rank["seconds"]["halo_exchange"] > 0 for rank in times] == [True, True, False]
    train(dataset, tmp_path / "run", overlay=overlay).succeed()
    assert losses(tmp_path / "run") == pytest.approx(losses(reference_run), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{"micro_batch_size": 1}, {"batch_scale": 2}], ids=str)
def test_two_teams_of_two_train_and_validate_as_one_rank(dataset, tmp_path, flags):
    metric = {
        "train#key_metric": {
            "train_dice": {"_target_": "MeanDice", "output_transform": "$monai.handlers.from_engine(['pred', 'label'])"}
        }
    }
    one = train(dataset, tmp_path / "one", overlay=BATCH_DICE | metric, **flags).succeed().folder
    four = (
        train(dataset, tmp_path / "four", overlay=BATCH_DICE | metric, ranks=4, ranks_per_patch=2, **flags)
        .succeed()
        .folder
    )
    assert losses(four) == pytest.approx(losses(one), abs=1e-4)
    for kind, key in (("validation", "mean_dice"), ("epoch", "train_dice")):
        ours, theirs = ([record[key] for record in records(folder, kind)] for folder in (four, one))
        assert len(ours) == 2 and ours == pytest.approx(theirs, abs=2e-3)


def test_fewer_ranks_than_slabs_are_refused(dataset, tmp_path):
    assert "ranks_per_patch is 2, but the job has 1 rank" in train(dataset, tmp_path, ranks_per_patch=2).wait().error

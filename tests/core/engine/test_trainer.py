"""The trainer and the evaluator against MONAI's own, on one rank and on three."""

import copy
import logging
import random

import numpy as np
import pytest
import torch
from ignite.engine import Events
from ignite.metrics import Accuracy, Metric
from monai.data import DataLoader, Dataset, ThreadDataLoader
from monai.engines import IterationEvents, PrepareBatchExtraInput, SupervisedEvaluator, SupervisedTrainer
from monai.handlers import LrScheduleHandler, MeanDice, ValidationHandler, from_engine
from monai.losses import DiceCELoss, DiceLoss
from monai.transforms import AsDiscreted, Compose, MapTransform, RandGaussianNoised, RandSpatialCropSamplesd
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DistributedSampler, WeightedRandomSampler

import harness
import rankwise
from rankwise import GlobalBatchLoss, UserError
from rankwise.core.engine.loader import SlotLoader
from rankwise.core.ranks import world
from rankwise.core.ranks.devices import guard_narrow_maps
from rankwise.extras.kernels.accelerate import accelerate

DICE = {"to_onehot_y": True, "softmax": True}
PAIR = from_engine(["pred", "label"])


def cases(count):
    draw = torch.Generator().manual_seed(count)
    images = torch.randn(count, 1, 6, 6, generator=draw) + torch.arange(count).view(-1, 1, 1, 1) / count
    return [{"image": image, "label": (image > 0.5).float(), "shift": image.mean()} for image in images]


class Net(nn.Module):
    def __init__(self, heads=False, recomputes=False, spare=False, frozen=False, **norm):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4, **norm), nn.Tanh())
        self.head, self.spare = nn.Conv2d(4, 2, 1), nn.Linear(1, 1) if spare else None
        self.heads, self.recomputes, self.frozen = heads, recomputes, frozen

    def forward(self, x, shift=None):
        if self.frozen:
            self.body.eval()
        x = x if shift is None else x + shift.view(-1, 1, 1, 1)
        y = self.head(checkpoint(self.body, x, use_reentrant=False) if self.recomputes else self.body(x))
        return {"fine": y, "coarse": y.mean((2, 3))} if self.heads and self.training else y


def of_heads(output, target):
    return DiceLoss(batch=True, **DICE)(output["fine"], target) + output["coarse"].std()


def summed(output, target):
    return nn.functional.cross_entropy(output, target[:, 0].long(), reduction="sum") / 50


class Penalty:
    def attach(self, engine):
        engine.add_event_handler(IterationEvents.LOSS_COMPLETED, self.add)

    def add(self, engine):
        engine.state.output["loss"] = engine.state.output["loss"] + engine.network.head.weight.square().sum()


class EndAtFour:
    def attach(self, engine):
        if not world.current().rank:
            engine.add_event_handler(Events.ITERATION_COMPLETED(once=4), engine.terminate)


def two_crops(item):
    return [item, {**item, "image": item["image"].flip(1), "label": item["label"].flip(1)}]


# Seven cases in batches of three leave two of three ranks without a slot in the last; in batches of two, one sits out.
SCENARIOS = {
    "SyncBatchNorm, with a rank that sits out": {"batch_size": 2, "synced": True},
    "a mean over samples": {"loss": DiceCELoss(**DICE)},
    "batch Dice, with a rank that sits out": {"batch_size": 2},
    "an uneven batch": {"batch_size": 5, "net": {"momentum": None, "affine": False}},
    "class weights": {"loss": DiceCELoss(weight=torch.tensor([1.0, 5.0]), **DICE)},
    "a sum": {"loss": summed},
    "crops": {"transform": two_crops},
    "named outputs": {"loss": of_heads, "net": {"heads": True}},
    "recomputed activations": {"net": {"recomputes": True}},
    "an unused weight, frozen statistics": {"net": {"spare": True, "frozen": True}},
    "accumulation_steps": {"trainer": {"accumulation_steps": 2}},
    "epoch_length": {"trainer": {"epoch_length": 2}},
    "drop_last": {"loader": {"drop_last": True}},
    "prepare_batch": {"trainer": {"prepare_batch": PrepareBatchExtraInput({"shift": "shift"})}},
    "a handler's penalty": {"handlers": [Penalty()]},
    "a handler's penalty on a mean": {"handlers": [Penalty()], "loss": DiceLoss(**DICE)},
    "no decollating": {"loss": of_heads, "net": {"heads": True}, "trainer": {"decollate": False}},
    "terminate": {"handlers": [EndAtFour()]},
}


def outcome(ours, batch_size=3, loss=None, net=(), transform=None, loader=(), trainer=(), handlers=(), synced=False):
    torch.manual_seed(0)
    network, loss = Net(**dict(net)), loss or DiceLoss(batch=True, **DICE)
    network = nn.SyncBatchNorm.convert_sync_batchnorm(network) if synced and ours else network
    optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.5)
    shared = {"postprocessing": AsDiscreted(["pred", "label"], argmax=[True, False], to_onehot=2)}
    evaluator = (rankwise.Evaluator if ours else SupervisedEvaluator)(
        *("cpu", DataLoader(Dataset(cases(2)), batch_size=2), network),
        key_val_metric={"dice": MeanDice(output_transform=PAIR)},
        additional_metrics={"accuracy": Accuracy(PAIR)},
        **shared,
    )
    scheduler = LrScheduleHandler(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))
    if not dict(net).get("heads"):
        trainer = {**dict(trainer), **shared, "key_train_metric": {"dice": MeanDice(output_transform=PAIR)}}
    engine = (rankwise.Trainer if ours else SupervisedTrainer)(
        *("cpu", 2, DataLoader(Dataset(cases(7), transform), batch_size=batch_size, **dict(loader))),
        *(network, optimizer, GlobalBatchLoss(loss)),
        train_handlers=[scheduler, ValidationHandler(1, evaluator), *handlers],
        **dict(trainer),
    )
    losses = []

    @engine.on(Events.ITERATION_COMPLETED)
    def note():
        output = engine.state.output[0] if dict(trainer).get("decollate", True) else engine.state.output
        losses.append(torch.as_tensor(output["loss"], dtype=torch.float64).item())

    engine.run()
    scores = [engine.state.metrics, evaluator.state.metrics, float(evaluator.state.best_metric)]
    return [losses, *scores, network.state_dict()]


def compare(path):
    with rankwise.Job().open():
        for name, expected in torch.load(path, weights_only=True).items():
            print("comparing", name, flush=True)
            torch.testing.assert_close(outcome(True, **SCENARIOS[name]), expected, atol=2e-5, rtol=0)


@pytest.fixture(scope="module")
def monais(tmp_path_factory):
    path = tmp_path_factory.mktemp("monai") / "outcomes.pt"
    torch.save({name: outcome(False, **scenario) for name, scenario in SCENARIOS.items()}, path)
    return path


def test_one_process_gives_monais_losses_metrics_and_weights(monais):
    compare(monais)


def test_so_do_three_ranks(monais):
    job = harness.start_ranks(compare, monais, ranks=3).succeed()
    assert job.output.count("comparing") == 3 * len(SCENARIOS)
    assert "leaves all but 2 of 3 ranks out" in job.output and "Results depend" not in job.output


def train_flat_kernels():
    network = nn.Sequential(nn.Conv3d(1, 4, (1, 3, 3), padding="same"), nn.Conv3d(4, 2, (1, 3, 3), padding="same"))
    accelerate(network[1], torch.device("cpu"))
    network.append(nn.Conv3d(2, 2, 1).to(memory_format=torch.channels_last_3d))
    volumes = [{"image": image, "label": image > 0} for image in torch.randn(4, 1, 4, 6, 6)]
    trainer_for(network, DataLoader(Dataset(volumes), batch_size=2)).run()


def test_gradients_of_flat_kernels_fit_ddps_buckets():
    assert "Grad strides" not in harness.start_ranks(train_flat_kernels, ranks=2).succeed().output


class Jitter(MapTransform):
    """Random, without saying so."""

    def __init__(self, source):
        super().__init__("image")
        self.source = source

    def __call__(self, data):
        if callable(self.source):
            return self.source(data)
        return {**data, "image": data["image"] + (self.source or random).random()}


def batches(loader, first=0, stop=6, seed=1):
    slots = SlotLoader(loader, seed)
    with (job := rankwise.Job()).open():
        slots.start(job)
        slots.prepare()
        return [batch["image"].as_tensor() for batch in slots.steps(first, stop)], slots


@pytest.mark.parametrize(
    "source",
    [None, np.random.default_rng(), noise := RandGaussianNoised("image", 1.0), Compose([copy.deepcopy(noise)])],
)
def test_samples_depend_only_on_seed_step_and_slot(tmp_path, source):
    steps = [Jitter(source), RandSpatialCropSamplesd("image", [3, 3], 2), RandGaussianNoised("image", 1.0)]
    plain = DataLoader(Dataset(cases(5), Compose(steps)), batch_size=2, shuffle=True)
    expected, slots = batches(plain)
    assert [len(batch) for batch in expected] == [4, 4, 2] * 2
    orders = [[case for step in steps for case in slots.cases(step)] for steps in (range(3), range(3, 6))]
    assert sorted(orders[0]) == sorted(orders[1]) == [0, 1, 2, 3, 4] and orders[0] != orders[1]
    assert not torch.equal(batches(plain, seed=2)[0][0], expected[0])

    with pytest.warns(UserWarning, match="Items are not cached"):
        cached = rankwise.SharedCacheDataset(cases(5), Compose(copy.deepcopy(steps)), tmp_path, if_deterministic=True)
        later, _ = batches(DataLoader(cached, batch_size=2, shuffle=True, num_workers=1), first=2)
    torch.testing.assert_close(later, expected[2:], atol=0, rtol=0)


def test_the_loaders_own_sampler_and_repeats_count():
    data = Dataset(cases(4), RandGaussianNoised("image", 1.0))
    _, slots = batches(DataLoader(data, batch_size=2, sampler=WeightedRandomSampler([0, 1, 0, 1], 8)))
    assert {case for step in range(8) for case in slots.cases(step)} == {1, 3}
    (first, again, other), _ = batches(ThreadDataLoader(data, batch_size=2, repeats=2), stop=3)
    assert torch.equal(first, again) and not torch.equal(first, other)


def trainer_for(network=None, loader=None, loss=None, **arguments):
    network = network or Net()
    loader = DataLoader(Dataset(cases(4)), batch_size=2) if loader is None else loader
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    return rankwise.Trainer("cpu", 1, loader, network, optimizer, loss or DiceLoss(**DICE), **arguments)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"iteration_update": print}, "a step of its own"),
        ({"loss": nn.CrossEntropyLoss(reduction="sum")}, "reduction=sum"),
        ({"loss": DiceLoss(batch=True)}, "batch=True"),
        ({"loader": [cases(1)]}, "needs a DataLoader"),
        ({"loader": DataLoader(Dataset([]))}, "0 cases"),
        ({"loader": DataLoader(data := Dataset(cases(4)), sampler=DistributedSampler(data, 2, 0))}, "divided among"),
    ],
)
def test_what_cannot_work_is_refused(arguments, cause):
    with pytest.raises(UserError, match=cause):
        trainer_for(**arguments).run()


@pytest.mark.parametrize(("layer", "cause"), [(nn.Dropout2d(), "dropout."), (nn.RReLU(), "dropout or other random")])
def test_random_draws_are_named_in_one_warning(caplog, layer, cause):
    trainer_for(nn.Sequential(nn.Dropout(0), Net(), layer)).run()
    warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert len(warnings) == 1 and f"Results depend on the number of ranks, because of {cause}" in warnings[0]


class OwnSum(Metric):
    def reset(self):
        self.total = 0.0

    def update(self, output):
        self.total += float(output[0].sum())

    def compute(self):
        return self.total


def refusals():
    sized = [{"image": torch.ones(1, side, side), "label": torch.ones(1, side, side)} for side in (4, 6)]
    outside = trainer_for()
    outside.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    engines = {
        "sees only its own rank's cases": trainer_for(key_train_metric={"sum": OwnSum(PAIR)}),
        "different sizes": trainer_for(loader=DataLoader(Dataset(sized), batch_size=2)),
        "different lists of cases": trainer_for(
            loader=DataLoader(Dataset(cases(4 + world.current().rank)), 0, batch_size=2)
        ),
        "parameters outside the network": outside,
    }
    with rankwise.Job().open():
        for cause, engine in engines.items():
            with pytest.raises(UserError, match=cause):
                engine.run()
            print("refused\n", end="", flush=True)  # in one write, since the ranks share the log


def test_what_ranks_would_get_wrong_is_refused():
    assert harness.start_ranks(refusals, ranks=2).succeed().output.count("refused\n") == 8


@pytest.mark.parametrize(
    "layer",
    [nn.Conv3d(32, 32, 3, padding=1), nn.Conv2d(32, 32, 5, padding=2), nn.ConvTranspose3d(32, 32, 3, padding=1)],
)
def test_a_map_narrower_than_the_kernel_gets_fp32s_gradient_in_bf16(layer):
    x = torch.randn(2, 32, *[2] * len(layer.stride), generator=torch.Generator().manual_seed(0))
    (expected,) = torch.autograd.grad(layer(x).sum(), layer.weight)
    guard_narrow_maps(layer)
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
        assert y.dtype == torch.bfloat16 and torch.is_autocast_enabled("cpu")
    torch.testing.assert_close(torch.autograd.grad(y.sum(), layer.weight)[0], expected, atol=0, rtol=0)


def test_the_trainer_guards_a_network_in_bf16():
    network, seen = Net(), []
    network.body[0].register_forward_hook(lambda layer, inputs, _: seen.append(layer.is_in_fp32))
    narrow = [{key: value[:, :2] for key, value in case.items() if key != "shift"} for case in cases(2)]
    trainer_for(network, DataLoader(Dataset(narrow), batch_size=2), job=rankwise.Job(precision="bf16")).run()
    assert seen == [True]

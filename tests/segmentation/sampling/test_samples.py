"""The two random stages: a batch against its samples alone, other people's transforms, soft labels and extra keys."""

import functools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from monai import transforms as monai
from monai.data import MetaTensor

import card
import rankwise
from meta_device import META, Meter
from rankwise import Stages, UserError
from rankwise.segmentation.data.labels import Labels

CPU = torch.device("cpu")
KEYS = ["image", "label"]
REGIONS = Labels.of_brats("brats2021")  # the indices (1, 3), (1, 2, 3) and (3,)


def case(shape=(12, 12, 10), seed=0):
    generator = np.random.default_rng(seed)
    image = generator.normal(size=(2, *shape)).astype(np.float32)
    image[:, :2] = 0
    return {"name": f"case {seed}", "image": image, "label": generator.integers(4, size=(1, *shape), dtype=np.uint8)}


def patches(count, shape=(12, 12, 10)):
    return [Stages([]).cut(case(shape, seed), 0, 0, 1) for seed in range(count)]


def assert_same(actual, expected, tolerance=0):
    assert [sample.pop("name") for sample in actual] == [sample.pop("name") for sample in expected]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def intensities(prob, channel_prob):
    return [
        rankwise.RandBlurd(prob, [0.5, 1], channel_prob),
        rankwise.RandBrightnessd(prob, [0.75, 1.25]),
        rankwise.RandBlobd(prob, [-2, 8]),
        rankwise.RandContrastd(prob, [0.75, 1.25]),
        rankwise.RandLowResolutiond(prob, [0.5, 1], channel_prob, thick_axis=1),
        rankwise.RandGammad(prob, [0.7, 1.5], invert=True),
        rankwise.RandGammad(prob, [0.7, 1.5]),
        rankwise.RandScaled(prob, [-0.1, 0.1]),
        rankwise.RandShiftd(prob, [-0.1, 0.1]),
    ]


CHAINS = {
    "nnunet": [
        rankwise.KeepZerosd([rankwise.RandNoised(0.5, [0, 0.1]), *intensities(0.5, 0.5)], [1]),
        rankwise.LabelsToRegionsd(REGIONS),
    ],
    "all fire": [rankwise.NormalizePatchd(), *intensities(1, 1)],
    "turns": [rankwise.RandQuarterTurnd(0.7), rankwise.RandQuarterTurnd(0.5, [1, 2]), *intensities(1, 1)[:2]],
    "views": [rankwise.RandViewsd([0, 1])],
}


# Batches


@pytest.mark.parametrize("chain", CHAINS)
def test_a_batch_gives_each_slot_what_it_gets_alone(chain):
    stages = Stages([], CHAINS[chain])
    for first in range(0, 60, 5):
        seeds = range(first, first + 5)
        alone = [stages.finish(sample, seed, CPU) for sample, seed in zip(patches(5), seeds, strict=True)]
        assert_same(stages.finish_all(patches(5), seeds, CPU), alone, 0 if chain == "views" else 2e-4)


def metered(transforms, count):
    samples = patches(count)
    with Meter() as meter:
        finished = Stages([], transforms).finish_all(samples, range(count), META)
    assert len(finished) == count and all(sample["image"].is_meta for sample in finished)
    return meter


@pytest.mark.parametrize("chain", CHAINS)
def test_the_device_stage_never_waits(chain):
    for count in (1, 6):
        meter = metered(CHAINS[chain], count)
        assert not meter.waits and not meter.blocking_copies


@pytest.mark.parametrize("chain", CHAINS)
def test_a_larger_batch_takes_no_more_kernels(chain):
    """Both batches are large enough for every choice to be made. Noise is left out: it fills a channel at a time."""
    transforms = (
        [rankwise.KeepZerosd(intensities(0.5, 0.5), [1]), CHAINS[chain][1]] if chain == "nnunet" else CHAINS[chain]
    )
    small, large = (metered(transforms, count) for count in (24, 48))
    assert large.kernels - large.copies == small.kernels - small.copies > 0
    assert large.copies - small.copies == 24 * len(KEYS)


def loader(device, device_transforms=(), workers=0):
    job = SimpleNamespace(device=device, workers=workers, options=SimpleNamespace(seed=0, ranks_per_patch=1))
    dataset = rankwise.SharedCacheDataset([case(seed=seed) for seed in range(5)], enabled=False)
    stages = Stages(spatial().patch, device_transforms)
    plan = rankwise.Plan("dynunet_ddp", ["a", "b"], REGIONS, "RAS", None, "cubic", [], [8, 8, 6], 3, {})
    return rankwise.PatchLoader(job, SimpleNamespace(plan=lambda: plan), dataset, stages)


def test_the_loader_sends_pinned_samples_a_step_ahead():
    expected = [[sample["name"] for sample in samples] for samples in loader(CPU).steps(2, 5)]
    names, copies = [], []
    with Meter() as meter:
        for samples in loader(META).steps(2, 5):
            names.append([sample["name"] for sample in samples])
            copies.append(meter.copies)
            assert not meter.waits and not meter.blocking_copies
            meter.reset()
    assert names == expected
    assert copies == [12, 6, 0]  # an image and a label for each of three slots


@pytest.mark.cuda
@card.needed
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("chain", ["all fire", "turns", "views"])
def test_cuda_gets_the_cpus_samples(chain, workers):
    loaders = loader(torch.empty(0, device=card.DEVICE).device, CHAINS[chain], workers), loader(CPU, CHAINS[chain])
    for actual, expected in zip(*(list(each.steps(2, 12)) for each in loaders), strict=True):
        assert [sample.pop("name") for sample in actual] == [sample.pop("name") for sample in expected]
        torch.testing.assert_close(actual, expected, atol=2e-2, rtol=0, check_device=False)  # TF32 may be on


def test_patches_of_different_shapes_are_refused_but_other_arrays_may_differ():
    with pytest.raises(UserError, match="differ in the shape of 'image'"):
        Stages([]).finish_all([*patches(1), *patches(1, (12, 12, 8))], [0, 1], CPU)
    samples = [{**sample, "points": torch.ones(count, 3)} for count, sample in enumerate(patches(3))]
    assert_same(Stages([]).finish_all(samples, range(3), CPU), samples)


# Other people's random transforms


def added(data, amount):
    return {**data, "image": data["image"] + float(amount)}


def draws_globally(data):
    return added(data, np.random.random() + torch.rand(1) + random.random())


class OwnR(monai.Randomizable, monai.Transform):
    def __call__(self, data):
        return added(data, self.R.random())


class OwnGenerators:
    def __init__(self):
        self.numpy = [np.random.default_rng(), np.random.RandomState()]
        self.python, self.torch = random.Random(), torch.Generator()

    def __call__(self, data):
        return added(data, sum(g.random() for g in [*self.numpy, self.python]) + torch.rand(1, generator=self.torch))


class Wrapper:
    """Passes no seed on."""

    def __init__(self, inner):
        self.parts = {"inner": [inner]}

    def __call__(self, data):
        return self.parts["inner"][0](data)


def in_closure():
    inner = OwnR()
    return lambda data: inner(data)


NESTS = {
    "alone": lambda inner: inner,
    "ours": lambda inner: rankwise.KeepZerosd([rankwise.RandBrightnessd(1, [1, 1]), inner], [0]),
    "choice": lambda inner: rankwise.KeepZerosd([monai.Compose([monai.OneOf([inner])])], [0]),
    "ours in theirs": lambda inner: monai.Compose([rankwise.KeepZerosd([inner], [0])]),
    "wrapper": lambda inner: rankwise.KeepZerosd([Wrapper(monai.Compose([inner]))], [0]),
    "partial": lambda inner: functools.partial(monai.apply_transform, monai.Compose([inner]).__call__),
}
USERS = {
    "global": lambda: draws_globally,
    "own R": OwnR,
    "own generators": OwnGenerators,
    "closure": in_closure,
    "stock": lambda: monai.Lambdad("image", monai.RandGaussianNoise(1)),
}


@pytest.mark.parametrize("user", USERS)
@pytest.mark.parametrize("nest", NESTS)
def test_a_nested_random_transform_gives_the_same_samples_on_any_number_of_ranks(nest, user):
    def rank(slots, batched):
        patch, *device = (NESTS[nest](USERS[user]()) for _ in range(3))
        stages = Stages([patch], device)
        samples = [stages.cut(case(), slot, slot, 4) for slot in slots]
        if batched:
            return stages.finish_all(samples, slots, CPU)
        return [stages.finish(sample, slot, CPU) for sample, slot in zip(samples, slots, strict=True)]

    one = rank([0, 1, 2, 3], batched=False)
    assert len({float(sample["image"].sum()) for sample in one}) == 4
    odd, even = rank([1, 3], batched=True), rank([0, 2], batched=False)
    assert_same([even[0], odd[0], even[1], odd[1]], one)


def test_two_transforms_of_a_slot_draw_different_numbers():
    def noting(key):
        return lambda data: {**data, key: random.random() + np.random.random()}

    samples = Stages([], [noting("a"), noting("b")]).finish_all(patches(2), [0, 1], CPU)
    assert len({float(sample[key]) for sample in samples for key in "ab"}) == 4


# Soft labels and extra keys


def spatial():
    patch = rankwise.RandPatchd([8, 8, 6], 0.5, rotation_prob=0.4, scale_prob=0.4, mirror_axes=[0, 1, 2])
    return Stages([patch, rankwise.RandQuarterTurnd(0.5)], [rankwise.RandQuarterTurnd(0.5)])


def made(stages, source, count=16):
    return stages.finish_all([stages.cut(source, seed, 0, 2) for seed in range(count)], range(count), CPU)


def test_soft_labels_and_extra_arrays_move_with_the_image_through_the_cache(tmp_path):
    hard = case()
    label = hard["label"]
    source = {
        **hard,
        "label": label * np.float32(0.3),
        "weight": MetaTensor(label * np.float32(1.7)),
        "mask": label[0] > 1,
        "stain": np.array([0.25, 0.5]),
        "age": 41.5,
        "geometry": {"spacing": [1.0] * 3},
        "foreground_start_coord": np.zeros(3),
    }
    stored = rankwise.SharedCacheDataset([source], rankwise.Compactd(REGIONS), tmp_path).mapped(0)
    assert not stored["weight"].flags.writeable
    for sample, plain in zip(made(spatial(), stored), made(spatial(), rankwise.Compactd(REGIONS)(hard)), strict=True):
        expected = {
            **plain,
            "label": plain["label"] * 0.3,
            "weight": plain["label"] * 1.7,
            "mask": plain["label"][0] > 1,
            "stain": torch.tensor([0.25, 0.5], dtype=torch.float64),
            "age": torch.tensor(41.5),
        }
        assert_same([sample], [expected])


def test_what_a_transform_softens_or_adds_arrives_whole():
    def soften(data):
        return {**data, "label": data["label"] * 0.3, "weight": np.asarray(data["label"]) + np.float32(0.5)}

    def weigh(data):
        return {**data, "late": data["weight"] * 2}

    stages = spatial()
    stages.patch.insert(1, soften)
    stages.device.insert(0, weigh)
    for sample, plain in zip(made(stages, case()), made(spatial(), case()), strict=True):
        label = plain["label"]
        assert_same([sample], [{**plain, "label": label * 0.3, "weight": label + 0.5, "late": 2 * label + 1.0}])


def test_each_view_gets_its_own_turn_of_an_extra_array():
    samples = [{**sample, "weight": sample["image"][:1] * 3} for sample in patches(4)]
    for sample in Stages([], CHAINS["views"]).finish_all(samples, range(4), CPU):
        assert torch.equal(sample["weight"], sample["label"]["reconstruction"][:, :1] * 3)


def test_foreground_and_regions_of_a_label_with_several_channels():
    hard = case()
    soft = np.moveaxis(np.eye(4, dtype=np.float32)[hard["label"][0]], -1, 0) * 0.8 + 0.05
    masks = rankwise.LabelsToRegionsd(REGIONS)(hard)["label"]
    expected = rankwise.Compactd(REGIONS)(hard)["foreground"]
    shares = masks * 0.8 + 0.05 * torch.tensor([2, 3, 1]).view(3, 1, 1, 1)
    for label in (soft, shares.numpy()):
        compact = rankwise.Compactd(REGIONS)({**hard, "label": label})
        np.testing.assert_equal(compact["foreground"], expected)
        torch.testing.assert_close(rankwise.LabelsToRegionsd(REGIONS)(compact)["label"], shares)
    for label, words in ((soft[:2], "2 channels"), (soft[:1], "not whole numbers")):
        with pytest.raises(UserError, match=words):
            rankwise.LabelsToRegionsd(REGIONS)({"label": label})


@pytest.mark.parametrize("place", ["before compacting", "cached", "patch", "composed"])
def test_ours_take_what_stock_transforms_hand_over(place):
    stock = monai.EnsureTyped(KEYS, dtype=torch.float32)

    def samples(**at):
        source = monai.Compose([*at.get("before compacting", ()), rankwise.Compactd(REGIONS), *at.get("cached", ())])
        device = monai.Compose([*at.get("composed", ()), rankwise.RandQuarterTurnd(0.5), *CHAINS["nnunet"]])
        return made(Stages([*at.get("patch", ()), *spatial().patch], [device]), source(case()), 6)

    for sample, plain in zip(samples(**{place: [stock]}), samples(), strict=True):
        assert type(sample["image"]) is type(sample["label"]) is torch.Tensor
        assert torch.equal(sample["image"], plain["image"])
        assert torch.equal(sample["label"].float(), plain["label"].float())

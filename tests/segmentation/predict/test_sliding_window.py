"""The sliding window against a plain one that holds everything."""

import itertools
import weakref

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from meta_device import META, Meter
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.predict.windows import SlidingWindow, WindowLogits, windows
from rankwise.segmentation.transforms import resample, restore
from rankwise.segmentation.transforms.restore import KeepLargestComponentd, Restored

CLASSES = 4
LABELS = Labels([0, 1, 2, 4], {"a": [1], "b": [2], "c": [4]})
CPU = torch.device("cpu")


def network(batch):
    """Depends on a voxel's place in its window and on the rest of the window, so that a wrong blend shows."""
    ramp = torch.linspace(0, 3, batch[0, 0].numel()).view(batch.shape[2:])
    mean = batch.mean(dim=(1, 2, 3, 4), keepdim=True)
    return torch.cat([torch.sin(batch[:, :1] * (1 + index) + ramp + mean) for index in range(CLASSES)], dim=1)


def plain(image, patch, overlap):
    before = [max(-((size - side) // 2), 0) for size, side in zip(image.shape[1:], patch, strict=True)]
    shape = np.maximum(image.shape[1:], patch)
    inside = (slice(None), *(slice(start, start + size) for start, size in zip(before, image.shape[1:], strict=True)))
    padded, sums, total = (torch.zeros(channels, *shape) for channels in (len(image), CLASSES, 1))
    padded[inside] = image
    offsets = torch.meshgrid(*((torch.arange(side) - (side - 1) / 2) / (side / 8) for side in patch), indexing="ij")
    weight = torch.exp(-0.5 * sum(offset**2 for offset in offsets))
    for corner in itertools.product(
        *(windows(int(size), side, overlap) for size, side in zip(shape, patch, strict=True))
    ):
        box = (slice(None), *(slice(start, start + side) for start, side in zip(corner, patch, strict=True)))
        sums[box] += network(padded[box][None])[0] * weight
        total[box] += weight
    return (sums / total)[inside]


def random_setting(seed):
    random = np.random.default_rng(seed)
    shape = [int(random.integers(3, 70)), *random.integers(3, 30, 2).tolist()]
    image = torch.from_numpy(random.normal(size=(2, *shape))).float()
    return random, image, random.integers(6, 14, 3).tolist(), float(random.choice([0, 0.25, 0.5]))


def restored(logits, shape):
    geometry = {"shape": shape, "box": [[0, size] for size in shape], "thick_axis": None}
    return Restored(LABELS)({"pred": logits, "geometry": {**geometry, "orientation": "RAS", "affine": np.eye(4)}})[
        "pred"
    ]


def test_windows_are_spread_as_in_nnunet():
    assert list(windows(110, 64, 0.5)) == [0, 23, 46]
    assert list(windows(128, 64, 0)) == [0, 64]
    assert list(windows(10, 8, 0.99)) == [0, 1, 2]


@pytest.mark.parametrize("seed", range(12))
def test_logits_are_those_of_the_plain_window(seed):
    random, image, patch, overlap = random_setting(seed)
    inferer = SlidingWindow(patch, CLASSES, overlap, batch_size=int(random.integers(1, 4)))
    torch.testing.assert_close(inferer(image[None], network)[0], plain(image, patch, overlap), atol=1e-5, rtol=0)


@pytest.mark.parametrize("seed", range(12))
def test_columns_slabs_and_resampling_change_no_label(seed, monkeypatch):
    random, image, patch, overlap = random_setting(seed)
    factors = [random.choice([0.05, 0.4, 1, 2.3]), *random.choice([0.5, 1, 1.7], 2)]
    shape = [max(1, round(size * factor)) for size, factor in zip(image.shape[1:], factors, strict=True)]
    whole = F.interpolate(plain(image, patch, overlap)[None], shape, mode="trilinear")[0]
    best, second = whole.topk(2, dim=0).values
    clear = (best - second > 1e-4).numpy()
    monkeypatch.setattr(restore, "SLAB_VALUES", int(random.choice([1, 2**25])))
    logits = SlidingWindow(patch, CLASSES, overlap, stitch_memory_gb=3e-5).lazily(image, network, CPU)
    np.testing.assert_array_equal(restored(logits, shape)[clear], LABELS.to_values(whole.argmax(0).numpy())[clear])
    assert clear.mean() > 0.99


@pytest.fixture
def rings(monkeypatch):
    """The size of each buffer of sums that is made, and how many earlier ones were still held then."""
    made, references, zeros = [], [], torch.zeros

    def noted(shape, **arguments):
        result = zeros(shape, **arguments)
        if result.ndim == 4:
            made.append((result.nbytes, sum(reference() is not None for reference in references)))
            references.append(weakref.ref(result))
        return result

    monkeypatch.setattr(torch, "zeros", noted)
    return made


def test_the_sums_stay_within_their_memory(rings):
    image, budget = torch.ones(1, 80, 48, 48), 2**18
    restored(
        SlidingWindow([8, 24, 24], CLASSES, 0, stitch_memory_gb=budget / 2**30).lazily(image, network, CPU),
        [80, 48, 48],
    )
    assert len(rings) > 1
    assert all(size <= budget and held == 0 for size, held in rings)


def test_a_volume_that_does_not_fit_the_device_is_stitched_on_the_host(rings, monkeypatch, caplog):
    _, image, patch, overlap = random_setting(1)
    logits = SlidingWindow(patch, CLASSES, overlap).lazily(image, network, CPU)
    expected, add, calls = restored(logits, list(image.shape[1:])), WindowLogits._add, itertools.count()

    def run_out(self, *arguments):
        if self is logits and next(calls) == 3:
            raise torch.OutOfMemoryError
        add(self, *arguments)

    monkeypatch.setattr(WindowLogits, "_add", run_out)
    np.testing.assert_array_equal(restored(logits, list(image.shape[1:])), expected)
    assert "stitched on the host" in caplog.text
    assert [held for _, held in rings] == [0, 0, 0]


def test_a_batch_that_does_not_fit_is_halved_before_stitching_moves_to_the_host(caplog):
    image, sizes = torch.randn(1, 20, 20, 20, generator=torch.Generator().manual_seed(0)), []

    def tight(batch):
        sizes.append(len(batch))
        if len(batch) > 2:
            raise torch.OutOfMemoryError
        return network(batch)

    inferer = SlidingWindow([8, 8, 8], CLASSES, batch_size=8)
    expected = restored(plain(image, [8, 8, 8], 0.5), [20] * 3)
    for _ in range(2):
        np.testing.assert_array_equal(restored(inferer.lazily(image, tight, CPU), [20] * 3), expected)
    assert sizes == [8, 4, *[2] * 64]
    assert caplog.messages == ["8 windows at once do not fit on the device. Going on with 2."]


def test_no_window_waits_for_the_device():
    windows_seen, weight = [], torch.ones(CLASSES, 1, 1, 1, 1, device=META)

    def convolve(batch):
        windows_seen.extend(batch)
        return F.conv3d(batch, weight)

    logits = SlidingWindow([8, 8, 8], CLASSES, batch_size=2).lazily(torch.rand(1, 40, 12, 12).half(), convolve, META)
    with Meter() as meter:
        restored(logits, [50, 10, 17])
    assert len(windows_seen) == 36
    assert (meter.blocking_copies.total(), meter.waits.total()) == (0, 1)  # for the finished mask


def test_the_largest_component():
    prediction = np.array([[[1, 1, 4, 0, 1, 0, 4, 4]]], np.uint8)
    assert KeepLargestComponentd(LABELS, ["foreground"])({"pred": prediction})["pred"].tolist() == [
        [[1, 1, 4, *[0] * 5]]
    ]
    assert KeepLargestComponentd(LABELS, ["c"])({"pred": prediction})["pred"].tolist() == [[[1, 1, 0, 0, 1, 0, 4, 4]]]
    with pytest.raises(ValueError, match=r"largest_component names \['d'\]"):
        KeepLargestComponentd(LABELS, ["d"])


@pytest.mark.parametrize("batch", [1, 3])
def test_blank_windows_are_computed_once_for_each_value(batch):
    image, counted = torch.full((2, 40, 24, 5), -1.5), []
    image[:, 24:] = 0.5
    image[1, 21, 13, 2] = 2  # between the voxels that the first look takes

    def counting(windows):
        counted.append(len(windows))
        return network(windows)

    logits = SlidingWindow([8, 8, 8], CLASSES, 0, batch).lazily(image, counting, CPU).whole()
    torch.testing.assert_close(logits, plain(image, [8, 8, 8], 0))
    assert counted == {1: [1, 1, 1], 3: [3, 2, 3]}[batch]


@pytest.mark.parametrize("seed", range(12))
def test_the_cpus_interpolation_of_logits_is_the_plain_one(seed):
    random = np.random.default_rng(seed)
    values = torch.from_numpy(random.normal(size=(3, *random.integers(1, 9, 3)))).float()
    where = [resample.positions(size, random.choice([size, 1, 5, 20])) for size in values.shape[1:]]
    orders = resample.orders(resample.LINEAR, random.choice([0, 1, 2, None]))
    torch.testing.assert_close(resample.logits_at(values, where, orders), resample.at(values, where, orders))

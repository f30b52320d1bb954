"""A label that is stored as the box around its foreground gives what the whole one gives."""

import numpy as np
import pytest
import torch
from monai import transforms as T

from rankwise import SharedCacheDataset
from rankwise.core.cache.codec import Boxed
from rankwise.segmentation.sampling.samples import Stages
from rankwise.segmentation.transforms.patch import RandPatchd

SHAPE = (1, 24, 20, 28)
PLACES = {"inside": np.s_[:, 5:11, 8:12, 3:20], "corner": np.s_[:, -3:, :4, -1:], "empty": np.s_[:0], "full": np.s_[:]}


class Draw(T.Transform):
    def __call__(self, data):
        random, label = np.random.default_rng(0), np.zeros(SHAPE, np.uint8)
        part = label[PLACES[data["name"]]]
        part[...] = random.choice([1, 2, 255], part.shape)
        return {**data, "image": random.random(SHAPE).astype(np.float16), "label": label}


def stored(name, folder):
    dataset = SharedCacheDataset([{"name": name}], [Draw()], folder)
    dataset.prepare()
    return dataset, Draw()({"name": name})


@pytest.mark.parametrize("name", PLACES)
def test_items_come_back_whole(name, tmp_path):
    dataset, plain = stored(name, tmp_path)
    for label in (dataset[0]["label"], dataset.mapped(0, whole=True)["label"]):
        assert type(label) is np.ndarray
        np.testing.assert_array_equal(label, plain["label"], strict=True)


def test_a_small_foreground_takes_little_room(tmp_path):
    small, full = (stored(name, tmp_path)[0] for name in ("inside", "full"))
    assert isinstance(small.mapped(0)["label"], Boxed)
    assert full.stored_bytes - small.stored_bytes > 0.9 * np.prod(SHAPE)


@pytest.mark.parametrize("first", [[], [T.RandFlipd(["image", "label"], 0.5)]], ids=["ours", "after MONAI's"])
@pytest.mark.parametrize("name", PLACES)
def test_patches_are_the_same(name, first, tmp_path):
    dataset, plain = stored(name, tmp_path)
    stages = Stages([*first, RandPatchd([12, 24, 10], rotation_prob=0.3, scale_prob=0.3, mirror_axes=[0, 1, 2])])
    for seed in range(30):
        actual, expected = (stages.cut(case, seed, 0, 1) for case in (dataset.mapped(0), plain))
        assert actual["label"].dtype == torch.uint8
        assert all(torch.equal(actual[key], expected[key]) for key in ("image", "label"))

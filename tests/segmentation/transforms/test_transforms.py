"""Each transform against a plain reference."""

import itertools

import numpy as np
import pytest
import torch
from monai import transforms as monai
from scipy import ndimage

from rankwise.errors import UserError
from rankwise.segmentation.data.labels import IGNORED, Labels
from rankwise.segmentation.sampling.samples import Stages
from rankwise.segmentation.transforms import intensity, resample
from rankwise.segmentation.transforms.patch import RandPatchd, RandQuarterTurnd, cut
from rankwise.segmentation.transforms.preprocess import Compactd, CropToNonzerod, LoadCased, Normalized, Resampled
from rankwise_tools.data import phantoms

CPU = torch.device("cpu")
LABELS = Labels([0, 1, 2], {"organ": [1], "lesion": [2]})
SHAPES = [(20, 9, 31), (7, 25, 5), (13, 14, 11), (1, 14, 3)]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def blobs(shape, classes=4):
    smooth = ndimage.gaussian_filter(noise(classes, *shape), (0, 1.5, 1.5, 1.5))
    return smooth.argmax(0).astype(np.uint8)


def zoom(volume, shape, order):
    factors = np.divide(shape, volume.shape)
    return ndimage.zoom(volume.astype(np.float64), factors, order=order, mode="nearest", grid_mode=True)


def seeded(transform, seed):
    return transform.set_random_state(state=np.random.RandomState(seed))


# Resampling


@pytest.mark.parametrize("order", [resample.NEAREST, resample.LINEAR, resample.CUBIC])
@pytest.mark.parametrize("shape", SHAPES)
def test_resizing_is_scipys_zoom(shape, order):
    volume = noise(13, 15, 11)
    expected = zoom(volume, shape, order).clip(volume.min(), volume.max())
    np.testing.assert_allclose(resample.resize(volume.copy(), shape, [order] * 3), expected, atol=2e-5)


@pytest.mark.parametrize("shape", SHAPES)
def test_labels_go_to_the_strongest_interpolated_mask(shape):
    label = blobs((13, 15, 11)) * 2  # with values that never occur in between
    masks = np.stack([zoom(label == value, shape, 1) for value in range(7)])
    resized = resample.resize_label(label, shape, [resample.LINEAR] * 3)
    np.testing.assert_allclose(np.take_along_axis(masks, resized[None].astype(int), 0)[0], masks.max(0), atol=1e-5)


@pytest.mark.parametrize(
    ("source", "target", "axis"),
    [([1, 1, 4], [1, 1, 1], 2), ([1, 1, 1], [5, 1, 1], 0), ([1, 1, 3], [1, 1, 1], None), ([1, 4, 4], [1, 1, 5], None)],
)
def test_the_thick_axis_is_nnunets(source, target, axis):
    assert resample.thick_axis(source, target) == axis


def test_thick_slices_are_resampled_one_by_one_and_repeated():
    image, label = noise(1, 10, 12, 3), blobs((10, 12, 3))[None]
    result = Resampled([0.5, 0.5, 2.0])({"image": image, "label": label, "geometry": {"spacing": [1.0, 1.0, 4.0]}})
    slices = np.stack([zoom(image[0, ..., z], (20, 24), 3) for z in range(3)], -1).clip(image.min(), image.max())
    np.testing.assert_allclose(result["image"][0], slices.repeat(2, -1), atol=2e-5)
    np.testing.assert_array_equal(result["label"][..., ::2], result["label"][..., 1::2])
    assert result["geometry"]["thick_axis"] == 2


def test_masked_channels_stay_zero_outside_the_body():
    image = np.pad(noise(2, 6, 6, 6), [(0, 0), *[(3, 3)] * 3])
    result = Resampled([0.5] * 3, masked_channels=[0])({"image": image, "geometry": {"spacing": [1.0] * 3}})["image"]
    assert np.count_nonzero(result[0]) == 12**3 < np.count_nonzero(result[1])


def test_an_absurd_spacing_is_refused_before_memory_is_taken():
    with pytest.raises(UserError, match="Check its spacing"):
        Resampled([0.001] * 3)({"image": noise(1, 9, 9, 9), "geometry": {"spacing": [1.0] * 3}})


# Loading, cropping and normalising


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)])
def test_a_case_is_turned_and_cropped_as_monai_does_it(tmp_path, axes):
    image = np.pad(noise(5, 6, 7, 2), [(1, 2), (3, 0), (2, 2), (0, 0)])
    affine = np.diag([-1.0, 2.0, -3.0, 1.0])[:, [*axes, 3]]
    item = {"image": str(tmp_path / "image.nii.gz"), "label": str(tmp_path / "label.nii.gz")}
    phantoms.save(tmp_path / "image.nii.gz", image, affine)
    phantoms.save(tmp_path / "label.nii.gz", blobs(image.shape[:3], 3), affine)
    keys = ["image", "label"]
    steps = [monai.LoadImaged(keys, ensure_channel_first=True), monai.Orientationd(keys, "RAS", labels=None)]
    expected = monai.Compose([*steps, monai.CropForegroundd(keys, "image", lambda x: x != 0)])(item)
    result = LoadCased(2, LABELS, crop=True)(item)
    for other in (result, CropToNonzerod()(LoadCased(2, LABELS)(item)), CropToNonzerod()(result)):
        assert other["geometry"] == result["geometry"]
        for key in keys:
            np.testing.assert_array_equal(other[key], expected[key].numpy())
    assert result["geometry"]["spacing"] == [1, 2, 3]
    with pytest.raises(UserError, match="has 2 channels, but the model takes 1"):
        LoadCased(1)(item)


def standardised(x, mask):
    return np.where(mask, (x - x[mask].mean()) / x[mask].std(), 0)


@pytest.mark.parametrize(
    ("rule", "plain"),
    [
        ({"scheme": "zscore"}, lambda x, body: (x - x.mean()) / x.std()),
        ({"scheme": "masked_zscore"}, standardised),
        ({"scheme": "nonzero_zscore"}, lambda x, body: standardised(x, x != 0)),
        ({"scheme": "ct", "low": 50, "high": 150, "mean": 90, "std": 20}, lambda x, body: (x.clip(50, 150) - 90) / 20),
        ({"scheme": "window", "low": 50, "high": 150}, lambda x, body: (x.clip(50, 150) - 50) / 100),
        ({"scheme": "rescale"}, lambda x, body: (x - x.min()) / np.ptp(x)),
        ({"scheme": "rgb"}, lambda x, body: x / 255),
        ({"scheme": "none"}, lambda x, body: x),
    ],
    ids=lambda value: value["scheme"] if isinstance(value, dict) else "",
)
def test_each_normalisation(rule, plain):
    image = np.pad(100 + 40 * noise(2, 8, 9, 10), [(0, 0), *[(2, 2)] * 3])
    image[:, 5:7, 5:7, 5:7] = image[:, 2:4, 5:7, 5:7] = 0  # a hole, and a dent that is open to the outside
    image[0, 2:10, 2] = 0  # a layer that only the second channel has
    body = ndimage.binary_fill_holes((image != 0).any(0))
    expected = [plain(channel.astype(np.float64), body) for channel in image]
    np.testing.assert_allclose(Normalized([rule] * 2)({"image": image})["image"], expected, atol=1e-5)


@pytest.mark.parametrize("scheme", ["zscore", "masked_zscore", "nonzero_zscore", "rescale"])
@pytest.mark.parametrize("value", [0, 7])
def test_a_constant_image_becomes_zero(scheme, value):
    assert not Normalized([{"scheme": scheme}])({"image": np.full((1, 4, 4, 4), value, np.float32)})["image"].any()


@pytest.mark.parametrize(("offset", "scale"), [(0, 1e6), (1e5, 10), (0, 1e-6), (0, 1e25)])
def test_standardising_is_accurate_at_any_scale(offset, scale):
    image = offset + scale * noise(1, 70, 70, 70)
    expected = standardised(image.astype(np.float64), image != 0)
    np.testing.assert_allclose(
        Normalized([{"scheme": "nonzero_zscore"}])({"image": image})["image"], expected, atol=2e-3
    )


@pytest.mark.parametrize(
    ("offset", "scale", "dtype"),
    [(0, 1, np.float16), (0, 0, np.float16), (0, 1e5, np.float32), (1000, 1, np.float32), (0, 1e-7, np.float32)],
    ids=["normalised", "empty", "overflows", "fine detail on a large value", "underflows"],
)
def test_half_precision_is_used_only_where_it_loses_nothing(offset, scale, dtype):
    image = noise(2, 8, 8, 8)
    image[1] = offset + scale * image[1]
    stored = Compactd()({"image": image})["image"]
    assert stored.dtype == dtype
    assert np.abs(stored[1] - image[1]).max() <= 0.02 * image[1].std()


def test_stored_positions_lie_in_their_class():
    label = np.zeros((1, 40, 40, 40), np.uint8)
    label[0, 2:32, 3:33, 4:34], label[0, 35, 36, 37:39], label[0, 0] = 1, 3, IGNORED
    labels = Labels([0, 1, 2, 3], {"large": [1], "absent": [2], "small": [3]})
    large, small = Compactd(labels)({"image": noise(1, 40, 40, 40), "label": label})["foreground"]
    assert label.ravel()[large].tolist() == [1] * 10_000
    assert small.tolist() == np.flatnonzero(label == 3).tolist()


# Patches


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.uint8])
@pytest.mark.parametrize("start", [(1, 2, 3), (-2, 4, -1), (5, -3, 7), (-9, 0, 0), (0, 0, 12)])
def test_cutting_is_padding_slicing_and_flipping(start, dtype):
    array, size = (100 + 20 * noise(2, 7, 8, 11)).astype(dtype), (4, 5, 6)
    array.flags.writeable = False
    box = np.pad(array, [(0, 0), *[(20, 20)] * 3])[
        (slice(None), *(slice(a + 20, a + 20 + n) for a, n in zip(start, size, strict=True)))
    ]
    for flips in (flips for count in range(4) for flips in itertools.combinations(range(3), count)):
        patch = cut(array, start, size, flips)
        np.testing.assert_array_equal(patch.numpy(), np.flip(box, [axis + 1 for axis in flips]))
        assert patch.is_contiguous() and not np.shares_memory(patch.numpy(), array)


@pytest.mark.parametrize(("batch", "forced"), [(2, 1), (4, 1), (8, 3)])
def test_the_end_of_the_global_batch_is_foreground_with_classes_equally_likely(batch, forced):
    label = np.zeros((1, 40, 40, 40), np.uint8)
    label[0, 0, 39, 20], label[0, 30:33, 5:8, 5:8] = 1, 2
    case = Compactd(LABELS)({"image": noise(1, 40, 40, 40), "label": label})
    stages = Stages([RandPatchd([4, 4, 4], foreground_share=0.33)])
    seen = np.array(
        [[stages.cut(case, seed, slot, batch)["label"].max() for seed in range(60)] for slot in range(batch)]
    )
    assert seen[-forced:].all()
    assert (seen[:-forced] > 0).mean() < 0.1
    assert 0.3 < (seen[-1] == 1).mean() < 0.7


def test_patches_reach_every_place_and_a_small_case_lies_whole_in_its_patch():
    case = {"image": np.arange(1, 6 * 2 + 1, dtype=np.float32).reshape(1, 6, 2, 1)}
    patches = [seeded(RandPatchd([4, 4, 1]), seed)(case)["image"] for seed in range(100)]
    assert len({patch.numpy().tobytes() for patch in patches}) == 3 * 3
    assert {int(patch.count_nonzero()) for patch in patches} == {4 * 2}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("thick_axis", [None, 0, 2])
def test_the_warp_is_scipys_affine_transform(thick_axis, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    case = {"image": noise(2, 20, 14, 25).astype(np.float16), "label": blobs((20, 14, 25))[None]}
    size = np.array([12, 16, 10])
    transform = RandPatchd(size, rotation_prob=1, scale_prob=1, thick_axis=thick_axis, mirror_axes=[0, 1, 2])
    for seed in range(6):
        patch = seeded(transform, seed)(case)
        seeded(transform, seed)
        centre, matrix = transform._start(case) + (size - 1) / 2, transform._matrix()
        flips = [axis for axis in range(3) if transform.R.random() < 0.5]
        plain = {"offset": centre - matrix @ ((size - 1) / 2), "output_shape": tuple(size), "mode": "grid-constant"}
        for ours, source in zip(patch["image"], case["image"].astype(np.float64), strict=True):
            expected = np.flip(ndimage.affine_transform(source, matrix, order=1, **plain), flips)
            np.testing.assert_allclose(ours, expected, atol=1e-4)
        expected = np.flip(ndimage.affine_transform(case["label"][0], matrix, order=0, **plain), flips)
        assert (patch["label"][0].numpy() == expected).mean() > 0.998


def test_image_and_label_stay_aligned():
    label = np.kron(np.random.default_rng(0).integers(1, 4, (1, 4, 4, 4)), np.ones((8, 8, 8))).astype(np.uint8)
    warp = RandPatchd([16, 16, 12], rotation_prob=0.5, scale_prob=0.5, mirror_axes=[0, 1, 2])
    for seed in range(20):
        patch = Stages([warp, RandQuarterTurnd(0.5)]).cut(
            {"image": np.eye(4)[label[0]].T.swapaxes(1, 3), "label": label}, seed, 0, 1
        )
        certain, value = patch["image"].max(0)
        assert torch.equal(value[certain > 0.9].byte(), patch["label"][0][certain > 0.9])
        assert (certain > 0.9).float().mean() > 0.25


@pytest.mark.parametrize("axis", range(3))
def test_with_a_thick_axis_no_two_slices_are_mixed(axis):
    depth = np.indices((40, 40, 40), np.float32)[axis][None] + 1
    transform = RandPatchd([6, 6, 6], rotation_prob=1, scale_prob=1, thick_axis=axis)
    for seed in range(10):
        patch = seeded(transform, seed)({"image": depth, "label": depth.astype(np.uint8)})
        slices = patch["label"][0].movedim(axis, 0).flatten(1)
        assert slices.amax(1).diff().tolist() == [1] * 5
        assert ((slices == 0) | (slices == slices.amax(1, keepdim=True))).all()
        torch.testing.assert_close(patch["image"][0].movedim(axis, 0)[:, 3, 3], slices.amax(1).float())


@pytest.mark.parametrize(("shape", "turns"), [((4, 4, 3), {1, 2, 3}), ((4, 5, 3), {2})])
def test_quarter_turns_keep_the_patchs_shape(shape, turns):
    image = torch.from_numpy(noise(1, *shape))
    turned = {seeded(RandQuarterTurnd(1), seed)({"image": image})["image"].numpy().tobytes() for seed in range(20)}
    assert turned == {np.rot90(image.numpy(), count, (1, 2)).tobytes() for count in turns}


# Intensities


def gamma(x, power):
    changed = ((x - x.min()) / np.ptp(x)) ** power
    return (changed - changed.mean()) / changed.std() * x.std() + x.mean()


@pytest.mark.parametrize(
    ("transform", "plain"),
    [
        (intensity.RandBrightnessd(1, [1.2, 1.2]), lambda x: 1.2 * x),
        (intensity.RandScaled(1, [0.1, 0.1]), lambda x: 1.1 * x),
        (intensity.RandShiftd(1, [0.1, 0.1]), lambda x: x + 0.1),
        (intensity.RandContrastd(1, [1.25, 1.25]), lambda x: ((x - x.mean()) * 1.25 + x.mean()).clip(x.min(), x.max())),
        (intensity.RandBlurd(1, [0.8, 0.8]), lambda x: ndimage.gaussian_filter(x, 0.8, mode="nearest", radius=3)),
        (intensity.RandLowResolutiond(1, [0.6, 0.6], 1), lambda x: zoom(zoom(x, (5, 7, 9), 0), x.shape, 1)),
        (intensity.RandLowResolutiond(1, [0.6, 0.6], 1, 1), lambda x: zoom(zoom(x, (5, 11, 9), 0), x.shape, 1)),
        (intensity.RandGammad(1, [0.7, 0.7]), lambda x: gamma(x, 0.7)),
        (intensity.RandGammad(1, [1.5, 1.5], invert=True), lambda x: -gamma(-x, 1.5)),
        (intensity.NormalizePatchd(), lambda x: standardised(x, x != 0)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_each_intensity_transform(transform, plain):
    image = 0.5 + noise(2, 9, 11, 15)
    image[:, :2] = 0
    expected = [plain(channel) for channel in image.astype(np.float64)]
    np.testing.assert_allclose(transform({"image": torch.from_numpy(image)})["image"], expected, atol=1e-4)


def test_statistics_of_a_full_sized_patch_are_accurate():
    image = 3 + noise(1, 128, 128, 128)
    image[:, :50] = 0
    expected = standardised(image.astype(np.float64), image != 0)
    assert (
        np.abs(intensity.NormalizePatchd()({"image": torch.from_numpy(image)})["image"].numpy() - expected).max() < 1e-3
    )


@pytest.mark.parametrize("value", [0, 2])
@pytest.mark.parametrize("transform", [intensity.RandGammad(1, [0.7, 1.5]), intensity.NormalizePatchd()])
def test_a_constant_patch_stays_constant_and_finite(transform, value):
    image = transform({"image": torch.full((1, 4, 4, 4), float(value))})["image"]
    assert image.isfinite().all() and len(image.unique()) == 1


def test_noise_has_one_deviation_and_differs_between_channels():
    added = seeded(intensity.RandNoised(1, [0.05, 0.1]), 0)({"image": torch.zeros(2, 30, 30, 30)})["image"].flatten(1)
    assert 0.05 < added[0].std() < 0.1
    assert float(added[1].std() / added[0].std()) == pytest.approx(1, abs=0.03)
    assert abs(torch.corrcoef(added)[0, 1]) < 0.03


def test_probabilities_hold_and_factors_fall_evenly_about_one():
    transform = seeded(intensity.RandBrightnessd(0.5, [0.9, 2], channel_prob=0.5), 0)
    factors = torch.stack([transform({"image": torch.ones(2, 1, 1, 1)})["image"].flatten() for _ in range(2000)])
    assert (factors != 1).float().mean() == pytest.approx(0.25, abs=0.03)
    assert (factors != 1).all(1).float().mean() == pytest.approx(0.125, abs=0.03)
    assert (factors < 1).sum() / (factors != 1).sum() == pytest.approx(0.5, abs=0.05)


def test_zeros_are_put_back_in_masked_channels_only():
    image = torch.tensor([0.0, 2.0]).repeat(2, 1, 1, 1)
    result = intensity.KeepZerosd([intensity.RandShiftd(1, [1, 1])], [1])({"image": image})["image"]
    assert result.flatten(1).tolist() == [[1, 3], [0, 3]]


def test_regions_are_masks_that_keep_ignored_voxels():
    label = torch.tensor([0, 1, 2, 3, IGNORED], dtype=torch.uint8).view(1, 1, 1, -1)
    labels = Labels.of_brats("brats2021")
    labels.ignore = 9
    regions = intensity.LabelsToRegionsd(labels)({"label": label})["label"].flatten(1)
    assert regions.tolist() == [[0, 1, 0, 1, IGNORED], [0, 1, 1, 1, IGNORED], [0, 0, 0, 1, IGNORED]]
    assert intensity.LabelsToRegionsd(LABELS)({"label": label})["label"] is label


# Stages


def draws_globally(data):
    return {**data, "image": data["image"] + np.random.random() + torch.rand(1)}


def our_stages():
    patch = RandPatchd([8, 8, 8], rotation_prob=0.5, scale_prob=0.5, mirror_axes=[0, 1, 2])
    return Stages(
        [patch], [intensity.KeepZerosd([intensity.RandNoised(1, [0, 1]), intensity.RandGammad(1, [0.7, 2])], [0])]
    )


def foreign_stages():
    nested = monai.Compose([monai.RandGaussianNoised("image", 1), monai.RandFlipd(["image", "label"], 0.5)])
    crop = monai.RandCropByPosNegLabeld(["image", "label"], "label", 8)
    return Stages(
        [monai.NormalizeIntensityd("image", channel_wise=True), crop, nested, draws_globally],
        [monai.RandShiftIntensityd("image", 1, prob=1), draws_globally],
    )


@pytest.mark.parametrize("make", [our_stages, foreign_stages])
def test_a_sample_depends_on_its_seed_alone_and_leaves_the_case_untouched(make):
    case = {"name": "a", "image": noise(1, 12, 12, 12), "label": blobs((12, 12, 12))[None]}
    for key in ("image", "label"):
        case[key].flags.writeable = False

    def samples(stages, seeds):
        made = {seed: stages.finish(stages.cut(case, seed, 0, 1), seed, CPU) for seed in seeds}
        return {seed: [sample["image"], sample["label"]] for seed, sample in made.items()}

    forwards, backwards = samples(make(), range(6)), samples(make(), reversed(range(6)))
    torch.testing.assert_close(forwards, backwards, rtol=0, atol=0)
    assert len({float(image.sum()) for image, _ in forwards.values()}) == 6
    assert {(type(image), image.dtype, label.dtype) for image, label in forwards.values()} == {
        (torch.Tensor, torch.float32, torch.uint8)
    }
    np.testing.assert_array_equal(case["image"], noise(1, 12, 12, 12))


def test_a_transform_that_makes_several_samples_is_refused():
    stages = Stages([monai.RandSpatialCropSamplesd("image", 4, num_samples=2)])
    with pytest.raises(UserError, match="num_samples"):
        stages.cut({"image": noise(1, 8, 8, 8)}, 0, 0, 1)


def test_a_users_transform_may_come_before_the_crop():
    case = {"image": noise(1, 12, 12, 12).astype(np.float16), "label": blobs((12, 12, 12))[None]}
    crop = RandPatchd([8, 8, 8], mirror_axes=[0, 1, 2])
    plain, doubled = (
        Stages([*first, crop]).cut(case, 0, 0, 1) for first in ([], [monai.Lambdad("image", lambda x: 2 * x)])
    )
    assert torch.equal(doubled["image"], 2 * plain["image"].float())
    assert torch.equal(doubled["label"], plain["label"])


def test_a_blob_has_its_height_and_radii_and_leaves_the_rest():
    inside = []
    for seed in range(20):
        transform = seeded(intensity.RandBlobd(1, [5, 5], radii=[0.1, 0.1]), seed)
        added = transform({"image": torch.ones(1, 40, 60, 80)})["image"][0] - 1
        assert added.max() == pytest.approx(5, abs=0.05) and (added.abs() < 1e-3).float().mean() > 0.95
        inside.append([int((added > 5 / np.e).any(others).sum()) for others in ((1, 2), (0, 2), (0, 1))])
    assert np.median(inside, axis=0).tolist() == [8, 12, 16]

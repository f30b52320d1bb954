"""An edit to `preprocessing` takes effect in training and in prediction alike, or is refused."""

import functools
import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
import torch
from monai import transforms as T
from monai.bundle import ConfigParser
from monai.data import MetaTensor
from scipy import ndimage

import harness
import rankwise
from rankwise import Plan, Preprocessing, UserError
from rankwise.errors import user_error_in
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.plan import chain
from rankwise.segmentation.plan.build import build_transform
from rankwise.segmentation.report import slices
from rankwise.segmentation.sampling import loaders
from rankwise_tools import catalogue
from rankwise_tools.data.phantoms import save
from rankwise_tools.sharing.pack import pack
from segmentation.transforms.test_geometry import LABELS, random_case

BOTH, MODES = ["image", "label"], ["bilinear", "nearest"]
NEGATE = {"_target_": "Lambdad", "keys": "image", "func": "$lambda x: -x"}
PAD = {"_target_": "BorderPadd", "keys": BOTH, "spatial_border": [1, 4, 0, 2, 3, 0]}
PLAN = Plan("dynunet_ddp", ["MR"], LABELS, "RAS", None, "linear", [{"scheme": "zscore"}], [8] * 3, 2, {"_target_": "N"})


def stock(plan=PLAN):
    return [build_transform(spec, plan) for spec in chain.stock(plan.bundle)]


def with_steps(steps, at=4, plan=PLAN):
    own = stock(plan)
    return Preprocessing([*own[:at], *steps, *own[at:]], plan)


def shipped(bundle="dynunet_ddp", task="train"):
    return json.loads((catalogue.find(str(bundle)) / f"configs/{task}.json").read_text())


DEFAULTS = rankwise.read_options(output_dir=".", bundle_root=".")


def describe(component):
    return rankwise.BundleJob(DEFAULTS, "train").describe(component)


def configured(added, plan=PLAN, task="train", **more):
    """The bundle's `preprocessing` with steps added, and the chain that training would record for it."""
    config = shipped(task=task)["preprocessing"]
    config["transforms"] += added
    ids = {"active_plan": "$plan", "preprocessing": config, "record": "$@preprocessing.recorded(describe)", **more}
    built = ConfigParser(ids, globals={"plan": plan, "torch": torch, "describe": describe})
    return built.get_parsed_content("preprocessing"), json.loads(json.dumps(built.get_parsed_content("record")))


def refusal(call):
    with pytest.raises((UserError, RuntimeError)) as caught:
        call()
    assert user_error_in(caught.value), caught.value
    return str(user_error_in(caught.value))


@pytest.fixture
def case(tmp_path):
    """An oblique scan with unequal spacings, stored in another orientation than the plan's."""
    image, label, affine = random_case(np.random.default_rng(3))
    save(tmp_path / "image.nii", image, affine)
    save(tmp_path / "label.nii", label, affine)
    return {"name": "case", "image": [str(tmp_path / "image.nii")], "label": str(tmp_path / "label.nii")}


def truth(case):
    return np.asarray(nib.load(case["label"]).dataobj)


def perfect(item):
    return {**item, "pred": torch.from_numpy(np.stack([item["label"][0] == index for index in range(3)])).float()}


def restored(item):
    return rankwise.Restored(LABELS)(perfect(item))["pred"]


# The plan records the chain.


def test_each_shipped_bundle_is_known():
    assert tuple(catalogue.shipped()) == chain.BUNDLES and chain.stock("../bundles/dynunet_ddp") is None


@pytest.mark.parametrize(
    ("added", "factor", "warning"),
    [([], -1, ""), ([NEGATE], -1, ""), ([{**NEGATE, "func": "$lambda x: 2 * x"}], 2, "gives Lambdad other arguments")],
)
def test_inference_reads_the_plan_and_takes_trainings_overlay(added, factor, warning, case, caplog):
    recorded = configured([NEGATE])[1]
    plan = replace(PLAN, chain=[*recorded[:2], {**recorded[2], "spacing": [2, 2, 2]}, *recorded[3:]])
    found = configured(added, plan, "inference")[0](case)["image"]
    np.testing.assert_array_equal(found, factor * Preprocessing.of(replace(PLAN, spacing=[2, 2, 2]))(case)["image"])
    assert warning in caplog.text and bool(warning) == bool(caplog.records)


def test_inference_takes_edits_of_single_steps(caplog):
    config = ConfigParser(
        {"active_plan": "$plan", "it": shipped(task="inference")["preprocessing"]}, globals={"plan": PLAN}
    )
    config["it#transforms#0#crop"] = False
    config["it#transforms#1#_disabled_"], config["it#transforms#2#spacing"] = True, [2, 2, 2]
    load, resample, compact = config.get_parsed_content("it").steps
    assert (load.crop, resample.spacing, compact.values) == (False, [2, 2, 2], 3) and "takes effect" in caplog.text


@pytest.mark.parametrize(
    ("text", "switch", "expected"),
    [
        ("'blank' if @options.quick_plan else True", True, "blank"),
        ("'blank' if @options.quick_plan else True", False, True),
        ("'blank' if @options.quick_plan else True", "auto", None),
        ("1 if other() else 2 if @options.quick_plan else 3", False, None),
        ("1, 2 if @options.quick_plan else 3", False, None),
    ],
)
def test_a_choice_between_literals_by_a_switch_is_read_without_running_it(text, switch, expected):
    config = {"quick_plan": switch, "preprocessing": {"_target_": "Step", "crop": f"${text}"}}
    assert chain.of_config(config)[0]["crop"] == (expected or {"_opaque_": text})


def test_the_plan_alone_repeats_added_transforms(case, tmp_path, caplog):
    shift = {"_target_": "ShiftIntensityd", "keys": "image", "offset": "$2 * @amount", "_desc_": "any"}
    off = {"_target_": "ScaleIntensityd", "keys": "image", "_disabled_": "$@amount > 0"}
    trained, recorded = configured([{"_target_": "Compose", "transforms": [NEGATE, off, shift]}], amount=1.5)
    replace(PLAN, chain=recorded).save(tmp_path / "plan.json")
    plan = Plan.load(tmp_path / "plan.json")
    expected = 3 - Preprocessing.of(PLAN)(case)["image"]
    again = configured([NEGATE, shift], plan, amount=1.5)[0]
    for repeated in (trained, Preprocessing.of(plan), Preprocessing(T.Compose(stock(plan)), plan), again):
        np.testing.assert_array_equal(repeated(case)["image"], expected)
    assert not caplog.records
    assert plan.preprocessing != PLAN.preprocessing == replace(PLAN, chain=chain.stock(PLAN.bundle)).preprocessing


def test_a_number_type_is_recorded(case):
    recorded = configured([{"_target_": "CastToTyped", "keys": "image", "dtype": "$torch.int16"}])[1]
    found = Preprocessing.of(replace(PLAN, chain=recorded))(case)["image"]
    np.testing.assert_array_equal(found, np.trunc(Preprocessing.of(PLAN)(case)["image"]))


def test_a_recorded_chain_follows_an_edit_of_the_plan(case):
    edited = replace(PLAN, spacing=[2, 2, 2])
    found = Preprocessing.of(replace(edited, chain=configured([NEGATE])[1]))(case)["image"]
    np.testing.assert_array_equal(found, -Preprocessing.of(edited)(case)["image"])


@pytest.mark.parametrize(
    ("added", "factor", "named"),
    [
        ([{**NEGATE, "func": "$lambda x: 2 * x"}], 2, "gives Lambdad other arguments"),
        (
            [NEGATE, {"_target_": "ScaleIntensityd", "keys": "image", "minv": None, "maxv": None, "factor": 1}],
            -2,
            "adds",
        ),
        ([{"_target_": "Identityd", "keys": "image"}], 1, "adds Identityd and lacks Lambdad"),
    ],
)
def test_an_edit_for_prediction_takes_effect_with_a_warning(case, caplog, added, factor, named):
    edited, _ = configured(added, replace(PLAN, chain=configured([NEGATE])[1]))
    np.testing.assert_array_equal(edited(case)["image"], factor * Preprocessing.of(PLAN)(case)["image"])
    assert named in caplog.text


def test_what_a_plan_cannot_hold_must_come_from_the_config(case, caplog):
    clip = {**NEGATE, "func": "$lambda x: x.clip(0, 1)"}
    plan = replace(PLAN, chain=configured([NEGATE, clip])[1])
    assert "cannot hold `lambda x: x.clip(0, 1)`" in caplog.text
    for attempt in (lambda: Preprocessing.of(plan), lambda: configured([], plan), lambda: configured([NEGATE], plan)):
        assert "same preprocessing as in training" in refusal(attempt)
    assert "same preprocessing as in training" in refusal(lambda: configured([], plan, "inference"))
    caplog.clear()
    for task in ("train", "inference"):
        supplied = configured([NEGATE, clip], plan, task)[0]
        np.testing.assert_array_equal(supplied(case)["image"], (-Preprocessing.of(PLAN)(case)["image"]).clip(0, 1))
    assert "takes effect" not in caplog.text


@pytest.mark.parametrize(
    "step",
    [
        {"_target_": "builtins.print"},
        {"_target_": "torch.nn.ReLU"},
        {"_target_": "LoadImaged", "keys": "image", "reader": "builtins.print"},
        {**NEGATE, "func": {"_target_": "functools.partial"}},
        {**NEGATE, "func": {"_plan_": "save"}},
        {**NEGATE, "func": {"_plan_": "__dict__"}},
        *(
            {**NEGATE, "func": {"_lambda_": text}}
            for text in ("lambda x: x.T", "lambda x: abs(x)", "lambda x: y", "lambda x=print(): x", "print()", "(")
        ),
    ],
)
def test_a_plan_builds_only_transforms_and_evaluates_nothing(step, capsys):
    with pytest.raises(UserError, match="cannot repeat"):
        Preprocessing.of(replace(PLAN, chain=[*chain.stock(PLAN.bundle), step]))
    assert not capsys.readouterr().out


def format_1(root, folder="models", bundle="dynunet_ddp"):
    content = replace(PLAN, bundle=bundle).to_json() | {"format_version": 1}
    del content["chain"]
    (root / folder).mkdir(parents=True)
    (root / folder / "plan.json").write_text(json.dumps(content))
    return root / folder / "plan.json"


@pytest.mark.parametrize("bundle", catalogue.shipped())
def test_a_plan_of_format_1_gets_its_bundles_chain(bundle, tmp_path):
    assert Plan.load(format_1(tmp_path, bundle=bundle)).chain == chain.of_config(shipped(bundle))


@pytest.mark.parametrize(
    ("file", "folder", "factor"),
    [
        ("run.json", "models", -2),
        ("eval/run.json", "models", -2),
        ("configs/inference.json", "models", -2),
        ("configs/inference.json", "models/fold_1", -2),
        ("run.json", "models/before_20240101_000000", 1),
    ],
)
def test_a_plan_of_format_1_gets_the_chain_that_its_run_used(file, folder, factor, case, tmp_path):
    double = {"_target_": "ScaleIntensityd", "keys": "image", "minv": "$None", "maxv": None, "factor": "@own::factor"}
    never_ran = [{"_target_": "RandFlipd", "keys": BOTH}, NEGATE]
    steps = [*shipped()["preprocessing"]["transforms"], NEGATE, double, {**NEGATE, "_disabled_": True}, *never_ran]
    config = {"preprocessing": {"_target_": "Compose", "transforms": steps}, "own": {"factor": 1}}
    path = format_1(tmp_path, folder)
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text(json.dumps({"config": config} if file.endswith("run.json") else config))
    found = Preprocessing.of(Plan.load(path))(case)["image"]
    np.testing.assert_array_equal(found, factor * Preprocessing.of(PLAN)(case)["image"])


# Random steps and plain functions.


@pytest.mark.parametrize("step", [T.RandFlipd(BOTH), T.OneOf([T.Flipd(BOTH)]), T.Compose([lambda data: data])])
def test_a_random_step_is_refused_where_prediction_would_repeat_it(step):
    dataset = rankwise.SharedCacheDataset([], T.Compose([*stock(), step]))
    with pytest.raises(UserError, match="extra_transforms or train#preprocessing"):
        rankwise.CaseLoader(None, PLAN, dataset)


@pytest.mark.parametrize("cache", ["shared", "off", "unstorable"])
@pytest.mark.filterwarnings("ignore:Items are not cached")
def test_in_training_all_that_follows_a_random_step_runs(case, cache, tmp_path):
    def jitter(data):
        return {**data, "image": data["image"] + np.random.randint(1000)}

    load, *rest = stock()
    flip = T.RandFlipd(BOTH, 0.5, 0)
    steps = [load, *[T.Lambdad("name", lambda _: object())] * (cache == "unstorable"), flip, *rest, jitter]
    plain = rankwise.SharedCacheDataset([case], T.Compose(steps), tmp_path, enabled=cache != "off")
    dataset = rankwise.PatchLoader(
        SimpleNamespace(options=DEFAULTS), SimpleNamespace(plan=lambda: PLAN), plain, None
    ).dataset
    expected, seen = Preprocessing.of(PLAN)(case), set()
    for seed in range(8):
        item = loaders.drawn(dataset, 0, seed)
        is_flipped, shift = not np.array_equal(item["label"], expected["label"]), round(item["image"].mean())
        turn = np.s_[:, :: -1 if is_flipped else 1]
        np.testing.assert_allclose(item["image"] - shift, expected["image"][turn], atol=5e-3)
        np.testing.assert_array_equal(item["label"], expected["label"][turn])
        np.testing.assert_array_equal(loaders.drawn(dataset, 0, seed)["image"], item["image"])
        seen.add((is_flipped, shift))
    assert len(seen) == 8 and {is_flipped for is_flipped, _ in seen} == {True, False}
    assert dataset.enabled == (cache == "shared")


def test_training_may_warp_and_crop_by_the_label(case):
    crop = T.RandCropByPosNegLabeld(BOTH, "label", [8, 8, 8], neg=0)
    item = with_steps([T.RandRotated(BOTH, 0.4, prob=1, mode=MODES), crop])(case)
    assert item["image"].shape == (1, 8, 8, 8) and item["label"].dtype == np.uint8 and item["label"][0, 4, 4, 4]
    assert all(item["label"].flat[places].all() for places in item["foreground"])


def test_a_fixed_step_that_only_training_has_is_named(caplog):
    assert with_steps([]).recorded(None, with_steps([T.RandFlipd(BOTH)], 2)) == chain.stock(PLAN.bundle)
    assert not caplog.records
    assert with_steps([]).recorded(None, with_steps([T.RandFlipd(BOTH), T.Flipd(BOTH)])) == chain.stock(PLAN.bundle)
    assert "train#preprocessing adds Flipd" in caplog.text


@pytest.mark.parametrize("task", ["own reader", "other spacing"])
def test_training_must_have_what_prediction_does_to_an_image(task):
    training = [T.LoadImaged(BOTH)] if task == "own reader" else stock(replace(PLAN, spacing=[2, 2, 2]))
    assert "as training does not" in refusal(lambda: with_steps([]).recorded(None, Preprocessing(training, PLAN)))


# Spatial steps.

EXACT = {
    "border": [T.BorderPadd(BOTH, PAD["spatial_border"])],
    "pad": [T.SpatialPadd(BOTH, [40, 37, 33], method="end"), T.DivisiblePadd(BOTH, 16)],
    "orientation": [T.Orientationd(BOTH, "SLP", labels=None)],
    "flip": [T.Flipd(BOTH, [0, 2])],
    "turn": [T.Rotate90d(BOTH, 1, (0, 2)), T.Rotate90d(BOTH, 3, (1, 2))],
    "foreground": [T.BorderPadd(BOTH, 3), T.CropForegroundd(BOTH, "image", select_fn=lambda x: x != 0, margin=1)],
    "our crop": [T.Flipd(BOTH, 1), T.BorderPadd(BOTH, [2, 0, 5, 1, 0, 3]), rankwise.CropToNonzerod()],
    "fit": [T.ResizeWithPadOrCropd(BOTH, [81, 80, 79]), T.CenterSpatialCropd(BOTH, [74, 75, 72])],
    "shift": [T.BorderPadd(BOTH, 4), T.Affined(BOTH, translate_params=[2, -3, 1], mode=MODES, padding_mode="zeros")],
    "lazy": [T.Compose([T.Flipd(BOTH, 0, lazy=True), T.BorderPadd(BOTH, [1, 0, 0, 0, 2, 0], lazy=True)], lazy=True)],
}
RESAMPLED = {
    "spacing": [T.Spacingd(BOTH, [0.4, 0.5, 0.45], mode=MODES)],
    "resize": [T.Resized(BOTH, [61, 57, 70], mode=["trilinear", "nearest-exact"])],
    "zoom": [T.BorderPadd(BOTH, 14), T.Zoomd(BOTH, 2, mode=["trilinear", "nearest-exact"])],
    "scale": [T.BorderPadd(BOTH, 30), T.Affined(BOTH, scale_params=[0.4, 0.45, 0.35], mode=MODES)],
    "ours twice": [rankwise.Resampled([0.6] * 3), rankwise.CropToNonzerod(), rankwise.Resampled([0.4, 0.5, 0.3])],
    "mixed": [*EXACT["turn"], *EXACT["border"], T.Spacingd(BOTH, 0.4, mode=MODES), *EXACT["flip"]],
}


@pytest.mark.filterwarnings("ignore:.*swaps axes")
@pytest.mark.parametrize("at", [1, 3, 4])
@pytest.mark.parametrize("name", [*EXACT, *RESAMPLED])
def test_a_spatial_step_is_undone(name, at, case):
    for spacing in (None, [0.5, 0.4, 0.6]) if name in EXACT else [None]:
        steps = with_steps({**EXACT, **RESAMPLED}[name], at, replace(PLAN, spacing=spacing))
        item = steps(case)
        assert type(item["image"]) is np.ndarray and item["label"].dtype == np.uint8
        assert (restored(item) != truth(case)).sum() <= (0 if name in EXACT and not spacing else 5)
        for index, places in enumerate(item["foreground"], start=1):
            assert (item["label"].flat[places] == index).all()
    unlabelled = {"image": case["image"]}
    for step in steps.transforms:  # as MONAI Label does
        unlabelled = step(unlabelled)
    np.testing.assert_array_equal(unlabelled["image"], item["image"])
    assert unlabelled["geometry"] == item["geometry"]


def test_spatial_steps_see_the_true_grid(case):
    image, _, affine = random_case(np.random.default_rng(3))
    steps = [T.Orientationd("image", "PIR", labels=None), T.Spacingd("image", [1.1, 0.9, 1.3])]
    expected = T.Compose(steps)({"image": MetaTensor(image[None], affine=affine)})["image"]
    with pytest.warns(UserWarning, match="swaps axes"):
        found = Preprocessing([rankwise.LoadCased(1), *steps], PLAN)({"image": case["image"]})["image"]
    np.testing.assert_allclose(found, expected, atol=0.01)


@pytest.mark.filterwarnings("ignore:.*swaps axes")
def test_a_turned_and_padded_case_is_restored_from_streamed_windows(case):
    item = with_steps([T.BorderPadd(BOTH, [21, 2, 0, 9, 3, 3]), *EXACT["turn"], T.Flipd(BOTH, 0)])(case)
    inferer = rankwise.SlidingWindow([8, 8, 8], 3, stitch_memory_gb=1e-4)
    logits = inferer.lazily(perfect(item)["pred"], lambda windows: windows, torch.device("cpu"))
    assert logits.columns() != (1, 1)
    np.testing.assert_array_equal(rankwise.Restored(LABELS)({**item, "pred": logits})["pred"], truth(case))


def test_what_was_cropped_away_is_background(tmp_path):
    save(tmp_path / "image.nii", np.random.default_rng(0).uniform(1, 2, (10, 12, 14)).astype(np.float32), np.eye(4))
    steps = [T.SpatialCropd("image", roi_start=[2, 0, 5], roi_end=[7, 9, 14]), T.BorderPadd("image", 4)]
    item = with_steps(steps)({"image": str(tmp_path / "image.nii")})
    item["pred"] = torch.tensor([0.0, 1, 2]).view(3, 1, 1, 1).expand(3, *item["image"].shape[1:])
    kept = np.zeros((10, 12, 14), bool)
    kept[2:7, :9, 5:] = True
    np.testing.assert_array_equal(rankwise.Restored(LABELS)(item)["pred"], 420 * kept)
    scores = item["pred"][:, 0, 0, 0]
    for labels, inside, outside in (
        (LABELS, scores.softmax(0), [1, 0, 0]),
        (Labels.of_brats("brats2021"), scores.sigmoid(), 0),
    ):
        found = rankwise.Restored(labels).probabilities(item)
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, np.where(kept[..., None], inside, outside), atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*swaps axes")
def test_report_slices_stay_aligned(case):
    def cut(steps):
        item = with_steps(steps)(case)
        views = slices.Views({**item, "pred": truth(case), "truth": LABELS.to_indices(truth(case))}, LABELS)
        return views.most_labelled()

    plain, moved = cut([]), cut([*EXACT["turn"], *EXACT["border"], *EXACT["flip"]])
    np.testing.assert_array_equal(moved.image, plain.image)
    np.testing.assert_array_equal(moved.truth, plain.truth)


@pytest.mark.parametrize(
    ("step", "named"),
    [
        (T.Rotated(BOTH, [0.3, 0, 0], mode=MODES), "Rotated in preprocessing moves voxels in a way that cannot"),
        (T.Affined(BOTH, shear_params=[0.2] + [0] * 5, mode=MODES), "Affined in preprocessing moves"),
        (T.GridDistortiond(BOTH, 2, [[1, 1.2, 1]] * 3), "GridDistortiond in preprocessing moves"),
        (T.Transposed(BOTH, [0, 2, 1, 3]), "Transposed in preprocessing moves"),
        (T.Flipd("image", 0), "must move image and label together"),
        (T.BorderPadd("label", 1), "must move image and label together"),
        (T.Spacingd(BOTH, 0.7), "mode for the label to nearest"),
        (T.CropForegroundd(BOTH, "label"), "prediction has no label"),
        (T.MaskIntensityd("image", mask_key="label"), "prediction has no label"),
        (T.CropForegroundd(BOTH, "image", select_fn=lambda x: x > 1e4), "leaves nothing of case"),
    ],
)
def test_a_step_that_would_give_wrong_masks_is_refused(step, named, case):
    assert named in refusal(lambda: with_steps([step])(case))


class Mirror(T.Transform):
    def __call__(self, data):
        return {**data, **{key: data[key][:, :, ::-1] for key in BOTH}}


class QuietFlipd(T.Flipd):
    def __call__(self, data, lazy=None):
        return {**data, **{key: data[key].flip(1) for key in BOTH}}


def of_known_shape(array):
    return np.flip(array, 3).copy() if array.shape[1] != 48 else array[100]


def canonical(array):
    """Flips the cases whose brighter half is their second."""
    halves = array[:, : array.shape[1] // 2], array[:, -(array.shape[1] // 2) :]
    return array[:, ::-1].copy() if halves[0].max() < halves[1].max() or array.shape[1] != 48 else array


MOVING = {
    "flip": T.Lambdad(BOTH, lambda x: np.flip(x, 1).copy()),
    "flip of all axes": T.Lambdad(BOTH, lambda x: x[:, ::-1, ::-1, ::-1].copy()),
    "flip of the image": T.Lambdad("image", lambda x: torch.as_tensor(x).flip(3)),
    "flip of the label": T.Lambdad("label", lambda x: np.flip(x, 2).copy()),
    "flip in place": T.Lambdad("image", lambda x: np.copyto(x, x[:, ::-1].copy()) or x),
    "flip and blur": T.Lambdad("image", lambda x: ndimage.gaussian_filter(-x[:, ::-1].astype(float), (0, 1, 1, 1))),
    "MONAI's flip": T.Lambdad(BOTH, T.Flip(0)),
    "flip of some cases": T.Lambdad("image", canonical),
    "flip for one shape": T.Lambdad("image", of_known_shape),
    "own class": Mirror(),
    "untracked subclass": QuietFlipd(BOTH),
    "roll": T.Lambdad(BOTH, lambda x: np.roll(x, 1, 2)),
    "crop": T.Lambdad(BOTH, lambda x: x[:, 2:]),
    "transpose": T.Lambdad(BOTH, lambda x: x.transpose(0, 2, 1, 3)),
    "turn": T.Lambdad("image", lambda x: ndimage.rotate(x.astype(float), 5, (1, 2), reshape=False, order=1)),
    "patches": T.GridPatchd(BOTH, [4, 4, 4]),
}
STAYING = {
    "blur": T.GaussianSmoothd("image", 3),
    "sharpen": T.GaussianSharpend("image"),
    "median": T.MedianSmoothd("image", 1),
    "edges": T.SobelGradientsd("image"),
    "histogram": T.HistogramNormalized("image"),
    "non-zero": T.NormalizeIntensityd("image", 3.0, 2.0, nonzero=True),
    "ringing": T.Lambdad("image", lambda x: T.GibbsNoise(0.6)(x.astype(np.float32))),
    "square": T.Lambdad("image", lambda x: x**2),
    "band": T.Lambdad("image", lambda x: x * (abs(x) < 1)),
    "ramp": T.Lambdad("image", lambda x: x * np.linspace(0.2, 2, x.shape[-1])),
    "border": T.Lambdad("image", lambda x: x * (np.arange(x.shape[1]) > x.shape[1] // 4)[:, None, None]),
    "by slice": T.Lambdad("image", lambda x: x - x.mean(axis=(1, 2), keepdims=True)),
    "even filter": T.Lambdad("image", lambda x: ndimage.uniform_filter(x.astype(float), (1, 2, 2, 2))),
    "channels": T.Lambdad("image", lambda x: np.concatenate([x, x > 0, 0 * x])),
    "grown label": T.Lambdad("label", lambda x: ndimage.grey_dilation(x, (1, 3, 3, 3))),
}


@pytest.mark.parametrize("name", MOVING)
def test_a_step_that_moves_voxels_unrecorded_is_refused(name, case):
    assert "moves voxels in a way that cannot be undone" in refusal(lambda: with_steps([MOVING[name]])(case))


@pytest.mark.filterwarnings("ignore:.*changes labels")
@pytest.mark.parametrize("name", STAYING)
def test_a_step_that_only_changes_values_takes_effect(name, case):
    plain, found = with_steps([])(case), with_steps([STAYING[name]])(case)
    expected = STAYING[name]({key: plain[key].copy() for key in BOTH})
    for key in BOTH:
        np.testing.assert_allclose(found[key], np.asarray(expected[key]), atol=1e-5)


def test_own_steps_get_numpy_and_run_once_unless_they_may_move_voxels(case):
    seen = []
    with_steps([T.Flipd(BOTH, 0), T.Lambdad("image", lambda x: seen.append(type(x)) or -x.clip(0, 1))])(case)
    assert seen == [np.ndarray]


def test_other_arrays_move_with_the_image(case):
    weigh = [T.CopyItemsd("label", names="weight"), T.Lambdad("weight", lambda label: 1.0 + (label > 0))]
    item = with_steps([*weigh, T.Flipd([*BOTH, "weight"])], 1, replace(PLAN, spacing=[0.5] * 3))(case)
    assert ((item["weight"] > 1.5) == (item["label"] > 0)).mean() > 0.99
    assert "and weight together" in refusal(lambda: with_steps([*weigh, T.Flipd(BOTH)])(case))


def test_a_generator_that_a_step_hides_is_reseeded(case, tmp_path):
    def drawn(*seeds):
        noise = T.RandGaussianNoised("image", 1)
        step = functools.partial(lambda inner, data: inner(data), noise)
        dataset = rankwise.SharedCacheDataset([case], with_steps([step]), tmp_path)
        return [loaders.drawn(dataset, 0, seed)["image"] for seed in seeds]

    first, second = drawn(1, 2)
    np.testing.assert_array_equal(drawn(2)[0], second)
    assert not np.array_equal(first, second)


def test_a_stock_chain_is_left_as_it_is(tmp_path):
    dataset = rankwise.SharedCacheDataset([], T.Compose(stock()), tmp_path)
    assert rankwise.CaseLoader(None, PLAN, dataset).dataset is dataset
    edited = with_steps(EXACT["flip"])
    recipes = [
        rankwise.SharedCacheDataset([], steps, tmp_path).recipe for steps in (edited, Preprocessing(edited, PLAN))
    ]
    assert recipes[0] == recipes[1] != dataset.recipe


def test_restoring_on_a_device_waits_once(case, monkeypatch):
    from meta_device import META, Meter

    monkeypatch.setattr("rankwise.segmentation.transforms.restore.SLAB_VALUES", 10_000)
    item = perfect(with_steps([], plan=replace(PLAN, spacing=[0.7] * 3))(case))
    item["pred"] = item["pred"].to(META)
    with Meter() as meter:
        rankwise.Restored(LABELS)(item)
    assert meter.waits.total() + meter.blocking_copies.total() == 1


# Whole commands.


def masks(folder):
    return {path.name: np.asarray(nib.load(path).dataobj) for path in sorted(folder.glob("*.nii.gz"))}


@pytest.fixture(scope="module")
def edited_run(dataset, tmp_path_factory):
    """Trained with a plain `Compose`, as in the first configs, that inverts intensities, flips and pads."""
    steps = [*shipped()["preprocessing"]["transforms"], NEGATE, {"_target_": "Flipd", "keys": BOTH}, PAD]
    overlay = {"preprocessing": {"_target_": "Compose", "transforms": steps}}
    return harness.train(dataset, tmp_path_factory.mktemp("edited"), overlay=overlay, epochs=1).succeed().folder


def by_hand(run, path):
    """The mask from the stock chain, with the edits and their undoing written out in NumPy."""
    plan = Plan.beside(run / "models/model.pt")
    network = rankwise.build_network(plan).eval()
    network.load_state_dict(torch.load(run / "models/model.pt", weights_only=True))
    item = T.Compose(stock(plan))({"image": str(path)})
    image = np.pad(-item["image"][:, ::-1, ::-1, ::-1], [(0, 0), (1, 4), (0, 2), (3, 0)])
    with torch.no_grad():
        logits = rankwise.SlidingWindow(plan.patch_size, plan.out_channels)(torch.tensor(image)[None], network)[0]
    return rankwise.Restored(plan.labels)({**item, "pred": logits[:, 1:-4, :-2, 3:].flip(1, 2, 3)})["pred"]


def assert_predicts_as_trained(run, dataset, output, **flags):
    image = dataset / "imagesTr/case_000.nii.gz"
    (output / "in").mkdir(parents=True)
    shutil.copy(image, output / "in")
    job = harness.start("inference", output / "in", output, precision="fp32", **flags).succeed()
    expected = by_hand(run, image)
    assert len(np.unique(expected)) > 1 and (masks(output)[image.name] != expected).mean() < 1e-3
    assert "takes effect" not in job.output


def test_inference_and_evaluation_repeat_what_training_did(edited_run, dataset, tmp_path):
    model = edited_run / "models/model.pt"
    assert_predicts_as_trained(edited_run, dataset, tmp_path / "masks", checkpoint=model)
    harness.start("evaluate", dataset, tmp_path / "scores", checkpoint=model, precision="fp32").succeed()
    ours, theirs = (harness.records(folder, "validation")[-1] for folder in (tmp_path / "scores", edited_run))
    assert ours["dice"] == pytest.approx(theirs["dice"]) and ours["mean_dice"] > 0


@pytest.mark.slow
def test_pack_export_check_and_plan_repeat_it(edited_run, dataset, tmp_path):
    recorded = Plan.load(edited_run / "models/plan.json").chain
    harness.command("pack", edited_run, "--output", tmp_path / "model.zip").succeed()
    shutil.unpack_archive(tmp_path / "model.zip", tmp_path)
    assert_predicts_as_trained(edited_run, dataset, tmp_path / "masks", bundle=tmp_path / "model")
    harness.command("export", edited_run, "--output_dir", tmp_path, "--format", "torchscript").succeed()
    extra = {"plan.json": ""}
    network = torch.jit.load(tmp_path / "model.ts", _extra_files=extra)
    (tmp_path / "exported.json").write_bytes(extra["plan.json"])
    plan, image = Plan.load(tmp_path / "exported.json"), dataset / "imagesTr/case_000.nii.gz"
    item, inferer = (
        Preprocessing.of(plan)({"image": str(image)}),
        rankwise.SlidingWindow(plan.patch_size, plan.out_channels),
    )
    with torch.no_grad():
        item["pred"] = inferer(torch.as_tensor(item["image"])[None], network)[0]
    assert (rankwise.Restored(plan.labels)(item)["pred"] != by_hand(edited_run, image)).mean() < 1e-3
    overlay = {**harness.TINY_NETWORK, "+preprocessing#transforms": [NEGATE, {"_target_": "Flipd", "keys": BOTH}, PAD]}
    flags = ["--overlay", harness.configs(overlay=overlay)[-1], "--cache_dir", tmp_path / "cache"]
    harness.command("cache", "build", dataset, *flags).succeed()
    checked = harness.command("check", dataset, *flags, "--output", tmp_path / "plan.json").succeed()
    assert "10 of 10 cases are there already" in checked.output
    again = harness.train(dataset, tmp_path / "again", plan=tmp_path / "plan.json", epochs=1).succeed().folder
    assert harness.losses(again) == harness.losses(edited_run)
    assert Plan.load(again / "models/plan.json").chain == recorded


def test_pack_takes_validations_chain_and_an_overlays_edit_of_it(edited_run, tmp_path):
    run = shutil.copytree(edited_run, tmp_path / "run")
    described = json.loads((run / "run.json").read_text())
    shift = {"_target_": "ShiftIntensityd", "keys": "image", "offset": "@offset"}
    described["config"]["validate"]["preprocessing"] = {"_target_": "Compose", "transforms": ["@preprocessing", shift]}
    described["config"]["offset"] = 1
    (run / "run.json").write_text(json.dumps(described))
    (tmp_path / "overlay.json").write_text('{"offset": 2}')
    pack(str(run), str(tmp_path / "model.zip"), overlay=str(tmp_path / "overlay.json"))
    shutil.unpack_archive(tmp_path / "model.zip", tmp_path)
    expected = [*Plan.load(run / "models/plan.json").chain, {**shift, "offset": 2}]
    assert chain.of_config(shipped(tmp_path / "model", "inference")) == expected
    assert Plan.load(tmp_path / "model/models/plan.json").chain == expected


@pytest.mark.slow
def test_random_preprocessing_in_training_is_the_same_on_any_number_of_ranks(dataset, reference_run, tmp_path):
    noise = {"_target_": "RandGaussianNoised", "keys": "image", "prob": 1, "std": 1}
    overlay = {"train#preprocessing": {"_target_": "Compose", "transforms": ["@preprocessing", noise]}}
    runs = [
        harness.train(dataset, tmp_path / f"{n}", overlay=overlay, epochs=1, ranks=n).succeed().folder for n in (1, 2)
    ]
    assert harness.losses(runs[1]) == pytest.approx(harness.losses(runs[0]), abs=1e-5)
    assert harness.losses(runs[0])[0] != pytest.approx(harness.losses(reference_run)[0], abs=1e-4)
    assert Plan.load(runs[0] / "models/plan.json").chain == chain.stock("dynunet_ddp")


@pytest.mark.parametrize(
    ("trained_with", "given_to", "task", "named"),
    [
        ("dynunet_ddp", "swin_unetr_btcv", "inference", "Use the inference.json of dynunet_ddp"),
        ("swin_unetr_brats", "dynunet_ddp", "evaluate", "Use the evaluate.json of swin_unetr_brats"),
        ("swin_unetr_pretrain", "swin_unetr_btcv", "inference", "--pretrained"),
        ("my_copy", "dynunet_ddp", "inference", None),
        ("dynunet_ddp", "my_copy", "inference", None),
    ],
)
def test_a_model_of_another_bundle_is_sent_there(trained_with, given_to, task, named, tmp_path):
    plan = replace(PLAN, bundle=trained_with, labels=None if "pretrain" in trained_with else LABELS)
    plan.save(tmp_path / "plan.json")
    options = rankwise.read_options(checkpoint=str(tmp_path / "model.pt"))
    planner = rankwise.Planner(options, rankwise.Data(options), rankwise.NnUNetRules(options, given_to), task)
    assert named in refusal(planner.plan) if named else planner.plan() == plan


def test_a_step_that_changes_labels_says_that_scores_do_not_follow(case):
    with pytest.warns(UserWarning, match="MapLabelValued in preprocessing changes labels"):
        item = with_steps([T.MapLabelValued("label", [2], [1])])(case)
    assert 2 not in item["label"] and 2 in with_steps([])(case)["label"]

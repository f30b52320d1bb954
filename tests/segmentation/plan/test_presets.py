"""The option `preset`: plans, refusals, and each network from training to a packed bundle."""

import json

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.networks.nets import mednext as published

import harness
from rankwise import Plan, Predictor, RandPatchd, SwinRules, SwinUNETR, UserError, build_network
from rankwise.bundle.options import read_options
from rankwise.segmentation.networks.weights import Weights
from rankwise.segmentation.plan import mednext
from rankwise.segmentation.plan.build import check_patch_size
from rankwise_tools.data import phantoms
from segmentation.plan.test_plan import GEOMETRIES, plan_for

NETWORKS = ["resenc_m", "mednext", "2d"]
SHORT = {"epochs": 2, "steps_per_epoch": 2}


def cases(*shapes, spacing=(1, 1, 1)):
    return {"channels": ["MRI"], "classes": 1, "copies": 50, "cases": [[list(spacing), shape] for shape in shapes]}


@pytest.mark.parametrize("preset", ["resenc_m", "resenc_l", "resenc_xl", "2d"])
@pytest.mark.parametrize("name", GEOMETRIES)
def test_plans_agree_with_nnunets_planners(name, preset):
    plan, theirs = plan_for(GEOMETRIES[name], preset=preset), dict(GEOMETRIES[name]["presets"][preset])
    np.testing.assert_allclose(np.array(plan.spacing, float), np.array(theirs.pop("spacing"), float), rtol=1e-5)
    ours = {**vars(plan), **plan.network}
    assert {key: ours[key] for key in theirs} == theirs


def test_half_a_voxel_of_the_median_counts_except_for_the_default_network():
    geometry = cases([32, 48, 32], [33, 48, 32])
    assert [plan_for(geometry, preset=preset).patch_size[0] for preset in (None, "resenc_m", "2d")] == [32, 40, 40]


def test_the_memory_is_the_presets_unless_it_is_set():
    presets = (None, "resenc_m", "resenc_l", "resenc_xl", "mednext", "2d")
    assert [read_options(preset=preset).gpu_memory_gb for preset in presets] == [8, 8, 24, 40, 24, 8]
    small, usual = (plan_for(GEOMETRIES["heart"], preset="resenc_l", gpu_memory_gb=gb) for gb in (8, "auto"))
    assert np.prod(small.patch_size) < np.prod(usual.patch_size) / 2


@pytest.mark.parametrize(("memory_gb", "size"), [(4, "S"), (8, "B"), (16, "M"), (24, "L"), (80, "L")])
def test_mednext_has_the_published_sizes_and_its_outputs_are_counted(memory_gb, size):
    plan, counts = plan_for(GEOMETRIES["brats"], preset="mednext", gpu_memory_gb=memory_gb), []
    with torch.device("meta"):
        ours, theirs = build_network(plan), published.create_mednext(size, 3, 4, 4, deep_supervision=True)
        assert repr(ours) == repr(theirs)
        for layer in ours.modules():
            if isinstance(layer, torch.nn.Conv3d | torch.nn.ConvTranspose3d):
                layer.register_forward_hook(lambda layer, inputs, output: counts.append(output.numel()))
        ours(torch.empty(1, 4, *plan.patch_size))
    estimate = mednext.size_for(memory_gb).elements(mednext.topology(None, plan.patch_size), 4)
    assert sum(counts) == pytest.approx(estimate, rel=0.02)
    assert 0.6 < estimate / (2.1e9 / 24 * memory_gb) <= 1


@pytest.mark.parametrize("preset", NETWORKS)
@pytest.mark.parametrize("shape", [[6, 7, 5], [40, 30, 1], [300, 280, 9]], ids=str)
@pytest.mark.parametrize("memory_gb", [0.001, 0.5])
def test_any_data_gets_a_network_that_takes_the_patch_and_the_quick_widths(preset, shape, memory_gb):
    plan = plan_for(cases(shape, spacing=(1, 1, 4)), preset=preset, gpu_memory_gb=memory_gb)
    with torch.device("meta"):
        network = build_network(plan, filters=[4] * 8).eval()
    check_patch_size(network, plan.patch_size)
    assert len(next(network.parameters())) == 4


def test_mednext_refuses_a_patch_that_it_cannot_halve():
    with torch.device("meta"), pytest.raises(UserError, match="Use 64,64,32"):
        check_patch_size(build_network(plan_for(GEOMETRIES["brats"], preset="mednext")), [64, 64, 24])


def test_2d_takes_the_thick_slices_unless_the_patch_says_otherwise():
    def across(name, **options):
        plan = plan_for(GEOMETRIES[name], preset="2d", **options)
        axis = plan.network["slice_axis"]
        assert (plan.thick_axis, plan.spacing[axis]) == (axis, None) and axis not in plan.mirror_axes
        return axis, plan.patch_size

    assert across("sagittal slices")[0] == 0
    assert across("brats", patch_size=[64, 1, 96]) == (1, [64, 1, 96])
    assert across("prostate", patch_size=[64, 64, 3]) == (2, [64, 64, 3])


@pytest.mark.parametrize(
    ("size", "given", "most_degrees"),
    [([9, 9, 1], {}, 180), ([9, 15, 1], {}, 15), ([9, 9, 1], {"in_plane_degrees": 40}, 40)],
)
def test_a_slice_turns_within_itself_and_an_oblong_one_only_a_little(size, given, most_degrees):
    x, _, z = np.indices((41, 41, 5), np.float32)
    case = {"image": np.stack([x, z]), "foreground": [[np.ravel_multi_index((20, 20, 3), x.shape)]]}
    crop = RandPatchd(size, foreground_share=1, rotation_prob=1, thick_axis=2, **given).set_random_state(0)
    patches = [crop(case)["image"][..., 0] for _ in range(50)]
    assert all(torch.allclose(patch[1], torch.tensor(3.0)) for patch in patches)
    angles = [abs(np.degrees(np.arctan2(float(x[0, 1] - x[0, 0]), float(x[1, 0] - x[0, 0])))) for x, _ in patches]
    assert 0.8 * most_degrees < max(angles) <= most_degrees


def swin_rules(**options):
    published = {"channels": ["CT"], "classes": "btcv"}
    fixed = "swin_unetr_btcv", "rankwise.SwinUNETR", "RAS", None, {"scheme": "none"}, [32, 64, 32], published
    return SwinRules(read_options(**options), *fixed)


def test_an_unknown_preset_or_another_bundles_is_refused_with_the_list():
    with pytest.raises(UserError, match=r"cannot be 'resenc'.*resenc_m, resenc_l, resenc_xl, mednext or 2d.*v2"):
        read_options(preset="resenc")
    with pytest.raises(UserError, match=r"no preset v2.*resenc_m, resenc_l, resenc_xl, mednext, 2d"):
        plan_for(GEOMETRIES["heart"], preset="v2")
    with pytest.raises(UserError, match=r"swin_unetr_btcv has no preset 2d.*: v2"):
        swin_rules(preset="2d")


def test_bare_weights_of_v2_get_its_network():
    weights = Weights(SwinUNETR(1, 14, 12, use_v2=True).state_dict(), "state dict", False)
    build_network(swin_rules(legacy_merging=False).without_data(weights)).load_state_dict(weights.tensors)
    assert "use_v2" not in swin_rules().without_data().network


@pytest.fixture(scope="module")
def thick_slices(tmp_path_factory):
    """Cases of different slice thickness."""
    folder = phantoms.write_decathlon(tmp_path_factory.mktemp("thick"), cases=5, shape=(26, 20, 10), vary=2)
    for index, image in enumerate(sorted(folder.glob("imagesTr/[!.]*"))):
        for path in (image, folder / "labelsTr" / image.name):
            phantoms.save(path, np.asarray(nib.load(path).dataobj), np.diag([1, 1, 3 + index / 2, 1]))
    return folder


@pytest.fixture(scope="module", params=NETWORKS)
def trained(request, thick_slices, tmp_path_factory):
    job = harness.train(thick_slices, tmp_path_factory.mktemp("preset"), preset=request.param, **SHORT).succeed()
    return request.param, job.folder


@pytest.mark.slow
def test_a_preset_is_the_same_on_two_ranks_and_after_a_stop(trained, thick_slices, tmp_path):
    preset, reference = trained
    shared = harness.train(thick_slices, tmp_path / "two", preset=preset, ranks=2, **SHORT).succeed()
    assert harness.losses(shared.folder) == pytest.approx(harness.losses(reference), abs=1e-4)
    flags = {"preset": preset, "overlay": harness.mishap("SIGUSR1", 3, tmp_path), **SHORT}
    assert harness.status(harness.train(thick_slices, tmp_path / "run", **flags).wait().folder)["state"] == "stopped"
    harness.assert_same_run(harness.train(thick_slices, tmp_path / "run", **flags).succeed().folder, reference)


@pytest.mark.slow
def test_a_preset_predicts_packed_as_unpacked_and_exports(trained, thick_slices, tmp_path):
    _, run = trained
    image = sorted(thick_slices.glob("imagesTr/[!.]*"))[-1]
    harness.command("pack", run, "--output", tmp_path / "model.zip").succeed()
    ours, packed = (Predictor.load(model).probabilities(image) for model in (run, tmp_path / "model.zip"))
    assert ours.shape[:3] == nib.load(image).shape and np.array_equal(ours.dataobj, packed.dataobj)
    harness.command("export", run, "--output_dir", tmp_path, "--format", "torchscript").succeed()
    patch = Plan.load(run / "models/plan.json").patch_size
    assert list(torch.jit.load(tmp_path / "model.ts")(torch.zeros(1, 1, *patch)).shape) == [1, 3, *patch]


@pytest.mark.slow
def test_pretrained_weights_keep_their_network(trained, dataset, tmp_path):
    preset, run = trained
    flags = {"pretrained": run / "models/model.pt", "epochs": 1, "steps_per_epoch": 1}
    job = harness.train(dataset, tmp_path / "tuned", **flags).succeed()
    old, new = (Plan.load(folder / "models/plan.json") for folder in (run, job.folder))
    assert new.network == old.network and "the file lacks 0" in job.output
    assert (new.patch_size[2] == 1) == (new.spacing[2] is None) == (preset == "2d")
    other = "2d" if preset != "2d" else "mednext"
    error = harness.train(dataset, tmp_path / "other", preset=other, **flags).wait().error
    assert f"another network than the preset {other}" in error and f"set it to {preset}" in error


@pytest.mark.slow
def test_a_plan_of_another_network_refuses_a_preset(dataset, reference_run, tmp_path):
    job = harness.train(dataset, tmp_path, plan=reference_run / "models/plan.json", preset="resenc_m").wait()
    assert "plan.json has another network than the preset resenc_m" in job.error


@pytest.mark.slow
def test_v2_goes_from_pretraining_into_a_model(dataset, tmp_path):
    flags = {"quick": True, "epochs": 1, "steps_per_epoch": 1, "global_batch_size": 2}
    first = tmp_path / "first"
    harness.start("train", dataset / "imagesTr", first, bundle="swin_unetr_pretrain", preset="v2", **flags).succeed()
    flags |= {"bundle": "swin_unetr_btcv", "pretrained": first / "models/model.pt"}
    job = harness.start("train", dataset, tmp_path / "second", **flags).succeed()
    assert json.loads((job.folder / "models/plan.json").read_text())["network"]["use_v2"] is True
    encoder = [key for key in torch.load(first / "models/model.pt", weights_only=True) if key.startswith("swinViT.")]
    assert any("layers1c" in key for key in encoder) and f"Loaded {len(encoder)} tensors" in job.output

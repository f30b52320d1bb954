"""A trained model as a plain object."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.transforms import FillHolesd, Lambdad, LoadImage

import forms
import harness
from rankwise import Plan, Postprocessing, Predictor, Preprocessing, UserError
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.plan import chain
from rankwise.segmentation.plan.build import build_network
from rankwise.segmentation.transforms.restore import keep_largest_component
from rankwise_tools.data import phantoms
from rankwise_tools.sharing.pack import pack

IMAGE = np.pad(phantoms.organ(0, (15, 37, 13))[0], 2)
AFFINE = forms.tilted(np.diag([1.1, 0.9, 1.3, 1]))
NIFTI = nib.Nifti1Image(IMAGE, AFFINE)


def values(image):
    return np.asarray(image.dataobj)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_model(folder, plan, seed=0, name="model.pt"):
    (folder / "models").mkdir(parents=True)
    plan.save(folder / "models/plan.json")
    torch.manual_seed(seed)
    torch.save(build_network(plan).state_dict(), folder / "models" / name)
    return folder


@pytest.fixture(scope="module")
def plan(reference_run):
    return Plan.beside(reference_run / "models/model.pt")


@pytest.fixture(scope="module")
def folds(plan, tmp_path_factory):
    root = tmp_path_factory.mktemp("folds")
    for fold in range(2):
        save_model(root / f"fold_{fold}", plan, fold, "model_final.pt")
    (root / "summary.json").write_text(json.dumps({"largest_component": ["foreground"]}))
    return root


@pytest.fixture
def bundle(folds, tmp_path):
    pack(str(folds), str(tmp_path / "model.zip"))
    shutil.unpack_archive(tmp_path / "model.zip", tmp_path)
    return tmp_path / "model"


def test_the_masks_are_the_commands_from_a_path_or_an_image_in_any_orientation(reference_run, tmp_path):
    images = {codes: nib.Nifti1Image(*forms.turned(IMAGE, AFFINE, codes)) for codes in ("RAS", "LPS", "SLA")}
    for codes, image in images.items():
        phantoms.save(tmp_path / f"in/{codes}.nii.gz", values(image), image.affine)
    model = reference_run / "models/model.pt"
    harness.start("inference", tmp_path / "in", tmp_path / "out", checkpoint=model, tta="true").succeed()
    predictor, before = Predictor.load(reference_run, tta=True), IMAGE.copy()
    for codes, image in images.items():
        path, expected = tmp_path / f"in/{codes}.nii.gz", nib.load(tmp_path / f"out/{codes}.nii.gz")
        assert len(np.unique(values(expected))) > 1
        for given in (path, image, [nib.load(path)]):
            mask = predictor.predict(given)
            np.testing.assert_array_equal(values(mask), values(expected), strict=True)
            np.testing.assert_allclose(mask.affine, expected.affine, atol=1e-5)
    probabilities = values(predictor.probabilities(image))
    np.testing.assert_array_equal(probabilities.argmax(-1), values(expected))
    np.testing.assert_allclose(probabilities.sum(-1), 1, atol=1e-5)
    np.testing.assert_array_equal(IMAGE, before)


def test_a_list_or_a_cross_validation_averages_the_logits(folds):
    paths = sorted(folds.glob("fold_*/models/model_final.pt"))
    each = [values(Predictor.load(path, precision="fp32").probabilities(NIFTI)) for path in paths]
    both, mean = Predictor.load(paths, precision="fp32"), np.sqrt(each[0] * each[1])
    np.testing.assert_allclose(values(both.probabilities(NIFTI)), mean / mean.sum(-1, keepdims=True), atol=1e-4)
    plain, chosen = values(both.predict(NIFTI)), values(Predictor.load(folds, precision="fp32").predict(NIFTI))
    np.testing.assert_array_equal(chosen, keep_largest_component(plain, [1, 2]))


def test_a_packed_bundles_settings_apply_as_in_its_command(bundle, folds, tmp_path):
    file = bundle / "configs/inference.json"
    postprocessing = json.loads(file.read_text())["postprocessing"]
    postprocessing["transforms"].append({"_target_": "LabelFilterd", "keys": "pred", "applied_labels": [2]})
    edit(file, overlap=0.95, postprocessing=postprocessing)
    nib.save(NIFTI.__class__(IMAGE, AFFINE), tmp_path / "a.nii.gz")
    harness.start("inference", tmp_path / "a.nii.gz", tmp_path / "out", bundle=bundle).succeed()
    expected = values(nib.load(tmp_path / "out/a.nii.gz"))
    assert np.unique(expected).tolist() == [0, 2]
    assert not np.array_equal(expected == 2, values(Predictor.load(folds).predict(NIFTI)) == 2)
    for model in (bundle, shutil.make_archive(tmp_path / "edited", "zip", tmp_path, "model")):
        np.testing.assert_array_equal(values(Predictor.load(model).predict(tmp_path / "a.nii.gz")), expected)


def test_a_bundle_that_asks_for_mirroring_gets_it(bundle, tmp_path):
    edit(bundle / "configs/inference.json", tta=True, mirror_axes=[1], amp=False, **{"inferer#overlap": 0.25})
    nib.save(NIFTI.__class__(IMAGE, AFFINE), tmp_path / "a.nii.gz")
    harness.start("inference", tmp_path / "a.nii.gz", tmp_path / "out", bundle=bundle).succeed()
    expected, predictor = values(nib.load(tmp_path / "out/a.nii.gz")), Predictor.load(bundle)
    assert (predictor.flips, predictor.precision, predictor.inferer.overlap) == ([(), (3,)], "fp32", 0.25)
    np.testing.assert_array_equal(values(predictor.predict(NIFTI)), expected)
    assert not np.array_equal(values(Predictor.load(bundle, tta=False).predict(NIFTI)), expected)
    edit(bundle / "configs/inference.json", **{"evaluator#mirror_axes": [0], "options#precision": "bf16", "amp": None})
    assert (Predictor.load(bundle).flips, Predictor.load(bundle).precision) == ([(), (2,)], "bf16")


def test_an_ensemble_mirrors_only_as_all_its_members_were_trained(plan, tmp_path):
    members = [save_model(tmp_path / str(at), replace(plan, mirror_axes=[at, 2]), at) for at in range(2)]
    weights, predictor = [str(run / "models/model.pt") for run in members], Predictor.load(members, tta=True)
    assert predictor.flips == [(), (4,)]
    nib.save(NIFTI, path := tmp_path / "a.nii.gz")
    harness.start("inference", path, tmp_path / "out", checkpoint=weights, tta=True).succeed()
    np.testing.assert_array_equal(values(nib.load(tmp_path / "out/a.nii.gz")), values(predictor.predict(path)))


@pytest.mark.parametrize("id", ["postprocessing", "preprocessing", "inferer"])
def test_a_bundles_code_is_refused_and_not_run(bundle, id, tmp_path):
    edit(bundle / "configs/inference.json", **{id: f"$open({str(tmp_path / 'ran')!r}, 'w')"})
    with pytest.raises(UserError, match=f"{id} cannot be read as data"):
        Predictor.load(bundle)
    assert not (tmp_path / "ran").exists()


def test_brats_channels_are_put_in_the_models_order(plan, tmp_path):
    network = {"_target_": "torch.nn.Conv3d", "in_channels": 4, "out_channels": 3, "kernel_size": 1}
    changes = {"bundle": "swin_unetr_brats", "chain": chain.stock("swin_unetr_brats"), "spacing": None}
    changes |= {"channels": ["FLAIR", "T1ce", "T1", "T2"], "normalization": [{"scheme": "nonzero_zscore"}] * 4}
    run = save_model(tmp_path / "run", replace(plan, labels=Labels.of_brats("brats2021"), network=network, **changes))
    data = phantoms.write_brats(tmp_path / "data", 1, "brats2023", (24, 30, 16))
    model = run / "models/model.pt"
    harness.start("inference", data, tmp_path / "out", bundle="swin_unetr_brats", checkpoint=model).succeed()
    expected, predictor = values(nib.load(next(tmp_path.glob("out/*.nii.gz")))), Predictor.load(run)
    files = {name: next(data.glob(f"*/*-{name}.nii.gz")) for name in ("t2f", "t1c", "t1n", "t2w")}
    arrays, affine = {name: values(nib.load(path)) for name, path in files.items()}, nib.load(files["t2f"]).affine
    unnamed = [nib.Nifti1Image(array, affine) for array in arrays.values()]
    as_decathlon = nib.Nifti1Image(np.stack([arrays[name] for name in ("t2f", "t1n", "t1c", "t2w")], -1), affine)
    for given in (files["t2f"].parent, sorted(files.values()), unnamed):
        np.testing.assert_array_equal(values(predictor.predict(given)), expected)
    with pytest.raises(UserError, match="nothing names its channels"):
        predictor.predict(as_decathlon)
    predictor.modality = ["FLAIR", "T1", "T1ce", "T2"]
    np.testing.assert_array_equal(values(predictor.predict(as_decathlon)), expected)
    assert not np.array_equal(values(predictor.predict(unnamed[::-1])), expected)
    np.testing.assert_array_equal(values(predictor.probabilities(unnamed))[..., 2] > 0.5, expected == 4)


def test_mistakes_are_user_errors(reference_run, dataset, plan, tmp_path):
    other = save_model(tmp_path / "other", replace(plan, orientation="LPS"))
    (tmp_path / "cut.zip").write_text("PK")
    shutil.copy(reference_run / "models/model.pt", tmp_path / "alone.pt")
    for model, flags, message in [
        (tmp_path / "nothing", {}, "There is no model"),
        ([], {}, "names no model"),
        (tmp_path / "cut.zip", {}, "Cannot unpack"),
        (tmp_path / "alone.pt", {}, "no plan.json"),
        ([reference_run, other], {}, "other preprocessing"),
        (reference_run, {"device": "gpu"}, "device cannot be 'gpu'"),
        (reference_run, {"precision": "half"}, "precision cannot be 'half'"),
    ]:
        with pytest.raises(UserError, match=message):
            Predictor.load(model, **flags)
    predictor = Predictor.load(reference_run)
    for image, message in [
        (IMAGE, "this ndarray"),
        (tmp_path / "a.nii.gz", "does not exist"),
        (dataset / "imagesTr", "holds 10 cases"),
        ([NIFTI, NIFTI], "has 2 channels"),
        (nib.Nifti1Image(IMAGE[0], AFFINE), "not a 3D volume"),
        (nib.Nifti1Image(IMAGE, None), "no affine"),
    ]:
        with pytest.raises(UserError, match=message):
            predictor.predict(image)


def test_the_tuned_kernels_have_an_off_switch(reference_run):
    on, off = (Predictor.load(reference_run, precision="fp32", cpu_kernels=flag) for flag in (True, False))
    is_tuned = [any("rankwise" in type(m).__module__ for m in p.networks[0].modules()) for p in (on, off)]
    assert is_tuned == [torch.backends.mkldnn.is_available(), False]
    np.testing.assert_allclose(values(on.probabilities(NIFTI)), values(off.probabilities(NIFTI)), atol=1e-4)


def test_the_fingerprint_follows_whatever_changes_a_mask(reference_run, plan):
    negate = Lambdad("image", lambda x: -x)
    changes = [
        lambda p: None,
        lambda p: setattr(p, "precision", "fp16"),
        lambda p: setattr(p.inferer, "overlap", 0.25),
        lambda p: setattr(p, "preprocessing", Preprocessing([*p.preprocessing.steps, negate], plan)),
        lambda p: setattr(
            p, "postprocessing", Postprocessing([*p.postprocessing.transforms, FillHolesd("pred")], plan)
        ),
        lambda p: next(p.networks[0].parameters()).data.add_(1e-3),
        lambda p: setattr(p.networks[0].input_block.lrelu, "negative_slope", 0.5),
    ]
    found = []
    for change in [*changes, changes[0]]:
        torch.rand(1)
        change(predictor := Predictor.load(reference_run))
        found.append(predictor.fingerprint())
    assert len(set(found)) == len(changes) and found[0] == found[-1]


HOST = """
import logging, os, random, signal, sys, threading
import monai, numpy, torch
from rankwise.core.ranks import allocator
allocator.tune_process = allocator.ctypes = None
def state():
    return [
        sys.excepthook, threading.excepthook, [signal.getsignal(n) for n in signal.valid_signals()], dict(os.environ),
        torch.get_num_threads(), torch.get_rng_state().tolist(), random.getstate(), str(numpy.random.get_state()),
        torch.distributed.is_initialized(), torch.is_grad_enabled(), list(sys.path), threading.active_count(),
        list(logging.root.handlers), list(logging.getLogger("rankwise").handlers), os.listdir(),
    ]
torch.set_num_threads(3)
before = state()
import rankwise
predictor = rankwise.Predictor.load(sys.argv[1])
assert predictor.predict(sys.argv[2]).shape == predictor.probabilities(sys.argv[2]).shape[:3]
assert not (changed := [(old, new) for old, new in zip(before, state()) if old != new]), changed
assert not [name for name in sys.modules if name.startswith(("rankwise.core.ranks.job", "rankwise.core.engine"))]
"""


def test_the_host_is_left_alone(bundle, dataset, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "TMPDIR": home, "RANKWISE_CACHE": home / "cache"}.items():
        monkeypatch.setenv(name, str(value))
    words = [sys.executable, "-c", HOST, tmp_path / "model.zip", dataset / "imagesTr/case_000.nii.gz"]
    done = subprocess.run(words, cwd=home, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr


@pytest.mark.filterwarnings("ignore:.*Look at its mask")
def test_other_libraries_images_are_answered_in_kind(reference_run, tmp_path):
    sitk = pytest.importorskip("SimpleITK")
    predictor, (array, affine) = Predictor.load(reference_run, precision="fp32"), forms.turned(IMAGE, AFFINE, "SLA")
    phantoms.save(path := tmp_path / "a.nii.gz", array, affine)
    mask, chances = values(predictor.predict(path)), values(predictor.probabilities(path))
    assert len(np.unique(mask)) > 1
    for given in ((array, affine), ((array, affine),), ([array], affine), (array[None], torch.tensor(affine))):
        np.testing.assert_array_equal(predictor.predict(*given), mask, strict=True)

    for tensor in (LoadImage()(path), LoadImage(ensure_channel_first=True)(path)):
        answer = predictor.predict(tensor)
        assert isinstance(answer, MetaTensor) and answer.shape == tensor.shape and answer.affine.equal(tensor.affine)
        np.testing.assert_array_equal(answer.squeeze(), mask)
    np.testing.assert_allclose(predictor.probabilities(tensor), chances, atol=1e-5)
    lps = MetaTensor(array.copy(), meta={"affine": torch.tensor(np.diag([-1, -1, 1, 1]) @ affine), "space": "LPS"})
    np.testing.assert_array_equal(predictor.predict(lps), mask)

    image = sitk.ReadImage(str(path))
    sitk.WriteImage(predictor.predict(image), str(tmp_path / "mask.nii.gz"))
    np.testing.assert_array_equal(values(written := nib.load(tmp_path / "mask.nii.gz")), mask)
    np.testing.assert_allclose(written.affine, affine, atol=1e-4)
    found = sitk.GetArrayFromImage(predictor.probabilities(image))
    np.testing.assert_allclose(found.transpose(2, 1, 0, 3), chances, atol=1e-5)
    frames = sitk.GetArrayFromImage(predictor.predict(sitk.JoinSeries([image, image]), cine=True))
    np.testing.assert_array_equal(frames, [mask.T, mask.T])

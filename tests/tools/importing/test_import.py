"""`rankwise import`, against masks that nnU-Net itself has predicted."""

import json
import os
import pickle
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch

import harness
import nnunet_models
from rankwise import Plan, Predictor, UserError
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.plan import finetuning
from rankwise.segmentation.transforms.restore import keep_largest_component
from rankwise_tools.data import phantoms
from rankwise_tools.importing.command import PLAIN_TRAINER, import_model
from rankwise_tools.importing.plans import read_plan
from rankwise_tools.sharing.pack import pack
from record_nnunet_models import CASCADE, FILE, MASKS, PLAIN, RESIDUAL, SLICES

LEAST_AGREEMENT = 0.995
KEEP_LARGEST = "remove_all_but_largest_component_from_segmentation"
pytestmark = pytest.mark.filterwarnings("ignore:.*Look at its mask")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    with zipfile.ZipFile(FILE) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("nnunet"))
    return folder


@pytest.fixture
def model(recorded, tmp_path):
    """A copy of the plain model with its two folds."""
    return shutil.copytree(recorded / "results" / PLAIN, tmp_path / PLAIN)


def imported(model, run, storage_order="LPS", **flags):
    import_model(str(model), str(run), storage_order=storage_order, **flags)
    return run


def edit(path, change):
    change(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))


def edit_configuration(model, change):
    edit(model / "plans.json", lambda plans: change(plans["configurations"]["3d_fullres"]))


def edit_checkpoint(model, change):
    saved = torch.load(path := model / "fold_1/checkpoint_final.pth", weights_only=False)
    change(saved)
    torch.save(saved, path)


def channels_of(recorded, model, case):
    return sorted(recorded.glob(f"images/{model.partition('/')[0]}/{case}_*"))


def array(image):
    return np.asarray((nib.load(image) if isinstance(image, Path) else image).dataobj)


def assert_agrees(ours, theirs):
    share, voxels = nnunet_models.agreement(array(ours), array(theirs))
    assert share >= LEAST_AGREEMENT and 100 < voxels < 0.9 * array(theirs).size, (theirs, share, voxels)


def assert_predicts(predictor, recorded, masks):
    files = sorted((recorded / "masks" / masks).iterdir())
    assert len(files) > 1
    for theirs in files:
        assert_agrees(predictor.predict(channels_of(recorded, MASKS[masks][0], theirs.name[:5])), theirs)


@pytest.mark.parametrize("masks", MASKS)
def test_masks_equal_nnunets(masks, recorded, tmp_path):
    model, folds, mirror = MASKS[masks]
    run = imported(recorded / "results" / model, tmp_path / "run", folds=",".join(map(str, folds)))
    assert_predicts(Predictor.load(run, "cpu", "fp32", tta=mirror), recorded, masks)


def test_a_cascade_predicts_and_is_scored_by_the_commands_and_refuses_the_rest(recorded, tmp_path):
    run, data = imported(recorded / "results" / CASCADE, tmp_path / "run", folds="0"), tmp_path / "data"
    weights, images = run / "models/model.pt", recorded / "images/Dataset003_Cascade"
    harness.start("inference", images, tmp_path / "masks", checkpoint=weights, precision="fp32").succeed()
    assert_agrees(tmp_path / "masks/case5.nii.gz", recorded / "masks/cascade/case5.nii.gz")
    shutil.copytree(images, data / "imagesTr")
    shutil.copytree(recorded / "masks/cascade", data / "labelsTr")
    shutil.copy(recorded / "results" / CASCADE / "dataset.json", data)
    harness.start("evaluate", data, tmp_path / "scores", checkpoint=weights, precision="fp32").succeed()
    assert harness.records(tmp_path / "scores", "validation")[-1]["dice"]["organ"] > 0.995
    assert "cascade cannot be trained" in harness.train(data, tmp_path / "tuned", pretrained=weights).wait().error
    with pytest.raises(UserError, match="cascade cannot be packed"):
        pack(str(run), str(tmp_path / "cascade.zip"))
    with pytest.raises(UserError, match="needs its first stage's mask"):
        Predictor.load(run, "cpu").networks[0](torch.zeros(1, 2, 16, 8, 20))


def test_a_cascade_needs_the_same_fold_of_a_first_stage_that_fits(recorded, tmp_path):
    model = shutil.copytree((recorded / "results" / CASCADE).parent, tmp_path / "both") / Path(CASCADE).name
    shutil.rmtree((first := next(model.parent.glob("*lowres"))) / "fold_1")
    with pytest.raises(UserError, match=r"needs its first stage beside it: .*3d_lowres/fold_1/checkpoint_final"):
        imported(model, tmp_path / "run")
    edit(first / "plans.json", lambda plans: plans["configurations"]["3d_lowres"].update(use_mask_for_norm=[True] * 2))
    with pytest.raises(UserError, match="stages differ in their normalization"):
        imported(model, tmp_path / "run", folds="0")


def test_only_an_imported_plan_has_the_format_that_earlier_releases_refuse(model, tmp_path):
    path = imported(model, tmp_path / "run", folds="0") / "models/plan.json"
    assert json.loads(path.read_text())["format_version"] == 3
    plan = replace(Plan.load(path), imported=None, window_placement="centred", orientation="RAS")
    assert plan.to_json()["format_version"] == 2 and "imported" not in plan.to_json()


@pytest.mark.parametrize(("source", "name"), [(PLAIN, "PlainConvUNet"), (RESIDUAL, "ResidualEncoderUNet")])
def test_old_plans_and_inheritance_give_the_same_plan(source, name, recorded, tmp_path):
    model = shutil.copytree(recorded / "results" / source, tmp_path / "model")
    in_network(features_per_stage=[4, 6, 6])(model)
    expected = read_plan(model, "3d_fullres", (0, 1))

    def age(plans):
        own = plans["configurations"]["3d_fullres"]
        sizes = own.pop("architecture")["arch_kwargs"]
        own |= {"UNet_class_name": name, "UNet_base_num_features": 4, "unet_max_num_features": 6}
        own |= {"conv_kernel_sizes": sizes["kernel_sizes"], "pool_op_kernel_sizes": sizes["strides"]}
        own["n_conv_per_stage_encoder"] = sizes.get("n_conv_per_stage") or sizes["n_blocks_per_stage"]
        own["n_conv_per_stage_decoder"] = sizes["n_conv_per_stage_decoder"]
        heir = {"inherits_from": "base", "spacing": own["spacing"]}
        plans["configurations"] = {"base": {**own, "spacing": [9, 9, 9]}, "3d_fullres": heir}
        plans["foreground_intensity_properties_by_modality"] = plans.pop("foreground_intensity_properties_per_channel")

    edit(model / "plans.json", age)
    edit(model / "dataset.json", lambda dataset: dataset.update(modality=dataset.pop("channel_names")))
    assert read_plan(model, "3d_fullres", (0, 1)) == expected


def zipped(folder, path, **more):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in folder.rglob("*"):
            archive.write(file, file.relative_to(folder.parent))
        for name, text in more.items():
            archive.writestr(name, text)
    return path


def test_a_zip_of_several_configurations_needs_a_choice(recorded, tmp_path, capsys):
    source = zipped((recorded / "results" / PLAIN).parent, tmp_path / "export.zip", LICENSE="For research alone.")
    for choice in (None, "3d_lowres"):
        with pytest.raises(UserError, match=r"one of: 2d, 3d_fullres\."):
            imported(source, tmp_path / "run", configuration=choice)
    run = imported(source, tmp_path / "run", configuration="3d_fullres")
    weights = [str(run / f"fold_{fold}/models/model.pt") for fold in (0, 1)]
    assert f"rankwise predict {run} IMAGES" in capsys.readouterr().out
    assert_predicts(Predictor.load(weights, "cpu", "fp32"), recorded, "two_folds")
    assert (run / "fold_1/models/LICENSE").read_text() == "For research alone.\n"


@pytest.mark.parametrize(("name", "size", "message"), [("../beside", 1, "outside"), ("zeros", 2**26, "would unpack")])
def test_a_zip_stays_in_its_folder_and_within_its_size(name, size, message, model, tmp_path):
    with pytest.raises(UserError, match=message):
        imported(zipped(model, tmp_path / "model.zip", **{name: bytes(size)}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def truncate(model):
    path = model / "fold_1/checkpoint_final.pth"
    path.write_bytes(path.read_bytes()[:-5000])


def in_configuration(**changes):
    return lambda model: edit_configuration(model, lambda own: own.update(changes))


def in_network(**changes):
    return lambda model: edit_configuration(model, lambda own: own["architecture"]["arch_kwargs"].update(changes))


def in_file(name, **changes):
    return lambda model: edit(model / name, lambda content: content.update(changes))


def in_weights(name, tensor):
    return lambda model: edit_checkpoint(model, lambda saved: saved["network_weights"].update({name: tensor}))


FAULTS = {
    "fold_1/checkpoint_final.pth is damaged": truncate,
    "Fold 1 is missing.*--folds 0": lambda model: (model / "fold_1/checkpoint_final.pth").unlink(),
    "Fold 1 is missing.*--folds 0,2": lambda model: (model / "fold_1").rename(model / "fold_2"),
    "Fold 2 is missing": lambda model: (model / "crossval_results_folds_0_1_2").mkdir(),
    "has no fold": lambda model: [shutil.rmtree(fold) for fold in model.glob("fold_*")],
    "does not fit.*has the shape": in_network(features_per_stage=[4, 10**6, 8]),
    "does not fit.*they lack": in_network(n_conv_per_stage=[2, 3, 2]),
    "does not fit.*no place for encoder": in_network(n_conv_per_stage=[2, 1, 2]),
    "does not fit.*no place for gate": in_weights("gate", torch.zeros(1)),
    "does not fit.*seg_layers": in_file("dataset.json", labels={"background": 0, "organ": 1}),
    "does not fit.*transpose_forward": lambda model: edit_checkpoint(
        model, lambda saved: saved["init_args"]["plans"].update(transpose_forward=[2, 1, 0])
    ),
    "not finite": in_weights("decoder.seg_layers.1.bias", torch.full((3,), torch.nan)),
    "holds a Python object": lambda model: edit_checkpoint(model, lambda saved: saved.update(logging=Path())),
    "this.Network is a custom": in_configuration(
        architecture={"network_class_name": "this.Network", "arch_kwargs": {}}
    ),
    "with nonlin torch.nn.GELU": in_network(nonlin="torch.nn.GELU"),
    "with nonlin_kwargs": in_network(nonlin_kwargs={"negative_slope": 0.2}),
    "function my_zoom is unknown": in_configuration(resampling_fn_probabilities="my_zoom"),
    "with order_z 3": in_configuration(resampling_fn_data_kwargs={"order_z": 3}),
    "normalisation Mine is unknown": in_configuration(normalization_schemes=["Mine", "Mine"]),
    "preprocessor Mine is unknown": in_configuration(preprocessor_name="Mine"),
    "reader NaturalImage2DIO": in_file("plans.json", image_reader_writer="NaturalImage2DIO"),
    "inherits from itself": in_configuration(inherits_from="3d_fullres"),
    "is not as nnU-Net writes it": in_configuration(patch_size=None),
    "Cannot read .*dataset.json": lambda model: (model / "dataset.json").unlink(),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_model_is_refused_and_leaves_nothing(message, model, tmp_path):
    FAULTS[message](model)
    with pytest.raises(UserError, match=message):
        imported(model, tmp_path / "new" / "run")
    assert not (tmp_path / "new").exists()


def test_only_an_earlier_import_makes_way(model, tmp_path):
    run = imported(model, tmp_path / "run")
    imported(model, run, folds="1")
    assert not list(run.glob("fold_*")) and len(list(run.glob("before_*/fold_*/models/model.pt"))) == 2
    edit(run / "models/plan.json", lambda plan: plan.pop("imported"))
    with pytest.raises(UserError, match="is no imported model"):
        imported(model, run)


TURN = [[2, -1], [0, 1], [1, -1]]


def order_of(model, run, storage_order=None):
    return Plan.beside(imported(model, run, storage_order, folds="0") / "models/model.pt").orientation


def test_a_scan_gets_one_mask_however_it_is_stored(model, recorded, tmp_path):
    channels, theirs = [*map(nib.load, channels_of(recorded, PLAIN, "case5"))], recorded / "masks/plain/case5.nii.gz"
    shutil.copytree(theirs.parent, model / "fold_0/validation")
    predictor = Predictor.load(imported(model, tmp_path / "run", None, folds="0"), "cpu", "fp32")
    turned = predictor.predict([image.as_reoriented(TURN) for image in channels])
    np.testing.assert_array_equal(array(turned), array(predictor.predict(channels).as_reoriented(TURN)))
    assert_agrees(turned, nib.load(theirs).as_reoriented(TURN))
    for index, image in enumerate(channels):
        unoriented = nib.Nifti1Image(array(image), None)
        unoriented.header.set_zooms(image.header.get_zooms())
        nib.save(unoriented, tmp_path / f"bare_{index}.nii")
    with pytest.warns(UserWarning, match="states no storage order"):
        assert_agrees(predictor.predict(sorted(tmp_path.glob("bare_*"))), theirs)


def test_the_storage_order_is_stated_or_shown_by_most_scans_or_asked_for(model, recorded, tmp_path):
    with pytest.raises(UserError, match="Pass --storage_order with a training image"):
        order_of(model, tmp_path / "run")
    assert not (tmp_path / "run").exists()
    masks = shutil.copytree(recorded / "masks/plain", model / "fold_0/validation")
    nib.save(nib.load(masks / "case6.nii.gz").as_reoriented(TURN), masks / "case5.nii.gz")
    stated = {"ras": "RAS", "any": "any", str(masks / "case5.nii.gz"): "PIR", str(masks): "LPS", None: "LPS"}
    assert {given: order_of(model, tmp_path / "run", given) for given in stated} == stated
    for name in ("case6", "case7"):
        oblique = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.7))
        phantoms.save(masks / f"{name}.nii.gz", np.ones((4, 4, 4), np.uint8), oblique)
    with pytest.raises(UserError, match="too oblique"):
        order_of(model, tmp_path / "run")


@pytest.mark.parametrize(("tree", "inner"), [("nnUNet_raw", "imagesTr"), ("nnUNet_preprocessed", "gt_segmentations")])
@pytest.mark.parametrize("is_beside", [True, False])
def test_the_models_own_dataset_shows_the_storage_order(tree, inner, is_beside, recorded, tmp_path, monkeypatch):
    model = shutil.copytree(recorded / "results" / PLAIN, tmp_path / "nnUNet_results" / PLAIN)
    dataset = tmp_path / (tree if is_beside else "elsewhere") / model.parent.name
    monkeypatch.setenv(tree, "" if is_beside else str(dataset.parent))
    shutil.copytree(recorded / "masks/plain", dataset / inner)
    shutil.copy(model / "dataset.json", dataset)
    assert order_of(model, tmp_path / "run") == "LPS"
    edit(dataset / "dataset.json", lambda content: content.update(numTraining=3))
    with pytest.raises(UserError, match="--storage_order"):
        order_of(model, tmp_path / "run")


def as_pickle(groups, function=f"nnunetv2.postprocessing.remove_connected_components\n{KEEP_LARGEST}"):
    """What nnU-Net writes, without its function at hand."""
    content = pickle.dumps(([len] * len(groups), [{"labels_or_regions": group} for group in groups]), protocol=3)
    return content.replace(b"builtins\nlen", function.encode())


@pytest.mark.parametrize("place", ["", "crossval_results_folds_0_1", "fold_0/validation"])
def test_postprocessing_is_read_from_a_pickle(place, model, tmp_path):
    (model / place).mkdir(exist_ok=True)
    (model / place / "postprocessing.pkl").write_bytes(as_pickle([list(np.unique([1, 2])), np.int64(2), (1,)]))
    plan = Plan.beside(imported(model, tmp_path / "run", folds="0") / "models/model.pt")
    assert plan.largest_component == ["foreground", "lesion", "organ"]


def test_other_postprocessing_is_refused_and_not_run(model, tmp_path):
    makes_folder = f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.".encode()
    for content in (makes_folder, as_pickle([1], "mine\nfill_holes"), as_pickle([7]), as_pickle([1])[:-9]):
        (model / "postprocessing.pkl").write_bytes(content)
        with pytest.raises(UserError, match="--postprocessing false"):
            imported(model, tmp_path / "run")
    assert not (tmp_path / "ran").exists() and not (tmp_path / "run").exists()


def test_only_a_trainer_that_may_predict_otherwise_is_doubted(model, tmp_path, capsys):
    own = "DA5Segord0 _DASegOrd0_NoMirroring _onlyMirror01_1500ep VanillaAdam3en4 AdanCosAnneal DiceCELoss_noSmooth"
    own += " Topk10LossLS01 DiceTopK10Loss _probabilisticOversampling_033 Benchmark_5epochs_noDataLoading _warmup"
    assert all(PLAIN_TRAINER.fullmatch(f"nnUNetTrainer{end}") for end in own.split())
    for name, is_doubted in {"nnUNetTrainerCELoss_5epochs": False, "nnUNetTrainerMish": True}.items():
        edit_checkpoint(model, lambda saved, name=name: saved.update(trainer_name=name))
        imported(model, tmp_path / name, folds="1")
        assert (name in capsys.readouterr().err) == is_doubted


def save_postprocessing(model, *groups):
    (folder := model / "crossval_results_folds_0_1").mkdir()
    arguments = [{"labels_or_regions": group} for group in groups]
    saved = {"postprocessing_fns": [KEEP_LARGEST] * len(groups), "postprocessing_kwargs": arguments}
    (folder / "postprocessing.json").write_text(json.dumps(saved))


def test_the_ensemble_predicts_on_two_ranks_with_its_saved_postprocessing(model, recorded, tmp_path):
    save_postprocessing(model, [1, 2], 2)
    weights = [str(path) for path in sorted(imported(model, tmp_path / "run").glob("*/models/model.pt"))]
    images = shutil.copytree(recorded / "images" / PLAIN.partition("/")[0], tmp_path / "images")
    twins = [images / f"twins_000{channel}.nii.gz" for channel in (0, 1)]
    for path, one in zip(twins, channels_of(recorded, PLAIN, "case6"), strict=True):
        phantoms.save(path, np.concatenate([array(one), array(one)[:12]]), nib.load(one).affine)
    job = harness.start("inference", images, tmp_path / "masks", ranks=2, checkpoint=weights, precision="fp32")
    job.succeed()
    for theirs in (recorded / "masks/two_folds").iterdir():
        assert_agrees(job.folder / theirs.name, theirs)
    without = imported(model, tmp_path / "without", postprocessing="false")
    plain = array(Predictor.load(without, "cpu", "fp32").predict(twins))
    expected = keep_largest_component(keep_largest_component(plain, [1, 2]), [2])
    assert nnunet_models.agreement(plain, expected)[0] < 0.9
    for mask in (job.folder / "twins.nii.gz", Predictor.load(tmp_path / "run", "cpu", "fp32").predict(twins)):
        assert nnunet_models.agreement(array(mask), expected)[0] >= LEAST_AGREEMENT


@pytest.mark.parametrize("licence", ["", "For research alone."])
def test_a_packed_import_predicts_the_same_and_tells_its_licence(licence, model, recorded, tmp_path, capsys):
    if licence:
        (model.parent / "LICENSE.txt").write_text(licence)
    edit(model / "dataset.json", lambda dataset: dataset.update(licence="CC-BY-SA 4.0"))
    pack(str(imported(model, tmp_path / "run")), str(tmp_path / "organs.zip"))
    assert ("came with no licence" in capsys.readouterr().err) == (not licence)
    with zipfile.ZipFile(tmp_path / "organs.zip") as archive:
        card = archive.read("organs/docs/README.md").decode()
        assert not licence or archive.read("organs/models/LICENSE").decode().strip() == licence
    assert (licence or "came with no licence") in card and "CC-BY-SA 4.0" in card
    assert_predicts(Predictor.load(tmp_path / "organs.zip", "cpu", "fp32"), recorded, "two_folds")


@pytest.mark.parametrize(
    ("spacing", "expected"), [([1.2, 0.8, 4.0], [1.0, 5.0, 1.1]), ([0.3, 0.2, 4.0], [0.3, 4.0, 0.2])]
)
def test_fine_tuning_keeps_the_axes_and_a_spacing_that_is_near(spacing, expected, model, tmp_path):
    source = Plan.beside(imported(model, tmp_path / "run", "any", folds="0") / "models/model.pt")
    labels, rules = Labels.of_dataset({}, [0, 1]), [{"scheme": "zscore"}]
    plan = Plan("dynunet_ddp", ["MR"], labels, "RAS", spacing, "cubic", rules, [32, 48, 8], 2, {}, mirror_axes=[1, 2])
    plan = finetuning.follow(plan, source, "LIA")
    assert (plan.orientation, plan.spacing, plan.mirror_axes, plan.normalization) == ("LIA", expected, [1, 2], rules)
    assert plan.patch_size == (source.patch_size if expected == source.spacing else [32, 8, 48])


def test_fine_tuning_keeps_each_channels_normalisation(model, tmp_path):
    source = Plan.beside(imported(model, tmp_path / "run", folds="0") / "models/model.pt")
    plan = finetuning.follow(replace(source, channels=["t2w", "ct"], normalization=[]), source, "LPS")
    assert [rule["scheme"] for rule in plan.normalization] == ["masked_zscore", "ct"]


@pytest.mark.slow
@pytest.mark.parametrize("source", [SLICES, RESIDUAL])
def test_an_import_is_fine_tuned_on_other_channels_and_classes(source, recorded, dataset, tmp_path):
    weights = imported(recorded / "results" / source, tmp_path / "run") / "models/model.pt"
    job = harness.train(dataset, tmp_path / "tuned", pretrained=weights, epochs=1, steps_per_epoch=2).succeed()
    before, after = Plan.beside(weights), Plan.beside(job.folder / "models/model.pt")
    assert after.network == {**before.network, "in_channels": 1, "out_channels": 3} and not after.imported
    first, key = (
        torch.load(job.folder / "checkpoints/step_000000000.pt", weights_only=True),
        "decoder.transpconvs.0.weight",
    )
    assert torch.equal(first["network"][key], torch.load(weights, weights_only=True)[key])


@pytest.fixture
def python():
    if not os.access(found := os.environ.get("RANKWISE_NNUNET_PYTHON", ""), os.X_OK):
        pytest.skip("set RANKWISE_NNUNET_PYTHON to an interpreter that has nnunetv2")
    return found


@pytest.mark.real_data
@pytest.mark.parametrize("name", nnunet_models.REAL)
def test_masks_of_real_scans_equal_nnunets(name, python, real_data, tmp_path):
    nnunet_models.call(python, tmp_path, [nnunet_models.training_call(real_data, tmp_path, name)])
    print(found := nnunet_models.compare(python, real_data, tmp_path, name, cases=1 if "Head" in name else 2))
    for what, (share, voxels) in found.items():
        assert share >= LEAST_AGREEMENT and voxels > 500, what


@pytest.mark.real_data
def test_fine_tuning_on_ten_cases_beats_training_from_scratch(python, real_data, tmp_path):
    """nnU-Net has learnt from other patients. Both sides have the same network, samples and steps."""
    raw = nnunet_models.copy_cases(real_data / "ACDC", tmp_path / "raw/Dataset104_Chest", slice(80))
    arguments = {"raw": raw, "results": tmp_path / "results", "configurations": {"3d_fullres": nnunet_models.CHEST}}
    nnunet_models.call(python, tmp_path, [("train", {**arguments, "steps": 500})])
    weights = imported(tmp_path / "results", tmp_path / "import", "any") / "models/model.pt"
    data = nnunet_models.copy_cases(real_data / "ACDC", tmp_path / "new", slice(-30, None))
    names = sorted(path.name.removesuffix(".nii.gz") for path in data.glob("labelsTr/*"))
    (data / "splits_final.json").write_text(json.dumps([{"train": names[:10], "val": names[10:]}]))

    def dice(name, **flags):
        flags |= {"quick": True, "epochs": 8, "val_interval": 8, "precision": "fp32", "num_workers": 0}
        job = harness.start("train", data, tmp_path / name, **flags).succeed()
        return harness.records(job.folder, "validation")[-1]["mean_dice"]

    tuned, width = dice("tuned", pretrained=weights), {"network_def#filters": nnunet_models.CHEST["features"]}
    scratch = dice("scratch", plan=tmp_path / "tuned/models/plan.json", overlay=width)
    print(tuned, scratch)
    assert tuned > scratch + 0.02

"""What commits 37923a1 and 4877515 made keeps working: plans, stopped runs, predictions and packed bundles."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

import harness
from rankwise import Plan, Predictor
from rankwise_tools.importing.command import import_model
from rankwise_tools.results.report import report
from rankwise_tools.sharing.export import export
from rankwise_tools.sharing.pack import pack
from rankwise_tools.sharing.verify import verify
from released import runs

RECORDED = json.loads((runs.HERE / "recorded.json").read_text())
for section, entries in json.loads((runs.HERE / "recorded_4877515.json").read_text()).items():
    RECORDED[section] = RECORDED.get(section, {}) | entries
# Each release's finished run, and the bundle that it packed of that.
PACKED = {"finished": "packed", "finished_4877515": "packed_4877515"}


def slow(*cases):
    return [pytest.param(*case if isinstance(case, tuple) else [case], marks=pytest.mark.slow) for case in cases]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Holds the phantoms, a user's copies of the released bundles, and the finished runs."""
    folder = tmp_path_factory.mktemp("released")
    for name in ("data", "bundles", "bundles_4877515", *PACKED):
        runs.unpack(name, folder)
    for bundle in folder.glob("bundles*/*"):
        shutil.copy(harness.ROOT / "LICENSE", bundle)
    return folder


@pytest.fixture
def model(root):
    return root / "finished/models/model.pt"


def assert_outcome(job, expected):
    assert runs.differences(runs.outcome(job.succeed().folder), expected) == {}


def assert_masks(folder, expected):
    assert runs.share_that_differs(runs.masks(folder), runs.masks(expected)) <= runs.MASK_TOLERANCE


def assert_holds(ours, released):
    """Later releases may add keys."""
    if isinstance(released, dict):
        for key, value in released.items():
            assert_holds(ours[key], value)
    elif isinstance(released, list):
        for pair in zip(ours, released, strict=True):
            assert_holds(*pair)
    else:
        assert ours == pytest.approx(released)


def assert_plan(content, name):
    assert_holds(content, {key: value for key, value in RECORDED["plans"][name].items() if key != "format_version"})


@pytest.mark.parametrize(
    "name",
    [
        "dynunet",
        *slow("dynunet_quick", "quick_4877515", "averaged_4877515"),
        *slow("brats", "brats_quick", "btcv", "btcv_quick", "pretrain", "pretrain_quick"),
    ],
)
def test_a_seed_gives_the_released_losses_and_plan(root, tmp_path, name):
    as_released = {"optimizer#_target_": "torch.optim.AdamW"} if "quick" in name and "pretrain" not in name else {}
    as_released |= {"network_def#res_block": False} if name in ("dynunet_quick", "quick_4877515") else {}
    assert_outcome(runs.start(name, root, tmp_path, **as_released), RECORDED["fresh"][name])
    assert_plan(json.loads((tmp_path / "models/plan.json").read_text()), name)


@pytest.mark.parametrize(
    "name",
    [
        *("dynunet", "dynunet_quick", "dynunet_4877515", "averaged_4877515", "quick_4877515"),
        *slow("dynunet_regions", "brats", "btcv", "pretrain"),
    ],
)
def test_a_stopped_run_continues(root, tmp_path, name):
    run = runs.unpack(name, tmp_path)
    before = harness.records(run)
    job = runs.start(name, root, run)
    assert_outcome(job, RECORDED["continued"][name])
    if name == "averaged_4877515":
        assert runs.weight_sums(run) == pytest.approx(RECORDED["weights"][name], abs=2e-3)
        assert f"Counted {len(harness.losses(run))} steps." in job.output
    assert harness.records(run)[: runs.STOPS[name]] == before  # with their times, so they were not run again
    assert [start["step"] for start in json.loads((run / "run.json").read_text())["starts"]] == [0, runs.STOPS[name]]
    assert harness.status(run)["state"] == "finished"


@pytest.mark.slow
def test_a_new_run_of_regions_with_an_ignore_label_has_todays_loss_on_any_ranks(root, tmp_path):
    one, two = (runs.start("dynunet_regions", root, tmp_path / f"{n}", ranks=n, epochs=1).succeed() for n in (1, 2))
    assert harness.losses(one.folder)[0] > RECORDED["fresh"]["dynunet_regions"]["loss"][0] + 0.1
    assert harness.losses(two.folder) == pytest.approx(harness.losses(one.folder), abs=1e-5)


@pytest.mark.parametrize("name", ["dynunet_regions", *slow("dynunet", "averaged_4877515")])
def test_a_continued_run_is_stopped_and_continued_again(root, tmp_path, name):
    run = runs.unpack(name, tmp_path)
    stop = harness.mishap("SIGTERM", 8, tmp_path)
    assert runs.start(name, root, run, overlay=stop).wait().codes == [75]
    assert_outcome(runs.start(name, root, run), RECORDED["fresh"][name])
    assert [start["step"] for start in json.loads((run / "run.json").read_text())["starts"]] == [0, 7, 8]


@pytest.mark.parametrize(
    ("name", "id", "value"),
    [
        ("dynunet", "loss#loss#lambda_ce", 0.5),
        ("dynunet", "optimizer#momentum", 0.9),
        ("dynunet", "patch_transforms#0#scale_prob", 0.9),
        ("dynunet_4877515", "optimizer#momentum", 0.9),
        *slow(
            ("dynunet", "device_transforms#0#transforms#1#channel_prob", 0.9),
            ("dynunet", "preprocessing#transforms#0#crop", False),
            ("dynunet", "lr_scheduler#power", 0.5),
            ("dynunet", "max_grad_norm", 1),
            ("dynunet_4877515", "preprocessing#transforms#0#crop", False),
        ),
    ],
)
def test_a_stopped_run_refuses_a_change(root, tmp_path, name, id, value):
    run = runs.unpack(name, tmp_path)
    error = runs.start(name, root, run, overlay={id: value}).wait().error
    assert "Cannot continue" in error and id.rpartition("#")[2] in error
    assert len(harness.losses(run)) == runs.STOPS[name]


@pytest.mark.parametrize("name", PACKED)
def test_a_finished_run_stays_finished(root, tmp_path, name):
    run = runs.unpack(name, tmp_path)
    before = (run / "models/model.pt").read_bytes(), harness.records(run)
    assert "nothing to do" in runs.start(name, root, run).succeed().output
    assert ((run / "models/model.pt").read_bytes(), harness.records(run)) == before


@pytest.mark.parametrize("name", RECORDED["plans"])
def test_old_plans_load_whole(tmp_path, name):
    (tmp_path / "plan.json").write_text(json.dumps(RECORDED["plans"][name]))
    Plan.load(tmp_path / "plan.json").save(tmp_path / "again.json")
    assert_plan(json.loads((tmp_path / "again.json").read_text()), name)


@pytest.mark.slow
def test_an_old_plan_trains(root, tmp_path):
    (tmp_path / "plan.json").write_text(json.dumps(RECORDED["plans"]["dynunet"]))
    job = runs.start("dynunet", root, tmp_path / "run", plan=tmp_path / "plan.json")
    assert_outcome(job, RECORDED["fresh"]["dynunet"])


def test_an_old_imported_plan_gives_nnunets_masks(tmp_path):
    shutil.unpack_archive(harness.TESTS / "nnunet_models.zip", tmp_path)
    import_model(str(tmp_path / runs.NNUNET), str(tmp_path / "run"), folds="0", storage_order="any")
    (tmp_path / "run/models/plan.json").write_text(json.dumps(RECORDED["plans"]["imported_4877515"]))
    with pytest.warns(UserWarning, match="storage order"):
        predictor = Predictor.load(tmp_path / "run", "cpu", "fp32")
    expected = runs.masks(tmp_path / "masks/plain")
    channels = {name: sorted(tmp_path.glob(f"images/Dataset001_Thick/{name[:5]}_*")) for name in expected}
    with pytest.warns(UserWarning, match="wrong unless the training files had its storage order, LPS"):
        found = {name: predictor.predict(files).get_fdata() for name, files in channels.items()}
    assert runs.share_that_differs(found, expected) <= runs.MASK_TOLERANCE


@pytest.mark.parametrize("name", [*PACKED, *slow("brats", "btcv")])
def test_old_models_give_their_masks_and_scores(root, tmp_path, name):
    run = runs.unpack(name, tmp_path)
    for task in ("inference", "evaluate"):
        runs.start(name, root, tmp_path / task, task, checkpoint=run / "models/model.pt").succeed()
    assert_masks(tmp_path / "inference", run / "predictions")
    assert runs.table(tmp_path / "evaluate") == pytest.approx(RECORDED["tables"][name], **runs.TABLE_TOLERANCE)


def test_a_folder_of_old_predictions_is_completed(root, model, tmp_path):
    folder = shutil.copytree(root / "finished/predictions", tmp_path / "predictions")
    (folder / "case_001.nii.gz").unlink()
    runs.start("finished", root, folder, "inference", checkpoint=model).succeed()
    assert_masks(folder, root / "finished/predictions")


def test_an_old_model_is_fine_tuned(root, model, tmp_path):
    assert_outcome(runs.start("fine_tuned", root, tmp_path, pretrained=model), RECORDED["fresh"]["fine_tuned"])


def test_an_old_run_is_exported_and_reported(root, model, tmp_path):
    export(str(root / "finished"), str(tmp_path), "torchscript")
    extra = {"plan.json": ""}
    exported = torch.jit.load(tmp_path / "model.ts", _extra_files=extra)
    assert_plan(json.loads(extra["plan.json"]), "finished")
    weights = {name.removeprefix("network."): tensor for name, tensor in exported.state_dict().items()}
    torch.testing.assert_close(weights, torch.load(model, weights_only=True), atol=0, rtol=0)
    report(str(root / "finished"), output=tmp_path / "report.html")
    page, validation = (tmp_path / "report.html").read_text(), harness.records(root / "finished", "validation")[-1]
    assert f"{validation['mean_dice']:.4f}" in page and "lesion" in page and "data:image/" in page


def predict_alone(bundle, root, output):
    """In a new process, where the bundle's own copy of the code comes first."""
    flags = ["--dataset_dir", root / "data/mr/imagesTr", "--output_dir", output, "--precision", "fp32"]
    words = ["-m", "monai.bundle", "run", "--config_file", bundle / "configs/inference.json", *flags]
    result = subprocess.run([sys.executable, "-E", *words], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    assert list(bundle.glob("rankwise/__pycache__/*.pyc")), "another copy of the code ran"


@pytest.mark.parametrize("bundle_is_there", [True, *slow(False)])
@pytest.mark.parametrize("name", PACKED)
def test_an_old_run_is_packed(root, tmp_path, name, bundle_is_there):
    run = root / name if bundle_is_there else runs.unpack(name, tmp_path)
    pack(str(run), str(tmp_path / "model.zip"))
    shutil.unpack_archive(tmp_path / "model.zip", tmp_path)
    images = root / "data/mr/imagesTr"
    harness.start("inference", images, tmp_path / "masks", bundle=tmp_path / "model", precision="fp32").succeed()
    assert_masks(tmp_path / "masks", run / "predictions")


@pytest.mark.parametrize("run", PACKED)
def test_a_predictor_opens_the_old_run_and_packed_bundle(root, run):
    expected = runs.masks(root / run / "predictions")
    for model in (root / run, runs.HERE / f"{PACKED[run]}.zip"):
        predictor = Predictor.load(model, precision="fp32")
        found = {name: predictor.predict(root / "data/mr/imagesTr" / name).get_fdata() for name in expected}
        assert runs.share_that_differs(found, expected) <= runs.MASK_TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(("run", "packed"), PACKED.items())
def test_the_old_packed_bundle_verifies_and_predicts_with_its_own_code(root, tmp_path, capsys, run, packed):
    verify(str(runs.HERE / f"{packed}.zip"))
    assert f"{packed} passed." in capsys.readouterr().out
    shutil.unpack_archive(runs.HERE / f"{packed}.zip", tmp_path)
    predict_alone(tmp_path / packed, root, tmp_path / "masks")
    assert_masks(tmp_path / "masks", root / run / "predictions")


@pytest.mark.parametrize("name", runs.OVERRIDES)
def test_released_ids_override_training(root, tmp_path, name):
    assert_outcome(runs.start("overridden", root, tmp_path, overlay=runs.OVERRIDES[name]), RECORDED["fresh"][name])


@pytest.mark.slow
@pytest.mark.parametrize("name", runs.OVERRIDES)
def test_released_ids_override_training_as_flags(root, tmp_path, name):
    flags = {id: repr(value) for id, value in runs.OVERRIDES[name].items()}
    assert_outcome(runs.start("overridden", root, tmp_path, **flags), RECORDED["fresh"][name])


def test_released_ids_override_evaluation(root, model, tmp_path):
    overlay = {**runs.EVALUATION_OVERRIDES, "score_seen": True}  # they choose a fold that it was trained on
    runs.start("finished", root, tmp_path, "evaluate", checkpoint=model, overlay=overlay).succeed()
    assert runs.table(tmp_path) == pytest.approx(RECORDED["tables"]["overridden"], **runs.TABLE_TOLERANCE)


@pytest.mark.parametrize("overlap", ["inferer#overlap", *slow("overlap", "options#overlap")])
def test_released_ids_override_inference(root, model, tmp_path, overlap):
    note = {"_target_": "released.runs.NoteBatches", "path": str(tmp_path / "batches")}
    overlay = {**runs.INFERENCE_OVERRIDES, "inferer#batch_size": 3, "+handlers": [note]}
    overlay[overlap] = overlay.pop("inferer#overlap")
    runs.start("finished", root, tmp_path / "masks", "inference", checkpoint=model, overlay=overlay).succeed()
    assert_masks(tmp_path / "masks", root / "finished/overridden")
    assert max(map(int, (tmp_path / "batches").read_text().split())) == 3

"""What commit 37923a1 made keeps working: its configs, plans, stopped runs, predictions and packed bundles."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

import harness
from rankwise import Plan, Predictor
from rankwise_tools.results.report import report
from rankwise_tools.sharing.export import export
from rankwise_tools.sharing.pack import pack
from rankwise_tools.sharing.verify import verify
from released import runs

RECORDED = json.loads((runs.HERE / "recorded.json").read_text())
EITHER_CONFIGS = pytest.mark.parametrize("old_configs", [False, True], ids=["new_configs", "old_configs"])


def slow(*cases):
    return [pytest.param(*case if isinstance(case, tuple) else [case], marks=pytest.mark.slow) for case in cases]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Holds the phantoms, a user's copy of the released bundles, and the finished run."""
    folder = tmp_path_factory.mktemp("released")
    for bundle in shutil.copytree(runs.HERE / "bundles", folder / "bundles").iterdir():
        shutil.copy(harness.ROOT / "LICENSE", bundle)
    runs.unpack("data", folder)
    runs.unpack("finished", folder)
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
    ["dynunet", *slow("dynunet_quick", "brats", "brats_quick", "btcv", "btcv_quick", "pretrain", "pretrain_quick")],
)
def test_a_seed_gives_the_released_losses_and_plan(root, tmp_path, name):
    assert_outcome(runs.start(name, root, tmp_path), RECORDED["fresh"][name])
    assert_plan(json.loads((tmp_path / "models/plan.json").read_text()), name)


@pytest.mark.parametrize("name", slow("brats_quick", "btcv_quick", "pretrain_quick"))
def test_old_configs_train(root, tmp_path, name):
    assert_outcome(runs.start(name, root, tmp_path, old_configs=True), RECORDED["fresh"][name])


def test_old_configs_train_on_two_ranks_and_todays_configs_use_the_model(root, tmp_path):
    overlay = json.loads((root / "bundles/dynunet_ddp/configs/multi_gpu_train.json").read_text())
    job = runs.start("dynunet", root, tmp_path / "run", old_configs=True, ranks=2, overlay=overlay)
    assert_outcome(job, RECORDED["fresh"]["dynunet"])
    runs.start("dynunet", root, tmp_path / "scores", "evaluate", checkpoint=job.folder / "models/model.pt").succeed()
    best = max(harness.records(job.folder, "validation"), key=lambda record: record["mean_dice"])
    assert harness.records(tmp_path / "scores", "validation")[0]["dice"] == pytest.approx(best["dice"], abs=3e-3)


@EITHER_CONFIGS
@pytest.mark.parametrize("name", ["dynunet", "dynunet_quick", *slow("dynunet_regions", "brats", "btcv", "pretrain")])
def test_a_stopped_run_continues(root, tmp_path, name, old_configs):
    run = runs.unpack(name, tmp_path)
    before = harness.records(run)
    assert_outcome(runs.start(name, root, run, old_configs=old_configs), RECORDED["continued"][name])
    assert harness.records(run)[: runs.STOPS[name]] == before  # with their times, so they were not run again
    assert [start["step"] for start in json.loads((run / "run.json").read_text())["starts"]] == [0, runs.STOPS[name]]
    assert harness.status(run)["state"] == "finished"


@pytest.mark.slow
def test_a_new_run_of_regions_with_an_ignore_label_has_todays_loss_on_any_ranks(root, tmp_path):
    one, two = (runs.start("dynunet_regions", root, tmp_path / f"{n}", ranks=n, epochs=1).succeed() for n in (1, 2))
    assert harness.losses(one.folder)[0] > RECORDED["fresh"]["dynunet_regions"]["loss"][0] + 0.1
    assert harness.losses(two.folder) == pytest.approx(harness.losses(one.folder), abs=1e-5)


@pytest.mark.parametrize("name", ["dynunet_regions", *slow("dynunet")])
def test_a_run_that_old_configs_continued_goes_on_under_todays(root, tmp_path, name):
    run = runs.unpack(name, tmp_path)
    stop = harness.mishap("SIGTERM", 8, tmp_path)
    assert runs.start(name, root, run, old_configs=True, overlay=stop).wait().codes == [75]
    assert_outcome(runs.start(name, root, run), RECORDED["fresh"][name])
    assert [start["step"] for start in json.loads((run / "run.json").read_text())["starts"]] == [0, 7, 8]


@pytest.mark.parametrize(
    ("id", "value", "old_configs"),
    [
        ("loss#loss#lambda_ce", 0.5, False),
        ("optimizer#momentum", 0.9, False),
        ("patch_transforms#0#scale_prob", 0.9, True),
        *slow(
            ("patch_transforms#0#scale_prob", 0.9, False),
            ("device_transforms#0#transforms#1#channel_prob", 0.9, False),
            ("preprocessing#transforms#0#crop", False, False),
            ("lr_scheduler#power", 0.5, False),
            ("max_grad_norm", 1, False),
            ("loss#loss#lambda_ce", 0.5, True),
            ("optimizer#momentum", 0.9, True),
        ),
    ],
)
def test_a_stopped_run_refuses_a_change(root, tmp_path, id, value, old_configs):
    run = runs.unpack("dynunet", tmp_path)
    error = runs.start("dynunet", root, run, old_configs=old_configs, overlay={id: value}).wait().error
    assert "Cannot continue" in error and id.rpartition("#")[2] in error
    assert len(harness.losses(run)) == runs.STOPS["dynunet"]


def test_a_finished_run_stays_finished(root, tmp_path):
    run = runs.unpack("finished", tmp_path)
    before = (run / "models/model.pt").read_bytes(), harness.records(run)
    assert "nothing to do" in runs.start("finished", root, run).succeed().output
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


@EITHER_CONFIGS
@pytest.mark.parametrize("name", ["finished", *slow("brats", "btcv")])
def test_old_models_give_their_masks_and_scores(root, tmp_path, name, old_configs):
    run = runs.unpack(name, tmp_path)
    for task in ("inference", "evaluate"):
        runs.start(name, root, tmp_path / task, task, old_configs, checkpoint=run / "models/model.pt").succeed()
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
def test_an_old_run_is_packed(root, tmp_path, bundle_is_there):
    run = root / "finished" if bundle_is_there else runs.unpack("finished", tmp_path)
    pack(str(run), str(tmp_path / "model.zip"))
    shutil.unpack_archive(tmp_path / "model.zip", tmp_path)
    images = root / "data/mr/imagesTr"
    harness.start("inference", images, tmp_path / "masks", bundle=tmp_path / "model", precision="fp32").succeed()
    assert_masks(tmp_path / "masks", run / "predictions")


def test_the_old_packed_bundle_predicts_with_todays_code(root, tmp_path):
    shutil.unpack_archive(runs.HERE / "packed.zip", tmp_path)
    shutil.rmtree(tmp_path / "packed/rankwise")
    images = root / "data/mr/imagesTr"
    harness.start("inference", images, tmp_path / "masks", bundle=tmp_path / "packed", precision="fp32").succeed()
    assert_masks(tmp_path / "masks", root / "finished/predictions")


def test_a_predictor_opens_the_old_run_and_packed_bundle(root):
    expected = runs.masks(root / "finished/predictions")
    for model in (root / "finished", runs.HERE / "packed.zip"):
        predictor = Predictor.load(model, precision="fp32")
        found = {name: predictor.predict(root / "data/mr/imagesTr" / name).get_fdata() for name in expected}
        assert runs.share_that_differs(found, expected) <= runs.MASK_TOLERANCE


@pytest.mark.slow
def test_the_old_packed_bundle_verifies_and_predicts_with_its_own_code(root, tmp_path, capsys):
    verify(str(runs.HERE / "packed.zip"))
    assert "packed passed." in capsys.readouterr().out
    shutil.unpack_archive(runs.HERE / "packed.zip", tmp_path)
    predict_alone(tmp_path / "packed", root, tmp_path / "masks")
    assert_masks(tmp_path / "masks", root / "finished/predictions")


@pytest.mark.parametrize("name", runs.OVERRIDES)
def test_released_ids_override_training(root, tmp_path, name):
    assert_outcome(runs.start("overridden", root, tmp_path, overlay=runs.OVERRIDES[name]), RECORDED["fresh"][name])


@pytest.mark.slow
@pytest.mark.parametrize("name", runs.OVERRIDES)
def test_released_ids_override_training_as_flags(root, tmp_path, name):
    flags = {id: repr(value) for id, value in runs.OVERRIDES[name].items()}
    assert_outcome(runs.start("overridden", root, tmp_path, **flags), RECORDED["fresh"][name])


def test_released_ids_override_evaluation(root, model, tmp_path):
    runs.start("finished", root, tmp_path, "evaluate", checkpoint=model, overlay=runs.EVALUATION_OVERRIDES).succeed()
    assert runs.table(tmp_path) == pytest.approx(RECORDED["tables"]["overridden"], **runs.TABLE_TOLERANCE)


@pytest.mark.parametrize("overlap", ["inferer#overlap", *slow("overlap", "options#overlap")])
def test_released_ids_override_inference(root, model, tmp_path, overlap):
    note = {"_target_": "released.runs.NoteBatches", "path": str(tmp_path / "batches")}
    overlay = {**runs.INFERENCE_OVERRIDES, "inferer#batch_size": 3, "+handlers": [note]}
    overlay[overlap] = overlay.pop("inferer#overlap")
    runs.start("finished", root, tmp_path / "masks", "inference", checkpoint=model, overlay=overlay).succeed()
    assert_masks(tmp_path / "masks", root / "finished/overridden")
    assert max(map(int, (tmp_path / "batches").read_text().split())) == 3


def test_the_released_config_files_are_still_there():
    assert set(harness.files_in(runs.HERE / "bundles")) <= set(harness.files_in(harness.ROOT / "bundles"))

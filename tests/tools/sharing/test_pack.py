"""`rankwise pack` and `rankwise verify`."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch

import environments
import harness
from rankwise import UserError
from rankwise.files import sha256
from rankwise.segmentation.report.table import read_table, write_table
from rankwise_tools import catalogue
from rankwise_tools.data import phantoms
from rankwise_tools.sharing.pack import pack
from rankwise_tools.sharing.verify import verify

OWN_CODE = {
    "lab/__init__.py": "",
    "lab/nets.py": """
import torch
from .blocks import block
class Net(torch.nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__(block(inputs, 4), torch.nn.Conv3d(4, outputs, 1))
def make(inputs, outputs):
    return Net(inputs, outputs)
""",
    "lab/blocks.py": "import torch, pytest\ndef block(a, b):\n    return torch.nn.Conv3d(a, b, 3, padding=1)\n",
    "lab/unrelated.py": "",
    "tweaks.py": "def negate(x):\n    return -x\n",
}

COLLEAGUE = """
import importlib.util, sys, torch, monai.bundle
assert importlib.util.find_spec("rankwise") is None
monai.bundle.download(name="model", url=sys.argv[1], bundle_dir="zoo")
state, saved = monai.bundle.load("model", bundle_dir="zoo").state_dict(), torch.load(sys.argv[2])
assert state.keys() == saved.keys() and all(torch.equal(state[key], saved[key]) for key in saved)
"""


def unpack(run, folder, **flags):
    pack(str(run), str(folder / "model.zip"), **flags)
    shutil.unpack_archive(folder / "model.zip", folder)
    return folder / "model"


def read(path):
    return json.loads(path.read_text())


def predictions(folder):
    found = {path.name: np.asarray(nib.load(path).dataobj) for path in folder.glob("*.nii.gz")}
    assert found
    return found


def predict(images, output, **flags):
    return predictions(harness.start("inference", images, output, **flags).succeed().folder)


def arrive(run, images, folder):
    """Pack a run, and predict with it where only MONAI and the packages in its metadata are installed."""
    needed = read(unpack(run, folder) / "configs" / "metadata.json")["required_packages_version"]
    environment = environments.create(folder / "venv", ["monai", *(f"{n}=={v}" for n, v in needed.items())])
    (home := folder / "home").mkdir()
    environments.run(
        environment, "python", "-c", COLLEAGUE, (folder / "model.zip").as_uri(), run / "models/model.pt", cwd=home
    )
    words = ["--config_file", "zoo/model/configs/inference.json", "--dataset_dir", images, "--output_dir", "out"]
    environments.run(environment, "python", "-m", "monai.bundle", "run", *words, cwd=home)
    return environment, predictions(home / "out")


@pytest.fixture(scope="module")
def packed(reference_run, tmp_path_factory):
    return unpack(reference_run, tmp_path_factory.mktemp("packed"), version="1.2.0", authors="@lab")


def test_metadata_and_card_describe_the_run(packed, reference_run):
    metadata, plan = read(packed / "configs/metadata.json"), read(reference_run / "models/plan.json")
    last = harness.records(reference_run, "validation")[-1]["mean_dice"]
    output = metadata["network_data_format"]["outputs"]["pred"]
    assert output["channel_def"] == {"0": "background", "1": "organ", "2": "lesion"}
    assert output["spatial_shape"] == plan["patch_size"]
    assert metadata["eval_metrics"]["mean_dice"] == round(last, 4)
    assert metadata["pytorch_version"] == torch.__version__.partition("+")[0]
    assert list(metadata["changelog"]) == [metadata["version"]] == ["1.2.0"]
    assert f"Mean Dice is {last:.4f} over 2 cases" in (packed / "docs/README.md").read_text()
    training = read(packed / "configs/train.json")
    assert training["epochs"] == 2 and training["network_def"]["filters"] == plan["network"]["filters"]


def test_nothing_local_is_packed(packed, reference_run, dataset):
    secrets = [str(dataset.parent), str(harness.ROOT), sys.prefix, reference_run.name, "case_00"]
    for name in harness.files_in(packed):
        assert not [secret for secret in secrets if secret.encode() in (packed / name).read_bytes()], name


def test_what_the_plan_was_made_from_stays_behind(packed, reference_run):
    plan = read(reference_run / "models/plan.json")
    del plan["data"]["planning"], plan["data"]["seen"]
    assert read(packed / "models/plan.json") == plan


def test_a_zip_is_verified(packed, capsys):
    verify(str(packed.with_suffix(".zip")))
    outcomes = dict(reversed(line.split()[:2]) for line in capsys.readouterr().out.splitlines())
    assert {outcomes[c] for c in ("check_properties", "verify_net_in_out", "load", "ckpt_export", "prediction")} == {
        "ok"
    }


@pytest.mark.slow
def test_verify_notices_weights_that_do_not_fit_and_leaves_the_folder_alone(packed, tmp_path):
    bundle = Path(shutil.copytree(packed, tmp_path / "model"))
    torch.save(dict(list(torch.load(bundle / "models/model.pt").items())[1:]), bundle / "models/model.pt")
    before = harness.files_in(bundle)
    with pytest.raises(UserError, match=r"load: .*does not hold"):
        verify(str(bundle))
    assert harness.files_in(bundle) == before


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("LICENSE", None, "lacks LICENSE"),
        ("models/model.pt", None, "lacks models/model.pt"),
        ("configs/metadata.json", {"version": "2.0.0"}, "changelog"),
        ("configs/metadata.json", {"pytorch_version": "2.13.0+cpu"}, "pytorch_version"),
        ("models/plan.json", {"patch_size": "large"}, "patch_size"),
    ],
)
def test_verify_names_what_is_wrong(file, change, message, packed, tmp_path):
    path = shutil.copytree(packed, tmp_path / "model") / file
    path.write_text(json.dumps(read(path) | change)) if change else path.unlink()
    with pytest.raises(UserError, match=message):
        verify(str(tmp_path / "model"))


def test_verify_refuses_a_broken_zip(packed, tmp_path):
    (tmp_path / "cut.zip").write_bytes(packed.with_suffix(".zip").read_bytes()[:9000])
    with zipfile.ZipFile(tmp_path / "flat.zip", "w") as archive:
        archive.writestr("LICENSE", "")
        archive.writestr("configs/metadata.json", "{}")
    for name, message in (("cut", "Cannot unpack"), ("absent", "Cannot unpack"), ("flat", "one folder")):
        with pytest.raises(UserError, match=message):
            verify(str(tmp_path / f"{name}.zip"))


def test_pack_refuses_bad_arguments_and_loses_nothing(reference_run, packed, tmp_path):
    (tmp_path / "notes.zip").write_text("mine")
    for run, flags, message in (
        (tmp_path, {}, "There is no .*model.pt"),
        (reference_run, {"output": None}, "--output"),
        (reference_run, {"output": str(tmp_path / "notes.zip")}, "no packed bundle"),
        (reference_run, {"version": "one"}, "--version"),
        (reference_run, {"name": "../up"}, "--name"),
    ):
        with pytest.raises(UserError, match=message):
            pack(str(run), **{"output": str(tmp_path / "new.zip"), **flags})
    assert harness.files_in(tmp_path) == ["notes.zip"] and (tmp_path / "notes.zip").read_text() == "mine"
    before = packed.with_suffix(".zip").read_bytes()
    pack(str(reference_run), str(packed.with_suffix(".zip")), version="1.2.0", authors="@lab")
    assert packed.with_suffix(".zip").read_bytes() == before


@pytest.mark.parametrize("value", ["/data/atlases/mean.nii", "$open('/srv/site/notes')", "case_003"])
def test_a_recipe_that_would_leak_is_refused_until_an_overlay_mends_it(value, reference_run, tmp_path):
    run = Path(shutil.copytree(reference_run, tmp_path / "run"))
    record = read(run / "run.json")
    record["config"] |= {"extra_transforms": [{"_target_": "Identityd", "keys": value}], "root": "/data/private/"}
    (run / "run.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match=r"extra_transforms#0#keys.*--overlay"):
        unpack(run, tmp_path)
    (tmp_path / "overlay.json").write_text('{"extra_transforms": []}')
    training = read(unpack(run, tmp_path, overlay=str(tmp_path / "overlay.json")) / "configs/train.json")
    assert training["extra_transforms"] == [] and "root" not in training


def test_paths_written_into_a_copied_bundle_stay_behind(reference_run, tmp_path):
    mine = shutil.copytree(catalogue.find("dynunet_ddp"), tmp_path / "mine")
    for path in (mine / "configs/train.json", mine / "configs/inference.json"):
        path.write_text(json.dumps(read(path) | {"dataset_dir": "/data/site/scans"}))
    bundle = unpack(reference_run, tmp_path, bundle=str(mine))
    assert not any("/data/site" in path.read_text() for path in bundle.glob("configs/*"))


def test_class_names_stay_text(reference_run, tmp_path):
    run = Path(shutil.copytree(reference_run, tmp_path / "run"))
    plan = run / "models/plan.json"
    plan.write_text(plan.read_text().replace('"organ"', '"%fat"').replace('"lesion"', '"a|<b>"'))
    bundle = unpack(run, tmp_path)
    assert r"| a\|\<b\> | 2 |" in (bundle / "docs/README.md").read_text()
    harness.start_ranks(load_network, bundle).succeed()


def load_network(bundle):
    import monai.bundle

    assert isinstance(monai.bundle.load(bundle.name, bundle_dir=bundle.parent), torch.nn.Module)


def test_a_cross_validation_predicts_with_all_folds(dataset, reference_run, tmp_path):
    shutil.copytree(reference_run, tmp_path / "cv/fold_0")
    harness.train(dataset, tmp_path / "cv/fold_1", fold=1, seed=1).succeed()
    rows = [{"case": f"case_00{n}", "class": "organ", "dice": n / 4, "hd95": 1.0, "surface_dice": 1.0} for n in (1, 2)]
    write_table(tmp_path / "cv/cases.csv", rows)
    folds = [str(tmp_path / f"cv/fold_{k}/models/model_final.pt") for k in (0, 1)]
    assert "eval_metrics" not in read(unpack(tmp_path / "cv", tmp_path) / "configs/metadata.json")
    for weights in map(Path, folds):
        (weights.parents[1] / "out_of_fold").mkdir()
        (weights.parents[1] / "out_of_fold/source.json").write_text(json.dumps({"sha256": sha256(weights)}))
    bundle = unpack(tmp_path / "cv", tmp_path)
    assert read(bundle / "configs/metadata.json")["eval_metrics"]["mean_dice"] == 0.375
    assert not any("seen" in read(plan)["data"] for plan in bundle.rglob("plan.json"))
    images = dataset / "imagesTr"
    ours = predict(images, tmp_path / "packed", bundle=bundle)
    np.testing.assert_equal(ours, predict(images, tmp_path / "both", checkpoint=folds))
    alone = predict(images, tmp_path / "first", checkpoint=folds[0])
    assert any((ours[name] != alone[name]).any() for name in ours)
    write_table(tmp_path / "cv/cases_postprocessed.csv", rows[1:])
    (tmp_path / "cv/summary.json").write_text('{"largest_component": ["organ"]}')
    unpack(tmp_path / "cv", tmp_path)
    assert read(bundle / "configs/metadata.json")["eval_metrics"]["mean_dice"] == 0.375
    assert read(bundle / "configs/inference.json")["largest_component"] == ["organ"]
    (tmp_path / "cv/fold_1/status.json").write_text('{"state": "stopped"}')
    with pytest.raises(UserError, match="fold_1 is stopped"):
        unpack(tmp_path / "cv", tmp_path)


def test_a_packed_bundle_scores_every_case_of_new_data(packed, dataset, tmp_path):
    copy = shutil.copytree(packed, tmp_path / "copy" / packed.name)  # evaluation may calibrate it
    harness.start("evaluate", dataset, tmp_path, bundle=copy).succeed()
    assert len({row["case"] for row in read_table(tmp_path / "cases.csv")}) == 10


def run_with_path(folder, words):
    sys.path.append(str(folder))
    harness.bundle_main(words)


def with_own_code(task, folder, overlay, **flags):
    words = ["run", f"--config_file={harness.configs(task, overlay=overlay)!r}", *harness.as_flags(flags)]
    harness.start_ranks(run_with_path, folder / "code", words).succeed()
    return flags["output_dir"]


@pytest.mark.parametrize("target", ["lab.nets.Net", pytest.param("lab.nets.make", marks=pytest.mark.slow)])
def test_a_users_own_code_travels(target, dataset, tmp_path):
    for name, source in OWN_CODE.items():
        (tmp_path / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "code" / name).write_text(source)
    negate = {"_target_": "Lambdad", "keys": "image", "func": "$lambda x: flip(x)", "track_meta": False}
    overlay = {
        "+imports": ["$from tweaks import negate as flip"],
        "network_def": {"_target_": target, "inputs": 1, "outputs": "$@active_plan.out_channels"},
        "+preprocessing#transforms": [negate],
    }
    run = with_own_code("train", tmp_path, overlay, dataset_dir=dataset, output_dir=tmp_path / "run", **harness.TINY)
    flags = {"dataset_dir": dataset / "imagesTr", "checkpoint": run / "models/model.pt"}
    before = predictions(with_own_code("inference", tmp_path, overlay, output_dir=tmp_path / "before", **flags))
    harness.command("pack", run, "--output", tmp_path / "model.zip").succeed()
    shutil.unpack_archive(tmp_path / "model.zip", tmp_path)
    shutil.rmtree(tmp_path / "code")
    bundle = tmp_path / "model"
    assert {name for name in harness.files_in(bundle) if name in OWN_CODE} == OWN_CODE.keys() - {"lab/unrelated.py"}
    assert read(bundle / "configs/metadata.json")["required_packages_version"]["pytest"] == pytest.__version__
    np.testing.assert_equal(predict(dataset / "imagesTr", tmp_path / "after", bundle=bundle), before)
    again = harness.start("train", dataset, tmp_path / "again", bundle=bundle, precision="fp32").succeed()
    assert harness.losses(again.folder) == pytest.approx(harness.losses(run), abs=1e-5)
    harness.start_ranks(load_network, bundle).succeed()


@pytest.mark.slow
def test_a_swin_bundle_predicts_and_trains_without_this_project(tmp_path):
    data = phantoms.write_brats(tmp_path / "data", cases=5, shape=(40, 48, 36))
    flags = {"bundle": "swin_unetr_brats", "quick": True, "epochs": 1, "steps_per_epoch": 2}
    run = harness.start("train", data, tmp_path / "run", **flags).succeed().folder
    before = predict(
        data, tmp_path / "before", bundle="swin_unetr_brats", checkpoint=run / "models/model.pt", overlap=0
    )
    environment, after = arrive(run, data, tmp_path)
    np.testing.assert_equal(after, before)
    words = ["--config_file", "model/configs/train.json", "--dataset_dir", data, "--output_dir", "again"]
    environments.run(environment, "python", "-m", "monai.bundle", "run", *words, cwd=tmp_path)
    assert harness.losses(tmp_path / "again") == pytest.approx(harness.losses(run), abs=1e-4)
    verify(str(tmp_path / "model.zip"))


@pytest.mark.real_data
def test_a_hippocampus_model_predicts_the_same_without_this_project(real_data, tmp_path):
    source = real_data / "Task04_Hippocampus"
    for image in sorted(source.glob("imagesTr/h*"))[:8]:
        for folder in ("imagesTr", "labelsTr"):
            (tmp_path / "data" / folder).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / folder / image.name, tmp_path / "data" / folder / image.name)
    run = harness.train(tmp_path / "data", tmp_path / "run", epochs=1, global_batch_size=2).succeed().folder
    before = predict(tmp_path / "data/imagesTr", tmp_path / "before", checkpoint=run / "models/model.pt")
    np.testing.assert_equal(arrive(run, tmp_path / "data/imagesTr", tmp_path)[1], before)


@pytest.mark.real_data
def test_metadata_meets_monais_schema(real_data, packed):
    from monai.bundle import verify_metadata

    for bundle in (*catalogue.shipped().values(), packed):
        verify_metadata(str(bundle / "configs/metadata.json"), real_data / "meta_schema_20240725.json")


@pytest.mark.slow
@pytest.mark.parametrize("name", catalogue.shipped())
def test_the_shipped_bundles_are_verified(name, capsys):
    verify(name)
    assert "ok       check_properties" in capsys.readouterr().out

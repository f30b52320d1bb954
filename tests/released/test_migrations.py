"""What earlier releases wrote, as today's code reads it."""

import json
import shutil
import zipfile
from dataclasses import replace

import pytest

import rankwise
from harness import ROOT
from rankwise import NnUNetRules, Plan, Predictor, UserError, migrations
from rankwise.reading import read_json
from rankwise_tools import catalogue
from rankwise_tools.sharing.pack import pack
from released import runs


def read(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("rankwise.networks.unet.NnUNet", "rankwise.segmentation.networks.unet.NnUNet"),
        ("rankwise.engine.losses.DiceCELoss", "rankwise.DiceCELoss"),
        ("rankwise.model.windows.SlidingWindow.from_plan", "rankwise.SlidingWindow.from_plan"),
        ("$from rankwise.train.engine.losses import DiceCELoss", "$from rankwise import DiceCELoss"),
        ("$import rankwise.transforms.grid", "$import rankwise.segmentation.transforms.grid"),
        *((name, name) for name in ("rankwise.LoadCased.from_plan", "rankwise.segmentation.data.data.Data")),
        ("mine.networks.NnUNet", "mine.networks.NnUNet"),
    ],
)
def test_a_class_is_found_after_its_module_has_moved(old, new):
    assert migrations.with_todays_names({"steps": [{"_target_": old}]}) == {"steps": [{"_target_": new}]}


def test_a_plan_that_names_old_modules_predicts(tmp_path):
    data, run = runs.unpack("data", tmp_path), runs.unpack("finished_4877515", tmp_path)
    text = (run / "models/plan.json").read_text()
    assert "rankwise.Normalized" in text
    text = text.replace("rankwise.Normalized", "rankwise.transforms.preprocess.Normalized")
    (run / "models/plan.json").write_text(text)
    predictor, expected = Predictor.load(run, precision="fp32"), runs.masks(run / "predictions")
    found = {name: predictor.predict(data / "mr/imagesTr" / name).get_fdata() for name in expected}
    assert runs.share_that_differs(found, expected) <= runs.MASK_TOLERANCE


@pytest.mark.parametrize("name", ["dynunet", "dynunet_4877515"])
def test_an_old_run_keeps_its_plan_and_names_an_edit(name, tmp_path, monkeypatch):
    data, run = runs.unpack("data", tmp_path), runs.unpack(name, tmp_path)
    (run / "checkpoints/step_000000009.pt").write_bytes(b"damaged")
    monkeypatch.delattr(NnUNetRules, "from_data")

    def prepared(**flags):
        options = rankwise.read_options(dataset_dir=str(data / "mr"), output_dir=str(run), global_batch_size=4, **flags)
        planner = rankwise.Planner(options, rankwise.Data(options), NnUNetRules(options, "dynunet_ddp"), "train")
        planner.prepare()
        return planner.plan()

    saved, plan = Plan.load(run / "models/plan.json"), prepared()
    assert plan.network["filters"][0] == 32  # as planned, before `network_def` narrows it
    assert replace(plan, network=saved.network, chain=saved.chain, data=saved.data) == saved
    assert runs.PLACE not in plan.text() and str(tmp_path) not in plan.text()
    for option, value in (("preset", "2d"), ("gpu_memory_gb", 4)):
        with pytest.raises(UserError, match=f"{option} was"):
            prepared(**{option: value})


@pytest.mark.parametrize("release", ["", "_4877515"])
def test_an_old_run_is_packed_with_its_recipe_and_todays_wiring(release, tmp_path):
    run, copy = runs.unpack(f"finished{release}", tmp_path), runs.unpack(f"bundles{release}", tmp_path) / "dynunet_ddp"
    for name, change in (("inference", {"overlap": 0.25}), ("evaluate", {"validate#inferer#overlap": 0.125})):
        path = copy / f"configs/{name}.json"
        path.write_text(json.dumps(read(path) | change | {"run": ["$@gone"]}))
    record = read(run / "run.json")
    record["config"]["job"]["gone"] = record["config"]["train"]["trainer"]["gone"] = True
    record["config"]["imports"].append("$import math")
    record["config"]["validate"]["inferer"]["stitch_memory_gb"] = 1
    (run / "run.json").write_text(json.dumps(record))
    pack(str(run), str(tmp_path / "model.zip"))
    shutil.unpack_archive(tmp_path / "model.zip", tmp_path)
    packed = {path.stem: read(path) for path in tmp_path.glob("model/configs/*.json")}
    for name in ("train", "evaluate", "inference"):
        shipped = read(catalogue.find("dynunet_ddp") / f"configs/{name}.json")
        wiring = migrations.WIRING - {"initialize", "options"}  # packing adds to those
        ids = [id for id in shipped if id.partition("#")[0] in wiring and id != "validate"]
        assert {id: packed[name][id] for id in ids} == {id: shipped[id] for id in ids}
    assert not any("gone" in json.dumps(config) or "options#tta" in config for config in packed.values())
    assert packed["train"]["learning_rate"] == 0.02 and "$import math" in packed["train"]["imports"]
    assert (packed["inference"]["overlap"], packed["inference"]["inferer"]["stitch_memory_gb"]) == (0.25, 1)
    assert packed["evaluate"]["validate#inferer#overlap"] == 0.125


@pytest.mark.parametrize("name", ["packed", "packed_4877515"])
def test_an_old_packed_bundle_is_packed_again_with_todays_code(name, tmp_path):
    shutil.unpack_archive(runs.HERE / f"{name}.zip", tmp_path)
    pack(str(tmp_path / name), str(tmp_path / "again.zip"))
    with zipfile.ZipFile(tmp_path / "again.zip") as archive:
        assert "again/rankwise/migrations.py" in archive.namelist()
    assert Predictor.load(tmp_path / "again.zip").plan == Predictor.load(tmp_path / name).plan


def test_an_earlier_inference_config_keeps_only_an_edited_chain():
    training, shipped = (
        read_json(ROOT / f"bundles/dynunet_ddp/configs/{name}.json") for name in ("train", "inference")
    )
    own = training["preprocessing"]
    edited = {**own, "transforms": own["transforms"][:-1]}
    for earlier, expected in ((own, shipped["preprocessing"]), (edited, edited)):
        assert migrations.with_todays_wiring({"preprocessing": earlier}, shipped)["preprocessing"] == expected

"""MONAI's own ways into a bundle, each in a process of its own, as a host application would be."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import monai.bundle
import nibabel as nib
import numpy as np
import pytest
import torch
from ignite.engine import Events
from monai.bundle import ConfigParser, ConfigWorkflow
from monai.fl.client import MonaiAlgo
from monai.fl.utils.exchange_object import ExchangeObject

import harness
from rankwise_tools import catalogue


@pytest.fixture
def bundle(reference_run, tmp_path):
    folder = shutil.copytree(catalogue.find("dynunet_ddp"), tmp_path / "bundle")
    shutil.copytree(reference_run / "models", folder / "models")
    return folder


def weights_of(bundle):
    return torch.load(bundle / "models/model.pt")


def build_everything(bundle, data, folder):
    touched = []

    def note(event, arguments):
        if event in ("open", "os.mkdir", "os.listdir", "os.scandir") and str(arguments[0]).startswith((data, folder)):
            touched.append(arguments[0])

    sys.addaudithook(note)
    paths = {"dataset_dir": data, "output_dir": f"{folder}/out", "cache_dir": f"{folder}/cache"}
    small = {"feature_size": 12} if "swin" in bundle.name else {}
    for kind, names in (("train", ["train"]), ("train", ["train", "evaluate"]), ("infer", ["inference"])):
        files = [bundle / "configs" / f"{name}.json" for name in names]
        if files[-1].exists():
            workflow = ConfigWorkflow(
                list(map(str, files)), workflow_type=kind, **paths, **small if kind == "train" else {}
            )
            workflow.initialize()
            workflow.initialize()
            assert workflow.check_properties() == []
    assert not touched and not torch.distributed.is_initialized()


@pytest.mark.parametrize("name", catalogue.shipped())
def test_properties_are_there_and_building_them_touches_no_data(name, dataset, tmp_path):
    before = harness.files_in(catalogue.find(name))
    harness.start_ranks(build_everything, catalogue.find(name), str(dataset), str(tmp_path)).succeed()
    assert harness.files_in(catalogue.find(name)) == before


def download_and_load(archive, folder, expected):
    os.chdir(folder)
    for name in [name for name in sys.modules if name.partition(".")[0] == "rankwise"]:
        del sys.modules[name]
    monai.bundle.download(name="bundle", url=Path(archive).as_uri(), bundle_dir="zoo", progress=False)
    for kind, config in (("train", "train"), ("inference", "inference")):
        network = monai.bundle.load("bundle", bundle_dir="zoo", workflow_type=kind)
        torch.testing.assert_close(network.state_dict(), torch.load(expected), rtol=0, atol=0)
        workflow = monai.bundle.create_workflow(config_file=f"zoo/bundle/configs/{config}.json", workflow_type=kind)
        assert workflow.check_properties() == []
    assert Path(sys.modules["rankwise"].__file__).is_relative_to(folder / "zoo")


def test_load_returns_the_trained_network_from_a_bundle_with_the_components_copied_in(bundle, tmp_path):
    shutil.copytree(harness.ROOT / "bundles/rankwise", bundle / "rankwise")
    archive = shutil.make_archive(tmp_path / "archive", "zip", tmp_path, "bundle")
    harness.start_ranks(download_and_load, archive, tmp_path, bundle / "models/model.pt").succeed()


def federate(bundle, dataset, score):
    options = {"dataset_dir": str(dataset), "steps_per_epoch": 3, "precision": "fp32"}
    algo = MonaiAlgo(str(bundle), local_epochs=2, train_kwargs=dict(options), eval_kwargs=dict(options))
    algo.initialize()
    trained = weights_of(bundle)
    seen = []
    algo.trainer.add_event_handler(
        Events.ITERATION_STARTED,
        lambda: seen.append({k: v.clone() for k, v in algo.trainer.network.state_dict().items()}),
    )
    for done, scale in ((6, 0.5), (12, 0.9)):
        sent = {key: value * scale for key, value in trained.items()}
        algo.train(ExchangeObject(weights=sent))
        torch.testing.assert_close(seen[done - 6], sent)  # the round starts from the server's weights
        result = algo.get_weights()
        assert len(seen) == done and result.statistics["num_executed_iterations"] == 6
        assert any(difference.any() for difference in result.weights.values())
    assert algo.evaluate(ExchangeObject(weights=trained)).metrics["val_mean_dice"] == pytest.approx(score, abs=1e-4)
    nothing = {key: value * 0 for key, value in trained.items()}
    assert algo.evaluate(ExchangeObject(weights=nothing)).metrics["val_mean_dice"] == 0
    algo.trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: algo.abort())
    algo.train(ExchangeObject(weights=trained))
    assert len(seen) == 13
    algo.finalize()


def in_thread(function, *arguments):
    """Hosts call from threads of their own, where no signal handler can be set."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function, *arguments).result()


def test_federated_rounds_start_from_the_servers_weights(bundle, dataset, reference_run):
    score = max(record["mean_dice"] for record in harness.records(reference_run, "validation"))
    harness.start_ranks(in_thread, federate, bundle, dataset, score).succeed()
    assert [record["step"] for record in harness.records(bundle / "eval")] == list(range(1, 14))


def train_as_label_does(bundle, dataset):
    config = ConfigParser.load_config_file(bundle / "configs/train.json")
    loader = {"_target_": "CheckpointLoader", "load_path": str(bundle / "models/model.pt"), "strict": False}
    cases = [{"image": str(p), "label": str(dataset / "labelsTr" / p.name)} for p in sorted(dataset.glob("imagesTr/*"))]
    overrides = {
        "bundle_root": str(bundle),
        "device": "cpu",
        "train#trainer#max_epochs": 2,
        "train#dataset#data": cases[:3],
        "validate#dataset#data": cases[3:4],
        "train#handlers": [{**loader, "load_dict": {"model": "$@network"}}, *config["train"]["handlers"]],
        "steps_per_epoch": 2,
        "learning_rate": 1e-9,
    }
    files = {"meta_file": str(bundle / "configs/metadata.json"), "config_file": str(bundle / "configs/train.json")}
    for _ in range(2):  # it trains again whenever there are new labels
        monai.bundle.run(run_id="run", init_id=None, final_id=None, **files, **overrides)


def test_monai_label_fine_tunes_on_its_own_cases(bundle, dataset):
    before = weights_of(bundle)
    harness.start_ranks(in_thread, train_as_label_does, bundle, dataset).succeed()
    torch.testing.assert_close(weights_of(bundle), before, atol=1e-6, rtol=0)
    assert [record["step"] for record in harness.records(bundle / "eval")][-4:] == [1, 2, 3, 4]
    assert harness.records(bundle / "eval", "validation")[-1]["cases"] == 1


def predict_as_label_does(bundle, image, expected):
    config = ConfigParser()
    config.read_config(bundle / "configs/inference.json")
    config.config.update({"bundle_root": str(bundle), "use_click": False, "device": "cpu"})
    network = config.get_parsed_content("network_def").eval()
    network.load_state_dict(weights_of(bundle))
    data = {"image": str(image), "image_path": str(image), "model": "bundle", "device": "cpu"}
    for step in config.get_parsed_content("preprocessing").transforms:
        data = step(data)
    with torch.no_grad():
        data["pred"] = config.get_parsed_content("inferer")(torch.as_tensor(data["image"])[None], network)[0]
    for step in config.get_parsed_content("postprocessing").transforms:
        data = step(data)
    np.testing.assert_array_equal(data["pred"], nib.load(expected).dataobj)
    np.testing.assert_array_equal(data["image_meta_dict"]["original_affine"], nib.load(image).affine)


def test_monai_labels_keys_give_the_bundles_prediction(bundle, dataset, tmp_path):
    harness.start("inference", dataset / "imagesTr", tmp_path / "out", bundle=bundle, precision="fp32").succeed()
    name = "case_000.nii.gz"
    harness.start_ranks(predict_as_label_does, bundle, dataset / "imagesTr" / name, tmp_path / "out" / name).succeed()

"""The bundles' configs, and `dynunet_ddp` from training to predictions."""

import csv
import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch

import harness
from harness import records, start, train
from rankwise.segmentation.plan.build import build_network
from rankwise.segmentation.plan.plan import Plan
from rankwise_tools import catalogue
from rankwise_tools.data import phantoms

BUNDLES = catalogue.shipped()


def config(bundle, name):
    return json.loads((BUNDLES[bundle] / "configs" / f"{name}.json").read_text())


def wiring(content):
    """What follows the recipe, less any handlers that a bundle has for itself."""
    keys = list(content)
    if "train" in content:
        everywhere = [config(bundle, "train")["train"]["handlers"] for bundle in BUNDLES]
        content["train"]["handlers"] = [h for h in content["train"]["handlers"] if sum(h in e for e in everywhere) > 1]
    return {key: content[key] for key in keys[keys.index("imports") :]}


@pytest.mark.parametrize("path", sorted(harness.ROOT.glob("bundles/*/configs/*.json")), ids=lambda path: path.name)
def test_a_config_is_short_and_plain(path):
    text = path.read_text()
    assert len(text.splitlines()) <= (200 if path.name in ("train.json", "metadata.json") else 80)
    assert "_getframe" not in text and "is_not_rank0" not in text


def read(path):
    return np.asarray(nib.load(path).dataobj)


def table(folder):
    with open(folder / "cases.csv", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("bundle", [name for name in BUNDLES if name != "dynunet_ddp"])
def test_all_bundles_share_their_wiring(bundle):
    ours, theirs = wiring(config(bundle, "train")), wiring(config("dynunet_ddp", "train"))
    shared = ["multi_gpu_train"]
    if bundle == "swin_unetr_pretrain":  # it is validated by its loss, and predicts nothing
        for side in (ours, theirs):
            side["validate"] = [side["validate"][key] for key in ("dataset", "dataloader")]
    else:
        shared.append("multi_gpu_evaluate")
        assert wiring(config(bundle, "inference")) == wiring(config("dynunet_ddp", "inference"))
        assert config(bundle, "evaluate").items() >= config("dynunet_ddp", "evaluate").items()
    assert ours == theirs
    assert all(config(bundle, name) == config("dynunet_ddp", name) for name in shared)


@pytest.mark.parametrize("bundle", [name for name in BUNDLES if name != "swin_unetr_pretrain"])
def test_inference_preprocesses_as_training_does(bundle):
    training, inference = config(bundle, "train"), config(bundle, "inference")
    assert all(training[key] == inference[key] for key in ("rules", "network_def"))
    assert {step["_target_"] for step in inference["preprocessing"]["transforms"]} == {"rankwise.PlannedStep"}
    assert all(training["validate"][key] == inference[key] for key in ("inferer", "postprocessing"))


@pytest.fixture(scope="module")
def thick_ct(tmp_path_factory):
    """Two channels, one of them CT, in thick, oblique slices of several spacings, and a model trained on them."""
    root, entries = tmp_path_factory.mktemp("thick"), []
    tilt = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.2, 0, 0.1), [5, -7, 30])
    for index in range(6):
        image, label = phantoms.organ(index, (26 + index, 24, 7))
        affine = tilt @ np.diag([-0.8 - 0.05 * index, 0.8, 4.0 + index % 2, 1])
        entries.append({"image": f"imagesTr/c{index}.nii.gz", "label": f"labelsTr/c{index}.nii.gz"})
        channels = np.pad(np.stack([image - 100, image * 3], -1), [(3, 1), (0, 2), (0, 1), (0, 0)])
        phantoms.save(root / entries[-1]["image"], channels, affine)
        phantoms.save(root / entries[-1]["label"], np.pad(label, [(3, 1), (0, 2), (0, 1)]), affine)
    (root / "dataset.json").write_text(json.dumps({"modality": {"0": "CT", "1": "PET"}, "training": entries}))
    train(root, root / "run", quick=True, epochs=3, steps_per_epoch=20, learning_rate=0.02, mirror_axes="0,1").succeed()
    return root


def test_predictions_lie_on_their_inputs_grid_and_have_the_dice_of_cases_csv(thick_ct, tmp_path):
    model = shutil.copytree(thick_ct / "run/models", tmp_path / "models") / "model.pt"
    start("evaluate", thick_ct, tmp_path / "scores", checkpoint=model, score_seen=True, tta="true").succeed()
    start("inference", thick_ct / "imagesTr", tmp_path / "masks", checkpoint=model, tta="true", ranks=2).succeed()
    rows = table(tmp_path / "scores")
    assert len(rows) == 6 * 2
    for row in rows:
        image, mask = (
            nib.load(f"{folder}/{row['case']}.nii.gz") for folder in (thick_ct / "imagesTr", tmp_path / "masks")
        )
        assert mask.shape == image.shape[:3] and np.allclose(mask.affine, image.affine)
        value = int(row["class"].removeprefix("label_"))
        ours, truth = np.asarray(mask.dataobj) == value, read(thick_ct / f"labelsTr/{row['case']}.nii.gz") == value
        assert 2 * (ours & truth).sum() / (ours.sum() + truth.sum()) == pytest.approx(float(row["dice"]), abs=1e-6)
    assert np.mean([float(row["dice"]) for row in rows if row["class"] == "label_1"]) > 0.7
    plan = json.loads((tmp_path / "models/plan.json").read_text())
    assert plan["normalization"][0]["scheme"] == "ct"
    assert plan["network"]["kernel_size"][0] == [3, 3, 1]


def test_evaluation_repeats_the_runs_own_validation(dataset, tmp_path):
    run = train(dataset, tmp_path / "run", fold=3).succeed().folder
    start(
        "evaluate", dataset, tmp_path / "scores", checkpoint=run / "models/model_final.pt", precision="fp32"
    ).succeed()
    assert (
        sorted({row["case"] for row in table(tmp_path / "scores")})
        == json.loads((run / "split.json").read_text())[3]["val"]
    )
    assert records(tmp_path / "scores", "validation")[0]["dice"] == records(run, "validation")[-1]["dice"]


def test_an_ensemble_with_mirroring_averages_logits(dataset, reference_run, tmp_path):
    other = train(dataset, tmp_path / "other", fold=1, overlay={"network_def#filters": [8, 8, 8]}).succeed().folder
    paths = [str(run / "models/model.pt") for run in (reference_run, other)]
    image = phantoms.organ(99, Plan.beside(paths[0]).patch_size)[0]
    phantoms.save(tmp_path / "images/new.nii.gz", image, np.eye(4))
    flags = {"checkpoint": repr(paths), "tta": True, "mirror_axes": 1, "precision": "fp32"}
    start("inference", tmp_path / "images", tmp_path / "masks", **flags).succeed()
    window, total = torch.tensor((image - image.mean()) / image.std()).half().float()[None, None], 0
    for path in paths:
        network = build_network(Plan.beside(path)).eval()
        network.load_state_dict(torch.load(path, weights_only=True))
        total = total + network(window) + network(window.flip(3)).flip(3)
    assert (read(tmp_path / "masks/new.nii.gz") != total[0].argmax(0).numpy()).mean() < 1e-3


def test_without_output_dir_a_bundle_uses_its_own_models_and_eval(dataset, tmp_path):
    bundle = tmp_path / "my bundle"
    harness.command("copy", "dynunet_ddp", bundle).succeed()
    for task, flags in (("train", harness.TINY), ("evaluate", {})):
        files = harness.configs(task, bundle, overlay=harness.TINY_NETWORK)
        words = ["run", f"--config_file={files!r}", f"--dataset_dir={dataset}", *harness.as_flags(flags)]
        harness.start_ranks(harness.bundle_main, words).succeed()
    assert sorted(path.name for path in bundle.glob("models/[!.]*")) == ["model.pt", "model_final.pt", "plan.json"]
    assert len(table(bundle / "eval")) == 2 * 2
    assert len(harness.losses(bundle / "eval")) == 10
    assert "not an empty folder" in harness.command("copy", "dynunet_ddp", bundle).error


def test_list_names_the_four_bundles():
    assert len(BUNDLES) == 4
    output = harness.command("list").succeed().output
    assert all(name in output for name in BUNDLES)

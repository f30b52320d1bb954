"""The model zoo's own bundles, adopted, and shrunk by overrides alone."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

import adopting
import harness
from harness import losses, records
from rankwise_tools.running.adopt import adopt

pytestmark = pytest.mark.real_data
CROP = [32, 32, 32]
DENSE = {"network_def#block_config": [2, 2], "network_def#init_features": 8, "network_def#growth_rate": 4}
WORKERS = {"train#dataloader#num_workers": 1, "validate#dataloader#num_workers": 0}
TEMPLATE = {"num_epochs": 3, "batch_size": 3, "num_workers": 0}


def volumes(folder, count, channels=(), names=("imagesTr/{}.nii.gz", "labelsTr/{}.nii.gz")):
    random, items = np.random.RandomState(0), []
    for index in range(count):
        label = np.zeros((40, 40, 40), np.uint8)
        label[tuple(slice(start, start + 14) for start in random.randint(4, 18, 3))] = 1
        image = (random.rand(*channels, *label.shape) * 60 + 80 * label + 1).astype(np.float32)
        paths = [folder / name.format(f"{index:02}") for name in names]
        for path, array in zip(paths, (np.moveaxis(image, 0, -1) if channels else image, label), strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            nib.save(nib.Nifti1Image(array, np.diag([1.5, 1.5, 2, 1])), path)
        items.append({"image": str(paths[0]), "label": str(paths[1])})
    return items


def pictures(folder, count, classes, channels=(3,)):
    random, items = np.random.RandomState(0), []
    folder.mkdir()
    for index in range(count):
        kind, path = index % classes, folder / f"{index}.png"
        Image.fromarray((random.rand(32, 32, *channels) * 100 + 40 * kind).astype(np.uint8)).save(path)
        items.append({"image": str(path), "label": kind})
    return items


def spleen(data):
    volumes(data, 14)
    small = {"train#random_transforms#0#spatial_size": CROP, "validate#inferer#roi_size": CROP}
    return {**WORKERS, **small, "epochs": 3, "network_def#channels": [4, 4, 8, 8, 8], "lr_scheduler#step_size": 1}, 9


def brats(data):
    items = volumes(data, 7, channels=(4,))
    (data / "list.json").write_text(json.dumps({"training": items[:4], "validation": items[4:]}))
    small = {"train#random_transforms#0#roi_size": CROP, "validate#inferer#roi_size": CROP, "epochs": 3}
    small |= {"network_def#init_filters": 8, "network_def#dropout_prob": None}
    small["train#preprocessing_transforms#0#ensure_channel_first"] = True  # the config expects an earlier MONAI
    return {**WORKERS, **small, "data_list_file_path": str(data / "list.json")}, 3


def swin(data):
    volumes(data, 12)
    small = {"train#random_transforms#0#spatial_size": [64, 32, 32], "validate#inferer#roi_size": [64, 32, 32]}
    small |= {"train#deterministic_transforms#0#reader": "NibabelReader", "train#random_transforms#0#num_samples": 1}
    small["train#deterministic_transforms#3#pixdim"] = [0.8, 1.5, 2]
    small["train#random_transforms#4#spatial_axes"] = [1, 2]
    network = {
        "_target_": "SwinUNETR",
        "in_channels": 1,
        "out_channels": 14,
        "feature_size": 12,
        "use_checkpoint": True,
    }
    return {**WORKERS, **small, "network_def": network, "train#trainer#max_epochs": 3, "val_interval": 3}, 9


def whole_body(data):
    volumes(data, 15)
    small = {"train#random_transforms#0#roi_size": [16] * 3, "validate#inferer#roi_size": [16] * 3}
    small |= {"network_def#init_filters": 8, "network_def#dropout_prob": None, "pixdim": [3, 3, 3]}
    small |= {
        "train#deterministic_transforms#6#k_divisible": 16,
        "validate#preprocessing#transforms#9#roi_size": [16] * 3,
    }
    return {**WORKERS, **small, "train#trainer#max_epochs": 3, "val_interval": 1}, 10


def segmentation_template(data):
    volumes(data, 10, names=("img{}.nii.gz", "lbl{}.nii.gz"))
    return TEMPLATE, 2


def classification_template(data):
    (data / "list.json").write_text(json.dumps(pictures(data / "images", 10, 4, channels=())))
    return {**TEMPLATE, **DENSE, "data_json": str(data / "list.json")}, 2


def endoscopic(data):
    items = pictures(data / "images", 13, 2)
    small = {"train#deterministic_transforms#3#spatial_size": [64, 64], "network_def#layers": [1, 1, 1, 1]}
    small |= {"train#dataloader#batch_size": 4, "train#trainer#max_epochs": 3, "optimizer#lr": 1e-5}
    for part, listed in (("train", items[:10]), ("val", items[10:])):
        (data / f"{part}.json").write_text(json.dumps(listed))
        small[f"{part}_json"] = str(data / f"{part}.json")
    return {**WORKERS, **small}, 3


def pathology(data):
    items = pictures(data / "images", 13, 4)
    for item in items:
        mask = np.pad(np.full((12, 12), item["label"] + 1, np.uint8), 10)
        item |= {"mask_value": item["label"] + 1, "label": item["image"].replace(".png", "_mask.png")}
        Image.fromarray(mask).save(item["label"])
    (data / "dataset.json").write_text(json.dumps({"training": items[:10], "validation": items[10:]}))
    # These three need torchvision.
    off = ["train#preprocessing#transforms#3", "train#handlers#4", "validate#handlers#3"]
    small = {f"{id}#_disabled_": True for id in off} | {"train#dataloader#batch_size": 4, "max_epochs": 3}
    return {**WORKERS, **DENSE, **small}, 3


BUNDLES = {
    "spleen_ct_segmentation": spleen,
    "brats_mri_segmentation": brats,
    "swin_unetr_btcv_segmentation": swin,
    "wholeBody_ct_segmentation": whole_body,
    "segmentation_template": segmentation_template,
    "classification_template": classification_template,
    "endoscopic_inbody_classification": endoscopic,
    "pathology_nuclei_classification": pathology,
}


def adopted(real_data, name, folder):
    bundle = shutil.copytree(real_data / "zoo" / name, folder / name, copy_function=shutil.copyfile)
    (bundle / "configs").chmod(0o700)
    adopt(str(bundle))
    return bundle


@pytest.mark.parametrize("name", BUNDLES)
def test_two_ranks_give_the_losses_of_one_and_resume_bit_for_bit(real_data, tmp_path, name):
    bundle, data = adopted(real_data, name, tmp_path), tmp_path / "data"
    data.mkdir()
    small, cases = BUNDLES[name](data)
    overlay = {**adopting.SGD, **small, "dataset_dir": str(data), "checkpoint_interval_seconds": 0}
    one, two = (adopting.start(bundle, tmp_path / f"{ranks}", overlay, ranks).succeed() for ranks in (1, 2))
    assert losses(two.folder) == pytest.approx(losses(one.folder), abs=1e-4)
    assert len(losses(one.folder)) >= 6 and "Results depend" not in two.output
    for ours, theirs in zip(records(two.folder, "validation"), records(one.folder, "validation"), strict=True):
        assert ours["cases"] == cases and len(ours) > 4
        assert ours == pytest.approx(theirs, abs=2e-3)

    handlers = "+handlers" if "template" in name else "+train#handlers"
    overlay[handlers] = harness.mishap("SIGKILL", 6, tmp_path)["+train#handlers"]
    assert all(adopting.start(bundle, tmp_path / "killed", overlay, 2).wait().codes)
    resumed = adopting.start(bundle, tmp_path / "killed", overlay, 2).succeed()
    assert "Resuming after step" in resumed.output and "Resuming after step 0" not in resumed.output
    adopting.assert_same_run(resumed.folder, two.folder)


@pytest.mark.parametrize(
    ("name", "part"), [("mednist_gan", "GanTrainer"), ("spleen_deepedit_annotation", "Interaction")]
)
def test_a_loop_of_its_own_gets_the_cache_and_the_reason(real_data, tmp_path, capsys, name, part):
    overlay = (adopted(real_data, name, tmp_path) / "configs/rankwise.json").read_text()
    assert "rankwise.SharedCacheDataset" in overlay and "rankwise.Trainer" not in overlay
    assert part in capsys.readouterr().out

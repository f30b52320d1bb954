"""A run is its code too, and the files that it began with."""

import importlib
import json
import shutil
import sys
import types

import nibabel as nib
import pytest
from monai.data import DataLoader, ImageDataset

import adopting
import harness
from rankwise.bundle import settings
from rankwise.core.engine.loader import Items
from rankwise.core.handlers import code
from rankwise_tools import catalogue
from rankwise_tools.running.adopt import adopt
from tools.running.test_adopt import write

LOSS = """
from monai.losses import DiceCELoss

from . import weights


class Loss(DiceCELoss):
    def forward(self, output, target):
        from own.deep import late

        return weights.FACTOR * late.FACTOR * super().forward(output, target)
"""
FILES = {
    "own/loss.py": LOSS,
    "own/weights.py": "import importlib\nFACTOR = 1\ndef later(): importlib.import_module('own_named')",
    "own/deep/__init__.py": "FACTOR = 1",
    "own/deep/late.py": "import own_helper\nFACTOR = 1",
    "own_helper.py": "FACTOR = 1",
    "own_named.py": "FACTOR = 1",
}
OVERLAY = {"loss": {"_target_": "own.loss.Loss", "to_onehot_y": True, "softmax": True}}


def put(folder, files=FILES):
    for name, text in {**files, "own/unused.py": "FACTOR = 1"}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def edit(path, old="FACTOR", new="FACTOR_2"):
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def loaded(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(put(tmp_path))
    importlib.import_module("own.loss")
    yield code.digests(str(OVERLAY))
    for name in [name for name in sys.modules if name.partition(".")[0] == "own"]:
        del sys.modules[name]


def test_all_that_may_be_imported_counts_and_nothing_is_imported(loaded):
    assert loaded.keys() == FILES.keys() and "own.deep" not in sys.modules
    assert code.digests("rankwise.Trainer rankwise_tools.cli monai.losses torch.nn numpy json pytest own_named") == {}


@pytest.mark.parametrize("file", FILES)
def test_an_edit_is_named(loaded, file, tmp_path):
    edit(tmp_path / file)
    assert code.changes(loaded, code.digests("$from own import loss")) == [f"the code in {file} has changed"]


def test_comments_layout_and_unused_files_do_not_count(loaded, tmp_path):
    edit(tmp_path / "own/loss.py", "class Loss(DiceCELoss):", 'class Loss( DiceCELoss ):  # new\r\n    """Text."""')
    edit(tmp_path / "own/unused.py")
    assert code.digests("own") == loaded


def test_files_may_come_go_and_be_renamed_but_not_be_replaced():
    for now in ({"a.py": "1"}, {"a.py": "1", "b.py": "2", "c.py": "3"}, {"a.py": "1", "c.py": "2"}):
        assert code.changes({"a.py": "1", "b.py": "2"}, now) == []
    assert code.changes({"a.py": "1"}, {"b.py": "2"}) == ["the code in b.py has taken the place of that in a.py"]


def test_a_class_of_the_same_name_from_other_code_is_another():
    def found(before, now):
        return list(settings.differences({"_target_": before}, {"_target_": now}, "loss"))

    assert found("DiceLoss", "monai.losses.DiceLoss") == []
    assert found("own.DiceLoss", "DiceLoss") == ['loss#_target_ was "own.DiceLoss" and is now "DiceLoss"']


@pytest.mark.parametrize(("old", "counts"), [*((old, True) for old in "12567"), ("3", False), ("4", False)])
def test_of_a_script_only_the_definitions_count(old, counts, tmp_path, monkeypatch):
    def main():
        return code.digests("__main__")

    script = tmp_path / "train.py"
    constants = "A = 1\nB: float = 5\nC, D = 6, 0\nE = 7\nF = -E\nepochs = 3\n"
    script.write_text(constants + "def loss(epochs, f=F): return A * B * C * 2 / epochs\ndef main(): train(epochs, 4)")
    monkeypatch.setitem(sys.modules, "__main__", types.SimpleNamespace(__file__=str(script)))
    before = main()
    edit(script, old, "9")
    assert code.changes(before, main()) == (["the code in train.py has changed"] if counts else [])


def test_a_run_goes_on_only_under_its_own_code(dataset, tmp_path):
    def train(place, **overlay):
        flags = {"bundle": place / "bundle", "overlay": OVERLAY | overlay, "epochs": 1}
        return harness.train(dataset, place / "run", **flags).wait()

    first, moved = tmp_path / "first", tmp_path / "moved"
    put(shutil.copytree(catalogue.find("dynunet_ddp"), first / "bundle"))
    assert train(first, **harness.mishap("SIGTERM", 2, tmp_path)).codes == [75]
    edit(first / "bundle/own/deep/late.py", "1", "2.0")
    assert "the code in own/deep/late.py has changed" in train(first).error
    put(first.rename(moved) / "bundle")
    assert "Resuming after step" in train(moved).succeed().output
    edit(moved / "bundle/own_helper.py")
    assert "the code in own_helper.py has changed" in train(moved).error  # though it has finished


def test_an_adopted_bundles_scripts_count(tmp_path):
    adopt(str(bundle := put(write(tmp_path / "bundle", **OVERLAY))))
    adopting.start(bundle, tmp_path / "run", epochs=1).succeed()
    edit(bundle / "own/weights.py", "1", "2.0")
    assert "the code in own/weights.py has changed" in adopting.start(bundle, tmp_path / "run").wait().error


@pytest.mark.parametrize(("side", "part", "mode"), [("train", "labelsTr", "shared"), ("val", "imagesTr", "off")])
def test_a_file_that_changes_after_the_survey_is_named(side, part, mode, dataset, reference_run, tmp_path):
    name = json.loads((reference_run / "split.json").read_text())[0][side][0]
    image = nib.load(file := shutil.copytree(dataset, tmp_path / "data") / part / f"{name}.nii.gz")
    nib.save(nib.Nifti1Image(image.get_fdata()[::-1], image.affine), tmp_path / "other.nii.gz")
    overlay = {"network_def#_requires_": f"$__import__('shutil').copyfile('{tmp_path}/other.nii.gz', '{file}')"}
    job = harness.train(tmp_path / "data", tmp_path / "run", overlay=overlay, cache_mode=mode, epochs=1).wait()
    assert job.error.startswith(f"{file} changed while the job was running")
    assert not harness.losses(job.folder)


def test_a_file_of_an_adopted_bundle_that_changes_before_it_is_cached_is_named(tmp_path):
    adopt(str(bundle := write(tmp_path / "bundle")))
    files = {"source": str(bundle / "data/image_0.npy"), "target": str(bundle / "data/image_5.npy")}
    overlay = {"+train#handlers": [{"_target_": "parts.Overwrite", **files}]}
    job = adopting.start(bundle, tmp_path / "run", overlay).wait()
    assert "image_5.npy" in job.error and "changed while" in job.error and not harness.losses(job.folder)


def test_the_files_of_a_dataset_without_data_count(tmp_path):
    def digest(labels=(0, 1)):
        return Items(DataLoader(ImageDataset([str(tmp_path / name) for name in "ab"], labels=labels))).digest()

    put(tmp_path, {"a": "1", "b": "2"})
    before = digest()
    assert digest() == before != digest((1, 0))
    edit(tmp_path / "b", "2", "3")
    assert digest() != before

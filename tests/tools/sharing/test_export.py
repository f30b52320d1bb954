import json
import shutil
import sys
import zipfile
from dataclasses import replace

import pytest
import torch

import harness
from rankwise import Plan, StridedDynUNet, UserError
from rankwise.segmentation.plan.quick import STRIDED
from rankwise_tools.sharing import trained
from rankwise_tools.sharing.export import export


def sample(run, batch):
    (model,) = trained.find_models(str(run))
    image = torch.rand(
        batch, model.plan.in_channels, *model.plan.patch_size, generator=torch.Generator().manual_seed(5)
    )
    with torch.no_grad():
        return image, model.network()[0](image)


def test_torchscript_gives_the_networks_logits(reference_run, tmp_path):
    export(str(reference_run), str(tmp_path), "torchscript")
    extra = {"plan.json": ""}
    image, expected = sample(reference_run, batch=2)
    torch.testing.assert_close(torch.jit.load(tmp_path / "model.ts", _extra_files=extra)(image), expected)
    plan = json.loads((reference_run / "models/plan.json").read_text())
    del plan["data"]["planning"], plan["data"]["seen"]
    assert json.loads(extra["plan.json"]) == plan
    with zipfile.ZipFile(tmp_path / "model.ts") as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert not [
        text for text in (harness.ROOT, sys.prefix, reference_run, "/export.py") if str(text).encode() in content
    ]


def test_a_plan_with_a_local_path_is_not_exported(reference_run, tmp_path):
    path = shutil.copytree(reference_run / "models", tmp_path / "models") / "plan.json"
    plan = json.loads(path.read_text())
    plan["chain"].append({"_target_": "SaveImaged", "keys": "image", "output_dir": "/home/someone/seen"})
    path.write_text(json.dumps(plan))
    with pytest.raises(UserError, match="would reveal a local path"):
        export(str(tmp_path), format="torchscript")


def test_an_export_that_differs_is_not_written(reference_run, tmp_path, monkeypatch):
    class Moody(torch.nn.Module):
        def forward(self, image):
            return image + float(image.flatten()[0])  # a trace takes the number for a constant

    monkeypatch.setattr(trained.Trained, "network", lambda _: (Moody(), True))
    with pytest.raises(UserError, match="differs from the network"):
        export(str(reference_run), str(tmp_path), "torchscript")
    assert not harness.files_in(tmp_path)


def test_bad_arguments_are_named(reference_run, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="--format"):
        export(str(reference_run), format="tflite")
    with pytest.raises(UserError, match=r"no .*model\.pt"):
        export(str(tmp_path), format="torchscript")
    monkeypatch.setattr("rankwise_tools.sharing.export.ONNX_PACKAGES", ("absent_package",))
    with pytest.raises(UserError, match="pip install"):
        export(str(reference_run))


@pytest.mark.slow
@pytest.mark.parametrize("network", ["DynUNet", "strided", "Swin UNETR"])
def test_both_formats_give_the_networks_logits(network, dataset, reference_run, tmp_path):
    onnxruntime, short = pytest.importorskip("onnxruntime"), {"epochs": 1, "steps_per_epoch": 1}
    if network == "DynUNet":
        shutil.copytree(reference_run / "models", tmp_path / "models")
    elif network == "strided":  # as `minutes` plans it
        plan = Plan.load(reference_run / "models/plan.json")
        plan = replace(plan, patch_size=[2 * side for side in plan.patch_size])
        plan = plan.with_network(_target_=STRIDED, strides=[[2, 2, 2], *plan.network["strides"][1:]])
        plan.save(tmp_path / "strided.json")
        harness.train(dataset, tmp_path, plan=tmp_path / "strided.json", **short).succeed()
        assert isinstance(trained.find_models(str(tmp_path))[0].network()[0], StridedDynUNet)
    else:
        harness.start("train", dataset, tmp_path, bundle="swin_unetr_btcv", quick=True, **short).succeed()
    export(str(tmp_path))
    image, expected = sample(tmp_path, batch=1)
    (logits,) = onnxruntime.InferenceSession(tmp_path / "models/model.onnx").run(None, {"image": image.numpy()})
    for result in (torch.from_numpy(logits), torch.jit.load(tmp_path / "models/model.ts")(image)):
        torch.testing.assert_close(result, expected, atol=2e-3, rtol=0)
    assert b"site-packages" not in (tmp_path / "models/model.onnx").read_bytes()

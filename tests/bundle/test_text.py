"""Users' text stays text, and a run's folder is data. Code that must not run would leave a file named marker."""

import json
import os
import shlex
import shutil
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from fire.parser import DefaultParseValue
from monai.bundle import ConfigParser

import harness
from rankwise import Plan, Predictor, Preprocessing, UserError, build_network, schema
from rankwise.bundle.options import interpret
from rankwise.segmentation.predict import stored
from rankwise_tools.running.launch import bundle_command
from rankwise_tools.running.studies import Study
from rankwise_tools.sharing.export import export
from rankwise_tools.sharing.pack import pack
from rankwise_tools.sharing.verify import verify

EXPRESSION = "$open('marker','w').name"
TEXTS = [EXPRESSION, "@home", "%fat", "a#1", "a,b", "x@##y", "a::b", "$'x'", "$import os", "T[1]", '$ü\\d "q"', "1.10"]
MARK = "open('marker', 'w').close()\n"
NET = "from monai import networks\nclass Net(networks.nets.DynUNet): pass\n"


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    """As under `python -m`, the working directory is on the path."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("received", "notes", "mine")]:
        del sys.modules[name]


@pytest.fixture
def received(reference_run, tmp_path):
    run = Path(shutil.copytree(reference_run, tmp_path / "received"))
    (run / "notes.py").write_text(MARK + NET)
    return run


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def name_network(run, target):
    edit(run / "models/plan.json", lambda plan: plan["network"].update(_target_=target))


def arriving(words, name, monkeypatch):
    """The option, after fire, MONAI's parser and the bundle have read this command."""
    monkeypatch.setattr(sys, "argv", words)
    typed = next(word for word in words if word.startswith(f"--{name}=")).partition("=")[2]
    value = ConfigParser({name: DefaultParseValue(typed)}).get_parsed_content(name)
    value = list(value) if isinstance(DefaultParseValue(typed), list) else value
    return interpret(name, value, schema.load("options")["properties"][name])


@pytest.mark.parametrize("text", TEXTS)
def test_text_arrives_unchanged_through_a_command(text, tmp_path, monkeypatch):
    printed = shlex.split(Study("", "dynunet_ddp", False, None, {}).ensemble_command(tmp_path / text, [0], [text, "b"]))
    flags = {flag[2:]: value for flag, value in zip(printed[3::2], printed[4::2], strict=True)}
    words = bundle_command([], flags | {"output_dir": text, "group_pattern": text, "modality": json.dumps([text])})
    assert arriving(words, "largest_component", monkeypatch) == [text, "b"]
    assert arriving(words, "checkpoint", monkeypatch) == [f"{tmp_path}/{text}/fold_0/models/model_final.pt"]
    assert arriving(words, "output_dir", monkeypatch) == f"{tmp_path}/{text}"
    assert arriving(words, "group_pattern", monkeypatch) == text
    assert arriving(words, "modality", monkeypatch) == [text]
    assert not Path("marker").exists()


@pytest.mark.parametrize(
    ("typed", "names"), [("T1#2", ["T1#2"]), ("['a#1','b']", ["a#1", "b"]), ("a,T[1]", ["a", "T[1]"])]
)
def test_names_that_are_typed_to_monai_arrive_unchanged(typed, names, monkeypatch):
    assert arriving([f"--modality={typed}"], "modality", monkeypatch) == names


def test_chosen_classes_stay_text_in_a_packed_bundle(reference_run, dataset, tmp_path):
    names = [EXPRESSION, "%a#1,@b"]
    plan = shutil.copytree(reference_run, tmp_path / "cv/fold_0") / "models/plan.json"
    plan.write_text(plan.read_text().replace('"organ"', f'"{names[0]}"').replace('"lesion"', f'"{names[1]}"'))
    (tmp_path / "cv/summary.json").write_text(json.dumps({"largest_component": names}))
    pack("cv", "model.zip", description="50%#### of $x")
    shutil.unpack_archive("model.zip")
    for file in ("inference", "evaluate"):
        config = ConfigParser.load_config_file(f"model/configs/{file}.json")
        assert list(ConfigParser({"names": config["largest_component"]}).get_parsed_content("names")) == names
    assert stored.find(["model"], None)[1]["largest_component"] == names
    harness.start("inference", dataset / "imagesTr", tmp_path / "out", bundle=tmp_path / "model").succeed()
    mask = Predictor.load("model", "cpu").predict(dataset / "imagesTr/case_000.nii.gz")
    np.testing.assert_array_equal(mask.dataobj, nib.load("out/case_000.nii.gz").dataobj)
    assert not Path("marker").exists()
    (tmp_path / "cv/fold_0/out_of_fold").mkdir()
    (tmp_path / "cv/fold_0/out_of_fold/source.json").write_text(json.dumps({"tta": EXPRESSION}))
    with pytest.raises(UserError, match="tta cannot be"):
        pack("cv", "model.zip")


USES = {
    "Predictor": lambda run, **flags: Predictor.load(run, "cpu", **flags),
    "export": lambda run, **flags: export(str(run), format="torchscript", **flags),
    "pack": lambda run, **flags: pack(str(run), "model.zip", **flags),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("place", ["parent", "inside", "python_path"])
def test_code_in_a_received_run_needs_the_flag(use, place, received, monkeypatch):
    name_network(received, "received.notes.Net" if place == "parent" else "notes.Net")
    if place == "inside":
        monkeypatch.chdir(received)
        monkeypatch.syspath_prepend(received)
    if place == "python_path":
        (received / "deep").mkdir()
        (received / "notes.py").rename(received / "deep/notes.py")
        edit(received / "run.json", lambda run: run.update(python_path=[str(received / "deep")]))
    with pytest.raises(UserError, match="--trust_code"):
        USES[use](received)
    assert not Path("marker").exists()
    if use != "export":  # which is slow
        USES[use](received, trust_code=True)
        assert Path("marker").exists()


def run_here(folder, words):
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    harness.bundle_main(words)


@pytest.mark.parametrize("task", ["inference", "train"])
def test_a_bundle_imports_a_received_runs_code_only_with_the_flag(task, received, dataset, tmp_path):
    name_network(received, "received.notes.Net")
    flags = {"output_dir": "out", "dataset_dir": dataset / "imagesTr", "checkpoint": "received/models/model.pt"}
    if task == "train":
        flags = {"output_dir": "out", "dataset_dir": dataset, "pretrained": flags["checkpoint"]}
    words = ["run", f"--config_file={harness.configs(task)!r}", *harness.as_flags(flags)]
    assert "--trust_code" in harness.start_ranks(run_here, tmp_path, words).wait().output
    assert not Path("marker").exists()
    if task == "inference":
        harness.start_ranks(run_here, tmp_path, [*words, "--trust_code=true"]).succeed()
        assert Path("marker").exists() and len(list(Path("out").glob("*.nii.gz"))) == 10


@pytest.mark.parametrize("use", ["export", "pack"])
def test_an_expression_in_a_received_config_is_not_evaluated(use, received):
    name_network(received, "<Net>")
    edit(received / "run.json", lambda run: run["config"].update(network_def=EXPRESSION))
    with pytest.raises(UserError, match="--trust_code"):
        USES[use](received)
    assert not Path("marker").exists()


@pytest.mark.parametrize("target", ["mine.Net", "mine.Path", "mine.Plain", "mine.make", "mine.Round", "mine"])
def test_a_module_without_such_a_class_is_not_imported(target, received):
    source = "from pathlib import Path\nclass Plain(Path): pass\ndef make(): pass\nRound = Round.Round\n"
    Path("mine.py").write_text(MARK + source)
    plan = Plan.beside(received / "models/model.pt")
    plan = replace(plan, chain=[{"_target_": target}]).with_network(_target_=target)
    for build in (build_network, Preprocessing.of):
        with pytest.raises(UserError, match="PYTHONPATH"):
            build(plan)
    assert not Path("marker").exists()


@pytest.mark.parametrize("target", ["mine.Net", "mine.Alias", "mine.wide.Wide"])
def test_own_classes_in_the_working_directory_need_no_flag(target, received):
    Path("mine").mkdir()
    Path("mine/__init__.py").write_text("from .nets import *\nAlias = Net\n")
    Path("mine/nets.py").write_text(NET)
    Path("mine/wide.py").write_text("import mine.nets\nclass Wide(mine.nets.Net): pass\n")
    name_network(received, target)
    (network,) = Predictor.load(received, "cpu").networks
    assert type(network).__module__.startswith("mine.") and isinstance(network, torch.nn.Module)


@pytest.mark.parametrize(
    ("value", "leaks"),
    [
        ("--atlas=/data/site/mean.nii", True),
        ("as in /data/site/notes", True),
        ("$'sh ' + '/srv/site/run'", True),
        ("sqlite:////srv/site/runs.db", True),
        ("at D:\\scans\\site", True),
        ({"/data/site/a.nii": "b"}, True),
        ("see https://example.org/a/b, and/or/else", False),
        ("$@bundle_root + '/models/atlas.nii'", False),
    ],
)
def test_pack_notices_a_path_within_a_string(value, leaks, reference_run):
    Path("overlay.json").write_text(json.dumps({"extra_transforms": [{"_target_": "Identityd", "keys": value}]}))
    if leaks:
        with pytest.raises(UserError, match="would reveal a local path"):
            pack(str(reference_run), "model.zip", overlay="overlay.json")
    else:
        pack(str(reference_run), "model.zip", overlay="overlay.json")
    assert Path("model.zip").exists() != leaks


@pytest.mark.parametrize("use", [verify, Predictor.load])
def test_a_zips_limits_are_checked_before_it_is_unpacked(use, monkeypatch):
    with zipfile.ZipFile("large.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("model/models/model.pt", bytes(2**26 + 1))
    monkeypatch.setattr(zipfile.ZipFile, "open", lambda *_, **__: pytest.fail("an entry was read"))
    with pytest.raises(UserError, match=r"would unpack to 64\.0 MiB"):
        use("large.zip")


def test_a_package_on_the_users_path_may_hold_their_runs_but_not_reach_into_them(reference_run, tmp_path, monkeypatch):
    run = shutil.copytree(reference_run, tmp_path / "code/myproj/runs/a")
    for folder in (tmp_path / "code/myproj", run):
        (folder / "nets.py").write_text("from monai.networks.nets import DynUNet\nclass Net(DynUNet): pass\n")
    monkeypatch.syspath_prepend(tmp_path / "code")
    name_network(run, "myproj.runs.a.nets.Net")
    with pytest.raises(UserError, match="trust_code"):
        Predictor.load(run, "cpu")
    name_network(run, "myproj.nets.Net")
    assert type(Predictor.load(run, "cpu").networks[0]).__module__ == "myproj.nets"

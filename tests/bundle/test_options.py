"""Options as they are typed, and their schema against the configs."""

import json
import re
import sys

import fire
import monai.bundle
import pytest
from jsonschema import Draft202012Validator

import harness
from rankwise import schema
from rankwise.bundle.options import read_options
from rankwise.errors import UserError

SPECS = schema.load("options")["properties"]
CONFIGS = sorted(harness.ROOT.glob("bundles/*/configs/*.json"))
pytestmark = pytest.mark.filterwarnings("ignore:parsing config_file")


@pytest.fixture
def typed(monkeypatch, tmp_path):
    """Start `python -m monai.bundle run` with these words, up to the end of `initialize`. Returns the parser."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def start(*words, task="evaluate", bundle="dynunet_ddp", overlay=None):
        started = []
        monkeypatch.setattr(
            sys, "argv", ["run", f"--config_file={harness.configs(task, bundle, False, overlay)}", *words]
        )
        fire.Fire(lambda **given: started.append(monai.bundle.create_workflow(logging_file=False, **given)))
        return started[0].parser

    return start


@pytest.mark.parametrize(
    "meant",
    [
        {"--tta true": True, "--compile false": False, "--max_minutes null": None, "--mirror_axes 0,1": [0, 1]},
        {"--tta=False": False, "--compile": True, "--mirror_axes 2": [2], "--patch_size 64": [64] * 3},
        {"--mirror_axes none": [], "--patch_size 32x48x64": [32, 48, 64], "--learning-rate 1e-3": 0.001},
        {"--mirror_axes None": [], "--patch_size [32,48,64]": [32, 48, 64], "--epochs 1e3": 1000, "--seed 007": 7},
        {"--modality T2,ADC": ["T2", "ADC"], "--largest_component 1": ["1"], "--fold all": "all", "--plan None": None},
        {"--modality CT": ["CT"], "--largest_component a-b,c": ["a-b", "c"], r"--group_pattern (\d+)#": r"(\d+)#"},
    ],
    ids=lambda meant: " ".join(meant),
)
def test_values_mean_what_was_meant(typed, meant):
    options = typed(*" ".join(meant).split()).get_parsed_content("options")
    for words, value in meant.items():
        found = getattr(options, re.match(r"--([\w-]+)", words)[1].replace("-", "_"))
        assert (found, type(found)) == (value, type(value)), words


def test_paths_stay_as_typed(typed, tmp_path):
    paths = {"dataset_dir": "2024.10", "output_dir": "run#2", "cache_dir": "1,2", "datalist": "True", "split": "a b/é#"}
    parser = typed(
        *(word for name, path in paths.items() for word in (f"--{name}", path)), "--checkpoint=a/1.pt,b/1.pt"
    )
    options = parser.get_parsed_content("options")
    assert {name: getattr(options, name) for name in paths} == {name: str(tmp_path / p) for name, p in paths.items()}
    assert options.checkpoint == [str(tmp_path / "a/1.pt"), str(tmp_path / "b/1.pt")]


def test_pretrained_may_be_a_run(reference_run):
    assert read_options(pretrained=str(reference_run)).pretrained == str(reference_run / "models/model.pt")


def test_true_false_and_null_reach_components_too(typed):
    parser = typed("--optimizer#nesterov", "false", "--max_grad_norm", "null", "--loss#loss#batch", "true")
    assert parser.get_parsed_content("optimizer").defaults["nesterov"] is False
    assert parser.get_parsed_content("max_grad_norm") is None
    assert parser.get_parsed_content("loss").loss.batch is True


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--epoch 3", r"Unknown option epoch. Did you mean epochs\?"),
        ("--batch_size 3", r"Did you mean global_batch_size\?"),
        ("--train#handler []", r"Unknown option train#handler. Did you mean train#handlers\?"),
        ("--feature_size 24", "feature_size does nothing"),
        ("--epochs 0", "epochs cannot be 0. Set it to a whole number"),
        ("--epochs true", "epochs cannot be 'true'"),
        ("--fold 0,1", "fold cannot be"),
        ("--patch_size 64,64", "three whole numbers"),
        ("--learning_rate 1e999", "learning_rate cannot be"),
        ("--precision half", "auto, fp32, bf16 or fp16"),
        ("--output_dir --epochs 2", "output_dir cannot be True"),
    ],
)
def test_a_wrong_option_is_named(typed, words, message):
    with pytest.raises(UserError, match=message):
        typed(*words.split())


@pytest.mark.parametrize("overlay", [{"precison": "fp32"}, {"optimiser": {"_target_": "torch.optim.Adam"}}], ids=str)
def test_a_misspelt_key_in_an_overlay_is_named(typed, overlay):
    with pytest.raises(UserError, match="Did you mean"):
        typed(overlay=overlay)


def test_keys_of_host_applications_and_of_the_users_own_are_accepted(typed):
    words = [
        "--tracking_uri",
        "x",
        "--experiment_name",
        "y",
        "--run_name",
        "z",
        "--train#trainer#max_epochs",
        "3",
        "--gamma",
        "3",
    ]
    parser = typed(*words, overlay={"gamma": 2, "loss": {"_target_": "DiceFocalLoss", "gamma": "@gamma"}})
    assert parser.get_parsed_content("loss").focal.gamma == 3


def test_a_misspelt_override_stops_a_run_before_it_writes(dataset, tmp_path):
    job = harness.train(dataset, tmp_path / "run", lerning_rate=0.1).wait()
    assert job.error.strip() == "Unknown option lerning_rate. Did you mean learning_rate?"
    assert "Traceback" not in job.output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("path", sorted(schema.FOLDER.glob("*.json")), ids=lambda path: path.name)
def test_the_schemas_are_schemas(path):
    Draft202012Validator.check_schema(json.loads(path.read_text()))


def test_every_configs_options_and_metadata_fit_the_schemas():
    for path in CONFIGS:
        config = json.loads(path.read_text())
        if path.name == "metadata.json":
            schema.validate(config, "metadata", path)
            continue
        listed = {name for name in config if name in SPECS and name != "bundle_root"}
        schema.validate({name: config[name] for name in listed}, "options", path)
        bundle = path.parent.parent.name
        assert all(bundle in SPECS[name].get("bundles", [bundle]) for name in listed), path


def test_an_option_needs_only_its_entry_in_the_schema(typed, monkeypatch):
    monkeypatch.setitem(SPECS, "warmth", {"type": "integer", "default": 3, "expects": "a number", "tasks": ["train"]})
    assert typed(task="train").get_parsed_content("options").warmth == 3
    assert typed("--warmth", "5", task="train").get_parsed_content("options").warmth == 5
    with pytest.raises(UserError, match="warmth does nothing"):
        typed("--warmth", "5", task="inference")


@pytest.mark.parametrize(
    ("words", "precision"),
    [("--amp false", "fp32"), ("--amp", "auto"), ("--amp true --precision fp16", "fp16"), ("--seed 1", "auto")],
)
def test_amp_is_the_zoos_switch_for_precision(typed, words, precision):
    assert typed(*words.split()).get_parsed_content("options").precision == precision


@pytest.mark.parametrize(
    ("task", "overlay", "message"),
    [
        ("train", {"amp": False, "precision": "bf16"}, "amp is false, but precision is bf16"),
        ("train", {"key_metric": {}}, r"Did you mean validate#key_metric\?"),
        ("train", {"postprocessing": []}, r"Did you mean validate#postprocessing\?"),
        ("train", {"validate#key_metrics": {}}, r"Did you mean validate#key_metric\?"),
        ("train", {"validate#key_metric": {}, "validate#evaluator#key_val_metric": {}}, "Keep one"),
        ("inference", {"key_metric": {}}, "use evaluate.json"),
        ("inference", {"validate": {"postprocessing": []}}, "no validate#evaluator takes it"),
    ],
)
def test_a_zoo_id_that_would_do_nothing_stops_the_run(typed, task, overlay, message):
    with pytest.raises(UserError, match=message):
        typed(task=task, overlay=overlay)


@pytest.mark.parametrize(
    ("id", "words"),
    [
        ("optimizer", "--learning_rate 1"),
        ("validate#inferer", "--overlap 0"),
        ("validate#postprocessing", "--largest_component a"),
    ],
)
def test_an_option_that_a_replaced_component_no_longer_reads_stops_the_run(typed, id, words):
    with pytest.raises(UserError, match=r"does nothing.*give \$@options"):
        typed(*words.split(), overlay={id: {"_target_": "dict"}})


@pytest.mark.parametrize("change", [{"patch_size": [32.0, 32, 32]}, {"spacing": [1, float("nan"), 1]}], ids=str)
def test_a_plans_numbers_are_taken_strictly(reference_run, change):
    plan = json.loads((reference_run / "models/plan.json").read_text())
    schema.validate(plan, "plan", "plan.json")
    with pytest.raises(UserError, match=f"At {next(iter(change))}"):
        schema.validate(plan | change, "plan", "plan.json")

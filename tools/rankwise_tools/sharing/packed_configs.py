"""The configs of a packed bundle: the bundle's own, with the run's recipe and without its paths or its machine."""

import json
import re
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from rankwise import migrations, schema
from rankwise.bundle.keys import METRICS
from rankwise.errors import UserError
from rankwise.reading import read_json
from rankwise.text import quoted
from rankwise_tools import catalogue
from rankwise_tools.sharing.own_code import texts_in
from rankwise_tools.sharing.trained import Trained, rewired

Config = dict[str, Any]

OPTIONS = schema.load("options")["properties"]
PATHS = {name for name, spec in OPTIONS.items() if spec.get("format") in ("path", "paths")}
# Besides paths: what belongs to the run's data, machine or host application, and not to its recipe.
LOCAL = {
    *("fold", "group_pattern", "modality", "label_coding", "cache_mode", "device", "precision", "compile"),
    *("num_workers", "resume", "checkpoint_interval_seconds", "max_minutes", "hang_timeout_seconds", "profile_steps"),
    *("backend", "tracking_uri", "experiment_name", "run_name", "save_execute_config", "displayable_configs"),
    *("amp", "channels_last", "cpu_kernels", "is_not_rank0", "trust_code", "ranks_per_patch", "score_seen"),
    *("weights_channels", "weights_classes", "minutes", "budget_file"),
    *("train", "validate", "options", "check_options", "initialize", "run", "finalize"),
}
# What inference must do as validation did.
PREDICTING = ("imports", "overlap", "tta", "largest_component", "preprocessing", "inferer", "postprocessing")
# `monai.bundle.load` tells a config nothing of its folder, which the bundle's code must be imported from.
OWN_FOLDER = (
    "$next((str(w.config_root_path.resolve().parent) for f, _ in __import__('traceback').walk_stack(sys._getframe()) "
    "if isinstance(w := f.f_locals.get('self'), monai.bundle.ConfigWorkflow)), '.')"
)


def _tidy(tree: Any) -> Any:
    """References as people write them. The parser has turned each # into ::."""
    if isinstance(tree, dict):
        return {key: _tidy(inner) for key, inner in tree.items()}
    if isinstance(tree, list):
        return [_tidy(inner) for inner in tree]
    return re.sub(r"@\w+(::\w+)+", lambda id: id[0].replace("::", "#"), tree) if isinstance(tree, str) else tree


def _references(tree: Any) -> set[str]:
    return {id for _, text in texts_in(tree) if text.startswith(("$", "@")) for id in re.findall(r"@(\w+)", text)}


def _training(base: Config, model: Trained, overlay: str | None) -> Config:
    ran = _tidy(model.run.get("config", {}))
    # The parser has changed those.
    is_text = {name for name in ran.keys() & OPTIONS.keys() if "format" in OPTIONS[name]}
    ran |= {name: quoted(value) for name, value in model.options.items() if name in base or name in is_text}
    if "quick_plan" in ran:  # auto asks the run's folder, which stays behind
        ran["quick_plan"] = model.options["quick_plan"]
    config = {**base, **{id: value for id, value in ran.items() if id not in LOCAL | PATHS}}
    config |= {name: quoted(value) for name, value in model.chosen.items()}
    for group in ("train", "validate"):  # the rest of these is wiring, a host's cases or the user's handlers
        config[group] = base[group] | {
            id: part for id, part in ran.get(group, {}).items() if id in (*PREDICTING, *METRICS)
        }
    if model.options.get("plan"):
        config["plan"] = "$@bundle_root + '/models/plan.json'"
    if overlay:
        parser = ConfigParser(json.loads(json.dumps(config)))
        for id, value in read_json(Path(overlay)).items():
            if id.startswith("+"):
                raise UserError(f"{overlay} appends to {id[1:]}. For packing, give the whole value instead.")
            parser[id] = value
        config = parser.get()
    # What only a path option or a local handler used, such as the folder of the data, stays behind.
    while unused := config.keys() - base.keys() - OPTIONS.keys() - _references(config) - _import_ids(config):
        config = {id: value for id, value in config.items() if id not in unused}
    return config


def _import_ids(config: Config) -> set[str]:
    return {id.partition("#")[0] for id, text in texts_in(config) if text.startswith(("$import ", "$from "))}


def _inference(config: Config, base: Config, training: Config, needs_network_def: bool) -> Config:
    before, ran = (
        side | {id: part for id, part in side["validate"].items() if part != f"@{id}"} for side in (base, training)
    )
    ids = {*PREDICTING, *_import_ids(training)}
    config = config | {id: ran[id] for id in sorted(ids) if id in ran and ran[id] != before.get(id)}
    for id in sorted(ids & config.keys() & training.keys()):
        if id in _references(config[id]):  # validation added to the one at the top, whose id it now takes
            config[id] = json.loads(re.sub(rf"@{id}\b", f"@base_{id}", json.dumps(config[id])))
            config[f"base_{id}"] = training[id]
    if needs_network_def:
        config["network_def"] = training["network_def"]
    while missing := (_references(config) - config.keys()) & (training.keys() - LOCAL):
        config |= {id: training[id] for id in sorted(missing)}
    for name in re.findall(r"@options\.(\w+)", json.dumps(config)):  # else it would have the schema's default
        if name in training and name not in config:
            config |= {name: training[name], "options": {**config["options"], name: f"@{name}"}}
    return config


def packed_configs(
    bundle: Path, model: Trained, checkpoints: list[str], needs_network_def: bool, overlay: str | None
) -> dict[str, Config]:
    """By file name. `checkpoints` are the paths in the packed bundle of the models to average."""
    names = ("train", "multi_gpu_train", "evaluate", "multi_gpu_evaluate", "inference")
    files = [bundle / "configs" / f"{name}.json" for name in names]
    configs = {file.name: read_json(file) for file in files if file.is_file()}
    if migrations.has_earlier_wiring(configs["train.json"]):
        configs = {name: rewired(config, name, model.plan) for name, config in configs.items()}
    defaults = read_json(catalogue.shipped()["dynunet_ddp"] / "configs" / "train.json")
    for config in configs.values():  # a user's copy of a bundle may have their paths written in
        config |= {name: defaults.get(name) for name in PATHS & config.keys()}
        if "check_options" in config:
            config |= {"bundle_root": OWN_FOLDER, "initialize": ["@search_path", *config["initialize"]]}
    base = configs["train.json"]
    training = configs["train.json"] = _training(base, model, overlay)
    ensemble = [f"$@bundle_root + '/{path}'" for path in checkpoints] if len(checkpoints) > 1 else None
    if "inference.json" in configs:
        inference = _inference(configs["inference.json"], base, training, needs_network_def)
        configs["inference.json"] = inference | {"checkpoint": ensemble}
    if "evaluate.json" in configs:  # the split names cases, so it stays behind, and every case is scored
        chosen: dict[str, Any] = {name: training.pop(name) for name in ("tta", "largest_component") if name in training}
        configs["evaluate.json"] |= {"fold": "all", "checkpoint": ensemble, **chosen}
    return configs

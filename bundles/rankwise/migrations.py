"""All that is known of earlier releases: their plans, runs and configs, as today's code wants them.

The first release is commit 37923a1, and the second 4877515.
"""

import itertools
import logging
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

import rankwise
from rankwise import owned
from rankwise.core.ranks import world
from rankwise.errors import UserError
from rankwise.reading import read_json
from rankwise.segmentation.plan import chain

logger = logging.getLogger(__name__)
Config = dict[str, Any]

# The top-level ids that only connect a config's recipe to its engines.
WIRING = {
    *("search_path", "options", "task", "job", "planner", "active_plan", "network", "train", "validate"),
    *("dataset", "dataloader", "handlers", "evaluator", "save_execute_config", "is_not_rank0"),
    *("check_options", "initialize", "run"),
}
# The parts of `train` and `validate` that belong to the recipe all the same.
RECIPE_PARTS = ("preprocessing", "inferer", "postprocessing", "key_metric", "additional_metrics")


def with_todays_names(tree: Any) -> Any:
    """A plan or a config, which may name a class by a module that has moved."""
    if isinstance(tree, dict):
        return {key: with_todays_names(inner) for key, inner in tree.items()}
    if isinstance(tree, list):
        return [with_todays_names(inner) for inner in tree]
    if not isinstance(tree, str):
        return tree
    text = re.sub(r"\brankwise\.(networks|transforms)\b", r"rankwise.segmentation.\1", tree)
    old_module = r"\brankwise(?!\.(?:core|segmentation|extras|bundle)\b)(?:\.[a-z_]+)+"
    public_name = "|".join(dir(rankwise))
    return re.sub(rf"{old_module}((?:\.| import )(?:{public_name})\b)", r"rankwise\1", text)


def plan_of_format_1(content: Config, path: Path) -> Config:
    """It has no chain, and its model took every header's numbers as millimetres."""
    usual = content["data"].get("median_spacing") or content["spacing"] or [1.0]
    unitless_spacing = max(*usual, 1e-5)  # the median was rounded, perhaps to 0
    return {"chain": _chain_around(path.resolve(), content["bundle"]), **content, "unitless_spacing": unitless_spacing}


def plan_without_nrrd_units(content: Config) -> Config:
    """One of the second release, whose model took a NRRD file's numbers as millimetres."""
    usual = content.get("data", {}).get("median_spacing")
    return {**content, "unitless_nrrd_spacing": max(*usual, 1e-5) if usual else None}


def _released_chain(bundle: str) -> chain.Chain | None:
    """The chain that a bundle came with in both releases."""
    names = ("LoadCased", "Normalized", "CropToNonzerod", "Resampled", "Compactd")
    load, normalize, crop, resample, compact = map(chain.planned, names)
    if bundle in ("dynunet_ddp", "swin_unetr_brats"):
        return [{**load, "crop": True}, normalize, resample, compact]
    return [load, normalize, crop, resample, compact] if bundle in chain.BUNDLES else None


def _chain_around(path: Path, bundle: str) -> chain.Chain | None:
    """The plan's run, or the packed bundle around it, shows whether the bundle's chain was edited."""
    models, sources = path.parent, ["run.json", "eval/run.json", "configs/inference.json"]
    if models.name.startswith("fold_"):  # of a packed ensemble
        models, sources = models.parent, ["configs/inference.json"]
    if (models.name, path.name) != ("models", "plan.json"):
        return _released_chain(bundle)
    for file in filter(Path.is_file, map(models.parent.joinpath, sources)):
        config = read_json(file).get("config", {}) if file.name == "run.json" else read_json(file)
        if "preprocessing" in config:
            whole = chain.as_configured(with_todays_names(config), "preprocessing")
            parts = whole.get("transforms") if isinstance(whole, dict) else None
            # Those runs left out a random step or a function, and all that followed it.
            fixed = itertools.takewhile(_is_fixed, parts if isinstance(parts, list) else chain.flattened(whole))
            return chain.flattened(list(fixed))
    return _released_chain(bundle)


def _is_fixed(part: Any) -> bool:
    for step in chain.flattened(part):
        name = str(step.get("_target_", "")).rpartition(".")[2]
        if re.match(r"Rand[A-Z]|RandomOrder$|(One|Some)Of$", name) or step.get("_opaque_", "").startswith("lambda "):
            return False
    return True


def _has_begun(output_dir: Path) -> bool:
    return (output_dir / "run.json").is_file() and any(output_dir.glob("checkpoints/step_*.pt"))


def training_cases(output_dir: Path) -> set[str]:
    """Those of any fold of a run that has begun. Under earlier releases, test cases could be among them."""
    path = output_dir / "split.json"
    folds = read_json(path) if _has_begun(output_dir) and path.is_file() else []
    return {name for fold in folds for name in fold["train"]}


def drawn_split(output_dir: Path, group_pattern: str | None) -> list[dict[str, list[str]]]:
    """That of a run that has begun, or of its cross-validation. Earlier releases kept fewer cases together."""
    others = sorted(output_dir.parent.glob("fold_*")) if re.fullmatch(r"fold_\d+", output_dir.name) else []
    for run in filter(_has_begun, [output_dir, *others]):
        options = read_json(run / "run.json").get("options", {})
        if (
            not options.get("split")
            and options.get("group_pattern") == group_pattern
            and (run / "split.json").is_file()
        ):
            return list(read_json(run / "split.json"))
    return []


def seen(path: Path, plan: Config) -> tuple[set[str], str | None]:
    """`data.seen` for a plan without it, and the weights that its run began from, if they are still there.

    The run's checkpoints have each case's digest. Without them, its split has the names.
    """
    run = next((own for own in (path.parent.parent, path.parent.parent / "eval") if (own / "run.json").is_file()), None)
    if run is None or path.parent.name != "models":
        return set(), None
    pretrained = read_json(run / "run.json").get("options", {}).get("pretrained")
    is_before = pretrained and Path(pretrained).is_file() and Path(pretrained).stat().st_mtime < path.stat().st_mtime
    pretrained = pretrained if is_before and Path(pretrained).parent.resolve() != path.parent.resolve() else None
    if whole := next(filter(_is_whole, sorted(run.glob("checkpoints/step_*.pt"))), None):
        settings = torch.load(whole, map_location="cpu", weights_only=True, mmap=True)["settings"]
        return {settings["data"][name][0] for name, side in settings["split"].items() if side == "train"}, pretrained
    split, fold = read_json(run / "split.json") if (run / "split.json").is_file() else [], plan["data"].get("fold")
    sides = [split[fold]["train"]] if split and isinstance(fold, int) else [s for one in split for s in one.values()]
    return {f"case {name}" for side in sides for name in side}, pretrained


def has_unnamed_channels(output_dir: Path, models_dir: Path) -> bool:
    """Whether a run has begun so. Earlier releases took no names from a table's columns."""
    path = models_dir / "plan.json"
    return _has_begun(output_dir) and path.is_file() and read_json(path)["channels"][0] == "channel_0"


def quick_plan(output_dir: Path) -> bool:
    """What `auto` means: true, but for a run that has begun without it, as all of the first release have."""
    return not _has_begun(output_dir) or bool(read_json(output_dir / "run.json")["options"].get("quick_plan"))


def quick_choices(plan: Config) -> Config:
    """The `quick` that a plan of the second release lacks."""
    is_large = bool(plan["network"].get("res_block"))
    is_wide = (is_large or plan["thick_axis"] is not None) and not plan["network"]["_target_"].endswith("MedNeXt")
    return {
        "filters": [16, 32, 48, 64, 96, 96, 96, 96] if is_wide else [8, 16, 64, 128, 128, 128, 128, 128],
        "optimizer": "rankwise.Muon" if is_large else "torch.optim.AdamW",
        "augmentation": int(not is_large or plan["data"]["cases"] < 100),
        "in_plane_degrees": 180,
        "head_bias": 0,
    }


def planning(plan: Config, record: Path, checkpoints: list[Path]) -> Config | None:
    """`data.planning` for a plan without it, from its run's `run.json` and checkpoints. None if they do not tell."""
    run = read_json(record) if record.is_file() else {}
    rules, whole = run.get("config", {}).get("rules"), next(filter(_is_whole, checkpoints), None)
    if not (isinstance(rules, dict) and whole):
        return None
    saved = torch.load(whole, map_location="cpu", weights_only=True, mmap=True)
    if saved["format_version"] > 2:
        return None
    inputs = {"preset": None, "quick_plan": False, **run["options"]}
    inputs["plan"] = inputs["plan"] and Path(inputs["plan"]).name
    inputs["rules"] = rules["_target_"].rpartition(".")[2]
    for name, value in rules.items():
        if name != "published" and not re.search(r"""['"][$@]""", repr(value)):  # the first spelt `published` out
            inputs[f"rules#{name}"] = value
    inputs |= {"channels": plan["channels"], "labels": plan["labels"]}
    return {"inputs": inputs, "network": saved["settings"]["plan"]["network"]}


def _is_whole(checkpoint: Path) -> bool:
    try:
        with zipfile.ZipFile(checkpoint) as archive:
            return archive.testzip() is None
    except zipfile.BadZipFile:
        return False


def has_earlier_wiring(training: Config) -> bool:
    """Whether this is an earlier release's `train.json`, or the config of one of its runs."""
    trainer = training.get("train", {}).get("trainer")
    return isinstance(trainer, dict) and trainer.get("_target_") == "rankwise.Trainer" and "planner" in trainer


def with_todays_wiring(config: Config, shipped: Config) -> Config:
    """An earlier release's options and recipe, in `shipped`, which is today's config of the same name."""
    result = dict(shipped)
    for id, value in with_todays_names(config).items():
        top, *inner = re.split("#|::", id)
        if id == "preprocessing" and shipped.get("task") == "inference":  # unless edited, it stood for the plan's
            is_unedited = chain.of_config(with_todays_names(config)) in map(_released_chain, chain.BUNDLES)
            result[id] = shipped[id] if is_unedited else value
        elif id == "imports":
            result[id] = list(dict.fromkeys([*shipped.get(id, ()), *value]))
        elif id in ("train", "validate"):
            result[id] = shipped[id] | {name: part for name, part in value.items() if name in RECIPE_PARTS}
        elif top not in WIRING or (top in ("train", "validate") and inner[0] in RECIPE_PARTS):
            result[id] = value
    return result


def checkpoint(saved: Config, models_dir: Path) -> Config:
    """One of format 1 or 2 in today's. All ranks must ask."""
    is_first = saved["format_version"] == 1
    added: Config = {"batch_scale": 1, "samples_rare": False, "is_out_of_patience": False, "tuning": {}, "handlers": {}}
    saved = added | saved
    engine = {name: saved[name] for name in ("epoch", "epoch_is_open", "scores", "precision", "scaler", "handlers")}
    engine |= {name: saved.get(name, 0) for name in ("skipped_steps", "skipped_in_a_row")}
    engine |= {"iteration": saved["step"], "max_epochs": saved["epochs"]}
    engine["epoch_length"] = -(-saved["settings"]["steps_per_epoch"] // saved["batch_scale"])
    engine["ended_by"] = "patience" if saved["finished"] and saved["is_out_of_patience"] else None
    engine["loader"] = {name: saved[name] for name in ("batch_scale", "samples_rare")}
    engine["gradient"] = {"tuning": saved["tuning"], "averages_regions": saved.get("began_in_format_1", is_first)}
    settings = {"undrawn": {}, "ema_decay": None, **saved["settings"], "precision": saved["precision_option"]}
    if is_first:  # it has no grids, but two sums in its plan follow from the cases' spacing
        path = models_dir / "plan.json"
        data: Config = world.from_leader(lambda: read_json(path)["data"] if path.is_file() else {})
        saved["planned"] = {name: data[name] for name in ("median_spacing", "preprocessed_voxels") if name in data}
    return {**saved, "settings": settings, "engine": engine}


def _in_unit_of(other: Any, grid: Any) -> Any:
    if not (other and grid):
        return grid
    powers = np.log10(np.abs(other)[:, :3].max(axis=1, keepdims=True) / np.abs(grid)[:, :3].max(axis=1, keepdims=True))
    return (grid * 10 ** powers.round()).tolist()


def comparable(saved: Config, now: Config, plan: Any) -> tuple[Config, Config]:
    """A checkpoint's settings and today's. Format 1 held the config's ids as they stood, and only some of them."""
    before = saved["settings"]
    if plan.usual_raw_spacing and (grids := before.get("grids")):  # those of NRRD files were in their own units
        before = {**before, "grids": {name: _in_unit_of(now["grids"].get(name), grid) for name, grid in grids.items()}}
    if saved["format_version"] > 1:
        return dict(before), dict(now)
    theirs, ours = {**now, "key_metric": None, **{id: value for id, value in before.items() if id in now}}, dict(now)
    if "patch_transforms" in before:
        theirs["patch_transforms"] = [before["patch_transforms"], before.get("extra_transforms") or []]
    for name, value in saved["planned"].items():
        theirs[f"the data's {name}"], ours[f"the data's {name}"] = value, plan.data[name]
    return theirs, ours


def take_over_files(status: Path, models_dir: Path, task: str) -> None:
    """The first release wrote no receipts. Its files are ours to replace, but are kept out of sight."""
    names = (
        "run.json split.json metrics.jsonl diagnosis.json validation.json validation_best.json report.html mlflow.json"
    )
    run = [
        *map(status.with_name, names.split()),
        *map(models_dir.joinpath, ("model.pt", "model_final.pt", "plan.json")),
    ]
    for path in [*(run if task == "train" else ()), status]:
        if path.is_file() and not owned.receipt(path):
            owned.sign(path, owned.INHERITED)
    logger.info("The files here have no receipts, so any that is replaced is kept in %s/.", owned.RECEIPTS)


def rename_components(config: Config) -> None:
    """For a packed bundle that a host opens after it has imported today's package, so that its own copy is not used."""
    if isinstance(job := config.get("job"), dict) and job.get("_target_") == "rankwise.Job":
        job["_target_"] = "rankwise.BundleJob"
    for evaluator in (config.get("evaluator"), config.get("validate", {}).get("evaluator")):
        if isinstance(evaluator, dict) and evaluator.get("_target_") == "rankwise.Evaluator" and "planner" in evaluator:
            evaluator["_target_"] = "rankwise.MaskEvaluator"


def refuse_old_wiring(config: Config) -> None:
    if has_earlier_wiring(config):
        raise UserError(
            "This bundle was copied from an earlier rankwise. Run `rankwise copy` again, and carry over your edits "
            "above the line `imports` in train.json. Its runs then continue."
        )

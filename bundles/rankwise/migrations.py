"""All that is known of earlier releases."""

import logging
from pathlib import Path
from typing import Any

from rankwise import owned
from rankwise.core.ranks import world
from rankwise.errors import UserError
from rankwise.reading import read_json

logger = logging.getLogger(__name__)


def checkpoint(saved: dict[str, Any], models_dir: Path) -> dict[str, Any]:
    """One of format 1 or 2 in today's. All ranks must ask."""
    is_first = saved["format_version"] == 1
    saved = {"batch_scale": 1, "samples_rare": False, "is_out_of_patience": False, "tuning": {}, "handlers": {}} | saved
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
        data = world.from_leader(lambda: read_json(path)["data"] if path.is_file() else {})
        saved["planned"] = {name: data[name] for name in ("median_spacing", "preprocessed_voxels") if name in data}
    objects = {name: saved[name] for name in ("network", "optimizer")}
    return {**saved, "settings": settings, "engine": engine, "objects": objects}


def epochs_of(saved: dict[str, Any]) -> int:
    return int(saved["engine"]["max_epochs"] if saved["format_version"] > 2 else saved["epochs"])


def comparable(saved: dict[str, Any], now: dict[str, Any], plan: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """A checkpoint's settings and today's. Format 1 held the config's ids as they stood, and only some of them."""
    before = saved["settings"]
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


def rename_components(config: dict[str, Any]) -> None:
    """For a packed bundle that a host opens after it has imported today's package, so that its own copy is not used."""
    if isinstance(job := config.get("job"), dict) and job.get("_target_") == "rankwise.Job":
        job["_target_"] = "rankwise.BundleJob"
    for evaluator in (config.get("evaluator"), config.get("validate", {}).get("evaluator")):
        if isinstance(evaluator, dict) and evaluator.get("_target_") == "rankwise.Evaluator" and "planner" in evaluator:
            evaluator["_target_"] = "rankwise.MaskEvaluator"


def refuse_old_wiring(config: dict[str, Any]) -> None:
    if "planner" in config["train"]["trainer"]:
        raise UserError(
            "This bundle was copied from an earlier rankwise. Run `rankwise copy` again, and carry over your edits "
            "above the line `imports` in train.json. Its runs then continue."
        )

"""Finding trained models on disk, and the settings that come with them. Nothing of a config is run."""

import re
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator

from rankwise import migrations, schema
from rankwise.archive import unpack
from rankwise.errors import UserError
from rankwise.reading import read_json
from rankwise.segmentation.plan import chain
from rankwise.segmentation.plan.plan import Plan
from rankwise.text import quoted, unquoted

Settings = dict[str, Any]
OPTIONS = (
    *("overlap", "largest_component", "mirror_axes", "patch_size", "output_coding", "legacy_merging", "tta"),
    *("precision", "cpu_kernels", "modality"),
)
MIRRORING = "$@active_plan.mirror_axes if @options.tta else []"
PARTS = ("preprocessing", "inferer", "postprocessing")


def checked(name: str, value: Any) -> Any:
    spec = schema.load("options")["properties"][name]
    if not Draft202012Validator(spec).is_valid(value):
        raise UserError(f"{name} cannot be {value!r}. Set it to {spec['expects']}.")
    return value


def refuse_other_preprocessing(first: Plan, other: Plan, path: object) -> None:
    theirs, ours = ([plan.channels, plan.labels and plan.labels.output_names] for plan in (other, first))
    if theirs != ours:
        raise UserError(
            f"{path} has the channels and outputs {theirs}, but the first checkpoint has {ours}, so the two cannot be "
            "averaged. Use the folds of one dataset."
        )
    if other.preprocessing != first.preprocessing:
        raise UserError(
            f"{path} was trained with other preprocessing or classes than the first checkpoint, so the two cannot "
            "be averaged. Use the folds of one dataset."
        )


def plan_beside(weights: Path, trust_code: bool) -> Plan:
    if plan := Plan.beside(weights, trust_code):
        return plan
    raise UserError(
        f"{weights} has no plan.json beside it. Copy the run's whole models/ folder. For published weights, use the "
        "bundle's inference.json."
    )


def folds_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("fold_*") if re.fullmatch(r"fold_\d+", path.name) and path.is_dir())


def record(path: Path) -> dict[str, Any]:
    """One of a run's JSON files. Empty if it has none."""
    return dict(read_json(path)) if path.is_file() else {}


def unfinished(run: Path) -> str | None:
    """The state of a run that has not finished. One without a status, such as an imported model, has."""
    state = record(run / "status.json").get("state")
    return None if state == "finished" else state


def chosen_for(folds: Sequence[Path]) -> Settings:
    """What a cross-validation was scored with, and the post-processing that it chose."""
    summary, source = record(folds[0].parent / "summary.json"), record(folds[0] / "out_of_fold" / "source.json")
    chosen = {
        "largest_component": summary.get("largest_component") or None,
        "overlap": source.get("overlap"),
        "tta": source.get("tta") or None,
    }
    return {name: checked(name, value) for name, value in chosen.items() if value is not None}


def find(models: Sequence[Any], cleanup: ExitStack) -> tuple[list[Path], Settings]:
    """The files of weights, and the values of `OPTIONS` and the chains of `PARTS` that differ from the defaults."""
    if not models or not all(isinstance(model, str) or hasattr(model, "__fspath__") for model in models):
        raise UserError(f"{models!r} names no model. Give the path of a run, a model.pt or a packed bundle.")
    found = [_find(Path(model).expanduser(), cleanup) for model in models]
    settings = [own for _, own in found if own]
    if any(own != settings[0] for own in settings):
        raise UserError("These models come with different settings. To average them, give their model.pt files.")
    return [path for paths, _ in found for path in paths], settings[0] if settings else {}


def _find(path: Path, cleanup: ExitStack) -> tuple[list[Path], Settings]:
    if path.is_file() and path.suffix.lower() == ".zip":
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix=f"{path.name[:100]}."))
        if not ((bundle := unpack(path, Path(folder))) / "models").is_dir():
            raise UserError(f"{path} is no packed bundle: it should hold one folder, with models/ in it.")
        return _find(bundle, cleanup)
    if path.is_file():
        return [path], {}
    if (path / "configs" / "inference.json").is_file():
        return _packed(path)
    for weights in (path / "models" / "model.pt", path / "model.pt"):
        if weights.is_file():
            return [weights], {}
    if folds := folds_in(path):
        for fold in folds:
            if state := unfinished(fold):
                remedy = "Finish the cross-validation, or list the folds to use."
                raise UserError(f"{fold} is {state}, not finished. {remedy}")
        return [fold / "models" / "model_final.pt" for fold in folds], chosen_for(folds)  # as they were scored
    raise UserError(f"There is no model at {path}. Give a run's folder, a model.pt or a packed bundle.")


def _config(file: Path) -> dict[str, Any]:
    """With keys such as `inferer#overlap` in their places, and every option at the top."""
    config = {name: spec.get("default") for name, spec in schema.load("options")["properties"].items()}
    for id, value in migrations.with_todays_names(read_json(file)).items():
        holder: Any = {"": config}
        place: Any = ""
        try:
            for part in re.split("#|::", id.removeprefix("+")):
                holder = holder[place]
                place = int(part) if isinstance(holder, list) else part
            if id.startswith("+"):
                value = holder[place] + value if isinstance(value, list) else holder[place] | value
            holder[place] = value
        except (LookupError, TypeError, ValueError):
            raise UserError(f"{file} sets {id}, which has no place in it. Correct that key.") from None
    given = config["options"] if isinstance(config.get("options"), dict) else {}
    return config | {name: value for name, value in given.items() if value != f"@{name}"}


def _packed(root: Path) -> tuple[list[Path], Settings]:
    config = _config(file := root / "configs" / "inference.json")
    listed = config["checkpoint"] or "$@bundle_root + '/models/model.pt'"
    inside = [
        re.fullmatch(r"\$@bundle_root \+ '/([^']+)'", str(text))
        for text in (listed if isinstance(listed, list) else [listed])
    ]
    if config["plan"] or not all(inside):
        raise UserError(f"{file} names a plan or a checkpoint outside the bundle. Give the model.pt itself.")
    for name in ("largest_component", "modality"):
        if isinstance(config[name], str):
            config[name] = quoted(unquoted(config[name]).split(","))
    evaluator = config.get("evaluator")
    if isinstance(evaluator, dict) and (axes := evaluator.get("mirror_axes", [])) != MIRRORING:
        config |= {"tta": bool(axes), "mirror_axes": axes or config["mirror_axes"]}
    if config["amp"] is False:
        config["precision"] = "fp32"
    if isinstance(config["mirror_axes"], str) and config["mirror_axes"].lower() in ("none", "null"):
        config["mirror_axes"] = []
    if type(config["patch_size"]) is int:
        config["patch_size"] = [config["patch_size"]] * 3
    settings = {name: checked(name, unquoted(config[name])) for name in OPTIONS}
    settings |= {id: chain.of_config(config, id=id) for id in PARTS if id in config}
    return [root / found[1] for found in inside if found], settings

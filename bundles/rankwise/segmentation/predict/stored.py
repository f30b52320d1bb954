"""Finding trained models on disk, and the settings that come with them. Nothing of a config is run.

A launcher uses this, so it must not import torch.
"""

import re
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator

from rankwise import schema
from rankwise.archive import unpack
from rankwise.errors import UserError
from rankwise.reading import read_json

Settings = dict[str, Any]
OPTIONS = (
    *("overlap", "largest_component", "mirror_axes", "patch_size", "output_coding", "legacy_merging", "tta"),
    *("precision", "cpu_kernels", "modality"),
)
PARTS = ("preprocessing", "inferer", "postprocessing")


def checked(name: str, value: Any) -> Any:
    spec = schema.load("options")["properties"][name]
    if not Draft202012Validator(spec).is_valid(value):
        raise UserError(f"{name} cannot be {value!r}. Set it to {spec['expects']}.")
    return value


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
        from rankwise.segmentation.predict import packed  # imports torch

        return packed.read(path)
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

"""Finding a model, its folds and what lies around it, in nnU-Net's tree of results."""

import re
from collections.abc import Sequence
from pathlib import Path

from rankwise.errors import UserError
from rankwise.reading import read_text
from rankwise_tools.sharing.data_terms import LICENCE_FILE

DEEPEST = 4  # folders around a model's, in a zip or a tree of results
CROSS_VALIDATION = "crossval_results_folds_"


def _found(root: Path, name: str) -> list[Path]:
    return sorted(path.parent for depth in range(DEEPEST + 1) for path in root.glob("*/" * depth + name))


def find_model(root: Path, configuration: str | None, shown: str) -> Path:
    """The folder with `plans.json`. A lone model is returned whatever its name, which may have been changed."""
    models = [root] if (root / "plans.json").is_file() else _found(root, "plans.json")
    models = [model for model in models if model == root or any(model.glob("fold_*"))] or models
    if not models and _found(root, "plans.pkl"):
        raise UserError(f"{shown} is a model of nnU-Net version 1, whose plans are a pickle. Only version 2 imports.")
    if not models:
        raise UserError(f"{shown} holds no plans.json. Give a trained nnU-Net model's folder, its dataset's, or a zip.")
    if len(models) == 1:
        return models[0]
    names = {m: [m.name.rpartition("__")[2], m.name, m.relative_to(root).as_posix()] for m in models}
    chosen = [model for model in models if configuration in names[model]]
    if len(chosen) == 1:
        return chosen[0]
    every = [name for own in names.values() for name in set(own)]
    choices = ", ".join(next(name for name in names[m] if every.count(name) == 1) for m in chosen or models)
    fault = f"has no configuration {configuration}" if configuration and not chosen else "holds several configurations"
    raise UserError(f"{shown} {fault}. Pass --configuration with one of: {choices}.")


def cross_validations(model: Path) -> dict[Path, list[str]]:
    folders = sorted(path for path in model.glob(f"{CROSS_VALIDATION}*") if path.is_dir())
    return {folder: re.findall(r"\d+", folder.name) for folder in folders}


def find_checkpoints(model: Path, folds: Sequence[str] | None, kind: str) -> dict[str, Path]:
    """By fold. Left to itself it takes every numbered fold, and refuses to leave one out in silence."""
    names = [path.name.removeprefix("fold_") for path in model.glob("fold_*") if path.is_dir()]
    numbers = sorted(int(name) for name in names if re.fullmatch(r"\d{1,3}", name))
    if not folds and numbers:
        scored = [int(fold) for listed in cross_validations(model).values() for fold in listed]
        expected = {*numbers, *scored, *(range(numbers[-1]) if len(numbers) > 1 else ())}
        folds = [str(number) for number in sorted(expected)]
    elif not folds and "all" not in names:
        raise UserError(f"{model.name} has no fold: no folder fold_0 or fold_all. Copy the model's whole folder.")
    files = {fold: model / f"fold_{fold}" / f"checkpoint_{kind}.pth" for fold in folds or ["all"]}
    for fold, file in files.items():
        if not file.is_file():
            whole = sorted(name for name in names if (model / f"fold_{name}" / file.name).is_file())
            whole = [name for name in whole if name != "all"] or whole
            others = [name for name in ("final", "best", "latest") if file.with_stem(f"checkpoint_{name}").is_file()]
            remedies = [f"--checkpoint {name}" for name in others[:1]]
            if whole:
                remedies.append(f"--folds {','.join(whole)}")
            remedy = f", or pass {' or '.join(remedies)}" if remedies else ""
            raise UserError(f"Fold {fold} is missing: {model.name} has no fold_{fold}/{file.name}. Copy it in{remedy}.")
    return files


def find_postprocessing(model: Path, folds: Sequence[str]) -> list[Path]:
    """The model's file, else the one that was chosen on these folds or on the most, else each fold's own."""

    def inside(*places: Path) -> list[Path]:
        files = (folder / f"postprocessing.{ending}" for folder in places for ending in ("json", "pkl"))
        return [file for file in files if file.is_file()][:1]

    scored = cross_validations(model)
    ranked = sorted(scored, key=lambda folder: (scored[folder] != list(folds), -len(scored[folder])))
    own = (inside(model / f"fold_{fold}", model / f"fold_{fold}/validation") for fold in folds)
    return inside(model, *ranked) or [file for files in own for file in files]


def licence_text(model: Path, root: Path) -> str:
    """Of the licence files from the model's folder up to `root`, and in its dataset's folder."""
    folders = [folder for folder in (model, *model.parents) if folder.is_relative_to(root)]
    folders += [model.parent] if re.match(r"Dataset\d+", model.parent.name) else []
    files = [path for folder in folders for path in sorted(folder.iterdir()) if LICENCE_FILE.fullmatch(path.name)]
    return "\n\n".join(dict.fromkeys(read_text(path).strip() for path in files if path.is_file())).strip()

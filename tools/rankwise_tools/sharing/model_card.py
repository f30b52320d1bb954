"""What a packed bundle says about itself: its metadata and its model card."""

import importlib.metadata
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import rankwise
from rankwise.plan.plan import Plan
from rankwise.report import scores
from rankwise.report.metrics import read_records
from rankwise.wording import counted
from rankwise_tools.sharing.trained import Trained

Scores = dict[str, Any]


def measured(models: Sequence[Trained]) -> Scores | None:
    """The validation scores of the packed weights, with a `method`, or None if they have none."""
    is_postprocessed = "largest_component" in models[0].chosen
    table = models[0].folder.parent / ("cases_postprocessed.csv" if is_postprocessed else "cases.csv")
    if models[0].is_fold and table.is_file():
        method = "Each case was predicted by the one fold that did not train on it; the ensemble was not scored."
        method += " Keeping only the largest component was chosen on the same cases." if is_postprocessed else ""
        return {**scores.summarise(scores.read_table(table)), "method": method}
    best = scores.best_of([record for record in read_records(models[0].folder) if record["kind"] == "validation"])
    if models[0].is_fold or not best or best.get("mean_dice") is None:
        return None
    return {**best, "method": f"These validation cases also chose the epoch ({best['epoch']}), which flatters them."}


def _version(distribution: str) -> str:
    return importlib.metadata.version(distribution).partition("+")[0]


def _inert(text: str) -> str:
    """MONAI parses metadata as a config, in which these signs start an expression, a reference or a macro."""
    return re.sub(r"([@%])(?=#|::)", r"\1 ", f" {text}" if text.startswith(("$", "@", "%")) else text)


def _outputs(plan: Plan) -> list[str]:
    if plan.labels is None:
        return ["reconstruction"] * plan.in_channels
    if plan.labels.paint:
        return list(plan.labels.classes)
    names = {values[0]: name for name, values in plan.labels.classes.items()}
    return [names.get(value, "background") for value in plan.labels.values]


def metadata(
    template: dict[str, Any],
    models: Sequence[Trained],
    found: Scores | None,
    packages: dict[str, str],
    given: dict[str, str],
) -> dict[str, Any]:
    """`given` has `name` and `version`, and may have `authors` and `description`."""
    plan = models[0].plan
    required = dict(template["required_packages_version"])
    for name in required:
        with suppress(importlib.metadata.PackageNotFoundError):
            required[name] = _version(name)

    def tensor(side: str, key: str, names: Sequence[str]) -> dict[str, Any]:
        channels = {str(index): _inert(name) for index, name in enumerate(names)}
        sizes = {"num_channels": len(names), "spatial_shape": plan.patch_size, "channel_def": channels}
        return {**template["network_data_format"][side][key], **sizes}

    is_ct = any(rule["scheme"] in ("ct", "window") for rule in plan.normalization)
    named = [name for name in plan.channels if not name.startswith("channel_")]
    image = tensor("inputs", "image", plan.channels) | {"format": "hounsfield" if is_ct else "magnitude"}
    image["modality"] = _inert(", ".join(named)) or ("CT" if is_ct else "n/a")
    target = f"Segments {', '.join(plan.labels.classes)} in" if plan.labels else "An encoder pre-trained on"
    kept = {key: value for key, value in template.items() if key != "eval_metrics"}
    result = kept | {
        "changelog": {given["version"]: f"Packed with rankwise {rankwise.__version__}."},
        "monai_version": _version("monai"),
        "pytorch_version": _version("torch"),
        "numpy_version": _version("numpy"),
        "required_packages_version": required | packages,
        "description": _inert(f"{target} 3D images ({', '.join(plan.channels)})."),
        "network_data_format": {
            "inputs": {"image": image},
            "outputs": {"pred": tensor("outputs", "pred", _outputs(plan))},
        },
        **{key: _inert(text) for key, text in given.items()},
    }
    if "authors" in given:
        result["copyright"] = _inert(f"Copyright (c) {given['authors']}")
    if found and found["mean_dice"] is not None:
        by_class = {f"dice_{re.sub('#|::', '_', name)}": dice for name, dice in found["dice"].items()}
        every = {"mean_dice": found["mean_dice"], **by_class}
        result["eval_metrics"] = {name: round(value, 4) for name, value in every.items() if value is not None}
    return result


def _markdown(text: object) -> str:
    return re.sub(r"([\\`*\[\]<>|#&!~$]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(str(text).split()))


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *([_markdown(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def card(meta: dict[str, Any], models: Sequence[Trained], found: Scores | None) -> str:
    plan, options = models[0].plan, models[0].options
    facts = [
        ("Network", plan.network["_target_"] + (f", an ensemble of {len(models)} folds" if len(models) > 1 else "")),
        ("Recipe", f"rankwise's {plan.bundle}, as in configs/train.json"),
        (
            "Schedule",
            options and f"{counted(options['epochs'], 'epoch')}, steps per epoch: {options['steps_per_epoch']}",
        ),
        ("Cases in the dataset", plan.data.get("cases")),
        ("Their median shape", plan.data.get("median_shape")),
        ("Their median spacing, mm", plan.data.get("median_spacing")),
        ("Input channels, in order", ", ".join(plan.channels)),
        (f"Spacing, mm, along {plan.orientation}", plan.spacing or "as stored"),
        ("Normalisation", ", ".join(rule["scheme"] for rule in plan.normalization)),
        ("Patch", plan.patch_size),
    ]
    parts = [f"# {_markdown(meta['name'])}", _markdown(meta["description"]), _markdown(meta.get("intended_use", ""))]
    parts += ["## Data and model", _table(("", ""), [fact for fact in facts if fact[1]])]
    # The metadata's exact versions would replace the reader's torch and may not suit their Python.
    packages = [f"monai=={meta['monai_version']}", "'torch>=2.8,!=2.9.*'", *meta["required_packages_version"]]
    commands = ["pip install " + " ".join(packages)]
    run = "python -m monai.bundle run --config_file"
    if plan.labels:
        dice = {name: f"{value:.4f}" for name, value in (found["dice"] if found else {}).items() if value is not None}
        rows = [
            (name, ", ".join(map(str, values)), dice.get(name, "n/a")) for name, values in plan.labels.classes.items()
        ]
        parts += ["## Output and scores", "A prediction is a NIfTI file of label values on its input's grid."]
        parts.append(_table(("Class", "Label values", "Dice"), rows))
        has_score = found and found["mean_dice"] is not None
        parts.append(
            f"Mean Dice is {found['mean_dice']:.4f} over {counted(found['cases'], 'case')}. {found['method']}"
            if found and has_score
            else "The model has no validation score."
        )
        commands.append(f"{run} configs/inference.json --dataset_dir IMAGES --output_dir PREDICTIONS")
        commands.append(
            f"{run} \"['configs/train.json','configs/evaluate.json']\" --dataset_dir DATA --output_dir EVAL"
        )
    commands.append(f"{run} configs/train.json --dataset_dir DATA --output_dir RUN --pretrained models/model.pt")
    parts += ["## Commands", "In the bundle's folder:", "```sh\n" + "\n".join(commands) + "\n```"]
    parts.append(
        "Without `--pretrained`, training starts afresh. For TorchScript, trace the network (`--use_trace True`)."
    )
    parts += ["## References", "\n".join(f"- {_markdown(text)}" for text in meta.get("references", ()))]
    parts += ["## Licence", "The code is under the licence in `LICENSE`. The training data's own terms may also apply."]
    return "\n\n".join(filter(None, parts)) + "\n"

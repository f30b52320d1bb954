"""What a packed bundle says about itself: its metadata and its model card."""

import importlib.metadata
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

import rankwise
from rankwise.files import sha256
from rankwise.segmentation.plan import storage
from rankwise.segmentation.plan.plan import Plan
from rankwise.segmentation.predict import stored
from rankwise.segmentation.report import scores
from rankwise.segmentation.report.run import Run
from rankwise.segmentation.report.table import Row, read_table
from rankwise.wording import counted
from rankwise_tools.running.studies import SCORES
from rankwise_tools.sharing import recipe
from rankwise_tools.sharing.data_terms import PACKED, Terms
from rankwise_tools.sharing.trained import SOURCE_LICENCE, Trained

Scores = dict[str, Any]
NOT_STATED = "not stated"
NO_TERMS = Terms()
TEMPLATE_AUTHORS = "The rankwise contributors"
MOST_QUOTED_CHARACTERS = 2000


def measured(models: Sequence[Trained]) -> Scores | None:
    """The scores of the packed weights on cases that chose nothing, with a `method` and their `rows`, or None."""
    if any(model.options.get("score_seen") for model in models):
        return None
    return _out_of_fold(models) if models[0].is_fold else _last_validation(models[0])


def _out_of_fold(folds: Sequence[Trained]) -> Scores | None:
    table = folds[0].folder.parent / "cases.csv"
    if not (table.is_file() and all(map(_was_scored, folds)) and (rows := read_table(table))):
        return None
    method = "Each case was predicted by the one fold that did not train on it; the ensemble was not scored."
    if "largest_component" in folds[0].chosen:
        method += " The scores are from before post-processing, which was chosen on these cases."
    return {**scores.summarise(rows), "method": method, "rows": rows}


def _last_validation(model: Trained) -> Scores | None:
    run = Run(model.folder)
    if not (run.validations and run.steps and model.weights.name == "model_final.pt"):
        return None
    last = run.validations[-1]
    if last["step"] != run.steps[-1]["step"] or last.get("mean_dice") is None:
        return None
    method = "These are the validation cases, and the weights are the last, so they chose no epoch."
    return {**last, "method": method, "rows": run.rows if run.validation.get("epoch") == last["epoch"] else []}


def _was_scored(fold: Trained) -> bool:
    """With these weights, and on unseen cases alone."""
    source = stored.record(fold.folder / SCORES / "source.json")
    has_seen = str(source.get("config", [{}])[0].get("score_seen", False)).lower() != "false"
    return source.get("sha256") == sha256(fold.weights) and not has_seen


def _version(distribution: str) -> str:
    return importlib.metadata.version(distribution).partition("+")[0]


def _inert(text: str) -> str:
    """MONAI parses metadata as a config, in which these signs start an expression, a reference or a macro."""
    return re.sub(r"([@%])(?=#|::)", r"\1 ", f" {text}" if text.startswith(("$", "@", "%")) else text)


def _outputs(plan: Plan) -> list[str]:
    return plan.labels.output_names if plan.labels else ["reconstruction"] * plan.in_channels


def metadata(
    template: dict[str, Any],
    models: Sequence[Trained],
    found: Scores | None,
    packages: dict[str, str],
    given: dict[str, str],
    terms: Terms = NO_TERMS,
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
    if kept.get("authors") in (None, TEMPLATE_AUTHORS):  # they wrote the code, and did not train this model
        kept["authors"] = NOT_STATED
    kept["data_source"] = _inert(f"{terms.name or 'Unnamed data'}. Licence: {_licence(terms)}.")
    citations = [_inert(terms.citation)] if terms.citation else []
    kept["references"] = [*kept.get("references", ()), *citations]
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


def _licence(terms: Terms) -> str:
    return terms.licence or (f"the terms in {PACKED}" if terms.text else NOT_STATED)


def _spread(rows: Sequence[Row], name: str) -> list[str]:
    """A class's number of scored cases, and their Dice's deviation, median with quartiles, and range."""
    dice = [row["dice"] for row in rows if row["class"] == name and row["dice"] is not None]
    if not dice:
        return ["n/a"] * 4
    lowest, lower, median, upper, highest = (f"{value:.3f}" for value in np.percentile(dice, [0, 25, 50, 75, 100]))
    deviation = f"{np.std(dice, ddof=1):.3f}" if len(dice) > 1 else "n/a"
    return [str(len(dice)), deviation, f"{median} ({lower} to {upper})", f"{lowest} to {highest}"]


def _terms_of_use(terms: Terms, models: Sequence[Trained]) -> Iterator[str]:
    yield "The code is under the licence in `LICENSE`, which grants nothing as to the training data."
    if licence := models[0].source_licence:
        yield f"The weights are not under it, but under their source's licence. `models/{SOURCE_LICENCE}` begins:"
        yield "\n".join(f"> {_markdown(line)}".rstrip() for line in licence.splitlines()[:5])
    elif models[0].plan.imported:
        yield "**The weights were imported, and came with no licence file.** `LICENSE` does not cover them."
    if terms.licence or terms.text:
        yield f"The weights were learned from data under {_markdown(_licence(terms))}, which may bind their use too."
    else:
        yield "**The licence of the training data is not stated.** Ask the authors before you use or pass on the model."
    if terms.text:
        lines = terms.text.splitlines()
        shown = lines if len(terms.text) <= MOST_QUOTED_CHARACTERS else lines[:5]
        yield f"`{PACKED}` {'says' if shown == lines else 'begins'}:"
        yield "\n".join(f"> {_markdown(line)}".rstrip() for line in shown)
    if models[0].options.get("unlabelled"):
        yield "The model also trained on its own masks of unlabelled scans, whose terms apply as well."
    if models[0].options.get("pretrained"):
        yield "Training began from another model's weights, whose terms apply as well."


def card(
    meta: dict[str, Any],
    models: Sequence[Trained],
    found: Scores | None,
    terms: Terms = NO_TERMS,
    inference: dict[str, Any] | None = None,
) -> str:
    """`inference` is the packed config of that name."""
    plan, options = models[0].plan, models[0].options
    facts = [
        ("Authors", meta["authors"]),
        ("Training data", terms.name or NOT_STATED),
        ("Its licence", _licence(terms)),
        ("Its citation", terms.citation or (f"see {PACKED}" if terms.text_has_citation else NOT_STATED)),
        ("Cases trained on", recipe.cases_trained_on(models)),
        ("Network", plan.network["_target_"] + (f", an ensemble of {len(models)} folds" if len(models) > 1 else "")),
        ("Recipe", recipe.origin(plan)),
        (
            "Schedule",
            options and f"{counted(options['epochs'], 'epoch')}, steps per epoch: {options['steps_per_epoch']}",
        ),
        ("The data's median shape", plan.data.get("median_shape")),
        ("Its median spacing, mm", plan.data.get("median_spacing")),
        ("Input channels, in order", ", ".join(plan.channels)),
        (f"Spacing, mm, along {'the stored axes' if plan.is_as_stored else plan.orientation}", plan.spacing_text),
        ("Normalisation", ", ".join(rule["scheme"] for rule in plan.normalization)),
        ("Patch", plan.patch_size),
        ("Post-processing", inference and recipe.postprocessing(inference, plan.largest_component)),
    ]
    parts = [f"# {_markdown(meta['name'])}", _markdown(meta["description"]), _markdown(meta.get("intended_use", ""))]
    if terms.are_non_commercial:
        parts.append("**The training data's terms mention non-commercial use.** Read them under [Licence](#licence).")
    parts += [recipe.caution(models[0]), _markdown(storage.doubt_about_model(plan) or "")]
    parts += ["## Data and model", _table(("", ""), [fact for fact in facts if fact[1]])]
    # The metadata's exact versions would replace the reader's torch and may not suit their Python.
    packages = [f"monai=={meta['monai_version']}", "'torch>=2.8,!=2.9.*'", "'filelock>=4.1'"]
    packages += [name for name in meta["required_packages_version"] if name != "filelock"]
    commands = ["pip install " + " ".join(packages)]
    run = "python -m monai.bundle run --config_file"
    if plan.labels:
        dice = {name: f"{value:.4f}" for name, value in (found["dice"] if found else {}).items() if value is not None}
        rows = [
            (name, ", ".join(map(str, values)), dice.get(name, "n/a"), *_spread(found["rows"] if found else [], name))
            for name, values in plan.labels.classes.items()
        ]
        parts += ["## Output and scores", "A prediction is a NIfTI file of label values on its input's grid."]
        parts.append(_table(("Class", "Label values", "Dice", "Cases", "SD", "Median (quartiles)", "Range"), rows))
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
    parts += ["## Licence", *_terms_of_use(terms, models)]
    return "\n\n".join(filter(None, parts)) + "\n"

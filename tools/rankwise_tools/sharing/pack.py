"""Making a bundle of a trained model, for someone who has only MONAI."""

import io
import json
import re
import sys
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import rankwise
from rankwise.errors import UserError
from rankwise.files import size_text
from rankwise.reading import read_json
from rankwise.segmentation.plan import chain
from rankwise.segmentation.predict import stored
from rankwise.text import unquoted
from rankwise_tools import catalogue, leftovers
from rankwise_tools.arguments import switch
from rankwise_tools.sharing import model_card
from rankwise_tools.sharing.data_terms import PACKED, Terms, find_terms
from rankwise_tools.sharing.own_code import Code, texts_in
from rankwise_tools.sharing.packed_configs import packed_configs
from rankwise_tools.sharing.trained import SOURCE_LICENCE, Trained, find_models
from rankwise_tools.terminal import typed

# An absolute path anywhere in a string. A URL's path is none, and neither is what continues an expression's value.
ABSOLUTE_PATH = re.compile(r"(?:(?<![\w./)\]}*])|://+)/[\w.-]+/|\b[A-Za-z]:\\\w")
CONTINUED = re.compile(r"""[\w)\]]\s*\+\s*f?['"]/|\w://(?!/)""")


def pack(
    run: Any,
    output: Any = None,
    name: Any = None,
    version: Any = "0.1.0",
    authors: Any = None,
    description: Any = None,
    bundle: Any = None,
    overlay: Any = None,
    trust_code: Any = False,
    data_name: Any = None,
    data_licence: Any = None,
    data_license: Any = None,
    data_citation: Any = None,
    dataset_dir: Any = None,
) -> Path:
    """Make a self-contained bundle of a run, or of all folds of a cross-validation.

    Args:
        run: the output_dir of a training run or of `rankwise folds`.
        output: the zip file to write.
        name: the bundle's name and folder; left out, the file's name.
        version: the bundle's version.
        authors: who made the model.
        description: a sentence about the model.
        bundle: the bundle that it was trained with, if that has moved.
        overlay: a config file with changes for the packed bundle.
        trust_code: run and pack the code that comes with a run from elsewhere.
        data_name: what the training data is called; left out, what its dataset.json says.
        data_licence: the data's licence, as a name or a text file; left out, that in or beside its dataset.json.
        data_license: the same.
        data_citation: what to cite for the data; left out, what its dataset.json says.
        dataset_dir: where the training data is, if it has moved.
    """
    given = {"name": name, "version": version, "authors": authors, "description": description}
    data = {"data_name": data_name, "data_licence": data_licence or data_license, "data_citation": data_citation}
    data["dataset_dir"] = dataset_dir
    for flag, value in {**given, **data, "output": output, "bundle": bundle, "overlay": overlay}.items():
        if isinstance(value, bool):
            raise UserError(f"--{flag} needs a value.")
    target = _target(output)
    given = {key: str(value) for key, value in {**given, "name": name or target.stem}.items() if value}
    if not re.fullmatch(r"\w[\w .+-]*", given["name"]):
        raise UserError(f"{given['name']!r} cannot be a bundle's name. Pass a --name of letters, digits, _ and -.")
    if not re.fullmatch(r"\d+\.\d+\.\d+", given.get("version", "")):
        raise UserError(f"--version cannot be {version!r}. Give three numbers, such as 1.0.0.")
    models = find_models(run, switch("trust_code", trust_code), last=True)
    _check_models(models)
    source = _source_bundle(models[0], bundle)
    stated = {key.removeprefix("data_"): str(value) for key, value in data.items() if value}
    terms = find_terms(models[0].options, source, stated, (models[0].plan.imported or {}).get("dataset"))
    contents = _contents(models, source, given, overlay, terms)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            for inside, content in sorted(contents.items()):
                entry = zipfile.ZipInfo(f"{given['name']}/{inside}")  # no dates, so packing again gives the same bytes
                entry.external_attr = 0o100644 << 16
                method = zipfile.ZIP_STORED if inside.endswith(".pt") else zipfile.ZIP_DEFLATED
                archive.writestr(entry, content.read_bytes() if isinstance(content, Path) else content, method)
        leftovers.write(target, file.getbuffer())
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror}. Choose another --output.") from None
    what = f"an ensemble of {len(models)} folds" if len(models) > 1 else "one model"
    print(f"Packed {what} as {given['name']} in {target} ({size_text(target.stat().st_size)}).")
    print(f"Next: {typed('verify', target)}")
    return target


def _target(output: Any) -> Path:
    if not str(output).endswith(".zip"):
        raise UserError("Name the file to write with --output FILE.zip.")
    target = Path(output).expanduser().absolute()
    if not target.exists():
        return target
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(target) as archive:
        if any(name.endswith("/rankwise/__init__.py") and name.count("/") == 2 for name in archive.namelist()):
            return target
    raise UserError(f"{target} exists and is no packed bundle. Choose another --output.")


def _check_models(models: Sequence[Trained]) -> None:
    for model in models:
        if model.plan.labels is None and "out_channels" in model.plan.network:
            raise UserError(f"{model.folder} is a masked autoencoder's run. Share its models/ folder, or fine-tune it.")
        state = stored.unfinished(model.folder)
        if state and len(models) > 1:
            raise UserError(f"{model.folder} is {state}, not finished. Finish the cross-validation, or pack one fold.")
        if state:
            print(f"Warning: the run is {state}, not finished. Its last weights are packed.", file=sys.stderr)
        if model.plan.preprocessing != models[0].plan.preprocessing:
            raise UserError(f"{model.folder} has other preprocessing or classes than the first fold. Pack one fold.")
    if models[0].plan.imported and not models[0].source_licence:
        print("Warning: the imported weights came with no licence file, and the card says so.", file=sys.stderr)
    if "config" not in models[0].run and not models[0].plan.imported:
        print("Warning: no run.json holds the run's config, so the bundle's own recipe is packed.", file=sys.stderr)


def _source_bundle(model: Trained, bundle: str | None) -> Path:
    roots = [model.options.get("bundle_root"), model.weights.parent.parent]
    own = next((root for root in roots if root and Path(root, "configs", "metadata.json").is_file()), None)
    return catalogue.find(str(bundle or own or model.plan.bundle))


def _contents(
    models: Sequence[Trained], bundle: Path, given: dict[str, str], overlay: str | None, terms: Terms
) -> dict[str, Path | str]:
    """Each file of the packed bundle: where it is now, or its text."""
    folders = ["models", *(f"models/{model.folder.name}" for model in models[1:])]
    are_in_plan = [model.network()[1] for model in models]  # also proves that the weights fit
    checkpoints = [f"{folder}/model.pt" for folder in folders]
    configs = packed_configs(bundle, models[0], checkpoints, not all(are_in_plan), overlay)
    plans = {f"{folder}/plan.json": model.plan.for_sharing() for folder, model in zip(folders, models, strict=True)}
    if overlay and "inference.json" in configs:
        as_trained = packed_configs(bundle, models[0], checkpoints, False, None)["inference.json"]
        if (edited := chain.of_config(configs["inference.json"])) != chain.of_config(as_trained):
            if edited[0].get("_target_") == "rankwise.PlannedStep":  # the overlay has put the bundle's own back
                edited = chain.of_config(configs["train.json"])
            plans = {path: replace(plan, chain=edited) for path, plan in plans.items()}
    written = {**configs, **{path: {"network": plan.network, "chain": plan.chain} for path, plan in plans.items()}}
    code = Code(models[0].python_path)
    code.add_config(written)
    template = read_json(bundle / "configs" / "metadata.json")
    _refuse_leaks(models, {**written, "metadata.json": template}, code, terms)
    found = model_card.measured(models)
    metadata = model_card.metadata(template, models, found, code.packages, given, terms)
    for warning in terms.warnings():
        print(f"Warning: {warning}", file=sys.stderr)
    if metadata["authors"] == model_card.NOT_STATED:
        print("Warning: the card names no authors. Pass --authors.", file=sys.stderr)
    configs = {**{name: code.after_search_path(config) for name, config in configs.items()}, "metadata.json": metadata}
    package = Path(rankwise.__file__).parent
    components = [path for path in package.rglob("*") if path.suffix in (".py", ".json")]
    extras = ("LICENSE", "configs/logging.conf")
    return {
        **code.files,
        **{f"rankwise/{path.relative_to(package)}": path for path in components},
        **{name: bundle / name for name in extras if (bundle / name).is_file()},
        **{f"configs/{name}": json.dumps(config, indent=4) + "\n" for name, config in configs.items()},
        **{path: model.weights for path, model in zip(checkpoints, models, strict=True)},
        **{path: plan.text() for path, plan in plans.items()},
        **({f"models/{SOURCE_LICENCE}": licence + "\n"} if (licence := models[0].source_licence) else {}),
        **({PACKED: terms.text + "\n"} if terms.text else {}),
        "docs/README.md": model_card.card(metadata, models, found, terms, configs.get("inference.json", {})),
    }


def _private_texts(model: Trained) -> Iterator[str]:
    """The run's folders, and those of its case names that no code would hold by chance."""
    folders = [Path.home(), *(model.options.get(name) for name in ("dataset_dir", "output_dir", "cache_dir"))]
    yield from (str(folder) for folder in folders if folder and len(Path(folder).parts) > 2)
    split = model.folder / "split.json"
    for _, name in texts_in(read_json(split) if split.exists() else None):
        if len(name) > 5 and not (name.isalpha() and name.islower()):
            yield name


def _private_pattern(models: Sequence[Trained]) -> re.Pattern[str]:
    private = "|".join(map(re.escape, {text for model in models for text in _private_texts(model)})) or "(?!)"
    return re.compile(rf"(?<![A-Za-z0-9])({private})(?![A-Za-z0-9])")


def refuse_leaks_in_configs(models: Sequence[Trained], configs: dict[str, Any]) -> None:
    pattern = _private_pattern(models)
    for place, text in texts_in(configs):
        both = f"{place} {unquoted(text)}"  # a key can be a path too
        if ABSOLUTE_PATH.search(CONTINUED.sub("_", both)) or pattern.search(unquoted(text)):
            file, _, id = place.partition("#")
            is_edited = file.endswith(("plan.json", "metadata.json"))
            remedy = "Edit that file, and try again." if is_edited else "Replace it with --overlay FILE."
            raise UserError(f"In {file}, {id} would reveal a local path or a case's name: {text!r}. {remedy}")


def _refuse_leaks(models: Sequence[Trained], configs: dict[str, Any], code: Code, terms: Terms) -> None:
    refuse_leaks_in_configs(models, configs)
    pattern = _private_pattern(models)
    for field, text in vars(terms).items():
        if leak := pattern.search(text):
            flag = "licence" if field == "text" else field
            raise UserError(f"The training data's {flag} would reveal {leak[0]!r}. Edit it where it is stated.")
    for path in code.files.values():
        if leak := pattern.search(path.read_text("utf-8", "replace")):
            raise UserError(f"{path} would be packed, and reveal {leak[0]!r}. Take that out of it.")

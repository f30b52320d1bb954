"""`rankwise score`: the table of an evaluation, for masks from any tool."""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rankwise import schema
from rankwise.errors import UserError
from rankwise.reading import read_json
from rankwise.segmentation.data import annotated, brats, checks, images
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.data.layouts import ROLE_IN_NAME
from rankwise.segmentation.data.listing import Case, Listing, images_by_name, two_files
from rankwise.segmentation.plan.plan import Plan
from rankwise.segmentation.report import scores
from rankwise.segmentation.report.table import Row, refuse_foreign_table, table_text, write_table
from rankwise.wording import counted
from rankwise_tools.arguments import lesion_rule, number
from rankwise_tools.results import tables
from rankwise_tools.results.masks import Pair, for_each, score_pairs
from rankwise_tools.terminal import as_text


def score(
    predictions: str,
    labels: str,
    *,
    output: Any = None,
    classes: Any = None,
    predicted_classes: Any = None,
    label_coding: Any = None,
    tolerance_mm: Any = scores.SURFACE_TOLERANCE_MM,
    lesions: Any = False,
) -> None:
    """Score a folder of masks against another. Files are paired by name.

    Args:
        predictions: a folder of masks.
        labels: a folder of masks on the same grids, or of BraTS case folders.
        output: the CSV file to write; left out, the table goes to standard output and its summary to standard error.
        classes: a dataset.json that names the classes; left out, the one in or beside LABELS, if there is one.
        predicted_classes: the plan.json or dataset.json of the model; left out, a dataset.json in PREDICTIONS.
        label_coding: brats2021, brats2023, brats2024ped or decathlon, to score BraTS regions.
        tolerance_mm: how far apart two surfaces may be and still count for surface Dice.
        lesions: also count and score lesions one by one; men or met takes that BraTS task's rule, and not the gliomas'.
    """
    tolerance, lesions = number("tolerance_mm", tolerance_mm), lesion_rule(lesions)
    if label_coding is not None and label_coding not in brats.CODINGS:
        raise UserError(f"--label_coding cannot be {label_coding!r}. Set it to {' or '.join(brats.CODINGS)}.")
    if output is True or (output and Path(output).is_dir()):
        raise UserError("--output names a file, such as cases.csv.")
    if output:
        refuse_foreign_table(Path(output).expanduser(), "--output")
    folder = Path(labels).expanduser().absolute()
    predicted, true = _masks_in(Path(predictions).expanduser()), _masks_in(folder)
    listing = brats.find_case_folders(folder, labelled=True) if not true else Listing("masks", [])
    true = true or {case.name: str(case.label) for case in listing.cases}
    if not (predicted and true):
        raise UserError(f"Found no masks in {labels if predicted else predictions}. Give the folder that holds them.")
    pairs = _pair(predicted, true)
    named = _labels(pairs, listing, label_coding, _description(folder, classes))
    pairs = _with_undrawn(pairs, true, named, _description_file(folder, classes))
    if made := _predicted_labels(Path(predictions).expanduser(), predicted_classes):
        pairs = [replace(pair, recode=_recoding(made, named)) for pair in pairs]
    rows = score_pairs(pairs, named, tolerance_mm=tolerance, lesions=lesions)
    if output:
        _write(Path(output).expanduser(), rows)
    else:
        print(table_text(rows), end="", flush=True)
    stream = sys.stdout if output else sys.stderr
    print(as_text(*tables.class_table(rows)), file=stream)
    print(f"Result: {scores.describe(scores.summarise(rows))}.", file=stream)
    if left := sorted({*true.values()} - {pair.label for pair in pairs}):
        unmatched = counted(len(left), "label has no prediction and is", "labels have no prediction and are")
        print(f"Warning: {unmatched} left out, such as {left[0]}.", file=sys.stderr)


def _write(path: Path, rows: list[Row]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_table(path, rows)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --output.") from error


def _masks_in(folder: Path) -> dict[str, str]:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give two folders of masks.")
    return images_by_name(folder)


def _pair(predicted: dict[str, str], true: dict[str, str]) -> list[Pair]:
    """By name, or else by what is left of it without words such as `label` and `seg`."""
    by_core: dict[str, list[str]] = {}
    for name, path in true.items():
        by_core.setdefault(ROLE_IN_NAME.sub("", name), []).append(path)
    pairs: dict[str, Pair] = {}
    for name, path in sorted(predicted.items()):
        matches = [true[name]] if name in true else by_core.get(ROLE_IN_NAME.sub("", name), [])
        if len(matches) != 1:
            raise UserError(f"{path} has {'several labels' if matches else 'no label'}. Name it as its label is named.")
        if matches[0] in pairs:
            raise two_files(pairs[matches[0]].prediction, path)
        pairs[matches[0]] = Pair(name, path, matches[0])
    return list(pairs.values())


def _with_undrawn(pairs: list[Pair], true: dict[str, str], labels: Labels, description: Path | None) -> list[Pair]:
    cases = [Case(name, [], label) for name, label in true.items()]
    drawn, problems = annotated.find(Listing("masks", cases), [description] if description else [])
    checks.raise_errors(problems)
    undrawn = {true[name]: own.undrawn(labels) for name, own in drawn.items()}
    return [replace(pair, undrawn=undrawn.get(pair.label, ())) for pair in pairs]


def _description_file(folder: Path, classes: Any) -> Path | None:
    beside = filter(Path.is_file, (folder / "dataset.json", folder.parent / "dataset.json"))
    return Path(str(classes)).expanduser() if classes else next(beside, None)


def _description(folder: Path, classes: Any) -> dict[str, Any]:
    path = _description_file(folder, classes)
    description = read_json(path) if path else {}
    if path:
        schema.validate(description, "datalist", path)
    if classes and not description.get("labels"):
        raise UserError(f'{path} names no classes. Write it as {{"labels": {{"0": "background", "1": "liver"}}}}.')
    return dict(description)


def _labels(pairs: list[Pair], listing: Listing, coding: str | None, description: dict[str, Any]) -> Labels:
    if description.get("labels") and not (coding or listing.cases):
        return Labels.of_dataset(description, ())

    def values(pair: Pair) -> list[list[int]]:
        return [images.label_values(images.read_label(path).array) for path in (pair.label, pair.prediction)]

    found = for_each("Reading", values, pairs)
    if coding or listing.cases:
        true, listing.description = [own for own, _ in found], description
        return Labels.of_brats(coding or brats.recognise_coding(listing, true), any(brats.CAVITY in v for v in true))
    return Labels.of_dataset({}, {value for both in found for own in both for value in own})


def _predicted_labels(folder: Path, given: Any) -> Labels | None:
    path = Path(str(given)).expanduser() if given else folder / "dataset.json"
    if not (given or path.is_file()):
        return None
    if isinstance(content := read_json(path), dict) and "format_version" in content:
        return Plan.load(path).labels
    description = _description(folder, given or None)
    return Labels.of_dataset(description, ()) if description.get("labels") else None


def _recoding(made: Labels, named: Labels) -> Callable[[np.ndarray], np.ndarray] | None:
    """From the values that a model writes to those of the same names among the labels."""
    matched = made.matched(named, named.values)
    if matched.classes == made.classes:
        return None
    new = dict(zip(made.values, matched.values, strict=False))
    if made.paint and matched.paint:
        painted = {pair[0]: pair[1] for pair in matched.paint}
        new = {0: 0, **{value: painted[output] for output, value in made.paint}}

    def recode(array: np.ndarray) -> np.ndarray:
        if strange := sorted({*images.label_values(array)} - {*new}):
            raise UserError(f"Its prediction holds {strange[:10]}, which the model's classes lack. Check those.")
        return replace(made, values=[new.get(value, 0) for value in made.values]).to_values(made.to_indices(array))

    return recode

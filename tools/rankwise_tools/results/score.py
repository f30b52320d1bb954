"""`rankwise score`: the table of an evaluation, for masks from any tool."""

import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from rankwise import schema
from rankwise.errors import UserError
from rankwise.filenames import SUFFIXES
from rankwise.limits import MOST_CLASSES
from rankwise.reading import read_json
from rankwise.segmentation.data import annotated, brats, checks, images
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.data.layouts import ROLE_IN_NAME
from rankwise.segmentation.data.listing import Case, Listing, composed, images_by_name, two_files
from rankwise.segmentation.data.masks import stamp_of
from rankwise.segmentation.plan.plan import Plan
from rankwise.segmentation.report import scores
from rankwise.segmentation.report.predictions import labels_of
from rankwise.segmentation.report.table import Row, read_table, refuse_foreign_table, table_text, write_table
from rankwise.wording import counted
from rankwise_tools.arguments import lesion_rule, number
from rankwise_tools.outcomes import Scores
from rankwise_tools.results import tables
from rankwise_tools.results.masks import Pair, for_each, score_pairs
from rankwise_tools.terminal import as_text, typed


def score(
    predictions: Any,
    labels: Any,
    *,
    output: Any = None,
    cases: Any = None,
    classes: Any = None,
    predicted_classes: Any = None,
    label_coding: Any = None,
    tolerance_mm: Any = scores.SURFACE_TOLERANCE_MM,
    lesions: Any = False,
) -> Scores:
    """Score a folder of masks against another. Files are paired by name.

    Args:
        predictions: a folder of masks.
        labels: a folder of masks on the same grids, or of BraTS case folders.
        output: the CSV file to write; left out, the table goes to standard output and its summary to standard error.
        cases: score only these, such as a,b; left out, every label needs a prediction, or every case of an evaluation.
        classes: a dataset.json that names the classes; left out, the one in or beside LABELS, if there is one.
        predicted_classes: the plan.json or dataset.json of the model; left out, what its masks or their folder say.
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
    source, folder = (Path(path).expanduser().absolute() for path in (predictions, labels))
    predicted, true = _masks_in(source), _masks_in(folder)
    listing = brats.find_case_folders(folder, labelled=True) if not true else Listing("masks", [])
    true = true or {case.name: str(case.label) for case in listing.cases}
    if not (predicted and true):
        raise UserError(f"Found no masks in {labels if predicted else predictions}. Give the folder that holds them.")
    pairs = _pair(predicted, true, _asked_for(source, cases))
    held, description = cache(lambda: _values_in(true)), _description(folder, classes)
    declared = cache(lambda: Labels.of_dataset(description, ()) if description.get("labels") else _carried(true))
    made = _predicted_labels(source, predicted_classes, {pair.name: pair.prediction for pair in pairs}, folder)
    lacking: list[str] = []
    if label_coding or listing.cases or (made and made.coding):
        listing.description, values = description, list(held().values())
        coding = label_coding or brats.recognise_coding(listing, values, made.coding if made else None)
        named = Labels.of_brats(coding, any(brats.CAVITY in own for own in values))
    elif (stated := declared()) is not None:
        named = stated
    else:
        named = _of_values(held() | _values_in({pair.name: pair.prediction for pair in pairs}))
        lacking = named.lacking(set().union(*held().values()))
    pairs = _with_undrawn(pairs, true, named, _description_file(folder, classes), lacking)
    # A model of BraTS's parts has no names in common with its regions.
    theirs = declared() if named.coding and made and not made.paint else named
    if made and theirs and theirs.are_named and made.classes != theirs.classes:
        recode = _recoding(made, theirs, set().union(*held().values()))
        pairs = [replace(pair, recode=recode) for pair in pairs]
    rows = score_pairs(pairs, named, tolerance_mm=tolerance, lesions=lesions)
    if output:
        _write(Path(output).expanduser(), rows)
    else:
        print(table_text(rows), end="", flush=True)
    stream = sys.stdout if output else sys.stderr
    print(as_text(*tables.class_table(rows)), file=stream)
    print(f"Result: {scores.describe(scores.summarise(rows))}.", file=stream)
    if left := len(true) - len(pairs):
        asked = "--cases" if cases else "that evaluation"
        print(f"{counted(left, 'label is', 'labels are')} not among the cases of {asked}.", file=sys.stderr)
    if output:
        print(f"Each case is in {output}.\nNext: {typed('compare', output, 'ANOTHER_TABLE')}")
    return Scores.of(rows, Path(output).expanduser().absolute() if output else None)


def _write(path: Path, rows: list[Row]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_table(path, rows)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --output.") from error


def _masks_in(folder: Path) -> dict[str, str]:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give two folders of masks.")
    found = images_by_name(folder)
    for name, path in list(found.items()):
        if path.endswith(SUFFIXES["seg.nrrd"]):
            first = found.setdefault(name.removesuffix(".seg"), found.pop(name))
            if first != path and stamp_of(Path(first)) is None:  # else they are one prediction, in two formats
                raise two_files(first, path)
    return found


def _asked_for(source: Path, cases: Any) -> set[str] | None:
    """The cases that must have a mask, if not all. An evaluation's are in its table."""
    if cases is True:
        raise UserError("--cases needs a value, such as case_001,case_002.")
    if cases:
        return {composed(str(name).strip()) for name in (cases.split(",") if isinstance(cases, str) else cases)} - {""}
    if (source / "evaluate.log").is_file() and (source / "cases.csv").is_file():
        return {composed(row["case"]) for row in read_table(source / "cases.csv")}
    return None


def _pair(predicted: dict[str, str], true: dict[str, str], asked: set[str] | None) -> list[Pair]:
    """By name, or else by what is left of it without words such as `label` and `seg`."""
    by_core: dict[str, list[str]] = {}
    for name, path in true.items():
        by_core.setdefault(ROLE_IN_NAME.sub("", name), []).append(path)
    pairs: dict[str, Pair] = {}
    for name, path in sorted(predicted.items()):
        if asked and name not in asked:
            continue
        matches = [true[name]] if name in true else by_core.get(ROLE_IN_NAME.sub("", name), [])
        if len(matches) != 1:
            raise UserError(f"{path} has {'several labels' if matches else 'no label'}. Name it as its label is named.")
        if matches[0] in pairs:
            raise two_files(pairs[matches[0]].prediction, path)
        pairs[matches[0]] = Pair(name, path, matches[0])
    if missing := sorted(asked - {*predicted} if asked else (name for name in true if true[name] not in pairs)):
        raise UserError(
            f"{counted(len(missing), 'case has', 'cases have')} no prediction, such as {missing[0]}. Give each a mask; "
            "an empty one counts as a miss. If only some were to be predicted, name those with --cases."
        )
    return list(pairs.values())


def _with_undrawn(
    pairs: list[Pair], true: dict[str, str], labels: Labels, description: Path | None, lacking: list[str]
) -> list[Pair]:
    """`lacking` are the classes that count as undrawn in a case of which nothing says more."""
    cases = [Case(name, [], label) for name, label in true.items()]
    drawn, problems = annotated.find(Listing("masks", cases), [description] if description else [])
    checks.raise_errors(problems)
    undrawn = {true[name]: own.undrawn(labels) for name, own in drawn.items()}
    return [replace(pair, undrawn=undrawn.get(pair.label, lacking)) for pair in pairs]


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


def _values_in(masks: dict[str, str]) -> dict[str, list[int]]:
    """By file."""
    files = [Pair(name, path, path) for name, path in masks.items()]
    found = for_each("Reading", lambda file: images.label_values(images.read_label(file.label).array), files)
    return dict(zip(masks.values(), found, strict=True))


def _of_values(by_file: dict[str, list[int]]) -> Labels:
    values = set().union(*by_file.values())
    if len(values - {0}) > MOST_CLASSES:
        path = max(by_file, key=lambda path: len(by_file[path]))
        raise UserError(
            f"{path} holds {len(by_file[path])} different values, and the masks together more than the limit of "
            f"{MOST_CLASSES} classes. Check that it is a mask, and not an image."
        )
    return Labels.of_dataset({}, values)


def _named_in(path: Path) -> Labels | None:
    """What a mask's own header says that its values mean."""
    if not path.name.endswith(SUFFIXES["seg.nrrd"]):
        return labels_of(path)
    lines: list[bytes] = []
    with suppress(OSError), open(path, "rb") as file:  # the reader of its voxels says what is wrong
        lines += takewhile(bytes.strip, file)
    header = b"".join(lines).decode(errors="replace").replace("\\\\", "\\")
    names, values, layers = (
        dict(re.findall(rf"^Segment(\d+)_{key}:=(.*?)\r?$", header, re.M)) for key in ("Name", "LabelValue", "Layer")
    )
    are_unnamed = all(re.fullmatch(r"Segment_\d+", name) for name in names.values())
    if are_unnamed or names.keys() != values.keys() or {*layers.values()} - {"0"}:
        return None
    return Labels.of_dataset({"labels": {values[at]: name for at, name in names.items()}}, ())


def _carried(masks: dict[str, str]) -> Labels | None:
    """The classes that a folder's masks name. Any that name none are taken to be like the others."""
    named = [(path, labels) for path in masks.values() if (labels := _named_in(Path(path)))]
    for path, labels in named:
        if labels.classes != named[0][1].classes:
            raise UserError(
                f"{named[0][0]} has the classes {named[0][1].classes}, but {path} has {labels.classes}. "
                "Keep each model's masks in a folder of their own."
            )
    return named[0][1] if named else None


def _predicted_labels(source: Path, given: Any, masks: dict[str, str], label_folder: Path) -> Labels | None:
    if not given and (carried := _carried(masks)):
        return carried
    path = _description_file(source, given)
    if not path or (not given and path == _description_file(label_folder, None)):
        return None
    if isinstance(content := read_json(path), dict) and "format_version" in content:
        return Plan.load(path).labels
    description = _description(source, given)
    return Labels.of_dataset(description, ()) if description.get("labels") else None


def _recoding(made: Labels, named: Labels, held: set[int]) -> Callable[[np.ndarray], np.ndarray]:
    """From the values that a model writes to those of the same names among the labels, which hold `held`.

    A class that the labels lack becomes background, so it is not scored.
    """
    matched = made.matched(named, held)
    new = dict(zip(made.values, matched.values, strict=False))
    if made.paint and matched.paint and matched.classes != made.classes:
        painted = {pair[0]: pair[1] for pair in matched.paint}
        new = {0: 0, **{value: painted[output] for output, value in made.paint}}
    recoded = replace(made, values=[new[value] if new.get(value) in named.values else 0 for value in made.values])

    def recode(array: np.ndarray) -> np.ndarray:
        if strange := sorted({*images.label_values(array)} - {*new}):
            raise UserError(f"Its prediction holds {strange[:10]}, which the model's classes lack. Check those.")
        return recoded.to_values(made.to_indices(array))

    return recode

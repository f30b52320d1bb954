"""`rankwise compare`: whether one method is better than another, with intervals and tests."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rankwise import owned
from rankwise.errors import UserError
from rankwise.segmentation.data import accepted, layouts
from rankwise.segmentation.report import patients, table
from rankwise.wording import counted
from rankwise_tools.results import paired, publication, scored

PLOTS = ("pdf", "png")


def compare(
    *runs: Any,
    scores: Any = "dice",
    names: Any = None,
    group_pattern: Any = None,
    dataset_dir: Any = None,
    datalist: Any = None,
    output_dir: Any = None,
) -> list[dict[str, Any]]:
    """Compare the scores of runs, with intervals and p-values.

    By class, each has its mean with the 95% interval, and its paired difference from the first.

    Args:
        runs: the output_dir of a training run, an evaluation or `rankwise folds`, or a table such as cases.csv.
        scores: columns of cases.csv, such as dice,hd95, or all.
        names: what to call the runs, such as baseline,ours.
        group_pattern: a regular expression that takes the patient from a case's name.
        dataset_dir: a dataset that says which cases share a patient.
        datalist: a list of cases that does.
        output_dir: also write comparison.txt, .csv, .tex, .pdf and .png in this folder.
    """
    flags = {"scores": scores, "names": names, "group_pattern": group_pattern, "output_dir": output_dir}
    if bare := [k for k, value in {**flags, "dataset_dir": dataset_dir, "datalist": datalist}.items() if value is True]:
        raise UserError(f"--{bare[0]} needs a value. Give one, or leave it out.")
    if not runs:
        raise UserError("Give the output_dirs of the runs to compare, or their tables. The first is the baseline.")
    sources = scored.read_all(runs)
    called = _words(names) if names else scored.short_names([source.path for source in sources])
    if not len(called) == len({*called} - {""}) == len(sources):
        raise UserError(f"--names needs {counted(len(sources), 'different name')}, with commas between them.")
    methods = {name: source.rows for name, source in zip(called, sources, strict=True)}
    paired.spell_classes_alike(methods)
    cases, classes = paired.shared(methods, "case", "cases"), paired.shared(methods, "class", "classes")
    known = [group for source in sources for group in source.patients]
    if dataset_dir or datalist:
        known = _patients_of_data(dataset_dir, datalist, cases)
    who, how = patients.find(sorted(cases), known, group_pattern)
    gaps = {score: paired.gap(methods, score) for score in _scores(scores, sources)}
    faults = [f"{fault} Score its masks again with `rankwise score`." for fault in gaps.values() if fault]
    if faults and (scores != "all" or gaps.get("dice") or all(gaps.values())):
        raise UserError(f"A mean would leave out failures. {faults[0]}")
    lines = paired.compare_all(methods, [score for score, fault in gaps.items() if not fault], classes, who)
    notes = [_method(lines), how, *(f"Not compared: {fault}" for fault in faults), *paired.cautions(lines)]
    origins = [f"{name}: {source.origin}" for name, source in zip(called, sources, strict=True)]
    text = "\n".join([*origins, "", publication.as_text(lines), "", *notes])
    print(text)
    if not (known or group_pattern):
        print("To say which cases share a patient, pass --group_pattern or --dataset_dir.")
    if output_dir:
        _write(Path(output_dir).expanduser(), lines, text, caption=" ".join(notes))
    else:
        print("With --output_dir, this is also written as CSV, LaTeX and a plot.")
    return [asdict(line) for line in lines]


def _words(value: Any) -> list[str]:
    return [word.strip() for word in (value.split(",") if isinstance(value, str) else value)]


def _scores(chosen: Any, sources: list[scored.Scored]) -> list[str]:
    measured = [[s for s in table.SCORES if any(row.get(s) is not None for row in one.rows)] for one in sources]
    common = [score for score in table.SCORES if all(score in own for own in measured)]
    scores = (common or ["dice"]) if chosen == "all" else list(dict.fromkeys(map(str.lower, _words(chosen))))
    for score in scores:
        if score not in table.SCORES:
            raise UserError(f"There is no score {score!r}. Set --scores to some of {', '.join(table.SCORES)}, or all.")
        if lacking := [one.origin for one, own in zip(sources, measured, strict=True) if score not in own]:
            remedy = "Evaluate its model with --lesions" if score in table.LESION_COLUMNS else "Evaluate its model"
            raise UserError(f"There is no {score} in {lacking[0]}. {remedy}, or set --scores to some of {common}.")
    return scores


def _patients_of_data(dataset_dir: Any, datalist: Any, cases: list[str]) -> patients.Patients:
    paths = (path and os.path.abspath(os.path.expanduser(path)) for path in (dataset_dir, datalist))
    listing = layouts.discover(next(paths), next(paths), labelled=True, has_split=True)
    if dataset_dir:
        accepted.find_patients(added := accepted.cases_in(Path(dataset_dir).expanduser()), listing, None)
        listing.cases += added
    if unknown := sorted({*cases} - {case.name for case in listing.cases}):
        raise UserError(f"{listing.source} lacks the case {unknown[0]}. Give the data that was scored.")
    return patients.of_cases(listing.cases, {*cases})


def _method(lines: list[paired.Line]) -> str:
    sentence = "Intervals are from a bootstrap of patients."
    if tests := sum(line.p is not None for line in lines):
        sentence += f" Differences are from {lines[0].method}, paired by case; p is from a two-sided permutation test"
        sentence += f" of patients, and Holm's correction covers {counted(tests, 'test')}."
    return sentence


def _write(folder: Path, lines: list[paired.Line], text: str, caption: str) -> None:
    texts = {"txt": text + "\n", "csv": publication.as_csv(lines), "tex": publication.as_latex(lines, caption)}
    files = {form: content.encode(errors="surrogateescape") for form, content in texts.items()}
    files |= zip(PLOTS, publication.as_plots(lines, PLOTS), strict=True)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for form, content in files.items():
            owned.write(folder / f"comparison.{form}", content)
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another --output_dir.") from error
    print(f"Wrote comparison.{', .'.join(files)} in {folder}.")

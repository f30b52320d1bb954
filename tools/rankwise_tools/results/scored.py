"""The scored cases of a run, an evaluation, a cross-validation or a table."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rankwise.errors import UserError
from rankwise.segmentation.data.listing import Case, composed
from rankwise.segmentation.report import patients, table
from rankwise.segmentation.report.run import Run
from rankwise_tools.results.manifest import MANIFEST, read_studies

SHARES = ("dice", "surface_dice", "precision", "recall", "lesion_f1", "lesion_dice")


@dataclass
class Scored:
    """`origin` says where the rows are from."""

    path: Path
    origin: str
    rows: list[table.Row]
    patients: patients.Patients


def read_all(given: Sequence[str]) -> list[Scored]:
    """A folder of experiments stands for each of them."""
    paths: list[Path] = []
    for text in given:
        path = Path(os.path.abspath(os.path.expanduser(text)))
        if not path.exists():
            raise UserError(f"{text} does not exist. Give the output_dir of a run, or a table such as cases.csv.")
        names = read_studies(path, lambda study: study["name"]) if (path / MANIFEST).is_file() else [""]
        paths += [path / name for name in names]
    return [_checked(_of_folder(path) if path.is_dir() else _of_table(path)) for path in paths]


def _of_table(path: Path) -> Scored:
    rows = table.read_table(path)
    cases = [Case(row["case"].strip(), [], group=row.get("patient", "").strip() or None) for row in rows]
    known = patients.of_cases(cases, {case.name for case in cases})
    is_ours = path.name in ("cases.csv", "cases_postprocessed.csv")
    return Scored(path, str(path), rows, known or (Run(path.parent).patients if is_ours else []))


def _of_folder(folder: Path) -> Scored:
    if (folder / "cases.csv").is_file():
        found = _of_table(folder / "cases.csv")
        return Scored(folder, found.origin, found.rows, found.patients)
    run = Run(folder)
    if not run.rows:
        raise UserError(
            f"{folder} holds no scores: it has no cases.csv, and no validation of a training run. Let it finish, or "
            "score its model with `rankwise evaluate RUN DATA`."
        )
    return Scored(
        folder, f"the validation of {folder} after epoch {run.validation.get('epoch')}", run.rows, run.patients
    )


def _checked(scored: Scored) -> Scored:
    if not scored.rows:
        raise UserError(f"{scored.origin} has no rows. Give a table with a row for each case and class.")
    for row in scored.rows:
        row["case"], row["class"] = composed(row["case"].strip()), composed(row["class"].strip())
        if odd := [score for score in SHARES if not 0 <= (row.get(score) or 0) <= 1]:
            remedy = "Give it from 0 to 1, not in percent."
            raise UserError(f"In {scored.origin}, {row['case']} has the {odd[0]} {row[odd[0]]:g}. {remedy}")
    (case, name), count = Counter((row["case"], row["class"]) for row in scored.rows).most_common(1)[0]
    if count > 1:
        raise UserError(f"{scored.origin} has {count} rows for {name} in {case}. Give each method a table of its own.")
    return scored


def short_names(paths: Sequence[Path]) -> list[str]:
    """The paths, less the parts at either end that all share."""
    parts = [(path if path.is_dir() else path.with_suffix("")).parts for path in paths]
    parts = [own[:-1] if own[-1] == "cases" else own for own in parts]
    while len({*parts}) > 1 and len({own[-1] for own in parts}) == 1:
        parts = [own[:-1] for own in parts]
    last = min(map(len, parts)) - 1
    start = next((at for at in range(last) if len({own[at] for own in parts}) > 1), last)
    names = ["/".join(own[start:]) for own in parts]
    return [f"{name} ({at + 1})" if names.count(name) > 1 else name for at, name in enumerate(names)]

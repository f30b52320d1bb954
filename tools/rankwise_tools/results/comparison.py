"""Several runs on one page."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rankwise.segmentation.report import agreement, charts, page, scores
from rankwise.segmentation.report.page import number, tag
from rankwise.segmentation.report.report import case_table, series_of
from rankwise.segmentation.report.run import Run
from rankwise.segmentation.report.slices import colour
from rankwise.segmentation.report.table import Row, read_table
from rankwise.wording import counted

HEAD = ["run", "ranks", "batch", "step, s", "samples/s", "speed-up", "efficiency", "validation", "bound", "state"]
HOW_TO_READ = (
    "Compare samples a second, not step time: a step on more devices often has a larger batch, and then takes longer "
    "while the run goes faster. Speed-up is against {base}; efficiency is speed-up over the gain in ranks."
)
UNLIKE = "These runs differ in network or patch size, so their samples are not the same amount of work."


def on_shared_cases(rows: dict[str, list[Row]]) -> tuple[dict[str, dict[str, Any]], str]:
    """If runs were scored on different cases: each one's summary on those that all share, and a sentence about it."""
    cases = {name: {row["case"] for row in own} for name, own in rows.items() if own}
    if len({*map(frozenset, cases.values())}) < 2:
        return {}, ""
    note = "These runs were validated on different cases"
    if not (shared := set.intersection(*cases.values())):
        return {}, f"{note}, and none is common to all, so their scores cannot be compared."
    summaries = {name: scores.summarise([row for row in rows[name] if row["case"] in shared]) for name in cases}
    return summaries, f"{note}. The table's Dice is over the {counted(len(shared), 'case')} that they share."


def _row(name: str, run: Run, base: Run, last: dict[str, Any]) -> list[str]:
    speed, ranks = run.samples_per_second, run.last_start.get("ranks")
    speed_up = speed / base.samples_per_second if speed and base.samples_per_second else None
    efficiency = speed_up * base.last_start.get("ranks", 1) / ranks if speed_up and ranks else None
    return [
        name,
        number(ranks, "d"),
        number(run.batch, "d"),
        number(run.step_seconds, ".3g"),
        number(speed, ".4g"),
        number(speed_up, ".2f"),
        number(efficiency, ".0%"),
        f"loss {number(last['loss'])}" if "loss" in last else f"Dice {number(last.get('mean_dice'))}",
        run.diagnosis.get("bound", "n/a"),
        run.status.get("state", "n/a"),
    ]


def compare(folders: Sequence[Path], output: Path, root: Path | None = None) -> tuple[list[str], list[list[str]]]:
    """Write the page, and return its table. `root` is the output_dir of `rankwise folds`, if these are its runs."""
    common = root or Path(os.path.commonpath([folder.parent for folder in folders]))
    runs = {str(folder.relative_to(common)): Run(folder) for folder in folders}
    base = min(runs, key=lambda name: (not runs[name].steps, runs[name].last_start.get("ranks", 0)))
    shared, caution = on_shared_cases({name: run.rows for name, run in runs.items()})
    last = shared or {name: run.validations[-1] for name, run in runs.items() if run.validations}
    rows = [_row(name, run, runs[base], last.get(name, {})) for name, run in runs.items()]
    recipes = [[run.plan.get("network"), run.plan.get("patch_size")] for run in runs.values() if run.plan]
    notes = [HOW_TO_READ.format(base=base), *([UNLIKE] if any(recipe != recipes[0] for recipe in recipes) else [])]
    if caution:
        notes.insert(0, caution)
        if not root:  # that folds differ is no news
            print(caution)

    def chart(title: str, kind: str, key: str) -> page.Html:
        named = enumerate(runs.items())
        return charts.lines(title, [series_of(getattr(run, kind), key, name, colour(at)) for at, (name, run) in named])

    curves = page.cards(
        chart("Loss", "steps", "loss"),
        chart("Validation Dice", "validations", "mean_dice"),
        chart("Validation loss", "validations", "loss"),
        chart("Samples a second", "steps", "samples_per_second"),
    )
    page.write(
        output,
        root.name if root else f"{counted(len(runs), 'run')} compared",
        page.section("Speed", page.table(HEAD, rows), *(tag("p", note) for note in notes)),
        page.section("Training", curves),
        page.section("Options that differ", _differences(runs)),
        *(_out_of_fold(folder, common) for folder in dict.fromkeys(folder.parent for folder in folders) if root),
    )
    return HEAD, rows


def _differences(runs: dict[str, Run]) -> page.Html:
    names = dict.fromkeys(name for run in runs.values() for name in run.options if name != "output_dir")
    rows = [[name, *(str(run.options.get(name, "")) for run in runs.values())] for name in names]
    differing = [row for row in rows if len({*row[1:]}) > 1]
    return page.table(["option", *runs], differing) if differing else page.Html()


def _out_of_fold(folder: Path, root: Path) -> page.Html:
    if not (folder / "cases.csv").is_file():
        return page.Html()
    rows = read_table(folder / "cases.csv")
    note = tag("p", "Each fold's last weights, without post-processing.")
    title = "Out-of-fold scores" + ("" if folder == root else f" of {folder.name}")
    by_class = agreement.scores_by_class(rows, Run(folder).patients)
    return page.section(title, note, *by_class, *agreement.volumes(rows), case_table(rows))

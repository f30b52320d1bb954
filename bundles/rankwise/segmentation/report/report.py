"""`report.html`: one run on one page."""

import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rankwise.core.ranks.clock import PARTS
from rankwise.segmentation.report import agreement, charts, page, slices
from rankwise.segmentation.report.charts import Series
from rankwise.segmentation.report.page import Html, number, tag
from rankwise.segmentation.report.run import Run
from rankwise.segmentation.report.scores import best_of, by_case, summarise
from rankwise.segmentation.report.slices import colour
from rankwise.segmentation.report.table import Row

PART_COLOURS = ("#c3c9d0", "#e69f00", "#009e73", "#0072b2", "#d55e00", "#56b4e9", "#cc79a7", "#56606b", "#f0e442")
# A browser needs seconds for a table of more cells than this.
MOST_CELLS = 20_000


def write_report(folder: Path, output: Path | None = None, status: Mapping[str, Any] | None = None) -> None:
    """`status` stands in for `status.json`, which a run that is ending has yet to write."""
    run = Run(folder)
    run.status |= status or {}
    page.write(
        output or folder / "report.html",
        folder.resolve().name,
        _overview(run),
        page.section(f"What holds the score back, after epoch {run.validation.get('epoch')}", _findings(run)),
        page.section("Training", _curves(run)),
        page.section("Scores by class", *agreement.scores_by_class(run.rows, run.patients)),
        page.section("Volumes", *agreement.volumes(run.rows)),
        page.section(f"Slices after epoch {run.validation.get('epoch')}", *_slices(run)),
        page.section("Where the time went", _time_split(run)),
        page.section("Cases, worst first", case_table(run.rows)),
        page.section("Starts and restarts", _starts(run)),
        page.section(
            "Plan and options", page.cards(_settings("plan", run.plan), _settings("option", run.options), kind="halves")
        ),
    )


def _overview(run: Run) -> Html:
    status, last = run.status, run.validations[-1] if run.validations else {}
    state = status.get("state", "")
    if state in ("stopped", "failed"):
        state += f" ({status.get('reason')})"
    best = best_of(run.validations) or {}
    key = best.get("key_metric")
    facts = {
        f"Best {key}": key and f"{number(best[key])} in epoch {best['epoch']}",
        "Mean Dice": last.get("mean_dice") is not None and number(last["mean_dice"]),
        "Validation loss": "loss" in last and number(last["loss"]),
        "Validated cases": last.get("cases"),
        "Epoch": run.steps and f"{run.steps[-1]['epoch']} of {run.options.get('epochs', '?')}",
        "Samples a second": run.samples_per_second and number(run.samples_per_second, ".4g"),
        "Step time": run.step_seconds and f"{run.step_seconds:.3g} s",
        "Ranks": run.last_start and f"{run.last_start['ranks']} on {run.last_start['device']}",
    }
    about = filter(None, [run.plan.get("bundle"), state, time.strftime("written %Y-%m-%d %H:%M")])
    verdict = run.diagnosis and tag("p", run.diagnosis["summary"], kind=f"verdict {run.diagnosis['bound']}")
    tiles = (tag("div", tag("dt", name), tag("dd", value)) for name, value in facts.items() if value)
    return tag("header", tag("small", " · ".join(about)), tag("dl", *tiles), verdict or "")


def series_of(records: Sequence[Mapping[str, Any]], key: str, name: str, tint: str) -> Series:
    having = [record for record in records if key in record]
    return Series(name, tint, [record["step"] for record in having], [record[key] for record in having])


def _curves(run: Run) -> Html:
    if not run.steps:
        return Html()
    restarts = [start["step"] for start in run.starts[1:]]
    losses = [
        series_of(run.steps, "loss", "training", colour(0)),
        series_of(run.validations, "loss", "validation", colour(1)),
    ]
    scored = [record for record in run.validations if "dice" in record]
    dice = [
        Series(name, colour(at), [record["step"] for record in scored], [record["dice"].get(name) for record in scored])
        for at, name in enumerate(scored[-1]["dice"] if scored else ())
    ]
    return page.cards(
        charts.lines("Loss", losses, marks=restarts),
        charts.lines("Validation Dice", dice, marks=restarts),
        charts.lines("Learning rate", [series_of(run.steps, "lr", "learning rate", colour(0))], marks=restarts),
    )


def _findings(run: Run) -> Html:
    found = run.validation.get("findings", ())
    return page.join(tag("p", f"{one['text']} ", tag("b", one["remedy"]), kind="verdict") for one in found)


def _slices(run: Run) -> list[Html]:
    def pair(drawn: Mapping[str, str], case: str, where: str) -> Html:
        panels = (
            slices.panel(drawn[side], f"{side} of {case}{where}", side + where, drawn["top"], drawn["left"])
            for side in ("label", "prediction")
        )
        return tag("div", *panels, kind="pair")

    figures = [
        tag(
            "figure",
            tag(
                "figcaption",
                f"{shown['place'].capitalize()}: {shown['case']}",
                tag("small", f"Dice {number(shown['dice'])}, {shown['plane']}"),
            ),
            pair(shown, shown["case"], ""),
            pair(shown["most_error"], shown["case"], ", most error") if shown.get("most_error") else "",
        )
        for shown in run.validation.get("slices", ())
    ]
    keys = slices.legend(run.plan["labels"]) if run.plan.get("labels") else []
    return [page.cards(*figures), page.legend(keys)] if figures else []


def _time_split(run: Run) -> Html:
    ranks = run.diagnosis.get("ranks")
    if not ranks:
        return Html()
    parts = [part for part in PARTS if part != "halo_exchange" or any(rank["seconds"].get(part) for rank in ranks)]
    names = [part.replace("_", "-") for part in parts]
    series = [
        Series(name, tint, range(len(ranks)), [rank["seconds"][part] for rank in ranks])
        for name, part, tint in zip(names, parts, PART_COLOURS, strict=False)
    ]
    rows = [
        [rank["rank"], *(f"{rank['seconds'][part]:.1f}" for part in parts), f"{rank['wall_seconds']:.1f}"]
        for rank in ranks
    ]
    return page.cards(
        charts.stacked_bars("Since the last start", series, "seconds", "rank"),
        page.table(["rank", *names, "wall, s"], rows, "wide short"),
    )


def case_table(rows: Sequence[Row]) -> Html:
    """Each case's Dice by class."""
    if not rows:
        return Html()
    cases, summary = by_case(rows), summarise(rows)
    shown = list(cases.values())[: max(MOST_CELLS // (len(summary["dice"]) + 2), 1)]
    names = [f"all {len(cases)} cases" if len(cases) > 1 else "the one case", *cases]
    body = [
        [name, number(scores["mean_dice"]), *(number(scores["dice"].get(kind)) for kind in summary["dice"])]
        for name, scores in zip(names, [summary, *shown], strict=False)
    ]
    note = tag("p", f"These are the worst {len(shown)}.") if len(shown) < len(cases) else ""
    return page.join([page.table(["case", "mean Dice", *summary["dice"]], body), note])


def _starts(run: Run) -> Html:
    setup = ("ranks", "device", "precision", "threads", "workers")
    rows = [[start.get(key, "") for key in ("time", "step", *setup)] for start in run.starts]
    return page.table(["time", "after step", *setup], rows) if rows else Html()


def _settings(title: str, values: Mapping[str, Any]) -> Html:
    rows = [
        [name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)]
        for name, value in values.items()
        if value is not None
    ]
    return page.table([title, "value"], rows, "words") if rows else Html()

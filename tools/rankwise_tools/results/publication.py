"""A comparison as text, CSV, LaTeX and a plot. Users' names stay text in each."""

import io
import itertools
import warnings
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

from rankwise.segmentation.report import charts, table
from rankwise.segmentation.report.intervals import Estimate
from rankwise.segmentation.report.slices import colour
from rankwise.segmentation.report.table import ALL_CLASSES
from rankwise_tools import terminal
from rankwise_tools.results.paired import Line

CSV_COLUMNS = (
    *("score", "class", "method", "mean", "low", "high", "cases", "patients"),
    *("against", "difference", "difference_low", "difference_high", "paired_cases", "paired_patients", "p", "p_holm"),
)
LATEX = {sign: f"\\{sign}" for sign in "&%$#_{}"} | {"[": "{[}", "*": "{*}", "-": "-{}"}
LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}


def _by_score(lines: Sequence[Line]) -> dict[str, list[Line]]:
    return {score: list(own) for score, own in itertools.groupby(lines, lambda line: line.score)}


def _p(value: float | None) -> str:
    return "n/a" if value is None else "<0.001" if value < 0.001 else f"{value:.3f}"


def _table(lines: Sequence[Line]) -> tuple[list[str], list[list[str]]]:
    """Of one score. The first two columns are names."""
    title, form = table.SHOWN[lines[0].score]
    head = ["class", "method", "cases", "patients", f"{title} (95% interval)"]
    if any(line.difference for line in lines):
        head += ["difference (95% interval)", "p", "p, Holm"]
    rows = []
    for line in lines:
        row = [line.class_name or ALL_CLASSES, line.method, str(line.own.cases), str(line.own.patients)]
        row.append(line.own.text(form))
        row += [line.difference.text(f"+{form}"), _p(line.p), _p(line.p_holm)] if line.difference else []
        rows.append(row + [""] * (len(head) - len(row)))
    return head, rows


def as_text(lines: Sequence[Line]) -> str:
    width = max(len("method"), *(len(line.method) for line in lines))
    texts = []
    for head, rows in map(_table, _by_score(lines).values()):
        for row in (head, *rows):
            row[1] = row[1].ljust(width)
        texts.append(terminal.as_text(head, rows))
    return "\n\n".join(texts)


def as_csv(lines: Sequence[Line]) -> str:
    rows = []
    for line in lines:
        paired = [lines[0].method, *astuple(line.difference)] if line.difference else [None] * 6
        values = [line.score, line.class_name or ALL_CLASSES, line.method, *astuple(line.own), *paired]
        rows.append(dict(zip(CSV_COLUMNS, [*values, line.p, line.p_holm], strict=True)))
    return table.table_text(rows, CSV_COLUMNS)


def _escaped(text: str) -> str:
    return "".join(LATEX.get(sign, sign) if sign.isprintable() else " " for sign in text)


def as_latex(lines: Sequence[Line], caption: str) -> str:
    """A table for each score. It needs the package booktabs."""
    text = []
    for own in _by_score(lines).values():
        head, rows = _table(own)
        text += [r"\begin{table}", r"\centering\footnotesize", rf"\caption{{{_escaped(caption)}}}"]
        text += [rf"\begin{{tabular}}{{ll{'r' * (len(head) - 2)}}}", r"\toprule"]
        text.append(" & ".join(map(_escaped, head)) + r" \\")
        for line, (name, method, *numbers) in zip(own, rows, strict=True):
            is_first = line.difference is None
            cells = [_escaped(name) if is_first else "", _escaped(method)]
            cells += [cell.replace("-", "$-$").replace("<", "$<$") for cell in numbers]
            if is_first:
                text.append(r"\midrule")
            text.append(" & ".join(cells) + r" \\")
        text += [r"\bottomrule", r"\end{tabular}", r"\end{table}", ""]
    return "\n".join([r"% Needs \usepackage{booktabs}.", *text])


def _mark(axes: Any, estimate: Estimate, y: float, tint: str) -> None:
    if estimate.low is not None:
        axes.plot([estimate.low, estimate.high], [y, y], color=tint, lw=1.5)
    if estimate.mean is not None:
        axes.plot(estimate.mean, y, "o", color=tint, ms=4.5)


def as_plots(lines: Sequence[Line], forms: Sequence[str]) -> list[bytes]:
    """For each score, the means beside the differences, with their intervals."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    methods, classes = (list(dict.fromkeys(getattr(line, key) for line in lines)) for key in ("method", "class_name"))
    scores, columns = _by_score(lines), min(len(methods), 2)
    height = len(scores) * (0.7 + len(classes) * (0.15 + 0.11 * len(methods))) + 0.25 * len(methods)
    style = {**charts.STYLE, "text.parse_math": False, "pdf.fonttype": 42}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("once", "Glyph")
        figure = Figure((2 + 2.8 * columns, min(height, 200)), layout="constrained")
        grid = figure.subplots(len(scores), columns, sharey=True, squeeze=False)
        for panels, (score, own) in zip(grid, scores.items(), strict=True):
            for line in own:
                at = methods.index(line.method)
                y = classes.index(line.class_name) + 0.7 * ((at + 0.5) / len(methods) - 0.5)
                for axes, estimate in zip(panels, (line.own, line.difference), strict=False):
                    if estimate:
                        _mark(axes, estimate, y, colour(at))
            titles = f"{table.SHOWN[score][0]}, with 95% interval", f"difference from {methods[0]}"
            for axes, title in zip(panels, titles, strict=False):
                axes.set(xlabel=title, ylim=(len(classes) - 0.5, -0.5))
                axes.set_yticks(range(len(classes)), [name or ALL_CLASSES for name in classes])
                axes.locator_params(axis="x", nbins=5)
                axes.grid(axis="x")
            for axes in panels[1:]:
                axes.axvline(0, color="#56606b", lw=0.8)
        keys = [Line2D([], [], color=colour(at), marker="o", ms=4.5) for at in range(len(methods))]
        legend = figure.legend(keys, ["method"] * len(keys), loc="outside upper left", frameon=False)
        for text, name in zip(legend.get_texts(), methods, strict=True):
            text.set_text(name)  # given at once, a name that starts with _ would be dropped
        files = [io.BytesIO() for _ in forms]
        for file, form in zip(files, forms, strict=True):
            figure.savefig(file, format=form, dpi=200, metadata={"CreationDate": None} if form == "pdf" else None)
    return [file.getvalue() for file in files]

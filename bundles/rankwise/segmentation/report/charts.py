"""Charts as SVG. Their legends are HTML, which wraps on a phone and keeps users' names out of matplotlib's hands."""

import base64
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from rankwise.segmentation.report import page

MOST_POINTS = 400
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "rankwise",
    "text.usetex": False,
    "font.family": "sans-serif",
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a929b",
    "axes.axisbelow": True,
    "axes.formatter.limits": (-3, 6),
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e9ec",
}


@dataclass
class Series:
    name: str
    colour: str
    x: Sequence[float]
    y: Sequence[float | None]


@contextmanager
def _axes(height_inches: float, x_label: str, y_label: str = "") -> Iterator[Any]:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(STYLE):
        # Fixed margins, because an automatic layout would double the time that a chart takes.
        bottom, top = 0.48 / height_inches, 0.2 / height_inches
        axes = Figure((3.9, height_inches)).add_axes((0.15, bottom, 0.8, 1 - bottom - top))
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.locator_params(nbins=5)
        yield axes


def _card(title: str, axes: Any, series: Sequence[Series]) -> page.Html:
    file = io.BytesIO()
    axes.figure.savefig(file, format="svg", metadata={"Date": None}, transparent=True)
    picture = page.image("svg+xml", base64.b64encode(file.getvalue()).decode(), title)
    keys = page.legend((one.name, one.colour) for one in series if one.name)
    return page.tag("figure", page.tag("figcaption", title), picture, keys)


def thinned(values: Sequence[float | None]) -> np.ndarray:
    """At most `MOST_POINTS` means of neighbours. None is left out, and leaves a gap where it has no neighbour."""
    array = np.array(values, float)
    starts = np.arange(0, len(array), -(-len(array) // MOST_POINTS))
    known = np.isfinite(array)
    with np.errstate(invalid="ignore"):
        return np.add.reduceat(np.where(known, array, 0), starts) / np.add.reduceat(known, starts, dtype=float)


def lines(title: str, series: Sequence[Series], marks: Sequence[float] = ()) -> page.Html:
    """`marks` are dotted upright lines. Nothing is drawn without data."""
    series = [one for one in series if len(one.x)]
    if not series:
        return page.Html()
    with _axes(2.5, "step") as axes:
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        axes.grid(axis="y")
        for one in series:
            axes.plot(thinned(one.x), thinned(one.y), "o-" if len(one.x) < 30 else "-", c=one.colour, lw=1.3, ms=3.5)
        for mark in marks:
            axes.axvline(mark, color="#8a929b", linestyle=":", linewidth=1)
        axes.set_xlim(left=0)
        return _card(title, axes, series)


def points(
    title: str, series: Sequence[Series], x_label: str, y_label: str, slope: float, levels: Sequence[Series] = ()
) -> page.Html:
    """Beside a line of this `slope` through the origin. `levels` are dashed level lines, from and to their `x`."""
    with _axes(2.8, x_label, y_label) as axes:
        axes.grid()
        for one in series:
            axes.plot(one.x, one.y, "o", c=one.colour, ms=3.5, mew=0, alpha=0.75)
        for one in levels:
            axes.hlines(one.y, *one.x, colors=one.colour, linestyles="dashed", linewidth=0.9)
        axes.axline((0, 0), slope=slope, color="#56606b", linewidth=0.8)
        return _card(title, axes, series)


def stacked_bars(title: str, series: Sequence[Series], x_label: str, y_label: str) -> page.Html:
    """A level bar at each whole number in `x`, from the top."""
    from matplotlib.collections import PolyCollection

    count = len(series[0].x)
    with _axes(min(1.2 + 0.3 * count, 4), x_label, y_label) as axes:
        ends = np.cumsum([np.zeros(count), *(np.array(one.y, float) for one in series)], axis=0)
        for one, lefts, rights in zip(series, ends, ends[1:], strict=False):  # `barh` takes seconds for many ranks
            sides = zip(one.x, lefts, rights, strict=True)
            boxes = [[(a, y - 0.4), (b, y - 0.4), (b, y + 0.4), (a, y + 0.4)] for y, a, b in sides]
            axes.add_collection(PolyCollection(boxes, facecolors=one.colour))
        axes.set(xlim=(0, max(ends.max(), 1e-3)), ylim=(count - 0.5, -0.5))
        axes.locator_params(axis="y", integer=True, min_n_ticks=1, nbins=8)
        return _card(title, axes, series)

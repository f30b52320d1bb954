"""The markup of `review.html`."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rankwise.segmentation.report import page, slices
from rankwise.segmentation.report.page import Html, tag
from rankwise.wording import counted

STYLE = """
[hidden] { display: none !important }
.controls { display: flex; flex-wrap: wrap; gap: 6px 12px; align-items: center; padding: 8px 0 }
input, select { font: inherit; max-width: 100% }
code { font-size: .8rem; user-select: all } #command { display: block; max-height: 4.5em; overflow: auto }
article { display: grid; grid-template-columns: minmax(0, 2fr) minmax(0, 3fr); gap: 12px; margin: 10px 0;
          padding: 10px 12px; background: #fff; border: 1px solid #dde1e6; border-left: 4px solid #dde1e6;
          border-radius: 6px; content-visibility: auto; contain-intrinsic-size: auto 290px }
@media (max-width: 800px) { article { grid-template-columns: minmax(0, 1fr) } }
article[data-flagged] { border-left-color: #e69f00 } article[data-corrected] { border-left-color: #009e73 }
article h2 { margin: 0 } article p, article ul { margin: 4px 0 } article ul { padding-left: 18px }
.planes { display: grid; grid-template-columns: repeat(3, minmax(0, 1fr)); gap: 6px; text-align: center }
.planes img { aspect-ratio: 1; max-height: none }
"""
SCRIPT = """
const get = id => document.getElementById(id), cases = [...get('cases').children];
const name = one => one.dataset.name, dice = one => Number(one.dataset.dice);
const words = new Map(cases.map(one => [one, one.querySelector('.reasons').textContent.toLowerCase()]));
const alphabet = new Intl.Collator(undefined, {numeric: true});
const orders = {worst: () => 0, high: (a, b) => dice(b) - dice(a),
                name: (a, b) => alphabet.compare(name(a), name(b))};
const kinds = {all: () => true, flagged: d => 'flagged' in d, unflagged: d => !('flagged' in d),
               corrected: d => 'corrected' in d, uncorrected: d => !('corrected' in d)};
function filter() {
  const text = get('search').value.trim().toLowerCase(), kind = kinds[get('show').value];
  for (const one of cases)
    one.hidden = !(kind(one.dataset) && (name(one).toLowerCase() + '\\n' + words.get(one)).includes(text));
  get('count').textContent = `${cases.filter(one => !one.hidden).length} of ${cases.length}`;
}
function sort() { get('cases').append(...[...cases].sort(orders[get('order').value])); }
function tick() {
  const names = cases.filter(one => one.querySelector('input:checked')).map(name).join(',');
  get('ticked').textContent = names && ` --cases='${names.replaceAll("'", "'\\\\''")}'`;
}
get('search').oninput = get('show').onchange = filter;
get('order').onchange = sort;
get('cases').onchange = tick;
onpageshow = () => { filter(); tick(); if (get('order').value != 'worst') sort(); };
"""
SHOWN = {"all": "all cases", **{kind: kind for kind in ("flagged", "unflagged", "corrected", "uncorrected")}}
ORDERS = {"worst": "worst first", "high": "highest Dice first", "name": "by name"}
Record = Mapping[str, Any]


def _choice(name: str, title: str, options: Mapping[str, str]) -> Html:
    entries = (tag("option", text, attributes={"value": value}) for value, text in options.items())
    return tag("select", *entries, attributes={"id": name, "aria-label": title})


def _classes(record: Record) -> str:
    rows = (row for row in record["rows"] if row.get("frame") == record.get("doubtful_frame"))
    return "; ".join(
        f"{row['class']} {row['volume_ml']:,.2f} ml"
        + ("" if row.get("estimated_dice") is None else f", Dice {row['estimated_dice']:.2f}")
        for row in rows
    )


def _planes(record: Record, drawn: Record) -> Html:
    if "error" in drawn:
        return tag("p", f"No pictures: {drawn['error']}")
    frame = "" if record.get("doubtful_frame") is None else f", frame {record['doubtful_frame'] + 1}"
    parts = list(zip(slices.PLANES, drawn["pictures"], drawn["captions"], strict=True))[::-1]
    panels = (
        slices.panel(picture, f"{record['case']}, {plane}", f"{plane}, {caption}{frame}", top, left, "jpeg")
        for (plane, top, left), picture, caption in parts
    )
    return tag("div", tag("div", *panels, kind="planes"), page.legend(drawn["legend"]))


def _case(folder: Path, record: Record, drawn: Record) -> Html:
    is_corrected = drawn.get("is_corrected")
    scans = dict.fromkeys(drawn.get("scans") or record["images"])
    paths = [*(("Scan", path) for path in scans), ("Mask", drawn.get("path", folder / record["files"][0]))]
    box = tag("label", Html('<input type="checkbox">'), " Right as it is")
    text = tag(
        "div",
        tag("h2", record["case"]),
        tag("p", "Estimated Dice ", tag("b", f"{record['estimated_dice']:.2f}")),
        tag("ul", *(tag("li", flag) for flag in record["flags"]), kind="reasons"),
        tag("p", tag("small", _classes(record))),
        *(tag("p", tag("small", f"{title} "), tag("code", path)) for title, path in paths),
        tag("p", tag("b", "Corrected."), " The figures are the prediction's.") if is_corrected else box,
    )
    marks = {f"data-{name}": "" for name, has in (("flagged", record["flags"]), ("corrected", is_corrected)) if has}
    marks |= {"data-name": record["case"], "data-dice": record["estimated_dice"]}
    return tag("article", text, _planes(record, drawn), attributes=marks)


def write(path: Path, records: Sequence[Record], drawn: Sequence[Record]) -> None:
    folder, flagged = path.parent, sum(bool(record["flags"]) for record in records)
    summary = f"{flagged} of {counted(len(records), 'case')} flagged. Each is shown where the model doubts most."
    if not all(record["calibrated"] for record in records):
        summary += " The estimates are uncalibrated: they may rank the cases, but are no Dice to rely on."
    command = f"rankwise accept {shlex.quote(str(folder))} --dataset_dir DATA"
    controls = tag(
        "div",
        Html('<input id="search" type="search" placeholder="Name or reason" aria-label="Filter">'),
        _choice("show", "Show", SHOWN),
        _choice("order", "Order", ORDERS),
        tag("small", attributes={"id": "count"}),
        kind="controls",
    )
    page.write(
        path,
        f"Review of {folder.name}",
        tag("p", summary),
        tag("p", "Open a scan and its mask in 3D Slicer or ITK-SNAP, and save the corrected mask in its place. Then:"),
        tag("code", command, tag("span", attributes={"id": "ticked"}), attributes={"id": "command"}),
        tag("div", controls, kind="sticky"),
        tag("main", *(_case(folder, *both) for both in zip(records, drawn, strict=True)), attributes={"id": "cases"}),
        style=STYLE,
        script=SCRIPT,
    )

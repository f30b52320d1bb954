"""Building one HTML file that needs no network and runs no script but its own. Text is escaped unless it is `Html`."""

import base64
import hashlib
import html
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rankwise import owned

POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
STYLE = """
* { box-sizing: border-box }
body { font: 15px/1.45 system-ui, sans-serif; color: #1d242b; background: #f5f6f8; max-width: 1240px;
       margin: 0 auto; padding: 16px 16px 48px; overflow-wrap: anywhere }
h1 { font-size: 1.5rem; margin: 0 } h2 { font-size: 1.1rem; margin: 24px 0 8px } p { margin: 8px 0 }
small, dt { color: #56606b; font-weight: normal }
figure, dl div, .table, .verdict { background: #fff; border: 1px solid #dde1e6; border-radius: 6px; margin: 0 }
figure, dl div, .verdict { padding: 8px 12px; min-width: 0 }
.verdict { border-left: 4px solid #e69f00 } .verdict.compute { border-left-color: #009e73 }
figcaption { font-weight: 600 } figcaption small { display: block } img { display: block; width: 100% }
dl { display: grid; grid-template-columns: repeat(auto-fit, minmax(140px, 1fr)); gap: 10px; margin: 12px 0 }
dt { font-size: .85rem } dd { margin: 0; font-size: 1.25rem; font-weight: 600 }
.cards { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(320px, 100%), 1fr)); gap: 10px;
         align-items: start }
.cards > .wide { grid-column: 1 / -1 } @media (min-width: 1020px) { .cards > .wide { grid-column: span 2 } }
.pair { display: grid; grid-template-columns: 1fr 1fr; gap: 6px; margin-top: 6px; text-align: center }
.slice { position: relative; background: #000 } .slice img { max-height: 220px; object-fit: contain }
.slice b { position: absolute; color: #fff; font-size: .75rem; text-shadow: 0 0 3px #000; top: 45%; left: 3px }
.slice b.top { top: 0; left: 48% } .slice b.right { left: auto; right: 3px }
.verdict + .verdict, figure.rows { margin-top: 10px }
.sticky { position: sticky; top: 0; z-index: 1; background: #f5f6f8; display: flow-root }
.row { display: grid; grid-template-columns: repeat(auto-fit, minmax(130px, 1fr)); gap: 6px; text-align: center }
.legend { display: flex; flex-wrap: wrap; gap: 0 12px; font-size: .85rem; margin: 4px 0 }
.legend i { display: inline-block; width: .75em; height: .75em; border-radius: 2px; margin-right: 4px }
.table { overflow: auto; max-height: 440px }
table { border-collapse: collapse; width: 100%; font-size: .85rem; font-variant-numeric: tabular-nums }
th, td { padding: 4px 7px; text-align: right; white-space: nowrap; border-bottom: 1px solid #eef0f2 }
th { position: sticky; top: 0; background: #fff } tr > :first-child { text-align: left }
td:first-child { white-space: normal; min-width: 11em } .short td:first-child { min-width: 0 }
.halves { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(440px, 100%), 1fr)); gap: 10px }
.words td:first-child { white-space: nowrap; min-width: 0 }
.words td, .words th { text-align: left } .words td + td { white-space: normal; width: 100% }
"""


class Html(str):
    """Markup that is safe as it stands."""


def join(parts: Iterable[Any]) -> Html:
    return Html("".join(part if isinstance(part, Html) else html.escape(str(part)) for part in parts))


def tag(name: str, *content: Any, kind: str = "", attributes: Mapping[str, Any] | None = None) -> Html:
    pairs = {**({"class": kind} if kind else {}), **(attributes or {})}
    written = "".join(f' {key}="{html.escape(str(value))}"' for key, value in pairs.items())
    return Html(f"<{name}{written}>{join(content)}</{name}>")


def image(form: str, encoded: str, description: str) -> Html:
    return Html(f'<img src="data:image/{form};base64,{html.escape(encoded)}" alt="{html.escape(description)}">')


def legend(entries: Iterable[tuple[str, str]]) -> Html:
    keys = (tag("span", Html(f'<i style="background:{html.escape(colour)}"></i>'), name) for name, colour in entries)
    return tag("div", *keys, kind="legend")


def table(head: Sequence[Any], rows: Iterable[Sequence[Any]], kind: str = "") -> Html:
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", tag("tr", *(tag("th", cell) for cell in head)), *body), kind=f"table {kind}")


def cards(*content: Html, kind: str = "cards") -> Html:
    return tag("div", *content, kind=kind) if any(content) else Html()


def section(title: str, *content: Html) -> Html:
    return tag("section", tag("h2", title), *content) if any(content) else Html()


def number(value: float | None, form: str = ".4f") -> str:
    return "n/a" if value is None else format(value, form)


def write(path: Path, title: str, *content: Html, style: str = "", script: str = "") -> None:
    """For its owner alone, since a page may show patients. The browser runs `script` and no other."""
    allowed = f"; script-src 'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
    policy = POLICY + (allowed if script else "")
    head = (
        f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{policy}">'
        f'<meta name="viewport" content="width=device-width, initial-scale=1">{tag("title", title)}'
    )
    body = tag("body", tag("h1", title), *content, tag("script", Html(script)) if script else "")
    text = f'<!doctype html>\n<html lang="en"><head>{head}<style>{STYLE}{style}</style></head>{body}</html>\n'
    owned.write(path, text.encode(errors="replace"), durable=False, private=True)


def is_page(path: Path) -> bool:
    with open(path, "rb") as file:
        return POLICY.encode() in file.read(1024)

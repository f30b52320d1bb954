"""Write the tables of `docs/options.md` from the options' schema and the bundles: `python tools/options_page.py`."""

import json
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "options.md"
MARK = "<!-- tools/options_page.py writes the rest -->"
SECTIONS = ("For every task", "For training", "For evaluation and prediction")


def _section(spec: dict[str, Any]) -> str:
    return SECTIONS[0 if "tasks" not in spec else 1 if "train" in spec["tasks"] else 2]


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_shown, value))
    return "" if value is None else json.dumps(value).strip('"')


def _meaning(spec: dict[str, Any]) -> str:
    """With the values, where they are names or a list. A number's range is left to the error message."""
    forms = [spec, *spec.get("anyOf", ())]
    words = {word for form in forms for word in form.get("enum", ()) if isinstance(word, str)} - {"auto"}
    is_list = any("items" in form for form in forms)
    return str(spec["description"]) + (f" Takes {spec['expects']}." if words or is_list else "")


def _table(titles: list[str], rows: list[list[str]]) -> list[str]:
    return [f"| {' | '.join(cells)} |" for cells in (titles, ["---"] * len(titles), *rows)]


def text() -> str:
    specs = json.loads((ROOT / "schemas" / "options.schema.json").read_text("utf-8"))["properties"]
    recipes = {
        path.parts[-3]: json.loads(path.read_text("utf-8")) for path in ROOT.glob("bundles/*/configs/train.json")
    }
    bundles = sorted(recipes)
    rows: dict[str, list[list[str]]] = {section: [] for section in SECTIONS}
    differing = []
    for name, spec in specs.items():
        defaults = [recipes[bundle].get(name, spec.get("default")) for bundle in bundles]
        default = "" if spec.get("format") == "path" else _shown(defaults[0])
        if any(other != defaults[0] for other in defaults):
            differing.append([f"`{name}`", *map(_shown, defaults)])
            default = "below"
        rows[_section(spec)].append([f"`{name}`", _meaning(spec), default])
    lines = [PAGE.read_text("utf-8").partition(MARK)[0] + MARK]
    for section in SECTIONS:
        lines += ["", f"## {section}", "", *_table(["option", "meaning", "default"], rows[section])]
    lines += ["", "## Defaults by bundle", "", *_table(["option", *(f"`{name}`" for name in bundles)], differing)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text(), "utf-8")

"""What the training data is called, how it may be used, and what to cite for it.

They come from `name`, `licence` or `license`, and `citation` or `reference` in dataset.json, or from files such as
`LICENSE`, `COPYING` and `CITATION.bib` beside it.
"""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankwise.errors import UserError
from rankwise.reading import read_json, read_text

PACKED = "docs/data_license.txt"  # where the model zoo has it
KEYS = {"name": ("name",), "licence": ("licence", "license"), "citation": ("citation", "reference", "references")}
LICENCE_FILE = re.compile(r"(data[-_ ]?)?(licen[cs]e|copying|terms)[\w -]*(\.(txt|md|rst))?", re.I)
CITATION_FILE = re.compile(r"citation(\.(txt|md|bib|cff))?", re.I)
# The last is what nnU-Net writes unless it is told a licence.
NO_ANSWER = re.compile(r"|none|null|n/?a|unknown|todo|whoever converted this dataset.*", re.I)


@dataclass(frozen=True)
class Terms:
    """`text` is that of the licence's files. Whatever is not known is empty."""

    name: str = ""
    licence: str = ""
    citation: str = ""
    text: str = ""

    @property
    def are_non_commercial(self) -> bool:
        return bool(re.search(r"non.?commercial\b|\bBY[- ]NC\b", f"{self.licence} {self.text}", re.I))

    @property
    def text_has_citation(self) -> bool:
        return bool(re.search(r"\bcit(e|ation)\b", self.text, re.I))

    def warnings(self) -> Iterator[str]:
        where = "or add it to the data's dataset.json. If the data has moved, pass --dataset_dir"
        if not (self.licence or self.text):
            yield f"found no licence for the training data, and the card says so. Pass --data_licence, {where}."
        elif self.are_non_commercial:
            yield "the training data's terms mention non-commercial use, and the card says so."
        if not (self.citation or self.text_has_citation):
            yield "found no citation for the training data. If it has one, pass --data_citation."
        if not self.name:
            yield "found no name for the training data. Pass --data_name."


def _words(value: Any) -> str:
    if isinstance(value, dict | list):
        return "; ".join(filter(None, map(_words, value.values() if isinstance(value, dict) else value)))
    text = " ".join(str(value).split())
    return "" if NO_ANSWER.fullmatch(text) else text


def _texts(folder: Path | None, names: re.Pattern) -> list[str]:
    files = sorted(folder.iterdir()) if folder and os.access(folder, os.R_OK) and folder.is_dir() else []
    return [read_text(path).strip() for path in files if names.fullmatch(path.name) and path.is_file()]


def find_terms(options: Mapping[str, Any], bundle: Path, given: Mapping[str, str], described: Any = None) -> Terms:
    """`options` are the run's. `given` has the flags `name`, `licence`, `citation` and `dataset_dir`, which win.

    `described` is what an imported model has kept of its dataset.json.
    """
    if "dataset_dir" in given and not Path(given["dataset_dir"]).expanduser().is_dir():
        raise UserError(f"--dataset_dir {given['dataset_dir']} is no folder. Give that of the training data.")
    places = [given.get("dataset_dir"), options.get("dataset_dir"), options.get("datalist")]
    paths = [Path(place).expanduser().absolute() for place in places if place]
    folder = next((path.parent if os.path.isfile(path) else path for path in paths if os.path.exists(path)), None)
    lists = [path for path in paths if path.suffix == ".json"] + ([folder / "dataset.json"] if folder else [])
    stated: dict[str, str] = {}
    for content in (described, *(read_json(path) for path in reversed(lists) if os.path.isfile(path))):
        if isinstance(content, dict):
            known = {key.strip().lower(): value for key, value in content.items()}
            stated |= {key: text for keys in KEYS.values() for key in keys if (text := _words(known.get(key)))}
    found = {field: next((stated[key] for key in keys if key in stated), "") for field, keys in KEYS.items()}
    texts = _texts(folder, LICENCE_FILE)
    if folder and not found["name"] and (found["licence"] or texts):  # the folder of private data may say too much
        found["name"] = folder.name
    found["citation"] = found["citation"] or _words(_texts(folder, CITATION_FILE))
    found |= {field: given[field] for field in KEYS if field in given}
    if os.path.isfile(file := os.path.expanduser(given.get("licence", ""))):
        found["licence"], texts = "", [read_text(Path(file)).strip()]
    elif re.search(r"^[./~]|^[^:\s]+\.(txt|md|rst)$", given.get("licence", "")):
        raise UserError(f"--data_licence {given['licence']} does not exist. Give a text file, or a licence's name.")
    texts += [read_text(bundle / PACKED).strip()] if (bundle / PACKED).is_file() else []
    return Terms(**found, text="\n\n".join(dict.fromkeys(filter(None, texts))))

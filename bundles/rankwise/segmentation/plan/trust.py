"""Whose code may be imported. A run's folder is data, unless this user trained the run there or vouches for it."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from pydoc import locate
from typing import Any

from rankwise.files import default_folder
from rankwise.reading import read_json

REMEDY = "If you trust whoever made the run, pass --trust_code true (in Python, trust_code=True)."
# Imports belong to the whole process, so this does too.
_data_folders: set[Path] = set()


def folder_of(file: Path) -> Path:
    """The run, cross-validation or packed bundle that weights or their plan lie in."""
    folder = file.absolute().parent.resolve()
    while re.fullmatch(r"models|fold_\d+", folder.name):
        folder = folder.parent
    return folder


def _receipt(record: Path, run: dict[str, Any]) -> Path:
    content = json.dumps([str(record.parent.resolve()), run.get("config"), run.get("python_path")])
    return default_folder() / "own_runs" / hashlib.sha256(content.encode()).hexdigest()


def remember(record: Path, run: dict[str, Any], network: dict[str, Any]) -> None:
    """Note, where no sender can write, that this user wrote this `run.json`. Only runs with own code need that."""
    text = json.dumps([run.get("config"), network])
    own_code = r'"_target_": "(?!(rankwise|monai|torch)\.)\w+\.|"\$(from |import (?!sys"))'
    if '"rankwise.build_network"' not in text or re.search(own_code, text):
        with suppress(OSError):  # a later command then asks for trust_code
            (path := _receipt(record, run)).parent.mkdir(parents=True, exist_ok=True)
            path.touch()


def search_path(file: Path, is_trusted: bool) -> list[str]:
    """Where the code of the run with these weights may be. Empty if the run is neither trusted nor the user's own."""
    root, run = file.absolute().parent.parent, {}
    for record in (root / "run.json", root / "eval" / "run.json"):
        if file.parent.name == "models" and record.is_file() and isinstance(content := read_json(record), dict):
            run, is_trusted = content, is_trusted or os.path.exists(_receipt(record, content))
            break
    return [*run.get("python_path", ()), str(folder_of(file)), os.getcwd()] if is_trusted else []


@contextmanager
def searching(folders: list[str]) -> Iterator[None]:
    before = list(sys.path)
    sys.path += folders
    try:
        yield
    finally:
        sys.path[:] = before


def admit(file: Path, specs: Any, is_trusted: bool) -> None:
    """Import the modules that a trusted run's `specs` name. Of any other run, note the folder as data."""
    if not (folders := search_path(file, is_trusted)):
        _data_folders.add(folder_of(file))
        return
    with searching(folders):
        for target in re.findall(r'"_target_": "(\w+\.[\w.]+)"', json.dumps(specs, ensure_ascii=False)):
            locate(target)


def data_folder_of(homes: list[Path], inner: list[Path]) -> Path | None:
    """The run's folder that a top-level module or package at `homes` would import from, if any.

    What the user has put on the path is theirs, even within a run or around it, as far as its `inner` modules stay
    out of the run. The working directory is not, if it is the run or the package holds the run.
    """
    here, listed = Path.cwd(), [Path(part).resolve() for part in os.getenv("PYTHONPATH", "").split(os.pathsep) if part]
    for folder in _data_folders:
        is_inside = folder_of(here / "plan.json") == folder and here not in listed
        enters = any(path.resolve().is_relative_to(folder) for path in (*homes, *inner))
        for home in map(Path.resolve, homes):
            is_by_chance = home.parent == here and here not in listed
            if (folder.is_relative_to(home) and (enters or is_by_chance)) or (is_inside and home.parent == here):
                return folder
    return None

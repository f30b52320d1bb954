"""`folds.json`, which marks the output_dir of `rankwise folds` and lists its studies."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from rankwise.errors import UserError
from rankwise.reading import read_json

MANIFEST = "folds.json"
FORMAT_VERSION = 1
T = TypeVar("T")


def read_studies(root: Path, parse: Callable[[dict], T]) -> list[T]:
    if not (root / MANIFEST).is_file():
        raise UserError(f"{root} has no {MANIFEST}. Give the output_dir of an earlier `rankwise folds`.")
    content = read_json(root / MANIFEST)
    with suppress(KeyError, TypeError):
        if content["format_version"] == FORMAT_VERSION:
            return [parse(study) for study in content["studies"]]
    raise UserError(f"{root / MANIFEST} is damaged, or from another rankwise. Run the first command again.")

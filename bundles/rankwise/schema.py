"""Checking options, datalists, plans and metadata against the package's JSON Schemas."""

import difflib
import json
import math
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from jsonschema.validators import extend

from rankwise.errors import UserError

FOLDER = Path(__file__).parent / "schemas"
# A plan's numbers are used as they stand, so 32.0 is no integer and NaN no number.
_STRICT_TYPES = {
    "integer": lambda _, value: type(value) is int,
    "number": lambda _, value: type(value) in (int, float) and math.isfinite(value),
}
_StrictValidator = extend(
    Draft202012Validator, type_checker=Draft202012Validator.TYPE_CHECKER.redefine_many(_STRICT_TYPES)
)


@cache
def load(name: str) -> dict[str, Any]:
    return dict(json.loads((FOLDER / f"{name}.schema.json").read_text(encoding="utf-8")))


def did_you_mean(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=0.7)
    return f" Did you mean {close[0].replace('::', '#')}?" if close else ""


def validate(value: Any, name: str, source: object) -> None:
    """Raise an error that names `source` and the place in it, unless `value` fits the schema `name`."""
    validator = _StrictValidator if name == "plan" else Draft202012Validator
    error = best_match(validator(load(name)).iter_errors(value))
    if error is None:
        return
    place = ".".join(map(str, error.absolute_path)) or "the top level"
    message = error.message if len(error.message) < 200 else f"the value does not meet `{error.validator}`"
    hint = ""
    if error.validator == "additionalProperties":
        known = error.schema["properties"]
        hint = "".join(did_you_mean(key, known) for key in error.instance if key not in known)
    raise UserError(f"{source} is not a valid {name} file. At {place}: {message}.{hint} See {name}.schema.json.")

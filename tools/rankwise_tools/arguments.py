"""Reading a command's arguments, which arrive as the text that was typed, or as True for a bare flag."""

import math
from collections.abc import Mapping
from typing import Any

from rankwise.errors import UserError


def switch(name: str, value: Any) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise UserError(f"--{name} takes no value, but got {value!r}. Put it after the other arguments.")
    return str(value).lower() == "true"


def number(name: str, value: Any, least: float = 0) -> float:
    try:
        result = float(str(value))
    except ValueError:
        result = math.nan
    if not least <= result < math.inf:
        raise UserError(f"--{name} cannot be {value!r}. Set it to a number of at least {least:g}.")
    return result


def count(name: str, value: Any, least: int = 1) -> int:
    if not str(value).isdigit() or int(value) < least:
        raise UserError(f"--{name} cannot be {value!r}. Set it to a whole number of at least {least}.")
    return int(value)


def as_flags(overrides: Mapping[str, Any]) -> list[str]:
    """Overrides as `python -m monai.bundle run` takes them."""
    return [f"--{name}={value}" for name, value in overrides.items()]

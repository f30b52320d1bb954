"""Reading text as people save it."""

import json
import re
from pathlib import Path
from typing import Any

from rankwise.errors import UserError
from rankwise.limits import MOST_JSON_DEPTH


def read_text(path: Path) -> str:
    """Unicode in any of its forms, with or without a byte-order mark. No file says which code page it is in."""
    try:
        raw = path.read_bytes().rstrip(b"\x1a")
        text = raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8 (in Excel, as CSV UTF-8).") from error
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    for key, value in pairs if len(content) < len(pairs) else ():
        if content[key] != value and not re.match(r"[_#/]*(comment|note|desc|$)", key):
            raise ValueError(f"the key {key!r} has two values")
    return content


def read_json(path: Path) -> Any:
    text = read_text(path)
    try:
        content = json.loads(text, object_pairs_hook=_without_repeats)
        level = [content]
        for _ in range(MOST_JSON_DEPTH):  # what the parser can still take would overflow those who walk the result
            level = [v for x in level if isinstance(x, dict | list) for v in (x.values() if isinstance(x, dict) else x)]
        if level:
            raise RecursionError
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        hint = " Write paths with / or with doubled backslashes." if "escape" in error.msg else ""
        raise UserError(f"{path} is not valid JSON: {error.msg} at {where}. Correct it there.{hint}") from error
    except RecursionError:
        raise UserError(f"{path} is nested over {MOST_JSON_DEPTH} levels deep. Flatten it, or move it away.") from None
    except ValueError as error:
        raise UserError(f"Cannot read {path}: {error}. Correct it.") from error
    return content

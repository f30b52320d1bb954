"""Reading text as people save it."""

import json
import logging
import re
from pathlib import Path
from typing import Any

import chardet

from rankwise.errors import UserError
from rankwise.limits import MOST_JSON_DEPTH

# Given more to choose from, chardet takes short Western files for Baltic or Cyrillic.
ENCODINGS = (
    "ascii",
    "cp1252",
    "gb18030",
    *(f"utf-{form}" for form in ("8", "8-sig", "16", "16-le", "16-be", "32", "32-le", "32-be")),
)

logger = logging.getLogger(__name__)


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, Windows-1252, or GBK."""
    refusal = f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8 (in Excel, as CSV UTF-8)."
    try:
        raw = path.read_bytes().rstrip(b"\x1a")
        encoding = chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=ENCODINGS)["encoding"]
        text = raw.decode(str(encoding))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    except (UnicodeError, LookupError) as error:
        raise UserError(refusal) from error
    if not str(encoding).lower().startswith(("utf", "ascii")):  # nothing in a file says which code page it is in
        line = next((line for line in text.splitlines() if not line.isascii()), "")
        logger.warning("%s is read as %s, as in %r. If that is garbled, save it as UTF-8.", path, encoding, line[:200])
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

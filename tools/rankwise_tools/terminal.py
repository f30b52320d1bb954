"""Text for the terminal. It needs nothing that is slow to import."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any


def printable(value: Any) -> str:
    return "".join(sign if sign.isprintable() else "?" for sign in str(value))


def as_text(head: Sequence[Any], rows: Sequence[Sequence[Any]], pad: Callable[[str, int], str] = str.rjust) -> str:
    """A table. `pad` aligns every column but the first."""
    lines = [list(map(printable, row)) for row in (head, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join([line[0].ljust(widths[0]), *map(pad, line[1:], widths[1:])]).rstrip() for line in lines)


def short(value: Any) -> str:
    """A path from the present folder, if it lies in that."""
    if isinstance(value, Path) and value.is_relative_to(Path.cwd()):
        text = str(value.relative_to(Path.cwd()))
        return f"./{text}" if text.startswith(("-", "~")) else text
    return str(value)


def typed(*words: Any) -> str:
    """A command of ours, as a shell needs it."""
    return shlex.join(["rankwise", *map(short, words)])


def close(result: str, files: Mapping[str, Path], nexts: Sequence[str]) -> None:
    """A command's last words: what came of it, those of `files` that exist, and what to do next."""
    lines = [f"{title}: {short(path)}" for title, path in files.items() if path.exists()]
    lines += [f"{'  or' if at else 'Next'}: {command}" for at, command in enumerate(nexts)]
    print("", result, *lines, sep="\n", flush=True)

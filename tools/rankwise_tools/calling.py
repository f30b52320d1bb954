"""Calling a command, from the command line or from Python."""

import difflib
import functools
import io
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rankwise import schema
from rankwise.core.ranks.heartbeat import EXIT_STOPPED
from rankwise.errors import UserError, user_error_in
from rankwise_tools import catalogue
from rankwise_tools.arguments import as_flags, count
from rankwise_tools.commands import UNFITTED, Command, function_of, read
from rankwise_tools.outcomes import Stopped
from rankwise_tools.running.launch import run_job

# Flags that MONAI takes, and that no config need name.
MONAIS = ("tracking", "tracking_uri", "experiment_name", "run_name", "meta_file", "logging_file", "args_file")


def _nearest(flag: str, known: Sequence[str], cutoff: float) -> str | None:
    """Flags that it is short for come first: batch_size means global_batch_size, and not patch_size."""
    parts = [name for name in known if flag and name.startswith((flag, f"global_{flag}"))]
    return next(iter(difflib.get_close_matches(flag.lower(), parts or known, 1, 0 if parts else cutoff)), None)


def _is_in_configs(flag: str, given: Mapping[str, Any]) -> bool:
    """Whether it may be a key of the user's own."""
    folders = [*catalogue.shipped().values(), *(Path(str(given[name])) for name in ("bundle", "run") if name in given)]
    files = [file for folder in folders for file in folder.glob("configs/*")] + catalogue.paths_in(given.get("overlay"))
    texts = [*(file.read_text(errors="replace") for file in files if file.is_file()), *map(str, given.values())]
    return bool(re.search(rf"""@{flag}\b|(^|[{{,]) *["']?{flag}["']? *:""", "\n".join(texts), re.M))


def _check(command: Command, words: Sequence[Any], flags: Mapping[str, Any]) -> None:
    """Refuse what the function would not take. What resembles no flag is left for the bundle to judge."""
    more = f"See `rankwise {command.name} --help`."
    if len(words) > len(command.by_position) and not command.rest:
        extra = words[len(command.by_position)]
        raise UserError(f"{command.name} does not take {extra}. Its usage is `rankwise {command.usage}`. {more}")
    placed = dict(zip(command.by_position, words, strict=False))
    if twice := sorted(placed.keys() & flags.keys()):
        raise UserError(f"{command.name} got both {placed[twice[0]]} and --{twice[0]}. Give one. {more}")
    if "minutes" in flags and command.name in UNFITTED:
        raise UserError(f"{command.name} does not take --minutes: only training fits a recipe to them. Leave it out.")
    known = [*command.flags, *([*schema.load("options")["properties"], *MONAIS] if command.takes_options else ())]
    for flag in (flag for flag in flags if flag not in known):
        nearest = _nearest(flag, known, 0.75 if command.takes_options else 0.5)
        if not command.takes_options or (
            nearest and flag.isidentifier() and not _is_in_configs(flag, placed | {**flags})
        ):
            hint = f" Did you mean --{nearest}?" if nearest else ""
            raise UserError(f"{command.name} does not take --{flag}.{hint} {more}")
    for name in command.flags:
        value = (placed | {**flags}).get(name)
        if name not in command.defaults and (value is None or value == "" or isinstance(value, bool)):
            shown = name.upper() if name in command.shown else f"--{name}"
            raise UserError(f"{command.name} needs {shown}: {command.described[name]} {more}")


def call(command: Command, words: Sequence[Any], flags: Mapping[str, Any]) -> Any:
    """Whatever the user can mend is raised as a plain `UserError`."""
    _check(command, words, flags)
    try:
        return function_of(command.name)(*words, **flags)
    except Exception as error:
        if (cause := user_error_in(error)) is None:
            if not (isinstance(error, OSError) and error.filename):
                raise
            raise UserError(f"Cannot use {error.filename}: {error.strerror}. Mend that, or choose another.") from error
        # A worker's error arrives with the worker's traceback in its text.
        raise UserError(str(cause).rpartition("UserError: ")[2].strip()) from None


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    if isinstance(value, dict):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value  # NumPy's numbers would be written as code


def _doctor(command: Command, words: Sequence[Any], flags: Mapping[str, Any]) -> str:
    """Its report. A doctor ends its own process and that one's children, so it never runs in the caller's."""
    _check(command, words, flags)
    given = {name: value for name, value in flags.items() if value is not None}
    ranks, report = count("nproc", given.pop("nproc", 1)), io.StringIO()
    run_job([sys.executable, "-m", "rankwise_tools", "doctor", *as_flags(given)], ranks, copy=report)
    return report.getvalue()


@contextmanager
def _log_levels_kept() -> Iterator[None]:
    def loggers() -> list[logging.Logger]:
        names = list(logging.root.manager.loggerDict)
        return [logging.getLogger(name) for name in names if name.startswith(("rankwise", "monai.bundle"))]

    levels = {logger: logger.level for logger in loggers()}
    try:
        yield
    finally:
        for logger in loggers():
            logger.setLevel(levels.get(logger, logging.NOTSET))


@functools.cache
def as_function(name: str) -> Callable[..., Any]:
    """The command for Python: it takes paths and results for text, and never ends the process."""

    @functools.wraps(function_of(name))
    def function(*words: Any, **flags: Any) -> Any:
        try:
            with _log_levels_kept():
                return (_doctor if name == "doctor" else call)(read(name), _plain(words), _plain(flags))
        except Stopped as stop:
            if stop.by_keyboard:  # a loop that catches exceptions must not go on to its next run
                raise KeyboardInterrupt(str(stop)) from None
            raise
        except SystemExit as end:
            if end.code == EXIT_STOPPED:
                raise Stopped from None
            raise UserError(f"{name} did not succeed with everything. The errors are printed above.") from None

    function.__module__, function.__qualname__ = "rankwise_tools", name.replace("import", "import_")  # for pickle
    return function

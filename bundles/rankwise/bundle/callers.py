"""MONAI's config parser offers no hook, so it is found on the call stack. Tests pin that."""

import sys
import traceback
from collections.abc import Iterator
from types import FrameType

from monai.bundle import ConfigParser


def callers(module: str, *functions: str) -> Iterator[FrameType]:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name in functions and frame.f_globals.get("__name__") == f"monai.bundle.{module}":
            yield frame


def current() -> ConfigParser | None:
    """The parser that is building or running the caller, if any."""
    return next((frame.f_locals["self"] for frame in callers("config_parser", "get_parsed_content")), None)


def is_command() -> bool:
    """Whether this is `python -m monai.bundle run`, and not a script or an application that runs a bundle."""
    frames = callers("scripts", "run", "run_workflow")
    return any(frame.f_back and frame.f_back.f_globals.get("__name__") == "fire.core" for frame in frames)

"""The `rankwise` command. Each of its commands is also a function here, with the same name and arguments.

    run = rankwise_tools.train("Task04_Hippocampus", minutes=20)
    rankwise_tools.predict(run, "new_scans").masks

A function returns its result, and raises `UserError` or `Stopped` where the command would exit. `import` is `import_`.
"""

import importlib
from typing import Any

from rankwise import __version__
from rankwise.errors import UserError
from rankwise_tools.commands import COMMANDS
from rankwise_tools.outcomes import Predictions, Run, Scores, Stopped

# Python binds a subpackage's name here when it first imports it, and would then hide the function `convert`.
importlib.import_module("rankwise_tools.convert")
del globals()["convert"]

__all__ = ["Predictions", "Run", "Scores", "Stopped", "UserError", "__version__"]


def __getattr__(name: str) -> Any:
    if (command := name.removesuffix("_")) not in COMMANDS:
        raise AttributeError(f"module 'rankwise_tools' has no attribute {name!r}")
    from rankwise_tools.calling import as_function

    return as_function(command)


def __dir__() -> list[str]:
    return [*__all__, *(name.replace("import", "import_") for name in COMMANDS)]

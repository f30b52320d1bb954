"""The first thing that a config asks of this package. It imports none of the rest: the bundle may have a copy."""

import importlib
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

from monai.bundle import ConfigWorkflow


def bundle_root() -> str:
    """The folder above that of the first config file. MONAI tells a config nothing of where it lies."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
    workflow = next((caller for caller in callers if isinstance(caller, ConfigWorkflow)), None)
    return str(workflow.config_root_path.resolve().parent) if workflow else "."


def open_bundle() -> Callable[[], object]:
    """Make the config that is being built ready for use, and return a function that checks its options."""
    root = bundle_root()
    if Path(root, "rankwise", "__init__.py").is_file() and "rankwise.errors" not in sys.modules:
        sys.path.insert(1, root)  # nothing of ours is in use yet, so the bundle gets the version that it came with
        for name in [name for name in sys.modules if name.partition(".")[0] == "rankwise"]:
            del sys.modules[name]
    config = importlib.import_module("rankwise.bundle.opening").open_config()
    return lambda: config.get_parsed_content("options")

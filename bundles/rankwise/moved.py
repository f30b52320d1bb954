"""Earlier releases' module paths, which keep working."""

import importlib
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Homes = Mapping[str, tuple[str, ...]]


def moved(old: str, new: str, names: str) -> dict[str, tuple[str, ...]]:
    """The modules `names`, from one folder to another."""
    return {f"{old}.{name}".lstrip("."): (f"{new}.{name}".lstrip("."),) for name in names.split()}


HOMES: Homes = {
    **dict.fromkeys(("config", "datalist", "engine", "handlers", "outputs", "sampling"), ()),
    **moved("config", "", "schema"),
    **moved("config", "bundle", "parser options"),
    **moved("datalist", "data", "brats checks data images labels layouts listing lists splits survey"),
    **moved("engine", "train.engine", "gradient losses objective trainer"),
    **moved("handlers", "train.handlers", "resume schedule settings"),
    **moved("handlers", "train.engine", "stock"),
    **moved("handlers", "report.handlers", "cases diagnosis progress report tracking"),
    **moved("networks", "kernels", "accelerate convolution instance_norm layout winograd"),
    **moved("outputs", "report", "charts diagnosis metrics page predictions report run scores slices"),
    **moved("outputs", "train", "checkpoints"),
    **moved("sampling", "train.sampling", "order samples"),
    "job": ("bundle.components",),
    "engine.inferer": ("model.windows",),
    "engine.evaluator": ("train.engine.evaluator", "pretraining.evaluator"),
    "handlers.weights": ("train.handlers.weights", "train.handlers.trained"),
    "sampling.loaders": ("train.sampling.loaders", "train.sampling.cases"),
    "networks.pretraining": ("pretraining.network",),
    "transforms.views": ("pretraining.views",),
}


class Forwarder:
    """An importer that Python asks last, and that answers only for the old names in one package."""

    def __init__(self, package: str, homes: Homes) -> None:
        self.homes = {f"{package}.{old}": [f"{package}.{name}" for name in new] for old, new in homes.items()}

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=not self.homes[name]) if name in self.homes else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        homes = [importlib.import_module(name) for name in self.homes[module.__name__]]
        if len(homes) == 1:
            sys.modules[module.__name__] = homes[0]
        for home in homes:
            vars(module).update({name: value for name, value in vars(home).items() if not name.startswith("__")})

"""A bundle's recipes for `minutes`, laid under the user's own settings in a running config."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from rankwise.bundle import opening, parser
from rankwise.bundle.options import read_options
from rankwise.errors import UserError
from rankwise.reading import read_json
from rankwise.segmentation.options import Options
from rankwise.segmentation.plan.plan import WINNING_OPTIONS

Config = dict[str, Any]


@contextmanager
def quietly() -> Iterator[None]:
    """For what is only tried out, or has been said before."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def _copy(tree: Any) -> Any:
    """A host may have put objects in it that cannot be copied."""
    if isinstance(tree, dict):
        return {key: _copy(inner) for key, inner in tree.items()}
    return [_copy(inner) for inner in tree] if isinstance(tree, list) else tree


def _id(key: str) -> str:
    return key.removeprefix("+").replace("#", "::")


class Recipes:
    """`configs/minutes.json` names them, from the cheapest to the full one.

    Each has the `least_steps` at which it is worth its cost, whether it builds on `quick.json`, and its `overrides`.
    """

    def __init__(self, config: ConfigParser, options: Options) -> None:
        self.config, self.options, self.tree = config, options, _copy(config.get())
        if not (files := parser.config_files()):
            raise UserError("minutes needs to know the config's files. Start the run with monai.bundle.run.")
        first, *overlays = [Path(file).resolve() for file in files]
        listed, self.quick = first.with_name("minutes.json"), first.with_name("quick.json")
        if not listed.is_file():
            raise UserError(f"minutes needs {listed}. Copy it and quick.json from the bundle that this was made from.")
        self.is_quick = self.quick in overlays  # then the user has ruled out the others
        self.all = {name: own for name, own in read_json(listed).items() if own["quick"] or not self.is_quick}
        keys = (key for file in overlays if file != self.quick for key in ConfigParser.load_config_file(file))
        self.users = [id for id in (*map(_id, keys), *parser.overridden_ids()) if id in config]

    def use(self, name: str, overrides: Mapping[str, Any]) -> None:
        """Make the config that of this recipe with `overrides`, and read its options again. The user's ids win."""
        if name not in self.all:
            raise UserError(f"The plan was fitted with the recipe {name}, which is none of {', '.join(self.all)}.")
        recipe, config, users = self.all[name], self.config, ConfigParser(self.tree)
        quick = read_json(self.quick) if recipe["quick"] and not self.is_quick else {}
        tree = config.get()
        tree.clear()
        tree.update(_copy(self.tree))
        for key, value in (*quick.items(), *recipe.get("overrides", {}).items(), *overrides.items()):
            if not any(f"{_id(key)}::".startswith(f"{id}::") for id in self.users):
                is_planned = self.options.plan and key in WINNING_OPTIONS  # the user's plan says it
                opening.put(config, _id(key), "auto" if is_planned else _copy(value))
        for id in self.users:  # it may lie inside a part that the recipe has replaced
            try:
                opening.put(config, id, _copy(users[id]))
            except (LookupError, ValueError):
                raise UserError(
                    f"minutes tries the recipe of {self.quick}, which has no {id.replace('::', '#')}. Give the whole "
                    f"of {id.partition('::')[0]}, or leave minutes out."
                ) from None
        self.rebuild()
        with quietly():
            vars(self.options).update(vars(read_options()))

    def rebuild(self) -> None:
        opening.rebuild(self.config, keep=["options", "job", "data", "planner"])

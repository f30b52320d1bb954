"""What only MONAI's config parser knows."""

import os
import sys
from collections.abc import Collection
from typing import Any

from monai.bundle import ConfigParser
from monai.utils import ensure_tuple

from rankwise.bundle.callers import callers, current
from rankwise.described import as_json


def overridden_ids() -> list[str]:
    """The ids given on the command line, or as keywords to `monai.bundle.run` and its kin."""
    for frame in callers("scripts", "create_workflow", "run"):
        return [str(key).replace("#", "::") for key in frame.f_locals.get("_args", frame.f_locals.get("override", ()))]
    return []


def literal_list(id: str) -> list[Any] | None:
    """The list that a host application has put at `id`, where the bundle has an expression."""
    config = current()
    value = config.get(id) if config else None
    return value if isinstance(value, list) else None


def value_of(id: str) -> Any:
    """The value of an id that nothing refers to, such as one that MONAI or a host application adds. None if absent."""
    config = current()
    return config.get_parsed_content(id) if config and id in config else None


def parse_again(config: ConfigParser, keep: Collection[str]) -> None:
    """Have everything but `keep` built anew."""
    built = config.ref_resolver.resolved_content
    config.parse(reset=True)
    config.ref_resolver.resolved_content.update({id: built[id] for id in keep if id in built})


def described(config: ConfigParser, id: str) -> Any:
    """The config of something already built, with references followed and each expression beside its value."""
    raw = config.get(id)
    if isinstance(raw, dict):
        return {key: described(config, f"{id}::{key}") for key in raw if key not in ("_desc_", "_requires_")}
    if isinstance(raw, list):
        return [described(config, f"{id}::{index}") for index in range(len(raw))]
    if isinstance(raw, str) and raw.startswith("@"):
        return described(config, raw[1:])
    value = as_json(config.ref_resolver.resolved_content.get(id, raw))
    return {"_expression_": raw, "_value_": value} if isinstance(raw, str) and raw.startswith("$") else value


def config_files() -> list[str]:
    """Those given to `monai.bundle.run`."""
    files = next((frame.f_locals.get("config_file") for frame in callers("scripts", "run", "run_workflow")), None)
    return list(ensure_tuple(files)) if files else []


def provenance() -> dict[str, Any]:
    """What `rankwise pack` needs to know of a run: its config with overlays and overrides, and where its code lay."""
    config = current()
    tree = {id: value for id, value in (config.get() if config else {}).items() if id != "_meta_"}
    named = {"config_files": [os.path.basename(file) for file in files]} if (files := config_files()) else {}
    return {"config": as_json(tree), "python_path": [os.path.abspath(folder) for folder in sys.path], **named}

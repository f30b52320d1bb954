"""What only MONAI's config parser knows. It offers no hook, so it is found on the call stack; tests pin that."""

import json
import os
import sys
import traceback
from collections.abc import Collection
from typing import Any

from monai.bundle import ConfigParser


def current() -> ConfigParser | None:
    """The parser that is building or running the caller, if any."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "get_parsed_content" and isinstance(frame.f_locals.get("self"), ConfigParser):
            return frame.f_locals["self"]
    return None


def overridden_ids() -> list[str]:
    """The ids given on the command line, or as keywords to `monai.bundle.run` and its kin."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "create_workflow" and "_args" in frame.f_locals:
            return [str(key).replace("#", "::") for key in frame.f_locals["_args"]]
    return []


def literal_list(id: str) -> list[Any] | None:
    """The list that a host application has put at `id`, where the bundle has an expression."""
    config = current()
    value = config.get(id) if config else None
    return value if isinstance(value, list) else None


def rebuild(config: ConfigParser, stale: str, keep: Collection[str]) -> None:
    """If a host has already looked at `stale`, as `check_properties` does, have everything but `keep` built anew."""
    resolved = config.ref_resolver.resolved_content
    if stale in resolved:
        kept = {id: resolved[id] for id in keep if id in resolved}
        config.parse(reset=True)
        config.ref_resolver.resolved_content.update(kept)


def resolved_config(id: str) -> Any:
    """The config of something already built, as JSON with its references filled in. Other objects become `<Type>`."""
    config = current()
    if config is None or id not in config:
        return None

    def describe(id: str) -> Any:
        raw = config[id]
        if isinstance(raw, dict):
            return {key: describe(f"{id}::{key}") for key in raw if key not in ("_desc_", "_requires_")}
        if isinstance(raw, list):
            return [describe(f"{id}::{index}") for index in range(len(raw))]
        if isinstance(raw, str) and raw.startswith("@"):
            return describe(raw[1:])
        value = config.ref_resolver.resolved_content.get(id, raw)
        return json.loads(json.dumps(value, default=lambda other: f"<{type(other).__name__}>", skipkeys=True))

    return describe(id)


def describe(component: object) -> dict[str, Any] | None:
    config = current()
    if config is None:
        return None
    built = config.ref_resolver.resolved_content

    def walk(id: str) -> Any:
        raw = config[id]
        if isinstance(raw, dict):
            return {key: walk(f"{id}::{key}") for key in raw if key not in ("_desc_", "_requires_")}
        if isinstance(raw, list):
            return [walk(f"{id}::{index}") for index in range(len(raw))]
        if isinstance(raw, str) and raw.startswith("@"):
            return walk(raw[1:])
        value = json.loads(json.dumps(built.get(id, raw), default=lambda v: f"<{type(v).__name__}>", skipkeys=True))
        return {"_expression_": raw, "_value_": value} if isinstance(raw, str) and raw.startswith("$") else value

    ids = (id for id, value in built.items() if value is component and isinstance(config.get(id), dict))
    return next(map(walk, ids), None)


def value_of(id: str) -> Any:
    """The value of an id that nothing refers to, such as one that MONAI or a host application adds. None if absent."""
    config = current()
    return config.get_parsed_content(id) if config and id in config else None


def provenance() -> dict[str, Any]:
    """What `rankwise pack` needs to know of a run: its config with overlays and overrides, and where its code lay."""
    config = current()
    tree = {id: value for id, value in (config.get() if config else {}).items() if id != "_meta_"}
    text = json.dumps(tree, default=lambda other: f"<{type(other).__name__}>", skipkeys=True)
    return {"config": json.loads(text), "python_path": [os.path.abspath(folder) for folder in sys.path]}

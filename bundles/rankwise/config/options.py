"""The top-level options of a bundle: what the user meant by them, and whether they can work."""

import json
import logging
import math
import os
import re
import sys
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from fire.parser import DefaultParseValue
from jsonschema import Draft202012Validator
from monai.bundle.properties import InferProperties, TrainProperties

from rankwise.config import parser, schema
from rankwise.errors import UserError
from rankwise.runtime import failure

logger = logging.getLogger(__name__)

# Ids that nothing in a config refers to, because MONAI or a host application reads or sets them.
ENTRY_POINTS = {
    *("_meta_", "imports", "initialize", "run", "finalize", "train", "validate", "network", "displayable_configs"),
    *("tracking_uri", "experiment_name", "run_name", "save_execute_config", "is_not_rank0"),
    *("config_file", "meta_file", "logging_file", "tracking", "init_id", "run_id", "final_id"),
    *("workflow_type", "properties_path", "use_gpu", "amp"),
    *(entry["id"] for entry in (*TrainProperties.values(), *InferProperties.values())),  # type: ignore[index]
}
# What other tools call our options.
OTHER_NAMES = {"batch_size": "global_batch_size", "lr": "learning_rate", "roi_size": "patch_size", "out": "output_dir"}
WORDS = {"true": True, "false": False, "null": None, "none": None}


class Options(SimpleNamespace):
    """Checked options, as attributes. Those that a bundle does not list have the schema's default."""


def read_options(**given: Any) -> Options:
    failure.explain_uncaught_errors()
    specs = schema.load("options")["properties"]
    _refuse_unknown_keys(given)
    _interpret_other_overrides(given)
    values = {name: spec.get("default") for name, spec in specs.items()}
    for name, raw in given.items():
        if name not in specs:
            raise UserError(
                f"Unknown option {name}.{schema.did_you_mean(name, specs)} Keep your own keys out of `options`."
            )
        if _typed(name) == "None" and any(word.startswith("--config_file") for word in sys.argv):
            raw = "null"  # MONAI drops an override that fire has read as None
        if name == "device":
            raw = str(raw)
        values[name] = value = interpret(name, raw, specs[name])
        if not Draft202012Validator(specs[name]).is_valid(value) or (
            isinstance(value, float) and not math.isfinite(value)
        ):
            raise UserError(f"Option {name} cannot be {raw!r}. Set it to {specs[name]['expects']}.")
    return Options(**values)


def interpret(name: str, value: Any, spec: dict[str, Any]) -> Any:
    """Undo what fire and MONAI's parser do to a value on its way here."""
    kind = spec.get("format")
    if kind in ("path", "paths", "text"):
        value = _as_typed(name, value, as_list=kind == "paths")
    if isinstance(value, str) and value.lower() in WORDS and (kind is None or WORDS[value.lower()] is None):
        value = WORDS[value.lower()]
        return [] if value is None and name == "mirror_axes" else value
    if value is None:
        return [] if name == "mirror_axes" else None
    if kind == "names":
        return [str(part).strip() for part in _parts(value)] if not isinstance(value, bool) else value
    if kind == "paths":
        if isinstance(value, str) and not os.path.exists(_path(value)):
            value = [part.strip(" '\"") for part in value.strip("[]").split(",")]  # fire leaves a/b,c/d as text
        return [_path(part) for part in (value if isinstance(value, list | tuple) else [value])]
    if kind == "path" and isinstance(value, str | int | float | os.PathLike) and not isinstance(value, bool):
        return _path(value)
    if isinstance(value, str) and kind is None and re.fullmatch(r"\d+([ x,]+\d+)+", value):
        value = [int(number) for number in re.findall(r"\d+", value)]
    if isinstance(value, str) and kind is None and re.fullmatch(r"[\d.]+(e[-+]?\d+)?", value, re.I):
        with suppress(ValueError):
            value = float(value)  # as YAML leaves 1e-4, and fire 007
    if isinstance(value, float) and value.is_integer() and "integer" in json.dumps(spec):
        value = int(value)
    if type(value) is int and name in ("patch_size", "mirror_axes"):
        return [value] * (3 if name == "patch_size" else 1)
    return list(value) if isinstance(value, tuple) else value


def _parts(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else str(value).strip("[]").split(",")


def _typed(name: str) -> str | None:
    typed = None
    for word, following in zip(sys.argv, [*sys.argv[1:], ""], strict=False):
        flag, equals, text = word.partition("=")
        if flag.startswith("--") and flag[2:].replace("-", "_") == name:
            typed = text if equals else following
    return typed


def _as_typed(name: str, value: Any, as_list: bool) -> Any:
    """The text on the command line, if this value came from there: fire reads 2024.10 as 2024.1 and a#b as a."""
    typed = _typed(name)
    if typed and typed[0] not in ("'\"[(" if as_list else "'\""):
        parsed = DefaultParseValue(typed)
        if (parsed.replace("#", "::") if isinstance(parsed, str) else parsed) == value:
            return typed
    return value


def _path(value: Any) -> str:
    path = os.path.expanduser(str(value))
    # MONAI's parser turns every # into ::, which real paths hardly ever hold.
    return os.path.abspath(path if os.path.exists(path) else path.replace("::", "#"))


def _interpret_other_overrides(options: dict[str, Any]) -> None:
    """fire leaves `--loss#sigmoid false` as text, which a component would take for true."""
    config = parser.current()
    if config is None:
        return
    for id in parser.overridden_ids():
        if id not in options and id in config and config[id] in ("true", "false", "null"):
            parent, _, key = id.rpartition("::")
            holder, value = config[parent], WORDS[config[id]]
            # Assigning through the parser would reset it, in the middle of its work.
            holder[int(key) if isinstance(holder, list) else key] = value
            config.ref_resolver.items[id].update_config(value)


def _refuse_unknown_keys(options: dict[str, Any]) -> None:
    """MONAI adds a misspelt override to the config and ignores it. Find the keys that nothing uses."""
    config = parser.current()
    if config is None:
        return
    tree = config.get()
    references = re.findall(r"@(\w+(?:::\w+)?)", json.dumps(tree, default=str, skipkeys=True))
    used = {*references, *(id.partition("::")[0] for id in references), *ENTRY_POINTS}
    ids = [*tree, *(f"{group}::{key}" for group in ("train", "validate") for key in tree.get(group, ()))]
    overridden = parser.overridden_ids()
    for id in ids:
        if id in used:
            continue
        if id in schema.load("options")["properties"]:
            if id in overridden:
                raise UserError(f"Option {id} does nothing in these config files. Leave it out.")
            continue  # an overlay such as quick.json may serve several tasks
        hint = schema.did_you_mean(OTHER_NAMES.get(id, id), sorted({*options, *(k for k in ids if k in used)}))
        if id in overridden or (hint and not str(config[id]).startswith(("$", "@"))):  # an expression may be a helper
            raise UserError(f"Unknown option {id.replace('::', '#')}.{hint or ' The bundle lists its options first.'}")
        logger.warning("The config key %s is not used.%s", id, hint)

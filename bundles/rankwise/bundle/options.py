"""The top-level options of a bundle: what the user meant by them, and whether they can work."""

import json
import math
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from fire.parser import DefaultParseValue
from jsonschema import Draft202012Validator

from rankwise import migrations, schema
from rankwise.bundle import keys, opening, parser
from rankwise.errors import UserError
from rankwise.segmentation.options import Options
from rankwise.segmentation.plan import presets

WORDS = {**opening.WORDS, "none": None}


def read_options(**given: Any) -> Options:
    """The checked options. Those not `given` are the config's top-level keys of their names, or else the defaults."""
    specs = schema.load("options")["properties"]
    if config := opening.open_config():
        given = {name: parser.value_of(name) for name in keys.check(config, given)} | given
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
    if values["gpu_memory_gb"] == "auto":
        values["gpu_memory_gb"] = presets.MEMORY_GB.get(values["preset"], presets.DEFAULT_MEMORY_GB)
    if values["quick_plan"] == "auto":
        values["quick_plan"] = migrations.quick_plan(Path(values["output_dir"] or "."))
    if values["strided"] == "auto":
        values["strided"] = not config or config.get("network_def::_target_") == "rankwise.build_network"
    if values["pretrained"] and (weights := Path(values["pretrained"], "models", "model.pt")).is_file():
        values["pretrained"] = str(weights)
    amp, precision = values["amp"], values["precision"]
    if amp is not None and precision != "auto" and amp == (precision == "fp32"):
        raise UserError(f"amp is {json.dumps(amp)}, but precision is {precision}. Leave one of them out.")
    return Options(**values | ({"precision": "fp32"} if amp is False else {}))


def interpret(name: str, value: Any, spec: dict[str, Any]) -> Any:
    """Undo what fire and MONAI's parser do to a value on its way here."""
    kind = spec.get("format")
    if kind in ("path", "paths", "text", "names"):
        value = _as_typed(name, value, as_list=kind in ("paths", "names"))
    if isinstance(value, str) and value.lower() in WORDS and (kind is None or WORDS[value.lower()] is None):
        value = WORDS[value.lower()]
        return [] if value is None and name == "mirror_axes" else value
    if value is None:
        return [] if name == "mirror_axes" else None
    if kind == "names":
        return [str(part) for part in _parts(value)] if not isinstance(value, bool) else value
    if kind == "paths":
        if isinstance(value, str) and not os.path.exists(_path(name, value)):
            value = [part.strip("'\"") for part in _parts(value)]  # fire leaves a/b,c/d as text
        return [_path(name, part) for part in (value if isinstance(value, list | tuple) else [value])]
    if kind == "path" and isinstance(value, str | int | float | os.PathLike) and not isinstance(value, bool):
        return _path(name, value)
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
    if isinstance(value, list | tuple):
        return list(value)
    return [part.strip() for part in re.sub(r"^\[(.*)\]$", r"\1", str(value)).split(",")]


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
    if not typed:
        return value
    parsed = DefaultParseValue(typed)
    if _as_monai_has(parsed) != value:
        return value
    is_literal = typed[0] in "'\"" or (as_list and typed[0] in "[(" and isinstance(parsed, list | tuple))
    return parsed if is_literal else typed


def _as_monai_has(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_monai_has(inner) for inner in value]
    return value.replace("#", "::") if isinstance(value, str) else value


def _path(name: str, value: Any) -> str:
    path = os.path.expanduser(str(value))
    # MONAI's parser turns every # into ::, which real paths hardly ever hold.
    return os.path.abspath(path if os.path.exists(path) or "::" in (_typed(name) or "") else path.replace("::", "#"))

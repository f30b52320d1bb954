"""A preprocessing chain as data: a list of class names with their arguments, in JSON.

Some values have a meaning of their own. `{"_plan_": NAME}` is that field of the plan, `{"_lambda_": TEXT}` a function
that only does arithmetic, `{"_dtype_": NAME}` a number type, and `{"_opaque_": TEXT}` what JSON could not hold.
"""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rankwise.reading import read_json

Chain = list[dict[str, Any]]
Describe = Callable[[Any], dict[str, Any] | None]

BUNDLES = ("dynunet_ddp", "swin_unetr_brats", "swin_unetr_btcv", "swin_unetr_pretrain")
DTYPES = {
    f"{prefix}.{name}": getattr(module, name)
    for prefix, module in (("torch", torch), ("np", np), ("numpy", np))
    for name in ("uint8", "int16", "int32", "int64", "float16", "float32", "float64")
}
_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop, ast.Load)


# The arguments that `from_plan` gives our components, with the fields of the plan that they are.
PLANNED = {
    "LoadCased": {"channels": "in_channels", "labels": "labels", "orientation": "orientation"},
    "Normalized": {"rules": "normalization"},
    "Resampled": {"spacing": "spacing", "interpolation": "interpolation", "masked_channels": "masked_channels"},
    "Compactd": {"labels": "labels"},
    "SlidingWindow": {"patch_size": "patch_size", "channels": "out_channels"},
}


def planned(name: str) -> dict[str, Any]:
    """One of our components, as its `from_plan` builds it."""
    return {"_target_": f"rankwise.{name}", **{key: {"_plan_": field} for key, field in PLANNED.get(name, {}).items()}}


def stock(bundle: str) -> Chain | None:
    """The chain in the `train.json` of one of `BUNDLES`. None for any other, and for one that is not at hand."""
    home = Path(__file__).parents[3]  # a checkout's bundles, an installation's packages, or a bundle that carries us
    for root in (home / bundle, home / "rankwise_tools/bundles" / bundle, home) if bundle in BUNDLES else ():
        if (file := root / "configs/train.json").is_file() and "preprocessing" in (config := read_json(file)):
            return of_config(config)
    return None


def arithmetic(text: str) -> Callable | None:
    """The function `lambda x: ...`, if it holds only its one argument, numbers and operators."""
    try:
        tree = ast.parse(text.strip(), mode="eval")
    except (SyntaxError, ValueError):
        return None
    if not isinstance(tree.body, ast.Lambda) or not (name := ast.unparse(tree.body.args)).isidentifier():
        return None
    for node in ast.walk(tree.body.body):
        is_number = isinstance(node, ast.Constant) and type(node.value) in (int, float)
        if not (is_number or isinstance(node, _ARITHMETIC) or (isinstance(node, ast.Name) and node.id == name)):
            return None
    return eval(compile(tree, "<plan>", "eval"), {"__builtins__": {}})


def as_data(config: Any) -> Any:
    """From a described config, whose expressions are `{"_expression_": text, "_value_": value or "<Type>"}`."""
    if isinstance(config, list):
        return [as_data(inner) for inner in config if not _is_disabled(inner)]
    if not isinstance(config, dict):
        return {"_opaque_": config} if isinstance(config, str) and re.fullmatch(r"<[A-Za-z_]\w*>", config) else config
    if "_expression_" not in config:
        dropped = ("_desc_", "_requires_", "_disabled_")
        data = {key: as_data(inner) for key, inner in config.items() if key not in dropped and not _is_disabled(inner)}
        if name := re.fullmatch(r"rankwise\.(\w+)\.from_plan", str(data.get("_target_"))):
            return planned(name[1]) | {key: value for key, value in data.items() if key not in ("_target_", "plan")}
        return data
    text, value = config["_expression_"].removeprefix("$").strip(), config["_value_"]
    if field := re.fullmatch(r"@active_plan\.(\w+)", text):
        return {"_plan_": field[1]}
    if text in DTYPES or arithmetic(text):
        return {"_dtype_" if text in DTYPES else "_lambda_": text}
    # JSON turns a dictionary's keys into text, so one that was computed may not be what it seems.
    return {"_opaque_": text} if re.search(r'"<[A-Za-z_]\w*>"|{"', json.dumps(value)) else value


def _is_disabled(config: Any) -> bool:
    flag = as_data(config.get("_disabled_")) if isinstance(config, dict) else None
    return flag.strip().lower() == "true" if isinstance(flag, str) else bool(flag)


def as_configured(config: dict[str, Any], id: str) -> Any:
    """What stands at `id` in a config that is not running, as data."""
    return as_data(_described(config[id], config))


def of_config(config: dict[str, Any], id: str = "preprocessing") -> Chain:
    return flattened(as_configured(config, id))


def _described(value: Any, config: dict[str, Any]) -> Any:
    """Part of a config that is not running: references are followed, and nothing is evaluated."""
    if isinstance(value, dict):
        described = {key: _described(inner, config) for key, inner in value.items()}
        if isinstance(as_data(described.get("_disabled_")), dict):
            return {"_opaque_": f"_disabled_: {value['_disabled_']}"}
        return described
    if isinstance(value, list):
        return [_described(inner, config) for inner in value]
    if not isinstance(value, str) or not value.startswith(("$", "@")):
        return value
    with suppress(LookupError, TypeError, ValueError, SyntaxError):
        if id := re.fullmatch(r"\$?@(?:options\.)?(\w+((#|::)\w+)*)", value):
            found: Any = config
            for part in re.split("#|::", id[1]):
                found = found[int(part) if isinstance(found, list) else part]
            return _described(found, config)
        return {"_expression_": value, "_value_": json.loads(json.dumps(_literal(value[1:], config)))}
    return {"_expression_": value, "_value_": "<unknown>"}


def _literal(text: str, config: dict[str, Any]) -> Any:
    """A literal, or `A if @options.NAME else B` of literals and a switch."""
    if switch := re.search(r" if (@options\.\w+) else ", text):
        tree = ast.parse(text.replace(switch[1], "switch", 1), mode="eval").body
        is_on = _described(switch[1], config)
        if isinstance(tree, ast.IfExp) and ast.unparse(tree.test) == "switch" and isinstance(is_on, bool):
            return ast.literal_eval(tree.body if is_on else tree.orelse)
    return ast.literal_eval(text)


def flattened(step: Any) -> Chain:
    if isinstance(step, list):
        return [inner for part in step for inner in flattened(part)]
    if not isinstance(step, dict) or "_target_" not in step:
        return [step if isinstance(step, dict) and "_opaque_" in step else {"_opaque_": json.dumps(step)}]
    is_chain = str(step["_target_"]).rpartition(".")[2] in ("Compose", "Preprocessing", "Postprocessing")
    return flattened(step.get("transforms", [])) if is_chain else [step]

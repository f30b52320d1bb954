"""A component's config as JSON. An expression in it is `{"_expression_": text, "_value_": what it gave}`."""

import json
from typing import Any


def as_json(value: Any) -> Any:
    """What JSON cannot hold becomes `<Type>`."""
    return json.loads(json.dumps(value, default=lambda other: f"<{type(other).__name__}>", skipkeys=True))


def values_of(described: Any) -> Any:
    """With each expression's value in its place."""
    if isinstance(described, dict):
        return described["_value_"] if "_expression_" in described else {k: values_of(v) for k, v in described.items()}
    return [values_of(inner) for inner in described] if isinstance(described, list) else described

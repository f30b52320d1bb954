"""What must stay the same for a resumed run to be the same run.

Components are known by their role and their arguments' values. So ids may be renamed, parts moved or nested, and
defaults written out, between two parts of a run.
"""

import inspect
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rankwise.core.cache import fingerprint
from rankwise.core.engine.trainer import Trainer
from rankwise.described import as_json, values_of
from rankwise.segmentation.plan import chain
from rankwise.segmentation.plan.build import locate_class

Settings = dict[str, Any]
MOST_DIFFERENCES = 4
CHAINS = ("preprocessing", "patch_transforms", "device_transforms")


def collect(trainer: Trainer, components: Settings) -> Settings:
    """Options come before what follows from them, so that the first difference named is the one that the user made."""
    job, plan = trainer.job, trainer.plan.to_json()
    options = job.options
    settings = {name: getattr(options, name) for name in ("preset", "seed", "learning_rate", "lr_interval")}
    settings |= trainer.cases
    settings |= {name: plan.pop(name) for name in ("global_batch_size", "patch_size", "mirror_axes")}
    settings["steps_per_epoch"] = trainer.loader.steps_per_epoch
    settings |= {"ema_decay": options.ema_decay or None, "oversample_rare": options.oversample_rare}
    settings["cache_mode"] = "partitioned" if options.cache_mode == "partitioned" else "shared or off"
    settings["pretrained"] = options.pretrained and fingerprint.of_file(Path(options.pretrained), None)[:12]
    settings |= trainer.gentle_start.settings()
    left_out = ("data", "format_version", "chain", "unitless_spacing")
    settings["plan"] = {key: value for key, value in plan.items() if key not in left_out}

    def filled(part: Any) -> Any:
        match part:
            case {"_plan_": name}:
                return getattr(trainer.plan, name)
            case {"_expression_": text} if "lambda" in text and part["_value_"] == "<function>":
                return {"_lambda_": text.removeprefix("$").strip()}
            case {"_expression_": _}:
                return part["_value_"]
            case {"_opaque_": text}:
                return {"_lambda_": text} if "lambda" in text else "<object>"
            case dict():
                return {key: filled(inner) for key, inner in part.items()}
        return [filled(inner) for inner in part] if isinstance(part, list) else part

    def describe(part: Any) -> Any:
        if isinstance(part, list):
            return [describe(inner) for inner in part]
        return part if part is None or isinstance(part, int | float | str) else job.describe(part) or part

    parts = {role: describe(part) for role, part in trainer.recipe.items()}
    known = trainer.preprocessing.chain or []
    parts["preprocessing"] = [*known, *map(chain.as_data, describe(trainer.preprocessing.steps[len(known) :]))]
    others = {id: values_of(part) for id, part in components.items() if id not in (*parts, "extra_transforms")}
    return dict(as_json({**settings, **filled(parts), **others}))


def of_format_1(saved: Settings, now: Settings) -> Settings:
    """Those held the config's ids as they stood, and only the ones that its `Checkpointer` listed."""
    settings = {**now, "key_metric": None, **{id: value for id, value in saved.items() if id in now}}
    if "patch_transforms" in saved:
        settings["patch_transforms"] = [saved["patch_transforms"], saved.get("extra_transforms") or []]
    return settings


def class_name(part: Any) -> str | None:
    return str(part["_target_"]).rpartition(".")[2] if isinstance(part, dict) and "_target_" in part else None


def _steps(part: Any) -> list[Any]:
    if isinstance(part, list):
        return [step for inner in part for step in _steps(inner)]
    if class_name(part) and str(part.get("_disabled_")).lower() == "true":
        return []
    is_chain = class_name(part) in ("Compose", "Preprocessing") and "transforms" in part
    return _steps(part["transforms"]) if is_chain else [part]


def _with_defaults(before: Settings, now: Settings) -> list[Settings]:
    """Two configs of one class. Only the running config's is imported."""
    kind = locate_class(now["_target_"]) if isinstance(now["_target_"], str) else None
    parameters = inspect.signature(kind).parameters.values() if callable(kind) else ()
    defaults = {one.name: as_json(one.default) for one in parameters if one.default is not one.empty}
    return [{**defaults, **side, "_target_": None, "_disabled_": None} for side in (before, now)]


def differences(before: Any, now: Any, place: str = "") -> Iterator[str]:
    if place in CHAINS or place.endswith("#transforms"):
        before, now = _steps(before), _steps(now)
    unknown = [side for side in (before, now) if isinstance(side, str) and re.fullmatch(r"<\w+>", side)]
    # What an expression made is known only by its type, which says nothing against a config of it.
    if before == now or (unknown and (dict in (type(before), type(now)) or "<object>" in unknown)):
        return
    if class_name(now) and class_name(before) == class_name(now):
        before, now = _with_defaults(before, now)
    if place.startswith("data#"):
        change = "is new" if before is None else "is gone" if now is None else "has changed"
        yield f"in the data, the case {place.removeprefix('data#')} {change}"
    elif place.startswith("undrawn#"):
        lacked, lacks = (", ".join(names or ["no class"]) for names in (before, now))
        yield f"in annotated, the case {place.removeprefix('undrawn#')} lacked {lacked} and now lacks {lacks}"
    elif place.startswith("grids#"):
        # Headers are rounded, and otherwise so in another axis order or file form.
        if before and now and not np.allclose(before, now, rtol=1e-5, atol=1e-4 * np.abs(now)[:, :3].max()):
            yield f"in the data, the case {place.removeprefix('grids#')} has another spacing, direction or origin"
    elif isinstance(before, dict) and isinstance(now, dict):
        for key in dict.fromkeys([*now, *before]):
            yield from differences(before.get(key), now.get(key), f"{place}#{key}".lstrip("#"))
    elif (
        isinstance(before, list)
        and isinstance(now, list)
        and len(before) == len(now)
        and any(isinstance(part, dict) for part in before + now)
    ):
        for index, pair in enumerate(zip(before, now, strict=True)):
            yield from differences(*pair, f"{place}#{index}")
    else:
        yield f"{place} was {json.dumps(before)[:120]} and is now {json.dumps(now)[:120]}"

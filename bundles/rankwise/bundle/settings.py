"""What must stay the same for a resumed run to be the same run.

Components are known by their role and their arguments' values. So ids may be renamed, parts moved or nested, and
defaults written out, between two parts of a run.
"""

import inspect
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rankwise import migrations
from rankwise.core.cache import fingerprint
from rankwise.core.handlers import code
from rankwise.core.handlers.checkpointer import Recipe
from rankwise.described import as_json, values_of
from rankwise.segmentation.plan import chain
from rankwise.segmentation.plan.build import locate_class

Settings = dict[str, Any]
CHAINS = ("preprocessing", "patch_transforms", "device_transforms")


class RunSettings(Recipe):
    """The recipe of one of our bundles.

    Args:
        components: further ids in the config whose arguments must not change between the parts of a run.
    """

    def __init__(self, job: Any, lr_scheduler: Any, validator: Any, components: Sequence[str] = ()) -> None:
        self.job, self.ids, self.source = job, components, str(job.provenance["config"])
        self.parts = {"lr_scheduler": lr_scheduler, "key_metric": getattr(validator, "key", None)}

    def describe(self, engine: Any) -> Settings:
        loader = engine.loader
        parts = {"max_grad_norm": engine.max_grad_norm, "network_def": engine.network, "loss": engine.loss_function}
        parts |= {"optimizer": engine.optimizer, "patch_transforms": loader.stages.patch}
        parts |= {"device_transforms": loader.stages.device, "patches_per_case": loader.patches_per_case}
        settings = collect(loader, parts | self.parts, {id: self.job.describe(id) for id in self.ids})
        return {**settings, **engine.gradient.gentle_start.settings(), "precision": self.job.options.precision}

    def upgrade(self, saved: Settings) -> Settings:
        return migrations.checkpoint(saved, self.job.models_dir)

    def differences(self, saved: Settings, now: Settings, engine: Any) -> Iterator[str]:
        if "data" not in saved["settings"]:
            return iter(["it is not a run of one of rankwise's own bundles"])
        before, now = migrations.comparable(saved, now, engine.plan)
        before = {key: before.get(key, value) for key, value in now.items()}  # `components` may have changed
        if engine.state.max_epochs != saved["engine"]["max_epochs"]:  # the schedule's numbers follow its length
            for side in (before, now):
                side["lr_scheduler"] = class_name(side.get("lr_scheduler"))
        if (scale := self.job.options.batch_scale) != "auto":  # which keeps what the run began with
            before["batch_scale"], now["batch_scale"] = saved["engine"]["loader"]["batch_scale"], scale
        if before["precision"] != now["precision"]:  # `auto` may mean something else on other hardware
            before["precision"], now["precision"] = saved["engine"]["precision"], self.job.precision
        return differences(before, now)


def collect(loader: Any, recipe: Settings, components: Settings) -> Settings:
    """Options come before what follows from them, so that the first difference named is the one that the user made."""
    job, plan = loader.job, loader.plan.to_json()
    options = job.options
    settings = {name: getattr(options, name) for name in ("preset", "seed", "learning_rate", "lr_interval")}
    settings |= loader.planner.data.identity()
    settings |= {name: plan.pop(name) for name in ("global_batch_size", "patch_size", "mirror_axes")}
    settings["steps_per_epoch"] = loader.steps_per_epoch
    settings |= {"ema_decay": options.ema_decay or None, "oversample_rare": options.oversample_rare}
    settings["unlabelled"] = loader.planner.data.unlabelled.digest
    settings["cache_mode"] = "partitioned" if options.cache_mode == "partitioned" else "shared or off"
    settings["pretrained"] = options.pretrained and fingerprint.of_file(Path(options.pretrained), None)[:12]
    left_out: tuple[str, ...] = (
        "data",
        "format_version",
        "chain",
        "dicom",
        "unitless_spacing",
        "unitless_nrrd_spacing",
    )
    left_out += ("quick", "budget")  # they count by what the config makes of them
    settings["plan"] = {key: value for key, value in plan.items() if key not in left_out}

    def filled(part: Any) -> Any:
        match part:
            case {"_plan_": name}:
                return getattr(loader.plan, name)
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

    parts = {role: describe(part) for role, part in recipe.items()}
    known = loader.preprocessing.chain or []
    parts["preprocessing"] = [*known, *map(chain.as_data, describe(loader.preprocessing.steps[len(known) :]))]
    others = {id: values_of(part) for id, part in components.items() if id not in (*parts, "extra_transforms")}
    return dict(as_json({**settings, **filled(parts), **others}))


def class_name(part: Any) -> str | None:
    return str(part["_target_"]).rpartition(".")[2] if isinstance(part, dict) and "_target_" in part else None


def _home(part: Settings) -> str:
    """The module of a class, unless that is a library's, which may have several names for it."""
    module = str(part["_target_"]).rpartition(".")[0]
    return "" if module.partition(".")[0] in ("rankwise", "monai", "torch") else module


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
    if class_name(now) and class_name(before) == class_name(now) and _home(before) == _home(now):
        before, now = _with_defaults(before, now)
    if place == "code":
        yield from code.changes(before or {}, now or {})
    elif place.startswith("data#"):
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

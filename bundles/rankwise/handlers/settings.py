"""What must stay the same for a resumed run to be the same run."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rankwise.engine.trainer import Trainer
from rankwise.store import fingerprint

Settings = dict[str, Any]
MOST_DIFFERENCES = 4


def collect(trainer: Trainer, components: Settings) -> Settings:
    """Options come before what follows from them, so that the first difference named is the one that the user made."""
    options, data, plan = trainer.job.options, trainer.planner.data, trainer.loader.plan.to_json()
    settings = {name: getattr(options, name) for name in ("seed", "learning_rate", "lr_interval")}
    settings["fold"] = data.fold
    settings["data"] = {name: [r.image_digest, r.label_digest] for name, r in data.checked.records.items()}
    settings["split"] = {case.name: side for side in ("train", "val") for case in data.part(side)}
    settings |= {name: plan.pop(name) for name in ("global_batch_size", "patch_size", "mirror_axes")}
    settings["steps_per_epoch"] = trainer.state.epoch_length
    settings["cache_mode"] = "partitioned" if options.cache_mode == "partitioned" else "shared or off"
    settings["pretrained"] = options.pretrained and fingerprint.of_file(Path(options.pretrained), None)[:12]
    settings["plan"] = {key: value for key, value in plan.items() if key not in ("data", "format_version", "chain")}
    settings["max_grad_norm"] = trainer.max_grad_norm
    if isinstance(chain := components.get("preprocessing"), dict) and chain.get("_target_") == "rankwise.Preprocessing":
        components = {**components, "preprocessing": {"_target_": "Compose", "transforms": chain["transforms"]}}
    return dict(json.loads(json.dumps({**settings, **components})))


def differences(before: Any, now: Any, place: str = "") -> Iterator[str]:
    if before == now:
        return
    if place.startswith("data#"):
        change = "is new" if before is None else "is gone" if now is None else "has changed"
        yield f"in the data, the case {place.removeprefix('data#')} {change}"
    elif isinstance(before, dict) and isinstance(now, dict):
        for key in dict.fromkeys([*now, *before]):
            yield from differences(before.get(key), now.get(key), f"{place}#{key}".lstrip("#"))
    elif isinstance(before, list) and isinstance(now, list) and len(before) == len(now) and isinstance(now[0], dict):
        for index, pair in enumerate(zip(before, now, strict=True)):
            yield from differences(*pair, f"{place}#{index}")
    else:
        yield f"{place} was {json.dumps(before)[:120]} and is now {json.dumps(now)[:120]}"

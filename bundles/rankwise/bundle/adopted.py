"""What the overlay of `rankwise adopt` needs from the config parser."""

import json
import os
import re
from typing import Any

from rankwise.bundle import callers
from rankwise.core.handlers.checkpointer import Recipe
from rankwise.core.ranks import process, world
from rankwise.core.ranks.seeds import set_seeds

ARGUMENTS = ["network", "optimizer", "loss_function", "train_data_loader", "inferer", "prepare_batch", "amp"]
ARGUMENTS += ["accumulation_steps", "max_grad_norm", "job::precision"]
# Where a run is and how fast it goes. The data is compared by its content instead.
FREE = re.compile(
    r"(.*::)?(device|bundle_root|\w+_dir|num_workers|cache_\w+|pin_memory|persistent_workers|prefetch_factor|progress)"
)


def open_adopted(seed: int | None = None) -> None:
    """Under `python -m monai.bundle run`, end a failure on its cause. `seed` fixes the initial weights."""
    if seed is not None:
        set_seeds(seed)
    if callers.is_command():
        process.own()
    config: Any = callers.current()
    for id in list(config.ref_resolver.items) if world.current().size > 1 else ():
        if id.endswith("::save_dir") and (folder := config.get_parsed_content(id)):
            os.makedirs(os.path.expanduser(folder), exist_ok=True)  # or ranks race for it in `CheckpointSaver`


class AdoptedRecipe(Recipe):
    """The config of what decides the steps of the id `trainer`, and its best weights, with all that it refers to."""

    def __init__(self, trainer: str) -> None:
        config: Any = callers.current()
        pending, self.values, self.source = [f"{trainer}::{name}" for name in ARGUMENTS], {}, str(config.get())
        ids = config.ref_resolver.items
        pending += [id for id in ids if id.endswith(("::lr_scheduler", "::key_val_metric"))]
        pending += [id.removesuffix("::load_path") for id in ids if id.endswith("::load_path")]  # the first weights
        for id in pending:
            if FREE.fullmatch(id) or (value := config.get(id)) is None:
                continue
            if isinstance(value, dict):
                is_dataset = "Dataset" in str(value.get("_target_"))
                inner = [f"{id}::{key}" for key in value if not (is_dataset and key in ("data", "_target_"))]
            elif isinstance(value, list) and any(isinstance(part, dict | str) for part in value):
                inner = [f"{id}::{index}" for index in range(len(value))]
            else:
                self.values[re.sub(r"(?<=handlers)::\d+", "", id).replace("::", "#")] = json.loads(
                    json.dumps(value, default=str)
                )
                inner = re.findall(r"@(\w+(?:::\w+)*)", value) if str(value).startswith(("$", "@")) else []
            pending += [one for one in inner if one not in pending]

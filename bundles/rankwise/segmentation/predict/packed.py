"""A packed bundle's weights and settings, read from its `inference.json` as data."""

import re
from pathlib import Path
from typing import Any

from rankwise import migrations, schema
from rankwise.errors import UserError
from rankwise.reading import read_json
from rankwise.segmentation.plan import chain
from rankwise.segmentation.predict.stored import OPTIONS, PARTS, Settings, checked
from rankwise.text import quoted, unquoted

MIRRORING = "$@active_plan.mirror_axes if @options.tta else []"


def _config(file: Path) -> dict[str, Any]:
    """With keys such as `inferer#overlap` in their places, and every option at the top."""
    config = {name: spec.get("default") for name, spec in schema.load("options")["properties"].items()}
    for id, value in migrations.with_todays_names(read_json(file)).items():
        holder: Any = {"": config}
        place: Any = ""
        try:
            for part in re.split("#|::", id.removeprefix("+")):
                holder = holder[place]
                place = int(part) if isinstance(holder, list) else part
            if id.startswith("+"):
                value = holder[place] + value if isinstance(value, list) else holder[place] | value
            holder[place] = value
        except (LookupError, TypeError, ValueError):
            raise UserError(f"{file} sets {id}, which has no place in it. Correct that key.") from None
    given = config["options"] if isinstance(config.get("options"), dict) else {}
    return config | {name: value for name, value in given.items() if value != f"@{name}"}


def read(root: Path) -> tuple[list[Path], Settings]:
    config = _config(file := root / "configs" / "inference.json")
    listed = config["checkpoint"] or "$@bundle_root + '/models/model.pt'"
    inside = [
        re.fullmatch(r"\$@bundle_root \+ '/([^']+)'", str(text))
        for text in (listed if isinstance(listed, list) else [listed])
    ]
    if config["plan"] or not all(inside):
        raise UserError(f"{file} names a plan or a checkpoint outside the bundle. Give the model.pt itself.")
    for name in ("largest_component", "modality"):
        if isinstance(config[name], str):
            config[name] = quoted(unquoted(config[name]).split(","))
    evaluator = config.get("evaluator")
    if isinstance(evaluator, dict) and (axes := evaluator.get("mirror_axes", [])) != MIRRORING:
        config |= {"tta": bool(axes), "mirror_axes": axes or config["mirror_axes"]}
    if config["amp"] is False:
        config["precision"] = "fp32"
    if isinstance(config["mirror_axes"], str) and config["mirror_axes"].lower() in ("none", "null"):
        config["mirror_axes"] = []
    if type(config["patch_size"]) is int:
        config["patch_size"] = [config["patch_size"]] * 3
    settings = {name: checked(name, unquoted(config[name])) for name in OPTIONS}
    settings |= {id: chain.of_config(config, id=id) for id in PARTS if id in config}
    return [root / found[1] for found in inside if found], settings

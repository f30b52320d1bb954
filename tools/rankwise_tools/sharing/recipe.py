"""How a model was trained and how it predicts, in the words of its card."""

from collections.abc import Sequence
from typing import Any

from monai.utils import ensure_tuple

from rankwise.reading import read_json
from rankwise.segmentation.plan.plan import Plan
from rankwise.segmentation.transforms.restore import FOREGROUND
from rankwise.text import unquoted
from rankwise_tools import catalogue
from rankwise_tools.sharing.own_code import texts_in
from rankwise_tools.sharing.trained import Trained

# A schedule of under this share of the recipe's epochs is no longer that recipe.
SHORT_SHARE = 0.25
PLAIN_STEPS = ("Postprocessing", "Compose", "Restored", "KeepLargestComponentd")


def _count(model: Trained) -> int | None:
    fold, path = model.plan.data.get("fold"), model.folder / "split.json"
    if fold == "all":
        return model.plan.data.get("cases")
    split = read_json(path) if path.is_file() else []
    return len(split[fold]["train"]) if isinstance(fold, int) and fold < len(split) else None


def cases_trained_on(models: Sequence[Trained]) -> str:
    counts = [_count(model) for model in models]
    if not (known := sorted(set(filter(None, counts)))) or None in counts:
        most = models[0].plan.data.get("cases")
        return f"not recorded; at most {most}" if most else "not recorded"
    span = str(known[0]) if len(known) == 1 else f"{known[0]} to {known[-1]}"
    return f"{span} by each of the {len(models)} folds" if len(models) > 1 else span


def origin(plan: Plan) -> str:
    if source := plan.imported:
        return f"{source.get('tool')}'s {source.get('configuration')} with {source.get('trainer')}, imported"
    return f"rankwise's {plan.bundle}, as in configs/train.json"


def caution(model: Trained) -> str:
    """A paragraph if the model is less than its bundle's recipe gives. Not every run names its config files."""
    bundle, epochs = catalogue.shipped().get(model.plan.bundle), model.options.get("epochs")
    full = read_json(bundle / "configs" / "train.json")["epochs"] if bundle else None
    if (budget := model.plan.budget) and budget["recipe"] != "full":
        return f"**This model was fitted to --minutes {budget['minutes']:g}**, which buys less than the full recipe."
    if "quick.json" in model.run.get("config_files", ()):
        return "**This model was trained with the quick recipe**, which is made for a first look, not for accuracy."
    if full and epochs and epochs < SHORT_SHARE * full:
        like = "" if "config_files" in model.run else ", as with the quick recipe"
        return f"**This model's schedule was short**{like}: {epochs} of the full recipe's {full} epochs."
    return ""


def postprocessing(inference: dict[str, Any], planned: Sequence[str] | None = None) -> str:
    """What a packed `inference.json` does beyond one pass of the sliding window. `planned` is the plan's choice."""
    texts = list(texts_in({id: part for id, part in inference.items() if id.endswith("postprocessing")}))
    steps = [text.rpartition(".")[2] for place, text in texts if place.endswith("_target_")]
    parts = [step for step in steps if step not in PLAIN_STEPS]
    if chosen := (planned if inference.get("largest_component") is None else inference["largest_component"]):
        names = ["all classes together" if name == FOREGROUND else name for name in ensure_tuple(unquoted(chosen))]
        parts.insert(0, f"keeps only the largest component of {', then of '.join(map(str, names))}")
    elif any(place.endswith("#classes") or "#classes#" in place for place, text in texts if not text.startswith("$@")):
        parts.insert(0, "keeps only largest components, as configs/inference.json has it")
    if inference.get("tta"):
        parts.insert(0, "averages over mirrorings (tta)")
    return "; ".join(parts) or "none"

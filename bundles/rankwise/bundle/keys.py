"""Finding the keys that nothing uses. MONAI adds a misspelt override to the config, and ignores it."""

import json
import logging
import re
from collections.abc import Collection

from monai.bundle import ConfigParser

from rankwise import schema
from rankwise.bundle import opening, parser
from rankwise.errors import UserError
from rankwise.segmentation.plan import chain

logger = logging.getLogger(__name__)

# Ids that nothing in a config need refer to, because MONAI or a host application reads or sets them.
ENTRY_POINTS = {
    *("_meta_", "imports", "initialize", "run", "finalize", "train", "validate", "network", "displayable_configs"),
    *("tracking_uri", "experiment_name", "run_name", "save_execute_config", "is_not_rank0"),
    *("config_file", "meta_file", "logging_file", "tracking", "init_id", "run_id", "final_id"),
    *("workflow_type", "properties_path", "use_gpu", "network_def", "evaluator", "train::trainer"),
}
# The zoo's names for a task's parts. One may fall out of use when a user gives its component another argument.
PARTS = ("dataset", "handlers", "inferer", "preprocessing", "postprocessing", "evaluator")
METRICS = ("key_metric", "additional_metrics")
# Options that only a component's argument passes on, so that replacing the component may leave them unread.
READ_BY_CONFIGS = ("learning_rate", "overlap", "largest_component", "ema_decay", "patience", "pretrained", "unlabelled")
# The parts of segmentation that `pretrain.json` leaves unused. It keeps them, so that `quick.json` can follow it.
NOT_IN_PRETRAINING = ("loss", "device_transforms", "validate::inferer", "validate::postprocessing")
# What other tools call our options.
OTHER_NAMES = {"batch_size": "global_batch_size", "lr": "learning_rate", "roi_size": "patch_size", "out": "output_dir"}


def check(config: ConfigParser, given: Collection[str]) -> list[str]:
    """Refuse or warn of each key without effect. Return those top-level keys that are options of the config's task."""
    tree, specs, overridden = config.get(), schema.load("options")["properties"], parser.overridden_ids()
    task, bundle = tree.get("task", "train"), config.get("rules::bundle")
    references = re.findall(r"@(\w+(?:::\w+)?)", json.dumps(tree, default=str, skipkeys=True))
    used = {*references, *(id.partition("::")[0] for id in references), *ENTRY_POINTS, *given}
    options = [name for name, spec in specs.items() if task in spec.get("tasks", [task])]
    is_copy = bundle not in chain.BUNDLES  # under a name of the user's, it may be of any bundle
    used |= {name for name in options if is_copy or bundle in specs[name].get("bundles", [bundle])}
    wiring = json.dumps({id: part for id, part in tree.items() if id != "options"}, default=str, skipkeys=True)
    used -= {name for name in READ_BY_CONFIGS if not re.search(rf"@(options\.)?{name}\b", wiring)}
    if config.get("planner::_target_") == "rankwise.AutoencoderPlanner":
        idle = {*NOT_IN_PRETRAINING} - used
        if edited := [id for id in overridden if f"{id}::".startswith(tuple(f"{part}::" for part in idle))]:
            shown = edited[0].replace("::", "#")
            raise UserError(f"{shown} does nothing in pre-training, whose parts are masking and reconstruction_loss.")
        used |= idle
    ids = [*tree, *(f"{group}::{key}" for group in ("train", "validate") for key in tree.get(group, ()))]
    for id in (id for id in ids if id not in used and not (id in opening.ZOO_IDS and config[id] is None)):
        shown, key = id.replace("::", "#"), id.rpartition("::")[2]
        if id in specs:
            if id in overridden:  # an overlay such as quick.json may serve several tasks
                remedy = f", or give $@options.{id} to your component" if id in READ_BY_CONFIGS else ""
                raise UserError(f"Option {id} does nothing in these config files. Leave it out{remedy}.")
        elif id in opening.ZOO_IDS:
            raise UserError(f"{shown} does nothing, since {opening.ZOO_IDS[id].replace('::', '#')} is set. Keep one.")
        elif id in METRICS or (id in PARTS and id != "preprocessing" and "validate" in tree):
            remedy = f"Did you mean validate#{id}?" if "validate" in tree else "To score masks, use evaluate.json."
            raise UserError(f"{id} does nothing in these config files. {remedy}")
        elif id in ("validate::inferer", "validate::postprocessing") and f"validate::evaluator::{key}" not in config:
            raise UserError(f"{shown} does nothing, since no validate#evaluator takes it. Leave it out.")
        elif key not in PARTS:
            hint = schema.did_you_mean(OTHER_NAMES.get(id, id), sorted({*options, *opening.ZOO_IDS, *used & {*ids}}))
            may_be_helper = str(config[id]).startswith(("$", "@"))
            if id in overridden or (hint and not may_be_helper):
                raise UserError(f"Unknown option {shown}.{hint or ' The bundle lists its options first.'}")
            logger.warning("The config key %s is not used.%s", id, hint)
    return [name for name in options if name in tree and name not in given]

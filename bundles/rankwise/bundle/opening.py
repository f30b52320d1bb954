"""What is done once to a config before anything is built from it, so that it means what a MONAI user expects."""

import logging
from collections.abc import Callable
from typing import Any

from monai.bundle import ConfigComponent, ConfigExpression, ConfigParser
from monai.bundle.utils import DEFAULT_MLFLOW_SETTINGS

from rankwise import migrations, schema
from rankwise.bundle import callers, parser
from rankwise.core.ranks import process, world
from rankwise.errors import user_error_in

# Ids that a zoo bundle has and ours need not, with the argument that each becomes when a user adds it.
ZOO_IDS = {
    "train::preprocessing": "train::dataset::transform",
    "train::postprocessing": "train::trainer::postprocessing",
    "train::key_metric": "train::trainer::key_train_metric",
    "train::additional_metrics": "train::trainer::additional_metrics",
    "validate::preprocessing": "validate::dataset::transform",
    "validate::key_metric": "validate::evaluator::key_val_metric",
    "validate::additional_metrics": "validate::evaluator::additional_metrics",
}
WORDS: dict[str, bool | None] = {"true": True, "false": False, "null": None}


def open_config() -> ConfigParser | None:
    """Open the config that is building the caller, if any. A second call does nothing."""
    config = callers.current()
    if config is None or any(isinstance(item, _Expression) for item in config.ref_resolver.items.values()):
        return config
    if callers.is_command():
        process.own()
    if not world.current().is_leader:
        logging.getLogger("monai.bundle.scripts").addFilter(_is_no_summary)
    _tell_causes(config)  # for the items that are being built just now
    _edit(config)
    rebuild(config, list(config.ref_resolver.resolved_content))
    return config


def rebuild(config: ConfigParser, keep: list[str]) -> None:
    parser.parse_again(config, keep)
    _tell_causes(config)


def _is_no_summary(record: logging.LogRecord) -> bool:
    return record.funcName != "_log_input_summary"


def put(config: ConfigParser, id: str, value: Any) -> None:
    """Through the tree itself, since assigning through the parser would reset it in the middle of its work."""
    parent, _, key = id.rpartition("::")
    holder = config[parent]
    holder[int(key) if isinstance(holder, list) else key] = value


def _edit(config: ConfigParser) -> None:
    migrations.rename_components(config.get())
    options = schema.load("options")["properties"]  # these are read with more care
    for id in parser.overridden_ids():  # fire leaves `--loss#sigmoid false` as text, which would count as true
        if isinstance(text := config.get(id), str) and text in WORDS and id not in options:
            put(config, id, WORDS[text])
    for id, argument in ZOO_IDS.items():
        is_free = argument.rpartition("::")[0] in config and config.get(argument) in (None, "$@preprocessing")
        if config.get(id) is not None and is_free:
            put(config, argument, f"@{id}")
    for group in (config.get(id) for id in ZOO_IDS if id.endswith(("metric", "metrics"))):
        for metric in group.values() if isinstance(group, dict) else ():
            if isinstance(metric, dict) and "output_transform" in metric and metric.get("_target_") == "MeanIoU":
                metric["_target_"] = "MeanIoUHandler"  # unlike MeanDice, MONAI gives the short name to the bare metric
    if "tracking_uri" in config:  # `--tracking mlflow` has added handlers, in whose place `Tracker` acts
        added = [set(handler) for handler in DEFAULT_MLFLOW_SETTINGS["configs"].values() if isinstance(handler, dict)]  # type: ignore[attr-defined]
        for id in ("train::handlers", "validate::handlers", "handlers"):
            if isinstance(handlers := config.get(id), list):
                put(config, id, [one for one in handlers if not (isinstance(one, dict) and set(one) in added)])
    handlers = config.get("validate::handlers")
    for handler in handlers if isinstance(handlers, list) else ():
        if isinstance(handler, dict) and handler.get("trainer") == "@train::trainer":
            handler["trainer"] = None  # the trainer is built from the evaluator, so `Validator` sets this afterwards


def _by_its_cause(build: Callable[[], Any]) -> Any:
    try:
        return build()
    except RuntimeError as error:
        if cause := user_error_in(error):
            raise cause from cause.__cause__
        raise


class _Expression(ConfigExpression):
    def evaluate(self, globals: dict | None = None, locals: dict | None = None) -> Any:
        return _by_its_cause(lambda: ConfigExpression.evaluate(self, globals, locals))


class _Component(ConfigComponent):
    def instantiate(self, **kwargs: Any) -> object:
        return _by_its_cause(lambda: ConfigComponent.instantiate(self, **kwargs))


def _tell_causes(config: ConfigParser) -> None:
    """Have a `UserError` arrive as itself. MONAI wraps whatever an expression or a component raises."""
    for item in config.ref_resolver.items.values():
        item.__class__ = {ConfigExpression: _Expression, ConfigComponent: _Component}.get(type(item), type(item))

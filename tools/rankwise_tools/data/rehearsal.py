"""A bundle's training config, built as a run would build it but with nothing run or written."""

import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from fire.parser import DefaultParseValue
from monai.bundle import ConfigParser, create_workflow

from rankwise import schema
from rankwise.core.ranks import failure, logs
from rankwise.errors import UserError
from rankwise.segmentation.data import brats, layouts
from rankwise.text import quoted
from rankwise_tools import catalogue
from rankwise_tools.arguments import as_override


def guess_bundle(data: str | None, datalist: str | None) -> str:
    """Files named after the four BraTS modalities mean BraTS. The rest is for the bundle that plans itself."""
    listing = layouts.discover(data, datalist, labelled=True)
    by_name = listing.layout == brats.LAYOUT or (listing.cases and all(map(brats.has_named_files, listing.cases)))
    return "swin_unetr_brats" if by_name else "dynunet_ddp"


def _value(name: str, typed: Any) -> Any:
    """Options are interpreted by the bundle. Other overrides are read as `python -m monai.bundle` reads them."""
    declared = schema.load("options")["properties"].get(name, {})
    if not isinstance(typed, str) or declared.get("format") in ("path", "text"):
        return typed
    return "null" if typed == "None" else DefaultParseValue(typed)


@contextmanager
def rehearse(
    data: str | None, bundle: str | None, quick: Any, overlay: Any, overrides: Mapping[str, Any]
) -> Iterator[ConfigParser]:
    """The config's parser, with its options checked. Whatever goes wrong in the block is told by its first cause."""
    if not isinstance(data, str) and (data is not None or not bundle):  # with a bundle, a datalist may do
        raise UserError("No data was given. Name the dataset's folder.")
    values = {name: _value(name, as_override(name, typed)) for name, typed in overrides.items()}
    datalist = overrides.get("datalist") if isinstance(overrides.get("datalist"), str) else None
    files = catalogue.config_files(bundle or guess_bundle(data, datalist), "train", quick, overlay)
    values["logging_file"] = False  # it would replace the handlers of a program that calls us
    values["resume"] = "never"  # the plan is made from the data, whatever run lies in output_dir
    values |= {"device": "cpu"} | ({"dataset_dir": quoted(os.path.abspath(os.path.expanduser(data)))} if data else {})
    for name in ("monai.bundle.scripts", "monai.bundle.workflows"):  # they would list their arguments
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with ExitStack() as cleanup:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # MONAI's notice about trusting configs
                workflow = create_workflow(config_file=files, workflow_type="train", **values)
            logs.to_console(cleanup)
            yield workflow.parser
    except (RuntimeError, KeyError, ModuleNotFoundError) as error:
        raise UserError(failure.describe(error)) from error

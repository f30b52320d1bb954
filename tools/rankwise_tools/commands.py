"""The commands. Their functions' sources are read, not imported, so that help and a refusal come without torch."""

import ast
import importlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# name: (its function, the arguments of an example). The function's signature and docstring are the rest of the help.
COMMANDS = {
    "train": ("running.verbs.train", "Task04_Hippocampus --quick --output_dir runs/first"),
    "predict": ("running.verbs.predict", "runs/first new_scans --output_dir masks"),
    "evaluate": ("running.verbs.evaluate", "runs/first Task04_Hippocampus"),
    "review": ("reviewing.review.review", "masks"),
    "accept": ("reviewing.accept.accept", "masks --dataset_dir Task04_Hippocampus --cases case_a,case_b"),
    "demo": ("running.demo.demo", "--output_dir demo"),
    "fetch": ("data.fetch.fetch", "Task04_Hippocampus"),
    "convert": ("convert.command.convert", "dicom_export --output_dir DATA --series CT --classes Liver,Tumour"),
    "check": ("data.check.check", "Task04_Hippocampus"),
    "preview": ("data.preview.preview", "dynunet_ddp --dataset_dir Task04_Hippocampus"),
    "cache": ("data.cache.cache", "prune --max_gb 100"),
    "folds": ("running.folds.folds", "dynunet_ddp --dataset_dir Task04_Hippocampus --output_dir runs/cv"),
    "score": ("results.score.score", "masks Task04_Hippocampus/labelsTr --output cases.csv"),
    "compare": ("results.compare.compare", "runs/first runs/second --scores dice,hd95"),
    "report": ("results.report.report", "runs/first"),
    "list": ("catalogue.list_bundles", ""),
    "copy": ("catalogue.copy", "dynunet_ddp my_bundle"),
    "adopt": ("running.adopt.adopt", "zoo/spleen_ct_segmentation"),
    "launch": ("running.launch.launch", "my_bundle --nproc 2 --dataset_dir DATA --output_dir runs/mine"),
    "doctor": ("running.doctor.doctor", "--nproc 2"),
    "scale": ("running.scale.scale", "dynunet_ddp --dataset_dir Task04_Hippocampus"),
    "import": ("importing.command.import_model", "nnUNet_results/Dataset004_Hippocampus --output_dir runs/nnunet"),
    "pack": ("sharing.pack.pack", "runs/first --output hippocampus.zip"),
    "verify": ("sharing.verify.verify", "hippocampus.zip"),
    "export": ("sharing.export.export", "runs/first --format torchscript"),
}

# They show or time the recipe as it is, and fit nothing to `minutes`.
UNFITTED = ("check", "preview", "cache", "scale")


def function_of(name: str) -> Callable[..., Any]:
    module, _, function = COMMANDS[name][0].rpartition(".")
    return getattr(importlib.import_module(f"rankwise_tools.{module}"), function)


@dataclass(frozen=True)
class Command:
    """What a function's source says of it."""

    name: str
    about: str
    described: dict[str, str]  # the docstring's `Args`
    defaults: dict[str, str]  # as source text; a required parameter has none
    by_position: list[str]  # the parameters that can be given without their flag
    shown: list[str]  # those of them that are meant to be
    flags: list[str]  # all that have a name
    rest: str | None  # the parameter that takes any number of arguments
    takes_options: bool  # other flags go to a bundle

    @property
    def usage(self) -> str:
        words = [f"[{name.upper()}]" if name in self.defaults else name.upper() for name in self.shown]
        words += [f"--{name} FOLDER" for name in self.flags if name not in (*self.defaults, *self.shown)]
        return " ".join([self.name, *words, *([f"{self.rest.upper()}..."] if self.rest else [])])


def read(name: str) -> Command:
    *module, function = COMMANDS[name][0].split(".")
    tree = ast.parse(Path(__file__).parent.joinpath(*module).with_suffix(".py").read_bytes())
    node = next(node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == function)
    about, _, listed = (ast.get_docstring(node) or "").partition("\n\nArgs:\n")
    described = {key: " ".join(text.split()) for key, text in re.findall(r"^    (\w+):(.*(?:\n {8}.*)*)", listed, re.M)}
    by_position, by_name = ([one.arg for one in part] for part in (node.args.args, node.args.kwonlyargs))
    values = [*zip(reversed(by_position), reversed(node.args.defaults), strict=False)]
    defaults = {key: ast.unparse(v) for key, v in [*values, *zip(by_name, node.args.kw_defaults, strict=True)] if v}
    shown = [key for key in by_position if (by_name or key not in defaults) and not key.endswith("_dir")]
    rest = node.args.vararg.arg if node.args.vararg and node.args.vararg.arg in described else None
    takes_options = node.args.kwarg is not None and node.args.kwarg.arg == "overrides"
    return Command(name, about, described, defaults, by_position, shown, by_position + by_name, rest, takes_options)

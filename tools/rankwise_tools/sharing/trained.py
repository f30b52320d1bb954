"""A trained model on disk: a run, a fold of a cross-validation, or an unpacked bundle."""

import re
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser
from torch import nn

from rankwise.errors import UserError
from rankwise.reading import read_json, read_text
from rankwise.segmentation.networks.weights import load_weights, read_weights
from rankwise.segmentation.plan import trust
from rankwise.segmentation.plan.build import build_network
from rankwise.segmentation.plan.plan import Plan
from rankwise.segmentation.predict.stored import checked
from rankwise_tools.running.studies import SCORES, WEIGHTS

SOURCE_LICENCE = "LICENSE"  # of an imported model, beside its weights


@dataclass
class Trained:
    """`folder` is the run's `output_dir`, and `run` the content of its `run.json`, if it has one."""

    folder: Path
    weights: Path
    plan: Plan
    run: dict[str, Any]
    is_fold: bool = False
    chosen: dict[str, Any] = field(default_factory=dict)  # options of inference that its cross-validation settled
    trust_code: bool = False

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.run.get("options", {}))

    @property
    def source_licence(self) -> str:
        path = self.weights.with_name(SOURCE_LICENCE)
        return read_text(path).strip() if path.is_file() else ""

    @cached_property
    def trusted_path(self) -> list[str]:
        """Where the run's own modules may be. Empty if the run is only data."""
        return trust.search_path(self.weights, self.trust_code)

    @property
    def python_path(self) -> list[str]:
        """Where modules may be, besides `sys.path`."""
        here = Path.cwd()
        is_in_run = trust.folder_of(here / "plan.json") == trust.folder_of(self.weights)
        return self.trusted_path or ([] if is_in_run else [str(here)])

    def importable(self) -> AbstractContextManager[None]:
        return trust.searching(self.python_path)

    def network(self) -> tuple[nn.Module, bool]:
        """The trained network, and whether the plan alone can build it. A function's result needs the run's config."""
        with self.importable():
            try:
                network, is_in_plan = build_network(self.plan), True
                load_weights(network, read_weights(self.weights), exact=True)
            except UserError as refusal:
                config = self.run.get("config", {})
                if "network_def" not in config or is_planned(config["network_def"]):
                    raise
                if not self.trusted_path:
                    reason = str(refusal).removesuffix(trust.REMEDY).strip()
                    raise UserError(
                        f"{reason} The network_def in run.json is code, and was not run. {trust.REMEDY}"
                    ) from None
                parser = ConfigParser({**config, "plan": str(self.weights.with_name("plan.json"))})
                try:
                    network, is_in_plan = parser.get_parsed_content("network_def"), False
                except (RuntimeError, ImportError) as error:
                    raise UserError(
                        f"Cannot build the network_def of {self.folder}: {error.__cause__ or error}. "
                        "Put its module on PYTHONPATH."
                    ) from None
                load_weights(network, read_weights(self.weights), exact=True)
        return network.eval(), is_in_plan


def is_planned(network_def: Any) -> bool:
    return isinstance(network_def, dict) and network_def.get("_target_") == "rankwise.build_network"


def _read(folder: Path, weights: Path, trust_code: bool) -> Trained:
    if not weights.is_file():
        raise UserError(f"There is no {weights}. Give the output_dir of a training run or a finished cross-validation.")
    plan = Plan.beside(weights, trust_code)
    if plan is None:
        raise UserError(f"{weights} has no plan.json beside it. Copy the run's whole models/ folder.")
    if not (folder / "run.json").exists() and (folder / "eval" / "run.json").exists():
        folder /= "eval"  # a run with no output_dir
    return Trained(folder, weights, plan, _read_if_there(folder / "run.json"), trust_code=trust_code)


def find_models(run: str, trust_code: bool = False) -> list[Trained]:
    """The best model of a run, or the models that a cross-validation scored."""
    folder = Path(run).expanduser().absolute()
    folds = sorted(path for path in folder.glob("fold_*") if re.fullmatch(r"fold_\d+", path.name) and path.is_dir())
    if (folder / "models").is_dir() or not folds:
        return [_read(folder, folder / "models" / "model.pt", trust_code)]
    models = [_read(fold, fold / WEIGHTS, trust_code) for fold in folds]
    summary, source = (_read_if_there(path) for path in (folder / "summary.json", folds[0] / SCORES / "source.json"))
    chosen = {"largest_component": summary.get("largest_component"), "tta": source.get("tta")}
    chosen = {name: checked(name, value) for name, value in chosen.items() if value}
    return [replace(model, is_fold=True, chosen=chosen) for model in models]


def _read_if_there(path: Path) -> dict[str, Any]:
    return dict(read_json(path)) if path.exists() else {}

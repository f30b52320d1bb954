"""A trained model on disk: a run, a fold of a cross-validation, or an unpacked bundle."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser
from torch import nn

from rankwise import migrations
from rankwise.errors import UserError
from rankwise.reading import read_json, read_text
from rankwise.segmentation.networks.weights import load_weights, read_weights
from rankwise.segmentation.plan import trust
from rankwise.segmentation.plan.build import build_network
from rankwise.segmentation.plan.plan import Plan, plan_beside
from rankwise.segmentation.predict import stored
from rankwise_tools import catalogue
from rankwise_tools.running.studies import WEIGHTS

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
                spec = config.get("network_def")
                if spec is None or (isinstance(spec, dict) and spec.get("_target_") == "rankwise.build_network"):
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


def rewired(config: dict[str, Any], name: str, plan: Plan) -> dict[str, Any]:
    """An earlier release's config file, with the wiring that today's components need."""
    shipped = catalogue.shipped()
    bundle = shipped.get(plan.bundle) or shipped["dynunet_ddp" if plan.labels else "swin_unetr_pretrain"]
    return migrations.with_todays_wiring(config, read_json(bundle / "configs" / name))


def _read(folder: Path, weights: Path, trust_code: bool) -> Trained:
    if not weights.is_file():
        raise UserError(f"There is no {weights}. Give the output_dir of a training run or a finished cross-validation.")
    plan = plan_beside(weights, trust_code)
    plan.refuse_cascade("packed or exported")
    if not (folder / "run.json").exists() and (folder / "eval" / "run.json").exists():
        folder /= "eval"  # a run with no output_dir
    run = stored.record(folder / "run.json")
    if migrations.has_earlier_wiring(run.get("config", {})):
        run["config"] = rewired(run["config"], "train.json", plan)
    return Trained(folder, weights, plan, run, trust_code=trust_code)


def find_models(run: str, trust_code: bool = False, last: bool = False) -> list[Trained]:
    """The best model of a run, or its `last`; or the models that a cross-validation scored."""
    folder = Path(run).expanduser().absolute()
    folds = stored.folds_in(folder)
    if (folder / "models").is_dir() or not folds:
        weights = WEIGHTS if last and (folder / WEIGHTS).is_file() else "models/model.pt"
        return [_read(folder, folder / weights, trust_code)]
    chosen = {name: value for name, value in stored.chosen_for(folds).items() if name != "overlap"}
    return [replace(_read(fold, fold / WEIGHTS, trust_code), is_fold=True, chosen=chosen) for fold in folds]

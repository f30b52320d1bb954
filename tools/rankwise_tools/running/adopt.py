"""Writing the overlay that gives someone else's bundle our trainer, evaluator, cache and handlers.

All crops of one case go to one rank. Unless the loss is one of MONAI's means over samples, ranks exchange their
predictions for it. A metric that does not combine the ranks' cases stops the run. Left out, `precision` follows `amp`
as in MONAI. After a resume, metrics of training count only the steps since, and `epochs` may grow unless the scheduler
refers to it.
"""

import json
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from rankwise.errors import UserError
from rankwise.files import write_text
from rankwise_tools import catalogue

OPTIONS = {"checkpoint_interval_seconds": 600, "max_minutes": None, "resume": "auto", "precision": None}
OPTIONS |= {"backend": "auto", "hang_timeout_seconds": 1800}
PLAIN_ARGUMENTS = {"_target_", "_desc_", "_requires_", "data", "transform", "cache_dir"}
# Parts that the core cannot serve, by a pattern for their class.
OBSTACLES = {
    r"(?!Supervised(Trainer|Evaluator)$).*(Trainer|Evaluator)": "has a loop of its own",
    r"SmartCacheDataset": "changes its cases from epoch to epoch",
    r"(\w*Iterable|GridPatch|SlidingPatchWSI)Dataset|ShuffleBuffer": "gives its samples as a stream, not by index",
    r"DistributedDataParallel|Distributed\w*Sampler": "already divides the work in its own way",
}


class Bundle:
    """A training config as text. Nothing of it is run."""

    def __init__(self, file: Path) -> None:
        try:
            self.config = ConfigParser(ConfigParser.load_config_files(file))
        except Exception as error:  # the readers of JSON and YAML share no type
            raise UserError(f"MONAI cannot read {file}: {error}") from error
        self.classes = dict(self._components(self.config.get(), ""))
        # Earlier bundles call what they run `training`, or the like.
        runs = [id for id, value in self.config.get().items() if re.search(r"trainer\.run\(", str(value))]
        self.entry = runs[0] if runs and "run" not in self.config else "run"

    def _components(self, tree: Any, id: str) -> Iterator[tuple[str, str]]:
        if isinstance(tree, dict) and "_target_" in tree and str(tree.get("_disabled_")).lower() != "true":
            yield id, str(tree["_target_"])
        for key, inner in tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ():
            yield from self._components(inner, f"{id}#{key}".removeprefix("#"))

    def of_monai(self, *names: str) -> list[str]:
        pattern = rf"(monai\.[\w.]+\.)?({'|'.join(names)})"
        return [id for id, target in self.classes.items() if re.fullmatch(pattern, target)]

    def value(self, id: str) -> Any:
        """With relative references written out, so that it can stand elsewhere."""
        value = self.config.get(id)
        return (
            ConfigParser.resolve_relative_ids(id.replace("#", "::"), value).replace("::", "#")
            if isinstance(value, str)
            else value
        )

    def follow(self, id: str) -> str:
        """The id that a plain reference stands for."""
        for _ in range(len(self.classes)):  # references may go round in circles
            if found := re.fullmatch(r"\$?@([\w#]+)", str(self.value(id))):
                id = found[1]
        return id

    def obstacles(self) -> list[str]:
        trainers, found = self.of_monai("SupervisedTrainer"), []
        for id, target in self.classes.items():
            name = target.rpartition(".")[2]
            if name.startswith("Supervised") and id not in self.of_monai(name):
                name = f"Own{name}"
            found += [f"{id} ({target}) {why}" for kind, why in OBSTACLES.items() if re.fullmatch(kind, name)]
        for id in (f"{trainer}#iteration_update" for trainer in trainers):
            if self.config.get(id):
                what = self.classes.get(self.follow(id), "a function")
                found.append(f"{id} ({what}) replaces the step with a loop of its own")
        return found if found or len(trainers) == 1 else [f"it has {len(trainers)} SupervisedTrainers, not one"]


class Overlay:
    """`entries` are its config, and `notes` say what they do."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle, self.config = bundle, bundle.config
        self.options: dict[str, Any] = {}
        self.entries: dict[str, Any] = {}
        self.notes: list[str] = []
        if bundle.entry != "run":
            self.entries["run"] = f"%{bundle.entry}"

    def _option(self, name: str, default: Any) -> str:
        if name in self.config:
            self.notes.append(f"The bundle has a {name} of its own, so ours is rankwise_{name}.")
            name = f"rankwise_{name}"
        self.options[name] = default
        return f"@{name}"

    def _replace(self, ids: list[str], target: str) -> None:
        self.entries |= {f"{id}#_target_": target for id in ids}
        self.notes += [f"{id}: {self.bundle.classes[id]} becomes {target}." for id in ids]

    def add_cache(self) -> None:
        bundle = self.bundle
        on_disk = [id for id in bundle.of_monai("PersistentDataset") if self.config[id].keys() <= PLAIN_ARGUMENTS]
        ids = [*bundle.of_monai("Dataset", "CacheDataset"), *on_disk]
        ids = [id for id in ids if bundle.follow(f"{id}#data") not in bundle.classes]  # not one over another dataset
        if ids and "cache_dir" not in self.config:
            self.options["cache_dir"] = None
        self._replace(ids, "rankwise.SharedCacheDataset")
        for id in ids:
            self.entries[f"{id}#cache_dir"] = "@cache_dir"
            if id in bundle.of_monai("Dataset") or self.config.get(f"{id}#cache_rate", 1) != 1:
                self.entries[f"{id}#if_deterministic"] = True
        for id, target in bundle.classes.items():
            if target.endswith("Dataset") and id not in ids:
                self.notes.append(f"{id}: {target} stays, so its cases are not in the shared cache.")

    def add_engines(self) -> None:
        bundle, config, entries = self.bundle, self.config, self.entries
        (trainer,), evaluators = bundle.of_monai("SupervisedTrainer"), bundle.of_monai("SupervisedEvaluator")
        options = {name: self._option(name, default) for name, default in OPTIONS.items()}
        if "output_dir" not in config:
            self.options["output_dir"] = "$@bundle_root + '/eval'" if "bundle_root" in config else "eval"
        elif re.search(r"now\(|time\(", str(config["output_dir"])):
            self.notes.append("The bundle's output_dir is new at each start, so pass --output_dir to resume.")
        for id in {bundle.follow(f"{engine}#device") for engine in (trainer, *evaluators)}:
            if config.get(id) != "cpu":
                entries[id] = {"_target_": "rankwise.own_device"}
        self._replace([trainer], "rankwise.Trainer")
        self._replace(evaluators, "rankwise.Evaluator")
        interval = options.pop("checkpoint_interval_seconds")
        job = {"_target_": "rankwise.Job", "output_dir": "@output_dir", "device": f"@{trainer}#device", **options}
        entries[f"{trainer}#job"] = job
        entries[f"{trainer}#wrap_loss"] = True
        self.notes.append("The loss and BatchNorm span the batch of all ranks, which is the bundle's batch_size.")
        recipe = {"_target_": "rankwise.AdoptedRecipe", "trainer": trainer}
        folder = "$str(@output_dir) + '/checkpoints'"
        entries["rankwise_handlers"] = [
            {"_target_": "rankwise.CpuKernels", "network": f"@{trainer}#network"},
            {
                "_target_": "rankwise.MetricsWriter",
                "output_dir": "@output_dir",
                "validator": [f"@{id}" for id in evaluators],
            },
            {"_target_": "rankwise.Diagnosis", "output_dir": "@output_dir"},
            {"_target_": "rankwise.Checkpointer", "folder": folder, "interval_seconds": interval, "recipe": recipe},
            {"_target_": "rankwise.Stopper"},
        ]
        self._append(f"{trainer}#train_handlers", "@rankwise_handlers")
        self.notes.append("Added: checkpoints, stopping on a signal, metrics.jsonl, a diagnosis, faster CPU kernels.")
        opening: dict[str, Any] = {"_target_": "rankwise.open_adopted"}
        if not re.search(
            "seed|determinism", json.dumps([config.get("initialize"), config.get(bundle.entry)], default=str)
        ):
            opening["seed"] = entries[f"{trainer}#seed"] = self._option("seed", 0)
            self.notes.append(f"The bundle sets no seed, so it gets the option {opening['seed'][1:]}.")
        start = config.get("initialize")
        entries |= {"+initialize": [opening]} if isinstance(start, list) else {"initialize": [start, opening]}

    def _append(self, id: str, ours: str) -> None:
        """By reference where the bundle has one, so that a later override of its handlers keeps ours."""
        theirs = self.bundle.value(id)
        if isinstance(theirs, str):
            self.entries[id] = f"$[*({re.sub('^%', '@', theirs.removeprefix('$'))} or []), *{ours}]"
        else:
            handlers = {"_target_": "rankwise.ByRank", "handlers": ours}
            self.entries[f"+{id}" if isinstance(theirs, list) else id] = [
                *([theirs] if isinstance(theirs, dict) else []),
                handlers,
            ]

    def text(self) -> str:
        lines = []
        for id, value in (self.options | self.entries).items():
            is_long = id == "rankwise_handlers"
            shown = (
                "[\n" + ",\n".join(f"        {json.dumps(one)}" for one in value) + "\n    ]"
                if is_long
                else json.dumps(value)
            )
            lines.append(f"    {json.dumps(id)}: {shown}")
        return "{\n" + ",\n".join(lines) + "\n}\n"


def adopt(bundle: Any) -> Path:
    """Let a bundle of your own train alike on any number of ranks, and resume. It writes configs/rankwise.json.

    Args:
        bundle: the folder of a bundle that follows the model zoo's conventions. None of its files is changed.
    """
    file = catalogue.config_file(catalogue.find(bundle), "train.json")
    if not file.is_file():
        raise UserError(f"{file.parent} has no train.json or train.yaml, so there is no training to adopt.")
    if catalogue.is_ours(file):
        raise UserError(f"{bundle} is built on rankwise already. Run it as it is.")
    overlay = Overlay(Bundle(file))
    overlay.add_cache()
    if obstacles := overlay.bundle.obstacles():
        statement = f"rankwise cannot share this bundle's training among ranks, or resume it: {'; '.join(obstacles)}."
        if not overlay.entries.keys() - {"run"}:
            raise UserError(f"{statement} It has no Dataset or CacheDataset either, so nothing was written.")
        overlay.notes.append(f"{statement} It gets only the cache.")
    else:
        overlay.add_engines()
    path = file.with_name(catalogue.OVERLAY)
    if path.exists() and path.read_bytes() != overlay.text().encode():
        raise UserError(f"{path} exists, and is not what would be written now. Move it away, and adopt again.")
    write_text(path, overlay.text())
    print(f"Wrote {path}.", *(f"  {note}" for note in overlay.notes), sep="\n")
    print(f"Next: rankwise launch {shlex.quote(bundle)} --nproc {1 if obstacles else 2} --output_dir RUN")
    return path

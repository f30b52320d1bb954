"""What `rankwise folds` was asked to do, as it is kept in `folds.json`: one study, or one for each experiment."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rankwise import owned
from rankwise.errors import UserError
from rankwise.files import sha256
from rankwise.reading import read_json
from rankwise.text import as_list, quoted
from rankwise_tools import catalogue
from rankwise_tools.results.manifest import FORMAT_VERSION, MANIFEST, read_studies
from rankwise_tools.running.launch import bundle_command

# A fold's best weights were chosen on the very cases that it would be scored on.
WEIGHTS = "models/model_final.pt"
SCORES = "out_of_fold"
EXPERIMENT_NAME = re.compile(r"\w[\w.+-]*")


@dataclass
class Study:
    """One recipe, and the folds to run. `held_out` has each fold's validation cases with their label files."""

    name: str  # of its folder; empty for a plain cross-validation
    bundle: str
    quick: bool
    overlay: str | None
    overrides: dict[str, Any]
    tta: bool = False
    folds: list[int] = field(default_factory=list)
    held_out: list[dict[str, str | None]] = field(default_factory=list)
    lesions: bool | str = False  # they are scored from the saved masks, so asking later predicts nothing again
    turns: int = 1  # how many jobs follow each other in a slot, and so share the command's `minutes`

    @property
    def can_score(self) -> bool:
        return Path(self.bundle, "configs", "evaluate.json").is_file()

    @property
    def _minutes(self) -> float | None:
        minutes = self.overrides.get("minutes")
        return minutes if isinstance(minutes, int | float) else None

    def job_name(self, fold: int) -> str:
        return f"{self.name}/fold_{fold}".lstrip("/")

    def configs(self, task: str = "train", ranks: int = 1) -> list[str]:
        # A fitted recipe may have outgrown quick.json, whose patch and mirroring would win over the run's plan.
        quick = self.quick and (task == "train" or not self._minutes)
        return catalogue.config_files(self.bundle, task, quick, self.overlay, ranks)

    def find_folds(self, root: Path, check_data: bool) -> list[int]:
        """Fill `held_out`, and return the folds that can be run. Without `check_data`, no image is opened."""
        with self._data(root) as data:
            split = data.checked.split if check_data else data.listed_split()
            scored = [data.unseen(fold["val"], fold["train"]) if check_data else fold["val"] for fold in split]
        if data.options.minutes:  # as a number, and from an overlay too
            self.overrides["minutes"] = data.options.minutes
        if data.listing.followed:
            _refuse_other_split(root / self.name, split, data.listing.followed)
        _tell_left_out([fold["val"] for fold in split], scored)
        labels = {case.name: case.label for case in data.listing.cases}
        self.held_out = [{name: labels[name] for name in names} for names in scored]
        return [number for number, fold in enumerate(split) if fold["train"] and scored[number]]

    def find_labels(self, root: Path) -> None:
        """After the data has moved."""
        with self._data(root) as data:
            labels = {case.name: case.label for case in data.listing.cases}
        if lacking := sorted({name for fold in self.held_out for name in fold} - labels.keys()):
            raise UserError(f"The data lacks the case {lacking[0]}. Give the data of this cross-validation.")
        self.held_out = [{name: labels[name] for name in fold} for fold in self.held_out]

    @contextmanager
    def _data(self, root: Path) -> Iterator[Any]:
        from rankwise_tools.data.rehearsal import rehearse  # imports MONAI, which a job array's task can do without

        folder, flags = self.overrides.get("dataset_dir"), {"output_dir": quoted(str(root / self.job_name(0)))}
        with rehearse(folder and str(folder), self.bundle, self.quick, self.overlay, self.overrides | flags) as config:
            yield config.get_parsed_content("data")

    def commands(self, root: Path, fold: int, ranks: int) -> Iterator[list[str]]:
        """Train, then score. A finished run is started too, since only it can tell whether data and options match."""
        run = root / self.job_name(fold)
        yield self.train_command(root, fold, ranks)
        if self.can_score and not (self.is_complete(root, fold) and self._is_scored_alike(run)):
            owned.remove(run / SCORES / "source.json")
            flags = {name: value for name, value in self.overrides.items() if name != "plan"}  # the run has its own
            flags |= {"fold": fold, "output_dir": run / SCORES, "checkpoint": [str(run / WEIGHTS)]}
            flags |= {"save_predictions": True, **({"tta": True} if self.tta else {})}
            yield bundle_command(self.configs("evaluate", ranks), flags)
            owned.write_json(run / SCORES / "source.json", {**self._source(run), "config": self._scoring_config()})

    def train_command(self, root: Path, fold: int, ranks: int) -> list[str]:
        flags = {**self.overrides, "fold": fold, "output_dir": root / self.job_name(fold)}
        if self._minutes:
            flags |= {"minutes": round(self._minutes / self.turns, 3), "budget_file": root / self.name / "budget.json"}
        return bundle_command(self.configs("train", ranks), flags)

    def _source(self, run: Path) -> dict[str, Any]:
        weights = sha256(run / WEIGHTS)
        return {"weights": WEIGHTS, "sha256": weights, "tta": self.tta, "overlap": self.overrides.get("overlap")}

    def _scoring_config(self) -> list[Any]:
        """What else may change the masks of the same weights, or which cases get one."""
        ids = ("validate", "largest_component", "precision", "amp", "score_seen")
        own = {id: value for id, value in self.overrides.items() if id.lstrip("+").startswith(ids)}
        return [own, *(sha256(Path(file)) for file in self.configs("evaluate"))]

    def _is_scored_alike(self, run: Path) -> bool:
        """Scores from before the config was recorded are taken as they are."""
        now = self._scoring_config()
        return bool(read_json(run / SCORES / "source.json").get("config", now) == now)

    def is_complete(self, root: Path, fold: int) -> bool:
        """Whether the fold has finished, and its scores are those of the weights that it has now."""
        run = root / self.job_name(fold)
        with suppress(UserError, OSError):
            if read_json(run / "status.json")["state"] != "finished":
                return False
            scored = (run / SCORES / "cases.csv").is_file()
            return not self.can_score or (
                scored and self._source(run).items() <= read_json(run / SCORES / "source.json").items()
            )
        return False

    def ensemble_command(self, root: Path, folds: list[int], largest_component: list[str]) -> str:
        words = ["rankwise", "launch", self.bundle, "--task", "inference"]
        words += ["--checkpoint", as_list([str(root / self.job_name(fold) / WEIGHTS) for fold in folds])]
        words += ["--largest_component", as_list(largest_component)] if largest_component else []
        words += ["--tta", "true"] if self.tta else []
        for name in ("overlap", "device"):
            words += [f"--{name}", str(self.overrides[name])] if name in self.overrides else []
        return shlex.join([*words, "--dataset_dir", "IMAGES", "--output_dir", "PREDICTIONS"])


def _refuse_other_split(folder: Path, split: list[dict[str, list[str]]], files: list[str]) -> None:
    """A fold that has begun would keep its own, and the others would follow the `files` beside the data."""
    for path in sorted(folder.glob("fold_*/split.json")):
        if [{*fold["val"]} for fold in read_json(path)] != [{*fold["val"]} for fold in split]:
            raise UserError(
                f"{path.parent} began with another split than that of {' and '.join(files)}. To go on with its own, "
                f"pass --split {shlex.quote(str(path))}. Or choose another output_dir."
            )


def _tell_left_out(validated: list[list[str]], scored: list[list[str]]) -> None:
    if left := [name for names, kept in zip(validated, scored, strict=True) for name in {*names} - {*kept}]:
        empty = [str(fold) for fold, names in enumerate(validated) if names and not scored[fold]]
        skipped = f" These folds have none left, and are not run: {', '.join(empty)}." if empty else ""
        print(
            f"Left out {len(left)} of {sum(map(len, validated))} validation cases, such as {min(left)}: the weights "
            f"are trained on their images or their patients.{skipped} --score_seen true scores them too."
        )


def read_experiments(path: Path) -> dict[str, dict[str, Any]]:
    content = read_json(path)
    if not (isinstance(content, dict) and content and all(isinstance(value, dict) for value in content.values())):
        raise UserError(f'{path} is no list of experiments. Write it as {{"slow": {{"learning_rate": 0.001}}, ...}}.')
    for name in content:
        if not EXPERIMENT_NAME.fullmatch(name) or name in ("logs", MANIFEST, "report.html"):
            raise UserError(f"The experiment {name!r} cannot name a folder. Rename it, with letters, digits and _.+-")
    # The command line, by which they reach the jobs, would drop a None.
    return {
        name: {key: "null" if value is None else value for key, value in own.items()} for name, own in content.items()
    }


def save(root: Path, studies: list[Study]) -> None:
    owned.write_json(
        root / MANIFEST, {"format_version": FORMAT_VERSION, "studies": [asdict(study) for study in studies]}
    )


def load(root: Path) -> list[Study]:
    return read_studies(root, lambda study: Study(**study))

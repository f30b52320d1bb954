"""`rankwise train`, `predict` and `evaluate`. Each chooses a bundle's configs, prints the command, and runs it."""

import csv
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any

from rankwise import owned
from rankwise.core.ranks import slurm
from rankwise.errors import UserError
from rankwise.filenames import SUFFIXES
from rankwise.files import write_text
from rankwise.reading import read_json
from rankwise.wording import counted
from rankwise_tools import catalogue
from rankwise_tools.arguments import switch
from rankwise_tools.outcomes import Predictions, Run, Scores
from rankwise_tools.running import models
from rankwise_tools.running.launch import run_bundle
from rankwise_tools.terminal import close, typed

Place = str | PathLike[str]
BUNDLE = "dynunet_ddp"
# The flags that tell one piece of work from another, as they appear in a folder's name.
IN_NAMES = {"bundle": "{}", "preset": "{}", "quick": "quick", "minutes": "{}min", "fold": "fold{}", "tta": "tta"}
UNSET = ("none", "null", "false")


def train(
    data: Place,
    *,
    bundle: Place = "dynunet_ddp",
    output_dir: Place | None = None,
    quick: bool = False,
    nproc: int | None = None,
    overlay: Place | Sequence[Place] | None = None,
    **overrides: Any,
) -> Run:
    """Train a segmentation model on a dataset. The same command again continues a run that was stopped.

    The published recipe takes a GPU many hours. For a first model, pass --minutes or --quick.

    Args:
        data: a Decathlon or nnU-Net dataset, a folder with images/ and labels/, or a list of cases. From DICOM,
            `rankwise convert` makes one.
        bundle: a name that `rankwise list` shows, or a bundle's folder.
        output_dir: the run's folder; left out, one in runs/ that is named after the data.
        quick: a small network and a short schedule, for a CPU or a first look.
        nproc: the number of ranks; left out, one for each GPU.
        overlay: a config file of your own, to add last.
    """
    _refuse(overrides, dataset_dir="DATA")
    source, bundle = _existing(data, "DATA"), str(bundle)
    told = {"bundle": bundle != BUNDLE and catalogue.find(bundle).name, "quick": switch("quick", quick), **overrides}
    folder = _given(output_dir) or _default("runs", [source], told)
    run_bundle(bundle, "train", {"dataset_dir": source, "output_dir": folder, **overrides}, nproc, quick, overlay, True)

    status, plan, best = (
        _record(folder / name) for name in ("status.json", "models/plan.json", "validation_best.json")
    )
    scores = Scores.of(best.get("rows", []))
    run = Run(folder, folder / "models" / "model.pt", status.get("step", 0), scores.mean_dice, scores.dice)
    result = f"Trained for {counted(run.steps, 'step')}." if status else "Training has ended."
    result += f" In validation, the best weights have {scores}." if scores.rows else ""
    if plan.get("labels"):
        nexts = [typed("predict", folder, "IMAGES"), typed("evaluate", folder, source)]
    elif plan:
        nexts = [typed("train", "DATA", "--bundle", "swin_unetr_btcv", "--pretrained", run.model)]
    else:
        nexts = [typed("launch", bundle, "--task", "inference")]
    close(result, {"Run": folder, "Model": run.model, "Report": folder / "report.html"}, nexts)
    return run


def predict(
    run: Place | Sequence[Place],
    images: Place,
    *,
    output_dir: Place | None = None,
    bundle: Place | None = None,
    nproc: int | None = None,
    overlay: Place | Sequence[Place] | None = None,
    **overrides: Any,
) -> Predictions:
    """Write a mask for each image. The same command again predicts only what is missing.

    Args:
        run: a run, a cross-validation, a packed bundle, an imported model or a model.pt. Several, with commas between
            them, are averaged.
        images: one file, a folder of images, or DICOM. Of a dataset's folder, imagesTs/ is taken.
        output_dir: the masks' folder; left out, one in predictions/ that is named after the run and the images.
        bundle: a bundle's name or folder; left out, the one that the model was trained with.
        nproc: the number of ranks; left out, one for each GPU.
        overlay: a config file of your own, to add last.
    """
    _refuse(overrides, dataset_dir="IMAGES", checkpoint="RUN")
    source = _existing(images, "IMAGES")
    nproc = 1 if nproc is None and source.is_file() and "datalist" not in overrides else nproc
    folder = _apply("inference", run, source, output_dir, bundle, nproc, overlay, overrides)

    files = {
        path.name.removesuffix(suffix): path
        for suffix in reversed(SUFFIXES.values())
        for path in sorted(folder.glob(f"*{suffix}"))
    }
    with suppress(FileNotFoundError), open(folder / "volumes.csv", encoding="utf-8", errors="surrogateescape") as table:
        cases = {row["case"].removeprefix("'") for row in csv.DictReader(table)}  # the folder may hold other files
        files = {case: path for case, path in files.items() if case in cases}
    places = {"Masks": folder, "Volumes": folder / "volumes.csv", "Worst first": folder / "review.csv"}
    close(f"{counted(len(files), 'case has', 'cases have')} a mask.", places, [typed("review", folder)])
    return Predictions(folder, files)


def evaluate(
    run: Place | Sequence[Place],
    data: Place,
    *,
    output_dir: Place | None = None,
    bundle: Place | None = None,
    nproc: int | None = None,
    overlay: Place | Sequence[Place] | None = None,
    **overrides: Any,
) -> Scores:
    """Score a model on labelled data. Cases that it was trained on are left out.

    Args:
        run: a run, a cross-validation, a packed bundle, an imported model or a model.pt. Several, with commas between
            them, are averaged.
        data: a dataset, as for training. Of the run's own, its validation cases are scored.
        output_dir: the folder for cases.csv; left out, one in evaluations/ that is named after the run and the data.
        bundle: a bundle's name or folder; left out, the one that the model was trained with.
        nproc: the number of ranks; left out, one for each GPU.
        overlay: a config file of your own, to add last.
    """
    from rankwise.segmentation.report.table import read_table

    _refuse(overrides, dataset_dir="DATA", checkpoint="RUN")
    folder = _apply("evaluate", run, _existing(data, "DATA"), output_dir, bundle, nproc, overlay, overrides)
    scores = Scores.of(read_table(folder / "cases.csv"), folder / "cases.csv", folder)
    nexts = [typed("report", folder), typed("compare", folder, "ANOTHER_EVALUATION")]
    close(f"The model has {scores}.", {"Scores": folder / "cases.csv"}, nexts)
    return scores


def _apply(
    task: str, run: Any, source: Path, output_dir: Any, bundle: Any, nproc: Any, overlay: Any, overrides: dict[str, Any]
) -> Path:
    """Run a trained model on `source`, and return the output_dir."""
    paths = [_existing(path, "RUN") for path in catalogue.paths_in(run)]
    with ExitStack() as cleanup:
        is_trusted = switch("trust_code", overrides.get("trust_code", False))
        bundle, settings = models.resolve(paths, task, bundle and str(bundle), is_trusted, cleanup)
        if not (folder := _given(output_dir)):
            wanted = _default("evaluations" if task == "evaluate" else "predictions", [*paths[:1], source], overrides)
            folder = cleanup.enter_context(_reserved(wanted, [*paths, source]))
        flags = {"dataset_dir": source, "output_dir": folder, **settings, **overrides}
        run_bundle(bundle, task, flags, nproc, False, overlay, True)
    return folder


def _refuse(overrides: Mapping[str, Any], **arguments: str) -> None:
    for flag in arguments.keys() & overrides.keys():
        raise UserError(f"{arguments[flag]} stands for --{flag}. Leave the flag out.")
    for flag in {"task", "config_file"} & overrides.keys():
        raise UserError(f"This command chooses --{flag} itself. Add a config with --overlay, or use `rankwise launch`.")
    if (os.environ.get("WORLD_SIZE", "1") != "1" and "RANK" in os.environ) or slurm.tasks() > 1:
        raise UserError(
            "A launcher has already started several ranks, and this command starts its own. Start it once, with "
            "--nproc. For several nodes, give the launcher the `-m monai.bundle run` line that it then prints."
        )


def _absolute(path: Place) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _existing(path: Place, what: str) -> Path:
    if not _absolute(path).exists():
        raise UserError(f"{what} is {path}, which does not exist. Check the path.")
    return _absolute(path)


def _given(output_dir: Any) -> Path | None:
    if isinstance(output_dir, bool) or output_dir == "":
        raise UserError("--output_dir needs a folder.")
    return None if output_dir is None else _absolute(str(output_dir))


def _record(path: Path) -> dict[str, Any]:
    """A bundle that is not built on rankwise leaves only some of a run's files."""
    return dict(read_json(path)) if path.is_file() else {}


def _name_of(path: Path) -> str:
    if path.parent.name == "models" and path.suffix == ".pt":
        return path.parent.parent.name + path.stem.removeprefix("model")
    return Path(path.name.removesuffix(".gz")).stem if path.is_file() else path.name


def _default(kind: str, inputs: Sequence[Path], flags: Mapping[str, Any]) -> Path:
    """It is never inside the data, which is the last of `inputs`: what it holds would be taken for cases."""
    home, source = Path.cwd(), inputs[-1].resolve()
    told = [form.format(flags[name]) for name, form in IN_NAMES.items() if f"{flags.get(name)}".lower() not in UNSET]
    name = re.sub(r"[^\w.+-]+", "_", "_".join([*map(_name_of, inputs), *told]))
    name = name.encode()[:200].decode(errors="ignore")
    is_inside = (home / kind).resolve().is_relative_to(source)
    return source.with_name(f"{source.name}_{kind}") / name if is_inside else home / kind / name


@contextmanager
def _reserved(wanted: Path, inputs: Sequence[Path]) -> Iterator[Path]:
    """`wanted`, with a number if other inputs have it: two hospitals' images/ must not replace each other's masks."""
    origin = repr([str(path.resolve()) for path in inputs]).encode(errors="backslashreplace").decode()
    wanted.parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = wanted.with_name(f"{wanted.name}_{number}") if number > 1 else wanted
        note = folder / owned.RECEIPTS / "inputs"
        with suppress(FileExistsError):
            folder.mkdir()
            note.parent.mkdir()
            write_text(note, origin)
        if note.is_file() and note.read_text("utf-8") == origin:
            break
    try:
        yield folder
    finally:
        if {*folder.rglob("*")} == {note, note.parent}:  # the bundle refused before it began
            note.unlink()
            note.parent.rmdir()
            folder.rmdir()

"""`rankwise import`: a trained nnU-Net model as an ordinary run's `models/`."""

import os
import re
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from rankwise import owned, schema
from rankwise.archive import unpack
from rankwise.errors import UserError
from rankwise.files import serialise
from rankwise.reading import read_json
from rankwise.segmentation.networks.weights import unpickle
from rankwise.segmentation.plan.plan import Plan
from rankwise.wording import counted
from rankwise_tools.arguments import switch
from rankwise_tools.importing import folders, networks, orders, plans
from rankwise_tools.importing import postprocessing as saved_postprocessing
from rankwise_tools.sharing.trained import SOURCE_LICENCE
from rankwise_tools.terminal import typed

# The names of nnU-Net's own trainers that build the planned network, which is all that a trainer does for a prediction.
# Its other ones, with BatchNorm or Primus, leave weights that do not fit the plan.
TRAINING_CHANGES = (
    *(r"\d+ep(ochs?)?", r"BS\d+", "Benchmark", "noDataLoading", r"probabilisticOversampling(_\d+)?"),
    *("NoMirroring", "onlyMirror01", "NoDA", "noDummy2DDA", r"DA5?((Seg)?[Oo]rd0)?"),
    *(r"(Vanilla)?Ada[mn](\den\d)?", "CosAnneal", "warmup"),
    *(r"(Dice)?(CE|Top[Kk]10)?Loss(LS01)?", "noSmooth", "NoDeepSupervision"),
)
PLAIN_TRAINER = re.compile(rf"nnUNet_?Trainer(_?({'|'.join(TRAINING_CHANGES)}))*")
Files = dict[str, bytes | memoryview]


def import_model(
    model: Any,
    output_dir: Any = None,
    configuration: Any = None,
    folds: Any = None,
    checkpoint: Any = "final",
    storage_order: Any = None,
    postprocessing: Any = True,
) -> Path:
    """Make a run of a trained nnU-Net model, or one run for each of its folds. nnU-Net need not be installed.

    Args:
        model: a trained model's folder, a dataset's folder of results, or an exported zip.
        output_dir: where the run goes. Several folds go to its fold_0, fold_1 and so on.
        configuration: which of several to take, such as 3d_fullres, or its folder's whole name.
        folds: which to take, such as 0,1 or all (nnU-Net's fold_all); left out, every numbered one.
        checkpoint: final, best or latest.
        storage_order: how the training files were stored, such as LPS, or one of them or their folder. Images are
            turned to it. With any, they are taken as they come. Left out, the model's validation masks or its dataset
            must show it.
        postprocessing: false leaves out the post-processing that was saved with the model.
    """
    flags = {"output_dir": output_dir, "configuration": configuration, "folds": folds, "storage_order": storage_order}
    for flag, value in flags.items():
        if isinstance(value, bool) or value == "":
            raise UserError(f"--{flag} needs a value.")
    if output_dir is None:
        raise UserError("Name the folder of the new run with --output_dir RUN.")
    if checkpoint not in ("final", "best", "latest"):
        raise UserError(f"--checkpoint cannot be {checkpoint!r}. Set it to final, best or latest.")
    wanted = re.split(r"[\s,]+", str(folds).strip("[]() ,")) if folds is not None else None
    if not all(re.fullmatch(r"\d+|all", fold) for fold in wanted or ()) or (wanted and "all" in wanted and wanted[1:]):
        raise UserError(f"--folds cannot be {folds!r}. Give numbers such as 0,1, or all for nnU-Net's fold_all.")
    target, source = (Path(os.path.abspath(os.path.expanduser(path))) for path in (output_dir, model))
    earlier = _earlier_imports(target)
    with ExitStack() as cleanup:
        root = _opened(source, cleanup)
        folder = folders.find_model(root, configuration, model)
        checkpoints = folders.find_checkpoints(folder, wanted, checkpoint)
        plan, weights = _read(folder, checkpoints, configuration)
        if switch("postprocessing", postprocessing):
            saved = folders.find_postprocessing(folder, list(checkpoints))
            plan = replace(plan, largest_component=_largest_component(plan, saved))
        plan, notes = _settle_order(plan, folder, storage_order)
        licence = folders.licence_text(folder, root)
    schema.validate(plan.to_json(), "plan", f"What follows from the plans.json of {model}")
    places = {fold: f"fold_{fold}/models" if len(weights) > 1 else "models" for fold in weights}
    _write(target, earlier, _files(plan, weights, places, licence))
    _report(plan, target, [target / place / "model.pt" for place in places.values()], notes, bool(licence))
    return target


def _opened(source: Path, cleanup: ExitStack) -> Path:
    if not source.exists():
        raise UserError(f"{source} does not exist. Give a trained nnU-Net model's folder, its dataset's, or a zip.")
    if found := re.fullmatch(r"fold_(\d+|all)", (source.parent if source.suffix == ".pth" else source).name):
        fold = found[1]
        raise UserError(f"{source} is part of a model. Give the folder around fold_{fold}, with --folds {fold}.")
    if source.is_dir():
        return source
    if source.suffix in (".pth", ".pt", ".json"):
        raise UserError(f"{source} is only part of a model. Give the folder that holds plans.json and the folds.")
    scratch = cleanup.enter_context(tempfile.TemporaryDirectory(prefix=f"{source.name[:100]}."))
    return unpack(source, Path(scratch), is_bundle=False)


def _earlier_imports(target: Path) -> list[Path]:
    """What an import has left in `target`. Any other run there is refused."""
    if target.exists() and not target.is_dir():
        raise UserError(f"{target} is a file. Choose a folder as --output_dir.")
    found = [path for path in (target / "models", *sorted(target.glob("fold_*"))) if os.path.lexists(path)]
    for path in found:
        run = target if path.name == "models" else path
        plan = read_json(run / "models/plan.json") if (run / "models/plan.json").is_file() else None
        if not (isinstance(plan, dict) and plan.get("imported")) or (run / "run.json").exists():
            raise UserError(f"{path} exists and is no imported model. Choose another --output_dir.")
    return found


def _read(folder: Path, checkpoints: Mapping[str, Path], wanted: str | None) -> tuple[Plan, Files]:
    """The plan, and each fold's weights as the content of a file."""
    weights: Files = {}
    for fold, path in checkpoints.items():
        own, state, previous = _read_stage(path, wanted)
        if previous:
            first = folder.with_name(f"{folder.name.rpartition('__')[0]}__{previous}") / path.relative_to(folder)
            if not first.is_file():
                place = first.relative_to(folder.parent)
                raise UserError(f"{folder.name} is a cascade, and needs its first stage beside it: {place}.")
            coarse, coarse_state, earlier = _read_stage(first, previous)
            if earlier:
                raise UserError(f"{folder.name} is a cascade of more than two stages, which cannot be imported.")
            own, stages = plans.cascade(coarse, own), {"coarse": coarse_state, "fine": state}
            state = {f"{stage}.{key}": tensor for stage in stages for key, tensor in stages[stage].items()}
        if not weights:
            plan = own
        elif own != plan:
            shown = path.relative_to(folder)
            raise UserError(f"{shown} is of another trainer or configuration than the first fold. Choose with --folds.")
        weights[fold] = serialise(state)
    return plan, weights


def _read_stage(path: Path, wanted: str | None) -> tuple[Plan, dict[str, Any], str | None]:
    """A checkpoint's plan and tensors, and the configuration whose masks it takes, if any."""
    saved, folder, shown = unpickle(path), path.parent.parent, f"{path.parent.name}/{path.name}"
    if not (isinstance(saved, dict) and isinstance(saved.get("network_weights"), Mapping)):
        raise UserError(f"{path} has no network_weights, so it is no checkpoint of nnU-Net version 2.")
    arguments = saved["init_args"] if isinstance(saved.get("init_args"), dict) else {}
    name = str(arguments.get("configuration") or folder.name.rpartition("__")[2])
    trainer = str(saved.get("trainer_name", "nnUNetTrainer"))
    if wanted and wanted != name and not folder.as_posix().endswith((f"/{wanted}", f"__{wanted}")):
        raise UserError(f"The model has no configuration {wanted}, only {name}. Leave --configuration out.")
    plan, axes, previous = plans.read_plan(folder, name, saved.get("inference_allowed_mirroring_axes"))
    _refuse_other_plans(folder, arguments.get("plans"), shown)
    state = networks.convert(saved["network_weights"], plan.network, axes, f"{shown} (trainer {trainer})")
    return replace(plan, imported={**(plan.imported or {}), "trainer": trainer}), state, previous


def _refuse_other_plans(folder: Path, trained_with: Any, shown: str) -> None:
    """A checkpoint keeps a copy of its plans. Another order of axes can fit its tensors' shapes all the same."""
    key = "transpose_forward"
    if isinstance(trained_with, dict) and key in trained_with:
        theirs, ours = list(trained_with[key]), read_json(folder / "plans.json")[key]
        if theirs != ours:
            raise UserError(
                f"The plan does not fit the weights in {shown}: they were trained with {key} {theirs}, not {ours}. "
                "Use the plans.json that they were trained with."
            )


def _settle_order(plan: Plan, folder: Path, stated: str | None) -> tuple[Plan, list[str]]:
    """The plan with its storage order, and what to say about that."""
    if not plan.is_as_stored:
        notes = ["Its reader turns images to RAS, so their storage order does not matter."]
        return plan, [*notes, "--storage_order therefore has no effect."] if stated else notes
    order, witness = (orders.stated(stated), None) if stated else orders.found(folder)
    origin = f", as {witness} are (--storage_order states another)" if witness else ""
    note = f"Images are turned to the storage order {order}{origin}."
    if order == "any":
        note = "Images are taken in whatever order they are stored, as nnU-Net takes them."
    return replace(plan, orientation=order), [note]


def _largest_component(plan: Plan, paths: list[Path]) -> list[str] | None:
    assert plan.labels is not None
    chosen = [saved_postprocessing.read(path, plan.labels) for path in paths]
    if any(own != chosen[0] for own in chosen):
        raise UserError(f"The folds differ in their post-processing: {chosen}. {saved_postprocessing.REMEDY}")
    return (chosen[0] or None) if chosen else None


def _files(plan: Plan, weights: Files, places: Mapping[str, str], licence: str) -> Files:
    files: Files = {}
    for fold, place in places.items():
        own = replace(plan, imported={**(plan.imported or {}), "fold": int(fold) if fold.isdigit() else fold})
        files[f"{place}/plan.json"] = own.text().encode(errors="surrogateescape")
        files |= dict.fromkeys((f"{place}/model.pt", f"{place}/model_final.pt"), weights[fold])
        files |= {f"{place}/{SOURCE_LICENCE}": f"{licence}\n".encode()} if licence else {}
    return files


def _write(target: Path, earlier: list[Path], files: Files) -> None:
    """The runs appear only once all of them are complete."""
    is_new = not target.exists()
    home = target.parent if is_new else target
    try:
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".import-", dir=home) as scratch:
            staged = Path(scratch, "run")
            for name, content in files.items():
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                owned.write(staged / name, content)
            if is_new:
                staged.rename(target)
                return
            if earlier:
                print(f"An earlier import is now in {owned.set_aside(earlier)}.")
            for run in sorted(staged.iterdir()):
                run.rename(target / run.name)
    except OSError as error:
        raise UserError(f"Cannot write to {target}: {error.strerror}. Choose another --output_dir.") from None


def _report(plan: Plan, target: Path, weights: list[Path], notes: list[str], has_licence: bool) -> None:
    assert plan.labels is not None and plan.imported is not None
    classes = counted(len(plan.labels.classes), *(["region"] if plan.sigmoid else ["class", "classes"]))
    what = f"{plan.imported['configuration']} ({counted(len(weights), 'fold')}, {classes})"
    print(f"Imported {what} to {target}. It takes the channels {', '.join(plan.channels)}.", *notes, sep="\n")
    if names := plan.largest_component:
        print(
            f"Its saved post-processing keeps only the largest component of {', then of '.join(names)}; "
            "--largest_component '[]' predicts without it."
        )
    print("Its licence is kept beside the weights." if has_licence else "It comes with no licence file.")
    if plan.mirror_axes:
        print("nnU-Net averages over mirrorings unless told not to. For the same masks, add --tta true.")
    print(f"Next: {typed('predict', target, 'IMAGES')}")
    if not PLAIN_TRAINER.fullmatch(trainer := plan.imported["trainer"]):
        doubt = f"the weights fit the plan, but {trainer} is not nnU-Net's own, and may change more than they show."
        print(f"Warning: {doubt} Compare a mask with nnU-Net's.", file=sys.stderr)

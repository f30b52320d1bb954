"""Gathering the folds' results."""

from collections import Counter
from itertools import combinations
from pathlib import Path
from typing import Any

from rankwise import owned
from rankwise.bundle import settings
from rankwise.core.handlers import checkpoints
from rankwise.errors import UserError
from rankwise.reading import read_json
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.plan.plan import Plan
from rankwise.segmentation.report import patients, scores, table
from rankwise.segmentation.report.page import number
from rankwise.segmentation.report.run import Run
from rankwise.segmentation.report.table import Row, read_table, refuse_foreign_table, write_table
from rankwise.wording import counted
from rankwise_tools.outcomes import Scores
from rankwise_tools.results import postprocessing, tables
from rankwise_tools.results.comparison import compare, on_shared_cases
from rankwise_tools.results.masks import Pair, score_pairs
from rankwise_tools.running.studies import SCORES, Study
from rankwise_tools.terminal import as_text, typed

# The options that shape the weights. They are all that tells where two folds have no checkpoints of one format.
RECIPE_OPTIONS = (
    *("preset", "epochs", "steps_per_epoch", "global_batch_size", "batch_scale", "patch_size", "learning_rate"),
    *("lr_interval", "warmup_share", "finetune_lr_factor", "seed", "patience", "ema_decay", "oversample_rare"),
    *("mirror_axes", "feature_size"),
)


def collect(root: Path, studies: list[Study]) -> Scores | dict[str, Scores]:
    """Write each study's tables, and a report that compares all runs. Folds from earlier commands count too.

    Return the out-of-fold scores; of experiments, those of each by its name.
    """
    complete = [[fold for fold, own in enumerate(s.held_out) if own and s.is_complete(root, fold)] for s in studies]
    done = list(zip(studies, complete, strict=True))
    if missing := [study.job_name(fold) for study, folds in done for fold in study.folds if fold not in folds]:
        raise UserError(
            f"These jobs have not finished: {', '.join(missing)}. Their logs are in {root / 'logs'}. Wait for them, "
            "or start them again."
        )
    summaries = {study.name: _summarise(root, study, folds) for study, folds in done if study.can_score}
    runs = [root / study.job_name(fold) for study, folds in done for fold in folds]
    head, rows = compare(runs, root / "report.html", root)
    if not summaries:
        print(as_text(head, rows))
    elif "" not in summaries:
        _rank(root, summaries)
    print(f"\nThe report is {root / 'report.html'}.")
    files = {name: root / name / "cases.csv" for name in summaries}
    if "" in files:
        print(f"Next: {typed('predict', root, 'IMAGES')}")
    elif len(files) > 1:
        print(f"Next: {typed('compare', *(file.parent for file in files.values()))}")
    found = {name: Scores.of(read_table(file), file, file.parent) for name, file in files.items()}
    return found.get("", found)


def _rank(root: Path, summaries: dict[str, dict[str, Any]]) -> None:
    shared, note = on_shared_cases({name: read_table(root / name / "cases.csv") for name in summaries})
    if shared:
        ranked = sorted(shared.items(), key=lambda item: -(item[1]["mean_dice"] or 0))
        rows = [[name, s["cases"], number(s["mean_dice"])] for name, s in ranked]
    else:
        ranked = sorted(summaries.items(), key=lambda item: 0 if note else -(item[1]["mean_dice"] or 0))
        rows = [[name, s["cases"], tables.plus_minus(s["mean_dice_over_folds"])] for name, s in ranked]
    print("\n" + as_text(["experiment", "cases", "mean Dice" if shared else "mean Dice over folds"], rows))
    if note:
        print(note)


def _summarise(root: Path, study: Study, folds: list[int]) -> dict[str, Any]:
    folder = root / study.name
    refuse_foreign_table(folder / "cases.csv")
    for name in ("cases.csv", "cases_postprocessed.csv", "summary.json"):  # a refusal must not leave an earlier result
        owned.remove(folder / name)
    _refuse_other_recipes([root / study.job_name(fold) for fold in folds])
    by_fold = {fold: _rows_of(root, study, fold) for fold in folds}
    counts = Counter(name for fold in folds for name in study.held_out[fold])
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise UserError(
            f"Several folds validate on {repeated[0]}, so their scores cannot be pooled; each fold's are in its "
            f"{SCORES}/cases.csv. Use a split whose folds share no validation case."
        )
    rows = sorted((row for own in by_fold.values() for row in own), key=lambda row: row["case"])
    labels = Plan.load(root / study.job_name(folds[0]) / "models" / "plan.json").labels
    assert labels is not None
    pairs = _pairs(root, study, folds, rows)
    if study.lesions or any(table.lacks(row, score) for row in rows for score in ("hd95", "volume_ml")):
        fresh = {(row["case"], row["class"]): row for row in score_pairs(pairs, labels, lesions=study.lesions)}
        kept = [{column: row[column] for column in table.COLUMNS if row[column] is not None} for row in rows]
        rows = [fresh[row["case"], row["class"]] | row for row in kept]
    write_table(folder / "cases.csv", rows)
    patients.write(folder, [own for fold in folds for own in patients.read(root / study.job_name(fold) / SCORES)])
    means = {f"fold_{fold}": scores.summarise(own)["mean_dice"] for fold, own in by_fold.items()}
    summary: dict[str, Any] = scores.summarise(rows) | {"classes": tables.by_class(rows), "folds": means}
    summary["mean_dice_over_folds"] = tables.mean_and_deviation(list(means.values()))
    print(f"\n{study.name or 'Out of fold'}, with each fold's last weights: {scores.describe(summary)}.")
    print(as_text(*tables.class_table(rows)))
    print(f"Mean Dice over {len(folds)} of {counted(len(study.held_out), 'fold')}: ", end="")
    print(f"{tables.plus_minus(summary['mean_dice_over_folds'])}. Each case is in {folder / 'cases.csv'}.", flush=True)
    summary |= _postprocess(root, study, pairs, labels)
    summary["command"] = study.ensemble_command(root, folds, summary["largest_component"])
    owned.write_json(folder / "summary.json", summary)
    print(f"To predict with the ensemble:\n    {summary['command']}")
    return summary


def _recipe_of(folder: Path) -> dict[str, Any]:
    """Its `options`, and the `format` and `settings` of its last checkpoint."""
    run = Run(folder)
    options = {name: run.options[name] for name in RECIPE_OPTIONS if name in run.options}
    recipe: dict[str, Any] = {"options": options | {"batch_scale": run.batch_scale}, "format": None}
    source = read_json(folder / SCORES / "source.json")
    recipe["options"] |= {name: source[name] for name in ("tta", "overlap") if name in source}
    recipe["options"] |= {"the scoring": source["config"][0]} if "config" in source else {}
    for path in checkpoints.newest_first(folder / "checkpoints")[:1]:
        saved = checkpoints.parse(path.read_bytes())
        recipe |= {"format": saved["format_version"], "settings": saved["settings"]}
    return recipe


def _change(first: dict[str, Any], second: dict[str, Any]) -> str | None:
    names = [name for name in first["options"] if name in second["options"]]
    sides = [{name: recipe["options"][name] for name in names} for recipe in (first, second)]
    if first["format"] and first["format"] == second["format"]:
        are_equally_long = first["settings"]["steps_per_epoch"] == second["settings"]["steps_per_epoch"]
        for side, own in zip(sides, (first["settings"], second["settings"]), strict=True):
            side |= {key: value for key, value in own.items() if key not in ("fold", "split", "steps_per_epoch")}
            if not are_equally_long:  # `auto` follows the number of cases, and the schedule's numbers follow that
                side["lr_scheduler"] = settings.class_name(own.get("lr_scheduler"))
    return next(settings.differences(sides[0], sides[1]), None)


def _refuse_other_recipes(runs: list[Path]) -> None:
    """Folds may come from several commands, and only a fold that had begun would have refused other options."""
    for (one, first), (other, second) in combinations([(run, _recipe_of(run)) for run in runs], 2):
        if change := _change(first, second):
            raise UserError(
                f"The folds are not of one recipe, so their scores are not pooled. From {one.name} to {other.name}, "
                f"{change}. Train them alike, or move the odd ones out of {one.parent}. Each fold's own scores are in "
                f"its {SCORES}/cases.csv."
            )


def _rows_of(root: Path, study: Study, fold: int) -> list[Row]:
    path = root / study.job_name(fold) / SCORES / "cases.csv"
    rows = read_table(path)
    if odd := sorted({*study.held_out[fold]} - {row["case"] for row in rows}):
        raise UserError(f"{path} and the split disagree about {odd[0]}. Delete that file and run the folds again.")
    return [row for row in rows if row["case"] in study.held_out[fold]]


def _pairs(root: Path, study: Study, folds: list[int], scored: list[Row]) -> list[Pair]:
    undrawn: dict[str, list[str]] = {row["case"]: [] for row in scored}
    for row in scored:
        if row.get("reference_volume_ml", 0) is None:  # a class that is rightly absent has 0
            undrawn[row["case"]].append(row["class"])
    pairs = [
        Pair(name, str(root / study.job_name(fold) / SCORES / f"{name}.nii.gz"), str(label), undrawn=undrawn[name])
        for fold in folds
        for name, label in study.held_out[fold].items()
    ]
    return sorted(pairs, key=lambda pair: pair.name)


def _postprocess(root: Path, study: Study, pairs: list[Pair], labels: Labels) -> dict[str, Any]:
    chosen, path = postprocessing.choose(pairs, labels), root / study.name / "cases_postprocessed.csv"
    if not chosen:
        owned.remove(path)
        print("Keeping only the largest component does not help.")
        return {"largest_component": [], "postprocessed": None}
    rows = score_pairs(pairs, labels, postprocessing.keeping_largest(labels, chosen), lesions=study.lesions)
    write_table(path, rows)
    summary = scores.summarise(rows)
    print(f"Keeping only the largest component of {', '.join(chosen)} gives {scores.describe(summary)}.")
    print(f"That was chosen on these same cases, which are in {path}.")
    return {"largest_component": chosen, "postprocessed": summary}

"""`rankwise check`: all that training would find wrong with a dataset, and all that it would make of it."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from monai.bundle import ConfigParser

from rankwise import owned
from rankwise.bundle.record import RunRecord
from rankwise.core.cache import fingerprint
from rankwise.core.ranks import failure
from rankwise.errors import UserError
from rankwise.files import size_text
from rankwise.segmentation.data import checks
from rankwise.segmentation.data.data import Data
from rankwise.segmentation.data.kinship import plain_id
from rankwise.segmentation.data.listing import Problem
from rankwise.segmentation.plan import chain
from rankwise.segmentation.plan.build import check_patch_size
from rankwise.segmentation.plan.plan import Plan
from rankwise.wording import counted
from rankwise_tools.arguments import as_flags, switch
from rankwise_tools.data.erasure import erasures
from rankwise_tools.data.rehearsal import rehearse
from rankwise_tools.terminal import typed

Rows = Iterator[tuple[str, str]]


def _sides(values: Any) -> str:
    return " x ".join("as stored" if value is None else f"{value:.4g}" for value in values)


def _range(rows: Sequence[Sequence[float]]) -> str:
    median, least, most = (_sides(pick(rows, axis=0)) for pick in (np.median, np.min, np.max))
    return median if least == most else f"median {median}, from {least} to {most}"


def _summary(data: Data) -> Rows:
    found = data.checked
    records = found.records.values()
    yield "layout", data.listing.source
    yield "cases", str(len(records))
    if not records:
        return
    if patients := {plain_id(case.group) for case in data.listing.cases if case.group}:
        yield "patients", str(len(patients) + sum(not case.group for case in data.listing.cases))
    yield "channels", ", ".join(found.channels)
    yield "shape (RAS)", _range([record.shape for record in records])
    yield "spacing, mm", _range([record.spacing for record in records])
    if labels := found.labels:
        if labels.coding:
            yield "label coding", labels.coding
        undrawn = [names for case, names in data.undrawn(labels).items() if case in found.records]
        for name, values in labels.classes.items():
            count = sum(not set(values).isdisjoint(record.label_values or ()) for record in records)
            note = f"; not drawn in {lacking}" if (lacking := sum(name in names for names in undrawn)) else ""
            yield "class", f"{name} = {', '.join(map(str, values))}, in {counted(count, 'case')}{note}"
        if undrawn:
            yield "partial labels", f"in {counted(len(undrawn), 'case')}; training and scores leave undrawn classes out"
        if labels.ignore is not None:
            yield "ignored value", str(labels.ignore)
    folds = ", ".join(f"{len(fold['train'])} + {len(fold['val'])}" for fold in found.split)
    yield "folds", f"{folds} (train + validate)"


def _plan(plan: Plan, network: Any) -> Rows:
    yield "bundle", plan.bundle
    yield "orientation", plan.orientation
    yield "spacing, mm", _sides(plan.spacing) if plan.spacing else "as stored"
    yield "normalisation", ", ".join(rule["scheme"] for rule in plan.normalization)
    yield "patch_size", _sides(plan.patch_size)
    yield "global_batch_size", str(plan.global_batch_size)
    yield "mirror_axes", str(plan.mirror_axes)
    yield "network", f"{type(network).__name__}, {sum(p.numel() for p in network.parameters()):,} parameters"


def _cache(config: ConfigParser, plan: Plan, problems: list[Problem]) -> Rows:
    dataset = config.get_parsed_content("train::dataloader").dataset
    if not dataset.enabled:
        yield "mode", "off"
        return
    store, items = dataset.store, config.get_parsed_content("data").everything
    voxel_bytes = 2 * plan.in_channels + (1 if plan.labels else 0)  # half precision, and a byte for the label
    size = plan.data["preprocessed_voxels"] * voxel_bytes
    stored = sum(store.path(fingerprint.of_item(item, dataset.recipe, store)[0]).exists() for item in items)
    needed = size * (1 - stored / len(items))
    free = shutil.disk_usage(next(filter(Path.exists, (store.cache_dir, *store.cache_dir.parents)))).free
    yield "folder", str(store.cache_dir)
    yield "size", f"about {size_text(size)}; {stored} of {counted(len(items), 'case is', 'cases are')} there already"
    yield "disk", f"{size_text(free)} free, so {'there is room' if needed < free else 'there is no room'}"
    if needed >= free:
        remedy = "Set cache_dir to a larger disk, run `rankwise cache prune`, or set cache_mode to partitioned."
        problems.append(Problem("cache", f"it needs {size_text(needed)} more, which its disk lacks. {remedy}", False))


def _rehearse_start(config: ConfigParser, problems: list[Problem], sections: dict[str, list[Any]]) -> Plan:
    """Take the steps of training that need no device, so that a wrong option or component shows now."""
    data, planner = config.get_parsed_content("data"), config.get_parsed_content("planner")
    planner.prepare()
    plan, network = config.get_parsed_content("active_plan"), config.get_parsed_content("network")
    problems += checks.odd_intensities(data.checked.records, plan.channels, plan.normalization)
    problems += erasures(data, plan)
    sections["Plan"] = list(_plan(plan, network))
    sections["Cache"] = list(_cache(config, plan, problems))
    len(data.validation)  # it may be refused
    check_patch_size(network, plan.patch_size)
    trainer = config.get_parsed_content("train::trainer")
    trainer.loader.learn_classes(data)
    if trainer.loader.annotated is not None:
        trainer.gradient.objective.expect_undrawn()
    if (rare := trainer.loader.rare) and rare.holders:
        sections["Plan"].append(("patches set aside", rare.describe()))
    savers = [handler for handler in config.get_parsed_content("train::handlers") if isinstance(handler, RunRecord)]
    plan = replace(plan, chain=savers[0].plan.chain) if savers else plan
    if plan.chain and plan.chain != chain.stock(plan.bundle):
        steps = (str(step.get("_target_")).rpartition(".")[2] for step in plan.chain)
        sections["Plan"].append(("preprocessing", ", ".join(steps)))
        config.get_parsed_content("validate::dataloader").preprocessing(dict(data.everything[0]))
    return plan


def check(
    data: Any, bundle: Any = None, quick: Any = False, overlay: Any = None, output: Any = None, **overrides: Any
) -> dict[str, Any]:
    """List a dataset's problems, and show its plan. It is read as training would read it.

    The exit status is 1 if there are errors.

    Args:
        data: the dataset's folder.
        bundle: a bundle's name or folder; left out, swin_unetr_brats for BraTS files and otherwise dynunet_ddp.
        quick: add the bundle's quick.json.
        overlay: a config file of your own, to add last.
        output: save the plan in this file, to edit it or to pass it as --plan.
    """
    if output is not None and (not isinstance(output, str) or not Path(output).absolute().parent.is_dir()):
        raise UserError(f"--output cannot be {output!r}. Name a file in a folder that exists, such as plan.json.")
    if output and Path(output).exists() and not _is_plan(Path(output)):
        raise UserError(f"{output} exists and is no plan. Choose another --output.")
    with rehearse(data, bundle, quick, overlay, overrides) as config:
        logging.getLogger("rankwise.segmentation.plan.planner").setLevel(logging.WARNING)  # the plan is printed below
        checks.logger.setLevel(logging.ERROR)  # and so are the problems
        cases: Data = config.get_parsed_content("data")
        problems, plan = list(dict.fromkeys(cases.inspection.problems)), None
        can_plan = cases.overlook_errors()
        sections = {"Data": list(_summary(cases))}
        try:
            plan = _rehearse_start(config, problems, sections) if can_plan else None
        except Exception as error:  # a user's own component may raise anything
            problems.append(Problem("config", failure.describe(error)))
    errors = [problem for problem in problems if problem.is_error]
    for problem in sorted(problems, key=lambda problem: (not problem.is_error, problem.case)):
        print(f"{'error' if problem.is_error else 'warning'}: {problem}")
    for title, rows in sections.items():
        print(f"\n{title}{', without the cases that have errors' if errors else ''}")
        print(*(f"  {name:<19}{text}" for name, text in rows), sep="\n")
    print(f"\nErrors: {len(errors)}. Warnings: {len(problems) - len(errors)}.")
    if errors or plan is None:
        raise UserError(f"The data cannot be trained on as it is. {errors[0] if errors else 'It gives no plan.'}")
    if output:
        plan = replace(plan, data={key: value for key, value in plan.data.items() if key != "seen"})  # it is untrained
        owned.write(Path(output), plan.text().encode(errors="surrogateescape"))
        print(f"The plan is in {output}.")
    chosen = {"bundle": bundle or (plan.bundle != "dynunet_ddp" and plan.bundle), "overlay": overlay, "plan": output}
    flags = {name: value for name, value in chosen.items() if value} | overrides
    length = ["--quick"] if switch("quick", quick) else ["--minutes", "20"]
    print(f"Next: {typed('train', data, *as_flags(flags), *length)}")
    shown = {title.lower(): dict(rows) for title, rows in sections.items()}
    return shown | {"plan": plan, "warnings": [str(problem) for problem in problems]}


def _is_plan(path: Path) -> bool:
    try:
        return bool(Plan.load(path))
    except UserError:
        return False

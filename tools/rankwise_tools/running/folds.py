"""`rankwise folds`: many jobs on one machine or one cluster, each with devices and cores of its own."""

import math
import os
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rankwise import owned
from rankwise.core.ranks.heartbeat import EXIT_STOPPED
from rankwise.core.ranks.lease import Lease
from rankwise.errors import UserError
from rankwise.wording import counted
from rankwise_tools import catalogue
from rankwise_tools.arguments import count, lesion_rule, number, switch
from rankwise_tools.running import slurm as job_array
from rankwise_tools.running import studies
from rankwise_tools.running.jobs import Job, Queue
from rankwise_tools.running.slots import Slot, divide, this_machine
from rankwise_tools.running.studies import Study

Work = dict[str, tuple[Study, int]]  # each job's name, study and fold


def folds(
    bundle: Any,
    *,
    output_dir: Any = None,
    slots: Any = None,
    nproc: Any = None,
    folds: Any = None,
    experiments: Any = None,
    quick: Any = False,
    overlay: Any = None,
    tta: Any = False,
    lesions: Any = None,
    max_minutes: Any = None,
    dry_run: Any = False,
    slurm: Any = False,
    collect: Any = False,
    job: Any = None,
    **overrides: Any,
) -> Any:
    """Cross-validate, or run a list of experiments. Other flags override the bundle's options.

    --minutes is for the whole command, and is fitted once for all folds.
    Run the same command again to continue. It exits with 75 if it was stopped, and with 1 if a job failed.

    Args:
        bundle: a bundle's name or folder.
        output_dir: gets a run in each fold_<k>/, and the out-of-fold scores in cases.csv.
        slots: how many jobs run at once; left out, as many as there are GPUs, or cores if there are none.
        nproc: the ranks of each job; left out, the GPUs are divided among the slots.
        folds: such as 0,2, or all. Left out: all, but for experiments fold 0.
        experiments: a JSON file that gives each experiment's name and overrides.
        quick: add the bundle's quick.json.
        overlay: a config file of your own, to add last.
        tta: score with mirror averaging.
        lesions: also count and score lesions one by one, as `rankwise score` does.
        max_minutes: when to save and stop all jobs.
        dry_run: only print the schedule.
        slurm: only write the jobs as a Slurm job array.
        collect: only gather the results of the jobs in output_dir.
        job: run just this one of the jobs in output_dir, as a task of the job array does.
    """
    dry_run, slurm, collect = switch("dry_run", dry_run), switch("slurm", slurm), switch("collect", collect)
    if sum((dry_run or slurm, collect, job is not None)) > 1:
        raise UserError("--collect and --job go neither with each other nor with --dry_run or --slurm. Give one.")
    if not isinstance(output_dir, str) and not (dry_run and output_dir is None):
        raise UserError("Pass --output_dir with a folder for the runs.")
    root = Path(output_dir or "OUTPUT_DIR").expanduser().absolute()
    at_once, ranks = slots and count("slots", slots), nproc and count("nproc", nproc)
    deadline = math.inf if max_minutes is None else time.monotonic() + 60 * number("max_minutes", max_minutes)
    base = Study("", str(catalogue.find(bundle)), switch("quick", quick), overlay, overrides, switch("tta", tta))
    base.lesions = lesion_rule(lesions or False)
    if collect:
        known_studies = [replace(s, lesions=s.lesions if lesions is None else base.lesions) for s in studies.load(root)]
        return _collect(root, _with_moved_data(root, known_studies, overrides))
    if job is not None:
        return _run_one(root, job, ranks, deadline)
    planned = _plan(root, base, experiments, folds, check_data=not dry_run)
    if slurm:
        _share_minutes(root, planned, at_once or len(_work(planned)))
        return _write_job_array(root, planned, ranks or 1, at_once, dry_run)
    work = _work(planned)
    places = _places(work, at_once, ranks)
    _share_minutes(root, planned, len(places))
    if dry_run:
        return _print_schedule(root, work, places)
    _check_places(root, planned)
    with _holding(root):
        # A study's earlier options stand until its jobs have accepted the new ones.
        known: dict[str, Study] = {}
        with suppress(UserError):  # there are none
            known = {study.name: study for study in studies.load(root)}
        known |= {study.name: study for study in planned if study.name not in known}
        for study in planned:
            known[study.name].turns = study.turns
        studies.save(root, list(known.values()))
        jobs = _run(root, work, places, deadline)
        complete = [s for s in planned if all(jobs[s.job_name(fold)].state == "finished" for fold in s.folds)]
        known |= {study.name: study for study in complete}
        studies.save(root, planned if complete == planned else list(known.values()))
        has_ended = not any(job.state in ("stopped", "waiting") for job in jobs.values())
        scores = _collect(root, complete) if complete and has_ended else None
        _exit_unless_finished(jobs)
    return scores


def _plan(root: Path, base: Study, experiments: Any, chosen: Any, check_data: bool) -> list[Study]:
    planned = []
    for name, own in (studies.read_experiments(Path(str(experiments))) if experiments else {"": {}}).items():
        overrides = {**base.overrides, **own}
        if taken := {"fold", "output_dir", "checkpoint"} & {*overrides}:
            raise UserError(f"Each job gets its own {taken.pop()}, so leave it out. Choose folds with --folds 0,1.")
        tta = switch("tta", overrides.pop("tta", base.tta))
        lesions = lesion_rule(overrides.pop("lesions", base.lesions))
        study = Study(name, base.bundle, base.quick, base.overlay, overrides, tta, lesions=lesions)
        usable = study.find_folds(root, check_data)
        if not usable:
            raise UserError("No fold has both training cases and unseen ones. Add cases, or correct the split.")
        if chosen in (None, "all"):
            study.folds = usable[:1] if experiments and chosen is None else usable
        else:
            study.folds = sorted({count("folds", word.strip(), 0) for word in str(chosen).strip("[]").split(",")})
        if unknown := sorted({*study.folds} - {*usable}):
            raise UserError(f"This data has no fold {unknown[0]}. Set --folds to some of {usable}, or to all.")
        planned.append(study)
    return planned


def _share_minutes(root: Path, planned: list[Study], at_once: int) -> None:
    """A study that has been fitted keeps its share, on whatever slots it goes on."""
    fitted = [study.name for study in planned if (root / study.name / "budget.json").is_file()]
    earlier = {study.name: study.turns for study in studies.load(root) if study.name in fitted} if fitted else {}
    for study in planned:
        study.turns = earlier.get(study.name, math.ceil(len(_work(planned)) / at_once))


def _with_moved_data(root: Path, planned: list[Study], overrides: dict[str, Any]) -> list[Study]:
    """The labels' places are in the manifest, so data is looked for only if the command says where it is now."""
    moved: dict[str, Any] = {name: overrides[name] for name in ("dataset_dir", "datalist") if name in overrides}
    for study in planned if moved else ():
        if not all(Path(label).exists() for fold in study.held_out for label in fold.values() if label):
            study.overrides |= moved
            study.find_labels(root)
    return planned


def _check_places(root: Path, planned: list[Study]) -> None:
    from rankwise.segmentation.report.table import refuse_foreign_table  # its folder imports MONAI

    for study in planned:
        if study.can_score:
            refuse_foreign_table(root / study.name / "cases.csv")


def _work(planned: list[Study]) -> Work:
    return {study.job_name(fold): (study, fold) for study in planned for fold in study.folds}


def _places(work: Work, at_once: int | None, ranks: int | None) -> list[Slot]:
    devices = {str(study.overrides.get("device", "auto")) for study, _ in work.values()}
    machine = this_machine(devices.pop() if len(devices) == 1 else "auto")
    at_once = at_once or max(min(len(work), machine.devices // (ranks or 1)), 1)
    if at_once > len(machine.cores):
        cores = counted(len(machine.cores), "core")
        print(f"Warning: {at_once} slots must share {cores}. Lower --slots.", file=sys.stderr)
    return divide(machine, at_once, ranks)


@contextmanager
def _holding(root: Path) -> Iterator[None]:
    lease = Lease(root, lambda: os._exit(1))  # another queue has taken over, and the jobs stop when this one ends
    try:
        lease.acquire()
    except OSError as error:
        raise UserError(f"Cannot write to output_dir {root}: {error.strerror}. Choose another.") from None
    try:
        yield
    finally:
        lease.release()


def _run(root: Path, work: Work, places: list[Slot], deadline: float) -> dict[str, Job]:
    jobs = {
        name: Job(name, study.commands(root, fold, places[0].ranks), root / "logs" / f"{name}.log")
        for name, (study, fold) in work.items()
    }
    Queue(places, deadline).run(list(jobs.values()))
    return jobs


def _run_one(root: Path, name: str, ranks: int | None, deadline: float) -> None:
    work = _work(studies.load(root))
    if name not in work:
        raise UserError(f"{root} has no job {name!r}. Set --job to one of {', '.join(work)}.")
    work = {name: work[name]}
    _exit_unless_finished(_run(root, work, _places(work, 1, ranks), deadline))


def _exit_unless_finished(jobs: dict[str, Job]) -> None:
    if failed := [job for job in jobs.values() if job.state == "failed"]:
        raise UserError(
            f"{len(failed)} of {counted(len(jobs), 'job')} failed: {', '.join(job.name for job in failed)}. "
            "The cause is above, "
            f"and in {failed[0].log}. Mend it and run the same command again to finish only those."
        )
    if any(job.state != "finished" for job in jobs.values()):
        print("Stopped. Run the same command again to continue.")
        sys.exit(EXIT_STOPPED)


def _collect(root: Path, planned: list[Study]) -> Any:
    from rankwise_tools.running.collect import collect  # it imports MONAI, which a task of a job array can do without

    return collect(root, planned)


def _print_schedule(root: Path, work: Work, places: list[Slot]) -> None:
    for at, slot in enumerate(places):
        print(f"Slot {at}: {slot}")
    for at, (name, (study, fold)) in enumerate(work.items()):
        where = f"on slot {at}" if at < len(places) else "on the next free slot"
        state = "complete" if study.is_complete(root, fold) else where
        print(f"{name}: {counted(len(study.held_out[fold]), 'validation case')}, {state}")
        print(f"    {shlex.join(study.train_command(root, fold, places[0].ranks))}")


def _write_job_array(root: Path, planned: list[Study], ranks: int, at_once: int | None, dry_run: bool) -> None:
    bundle, path = planned[0].bundle, root / "folds.sbatch"
    on_gpus = any(study.overrides.get("device") != "cpu" for study in planned)
    text = job_array.script(bundle, root, list(_work(planned)), ranks, at_once, on_gpus)
    if dry_run:
        print(text, end="")
        return
    with _holding(root):
        studies.save(root, planned)
        owned.write(path, text.encode(errors="surrogateescape"))
    print(f"Submit the jobs:\n    {shlex.join(['sbatch', str(path)])}\nWhen all have finished:")
    print(f"    {shlex.join(['rankwise', 'folds', bundle, '--collect', '--output_dir', str(root)])}")

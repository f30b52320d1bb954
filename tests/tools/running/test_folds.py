"""`rankwise folds` and `rankwise scale` on real bundles."""

import json
import multiprocessing
import os
import shlex
import shutil
import statistics
import subprocess
import sys
from collections import Counter
from contextlib import suppress

import psutil
import pytest

import harness
from harness import losses, records, status
from rankwise.files import write_json
from rankwise.reading import read_json
from rankwise.segmentation.report.table import COLUMNS, read_table, write_table
from rankwise_tools.arguments import as_flags
from rankwise_tools.data import phantoms
from rankwise_tools.running import collect, jobs, studies
from rankwise_tools.sharing import model_card
from rankwise_tools.sharing.trained import find_models


class Forked:
    """Stands in for a job's fresh interpreter, whose imports would take far longer than the job."""

    stdin = returncode = None

    def __init__(self, command, slot, log):
        arguments = harness.bundle_main, [command[command.index("run") :]], dict(os.environ), log
        self.process = multiprocessing.get_context("fork").Process(target=harness._rank, args=arguments)
        self.process.start()

    def poll(self):
        self.returncode = self.process.exitcode
        return self.returncode

    def wait(self):
        self.process.join()


def forking_main(words):
    jobs.start = Forked
    harness.cli_main(words)


def folds(*words, bundle="dynunet_ddp", environment=None, main=forking_main, **flags):
    words = ["folds", bundle, *words, *as_flags(flags)]
    return harness.start_ranks(main, words, environment=lambda _: environment or {})


@pytest.fixture(scope="module")
def recipe(dataset):
    return {"dataset_dir": dataset, "overlay": harness.configs(overlay=harness.TINY_NETWORK)[-1], **harness.TINY}


@pytest.fixture(scope="module")
def crossed(recipe, tmp_path_factory):
    job = folds(slots=2, output_dir=(root := tmp_path_factory.mktemp("cv") / "it's 2024.10"), **recipe).succeed()
    job.folder = root
    return job


def test_every_case_is_scored_once_with_its_folds_last_weights(crossed, reference_run):
    root = crossed.folder
    rows, summary = read_table(root / "cases.csv"), read_json(root / "summary.json")
    assert [row["case"] for row in rows] == [f"case_{index:03d}" for index in range(10) for _ in range(2)]
    harness.assert_same_run(root / "fold_0", reference_run)
    last = [records(root / f"fold_{fold}", "validation")[-1]["mean_dice"] for fold in range(5)]
    assert list(summary["folds"].values()) == pytest.approx(last, abs=1e-5)
    spread = {"mean": statistics.mean(last), "std": statistics.stdev(last)}
    assert summary["mean_dice_over_folds"] == pytest.approx(spread, abs=1e-5)
    assert "model_final.pt" in (root / "fold_3/out_of_fold/evaluate.log").read_text()
    assert "case_009" in (root / "report.html").read_text()


def test_lesions_are_scored_from_the_saved_masks_and_an_old_table_gains_the_new_columns(crossed, dataset, tmp_path):
    root = shutil.copytree(crossed.folder, tmp_path / "cv")
    old = root / "fold_0/out_of_fold/cases.csv"
    write_table(old, [row | {"hd95": None} for row in read_table(old)], COLUMNS)
    folds("--collect", output_dir=root).succeed()
    assert (root / "cases.csv").read_text() == (crossed.folder / "cases.csv").read_text()
    assert "lesion F1" in folds("--collect", "--lesions", output_dir=root).succeed().output
    head, *lines = (root / "cases.csv").read_text().splitlines()
    scored = harness.command("score", old.parent, dataset / "labelsTr", "--lesions").output.splitlines()
    assert head.endswith("lesion_hd95") and len({*lines} & {*scored}) == 4


def test_the_printed_command_predicts_with_the_ensemble(crossed, dataset, tmp_path):
    summary = read_json(crossed.folder / "summary.json")
    assert summary["command"] in crossed.output
    _, _, bundle, *words = shlex.split(summary["command"])
    flags = {name[2:]: value for name, value in zip(words[::2], words[1::2], strict=True)}
    assert (flags.pop("dataset_dir"), flags.pop("output_dir")) == ("IMAGES", "PREDICTIONS")
    assert json.loads(flags.get("largest_component", "[]")) == summary["largest_component"]
    job = harness.start(flags.pop("task"), dataset / "imagesTr", tmp_path, bundle=bundle, **flags).succeed()
    assert job.output.count("model_final.pt: Loaded") == 5
    assert len(list(tmp_path.glob("case_*.nii.gz"))) == 10


def test_a_moved_folder_is_collected_and_an_extended_fold_is_scored_again_but_not_pooled(crossed, recipe, tmp_path):
    root = shutil.copytree(crossed.folder, tmp_path / "cv")
    (root / "cases.csv").unlink()
    folds("--collect", output_dir=root).succeed()
    assert (root / "cases.csv").read_text() == (crossed.folder / "cases.csv").read_text()
    harness.train(recipe["dataset_dir"], root / "fold_1", fold=1, epochs=3).succeed()
    assert "have not finished: fold_1." in folds("--collect", output_dir=root).wait().error
    job = folds(folds=1, output_dir=root, **recipe | {"epochs": 3}).wait()
    assert "not pooled. From fold_0 to fold_1, epochs was 2 and is now 3." in job.error
    assert not (root / "cases.csv").exists() and not (root / "summary.json").exists()
    own, last = (records(root / folder, "validation")[-1] for folder in ("fold_1/out_of_fold", "fold_1"))
    assert last["epoch"] == 3 and own["mean_dice"] == pytest.approx(last["mean_dice"], abs=1e-5)
    shutil.rmtree(root / "fold_1/checkpoints")
    assert "epochs was 2 and is now 3." in folds("--collect", output_dir=root).wait().error


@pytest.mark.parametrize(
    ("steps", "other_steps", "schedule", "words"),
    [
        ("auto", "auto", {"_target_": "PolynomialLR", "total_iters": 9}, None),
        ("auto", "auto", {"_target_": "StepLR"}, "lr_scheduler was"),
        (8, 9, {"_target_": "PolynomialLR", "total_iters": 9}, "steps_per_epoch was 8 and is now 9"),
        (8, 8, {"_target_": "PolynomialLR", "total_iters": 8, "power": 2}, "lr_scheduler#power"),
    ],
)
def test_only_the_number_of_cases_may_change_a_folds_schedule(steps, other_steps, schedule, words):
    def recipe(fold, steps, schedule):
        settings = {"fold": fold, "steps_per_epoch": 8 + fold if steps == "auto" else steps, "lr_scheduler": schedule}
        return {"options": {"steps_per_epoch": steps}, "format": 3, "settings": settings}

    first = recipe(0, steps, {"_target_": "PolynomialLR", "total_iters": 8})
    change = collect._change(first, recipe(1, other_steps, schedule))
    assert words in change if words else change is None


def test_other_post_processing_scores_a_fold_again(crossed, recipe, tmp_path):
    root, steps = shutil.copytree(crossed.folder, tmp_path / "cv"), "+validate#postprocessing#transforms"
    erase = {"_target_": "Lambdad", "keys": "pred", "func": "$lambda x: x * 0"}
    overlay = harness.configs(overlay={**harness.TINY_NETWORK, steps: [erase]})[-1]
    folds(folds=0, output_dir=root, **recipe | {"overlay": overlay}).succeed()
    before, after = (read_json(folder / "summary.json")["folds"]["fold_0"] for folder in (crossed.folder, root))
    assert before > after == 0


def test_scores_that_may_include_seen_cases_are_not_published(crossed, recipe, tmp_path):
    root = shutil.copytree(crossed.folder, tmp_path / "cv")
    assert model_card.measured(find_models(str(root)))["cases"] == 10
    for fold in range(1, 5):
        shutil.rmtree(root / f"fold_{fold}")
    folds(folds=0, output_dir=root, score_seen=True, **recipe).succeed()
    assert model_card.measured(find_models(str(root))) is None


def test_experiments_of_which_one_fails(recipe, tmp_path):
    broken = {"patch_size": [17, 17, 17], "network_def#kernel_size": 0}
    write_json(tmp_path / "list.json", {"broken": broken, "slow": {"learning_rate": 0.001}, "usual": {"seed": 1}})
    job = folds(experiments=tmp_path / "list.json", slots=1, output_dir=tmp_path / "cv", **recipe).wait()
    assert "1 of 3 jobs failed: broken/fold_0" in job.error
    assert [records(tmp_path / "cv" / name / "fold_0")[0]["lr"] for name in ("slow", "usual")] == [0.001, 0.01]
    assert [read_json(tmp_path / "cv" / name / "summary.json")["cases"] for name in ("slow", "usual")] == [2, 2]
    assert "mean Dice over folds" in job.output
    harness.command("report", tmp_path / "cv").succeed()
    assert "Out-of-fold scores of slow" in (tmp_path / "cv/report.html").read_text()


@pytest.mark.slow
def test_pretraining_has_a_loss_to_report_and_nothing_to_score(dataset, tmp_path):
    flags = {"dataset_dir": dataset / "imagesTr", "epochs": 1, "steps_per_epoch": 2, "global_batch_size": 2}
    flags["patch_size"] = "64,32,32"
    job = folds("--quick", bundle="swin_unetr_pretrain", folds=0, output_dir=tmp_path, **flags).succeed()
    loss = f"{records(tmp_path / 'fold_0', 'validation')[-1]['loss']:.4f}"
    assert f"loss {loss}" in job.output and loss in (tmp_path / "fold_0/report.html").read_text()
    assert "incomplete" not in (tmp_path / "logs/fold_0.log").read_text()


@pytest.mark.slow
def test_brats_regions_are_scored_and_drawn(tmp_path):
    data = phantoms.write_brats(tmp_path / "data", 5, shape=(40, 40, 32))
    flags = {"dataset_dir": data, "epochs": 1, "steps_per_epoch": 2, "patch_size": "32,32,64"}
    folds("--quick", "--tta", bundle="swin_unetr_brats", folds=0, output_dir=tmp_path / "cv", **flags).succeed()
    summary = read_json(tmp_path / "cv/summary.json")
    assert list(summary["dice"]) == ["TC", "WT", "ET"] and "--tta true" in summary["command"]
    assert "TC + WT + ET" in (tmp_path / "cv/fold_0/report.html").read_text()


def test_a_dry_run_prints_the_schedule_and_writes_nothing(recipe, tmp_path):
    machine = {"CUDA_VISIBLE_DEVICES": "4,5,6,7", "RANKWISE_CACHE": tmp_path / "cache"}
    shown = folds("--dry_run", environment=machine, slots=2, output_dir=tmp_path / "cv", **recipe).succeed().output
    assert "Slot 0: GPU 4,5," in shown and "Slot 1: GPU 6,7," in shown
    assert shown.count("multi_gpu_train.json") == shown.count("--global_batch_size=4") == 5
    assert "fold_4: 2 validation cases, on the next free slot" in shown
    assert not list(tmp_path.iterdir())


def test_a_job_array_gives_what_one_machine_gives(crossed, recipe, tmp_path):
    assert "sbatch" in folds("--slurm", folds="2,4", output_dir=tmp_path, **recipe).succeed().output
    assert "--array=0-1\n" in (tmp_path / "folds.sbatch").read_text()
    folds(job="fold_4", nproc=1, output_dir=tmp_path).succeed()
    assert "have not finished: fold_2." in folds("--collect", output_dir=tmp_path).wait().error
    folds(job="fold_2", nproc=1, output_dir=tmp_path).succeed()
    folds("--collect", output_dir=tmp_path).succeed()
    ours, theirs = (read_table(root / "cases.csv") for root in (tmp_path, crossed.folder))
    assert len(ours) == 8 and all(row in theirs for row in ours)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"epoch": 3}, "Did you mean --epochs"),
        ({"fold": 1}, "--folds"),
        ({"folds": "0,7"}, "no fold 7"),
        ({"slots": 0}, "--slots cannot be"),
        ({"dataset_dir": "nowhere"}, "does not exist"),
        ({"experiments": {"../up": {}}}, "cannot name a folder"),
        ({"experiments": [1]}, "no list of experiments"),
        ({"collect": True}, "has no folds.json"),
    ],
    ids=str,
)
def test_a_mistake_is_named_before_any_job_starts(recipe, tmp_path, flags, words):
    if "experiments" in flags:
        write_json(tmp_path / "list.json", flags["experiments"])
        flags = {"experiments": tmp_path / "list.json"}
    assert words in folds(output_dir=tmp_path / "cv", **recipe | flags).wait().error
    assert not (tmp_path / "cv").exists()


@pytest.mark.slow
def test_folds_of_other_code_are_neither_shown_again_nor_pooled(recipe, tmp_path):
    def run(fold, factor):
        (tmp_path / "bundle/own_step.py").write_text(f"def scale(x): return {factor} * x")
        return folds(bundle=str(tmp_path / "bundle"), folds=fold, output_dir=tmp_path / "cv", **flags).wait()

    shutil.copytree(harness.ROOT / "bundles/dynunet_ddp", tmp_path / "bundle")
    function = {"_target_": "own_step.scale", "_mode_": "callable"}
    overlay = {**harness.TINY_NETWORK, "extra_transforms": [{"_target_": "Lambdad", "keys": "image", "func": function}]}
    flags = recipe | {"overlay": harness.configs(overlay=overlay)[-1], "epochs": 1}
    assert "Mean Dice" in run(0, 1).succeed().output
    for fold in (0, 1):
        job = run(fold, 2.5)
        assert job.error and "the code in own_step.py has changed" in job.output and "Mean Dice" not in job.output


@pytest.mark.real_data
def test_hippocampus_on_two_slots_survives_a_kill(real_data, tmp_path):
    tally = {"_target_": "parts.Tally", "path": str(tmp_path / "tally")}
    overlay = harness.configs(overlay={**harness.TINY_NETWORK, "+preprocessing#transforms": [tally]})[-1]
    flags = {"dataset_dir": real_data / "Task04_Hippocampus", "output_dir": (root := tmp_path / "cv"), "slots": 2}
    flags |= {"overlay": overlay, "epochs": 4, "steps_per_epoch": 5, "global_batch_size": 1, "overlap": 0}
    search_path = os.pathsep.join(str(harness.ROOT / folder) for folder in ("tests", "bundles", "tools"))
    environment = {"PYTHONPATH": search_path, "RANKWISE_CACHE": tmp_path / "cache"}
    first = folds(environment=environment, main=harness.cli_main, **flags)
    harness.wait_until(lambda: len(losses(root / "fold_1")) > 7 or first.codes != [None], timeout=300)
    queue = psutil.Process(first.processes[0].pid)
    for process in (queue, *queue.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    assert status(root / "fold_1")["state"] == "running"
    second = folds(environment=environment, main=harness.cli_main, **flags).wait(550).succeed()
    assert "Resuming after step" in (root / "fold_1/train.log").read_text()
    for fold in range(5):
        assert [record["step"] for record in records(root / f"fold_{fold}")] == list(range(1, 21))
    names = [path.name.removesuffix(".nii.gz") for path in flags["dataset_dir"].glob("labelsTr/[!.]*.nii.gz")]
    assert len(names) == 208 and "over 208 cases" in second.output
    assert Counter((tmp_path / "tally").read_text().split()) == Counter(names)
    scored = Counter((row["case"], row["class"]) for row in read_table(root / "cases.csv"))
    assert scored == Counter((name, part) for name in names for part in ("Anterior", "Posterior"))


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_scale_measures_ranks_and_concurrent_jobs(recipe, tmp_path):
    flags = as_flags({**recipe, "nproc": 2, "steps": 3, "output_dir": tmp_path})
    command = [sys.executable, "-m", "rankwise_tools", "scale", "dynunet_ddp", *flags]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=500)
    assert shown.returncode == 0, shown.stderr
    found = json.loads((tmp_path / "scale.json").read_text())
    layouts = [(r["jobs"], r["ranks"], r["devices"], r["global_batch_size"]) for r in found["results"]]
    assert layouts == [(1, 1, 1, 4), (1, 2, 2, 4), (1, 1, 2, 4), (2, 1, 1, 4)]
    tried = [(r["ranks"], r["global_batch_size"], r["options"]) for r in found["with_options"]]
    assert tried == [(2, 8, {"batch_scale": 2}), (2, 4, {"ranks_per_patch": 2})]
    assert "With `--nproc 2 --ranks_per_patch 2`" in shown.stdout
    fastest = max(found["results"][:3], key=lambda result: result["samples_per_second"])
    assert f"rankwise launch --nproc {fastest['ranks']}" in shown.stdout
    assert harness.files_in(tmp_path) == [".rankwise/scale.json.sha256", "scale.json"]


def test_minutes_are_shared_among_the_jobs_and_fitted_once(recipe, tmp_path):
    flags = recipe | {"epochs": 1, "steps_per_epoch": 1, "global_batch_size": 2, "patch_size": 16, "quick": True}
    timed = {"overlay": harness.configs(overlay=harness.TINY_NETWORK | {"minutes": 60})[-1]}
    folds(slots=1, folds="0,1", output_dir=tmp_path, **flags | timed).succeed()
    assert "quick.json" not in str(studies.load(tmp_path)[0].configs("evaluate"))
    budget = read_json(tmp_path / "budget.json")
    assert (budget["minutes"], budget["epochs"]) == (30, 1)
    assert all(read_json(tmp_path / f"fold_{fold}/models/plan.json")["budget"] == budget for fold in (0, 1))
    again = folds("--dry_run", slots=2, folds="0,1", minutes=60, output_dir=tmp_path, **flags).succeed()
    assert again.output.count("--minutes=30") + again.output.count("--minutes 30") == 2
    assert "budget.json" not in folds("--dry_run", minutes="null", **flags | timed).succeed().output

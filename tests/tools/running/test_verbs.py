"""`train`, `predict` and `evaluate`. Most tests fork their ranks, which saves importing MONAI in each."""

import io
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

import harness
import rankwise_tools
from rankwise import Predictor, UserError
from rankwise.archive import unpack
from rankwise.segmentation.report.scores import summarise
from rankwise_tools import catalogue
from rankwise_tools.running import launch
from rankwise_tools.sharing.pack import pack


@pytest.fixture
def started(monkeypatch, tmp_path):
    """Each job's flags. Nothing is run."""
    jobs = []

    def note(command, ranks, environment):
        jobs.append(dict(word[2:].split("=", 1) for word in command if word.startswith("--")) | {"ranks": ranks})
        Path(jobs[-1]["output_dir"]).mkdir(parents=True, exist_ok=True)
        Path(jobs[-1]["output_dir"], "a.log").touch()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(launch, "run_job", note)
    return jobs


@pytest.fixture
def forked(monkeypatch, tmp_path):
    def run(command, ranks, environment):
        harness.start_ranks(harness.bundle_main, command[command.index("run") :], ranks=ranks).succeed()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(launch, "run_job", run)


def edit(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def test_the_three_verbs_hand_their_results_on(forked, dataset, reference_run, tmp_path, capsys):
    run = rankwise_tools.train(dataset, **harness.TINY, **harness.TINY_NETWORK)
    assert run.output_dir == tmp_path / "runs" / dataset.name and run.steps == 10
    assert harness.losses(run) == harness.losses(reference_run)
    assert run.mean_dice == pytest.approx(max(one["mean_dice"] for one in harness.records(run, "validation")))
    assert f"Next: rankwise predict runs/{dataset.name} IMAGES" in capsys.readouterr().out

    image = dataset / "imagesTr/case_003.nii.gz"
    masks = rankwise_tools.predict(run, image).masks
    assert list(masks) == ["case_003"]
    np.testing.assert_array_equal(nib.load(masks["case_003"]).dataobj, Predictor.load(run).predict(image).dataobj)
    line, *_, last = capsys.readouterr().out.splitlines()
    assert last == f"Next: rankwise review predictions/{dataset.name}_case_003"
    masks["case_003"].unlink()
    assert shlex.split(line)[:4] == ["python", "-m", "monai.bundle", "run"]
    harness.start_ranks(harness.bundle_main, shlex.split(line)[3:]).succeed()
    assert masks["case_003"].exists()

    scores = rankwise_tools.evaluate(run, dataset)
    assert scores.dice == pytest.approx(run.dice, abs=1e-6)
    assert rankwise_tools.report(scores) == scores.table.with_name("report.html")
    assert (scores.cases, scores.mean_dice) == (2, pytest.approx(summarise(scores.rows)["mean_dice"]))


def test_default_folders_keep_other_inputs_apart_and_stay_out_of_the_data(started, reference_run, monkeypatch):
    for site in "ABA":
        Path(site, "images").mkdir(parents=True, exist_ok=True)
        rankwise_tools.predict(reference_run, f"{site}/images")
    rankwise_tools.train("A", quick=True, fold=2)
    monkeypatch.chdir("A")
    rankwise_tools.train(".")
    masks = f"predictions/{reference_run.name}_images"
    expected = [masks, f"{masks}_2", masks, "runs/A_quick_fold2", "A_runs/A"]
    assert [os.path.relpath(job["output_dir"], "..") for job in started] == expected


def test_every_gpu_gets_a_rank(started, dataset, reference_run, monkeypatch, capsys):
    monkeypatch.setattr(launch, "gpu_count", lambda: 4)
    rankwise_tools.train(dataset)
    assert capsys.readouterr().out.startswith("torchrun --standalone --nproc_per_node 4 -m monai.bundle run --config")
    rankwise_tools.train(dataset, device="cuda:1")
    rankwise_tools.predict(reference_run, dataset / "imagesTr/case_000.nii.gz")
    assert [job["ranks"] for job in started] == [4, 1, 1] and "multi_gpu_train" in started[0]["config_file"]


def test_folds_are_an_ensemble_with_what_they_chose(started, dataset, reference_run, tmp_path):
    for fold in range(2):
        shutil.copytree(reference_run, f"CV/fold_{fold}")
    Path("CV/summary.json").write_text('{"largest_component": ["organ"]}')
    rankwise_tools.predict("CV", dataset)
    assert started[0]["checkpoint"] == repr([f"{tmp_path}/CV/fold_{fold}/models/model_final.pt" for fold in range(2)])
    assert started[0]["largest_component"] == "['organ']"


def test_a_packed_bundle_is_data_unless_it_is_trusted(started, dataset, reference_run, tmp_path):
    shipped = str(catalogue.find("dynunet_ddp"))
    Path("tta.json").write_text('{"tta": true, "overlap": 0.25}')
    pack(str(reference_run), "model.zip", overlay="tta.json")
    for packed in ("model.zip", *(harness.TESTS / "released").glob("packed*.zip")):
        rankwise_tools.predict(packed, dataset)
        assert shipped in started[-1]["config_file"]
    assert (started[0]["tta"], started[0]["overlap"]) == ("True", "0.25")
    bundle = unpack(Path("model.zip"), tmp_path)
    edit(
        bundle / "configs/inference.json",
        **{"+postprocessing#transforms": [{"_target_": "FillHolesd", "keys": "pred"}]},
    )
    with pytest.raises(UserError, match=r"steps of its own.*--trust_code"):
        rankwise_tools.predict(bundle, dataset)
    rankwise_tools.predict(bundle, dataset, trust_code=True)
    assert str(bundle) in started[-1]["config_file"]


def test_an_edited_copy_predicts_only_for_a_user_who_has_run_it(started, dataset, reference_run, tmp_path):
    mine, run = rankwise_tools.copy("dynunet_ddp", "mine"), Path(shutil.copytree(reference_run, "run"))
    edit(run / "run.json", options={"bundle_root": str(mine)})
    rankwise_tools.predict(run, dataset)
    edit(mine / "configs/inference.json", overlap=0.75)
    with pytest.raises(UserError, match=f"--bundle {mine}"):
        rankwise_tools.predict(run, dataset)
    rankwise_tools.train(dataset, bundle=mine)
    rankwise_tools.predict(run, dataset)
    assert [str(mine) in job["config_file"] for job in started] == [False, True, True]


def test_a_notebook_sees_the_ranks_output_and_their_end_as_an_exception():
    def run(script):
        launch.run_job([sys.executable, "-c", f"import os, sys, time\n{script}"], 2)

    with redirect_stdout(io.StringIO()) as cell, ThreadPoolExecutor() as pool:
        pool.submit(run, "os.write(1 + int(os.environ['RANK']), os.environ['RANK'].encode())").result()
    assert sorted(cell.getvalue()) == ["0", "1"]
    with pytest.raises(UserError, match="exited with status 3"):
        run("sys.exit(3)")
    with pytest.raises(rankwise_tools.Stopped):
        run("sys.exit(75)")


@pytest.mark.slow
def test_an_interrupted_cell_saves_its_run_on_two_ranks(dataset, tmp_path):
    def interrupt():
        harness.wait_until(lambda: harness.losses(tmp_path))
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with redirect_stdout(io.StringIO()) as cell, pytest.raises(KeyboardInterrupt):
        rankwise_tools.train(dataset, output_dir=tmp_path, nproc=2, **harness.TINY_NETWORK)
    assert harness.status(tmp_path)["state"] == "stopped" and any(tmp_path.glob("checkpoints/*.pt"))
    assert "Ranks: 2" in cell.getvalue()


def test_the_launcher_of_one_prediction_imports_no_library_that_its_rank_imports_again(
    reference_run, dataset, tmp_path
):
    script = (
        "import sys; from rankwise_tools import cli; from rankwise_tools.running import launch; "
        "launch.run_job = lambda *_: print(sorted({'torch', 'numpy', 'nibabel'} & sys.modules.keys())); cli.main()"
    )
    words = ["predict", reference_run, next(dataset.glob("imagesTr/*")), "--output_dir", tmp_path]
    assert "\n[]\n" in subprocess.check_output([sys.executable, "-c", script, *words], text=True, timeout=60)

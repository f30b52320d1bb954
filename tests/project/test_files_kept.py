"""No command loses a user's file, or uses other inputs than it began with."""

import errno
import gzip
import os
import resource
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from ignite.engine import Events
from monai.transforms import LoadImaged

import harness
from rankwise import SharedCacheDataset, owned
from rankwise.core.cache.entries import Store
from rankwise.core.handlers import checkpoints
from rankwise.core.handlers.records import MetricsLog
from rankwise.errors import UserError
from rankwise.files import remove_partial_files, write_json
from rankwise.reading import read_json
from rankwise.segmentation.report import scores
from rankwise_tools.data.cache import cache
from rankwise_tools.data.phantoms import organ, save
from rankwise_tools.results.report import report
from rankwise_tools.results.score import score
from segmentation.report.test_report import made_up_run
from tools.running.test_folds import folds

IMAGE, LABEL = organ(0, (15, 27, 13))
CASES = "image,label\nimages/a.nii.gz,labels/a.nii.gz\n"


def aside(folder):
    return sorted(path.read_bytes() for path in folder.glob("before_*/*"))


def test_only_what_was_changed_is_set_aside(tmp_path, caplog):
    path = tmp_path / "summary.json"
    for content in (b"first", b"second"):
        owned.write(path, content)
    assert not aside(tmp_path) and not caplog.text
    for edit in (b"edit 1", b"edit 2"):
        path.write_bytes(edit)
        owned.write(path, b"third")
    path.write_bytes(b"edit 3")
    owned.remove(path)
    assert aside(tmp_path) == [b"edit 1", b"edit 2", b"edit 3"] and not path.exists()
    assert caplog.text.count(f"{path} was changed") == 3


@pytest.mark.parametrize("renames", [0, 1])
def test_the_proof_outlasts_a_kill_during_a_write(tmp_path, monkeypatch, renames):
    owned.write(tmp_path / "a", b"old")
    allowed = [os.replace] * renames
    with monkeypatch.context() as patch, pytest.raises(IndexError):
        patch.setattr(os, "replace", lambda *paths: allowed.pop()(*paths))
        owned.write(tmp_path / "a", b"new")
    assert (tmp_path / "a").read_bytes() == b"old" and owned.is_ours(tmp_path / "a")


@pytest.mark.parametrize(("ending", "is_kept"), [(b'{"kind": "tra', False), (b"# my note\n", True)])
def test_a_killed_runs_metrics_are_its_own_unless_edited(tmp_path, ending, is_kept):
    log = MetricsLog(tmp_path, [])
    log.add({"kind": "train", "step": 1, "loss": 0.1})
    log.lines.write(ending)
    log.lines.close()
    MetricsLog(tmp_path, []).close()
    assert [content.endswith(ending) for content in aside(tmp_path)] == [True] * is_kept
    assert owned.is_ours(tmp_path / "metrics.jsonl")


def test_tidying_takes_no_file_with_a_similar_name(tmp_path):
    store = Store(tmp_path)
    mine = [tmp_path / ".thesis.partial", tmp_path / "step_000000001_keep.pt"]
    mine += [store.folder / "aa/mine.case", store.folder / "run-dead/notes.txt"]
    for path in mine:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        for old in (path, path.parent):
            os.utime(old, (0, 0))
    remove_partial_files(tmp_path)
    for step in range(2, 6):
        checkpoints.save(tmp_path, {"step": step})
    cache("prune", cache_dir=tmp_path, older_than_days="1")
    assert all(path.exists() for path in mine)


def test_score_and_report_refuse_a_file_of_another_kind(tmp_path):
    save(tmp_path / "labels/a.nii.gz", LABEL, np.eye(4))
    (mine := tmp_path / "cases.csv").write_text(CASES)
    with pytest.raises(UserError, match="is no table of scores"):
        score(str(tmp_path / "labels"), str(tmp_path / "labels"), output=str(mine))
    with pytest.raises(UserError, match="is no report"):
        report(made_up_run(tmp_path / "run", 1, 2, 10.0), output=str(mine))
    assert mine.read_text() == CASES


def test_evaluation_refuses_to_replace_the_list_of_cases(dataset, reference_run, tmp_path):
    (tmp_path / "cases.csv").write_text(CASES)
    job = harness.start("evaluate", dataset, tmp_path, checkpoint=reference_run / "models/model.pt").wait()
    assert "cases.csv exists and is no table of scores" in job.error
    assert (tmp_path / "cases.csv").read_text() == CASES


@pytest.fixture
def predict(reference_run, tmp_path):
    def run(output="out", **flags):
        flags = {"checkpoint": reference_run / "models/model.pt", "precision": "fp32", **flags}
        return harness.start("inference", tmp_path / "in", tmp_path / output, **flags).wait()

    return run


def test_labels_and_corrections_stay_and_masks_without_a_receipt_move(predict, tmp_path):
    for name in ("corrected", "label", "plain", "released"):
        save(tmp_path / f"in/{name}.nii.gz", IMAGE, np.eye(4))
    out = predict(ranks=2).succeed().folder
    mask = nib.load(out / "corrected.nii.gz")
    nib.save(nib.Nifti1Image(LABEL, mask.affine, mask.header), out / "corrected.nii.gz")
    (out / "label.nii.gz").write_bytes(nib.Nifti1Image(LABEL, np.eye(4)).to_bytes())  # not gzipped
    for name in ("label", "released"):
        (out / f".rankwise/{name}.nii.gz.sha256").unlink()
    before = {path.name.partition(".")[0]: path.read_bytes() for path in out.glob("*.nii.gz")}
    job = predict(overlap=0.25)
    assert "corrected.nii.gz was changed" in job.output and "1 of the cases" in job.error
    assert "label.nii.gz exists and is no prediction" in job.error
    same = [name for name, content in before.items() if (out / f"{name}.nii.gz").read_bytes() == content]
    assert sorted(same) == ["corrected", "label"] and aside(out) == [before["released"]]


class Meddle:
    """Once the first case has been predicted, replaces an image or fills the disk."""

    def __init__(self, image=None):
        self.image = image

    def attach(self, evaluator):
        evaluator.add_event_handler(Events.ITERATION_STARTED, self.strike)

    def strike(self):
        if self.image:
            return save(Path(self.image), IMAGE[::-1], np.eye(4))
        opened = os.open

        def full(path, flags, *rest, **more):
            if flags & os.O_CREAT:
                raise OSError(errno.ENOSPC, "No space left on device")
            return opened(path, flags, *rest, **more)

        os.open = full


def meddling(**arguments):
    return {"+handlers": [{"_target_": "test_files_kept.Meddle", **arguments}]}


def test_a_mask_is_stamped_with_what_was_read_and_is_never_an_input(predict, tmp_path):
    save(image := tmp_path / "in/a.nii", IMAGE, np.eye(4))
    predict("in", overlay=meddling(image=str(image))).succeed()
    first = gzip.decompress((tmp_path / "in/a.nii.gz").read_bytes())
    assert "Wrote 1 prediction to" in predict("in").succeed().output
    assert gzip.decompress((tmp_path / "in/a.nii.gz").read_bytes())[352:] != first[352:]


def test_a_full_disk_ends_an_inference_as_failed(predict, tmp_path):
    save(tmp_path / "in/a.nii.gz", IMAGE, np.eye(4))
    job = predict(overlay=meddling())
    assert "No space left to write" in job.error and "Traceback" not in job.output
    assert harness.status(job.folder)["state"] == "failed" and owned.is_ours(job.folder / "status.json")


def fill_the_cache(words):
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
    harness.cli_main(words)


def read_only(words):
    def refuse(path, *_):
        raise OSError(errno.EROFS, "Read-only file system", path)

    os.mkdir = refuse
    (harness.bundle_main if words[0] == "run" else harness.cli_main)(words)


def test_a_full_cache_and_a_read_only_output_are_named(dataset, tmp_path):
    words = ["cache", "build", str(dataset), "--quick", "--cache_dir", str(tmp_path / "cache")]
    full = harness.start_ranks(fill_the_cache, words).wait()
    assert f"Cannot write to the cache {tmp_path / 'cache'}: No space left" in full.error
    fixed = harness.start_ranks(read_only, harness.bundle_words(dataset, tmp_path / "run")[2:]).wait()
    assert f"Cannot write to output_dir {tmp_path / 'run'}: Read-only" in fixed.error
    assert "Traceback" not in full.output + fixed.output


@pytest.mark.parametrize("cached", [True, False])
def test_a_dataset_gives_what_it_began_with_or_stops(tmp_path, cached):
    items = [{"label": str(tmp_path / f"{name}.nii")} for name in "abcd"]
    for item in items:
        save(Path(item["label"]), LABEL, np.eye(4))
    dataset = SharedCacheDataset(items, LoadImaged("label"), tmp_path / "cache", enabled=cached)
    dataset.prepare()
    save(tmp_path / "c.nii", np.zeros((4, 4, 4), np.uint8), np.eye(4))
    if cached:
        np.testing.assert_array_equal(dataset[2]["label"], LABEL)
        shutil.rmtree(tmp_path / "cache")
    with pytest.raises(UserError, match=r"c\.nii changed while the job was running"):
        dataset[2]


class Relabel:
    def __init__(self, folder):
        self.folder = Path(folder)

    def attach(self, trainer):
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=1), self.strike)

    def strike(self):
        for path in self.folder.iterdir():
            save(path, np.ones(nib.load(path).shape, np.uint8), np.eye(4))


def test_validation_stops_at_labels_that_were_rewritten(dataset, tmp_path):
    data = shutil.copytree(dataset, tmp_path / "data")
    overlay = {"+train#handlers": [{"_target_": "test_files_kept.Relabel", "folder": str(data / "labelsTr")}]}
    job = harness.train(data, tmp_path / "run", overlay=overlay).wait()
    assert "changed while the job was running" in job.error
    assert not harness.records(job.folder, "validation")


@pytest.mark.slow
@pytest.mark.parametrize("has_receipts", [True, False])
def test_a_resumed_run_loses_nothing_and_leaves_no_litter(dataset, reference_run, tmp_path, has_receipts):
    run = shutil.copytree(reference_run, tmp_path / "run")
    for folder in () if has_receipts else list(run.rglob(".rankwise")):
        shutil.rmtree(folder)
    (run / "models/model_final.pt").write_bytes(b"mine")
    harness.train(dataset, run, epochs=3).succeed()
    assert aside(run / "models" / ("" if has_receipts else ".rankwise")).count(b"mine") == 1
    assert not aside(run) and len(aside(run / "models")) == has_receipts


def test_runs_are_compared_on_the_cases_that_they_share(tmp_path, capsys):
    runs = {}
    for name, dice in {"a": {"x": 0.5, "easy": 1.0}, "b": {"x": 0.6, "hard": 0.0}, "c": {"y": 0.9}}.items():
        rows = [{"case": case, "class": "organ", "dice": value} for case, value in dice.items()]
        runs[name] = made_up_run(tmp_path / name, 1, 2, 10.0, scores.summarise(rows))
        write_json(tmp_path / name / "validation.json", {"rows": rows})
    report(runs["a"], runs["b"], output=str(page := tmp_path / "both.html"))
    for text in (capsys.readouterr().out, page.read_text()):
        assert all(words in text for words in ("Dice 0.5000", "Dice 0.6000", "the 1 case that they share"))
    report(runs["a"], runs["c"], output=str(page))
    assert "cannot be compared" in capsys.readouterr().out


@pytest.mark.slow
def test_a_refused_rerun_of_folds_keeps_the_options_of_its_runs(dataset, tmp_path):
    flags = {"dataset_dir": dataset, "overlay": harness.configs(overlay=harness.TINY_NETWORK)[-1], **harness.TINY}
    folds(folds=0, output_dir=tmp_path, **flags).succeed()
    before = read_json(tmp_path / "folds.json")
    assert "1 of 1 job failed" in folds(folds=0, output_dir=tmp_path, seed=5, **flags).wait().error
    assert read_json(tmp_path / "folds.json") == before
    assert not list(tmp_path.rglob("before_*"))

"""Running an adopted bundle in real processes."""

import json
import os
import sys
from pathlib import Path

import torch

import harness
from rankwise_tools import catalogue

SGD = {"optimizer": {"_target_": "torch.optim.SGD", "params": "$@network.parameters()", "lr": 0.01, "momentum": 0.5}}


def in_folder(folder, words):
    os.chdir(folder)
    sys.path.insert(0, "")  # as `python -m` has it
    harness.bundle_main(words)


def start(bundle, output, overlay=None, ranks=1, adopted=True, **flags):
    """`model.pt` goes to `output`, so that runs can be compared."""
    overlay = {"ckpt_dir": str(output / "models"), **(overlay or {})}
    files = harness.configs(bundle=bundle, overlay=overlay)
    files = [file for file in files if adopted or Path(file).name != catalogue.OVERLAY]
    words = ["run", f"--config_file={files!r}", *harness.as_flags({"output_dir": output, **flags})]
    job = harness.start_ranks(in_folder, bundle, words, ranks=ranks)
    job.folder = output
    return job


def final_weights(folder):
    return torch.load(max(folder.glob("checkpoints/*.pt")), weights_only=True)["network"]


def assert_same_run(folder, reference):
    """Bit for bit."""
    ours, theirs = ([(r["step"], r["loss"], r["lr"]) for r in harness.records(run)] for run in (folder, reference))
    assert ours == theirs
    assert harness.records(folder, "validation") == harness.records(reference, "validation")
    torch.testing.assert_close(final_weights(folder), final_weights(reference), atol=0, rtol=0)
    (best,), (expected,) = ([*run.glob("models/model.pt"), *run.glob("*key_metric*.pt")] for run in (folder, reference))
    assert best.name == expected.name
    torch.testing.assert_close(*(torch.load(path, weights_only=True) for path in (best, expected)), atol=0, rtol=0)


def write_bundle(folder, config):
    (folder / "configs").mkdir(parents=True)
    (folder / "configs/train.json").write_text(json.dumps(config))
    (folder / "configs/metadata.json").write_text("{}")
    return folder

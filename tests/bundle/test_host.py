"""A script that loads or runs a bundle keeps its own process, and meets a user's mistakes as `UserError`."""

import os
import shutil
import signal
import subprocess
import sys

import monai.bundle
import pytest
import torch
from ignite.engine import Events

import harness
import rankwise
from rankwise.core.ranks import allocator
from rankwise_tools import catalogue


def settings():
    handlers = [signal.getsignal(number) for number in signal.Signals]
    tuned = allocator.tune_process.cache_info().misses
    return sys.excepthook, handlers, torch.get_num_threads(), tuned, dict(os.environ), torch.backends.cudnn.benchmark


def assert_unchanged(before):
    for then, now in zip(before, settings(), strict=True):
        assert then == now, set(now.items()) ^ set(then.items()) if isinstance(now, dict) else (then, now)


def use_as_a_library(folder, dataset):
    del os.environ["OMP_NUM_THREADS"]
    torch.set_num_threads(7)
    import torch._inductor.runtime.runtime_utils as inductor  # torch notes its cache in the environment

    inductor.cache_dir()
    before, files = settings(), harness.configs(overlay=harness.TINY_NETWORK)
    flags = {"config_file": files, "dataset_dir": str(dataset), "output_dir": str(folder / "run"), **harness.TINY}
    with pytest.raises(rankwise.UserError, match=r"^Option epochs cannot be 0"):
        monai.bundle.run(**flags | {"epochs": 0})
    with pytest.raises(rankwise.UserError, match=r"^Unknown option epoch\."):
        monai.bundle.create_workflow(**flags, epoch=1)
    with pytest.raises(rankwise.UserError, match="no fold 7"):
        monai.bundle.run(**flags, fold=7)
    with pytest.raises(rankwise.UserError, match="batch=True"):
        monai.bundle.run(**flags, **{"loss#loss#batch": True})
    assert_unchanged(before)
    monai.bundle.run(**flags)
    bundle = shutil.copytree(catalogue.find("dynunet_ddp"), folder / "bundle")
    shutil.copytree(folder / "run/models", bundle / "models")
    monai.bundle.load("bundle", bundle_dir=folder)
    items = rankwise.SharedCacheDataset([{"image": torch.ones(1, 2)}], monai.transforms.ScaleIntensityd("image"))
    items.prepare()
    assert items[0]["image"].shape == (1, 2)
    assert_unchanged(before)
    (bundle / "models/plan.json").write_text("{}")
    with pytest.raises(rankwise.UserError, match="is not a valid plan"):
        monai.bundle.load("bundle", bundle_dir=folder)


def test_the_host_is_left_alone(dataset, reference_run, tmp_path):
    harness.start_ranks(use_as_a_library, tmp_path, dataset).succeed()
    assert harness.losses(tmp_path / "run") == pytest.approx(harness.losses(reference_run), abs=1e-4)


class NoteKernels:
    def attach(self, trainer):
        def note():
            tuned = any(type(layer).__module__.startswith("rankwise") for layer in trainer.network.modules())
            print("tuned kernels:", tuned, "allocator:", bool(allocator.tune_process.cache_info().currsize))

        trainer.on(Events.COMPLETED)(note)


@pytest.mark.parametrize("switch", [True, False])
def test_a_command_tunes_its_process_and_the_kernels_have_a_switch(dataset, reference_run, tmp_path, switch):
    overlay = {"+train#handlers": [{"_target_": "test_host.NoteKernels"}]}
    job = harness.train(dataset, tmp_path, overlay=overlay, cpu_kernels=switch, epochs=1).succeed()
    assert f"tuned kernels: {switch} allocator: True" in job.output
    assert harness.losses(tmp_path) == pytest.approx(harness.losses(reference_run)[:5], abs=1e-4)


@pytest.mark.slow
def test_a_bundle_with_the_package_copied_in_runs_from_anywhere_without_it_installed(dataset, reference_run, tmp_path):
    bundle = shutil.copytree(catalogue.find("dynunet_ddp"), tmp_path / "bundle")
    shutil.copytree(harness.ROOT / "bundles/rankwise", bundle / "rankwise")
    script = (
        "import os, runpy, sys; sys.path[:] = [p for p in sys.path if not os.path.isdir(p + '/rankwise')]; "
        "runpy.run_module('monai.bundle', run_name='__main__', alter_sys=True)"
    )
    flags = harness.as_flags({"dataset_dir": dataset, "output_dir": "run", **harness.TINY})
    words = ["run", f"--config_file={harness.configs(bundle=bundle, overlay=harness.TINY_NETWORK)!r}", *flags]
    subprocess.run([sys.executable, "-c", script, *words], cwd=tmp_path, check=True, timeout=300)
    assert harness.losses(tmp_path / "run") == pytest.approx(harness.losses(reference_run), abs=1e-4)

import logging
import os
from pathlib import Path

import pytest
import torch

import harness
from rankwise_tools.data import phantoms


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    """No test touches the user's cache. Only tests marked `cuda` ask for a GPU."""
    os.environ["RANKWISE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["RANKWISE_TEST_LOGS"] = str(tmp_path_factory.mktemp("logs"))
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)  # torch read that on import, and threads that share a core with other tests crawl


@pytest.fixture(autouse=True)
def _usual_log_levels():
    """A command that an earlier test has called directly may have quietened a module."""
    for name in [*logging.root.manager.loggerDict]:
        if name.startswith("rankwise."):
            logging.getLogger(name).setLevel(logging.NOTSET)


def pytest_configure(config):
    if config.option.markexpr != "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """Ten small phantoms in Decathlon's layout. Copy it before changing it."""
    return phantoms.write_decathlon(tmp_path_factory.mktemp("phantoms"), cases=10, shape=(14, 26, 14), vary=2)


@pytest.fixture(scope="session")
def reference_run(dataset, tmp_path_factory):
    """The output folder of `harness.train` on `dataset`, in one process."""
    return harness.train(dataset, tmp_path_factory.mktemp("reference")).succeed().folder


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("RANKWISE_TEST_DATA", harness.ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("set RANKWISE_TEST_DATA to the folder of public data")
    return folder

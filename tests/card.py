"""The device of tests marked `cuda`. In `make cuda-rehearsal` the CPU stands in for it."""

import os

import pytest
import torch

IS_REHEARSAL = bool(os.environ.get("RANKWISE_CUDA_REHEARSAL"))
DEVICE, BACKEND = ("cpu", "gloo") if IS_REHEARSAL else ("cuda", "nccl")
needed = pytest.mark.skipif(not (IS_REHEARSAL or torch.cuda.device_count()), reason="needs a GPU, and `-m cuda`")


class Trace:
    """A handler with which a rehearsal traces the network, but spends no minutes on code for the CPU."""

    def attach(self, _):
        from benchmarks.sides import meters  # which an installed rankwise lacks

        meters.begin_on_card(traces=True)

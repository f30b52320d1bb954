"""What is timed on a card, and what is chosen. `test_hot_loop.py` has the tuner in whole runs."""

import math
from types import SimpleNamespace

import pytest
import torch

from extras import test_split
from rankwise.segmentation.training import tuning
from rankwise.segmentation.training.losses import DiceCELoss
from rankwise.segmentation.training.tuning import Tuning

FIRST, LAST = Tuning("bf16"), Tuning("bf16", channels_last=True)
FIRST_COMPILED, LAST_COMPILED = Tuning("bf16", compile=True), Tuning("bf16", channels_last=True, compile=True)
HALF, LAST_HALF = Tuning("fp16"), Tuning("fp16", channels_last=True)


@pytest.mark.parametrize(
    ("options", "seconds", "chosen"),
    [
        ({}, {FIRST: 5, LAST: 6, HALF: 5, FIRST_COMPILED: 4}, FIRST_COMPILED),
        ({}, {FIRST: 5, LAST: 4, LAST_HALF: 4, LAST_COMPILED: 3}, LAST_COMPILED),
        ({}, {FIRST: 5, LAST: 4, LAST_HALF: 4, LAST_COMPILED: math.inf}, LAST),
        ({"compile": True}, {FIRST: 5, LAST: 4, LAST_HALF: 4}, LAST_COMPILED),
        ({"channels_last": False}, {FIRST: 5, HALF: 5, FIRST_COMPILED: 4}, FIRST_COMPILED),
        ({"compile": False, "channels_last": False}, {FIRST: 5, HALF: 4}, HALF),
        ({"minutes": 5}, {FIRST: 5, LAST: 4, LAST_HALF: 3}, LAST_HALF),
        ({"minutes": 15, "steps": 10}, {FIRST: 5, LAST: 4, LAST_HALF: 4, LAST_COMPILED: 3}, LAST_COMPILED),
        ({"steps": 10}, {FIRST: 5, LAST: 4, LAST_HALF: 4}, LAST),
    ],
)
def test_each_open_form_is_timed_once_and_only_the_fastest_is_compiled(options, seconds, chosen, monkeypatch):
    tried = []

    def time_of(form, _):
        tried.append(form)
        if seconds[form] == math.inf:
            raise RuntimeError("no compiler")
        return seconds[form]

    monkeypatch.setattr(tuning, "TIMED_DEVICES", ("cpu",))
    monkeypatch.setattr(tuning, "_seconds", time_of)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    given = dict.fromkeys(("precision", "channels_last", "compile"), "auto") | {"ranks_per_patch": 1, "minutes": None}
    given |= options
    job = SimpleNamespace(options=SimpleNamespace(**given), device=torch.device("cpu"), precision="bf16")
    result = tuning.choose(job, options.get("steps", 10**6), {}, False, lambda: lambda form: form)
    assert (tried, Tuning(**result["chosen"])) == (list(seconds), chosen)


def test_a_trial_in_fp16_scales_the_loss_as_a_step_does():
    torch.manual_seed(0)
    network, sizes = test_split.dynunet(), []
    gradient = test_split.gradient_of(network, DiceCELoss(), range(1), 1, 1, "fp32", None)
    sample = {"image": torch.randn(2, 16, 8, 8), "label": torch.randint(3, (1, 16, 8, 8), dtype=torch.uint8)}
    gradient.loader.steps = lambda *_: ([sample] for _ in range(1))
    network.output_block.register_full_backward_pre_hook(lambda _, grads: sizes.append(grads[0].double().norm()))
    for precision in ("fp32", "fp16"):
        gradient._trial()(Tuning(precision))()
    assert sizes[1] / sizes[0] == pytest.approx(2**16, rel=0.05)

"""Choosing precision, memory layout and compilation by timing them on the card, since the best differ by card."""

import logging
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import nn

from rankwise.core.ranks import heartbeat, world
from rankwise.core.ranks.clock import Mark

logger = logging.getLogger(__name__)

TIMED_DEVICES = ("cuda",)
# Compiling takes a minute or two on a GPU, which a few percent of this many steps repay.
STEPS_TO_REPAY_COMPILING = 10_000
WARM_UP_PASSES, TIMED_PASSES = 2, 4
# What is tried later must be this much faster. So a tie goes to bf16, which cannot overflow, and to the plainer form.
MARGIN = 1.03


@dataclass(frozen=True)
class Tuning:
    precision: str
    channels_last: bool = False
    compile: bool = False

    def __str__(self) -> str:
        layout = "channels last" if self.channels_last else "channels first"
        return f"{self.precision}, {layout}, {'compiled' if self.compile else 'eager'}"


Trial = Callable[[Tuning], Callable[[], object]]  # gives a forward and backward pass that involves no other rank


def lay_out(network: nn.Module, channels_last: bool) -> None:
    """cuDNN gives a convolution's output the layout of its weights."""
    layout = torch.channels_last_3d if channels_last else torch.contiguous_format
    for parameter in network.parameters():
        if parameter.ndim == 5:
            parameter.data = parameter.data.contiguous(memory_format=layout)


def _seconds(one_pass: Callable[[], object], device: torch.device) -> float:
    marks = []
    for _ in range(WARM_UP_PASSES + TIMED_PASSES):
        one_pass()
        marks.append(Mark(device))
        heartbeat.beat()
    return marks[WARM_UP_PASSES - 1].seconds_until(marks[-1]) / TIMED_PASSES


def _slowest(trial: Trial | None, tuning: Tuning, device: torch.device, must_work: bool) -> float:
    """The longest time of any rank, and infinity if it failed on any."""
    seconds, fault = 0.0, None
    try:
        if trial:
            seconds = _seconds(trial(tuning), device)
    except Exception as error:  # compilers fail with any type
        if must_work:
            raise
        lines = [line for line in str(error).splitlines() if line.strip()]
        fault = f"{type(error).__name__}: {' '.join(lines[:2])}"
    results = world.gather([seconds, fault])
    for rank, (_, cause) in enumerate(results):
        if cause:
            if tuning.compile:
                logger.warning("torch.compile failed on rank %d, so all ranks run eagerly (%s).", rank, cause)
            else:
                logger.info("%s failed on rank %d (%s).", tuning, rank, cause)
            return math.inf
    return max(seconds for seconds, _ in results)


def _fastest(trial: Trial | None, device: torch.device, plain: Tuning, choices: dict[str, Any]) -> Tuning:
    """Try each of `choices` in turn on the best so far."""
    best, least = plain, _slowest(trial, plain, device, must_work=True)
    timings = [f"{plain}: {1000 * least:.1f} ms"]
    for name, value in choices.items():
        other = replace(best, **{name: value})
        seconds = _slowest(trial, other, device, must_work=False)
        timings.append(f"{other}: {1000 * seconds:.1f} ms" if seconds < math.inf else f"{other}: failed")
        if seconds * MARGIN < least:
            best, least = other, seconds
    logger.info("Chose %s. One pass took: %s.", best, "; ".join(timings))
    return best


def choose(
    job: Any, steps_left: int, earlier: dict[str, Any], keeps_precision: bool, make_trial: Callable[[], Trial | None]
) -> dict[str, Any]:
    """Settle what the options leave at auto. All ranks must ask; those that do not train make no trial.

    The result has the `chosen` tuning, and what it was chosen `for`. While that is as in `earlier`, the choice stands.
    """
    options, device = job.options, job.device
    plain = Tuning(job.precision, options.channels_last is True, options.compile is True)
    if device.type not in TIMED_DEVICES:
        return {"chosen": asdict(plain)}
    cards = sorted(set(world.gather(torch.cuda.get_device_name(device) if device.type == "cuda" else device.type)))
    setting = [*cards, str(torch.__version__), options.channels_last, options.compile]
    setting += [options.ranks_per_patch] if options.ranks_per_patch > 1 else []
    if earlier.get("for") == setting:
        chosen = replace(Tuning(**earlier["chosen"]), precision=job.precision)
        if chosen.compile and not plain.compile:  # this node may lack the compiler that the last one had
            chosen = replace(chosen, compile=_slowest(make_trial(), chosen, device, must_work=False) < math.inf)
        return {"chosen": asdict(chosen), "for": setting}
    choices: dict[str, Any] = {}
    if options.precision == "auto" and job.precision == "bf16" and not keeps_precision:
        choices["precision"] = "fp16"
    if options.channels_last == "auto":
        choices["channels_last"] = True
    if options.compile == "auto" and options.ranks_per_patch == 1 and steps_left >= STEPS_TO_REPAY_COMPILING:
        choices["compile"] = True
    if not choices or torch.backends.cudnn.deterministic:  # no two timings are alike
        return {"chosen": asdict(plain)}
    best = _fastest(make_trial(), device, replace(plain, compile=False), choices)
    return {"chosen": asdict(replace(best, compile=best.compile or plain.compile)), "for": setting}

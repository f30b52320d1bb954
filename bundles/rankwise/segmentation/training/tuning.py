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
# Compiling takes one to three minutes. Under `minutes` the steps depend on it, so there the budget decides.
STEPS_TO_REPAY_COMPILING, MINUTES_TO_REPAY_COMPILING = 10_000, 15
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
            level = logging.WARNING if tuning.compile else logging.INFO
            logger.log(level, "A pass (%s) failed on rank %d, so no rank runs that way (%s).", tuning, rank, cause)
            return math.inf
    return max(seconds for seconds, _ in results)


def _fastest(trial: Trial | None, device: torch.device, plain: Tuning, choices: set[str]) -> Tuning:
    """Try each of `choices` in turn on the best so far.

    Compiling comes last and once: it is slow, and torch would run its code for one layout on weights of the other.
    """
    times: dict[Tuning, float] = {}

    def faster(best: Tuning, other: Tuning) -> Tuning:
        for tuning in (best, other):
            if tuning not in times:
                times[tuning] = _slowest(trial, tuning, device, must_work=tuning is best)
        return other if times[other] * MARGIN < times[best] else best

    best = replace(plain, compile=False)
    others: dict[str, Any] = {"channels_last": True, "precision": "fp16", "compile": True}
    for name, value in others.items():
        if name in choices:
            best = faster(best, replace(best, **{name: value}))
    best = replace(best, compile=best.compile or plain.compile)
    lines = [f"{one}: {1000 * time:.1f} ms" if time < math.inf else f"{one}: failed" for one, time in times.items()]
    logger.info("Chose %s. One pass took: %s.", best, "; ".join(lines))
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
    repays = (
        options.minutes >= MINUTES_TO_REPAY_COMPILING if options.minutes else steps_left >= STEPS_TO_REPAY_COMPILING
    )
    is_open = {
        "precision": options.precision == "auto" and job.precision == "bf16" and not keeps_precision,
        "channels_last": options.channels_last == "auto",
        "compile": options.compile == "auto" and repays and options.ranks_per_patch == 1,
    }
    choices = {name for name, value in is_open.items() if value}
    if not choices or torch.backends.cudnn.deterministic:  # no two timings are alike
        return {"chosen": asdict(plain)}
    return {"chosen": asdict(_fastest(make_trial(), device, plain, choices)), "for": setting}

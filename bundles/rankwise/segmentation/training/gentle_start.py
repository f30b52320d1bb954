"""`warmup_share` and `finetune_lr_factor`: keeping the first steps from undoing what pre-training has taught."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from rankwise.segmentation.options import Options
from rankwise.wording import counted

logger = logging.getLogger(__name__)
# What `auto` is after a masked autoencoder.
WARMUP_SHARE, LR_FACTOR = 0.1, 0.1


@dataclass(frozen=True)
class GentleStart:
    """Multiplies the scheduler's rate."""

    warmup_share: float
    lr_factor: float
    after_autoencoder: bool = False

    @classmethod
    def of(cls, options: Options, after_autoencoder: bool = False) -> "GentleStart":
        share, factor = (WARMUP_SHARE, LR_FACTOR) if after_autoencoder else (0, 1)
        return cls(
            share if options.warmup_share == "auto" else options.warmup_share,
            factor if options.finetune_lr_factor == "auto" else options.finetune_lr_factor,
            after_autoencoder,
        )

    def announce(self, total_steps: int) -> None:
        if self.after_autoencoder:
            logger.info(
                "The pretrained weights are a masked autoencoder's encoder, so the rate rises over %s (warmup_share) "
                "to %g times the schedule's (finetune_lr_factor).",
                *(counted(self.warmup_steps(total_steps), "step"), self.lr_factor),
            )

    def settings(self) -> dict[str, float | None]:
        """By option, with None for what changes nothing, as in a checkpoint that does not name it."""
        factor = None if self.lr_factor == 1 else self.lr_factor
        return {"warmup_share": self.warmup_share or None, "finetune_lr_factor": factor}

    def warmup_steps(self, total_steps: int) -> int:
        return round(self.warmup_share * total_steps)

    def factor(self, step: int, total_steps: int) -> float:
        """Steps count from 1."""
        return self.lr_factor * min(step / max(self.warmup_steps(total_steps), 1), 1)

    @contextmanager
    def applied(self, optimizer: torch.optim.Optimizer, step: int, total_steps: int) -> Iterator[None]:
        factor = self.factor(step, total_steps)
        kept = [(group, group["lr"]) for group in optimizer.param_groups if factor != 1]
        try:
            for group, rate in kept:
                group["lr"] = rate * factor
            yield
        finally:
            for group, rate in kept:
                group["lr"] = rate

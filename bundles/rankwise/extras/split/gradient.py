"""The gradient of the global batch, from this rank's slab of its team's patches."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from monai.inferers import SimpleInferer
from torch import Tensor, nn

from rankwise.core.engine.objective import Statistics
from rankwise.core.ranks import world
from rankwise.errors import UserError
from rankwise.extras.split import slabs
from rankwise.extras.split.network import SplitNetwork
from rankwise.extras.split.survey import refuse, survey
from rankwise.extras.split.team import Team
from rankwise.segmentation.options import Options
from rankwise.segmentation.training.gradient import PatchGradient
from rankwise.segmentation.training.losses import DiceCELoss
from rankwise.segmentation.training.supervision import DeepSupervision, downsampled
from rankwise.segmentation.transforms.sample import Sample

logger = logging.getLogger(__name__)


def check(network: nn.Module, shape: Sequence[int], objective: DeepSupervision, inferer: Any, options: Options) -> None:
    """Refuse what cannot be split. `shape` is a sample's."""
    if options.compile is True:
        raise UserError("A patch that is split over ranks is not compiled. Leave out compile or ranks_per_patch.")
    if getattr(type(objective.loss), "statistics", None) is not DiceCELoss.statistics:
        name = getattr(objective.loss, "__name__", type(objective.loss).__name__)
        raise refuse(f"the loss {type(objective.loss).__module__}.{name}: only rankwise.DiceCELoss adds up over slabs")
    if type(inferer) is not SimpleInferer:
        raise refuse(f"the work of train#inferer, a {type(inferer).__name__}")
    slabs.choose(survey(network.train(), shape)[0], options.ranks_per_patch)


class SplitGradient(PatchGradient):
    """Each rank of a team makes the same samples, which costs no exchange, and takes its slab of them."""

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        size = self.loader.team_size
        self.team = Team(world.current().rank % size, size, None, self.device)
        self._splits: dict[torch.Size, SplitNetwork] = {}

    def start(self) -> None:
        super().start()
        shape = (self.plan.in_channels, *self.plan.patch_size)
        check(self.network, shape, self.objective, self.trainer.inferer, self.options)
        world.first_ranks(self.loader.training_ranks, self.team.size)  # so that a fault shows before the caching

    def choose_precision(self, precision: str) -> str:
        precision = super().choose_precision(precision)  # with no group: a trial that fails on one rank must hang none
        self.team.group = world.first_ranks(self.loader.training_ranks, self.team.size)
        return precision

    def set_up(self, scaler: torch.amp.GradScaler, group: Any, ddp: dict[str, Any]) -> None:
        """With one bucket, DDP starts only after the team's last exchange: NCCL may deadlock on two groups at once."""
        others = {name: value for name, value in ddp.items() if not name.startswith("bucket_cap_mb")}
        size = sum(weight.nbytes for weight in self.network.parameters())
        super().set_up(scaler, group, {**others, "bucket_cap_mb": size // 2**20 + 1})

    def __call__(self, batch: Sequence[Sample], seed: int, filled: int) -> Tensor:
        self.halos = self.team.waits = []
        loss = super().__call__(batch, seed, filled)
        return loss if self.team.index == 0 else loss * 0  # all have the same

    def _statistics(self, model: nn.Module, image: Tensor, target: Tensor, further: dict[str, Tensor]) -> Statistics:
        split, team = self._split(image.shape[1:]), self.team
        with split.on_slabs():
            heads = self.objective.heads_of(self.infer(model, split.slabs.of(image, team.index)))
        if self.keeps_logits and not self.is_rehearsing:
            self.logits += split.gathered(heads[0].detach().float(), split.heads[0]).unbind()
        own = []
        for head, whole in zip(heads, split.heads, strict=True):
            truth, is_cut = downsampled(target, whole), split.slabs.cuts(whole)
            (sums,) = self.objective.statistics(head, split.slabs.of(truth, team.index) if is_cut else truth, **further)
            own.append(sums if is_cut else tuple(part / team.size for part in sums))
        flat = [part for sums in own for part in sums]
        totals = iter(team.summed(torch.cat([part.flatten() for part in flat])).split([part.numel() for part in flat]))
        # The team's values, with the gradient of this rank's own. DDP will divide by the team's size too.
        return [tuple(next(totals).view_as(part) + (part - part.detach()) * team.size for part in sums) for sums in own]

    def _split(self, shape: torch.Size) -> SplitNetwork:
        if shape not in self._splits:
            self._splits[shape] = SplitNetwork(self.network, shape, self.team)
            logger.info("Each patch is shared by %d ranks, as %s.", self.team.size, self._splits[shape])
        return self._splits[shape]

    def _gather(self, parts: Sequence[Statistics]) -> Statistics:
        if self.team.index:  # the first rank speaks for the team
            parts = [[tuple(map(torch.zeros_like, sums)) for sums in part] for part in parts]
        return super()._gather(parts)

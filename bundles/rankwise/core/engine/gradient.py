"""The gradient of the global batch, from this rank's part of it, with one all-reduce of gradients a step."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from monai.inferers import Inferer
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import default_collate

from rankwise.core.engine.objective import Objective, Statistics
from rankwise.core.ranks import heartbeat, world
from rankwise.core.ranks.clock import Mark
from rankwise.core.ranks.devices import autocast
from rankwise.core.ranks.seeds import derive, set_seeds
from rankwise.segmentation.sampling.samples import Sample
from rankwise.segmentation.training.tuning import Trial, Tuning, lay_out


class Gradient:
    """Made on the ranks that train. `syncs` are the stretches of the last step that collectives took.

    `halos` are those that the ranks of a split patch spent on each other. Such a team counts as one in `ranks`.
    """

    def __init__(
        self,
        network: nn.Module,
        objective: Objective,
        inferer: Inferer,
        device: torch.device,
        slots: range,
        global_batch_size: int,
        micro_batch_size: int,
    ) -> None:
        self.network, self.objective, self.inferer, self.device = network, objective, inferer, device
        self.slots, self.global_batch_size, self.micro_batch_size = slots, global_batch_size, micro_batch_size
        self.ranks = min(slots.step, global_batch_size)
        self.syncs: list[tuple[Mark, Mark]] = []
        self.halos: list[tuple[Mark, Mark]] = []
        self.keeps_logits = False
        self.logits: list[Tensor] = []  # of the last step's samples, if it `keeps_logits`

    def _adopt(self, tuning: Tuning) -> None:
        self.precision = tuning.precision
        lay_out(self.network, tuning.channels_last)
        self.model: Any = self.network
        self.compiling: Callable[[], AbstractContextManager] = nullcontext
        if tuning.compile:
            self.model = torch.compile(self.network, dynamic=False)  # patches keep their size
            # Under DDP, torch would cut the graph by bucket: another graph than the trial's, and on torch 2.8 one whose
            # pieces may overwrite each other's saved tensors.
            self.compiling = partial(torch._dynamo.config.patch, optimize_ddp=False)

    def trial(self, samples: Sequence[Sample]) -> Trial:
        """Passes over one micro-batch that leave no trace in the network."""
        buffers = self._copy_buffers()

        def prepare(tuning: Tuning) -> Callable[[], None]:
            self._adopt(tuning)

            def one_pass() -> None:
                try:
                    self.objective.reduce(self._forward(self.model, samples[: self.micro_batch_size], 0)).backward()
                finally:
                    self.network.zero_grad()
                    self._restore_buffers(buffers)

            return one_pass

        return prepare

    def set_up(self, tuning: Tuning, scaler: torch.amp.GradScaler, group: Any, ddp: dict[str, Any]) -> None:
        """`group` is the process group of the ranks that train, or None for a single one."""
        self._adopt(tuning)
        self.scaler, self.group = scaler, group
        self.no_sync: Callable[[], AbstractContextManager] = nullcontext
        if group is not None:
            ids = [self.device.index] if self.device.type == "cuda" else None
            ddp = {"gradient_as_bucket_view": True, **ddp}
            # torch 2.13 renamed this argument. The attribute kept its name, and leaves the first broadcast on.
            sync_buffers = ddp.pop("forward_sync_buffers", ddp.pop("broadcast_buffers", False))
            self.model = DistributedDataParallel(self.model, ids, process_group=group, **ddp)
            self.model.broadcast_buffers = sync_buffers
            self.model.register_comm_hook(group, self._reduce_bucket)
            self.no_sync = self.model.no_sync
        # DDP lays its buckets out anew after its first pass, which changes the order in which three or more ranks'
        # gradients are added. A resumed run must not round differently, so the first pass is only a rehearsal.
        self.needs_rehearsal = self.ranks > 2

    def _reduce_bucket(self, group: Any, bucket: torch.distributed.GradBucket) -> torch.futures.Future[Tensor]:
        if bucket.is_last():
            self.last_bucket_ready = Mark(self.device)
        return allreduce_hook(group, bucket)

    def __call__(self, samples: Sequence[Sample], seed: int) -> Tensor:
        """Leave the gradient in the parameters, and return this rank's share of the loss."""
        if self.needs_rehearsal:
            self.needs_rehearsal = False
            buffers = self._copy_buffers()
            self(samples, seed)
            self._restore_buffers(buffers)
        self.network.zero_grad()
        self.syncs, self.logits = [], []
        size = self.micro_batch_size
        parts = [(samples[at : at + size], derive(seed, self.slots[at])) for at in range(0, len(samples), size)]
        # If any rank accumulates, all make two passes, so that their collectives come in the same order.
        accumulates = self.global_batch_size > size * self.ranks
        others = self._survey(parts) if self.objective.spans_batch and accumulates else None
        total = torch.zeros((), device=self.device)
        for index, (part, part_seed) in enumerate(parts):
            with self.no_sync() if index < len(parts) - 1 else nullcontext():
                statistics = self._forward(self.model, part, part_seed)
                if self.objective.spans_batch:
                    rows = self.slots[index * size : index * size + len(part)]
                    loss = self.objective.reduce(_with_rows(others or self._gather([statistics]), rows, statistics))
                    total = loss.detach() / self.ranks
                else:
                    loss = self.objective.reduce(statistics) * len(part) / self.global_batch_size
                    total += loss.detach()
                self.scaler.scale(loss * self.ranks).backward()  # DDP averages where we want the sum
            heartbeat.beat()
        if self.group is not None:
            self.syncs.append((self.last_bucket_ready, Mark(self.device)))
        return total

    def _forward(self, model: nn.Module, samples: Sequence[Sample], seed: int) -> Statistics:
        keys = [key for key in samples[0] if key in ("image", "label") or self.objective.takes(key)]
        batch = {key: default_collate([sample[key] for sample in samples]) for key in keys}
        image, target = batch.pop("image"), batch.pop("label")
        set_seeds(seed)  # dropout then repeats after a resume, and in the second of two passes
        return self._statistics(model, image, target, batch)

    def _infer(self, model: nn.Module, image: Tensor) -> Any:
        with autocast(self.device, self.precision), self.compiling():
            return self.inferer(image, model)

    def _statistics(self, model: nn.Module, image: Tensor, target: Tensor, further: dict[str, Tensor]) -> Statistics:
        output = self._infer(model, image)
        if self.keeps_logits and torch.is_grad_enabled():
            self.logits += self.objective.heads_of(output)[0].detach().float().unbind()
        return self.objective.statistics(output, target, **further)

    def _survey(self, parts: Sequence[tuple[Sequence[Sample], int]]) -> Statistics:
        """A first pass without gradients, for a loss that cannot go backward before it has seen every sample."""
        buffers = self._copy_buffers()
        with torch.no_grad():
            statistics = [self._forward(self.network, part, seed) for part, seed in parts]
        self._restore_buffers(buffers)
        return self._gather(statistics)

    def _gather(self, parts: Sequence[Statistics]) -> Statistics:
        """The rows of the global batch, in slot order and without gradients."""
        own = [[torch.cat(pieces).detach() for pieces in zip(*head, strict=True)] for head in zip(*parts, strict=True)]
        flat = [tensor for head in own for tensor in head]
        rows = torch.cat([tensor.reshape(len(tensor), -1).float() for tensor in flat], dim=1)
        table = rows.new_zeros((self.global_batch_size, rows.shape[1]))
        table[self.slots.start :: self.slots.step] = rows
        start = Mark(self.device)
        world.sum_over(self.group, table)
        self.syncs.append((start, Mark(self.device)))
        columns = iter(table.split([tensor[0].numel() for tensor in flat], dim=1))
        return [tuple(next(columns).reshape(-1, *t.shape[1:]).to(t.dtype) for t in head) for head in own]

    def _copy_buffers(self) -> list[Tensor]:
        return [buffer.clone() for buffer in self.network.buffers()]

    def _restore_buffers(self, copies: Sequence[Tensor]) -> None:
        for buffer, copy in zip(self.network.buffers(), copies, strict=True):
            buffer.copy_(copy)


def _with_rows(table: Statistics, rows: range, own: Statistics) -> Statistics:
    """The global batch, in which only this pass's rows carry gradients. Over all passes they add up to the whole."""
    index = torch.arange(rows.start, rows.stop, rows.step, device=table[0][0].device)
    return [
        tuple(everyone.index_copy(0, index, mine) for everyone, mine in zip(*heads, strict=True))
        for heads in zip(table, own, strict=True)
    ]

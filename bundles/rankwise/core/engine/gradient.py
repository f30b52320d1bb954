"""The gradient of the global batch, from this rank's part of it, with one all-reduce of gradients a step."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from monai.data import MetaTensor
from monai.engines import IterationEvents
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from rankwise.core.engine.batch_norm import BatchNorm, GlobalBatchNorm, can_span
from rankwise.core.engine.objective import Objective, Statistics
from rankwise.core.ranks import heartbeat, world
from rankwise.core.ranks.clock import Mark
from rankwise.core.ranks.devices import autocast, guard_narrow_maps
from rankwise.core.ranks.seeds import derive, generator_states, set_seeds
from rankwise.errors import UserError

logger = logging.getLogger(__name__)
Part = tuple[Any, range]  # what goes through the network at once, and its slots


def without_meta(value: Any) -> Any:
    """A `MetaTensor` makes each operation slower, and torch cannot compile it."""
    return tree_map_only(MetaTensor, MetaTensor.as_tensor, value)


def with_meta(value: Any, source: Any) -> Any:
    """What a network would have handed on from its input."""
    if not isinstance(source, MetaTensor):
        return value
    return tree_map_only(Tensor, lambda part: MetaTensor(part).copy_meta_from(source, copy_attr=False), value)


class Gradient:
    """The part of a trainer that runs the network. `syncs` are the stretches of the last step that collectives took.

    `halos` are those that the ranks of a team spent on each other. A team counts as one in `ranks`.
    """

    micro_batch_size: int | None = None  # in slots, for a subclass whose batches are lists

    def __init__(self, trainer: Any, objective: Objective | None = None) -> None:
        self.trainer, self.network, self.device = trainer, trainer.network, trainer.state.device
        self.objective: Any = objective or Objective(trainer.loss_function)
        self.syncs: list[tuple[Mark, Mark]] = []
        self.halos: list[tuple[Mark, Mark]] = []
        self.is_rehearsing = self.has_warned = False

    def start(self) -> None:
        """Refuse what cannot work, before anything is cached."""
        if isinstance(self.network, DistributedDataParallel):
            raise UserError("The network is wrapped for DDP, which the trainer does. Leave out multi_gpu_train.json.")
        for layer in self.network.modules():
            if type(layer).forward is nn.SyncBatchNorm.forward:
                layer.__class__ = BatchNorm
        updated = {weight for group in self.trainer.optimizer.param_groups for weight in group["params"]}
        if updated - {*self.network.parameters()} and self.trainer.loader.training_ranks > 1:
            raise UserError(
                "The optimizer has parameters outside the network, which ranks would not share. Move them in."
            )

    def choose_precision(self, precision: str) -> str:
        """All ranks are asked, once the cache is filled."""
        loader = self.trainer.loader
        if loader.training_ranks < world.current().size:
            logger.warning(
                "The batch_size of %d leaves all but %d of %d ranks out of training; they only cache and validate.",
                *(loader.global_batch_size, loader.training_ranks, world.current().size),
            )
        self.adopt(precision, self.trainer.compile_kwargs)
        return precision

    def adopt(self, precision: str, compile_kwargs: dict[str, Any] | None) -> None:
        loader = self.trainer.loader
        self.precision, self.slots, self.ranks = precision, loader.slots, loader.training_ranks // loader.team_size
        self.objective.to(self.device)
        if precision != "fp32" and self.device.type == "cpu":
            guard_narrow_maps(self.network)
        self.model: Any = self.network
        self.compiling: Callable[[], AbstractContextManager] = nullcontext
        if compile_kwargs is not None:
            self.model = torch.compile(self.network, **compile_kwargs)
            # Under DDP, torch would cut the graph by bucket: another graph than a trial's, and on torch 2.8 one whose
            # pieces may overwrite each other's saved tensors.
            self.compiling = partial(torch._dynamo.config.patch, optimize_ddp=False)

    def set_up(self, scaler: torch.amp.GradScaler, group: Any, ddp: dict[str, Any]) -> None:
        """`group` is the process group of the ranks that train, or None for a single one."""
        self.scaler, self.group, self.ddp = scaler, group, ddp
        # If any rank accumulates, all make two passes, so that their collectives come in the same order.
        most = self.micro_batch_size
        self.accumulates = most is not None and self.trainer.loader.global_batch_size > most * self.ranks
        self.batch_norm = GlobalBatchNorm(self.network, None if self.accumulates else group)
        self.is_distributed = False

    def _warn_if_inexact(self, seed: int) -> None:
        """After the first forward pass, which began from `seed`."""
        self.has_warned, after, layers = True, generator_states(), list(self.network.modules())
        set_seeds(seed)
        causes = {type(layer).__name__ for layer in layers if isinstance(layer, _BatchNorm) and not can_span(layer)}
        if self.accumulates and any(isinstance(layer, _BatchNorm) for layer in layers):
            causes.add("BatchNorm under micro_batch_size")
        if after != generator_states():
            drops = any("Drop" in type(layer).__name__ and getattr(layer, "p", 1) for layer in layers)
            causes.add("dropout" if drops else "dropout or other random draws in the network or in prepare_batch")
        if causes:
            logger.warning("Results depend on the number of ranks, because of %s.", " and ".join(sorted(causes)))

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """For passes that leave no trace in the network, and that handlers do not hear of."""
        buffers = [buffer.clone() for buffer in self.network.buffers()]
        outer, self.is_rehearsing = self.is_rehearsing, True
        try:
            yield
        finally:
            self.is_rehearsing = outer
            if torch.is_grad_enabled():
                self.network.zero_grad()
            for buffer, copy in zip(self.network.buffers(), buffers, strict=True):
                buffer.copy_(copy)

    def _distribute(self, batch: Any, seed: int, filled: int) -> None:
        self.is_distributed, ddp = True, {"gradient_as_bucket_view": True, **self.ddp}
        if "find_unused_parameters" not in ddp:  # which costs time in each step, so it is on only where needed
            with self.rehearsal():
                self(batch, seed, filled)
                ddp["find_unused_parameters"] = any(
                    p.requires_grad and p.grad is None for p in self.network.parameters()
                )
        # torch 2.13 renamed this argument. The attribute kept its name, and leaves the first broadcast on.
        sync_buffers = ddp.pop("forward_sync_buffers", ddp.pop("broadcast_buffers", False))
        for weight in self.network.parameters():
            if weight.requires_grad and 1 in weight.shape and not weight._backward_hooks:
                weight.register_hook(partial(_with_strides, weight.stride()))
        ids = [self.device.index] if self.device.type == "cuda" else None
        self.model = DistributedDataParallel(self.model, ids, process_group=self.group, **ddp)
        self.model.broadcast_buffers = sync_buffers
        self.model.register_comm_hook(self.group, self._reduce_bucket)
        # DDP lays its buckets out anew after its first pass, which changes the order in which three or more ranks'
        # gradients are added. A resumed run must not round differently, so the first pass is only a rehearsal.
        if self.trainer.loader.training_ranks > 2:
            with self.rehearsal():
                self(batch, seed, filled)

    def _reduce_bucket(self, group: Any, bucket: torch.distributed.GradBucket) -> torch.futures.Future[Tensor]:
        if bucket.is_last():
            self.last_bucket_ready = Mark(self.device)
        return allreduce_hook(group, bucket)

    def __call__(self, batch: Any, seed: int, filled: int) -> Tensor:
        """Add the gradient to the parameters', and return this rank's share of the loss over `filled` slots."""
        if self.group is not None and not self.is_distributed:
            self._distribute(batch, seed, filled)
        self.syncs, self.filled = [], filled
        parts, spans = self._parts(batch, range(self.slots.start, filled, self.slots.step)), self.objective.spans_batch
        total, ranks = torch.zeros((), device=self.device), self.ranks
        with self.batch_norm.applied(counts=bool(parts[0][1])):
            table = self._survey(parts, seed) if spans and self.accumulates else None
            for data, slots in parts:
                with nullcontext() if data is parts[-1][0] else getattr(self.model, "no_sync", nullcontext)():
                    statistics = self.forward(self.model, data, derive(seed, slots.start))
                    if not self.has_warned:
                        self._warn_if_inexact(derive(seed, slots.start))
                    if spans and (table or self.group is not None):
                        statistics = _with_rows(table or self._gather([statistics]), filled, slots, statistics)
                    loss = self.objective.reduce(statistics)
                    added = self._announce(loss) * len(slots) / filled
                    if spans:
                        total = loss.detach() / ranks + added.detach()
                    else:
                        loss = loss * len(slots) / filled
                        total += (loss + added).detach()
                    # DDP averages where we want the sum.
                    self.scaler.scale((loss + added) * ranks / self.trainer.accumulation_steps).backward()
                heartbeat.beat()
        if isinstance(self.model, DistributedDataParallel):
            self.syncs.append((self.last_bucket_ready, Mark(self.device)))
        return total

    def _parts(self, batch: Any, slots: range) -> list[Part]:
        return [(batch, slots)]

    def forward(self, model: nn.Module, batch: Any, seed: int) -> Statistics:
        trainer = self.trainer
        set_seeds(seed)  # dropout then repeats after a resume, and in the second of two passes
        inputs, target, *further = trainer.prepare_batch(batch, self.device, trainer.non_blocking, **trainer.to_kwargs)
        args, kwargs = without_meta(further) or ((), {})
        prediction = self.infer(model, without_meta(inputs), *args, **kwargs)
        trainer.state.output = {"image": inputs, "label": target, "pred": with_meta(prediction, inputs)}
        if not self.is_rehearsing:
            trainer.fire_event(IterationEvents.FORWARD_COMPLETED)
        return self.objective.statistics(without_meta(trainer.state.output["pred"]), without_meta(target))

    def infer(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with autocast(self.device, self.precision), self.compiling():
            return self.trainer.inferer(inputs, model, *args, **kwargs)

    def _announce(self, loss: Tensor) -> Tensor:
        """Return what handlers add to the loss."""
        output = self.trainer.state.output
        if isinstance(output, dict) and not self.is_rehearsing:
            output["loss"] = loss
            self.trainer.fire_event(IterationEvents.LOSS_COMPLETED)
            if output["loss"] is not loss:
                return output["loss"] - loss
        return loss.new_zeros(())

    def _survey(self, parts: Sequence[Part], seed: int) -> Statistics:
        """A first pass without gradients, for a loss that cannot go backward before it has seen every sample."""
        with torch.no_grad(), self.rehearsal():
            return self._gather([self.forward(self.network, data, derive(seed, slots.start)) for data, slots in parts])

    def _gather(self, parts: Sequence[Statistics]) -> Statistics:
        """The rows of the global batch, in slot order and without gradients."""
        if len({tensor.shape[:1] for head in parts[0] for tensor in head}) > 1:
            raise UserError("The loss gets a tensor that has no row for each sample, so ranks cannot share the batch.")
        own = [[torch.cat(pieces).detach() for pieces in zip(*head, strict=True)] for head in zip(*parts, strict=True)]
        slots = range(self.slots.start, self.filled, self.slots.step)
        flat = [tensor.reshape(len(slots) or 1, -1).float() for head in own for tensor in head]
        table = flat[0].new_zeros((self.filled, sum(rows.shape[1] for rows in flat)))
        table[slots.start :: slots.step] = torch.cat(flat, dim=1)[: len(slots)]
        start = Mark(self.device)
        world.sum_over(self.group, table)
        self.syncs.append((start, Mark(self.device)))
        columns = iter(table.split([rows.shape[1] for rows in flat], dim=1))
        return [tuple(next(columns).reshape(-1, *t.shape[1:]).to(t.dtype) for t in head) for head in own]

    def state_dict(self) -> dict[str, Any]:
        """What it chose when the run began."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def _with_strides(strides: tuple[int, ...], grad: Tensor | None) -> Tensor | None:
    """An axis of length 1 may have any stride, but DDP takes another than the weight's for another layout."""
    if grad is None or any(n > 1 and a != b for n, a, b in zip(grad.shape, grad.stride(), strides, strict=True)):
        return grad
    return grad.as_strided(grad.shape, strides)


def _with_rows(table: Statistics, filled: int, slots: range, own: Statistics) -> Statistics:
    """The global batch, in which only this pass's rows carry gradients. Over all passes they add up to the whole."""
    index = torch.arange(len(slots), device=table[0][0].device) * slots.step + slots.start

    def merged(everyone: Tensor, mine: Tensor) -> Tensor:
        rows = mine.reshape(len(slots) or 1, -1)[: len(slots)]
        return everyone.reshape(filled, -1).index_copy(0, index, rows).view(everyone.shape)

    return [tuple(map(merged, *heads)) for heads in zip(table, own, strict=True)]

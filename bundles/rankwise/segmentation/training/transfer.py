"""Carrying pretrained weights over to other data: each channel gets its own filters, and each class its own head.

A channel with no match gets an even share of the filters that are left over, or zeros. Classes with no names, such as
`label_1` and `label_2`, match nothing, and the background starts afresh if no class is shared. In a user's network, the
tensors to move are those that follow an argument such as `in_channels` or `num_classes`, or else the convolutions of
that width.
"""

import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.errors import UserError
from rankwise.segmentation.data import brats
from rankwise.segmentation.data.labels import BACKGROUND
from rankwise.segmentation.networks import rearranging
from rankwise.segmentation.networks.rearranging import Axes, Sources
from rankwise.segmentation.networks.weights import Weights, ends
from rankwise.segmentation.options import Options
from rankwise.segmentation.plan import naming
from rankwise.segmentation.plan.build import build_network
from rankwise.segmentation.plan.plan import Plan

logger = logging.getLogger(__name__)

# What constructors call their numbers of inputs and outputs.
ARGUMENTS = {"channels": r"in(put)?_?ch", "classes": r"out(put)?_?ch|class"}
GROWTH = 1009  # so that no inner layer is as wide by chance


@dataclass
class Transfer:
    """Of `weights` to the `network` of `plan`. `describe` gives the network's config."""

    network: nn.Module
    weights: Weights
    plan: Plan
    options: Options
    describe: Callable[[], dict[str, Any]]

    def rearranged(self) -> dict[str, Tensor]:
        """The pretrained tensors that had to change, in the network's shapes."""
        own, tensors = self.network.state_dict(), dict(self.weights.tensors)
        (inputs, first_width), (outputs, last_width) = ends(self.network, tensors)
        source, work = naming.plan_of(self.weights.source), []
        published = naming.PUBLISHED.get((inputs, outputs)) if self.weights.is_from_scripts else None
        channels, classes = published or (None, None)
        if source:
            channels, inputs = source.channels, source.in_channels
        if source and source.labels:  # that two datasets both have a label 1 says nothing
            is_telling = source.labels.are_named or len(source.labels.classes) == 1
            classes, outputs = source.labels.output_names if is_telling else [], source.out_channels
        if first_width == self.plan.in_channels or source:
            work.append(("channels", inputs, self._channel_sources(channels, inputs)))
        if self.plan.labels and (source.labels if source else last_width == self.plan.out_channels):
            work.append(("classes", outputs, self._class_sources(classes, outputs)))
        for kind, count, sources in work:
            for key, axes in self._axes(kind, count, sources).items():
                if key in tensors and all(tensors[key].shape[axis : axis + 1] == (count,) for axis in axes):
                    are_filters = kind == "channels" and axes == [1]
                    tensors[key] = (
                        rearranging.shared_out(tensors[key].to(own[key]), sources)
                        if are_filters
                        else rearranging.moved(tensors[key], own[key], axes, sources)
                    )
        changed = {key: new for key, new in tensors.items() if new is not self.weights.tensors[key]}
        return {key: new for key, new in changed.items() if new.shape == own[key].shape}

    def _channel_sources(self, known: Sequence[str] | None, count: int) -> Sources:
        new, stated = self.plan.channels, naming.stated_channels(self.options, count)
        if count == len(new) == 1:
            return [0]
        sources = naming.positions((known or []) if stated is None else stated, new, brats.comparable)
        if stated is None and count == len(new) and sources.count(None) > 1:
            has = f"take the channels {known}" if known else "have no plan.json beside them"
            raise UserError(
                f"The pretrained weights {has}, so nothing says which of their inputs is which of {new}. Name them in "
                f"their order, such as {naming.flag('weights_channels', new)}, or pass --weights_channels '[]' if they "
                "are other channels."
            )
        _tell(new, sources, "pretrained filters", "share the rest")
        return sources

    def _class_sources(self, known: Sequence[str] | None, count: int) -> Sources:
        assert self.plan.labels is not None
        new, stated = self.plan.labels.output_names, naming.stated_outputs(self.options, count)
        if stated is None and known is None and count == len(new):
            if len(self.plan.labels.classes) == 1:
                return [*range(count)]
            raise UserError(
                "The pretrained weights have no plan.json beside them, so nothing says which of their outputs is which "
                f"class. Name them in their order, such as {naming.flag('weights_classes', new)}, or pass "
                "--weights_classes '[]' to start every head afresh."
            )
        sources = naming.positions((known or []) if stated is None else stated, new)
        if all(at is None or name == BACKGROUND for name, at in zip(new, sources, strict=True)):
            sources = [None] * len(new)  # another task has another background
        _tell(new, sources, "pretrained heads", "start afresh (weights_classes gives the old ones other names)")
        return sources

    def _axes(self, kind: str, count: int, sources: Sources) -> Axes:
        """None of them where `load_weights` does what is needed."""
        size = len(sources)
        if sources == [*range(count)] or (size != count and sources.count(None) == size):
            return {}
        axes = self._axes_by_growth(kind, size) or rearranging.axes_by_width(self.network, size, kind == "classes")
        if axes is None:
            argument = "in_channels" if kind == "channels" else "out_channels"
            raise UserError(
                f"The data has other {kind} than the pretrained weights, or another order, and it cannot be told which "
                f"tensors of this {type(self.network).__name__} belong to them. Make network_def a `_target_` whose "
                f"argument {argument} sizes nothing else, or give the data the weights' {kind}."
            )
        return axes

    def _axes_by_growth(self, kind: str, size: int) -> Axes | None:
        spec = self.describe()
        more = {name: size + GROWTH for name in spec if spec[name] == size and re.search(ARGUMENTS[kind], name)}
        with suppress(UserError), torch.random.fork_rng(devices=[]):  # a config's expression cannot be built again
            grown = build_network(replace(self.plan, network=spec | more)).state_dict()
            return rearranging.axes_by_growth(self.network.state_dict(), grown, size, size + GROWTH)
        return None


def _tell(names: Sequence[str], sources: Sources, what: str, otherwise: str) -> None:
    if others := [name for name, at in zip(names, sources, strict=True) if at is None]:
        logger.info("%s have no %s of their own, and %s.", others, what, otherwise)

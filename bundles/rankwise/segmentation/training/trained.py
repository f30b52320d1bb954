"""Giving an evaluator its trained model."""

import copy
import logging

from torch import nn

from rankwise.errors import UserError
from rankwise.segmentation.networks.weights import load_weights, read_weights
from rankwise.segmentation.plan import naming
from rankwise.segmentation.plan.build import build_network
from rankwise.segmentation.plan.plan import Plan, refuse_other_preprocessing
from rankwise.segmentation.plan.planner import checkpoints, trusts
from rankwise.segmentation.training.evaluator import EvaluationEvents, MaskEvaluator

logger = logging.getLogger(__name__)


class CheckpointLoader:
    """Loads the option `checkpoint` into an evaluator. Federated learning finds it by this name, to switch it off."""

    def attach(self, evaluator: MaskEvaluator) -> None:
        evaluator.add_event_handler(EvaluationEvents.LOADING, self._load)

    def _load(self, evaluator: MaskEvaluator) -> None:
        paths = checkpoints(evaluator.job.options)
        plans, weights = [*map(naming.plan_of, paths)], [*map(read_weights, paths)]
        kinds = {None if plan else one.layout for plan, one in zip(plans, weights, strict=True)}
        if len(kinds) > 1 and not evaluator.job.options.plan:
            raise UserError(
                f"{paths[plans.index(None)]} has no plan.json beside it, so nothing says that it has the channels and "
                "classes of the other checkpoints, in their order. Copy its plan, or give one for all with --plan."
            )
        if plans[0] and evaluator.job.options.plan:
            naming.refuse_other_order(evaluator.plan, plans[0], paths[0])
        if evaluator.job.options.mirror_axes == "auto" and list(evaluator.mirror_axes) == evaluator.plan.mirror_axes:
            learnt = [plan.mirror_axes for plan in plans[1:] if plan]
            evaluator.mirror_axes = [axis for axis in evaluator.mirror_axes if all(axis in own for own in learnt)]
        evaluator.other_networks = [self._member(evaluator, path) for path in paths[1:]]
        for network, one in zip((evaluator.network, *evaluator.other_networks), weights, strict=True):
            logger.info("%s: %s", one.source, load_weights(network, one, exact=True))

    @staticmethod
    def _member(evaluator: MaskEvaluator, path: str) -> nn.Module:
        plan, own = evaluator.plan, Plan.beside(path, trusts(evaluator.job.options, path))
        if own:
            refuse_other_preprocessing(plan, own, path)
        if own is None or own.network == plan.network:
            return copy.deepcopy(evaluator.network)
        return build_network(own).to(evaluator.job.device)

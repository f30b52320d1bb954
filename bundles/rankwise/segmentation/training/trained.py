"""Giving an evaluator its trained model."""

import copy
import logging

from torch import nn

from rankwise.segmentation.networks.weights import load_weights, read_weights
from rankwise.segmentation.plan.build import build_network
from rankwise.segmentation.plan.plan import Plan
from rankwise.segmentation.plan.planner import checkpoints, trusts
from rankwise.segmentation.predict.stored import refuse_other_preprocessing
from rankwise.segmentation.training.evaluator import EvaluationEvents, MaskEvaluator

logger = logging.getLogger(__name__)


class CheckpointLoader:
    """Loads the option `checkpoint` into an evaluator. Federated learning finds it by this name, to switch it off."""

    def attach(self, evaluator: MaskEvaluator) -> None:
        evaluator.add_event_handler(EvaluationEvents.LOADING, self._load)

    def _load(self, evaluator: MaskEvaluator) -> None:
        first, *others = checkpoints(evaluator.job.options)
        evaluator.other_networks = [self._member(evaluator, path) for path in others]
        for network, path in zip((evaluator.network, *evaluator.other_networks), (first, *others), strict=True):
            logger.info("%s: %s", path, load_weights(network, read_weights(path), exact=True))

    @staticmethod
    def _member(evaluator: MaskEvaluator, path: str) -> nn.Module:
        plan, own = evaluator.plan, Plan.beside(path, trusts(evaluator.job.options, path))
        if own:
            refuse_other_preprocessing(plan, own, path)
        if own is None or own.network == plan.network:
            return copy.deepcopy(evaluator.network)
        return build_network(own).to(evaluator.job.device)

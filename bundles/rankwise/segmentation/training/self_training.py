"""The option `unlabelled`: the network labels those scans itself, and then also trains on the masks that it trusts."""

import logging
import math
import uuid
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from ignite.engine import Events
from monai.networks import eval_mode

from rankwise.core.cache import fingerprint
from rankwise.core.cache.datasets import SharedCacheDataset
from rankwise.core.engine.events import on_begin
from rankwise.core.ranks import heartbeat, world
from rankwise.core.ranks.clock import clock
from rankwise.core.ranks.spread import Progress
from rankwise.errors import UserError
from rankwise.files import sha256
from rankwise.segmentation.data import images
from rankwise.segmentation.predict import measures
from rankwise.segmentation.predict.predictor import Predictor
from rankwise.segmentation.report.predictions import write_prediction
from rankwise.segmentation.sampling.cases import CaseLoader, peak_bytes
from rankwise.segmentation.transforms.restore import KeepLargestComponentd, keep_largest_component
from rankwise.wording import counted

logger = logging.getLogger(__name__)

# After this share of the epochs the scans are labelled, and the best share of the masks is trusted.
ROUNDS = {1 / 3: 0.6, 2 / 3: 0.9}
# A class is in one piece if that holds so much of it, in each of so many labelled cases.
WHOLE_SHARE, CASES_LOOKED_AT = 0.95, 20


class _ForOneRound(SharedCacheDataset):
    """No other run will have these labels, so their entries go when they are replaced."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._use_run_folder(uuid.uuid4().hex)


class SelfTraining:
    """Writes the masks to `unlabelled/epoch_<N>/`, and hands the trusted ones to the trainer's `PatchLoader`.

    Args:
        validator: its network and inferer make the masks. Its cases have no part in them.
    """

    def __init__(self, validator: Any) -> None:
        self.validator, self.job, self.plan = validator, validator.job, validator.plan
        self.data = validator.planner.data
        self.epoch = 0
        self.trusted: dict[str, str] = {}  # by case, the digest of its mask

    def attach(self, engine: Any) -> None:
        self.loader, epochs = engine.loader, engine.state.max_epochs
        if epochs < 2:
            raise UserError("With unlabelled, one epoch must end before the scans can be labelled. Raise epochs.")
        if self.job.options.cache_mode == "partitioned":
            raise UserError("With unlabelled, any rank may need any scan. Use cache_mode shared.")
        self.rounds = {max(1, round(when * epochs)): share for when, share in ROUNDS.items()}
        on_begin(engine, self._hand_over)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._after_epoch)

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "trusted": self.trusted}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self.trusted = state["epoch"], state["trusted"]

    def _path(self, name: str, epoch: int) -> Path:
        return Path(self.job.output_dir, "unlabelled", f"epoch_{epoch}", f"{name}.nii.gz")

    def _after_epoch(self, engine: Any) -> None:
        if (epoch := engine.state.epoch) not in self.rounds:
            return
        with clock.measure("validating"):
            found = self._label(epoch)
            sound = sorted((name for name in found if found[name] is not None), key=lambda name: (-found[name], name))
            best = sorted(sound[: math.ceil(self.rounds[epoch] * len(found))])
            self.trusted = world.from_leader(lambda: {name: self._digest(name, epoch) for name in best})
            self.epoch = epoch
            message = "After epoch %d, the model trusts its masks of %d of %s. They are in %s."
            logger.info(message, epoch, len(best), counted(len(found), "unlabelled scan"), self._path("", epoch).parent)
            self._hand_over()

    def _in_one_piece(self) -> list[str]:
        """The classes whose stray parts can be taken for mistakes."""
        classes, verdicts = self.plan.labels.classes, dict[str, bool]()
        for item in self.data.training[:CASES_LOOKED_AT]:
            label = images.read_label(item["label"]).array[0]
            for name, values in classes.items():
                if size := np.isin(label, values).sum():
                    is_whole = np.isin(keep_largest_component(label, values), values).sum() >= WHOLE_SHARE * size
                    verdicts[name] = verdicts.get(name, True) and bool(is_whole)
            heartbeat.beat()
        return [name for name in classes if verdicts.get(name)]

    def _label(self, epoch: int) -> dict[str, Any]:
        """By case, its estimated Dice, or None if something else speaks against its mask."""
        job, plan, network = self.job, self.plan, self.validator.network
        items = [case.item() for case in self.data.unlabelled.cases]
        cases = CaseLoader(job, plan, SharedCacheDataset(items, self.validator.loader.preprocessing, enabled=False))
        cases.prepare()
        world.share_weights(network)
        cleaning = [KeepLargestComponentd(plan.labels, world.from_leader(self._in_one_piece))]
        inferer, kernels = self.validator.inferer, job.options.cpu_kernels
        predictor = Predictor(
            plan, [network], cases.preprocessing, inferer, cleaning, job.device, job.precision, cpu_kernels=kernels
        )

        def label_own() -> dict[str, float | None]:
            estimates = {}
            for case in map(predictor.segment, cases):
                (path := self._path(case["name"], epoch)).parent.mkdir(parents=True, exist_ok=True)
                affine, header = np.array(case["geometry"]["affine"]), case["geometry"].get("header")
                write_prediction(path, case["pred"], affine, fingerprint.digest(epoch), header, plan.labels)
                review = measures.review(case, plan, [None])
                estimates[case["name"]] = None if {*review.flags} - {measures.LOW} else review.estimated_dice
                progress.advance()
            return estimates

        with job.computing(), eval_mode(network), closing(Progress("Labelling", len(items))) as progress:
            return {name: estimate for part in world.together(label_own) for name, estimate in part.items()}

    def _digest(self, name: str, epoch: int) -> str:
        if not (path := self._path(name, epoch)).is_file():
            raise UserError(f"{path} is missing. With unlabelled, keep those masks, and let all nodes see output_dir.")
        return sha256(path)[:16]

    def _hand_over(self, _: Any = None) -> None:
        def confirm() -> None:
            for name in (name for name, digest in self.trusted.items() if self._digest(name, self.epoch) != digest):
                raise UserError(f"{self._path(name, self.epoch)} has changed since the run wrote it. Restore it.")

        world.together(confirm)
        cases = (case for case in self.data.unlabelled.cases if case.name in self.trusted)
        items = [{**case.item(), "label": str(self._path(case.name, self.epoch))} for case in cases]
        dataset = _ForOneRound(items, self.loader.preprocessing, *self.loader.dataset.arguments) if items else None
        if dataset:
            dataset.prepare(None, peak_bytes(self.plan), "Preprocessing for self-training")
        self.loader.self_labelled = dataset

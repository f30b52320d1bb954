"""How the bundles' patches go through the network: in micro-batches, with deep supervision and scaled steps."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import cached_property, partial
from typing import Any

from monai.engines import IterationEvents
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.utils.data import default_collate

from rankwise.core.engine.events import last_step_of
from rankwise.core.engine.gradient import Gradient, Part
from rankwise.core.engine.objective import Statistics
from rankwise.core.ranks import world
from rankwise.core.ranks.seeds import set_seeds
from rankwise.segmentation.networks.tuned import use_cpu_kernels, use_gpu_kernels
from rankwise.segmentation.networks.weights import read_weights
from rankwise.segmentation.plan.build import check_patch_size
from rankwise.segmentation.training import advice, tuning
from rankwise.segmentation.training.batch_scale import Scaled
from rankwise.segmentation.training.gentle_start import GentleStart
from rankwise.segmentation.training.predictions import outputs
from rankwise.segmentation.training.supervision import DeepSupervision
from rankwise.segmentation.transforms.sample import Sample

logger = logging.getLogger(__name__)


def patch_gradient(trainer: Any) -> "PatchGradient":
    """For a trainer whose loader is a `PatchLoader`."""
    if trainer.loader.team_size == 1:
        return PatchGradient(trainer)
    from rankwise.extras.split.gradient import SplitGradient

    return SplitGradient(trainer)


class PatchGradient(Gradient):
    """A batch is a list of samples. With postprocessing or metrics, `state.output` has each one's `pred`."""

    def __init__(self, trainer: Any) -> None:
        self.loader, self.plan, self.options = trainer.loader, trainer.loader.plan, trainer.job.options
        super().__init__(trainer, DeepSupervision(trainer.loss_function, self.plan.ignores_voxels, trainer.network))
        trainer.plan, trainer.gives_lists = self.plan, True  # for users' handlers
        trainer.state.tuning = {}  # a `Tuning`, with the hardware and the options that it was chosen for
        self.keeps_logits = bool(trainer.state.recorded or trainer.postprocessing)
        self.logits: list[Tensor] = []  # of the last step's samples, if it `keeps_logits`
        # Between steps the optimiser has the recipe's own values, so that any scheduler works on them as ever.
        self.adjusted = ExitStack()
        trainer.add_event_handler(IterationEvents.BACKWARD_COMPLETED, self._adjust_optimizer)
        trainer.add_event_handler(IterationEvents.MODEL_COMPLETED, self.adjusted.close)

    @cached_property
    def gentle_start(self) -> GentleStart:
        path = self.options.pretrained
        return GentleStart.of(self.options, bool(path) and read_weights(path).is_autoencoder)

    def start(self) -> None:
        super().start()
        if self.loader.annotated is not None:
            self.objective.expect_undrawn()
        check_patch_size(self.network, self.plan.patch_size)
        Scaled(self.trainer.optimizer, self.loader.batch_scale)

    def choose_precision(self, precision: str) -> str:
        job, state, options = self.trainer.job, self.trainer.state, self.options
        self.scaled, self.earlier_rate = Scaled(self.trainer.optimizer, self.loader.batch_scale), self._rate()
        most = math.ceil(self.loader.global_batch_size / (self.loader.training_ranks // self.loader.team_size))
        self.micro_batch_size = most if options.micro_batch_size == "auto" else min(most, options.micro_batch_size)
        state.batch_scale_changes = advice.before_training(self.trainer, self.micro_batch_size, self.scaled)
        self.gentle_start.announce(last_step_of(self.trainer))
        use_cpu_kernels(self.network, self.device, options.cpu_kernels)
        for module in self.network.modules():
            if options.gradient_checkpointing and hasattr(module, "use_checkpoint"):
                module.use_checkpoint = True
        is_timed = options.precision == "auto" and self.device.type in tuning.TIMED_DEVICES
        if is_timed and (precision, state.precision) == ("bf16", "fp16"):
            job.precision = "fp16"  # it was chosen over bf16, or is all that the earlier card had
        left = last_step_of(self.trainer) - state.iteration
        state.tuning = tuning.choose(job, left, state.tuning, state.precision is not None, self._trial)
        is_swin = any(hasattr(module, "attends_by_cell") for module in self.network.modules())
        if is_swin and options.compile is True and self.device.type not in tuning.TIMED_DEVICES:
            logger.warning("A Swin network is not compiled on a CPU, where that takes many minutes. It runs eagerly.")
            state.tuning["chosen"]["compile"] = False
        self._use(chosen := tuning.Tuning(**state.tuning["chosen"]))
        job.precision = chosen.precision
        return chosen.precision

    def _use(self, chosen: tuning.Tuning) -> None:
        tuning.lay_out(self.network, chosen.channels_last)
        use_gpu_kernels(self.network, self.device, chosen.channels_last)
        self.adopt(chosen.precision, {"dynamic": False} if chosen.compile else None)  # patches keep their size

    def _trial(self) -> tuning.Trial | None:
        """Passes over one micro-batch that involve no other rank."""
        step = self.trainer.state.iteration
        with closing(self.loader.steps(step, step + 1)) as batches:
            samples = next(batches)[: self.micro_batch_size]

        def one_pass(scaler: GradScaler) -> None:
            with self.rehearsal():  # unscaled, many of fp16's gradients would be zeros, on which a card runs faster
                scaler.scale(self.objective.reduce(self.forward(self.model, samples, 0))).backward()

        def prepare(candidate: tuning.Tuning) -> Callable[[], None]:
            self._use(candidate)
            return partial(one_pass, GradScaler(self.device.type, enabled=candidate.precision == "fp16"))

        return prepare if samples else None

    def _rate(self) -> float:
        return float(self.trainer.optimizer.param_groups[0]["lr"])

    def _adjust_optimizer(self) -> None:
        trainer, step, total = self.trainer, self.trainer.state.iteration, last_step_of(self.trainer)
        self.adjusted.enter_context(self.gentle_start.applied(trainer.optimizer, step, total))
        epochs, earlier = trainer.state.max_epochs, vars(trainer.state).pop("earlier_epochs", math.inf)
        if earlier < epochs:
            before = self.earlier_rate * self.gentle_start.factor(step - 1, last_step_of(trainer, earlier))
            logger.info(
                "Extending the run from %d to %d epochs. The schedule is now that of a %d-epoch run, so the learning "
                "rate goes from %.3g to %.3g.",
                *(earlier, epochs, epochs, before, self._rate()),
            )
        self.adjusted.enter_context(self.scaled.applied())

    def __call__(self, batch: Sequence[Sample], seed: int, filled: int) -> Tensor:
        self.logits, self.trainer.state.output = [], [{}]
        loss = super().__call__(batch, seed, filled)
        if self.keeps_logits and not self.is_rehearsing:
            self.trainer.state.output = outputs(batch, self.logits, not self.trainer.postprocessing, self.plan.labels)
        return loss

    def _parts(self, batch: Sequence[Sample], slots: range) -> list[Part]:
        size = self.micro_batch_size or len(batch)
        return [(batch[at : at + size], slots[at : at + size]) for at in range(0, len(batch), size)]

    def forward(self, model: nn.Module, batch: Sequence[Sample], seed: int) -> Statistics:
        keys = [key for key in batch[0] if key in ("image", "label") or self.objective.takes(key)]
        further = {key: default_collate([sample[key] for sample in batch]) for key in keys}
        set_seeds(seed)  # dropout then repeats after a resume, and in the second of two passes
        return self._statistics(model, further.pop("image"), further.pop("label"), further)

    def _statistics(self, model: nn.Module, image: Tensor, target: Tensor, further: dict[str, Tensor]) -> Statistics:
        output = self.infer(model, image)
        if self.keeps_logits and not self.is_rehearsing:
            self.logits += self.objective.heads_of(output)[0].detach().float().unbind()
        return self.objective.statistics(output, target, **further)

    def state_dict(self) -> dict[str, Any]:
        averages = any(loss.averages_regions for loss in self.objective.own_losses)
        return {"tuning": self.trainer.state.tuning, "averages_regions": averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.trainer.state.tuning = state["tuning"]
        for loss in self.objective.own_losses:
            loss.averages_regions = state["averages_regions"]
        if self.options.cache_mode == "partitioned" and self.trainer.state.earlier_ranks != world.current().size:
            logger.warning("The partitioned cache is resharded for this number of ranks, so batches will differ.")

"""A trained model as a plain object. The bundles' evaluation and inference predict through it too."""

import itertools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch
from monai.inferers import Inferer, SlidingWindowInferer
from monai.networks import eval_mode
from torch import Tensor, nn

from rankwise.core.cache import fingerprint
from rankwise.core.ranks import resources
from rankwise.core.ranks.devices import autocast
from rankwise.errors import UserError, user_error_in
from rankwise.limits import memory_for
from rankwise.segmentation.data.headers import to_nifti
from rankwise.segmentation.networks.cascade import Cascade
from rankwise.segmentation.networks.heads import heads_of
from rankwise.segmentation.networks.tuned import use_cpu_kernels
from rankwise.segmentation.networks.weights import load_weights, read_weights
from rankwise.segmentation.plan import storage, trust
from rankwise.segmentation.plan.build import build_network, build_transform, check_patch_size
from rankwise.segmentation.plan.plan import Plan, plan_beside, refuse_other_preprocessing
from rankwise.segmentation.predict import calibration, frames, kinds, measures, stored
from rankwise.segmentation.predict.cascade import in_two_stages
from rankwise.segmentation.predict.evidence import Witness, Witnessed
from rankwise.segmentation.predict.inputs import item_of
from rankwise.segmentation.predict.postprocessing import Postprocessing
from rankwise.segmentation.predict.preprocessing import Preprocessing
from rankwise.segmentation.predict.windows import SLICES_AT_ONCE, SlidingWindow, usual_batch_size
from rankwise.segmentation.transforms.logits import Logits, WholeLogits
from rankwise.segmentation.transforms.nnunet import on_network_grid
from rankwise.segmentation.transforms.restore import KeepLargestComponentd, Restored

Model = str | os.PathLike
Image = Any  # a path, an image of nibabel or SimpleITK, a MetaTensor or an array; or a list of channels


def _digest(network: torch.nn.Module) -> str:
    """Its weights, and each layer's class and settings. DynUNet's list of `heads` holds only its last outputs."""
    common = vars(torch.nn.Module())
    layers = [
        [type(layer), {k: v for k, v in vars(layer).items() if k not in common and (k, type(v)) != ("heads", list)}]
        for layer in network.modules()
    ]
    return fingerprint.digest(fingerprint.description([layers, dict(network.state_dict())]))


class Predictor:
    """Get one from `load`.

    Args:
        networks: their logits are averaged. They are on `device` already.
        mirror_axes: also average over all mirrorings along these.
        output_coding: the BraTS coding of the masks, if not the training data's.
        modality: the names of the channels in a file or a folder.
        records: each network's calibration, or None.
    """

    def __init__(
        self,
        plan: Plan,
        networks: Sequence[nn.Module],
        preprocessing: Callable,
        inferer: Inferer,
        postprocessing: Callable | Sequence[Callable] | None,
        device: torch.device,
        precision: str,
        mirror_axes: Sequence[int] = (),
        output_coding: str = "auto",
        cpu_kernels: bool = True,
        modality: list[str] | None = None,
        records: Sequence[calibration.Record | None] = (),
    ) -> None:
        if plan.labels is None:
            raise UserError("This is a pre-trained encoder, which predicts nothing. Fine-tune it first.")
        self.plan, self.labels, self.networks = plan, plan.labels, list(networks)
        if isinstance(inferer, SlidingWindow) and plan.window_placement == "nnunet":
            inferer.placement = plan.window_placement  # also in one that was not built from the plan
        self.preprocessing, self.inferer, self.modality = preprocessing, inferer, modality
        is_wrapped = isinstance(postprocessing, Postprocessing)
        self.postprocessing: Any = postprocessing if is_wrapped else Postprocessing(postprocessing, plan)
        self.device, self.precision, self.output_coding = device, precision, output_coding
        dims = [2 + axis for axis in mirror_axes]
        self.flips = [flip for count in range(len(dims) + 1) for flip in itertools.combinations(dims, count)]
        for network in self.networks:
            check_patch_size(network, plan.patch_size)
            use_cpu_kernels(network, device, cpu_kernels)
        self.records = list(records) or [None] * len(self.networks)
        self.first_stage = None
        if cascades := [network for network in self.networks if isinstance(network, Cascade)]:
            patch = cascades[0].coarse_patch_size
            windows = SlidingWindow.from_plan(plan, patch_size=patch, overlap=getattr(inferer, "overlap", 0.5))
            first, coarse = replace(plan, patch_size=patch), [cascade.coarse for cascade in cascades]
            self.first_stage = Predictor(
                first, coarse, preprocessing, windows, None, device, precision, mirror_axes, cpu_kernels=cpu_kernels
            )

    @classmethod
    def load(
        cls,
        model: Model | Sequence[Model],
        device: str | torch.device = "auto",
        precision: str = "auto",
        tta: bool | None = None,
        *,
        cpu_kernels: bool = True,
        trust_code: bool = False,
    ) -> "Predictor":
        """Read a run's folder, a `model.pt`, a packed bundle or a cross-validation. A list of them is an ensemble.

        Args:
            tta: average over mirrorings, for up to 8 times the work. Left out, as the model's own command does.
            cpu_kernels: False leaves the network with torch's own kernels.
            trust_code: import the modules that come with the model, or that its run names.
        """
        arguments = {"device": str(device), "precision": precision, "tta": tta or False, "trust_code": trust_code}
        for name, value in arguments.items():
            stored.checked(name, value)
        resources.refuse_unusable_gpus(device)
        device = resources.choose_device(device)
        with ExitStack() as cleanup, torch.random.fork_rng(devices=[]):  # building a network draws its first weights
            paths, settings = stored.find(model if isinstance(model, list | tuple) else [model], cleanup)
            plans, networks = zip(*(_read(path, settings, trust_code) for path in paths), strict=True)
            records = calibration.beside(paths, networks)
        tta = settings.get("tta") if tta is None else tta
        precision = settings.get("precision", "auto") if precision == "auto" else precision
        plan = plans[0]
        if doubt := storage.doubt_about_model(plan):
            warnings.warn(doubt, stacklevel=2)
        for path, other in zip(paths, plans, strict=True):
            refuse_other_preprocessing(plan, other, path)
        return cls(
            plan,
            [network.to(device) for network in networks],
            *_parts(plan, settings, device),
            device,
            resources.native_precisions(device)[0] if precision == "auto" else precision,
            [axis for axis in plan.mirror_axes if tta and all(axis in other.mirror_axes for other in plans)],
            settings.get("output_coding", "auto"),
            stored.checked("cpu_kernels", cpu_kernels) and settings.get("cpu_kernels", True),
            settings.get("modality"),
            records,
        )

    def predict(
        self, image: Image, affine: Any = None, *, cine: bool = False, series: Sequence[str] | None = None
    ) -> Any:
        """The label values, on the input's grid. `image` is one case: a file, a folder, or a list of its channels.

        A `MetaTensor`, a SimpleITK image, or an array with its `affine` is answered in kind, and all else by nibabel's.
        With `cine`, the image's fourth axis is time, and so is the mask's. `series` picks each channel from a DICOM
        study, by modality or description, where the training data's choice does not fit.
        """
        name, review = self._review(image, affine, cine, series)
        if review.flags:
            warnings.warn(f"{name}: {measures.doubt_of(review.flags)}", stacklevel=2)
        return review.mask

    def review(
        self, image: Image, affine: Any = None, *, cine: bool = False, series: Sequence[str] | None = None
    ) -> measures.Review:
        """The `mask` of `predict`, with its `estimated_dice`, that `by_class`, and its `flags`."""
        review = self._review(image, affine, cine, series)[1]
        if not review.calibrated:
            warnings.warn(measures.UNCALIBRATED, stacklevel=2)
        return review

    def _review(
        self, image: Image, affine: Any, cine: bool, series: Sequence[str] | None
    ) -> tuple[str, measures.Review]:
        image, answer = kinds.taken(image, affine, self.plan.in_channels, cine)
        with self._working():
            case = self.segment(self._preprocess(image, cine, series))
        review = measures.review(case, self.plan, self.records)
        return case["source"]["name"], replace(review, mask=answer(self.mask_of(case)))

    def probabilities(
        self, image: Image, affine: Any = None, *, cine: bool = False, series: Sequence[str] | None = None
    ) -> Any:
        """On the input's grid and before post-processing, with the network's outputs along the last axis."""
        image, answer = kinds.taken(image, affine, self.plan.in_channels, cine)
        with self._working():
            case = self._preprocess(image, cine, series)
            parts = [self._probabilities(frame, self._logits(frame)) for frame in case.get("frames", [case])]
        if doubt := measures.doubt_about_header(case["geometry"], self.plan):
            warnings.warn(f"{case['source']['name']}: {doubt}.", stacklevel=2)
        values = np.stack(parts, axis=3) if "frames" in case else parts[0]
        return answer(to_nifti(values, case["geometry"]["affine"], case["geometry"].get("header")))

    @contextmanager
    def _working(self) -> Iterator[None]:
        try:
            with eval_mode(*self.networks), memory_for("The image"):
                yield
        except RuntimeError as error:  # MONAI wraps whatever a transform raises
            if cause := user_error_in(error):
                raise UserError(str(cause)) from None
            raise

    def _preprocess(self, image: Any, cine: bool = False, series: Sequence[str] | None = None) -> dict[str, Any]:
        item = item_of(image, self.plan, self.modality, series)
        return {**(frames.preprocessed(item, self.preprocessing) if cine else self.preprocessing(item)), "source": item}

    def segment(self, case: Mapping[str, Any], probabilities: bool = False) -> dict[str, Any]:
        """A preprocessed case with `pred`, its label values, and its `evidence`. The networks must be in `eval_mode`.

        With `probabilities` it has those too, from the same pass through the network.
        """
        with memory_for(case.get("name", "The image")):
            if "frames" in case:
                return frames.joined(case, [self.segment(frame, probabilities) for frame in case["frames"]])
            image, witness, more = _image_of(case), Witness(self.labels, self.networks), {}
            logits: Any = Witnessed(self._logits(case, witness), witness)
            if probabilities:
                logits = logits.whole()
                more["probabilities"] = self._probabilities(case, logits)
            result = self.postprocessing({**case, "pred": logits})
            return {**result, **more, "evidence": witness.evidence(image, case["geometry"])}

    def _probabilities(self, case: Mapping[str, Any], logits: Any) -> np.ndarray:
        return Restored(self.labels).probabilities({**case, "pred": logits})

    def mask_of(self, case: Mapping[str, Any]) -> nib.Nifti1Image:
        values = case["pred"]
        if self.output_coding != "auto":
            values = self.labels.of_brats(self.output_coding).to_values(self.labels.to_indices(values))
        return to_nifti(values, case["geometry"]["affine"], case["geometry"].get("header"))

    def _logits(self, case: Mapping[str, Any], witness: Witness | None = None) -> Logits:
        image, fine = _image_of(case), partial(self._windows, witness=witness)
        if first := self.first_stage:
            values = Restored(self.labels)({**case["coarse"], "pred": first._logits(case["coarse"])})["pred"]
            found = on_network_grid(self.labels.to_indices(values), case["geometry"], image.shape[1:])
            image = torch.cat([image, torch.from_numpy(found)[None]])
        if steps := self.plan.cascade:
            return in_two_stages(image, self._windows, fine, steps, self.plan.patch_size, self.labels)
        return fine(image)

    def _windows(self, image: Tensor, witness: Witness | None = None) -> Logits:
        average = partial(self._average, witness=witness)
        if isinstance(self.inferer, SlidingWindow):
            return self.inferer.lazily(image, average, self.device)
        logits = self.inferer(image[None].to(self.device, torch.float32, copy=True), average)[0]
        return WholeLogits(logits.as_subclass(Tensor))

    def _average(self, windows: Tensor, witness: Witness | None) -> Tensor:
        total: Any = None
        votes: Any = None
        for (member, network), flip in itertools.product(enumerate(self.networks), self.flips):
            listening = witness.listening(member) if witness and not flip else nullcontext()
            with autocast(self.device, self.precision), listening:
                output = network(windows.flip(flip) if flip else windows)
            logits = heads_of(network, output, final_only=True)[0].float()
            if witness and not flip and len(self.networks) > 1:
                votes = witness.vote(logits) if votes is None else votes.add_(witness.vote(logits))
            logits = logits.flip(flip) if flip else logits
            total = logits if total is None else total.add_(logits)
        if witness and votes is not None:
            witness.count(votes)
        count = len(self.networks) * len(self.flips)
        return total.div_(count) if count > 1 else total

    def fingerprint(self) -> str:
        """A digest of all that decides a mask besides the image. Raises `NoFingerprint` if some part hides that."""
        networks = [_digest(network) for network in self.networks]
        parts = [self.plan, self.preprocessing, self.inferer, self.postprocessing]
        return fingerprint.of_transforms(
            [networks, parts, self.precision, self.flips, self.output_coding, self.records]
        )


def _image_of(case: Mapping[str, Any]) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # it is only read
        return torch.as_tensor(np.ascontiguousarray(case["image"]))


def _read(path: Path, settings: stored.Settings, trust_code: bool) -> tuple[Plan, nn.Module]:
    trust.admit(path, settings, trust_code)
    weights = read_weights(path)
    plan = plan_beside(path, trust_code).with_options(settings)
    network = build_network(plan)
    load_weights(network, weights, exact=True)
    return plan, network.eval()


def _parts(plan: Plan, settings: stored.Settings, device: torch.device) -> tuple[Callable, Inferer, Any]:
    """Preprocessing, inferer and post-processing: a packed bundle's own, or else those of `inference.json`."""

    def steps(id: str) -> list[Any]:
        specs = [spec for spec in settings[id] if not str(spec.get("_target_")).endswith(("SaveImaged", "Invertd"))]
        try:
            return [build_transform(spec, plan) for spec in specs]
        except UserError as error:
            raise _not_data(id, str(error).partition(": ")[2].partition(". To ")[0] or str(error)) from None

    preprocessing = (
        Preprocessing(steps("preprocessing"), plan) if "preprocessing" in settings else Preprocessing.of(plan)
    )
    preprocessing.refuse_random()
    if "postprocessing" in settings:
        postprocessing = steps("postprocessing")
    else:
        postprocessing = [KeepLargestComponentd(plan.labels, settings.get("largest_component"))] if plan.labels else []
    return preprocessing, _inferer(plan, settings, device), postprocessing


def _inferer(plan: Plan, settings: stored.Settings, device: torch.device) -> Inferer:
    usual: dict[str, Any] = {"batch_size": SLICES_AT_ONCE if 1 in plan.patch_size else usual_batch_size(device)}
    if "inferer" not in settings:
        return SlidingWindow(plan.patch_size, plan.out_channels, settings.get("overlap", 0.5), **usual)
    spec = dict(settings["inferer"][0])
    known = {kind.__name__: kind for kind in (SlidingWindow, SlidingWindowInferer)}
    if not (kind := known.get(str(spec.pop("_target_", "")).rpartition(".")[2])):
        raise _not_data("inferer", "it is no sliding window")
    for name, value in spec.items():
        if value in ({"_plan_": "patch_size"}, {"_plan_": "out_channels"}):
            spec[name] = getattr(plan, value["_plan_"])
        elif isinstance(value, dict):
            if name not in usual:
                raise _not_data("inferer", f"its {name} is computed")
            spec[name] = usual[name]
    try:
        return kind(**(usual if kind is SlidingWindow else {}) | spec)
    except (TypeError, ValueError) as error:
        raise _not_data("inferer", str(error)) from error


def _not_data(id: str, reason: str) -> UserError:
    return UserError(
        f"The bundle's {id} cannot be read as data ({reason}), and a Predictor runs no config. Predict with the "
        f"bundle's inference.json, or load its models/model.pt to do without its {id}."
    )

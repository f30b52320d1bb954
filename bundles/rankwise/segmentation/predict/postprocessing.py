"""The chain from a case's logits to its mask, in which MONAI's transforms get what they expect."""

import itertools
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from monai import transforms as stock
from monai.networks import one_hot
from monai.transforms.compose import execute_compose

from rankwise.errors import UserError
from rankwise.segmentation.data import volumes
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.plan.plan import Plan
from rankwise.segmentation.predict import zoo
from rankwise.segmentation.predict.preprocessing import flattened
from rankwise.segmentation.transforms.logits import Logits
from rankwise.segmentation.transforms.restore import KeepLargestComponentd, Restored

Case = dict[str, Any]
NEED_SKIMAGE = (stock.KeepLargestConnectedComponentd, stock.RemoveSmallObjectsd)
BASE_MODULES = tuple(f"monai.transforms.{name}" for name in ("transform", "traits", "inverse", "compose"))


def _is_stock(step: Callable) -> bool:
    """Whether it is one of MONAI's transforms, or derived from one, and so needs a channel axis."""
    if isinstance(step, stock.Lambdad | stock.EnsureChannelFirstd):
        return False
    homes = [kind.__module__ for kind in type(step).__mro__]
    return any(home.startswith("monai.") and home not in BASE_MODULES for home in homes)


def _changes(step: Callable, kind: Any, key: str = "pred") -> bool:
    return isinstance(step, kind) and key in getattr(step, "keys", (key,))


def _as_planned(step: Callable, plan: Plan) -> Callable:
    if type(step) is KeepLargestComponentd and step.follows_plan and plan.labels and plan.largest_component:
        return KeepLargestComponentd(plan.labels, plan.largest_component)
    return step


class Postprocessing(stock.Compose):
    """A `Compose` whose result has `pred` as a three-dimensional array of label values on the input's grid.

    Steps before `Restored` get the whole logits on the network's grid. After it, MONAI's transforms get label values
    as a channel-first `MetaTensor`, and all others, `Lambdad` too, the array. A chain without `Restored` gets one.
    Where steps may have changed the mask, `removed` has the share of each class that they turned into background.
    """

    def __init__(self, transforms: Sequence[Callable] | Callable | None, plan: Plan, **options: Any) -> None:
        super().__init__([_as_planned(step, plan) for step in flattened(transforms or [])], **options)
        self.labels: Labels = plan.labels  # type: ignore[assignment]
        for step in self.transforms:  # MONAI would find out only at the first validation
            if isinstance(step, NEED_SKIMAGE) and not find_spec("skimage"):
                raise UserError(f"MONAI's {type(step).__name__} needs another package: pip install scikit-image")

    def _parts(self) -> tuple[list[Callable], Restored | None, list[Callable]]:
        """The steps before and after the return to the input's grid. `Invertd` only asks for that return."""
        steps: list[Callable] = []
        is_inverted = False
        for index, step in enumerate(self.transforms):
            if isinstance(step, Restored):
                return steps, step, list(self.transforms[index + 1 :])
            if isinstance(step, KeepLargestComponentd) or (is_inverted and _changes(step, stock.SaveImaged)):
                return steps, None, list(self.transforms[index:])
            is_inverted |= isinstance(step, stock.Invertd)
            steps += [] if isinstance(step, stock.Invertd) else [step]
        return steps, None, []

    def __call__(self, input_: Any, lazy: bool | None = None) -> Case:  # type: ignore[override]
        case, (before, restored, after) = dict(input_), self._parts()
        if before:
            given = zoo.batch(case, self.labels)
            logits = case["pred"].whole() if isinstance(case["pred"], Logits) else case["pred"]
            given["pred"] = zoo.as_meta(logits, case, on_network_grid=True)
            if "label" in given:
                given["label"] = given["label"].to(given["pred"].device)
            decided = self._decided(logits)
            result = self._run(before, given)
            case = {**result, **{key: case[key] for key in ("image", "label") if key in case}}
            if result["pred"].ndim == 3 and result["image_meta_dict"] is not given["image_meta_dict"]:
                return self._finish(after, case)  # a function that calls `Restored` itself
            if restored is None:
                case[zoo.LEFT_ON_NETWORK_GRID] = {key: result[key] for key in ("pred", "label") if key in result}
            case["pred"] = self._as_logits(result["pred"])
            if case["pred"].shape[1:] == decided.shape:
                case["removed"] = volumes.removed(decided, self._decided(case["pred"]), self.labels, {})
        return self._finish(after, (restored or Restored(self.labels))(case))

    def _decided(self, logits: torch.Tensor) -> np.ndarray:
        indices = self.labels.decide(torch.as_tensor(logits).as_subclass(torch.Tensor))
        return self.labels.to_values(indices.cpu().numpy())

    def _run(self, steps: Sequence[Callable], case: Case) -> Case:
        return dict(execute_compose(case, steps, log_stats=self.log_stats))  # type: ignore[arg-type]

    def _as_logits(self, pred: Any) -> torch.Tensor:
        """From logits, probabilities, masks or the indices of an argmax."""
        values, outputs = torch.as_tensor(pred).as_subclass(torch.Tensor).float(), self.labels.outputs
        low, high = map(float, values.aminmax())
        if values.ndim == 4 and len(values) == outputs:
            if low < 0 or high > 1:
                return values
            return values.logit(1e-6) if self.labels.paint else values.clamp(min=1e-30).log()
        is_map = values.ndim == 3 or (values.ndim == 4 and len(values) == 1)
        if self.labels.paint or not (is_map and low >= 0 and high < outputs and torch.equal(values, values.round())):
            raise UserError(
                f"postprocessing leaves pred with the shape {list(values.shape)} and values from {low:g} to {high:g}, "
                f"which says nothing certain about the network's {outputs} outputs. Keep a channel for each."
            )
        return one_hot(values.reshape(1, *values.shape[-3:]), outputs, dim=0).clamp_(min=1e-30).log_()

    def _finish(self, steps: Sequence[Callable], case: Case) -> Case:
        shape, kind = case["pred"].shape, case["pred"].dtype
        is_idle = all(type(step) is KeepLargestComponentd and not step.groups for step in steps)
        before = None if is_idle else case["pred"].copy(order="K")
        for is_stock, group in itertools.groupby(steps, _is_stock):
            if is_stock and case["pred"].ndim == 3:  # else an earlier step has added the channel itself
                case = self._run_stock(list(group), case, kind)
                continue
            case.get(zoo.LEFT_ON_CASE_GRID, {}).pop("pred", None)
            for step in group:
                case = self._run([step], case)
                if isinstance(case["pred"], torch.Tensor) and case["pred"].ndim == 3:  # as `Lambdad` leaves it
                    case["pred"] = _as_mask(case["pred"], kind)
        if not isinstance(case["pred"], np.ndarray) or case["pred"].ndim != 3:
            case["pred"] = _as_mask(case["pred"], kind)
        if case["pred"].shape != shape:
            raise UserError(f"postprocessing turns a mask of {shape} into {case['pred'].shape}. Keep it on its grid.")
        if before is not None:
            case["removed"] = volumes.removed(before, case["pred"], self.labels, case.get("removed", {}))
        return case

    def _run_stock(self, steps: Sequence[Callable], case: Case, kind: np.dtype) -> Case:
        left = {"pred": zoo.as_meta(case["pred"][None], case), **case.get(zoo.LEFT_ON_CASE_GRID, {})}
        if "label" not in left and any("label" in getattr(step, "keys", ()) for step in steps):
            left |= zoo.label_values(case, self.labels)
        item, affine = {**case, **left}, left["pred"].affine.clone()
        for step in steps:
            if _changes(step, stock.Activationsd):
                raise UserError("Activationsd comes after Restored, where pred holds labels. Put it before Restored.")
            takes_argmax = _changes(step, stock.AsDiscreted) and step.argmax[step.keys.index("pred")]  # type: ignore[attr-defined]
            if takes_argmax and len(item["pred"]) == 1:  # of one channel, it would be all background
                item["pred"] = stock.AsDiscrete(to_onehot=max(self.labels.values) + 1)(item["pred"])
            item = self._run([step], item)
        if not torch.allclose(getattr(item["pred"], "affine", affine), affine):
            raise UserError("postprocessing moves the mask off its input's grid. Leave spatial transforms out of it.")
        left = {key: torch.as_tensor(item[key]) for key in left if item[key].ndim == 4}
        kept = {key: case[key] for key in ("image", "label") if key in case}
        return {**item, **kept, "pred": _as_mask(item["pred"], kind), zoo.LEFT_ON_CASE_GRID: left}


def _as_mask(pred: Any, kind: np.dtype) -> np.ndarray:
    """From label values with or without a channel axis, or from a channel for each value."""
    values = pred.numpy(force=True) if type(pred) is torch.Tensor else np.asarray(pred)
    values = values if values.ndim == 3 else values[0] if len(values) == 1 else values.argmax(0)
    for candidate in (kind, np.int32):
        if np.array_equal(mask := values.astype(candidate), values):
            return mask
    raise UserError(
        "postprocessing leaves values in the mask that are not whole numbers. Put that step before Restored."
    )

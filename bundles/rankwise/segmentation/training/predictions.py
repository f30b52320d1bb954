"""A step's samples with their predictions, for `train#postprocessing` and the metrics of training."""

from collections.abc import Sequence
from typing import Any

import torch

from rankwise.errors import UserError
from rankwise.segmentation.data.labels import IGNORED, Labels
from rankwise.segmentation.predict.zoo import without_undrawn
from rankwise.segmentation.transforms.sample import Sample


def outputs(
    samples: Sequence[Sample], logits: Sequence[torch.Tensor], one_hot: bool, labels: Labels | None
) -> list[dict[str, Any]]:
    """`pred` is the logits, as `train#postprocessing` expects them, unless it and `label` are made `one_hot`."""
    if labels is None:
        raise UserError("This task has no labels, so train#postprocessing and metrics of training do not apply.")
    items = [{**sample, "pred": scores} for sample, scores in zip(samples, logits, strict=True)]
    for item in items if one_hot else ():
        scores, label = item["pred"], item["label"]
        classes = torch.arange(len(scores), device=scores.device).view(-1, 1, 1, 1)
        predicted = scores > 0 if labels.paint else scores.argmax(0, keepdim=True) == classes
        true = label if len(label) > 1 or labels.paint else label == classes
        item |= {key: masks.float() * (label != IGNORED) for key, masks in (("pred", predicted), ("label", true))}
        if "annotated" in item:
            item |= {key: without_undrawn(item[key], item["annotated"], labels) for key in ("pred", "label")}
    return items

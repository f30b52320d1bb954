"""Telling the loss which of the network's outputs were drawn in each training case."""

import logging
from collections.abc import Sequence

import numpy as np

from rankwise.segmentation.data.labels import Labels

logger = logging.getLogger(__name__)


def annotated_outputs(labels: Labels, undrawn: Sequence[Sequence[str]], is_pretrained: bool) -> np.ndarray | None:
    """(cases, outputs) flags, from the names of each case's `undrawn` classes. None if all would be True."""
    if not any(undrawn):
        return None
    flags = np.array([labels.drawn_outputs(names) for names in undrawn])
    if never := [name for name in labels.classes if all(name in names for names in undrawn)]:
        effect = "Nothing holds the pretrained weights to it, so do not trust their prediction of it."
        if not is_pretrained:  # with nothing to tell it from the background, its output would claim much of that
            flags |= ~flags.any(axis=0)
            effect = "The network is taught never to predict it."
        logger.warning("No training case has %s drawn, so that cannot be learned. %s", " or ".join(never), effect)
    return None if flags.all() else flags

"""Reading each case once, to learn all that checking and planning need."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rankwise.core.cache import fingerprint
from rankwise.core.cache.boxed import nonzero_box
from rankwise.core.cache.entries import Store
from rankwise.core.ranks.spread import spread
from rankwise.errors import UserError
from rankwise.limits import MOST_CLASSES, memory_for
from rankwise.segmentation.data import headers, images, volumes
from rankwise.segmentation.data.listing import Case

# Dense in the tails, where CT normalisation reads the pooled percentiles 0.5 and 99.5.
QUANTILE_LEVELS = (1 - np.cos(np.linspace(0, np.pi, 129))) / 2
MOST_SAMPLES = 200_000
# Reading and resampling hold a case a few times over, in float32.
PEAK_BYTES_PER_VALUE = 24


@dataclass
class Record:
    """One case, with axes in RAS order. Intensities are those under the labels, or of non-zero voxels without any."""

    shape: list[int]
    cropped_shape: list[int]
    spacing: list[float]
    intensity: list[dict[str, Any]]  # for each channel: mean, variance, quantiles
    has_foreground: bool
    not_finite: int
    image_digest: str
    minimum: float = 0.0
    label_values: list[int] | None = None
    label_digest: str = ""
    affine: list[list[float]] = field(default_factory=list)  # its first three rows
    unit_mm: float = 1.0  # the unit that `spacing` was converted from
    doubts: list[str] = field(default_factory=list)  # about its files' headers
    label_voxels: list[int] = field(default_factory=list)  # for each of `label_values`; the background has 0
    label_runs: list[list[int]] = field(default_factory=list)  # for each of them, its runs along each axis
    filled_shape: list[int] = field(default_factory=list)  # `cropped_shape`, without blank margins of any value
    identity: str = ""  # the sorted digests of its channels, without blank ones, which any case may have
    label_places: list[list[float]] = field(default_factory=list)  # for each of `label_values`; see `volumes.places`
    label_shape: list[int] = field(default_factory=list)  # of the box around all labels

    def volumes_ml(self, classes: Mapping[str, Sequence[int]]) -> dict[str, float]:
        counts = dict(zip(self.label_values or (), self.label_voxels, strict=False))
        return {name: size * volumes.voxel_ml(self.affine) for name, size in volumes.by_class(counts, classes).items()}


def _inside(channel: np.ndarray, box: list[list[int]]) -> np.ndarray:
    """With x last, as files store it."""
    return channel[tuple(slice(*side) for side in box)].T


def digest(channels: Sequence[np.ndarray], box: list[list[int]], kind: type) -> str:
    """Outside `box` all is zero, which is most of a brain scan."""
    content = hashlib.sha256(str([(len(channels), *channels[0].shape), box]).encode())
    for channel in channels:
        content.update(np.ascontiguousarray(_inside(channel, box), kind).data)
    return content.hexdigest()[:24]


def _intensity(values: np.ndarray) -> dict[str, Any]:
    values = values[:: max(1, len(values) // MOST_SAMPLES)] if len(values) else np.zeros(1)
    values = values.astype(np.float32).astype(np.float64)
    quantiles = [float(f"{value:.6g}") for value in np.quantile(values, QUANTILE_LEVELS)]
    return {"mean": float(values.mean()), "variance": float(values.var()), "quantiles": quantiles}


def measure(case: Case) -> Record:
    parts, not_finite = images.read_channels(case.image, case.channels)
    stored, image = parts[0], parts[0].oriented("RAS")
    channels = [part.oriented("RAS").array[0] for part in parts]
    box = nonzero_box(channels)
    values, label_digest, labelled, voxels, runs, places, label_box = None, "", None, [], [], [], []
    doubts = {"image": headers.doubt_about(stored.header, stored.shape)}
    if case.label:
        label = images.read_label(case.label)
        doubts["label"] = headers.doubt_about(label.header, label.shape)
        on_grid = images.Volume(images.on_grid_of(stored, label, (case.image[0], case.label)), stored.affine)
        values = images.label_values(label.array)
        if len(values) > MOST_CLASSES + 1:
            raise UserError(
                f"{case.label} holds {len(values)} different values; the limit is {MOST_CLASSES} classes. "
                "Check that it is a label map and not an image."
            )
        (array,) = on_grid.oriented("RAS").array
        label_box = nonzero_box([array])
        label_digest = digest([array], label_box, np.int32)
        counts = volumes.count(_inside(array, label_box))
        voxels = [counts[value] for value in values]
        starts = [volumes.count_runs(_inside(array, label_box), axis) for axis in (2, 1, 0)]
        runs = [[along[value] for along in starts] for value in values]
        places = volumes.places(array, label_box, values, image.spacing)
        if (mask := _inside(array, label_box) > 0).any():
            labelled = [_inside(channel, label_box)[mask] for channel in channels]
    samples = labelled or (part[part != 0] for part in (_inside(channel, box) for channel in channels))
    whole, lowest = digest(channels, box, np.float32), [channel.min() for channel in channels]
    filled = [channel for channel, low in zip(channels, lowest, strict=True) if channel.max() > low]
    digests = {digest([one], nonzero_box([one]), np.float32) if channels[1:] else whole for one in filled}
    return Record(
        shape=list(image.shape),
        cropped_shape=[stop - start for start, stop in box],
        spacing=image.spacing,
        intensity=[_intensity(sample) for sample in samples],
        has_foreground=labelled is not None,
        not_finite=not_finite,
        image_digest=whole,
        minimum=float(np.float32(min(lowest))),
        label_values=values,
        label_digest=label_digest,
        affine=image.affine[:3].tolist(),
        unit_mm=stored.unit_mm,
        doubts=[f"its {file} {doubt}" for file, doubt in doubts.items() if doubt],
        label_voxels=voxels,
        label_runs=runs,
        filled_shape=[stop - start for start, stop in images.filled_box(channels, box)],
        identity=" ".join(sorted(digests)),
        label_places=places,
        label_shape=[stop - start for start, stop in label_box],
    )


def peak_bytes(case: Case) -> int:
    """The memory that reading a case will take, judged from its first header."""
    with suppress(UserError):
        return images.read_volume(case.image[0], header_only=True).array.size * len(case.image) * PEAK_BYTES_PER_VALUE
    return 0


def survey(cases: Sequence[Case], store: Store | None) -> list[Record | str]:
    """Each case's record, or what is wrong with its files. Only new and changed files are read. All ranks must call."""
    code = fingerprint.of_package(__name__)

    def key(index: int) -> str:
        return fingerprint.of_item({**cases[index].item(), "name": None}, f"survey {code}", store)[0]

    def recall(index: int) -> Any:
        with suppress(OSError):  # reading the case will name the file
            if store and (record := store.read_note(key(index))):
                return record
        return peak_bytes(cases[index])

    def read(index: int) -> Any:
        before = None
        with suppress(OSError):
            before = store and key(index)
        try:
            with memory_for(cases[index].image[0]):
                record = vars(measure(cases[index]))
        except UserError as error:
            return str(error)
        if store and before == (after := key(index)):  # else the record may not be that of the files as they are now
            store.write_note(after, record)
        return record

    found = spread("Looking up", recall, range(len(cases)))
    unknown = sorted(index for index, record in found.items() if isinstance(record, int))
    found |= spread("Checking", read, unknown, peak_bytes=max((found[index] for index in unknown), default=0))
    return [found[i] if isinstance(found[i], str) else Record(**found[i]) for i in range(len(cases))]

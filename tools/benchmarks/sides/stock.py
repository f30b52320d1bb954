"""Stock MONAI, written as its tutorials do, with the settings of its guide to fast training.

`tuned` lends it our allocator settings, to show their share of a gain.
"""

import copy
import ctypes
import gc
import math
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from monai import transforms as T
from monai.data import (
    CacheDataset,
    Dataset,
    MetaTensor,
    PersistentDataset,
    ThreadDataLoader,
    decollate_batch,
    set_track_meta,
)
from monai.inferers import sliding_window_inference
from monai.losses import DeepSupervisionLoss, DiceCELoss
from monai.networks.nets import DynUNet, SwinUNETR
from monai.utils import set_determinism

from benchmarks.sides import meters
from rankwise.core.ranks.allocator import tune_process
from rankwise.core.ranks.resources import has_native_bf16

Task = dict[str, Any]
KEYS = ["image", "label"]
CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if CUDA else "cpu")
HALF = torch.float16 if CUDA and not has_native_bf16(DEVICE) else torch.bfloat16


def _brats_items(data: str) -> list[dict[str, Any]]:
    return [
        {
            "image": [f"{case}/{case.name}_{kind}.nii.gz" for kind in ("flair", "t1ce", "t1", "t2")],
            "label": f"{case}/{case.name}_seg.nii.gz",
        }
        for case in sorted(Path(data).iterdir())
    ]


def _brats_recipe(side: int) -> T.Compose:
    """Swin UNETR's BraTS recipe. Its crop to a multiple of the patch would make each case five times as large."""
    return T.Compose(
        [
            T.LoadImaged(KEYS),
            T.ConvertToMultiChannelBasedOnBratsClassesd("label"),
            T.CropForegroundd(KEYS, "image", allow_smaller=True),
            T.EnsureTyped(KEYS, track_meta=False),
            T.RandSpatialCropd(KEYS, [side] * 3),
            *(T.RandFlipd(KEYS, 0.5, axis) for axis in range(3)),
            T.NormalizeIntensityd("image", nonzero=True, channel_wise=True),
            T.RandScaleIntensityd("image", 0.1, prob=1),
            T.RandShiftIntensityd("image", 0.1, prob=1),
        ]
    )


def _endless(items: Any) -> Iterator:
    while True:
        yield from items


def _brats_cache(data: str) -> CacheDataset:
    return CacheDataset(_brats_items(data), _brats_recipe(128), progress=False, copy_cache=False)


def brats_loader(data: str, seconds: float, tuned: bool = False) -> dict[str, float]:
    dataset = _brats_cache(data)
    if tuned:
        tune_process()
    set_track_meta(False)
    items = _endless(dataset)
    return {"patches_per_second": meters.patches_per_second(lambda: next(items), 1, seconds)}


def cold_reads(data: str, scratch: str, side: int) -> dict[str, float]:
    dataset = PersistentDataset(_brats_items(data), _brats_recipe(side), f"{scratch}/persistent")
    for index in range(len(dataset)):
        dataset[index]
    items = _endless(dataset)
    return meters.cold_reads(Path(scratch, "persistent").iterdir(), lambda: next(items), len(dataset))


def _needed_mib() -> float:
    """Without the freed memory that the allocator holds on to."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return meters.data_mib()


def start_up(data: str) -> dict[str, float]:
    idle, began = _needed_mib(), time.perf_counter()
    dataset = _brats_cache(data)
    seconds = time.perf_counter() - began
    return {"seconds": seconds, "mib": _needed_mib() - idle, "cases": len(dataset)}


def _items(task: Task) -> dict[str, dict[str, Any]]:
    raw, items = Path(task["raw"]), {}
    for label in sorted(raw.glob("labelsTr/*")):
        name = label.name.removesuffix(".nii.gz")
        items[name] = {"image": sorted(map(str, raw.glob(f"imagesTr/{name}_????.nii.gz"))), "label": str(label)}
    return items


def _preprocessing(task: Task, keys: list[str]) -> list[Any]:
    """A task has one orientation, and most have one spacing, so MONAI is spared those steps."""
    spacing = (
        [T.Spacingd(keys, task["spacing"], mode=["bilinear", "nearest"][: len(keys)])] if "spacing" in task else []
    )
    window = [T.ScaleIntensityRanged("image", hu[0], hu[1], 0, 1, clip=True)] if (hu := task.get("window")) else []
    return [
        T.LoadImaged(keys, ensure_channel_first=True),
        *window,
        *spacing,
        T.CropForegroundd(keys, "image", allow_smaller=True),
        T.NormalizeIntensityd("image", nonzero=task["channels"] > 1, channel_wise=True),
    ]


def _augmentation(task: Task, quick: bool) -> list[Any]:
    """MONAI's nearest counterparts of nnU-Net's augmentation, or of that in quick.json."""
    degrees, scale = (15, (-0.15, 0.15)) if quick else (30, (-0.3, 0.4))
    spatial = [
        T.RandCropByPosNegLabeld(KEYS, "label", task["patch"], fg_indices_key="label_fg", bg_indices_key="label_bg"),
        T.SelectItemsd(KEYS),
        T.RandAffined(
            KEYS,
            task["patch"],
            prob=0.36,
            rotate_range=[math.radians(degrees) * turns for turns in task.get("turns", [1, 1, 1])],
            scale_range=[scale] * 3,
            mode=["bilinear", "nearest"],
            padding_mode="zeros",
            cache_grid=True,
            device=DEVICE,
        ),
    ]
    brightness = T.RandScaleIntensityd("image", 0.25, prob=0.15, channel_wise=True)
    if quick:
        return [*spatial, brightness, T.RandAdjustContrastd("image", 0.15, (0.7, 1.5), retain_stats=True)]
    return [
        *spatial,
        T.RandGaussianNoised("image", 0.1, std=0.1),
        T.RandGaussianSmoothd("image", (0.5, 1), (0.5, 1), (0.5, 1), prob=0.1),
        brightness,
        T.RandScaleIntensityFixedMeand("image", 0.25, preserve_range=True, prob=0.15),
        T.RandSimulateLowResolutiond("image", 0.125, zoom_range=(0.5, 1), device=DEVICE),
        T.RandAdjustContrastd("image", 0.1, (0.7, 1.5), invert_image=True, retain_stats=True),
        T.RandAdjustContrastd("image", 0.3, (0.7, 1.5), retain_stats=True),
        *(T.RandFlipd(KEYS, 0.5, axis) for axis in range(3)),
    ]


def _btcv_augmentation(task: Task) -> list[Any]:
    return [
        *_augmentation(task, quick=True)[:2],
        *(T.RandFlipd(KEYS, 0.2, axis) for axis in range(3)),
        T.RandRotate90d(KEYS, 0.2, spatial_axes=(0, 1 if task["patch"][0] == task["patch"][1] else 2)),
        T.RandScaleIntensityd("image", 0.1, prob=0.1),
        T.RandShiftIntensityd("image", 0.1, prob=0.1),
    ]


def _batches(task: Task, items: list[dict[str, Any]], quick: bool = False, repeats: int = 1) -> Iterator:
    """`repeats` lengthens the epochs of a few cases, since the loader does not read ahead across their ends."""
    cached = [
        *_preprocessing(task, KEYS),
        T.SpatialPadd(KEYS, task["patch"]),
        T.FgBgToIndicesd("label", "_fg", "_bg"),
        T.EnsureTyped(KEYS, device=DEVICE, track_meta=False),
    ]
    augmentation = _augmentation(task, quick) if "filters" in task else _btcv_augmentation(task)
    dataset: Any = CacheDataset(items, [*cached, *augmentation], progress=False, copy_cache=False)
    if repeats > 1:
        dataset = torch.utils.data.ConcatDataset([dataset] * repeats)
    set_track_meta(False)
    return _endless(ThreadDataLoader(dataset, batch_size=task["batch"], shuffle=True, drop_last=True))


def _dynunet(task: Task) -> torch.nn.Module:
    stages = len(task["filters"])
    strides = task.get("strides", [1] + [2] * (stages - 1))
    return DynUNet(
        *(3, task["channels"], task["classes"], task.get("kernels", [3] * stages), strides, strides[1:]),
        filters=task["filters"],
        trans_bias=True,
        deep_supervision=True,
        deep_supr_num=stages - 3,
        deep_supr_output="list",
    )


def _network(task: Task, channels_last: bool) -> torch.nn.Module:
    if "filters" in task:
        network = _dynunet(task)
    else:
        network = SwinUNETR(task["channels"], task["classes"], feature_size=task["feature_size"])
    torch.backends.cudnn.benchmark = True
    layout = torch.channels_last_3d if channels_last else torch.contiguous_format
    return network.to(DEVICE, memory_format=layout)  # type: ignore[call-overload]


def _stepper(network: Any, optimizer: torch.optim.Optimizer, amp: bool = CUDA, swin: bool = False) -> Callable:
    dice_ce = DiceCELoss(include_background=swin, to_onehot_y=True, softmax=True)
    loss_function = dice_ce if swin else DeepSupervisionLoss(dice_ce)
    scaler = torch.amp.GradScaler(DEVICE.type, enabled=amp and torch.float16 == HALF)

    def step(batch: dict[str, Any]) -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast(DEVICE.type, HALF, enabled=amp):
            loss = loss_function(network(batch["image"]), batch["label"])
        scaler.scale(loss).backward()
        if not swin:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(network.parameters(), 12)
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return step


def _sgd(network: torch.nn.Module, rate: float) -> torch.optim.Optimizer:
    fused = CUDA and torch.bfloat16 == HALF  # fused SGD leaves its momentum unset if the scaler skips the first step
    return torch.optim.SGD(
        network.parameters(), rate, momentum=0.99, nesterov=True, weight_decay=3e-5, fused=fused or None
    )


def training(
    task: Task, steps: int, channels_last: bool = False, compiled: bool = False, amp: bool = CUDA, tuned: bool = False
) -> dict[str, Any]:
    if tuned:
        tune_process()
    set_determinism(0)
    torch.backends.cudnn.deterministic = False
    network, batches = _network(task, channels_last), _batches(task, list(_items(task).values()))
    step, ends = _stepper(torch.compile(network) if compiled else network, _sgd(network, 0.01), amp), []
    for _ in range(meters.WARM_UP_STEPS + steps):
        float(step(next(batches)))
        ends.append(time.perf_counter())
    return meters.training_result(ends, task["batch"])


def _on_card(task: Task, channels_last: bool, compiled: bool) -> Callable:
    network, swin = _network(task, channels_last), "filters" not in task
    optimizer = torch.optim.AdamW(network.parameters(), 1e-4, fused=True) if swin else _sgd(network, 0.01)
    amp = CUDA or not swin  # a CPU that emulates bf16 takes a minute for one step of Swin UNETR
    return _stepper(torch.compile(network) if compiled else network, optimizer, amp, swin)


def compile_ahead(task: Task, channels_last: bool) -> float:
    """Fills the compiler's cache on disk."""
    meters.begin_on_card()
    batch = next(_batches(task, list(_items(task).values())[: task["batch"]]))
    return float(_on_card(task, channels_last, compiled=True)(batch))


def best_settings(task: Task) -> Iterator[dict[str, Any]]:
    """Both layouts, eager and compiled. No step waits for its loss. Yields all results so far."""
    steps = 1 if meters.begin_on_card() else 32
    set_determinism(0)
    torch.backends.cudnn.deterministic = False
    batches, results = _batches(task, list(_items(task).values()), repeats=100), {}

    def measure(channels_last: bool, compiled: bool) -> dict[str, float]:
        step, batch, rates = _on_card(task, channels_last, compiled), next(batches), {}
        for _ in range(meters.WARM_UP_STEPS):
            step(batch)
        for prefix, source in (("", islice(batches, steps)), ("without_loader_", [batch] * math.ceil(steps / 4))):
            began = meters.settled_time()
            done = len([step(one) for one in source])
            rates[f"{prefix}patches_per_second"] = done * task["batch"] / (meters.settled_time() - began)
        return rates

    for compiled in (False, True):
        for name, channels_last in (("MONAI, channels-last", True), ("MONAI", False)):
            results[name + ", compiled" * compiled] = measure(channels_last, compiled)
            yield results


def _predict(network: torch.nn.Module, image: torch.Tensor, task: Task) -> torch.Tensor:
    with torch.inference_mode(), torch.autocast(DEVICE.type, enabled=CUDA):
        batch = 4 if CUDA else 1
        logits = sliding_window_inference(image.to(DEVICE), task["patch"], batch, network, 0.5, "gaussian")
    return logits[0].max(0, keepdim=True).indices.to("cpu", torch.uint8)  # type: ignore[index, union-attr]


def inference(task: Task, images: str, scratch: str, channels_last: bool = False, tuned: bool = False) -> float:
    if tuned:
        tune_process()
    network = _network(task, channels_last).eval()
    firsts = sorted(Path(images).glob("*_0000.nii.gz"))
    items = [{"image": sorted(map(str, Path(images).glob(first.name.replace("_0000", "_????"))))} for first in firsts]
    preprocessing = T.Compose(_preprocessing(task, ["image"]))
    postprocessing = T.Compose(
        [
            T.Invertd("pred", preprocessing.transforms[1], "image"),
            T.SaveImaged("pred", output_dir=f"{scratch}/monai", output_dtype="uint8", resample=False, print_log=False),
        ]
    )
    began = time.perf_counter()
    for batch in ThreadDataLoader(Dataset(items, preprocessing)):
        (case,) = decollate_batch(batch)
        case["image"].applied_operations.pop()  # the normalisation, which must not be undone on a mask
        postprocessing({**case, "pred": MetaTensor(_predict(network, batch["image"].as_tensor(), task))})
    return time.perf_counter() - began


def dice_curve(
    task: Task, validation: list[str], started: float, budget: float, points: int, adamw: Any, amp: bool = CUDA
) -> list:
    """Our quick recipe, with `adamw` as that optimiser's arguments."""
    set_determinism(0)
    items, network = _items(task), _network(task, channels_last=amp and not CUDA)
    batches = _batches(task, [item for name, item in items.items() if name not in validation], quick=True)
    optimizer = torch.optim.AdamW(network.parameters(), **adamw)
    step, rate = _stepper(network, optimizer, amp), optimizer.defaults["lr"]
    kept: list[Any] = []
    for share in meters.timed_schedule(started, budget, points, lambda: copy.deepcopy(network.state_dict()), kept):
        optimizer.param_groups[0]["lr"] = rate * share
        step(next(batches))
    set_track_meta(True)  # without it, Spacingd takes every voxel for a millimetre wide
    cases = [T.Compose(_preprocessing(task, KEYS))(items[name]) for name in validation]
    curve = []
    for seconds, steps, weights in kept:
        network.eval().load_state_dict(weights)
        pairs = ((_predict(network, case["image"][None], task).numpy(), case["label"].numpy()) for case in cases)
        curve.append({"seconds": seconds, "steps": steps, "dice": meters.mean_dice(pairs, task["classes"])})
    return curve

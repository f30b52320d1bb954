"""Stock MONAI, written as its tutorials do, with the settings of its guide to fast training.

`tuned` lends it our allocator settings, to show their share of a gain.
"""

import copy
import ctypes
import gc
import math
import time
from collections.abc import Callable, Iterator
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
from monai.networks.nets import DynUNet
from monai.utils import set_determinism

from benchmarks.sides import meters
from rankwise.runtime.allocator import tune_process

Task = dict[str, Any]
KEYS = ["image", "label"]
CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if CUDA else "cpu")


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
    """All tasks have one spacing and one orientation, so MONAI is spared both steps."""
    return [
        T.LoadImaged(keys, ensure_channel_first=True),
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
            rotate_range=[math.radians(degrees)] * 3,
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


def _batches(task: Task, items: list[dict[str, Any]], quick: bool = False) -> Iterator:
    cached = [
        *_preprocessing(task, KEYS),
        T.SpatialPadd(KEYS, task["patch"]),
        T.FgBgToIndicesd("label", "_fg", "_bg"),
        T.EnsureTyped(KEYS, device=DEVICE, track_meta=False),
    ]
    dataset = CacheDataset(items, [*cached, *_augmentation(task, quick)], progress=False, copy_cache=False)
    set_track_meta(False)
    return _endless(ThreadDataLoader(dataset, batch_size=task["batch"], shuffle=True, drop_last=True))


def _network(task: Task, channels_last: bool) -> torch.nn.Module:
    stages = len(task["filters"])
    network = DynUNet(
        *(3, task["channels"], task["classes"], [3] * stages, [1] + [2] * (stages - 1), [2] * (stages - 1)),
        filters=task["filters"],
        trans_bias=True,
        deep_supervision=True,
        deep_supr_num=stages - 3,
        deep_supr_output="list",
    )
    torch.backends.cudnn.benchmark = True
    layout = torch.channels_last_3d if channels_last else torch.contiguous_format
    return network.to(DEVICE, memory_format=layout)  # type: ignore[call-overload]


def _stepper(network: Any, optimizer: torch.optim.Optimizer, amp: bool = CUDA) -> Callable[[dict[str, Any]], float]:
    loss_function = DeepSupervisionLoss(DiceCELoss(include_background=False, to_onehot_y=True, softmax=True))
    scaler = torch.amp.GradScaler(DEVICE.type, enabled=CUDA)

    def step(batch: dict[str, Any]) -> float:
        optimizer.zero_grad()
        with torch.autocast(DEVICE.type, enabled=amp):
            loss = loss_function(network(batch["image"]), batch["label"])
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(network.parameters(), 12)
        scaler.step(optimizer)
        scaler.update()
        return float(loss.detach())

    return step


def _sgd(network: torch.nn.Module, rate: float) -> torch.optim.Optimizer:
    return torch.optim.SGD(network.parameters(), rate, momentum=0.99, nesterov=True, weight_decay=3e-5)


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
        step(next(batches))
        ends.append(time.perf_counter())
    return meters.training_result(ends, task["batch"])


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


def dice_curve(task: Task, validation: list[str], started: float, budget: float, points: int, adamw: Any) -> list:
    """With `adamw`, that optimiser's arguments, our quick recipe. Without, that of MONAI's `dynunet_pipeline`."""
    set_determinism(0)
    items, network = _items(task), _network(task, channels_last=False)
    batches = _batches(task, [item for name, item in items.items() if name not in validation], quick=bool(adamw))
    optimizer = torch.optim.AdamW(network.parameters(), **adamw) if adamw else _sgd(network, 0.1)
    step, rate = _stepper(network, optimizer), optimizer.defaults["lr"]
    kept: list[Any] = []
    for share in meters.timed_schedule(started, budget, points, lambda: copy.deepcopy(network.state_dict()), kept):
        optimizer.param_groups[0]["lr"] = rate * share
        step(next(batches))
    cases = [T.Compose(_preprocessing(task, KEYS))(items[name]) for name in validation]
    curve = []
    for seconds, steps, weights in kept:
        network.eval().load_state_dict(weights)
        pairs = ((_predict(network, case["image"][None], task).numpy(), case["label"].numpy()) for case in cases)
        curve.append({"seconds": seconds, "steps": steps, "dice": meters.mean_dice(pairs, task["classes"])})
    return curve

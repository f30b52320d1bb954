"""nnU-Net's own planner, loader, training step and predictor. This module runs in nnU-Net's environment."""

import json
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.sides import meters

Task = dict[str, Any]
CONFIGURATION = "3d_fullres"
CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if CUDA else "cpu")


def _use_folders(task: Task, preprocessed: str, results: str) -> None:
    os.environ.update(
        nnUNet_raw=str(Path(task["raw"]).parent), nnUNet_preprocessed=preprocessed, nnUNet_results=results
    )


def preprocess(task: Task, preprocessed: str) -> None:
    """What `nnUNetv2_plan_and_preprocess -c 3d_fullres` does, with a process for each core."""
    _use_folders(task, preprocessed, preprocessed)
    from nnunetv2.experiment_planning import plan_and_preprocess_api as api

    number, processes = int(Path(task["raw"]).name[7:10]), min(len(os.sched_getaffinity(0)), 4)
    api.extract_fingerprint_dataset(number, num_processes=processes, verbose=False)
    api.plan_experiment_dataset(number)
    api.preprocess_dataset(number, configurations=[CONFIGURATION], num_processes=[processes])


def _trainer(task: Task, preprocessed: str, scratch: str) -> Any:
    _use_folders(task, preprocessed, f"{scratch}/nnunet")
    if CUDA:
        torch.set_num_threads(1)  # as nnUNetv2_train does
        torch.backends.cudnn.benchmark = True
    else:
        os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112  (workers would only compete for the network's cores)
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    folder = Path(preprocessed, Path(task["raw"]).name)
    plans, description = (json.loads((folder / name).read_text()) for name in ("nnUNetPlans.json", "dataset.json"))
    stages, configuration = len(task["filters"]), plans["configurations"][CONFIGURATION]
    configuration.update(patch_size=task["patch"][::-1], batch_size=task["batch"])
    configuration["architecture"]["arch_kwargs"].update(
        n_stages=stages,
        features_per_stage=task["filters"],
        kernel_sizes=[[3] * 3] * stages,
        strides=[[1] * 3] + [[2] * 3] * (stages - 1),
        n_conv_per_stage=[2] * stages,
        n_conv_per_stage_decoder=[2] * (stages - 1),
    )
    np.random.seed(0)
    torch.manual_seed(0)
    trainer = nnUNetTrainer({**plans, "continue_training": False}, CONFIGURATION, "all", description, DEVICE)
    trainer.initialize()
    return trainer


def augmentation(task: Task, preprocessed: str, scratch: str, seconds: float) -> dict[str, float]:
    os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112
    batches, _ = _trainer(task, preprocessed, scratch).get_dataloaders()
    return {"patches_per_second": meters.patches_per_second(lambda: next(batches), task["batch"], seconds)}


def training(task: Task, preprocessed: str, scratch: str, steps: int, amp: bool = False) -> dict[str, Any]:
    trainer, ends = _trainer(task, preprocessed, scratch), []
    loaders = trainer.get_dataloaders()
    trainer.loss.register_forward_hook(lambda _loss, _inputs, value: value.float())  # NumPy has no bf16
    for _ in range(meters.WARM_UP_STEPS + steps):
        batch = next(loaders[0])
        with torch.autocast("cpu", enabled=amp and not CUDA):
            trainer.train_step(batch)
        ends.append(time.perf_counter())
    _stop_workers(loaders)
    return meters.training_result(ends, task["batch"])


def _stop_workers(loaders: Any) -> None:
    for loader in loaders:
        if hasattr(loader, "_finish"):
            loader._finish()


def _predictor(trainer: Any, weights: dict[str, torch.Tensor]) -> Any:
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    trainer.set_deep_supervision_enabled(False)
    predictor = nnUNetPredictor(0.5, use_mirroring=False, device=DEVICE, allow_tqdm=False)
    plans = trainer.plans_manager, trainer.configuration_manager
    predictor.manual_initialization(_bare(trainer), *plans, [weights], trainer.dataset_json, "nnUNetTrainer", None)
    return predictor


def _bare(trainer: Any) -> torch.nn.Module:
    return getattr(trainer.network, "_orig_mod", trainer.network)  # type: ignore[no-any-return]


def inference(task: Task, preprocessed: str, images: str, scratch: str) -> float:
    trainer = _trainer(task, preprocessed, scratch)
    predictor = _predictor(trainer, _bare(trainer).state_dict())
    Path(scratch, "predicted").mkdir()
    began = time.perf_counter()
    # On one core, starting the worker processes would take longer than they save.
    (predictor.predict_from_files if CUDA else predictor.predict_from_files_sequential)(images, f"{scratch}/predicted")
    return time.perf_counter() - began


def save_untrained(task: Task, preprocessed: str, scratch: str) -> None:
    """Leave what a finished training would in `scratch`/nnunet."""
    trainer = _trainer(task, preprocessed, scratch)
    for name, content in {"plans.json": trainer.plans_manager.plans, "dataset.json": trainer.dataset_json}.items():
        Path(trainer.output_folder_base, name).write_text(json.dumps(content))
    trainer.save_checkpoint(f"{trainer.output_folder}/checkpoint_final.pth")

"""Training small models with nnU-Net itself, and predicting with them. This module runs in nnU-Net's environment."""

import copy
import json
import multiprocessing
import os
import sys
from pathlib import Path

import numpy as np
import torch

DEVICE = torch.device("cpu")
FORK = multiprocessing.get_context("fork")
multiprocessing.get_context = lambda _=None: FORK  # a spawned worker would spend its time importing torch


def train(raw, results, configurations, folds=(0,), steps=150, residual=False, mirror_axes=None):
    """`configurations` has each one's spacing, patch, features, strides and kernels, and other changes."""
    raw, work = Path(raw), Path(results).with_name("preprocessed")
    os.environ.update(nnUNet_raw=str(raw.parent), nnUNet_preprocessed=str(work), nnUNet_results=str(results))
    os.environ.update(nnUNet_n_proc_DA="1", nnUNet_compile="false")
    from nnunetv2.experiment_planning import plan_and_preprocess_api as api
    from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
    from nnunetv2.experiment_planning.experiment_planners.residual_unets import residual_encoder_unet_planners
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    number = int(raw.name[7:10])
    ExperimentPlanner.static_estimate_VRAM_usage = staticmethod(lambda *_: 1e8)  # its networks are replaced anyway
    api.extract_fingerprint_dataset(number, num_processes=1, verbose=False)
    planner = residual_encoder_unet_planners.nnUNetPlannerResEncM if residual else ExperimentPlanner
    planned = api.plan_experiment_dataset(number, planner)[0]
    for name, changes in configurations.items():
        if name not in planned["configurations"]:  # small cases get no cascade
            own = {"data_identifier": f"nnUNetPlans_{name}"}
            planned["configurations"][name] = copy.deepcopy(planned["configurations"]["3d_fullres"]) | own
        _shrink(planned["configurations"][name], residual, **changes)
    (work / raw.name / f"{planned['plans_name']}.json").write_text(json.dumps(planned))
    api.preprocess_dataset(number, planned["plans_name"], list(configurations), [1])
    os.environ.update(nnUNet_n_proc_DA="0")  # the planner cannot take that
    description = json.loads((raw / "dataset.json").read_text())
    for name in configurations:
        for fold in folds:
            trainer = nnUNetTrainer({**planned, "continue_training": False}, name, fold, description, DEVICE)
            _run(trainer, steps)
            if trainer.configuration_manager.next_stage_names:  # it leaves its masks for that stage
                trainer.do_split = lambda own=trainer: (
                    [own.dataset_class.get_identifiers(own.preprocessed_dataset_folder)] * 2
                )
                trainer.perform_actual_validation()
            if mirror_axes:
                trainer.inference_allowed_mirroring_axes = tuple(mirror_axes)
                trainer.save_checkpoint(f"{trainer.output_folder}/checkpoint_final.pth")


def _shrink(configuration, residual, features, strides, kernels, **changes):
    configuration.update({"batch_size": 2, **changes})
    stages = len(features)
    depth = {"n_blocks_per_stage": [1, 2, 1, 1][:stages]} if residual else {"n_conv_per_stage": [2] * stages}
    configuration["architecture"]["arch_kwargs"].update(
        n_stages=stages,
        features_per_stage=features,
        strides=strides,
        kernel_sizes=kernels,
        n_conv_per_stage_decoder=[1 if residual else 2] * (stages - 1),
        **depth,
    )


def _run(trainer, steps):
    """One epoch with Adam, which finds the foreground sooner than nnU-Net's SGD."""
    np.random.seed(trainer.fold)
    torch.manual_seed(trainer.fold)
    trainer.num_epochs, trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = 1, steps, 2
    trainer.initial_lr, trainer.oversample_foreground_percent = 1e-2, 0.75
    trainer.initialize()
    trainer.optimizer = torch.optim.Adam(trainer.network.parameters(), trainer.initial_lr)
    trainer.plot_network_architecture = lambda: None
    trainer.run_training()


def predict(model, images, output, folds, mirror):
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    predictor = nnUNetPredictor(use_mirroring=mirror, device=DEVICE, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(model, folds)
    os.makedirs(output, exist_ok=True)
    masks = None
    if previous := predictor.configuration_manager.previous_stage_name:
        predict(f"{model.rpartition('__')[0]}__{previous}", images, masks := f"{output}/first_stage", folds, mirror)
    predictor.predict_from_files_sequential(images, output, folder_with_segs_from_prev_stage=masks)


if __name__ == "__main__":
    for function, arguments in json.loads(Path(sys.argv[1]).read_text()):
        globals()[function](**arguments)

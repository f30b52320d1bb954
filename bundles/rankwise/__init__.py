"""Components for MONAI bundles that behave the same on any number of ranks."""

import importlib
from typing import Any

__version__ = "0.1.0"

# The public names by module, which is imported when one of them is first used. `__init__.pyi` has them for editors.
_NAMES = {
    "errors": "UserError",
    "core.ranks.job": "Job",
    "core.ranks.whoami": "own_device whoami",
    "core.cache.datasets": "SharedCacheDataset",
    "core.cache.partitioned": "PartitionedCacheDataset cache_dataset",
    "core.engine.evaluator": "Evaluator",
    "core.engine.events": "TrainingEvents",
    "core.engine.objective": "GlobalBatchLoss",
    "core.engine.stock": "ByRank",
    "core.engine.trainer": "Trainer",
    "core.handlers.checkpointer": "Checkpointer Recipe",
    "core.handlers.diagnosis": "Diagnosis",
    "core.handlers.metrics_writer": "MetricsWriter",
    "core.handlers.profiler": "Profiler",
    "core.handlers.progress": "ProgressLogger",
    "core.handlers.stopper": "Stopper",
    "segmentation.networks.cascade": "Cascade",
    "segmentation.networks.strided": "StridedDynUNet",
    "segmentation.networks.swin": "SwinUNETR",
    "segmentation.networks.unet": "NnUNet",
    "segmentation.plan.build": "build_network",
    "segmentation.plan.nnunet": "NnUNetRules",
    "segmentation.plan.plan": "Plan",
    "segmentation.plan.planner": "Planner Rules",
    "segmentation.plan.swin": "SwinRules",
    "segmentation.predict.postprocessing": "Postprocessing",
    "segmentation.predict.predictor": "Predictor",
    "segmentation.predict.preprocessing": "PlannedStep Preprocessing",
    "segmentation.predict.windows": "SlidingWindow",
    "segmentation.report.handlers.cases": "PredictionWriter Scorer",
    "segmentation.report.handlers.report": "Reporter",
    "segmentation.report.handlers.tracking": "Tracker",
    "segmentation.sampling.cases": "CaseLoader",
    "segmentation.sampling.loaders": "PatchLoader",
    "segmentation.sampling.samples": "Stages",
    "segmentation.training.average": "WeightAverage",
    "segmentation.training.evaluator": "MaskEvaluator",
    "segmentation.training.gradient": "patch_gradient",
    "segmentation.training.losses": "DiceCELoss",
    "segmentation.training.muon": "Muon",
    "segmentation.training.schedule": "Schedule",
    "segmentation.training.self_training": "SelfTraining",
    "segmentation.training.trained": "CheckpointLoader",
    "segmentation.training.validator": "Validator",
    "segmentation.training.weights": "ModelSaver PretrainedLoader",
    "segmentation.transforms.intensity": "KeepZerosd LabelsToRegionsd NormalizePatchd RandBlobd RandBlurd "
    "RandBrightnessd RandContrastd RandGammad RandLowResolutiond RandNoised RandScaled RandShiftd",
    "segmentation.transforms.nnunet": "CoarseCopyd NnUNetResampled",
    "segmentation.transforms.patch": "RandPatchd RandQuarterTurnd",
    "segmentation.transforms.preprocess": "Compactd CropToNonzerod LoadCased Normalized Resampled",
    "segmentation.transforms.restore": "KeepLargestComponentd Restored",
    "extras.kernels.handler": "CpuKernels",
    "extras.pretraining.autoencoder": "AutoencoderPlanner as_autoencoder",
    "extras.pretraining.evaluator": "LossEvaluator",
    "extras.pretraining.masked": "HiddenVoxelLoss RandHideBlocksd",
    "extras.pretraining.network": "PretrainingLoss SwinPretrainer",
    "extras.pretraining.views": "RandViewsd",
    "bundle.adopted": "AdoptedRecipe open_adopted",
    "bundle.components": "BundleJob Data",
    "bundle.options": "read_options",
    "bundle.record": "RunRecord",
    "bundle.root": "bundle_root open_bundle",
    "bundle.settings": "RunSettings",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'rankwise' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rankwise.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

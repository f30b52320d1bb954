"""Components for MONAI bundles that behave the same on any number of ranks."""

import importlib
from typing import Any

__version__ = "0.1.0"

# The public names by module, which is imported when one of them is first used. `__init__.pyi` has them for editors.
_NAMES = {
    "bundle.components": "Data Job",
    "bundle.options": "read_options",
    "bundle.root": "bundle_root open_bundle",
    "core.cache.datasets": "PartitionedCacheDataset SharedCacheDataset cache_dataset",
    "core.engine.objective": "GlobalBatchLoss",
    "core.engine.stock": "ByRank",
    "core.engine.trainer": "Trainer",
    "core.handlers.checkpointer": "Checkpointer",
    "core.handlers.diagnosis": "Diagnosis Profiler",
    "core.handlers.progress": "MetricsWriter ProgressLogger",
    "core.ranks.whoami": "whoami",
    "errors": "UserError",
    "extras.pretraining.autoencoder": "AutoencoderPlanner as_autoencoder",
    "extras.pretraining.evaluator": "LossEvaluator",
    "extras.pretraining.masked": "HiddenVoxelLoss RandHideBlocksd",
    "extras.pretraining.network": "PretrainingLoss SwinPretrainer",
    "extras.pretraining.views": "RandViewsd",
    "segmentation.networks.swin": "SwinUNETR",
    "segmentation.networks.unet": "NnUNet",
    "segmentation.plan.build": "build_network",
    "segmentation.plan.nnunet": "NnUNetRules",
    "segmentation.plan.plan": "Plan",
    "segmentation.plan.planner": "Planner Rules",
    "segmentation.plan.swin": "SwinRules",
    "segmentation.predict.postprocessing": "Postprocessing",
    "segmentation.predict.predictor": "Predictor",
    "segmentation.predict.preprocessing": "Preprocessing",
    "segmentation.predict.windows": "SlidingWindow",
    "segmentation.report.handlers.cases": "PredictionWriter Scorer",
    "segmentation.report.handlers.report": "Reporter",
    "segmentation.report.handlers.tracking": "Tracker",
    "segmentation.sampling.cases": "CaseLoader",
    "segmentation.sampling.loaders": "PatchLoader",
    "segmentation.sampling.samples": "Stages",
    "segmentation.training.evaluator": "Evaluator",
    "segmentation.training.losses": "DiceCELoss",
    "segmentation.training.muon": "Muon",
    "segmentation.training.schedule": "Schedule Stopper Validator",
    "segmentation.training.trained": "CheckpointLoader",
    "segmentation.training.weights": "ModelSaver PretrainedLoader",
    "segmentation.transforms.intensity": "KeepZerosd LabelsToRegionsd NormalizePatchd RandBlurd RandBrightnessd "
    "RandContrastd RandGammad RandLowResolutiond RandNoised RandScaled RandShiftd",
    "segmentation.transforms.nnunet": "NnUNetResampled",
    "segmentation.transforms.patch": "RandPatchd RandQuarterTurnd",
    "segmentation.transforms.preprocess": "Compactd CropToNonzerod LoadCased Normalized Resampled",
    "segmentation.transforms.restore": "KeepLargestComponentd Restored",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'rankwise' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rankwise.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

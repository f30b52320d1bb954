"""Components for MONAI bundles that behave the same on any number of ranks."""

import importlib
from typing import Any

__version__ = "0.1.0"

# Names are imported on first use, so that `import rankwise` costs nothing.
_EXPORTS = {
    "errors": "UserError",
    "bundle.options": "read_options",
    "bundle.root": "bundle_root open_bundle",
    "bundle.components": "Job Data",
    "runtime.whoami": "whoami",
    "plan.plan": "Plan",
    "plan.planner": "Planner",
    "plan.nnunet": "NnUNetRules",
    "plan.swin": "SwinRules",
    "cache.datasets": "SharedCacheDataset PartitionedCacheDataset cache_dataset",
    "transforms.preprocess": "LoadCased CropToNonzerod Normalized Resampled Compactd",
    "transforms.patch": "RandPatchd RandQuarterTurnd",
    "transforms.intensity": "RandNoised RandBlurd RandBrightnessd RandContrastd RandLowResolutiond RandGammad "
    "RandScaled RandShiftd NormalizePatchd KeepZerosd LabelsToRegionsd",
    "transforms.views": "RandViewsd",
    "transforms.restore": "Restored KeepLargestComponentd",
    "model.preprocessing": "Preprocessing",
    "sampling.samples": "Stages",
    "sampling.loaders": "PatchLoader",
    "sampling.cases": "CaseLoader",
    "plan.build": "build_network",
    "networks.swin": "SwinUNETR",
    "networks.pretraining": "SwinPretrainer PretrainingLoss",
    "engine.losses": "DiceCELoss",
    "engine.objective": "GlobalBatchLoss",
    "model.windows": "SlidingWindow",
    "model.postprocessing": "Postprocessing",
    "model.predictor": "Predictor",
    "engine.trainer": "Trainer",
    "engine.evaluator": "Evaluator LossEvaluator",
    "handlers.weights": "PretrainedLoader ModelSaver",
    "handlers.trained": "CheckpointLoader",
    "handlers.resume": "Checkpointer",
    "handlers.schedule": "Schedule Validator Stopper",
    "handlers.progress": "MetricsWriter ProgressLogger",
    "handlers.diagnosis": "Diagnosis Profiler",
    "handlers.report": "Reporter",
    "handlers.tracking": "Tracker",
    "engine.stock": "ByRank",
    "handlers.cases": "Scorer PredictionWriter",
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'rankwise' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rankwise.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

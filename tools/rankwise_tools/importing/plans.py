"""nnU-Net's `plans.json` and `dataset.json` as a plan of ours. Names are only looked up.

An import predicts as `nnUNetv2_predict` would. TotalSegmentator 2.18 does more with its models: it turns the scan to
RAS, resamples it itself and the labels by nearest neighbour, steps windows by 0.8 of a patch (`--overlap 0.2`), merges
five models into `total`, and may crop with a coarse model.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from rankwise.errors import UserError
from rankwise.reading import read_json
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.plan import chain
from rankwise.segmentation.plan.plan import Plan
from rankwise.segmentation.plan.topology import ANISOTROPY
from rankwise_tools.importing import networks

BUNDLE = "dynunet_ddp"
# Whether each turns an image to RAS.
READERS = {"SimpleITKIO": False, "NibabelIO": False, "SimpleITKIOWithReorient": True, "NibabelIOWithReorient": True}
SCHEMES = {
    "ZScoreNormalization": "zscore",
    "CTNormalization": "ct",
    "NoNormalization": "none",
    "RescaleTo01Normalization": "rescale",
    "RGBTo01Normalization": "rgb",
}
CT_STATISTICS = {"low": "percentile_00_5", "high": "percentile_99_5", "mean": "mean", "std": "std"}
SCIPY, TORCH, NO_RESAMPLING = "resample_data_or_seg_to_shape", "resample_torch_fornnunet", "no_resampling_hack"
# Each function's arguments with the values that we can follow, its default first.
SHARED_ARGUMENTS: dict[str, list[Any]] = {"is_seg": [False], "separate_z_anisotropy_threshold": [ANISOTROPY]}
RESAMPLERS: dict[str, dict[str, list[Any]]] = {
    SCIPY: {**SHARED_ARGUMENTS, "force_separate_z": [False, True, None], "order": [3, 1], "order_z": [0]},
    TORCH: {
        **SHARED_ARGUMENTS,
        "force_separate_z": [None, False, True],
        "mode": ["linear"],
        "aniso_axis_mode": ["nearest-exact"],
    },
    NO_RESAMPLING: {},
}
WITHOUT_EFFECT = ("num_threads", "device", "memefficient_seg_resampling")
DATASET_KEYS = ("name", "licence", "license", "citation", "reference", "references")


@contextmanager
def reading(path: Path) -> Iterator[Any]:
    """The file's content. Whatever is then missed in it, or of another kind than expected, is the file's fault."""
    content, remedy = read_json(path), "Use the file that nnU-Net wrote."
    try:
        yield content
    except UserError:
        raise
    except KeyError as error:
        raise UserError(f"{path} lacks the entry {error}. {remedy}") from None
    except (AttributeError, IndexError, OverflowError, RuntimeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(f"{path} is not as nnU-Net writes it: {str(error).rstrip('.')}. {remedy}") from None


def _known(kind: str, name: Any, known: Mapping[str, Any]) -> Any:
    if name not in known:
        raise UserError(f"The model's {kind} {name} is unknown, so it cannot be imported. Known: {', '.join(known)}.")
    return known[name]


def _configuration(plans: Mapping[str, Any], name: str) -> dict[str, Any]:
    every, merged, seen = plans["configurations"], dict[str, Any](), list[str]()
    while name is not None:
        if name not in every:
            raise UserError(f"The weights need the configuration {name}, but the plan has only {', '.join(every)}.")
        if name in seen:
            raise ValueError(f"the configuration {name} inherits from itself")
        seen.append(name)
        merged, name = every[name] | merged, every[name].get("inherits_from")
    _known("preprocessor", merged.get("preprocessor_name", "DefaultPreprocessor"), {"DefaultPreprocessor": None})
    return merged


def _normalization(plans: Mapping[str, Any], configuration: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for index, name in enumerate(configuration["normalization_schemes"]):
        scheme = _known("normalisation", name, SCHEMES)
        if scheme == "ct":
            old, new = (f"foreground_intensity_properties_{end}" for end in ("by_modality", "per_channel"))
            found = plans[old if old in plans and new not in plans else new][str(index)]
            rule = {ours: float(found[theirs]) for ours, theirs in CT_STATISTICS.items()}
            yield {"scheme": scheme, **rule, "std": max(rule["std"], 1e-8)}
        else:
            is_masked = scheme == "zscore" and configuration["use_mask_for_norm"][index]
            yield {"scheme": "masked_zscore" if is_masked else scheme}


def _resampler(configuration: Mapping[str, Any], what: str) -> tuple[str, dict[str, Any]]:
    name = configuration[f"resampling_fn_{what}"]
    possible = _known("resampling function", name, RESAMPLERS)
    arguments = {key: values[0] for key, values in possible.items()} | configuration[f"resampling_fn_{what}_kwargs"]
    if name == SCIPY and what == "probabilities":
        possible = {**possible, "order": [1]}
    for key, value in arguments.items():
        if key not in WITHOUT_EFFECT and value not in possible.get(key, ()):
            raise UserError(f"The resampling function {name} with {key} {value} for {what} cannot be imported.")
    return name, arguments


def _resampling(configuration: Mapping[str, Any]) -> tuple[str | None, dict[str, Any]]:
    """The interpolation, or None if there is no resampling, and its step of the chain."""
    (name, there), (other, back) = (_resampler(configuration, what) for what in ("data", "probabilities"))
    _known("resampling function", configuration.get("resampling_fn_seg", name), RESAMPLERS)
    if name != other:
        raise UserError(f"A model that resamples images with {name} but logits with {other} cannot be imported.")
    step = {
        "_target_": "rankwise.NnUNetResampled",
        "spacing": {"_plan_": "spacing"},
        "interpolation": {"_plan_": "interpolation"},
        "library": "torch" if name == TORCH else "scipy",
        "separate": [side.get("force_separate_z") for side in (there, back)],
    }
    return None if name == NO_RESAMPLING else "cubic" if there.get("order") == 3 else "linear", step


def _dataset(path: Path) -> tuple[list[str], Labels, dict[str, Any]]:
    """The channels, the labels, and what the file says about the data."""
    with reading(path) as dataset:
        named = dataset["modality" if "channel_names" not in dataset and "modality" in dataset else "channel_names"]
        channels = [str(named[key]) for key in sorted(named, key=int)]
        if not dataset["labels"]:
            raise ValueError("it has no labels")
        labels = Labels.of_dataset(dataset, ())
        if not labels.paint and labels.values != list(range(len(labels.values))):
            raise ValueError(f"the label values {labels.values} leave a gap, so they are not the network's outputs")
        about = {key: value for key, value in dataset.items() if key.strip().lower() in DATASET_KEYS}
        return channels, labels, {"cases": dataset.get("numTraining"), "dataset": about}


def read_plan(model: Path, name: str, mirror_axes: Any) -> tuple[Plan, networks.Axes, str | None]:
    """The plan of the configuration `name`, and the stage before it, if it is part of a cascade.

    The plan's orientation is RAS, or `unknown` where the reader turns nothing.
    """
    channels, labels, about = _dataset(model / "dataset.json")
    with reading(model / "plans.json") as plans:
        configuration, reader = _configuration(plans, name), plans["image_reader_writer"]
        turns = _known("reader", reader, READERS)
        axes = networks.Axes(plans["transpose_forward"], len(configuration["patch_size"]))
        if sorted(axes.transpose) != [0, 1, 2] or axes.dimensions not in (2, 3):
            raise ValueError("transpose_forward needs three axes, and patch_size two or three")
        if not {*(mirror_axes or ())} <= {*range(axes.dimensions)}:
            raise UserError(f"The plan does not fit the weights, which mirror the axes {mirror_axes}: it has fewer.")
        normalization = list(_normalization(plans, configuration))
        if len(normalization) != len(channels):
            raise UserError(f"The plan normalises {len(normalization)} channels, but dataset.json names {channels}.")
        interpolation, resampled = _resampling(configuration)
        load, normalize, _, compact = chain.stock(BUNDLE) or []
        spacing, patch = [float(side) for side in configuration["spacing"]], configuration["patch_size"]
        median = plans.get("original_median_spacing_after_transp")
        previous = configuration.get("previous_stage")
        inputs = len(channels) + (len(labels.values) - 1 if previous else 0)
        is_flat = axes.dimensions == 2 or max(patch) / patch[0] > ANISOTROPY
        plan = Plan(
            bundle=BUNDLE,
            channels=channels,
            labels=labels,
            orientation="RAS" if turns else "unknown",
            spacing=axes.turned(spacing, None) if interpolation else None,
            interpolation=interpolation or "cubic",
            normalization=normalization,
            patch_size=axes.turned(patch),
            global_batch_size=configuration.get("batch_size", 2),
            network=networks.describe(configuration, axes, inputs, labels.outputs),
            batch_dice=bool(configuration.get("batch_dice")),
            mirror_axes=sorted({axes.ours(axis) for axis in mirror_axes or ()}),
            thick_axis=2 - axes.transpose[0] if is_flat else None,
            data={"cases": about["cases"], "median_spacing": median and [round(median[a], 4) for a in axes.order]},
            chain=[load, normalize, resampled, {**compact, "halve": False}],
            # nibabel, unlike ITK, takes a header's numbers without their unit.
            unitless_spacing=max(median or spacing) if reader.startswith("Nibabel") else None,
            unitless_nrrd_spacing=max(median or spacing),  # and ITK does so with a NRRD file's
            window_placement="nnunet",
            imported={"tool": "nnU-Net", "configuration": name, "reader_turns": turns, "dataset": about["dataset"]},
        )
        networks.skeleton(plan.network).check_patch_size(plan.patch_size)
    return plan, axes, previous


def cascade(coarse: Plan, fine: Plan) -> Plan:
    """Both stages get the same normalised image.

    Under a masked z-score, nnU-Net's second stage also counts as body what the first has found outside of it, where
    all channels are 0. Masks can then differ.
    """
    for name in ("channels", "labels", "orientation", "normalization", "mirror_axes"):
        if getattr(coarse, name) != getattr(fine, name):
            raise UserError(f"The cascade's stages differ in their {name}, so they cannot be imported as one model.")
    assert coarse.chain and fine.chain
    resampled = coarse.chain[2] | {"spacing": coarse.spacing, "interpolation": coarse.interpolation}
    stages = {"coarse": coarse.network, "fine": fine.network, "coarse_patch_size": coarse.patch_size}
    steps = [*fine.chain[:2], {"_target_": "rankwise.CoarseCopyd", "transform": resampled}, *fine.chain[2:]]
    return replace(fine, network={"_target_": "rankwise.Cascade", **stages}, chain=steps)

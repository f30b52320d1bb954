"""`rankwise preview`: one page of what the network would be trained on."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from rankwise import owned
from rankwise.core.ranks.spread import Progress
from rankwise.errors import UserError
from rankwise.segmentation.plan.plan import Plan
from rankwise.segmentation.report import page, slices
from rankwise.segmentation.report.page import Html, tag
from rankwise_tools.arguments import count
from rankwise_tools.data import patches as training
from rankwise_tools.data.rehearsal import rehearse
from rankwise_tools.terminal import typed

FILE = "preview.html"
HOW_TO_READ = (
    "Letters mark the patient's right, left, anterior, posterior and superior, as the file's header gives them. Before "
    "augmentation, a left organ must lie towards L. After it they mark the same axes of the patch, since the network "
    "is not told of a mirroring or a turn.",
    "Each plane is cut where it has the most label. A channel has one grey scale in both rows, and under it the range "
    "of the patch's values. Tissue that is all black or all white there is lost to the network.",
)


def preview(
    bundle: Any,
    dataset_dir: Any = None,
    quick: Any = False,
    overlay: Any = None,
    patches: Any = 9,
    output: Any = None,
    output_dir: Any = None,
    **overrides: Any,
) -> Path:
    """Draw training's first patches with their labels, before and after augmentation.

    Args:
        bundle: a bundle's name or folder.
        dataset_dir: the dataset's folder.
        quick: add the bundle's quick.json.
        overlay: a config file of your own, to add last.
        patches: how many to show.
        output: the file to write; left out, preview.html.
        output_dir: the folder of that file; left out, the present one.
    """
    if output is True or output_dir is True:
        raise UserError("--output needs a file's name, and --output_dir a folder's.")
    if not (isinstance(dataset_dir, str) or overrides.get("datalist") or overlay):
        raise UserError("No data was given. Pass --dataset_dir with the dataset's folder.")
    wanted, path = count("patches", patches), Path(output_dir or "").expanduser() / Path(output or FILE).expanduser()
    owned.refuse_foreign(path, "page of rankwise", page.is_page, "--output")
    path.parent.mkdir(parents=True, exist_ok=True)
    with rehearse(dataset_dir, bundle, quick, overlay, {**overrides, "num_workers": "0"}) as config:
        config.get_parsed_content("planner").prepare()
        loader = config.get_parsed_content("train::dataloader")
        loader.learn_classes(config.get_parsed_content("data"))
        plan, figures = loader.plan, []
        with closing(Progress("Drawing", wanted)) as progress:
            for pair in training.pairs(loader, wanted):
                figures.append(_figure(pair, plan))
                progress.advance()
    keys = page.legend(slices.legend(vars(plan.labels))) if plan.labels else ""
    about = page.table(["plan", "value"], _settings(plan), "words")
    notes = (tag("p", note) for note in HOW_TO_READ)
    page.write(path, f"Training patches of {plan.bundle}", *notes, about, tag("div", keys, kind="sticky"), *figures)
    print(f"Wrote {path}. It holds patients' images.")
    print(f"Next: open it in a browser, then {typed('train', dataset_dir or 'DATA', '--bundle', bundle)}")
    return path.absolute()


def _settings(plan: Plan) -> Iterator[list[str]]:
    yield ["patch_size", f"{' x '.join(map(str, plan.patch_size))} voxels along {', '.join(plan.orientation)}"]
    mirrored = (f"{axis} ({plan.orientation[axis]})" for axis in plan.mirror_axes)
    yield ["mirror_axes", ", ".join(mirrored) or "none"]
    for name, rule in zip(plan.channels, plan.normalization, strict=True):
        values = (f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}" for key, value in rule.items())
        yield [f"channel {name}", ", ".join(values)]


def _figure(pair: training.Pair, plan: Plan) -> Html:
    channels = len(pair.before.image)
    windows = []
    for at in range(channels):
        values = np.concatenate([patch.image[at::channels].ravel() for patch in (pair.before, pair.after)])
        windows.append(np.nanpercentile(values[:: len(values) // 2**18 * 2 + 1], [0.1, 99.9]))
    names = plan.channels if len(plan.channels) == channels else [f"channel {at}" for at in range(channels)]
    rows = []
    for when, patch in (("before", pair.before), ("after", pair.after)):
        panels = _panels(patch, names, windows, f"{when}, step {pair.step + 1}")
        rows += [tag("p", f"{when.capitalize()} augmentation"), tag("div", *panels, kind="row")]
    size = " x ".join(f"{side:.0f}" for side in pair.before.spacing * pair.before.image.shape[1:])
    where = f"Step {pair.step + 1}, patch {pair.slot + 1} of the batch; {size} mm along R, A, S"
    return tag("figure", tag("figcaption", pair.case, tag("small", where)), *rows, kind="rows")


def _panels(patch: training.Patch, names: Sequence[str], windows: Sequence[Any], title: str) -> Iterator[Html]:
    """Each channel alone in the main plane, and then the label over the first channel in every plane."""
    shape = patch.image.shape[1:]
    nothing = np.zeros(shape, np.uint8)
    label = nothing if patch.label is None else patch.label
    main = shape.index(1) if 1 in shape else slices.main_axis(patch.spacing)

    def panel(at: int, axis: int, mask: np.ndarray, caption: str) -> Html:
        fullest = slices.fullest(axis, slices.is_labelled, label)
        index = shape[axis] // 2 if fullest is None else fullest
        grey = slices.as_grey(slices.plane_of(patch.image[at], axis, index), windows[at % len(names)])
        picture = slices.picture(grey, slices.plane_of(mask, axis, index), slices.size_of(shape, patch.spacing, axis))
        return slices.panel(picture, f"{caption}, {title}", caption, *slices.PLANES[axis][1:])

    for at, values in enumerate(patch.image):
        view = f", view {at // len(names) + 1}" if len(patch.image) > len(names) else ""
        yield panel(at, main, nothing, f"{names[at % len(names)]}{view}: {values.min():.3g} to {values.max():.3g}")
    others = [] if 1 in shape else [axis for axis in (2, 1, 0) if axis != main]
    note = ", no label" if patch.label is not None and not label.any() else ""
    for axis in others if patch.label is None else [main, *others]:
        yield panel(0, axis, label, slices.PLANES[axis][0] + note)

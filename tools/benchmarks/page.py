"""The table and plots of `docs/performance.md`, from the results file."""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from rankwise.files import write_json, write_text

RESULTS = "performance/results.json"
BEGIN, END = "<!-- written by `make bench` -->", "<!-- end of what `make bench` writes -->"
CURVES = {"rankwise": "rankwise, short schedule", "monai_with_our_recipe": "plain MONAI, the same recipe"}
DATASETS = ("ACDC", "OpenKBP")
SIDES = {"rankwise": "rankwise, `quick.json`", "monai": "a plain MONAI script"}
Result = dict[str, Any]


@dataclass
class Line:
    what: str
    ours: str
    peer: str
    ratio: float
    target: float | None
    at_most: bool = False

    @property
    def is_met(self) -> bool:
        return self.target is None or (self.ratio <= self.target if self.at_most else self.ratio >= self.target)

    def text(self) -> str:
        target = "" if self.target is None else f"{'≤' if self.at_most else '≥'} {self.target:g}"
        verdict = target and ("met" if self.is_met else "**missed**")
        return f"| {self.what} | {self.ours} | {self.peer} | {self.ratio:.3g} | {target} | {verdict} |"


def _rate(side: Result, key: str = "patches_per_second") -> str:
    return f"{side[key]:.3g}/s"


def _against_tuned(ours: str, peer: str, ratio: float) -> Line:
    return Line("The same, with our allocator settings lent to MONAI", ours, peer, ratio, None)


def _rate_against_tuned(r: Result) -> Iterator[Line]:
    if tuned := r.get("monai_tuned"):
        ratio = r["rankwise"]["patches_per_second"] / tuned["patches_per_second"]
        yield _against_tuned(_rate(r["rankwise"]), _rate(tuned), ratio)


def _loader(r: Result, _: Result) -> Iterator[Line]:
    peer, host = f"`CacheDataset` {_rate(r['monai'])}", "host_stage_patches_per_second"
    yield Line("Loader, BraTS recipe", _rate(r["rankwise"]), peer, r["speedup"], 10)
    ratio = r["rankwise"][host] / r["monai"]["patches_per_second"]
    yield from _rate_against_tuned(r)
    yield Line("Our loader without the steps that a GPU would take over", _rate(r["rankwise"], host), "", ratio, None)


def _augmentation(r: Result, _: Result) -> Iterator[Line]:
    yield Line("Loader, full augmentation", _rate(r["rankwise"]), f"nnU-Net {_rate(r['nnunet'])}", r["speedup"], 2)


def _cold_reads(r: Result, _: Result) -> Iterator[Line]:
    ours, stock = r["rankwise"], r["monai"]
    read, size, whole = (f"{n / 1e6:.1f} MB" for n in (ours["bytes_read"], ours["patch_bytes"], stock["bytes_read"]))
    yield Line("Cold cache, bytes read over the patch's", f"{read} for {size}", whole, r["read_ratio"], 4, True)
    yield Line("Cold cache, patches", _rate(ours), f"`PersistentDataset` {_rate(stock)}", r["speedup"], 1)


def _brats_cache(r: Result, _: Result) -> Iterator[Line]:
    ours, stock = r["rankwise"], r["monai"]
    memory = (
        f"{ours['mib_both_ranks']:,.0f} MiB for both ranks",
        f"`CacheDataset` {stock['mib_each_rank']:,.0f} MiB each",
    )
    yield Line("Memory, 22 BraTS cases", *memory, r["memory_ratio"], 0.45, True)
    for kind, target in (("cold", 0.5), ("warm", 0.1)):
        times = f"{ours[f'{kind}_seconds']:.3g} s", f"`CacheDataset` {stock['seconds']:.3g} s"
        yield Line(f"{kind.title()} start, 22 BraTS cases", *times, r[f"{kind}_ratio"], target, True)


def _node_memory(r: Result, _: Result) -> Iterator[Line]:
    one, four = r["one_rank"], r["four_ranks"]
    ours = f"{four['mib']:,.0f} MiB; {four['preprocessed']} preprocessings of {four['cases']} cases"
    yield Line("Memory, four ranks over one", ours, f"one rank {one['mib']:,.0f} MiB", r["memory_ratio"], 1.2, True)


def _dynunet(r: Result, machine: Result) -> Iterator[Line]:
    target = 1.5 if machine["gpu"] else 2.5 if machine["native_bf16"] else 2.1
    ours, peers = r["rankwise"], "; ".join(f"{name} {_rate(peer)}" for name, peer in r["peers"].items())
    yield Line(f"DynUNet training, {ours['precision']}", _rate(ours), peers, r["speedup"], target)
    yield from _rate_against_tuned(r)


def _swin(r: Result, machine: Result) -> Iterator[Line]:
    target = 1.5 if machine["gpu"] else 3 if machine["native_bf16"] else 2
    times = f"{r['rankwise_step_seconds']:.3g} s", f"MONAI {r['stock_step_seconds']:.3g} s"
    yield Line("Swin UNETR step", *times, r["speedup"], target)
    memory = f"{r['rankwise_peak_mib']:,.0f} MiB", f"MONAI {r['stock_peak_mib']:,.0f} MiB"
    yield Line("Swin UNETR peak memory", *memory, r["memory_ratio"], None if machine["gpu"] else 0.5, True)


def _scaling(r: Result, machine: Result) -> Iterator[Line]:
    apart = f"two jobs {_rate(r, 'independent_patches_per_second')}"
    yield Line("Scaling to two ranks", _rate(r), apart, r["efficiency"], 0.92 if machine["gpu"] else None)
    lockstep = "lockstep_patches_per_second"
    ratio = r["patches_per_second"] / r[lockstep]
    yield Line("The same, had the two jobs kept in step", _rate(r), _rate(r, lockstep), ratio, None)


def _split_patch(r: Result, _: Result) -> Iterator[Line]:
    one, two = r["one_rank"], r["two_ranks"]
    times = f"{two['seconds']:.3g} s a step", f"one rank {one['seconds']:.3g} s"
    yield Line("One 96³ patch on two ranks", *times, r["speedup"], 1.6)
    for what, key, target in (("activations", "activation_mib", 0.65), ("peak memory", "peak_mib", None)):
        memory = f"{two[key]:,.0f} MiB", f"one rank {one[key]:,.0f} MiB"
        yield Line(f"Split patch, each rank's {what}", *memory, two[key] / one[key], target, True)


def _inference(r: Result, _: Result) -> Iterator[Line]:
    for key, name in (("small", "small volumes"), ("brats", "BraTS size")):
        part = r[key]
        peers = "; ".join(f"{peer} {seconds / part['cases']:.3g} s" for peer, seconds in part["peer_seconds"].items())
        ours = f"{part['rankwise_seconds'] / part['cases']:.3g} s a case"
        yield Line(f"Inference, {name}", ours, peers, part["speedup"], 2)
        tuned = part["monai_tuned_seconds"]
        yield _against_tuned(ours, f"{tuned / part['cases']:.3g} s", tuned / part["rankwise_seconds"])


def _imported_model(r: Result, _: Result) -> Iterator[Line]:
    for precision, sides in r["sides"].items():
        ours, what = sides["rankwise"], f"Imported model, large CT, {precision}"
        for names, target in ((["nnU-Net"], 3), (["OpenVINO", "ONNX Runtime"], 1.2)):
            if times := {name: sides[name]["seconds"] for name in names if name in sides}:
                peers = "; ".join(f"{name} {seconds:.3g} s" for name, seconds in times.items())
                yield Line(what, f"{ours['seconds']:.3g} s", peers, min(times.values()) / ours["seconds"], target)
        if theirs := sides.get("nnU-Net"):
            memory = f"{ours['peak_gib']:.3g} GiB", f"nnU-Net {theirs['peak_gib']:.3g} GiB"
            yield Line(f"{what}, peak memory", *memory, ours["peak_gib"] / theirs["peak_gib"], 0.333, True)


def _one_case(r: Result, _: Result) -> Iterator[Line]:
    times = f"{r['seconds']:.3g} s", f"`import monai` {r['import_seconds']:.3g} s"
    yield Line("One Hippocampus case, from the shell", *times, r["seconds"] / r["import_seconds"], 1.3, True)


def gpu_lines(network: str, r: Result) -> Iterator[Line]:
    name, ours = {"dynunet": "DynUNet", "swin": "Swin UNETR"}[network], r["rankwise"]
    peers = "; ".join(f"{peer} {_rate(result)}" for peer, result in r["peers"].items())
    yield Line(f"{name} training", _rate(ours), peers, r["speedup"], 1.5)
    unfed = max(peer["without_loader_patches_per_second"] for peer in r["peers"].values())
    ratio = ours["patches_per_second"] / unfed
    yield Line(f"{name}, against MONAI without its loader", _rate(ours), f"{unfed:.3g}/s", ratio, None)
    share = ours["data_share"]
    yield Line(f"{name}, share of time waiting for data", f"{share:.1%}", "", share, 0.02, True)


def _gpu(r: Result, _: Result) -> Iterator[Line]:
    for network, comparison in r.items():
        for line in gpu_lines(network, comparison):
            line.what = f"On a GPU: {line.what}"
            yield line


TABLE: dict[str, Callable[[Result, Result], Iterator[Line]]] = {
    "loader": _loader,
    "augmentation": _augmentation,
    "cold_reads": _cold_reads,
    "brats_cache": _brats_cache,
    "node_memory": _node_memory,
    "dynunet_training": _dynunet,
    "swin_step": _swin,
    "scaling": _scaling,
    "split_patch": _split_patch,
    "inference": _inference,
    "imported_model": _imported_model,
    "one_case": _one_case,
    "gpu": _gpu,
}


def read_results(docs: Path) -> dict[str, Result]:
    return json.loads((docs / RESULTS).read_text("utf-8")) if (docs / RESULTS).exists() else {}


def _hardware(results: dict[str, Result]) -> list[str]:
    rows: dict[str, list[str]] = {}
    for row, recorded in results.items():
        m = recorded["machine"]
        text = f"{m['cores']} cores of an {m['cpu']} ({m['vectors']}, {'' if m['native_bf16'] else 'no '}native bf16)"
        rows.setdefault(f"{text}, {m['gpu'] or 'no GPU'}, torch {m['torch']}, MONAI {m['monai']}", []).append(row)
    return [f"Hardware{'' if len(rows) == 1 else ' of ' + ', '.join(names)}: {text}." for text, names in rows.items()]


def _save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "rankwise"}):  # the same results, the same file
        figure.savefig(path, metadata={"Date": None})


def _plot_ratios(lines: list[Line], path: Path) -> None:
    lines = [line for line in reversed(lines) if line.target]
    figure = Figure((8, 1 + 0.3 * len(lines)), layout="constrained")
    axes = figure.subplots()
    margins = [(line.ratio / (line.target or 1)) ** (-1 if line.at_most else 1) for line in lines]
    colours = ["tab:blue" if line.is_met else "tab:red" for line in lines]
    names = [line.what for line in lines]
    axes.barh(range(len(lines)), [margin - 1 for margin in margins], left=1, color=colours, tick_label=names)
    axes.axvline(1, color="black")
    axes.set(xscale="log", xlabel="times better than the target")
    axes.set_xticks([0.5, 1, 2, 5, 10], ["0.5", "1", "2", "5", "10"])
    axes.minorticks_off()
    _save(figure, path)


def _plot_dice(curves: dict[str, list[Result]], path: Path) -> None:
    figure = Figure((9, 4), layout="constrained")
    whole, top = figure.subplots(1, 2, sharex=True)
    for name, points in curves.items():
        for axes in (whole, top):
            axes.plot([point["seconds"] for point in points], [point["dice"] for point in points], "o-", label=name)
    whole.set(xlabel="seconds from the command's start", ylabel="mean Dice", xlim=(0, None), ylim=(0, 1))
    top.set(xlabel="the same, from 0.8 up", ylim=(0.8, 0.9))
    figure.legend(handles=whole.lines, loc="outside upper center", ncols=2, frameon=False)
    _save(figure, path)


def _plot_quick(races: dict[str, Result], path: Path) -> None:
    figure = Figure((9, 4), layout="constrained")
    for axes, (name, race) in zip(figure.subplots(1, len(races), squeeze=False)[0], races.items(), strict=True):
        for side, label in SIDES.items():
            minutes, dice = [point["seconds"] / 60 for point in race[side]], [point["dice"] for point in race[side]]
            axes.plot(minutes, dice, "o-", label=label.replace("`", ""), clip_on=False)
        axes.set(title=name, xlabel="minutes from the command's start", ylabel="mean Dice", xlim=(0, None), ylim=(0, 1))
    figure.legend(handles=axes.lines, loc="outside upper center", ncols=3, frameon=False)
    _save(figure, path)


def _last_points(title: str, curves: dict[str, list[Result]]) -> list[str]:
    lasts = {name: curve[-1] for name, curve in curves.items()}
    return [f"| {title}: {n} | {p['seconds']:.0f} | {p['steps']:,} | {p['dice']:.4f} |" for n, p in lasts.items()]


def _dice(results: dict[str, Result], docs: Path) -> Iterator[str]:
    curves = {name: results[f"dice_{side}"]["result"] for side, name in CURVES.items() if f"dice_{side}" in results}
    races = {name: results[row]["result"] for name in DATASETS if (row := f"quick_{name.lower()}") in results}
    if curves or races:
        yield from ("", "| Fold 0 | Seconds | Steps | Mean Dice |", "| --- | --- | --- | --- |")
    yield from _last_points("Hippocampus", curves)
    for name, race in races.items():
        yield from _last_points(name, {label: race[side] for side, label in SIDES.items()})
    if curves:
        _plot_dice(curves, docs / "performance" / "dice.svg")
        yield from ("", "![Dice against time on Hippocampus](performance/dice.svg)")
    if races:
        _plot_quick(races, docs / "performance" / "quick.svg")
        yield from ("", "![Dice against time on ACDC and OpenKBP](performance/quick.svg)")


def write(docs: Path) -> None:
    page = docs / "performance.md"
    before, begin, rest = (page.read_text("utf-8") if page.exists() else "").partition(BEGIN)
    if not begin or END not in rest:
        raise SystemExit(f"{page} needs the lines {BEGIN} and {END}, between which the results go.")
    results = read_results(docs)
    text = ["| What | rankwise | Peer | Ratio | Target | |", "| --- | --- | --- | --- | --- | --- |"]
    lines: list[Line] = []
    for row, describe in TABLE.items():
        own = list(describe(results[row]["result"], results[row]["machine"])) if row in results else []
        text += [line.text() for line in own] or [
            f"| {'On a GPU' if row == 'gpu' else f'`{row}`'} | not measured | | | | |"
        ]
        lines += own
    text += [f"| `dice_{side}` | not measured | | | | |" for side in CURVES if f"dice_{side}" not in results]
    text += ["", *_hardware(results)]
    if len(lines) > 1:
        _plot_ratios(lines, docs / "performance" / "ratios.svg")
        text += ["", "![Each ratio against its target](performance/ratios.svg)"]
    text += _dice(results, docs)
    write_text(page, "\n".join([before + BEGIN, "", *text, "", END + rest.partition(END)[2]]))


def record(docs: Path, row: str, result: Any, machine: Result) -> None:
    result = json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.5g}"))
    recorded = {"date": time.strftime("%Y-%m-%d"), "machine": machine, "result": result}
    (docs / RESULTS).parent.mkdir(exist_ok=True)
    write_json(docs / RESULTS, {**read_results(docs), row: recorded})
    write(docs)

"""Make one release's files in this folder: `python tests/released/make.py CHECKOUT`, a clone at 37923a1 or 4877515.

The files of 4877515 have that in their names.

| file | content |
| --- | --- |
| `recorded.json` | the losses, scores and plans that the commands in `runs.py` gave |
| `data.tar.xz` | phantoms, kept because a run knows its data by content; both releases train on them |
| `bundles.tar.xz` | a user's copy of the configs of `dynunet_ddp`, which the runs were trained with |
| `finished.tar.xz`, `packed.zip` | a finished run with its predictions, and its packed bundle |
| the other archives | stopped runs |

Swin UNETR's weights are too large to keep. Each of their tensors is replaced by a repetition of its first few values,
which compresses to almost nothing, and the released code then continues and predicts from that.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).absolute().parent
PERIOD = 13


def write(name, sections):
    """One entry to a line."""
    lines = {
        key: [f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items()] for key, entries in sections.items()
    }
    parts = [f' "{key}": {{\n' + ",\n".join(entries) + "\n }" for key, entries in lines.items()]
    (HERE / name).write_text("{\n" + ",\n".join(parts) + "\n}\n")


def make_compressible(run):
    import torch

    def repeat(value):
        if isinstance(value, dict):
            for inner in value.values():
                repeat(inner)
        elif isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() > PERIOD:
            flat = value.view(-1)
            flat.copy_(flat[torch.arange(len(flat)) % PERIOD])

    (run / "models/model_final.pt").unlink()
    for path in run.rglob("*.pt"):
        content = torch.load(path, weights_only=True)
        repeat(content)
        torch.save(content, path)


def trim(run):
    for path in [*sorted(run.glob("checkpoints/*.pt"))[:-1], *run.rglob("*.log"), *run.rglob("report.html")]:
        path.unlink()


def archive(folder):
    from released.runs import PLACE

    trim(folder)
    for path in folder.rglob("*.json"):
        if path.name == "run.json":
            path.write_text(json.dumps({**json.loads(path.read_text()), "python_path": [f"{PLACE}/python"]}))
        path.write_text(path.read_text().replace(str(folder.parent), PLACE))
    with tarfile.open(HERE / f"{folder.name}.tar.xz", "w:xz", format=tarfile.GNU_FORMAT) as tar:
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            content = path.read_bytes()
            assert not any(str(own).encode() in content for own in (folder.parent, HERE.parent, sys.prefix)), path
            entry = tarfile.TarInfo(str(path.relative_to(folder.parent)))
            entry.size = len(content)
            with open(path, "rb") as file:
                tar.addfile(entry, file)


def write_regions(data):
    """The MR phantoms again, as regions with an ignore label."""
    labels = {"background": 0, "whole": [1, 2], "lesion": 2, "ignore": 3}
    content = json.loads((data / "mr/dataset.json").read_text()) | {"labels": labels, "regions_class_order": [1, 2]}
    content["training"] = [{key: f"../mr/{path}" for key, path in entry.items()} for entry in content["training"]]
    (data / "regions").mkdir()
    (data / "regions/dataset.json").write_text(json.dumps(content))


def copy_bundles(checkout, folder):
    """The runs use copies, so that none names the checkout. That of `dynunet_ddp` is kept."""
    shutil.copytree(checkout / "bundles/dynunet_ddp/configs", folder / "dynunet_ddp/configs")
    archive(folder)
    for configs in checkout.glob("bundles/*/configs"):
        shutil.copytree(configs.parent, folder / configs.parent.name, dirs_exist_ok=True)
    return folder


def stop(name, root, bundles):
    import harness
    from released import runs

    (root / "struck").unlink(missing_ok=True)
    overlay = harness.mishap("SIGTERM", runs.STOPS[name], root)
    job = runs.start(name, root, root / name, bundles=bundles, overlay=overlay)
    assert job.wait().codes == [75], job.output
    trim(job.folder)
    return job.folder


def make_37923a1(checkout, root):
    import harness
    from rankwise_tools import phantoms
    from released import runs

    def run(name, output, task="train", **changes):
        print(task, name, flush=True)
        return runs.start(name, root, root / output, task, bundles, **changes).succeed().folder

    def use(name):
        """Evaluate and predict with a run's model. The predictions stay in its folder."""
        model = root / name / "models/model.pt"
        recorded["tables"][name] = runs.table(run(name, f"evaluated/{name}", "evaluate", checkpoint=model))
        run(name, f"{name}/predictions", "inference", checkpoint=model)

    bundles = copy_bundles(checkout, root / "bundles")
    stopped = [name for name in runs.STOPS if not name.endswith("4877515")]
    phantoms.write_decathlon(root / "data/mr", 5, (14, 26, 14), vary=2)
    phantoms.write_decathlon(root / "data/ct", 5, (20, 24, 20), vary=2, modality="CT")
    phantoms.write_brats(root / "data/brains", 5, "brats2021", (24, 30, 16))
    write_regions(root / "data")
    archive(root / "data")

    recorded = {"fresh": {}, "continued": {}, "plans": {}, "tables": {}}
    for name in [*stopped, "brats_quick", "btcv_quick", "pretrain_quick", "finished"]:
        folder = run(name, name if name == "finished" else f"straight/{name}")
        recorded["fresh"] |= {} if name == "finished" else {name: runs.outcome(folder)}
        recorded["plans"][name] = json.loads((folder / "models/plan.json").read_text())
    for name in stopped:
        folder = stop(name, root, bundles)
        if not name.startswith("dynunet"):
            make_compressible(folder)
        recorded["continued"][name] = runs.outcome(run(name, shutil.copytree(folder, root / "continued" / name)))
        assert not name.startswith("dynunet") or recorded["continued"][name] == recorded["fresh"][name]
        if name in ("brats", "btcv"):
            use(name)
        archive(folder)

    model = root / "finished/models/model.pt"
    use("finished")
    recorded["fresh"]["fine_tuned"] = runs.outcome(run("fine_tuned", "fine_tuned", pretrained=model))
    for name, overrides in runs.OVERRIDES.items():
        recorded["fresh"][name] = runs.outcome(run("overridden", name, overlay=overrides))
    scored = run("finished", "scored", "evaluate", checkpoint=model, overlay=runs.EVALUATION_OVERRIDES)
    recorded["tables"]["overridden"] = runs.table(scored)
    run("finished", "finished/overridden", "inference", checkpoint=model, overlay=runs.INFERENCE_OVERRIDES)
    harness.command("pack", root / "finished", "--output", root / "packed.zip").succeed()
    shutil.copyfile(root / "packed.zip", HERE / "packed.zip")
    archive(root / "finished")
    write("recorded.json", recorded)
    check_that_each_override_counts(run, recorded, model)


def make_4877515(checkout, root):
    import harness
    from released import runs

    def run(name, output, task="train", **changes):
        print(task, name, flush=True)
        return runs.start(name, root, root / output, task, bundles, **changes).succeed().folder

    bundles = copy_bundles(checkout, root / "bundles_4877515")
    runs.unpack("data", root)
    recorded = {"fresh": {}, "continued": {}, "weights": {}, "plans": {}, "tables": {}}
    for name in (name for name in runs.STOPS if name.endswith("4877515")):
        recorded["fresh"][name] = runs.outcome(run(name, f"straight/{name}"))
        folder = stop(name, root, bundles)
        recorded["continued"][name] = runs.outcome(run(name, shutil.copytree(folder, root / "continued" / name)))
        assert recorded["continued"][name] == recorded["fresh"][name]
        recorded["weights"][name] = [round(total, 5) for total in runs.weight_sums(root / "continued" / name)]
        recorded["plans"][name] = json.loads((folder / "models/plan.json").read_text())
        archive(folder)

    name = "finished_4877515"
    model = run(name, name) / "models/model.pt"
    recorded["plans"][name] = json.loads(model.with_name("plan.json").read_text())
    recorded["tables"][name] = runs.table(run(name, "evaluated", "evaluate", checkpoint=model))
    run(name, f"{name}/predictions", "inference", checkpoint=model)
    harness.command("pack", root / name, "--output", root / "packed_4877515.zip").succeed()
    shutil.copyfile(root / "packed_4877515.zip", HERE / "packed_4877515.zip")
    archive(root / name)

    shutil.unpack_archive(checkout / "tests/nnunet_models.zip", root / "nnunet")
    harness.command("import", root / "nnunet" / runs.NNUNET, "--output_dir", root / "imported", "--folds", 0).succeed()
    recorded["plans"]["imported_4877515"] = json.loads((root / "imported/models/plan.json").read_text())
    write("recorded_4877515.json", recorded)


def check_that_each_override_counts(run, recorded, model):
    """The tests give many overrides to one run, so each must move its outcome by more than their tolerance."""
    import pytest

    from released import runs

    def each_left_out(overrides, name, task, **flags):
        for id in overrides:
            others = {key: value for key, value in overrides.items() if key != id}
            yield id, run(name, f"without/{task}_{id.replace('#', '_')}", task, overlay=others, **flags)

    idle = []
    for name, overrides in runs.OVERRIDES.items():
        for id, folder in each_left_out(overrides, "overridden", "train"):
            idle += [] if runs.differences(runs.outcome(folder), recorded["fresh"][name]) else [id]
    for id, folder in each_left_out(runs.EVALUATION_OVERRIDES, "finished", "evaluate", checkpoint=model):
        same = runs.table(folder) == pytest.approx(recorded["tables"]["overridden"], **runs.TABLE_TOLERANCE)
        idle += [id] if same else []
    masks = runs.masks(model.parents[1] / "overridden")
    for id, folder in each_left_out(runs.INFERENCE_OVERRIDES, "finished", "inference", checkpoint=model):
        idle += [id] if runs.share_that_differs(runs.masks(folder), masks) <= runs.MASK_TOLERANCE else []
    assert not idle, f"These overrides change too little: {idle}"


if __name__ == "__main__":
    checkout = Path(sys.argv[1]).absolute()
    head = subprocess.check_output(["git", "-C", checkout, "rev-parse", "HEAD"], text=True)
    make = {"37923a1": make_37923a1, "4877515": make_4877515}.get(head[:7])
    if make is None:
        sys.exit(f"{checkout} is at neither 37923a1 nor 4877515.")
    with tempfile.TemporaryDirectory() as scratch:
        (helpers := Path(scratch, "python")).mkdir()  # the release's own harness, beside today's `released`
        (helpers / "released").symlink_to(HERE)
        for name in ("harness.py", "parts.py"):
            shutil.copy(checkout / "tests" / name, helpers)
        sys.path[:1] = [str(checkout / "bundles"), str(checkout / "tools"), str(helpers)]
        os.environ.update(PYTHONPATH=os.pathsep.join(sys.path[:3]), OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
        os.environ.update(RANKWISE_CACHE=f"{scratch}/cache", RANKWISE_TEST_LOGS=scratch)
        make(checkout, Path(scratch))

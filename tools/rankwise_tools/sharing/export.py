"""Writing a trained network as TorchScript and ONNX."""

import importlib.util
import io
import logging
import sys
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.errors import UserError
from rankwise.segmentation.networks.heads import heads_of
from rankwise.segmentation.predict.preprocessing import Preprocessing
from rankwise_tools import leftovers
from rankwise_tools.arguments import switch
from rankwise_tools.sharing.pack import refuse_leaks_in_configs
from rankwise_tools.sharing.trained import Trained, find_models

TOLERANCE = 1e-3  # as a share of the largest logit
ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")

Converted = tuple[bytes, Callable[[Tensor], Tensor]]  # a file's content, and that content loaded again


class _Logits(nn.Module):
    """Of a network's several outputs, the one that prediction uses."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> Tensor:
        return heads_of(self.network, self.network(image), final_only=True)[0]


def _torchscript(network: nn.Module, example: Tensor, plan: str) -> Converted:
    """Traced, since neither DynUNet with deep supervision nor Swin UNETR can be scripted."""
    traced, content = io.BytesIO(), io.BytesIO()
    torch.jit.save(torch.jit.trace(network, example, check_trace=False), traced, {"plan.json": plan})
    with zipfile.ZipFile(traced) as whole, zipfile.ZipFile(content, "w") as kept:
        for entry in whole.infolist():
            if not entry.filename.endswith(".debug_pkl"):  # stack traces, with local paths
                kept.writestr(zipfile.ZipInfo(entry.filename), whole.read(entry), entry.compress_type)
    return content.getvalue(), torch.jit.load(io.BytesIO(content.getvalue()))


def _onnx(network: nn.Module, example: Tensor, plan: str) -> Converted:
    import onnxruntime

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the optional packages that it did not find
    program: Any = torch.onnx.export(
        network, (example,), input_names=["image"], output_names=["logits"], dynamo=True, verbose=False
    )
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with local paths
    proto.metadata_props.add(key="plan.json", value=plan)
    content = proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda image: torch.from_numpy(session.run(None, {"image": image.numpy()})[0])


FORMATS = {"torchscript": ("model.ts", _torchscript), "onnx": ("model.onnx", _onnx)}


def export(run: Any, output_dir: Any = None, format: Any = None, trust_code: Any = False) -> list[Path]:
    """Write model.ts and model.onnx, each checked against the network. They take one preprocessed patch.

    Args:
        run: the output_dir of a training run or of `rankwise folds`, or an unpacked bundle.
        output_dir: left out, the files go beside model.pt.
        format: torchscript or onnx; left out, both.
        trust_code: run the code and the config that come with a run from elsewhere.
    """
    if format is not None and format not in FORMATS:
        raise UserError(f"--format cannot be {format!r}. Set it to {' or '.join(FORMATS)}.")
    if isinstance(output_dir, bool):
        raise UserError("--output_dir needs a folder.")
    formats = [format] if format else list(FORMATS)
    if "onnx" in formats and not all(map(importlib.util.find_spec, ONNX_PACKAGES)):
        raise UserError(f"ONNX needs `pip install {' '.join(ONNX_PACKAGES)}`. Or pass --format torchscript.")
    models = find_models(run, switch("trust_code", trust_code))
    files = []
    for model in models:
        folder = Path(output_dir, model.folder.name if len(models) > 1 else "") if output_dir else model.weights.parent
        with torch.no_grad(), warnings.catch_warnings(), model.importable():
            warnings.simplefilter("ignore")  # the tracer's doubts are settled by comparing results
            _export(model, formats, folder.expanduser())
        files += [folder.expanduser().absolute() / FORMATS[format][0] for format in formats]
    print("Next: load it with torch.jit.load or ONNX Runtime. The plan inside says how to preprocess.")
    return files


def _export(model: Trained, formats: list[str], folder: Path) -> None:
    if model.plan.labels is None:
        raise UserError(f"{model.folder} is a pre-trained encoder, which predicts nothing. Export a fine-tuned run.")
    refuse_leaks_in_configs([model], {"plan.json": {"network": model.plan.network, "chain": model.plan.chain}})
    network = _Logits(model.network()[0]).eval()
    try:
        Preprocessing.of(model.plan)
    except UserError as error:
        print(f"Warning: {error}", file=sys.stderr)
    shape = (1, model.plan.in_channels, *model.plan.patch_size)
    example, unseen = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    expected = network(unseen)
    for format in formats:
        name, convert = FORMATS[format]
        try:
            content, exported = convert(network, example, model.plan.for_sharing().text())
            difference = float((exported(unseen) - expected).abs().max())
        except RuntimeError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise UserError(f"The network cannot be exported to {format}: {cause} Try the other --format.") from None
        if not difference <= TOLERANCE * float(expected.abs().max()):
            raise UserError(
                f"The {format} export differs from the network by {difference:.2g}, so {name} was not written. "
                "The network must take the same steps whatever the image holds."
            )
        try:
            folder.mkdir(parents=True, exist_ok=True)
            leftovers.write(folder / name, content)
        except OSError as error:
            raise UserError(f"Cannot write {folder / name}: {error.strerror}. Choose another --output_dir.") from None
        print(f"Wrote {folder / name}, for input {shape}. Its logits differ from the network's by {difference:.1e}.")

"""An exported network under OpenVINO or ONNX Runtime, with MONAI's sliding window, as a command.

It is lent our reading, resampling, restoring and writing, and nnU-Net's weights for a window, so that its mask is the
same and only the windows differ. It estimates no Dice and writes no tables. Exporting is off the clock.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from monai.inferers import sliding_window_inference

from rankwise import Plan, Preprocessing, Restored
from rankwise.segmentation.report.predictions import write_prediction


def _network(runtime: str, precision: str, path: Path) -> Callable[[torch.Tensor], torch.Tensor]:
    threads = len(os.sched_getaffinity(0))
    if runtime == "OpenVINO":
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # it would report each import
        import openvino

        settings = {"INFERENCE_PRECISION_HINT": precision.replace("fp", "f"), "INFERENCE_NUM_THREADS": threads}
        model = openvino.Core().compile_model(path, "CPU", settings)
        return lambda image: torch.from_numpy(model(image.numpy(), share_outputs=True)[0])
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda image: torch.from_numpy(session.run(None, {"image": image.numpy()})[0])


def main(runtime: str, precision: str, run: str, images: str, output: str) -> None:
    plan, network = (
        Plan.load(Path(run, "models/plan.json")),
        _network(runtime, precision, Path(run, "models/model.onnx")),
    )
    assert plan.labels
    x, y, z = (torch.exp(-0.5 * ((torch.arange(side) - side // 2) / (side / 8)) ** 2) for side in plan.patch_size)
    Path(output).mkdir()
    for path in Path(images).glob("*.nii.gz"):
        case = Preprocessing.of(plan)({"name": path.name, "image": [str(path)]})
        image, weights = torch.as_tensor(case["image"]).float()[None], x[:, None, None] * y[:, None] * z
        logits = sliding_window_inference(image, plan.patch_size, 1, network, 0.5, roi_weight_map=weights)[0]  # type: ignore[index]
        mask = Restored(plan.labels)({**case, "pred": logits})["pred"]
        write_prediction(Path(output, path.name), mask, np.array(case["geometry"]["affine"]))


if __name__ == "__main__":
    main(*sys.argv[1:])

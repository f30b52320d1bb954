"""A Swin UNETR training step, ours against stock MONAI's: `python -m benchmarks.swin_step`.

On the CPU: feature size 12, one 64^3 patch. On CUDA: feature size 48, one 96^3 patch. See `steps.py` for the method.
"""

import json

from benchmarks import steps


def run() -> dict[str, float]:
    """Seconds a step and peak MiB of both sides. `speedup` is stock over ours; `memory_ratio` is ours over stock."""
    stock_seconds, stock_mib = steps.in_fresh_process(_measure, False)
    seconds, mib = steps.in_fresh_process(_measure, True)
    return {
        "stock_step_seconds": stock_seconds,
        "stock_peak_mib": stock_mib,
        "rankwise_step_seconds": seconds,
        "rankwise_peak_mib": mib,
        "speedup": stock_seconds / seconds,
        "memory_ratio": mib / stock_mib,
    }


def _measure(ours: bool) -> tuple[float, float]:
    import monai
    import torch

    from rankwise.segmentation.networks.swin import SwinUNETR

    feature_size, side, classes = (48, 96, 14) if torch.cuda.is_available() else (12, 64, 3)
    kind = SwinUNETR if ours else monai.networks.nets.SwinUNETR
    return steps.measure(lambda: kind(1, classes, feature_size=feature_size), [1, 1, side, side, side], classes, ours)


if __name__ == "__main__":
    print(json.dumps(run(), indent=4))

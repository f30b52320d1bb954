"""Instance norm that leaves a GPU's activations channels-last, as its convolutions want them."""

import torch
from torch import Tensor, nn


class GpuInstanceNorm3d(nn.InstanceNorm3d):
    """The stock layer transposes its input, and then gives each channel to one of the card's many multiprocessors."""

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim != 5 or self.track_running_stats:
            return super().forward(input)
        input = input.contiguous(memory_format=torch.channels_last_3d)
        weight = input.new_ones(input.shape[1], dtype=torch.float32) if self.weight is None else self.weight
        bias = torch.zeros_like(weight) if self.bias is None else self.bias
        if not torch.compiler.is_compiling():
            return torch.cat([self._alone(sample, weight, bias) for sample in input.movedim(1, -1).split(1)])
        variance, mean = torch.var_mean(input.float(), (2, 3, 4), correction=0, keepdim=True)
        scale = (variance + self.eps).rsqrt() * weight.view(-1, 1, 1, 1)
        return ((input - mean) * scale + bias.view(-1, 1, 1, 1)).to(input.dtype)

    def _alone(self, sample: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Batch norm over the voxels as rows. Given five axes, torch takes a kernel that rounds the mean to fp16."""
        rows = torch.native_batch_norm(sample.flatten(0, 3), weight, bias, None, None, True, 0.0, self.eps)[0]
        return rows.view(sample.shape).movedim(-1, 1)

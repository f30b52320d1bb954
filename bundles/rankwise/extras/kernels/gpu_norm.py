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
        if not torch.compiler.is_compiling():  # the batch norm of a single sample is its instance norm
            arguments = weight, bias, None, None, True, 0.0, self.eps
            return torch.cat([torch.native_batch_norm(sample, *arguments)[0] for sample in input.split(1)])
        variance, mean = torch.var_mean(input.float(), (2, 3, 4), correction=0, keepdim=True)
        scale = (variance + self.eps).rsqrt() * weight.view(-1, 1, 1, 1)
        return ((input - mean) * scale + bias.view(-1, 1, 1, 1)).to(input.dtype)

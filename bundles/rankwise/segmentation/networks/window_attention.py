"""Two ways to compute MONAI's shifted-window attention without keeping a score or a mask per pair of tokens.

Both take the stock module for its parameters, and a normalised map of shape (batch, depth, height, width, channels).
"""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from monai.networks.nets.swin_unetr import WindowAttention, window_partition, window_reverse
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from rankwise.segmentation.networks.window_cells import CellGroup, find_cells

# Scores held at a time on the CPU: few enough to stay in cache, enough to hide the cost of calling an operator.
CHUNK_SCORES = 2**19
# Scores to a call of the fused kernel, whose backward pass writes a bias gradient for each: enough to fill a GPU.
FUSED_SCORES = 2**26
MASKED_SCORE = -100.0  # MONAI's value.


@torch.compiler.disable  # Unrolling the loops over cells would take the compiler minutes.
def attend_by_cell(attention: WindowAttention, x: Tensor, window: tuple[int, ...], shift: tuple[int, ...]) -> Tensor:
    """For the CPU, where arithmetic is the cost: compute only the scores that matter.

    Masked pairs get no weight at all, where MONAI lowers their scores by 100. The two agree to rounding unless a
    masked score exceeds every allowed one by about 85.
    """
    batch, channels = x.shape[0], x.shape[-1]
    cells = find_cells(tuple(x.shape[1:4]), window, shift)
    qkv = attention.qkv(x.flatten(1, 3).index_select(1, cells.order))
    # The products are too thin to gain from half precision, and the softmax needs full precision anyway.
    qkv = qkv.to(torch.promote_types(qkv.dtype, torch.float32))
    parts = qkv.split([group.count * len(group.real) for group in cells.groups], dim=1)
    with torch.autocast("cpu", enabled=False):
        outputs = [_attend_group(attention, part, group) for part, group in zip(parts, cells.groups, strict=True)]
    merged = torch.cat([output.reshape(batch, -1, channels) for output in outputs], dim=1)
    return attention.proj(merged.index_select(1, cells.inverse).to(x.dtype)).view(x.shape)


def _attend_group(attention: WindowAttention, qkv: Tensor, group: CellGroup) -> Tensor:
    heads, width = attention.num_heads, attention.dim // attention.num_heads
    # Tokens go last: with heads this narrow, BLAS is up to four times slower the other way round.
    q, k, v = qkv.reshape(-1, len(group.real), 3, heads, width).permute(2, 0, 3, 4, 1)
    if len(group.padded):
        # Padding is zeros, so every padded token has the projection's bias as its key and value. One token stands
        # for them all.
        padding = q.new_zeros(3 * attention.dim) if attention.qkv.bias is None else attention.qkv.bias.to(q.dtype)
        _, padded_k, padded_v = padding.view(3, 1, heads, width, 1).expand(-1, len(q), -1, -1, -1)
        k, v = torch.cat([k, padded_k], dim=-1), torch.cat([v, padded_v], dim=-1)
    # The lookup is cheap to repeat, and what it would keep is larger than q, k and v together.
    bias = checkpoint(_group_bias, attention, group, q.dtype, use_reentrant=False, preserve_rng_state=False)
    return _ChunkedAttention.apply(q * attention.scale, k, v, bias).permute(0, 3, 1, 2)


def _group_bias(attention: WindowAttention, group: CellGroup, dtype: torch.dtype) -> Tensor:
    """The last key, if there is padding, has the biases of all padded tokens summed under the exponential."""
    index = attention.get_buffer("relative_position_index").index_select(0, group.real)
    bias = _position_bias(attention, index.index_select(1, group.real)).to(dtype)
    if not len(group.padded):
        return bias
    padded = _position_bias(attention, index.index_select(1, group.padded)).to(dtype)
    return torch.cat([bias, padded.logsumexp(-1, keepdim=True)], dim=-1)


def _position_bias(attention: WindowAttention, index: Tensor) -> Tensor:
    """Look up (heads, queries, keys). Unlike indexing, `gather` has a backward pass that repeats exactly on the CPU."""
    table = attention.relative_position_bias_table.T.contiguous()
    return table.gather(1, index.reshape(1, -1).expand(len(table), -1)).view(-1, *index.shape)


class _ChunkedAttention(torch.autograd.Function):
    """softmax(q'k + bias) applied to v, a few cells at a time; the backward pass computes the weights again.

    q, k and v are (cells, heads, width, tokens). Torch's fused CPU kernel gives no gradient for a bias. Scores are in
    base 2, because `exp2` takes half the time of `exp`.
    """

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        q, k, v, bias = (q / math.log(2)).contiguous(), k.contiguous(), _append_row(v, 1.0), bias / math.log(2)
        sums = q.new_empty(*v.shape[:3], q.shape[3])
        peaks = q.new_empty(*q.shape[:2], q.shape[3], 1)
        for part in _chunks(len(q), bias):
            scores = (q[part].mT @ k[part]).add_(bias)
            torch.amax(scores, dim=-1, keepdim=True, out=peaks[part])
            torch.matmul(v[part], scores.sub_(peaks[part]).exp2_().mT, out=sums[part])
        totals = sums[:, :, -1:]  # The row of ones in v has added up the weights.
        output = sums[:, :, :-1] / totals
        ctx.save_for_backward(q, k, v, bias, output, peaks.mT + totals.log2())
        return output

    @staticmethod
    @once_differentiable
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        q, k, v, bias, output, log_totals = ctx.saved_tensors
        grad = grad.contiguous()
        # An extra row lets a product subtract a number per query, which saves a pass over the scores each time.
        wide_q, wide_k = _append_row(q, -log_totals), _append_row(k, 1.0)
        wide_grad = _append_row(grad, -(grad * output).sum(2, keepdim=True))
        grad_q, grad_k, grad_v = q.new_empty(q.shape), k.new_empty(k.shape), k.new_empty(k.shape)
        grad_bias = torch.zeros_like(bias)
        for part in _chunks(len(q), bias):
            weights = (wide_q[part].mT @ wide_k[part]).add_(bias).exp2_()
            torch.matmul(grad[part], weights, out=grad_v[part])
            grad_scores = (wide_grad[part].mT @ v[part]).mul_(weights)
            torch.matmul(k[part], grad_scores.mT, out=grad_q[part])
            torch.matmul(q[part], grad_scores, out=grad_k[part])
            grad_bias += grad_scores[0] if len(grad_scores) == 1 else grad_scores.sum(0)
        return grad_q, grad_k.mul_(math.log(2)), grad_v, grad_bias


def _chunks(cells: int, bias: Tensor) -> list[slice]:
    step = max(1, CHUNK_SCORES // bias.numel())
    return [slice(start, start + step) for start in range(0, cells, step)]


def _append_row(x: Tensor, row: Tensor | float) -> Tensor:
    wide = x.new_empty(*x.shape[:2], x.shape[2] + 1, x.shape[3])
    wide[:, :, :-1], wide[:, :, -1:] = x, row
    return wide


def attend_fused(attention: WindowAttention, x: Tensor, window: tuple[int, ...], shift: tuple[int, ...]) -> Tensor:
    """For accelerators, where launches and memory traffic are the cost: many windows in one fused kernel."""
    batch, depth, height, width, channels = x.shape
    x = F.pad(x, (0, 0, 0, -width % window[2], 0, -height % window[1], 0, -depth % window[0]))
    size, tokens, head_width = x.shape[1:4], math.prod(window), channels // attention.num_heads
    if any(shift):
        x = x.roll([-step for step in shift], dims=(1, 2, 3))
    qkv = attention.qkv(window_partition(x, window))
    q, k, v = qkv.view(-1, tokens, 3, attention.num_heads, head_width).permute(2, 0, 3, 1, 4)
    q = q * attention.scale
    if any(shift):
        # The mask rides in eight more channels, whose product is 0 within a region and MASKED_SCORE across regions.
        # That leaves one bias for all windows, which the kernel broadcasts.
        regions = _regions(size, window, shift, x.device).to(q.dtype).repeat(batch, 1, 1)
        regions = regions[:, None].expand(-1, attention.num_heads, -1, -1)
        q, k = torch.cat([q, regions], dim=-1), torch.cat([k, (1 - regions) * MASKED_SCORE], dim=-1)
    q, k, v = (F.pad(part, (0, -part.shape[-1] % 8)) for part in (q, k, v))  # The kernel takes multiples of 8.
    bias = _position_bias(attention, attention.get_buffer("relative_position_index")[:tokens, :tokens])
    dropout = attention.attn_drop.p if attention.training else 0.0
    output = _attend_windows(q, k, v, bias[None].to(q.dtype), dropout)
    output = output[..., :head_width].transpose(1, 2).reshape(-1, *window, channels)
    x = window_reverse(output, window, [batch, *size])
    if any(shift):
        x = x.roll(shift, dims=(1, 2, 3))
    return attention.proj(x[:, :depth, :height, :width])


def _attend_windows(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, dropout: float) -> Tensor:
    """The kernel writes the bias's gradient for every window before it is summed, so it gets a part at a time."""
    parts = -(-len(q) * bias.numel() // FUSED_SCORES) if bias.requires_grad else 1
    attend = functools.partial(F.scaled_dot_product_attention, dropout_p=dropout, scale=1.0)
    if parts == 1:
        return attend(q, k, v, bias)
    chunks = zip(q.chunk(parts), k.chunk(parts), v.chunk(parts), strict=True)
    return torch.cat([attend(*chunk, _opaque(bias) if torch.compiler.is_compiling() else bias) for chunk in chunks])


@torch.library.custom_op("rankwise::opaque", mutates_args=())
def _opaque(x: Tensor) -> Tensor:
    """Keeps the compiler from fusing the parts' sums into one kernel, which would need all their gradients at once."""
    return x.clone()


_opaque.register_fake(torch.empty_like)
_opaque.register_autograd(lambda _, grad: _opaque(grad))


def _regions(size: torch.Size, window: tuple[int, ...], shift: tuple[int, ...], device: torch.device) -> Tensor:
    """One-hot (windows, tokens, 8): the axes on which the roll carried each token round the edge."""
    d, h, w = (torch.arange(length, device=device) >= length - step for length, step in zip(size, shift, strict=True))
    region = 4 * d.view(1, -1, 1, 1, 1) + 2 * h.view(-1, 1, 1) + w.view(-1, 1)
    return window_partition(region, window) == torch.arange(8, device=device)

"""Stands in for flash-linear-attention, which slime's hybrid models use and which needs a GPU.

Sequences lie end to end in a batch of one, and ``cu_seqlens`` has their bounds.
"""

from typing import Any

import torch
from torch.nn import functional
from transformers.models.qwen3_next import modeling_qwen3_next as hybrid

GatedNorm = hybrid.Qwen3NextRMSNormGated


class ShortConvolution(torch.nn.Conv1d):  # type: ignore[misc]
    """A causal convolution of each channel by itself, followed by SiLU."""

    def __init__(self, hidden_size: int, kernel_size: int, bias: bool) -> None:
        size = hidden_size
        super().__init__(size, size, kernel_size, padding=kernel_size - 1, groups=size, bias=bias)

    def forward(self, x: Any, cu_seqlens: Any) -> tuple[Any, None]:
        """Convolve each sequence of ``x``, which is [1, tokens, channels]."""
        weight, bias = self.weight.float(), None if self.bias is None else self.bias.float()
        parts = [
            self._conv_forward(part, weight, bias)[..., : part.shape[-1]]
            for part in x.float().transpose(1, 2).split(cu_seqlens.diff().tolist(), -1)
        ]
        return functional.silu(torch.cat(parts, -1)).transpose(1, 2).to(x.dtype), None


def gated_delta_rule(*qkv: Any, g: Any, beta: Any, cu_seqlens: Any, **options: Any) -> Any:
    """Apply Transformers' gated delta rule to each sequence, from an empty state."""
    lengths = cu_seqlens.diff().tolist()
    sequences = zip(*(each.split(lengths, 1) for each in (*qkv, g, beta)), strict=True)
    parts = [hybrid.torch_chunk_gated_delta_rule(*each, **options)[0] for each in sequences]
    return torch.cat(parts, 1), None

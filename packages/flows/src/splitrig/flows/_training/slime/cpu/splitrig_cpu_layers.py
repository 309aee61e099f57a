"""Implements layers of Transformer Engine in plain torch, with the names that slime exports."""

import importlib
from typing import Any

import torch
from torch.nn import functional


def _gain(config: Any, size: int) -> Any:
    """Return a new RMSNorm weight that changes nothing, and refuse any other kind of norm."""
    if config.normalization != "RMSNorm":
        raise ValueError("on a CPU, splitrig has only the RMSNorm")
    start = 0 if config.layernorm_zero_centered_gamma else 1
    weight = torch.nn.Parameter(torch.full([size], start, dtype=config.params_dtype))
    weight.sequence_parallel = config.sequence_parallel  # Megatron then sums the ranks' gradients
    return weight


def _normalised(hidden: Any, gain: Any, epsilon: float, adds_one: bool) -> Any:
    """Apply RMSNorm in float32, and return the result in the input's dtype."""
    scale = gain.float() + adds_one
    return functional.rms_norm(hidden.float(), gain.shape, scale, epsilon).to(hidden.dtype)


class Norm(torch.nn.Module):  # type: ignore[misc]
    """An RMSNorm layer."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.weight = _gain(config, hidden_size)
        self._settings = eps, config.layernorm_zero_centered_gamma

    def forward(self, hidden: Any) -> Any:
        return _normalised(hidden, self.weight, *self._settings)


def after_a_norm(linear: Any) -> type:
    """Return a subclass of a linear layer that applies an RMSNorm to its input first."""

    class NormLinear(linear):  # type: ignore[misc]
        """A linear layer with an RMSNorm of its own in front."""

        def __init__(self, input_size: int, *args: Any, config: Any, **options: Any) -> None:
            super().__init__(input_size, *args, config=config, **options)
            self.layer_norm_weight = _gain(config, input_size)
            self._settings = config.layernorm_epsilon, config.layernorm_zero_centered_gamma

        def forward(self, hidden: Any) -> Any:
            return super().forward(_normalised(hidden, self.layer_norm_weight, *self._settings))

    return NormLinear


class GroupedLinear(torch.nn.Module):  # type: ignore[misc]
    """A linear layer for each of this rank's experts, whose weights are ``weight0`` and so on."""

    def __init__(
        self,
        experts: int,
        inputs: int,
        outputs: int,
        *,
        config: Any,
        pg_collection: Any,
        **more: Any,
    ) -> None:
        super().__init__()
        if more["bias"] or pg_collection.expt_tp.size() > 1:
            raise ValueError("on a CPU, splitrig's experts have no bias and no tensor parallelism")
        self._groups = pg_collection
        for expert in range(experts):
            weight = torch.nn.Parameter(torch.zeros(outputs, inputs, dtype=config.params_dtype))
            # Megatron then averages its gradient only over the ranks that have this expert.
            weight.allreduce = config.expert_model_parallel_size == 1
            self.register_parameter(f"weight{expert}", weight)

    def forward(self, hidden: Any, tokens_per_expert: list[int]) -> tuple[Any, None]:
        """Multiply each expert's tokens, which lie end to end, by its weight."""
        pairs = zip(hidden.split(tokens_per_expert), self.parameters(), strict=True)
        return torch.cat([functional.linear(*pair) for pair in pairs]), None

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any, metadata: Any) -> Any:
        """Describe the weights to a checkpoint, as slices of one tensor of all ranks' experts."""
        sharded = importlib.import_module("megatron.core.dist_checkpointing").ShardedTensor
        weights, ranks, offsets = list(self.parameters()), self._groups.ep, sharded_offsets
        return {
            f"{prefix}weight{expert}": sharded.from_rank_offsets(
                f"{prefix}weight",
                weight,
                *offsets,
                (len(offsets), ranks.rank() * len(weights) + expert, ranks.size() * len(weights)),
                replica_id=(0, 0, self._groups.expt_dp.rank()),
                prepend_axis_num=len(offsets) + 1,
            )
            for expert, weight in enumerate(weights)
        }


class PackedAttention(torch.nn.Module):  # type: ignore[misc]
    """Causal attention within each of several sequences, which lie end to end."""

    def __init__(self, config: Any, softmax_scale: float | None = None, **_options: Any) -> None:
        super().__init__()
        if config.context_parallel_size > 1 or config.window_size:
            raise ValueError("on a CPU, splitrig's attention has no context parallelism or window")
        self._scale, self._dropout = softmax_scale, config.attention_dropout

    def forward(
        self, query: Any, key: Any, value: Any, _mask: Any, *, packed_seq_params: Any, **_more: Any
    ) -> Any:
        """Attend within each sequence.

        The query, key and value are [tokens, heads, size], and the result is [tokens, heads *
        size].
        """
        if self._dropout:  # the converter builds it so, and never calls it
            raise ValueError("on a CPU, splitrig's attention has no dropout")
        lengths = packed_seq_params.cu_seqlens_q.diff().tolist()
        split = (each.float().transpose(0, 1).split(lengths, 1) for each in (query, key, value))
        attended = [
            functional.scaled_dot_product_attention(
                *sequence, is_causal=True, scale=self._scale, enable_gqa=True
            )
            for sequence in zip(*split, strict=True)
        ]
        return torch.cat(attended, 1).transpose(0, 1).flatten(1).to(query.dtype)

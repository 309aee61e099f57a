"""The table of tiny models: for each architecture, its ``config.json`` and how it is seeded."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

PREFIX = "tiny:"  # no name on the Hub has a colon


@dataclass(frozen=True)
class Recipe:
    """All that ``build.py`` needs to write one model.

    In a ``peaked`` model attention and the output are sharp, so one wrong KV slot moves a logprob
    by whole nats. At Transformers' own scale, every token would look like any other.
    """

    config: Mapping[str, Any]
    peaked: bool = True
    norm_spread: float = 0.1  # no two norms are alike, so that one in another's place shows
    eagle: bool = False  # write a draft of the model for EAGLE, and not the model itself


VISION_TOKENS = {"vision_start": 3, "vision_end": 4, "image": 5, "video": 6}

_DENSE: dict[str, Any] = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,  # so that each of two ranks has several
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "dtype": "float32",
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}

# Weights in bfloat16 are the same numbers to a GPU's engines, a CPU's and the reference.
_SERVED = {"dtype": "bfloat16", "hidden_act": "silu", "rms_norm_eps": 1e-6}
_TWO_OF_EIGHT = {"num_experts_per_tok": 2, "norm_topk_prob": True, "moe_intermediate_size": 128}
_GATED_DELTA = {
    "num_hidden_layers": 4,
    "full_attention_interval": 2,  # so layers 0 and 2 have linear attention
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
VISION = {
    "depth": 2,
    "hidden_size": 128,
    "intermediate_size": 128,
    "hidden_act": "gelu_pytorch_tanh",
    "num_heads": 2,
    "in_channels": 3,
    "patch_size": 16,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
    "num_position_embeddings": 64,
}


def _config(model_class: str, model_type: str, **settings: Any) -> dict[str, Any]:
    """Return the dense model's config with these changes. A setting of None is left out."""
    config = {"architectures": [model_class], "model_type": model_type, **_DENSE, **settings}
    return {name: value for name, value in config.items() if value is not None}


def _with_vision(model_class: str, model_type: str, deepstack: list[int], **text: Any) -> Any:
    """Return the config of a model that has a small vision encoder beside these text settings."""
    rotated = text.get("partial_rotary_factor", 1.0)
    pairs = int(_DENSE["head_dim"] * rotated) // 2
    rope = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": rotated}
    rope |= {"mrope_interleaved": True, "mrope_section": [pairs // 2, pairs // 4, pairs // 4]}
    text = {**_DENSE, **_SERVED, **text, "model_type": f"{model_type}_text"}
    return {
        "architectures": [model_class],
        "model_type": model_type,
        **{name: text[name] for name in ("dtype", "tie_word_embeddings", "eos_token_id")},
        **{f"{name}_token_id": token for name, token in VISION_TOKENS.items()},
        "text_config": {**text, "rope_parameters": rope},
        "vision_config": {
            **VISION,
            "model_type": model_type,
            "out_hidden_size": text["hidden_size"],
            "deepstack_visual_indexes": deepstack,
        },
    }


ARCHITECTURES = {
    "llama": Recipe(_config("LlamaForCausalLM", "llama"), norm_spread=0),
    # For training, built like Qwen3-4B. slime's converter needs a layer for each of four ranks.
    "qwen3": Recipe(
        _config(
            "Qwen3ForCausalLM",
            "qwen3",
            num_hidden_layers=4,
            rms_norm_eps=1e-6,
            rope_theta=1000000,
            tie_word_embeddings=True,
            dtype="bfloat16",
        ),
        peaked=False,
    ),
    "qwen3-moe": Recipe(
        _config(
            "Qwen3MoeForCausalLM",
            "qwen3_moe",
            **_SERVED,
            rope_theta=10000.0,
            num_experts=4,
            num_experts_per_tok=2,
            norm_topk_prob=True,
            moe_intermediate_size=256,
        )
    ),
    # Multi-head latent attention, in the sizes that the GPU kernels take.
    "deepseek-v3": Recipe(
        _config(
            "DeepseekV3ForCausalLM",
            "deepseek_v3",
            **_SERVED,
            **_TWO_OF_EIGHT,
            num_hidden_layers=3,
            num_attention_heads=4,
            head_dim=None,
            q_lora_rank=128,
            kv_lora_rank=512,
            qk_nope_head_dim=128,
            qk_rope_head_dim=64,
            v_head_dim=128,
            rope_theta=10000.0,
            first_k_dense_replace=1,
            moe_layer_freq=1,
            n_routed_experts=8,
            n_shared_experts=1,
            n_group=2,
            topk_group=1,
            topk_method="noaux_tc",
            scoring_func="sigmoid",
            routed_scaling_factor=1.5,
        )
    ),
    # Every other layer sees a sliding window, which SGLang keeps in a pool of its own.
    "gpt-oss": Recipe(
        _config(
            "GptOssForCausalLM",
            "gpt_oss",
            **_SERVED,
            num_hidden_layers=4,
            layer_types=["sliding_attention", "full_attention"] * 2,
            sliding_window=24,
            attention_bias=True,
            num_local_experts=8,
            num_experts_per_tok=2,
            intermediate_size=128,
            swiglu_limit=7.0,
            rope_parameters={"rope_type": "default", "rope_theta": 10000.0},
        )
    ),
    # Hybrids: every other layer keeps a recurrent state in place of KV.
    "qwen3-next": Recipe(
        _config(
            "Qwen3NextForCausalLM",
            "qwen3_next",
            **_SERVED,
            **_GATED_DELTA,
            **_TWO_OF_EIGHT,
            num_experts=8,
            shared_expert_intermediate_size=128,
            decoder_sparse_step=1,
            mlp_only_layers=[],
            rope_theta=10000.0,
        )
    ),
    "qwen3.5": Recipe(
        _with_vision(
            "Qwen3_5ForConditionalGeneration",
            "qwen3_5",
            [],
            **_GATED_DELTA,
            num_key_value_heads=1,  # so that two ranks are more than it has
        )
    ),
    "qwen3-vl": Recipe(_with_vision("Qwen3VLForConditionalGeneration", "qwen3_vl", [0])),
}
# The same, with a layer for multi-token prediction.
ARCHITECTURES |= {
    f"{name}-mtp": Recipe({**ARCHITECTURES[name].config, "num_nextn_predict_layers": 1})
    for name in ("deepseek-v3", "qwen3-next")
}
# The same, with so many experts that each of eight ranks lacks most of them.
ARCHITECTURES["deepseek-v3-wide"] = Recipe(
    {**ARCHITECTURES["deepseek-v3"].config, "n_routed_experts": 48, "num_experts_per_tok": 4}
)

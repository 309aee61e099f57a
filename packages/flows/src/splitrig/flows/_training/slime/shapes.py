"""Turns a model's ``config.json`` into the flags that describe it to Megatron."""

from collections.abc import Mapping
from typing import Any

from splitrig.flows._training.base import TrainFlags, train_flags

# Qwen3-4B, as slime's script for it has it. A model of an unknown kind gets these.
_QWEN3 = """
--swiglu --num-layers 36 --hidden-size 2560 --ffn-hidden-size 9728 --num-attention-heads 32
--group-query-attention --num-query-groups 8 --use-rotary-position-embeddings --disable-bias-linear
--normalization RMSNorm --norm-epsilon 1e-6 --rotary-base 1000000 --vocab-size 151936
--kv-channels 128 --qk-layernorm
"""
_EXPERTS = """
--moe-grouped-gemm --moe-token-dispatcher-type alltoall --moe-router-dtype fp32
--moe-aux-loss-coeff 0 --moe-router-score-function softmax
"""
_HYBRID = """
--use-gated-attention --attention-output-gate --apply-layernorm-1p --spec slime_plugins.models"""
_KINDS = {
    "qwen3": "",
    "qwen3_moe": _EXPERTS,
    "qwen3_next": f"{_EXPERTS} --moe-shared-expert-gate {_HYBRID}.qwen3_next get_qwen3_next_spec",
    "qwen3_5": f"{_HYBRID}.qwen3_5 get_qwen3_5_spec",
    "deepseek_v3": f"""{_EXPERTS} --multi-latent-attention --no-rope-fusion --mscale 1.0
        --mscale-all-dim 1.0 --rotary-scaling-factor 1 --moe-router-score-function sigmoid
        --moe-router-pre-softmax --moe-router-enable-expert-bias --moe-router-bias-update-rate 0
        --moe-router-load-balancing-type seq_aux_loss""",
}
# The flag for each key of config.json.
_SIZES = {
    "num_hidden_layers": "--num-layers",
    "hidden_size": "--hidden-size",
    "intermediate_size": "--ffn-hidden-size",
    "num_attention_heads": "--num-attention-heads",
    "num_key_value_heads": "--num-query-groups",
    "rms_norm_eps": "--norm-epsilon",
    "rope_theta": "--rotary-base",
    "partial_rotary_factor": "--rotary-percent",
    "vocab_size": "--vocab-size",
    "head_dim": "--kv-channels",
    "num_experts": "--num-experts",
    "num_experts_per_tok": "--moe-router-topk",
    "moe_intermediate_size": "--moe-ffn-hidden-size",
    "shared_expert_intermediate_size": "--moe-shared-expert-intermediate-size",
}
_OF_DEEPSEEK = {
    "q_lora_rank": "--q-lora-rank",
    "kv_lora_rank": "--kv-lora-rank",
    "qk_nope_head_dim": "--qk-head-dim",
    "qk_rope_head_dim": "--qk-pos-emb-head-dim",
    "v_head_dim": "--v-head-dim",
    "factor": "--rotary-scaling-factor",
    "n_routed_experts": "--num-experts",
    "n_group": "--moe-router-num-groups",
    "topk_group": "--moe-router-group-topk",
    "routed_scaling_factor": "--moe-router-topk-scaling-factor",
}


def shape_flags(config: Mapping[str, Any], *, on_gpus: bool) -> TrainFlags:
    """Return Megatron's flags for a model, which its conversion and its training both get."""
    flags = train_flags(_QWEN3.split())
    if (kind := config.get("model_type")) in _KINDS:
        flags |= train_flags(_KINDS[kind].split()) | _sizes(config, flags)
    if kind == "deepseek_v3":
        del flags["--group-query-attention"], flags["--num-query-groups"]
    if not on_gpus:
        return flags | {"--no-rope-fusion": [], "--no-gradient-accumulation-fusion": []}
    return flags | ({"--moe-permute-fusion": []} if "--num-experts" in flags else {})


def _sizes(config: Mapping[str, Any], usual: TrainFlags) -> TrainFlags:
    """Return the flags of a model's sizes, where they differ from the ``usual`` ones."""
    deepseek, tied = config["model_type"] == "deepseek_v3", config.get("tie_word_embeddings")
    config = config.get("text_config") or config
    config = {**(config.get("rope_parameters") or config.get("rope_scaling") or {}), **config}
    flags: TrainFlags = {} if tied else {"--untie-embeddings-and-output-weights": []}
    for key, flag in (_SIZES | (_OF_DEEPSEEK if deepseek else {})).items():
        known = float(str(usual[flag][0])) if flag in usual else None
        if isinstance(value := config.get(key), int | float) and value != known:
            flags[flag] = [str(value).removesuffix(".0")]
    if deepseek or config["model_type"] == "qwen3_next":  # a list lets saved layers differ
        dense = config.get("first_k_dense_replace", 0)
        layers = [int(layer >= dense) for layer in range(config["num_hidden_layers"])]
        flags["--moe-layer-freq"] = [str(layers).replace(" ", "")]
    if shared := config.get("n_shared_experts"):
        flags["--moe-shared-expert-intermediate-size"] = [shared * config["moe_intermediate_size"]]
    return flags

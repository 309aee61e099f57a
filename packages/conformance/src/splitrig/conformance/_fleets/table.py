"""The built-in configurations, in the order in which a run plays them."""

import dataclasses
from typing import Any

from splitrig.conformance._fleets.configurations import ASKED, DENSE, STAGING, Configuration

_MLA, _WINDOW, _HYBRID = "tiny:deepseek-v3", "tiny:gpt-oss", "tiny:qwen3-next"
_KV = ("lengths", "prefixes")
_TRANSFER = (*_KV, "batches", "fragments", "aborts")
_STATE = (*_KV, "fragments", "retraction", "aborts", "updates", "pauses")  # they move or keep it
_RANKS = ("lengths", "writes", "storms")  # in which ranks must agree on what has failed
_FAILURES = ("gateways", "lone_aborts", "storms", "writes", "messages")
_DRAFTED = (*_KV, "batches", "stops", "sampling", "grammars", "streaming")
_EAGLE = (
    *("--speculative-algorithm", "EAGLE", "--speculative-eagle-topk", "1"),
    *("--speculative-num-steps", "3", "--speculative-num-draft-tokens", "4"),
)
_SIDES = {"": ("prefill", "decode"), "_prefill": ("prefill",), "_decode": ("decode",)}
_SHAPES: dict[str, dict[str, Any]] = {
    "1_to_2": {"fields": {"decode_tp": 2}},
    "2_to_1": {"fields": {"prefill_tp": 2}},
    "other_backend": {"other_backend": True},
}
_TWO_RANKS = {"prefill_tp": 2, "decode_tp": 2}
_STAGES = {"prefill_args": ["--pp-size", "2"]}
_HICACHE = ("--enable-hierarchical-cache", "--hicache-ratio", "4")
_ON_THE_HOST = ("--disaggregation-decode-retraction-backup", "host_pool")
_IN_FILES = ("--hicache-storage-backend", "file", "--hicache-ratio", "4")
_NO_MLA = "designed for non-MLA models"
_EVENTS = '{"publisher": "zmq", "endpoint": "inproc://events"}'
_WITH_MTP: dict[str, Any] = {"model": f"{_MLA}-mtp", "fits": "an MTP layer", "draft": True}
_WITH_VISION: dict[str, Any] = {"model": "tiny:qwen3-vl", "fits": "vision"}


def _both(*args: str) -> dict[str, Any]:
    """Return the fields that give both roles these arguments."""
    return {"prefill_args": args, "decode_args": args}


_CHECKSUMS = _both("--disaggregation-enable-kv-checksum")


def _staged(**fields: Any) -> dict[str, Any]:
    """Return these fields, and those that turn staging buffers on. Decode's is soon full."""
    env = {STAGING: "1", "SGLANG_DISAGG_STAGING_POOL_SIZE_MB": "1"}
    return {"prefill_env": env, "decode_env": env, **fields}


_CHOOSY = (
    Configuration(
        "other_backend_1_to_2",
        (*_KV, "writes"),
        decode_cache=True,
        fields={"decode_tp": 2},
        other_backend=True,
    ),
    Configuration("pipeline", (*_RANKS, "prefixes"), fields=_STAGES),
    Configuration(
        "pipeline_2_by_2", ["lengths"], fields=_STAGES | {"prefill_tp": 2}, usual_on=["cpu"]
    ),
    Configuration(
        "staging",
        (*_RANKS, "prefixes", "known_faults"),
        fields=_staged(prefill_tp=2, prefill_args=["--kv-events-config", _EVENTS]),
        refusal=_NO_MLA,
    ),
    Configuration(
        "staging_other_backend",
        (*_KV, "writes"),
        decode_cache=True,
        fields=_staged(decode_tp=2, **_CHECKSUMS),  # which unequal ranks must not compare
        refusal=_NO_MLA,
        other_backend=True,
    ),
    Configuration(
        "optimistic",
        ("lengths", "gateways", "optimism", "storms"),
        fields={"prefill_args": ["--optimistic-prefill-attempts", "1"]},
    ),
    *(
        Configuration(
            name, ["lengths"], fields={"prefill_args": args}, refusal=why, usual_on=["cpu"]
        )
        for name, args, why in (
            ("unequal_pages", ["--page-size", "32"], "Page size mismatch"),
            ("unequal_kv_types", ["--kv-cache-dtype", "bfloat16"], "KV cache dtype mismatch"),
        )
    ),
    Configuration("role_switch", ["switches"], fields=_both("--enable-pd-role-switch")),
    Configuration("checksums", (*_KV, "checksums"), decode_cache=True, fields=_CHECKSUMS),
    Configuration(
        "hicache",
        (*_KV, "evictions", "kv_events"),
        prefill_pool=448,
        fields={"prefill_args": [*_HICACHE, "--kv-events-config", _EVENTS]},
    ),
    Configuration(
        "decode_hicache",
        (*_KV, "evictions"),
        decode_cache=True,
        prefill_pool=448,
        fields=_both(*_HICACHE) | {"decode_args": [*_HICACHE, *_ON_THE_HOST]},
    ),
    Configuration(
        "parsers",
        ("parsers", "openai", "hidden_states", "known_faults"),
        fields=_both(
            *("--reasoning-parser", "qwen3", "--tool-call-parser", "qwen"),
            "--enable-return-hidden-states",
        ),
    ),
)

_USUAL = (
    Configuration("both_caches", decode_cache=True),
    Configuration(
        "overlap", but=("hang_ups", "too_long", "messages", "kills"), fields={"overlap": True}
    ),
    Configuration(
        "other_backend", (*_TRANSFER, *_FAILURES, "kills", "known_faults"), other_backend=True
    ),
    Configuration(
        "decode_cache",
        (*_KV, "too_long", "known_faults"),
        prefill_cache=False,
        decode_cache=True,
        page=4,
        prefill_pool=448,
    ),
    Configuration("tp_1_to_2", (*_RANKS, "messages"), fields={"decode_tp": 2}),
    Configuration("tp_2_to_1", _RANKS, fields={"prefill_tp": 2}),
    *(dataclasses.replace(one, choosy=True) for one in _CHOOSY),
    Configuration(
        "speculative",
        _DRAFTED,
        fields=_both(*_EAGLE),
        model=DENSE,
        draft=True,
        draft_model=f"{DENSE}+eagle",
        usual_on=["cuda"],
    ),
    Configuration("mla", _STATE, decode_cache=True, model=_MLA),
    Configuration("window", (*_STATE, "writes"), but=["pauses"], model=_WINDOW),
    Configuration("hybrid", (*_STATE, "writes"), model=_HYBRID),
    Configuration("mla_2_to_1", _KV, model=_MLA, **_SHAPES["2_to_1"]),
    Configuration("hybrid_1_to_2", _KV, model=_HYBRID, **_SHAPES["1_to_2"]),
    Configuration(
        "hybrid_other_backend_2_to_1",
        ["lengths"],
        model=_HYBRID,
        other_backend=True,
        **_SHAPES["2_to_1"],
    ),
    Configuration(
        "hybrid_staging_one_kv_head", ["lengths"], model="tiny:qwen3.5", fields=_staged(decode_tp=2)
    ),
    Configuration(
        "hybrid_overlap",
        ("lengths", "known_faults"),
        model="tiny:qwen3.5",
        fields={"overlap": True},
    ),
    Configuration(
        "dp_round_robin",
        ("gateways", "known_faults"),
        fields={"prefill_tp": 2, "prefill_args": ["--load-balance-method", "round_robin"]},
        model=_MLA,
        dp_attention=["prefill"],
    ),
    Configuration(
        "mtp_dp_attention",
        ("lengths", "batches", "gateways", "known_faults"),
        # FlashAttention, as on a Hopper GPU. With Triton's backend it meets a known fault.
        fields=_both(*_EAGLE)
        | _TWO_RANKS
        | {"decode_args": (*_EAGLE, "--attention-backend", "fa3")},
        dp_attention=("prefill", "decode"),
        **_WITH_MTP,
    ),
)

_OF_ARCHITECTURES = (
    Configuration("window_caches", (*_STATE, "known_faults"), decode_cache=True, model=_WINDOW),
    Configuration(
        "window_triton",
        (*_KV, "known_faults"),
        model=_WINDOW,
        fields=_both("--attention-backend", "triton"),
    ),
    *(
        Configuration(f"{name}_{shape}", _KV, model=model, **settings)
        for name, model in (("mla", _MLA), ("window", _WINDOW), ("hybrid", _HYBRID))
        for shape, settings in _SHAPES.items()
    ),
    Configuration("hybrid_one_kv_head", _KV, model="tiny:qwen3.5", fields={"decode_tp": 2}),
    Configuration("hybrid_pipeline", _KV, model="tiny:qwen3.5", fields=_STAGES),
    Configuration(
        "experts",
        ("lengths", "batches", "routed_experts", "known_faults"),
        model="tiny:qwen3-moe",
        fits="experts",
        fields=_both("--enable-return-routed-experts"),
    ),
)

_OF_FEATURES = (
    *(
        Configuration(
            f"dp_attention{suffix}",
            _KV,
            fields={f"{role}_tp": 2 for role in roles},
            model=_MLA,
            fits="" if suffix else "MLA",
            dp_attention=roles,
        )
        for suffix, roles in _SIDES.items()
    ),
    Configuration(
        "mtp",
        (*_DRAFTED, "retraction", "known_faults"),
        but=["sampling"],
        fields=_both(*_EAGLE),
        **_WITH_MTP,
    ),
    Configuration(
        "mtp_dp_triton",
        ["known_faults"],
        fields={"decode_tp": 2, "decode_args": (*_EAGLE, "--attention-backend", "triton")},
        model=f"{_MLA}-mtp",
        dp_attention=["decode"],
    ),
    Configuration("mtp_decode", _KV, fields={"decode_args": _EAGLE}, **_WITH_MTP),
    Configuration("hybrid_mtp", _KV, fields=_both(*_EAGLE), model=f"{_HYBRID}-mtp", draft=True),
    Configuration(
        "ngram",
        ("batches", "known_faults"),
        fields=_both(
            "--speculative-algorithm", "NGRAM", "--speculative-ngram-max-bfs-breadth", "1"
        ),
    ),
    Configuration("data_parallel", _KV, fields={"decode_args": ["--dp-size", "2"]}),
    Configuration(
        "late_allocation",
        ("lengths", "gateways", "optimism", "storms", "messages"),
        fields=_both("--disaggregation-decode-allocation-policy", "prefill_complete"),
    ),
    Configuration(
        "offload",
        (*_KV, "retraction"),
        fields={"decode_args": ["--disaggregation-decode-enable-offload-kvcache", *_IN_FILES]},
        storage=True,
    ),
    Configuration(
        "mooncake_options",
        ("lengths", "fragments"),
        fields={
            "prefill_env": {
                "SGLANG_MOONCAKE_SEND_AUX_TCP": "1",
                "SGLANG_MOONCAKE_MAX_TRANSFER_BATCH_INDICES": "2",
            }
        },
    ),
    Configuration(
        "host_retraction",
        ("retraction", "aborts"),
        fields={"decode_args": ["--disaggregation-decode-retraction-backup", "host_pool"]},
    ),
    Configuration(
        "lora",
        ("adapters", "known_faults"),
        decode_cache=True,
        model=DENSE,
        adapters={"first": 16, "second": 8},
    ),
    Configuration("vision", (*_KV, "images", "known_faults"), **_WITH_VISION),
    Configuration("vision_encoder", ["images"], encoder=True, **_WITH_VISION),
    Configuration(
        "fp8_kv",
        (*_KV, "retraction"),
        fields=_both("--kv-cache-dtype", "fp8_e4m3") | {"spare_gpus": 1},
    ),
)

_OF_SHAPES = (
    Configuration("other_backend_caches", decode_cache=True, other_backend=True),
    Configuration("other_backend_2_to_1", _KV, **_SHAPES["2_to_1"], other_backend=True),
    Configuration("tp_1_to_2_caches", _KV, decode_cache=True, fields={"decode_tp": 2}),
    Configuration("tp_2_to_2", _TRANSFER, fields=_TWO_RANKS),
    Configuration("no_cache", _TRANSFER, prefill_cache=False),
    Configuration("page_1", (*_TRANSFER, "retraction"), page=1),
    Configuration("two_and_two", _KV, fields={"prefill": 2, "decode": 2}),
    Configuration(ASKED, ["lengths"]),
    Configuration("mini_router", (*_KV, "batches", "streaming"), fields={"router": "mini"}),
)

CONFIGURATIONS = {one.name: one for one in _USUAL} | {
    one.name: dataclasses.replace(one, usual_on=())
    for one in (*_OF_ARCHITECTURES, *_OF_FEATURES, *_OF_SHAPES)
    if all(one.name != usual.name for usual in _USUAL)
}

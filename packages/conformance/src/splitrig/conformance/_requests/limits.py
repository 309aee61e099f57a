"""Reads the limits that running engines really have, and says which rounds do not fit them.

A user's flags, or whoever started an attached fleet, may have chosen other limits than a
configuration's own. Requests are drawn for those that the engines report.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from splitrig.conformance._fleets.configurations import LARGEST_CHUNK, Configuration
from splitrig.conformance._requests.steps import Send, options_of

# Past this, the reference would take long, and so would the fleet's other users.
_LARGEST_POOL = 4096
_SCALED_TO_THE_POOL = ("fragments", "retraction", "too_long", "lone_aborts")
_LATE = "prefill_complete"


class Limits:
    """The limits of a running fleet, from each role's answer to ``/server_info``."""

    def __init__(self, prefill: Mapping[str, Any], decode: Mapping[str, Any]) -> None:
        self._prefill, self._decode = prefill, decode
        self.chunk = max(0, prefill.get("chunked_prefill_size") or 0)  # 0: prompts are not cut
        self.attention = decode.get("decode_attention_backend") or decode.get("attention_backend")
        self.backend = str(decode.get("disaggregation_transfer_backend")).removesuffix("_tcp")
        self._pools = [int(info.get("max_total_num_tokens") or 0) for info in (prefill, decode)]
        self._small = min(self._pools) > 0 and self._pools[1] <= _LARGEST_POOL

    def features(self) -> list[str]:
        """Name the features that these engines run with, of those that have code of their own."""
        prefill, decode = self._prefill, self._decode
        facts = {
            "overlap": not decode.get("disable_overlap_schedule"),
            "decode cache": not decode.get("disable_radix_cache"),
            "NIXL": self.backend == "nixl",
            "unequal TP": prefill.get("tp_size") != decode.get("tp_size"),
            "pipeline": (prefill.get("pp_size") or 1) > 1,
            "DP attention": any(
                side.get("enable_dp_attention") or (side.get("attn_dp_size") or 1) > 1
                for side in (prefill, decode)
            ),
            "speculation": decode.get("speculative_algorithm"),
            "HiCache": prefill.get("enable_hierarchical_cache"),
            "host retraction": decode.get("disaggregation_decode_retraction_backup") == "host_pool",
            "LoRA": decode.get("lora_paths"),
            "encoder": prefill.get("language_only"),
            "fp8 KV": str(decode.get("kv_cache_dtype")).startswith("fp8"),
            "parsers": decode.get("reasoning_parser") or decode.get("tool_call_parser"),
            "routed experts": decode.get("enable_return_routed_experts"),
            "hidden states": decode.get("enable_return_hidden_states"),
            "optimistic prefill": prefill.get("optimistic_prefill_attempts"),
            "late allocation": decode.get("disaggregation_decode_allocation_policy") == _LATE,
            "role switch": all(side.get("enable_pd_role_switch") for side in (prefill, decode)),
            "checksums": all(s.get("disaggregation_enable_kv_checksum") for s in (prefill, decode))
            and prefill.get("tp_size") == decode.get("tp_size"),
            "offload": decode.get("disaggregation_decode_enable_offload_kvcache"),
            "KV events": prefill.get("kv_events_config"),
        }
        return [feature for feature, holds in facts.items() if holds]

    def applied_to(self, planned: Configuration, state: bool = False) -> Configuration:
        """Return the configuration with the engines' limits, where requests can reach those."""
        page = int(self._decode.get("page_size") or 1)
        return dataclasses.replace(
            planned,
            prefill_cache=not self._prefill.get("disable_radix_cache"),
            decode_cache=not self._decode.get("disable_radix_cache"),
            page=page,
            chunk=self.chunk if 0 < self.chunk <= LARGEST_CHUNK else max(planned.chunk, 2 * page),
            prefill_pool=self._pools[0] if self._small else planned.prefill_pool,
            decode_pool=self._pools[1] if self._small else planned.decode_pool,
            draft=self._decode.get("speculative_algorithm") not in (None, "NGRAM"),
            overlap=not self._prefill.get("disable_overlap_schedule"),
            state=state,
            rank_by_room=self._prefill.get("load_balance_method") == "follow_bootstrap_room",
            one_writer="pipeline" not in self.features()
            and (self._prefill.get("tp_size") or 1) <= (self._decode.get("tp_size") or 1),
            late_allocation="late allocation" in self.features(),
            prefill_replicas=_replicas(self._prefill),
            decode_replicas=_replicas(self._decode),
        )

    def obstacle(self, scenario: str, sends: Sequence[Send]) -> str:
        """Say why these engines cannot be given these requests, or return an empty text."""
        if scenario in _SCALED_TO_THE_POOL and not self._small:
            return f"it fills decode's KV pool, which here has over {_LARGEST_POOL} tokens"
        if scenario in ("evictions", "kv_events") and not 0 < self._pools[0] <= _LARGEST_POOL:
            return f"it fills prefill's KV pool, which here has over {_LARGEST_POOL} tokens"
        if any(send.too_long_for for send in sends) and (
            self._prefill.get("allow_auto_truncate") or self._decode.get("allow_auto_truncate")
        ):
            return "--allow-auto-truncate cuts a prompt that is too long"
        longest = [info.get("max_req_input_len") for info in (self._prefill, self._decode)]
        room = min(filter(None, longest), default=None)
        needed = max((_length(send) for send in sends if not send.too_long_for), default=0)
        if room is not None and needed >= room:
            return f"it has a request of {needed} tokens, and the engines take under {room}"
        return ""


def _replicas(info: Mapping[str, Any]) -> int:
    """Return an engine's ranks of data parallelism, of either kind."""
    return max(int(info.get(key) or 1) for key in ("dp_size", "attn_dp_size"))


def _length(send: Send) -> int:
    """Return the tokens of a request's longest prompt and its answer, as far as it names them."""
    options = options_of(send)
    prompts = options.get("input_ids") or [[]]
    longest = len(prompts) if isinstance(prompts[0], int) else max(map(len, prompts))
    return longest + int(options.get("max_new_tokens") or 0)

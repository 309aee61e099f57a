"""Guesses which configurations execute a statement, from the words in and around it."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from splitrig.conformance._fleets.configurations import Configuration
from splitrig.conformance._trees.change import Statement

# For each feature: a pattern for the names of its configurations, and one for its code in SGLang.
_FEATURES = {
    "other_backend": r"nixl",
    "mla|mtp|dp_attention|dp_round": r"mla|deepseek",
    "window": r"swa|sliding|gpt_?oss",
    "hybrid": r"mamba|gdn|linear|qwen3_?(next|5)",
    "_to_|staging|one_kv_head": r"tp_size|tp_rank|slice|hetero",
    "staging": r"staging",
    "pipeline": r"(\b|_)pp(\b|_)|pipeline",
    "optimistic": r"optimistic|prefill_attempt",
    "role_switch": r"role_?switch",
    "checksums": r"checksum",
    "hicache": r"hicache|hiradix|hierarchical|kv_?event",
    "decode_hicache": r"decode.*(hicache|hiradix)",
    "parsers": r"parser|function_call|reasoning|hidden_states",
    "speculative|mtp": r"speculative|spec_|draft|mtp|nextn",
    "speculative": r"llama_eagle",
    "ngram": r"ngram",
    "dp_|data_parallel": r"(\b|_)dp(\b|_)|data_?parallel",
    "data_parallel": r"launch_dp_schedulers",
    "overlap": r"overlap",
    "triton": r"triton_?(attn)?_?backend",
    "experts": r"routed_?experts|qwen3_?moe",
    "offload": r"offload",
    "lora": r"lora",
    "vision": r"multimodal|(\b|_)mm_|image|vision|_vl\b",
    "encoder": r"encode_(server|receiver)|/encoder/|language_only",
    "fp8": r"fp8",
    "late_allocation": r"allocation_policy|prefill_complete",
    "mooncake_options": r"aux_?(data_)?(to_)?tcp|aux_data|batch_indices",
    "host_retraction": r"host_pool|retraction_backup",
    "page_1": r"page_size == 1",
}


def _shown_by(statements: Iterable[Statement]) -> Counter[frozenset[str]]:
    """Count statements by the features that their words show."""
    return Counter(
        frozenset(key for key, code in _FEATURES.items() if re.search(code, own.context))
        for own in statements
    )


def _features(configuration: Configuration) -> set[str]:
    return {key for key in _FEATURES if re.search(key, configuration.name)}


def likelihoods(
    configurations: Sequence[Configuration], statements: Sequence[Statement]
) -> Counter[str]:
    """Return a score by name: a statement votes for each that suits it, and again for the best."""
    votes = Counter[str]()
    for shown, count in _shown_by(statements).items():
        suited = (one for one in configurations if set() < _features(one) <= shown)
        votes.update(dict.fromkeys((one.name for one in suited), count))
        votes[_best(configurations, shown).name] += count
    return votes


def worth_adding(
    others: Sequence[Configuration], played: Sequence[Configuration], missed: Sequence[Statement]
) -> list[Configuration]:
    """Return those of ``others`` that suit a missed statement in a way that no played one did.

    The one for the most statements comes first.
    """
    votes = Counter[str]()
    for shown, count in _shown_by(missed).items():
        new = [
            one
            for one in others
            if not any(_features(one) & shown <= _features(old) for old in played)
        ]
        if new:
            votes[_best(new, shown).name] += count
    return sorted((one for one in others if votes[one.name]), key=lambda one: -votes[one.name])


def _best(configurations: Sequence[Configuration], shown: frozenset[str]) -> Configuration:
    """Return the first configuration that has the most of these features, and the fewest others."""
    return max(
        configurations, key=lambda c: (len(_features(c) & shown), -len(_features(c) - shown))
    )

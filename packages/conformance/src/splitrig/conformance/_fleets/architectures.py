"""The kinds of state that engines keep for a model, and the triggers that each cannot meet."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Architecture:
    """Models whose engines keep and move the same kind of state."""

    name: str
    has: Callable[[Mapping[str, Any]], object]  # of a model's config.json
    cannot_meet: Mapping[str, Collection[str]] = field(default_factory=dict)  # by trigger, where
    state: bool = False  # whether prefill sends anything beside its pages of KV

    def can_meet(self, scenario: str, trigger: str, features: Collection[str]) -> bool:
        """Tell whether a right fleet of this architecture meets a trigger in a scenario."""
        places = {scenario, *(f"{scenario} with {feature}" for feature in features)}
        return places.isdisjoint(self.cannot_meet.get(trigger, ()))


_DECODE_HIT = "prefix hit on decode"
ARCHITECTURES = (
    # A recurrent state is cached only every so many tokens, so short prefixes are computed anew.
    Architecture(
        "hybrid",
        lambda config: config.get("linear_key_head_dim"),
        {
            "gap in prefill's pages alone": ["fragments"],
            "gap in decode's pages alone": ["fragments with decode cache"],
            _DECODE_HIT: ["prefixes", "updates"],
        },
        state=True,
    ),
    Architecture("MLA", lambda config: config.get("kv_lora_rank")),
    # Decode keeps only the end of a window, in which the prompts of `updates` find no hit.
    Architecture(
        "window",
        lambda config: "sliding_attention" in (config.get("layer_types") or ()),
        {_DECODE_HIT: ["updates"]},
        state=True,
    ),
    Architecture("dense", lambda config: True),
)


# What some configurations need of a model, by the settings in its config that show it.
_TRAITS = {
    "experts": ("num_experts_per_tok",),
    "an MTP layer": ("num_nextn_predict_layers", "mtp_num_hidden_layers"),
    "vision": ("vision_config",),
}


def architecture_of(config: Mapping[str, Any]) -> Architecture:
    """Return the first row that fits a model's ``config.json``."""
    return next(row for row in ARCHITECTURES if row.has(config.get("text_config") or config))


def traits_of(config: Mapping[str, Any]) -> set[str]:
    """Return the name of a model's architecture, and those of its other traits."""
    settings = {**config, **(config.get("text_config") or {})}
    traits = {trait for trait, keys in _TRAITS.items() if any(map(settings.get, keys))}
    return {architecture_of(config).name, *traits}

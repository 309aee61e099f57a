"""The scenarios. Each is a file whose ``rounds`` draws steps for a configuration, and a check."""

from splitrig.conformance._scenarios import (
    aborts,
    adapters,
    batches,
    checksums,
    choices,
    evictions,
    fragments,
    gateways,
    grammars,
    hang_ups,
    hidden_states,
    images,
    kills,
    kv_events,
    lengths,
    lone_aborts,
    messages,
    openai,
    optimism,
    options,
    parsers,
    pauses,
    prefixes,
    retraction,
    routed_experts,
    sampling,
    stops,
    storms,
    streaming,
    switches,
    too_long,
    updates,
    writes,
)

KNOWN_FAULTS, FUZZ = "known_faults", "fuzz"  # checks whose rounds come from elsewhere
_OF_FEATURES = (
    *(evictions, adapters, images, routed_experts, hidden_states, parsers),
    *(optimism, switches, checksums, kv_events),
)
SCENARIOS = {
    module.__name__.rpartition(".")[2]: module.rounds
    for module in (
        lengths,
        batches,
        fragments,
        prefixes,
        stops,
        options,
        sampling,
        grammars,
        streaming,
        choices,
        openai,
        retraction,
        aborts,
        hang_ups,
        too_long,
        updates,
        pauses,
        gateways,
        lone_aborts,
        storms,
        writes,
        messages,
        *_OF_FEATURES,
        kills,
    )
}
# By scenario, the feature that a fleet must have for it, or the trait that its model must.
NEEDS: dict[str, str] = {m.__name__.rpartition(".")[2]: m.NEEDS for m in _OF_FEATURES}

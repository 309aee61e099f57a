"""The checks of ``external_pd`` on weights, each a pure function of what was recorded."""

import statistics

from splitrig.flows._checks.oracle import FLOAT32_WORST_GAP, agreement, gaps, in_float32
from splitrig.flows._core.flow import Finding, Seen
from splitrig.flows._trainers.training import ROLLOUTS

CLOSER = 100
_FIRST_VERSION = "default"


def deltas_published(seen: Seen) -> Finding:
    deltas = seen["deltas"]
    for version in range(1, ROLLOUTS + 1):
        delta = deltas.get(str(version), {"error": "it was not looked for"})
        if "error" in delta:
            return Finding(False, f"version {version} is not whole: {delta['error']}", deltas)
        if not delta["tensors"] or not delta["wire_bytes"]:
            return Finding(False, f"version {version} changes no tensor", deltas)
    sizes = ", ".join(f"{delta['wire_bytes'] / 1e6:.3g}" for delta in deltas.values())
    return Finding(True, f"versions 1 to {ROLLOUTS} are whole: {sizes} MB", {"versions": deltas})


def engines_at_version(seen: Seen) -> Finding:
    final = {name: engine["weight_version"] for name, engine in seen["engines_after"].items()}
    replies = seen["rollout_versions"]
    rollouts = replies and [sorted(set(map(str, versions))) for versions in replies]
    details = {"engines": final, "rollouts": rollouts}
    if final.keys() != seen["engines"].keys():
        return Finding(False, f"only {', '.join(final) or 'no engine'} answered", details)
    for name, version in final.items():
        if version != str(ROLLOUTS):
            return Finding(False, f"{name} reports version {version}, not {ROLLOUTS}", details)
    if rollouts is None:
        summary = f"every engine reports {ROLLOUTS}; only the final version shows outside slime"
        return Finding(True, summary, details)
    expected = [[_FIRST_VERSION], *([str(version)] for version in range(1, ROLLOUTS))]
    carried = ", ".join("+".join(versions) or "nothing" for versions in rollouts)
    if rollouts != expected:
        wanted = ", ".join(version for (version,) in expected)
        return Finding(False, f"the rollouts' replies carried {carried}, not {wanted}", details)
    return Finding(True, f"every engine reports {ROLLOUTS}; rollouts carried {carried}", details)


def checkpoint_exact(seen: Seen) -> Finding:
    found = seen["checkpoints"]
    if "error" in found:
        return Finding(False, found["error"])
    expected, source = found["expected"], found["expected_from"]
    for name, engine in seen["engines_after"].items():
        if engine["model_path"] != found["local_dir"]:
            return Finding(False, f"{name} loaded {engine['model_path']}, not the local checkpoint")
    hosts = found.get("hosts") or {"": found["local"]}
    details = {"tensors": len(expected), "differing": [], "compared_with": source}
    for host, local in hosts.items():
        wrong = sorted(key for key in {*local, *expected} if local.get(key) != expected.get(key))
        if wrong or not expected:
            summary = f"{len(wrong)} of {len(expected)} tensors{host and f' on {host}'} differ"
            summary += f" from {source}" + (f", such as {wrong[0]}" if wrong else "")
            return Finding(False, summary, {**details, "differing": wrong[:20]})
    where = f", on {' and on '.join(hosts)}" if "hosts" in found else ""
    summary = f"all {len(expected)} tensors equal {source}, byte for byte{where}"
    return Finding(True, summary, details)


def serves_new_weights(seen: Seen) -> Finding:
    by_logprobs = in_float32(seen["engines"]) and "sums_first" not in seen
    return _by_logprobs(seen) if by_logprobs else _by_checksums(seen)


def _by_logprobs(seen: Seen) -> Finding:
    probes, reference = seen["probes_after"], seen["reference_after"]
    last, before = (statistics.fmean(gaps(probes, reference[key])) for key in ("last", "before"))
    details = {"method": "logprobs", "gap_to_last": last, "gap_to_before": before}
    gap = f"mean gap {last:.1e} to version {ROLLOUTS}, {before:.1e} to version {ROLLOUTS - 1}"
    # `before > 0`: equal versions tell nothing. The bound: far from both is not close to either.
    if before > 0 and before >= CLOSER * last and last <= FLOAT32_WORST_GAP:
        return Finding(True, f"logprobs follow the last version: {gap}", details)
    return Finding(False, f"logprobs are not {CLOSER} times closer to the last: {gap}", details)


def _by_checksums(seen: Seen) -> Finding:
    """Rounding hides one small step in the logprobs, so ask each engine what it holds."""
    first, last, fresh = (seen[f"sums_{when}"] for when in ("first", "last", "fresh"))
    changed = {}
    for name in seen["engines"]:
        changed[name] = sum(last[name][key] != value for key, value in first[name].items())
        details = {"method": "weights_checker", "tensors_changed": changed}
        if not changed[name]:
            return Finding(False, f"{name} still holds the weights that it started with", details)
        if last[name] != fresh[name]:
            summary = f"{name} held other weights than a fresh load of the replayed deltas gives"
            return Finding(False, summary, details)
    # A loader that spoils a tensor would spoil it in the fresh load too.
    near = agreement(gaps(seen["probes_after"], seen["reference_after"]["last"]), float32=False)
    summary = (
        "each engine's /weights_checker sums differ from its first ones, and equal those after "
        f"a fresh load of the replayed deltas; logprobs {'match' if near.ok else 'differ from'} "
        f"that replay: {near.summary}"
    )
    return Finding(near.ok, summary, {**details, **near.details})

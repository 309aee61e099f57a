"""Holds the evidence and the checks by which ``external_pd`` follows weights to the engines."""

import statistics
from dataclasses import dataclass
from typing import Any

from splitrig.flows import Finding
from splitrig.flows.checks import (
    FLOAT32_WORST_GAP,
    EngineFacts,
    Origin,
    Probed,
    Review,
    gaps,
    replies_right,
)
from splitrig.pdserver import Generation

Sums = dict[str, dict[str, str]]  # engine -> tensor -> checksum

CLOSER = (
    100  # how many times closer to the last version the logprobs must be than to the one before
)
_LISTED = 5
_FIRST_VERSION = "default"


@dataclass(frozen=True)
class Trained:
    """Evidence of the engines' state and answers after training, and of who served each rollout."""

    engines_after: dict[str, EngineFacts]
    probes_after: list[Generation]
    rollout_versions: list[list[str | None]]  # by rollout, the version of each reply
    last_version: int
    due: list[int] | None = None  # by rollout; by default the one of the step before
    older_allowed: bool = False  # whether a rollout may also carry versions before the due one
    # As the engines themselves noted, which the simulator does not:
    origins: list[list[Origin]] | None = None  # by rollout
    loaded: dict[str, list[str]] | None = None  # the versions that each engine took
    untraced: int = 0  # tokens of the samples that no engine noted


@dataclass(frozen=True)
class Published:
    """Evidence of the weight deltas that the trainer published."""

    deltas: dict[str, dict[str, Any]]  # by version: the fields of a DeltaInfo, or "error"
    last_version: int
    sync: str = "delta"
    still: int = 0  # how many of the first versions need not change a tensor


@dataclass(frozen=True)
class Checkpoints:
    """Evidence of each tensor's digest in the engines' checkpoint and in the expected one.

    If either could not be read, ``error`` says why.
    """

    error: str = ""
    local_dir: str = ""  # that the engines must have loaded; empty after a broadcast
    hosts: dict[str, dict[str, str]] | None = None  # "" is this host
    expected: dict[str, str] | None = None
    expected_from: str = ""
    sole: bool = False  # whether the trainer wrote no other copy of what it sent


@dataclass(frozen=True)
class Served:
    """Evidence of which weights the engines serve after training.

    The version "before" is scored only where logprobs can tell it from the last.
    """

    reference_after: dict[str, list[list[float]]]  # by the "last" version, and the one "before"
    review: Review  # of the last probes, by the last version
    sums_first: Sums | None = None
    sums_last: Sums | None = None
    sums_fresh: Sums | None = None  # after loading the last version as splitrig rebuilt it


def deltas_published(seen: Published) -> Finding:
    """Check that every training step published a whole delta that changes some tensor."""
    if seen.sync != "delta":
        return Finding.skipped(
            f"--sync {seen.sync} makes no deltas; versions_whole takes its place"
        )
    deltas = seen.deltas
    for version in range(1, seen.last_version + 1):
        delta = deltas.get(str(version), {"error": "it was not looked for"})
        if "error" in delta:
            return Finding(False, f"version {version} is not whole: {delta['error']}", deltas)
        if version > seen.still and not (delta["tensors"] and delta["wire_bytes"]):
            return Finding(False, f"version {version} changes no tensor", deltas)
    sizes = _listed([f"{delta['wire_bytes'] / 1e6:.3g}" for delta in deltas.values()])
    summary = f"versions 1 to {seen.last_version} are whole: {sizes} MB"
    return Finding(True, summary, {"versions": deltas})


def _listed(items: list[str]) -> str:
    """Join items with commas, leaving out the middle of a long list."""
    return ", ".join(items if len(items) <= _LISTED else [*items[: _LISTED - 2], "...", items[-1]])


def final_versions(first: Probed, seen: Trained) -> Finding:
    """Check that after training every engine reports the last version."""
    final = {name: engine.weight_version for name, engine in seen.engines_after.items()}
    details, last = {"engines": final}, str(seen.last_version)
    if final.keys() != first.engines.keys():
        return Finding(False, f"only {', '.join(final) or 'no engine'} answered", details)
    for name, version in final.items():
        if version != last:
            return Finding(False, f"{name} reports version {version}, not {last}", details)
    return Finding(True, f"every engine reports {last}", details)


def engines_at_version(first: Probed, seen: Trained) -> Finding:
    """Check the engines' last version, and that each rollout was served by the one that was due."""
    final = final_versions(first, seen)
    origins = seen.origins or [[] for _ in seen.rollout_versions]
    rollouts = [
        sorted({*map(str, said), *(origin.version for origin in noted)})
        for said, noted in zip(seen.rollout_versions, origins, strict=True)
    ]
    summary, details = final.summary, {**final.details, "rollouts": rollouts}
    if not final.ok:
        return Finding(False, summary, details)
    labels = [_FIRST_VERSION, *map(str, range(1, seen.last_version + 1))]
    carried = ["+".join(versions) or "nothing" for versions in rollouts]
    left_out = []
    for number, due in enumerate(seen.due or range(seen.last_version)):
        got = rollouts[number] if number < len(rollouts) else []
        if not got or not {*got} <= {*labels[0 if seen.older_allowed else due : due + 1]}:
            summary = f"the replies of rollout {number + 1} carried version "
            summary += f"{'+'.join(got) or 'nothing'}, not {labels[due]}"
            return Finding(False, f"{summary}, so the engines had not loaded it", details)
        if got != [labels[due]]:
            left_out = ["a limit on the age of tokens that rollouts carried over"]
    if fault := _by_the_engines(seen):
        return Finding(False, fault, details)
    if seen.untraced:
        left_out.append(f"prefill's version for {seen.untraced} tokens that no engine noted")
    if left_out:
        details["left_out"] = left_out
    return Finding(True, f"{summary}; rollouts carried {_listed(carried)}", details)


def _by_the_engines(seen: Trained) -> str | None:
    """Return a fault that only the engines' own notes show, since a reply has decode's version."""
    for number, origins in enumerate(seen.origins or (), 1):
        for origin in (each for each in origins if each.prefill_version != each.version):
            return (
                f"in rollout {number}, {origin.prefill} computed prompts with version "
                f"{origin.prefill_version} while {origin.decode} served version {origin.version}"
            )
    for name, loaded in (seen.loaded or {}).items():
        for version in (v for v in range(1, seen.last_version + 1) if str(v) not in loaded):
            return f"{name} was never given version {version}"
    return None


def checkpoint_exact(seen: Trained, found: Checkpoints) -> Finding:
    """Check that the checkpoint which the engines loaded equals the trainer's, byte for byte."""
    if not ((hosts := found.hosts or {}) or found.sole):
        return Finding(False, found.error)
    expected, source = found.expected or {}, found.expected_from
    for name, engine in seen.engines_after.items():
        if found.local_dir and engine.model_path != found.local_dir:
            return Finding(False, f"{name} loaded {engine.model_path}, not {found.local_dir}")
    if found.sole and found.local_dir:
        return Finding(True, "every engine loaded the very checkpoint that the trainer published")
    if found.sole:
        return Finding.skipped(
            "the trainer writes no checkpoint to compare with; serves_new_weights holds every "
            "engine to the tensors that were read back"
        )
    details = {"tensors": len(expected), "differing": [], "compared_with": source}
    for host, local in hosts.items():
        wrong = sorted(key for key in {*local, *expected} if local.get(key) != expected.get(key))
        if wrong or not expected:
            summary = f"{len(wrong)} of {len(expected)} tensors{host and f' on {host}'} differ"
            summary += f" from {source}" + (f", such as {wrong[0]}" if wrong else "")
            return Finding(False, summary, {**details, "differing": wrong[:20]})
    where = f", on {' and on '.join(hosts)}" if any(hosts) else ""
    summary = f"all {len(expected)} tensors equal {source}, byte for byte{where}"
    return Finding(True, summary, details)


def serves_new_weights(trained: Trained, seen: Served) -> Finding:
    """Check that the engines compute with the last version of the weights."""
    version, probes = trained.last_version, [probe.logprobs for probe in trained.probes_after]
    found = {label: gaps(probes, right) for label, right in seen.reference_after.items()}
    held = _by_logprobs(found, version) if seen.sums_first is None else _by_checksums(seen)
    if held.ok and "before" in found:
        held = _by_logprobs(found, version)
    # Checksums miss a loader that spoils a tensor in a fresh load too, so the replies must match.
    if held.ok and not (replies := replies_right(seen.review)).ok:
        return Finding(False, f"by version {version}, {replies.summary}", replies.details)
    if not held.ok and (plotted := [gap for answer in seen.review.gaps for gap in answer]):
        summary = f"{held.summary}; worst gap {max(plotted):.1e} to version {version}"
        return Finding(False, summary, held.details)
    return held


def _by_logprobs(found: dict[str, list[float]], version: int) -> Finding:
    """Check that the served logprobs are far closer to the last version than to the one before."""
    last, before = (statistics.fmean(found[key]) for key in ("last", "before"))
    details = {"method": "logprobs", "gap_to_last": last, "gap_to_before": before}
    gap = f"mean gap {last:.1e} to version {version}, {before:.1e} to version {version - 1}"
    # Equal versions prove nothing, and nor do logprobs that are far from both.
    if before > 0 and before >= CLOSER * last and last <= FLOAT32_WORST_GAP:
        return Finding(True, f"logprobs follow the last version: {gap}", details)
    return Finding(
        False, f"logprobs are not {CLOSER} times closer to the last version: {gap}", details
    )


def _by_checksums(seen: Served) -> Finding:
    """Check that each engine's tensor checksums changed, and equal those of a fresh load."""
    first, last, fresh = seen.sums_first or {}, seen.sums_last or {}, seen.sums_fresh or {}
    changed = {}
    for name in first:
        changed[name] = sum(last[name][key] != value for key, value in first[name].items())
        details = {"method": "weights_checker", "tensors_changed": changed}
        if not changed[name]:
            return Finding(False, f"{name} still holds the weights that it started with", details)
        if last[name] != fresh[name]:
            wrong = [key for key, value in last[name].items() if fresh[name].get(key) != value]
            summary = f"{name} held other weights than a fresh load of the last version gives"
            summary += f", in {_listed([key.partition('/')[2] for key in wrong])}"
            return Finding(False, summary, details)
    summary = (
        "each engine's own checksums differ from its first ones, and equal those after "
        "a fresh load of the last version, which the replies match"
    )
    return Finding(True, summary, details)

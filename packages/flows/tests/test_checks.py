"""Each check passes a sound record, and fails the fault that it exists for."""

import copy
from dataclasses import fields

import pytest

from splitrig.flows._builtin import _weight_checks as weights
from splitrig.flows._builtin.external_pd import external_pd
from splitrig.flows._core.evidence import judge, key_of
from splitrig.flows._core.shared_checks import Left, Rdma, nothing_left, rdma_used
from splitrig.flows._record.events import End, Event, Seen, Start
from splitrig.flows._record.result import summarise, to_json
from splitrig.flows._training.checks import Agreement, Moved, Rewards
from splitrig.flows.checks import Probed, Review

LOGPROBS = [-0.5, -1.25, -2.0]


def engine(mode, version, path):
    facts = {"mode": mode, "dtype": "float32", "weight_version": version, "model_path": path}
    return {"url": "", **facts}


def answer():
    tokens = {"text": "", "input_ids": [1], "output_ids": [2, 3, 4], "temperature": 0}
    return {**tokens, "logprobs": list(LOGPROBS), "weight_version": None}


def shifted(by):
    return [[value + by for value in LOGPROBS]]


def sums(value):
    return {"prefill-0": {"0/w": value}, "decode-0": {"0/w": value}}


REVIEW = {"faults": [], "limits": {}, "gaps": [[1e-6] * 3]}
FAULTS = [{"kind": "logprob", "text": "it is off", "answer": 0}]
SOUND = {
    "engines": {f"{role}-0": engine(role, "default", "/base") for role in ("prefill", "decode")},
    "engines_after": {f"{role}-0": engine(role, "3", "/local") for role in ("prefill", "decode")},
    "probes": [answer()],
    **REVIEW,
    "review": copy.deepcopy(REVIEW),
    "probes_after": [answer()],
    "reference_after": {"last": shifted(1e-6), "before": shifted(0.03)},
    "deltas": {version: {"tensors": 2, "wire_bytes": 900} for version in "123"},
    "last_version": 3,
    "rollout_versions": [["default"] * 16, ["1"] * 16, ["2"] * 16],
    "checkpoints": {
        "local_dir": "/local",
        "hosts": {"here": {"a": "11", "b": "22"}},
        "expected": {"a": "11", "b": "22"},
        "expected_from": "the export",
    },
    "trainer_gaps": [{"tokens": 9, "mean": 1e-6, "worst": 1e-5}],
    "trainer_limits": {},
    "moves": [{"tensors": 2, "furthest": {"a": 1e-6}, "unmoved": [], "reach": 1e-6}],
    "rewards_before": [0.0] * 64,
    "rewards_after": [1.0] * 64,
    "rdma_before": {"mlx5_0:1": 10, "mlx5_1:1": None},
    "rdma_after": {"mlx5_0:1": 99, "mlx5_1:1": None},
    "kv_bytes": 80,
    "left": {
        "processes": 9,
        "ports": 26,
        "gpus": 0,
        "remains": {"processes": [], "ports": [], "leases": []},
    },
}
KINDS = (Probed, Review, weights.Trained, weights.Published, weights.Served, Rdma, Left)
KINDS += (Agreement, Moved, Rewards)
GONE = object()
ROUNDED = [
    ("engines/decode-0/dtype", "bfloat16"),
    ("sums_first", sums("old")),
    ("sums_last", sums("new")),
    ("sums_fresh", sums("new")),
]


def result_of(*changes, last=End):
    seen = copy.deepcopy(SOUND)
    for path, value in changes:
        *parents, key = (int(k[1:]) if k[0] == "#" else k for k in path.split("/"))
        holder = seen
        for parent in parents:
            holder = holder[parent]
        if value is GONE:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(value)
    values = {
        kind: {f.name: seen[f.name] for f in fields(kind) if f.name in seen} for kind in KINDS
    }
    values[weights.Checkpoints] = seen["checkpoints"]
    evidence = [Seen(key=key_of(kind), value=value) for kind, value in values.items() if value]
    checks = {**external_pd.checks, "rdma_used": rdma_used, "nothing_left": nothing_left}
    for name in ("versions_whole", "resumed_samples", "experts_replayed", "restart_caught_up"):
        del checks[name]  # of other modes, which test_sync_checks.py has
    start = Start(id="x", flow="external_pd", checks=list(checks))
    return to_json(summarise([start, *judge(evidence, checks), last()]))


def failures(*changes):
    result = result_of(*changes)
    failed = [check["name"] for check in result["checks"] if not check["ok"]]
    assert result["verdict"] == ("fail" if failed else "pass")
    return failed


def test_a_sound_record_passes_by_either_proof():
    assert failures() == failures(*ROUNDED) == []


@pytest.mark.parametrize(
    ("check", "changes"),
    [
        ("kv_transfer", [("faults", FAULTS)]),
        ("kv_transfer", [("engines/decode-0/mode", "null")]),
        ("kv_transfer", [("probes/#0/logprobs", [-0.5])]),
        ("kv_transfer", [("probes", []), ("gaps", [])]),
        ("kv_transfer", [("gaps", [])]),
        ("kv_transfer", [(field, GONE) for field in REVIEW]),
        ("deltas_published", [("deltas/2", GONE)]),
        ("deltas_published", [("deltas/3", {"error": "a shard is missing"})]),
        ("deltas_published", [("deltas/1/tensors", 0)]),
        ("engines_at_version", [("engines_after/prefill-0/weight_version", "2")]),
        ("engines_at_version", [("engines_after/decode-0", GONE)]),
        ("engines_at_version", [("rollout_versions/#2/#15", "1")]),
        ("engines_at_version", [("rollout_versions/#2", GONE)]),
        ("engines_at_version", [("rollout_versions/#1", [])]),
        ("checkpoint_exact", [("checkpoints/hosts/here/b", "23")]),
        ("checkpoint_exact", [("checkpoints/hosts/here/b", GONE)]),
        ("checkpoint_exact", [("checkpoints/hosts/here/c", "33")]),
        ("checkpoint_exact", [("checkpoints/hosts/here", {}), ("checkpoints/expected", {})]),
        ("checkpoint_exact", [("checkpoints", {"error": "no such directory"})]),
        ("checkpoint_exact", [("engines_after/decode-0/model_path", "/base")]),
        ("serves_new_weights", [("reference_after/before", shifted(5e-5))]),
        ("serves_new_weights", [("reference_after/last", shifted(0.03))]),
        ("serves_new_weights", [("reference_after", {"last": shifted(0), "before": shifted(0)})]),
        (
            "serves_new_weights",
            [("reference_after", {"last": shifted(0.02), "before": shifted(9)})],
        ),
        ("serves_new_weights", [("probes_after/#0/logprobs/#0", "nan")]),
        ("serves_new_weights", [*ROUNDED, ("sums_last", sums("old")), ("sums_fresh", sums("old"))]),
        ("serves_new_weights", [*ROUNDED, ("sums_last/decode-0", {"0/w": "version 2"})]),
        ("serves_new_weights", [*ROUNDED, ("review/faults", FAULTS)]),
        ("serves_new_weights", [("review/faults", FAULTS)]),
        ("rdma_used", [("rdma_after/mlx5_0:1", 10)]),
        ("rdma_used", [("rdma_after/mlx5_0:1", None)]),
        ("rdma_used", [("rdma_after/mlx5_0:1", 89)]),
        ("nothing_left", [("left/remains/processes", [4242])]),
        ("nothing_left", [("left/remains/ports", [20000])]),
        ("nothing_left", [("left/remains/leases", ["a lease"])]),
        ("nothing_left", [("left", GONE)]),
    ],
)
def test_a_fault_fails_its_own_check_and_no_other(check, changes):
    assert failures(*changes) == [check]


def test_a_record_that_stops_short_is_never_green():
    result = result_of(last=Event)
    assert (result["verdict"], result["error"]["kind"]) == ("fail", "killed")

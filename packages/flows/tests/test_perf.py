"""``pd_perf``, with times that the tests make up."""

import contextlib
import dataclasses
import itertools
import math
import random
from types import SimpleNamespace

import pytest
from flow_support import SIM, failures, run_flow

from splitrig.flows import Run
from splitrig.flows._builtin.perf import flow, load
from splitrig.flows._builtin.perf.load import Timing
from splitrig.flows._builtin.perf.ratios import LOOKS
from splitrig.pdserver import RequestError


def compare(folder, monkeypatch, seconds, **flags):
    """``seconds`` gets whether the tree is the new one. Gives the result and the turns."""
    tree, turns = folder / "old" / "sglang", []
    tree.mkdir(parents=True)
    for name in ("__init__.py", "launch_server.py"):
        (tree / name).touch()

    def time_fleet(_run, plan, _seed):
        turns.append("new" if plan.spec.sglang_src is None else "old")
        return Timing(*seconds(turns[-1] == "new"))

    monkeypatch.setattr(Run, "fleet", lambda _, plan: contextlib.nullcontext(plan))
    monkeypatch.setattr(flow, "time_fleet", time_fleet)
    return run_flow("pd_perf", folder, **SIM, against=tree.parent, **flags), turns


def test_a_tree_that_is_as_fast_passes_at_the_first_look_on_a_host_that_slows_down(
    tmp_path, monkeypatch
):
    clock = itertools.count(100)
    result, turns = compare(tmp_path, monkeypatch, lambda _: [next(clock)] * 3)
    assert (result["verdict"], turns) == ("pass", ["new", "old", "old", "new"] * 2)


@pytest.mark.parametrize(
    ("flags", "failed"), [({}, ["time_between_tokens", "throughput"]), ({"slower": 35}, [])]
)
def test_a_tree_that_is_surely_slower_fails(tmp_path, monkeypatch, flags, failed):
    result, _ = compare(tmp_path, monkeypatch, lambda new: [1, *[1 + 0.3 * new] * 2], **flags)
    assert list(failures(result)) == failed
    assert "as 0.769 (99%" in result["checks"][2]["evidence"]["summary"]


def test_noise_makes_it_measure_longer_and_then_is_no_verdict(tmp_path, monkeypatch):
    noise = itertools.cycle([0.5, 2])
    result, turns = compare(
        tmp_path, monkeypatch, lambda new: [next(noise) if new else 1] * 3, pairs=8
    )
    assert (result["verdict"], len(turns)) == ("unfit", 16)
    assert "noise still hides" in result["error"]["message"]


def verdicts(slower, noise, pairs=24):
    draw, found = random.Random(0), []
    for _ in range(300):
        seen = flow.Timings(1.1, old=[])
        while not (len(seen.new) in LOOKS and seen.decided()) and len(seen.new) < pairs:
            for side, mean in ((seen.new, slower), (seen.old, 1)):
                side.append(Timing(*[mean * math.exp(draw.gauss(0, noise))] * 3))
        found.append(seen.ratio("throughput").within(1.1))
    return found


def test_repeated_looks_seldom_give_a_wrong_verdict_even_at_the_limit():
    assert verdicts(1.1, 0.05).count(False) <= 9
    assert set(verdicts(1.0, 0.04)) == {True}
    assert set(verdicts(1.3, 0.08)) == {False}


def test_by_default_it_measures_long_enough_for_shared_cores():
    noise = 0.09  # of a turn, on a virtual machine with busy neighbours
    assert verdicts(1.0, noise).count(None) > 30
    assert verdicts(1.0, noise, flow.Comparison.pairs).count(True) >= 295


def timed(monkeypatch, seconds):
    """``seconds`` gets a request's tokens. Gives the timing, and the time that it took."""
    now = 0

    def gather(calls, *_):
        nonlocal now
        took = [call() for call in calls]
        now += max(took)
        return took

    monkeypatch.setattr(load, "time", SimpleNamespace(perf_counter=lambda: now))
    monkeypatch.setattr(load, "_ask", lambda _router, _prompt, tokens: seconds(tokens))
    run = SimpleNamespace(watch=SimpleNamespace(gather=gather))
    return load.time_fleet(run, {"router": SimpleNamespace(client=None)}, "seed"), now


@pytest.mark.parametrize(("step", "least", "most"), [(0.001, 6, 6.2), (1, 130, 130)])
def test_a_fast_fleet_is_timed_for_seconds_and_a_slow_one_once(monkeypatch, step, least, most):
    timing, took = timed(monkeypatch, lambda tokens: step * tokens)
    assert dataclasses.astuple(timing) == pytest.approx((step, step, step / 8))
    assert least <= took <= most


def test_a_stall_in_one_request_of_four_counts(monkeypatch):
    stalls = itertools.cycle([0, 0, 0, 46])
    timing, _ = timed(monkeypatch, lambda tokens: tokens + (next(stalls) if tokens == 24 else 0))
    assert timing.between_tokens == 1.5


@pytest.mark.parametrize("stream", ['data: {"meta_info": {"completion_tokens": 3}}\n\n', "", "{}"])
def test_an_answer_that_is_cut_short_is_not_a_fast_one(stream):
    with pytest.raises(RequestError, match="a request for 24 tokens"):
        load._ask(SimpleNamespace(post=lambda *_, **__: stream), [1], 24)


@pytest.mark.slow
def test_alone_it_records(tmp_path):
    result = run_flow("pd_perf", tmp_path, **SIM)
    assert result["verdict"] == "pass"
    assert all("compared with nothing" in c["evidence"]["summary"] for c in result["checks"][:3])

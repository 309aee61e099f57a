"""How a round is watched and audited, on scripted engines. The session planted uses real ones."""

import itertools
import threading
import types
from collections import Counter

import numpy as np
import pytest

from splitrig.conformance._fleets import lookout
from splitrig.conformance._fleets.engines import Census, FleetFault
from splitrig.conformance._fleets.flight import Flight
from splitrig.conformance._plugin import audit, kv_events
from splitrig.conformance._requests.steps import CHAT, RESPONSES, Gateway, Send
from splitrig.conformance._verdicts.trial import _faults_of
from splitrig.conformance._verdicts.twins import twin_faults


class Scripted:
    """Engines that hold requests in queues until one of the calls in ``ends_on`` comes."""

    still_seconds = 0.05

    def __init__(self, flights, held, ends_on):
        self.flights, self.held, self.ends_on, self.calls = flights, held, ends_on, []
        self.working = iter(())

    def census(self, order="", rid=None):
        self._note(order)
        return Census(
            held=dict.fromkeys(self.held, 0),
            struck={flight.rid for flight in self.flights if flight.send.fault},
            working=next(self.working, False),
        )

    def abort(self, rid, at=None):
        self._note(f"abort at {at}")

    def _note(self, call):
        self.calls.append(call)
        if call in self.ends_on:
            self.held = []
            for flight in self.flights:
                flight.ended = True


@pytest.fixture
def watch(monkeypatch):
    monkeypatch.setattr(lookout, "_CLOSELY", 0)

    def watch(fault, queues, ends_on, *, beside=(), working=0, **options):
        flights = [Flight(Send({}, fault=fault, **options), "a", []), *beside]
        engines = Scripted(flights, [(queue, "a") for queue in queues], ends_on)
        engines.working = itertools.repeat(True, working)
        engines.still_seconds = 60 if ends_on else 0.05
        played = lookout.Played(flights)
        lookout.Lookout(engines, played).until_replies()
        return [fault.kind for fault in played.faults], engines.calls

    return watch


def test_a_request_whose_write_failed_must_end_within_so_many_steps(watch):
    kinds, calls = watch("kv_write.fails", ["decode.transfer"], ["skip_time", "abort at None"])
    assert (kinds, "abort at None" in calls) == (["stranded"], True)
    assert lookout.PROMPT <= len(calls) <= lookout.PROMPT + 4


def test_steps_in_which_a_write_is_under_way_do_not_count(watch):
    _, calls = watch("kv_write.fails", ["decode.transfer"], ["abort at None"], working=100)
    assert len(calls) > 100 + lookout.PROMPT


@pytest.mark.parametrize(
    ("fault", "queue"),
    [("status_message.lost", "decode.transfer"), ("ack_message.lost", "decode.releasing")],
)
def test_a_timeout_is_right_where_nothing_else_tells(watch, fault, queue):
    assert watch(fault, [queue], ["skip_time", "abort at None"])[0] == []


def test_the_clock_stays_while_a_sound_request_is_open(watch):
    sound = Flight(Send({}), "b", [])
    with pytest.raises(FleetFault, match="no engine took a step"):
        watch("status_message.lost", ["decode.transfer"], [], beside=[sound])


def test_pages_must_not_wait_for_a_timeout_when_nothing_was_lost(watch):
    kinds, calls = watch("kv_write.late", ["decode.releasing"], ["skip_time"], abort_at="decode")
    assert kinds == ["released_by_timeout"]
    assert calls.index("abort at decode") < calls.index("release") < calls.index("skip_time")


@pytest.mark.parametrize(
    ("after", "due"), [({("prefill.sending", "a"): 1}, None), ({("decode.running", "a"): 3}, 3)]
)
def test_only_decode_tells_how_many_tokens_a_request_had_when_its_abort_arrived(after, due):
    flight = Flight(Send({}, abort_after=0), "a", [])
    watcher = lookout.Lookout(Scripted([flight], [], []), lookout.Played([flight]))
    for held in ({("prefill.sending", "a"): 1, ("decode.transfer", "a"): 0}, after):
        watcher._follow_up(Census(held=held))
    assert flight.due_to_end_at == due


def test_pages_must_be_kept_while_a_write_may_land(watch):
    assert watch("kv_write.late", ["prefill.sending"], ["release"])[0] == ["freed_under_write"]
    assert watch("kv_write.late", ["decode.transfer"], ["release"])[0] == []


def test_an_aborted_request_must_leave_prefills_queue_before_its_turn(watch):
    kinds, _ = watch("batch.late", ["prefill.waiting"], ["release"], abort_at="decode")
    assert kinds == ["stranded"]


def test_a_second_half_waits_until_the_first_side_has_its_own(monkeypatch):
    monkeypatch.setattr(lookout, "_CLOSELY", 0)
    for held, tags in ([], set()), ([("prefill.bootstrap", "a")], {"prefill first"}):
        flight = Flight(Send({}, direct=Gateway("prefill")), "a", [], gap=threading.Event())
        engines = Scripted([flight], held, [])
        watching = lookout.Lookout(engines, lookout.Played([flight]))
        watching.until(lambda _, gap=flight.gap: gap.is_set(), "hang", "")
        assert (flight.tags, len(engines.calls) > lookout.PROMPT) == (tags, not held)


def test_an_abort_in_a_storm_is_sent_once_and_must_be_obeyed(monkeypatch):
    monkeypatch.setattr(lookout, "_CLOSELY", 0)
    flight = Flight(Send({}, abort_after=1), "a", [])
    engines = Scripted([flight], [("decode.running", "a")], [])
    watching = lookout.Lookout(engines, lookout.Played([flight]))
    watching.until(lambda _: len(engines.calls) > 9, "hang", "")
    flight.events = [{"meta_info": {"finish_reason": {"type": "length"}, "completion_tokens": 9}}]
    assert engines.calls.count("abort at decode") == 1
    assert [fault.kind for fault in _faults_of(flight)] == ["abort_ignored"]


def test_the_audit_finds_a_room_in_any_table(monkeypatch):
    monkeypatch.setattr(audit, "rooms", {77: "a;", 88: "b;"})
    thing = types.SimpleNamespace
    manager = thing(by_peer={"peer": {77}}, pairs=[(88, 0)], sizes=[1, 2], others={5: "c;"})
    scheduler = thing(
        disaggregation_mode=thing(value="decode"),
        disagg_queue=thing(kv_manager=manager, pending=[thing(req=thing(rid="b;"))]),
        req_to_metadata_buffer_idx_allocator=thing(size=4, available_size=lambda: 3),
        disagg_metadata_buffers=thing(bootstrap_room=np.array([[0], [77]])),
    )
    found = {(text.split()[4], rid) for _, text, rid in audit.leftovers(scheduler)}
    assert found == {
        ("by_peer", "a;"),
        ("pairs", "b;"),
        ("pending", "b;"),
        ("has", ""),
        ("still", "a;"),
    }


def test_kv_events_build_the_index_that_a_router_would():
    index = kv_events._Index(None, prompts=[(1, 2, 3, 4, 5)])

    def store(block, parent, tokens):
        event = {"block_hashes": [block], "parent_block_hash": parent, "token_ids": tokens}
        index.take({"type": "BlockStored", "block_size": 2, **event})

    store(10, None, [1, 2])
    store(11, 10, [3, 4])
    index.take({"type": "BlockRemoved", "block_hashes": [10], "medium": "CPU_PINNED"})
    assert (Counter(index.sizes).total(), index.wrong) == (4, [])
    index.take({"type": "BlockRemoved", "block_hashes": [11]})
    store(12, None, [3, 4])
    assert (set(index.sizes), len(index.wrong)) == ({10, 12}, 1)


@pytest.mark.parametrize(
    ("reused", "meta", "wrong"),
    [
        ((32, 16), {"cached_tokens": 32, "cached_tokens_details": {"device": 16, "host": 16}}, 0),
        ((0, 16), {"cached_tokens": 16}, 0),
        ((32, 0), {"cached_tokens": 31}, 1),
        ((32, 0), {"cached_tokens": 32, "cached_tokens_details": {"device": 31}}, 1),
    ],
)
def test_cached_tokens_are_those_that_a_cache_had(reused, meta, wrong):
    reply = {"meta_info": {"finish_reason": {"type": "length"}, **meta}}
    flight = Flight(Send({}), "a", [], [reply], 200, ended=True, reused=reused)
    assert [fault.kind for fault in _faults_of(flight)] == ["cached_tokens"] * wrong


@pytest.mark.parametrize(
    ("text", "tokens", "lead", "wrong"),
    [("a b", 2, 1.0, False), ("a c", 2, 1.0, True), ("a b", 3, 1.0, True), ("c", 2, 1e-5, False)],
)
def test_a_response_must_say_what_its_twin_does(text, tokens, lead, wrong):
    messages = [{"role": "user", "content": "x"}]
    rows = [{"top_logprobs": [{"logprob": 0.0}, {"logprob": -lead}]}]
    chat = {
        "choices": [{"message": {"content": "ab"}, "logprobs": {"content": rows}}],
        "usage": {"prompt_tokens": 9, "completion_tokens": 2},
    }
    response = {
        "output": [{"content": [{"text": text}]}],
        "usage": {"input_tokens": 9, "output_tokens": tokens},
    }
    flights = {
        0: Flight(Send({"messages": messages}, CHAT), None, [], [chat]),
        1: Flight(Send({"input": messages}, RESPONSES), None, [], [response]),
    }
    assert [number for number, _ in twin_faults(flights, exact=True)] == [1] * wrong

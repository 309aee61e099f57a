"""What ``pd_conformance`` excuses, what it plays again, and when a scenario has proved enough."""

import dataclasses
from collections import Counter

import pytest
from test_oracle import Toy

from splitrig.conformance._fleets.flight import Flight
from splitrig.conformance._fleets.lookout import BESIDE_FAILED_WRITE
from splitrig.conformance._known import KNOWN, account_for, deadly_for
from splitrig.conformance._requests.draw import Draw
from splitrig.conformance._requests.steps import Pause, Send, Wait, sends_in, tags_of
from splitrig.conformance._verdicts.baseline import shared_with
from splitrig.conformance._verdicts.results import (
    FaultReport,
    Outcome,
    Results,
    configurations,
    grid,
    scenario_check,
)
from splitrig.conformance._verdicts.salvage import salvage
from splitrig.conformance._verdicts.trial import RoundFault, Trial
from splitrig.conformance._verdicts.window_pages import READS_UNSENT_PAGE, reads_unsent_page
from splitrig.oracle import ReplyFault

TRANSFER_FAILED = "500 Decode transfer failed for request rank=0"
EARLY, RETRACTED = "aborted before decode had its KV", "retracted while prefill has it"
# For each known fault, what real SGLang said, and what befell the request.
SEEN = {
    "retraction_corrupts_recurrent_state": (
        "at token 34, the logprob",
        ["hybrid", "overlap", "retracted"],
    ),
    "decode_caches_unsent_window_page": (
        "at token 1, the logprob",
        ["window", "decode cache", READS_UNSENT_PAGE],
    ),
    "triton_window_too_short": ("", ["window", "triton attention"]),
    "retracting_pause_drops_adapter": ("at token 2, ", ["adapter", "retract pause", "retracted"]),
    "retracting_pause_drops_images": ("prefill-0 exited: IndexError", ["retract pause"]),
    "retracting_pause_refuses_images": (
        "which cannot rebuild multimodal inputs or embeds",
        ["retract pause", "status 503"],
    ),
    "retraction_loses_routed_experts": ("", ["retracted"]),
    "ngram_kills_decode": ("decode-0: 'NoneType' object has no attribute 'shape'", ["NGRAM"]),
    "drafts_escape_penalties": ("at token 9, the logprob", ["speculation"]),
    "draft_overruns_dp_buffers": (
        "prefill-0: is past the end of a tensor",
        ["DP attention", "speculation"],
    ),
    "idle_rank_dies_verifying": (
        "decode-0: 'EagleVerifyInput' object has no attribute 'kv_indptr'",
        ["DP attention", "speculation", "triton attention"],
    ),
    "several_choices_hang": ("no engine took a step for 6 s, with 3 in decode.transfer", []),
    "several_choices_refused": ("400 (n > 1) is not supported under PD", ["status 400"]),
    "many_alternatives_kill_prefill": (
        "prefill-0 exited: RuntimeError: 129 exceeds disaggregation metadata capacity 128",
        [],
    ),
    "many_alternatives_refused": ("exceeds disaggregation metadata capacity", ["status 400"]),
    "too_long_for_decode_waits": ("and waits in prefill.bootstrap", []),
    "too_long_for_prefill_waits": ("and waits in decode.prealloc", []),
    "overlap_penalises_late": ("", ["overlap"]),
    "logit_bias_ignored": ("", ["rust router"]),
    "logprob_of_no_token": ("the logprobs are for [7], the output is []", []),
    "list_of_texts_refused": ("text: invalid type: sequence", ["status 422", "rust router"]),
    "abort_comes_back_as_error": (TRANSFER_FAILED, ["status 500", EARLY]),
    "retraction_forgets_penalties": ("", ["retracted"]),
    "early_retraction_fails": (TRANSFER_FAILED, ["status 500", RETRACTED]),
    "early_retraction_ends_stream": ("it ended with abort after 2 tokens", [RETRACTED]),
    "early_retraction_hangs": ("with 1 in prefill.bootstrap, 1 in decode.transfer", [RETRACTED]),
    "early_retraction_keeps_room": ("decode-0: it is idle, and failure_records still", [RETRACTED]),
    "nixl_failure_strands_decode": (
        "it met the fault kv_write.fails, and 25 steps later it waits in decode.transfer",
        ["nixl", BESIDE_FAILED_WRITE],
    ),
    "nixl_keeps_statuses": ("decode-0: it is idle, and transfer_statuses still", ["nixl", EARLY]),
    "abort_at_prefill_strands_decode": ("25 steps later it waits in decode.transfer", []),
    "early_abort_strands_prefill": ("25 steps later it waits in prefill.bootstrap", []),
    "reused_room_finds_old_rank": (
        "it waits in decode.transfer and prefill.bootstrap",
        ["DP attention"],
    ),
    "failed_write_fails_others": (TRANSFER_FAILED, [BESIDE_FAILED_WRITE, "mooncake"]),
    "aborted_rooms_stay": ("prefill-0: it is idle, and transfer_infos still has", [EARLY]),
    "failed_rooms_stay": (
        "prefill-0: it is idle, and _deferred_ack_poisoned_rooms still has",
        [BESIDE_FAILED_WRITE],
    ),
    "nixl_keeps_write_counts": ("prefill-0: it is idle, and _staging_outstanding still", ["nixl"]),
    "failed_staged_write_hangs": (
        "prefill-0: its thread Thread-4 (transfer_worker) died",
        ["staging", "mooncake"],
    ),
    "messages_route_drops_room": ("request received without bootstrap room id", ["status 400"]),
}


def fault(kind, text="", number=0, tags=(), breaks=False, **fields):
    return RoundFault(ReplyFault(kind, text, **fields), number, set(tags), "", [], breaks)


@pytest.mark.parametrize("known", KNOWN, ids=lambda known: known.name)
def test_a_known_fault_excuses_its_own_situation_alone(known):
    text, fate = SEEN.get(known.name, ("", []))
    *_, send = sends_in(known.smallest(Draw(Toy(), "")))
    own = fault(known.kind, text, tags={*tags_of(send), *fate})
    assert account_for(own, KNOWN) == known.name
    others = [
        fault(
            "text" if "logprob" in (known.kind, *known.other_kinds) else "logprob",
            text,
            tags=own.tags,
        ),
        *(dataclasses.replace(own, tags=own.tags | {tag}) for tag in known.unless),
        *([] if known.of_a_round else [dataclasses.replace(own, number=None)]),
        *(dataclasses.replace(own, tags=own.tags - {tag}) for tag in known.tags),
        *([fault(known.kind, "out of memory", tags=own.tags)] if text else []),
    ]
    assert known.tags
    assert [account_for(other, [known]) for other in others] == [None] * len(others)


@pytest.mark.parametrize(
    ("first", "grew_in_a_pause", "second", "reads"),
    [
        (range(39), 0, range(34), True),
        (range(55), 0, range(52), True),
        (range(37), 2, range(37), True),
        (range(37), 1, range(37), False),
        (range(38), 0, range(34), False),
        (range(40), 0, range(34), False),
        (range(23), 0, range(20), False),
        (range(39), 0, range(39), False),
        (range(39), 0, range(15), False),
        (range(39), 0, range(1, 35), False),
    ],
)
def test_who_reads_a_window_page_that_was_not_sent(first, grew_in_a_pause, second, reads):
    flights = [Flight(Send({"input_ids": list(ids)}), None, []) for ids in (first, second)]
    flights[0].tokens = grew_in_a_pause or 20
    flights[0].tags = {"retract pause"} if grew_in_a_pause else set()
    assert reads_unsent_page(flights[1], flights, window=24, page=16) == reads
    assert not reads_unsent_page(flights[0], flights, window=24, page=16)


@pytest.mark.parametrize(
    ("ours", "shared"),
    [
        ({"size": 0.015}, True),
        ({"size": 3.0}, False),
        ({"number": 1}, False),
        ({"token": 0}, False),
        ({"token": 0, "tags": ["sampled"]}, True),
        ({"size": 0.9, "tags": ["sampled"]}, True),
        ({"size": 3.0, "tags": ["sampled"]}, False),
    ],
)
def test_the_baseline_excuses_a_gap_of_about_the_same_size(ours, shared):
    theirs = [fault("logprob", token=2, size=0.01), fault("logprob", number=5, size=0.5)]
    found = fault("logprob", **{"token": 2, "size": 0.01, **ours})
    assert shared_with(theirs, found, exact=True) == shared


def test_the_baseline_excuses_the_same_exception_or_status_alone():
    theirs = [
        fault("died", "prefill-0 exited with status 1: KeyError: room 12"),
        fault("error", tags=["status 400"]),
    ]
    for ours, shared in (
        (fault("died", "prefill-0 logged a fatal error: KeyError: room 977"), True),
        (fault("died", "prefill-0 exited with status 1: KeyError: slot 12"), False),
        (fault("died", "decode-0 exited with status 1: KeyError: room 12"), False),
        (fault("error", tags=["status 400"]), True),
        (fault("error", tags=["status 500"]), False),
    ):
        assert shared_with(theirs, ours, exact=True) == shared


def fleet_with(kills, wrong=()):
    """An attempt on a fleet that dies whenever ``kills`` holds of a round's prompts."""

    def attempt(steps):
        texts = [send.body["text"] for send in sends_in(steps)]
        if kills(texts):
            death = fault("died", "prefill-0: boom", 0 if len(texts) == 1 else None, breaks=True)
            return Trial([death], lost=set(range(len(texts))), broken=True)
        faults = [fault("logprob", number=n) for n, text in enumerate(texts) if text in wrong]
        return Trial(faults, Counter(answer=len(texts)), {n: [0.0] for n in range(len(texts))})

    return attempt


def round_of(letters):
    *first, last = (Send({"text": letter}) for letter in letters)
    return [*first, Wait(), Pause("abort", meanwhile=[last])]


def test_the_requests_that_a_death_lost_are_judged_and_the_culprits_named():
    steps, attempt = round_of("abcdefghi"), fleet_with(lambda t: {"c", "g"} & set(t), wrong="bi")
    trial = salvage(attempt(steps), steps, attempt)
    found = sorted((fault.kind, fault.number) for fault in trial.faults)
    assert found == [("died", 2), ("died", 6), ("logprob", 1), ("logprob", 8)]
    assert (sorted(trial.gaps), trial.lost) == ([0, 1, 3, 4, 5, 7, 8], set())


def test_a_death_that_takes_two_requests_stays_the_rounds():
    steps, attempt = round_of("abcd"), fleet_with(lambda texts: {"a", "d"} <= set(texts))
    trial = salvage(attempt(steps), steps, attempt)
    assert ([p.number for p in trial.faults], len(trial.gaps)) == ([None], 4)


def test_a_fleet_that_dies_of_every_request_is_given_up_and_fails():
    steps, attempt = round_of("a" * 60), fleet_with(bool)
    lost = len(salvage(attempt(steps), steps, attempt).lost)
    assert lost > 30
    found = judged({"lost": lost, "in_baseline": ["died"]})
    assert (found.ran, found.ok, "never answered" in found.summary) == (True, False, True)


def judged(*outcomes, strict=False, complete=True, **results):
    own = [Outcome("stops", "overlap", "two engines", **{"sound": [0], **o}) for o in outcomes]
    return scenario_check("stops")(Results(strict, own, complete=complete, **results))


MET, UNMET = {"met": {"prefix hit": 1}}, {"met": {"resumption": 0}}


def test_a_scenario_passes_only_when_it_met_its_triggers_and_nothing_new_went_wrong():
    assert judged(MET, {"known": ["old"]}).ok
    assert not judged(MET, {"known": ["old"]}, strict=True).ok
    assert not judged(MET, complete=False).ok
    unmet = judged(MET, UNMET)
    assert (unmet.ok, unmet.ran, "met no resumption" in unmet.summary) == (False, True, True)
    failure = FaultReport("stop", "it goes on", "/generate", 1, replay="splitrig run")
    new = judged({"known": ["old"], "reports": [failure]})
    parts = ("it goes on", "overlap (two engines)", "/generate", "splitrig run")
    assert (new.ok, [part for part in parts if part not in new.summary]) == (False, [])
    other = FaultReport("hang", "no reply came", "", 1)
    assert "other kinds: hang" in judged({"reports": [failure]}, {"reports": [other]}).summary


@pytest.mark.parametrize(
    "outcome",
    [
        UNMET | {"strict": False},
        {"unplayable": "it needs a resumption"},
        {"left_out": "a_resumption_kills"},
        {"sound": [], "in_baseline": ["resumption"]},
    ],
)
def test_a_round_that_shows_nothing_is_no_pass_alone_and_is_listed_beside_others(outcome):
    alone, beside = judged(outcome), judged(MET, outcome)
    assert (alone.ran, "resumption" in alone.summary) == (False, True)
    assert (beside.ok, "resumption" in beside.summary) == (True, True)
    assert beside.details["left_out"] == ["part of stops"]
    wrong = judged(MET, outcome, {"reports": [FaultReport("stop", "it goes on", "", 1)]})
    assert (wrong.ran, wrong.ok) == (True, False)


def test_a_replay_shows_nothing_unless_it_meets_each_of_its_triggers():
    assert judged(MET, replay_format=2).ok
    partly = {"met": MET["met"] | UNMET["met"], "strict": False}
    assert not judged(partly, replay_format=2).ran
    assert "format 1" in judged({}, replay_format=1).details["left_out"][0]


def test_a_fleet_that_did_not_start_fails_and_one_that_cannot_is_listed():
    played = [Outcome("stops", "a", "", sound=[0])]
    results = Results(False, played, {"a": ""}, not_run={"b": "no NIXL"}, complete=True)
    found = configurations(results)
    assert (found.ok, found.summary.splitlines()[0]) == (True, "a; b was not run: no NIXL")
    assert found.details["left_out"] == ["the configuration b"]
    named = configurations(dataclasses.replace(results, named=["a", "b"]))
    assert (named.ran, named.summary) == (False, "not run: b: no NIXL")
    assert not configurations(dataclasses.replace(results, outcomes=[])).ran
    never_served = [*played, Outcome("known_faults", "b", "", known=["it_dies"])]
    assert not configurations(dataclasses.replace(results, outcomes=never_served, named=["b"])).ran
    results.not_started["c"] = "prefill-0 exited"
    assert (configurations(results).ran, configurations(results).ok) == (True, False)


def test_the_grid_counts_judged_replies_by_architecture_and_feature():
    outcomes = [
        Outcome("lengths", "a", "", "dense", ["overlap"], sound=[0, 1]),
        Outcome("lengths", "b", "", "hybrid", [], sound=[0]),
        Outcome("stops", "a", "", "dense", ["overlap"], sound=[]),
    ]
    assert [line.split() for line in grid(outcomes)] == [
        ["replies", "judged", "dense", "hybrid", "overlap"],
        ["lengths", "2", "1", "2"],
        ["stops", "-", "-", "-"],
    ]


def test_one_refused_answer_keeps_a_scenario_from_passing():
    assert not judged({"refused": ["it has tools"]}, {}).ran


def test_a_request_may_be_deadly_for_one_kind_of_fleet_alone():
    send = Send({"input_ids": [1, 2], "logprob_start_len": 0})
    assert deadly_for(send, KNOWN, ["DP attention", "speculation"]) == "draft_overruns_dp_buffers"
    assert deadly_for(send, KNOWN, ["DP attention"]) is None


@pytest.mark.parametrize(
    ("options", "tagged"),
    [
        ({"frequency_penalty": 0.0, "repetition_penalty": 1.0, "min_new_tokens": 0}, False),
        ({"repetition_penalty": 1.1}, True),
    ],
)
def test_a_penalty_that_is_off_excuses_nothing(options, tagged):
    assert ("penalty" in tags_of(Send({"text": "a", "sampling_params": options}))) == tagged

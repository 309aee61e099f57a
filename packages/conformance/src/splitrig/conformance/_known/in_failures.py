"""The known faults that show when a write fails, an abort comes, or the two sides disagree."""

from splitrig.conformance._fleets.lookout import (
    ABORTED_EARLY,
    BESIDE_FAILED_WRITE,
    DECODING_BY_THEN,
)
from splitrig.conformance._known.entry import (
    NEWER,
    ROOM_STAYS,
    SINCE_0_5_23,
    TRANSFER_FAILED,
    WRONG_TOKENS,
    Known,
)
from splitrig.conformance._requests.draw import Draw
from splitrig.conformance._requests.steps import Gateway, Step, Wait
from splitrig.conformance._scenarios.lone_aborts import alone


def _in_one_room(draw: Draw) -> list[Step]:
    """Return two requests that are under way at once with the same room."""
    return [draw.send(2, 2, direct=Gateway("decode", room="one", clashes=True)) for _ in range(2)]


def _behind_a_failed_write(draw: Draw) -> list[Step]:
    """Return a request whose write fails, and others whose writes follow at once."""
    faults = ("kv_write.fails", None, None, None)
    return [draw.send(2, 1, fault=f, slow_in=["prefill.bootstrap"], direct=True) for f in faults]


def _of_unequal_prompts(draw: Draw) -> list[Step]:
    """Return a request of whose prompt prefill gets only the first page."""
    prompt = draw.prompt(40)
    return [draw.send(prompt, 2, direct=Gateway(prefill={"input_ids": prompt[:16]}, clashes=True))]


IN_FAILURES = (
    Known(
        "unequal_prompts_answered",
        "logprob",
        ["unequal prompts"],
        _of_unequal_prompts,
        other_kinds=[*WRONG_TOKENS, "cached_tokens"],
        releases=SINCE_0_5_23,
    ),
    Known(
        "abort_at_prefill_strands_decode",
        "stranded",
        ["abort at prefill alone"],
        lambda d: [alone(d, "prefill.bootstrap", 2)],
        r"waits in decode\.(prealloc|transfer)$",
        triggers=["abort in prefill.bootstrap"],
        releases=SINCE_0_5_23,
    ),
    Known(
        "early_abort_strands_prefill",
        "stranded",
        ["abort at decode alone", "abort in decode.prealloc"],
        lambda d: [alone(d, "decode.prealloc", 2, first="decode")],
        r"waits in prefill\.(bootstrap|sending)$",
        unless=["prefill first"],
        triggers=["abort in decode.prealloc"],
        releases=SINCE_0_5_23,
    ),
    Known(
        "reused_room_finds_old_rank",
        "stranded",
        ["shared room", "DP attention"],
        lambda d: [_in_one_room(d)[0], Wait(idle=True), _in_one_room(d)[1]],
        r"waits in decode\.transfer and prefill\.bootstrap$",
        configuration="dp_round_robin",
        releases=SINCE_0_5_23,
    ),
    Known(
        "shared_room_mixes_requests",
        "stranded",
        ["shared room"],
        _in_one_room,
        other_kinds=["logprob", *WRONG_TOKENS, "leftover", "released_by_timeout", "died"],
        of_a_round=True,
        releases=SINCE_0_5_23,
    ),
    Known(
        "failed_write_fails_others",
        "error",
        [BESIDE_FAILED_WRITE, "mooncake"],
        _behind_a_failed_write,
        f"{TRANSFER_FAILED}|^it ended with abort",
        other_kinds=["unfinished"],  # in a stream
        unless=[DECODING_BY_THEN],
        triggers=["kv_write.fails"],
        releases=SINCE_0_5_23,
    ),
    Known(
        "aborted_rooms_stay",
        "leftover",
        [ABORTED_EARLY],
        lambda d: [d.send(70, abort_in="prefill.chunked")],
        ROOM_STAYS,
        triggers=["abort in prefill.chunked"],
    ),
    Known(
        "failed_rooms_stay",
        "leftover",
        [BESIDE_FAILED_WRITE],
        lambda d: [d.send(2, fault="kv_write.fails", direct=True)],
        r"^prefill.* (_deferred_ack_poisoned_rooms|_staging_outstanding) ",
        triggers=["kv_write.fails"],
        releases=SINCE_0_5_23,
    ),
    Known(
        "nixl_keeps_write_counts",
        "leftover",
        ["nixl"],
        lambda d: [d.send(70, 1, fault="kv_write.late", abort_at="decode", direct=True)],
        r"^prefill.* _staging_outstanding ",
        configuration="other_backend",
        triggers=["abort at decode"],
    ),
    Known(
        "nixl_failure_strands_decode",
        "stranded",
        ["nixl", BESIDE_FAILED_WRITE],
        lambda d: [d.send(2, fault="kv_write.fails", direct=True)],
        r"_write\.fails, .* waits in decode\.transfer$",
        releases=NEWER,
        configuration="other_backend",
        triggers=["kv_write.fails"],
    ),
    Known(
        "nixl_keeps_statuses",
        "leftover",
        ["nixl", ABORTED_EARLY],
        lambda d: [d.send(70, abort_in="decode.transfer")],
        r"^decode.* transfer_statuses ",
        releases=["0.5.22"],
        configuration="",
    ),
    Known(
        "failed_staged_write_hangs",
        "hang",
        ["staging", "mooncake", "fault kv_write.fails"],
        lambda d: [d.send(2, fault="kv_write.fails", direct=True)],
        r"transfer_worker\) died",
        configuration="staging",
        triggers=["kv_write.fails"],
        releases=SINCE_0_5_23,
    ),
)

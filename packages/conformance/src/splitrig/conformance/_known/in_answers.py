"""The known faults that show while both engines live and hear each other."""

from splitrig.conformance._known.entry import (
    NEWER,
    OLDER,
    ROOM_STAYS,
    SINCE_0_5_23,
    TRANSFER_FAILED,
    WRONG_TOKENS,
    Known,
)
from splitrig.conformance._plugin.queues import SENDING
from splitrig.conformance._requests.draw import DECODING, Draw
from splitrig.conformance._requests.steps import COMPLETIONS, GENERATE, Pause, Send, Step, Wait
from splitrig.conformance._verdicts.window_pages import READS_UNSENT_PAGE

_RETRACTED_EARLY = "retracted while prefill has it"


def _echo(draw: Draw) -> list[Step]:
    """Return a completion that asks for its prompt's logprobs with ``echo``."""
    body = {"model": "any", "prompt": draw.text(3), "max_tokens": 1, "echo": True, "logprobs": 1}
    return [Send({**body, "return_token_ids": True}, COMPLETIONS)]


def _several(draw: Draw) -> list[Step]:
    """Return a request for two completions."""
    return [draw.send(2, 1, n=2)]


def _many(draw: Draw) -> list[Step]:
    """Return a request for more alternatives than prefill can pass on."""
    return [draw.send(2, 1, top=129)]


def _retracted_early(draw: Draw, *slow_in: str, stream: bool | None = None) -> list[Step]:
    """Return a request, and a retracting pause that comes while prefill still holds it."""
    send = draw.send(2, 30, slow_in=[SENDING, *slow_in, *DECODING], stream=stream)
    return [send, Pause("retract", update=False)]


def _outgrowing_the_pool(draw: Draw) -> list[Step]:
    """Return two requests that fit in decode's pool together until they have 30 tokens more."""
    return [draw.send(285, 50, slow_in=DECODING) for _ in range(2)]


def _paused(send: Send) -> list[Step]:
    """Return a request, and a retracting pause in the middle of its answer."""
    return [send, Pause("retract", update=False)]


def _image_in_a_pause(draw: Draw) -> list[Step]:
    """Return a request with an image, and a retracting pause whose update empties the caches."""
    return [draw.with_images([(32, 32)], 1, 30, slow_in=DECODING), Pause("retract")]


def _behind_an_unsent_page(draw: Draw) -> list[Step]:
    """Return a prompt whose window begins at its second page, and then most of it again."""
    prompt = draw.prompt(39)
    return [draw.send(prompt, 2), Wait(), draw.send(prompt[:25], 2)]


IN_ANSWERS = (
    Known(
        "retraction_corrupts_recurrent_state",
        "logprob",
        ["hybrid", "overlap", "retracted"],
        _outgrowing_the_pool,
        r"^at token [1-9]",
        releases=SINCE_0_5_23,
        configuration="hybrid_overlap",
        other_kinds=WRONG_TOKENS,
        unless=["retract pause"],
        triggers=["resumption"],
    ),
    Known(
        "decode_caches_unsent_window_page",
        "logprob",
        ["window", "decode cache", READS_UNSENT_PAGE],
        _behind_an_unsent_page,
        r"^at token [1-9]",
        releases=SINCE_0_5_23,
        configuration="window_caches",
        other_kinds=WRONG_TOKENS,
    ),
    Known(
        "triton_window_too_short",
        "window_too_short",
        ["window", "triton attention"],
        lambda d: [d.send(23, 2)],
        releases=SINCE_0_5_23,
        configuration="window_triton",
    ),
    Known(
        "retracting_pause_drops_adapter",
        "logprob",
        ["adapter", "retract pause", "retracted"],
        lambda d: _paused(
            d.send(9, 30, slow_in=DECODING, adapter=min(d.model.serving.adapters or [""]))
        ),
        r"^at token [1-9]",
        releases=SINCE_0_5_23,
        configuration="lora",
        other_kinds=WRONG_TOKENS,
        triggers=["resumption"],
        needs="LoRA",
    ),
    Known(
        "retracting_pause_drops_images",
        "died",
        ["image", "retract pause"],
        _image_in_a_pause,
        r"^prefill.*IndexError",
        releases=["0.5.23"],
        configuration="vision",
        triggers=["resumption"],
        needs="vision",
    ),
    Known(
        "retracting_pause_refuses_images",
        "error",
        ["image", "retract pause", "status 503"],
        _image_in_a_pause,
        "cannot rebuild multimodal inputs",
        releases=NEWER,
        configuration="vision",
        triggers=["resumption"],
        needs="vision",
    ),
    Known(
        "retraction_loses_routed_experts",
        "earlier_routed_experts",
        ["retracted"],
        lambda d: _paused(d.send(9, 30, slow_in=DECODING, experts=True, direct=True)),
        releases=SINCE_0_5_23,
        configuration="experts",
        triggers=["resumption"],
        needs="routed experts",
    ),
    Known(
        "ngram_kills_decode",
        "died",
        ["NGRAM"],
        lambda d: [d.send(2, 2)],
        r"^decode.*'NoneType' object has no attribute 'shape'",
        releases=["0.5.23"],
        configuration="ngram",
        at_start=True,
    ),
    Known(
        "prompt_hidden_states_missing",
        "prompt_hidden_states_missing",
        [GENERATE],
        lambda d: [d.send(2, 2, hidden_states=True, direct=True)],
        releases=SINCE_0_5_23,
        configuration="parsers",
        needs="hidden states",
    ),
    Known(
        "drafts_escape_penalties",
        "logprob",
        ["speculation", "penalty"],
        lambda d: [d.send(2, 60, frequency_penalty=1.5)],
        r"^at token [1-9]",
        releases=["0.5.23"],
        configuration="mtp",
        other_kinds=[*WRONG_TOKENS, "penalty_late", "penalty_forgotten"],
        triggers=["accepted draft"],
    ),
    Known(
        "draft_overruns_dp_buffers",
        "died",
        ["DP attention", "speculation", "prompt logprobs"],
        lambda d: [d.send(3, 1, prompt_from=0)],
        r"^prefill.* past the end of a tensor",
        releases=SINCE_0_5_23,
        configuration="mtp_dp_attention",
        on_a_gpu=False,
    ),
    Known(
        "idle_rank_dies_verifying",
        "died",
        ["DP attention", "speculation", "triton attention"],
        lambda d: [d.send(2, 2)],
        r"^decode.*'EagleVerifyInput' object has no attribute 'kv_indptr'",
        releases=SINCE_0_5_23,
        configuration="mtp_dp_triton",
        on_a_gpu=False,
        at_start=True,
    ),
    Known("several_choices_hang", "hang", ["n"], _several, r"\d in decode\.transfer$", OLDER),
    Known(
        "several_choices_refused",
        "error",
        ["n", "status 400"],
        _several,
        "not supported under PD",
        NEWER,
    ),
    Known(
        "many_alternatives_kill_prefill",
        "died",
        ["over 128 alternatives"],
        _many,
        r"^prefill.* exceeds disaggregation metadata capacity",
        OLDER,
    ),
    Known(
        "many_alternatives_refused",
        "error",
        ["over 128 alternatives", "status 400"],
        _many,
        "exceeds disaggregation metadata capacity",
        NEWER,
    ),
    Known(
        "too_long_for_decode_waits",
        "stranded",
        ["too long for decode"],
        lambda d: [d.send(640, 1, too_long_for="decode")],
        r"waits in prefill\.bootstrap",
        triggers=["prompt too long for decode"],
    ),
    Known(
        "too_long_for_prefill_waits",
        "stranded",
        ["too long for prefill"],
        lambda d: [d.send(448, 1, too_long_for="prefill")],
        r"waits in decode\.(prealloc|transfer)",
        configuration="decode_cache",
        triggers=["prompt too long for prefill"],
    ),
    Known(
        "overlap_penalises_late",
        "penalty_late",
        ["overlap", "penalty"],
        lambda d: [d.send(2, 30, frequency_penalty=1.5)],
        releases=OLDER,
        configuration="overlap",
    ),
    Known(
        "top_k_1_ignores_temperature",
        "temperature_ignored",
        ["sampled"],
        lambda d: [d.send(2, 1, top_k=1, temperature=0.5)],
    ),
    Known(
        "logit_bias_ignored",
        "logit_bias_ignored",
        [GENERATE, "logit_bias", "rust router"],
        lambda d: [d.send(2, 1, logit_bias={str(d.prompt(1)[0]): 90})],
    ),
    Known(
        "first_named_logprobs_missing",
        "first_named_logprobs_missing",
        [GENERATE],
        lambda d: [d.send(2, 1, named=d.prompt(1))],
    ),
    Known(
        "named_logprobs_shifted",
        "named_logprobs_shifted",
        [GENERATE],
        lambda d: [d.send(2, 2, named=d.prompt(1))],
        releases=["0.5.22"],
    ),
    Known(
        "logprob_of_no_token",
        "logprobs_misplaced",
        [GENERATE, "no output"],
        lambda d: [d.send(2, 0)],
        r"are for \[\d+\], the output is \[\]",
    ),
    Known(
        "stream_drops_prompt_logprobs",
        "prompt_logprobs_missing",
        [GENERATE, "stream"],
        lambda d: [d.send(2, 1, prompt_from=0, stream=True)],
    ),
    Known(
        "list_drops_prompt_logprobs",
        "prompt_logprobs_missing",
        [GENERATE, "list"],
        lambda d: [d.send([d.prompt(2)], 1, prompt_from=0)],
    ),
    Known("echo_drops_prompt_logprobs", "prompt_logprobs_missing", ["echo"], _echo),
    Known(
        "prompt_alternatives_dropped",
        "prompt_tops_missing",
        [GENERATE],
        lambda d: [d.send(2, 1, prompt_from=0, top=1)],
    ),
    Known(
        "list_of_texts_refused",
        "error",
        ["list", "text", "status 422", "rust router"],
        lambda d: [d.send([d.text(2)], 1)],
        "text: invalid type: sequence",
    ),
    Known(
        "abort_comes_back_as_error",
        "abort_as_error",
        ["aborted before decode had its KV", "status 500"],
        lambda d: [d.send(2, abort_in="decode.prealloc")],
        TRANSFER_FAILED,
        triggers=["abort in decode.prealloc"],
    ),
    Known(
        "retraction_forgets_penalties",
        "penalty_forgotten",
        ["retracted", "penalty"],
        lambda d: [
            d.send(2, 30, frequency_penalty=1.5, slow_in=DECODING),
            Pause("retract", update=False),
        ],
        releases=OLDER,
        triggers=["resumption with a penalty"],
    ),
    Known(
        "early_retraction_fails",
        "error",
        [_RETRACTED_EARLY, "status 500"],
        _retracted_early,
        TRANSFER_FAILED,
        triggers=[_RETRACTED_EARLY],
    ),
    Known(
        "early_retraction_ends_stream",
        "unfinished",
        [_RETRACTED_EARLY, "stream"],
        lambda d: _retracted_early(d, stream=True),
        "it ended with abort",
        triggers=[_RETRACTED_EARLY],
    ),
    Known(
        "early_retraction_keeps_room",
        "leftover",
        [_RETRACTED_EARLY],
        _retracted_early,
        ROOM_STAYS,
        configuration="",
    ),
    Known(
        "early_retraction_hangs",
        "hang",
        [_RETRACTED_EARLY],
        lambda d: _retracted_early(d, "decode.transfer"),
        r"in prefill\.bootstrap.* in decode\.transfer",
        triggers=[_RETRACTED_EARLY],
    ),
    Known(
        "last_token_reported_as_0",
        "prompt_last_id",
        [GENERATE],
        lambda d: [d.send([*d.prompt(1), d.last_token], 1, prompt_from=0)],
    ),
)

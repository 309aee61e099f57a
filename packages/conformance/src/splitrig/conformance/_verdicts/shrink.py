"""Finds fewer and plainer steps that still fail."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from splitrig.conformance._requests.steps import Pause, Send, Step

_NEEDED = {
    "input_ids",
    "text",
    "prompt",
    "messages",
    "input",
    "max_output_tokens",
    "model",
    "max_tokens",
    "return_logprob",
    "logprobs",
    "return_token_ids",
    "sampling_params",
}
_NEEDED |= {"max_new_tokens", "temperature", "ignore_eos"}


def shrink(
    steps: list[Step], fails: Callable[[list[Step]], bool], spent: Callable[[], bool]
) -> list[Step]:
    """Drop runs of steps, ever shorter, and then parts of each step, until time is ``spent``."""
    size = len(steps)
    while size > 1:
        size, at = (min(size, len(steps)) + 1) // 2, 0
        while at < len(steps) and not spent():
            if (rest := steps[:at] + steps[at + size :]) and fails(rest):
                steps = rest
            else:
                at += size
    at = 0
    while at < len(steps):
        tries = ([*steps[:at], plainer, *steps[at + 1 :]] for plainer in _plainer(steps[at]))
        better = next((tried for tried in tries if not spent() and fails(tried)), None)
        steps, at = (better, at) if better else (steps, at + 1)
    return steps


def _plainer(step: Step) -> Iterator[Step]:
    """Yield versions of a step that each lack one option, or are shorter."""
    if isinstance(step, Pause):
        if step.meanwhile:
            yield replace(step, meanwhile=[])
        if step.update:
            yield replace(step, update=False)
    if not isinstance(step, Send):
        return
    body, sampling = step.body, step.body.get("sampling_params") or {}
    if step.aborts or step.hang_up_in:
        yield replace(step, abort_in=None, abort_at=None, abort_after=None, hang_up_in=None)
    if step.fault:
        yield replace(step, fault=None)
    for name in sorted(body.keys() - _NEEDED):
        yield replace(step, body={k: v for k, v in body.items() if k != name})
    for name in sorted(sampling.keys() - _NEEDED):
        yield replace(
            step, body={**body, "sampling_params": {k: v for k, v in sampling.items() if k != name}}
        )
    if (new := sampling.get("max_new_tokens", 0)) > 2:
        yield replace(
            step, body={**body, "sampling_params": {**sampling, "max_new_tokens": (new + 1) // 2}}
        )
    if (
        len(ids := body.get("input_ids") or ()) > 1
        and not step.too_long_for
        and body.get("logprob_start_len", 0) <= 0
    ):
        yield replace(step, body={**body, "input_ids": ids[: len(ids) // 2]})

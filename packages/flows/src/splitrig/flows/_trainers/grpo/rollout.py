"""Sample responses through the router, with the requests that slime sends."""

import math

import httpx

from splitrig.flows._trainers.grpo.calls import FleetError, call, new_client, together
from splitrig.flows._trainers.grpo.policy import TEMPERATURE, Sample

ATTEMPTS = 5
_BUSY = (429, 502, 503)


async def sample_responses(
    router: str, prompts: list[list[int]], max_new_tokens: int, timeout: float
) -> list[Sample]:
    """One response for each prompt, all requested at once."""
    url = f"{router}/generate"
    sampling = {
        "temperature": TEMPERATURE,
        "top_p": 1.0,
        "top_k": -1,
        "max_new_tokens": max_new_tokens,
        "stop": None,
        "stop_token_ids": None,
        "skip_special_tokens": False,
        "no_stop_trim": True,
        "spaces_between_special_tokens": False,
    }

    async def generate(prompt: list[int]) -> Sample:
        body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
        return _sample(await call(client, url, body, timeout, ATTEMPTS, _BUSY))

    async with new_client() as client:
        return await together(map(generate, prompts))


def _sample(reply: httpx.Response) -> Sample:
    try:
        body = reply.json()
        meta = body["meta_info"]
        if meta["finish_reason"]["type"] == "abort":
            raise FleetError(f"POST {reply.url} was aborted: {meta['finish_reason']}")
        sample = Sample(
            text=str(body["text"]),
            token_ids=[int(item[1]) for item in meta["output_token_logprobs"]],
            logprobs=[float(item[0]) for item in meta["output_token_logprobs"]],
            weight_version=meta.get("weight_version"),
        )
        if sample.token_ids and all(map(math.isfinite, sample.logprobs)):
            return sample
    except (ValueError, LookupError, TypeError):
        pass
    raise FleetError(f"POST {reply.url} returned no tokens with logprobs: {reply.text[:500]}")

"""The OpenAI routes, through the router."""

from collections.abc import Iterator

from splitrig.flows._builtin.conformance.configurations import Configuration
from splitrig.flows._builtin.conformance.draw import Draw
from splitrig.flows._builtin.conformance.steps import (
    CHAT,
    COMPLETIONS,
    Round,
    Send,
    Step,
)


def rounds(draw: Draw, fleet: Configuration) -> Iterator[Round]:
    steps: list[Step] = []
    for chat in (False, True):
        steps += [
            _request(draw, chat, 6, top=2),
            _request(draw, chat, fleet.chunk, temperature=0.8),
        ]
        steps += [
            _request(draw, chat, 6, max_tokens=1),
            _request(draw, chat, 6, stop=list("aeio")),
        ]
        steps += [_request(draw, chat, 9, stream=True, stream_options={"include_usage": True})]
    steps.append(_request(draw, False, 6, echo=True))
    yield Round(steps, [f"reply to {path}" for path in (COMPLETIONS, CHAT)])


def any_request(draw: Draw) -> Send:
    random = draw.random
    options = {
        "max_tokens": random.randint(1, 12),
        "temperature": random.choice((0, 0.8)),
        "stream": random.random() < 0.4,
    }
    return _request(
        draw, random.random() < 0.5, random.randint(1, 80), random.randint(1, 3), **options
    )


def _request(draw: Draw, chat: bool, length: int, top: int = 1, **options: object) -> Send:
    """It asks for logprobs, as nothing else in these replies names their tokens."""
    text, body = draw.text(length), {"model": "any", "max_tokens": 8, "temperature": 0, **options}
    if not chat:
        return Send({"prompt": text, "logprobs": top, **body}, "/v1/completions")
    messages = [{"role": "user", "content": text}]
    return Send(
        {"messages": messages, "logprobs": True, "top_logprobs": top, **body},
        "/v1/chat/completions",
    )

"""Rounds of any requests, aborts, faults, pauses and updates."""

import json
from typing import Any, get_args

from splitrig.conformance._fleets.configurations import Configuration
from splitrig.conformance._plugin.faults import FAULTS, LATE_BATCH, LOST_KV, OVERTAKEN
from splitrig.conformance._plugin.queues import QUEUES
from splitrig.conformance._requests.draw import DECODING, TOGETHER, Draw
from splitrig.conformance._requests.steps import (
    Gateway,
    Kill,
    Mode,
    Pause,
    Send,
    Side,
    Step,
    Update,
    Wait,
)
from splitrig.conformance._scenarios import grammars, lone_aborts, messages, openai

_ABORTABLE = ("kv_write.late", "metadata_write.late", LATE_BATCH)
_LONGEST = 250
_PAUSED_TOKENS = (60, 30)  # of prompt and output: so few that a pause finds nothing retracted


def draw_round(draw: Draw, fleet: Configuration, harm: bool = True) -> list[Step]:
    """Return random steps: groups of requests, each followed by a wait, an update or a pause.

    With ``harm``, some groups have faults, and a few kill an engine.
    """
    random, prompts = draw.random, list[list[int]]()

    def prompt(longest: int = _LONGEST) -> list[int]:
        """Return a prompt that often ends near a boundary, and often begins like an earlier one."""
        edge = random.choice((fleet.page, fleet.chunk)) * random.randint(1, 3) + random.randint(
            -1, 1
        )
        length = max(
            1,
            min(longest, random.choice((edge, random.randint(1, 20), random.randint(1, longest)))),
        )
        earlier = random.choice(prompts) if prompts and random.random() < 0.5 else []
        shared = earlier[: random.choice((length, random.randint(0, length)))]
        prompts.append(shared + draw.prompt(length - len(shared)))
        return prompts[-1]

    steps: list[Step] = []
    for _ in range(random.randint(1, 4)):
        kind = random.random()
        if harm and kind < 0.35:
            steps += [_troubled(draw, fleet, prompt()) for _ in range(random.randint(1, 3))]
            steps += [_request(draw, prompt(80), 12, ()) for _ in range(random.randint(0, 3))]
            steps.append(Wait(idle=True))
        elif harm and kind < 0.37:
            caught = draw.send(draw.prompt(fleet.chunk + 9), 3, fault="kv_write.late", direct=True)
            steps += [Wait(idle=True), caught, Kill(random.choice(get_args(Side)))]
        elif kind < 0.8:
            slow_in, new = random.choice(((), TOGETHER)), random.choice((4, 12, 12, 110))
            for _ in range(random.randint(1, 10)):
                given = (
                    [prompt(80) for _ in range(random.randint(1, 3))]
                    if random.random() < 0.1
                    else prompt()
                )
                other = random.random() < 0.1
                steps.append(
                    openai.any_request(draw)
                    if other
                    else _request(draw, given, random.randint(1, new), slow_in)
                )
            steps.append(Update() if random.random() < 0.3 else Wait())
        else:
            longest, new = _PAUSED_TOKENS
            steps += [
                _request(draw, prompt(longest), new, DECODING) for _ in range(random.randint(1, 4))
            ]
            meanwhile = [
                _request(draw, prompt(longest), 4, ()) for _ in range(random.randint(0, 2))
            ]
            mode, early = random.choice(get_args(Mode)), random.random() < 0.3
            update = random.random() < 0.7 and not (early and mode == "retract")
            steps += [Pause(mode, update, early, meanwhile), Wait()]
    return steps


def _troubled(draw: Draw, fleet: Configuration, prompt: list[int]) -> Send:
    """Return a request with a random fault, a lone or late abort, or a gap between its halves."""
    random, prompt = draw.random, prompt[: fleet.decode_pool // 6]  # so that none blocks another
    unfit = {LOST_KV, *([] if fleet.one_writer else [OVERTAKEN])}  # no engine could notice these
    fault = random.choice([fault for fault in FAULTS if fault not in unfit])
    side, queue = random.choice(get_args(Side)), random.choice(QUEUES)
    kinds = [
        *[messages.struck(draw, fault, prompt)] * 4,
        draw.send(prompt, 3, fault=random.choice(_ABORTABLE), abort_at=side, direct=True),
        lone_aborts.alone(draw, queue, prompt),
        draw.send(prompt, 20, abort_after=random.randrange(8), stream=random.random() < 0.5),
        draw.send(prompt, 3, direct=Gateway(side, alone=random.random() < 0.3)),
    ]
    return random.choice(kinds)


def _request(draw: Draw, prompt: list[Any], new: int, slow_in: tuple[str, ...]) -> Send:
    """Return a request for this prompt, with a random choice of options."""
    random, single = draw.random, isinstance(prompt[0], int)
    tokens = draw.prompt(40)
    menu: list[tuple[float, dict[str, Any]]] = [
        (0.5, {"temperature": random.choice((0.3, 0.8, 1.0, 1.5))}),
        (0.15, {"top_k": random.choice((1, 2, 20))}),
        (0.15, {"top_p": random.choice((0.3, 0.9))}),
        (0.1, {"min_p": random.choice((0.05, 0.5))}),
        (0.1, {"frequency_penalty": random.choice((-0.5, 1.5))}),
        (0.1, {"presence_penalty": 1.0}),
        (0.1, {"repetition_penalty": 1.3}),
        (0.15, {"stop_token_ids": tokens}),
        (0.15, {"stop": [draw.model.decode([token]) for token in tokens[:4]]}),
        (0.2, {"top": random.choice((1, 5, 20))}),
        (0.1, {"named": tokens[:2]}),
        (
            0.2,
            {"prompt_from": random.choice((0, 0, random.randrange(len(prompt)))) if single else 0},
        ),
        (0.3, {"stream": True}),
        (0.15 if single else 0, {"abort_in": random.choice(QUEUES)}),
    ]
    options = {
        name: value
        for chance, own in menu
        if random.random() < chance
        for name, value in own.items()
    }
    if random.random() < 0.15:
        grammar = random.choice(
            (
                {"regex": random.choice(grammars.PATTERNS)},
                {"json_schema": json.dumps(grammars.SCHEMA)},
            )
        )
        kept = ("temperature", "top", "stream", "abort_in")
        options = {name: options[name] for name in kept if name in options} | grammar
    return draw.send(prompt, new, slow_in=slow_in, **options)

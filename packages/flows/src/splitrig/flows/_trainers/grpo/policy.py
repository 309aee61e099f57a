"""What the loop needs from a model, and a stand-in for one that needs no torch."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from splitrig.flows._trainers.grpo.export import export_checkpoint

TEMPERATURE = 0.8


@dataclass(frozen=True)
class Sample:
    """One response, as the engines returned it."""

    text: str
    token_ids: list[int]
    logprobs: list[float]
    weight_version: str | None


@dataclass(frozen=True)
class Group:
    """The responses to one prompt, and their rewards."""

    prompt_ids: list[int]
    samples: list[Sample]
    rewards: list[float]


@dataclass(frozen=True)
class Metrics:
    """Of one step. None stands for what a policy does not compute."""

    loss: float | None = None
    entropy: float | None = None
    grad_norm: float | None = None
    logprob_gap: float | None = None


class Policy(Protocol):
    def encode(self, message: str) -> list[int]:
        """The tokens that ask the model to reply to one message of a user."""

    def step(self, groups: list[Group]) -> Metrics:
        """Take one optimizer step."""

    def export(self, target: Path) -> None:
        """Write the weights as a checkpoint laid out like the base."""


class SimPolicy:
    """Bytes are its tokens, and a step is a seeded change to the checkpoint. It learns nothing."""

    def __init__(self, base: Path, seed: int) -> None:
        self._base = base
        self._seed = seed
        self._steps = 0

    def encode(self, message: str) -> list[int]:
        return list(message.encode())

    def step(self, groups: list[Group]) -> Metrics:
        self._steps += 1
        return Metrics()

    def export(self, target: Path) -> None:
        export_checkpoint(self._base, target, self._changed)

    def _changed(self, name: str, original: memoryview) -> memoryview:
        data = bytearray(original)
        for step in range(self._steps if data else 0):
            # Every eighth byte is the lowest of a value of any dtype, so the values stay close.
            position = random.Random(f"{self._seed} {step} {name}").randrange(0, len(data), 8)
            data[position] = (data[position] + 1) % 256
        return memoryview(data)

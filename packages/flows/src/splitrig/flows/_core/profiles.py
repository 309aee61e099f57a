"""The profiles: all that differs between a laptop and a GPU node."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Profile:
    name: str
    device: Literal["cpu", "cuda"]
    model: str
    train_gpus: int
    engine_args: tuple[str, ...] = ()


PROFILES = {
    profile.name: profile
    for profile in (
        Profile("slime", "cuda", "Qwen/Qwen3-4B", 4, ("--trust-remote-code",)),
        Profile("gpu", "cuda", "Qwen/Qwen3-0.6B", 1),
        Profile("cpu", "cpu", "HuggingFaceTB/SmolLM2-135M-Instruct", 0),
    )
}

"""The model that replies are judged by: its logits and its tokenizer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splitrig.oracle._faults import CannotJudge
from splitrig.oracle._readers.serving import Serving

Array = NDArray[np.floating[Any]]
Chat = Sequence[Mapping[str, Any]]
Prompt = str | Chat
Scored = tuple[Sequence[int], int]  # tokens, and how many of the last have logprobs


@dataclass(frozen=True)
class Vocabulary:
    """A model's tokens: the text of each, and which of them are special or end a reply."""

    pieces: Sequence[str]  # each token's text
    special: Sequence[int]
    ends: Sequence[int]  # those that end a reply
    spare: int = 0  # further ids, which the model has and its tokenizer lacks

    @property
    def size(self) -> int:
        """How many token ids the model has."""
        return len(self.pieces) + self.spare

    def token_of(self, piece: str) -> int | None:
        """Return the token that has this text, or None if several tokens have it."""
        if piece not in self._by_piece and piece.isascii() and piece:
            raise ValueError(f"no token of this model is {piece!r}")
        return self._by_piece.get(piece)

    @cached_property
    def _by_piece(self) -> dict[str, int | None]:
        found: dict[str, int | None] = {}
        for token, piece in enumerate(self.pieces):
            found[piece] = None if piece in found else token
        return found


class Model(ABC):
    """The reference model: what the oracle asks for logits, tokens and text."""

    base: Path  # the checkpoint that the run began with
    vocabulary: Vocabulary
    serving = Serving()  # the settings of the engines that it stands for

    @property
    def sampling_defaults(self) -> Mapping[str, Any]:
        """The sampling options that the model's ``generation_config.json`` sets."""
        return {}

    @property
    def unsplit(self) -> str:
        """Why an unsplit engine gives the logits in place of Transformers. Empty if none does."""
        return ""

    @property
    def routing(self) -> Sequence[int]:
        """How many layers it has, and how many experts a token takes in each. Empty if dense."""
        return ()

    def given(self, **inputs: object) -> "Model":
        """Return this model as it computes for a request that has other inputs than tokens.

        They are an ``adapter``'s folder, ``images`` in base64, or the ``experts`` that an engine
        chose for the last tokens. With ``same_experts``, rounding changes no choice in ``noise``.
        """
        if name := next(filter(inputs.get, inputs), None):
            raise CannotJudge(f"the oracle cannot follow a request's {name} on this model")
        return self

    @abstractmethod
    def logits(self, ids: Sequence[int], count: int = 1, checkpoint: Path | None = None) -> Array:
        """Return the float32 logits that follow each of the last ``count`` tokens of ``ids``."""

    def logits_with_short_window(
        self, ids: Sequence[int], count: int, checkpoint: Path | None
    ) -> Array | None:
        """Return the logits of an engine whose sliding window is one token short as it decodes.

        The first of the ``count`` rows is prefill's. A model without such a window gives None.
        """
        return None

    def hidden_states(self, ids: Sequence[int], count: int, checkpoint: Path | None) -> Array:
        """Return the last layer's normed state at each of the last ``count`` tokens."""
        raise CannotJudge("the oracle cannot judge hidden states of this model")

    def shortfalls(self, ids: Sequence[int], checkpoint: Path | None) -> Array:
        """Return for each token how far the given experts were from the router's own choice."""
        raise NotImplementedError

    def chosen_experts(self, ids: Sequence[int]) -> Array:
        """Return the routers' own choices by token and layer. A dense layer has -1."""
        raise NotImplementedError

    @abstractmethod
    def encode(self, prompt: Prompt) -> list[int]:
        """Return the token ids of a text or a chat."""

    def encode_chat(self, messages: Chat, options: Mapping[str, Any], begun: str = "") -> list[int]:
        """Return a chat's tokens under these template options, followed by ``begun``."""
        return self.encode(messages) + (self.encode(begun) if begun else [])

    @abstractmethod
    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        """Return the text of these tokens. Special tokens are left out, unless ``special``."""

    def noise(self, dtype: str, sequences: Sequence[Scored]) -> Array:
        """Return how far computing in ``dtype`` moves each of these sequences' logprobs."""
        return np.zeros(1)

    def write_variant(self, folder: Path, *, body: bool, head: bool) -> None:
        """Save a changed copy of the weights, for tests of weight updates.

        ``head`` changes the last norm, which leaves the KV of any prompt as it was. ``body``
        changes the layers.
        """
        raise NotImplementedError

    def write_adapter(self, folder: Path, rank: int) -> None:
        """Save a random LoRA adapter for this model, which must be dense."""
        raise NotImplementedError


class OfEngine(Model):
    """The model of an engine that computes its own right logits, as the simulator does.

    Its tokens are bytes.
    """

    vocabulary = Vocabulary([bytes([n]).decode(errors="replace") for n in range(256)], (), ())

    def __init__(
        self, base: Path, logits: Callable[[Path, Sequence[int], int], Any], serving: Serving
    ) -> None:
        self.base, self._logits, self.serving = base, logits, serving

    def logits(self, ids: Sequence[int], count: int = 1, checkpoint: Path | None = None) -> Array:
        return np.array(self._logits(checkpoint or self.base, ids, count), float)

    def encode(self, prompt: Prompt) -> list[int]:
        return list(str(prompt).encode())

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        return bytes(ids).decode(errors="replace")

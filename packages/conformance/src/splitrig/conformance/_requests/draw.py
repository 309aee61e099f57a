"""Draws requests from a seed. No prompt is drawn twice."""

import base64
import random
from collections.abc import Sequence
from typing import Any

from splitrig.conformance._requests.steps import Send
from splitrig.oracle import Model

# Slow schedulers let requests pile up, so that they are prefilled together and join decode so.
TOGETHER = ("prefill.bootstrap", "decode.transfer")
DECODING = ("decode.running",)

_BODY = {
    "top": "top_logprobs_num",
    "named": "token_ids_logprob",
    "prompt_from": "logprob_start_len",
    "stream": "stream",
    "adapter": "lora_path",
    "images": "image_data",
    "experts": "return_routed_experts",
    "hidden_states": "return_hidden_states",
}
_OF_SEND = set(Send.__struct_fields__) - {"body", "path", "slow_in"}


class Draw:
    """Makes prompts and requests for a model, from one seed."""

    def __init__(self, model: Model, seed: str) -> None:
        self.model, self.random = model, random.Random(seed)
        pieces, special = model.vocabulary.pieces, set(model.vocabulary.special)
        self.last_token = model.vocabulary.size - 1
        plain = (
            t for t, piece in enumerate(pieces[:-1]) if piece.isascii() and piece.isprintable()
        )
        self._tokens = [token for token in plain if token not in special and pieces[token]]

    def prompt(self, length: int) -> list[int]:
        """Return so many random tokens, each of which is printable ASCII."""
        return self.random.choices(self._tokens, k=length)

    def text(self, length: int) -> str:
        """Return the text of so many random tokens."""
        return self.model.decode(self.prompt(length))

    def image(self, width: int, height: int) -> str:
        """Return an image of so many random pixels, as a data URL in the PPM format."""
        pixels = self.random.randbytes(3 * width * height)
        file = b"P6 %d %d 255\n%s" % (width, height, pixels)
        return f"data:image/x-portable-pixmap;base64,{base64.b64encode(file).decode()}"

    def with_images(
        self, sizes: Sequence[tuple[int, int]], length: int, new: int, **options: Any
    ) -> Send:
        """Return a request to ``/generate`` for a chat of new images and then so many tokens."""
        content = [*({"type": "image"} for _ in sizes), {"type": "text", "text": self.text(length)}]
        ids = self.model.encode([{"role": "user", "content": content}])
        images = [self.image(*size) for size in sizes]
        return self.send(self.model.decode(ids, special=True), new, images=images, **options)

    def greedy(self, prompt: Sequence[int], count: int) -> list[int]:
        """Return the tokens with which a right fleet answers a prompt at a temperature of 0."""
        ids = list(prompt)
        for _ in range(count):
            ids.append(int(self.model.logits(ids)[0].argmax()))
        return ids[len(prompt) :]

    def send(
        self,
        prompt: int | str | Sequence[Any],
        new: int = 8,
        *,
        logprobs: bool = True,
        slow_in: Sequence[str] = (),
        **options: Any,
    ) -> Send:
        """Return a request to ``/generate``, by default greedy and of full length.

        A number for ``prompt`` is its length. An option that is None is left out.
        """
        given = self.prompt(prompt) if isinstance(prompt, int) else prompt
        options = {name: value for name, value in options.items() if value is not None}
        own = {name: options.pop(name) for name in _OF_SEND if name in options}
        body = {"text" if isinstance(given[0], str) else "input_ids": given}
        body |= {key: options.pop(name) for name, key in _BODY.items() if name in options}
        stops = options.keys() & {"regex", "json_schema", "stop_token_ids"}
        sampling = {"max_new_tokens": new, "temperature": 0, "ignore_eos": not stops, **options}
        return Send(
            {**body, "return_logprob": logprobs, "sampling_params": sampling},
            slow_in=list(slow_in),
            **own,
        )

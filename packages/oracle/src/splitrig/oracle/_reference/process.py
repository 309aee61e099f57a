"""The command that starts the reference's process, and the client that talks to it."""

import copy
import json
import queue
import socket
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache, partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from splitrig.envhelpers._siblings import ProcessDied, Watch
from splitrig.oracle import _launch
from splitrig.oracle._faults import CannotJudge
from splitrig.oracle._readers.serving import Serving
from splitrig.oracle._reference import forward
from splitrig.oracle._reference.model import Array, Chat, Model, Prompt, Scored, Vocabulary
from splitrig.oracle._reference.unsplit import Send, Unsplit

# For a torch process beside the engines. On busy cores, threads that spin run 7x slower.
TORCH_ENV = {"OMP_WAIT_POLICY": "PASSIVE"}
_SECONDS = 1800
_RECALLED = 8  # so many answers are cached, each of at most as many rows


def reference_command(
    python: str,
    model: Path,
    address: Path,
    serving: Serving,
    *,
    compared: bool = False,
    copies: int = 1,
) -> list[str]:
    """Return the command that serves the reference for ``model`` on the socket ``address``.

    ``compared`` promises an unsplit engine for what Transformers cannot compute. As many
    questions are answered at once as the process has ``copies``.
    """
    fields = _server_fields(model, serving, compared)
    return [
        *_launch.command(python, "_reference.forward"),
        f"--server={fields}",
        f"--socket={address}",
        f"--copies={copies}",
    ]


def _server_fields(model: Path, serving: Serving, compared: bool) -> str:
    """Return the fields of the ``Server`` for a model with these settings, as JSON."""
    names = ("overrides", "tokenizer", "chat_template", "own_code")
    fields = {"base": str(model), "compared": compared, **{n: getattr(serving, n) for n in names}}
    return json.dumps({name: value for name, value in fields.items() if value})


def unloadable(model: Path, why: str) -> CannotJudge:
    """Return the error for a model that Transformers cannot load."""
    return CannotJudge(
        f"the reference cannot load the model in {model}: {why}. Give --model one that "
        "Transformers loads as it is, such as tiny:qwen3"
    )


def needs_unsplit(why: str) -> CannotJudge:
    """Return the error for engines that only an unsplit one can judge, where none can be had."""
    return CannotJudge(
        f"the oracle cannot judge these engines here, as {why}. Only a flow that starts its own "
        "engines on this host, and does not train, compares such engines with an unsplit one"
    )


def raise_if_unloadable(model: Path, death: ProcessDied) -> None:
    """Raise ``CannotJudge`` if the reference's process ended as it could not load the model."""
    if death.status == forward.UNLOADABLE:
        raise unloadable(model, death.tail.rpartition("\n")[2]) from None


class _Channel:
    """The connections to the copies of the process that ``reference_command`` starts."""

    def __init__(self, address: Path, watch: Watch, copies: int) -> None:
        self._address, self.watch = address, watch
        self._idle = queue.LifoQueue[Connection | None]()  # the last one used has the most loaded
        for _ in range(copies):
            self._idle.put(None)

    def ask(self, *message: object) -> bytes:
        """Send one of the messages that ``forward.py`` describes, and return the answer."""

        def ask() -> bytes:
            connection = self._idle.get()  # a call that was given up still takes its own answer
            try:
                connection = connection or self.watch.until(self._connect, _SECONDS, what)
                assert connection
                connection.send_bytes(json.dumps(message).encode())
                return connection.recv_bytes()
            except (EOFError, OSError) as error:
                raise self.watch.death(after_error=True) or error from None
            finally:
                self._idle.put(connection)

        what = "the reference model"
        return self.watch.call(ask, _SECONDS, what)

    def _connect(self) -> Connection | None:
        """Connect to the process's socket, or return None if it does not listen yet."""
        with socket.socket(socket.AF_UNIX) as end:
            return None if end.connect_ex(str(self._address)) else Connection(end.detach())


def connect(base: Path, address: Path, watch: Watch, serving: Serving, copies: int = 1) -> "Served":
    """Return the model that the reference's process at ``address`` was started for."""
    return Served(base, _Channel(address, watch, copies), serving)


class Served(Model):
    """A model whose answers come from the reference's process.

    Where that cannot compute it, the logits come from the unsplit engine that ``send`` posts to.
    """

    def __init__(
        self, base: Path, channel: _Channel, serving: Serving, send: Send | None = None
    ) -> None:
        self.base, self._channel, self.serving, self._send = base, channel, serving, send
        self._fields = _server_fields(base, serving, bool(send))
        self._take({})

    def _take(self, inputs: Mapping[str, object]) -> None:
        """Make every question about a request that has these inputs."""
        self._inputs = inputs
        self._ask = partial(self._channel.ask, self._fields, json.dumps(inputs))
        self._ask_or_recall = lru_cache(_RECALLED)(self._ask)  # steady traffic repeats itself

    @property
    def alive(self) -> bool:
        """Whether no watched process has died."""
        return self._channel.watch.death() is None

    def other(self, base: Path, serving: Serving, send: Send | None) -> "Served":
        """Return the reference for another model or other settings, from the same process."""
        return Served(base, self._channel, serving, send)

    def given(self, **inputs: object) -> Model:
        if self.unsplit or not (inputs := {name: v for name, v in inputs.items() if v}):
            return super().given(**inputs)
        _ = self.vocabulary, self.routing  # so that the copy need not ask for them again
        model = copy.copy(self)
        model._take({**self._inputs, **inputs})
        if "adapter" in inputs and (why := json.loads(model._ask("adapter_problem"))):
            raise CannotJudge(f"the oracle cannot apply the adapter {inputs['adapter']}: {why}")
        return model

    @cached_property
    def unsplit(self) -> str:
        return self.serving.quantized or str(json.loads(self._ask("obstacle")))

    @cached_property
    def _engine(self) -> Unsplit:
        if not self._send:
            raise needs_unsplit(self.unsplit)
        return Unsplit(self._send, self.vocabulary.size)

    @cached_property
    def routing(self) -> Sequence[int]:
        return () if self.unsplit else tuple(json.loads(self._ask("routing")))

    @cached_property
    def vocabulary(self) -> Vocabulary:  # type: ignore[override]
        return Vocabulary(**json.loads(self._ask("vocabulary")))

    @cached_property
    def sampling_defaults(self) -> Mapping[str, Any]:
        return dict(json.loads(self._ask("sampling_defaults")))

    def logits(self, ids: Sequence[int], count: int = 1, checkpoint: Path | None = None) -> Array:
        if self.unsplit:
            if checkpoint not in (None, self.base):
                raise CannotJudge(f"the oracle cannot follow new weights, as {self.unsplit}")
            return self._engine.logits(ids, count)
        ask = self._ask_or_recall if count <= _RECALLED else self._ask
        data = ask("logits", str(checkpoint or self.base), tuple(ids), count)
        return np.frombuffer(data, np.float32).reshape(count, -1)

    def logits_with_short_window(
        self, ids: Sequence[int], count: int, checkpoint: Path | None
    ) -> Array | None:
        if self.unsplit:  # which has the same window
            return None
        data = self._ask("logits_with_short_window", str(checkpoint or self.base), ids, count)
        return None if data == b"null" else np.frombuffer(data, np.float32).reshape(count, -1)

    def hidden_states(self, ids: Sequence[int], count: int, checkpoint: Path | None) -> Array:
        data = self._ask("hidden_states", str(checkpoint or self.base), ids, count)
        return np.frombuffer(data, np.float32).reshape(count, -1)

    def shortfalls(self, ids: Sequence[int], checkpoint: Path | None) -> Array:
        return np.frombuffer(self._ask("shortfalls", str(checkpoint or self.base), ids), np.float32)

    def chosen_experts(self, ids: Sequence[int]) -> Array:
        return np.array(json.loads(self._ask("chosen_experts", ids)))

    def encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return self._tokens("encode", prompt)
        return self.encode_chat(prompt, self.serving.template_options)

    def encode_chat(self, messages: Chat, options: Mapping[str, Any], begun: str = "") -> list[int]:
        return self._tokens("encode_chat", messages, options, begun)

    def _tokens(self, *question: object) -> list[int]:
        """Ask for a prompt's tokens, and raise ``CannotJudge`` if a reason comes back instead."""
        if isinstance(ids := json.loads(self._ask(*question)), str):
            raise CannotJudge(f"the oracle cannot render a prompt for this model: {ids}")
        return list(ids)

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        return str(json.loads(self._ask("decode", ids, special)))

    def noise(self, dtype: str, sequences: Sequence[Scored]) -> Array:
        if self.unsplit:
            return self._engine.noise(sequences)
        return np.frombuffer(self._ask("noise", dtype, sequences), np.float32)

    def write_variant(self, folder: Path, *, body: bool, head: bool) -> None:
        self._ask("write_variant", str(folder), body, head)

    def write_adapter(self, folder: Path, rank: int) -> None:
        self._ask("write_adapter", str(folder), rank)

"""The reference for a fleet: Transformers in float32, in a process of its own.

``_launch.py`` runs it in the engines' interpreter. Each message on its socket is JSON: the fields
of a ``Server``, the request's other inputs, a method and its arguments. The answer is JSON, or the
bytes of a float32 array.
"""

import argparse
import contextlib
import functools
import json
import os
import re
import shutil
import signal
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Listener
from pathlib import Path
from typing import Any

from . import adapters
from .loading import load_config, load_model, loader_for
from .text import Text

_KEPT_BYTES = 2**28  # smaller models stay loaded; of larger ones, only the last
_NOISE_ROWS, _NOISE_TOKENS = 256, 4
# A variant leaves these, so that a tiny model's choices of experts stay clear.
_OF_ROUTING = re.compile(r"embed_tokens|post_attention_layernorm|\.gate\.|\.router\.")

UNLOADABLE = 65  # the exit status for a model that cannot be loaded; the log's last line says why


@contextlib.contextmanager
def _exiting_if_unloadable() -> Iterator[None]:
    """Turn an error in the block into the exit status ``UNLOADABLE``, and print its cause."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        print(f"\n{type(error).__name__}: {' '.join(str(error).split()):.350}", flush=True)
        sys.exit(UNLOADABLE)


@dataclass
class Server(Text):
    """Answers the oracle's questions about one model. Each public method is one question."""

    compared: bool = False  # whether an unsplit engine gives the logits that this cannot

    def __post_init__(self) -> None:
        self._models: dict[tuple[str, str], Any] = {}

    def check(self) -> None:
        """Raise for a model that will not load, as far as that shows without its weights."""
        _ = self._config, self._tokenizer
        if (why := self.obstacle()) and not self.compared:
            raise ValueError(why)

    def obstacle(self) -> str:
        """Say why Transformers cannot compute this model as the engines do, if it cannot."""
        import transformers

        if getattr(self._config, "quantization_config", None):
            return "its weights are quantized"
        if self._config.model_type not in transformers.CONFIG_MAPPING:
            return "it needs remote code"
        loader_for(load_config(Path(self.base), self.overrides))
        return ""

    def routing(self) -> list[int]:
        """Return the layers and the experts for a token in each, or nothing for a dense model."""
        from .experts import count_experts

        text = self._config.get_text_config()
        routed = count_experts(self._config) and getattr(text, "num_experts_per_tok", 0)
        return [text.num_hidden_layers, routed] if routed else []

    def adapter_problem(self) -> str:
        """Say why the request's adapter cannot be applied, if it cannot."""
        model = self._model(str(self.base), "float32")
        try:
            adapters.read_adapter(model, Path(self.inputs["adapter"]))
        except Exception as error:  # safetensors has errors of its own
            return f"{error!s:.300}"
        return ""

    def logits(self, checkpoint: str, ids: list[int], count: int) -> Any:
        """Return the logits that follow each of the last ``count`` tokens of ``ids``."""
        return self._forward(checkpoint, "float32", ids, count)[0].logits[0]

    def hidden_states(self, checkpoint: str, ids: list[int], count: int) -> Any:
        """Return the last layer's normed state at each of the last ``count`` tokens."""
        output, _ = self._forward(checkpoint, "float32", ids, 1, output_hidden_states=True)
        return output.hidden_states[-1][0, -count:]

    def shortfalls(self, checkpoint: str, ids: list[int]) -> Any:
        """Return for each token how far the request's experts were from being the best."""
        return self._forward(checkpoint, "float32", ids, 1)[1].shortfalls

    def chosen_experts(self, ids: list[int]) -> Any:
        """Return the experts that the base model's routers choose, by token and layer."""
        return self._forward(str(self.base), "float32", ids, 1, experts=[])[1].chosen.tolist()

    def logits_with_short_window(self, checkpoint: str, ids: list[int], count: int) -> Any:
        """Return the logits if the last ``count - 1`` tokens see one less of a sliding window."""
        import torch

        config = self._config.get_text_config()
        if "sliding_attention" not in (getattr(config, "layer_types", None) or ()):
            return None
        places = torch.arange(len(ids))
        behind, decoded = places[:, None] - places, places[:, None] > len(ids) - count
        window = torch.where(decoded, config.sliding_window - 1, config.sliding_window)
        hidden = {
            "full_attention": behind < 0,
            "sliding_attention": (behind < 0) | (behind >= window),
        }
        masks = {
            kind: torch.where(own, -torch.inf, 0.0)[None, None] for kind, own in hidden.items()
        }
        return self._forward(checkpoint, "float32", ids, count, attention_mask=masks)[0].logits[0]

    def noise(self, dtype: str, sequences: list[tuple[list[int], int]]) -> Any:
        """Return how far ``dtype`` moves the logprobs of the likeliest and the chosen tokens.

        With the input ``same_experts``, it is not allowed to change a choice of experts.
        """
        import torch

        def logprobs(kind: str, ids: list[int], count: int, experts: Any = None) -> tuple[Any, Any]:
            count = min(count, _NOISE_ROWS)
            output, routing = self._forward(str(self.base), kind, ids[:-1], count, experts)
            return output.logits[0].float().log_softmax(-1), routing and routing.chosen

        exact = []
        for ids, count in sequences:
            rows, experts = logprobs("float32", ids, count)
            real = torch.tensor(ids[-len(rows) :])[:, None]
            tokens = torch.cat([rows.topk(_NOISE_TOKENS).indices, real], dim=1)
            exact.append((tokens, rows.gather(1, tokens), experts))
        moved = [
            (logprobs(dtype, ids, count, experts)[0].gather(1, tokens) - right).abs().flatten()
            for (ids, count), (tokens, right, experts) in zip(sequences, exact, strict=True)
        ]
        return torch.cat(moved)

    def write_variant(self, folder: str, body: bool, head: bool) -> None:
        """Save a copy of the model with random changes to its last norm, to its layers, or both."""
        import torch

        base = Path(self.base)
        model = load_model(base, "cpu", overrides=self.overrides)
        tied = model.get_output_embeddings().weight
        norms = [weight for weight in model.parameters() if weight.ndim == 1]
        with torch.no_grad():
            for seed, (name, weight) in enumerate(model.named_parameters()):
                in_body = weight is not tied and not _OF_ROUTING.search(name)
                if head if weight is norms[-1] else body and in_body:
                    random = torch.Generator().manual_seed(seed)
                    weight *= 1 + 0.3 * torch.randn(weight.shape, generator=random)
        # Rounded as the checkpoint is, since an engine keeps some weights in that type.
        model.to(load_config(base, {}).dtype or torch.float32).save_pretrained(folder)
        shutil.copyfile(base / "config.json", Path(folder, "config.json"))

    def write_adapter(self, folder: str, rank: int) -> None:
        """Save a random LoRA adapter for the model."""
        import torch

        with torch.no_grad():
            adapters.write_adapter(self._model(str(self.base), "float32"), Path(folder), rank)

    def _model(self, checkpoint: str, dtype: str) -> Any:
        """Return a checkpoint's model in this type, after loading it if need be."""
        import torch

        if (key := (checkpoint, dtype)) not in self._models:
            kept = self._models.items()
            self._models = {k: m for k, m in kept if m.get_memory_footprint() < _KEPT_BYTES}
            del kept
            # A later checkpoint is the run's own product, so its faults are not the user's.
            given = checkpoint == str(self.base)
            with _exiting_if_unloadable() if given else contextlib.nullcontext():
                self._models[key] = load_model(Path(checkpoint), "cpu", dtype, self.overrides)
            small = self._models[key].get_memory_footprint() < _KEPT_BYTES
            torch.set_num_threads(1 if small else torch.get_num_threads())
        return self._models[key]

    def _forward(
        self,
        checkpoint: str,
        dtype: str,
        ids: list[int],
        count: int,
        experts: Any = None,
        **options: Any,
    ) -> tuple[Any, Any]:
        """Run a checkpoint on ``ids`` and the request's other inputs, for ``count`` rows of logits.

        Return its output, and its ``Routing`` if the experts are given or asked for.
        """
        import torch

        from .experts import Routing

        model, tokens = self._model(checkpoint, dtype), torch.tensor([ids])
        experts = self.inputs.get("experts") if experts is None else experts
        routed = experts is not None or self.inputs.get("same_experts")
        options |= {"logits_to_keep": count, "use_cache": False, **self._pixels(tokens)}
        with (
            torch.inference_mode(),
            adapters.adapted(model, self.inputs.get("adapter")),
            Routing(model, len(ids), experts) if routed else contextlib.nullcontext() as routing,
        ):
            return model(tokens, **options), routing


def _fork(copies: int) -> None:
    """Make this process that many. If a copy ends, the first ends with the same status."""
    children: list[int] = []

    def follow(*_: object) -> None:
        for pid, status in (os.waitpid(child, os.WNOHANG) for child in children):
            if pid:
                os._exit(abs(os.waitstatus_to_exitcode(status)))

    for _ in range(copies - 1):
        if not (child := os.fork()):
            return
        children.append(child)
    signal.signal(signal.SIGCHLD, follow)


def main() -> None:
    """Load the model, and answer questions on the socket until the caller hangs up."""
    parser = argparse.ArgumentParser(prog="splitrig.oracle._reference.forward", description=__doc__)
    parser.add_argument("--server", required=True, help="the fields of the first one, as JSON")
    parser.add_argument("--socket", required=True)
    parser.add_argument("--copies", type=int, default=1, help="each takes one connection")
    args = parser.parse_args()

    # Most of this process's time is these imports; they overlap with the fleet's start.
    import transformers.modeling_utils
    import transformers.models.auto.modeling_auto

    transformers.logging.disable_progress_bar()

    @functools.cache
    def server_for(fields: str) -> Server:
        """Return the server of one model. A run may ask about others than the first."""
        server = Server(**json.loads(fields))
        with _exiting_if_unloadable():
            server.check()
        return server

    server_for(args.server)
    listener = Listener(args.socket, "AF_UNIX", backlog=args.copies)
    _fork(args.copies)
    with listener.accept() as connection:
        while message := connection.recv_bytes():
            fields, inputs, method, *arguments = json.loads(message)
            server = server_for(fields)
            server.inputs = json.loads(inputs)
            answer = getattr(server, method)(*arguments)
            array = hasattr(answer, "numpy")
            connection.send_bytes(
                answer.numpy().tobytes() if array else json.dumps(answer).encode()
            )

"""The reference for a fleet: Transformers in float32, in a process of its own.

It runs in the engines' interpreter, which may lack splitrig. Each message on its socket is JSON
that names a method of ``Server``. The answer is JSON too, or the bytes of a float32 array.
"""

import argparse
import functools
import json
import shutil
from multiprocessing.connection import Listener
from pathlib import Path
from typing import Any

_KEPT_BYTES = 2**28  # smaller models stay loaded; of larger ones, only the last
_NOISE_ROWS, _NOISE_TOKENS = 256, 4


def load_model(directory: Path, device: str, dtype: str = "float32") -> Any:
    """Load a checkpoint, refusing one that leaves any weight at its random start."""
    import torch
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        directory, dtype=getattr(torch, dtype), local_files_only=True, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{directory} lacks {len(missing)} tensors, such as {missing[0]}")
    return model.to(device).eval()


class Server:
    def __init__(self, base: Path) -> None:
        self._base = base
        self._models: dict[tuple[str, str], Any] = {}

    def logits(self, checkpoint: str, ids: list[int], count: int) -> Any:
        """For the token after each of the last ``count`` of ``ids``."""
        return self._forward(checkpoint, "float32", ids, count)

    def noise(self, dtype: str, sequences: list[tuple[list[int], int]]) -> Any:
        """How far that precision moves the logprobs of the likeliest tokens, and of the real."""
        import torch

        def logprobs(kind: str, ids: list[int], count: int) -> Any:
            count = min(count, _NOISE_ROWS)
            return self._forward(str(self._base), kind, ids[:-1], count).log_softmax(-1)

        exact = []
        for ids, count in sequences:
            rows = logprobs("float32", ids, count)
            real = torch.tensor(ids[-len(rows) :])[:, None]
            tokens = torch.cat([rows.topk(_NOISE_TOKENS).indices, real], dim=1)
            exact.append((tokens, rows.gather(1, tokens)))
        moved = [
            (logprobs(dtype, *sequence).gather(1, tokens) - right).abs().flatten()
            for sequence, (tokens, right) in zip(sequences, exact, strict=True)
        ]
        return torch.cat(moved)

    def vocabulary(self) -> dict[str, Any]:
        from transformers import AutoConfig

        tokenizer, ends = self._tokenizer, {self._tokenizer.eos_token_id}
        for name in ("config.json", "generation_config.json"):
            if (path := self._base / name).exists():
                named = json.loads(path.read_bytes()).get("eos_token_id")
                ends.update(named if isinstance(named, list) else [named])
        size = AutoConfig.from_pretrained(self._base).get_text_config().vocab_size
        return {
            "spare": max(0, size - len(tokenizer)),
            "pieces": tokenizer.batch_decode([[token] for token in range(len(tokenizer))]),
            "special": sorted({*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}),
            "ends": sorted(ends - {None}),
        }

    def encode(self, prompt: str | list[dict[str, str]]) -> list[int]:
        if isinstance(prompt, str):
            return list(self._tokenizer.encode(prompt))
        options = {"add_generation_prompt": True, "return_dict": True}
        return list(self._tokenizer.apply_chat_template(prompt, **options)["input_ids"])

    def decode(self, ids: list[int], special: bool) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=not special))

    def write_variant(self, folder: str, body: bool, head: bool) -> None:
        """Other weights. Those of the head leave the KV of any prompt as it was."""
        import torch

        model = load_model(self._base, "cpu")
        tied = model.get_output_embeddings().weight
        norms = [weight for weight in model.parameters() if weight.ndim == 1]
        with torch.no_grad():
            for seed, weight in enumerate(model.parameters()):
                if head if weight is norms[-1] else body and weight is not tied:
                    random = torch.Generator().manual_seed(seed)
                    weight *= 1 + 0.3 * torch.randn(weight.shape, generator=random)
        model.save_pretrained(folder)
        shutil.copyfile(self._base / "config.json", Path(folder, "config.json"))

    @functools.cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self._base, local_files_only=True)

    def _forward(self, checkpoint: str, dtype: str, ids: list[int], count: int) -> Any:
        import torch

        if (key := (checkpoint, dtype)) not in self._models:
            kept = self._models.items()
            self._models = {k: m for k, m in kept if m.get_memory_footprint() < _KEPT_BYTES}
            del kept
            self._models[key] = load_model(Path(checkpoint), "cpu", dtype)
            small = self._models[key].get_memory_footprint() < _KEPT_BYTES
            torch.set_num_threads(1 if small else torch.get_num_threads())
        with torch.inference_mode():
            found = self._models[key](torch.tensor([ids]), logits_to_keep=count, use_cache=False)
            return found.logits[0, -count:].float()


def main() -> None:
    parser = argparse.ArgumentParser(prog="splitrig.flows._checks.forward", description=__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--socket", required=True)
    args = parser.parse_args()

    # Most of this process's time is these imports; they overlap with the fleet's start.
    import transformers.modeling_utils
    import transformers.models.auto.modeling_auto

    transformers.logging.disable_progress_bar()
    server = Server(args.model)
    with Listener(args.socket, "AF_UNIX") as listener, listener.accept() as connection:
        while message := connection.recv_bytes():
            method, *arguments = json.loads(message)
            answer = getattr(server, method)(*arguments)
            array = hasattr(answer, "numpy")
            connection.send_bytes(
                answer.numpy().tobytes() if array else json.dumps(answer).encode()
            )


if __name__ == "__main__":
    main()

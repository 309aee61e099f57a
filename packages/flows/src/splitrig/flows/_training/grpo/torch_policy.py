"""Trains a Transformers model by GRPO."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer
from transformers.core_model_loading import revert_weight_conversion

from splitrig.envhelpers import InputError, UnfitError
from splitrig.flows._training.grpo.export import export_checkpoint
from splitrig.flows._training.grpo.loss import logprobs_and_entropy, response_loss
from splitrig.flows._training.grpo.policy import BETAS, TEMPERATURE, WEIGHT_DECAY, Group, Metrics
from splitrig.flows._training.grpo.reward import advantages
from splitrig.oracle._siblings import load_model
from splitrig.weightsync._siblings import read_checkpoint

MAX_GRAD_NORM = 1.0
PACK_TOKENS = 512  # of responses in one pass; each costs several vectors of the vocabulary's size
RECOMPUTE_ABOVE = 320  # tokens in one pass, from which on activations are no longer kept

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class TorchPolicy:
    """A Transformers model that AdamW trains through float32 master weights.

    The model itself holds the masters rounded to the checkpoint's dtypes. So it is exactly the
    model that the engines serve, while steps that are too small for bfloat16 still add up. With
    ``offload``, the masters and Adam's moments stay in host memory, which is slower but saves more
    than half of the GPU memory.
    """

    def __init__(
        self, base: Path, device: str, lr: float | None = None, offload: bool = False
    ) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise UnfitError("the trainer was given --device cuda, but torch sees no GPU")
        self._base = base
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(base, local_files_only=True)
            self._model = load_model(base, device)
        except (OSError, ValueError) as error:
            raise InputError(f"Transformers cannot load {base}: {error}") from error
        self._dtypes = _stored_dtypes(self._model, base)
        kinds = getattr(self._model.config.get_text_config(), "layer_types", None) or ()
        # A recurrent state or a window would run on from one response into the next.
        self._shares_prompts = {*kinds} <= {
            "full_attention"
        } and "vision_config" not in self._model.config
        home = "cpu" if offload else device
        self._masters = {weight: weight.detach().to(home, copy=True) for weight in self._dtypes}
        self.lr = lr or _default_lr(list(self._masters.values()))
        self._optimizer = torch.optim.AdamW(
            self._masters.values(), lr=self.lr, betas=BETAS, weight_decay=WEIGHT_DECAY, fused=True
        )
        # Transformers recomputes activations only in training mode, which must not add noise.
        self._model.train()
        for module in self._model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
            elif isinstance(getattr(module, "attention_dropout", None), float):
                module.attention_dropout = 0.0

    def encode(self, message: str) -> list[int]:
        """Return the prompt tokens for one user message, by the chat template if there is one."""
        text = f"{message}\n"
        if self._tokenizer.chat_template:
            text = self._tokenizer.apply_chat_template(
                [{"role": "user", "content": message}], add_generation_prompt=True, tokenize=False
            )
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def step(self, groups: list[Group]) -> Metrics:
        """Take one GRPO step on these groups of responses, and return its metrics."""
        count = sum(len(group.samples) for group in groups)
        loss = entropy = gap = 0.0
        own = []
        for group in groups:
            advantage = advantages(group.rewards)
            lengths = [len(sample.token_ids) for sample in group.samples]
            for pack in _packs(lengths, PACK_TOKENS * self._shares_prompts):
                responses = [group.samples[i].token_ids for i in pack]
                losses = []
                scores = self._score(group.prompt_ids, responses)
                for i, (logprobs, entropies) in zip(pack, scores, strict=True):
                    losses.append(response_loss(logprobs, entropies, advantage[i]))
                    own.append(logprobs.tolist())
                    served = logprobs.new_tensor(group.samples[i].logprobs)
                    gap += (logprobs - served).abs().mean().item() / count
                    entropy += entropies.mean().item() / count
                share = torch.stack(losses).sum() / count
                share.backward()
                loss += share.item()
        return Metrics(loss, entropy, self._apply_gradients(), gap, own)

    def export(self, target: Path) -> None:
        """Write the current weights as a checkpoint that is laid out like the base."""

        weights = self._model.named_parameters(remove_duplicate=False)
        tensors = _as_stored(self._model, self._base, {name: w.detach() for name, w in weights})
        types = read_checkpoint(self._base).types

        def new_bytes(name: str, original: memoryview) -> memoryview | None:
            """Return a trained tensor's bytes in its stored dtype, or None for an untrained one."""
            if name not in tensors:
                return None
            stored = tensors[name].to("cpu", _DTYPES[types[name].partition("[")[0]])
            return memoryview(stored.flatten().view(torch.uint8).numpy())

        export_checkpoint(self._base, target, new_bytes)

    def _score(
        self, prompt: list[int], responses: list[list[int]]
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Return each response's logprobs and entropies, computing the prompt only once."""
        device = self._model.device
        tokens, positions, mask, predictors = (x.to(device) for x in _pack(prompt, responses))
        if len(tokens) > RECOMPUTE_ABOVE and not self._model.is_gradient_checkpointing:
            self._model.gradient_checkpointing_enable()
        packed = {"position_ids": positions[None], "attention_mask": mask[None, None]}
        options = {"logits_to_keep": predictors, "use_cache": False}
        logits = self._model(
            tokens[None], **options, **packed if self._shares_prompts else {}
        ).logits[0]
        logprobs, entropy = logprobs_and_entropy(logits, tokens[len(prompt) :], TEMPERATURE)
        lengths = [len(response) for response in responses]
        return list(zip(logprobs.split(lengths), entropy.split(lengths), strict=True))

    def _apply_gradients(self) -> float:
        """Clip the gradients, update the masters and the model, and return the gradient norm."""
        norm = float(torch.nn.utils.clip_grad_norm_(self._masters.keys(), MAX_GRAD_NORM))
        if not math.isfinite(norm):
            raise FloatingPointError(
                f"the gradient's norm is {norm}; give a lower rate with --train-arg='--lr RATE'"
            )
        for weight, master in self._masters.items():
            master.grad = None if weight.grad is None else weight.grad.to(master.device)
            weight.grad = None
        self._optimizer.step()
        self._optimizer.zero_grad()
        with torch.no_grad():
            for weight, master in self._masters.items():
                weight.copy_(master.to(self._dtypes[weight]))
        return norm


def _default_lr(weights: list[torch.Tensor]) -> float:
    """Return the default learning rate, which is 1/5000 of the matrices' root mean square.

    Adam moves each weight by about the rate, and bfloat16 rounds away a change that is too small in
    proportion to the weight. The weights of different models differ tenfold in scale.
    """
    matrices = [weight for weight in weights if weight.ndim > 1]
    squares = sum(float(matrix.norm()) ** 2 for matrix in matrices)
    return math.sqrt(squares / sum(matrix.numel() for matrix in matrices)) / 5000


def _as_stored(model: Any, base: Path, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Give tensors that are named as the model's parameters the names and shapes of the checkpoint.

    Transformers renames some as it loads them, and stacks a layer's experts into one.
    """
    found, stored = revert_weight_conversion(model, tensors), read_checkpoint(base).types
    names = ((name, (name, f"{model.base_model_prefix}.{name}")) for name in stored)
    return {name: found[key] for name, keys in names for key in keys if key in found}


def _stored_dtypes(model: Any, base: Path) -> dict[torch.Tensor, torch.dtype]:
    """Return the dtype in which the checkpoint stores each parameter.

    A parameter that could not be exported raises ``InputError``.
    """
    named, types = list(model.named_parameters(remove_duplicate=False)), read_checkpoint(base).types
    # Each parameter is followed to its tensors as a stand-in that is filled with its number.
    marks = {name: torch.tensor(n).expand(weight.shape) for n, (name, weight) in enumerate(named)}
    dtypes = {
        named[int(mark[(0,) * mark.ndim])][1]: dtype
        for tensor, mark in _as_stored(model, base, marks).items()
        if (dtype := _DTYPES.get(types[tensor].partition("[")[0]))
    }
    for name, weight in named:
        if weight not in dtypes:
            raise InputError(
                f"the built-in trainer cannot export {name}: {base} stores it quantised or under "
                "another name. Use a model in bfloat16, float16 or float32."
            )
    return dtypes


def _packs(lengths: list[int], most: int) -> Iterator[list[int]]:
    """Split the indices of a group's responses into passes of about ``most`` tokens."""
    pack: list[int] = []
    for index, length in enumerate(lengths):
        if pack and sum(lengths[i] for i in pack) + length > most:
            yield pack
            pack = []
        pack.append(index)
    yield pack


def _pack(prompt: list[int], responses: list[list[int]]) -> tuple[torch.Tensor, ...]:
    """Lay a prompt and its responses end to end; each response sees the prompt and itself only.

    Returns the tokens, their positions, an additive attention mask, and for each response token
    the index of the token that predicts it.
    """
    tokens, positions, owners = list(prompt), list(range(len(prompt))), [0] * len(prompt)
    predictors = []
    for number, response in enumerate(responses, 1):
        predictors += [len(prompt) - 1, *range(len(tokens), len(tokens) + len(response) - 1)]
        tokens += response
        positions += range(len(prompt), len(prompt) + len(response))
        owners += [number] * len(response)
    owner = torch.tensor(owners)
    visible = ((owner == owner[:, None]) | (owner == 0)).tril()
    mask = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
    return torch.tensor(tokens), torch.tensor(positions), mask, torch.tensor(predictors)

"""Writes tiny seeded models. Transformers builds each from its config, and we choose the values.

``_launch.py`` runs it in an interpreter that has torch and Transformers. Its argument is JSON: for
each folder to write, the fields of a ``Recipe``.
"""

import itertools
import json
import string
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import drafts, routing

NO_TRANSFORMERS = 69  # the exit status in an interpreter that lacks torch or Transformers

_SPECIAL = ("<pad>", "<s>", "</s>")
_OF_VISION = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
_CHAT = "{% for m in messages %}<s>{{ m.role }}: CONTENT\n{% endfor %}<s>assistant:"
_TEXT = "{{ m.content }}"
_TEXT_OR_IMAGES = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}{{ '' }}"  # or Jinja would trim the line feed that follows
)
_PEAKED_GAINS = {"lm_head": 3.0, "q_proj": 1.3, "k_proj": 1.3, "q_b_proj": 1.7}
_ROUTER_BIAS = "correction_bias"
_END_GAIN = 1.3  # so that prompts can be found which are answered by the end token
_TIED_GAIN = 2.0  # peaked enough to end a reply rarely, and flat enough to explore


def write_model(
    folder: Path, config: Mapping[str, Any], peaked: bool, norm_spread: float, eagle: bool
) -> None:
    """Write a checkpoint with its tokenizer into a new folder."""
    import torch
    import transformers
    from safetensors.torch import load, save_file

    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    special = [*_SPECIAL, *(_OF_VISION if "vision_config" in config else ())]
    model_class = getattr(transformers, config["architectures"][0])
    model = model_class(transformers.AutoConfig.from_pretrained(folder)).float()
    with torch.no_grad():
        _seed(model, peaked, norm_spread, len(special))
        routing.make_choices_clear(model)
    model.to(getattr(torch, config["dtype"]))
    for name, buffer in model.named_buffers():
        if name.endswith(_ROUTER_BIAS):  # as real checkpoints store it, and as trainers export it
            buffer.data = buffer.float()
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    file, text = folder / "model.safetensors", config.get("text_config", config)
    if eagle:
        tensors = drafts.eagle_draft(load(file.read_bytes()), text["hidden_size"])
        save_file(tensors, file, {"format": "pt"})
        config = {**config, "architectures": [f"{config['architectures'][0]}Eagle"]}
    elif any(map(text.get, drafts.MTP_LAYERS)):
        save_file(drafts.with_mtp_layer(load(file.read_bytes()), text), file, {"format": "pt"})
    # Transformers has saved the config in its own newest spelling, which SGLang may not read.
    (folder / "config.json").write_text(json.dumps(config))
    _write_tokenizer(folder, model.config.get_text_config().vocab_size, special)
    if "vision_config" in config:
        _write_image_processor(folder, config["vision_config"])


def _seed(model: Any, peaked: bool, norm_spread: float, special: int) -> None:
    """Fill every parameter with numbers from fixed seeds. The first tokens are ``special``."""
    import numpy as np
    import torch

    of_matrices, of_vectors = np.random.default_rng(0), np.random.default_rng(1)
    biases = [(name, b) for name, b in model.named_buffers() if name.endswith(_ROUTER_BIAS)]
    for name, weight in [*model.named_parameters(), *biases]:
        (*_, owner, own), shape = name.split("."), tuple(weight.shape)
        if own == "A_log":  # some heads remember a few tokens, and some hundreds
            values = np.linspace(-5, -1, len(weight))
        elif own in ("sinks", "dt_bias"):
            values = of_vectors.normal(0, 1, shape)
        elif own.endswith("bias"):
            values = of_vectors.normal(0, 0.1, shape)
        elif weight.ndim == 1:  # a norm, which Transformers starts at 1, or at 0 if it adds 1
            values = of_vectors.normal(round(float(weight.mean())), norm_spread, shape)
        elif owner == "embed_tokens" and peaked:
            values = of_matrices.normal(0, 1, shape)
        else:
            gain = _PEAKED_GAINS.get(owner, 1) if peaked else 1
            inputs = shape[-1] if owner == "experts" else weight[0].numel()
            values = of_matrices.normal(0, gain / inputs**0.5, shape)
        if owner == "lm_head":  # no special token is ever likely but the end
            values[:special] *= _END_GAIN * np.eye(special)[:, [_SPECIAL.index("</s>")]]
        elif owner == "embed_tokens" and not peaked:
            values[special:] *= _TIED_GAIN
        weight.copy_(torch.from_numpy(values))
    embedding = model.get_input_embeddings().weight
    if peaked and embedding is model.get_output_embeddings().weight:
        _untie_in_effect(model.get_decoder().norm, embedding, special)


def _untie_in_effect(norm: Any, embedding: Any, special: int) -> None:
    """Give the last norm alternating signs, or a tied head would only ever repeat its input."""
    import torch

    signs = 1 - 2 * (torch.arange(embedding.shape[1]) % 2)
    added = (norm(torch.ones(len(signs))) - norm.weight).mean().round()  # some norms add 1
    norm.weight.copy_(signs * _PEAKED_GAINS["lm_head"] / len(signs) ** 0.5 - added)
    embedding[[token for token in range(special) if token != _SPECIAL.index("</s>")]] *= 0.1


def _write_tokenizer(folder: Path, size: int, special: list[str]) -> None:
    """Write a byte-level BPE tokenizer in which each token's text is printable ASCII."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    space_and_line_feed = "ĠĊ"
    singles = [*special, *space_and_line_feed, *string.digits]
    singles += [*string.ascii_letters, *string.punctuation]
    merges = list(itertools.product(string.ascii_lowercase, repeat=2))[: size - len(singles)]
    pieces = [*singles, *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    template = _CHAT.replace("CONTENT", _TEXT_OR_IMAGES if _OF_VISION[0] in special else _TEXT)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    settings |= zip(("pad_token", "bos_token", "eos_token"), _SPECIAL, strict=True)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _write_image_processor(folder: Path, vision: Mapping[str, Any]) -> None:
    """Write the settings by which Qwen's processors cut images and videos into patches."""
    side = vision["patch_size"] * vision["spatial_merge_size"]  # of the pixels of one token
    shared = {
        "processor_class": "Qwen3VLProcessor",
        "patch_size": vision["patch_size"],
        "temporal_patch_size": vision["temporal_patch_size"],
        "merge_size": vision["spatial_merge_size"],
        "size": {"shortest_edge": side**2, "longest_edge": (16 * side) ** 2},
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    image = {**shared, "image_processor_type": "Qwen2VLImageProcessor"}
    video = {**shared, "video_processor_type": "Qwen3VLVideoProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(image))
    (folder / "video_preprocessor_config.json").write_text(json.dumps(video))


def main() -> None:
    try:
        import torch
        import transformers
    except ModuleNotFoundError:
        sys.exit(NO_TRANSFORMERS)
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    for folder, recipe in json.loads(sys.argv[1]).items():
        write_model(Path(folder), **recipe)

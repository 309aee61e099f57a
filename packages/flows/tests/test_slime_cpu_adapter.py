"""The CPU adapter, with no slime installed: its layers against Transformers', and its errors."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from splitrig.flows._training.slime.cpu import splitrig_cpu_adapter as adapter
from splitrig.oracle import tiny_models
from splitrig.oracle._reference.loading import load_model

SWIG = "ignore:builtin type .* has no __module__ attribute"
pytestmark = pytest.mark.filterwarnings("default:::torch", "default:::transformers", SWIG)
LENGTHS = [5, 1, 9]


def imported(folder, module, *, on=True):
    path = [Path(adapter.__file__).parent] * on + [folder]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, path))}
    code = f"import {module} as it, sys; print(it.np.__version__, 'torch' in sys.modules)"
    return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)


@pytest.fixture
def initialize(tmp_path):
    """A package with every module that is patched."""
    for module in (name for name in adapter.PATCHES if name.startswith("slime.")):
        (file := tmp_path / f"{module.replace('.', '/')}.py").parent.mkdir(
            parents=True, exist_ok=True
        )
        file.write_text("import numpy as np\n")
    return "slime.backends.megatron_utils.initialize"


def test_it_is_inert_until_it_is_turned_on_and_then_waits_for_its_modules(tmp_path, initialize):
    assert imported(tmp_path, initialize).stdout == "1.x False\n"
    assert imported(tmp_path, initialize, on=False).stdout.startswith("2.")


def test_a_patch_that_no_longer_fits_is_named(tmp_path, initialize):
    (tmp_path / f"{initialize.replace('.', '/')}.py").write_text("import numpy\n")
    assert "CPU patch accept_numpy_2 does not fit" in imported(tmp_path, initialize).stderr


def test_so_is_one_whose_module_has_gone(tmp_path, initialize):
    (tmp_path / "slime/utils/reloadable_process_group.py").unlink()
    assert "CPU patch accept_a_newer_torch does not fit" in imported(tmp_path, initialize).stderr


def settings(dtype, **changes):
    usual = {
        "normalization": "RMSNorm",
        "layernorm_zero_centered_gamma": False,
        "window_size": None,
    }
    usual |= {"context_parallel_size": 1, "attention_dropout": 0.0, "sequence_parallel": True}
    return SimpleNamespace(**usual | changes, params_dtype=dtype, layernorm_epsilon=1e-6)


def packed_logits(model, tokens, config):
    """The model's forward pass over a pack, with each of our layers where slime has it."""
    import torch
    from transformers.models.qwen3.modeling_qwen3 import apply_rotary_pos_emb

    from splitrig.flows._training.slime.cpu import splitrig_cpu_layers as layers

    class Linear(torch.nn.Linear):
        def __init__(self, inputs, outputs, *, config):
            super().__init__(inputs, outputs, bias=False, dtype=config.params_dtype)

    def norm(theirs, hidden):
        ours = layers.Norm(config, len(theirs.weight), 1e-6)
        assert ours.weight.sequence_parallel
        ours.weight = theirs.weight
        return ours(hidden)

    def norm_linear(their_norm, linear, hidden):
        ours = layers.after_a_norm(Linear)(*linear.weight.shape[::-1], config=config)
        assert {name for name, _ in ours.named_parameters()} == {"weight", "layer_norm_weight"}
        ours.weight, ours.layer_norm_weight = linear.weight, their_norm.weight
        return ours(hidden)

    body, size = model.model, model.config.head_dim
    pack = SimpleNamespace(cu_seqlens_q=torch.tensor([0, *LENGTHS]).cumsum(0))
    hidden = body.embed_tokens(tokens)
    cos, sin = body.rotary_emb(hidden, torch.cat([torch.arange(n) for n in LENGTHS])[None])
    for layer in body.layers:
        own, mlp = layer.self_attn, layer.mlp
        query, key, value = (
            norm_linear(layer.input_layernorm, linear, hidden).unflatten(1, (-1, size))
            for linear in (own.q_proj, own.k_proj, own.v_proj)
        )
        turned = apply_rotary_pos_emb(
            norm(own.q_norm, query), norm(own.k_norm, key), cos[0], sin[0]
        )
        attended = layers.PackedAttention(config)(*turned, value, None, packed_seq_params=pack)
        hidden = hidden + own.o_proj(attended)
        gate, up = (
            norm_linear(layer.post_attention_layernorm, linear, hidden)
            for linear in (mlp.gate_proj, mlp.up_proj)
        )
        hidden = hidden + mlp.down_proj(mlp.act_fn(gate) * up)
    return model.lm_head(norm(body.norm, hidden))


@pytest.mark.e2e
@pytest.mark.parametrize(("dtype", "within"), [("float32", 1e-5), ("bfloat16", 0.05)])
def test_the_layers_give_transformers_logits_and_gradients(tmp_path, dtype, within):
    import torch

    model = load_model(*tiny_models(["tiny:qwen3"]), "cpu", dtype)
    tokens = torch.randint(512, (sum(LENGTHS),), generator=torch.Generator().manual_seed(0))

    def with_gradients(logits):
        loss = torch.nn.functional.cross_entropy(logits.float(), tokens.roll(1))
        return [logits, *torch.autograd.grad(loss, list(model.parameters()))]

    theirs = torch.cat([model(sequence[None]).logits[0] for sequence in tokens.split(LENGTHS)])
    ours = packed_logits(model, tokens, settings(getattr(torch, dtype)))
    for found, right in zip(with_gradients(ours), with_gradients(theirs), strict=True):
        assert (found - right).float().norm() < within * right.float().norm()


@pytest.mark.e2e
@pytest.mark.parametrize(
    "change",
    [
        {"normalization": "LayerNorm"},
        {"context_parallel_size": 2},
        {"attention_dropout": 0.1},
        {"window_size": (8, 0)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_what_the_layers_cannot_compute_is_refused(tmp_path, change):
    import torch

    model, tokens = load_model(*tiny_models(["tiny:qwen3"]), "cpu"), torch.arange(sum(LENGTHS))
    with pytest.raises(ValueError, match="on a CPU"):
        packed_logits(model, tokens, settings(torch.float32, **change))


@pytest.mark.e2e
def test_no_state_of_linear_attention_passes_from_one_packed_sequence_to_the_next():
    import torch

    from splitrig.flows._training.slime.cpu import splitrig_cpu_linear_attention as ours

    torch.manual_seed(0)
    convolution = ours.ShortConvolution(8, 4, bias=False)

    def attended(hidden, lengths):
        bounds = torch.tensor([0, *lengths]).cumsum(0)
        heads = convolution(hidden, bounds)[0].unflatten(-1, (2, 4))
        gates = heads[..., 0].sigmoid()
        return ours.gated_delta_rule(*[heads] * 3, g=-gates, beta=gates, cu_seqlens=bounds)[0]

    hidden = torch.randn(1, sum(LENGTHS), 8)
    apart = torch.cat([attended(each, [each.shape[1]]) for each in hidden.split(LENGTHS, 1)], 1)
    assert torch.allclose(attended(hidden, LENGTHS), apart)
    assert not torch.allclose(attended(hidden, [sum(LENGTHS)]), apart)

"""A run across a cluster: what the record says of each node, and the proof of their link."""

import json
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from splitrig.flows._core.run import Run
from splitrig.pdserver import Fleet, FleetSpec
from splitrig.pdserver._fleet.spec import Plugin
from splitrig.pdserver._placement.ray.sites import Nodes

_LINK_TOKENS = 96
_LINK_VOCABULARY = range(100, 250)  # ordinary tokens in any tokenizer
_BYTES = {"float32": 4, "float": 4, "bfloat16": 2, "bf16": 2, "float16": 2, "half": 2}


def open_nodes(run: Run, spec: FleetSpec, plugins: Sequence[Plugin], shared: Path | None) -> Nodes:
    assert run.cluster
    nodes = Nodes(run.cluster, spec, plugins, None if run.job.dry else shared)
    notes: dict[str, dict[str, str]] = {"hosts": {}}
    for name, facts in nodes.facts.items():
        run.watch.emit("host", host=name, **facts)
        said = {"hosts": " and ".join(facts["roles"]), **facts["notes"]}
        if spec.engine == "sglang":
            said["sglang"] = "{version} in {path}".format(**facts["sglang"])
        for topic, text in said.items():
            notes.setdefault(topic, {})[name] = text
        for warning in facts["warnings"]:
            run.warn(f"{name}: {warning}")
        if any(gpu["vendor"] == "sim" for gpu in facts["gpus"]):
            run.simulated("GPUs")
    for topic, texts in notes.items():
        each = "; ".join(f"{name}: {text}" for name, text in texts.items())
        agreed = set(texts.values())
        run.note(topic, agreed.pop() if len(agreed) == 1 and topic != "hosts" else each)
    return nodes


def see_link(run: Run, fleet: Fleet) -> None:
    """Record the decode node's counters around one prompt that no cache holds."""
    assert run.cluster
    sender, receiver = run.cluster.homes["prefill-0"], run.cluster.homes["decode-0"]

    def counters() -> Any:
        asked = receiver.ask("link_counters", sender.address)
        return run.watch.wait(asked, None, f"the counters of {receiver}")

    info = run.watch.call(lambda: fleet["decode-0"].client.get("/server_info"), None, "decode-0")
    config = json.loads((run.model / "config.json").read_bytes())
    before = counters()
    prompt = random.choices(_LINK_VOCABULARY, k=_LINK_TOKENS)
    fleet.generate(prompt, max_new_tokens=2, via=("prefill-0", "decode-0"))
    seen = {
        "from": sender.name,
        "to": receiver.name,
        "tokens": _LINK_TOKENS,
        "token_bytes": kv_bytes(config, info),
        "before": before,
        "after": counters(),
    }
    run.see("link", seen)


def kv_bytes(config: Mapping[str, Any], server: Mapping[str, Any]) -> int | None:
    """The least that one token's KV cache takes, or None for a layout that we cannot size."""
    config = {**config, **(config.get("text_config") or {})}
    names = (server.get("kv_cache_dtype"), server.get("dtype"))
    dtype = str(next((name for name in names if name not in (None, "auto")), "half"))
    width = 1 if dtype.startswith("fp8") else _BYTES.get(dtype)
    # Hybrid models keep KV in only some layers, and each family says which in its own way.
    hybrid = any(word in key for key in config for word in ("mamba", "linear_", "hybrid"))
    try:
        if kinds := config.get("layer_types"):
            layers = kinds.count("full_attention")
        else:
            layers = 0 if hybrid else config["num_hidden_layers"]
        if config.get("kv_lora_rank"):
            values = config["kv_lora_rank"] + config["qk_rope_head_dim"]
        else:
            heads = config["num_attention_heads"]
            size = config.get("head_dim") or config["hidden_size"] // heads
            values = 2 * (config.get("num_key_value_heads") or heads) * size
    except KeyError:
        return None
    return int(layers * values * width) if layers and width else None

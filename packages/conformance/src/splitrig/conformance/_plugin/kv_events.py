"""Subscribes to an engine's KV events, and keeps the index of its cache that a router would."""

import importlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from splitrig.conformance._plugin.queues import TRANSFERS, role_of
from splitrig.pdserver import hooks

_ENDPOINT = "inproc://splitrig-kv-events"
_REPLICAS = ("dp_size", "attn_dp_size")  # with several, each has a cache and a publisher


@dataclass
class _Index:
    """What a publisher has announced."""

    socket: Any
    expected: int = 0  # the number of the next batch
    prefixes: dict[int, tuple[int, ...]] = field(default_factory=dict)  # by the last block's hash
    sizes: dict[int, int] = field(default_factory=dict)  # of the blocks that are on the device
    prompts: list[tuple[int, ...]] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)

    def take(self, event: dict[str, Any]) -> None:
        """Apply one event."""
        hashes, on_device = event.get("block_hashes", ()), event.get("medium") in (None, "GPU")
        if event["type"] == "AllBlocksCleared":
            self.sizes.clear()
        elif event["type"] == "BlockRemoved" and on_device:
            for block in hashes:
                self.sizes.pop(block, None)
        elif event["type"] == "BlockStored" and on_device:
            prefix, size = self.prefixes.get(event["parent_block_hash"], ()), event["block_size"]
            for number, block in enumerate(hashes):
                prefix += tuple(event["token_ids"][number * size : (number + 1) * size])
                self.prefixes[block], self.sizes[block] = prefix, size
            if not any(prompt[: len(prefix)] == prefix for prompt in self.prompts):
                self.wrong.append(f"its KV events name {len(prefix)} tokens that begin no prompt")


_indexes: list[_Index] = []


def _subscribe(_result: None, publisher: Any) -> None:
    """Listen to a new publisher. If its endpoint is outside this process, it gets one more."""
    endpoint = publisher._endpoint
    if not endpoint.startswith("inproc://"):
        publisher._pub.bind(endpoint := _ENDPOINT)
    socket = publisher._ctx.socket(importlib.import_module("zmq").SUB)
    socket.subscribe(b"")
    socket.connect(endpoint)
    _indexes.append(_Index(socket))


def note_prompt(request: Any) -> None:
    """Remember a prompt, of which the cache may come to hold a prefix."""
    for index in _indexes:
        index.prompts.append(tuple(request.input_ids))


def forget() -> None:
    """Drop the round's prompts, as the cache has been emptied."""
    for index in _indexes:
        for table in (index.prompts, index.prefixes, index.wrong):
            table.clear()


def differences(scheduler: Any, met: Counter[str]) -> list[str]:
    """Take in the new events, and say how an idle prefill's cache differs from what they tell.

    Only a plain cache of tokens is compared. The events may be a moment behind.
    """
    if not _indexes or role_of(scheduler) != "prefill":
        return []
    index, decode = _indexes[-1], importlib.import_module("msgspec").msgpack.decode
    one_cache = all(getattr(scheduler.server_args, size, None) in (None, 1) for size in _REPLICAS)
    if one_cache and importlib.import_module("torch.distributed").get_rank():
        return ["a rank other than the first publishes KV events too"]
    while index.socket.poll(0):
        _, number, batch = index.socket.recv_multipart()
        if (got := int.from_bytes(number, "big")) != index.expected:
            index.wrong.append(f"batch {got} of its KV events came in place of {index.expected}")
        index.expected = got + 1
        _, events, *rank = decode(batch)
        if one_cache and any(rank[:1]):
            index.wrong.append(f"its KV events name DP rank {rank[0]}, and it has only rank 0")
        for event in events:
            met[f"KV event {event['type']}"] += 1
            index.take(event)
    cache, told = scheduler.tree_cache, sum(index.sizes.values())
    plain = scheduler.spec_algorithm.is_none() and not scheduler.model_config.is_multimodal
    if not plain or cache.supports_mamba() or cache.supports_swa():
        return []
    if told != (size := cache.evictable_size() + cache.protected_size()):
        return [f"its KV events tell of {told} cached tokens, and it has {size}"]
    return index.wrong[:1]


def register() -> None:
    """Register the hook."""
    hooks.after(_subscribe, f"{TRANSFERS}.kv_events.ZmqEventPublisher._socket_setup")

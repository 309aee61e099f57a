"""Sends a checkpoint's tensors to the engines through a process group, a bucket at a time."""

import socket
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import distributed

from splitrig.weightsync._siblings import read_checkpoint

# SGLang puts a group's keys under its name twice, and torch puts its first group's under "0". With
# this name and this prefix the two meet, so that no private function of torch's is needed.
NAME, _PREFIX = "splitrig/0", "splitrig/0/splitrig"
_BUCKET_BYTES = 512 * 2**20  # slime's default
_LEAST_BUCKETS = 4  # so that a small model, too, arrives in parts

Bucket = dict[str, torch.Tensor]


@dataclass
class Broadcaster:
    """Rank 0 of a group whose other ranks are those of the engines."""

    address: str  # at which the engines reach this host
    backend: str
    device: str
    timeout: float

    def listen(self, ranks: int) -> dict[str, Any]:
        """Open a new group's rendezvous, and return what ``/init_weights_update_group`` takes."""
        if distributed.is_initialized():
            distributed.destroy_process_group()
        family = socket.AF_INET6 if ":" in self.address else socket.AF_INET
        server = socket.create_server((self.address, 0), family=family)  # torch would bind all
        port, self._size = server.getsockname()[1], 1 + ranks
        self._store = distributed.TCPStore(
            self.address,
            port,
            self._size,
            is_master=True,
            timeout=timedelta(seconds=self.timeout),
            wait_for_workers=False,
            master_listen_fd=server.detach(),
        )
        where = {"master_address": self.address, "master_port": port}
        return {**where, "world_size": self._size, "group_name": NAME, "backend": self.backend}

    def join(self) -> None:
        """Wait until the engines have joined the group."""
        distributed.init_process_group(
            self.backend,
            store=distributed.PrefixStore(_PREFIX, self._store),
            rank=0,
            world_size=self._size,
            timeout=timedelta(seconds=self.timeout),
        )

    def buckets(self, folder: Path) -> Iterator[tuple[dict[str, Any], Bucket]]:
        """Yield each bucket of a checkpoint, after the fields that announce it to an engine."""
        tensors = read_checkpoint(folder).tensors
        most = min(_BUCKET_BYTES, sum(span.size for span in tensors.values()) / _LEAST_BUCKETS)
        bucket: Bucket = {}
        # An attention stays whole, as SGLang fuses some of its tensors only if they come together.
        parts = groupby(sorted(tensors), lambda name: name.partition(".self_attn.")[0])
        for part in (units := [list(names) for _, names in parts]):
            for name in part:
                with safe_open(tensors[name].path, "pt", self.device) as file:
                    bucket[name] = file.get_tensor(name)
            if part is units[-1] or sum(each.nbytes for each in bucket.values()) >= most:
                fields = {
                    "names": list(bucket),
                    "dtypes": [str(each.dtype).removeprefix("torch.") for each in bucket.values()],
                    "shapes": [list(each.shape) for each in bucket.values()],
                }
                yield {**fields, "group_name": NAME}, bucket
                bucket = {}

    def send(self, bucket: Bucket) -> None:
        """Broadcast a bucket's tensors."""
        for tensor in bucket.values():
            distributed.broadcast(tensor, 0)
        if self.device == "cuda":
            torch.cuda.synchronize()

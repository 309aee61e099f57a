"""What the driver and an agent agree on."""

import contextlib
import hashlib
import queue
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from splitrig import envhelpers, pdserver, rdma
from splitrig.pdserver._fleet.work import in_background

BEAT_SECONDS = 1.0
# Either end gives the other up after this long without a message.
SILENCE_SECONDS = 15.0
# Until the first call has been answered, Ray may still be starting a worker. Nothing is held yet.
HELLO_SECONDS = 120.0
GRACE_SECONDS = 2.0

if TYPE_CHECKING:
    Channel = Connection[Any, Any]
else:
    Channel = Connection


def build() -> str:
    """A digest of the code that both ends run. Two checkouts can bear one version number."""
    digest = hashlib.sha256()
    for package in (envhelpers, pdserver, rdma):
        for file in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:12]


class Outbox:
    """Sends in order, and never makes the sender wait: the far end may have stopped reading."""

    def __init__(self, channel: Channel) -> None:
        self._queue: queue.SimpleQueue[object] = queue.SimpleQueue()
        self.closed = in_background(lambda: self._drain(channel))

    def send(self, *message: object) -> None:
        self._queue.put(message)

    def close(self) -> None:
        self._queue.put(None)

    def _drain(self, channel: Channel) -> None:
        with contextlib.suppress(OSError):  # whoever reads the channel reports its end
            while message := self._queue.get():
                channel.send(message)

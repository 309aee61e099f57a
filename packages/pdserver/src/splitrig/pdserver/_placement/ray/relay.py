"""The Ray driver: ``python -m splitrig.pdserver._placement.ray.relay SOCKET ADDRESS``.

It lists the nodes, reserves the bundles that it is sent, and carries messages to and from an
agent in each. As ``__main__`` its actor travels by value, so a node that lacks splitrig can say so.
"""

import contextlib
import os
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from multiprocessing.connection import Client, Pipe
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

_AGENT = "splitrig.pdserver._placement.ray.agent"
_BATCH_BYTES = 2**20


class SplitrigNode:
    """A pipe to an agent, which takes the pipe's end as the order to clean up."""

    def visibility(self) -> dict[str, str]:
        return {k: v for k, v in os.environ.items() if k.endswith("_VISIBLE_DEVICES")}

    def open(self) -> None:
        self._pipe, theirs = Pipe()
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._agent = subprocess.Popen(
                [sys.executable, "-P", "-m", _AGENT], stdin=theirs.fileno(), stderr=self._stderr
            )

    def send(self, messages: list[bytes]) -> None:
        for message in messages:
            self._pipe.send_bytes(message)

    def receive(self) -> list[bytes] | str:
        """The agent's next messages, or why there will be no more."""
        messages: list[bytes] = []
        try:
            while not messages or (self._pipe.poll() and sum(map(len, messages)) < _BATCH_BYTES):
                messages.append(self._pipe.recv_bytes())
        except (EOFError, OSError):
            if not messages:
                return self._last_words()
        return messages

    def _last_words(self) -> str:
        status = self._agent.wait()
        self._stderr.seek(0)
        said = self._stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
        if "No module named" in said:
            return f"its Ray runs {sys.executable}, which lacks this splitrig: {said[-300:]}"
        return f"its agent ended with status {status}: {said[-300:]}".removesuffix(": ")


def _machines() -> list[dict[str, Any]]:
    here = ray.get_runtime_context().get_node_id()
    nodes = [node for node in ray.nodes() if node["Alive"]]
    hostnames = [node["NodeManagerHostname"] for node in nodes]
    machines = []
    for node, hostname in zip(nodes, hostnames, strict=True):
        name, address = node["NodeName"], node["NodeManagerAddress"]
        machines.append(
            {
                "id": node["NodeID"],
                "address": address,
                "name": hostname if name == address and hostnames.count(hostname) == 1 else name,
                "cpus": node["Resources"].get("CPU", 0),
                "gpus": node["Resources"].get("GPU", 0),
                "here": node["NodeID"] == here,
            }
        )
    return machines


def _bundle(share: dict[str, Any], here: str) -> dict[str, float]:
    bundle = {
        "CPU": 1 if share["engines"] else 0,
        "GPU": share["gpus"] + share["driver_gpus"],
        f"node:{here}": 0.001 if share["driver_gpus"] else 0,
    }
    return {resource: amount for resource, amount in bundle.items() if amount}


def _actor(group: Any, index: int, cpus: int, gpus: int) -> Any:
    strategy = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=index)
    options = {"num_cpus": cpus, "num_gpus": gpus, "max_concurrency": 2}
    return ray.remote(SplitrigNode).options(scheduling_strategy=strategy, **options).remote()


def _carry(actor: Any, outgoing: "queue.SimpleQueue[bytes]", tell: Callable[[Any], None]) -> None:
    def send() -> None:
        while True:
            messages = [outgoing.get()]
            while not outgoing.empty():
                messages.append(outgoing.get())
            ray.wait([actor.send.remote(messages)])  # a failure shows in `receive` too

    try:
        ray.get(actor.open.remote())
        threading.Thread(target=send, daemon=True).start()
        while isinstance(messages := ray.get(actor.receive.remote()), list):
            for message in messages:
                tell(message)
        tell(messages)
    except Exception as error:
        print(error, file=sys.stderr)
        tell(f"Ray lost its worker there ({type(error).__name__})")


def main(socket: str, address: str) -> None:
    driver, sending = Client(socket), threading.Lock()

    def teller(index: int) -> Callable[[Any], None]:
        def tell(news: bytes | str) -> None:
            with sending, contextlib.suppress(ConnectionError):
                driver.send((index, news))

        return tell

    ray.init(address=address, log_to_driver=False)
    machines = _machines()
    driver.send(machines)
    shares = driver.recv()
    here = next(machine["address"] for machine in machines if machine["here"])
    group = placement_group([_bundle(share, here) for share in shares], strategy="STRICT_SPREAD")
    try:
        while not group.wait(1):
            if driver.poll():  # it has the deadline, and has hung up
                raise EOFError
        driver.send(ray.util.placement_group_table(group)["bundles_to_node_id"])
        outgoing: dict[int, queue.SimpleQueue[bytes]] = {}
        actors, holder = {}, None
        for index, share in enumerate(shares):
            if share["engines"]:
                actors[index] = _actor(group, index, 1, share["gpus"])
            if share["driver_gpus"]:
                holder = _actor(group, index, 0, share["driver_gpus"])
        driver.send(ray.get(holder.visibility.remote()) if holder else {})
        for index, actor in actors.items():
            outgoing[index] = queue.SimpleQueue()
            work = (actor, outgoing[index], teller(index))
            threading.Thread(target=_carry, args=work, daemon=True).start()
        while True:
            index, message = driver.recv()
            outgoing[index].put(message)
    except (EOFError, ConnectionError):
        remove_placement_group(group)  # after any other end, Ray removes it with our job
        os._exit(0)  # threads are still inside Ray, which does not shut down safely under them


if __name__ == "__main__":
    main(*sys.argv[1:])

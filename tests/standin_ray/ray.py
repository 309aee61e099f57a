"""As much of Ray as the relay uses, for quick tests. It shows nothing about Ray.

STANDIN_RAY holds the nodes as JSON: each one's name, and optionally its gpus, env and busy.
An actor is this file run as a program, which ends with the relay.
"""

import itertools
import json
import os
import runpy
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from multiprocessing.connection import Connection, Pipe
from types import SimpleNamespace

NODES = json.loads(os.environ["STANDIN_RAY"])


class RayTaskError(Exception):
    def __init__(self, cause):
        self.cause = cause


class ActorDiedError(Exception):
    pass


def init(address, **options):
    pass


def get_runtime_context():
    return SimpleNamespace(get_node_id=lambda: "0")


def nodes():
    return [
        {
            "Alive": True,
            "NodeID": str(index),
            "NodeName": node["name"],
            "NodeManagerHostname": "one-machine",
            "NodeManagerAddress": f"127.0.0.{index + 2}",
            "Resources": {"CPU": 2, "GPU": node.get("gpus", 0)},
        }
        for index, node in enumerate(NODES)
    ]


class placement_group:
    def __init__(self, bundles, strategy):
        pinned = [any(key.startswith("node:") for key in bundle) for bundle in bundles]
        free = iter(range(any(pinned), len(NODES)))
        self.places = [0 if pin else next(free) for pin in pinned]
        self.gpus = [list(range(NODES[place].get("gpus", 0))) for place in self.places]

    def wait(self, seconds):
        busy = any(NODES[place].get("busy") for place in self.places)
        time.sleep(seconds if busy else 0)
        return not busy


def placement_group_table(group):
    return {"bundles_to_node_id": dict(enumerate(map(str, group.places)))}


def remove_placement_group(group):
    pass


def PlacementGroupSchedulingStrategy(group, index):
    return group, index


def remote(**options):
    return lambda kind: SimpleNamespace(kind=kind, options=lambda **more: Actor(kind, **more))


class Actor:
    def __init__(self, kind, scheduling_strategy, num_gpus, **options):
        group, index = scheduling_strategy
        mask = ",".join(str(group.gpus[index].pop(0)) for _ in range(num_gpus))
        env = {**os.environ, **NODES[group.places[index]].get("env", {})}
        self._line, theirs = Pipe()
        self._keys, self._pending, self._sending = itertools.count(), {}, threading.Lock()
        argv = [sys.executable, "-P", __file__, sys.argv[0], kind.__name__]
        with theirs:
            subprocess.Popen(argv, stdin=theirs.fileno(), env=env | {"CUDA_VISIBLE_DEVICES": mask})
        threading.Thread(target=self._listen, daemon=True).start()

    def remote(self):
        return self

    def __getattr__(self, name):
        method = SimpleNamespace(remote=lambda *args: self._submit(name, args))
        method.options = lambda **options: method
        return method

    def _submit(self, name, args):
        key = next(self._keys)
        with self._sending:
            future = self._pending[key] = Future()
            try:
                self._line.send((key, name, args))
            except OSError:
                raise ActorDiedError from None
        return future

    def _listen(self):
        try:
            while True:
                key, raised, value = self._line.recv()
                future = self._pending.pop(key)
                future.set_exception(RayTaskError(value)) if raised else future.set_result(value)
        except (EOFError, OSError):
            with self._sending:
                self._line.close()
                for future in self._pending.values():
                    future.set_exception(ActorDiedError())


def serve(relay, name):
    actor, line, sending = runpy.run_path(relay)[name].kind(), Connection(0), threading.Lock()

    def answer(key, method, args):
        try:
            reply = key, False, getattr(actor, method)(*args)
        except Exception as error:
            reply = key, True, error
        with sending:
            line.send(reply)

    while True:
        threading.Thread(target=answer, args=line.recv(), daemon=True).start()


get = Future.result
util = exceptions = sys.modules[__name__]
for _module in ("", ".util", ".util.placement_group", ".util.scheduling_strategies"):
    sys.modules[f"ray{_module}"] = util
if __name__ == "__main__":
    serve(*sys.argv[1:])

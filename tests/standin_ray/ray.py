"""As much of Ray as the relay uses, in one process, for quick tests. It shows nothing about Ray.

STANDIN_RAY holds the nodes as JSON: each one's name, and optionally its gpus, env and busy.
"""

import json
import os
import sys
import threading
import time
from concurrent import futures
from types import SimpleNamespace
from unittest import mock

NODES = json.loads(os.environ["STANDIN_RAY"])
_threads = futures.ThreadPoolExecutor(32)
_entering = threading.Lock()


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


def PlacementGroupSchedulingStrategy(group, placement_group_bundle_index):
    return group, placement_group_bundle_index


class remote:
    def __init__(self, kind):
        self._actor = kind()

    def options(self, scheduling_strategy, num_gpus, **options):
        group, index = scheduling_strategy
        mask = ",".join(str(group.gpus[index].pop(0)) for _ in range(num_gpus))
        self._env = {**NODES[group.places[index]].get("env", {}), "CUDA_VISIBLE_DEVICES": mask}
        return self

    def remote(self):
        return self

    def __getattr__(self, name):
        method = getattr(self._actor, name)

        def on_its_node():
            with _entering, mock.patch.dict(os.environ, self._env):
                return method()

        call = method if name in ("send", "receive") else on_its_node
        return SimpleNamespace(remote=lambda *args: _threads.submit(call, *args))


get, wait = futures.Future.result, futures.wait
util = sys.modules[__name__]
for _module in ("util", "util.placement_group", "util.scheduling_strategies"):
    sys.modules[f"ray.{_module}"] = util

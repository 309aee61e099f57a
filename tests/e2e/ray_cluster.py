"""A Ray cluster on this machine, under a guardian, which also ends its namespaces.

Two linked nodes get a network namespace each, joined by a veth pair, with no route out. Otherwise
the nodes take loopback addresses, in one private namespace. Ray never gets the host's network.
"""

import contextlib
import functools
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
from driving import SPLITRIG, Running, eventually

from splitrig.envhelpers import Guardian

# The nodes' variables keep Ray from looking for its address by way of a public DNS server. They
# also make `ray start` refuse to join a cluster, so that command gets leave, and its address.
RAY_START = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main
import sys
(own,) = (arg.partition("=")[2] for arg in sys.argv if arg.startswith("--node-ip-address="))
services.node_ip_address_from_perspective = lambda address=None: own
ray_constants.ENABLE_RAY_CLUSTER = "--head" not in sys.argv
main()
"""
SCRIPT = """
import json, sys, ray
ray.init(sys.argv[1], namespace="tests", log_to_driver=False)
{}
"""
STATE = """
groups = [g for g in ray.util.placement_group_table().values() if g["state"] != "REMOVED"]
free = ray.available_resources()
print(json.dumps({"groups": len(groups), "CPU": free.get("CPU", 0), "GPU": free.get("GPU", 0)}))
"""
PORT_FLAGS = ("--dashboard-agent-listen-port", "--port", "--ray-client-server-port")
OWN_SYSFS = ("mount", "-t", "sysfs", "sysfs", "/sys")  # UCX looks for its interfaces there
AS_ROOT = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]


@functools.cache
def require_namespaces():
    missing = [name for name in ("ip", "mount", "nsenter", "unshare") if not shutil.which(name)]
    assert not missing, f"{', '.join(missing)} not on PATH: install iproute2, mount and util-linux"
    veth = ["ip", "link", "add", "name", "one", "type", "veth", "peer", "name", "two"]
    for argv in (veth, OWN_SYSFS):
        inside = ["unshare", *AS_ROOT, "--net", "--mount", *argv]
        done = subprocess.run(inside, capture_output=True, text=True)
        assert done.returncode == 0, (
            f"`{' '.join(inside)}` failed: {done.stderr.strip()}. "
            "Run as root, or on a host that allows user namespaces"
        )


class Node:
    def __init__(self, name, address, locks, environ, holder):
        self.name, self.address, self.locks, self.holder = name, address, locks, holder
        self.device = f"sr{secrets.token_hex(4)}"
        self.env = {**environ, "SPLITRIG_LOCK_DIR": str(locks)}
        user = ["--user", "--preserve-credentials"] if AS_ROOT else []
        self.prefix = ["nsenter", "-t", str(holder.pid), *user, "--net", "--mount"]

    def do(self, *argv):
        subprocess.run([*self.prefix, *map(str, argv)], check=True)

    def link_bytes(self):
        """Received and sent on its end of the veth pair, read from outside."""
        for line in Path(f"/proc/{self.holder.pid}/net/dev").read_text().splitlines():
            name, _, counts = line.partition(":")
            if name.strip() == self.device:
                return int(counts.split()[0]), int(counts.split()[8])
        raise LookupError(self.device)

    def processes(self):
        """Everything below this node's `ray start`, with its command line."""
        found = {}
        for pid in self.ray.pids():
            with contextlib.suppress(psutil.Error):
                found[pid] = psutil.Process(pid).cmdline()
        return found

    def kill_ray(self):
        """Only the raylet: whatever else ends, ends by itself."""
        (pid,) = (
            pid for pid, argv in self.processes().items() if argv and argv[0].endswith("/raylet")
        )
        os.kill(pid, signal.SIGKILL)

    def kill_actor(self):
        found = self.processes().items()
        (pid,) = (pid for pid, argv in found if argv and argv[0].startswith("ray::SplitrigNode"))
        os.kill(pid, signal.SIGKILL)

    def leftovers(self):
        ours = ("splitrig.pdserver.", "_guard/boot.py", "sglang", "ray::SplitrigNode")
        running = [a for a in self.processes().values() if any(w in " ".join(a[:6]) for w in ours)]
        return [*running, *self.locks.glob("lease-*")]


class RayCluster:
    """The first node is the head, and commands run there."""

    def __init__(self, lease, logs, count, linked, gpus):
        self._lease, self._logs = lease, logs
        self.linked = linked and count == 2
        root = lease.scratch()
        # Without this file Ray asks the clouds' metadata services, even with usage stats off.
        (root / "ray_bootstrap_config.yaml").write_text("{}\n")
        environ = {
            "RAY_ADDRESS": "",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_worker_niceness": "0",
            "UCX_TLS": "tcp",  # or NIXL sees one kernel, and moves KV past the link, through memory
            "SPLITRIG_SIM_GPUS": str(gpus) if gpus else "",
        }
        self.nodes, holder = [], None
        for index in range(count):
            if self.linked or holder is None:
                holder = self._namespace()
            address = f"192.0.2.{index + 1}" if self.linked else f"127.0.0.{index + 2}"
            self.nodes.append(Node(f"node{index}", address, root / str(index), environ, holder))
        self.head = self.nodes[0]
        self._wire()
        self._start_ray(root, gpus)

    def _namespace(self):
        enter = self.nodes[0].prefix if self.nodes else []
        argv = [*enter, "unshare", *([] if enter else AS_ROOT), "--net", "--mount", "sleep", "1d"]
        holder = self._lease.spawn("namespace", argv, log=self._logs / "namespace.log")
        eventually(lambda: psutil.Process(holder.pid).name() == "sleep", "a namespace", 30)
        return holder

    def _wire(self):
        if self.linked:
            first, second = self.nodes
            peer = ("peer", "name", second.device, "netns", second.holder.pid)
            first.do("ip", "link", "add", first.device, "type", "veth", *peer)
            for node in self.nodes:
                node.do("ip", "address", "add", f"{node.address}/24", "dev", node.device)
                node.do("ip", "link", "set", node.device, "up")
        for node in self.nodes if self.linked else [self.head]:
            node.do("ip", "link", "set", "lo", "up")
            node.do(*OWN_SYSFS)

    def _start_ray(self, root, gpus):
        for node in self.nodes:
            base = self._lease.add_ports(range(len(PORT_FLAGS) + 1))
            flags = {
                "--node-ip-address": node.address,
                "--node-name": node.name,
                "--num-cpus": 2,
                "--num-gpus": gpus,
                "--object-store-memory": 80 * 2**20,
                "--min-worker-port": 0,
                "--max-worker-port": 0,
                PORT_FLAGS[0]: base,
            }
            argv = [*node.prefix, sys.executable, "-c", RAY_START, "start", "--block"]
            if node is self.head:
                self.address = f"{node.address}:{base + 1}"
                flags |= {flag: base + offset for offset, flag in enumerate(PORT_FLAGS)}
                flags |= {"--temp-dir": root, "--include-dashboard": "false"}
                argv += ["--head", "--no-monitor", "--disable-usage-stats"]
            else:
                flags["--address"] = self.address
            argv += [f"{flag}={value}" for flag, value in flags.items()]
            env = {**node.env, "HOME": str(root), "DASHBOARD_METRIC_PORT": str(base + 3)}
            log = self._logs / f"{node.name}.log"
            node.ray = self._lease.spawn(node.name, argv, env=env, log=log)
            eventually(functools.partial(_started, node.ray), f"{node.name}: see {log}", 180)

    def spawn(self, *argv, name="driver"):
        """A command on the head. Its stdout and stderr go to ``.log`` and ``.errors``."""
        log = self._logs / f"{name}-{secrets.token_hex(2)}.out"
        argv = [*self.head.prefix, *map(str, argv)]
        errors = log.with_suffix(".err")
        process = self._lease.spawn(name, argv, env=self.head.env, log=log, stderr_log=errors)
        process.errors = errors
        return process

    def splitrig(self, folder, *args):
        """The command, run on the head. It is not under our guardian: it must clean up itself."""
        command, runs = [*self.head.prefix, *SPLITRIG], f"--runs-dir={folder / 'runs'}"
        env = {**self.head.env, "SPLITRIG_OWNER_PID": str(os.getpid())}
        return Running(folder, *args, runs, env=env, command=command)

    def script(self, code):
        """Another job on the cluster."""
        return self.spawn(sys.executable, "-c", SCRIPT.format(code), self.address, name="job")

    def state(self):
        """How many placement groups there are, and what is free."""
        process = self.script(STATE)
        assert process.wait(120) == 0, process.errors.read_text()
        return json.loads(process.log.read_text().splitlines()[-1])

    def leftovers(self):
        return [item for node in self.nodes for item in node.leftovers()]


def _started(ray):
    said = ray.log.read_text()
    assert ray.poll() is None, said
    return "This command will now block" in said


@contextlib.contextmanager
def ray_cluster(logs, count=2, linked=True, gpus=0):
    """``gpus`` are simulated ones, on each node."""
    require_namespaces()
    environ = {**os.environ, "TMPDIR": "/tmp"}  # Ray's sockets need a short path
    with Guardian(grace=1, environ=environ) as guardian, guardian.lease(label="Ray") as lease:
        yield RayCluster(lease, Path(logs), count, linked, gpus)

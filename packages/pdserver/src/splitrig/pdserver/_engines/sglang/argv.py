"""Plans: each process's command, environment, GPUs, NICs and ports, from pure functions."""

import ipaddress
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from splitrig.envhelpers import Device, device_environment, join_host_port
from splitrig.pdserver._engines.sglang.install import Install
from splitrig.pdserver._engines.sglang.plugin import FORK_VARIABLE, PLATFORM
from splitrig.pdserver._fleet.secrets import mask_argv, mask_env
from splitrig.pdserver._fleet.spec import FleetSpec, Role, role_args, role_env, role_tp
from splitrig.rdma import Fabric

# Offsets from --port. Ours: 1 torch rendezvous, 2 PD bootstrap. SGLang derives the rest under
# attention DP: a handshake at 13, and a ZMQ block from 233 that has its own handshake.
_NCCL, _BOOTSTRAP = 1, 2
ENGINE_PORTS = (0, _NCCL, _BOOTSTRAP, 13, *range(233, 240), 246)
ROUTER_PORTS = (0, 1)  # HTTP, Prometheus

# The variables of the caller's that a plan extends or leaves alone.
INHERITED = (
    "GLOO_SOCKET_IFNAME",
    "MC_TCP_ENABLE_CONNECTION_POOL",
    "NO_PROXY",
    "OMP_NUM_THREADS",
    "PATH",
    "PYTHONPATH",
    "SGLANG_PLUGINS",
    "UCX_NET_DEVICES",
    "no_proxy",
)

_CPU_ARGS = (
    *("--device", "cpu", "--dtype", "float32", "--max-total-tokens", "8192"),
    *("--attention-backend", "torch_native", "--sampling-backend", "pytorch"),
    "--disable-overlap-schedule",
    "--sleep-on-idle",  # or an idle scheduler spins a core
)
_CPU_DECODE_ARGS = ("--disaggregation-decode-retraction-backup", "cpu_tensor")  # needs no CUDA
_CUDA_ARGS = ("--mem-fraction-static", "0.6")

# The router's own defaults suit production: it takes minutes to notice a change.
_ROUTER_ARGS = (
    *("--policy", "round_robin", "--log-level", "warn"),
    *("--worker-startup-check-interval", "1"),
)


@dataclass(frozen=True)
class Host:
    """The facts about one machine that plans are made from."""

    address: str
    install: Install
    backend: str  # SGLang's name for the transfer backend
    scratch: str
    fabric: Fabric | None = None  # None: KV moves over TCP
    fork: bool = False
    overlay: str | None = None
    plugins: tuple[str, ...] = ()
    peers: tuple[str, ...] = ()  # the addresses of the fleet's other hosts
    inherited: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ProcessPlan:
    name: str
    argv: tuple[str, ...]
    env: Mapping[str, str | None] = field(default_factory=dict)  # laid over the caller's
    role: str = ""
    url: str | None = None
    ports: tuple[int, ...] = ()  # the first is the HTTP port
    bootstrap_port: int | None = None
    gpus: tuple[Device, ...] = ()
    nics: tuple[str, ...] = ()
    cwd: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "argv": mask_argv(self.argv),
            "env": mask_env(self.env),
            "role": self.role or self.name,
            "url": self.url,
            "ports": list(self.ports),
            "bootstrap_port": self.bootstrap_port,
            "gpus": [
                {"index": gpu.index, "uuid": gpu.uuid, "name": gpu.name, "bus_id": gpu.bus_id}
                for gpu in self.gpus
            ],
            "nics": list(self.nics),
        }


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def _extended(listed: str, *items: str) -> str:
    return ",".join(dict.fromkeys(filter(None, map(str.strip, [*listed.split(","), *items]))))


def _python_path(host: Host, *first: str) -> str:
    return os.pathsep.join(filter(None, [*first, host.inherited.get("PYTHONPATH")]))


def child_env(host: Host, gpus: Sequence[Device] = ()) -> dict[str, str | None]:
    """What every process of a run gets: its GPUs, a scratch folder, and no proxy to its peers."""
    listed = ",".join(host.inherited.get(name, "") for name in ("no_proxy", "NO_PROXY"))
    no_proxy = _extended(listed, "localhost", "127.0.0.1", host.address, *host.peers)
    if "*" in no_proxy.split(","):
        no_proxy = "*"  # clients honour the wildcard only when it stands alone
    return {
        **device_environment(gpus),
        "TMPDIR": host.scratch,
        "PYTHONUNBUFFERED": "1",
        "no_proxy": no_proxy,
        "NO_PROXY": no_proxy,
    }


def engine_command(spec: FleetSpec, host: Host) -> tuple[str, ...]:
    if spec.engine == "sim":
        return (sys.executable, "-m", "splitrig.pdserver._engines.sim", "engine")
    return (host.install.python, "-m", "sglang.launch_server")


def engine_env(spec: FleetSpec, host: Host, gpus: Sequence[Device]) -> dict[str, str | None]:
    env = child_env(host, gpus)
    env["SGLANG_HOST_IP"] = host.address  # what it advertises for KV transfer, whatever --host is
    env["SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION"] = "0"  # a real request proves more, sooner
    if spec.engine == "sglang":
        # As if its venv were active: SGLang and FlashInfer build kernels with a bare `ninja`.
        tools = [str(Path(host.install.python).parent), host.inherited.get("PATH", os.defpath)]
        env["PATH"] = os.pathsep.join(tools)
        env["PYTHONSAFEPATH"] = "1"  # or an SGLang in the working directory would run instead
    defaults = {"MC_TCP_ENABLE_CONNECTION_POOL": "true"}
    if path := [item for item in (host.install.source, host.overlay) if item]:
        env["PYTHONPATH"] = _python_path(host, *path)
    if allowed := host.inherited.get("SGLANG_PLUGINS"):
        env["SGLANG_PLUGINS"] = _extended(allowed, *host.plugins)
    if spec.device == "cpu":
        env["SGLANG_PLATFORM"] = PLATFORM
        defaults["OMP_NUM_THREADS"] = "1"
    if host.fork:
        env[FORK_VARIABLE] = "1"
    if is_loopback(host.address):
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
        if host.backend == "nixl" and host.fabric is None:
            defaults["UCX_NET_DEVICES"] = "lo"
    env.update({name: value for name, value in defaults.items() if name not in host.inherited})
    if host.fabric:
        env.update(host.fabric.environment(bus_ids(gpus)))
    return env


def bus_ids(gpus: Sequence[Device]) -> list[str]:
    return [gpu.bus_id or "" for gpu in gpus]


def plan_engine(
    spec: FleetSpec, host: Host, name: str, role: Role, port: int, gpus: Sequence[Device]
) -> ProcessPlan:
    """``port`` is the base of a leased block of ``ENGINE_PORTS``."""
    argv = [
        *engine_command(spec, host),
        *("--model-path", str(spec.model), "--host", host.address, "--port", str(port)),
        *("--nccl-port", str(port + _NCCL), "--tp-size", str(role_tp(spec, role))),
        *("--disaggregation-mode", role, "--disaggregation-transfer-backend", host.backend),
        *("--disaggregation-bootstrap-port", str(port + _BOOTSTRAP)),
    ]
    if role == "prefill":
        argv += ["--load-balance-method", "follow_bootstrap_room"]  # slime checks for it
    if spec.device == "cpu":
        argv += [*_CPU_ARGS, *(_CPU_DECODE_ARGS if role == "decode" else ())]
    else:
        argv += _CUDA_ARGS
    if host.fork:  # it sleeps, then fakes a transfer; the fleet passes a real token instead
        argv.append("--skip-server-warmup")
    if host.fabric and (devices := host.fabric.ib_device(bus_ids(gpus))):
        argv += ["--disaggregation-ib-device", devices]
    return ProcessPlan(
        name=name,
        argv=(*argv, *role_args(spec, role)),
        env={**engine_env(spec, host, gpus), **role_env(spec, role)},
        role=role,
        url=f"http://{join_host_port(host.address, port)}",
        ports=tuple(port + offset for offset in ENGINE_PORTS),
        bootstrap_port=port + _BOOTSTRAP if role == "prefill" else None,
        gpus=tuple(gpus),
        nics=host.fabric.nics(bus_ids(gpus)) if host.fabric else (),
    )


def plan_router(
    spec: FleetSpec, host: Host, port: int, engines: Sequence[ProcessPlan]
) -> ProcessPlan:
    """The Rust router starts empty and is told of each engine once that is healthy.

    Given engines that are still starting, it backs off and notices them up to 15 s late.
    """
    if spec.engine == "sim":
        argv = [sys.executable, "-m", "splitrig.pdserver._engines.sim", "router"]
    else:
        python = host.install.python if host.install.has_router else sys.executable
        argv = [python, "-m", "sglang_router.launch_router"]
    argv += ["--pd-disaggregation", "--port", str(port)]
    if spec.router == "mini":
        argv += ["--host", host.address, "--mini-lb"]
        for engine in engines:
            argv += [f"--{engine.role}", str(engine.url)]
            argv += [str(engine.bootstrap_port)] if engine.bootstrap_port else []
    else:
        # It joins host and port itself, so an IPv6 literal needs its brackets.
        argv += ["--host", join_host_port(host.address, port).rpartition(":")[0]]
        argv += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(port + 1)]
        argv += _ROUTER_ARGS
    env = {**child_env(host), "NO_COLOR": "1"}
    if spec.engine == "sglang" and spec.launch != "stock" and not host.install.foreign:
        env["PYTHONPATH"] = _python_path(host, str(Path(__file__).with_name("hidden")))
    return ProcessPlan(
        name="router",
        argv=(*argv, *spec.router_args),
        env=env,
        role="router",
        url=f"http://{join_host_port(host.address, port)}",
        ports=tuple(port + offset for offset in ROUTER_PORTS),
    )

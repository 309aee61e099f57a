"""Builds the command, environment, NICs and ports of each SGLang process. It starts nothing."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from splitrig.envhelpers import Device
from splitrig.envhelpers._siblings import join_host_port, split_flags
from splitrig.pdserver import hooks
from splitrig.pdserver._engines.sglang import admin, loopback
from splitrig.pdserver._engines.sglang.cpu.platform import PLATFORM
from splitrig.pdserver._engines.sglang.families import needs_of
from splitrig.pdserver._engines.sglang.fast_launch import FORK_VARIABLE
from splitrig.pdserver._engines.sglang.hooked import failure_pattern
from splitrig.pdserver._engines.sglang.memory import pool_tokens
from splitrig.pdserver._engines.sglang.overlay import GROUP, own_module
from splitrig.pdserver._engines.sglang.preload import NO_THREADS
from splitrig.pdserver._plan.flags import overridden, without
from splitrig.pdserver._plan.host import Host
from splitrig.pdserver._plan.process import ProcessPlan, extended, is_loopback
from splitrig.pdserver._plan.spec import (
    BACKEND,
    NICS,
    FleetSpec,
    Role,
    engine_args,
    engine_ranks,
    engine_replicas,
    named_nics,
    role_env,
)
from splitrig.rdma import Fabric

LAUNCH_MODULE = "sglang.launch_server"

# Offsets from --port. Ours: 1 torch rendezvous, 2 PD bootstrap, 3 for encoders to register at.
# SGLang derives the rest under attention DP: a handshake at 13, and a ZMQ block from 233 that has
# its own handshake.
_NCCL, _BOOTSTRAP, _ENCODERS = 1, 2, 3
ENGINE_PORTS = (0, _NCCL, _BOOTSTRAP, _ENCODERS, 13, *range(233, 240), 246)
ROUTER_PORTS = (0, 1)  # HTTP, Prometheus

# SGLang says this when a worker has crashed, and may take a minute more to exit.
FATAL = (
    rb"Scheduler hit an exception|Controller hit an exception|Manager hit an exception"
    rb"|Router hit an exception|Received sigquit from a child|SIGQUIT received|Fatal Python error"
)

_CORES = "SGLANG_CPU_OMP_THREADS_BIND"  # without it, SGLang wants a NUMA node for each rank
_MEMORY_A_COMPILER = 7 * 2**30  # a compiler takes 2.5 GiB, and both roles compile at once

_ALWAYS = {"MC_TCP_ENABLE_CONNECTION_POOL": "true"}
# These are the same for every model, so that all can fork from one import of SGLang.
_ON_A_CPU = {
    "OMP_NUM_THREADS": "1",
    "TRITON_INTERPRET": "1",
    "SGLANG_MAMBA_CONV_DTYPE": "float32",
    "TORCH_COMPILE_DISABLE": "1",  # an engine would take longer to compile than to serve
}
_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", loopback.VARIABLE: "1"}

# The router's own defaults suit production: it takes minutes to notice a change.
_ROUTER_ARGS = (
    *("--policy", "round_robin", "--log-level", "warn"),
    *("--worker-startup-check-interval", "1"),
)


def _python_path(host: Host, *first: str) -> str:
    """Return a PYTHONPATH with these folders before those that the caller has."""
    return os.pathsep.join(filter(None, [*first, host.inherited.get("PYTHONPATH")]))


def _plugin_names(host: Host) -> list[str]:
    """Return the names of the plugins that SGLang must load, without mere helper files."""
    return [plugin.name for plugin in host.plugins if plugin.groups]


def engine_env(spec: FleetSpec, host: Host, gpus: Sequence[Device]) -> dict[str, str | None]:
    """Return the environment variables of an SGLang engine on these GPUs. None unsets one."""
    env = host.env(gpus)
    env["SGLANG_HOST_IP"] = host.address  # what it advertises for KV transfer, whatever --host is
    env["SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION"] = "0"  # we send a real request instead
    # As if its venv were active: SGLang and FlashInfer build kernels with a bare `ninja`.
    tools = [str(Path(host.install.python).parent), host.inherited.get("PATH", os.defpath)]
    env["PATH"] = os.pathsep.join(tools)
    env["PYTHONSAFEPATH"] = "1"  # or an SGLang in the working directory would run instead
    defaults = dict(_ALWAYS)
    # The router reuses a connection for 50 s. An engine that closes it sooner may lose a request.
    defaults["SGLANG_TIMEOUT_KEEP_ALIVE"] = "75"
    # Tokenizer workers need the plugins too, and on a busy host they import for over SGLang's 10 s.
    defaults["SGLANG_HTTP_SERVER_APP_PATH"] = f"{__package__}.worker_app:app"
    defaults["SGLANG_UVICORN_WORKER_HEALTHCHECK_TIMEOUT"] = "900"
    if hosts := host.inherited.get(admin.HOSTS, host.address):
        env[admin.HOSTS] = extended(hosts, host.address, *host.peers)
    if key := host.inherited.get(admin.KEY):  # in the plan, where the member's client finds it
        env[admin.KEY] = key
    if path := [item for item in (host.install.source, host.overlay) if item]:
        env["PYTHONPATH"] = _python_path(host, *path)
    if allowed := host.inherited.get("SGLANG_PLUGINS"):
        env["SGLANG_PLUGINS"] = extended(allowed, *_plugin_names(host))
    ours = (plugin for plugin in host.plugins if GROUP in plugin.groups and own_module(plugin))
    env[hooks.EXPECTED] = ",".join(plugin.name for plugin in ours)
    env[hooks.RELEASE] = host.install.version
    if spec.device == "cpu":
        env["SGLANG_PLATFORM"] = PLATFORM
        defaults |= _ON_A_CPU
        if host.install.release.nccl_on_cpu:
            env["SGLANG_NCCL_SO_PATH"] = os.devnull
    else:  # or FlashInfer runs a compiler on every core
        jobs = min(psutil.virtual_memory().total // _MEMORY_A_COMPILER, os.cpu_count() or 1)
        defaults["MAX_JOBS"] = str(max(1, jobs))
        if host.inherited.get("SGLANG_PLATFORM") == PLATFORM:
            env["SGLANG_PLATFORM"] = None
    env[FORK_VARIABLE] = "1" if host.fork else None
    if is_loopback(host.address):
        defaults |= _ON_LOOPBACK
        if host.fabric is None:  # whatever the backend, so that both fork from one import
            defaults["UCX_NET_DEVICES"] = "lo"
    env.update({name: value for name, value in defaults.items() if name not in host.inherited})
    return env


def cores_for(ranks: int, host: Host) -> dict[str, str | None]:
    """Return the variable with which so many ranks on a CPU may each use every core."""
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    return {_CORES: host.inherited.get(_CORES, "|".join([cores] * ranks))}


def plan_server(
    spec: FleetSpec,
    host: Host,
    address: str,
    port: int,
    gpus: Sequence[Device],
    args: Sequence[str],
    nic_flag: str,
) -> ProcessPlan:
    """Return the part of a plan that every SGLang server has, split or elastic.

    ``port`` is the base of a block of ``ENGINE_PORTS``. ``nic_flag`` is the flag that gets the RDMA
    devices nearest to the GPUs.
    """
    argv = [host.install.python, "-m", LAUNCH_MODULE, "--model-path", str(spec.model)]
    argv += ["--host", address, "--port", str(port), *args]
    env, bus_ids = engine_env(spec, host, gpus), [gpu.bus_id or "" for gpu in gpus]
    if fabric := host.fabric:
        env |= fabric.environment(bus_ids)
        if devices := fabric.ib_device(bus_ids):
            argv += [nic_flag, devices]
    return ProcessPlan(
        name="server",
        argv=tuple(argv),
        env=env,
        url=f"http://{join_host_port(address, port)}",
        ports=tuple(port + offset for offset in ENGINE_PORTS),
        gpus=tuple(gpus),
        nics=fabric.nics(bus_ids) if fabric else (),
        fatal=b"%s|%s" % (FATAL, failure_pattern(_plugin_names(host))),
    )


def plan_engine(
    spec: FleetSpec, host: Host, name: str, role: Role, port: int, gpus: Sequence[Device]
) -> ProcessPlan:
    """Return the plan of a prefill or decode engine. The user's arguments override ours."""
    if len(gpus) > 1 and spec.launch == "auto":  # forking several ranks is untested
        host = replace(host, fork=False)
    args = [BACKEND, host.backend, "--disaggregation-bootstrap-port", str(port + _BOOTSTRAP)]
    if engine_replicas(spec, role) == 1:  # or each replica would bind this one port
        args += ["--nccl-port", str(port + _NCCL)]
    if spec.device != "cpu" and spec.share_gpus:
        args += ["--max-total-tokens", str(pool_tokens(spec, gpus[0], host.beside))]
    if spec.engine_flag(role, "--language-only") is not None:  # or all would take one fixed port
        args += ["--encoder-bootstrap-port", str(port + _ENCODERS)]
    if host.fork:  # SGLang's warm-up sleeps and fakes a transfer; we pass a real token instead
        args.append("--skip-server-warmup")
    for_model, needed = needs_of(spec, host.install.release)
    server = plan_server(spec, host, host.address, port, gpus, [*args, *for_model], NICS)
    env = {**server.env, **needed, **role_env(spec, role)}
    if spec.device == "cpu" and (ranks := engine_ranks(spec, role)) > 1:
        env = cores_for(ranks, host) | env
    if "PYTHONPATH" in role_env(spec, role):  # the checkout under test and our plugins stay on it
        paths = (env["PYTHONPATH"], host.install.source, host.overlay)
        env["PYTHONPATH"] = _python_path(host, *filter(None, paths))
    if allowed := role_env(spec, role).get("SGLANG_PLUGINS"):
        env["SGLANG_PLUGINS"] = extended(allowed, *_plugin_names(host))
    nics = named_nics(spec, role)
    if nics and host.fabric and "UCX_NET_DEVICES" not in role_env(spec, role):
        env |= _ucx_on(nics, host.fabric)
    given = without(engine_args(spec, role), BACKEND)  # host.backend already follows it
    return replace(
        server,
        name=name,
        argv=(*server.argv[:3], *overridden(server.argv[3:], given)),
        nics=nics or server.nics,
        env=env,
        role=role,
        bootstrap_port=port + _BOOTSTRAP if role == "prefill" else None,
    )


def portable_settings(spec: FleetSpec, host: Host, role: Role) -> tuple[list[str], dict[str, str]]:
    """Return the flags and variables with which any host can start this engine, on loopback.

    They leave out the model and the ports. On a GPU they need nothing of splitrig's.
    """
    backend = "mooncake_tcp" if host.backend == "mooncake" else host.backend
    for_model, needed = needs_of(spec, host.install.release)
    args = overridden([BACKEND, backend, *for_model], without(engine_args(spec, role), BACKEND))
    env = {**_ALWAYS, **_ON_LOOPBACK, "SGLANG_HOST_IP": "127.0.0.1", "UCX_NET_DEVICES": "lo"}
    env["SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION"] = "0"
    if spec.device == "cpu":
        env |= {"SGLANG_PLATFORM": PLATFORM, **_ON_A_CPU, **NO_THREADS}
        env |= {FORK_VARIABLE: "1"} if host.fork else {}
        env |= {"SGLANG_NCCL_SO_PATH": os.devnull} if host.install.release.nccl_on_cpu else {}
        args.append("--skip-server-warmup")
    env |= {**needed, **role_env(spec, role)}
    return args, {k: v for k, v in env.items() if spec.device == "cpu" or "SPLITRIG" not in k}


def _ucx_on(nics: Sequence[str], fabric: Fabric) -> dict[str, str]:
    """Return the variable that keeps NIXL to these NICs, as it does not read SGLang's flag."""
    ports = fabric.environment().get("UCX_NET_DEVICES", "").split(",")
    own = ",".join(port for port in ports if port.partition(":")[0] in nics)
    return {"UCX_NET_DEVICES": own} if own else {}


def unsplit(plan: ProcessPlan) -> ProcessPlan:
    """Return an engine's plan without the flags that split prefill from decode."""
    of_the_split = ("--disaggregation-", "--load-balance-method")
    kept = (use for use in split_flags(plan.argv) if not use.name.startswith(of_the_split))
    argv = [word for use in kept for word in use.words]
    return replace(plan, name="unsplit", role="unsplit", argv=tuple(argv), bootstrap_port=None)


def plan_router(
    spec: FleetSpec, host: Host, port: int, engines: Sequence[ProcessPlan]
) -> ProcessPlan:
    """Return the plan of the router. Only the mini router gets its engines as arguments.

    The Rust router starts empty and is told of each engine once that is healthy. Given engines that
    are still starting, it would back off and notice them up to 15 s late.
    """
    python = host.install.python if host.install.has_router else sys.executable
    argv = [python, "-m", "sglang_router.launch_router"]
    argv += ["--pd-disaggregation", "--port", str(port)]
    if spec.router == "mini":
        argv += ["--host", host.address, "--mini-lb"]
        for engine in engines:
            argv += [f"--{engine.role}", str(engine.url)]
            if engine.bootstrap_port:
                argv.append(str(engine.bootstrap_port))
    else:
        # It joins host and port itself, so an IPv6 literal needs its brackets.
        argv += ["--host", join_host_port(host.address, port).rpartition(":")[0]]
        argv += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(port + 1)]
        argv += _ROUTER_ARGS
    env = {**host.env(), "NO_COLOR": "1"}
    if spec.launch != "stock" and not host.install.foreign:
        env["PYTHONPATH"] = _python_path(host, str(Path(__file__).with_name("hidden")))
    return ProcessPlan(
        name="router",
        argv=(*argv[:3], *overridden(argv[3:], spec.router_args)),
        env=env,
        role="router",
        url=f"http://{join_host_port(host.address, port)}",
        ports=tuple(port + offset for offset in ROUTER_PORTS),
        fatal=FATAL,
    )

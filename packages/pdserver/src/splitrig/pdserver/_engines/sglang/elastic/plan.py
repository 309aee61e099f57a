"""Plans for an elastic expert-parallel deployment: a primary, and a joiner for each step.

The flags, variables and shapes are those of SGLang's ``test_elastic_scale.py``. A CPU gets the
same, and beside them what any engine needs there.
"""

import itertools
import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from splitrig.envhelpers import Device, InputError
from splitrig.envhelpers._siblings import join_host_port, split_host_port
from splitrig.pdserver._engines.base import Engine
from splitrig.pdserver._engines.sglang.argv import cores_for, plan_server
from splitrig.pdserver._engines.sglang.cpu import kernels
from splitrig.pdserver._engines.sglang.elastic import witness
from splitrig.pdserver._engines.sglang.families import needs_of, read_config
from splitrig.pdserver._plan import owned
from splitrig.pdserver._plan.flags import flag_value, overridden, with_config
from splitrig.pdserver._plan.host import Host
from splitrig.pdserver._plan.process import ProcessPlan, extended
from splitrig.pdserver._plan.spec import CPU_ARGS, FleetSpec

MODELS = {"cuda": "lmsys/sglang-ci-dsv3-test", "cpu": "tiny:deepseek-v3-wide"}
MAX_EP_SIZE = 8
SHAPES = {"4-6": (4, 6), "4-5-6": (4, 5, 6), "4-8": (4, 8)}

# Offsets from the port of --dist-init-addr: itself, the primary's ZMQ block, the DP handshake.
_DERIVED = (*range(7), 13)
_STORE = 14  # ours, for the store in which NIXL's ranks meet: SGLang's own port for it is fixed
RENDEZVOUS_PORTS = (*_DERIVED, _STORE)

_DISPATCH_TOKENS = "SGLANG_NIXL_EP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"
_EXTRA_ARGS = "SGLANG_ELASTIC_EXTRA_SERVER_ARGS"
_DIST_INIT = "SGLANG_ELASTIC_SCALE_DIST_INIT"
_STORE_PORT = "SGLANG_TCP_STORE_PORT"
_DELAY = "SGLANG_ELASTIC_PRE_SCALE_JOINER_DELAY_SEC"
_PORTS = tuple(f"SGLANG_ELASTIC_SCALE_PORT_{letter}" for letter in "ABC")
_MAX_DELAY = 3600

_OF_THE_SHAPE = (
    *("--tp-size", "--dp-size", "--attn-dp-size", "--pp-size", "--nnodes", "--node-rank"),
    *("--elastic-ep-initial-size", "--elastic-ep-join-mode", "--elastic-ep-join-rank-offset"),
)
_OWNED = {
    **dict.fromkeys(_OF_THE_SHAPE, "the shape decides it"),
    "--dist-init-addr": f"set {_DIST_INIT}",
    "--mooncake-ib-device": "name the devices in SPLITRIG_RDMA_INCLUDE",
}
_ARGS = (
    "--trust-remote-code",
    *("--moe-a2a-backend", "nixl", "--deepep-mode", "low_latency", "--enable-dp-lm-head"),
    *("--elastic-ep-backend", "mooncake", "--max-ep-size", str(MAX_EP_SIZE)),
    *("--enable-eplb", "--mem-fraction-static", "0.5", "--chunked-prefill-size", "1024"),
    *("--cuda-graph-backend-decode", "disabled", "--cuda-graph-backend-prefill", "disabled"),
    *("--device", "cuda"),
)
_SPARE_SLOTS = 24  # for copies of experts
_EXPERTS = ("n_routed_experts", "num_experts", "num_local_experts")  # as configs count them
_PERIOD = "--eplb-rebalance-num-iterations"
_SGLANGS_PERIOD, _CPU_PERIOD = 1000, 20  # in forward passes
_CPU_POOLS = ("--max-total-tokens", "4096", "--max-running-requests", "128")  # each rank has them
_CPU_KERNELS = ("collectives", "device", "elastic")


@dataclass(frozen=True)
class Settings:
    """The settings that the variables of SGLang's elastic test give. Unset ports are leased."""

    model: str  # "" leaves it to the device
    host: str
    ports: tuple[int | None, ...]  # the primary's, then each joiner's
    rendezvous: tuple[str, int] | None
    store_port: int | None
    joiner_delay: float
    joiner_log: Path | None
    extra_args: tuple[str, ...]
    dispatch_tokens: str
    real_groups: bool  # on a CPU too, the process groups are Mooncake's own


def read_settings(environ: Mapping[str, str]) -> Settings:
    """Read the variables of SGLang's elastic test, or raise ``InputError`` for a wrong one."""

    def text(name: str) -> str:
        """Return a variable's value without spaces around it, or "" if it is unset."""
        return environ.get(name, "").strip()

    ports = tuple(_port(name, text(name)) if text(name) else None for name in _PORTS)
    pinned = [port for port in ports if port]
    if len(set(pinned)) < len(pinned):
        raise InputError(f"two of {', '.join(_PORTS)} name the same port; change or unset one")
    log = text("SGLANG_ELASTIC_SCALE_JOINING_LOG")
    return Settings(
        model=text("NIXL_EP_TEST_MODEL"),
        host=text("SGLANG_ELASTIC_SCALE_HOST_A").strip("[]") or "127.0.0.1",
        ports=ports,
        rendezvous=_rendezvous(text(_DIST_INIT)) if text(_DIST_INIT) else None,
        store_port=_port(_STORE_PORT, text(_STORE_PORT)) if text(_STORE_PORT) else None,
        joiner_delay=_delay(text(_DELAY) or "0"),
        joiner_log=Path(log).absolute() if log else None,
        extra_args=_extra_args(text(_EXTRA_ARGS)),
        dispatch_tokens=text(_DISPATCH_TOKENS) or "1024",
        real_groups=bool(text(kernels.REAL_GROUPS)),
    )


def _port(name: str, value: str) -> int:
    """Return a variable's value as a port number, or raise ``InputError``."""
    if not (value.isdecimal() and len(value) <= 5 and 1 <= int(value) <= 65535):
        raise InputError(f"{name} is {value!r}; give a port from 1 to 65535, or unset it")
    return int(value)


def _rendezvous(value: str) -> tuple[str, int]:
    """Return the host and port at which the ranks meet, from ``HOST:PORT``."""
    try:
        host, port = split_host_port(value)
    except ValueError:
        raise InputError(f"{_DIST_INIT} is {value!r}; give HOST:PORT, or unset it") from None
    return host, _port(_DIST_INIT, str(port))


def _delay(value: str) -> float:
    """Return the seconds between a joiner's start and the scale-up, or raise ``InputError``."""
    try:
        seconds = float(value)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds <= _MAX_DELAY:
        raise InputError(f"{_DELAY} is {value!r}; give seconds from 0 to {_MAX_DELAY}")
    return seconds


def _extra_args(value: str) -> tuple[str, ...]:
    """Split the user's extra server arguments into words, and refuse flags that we must set.

    Quotes group only around a whole word, so bare JSON keeps its own.
    """
    try:
        words = shlex.split(value, posix=False)
    except ValueError as error:
        raise InputError(f"{_EXTRA_ARGS} has a quote that is never closed") from error
    args = with_config([word[1:-1] if word[0] in "'\"" else word for word in words])
    owned.refuse_flags(args, _OWNED, _EXTRA_ARGS)
    owned.refuse_engine_flags(args, "cuda", _EXTRA_ARGS)
    return tuple(args)


@dataclass(frozen=True)
class Step:
    """One scale-up, and the joiner that brings the ranks from `old` up to `new`."""

    old: int
    new: int
    joiner: ProcessPlan
    log: Path | None  # where the user wants the joiner's log
    delay: float  # between the joiner's start and the request to scale


@dataclass(frozen=True)
class ElasticPlan:
    """The plans of an elastic deployment: its first server, and one step for each scale-up."""

    primary: ProcessPlan
    steps: tuple[Step, ...]

    @property
    def processes(self) -> list[ProcessPlan]:
        """Return the plan of the primary, and then those of the joiners."""
        return [self.primary, *(step.joiner for step in self.steps)]

    @property
    def rebalance_period(self) -> int:
        """Return the forward passes from one rebalance of the experts to the next."""
        given = flag_value(self.primary.argv, _PERIOD) or ""
        return int(given) if given.isdecimal() else _SGLANGS_PERIOD


def as_served(spec: FleetSpec, settings: Settings) -> FleetSpec:
    """Return a spec with those of the servers' arguments that can change an answer."""
    args = ["--trust-remote-code", *settings.extra_args]
    return replace(spec, prefill_args=args, decode_args=args)


def _spare_slots(model: str, ranks: int) -> int:
    """Return the slots for copies of experts: those of SGLang's test, if the model has enough.

    With too many, each rank would hold every expert, and no token would leave its rank.
    """
    if not (config := read_config(model)):  # a dry run, before the model has been fetched
        return _SPARE_SLOTS
    text = config.get("text_config") or config
    if not (experts := int(next(filter(None, map(text.get, _EXPERTS)), 0))):
        raise InputError(
            f"the model has no routed experts; give a mixture of experts, such as {MODELS['cpu']}"
        )
    spare = min(_SPARE_SLOTS, experts // 2)
    return spare + -(experts + spare) % ranks


def _for_the_cpu(spec: FleetSpec, host: Host) -> tuple[list[str], dict[str, str | None]]:
    """Return the arguments and variables that a server needs where there is no GPU."""
    args, env = needs_of(spec, host.install.release)
    needed = extended(env.get(kernels.VARIABLE, ""), *_CPU_KERNELS)
    args += overridden(CPU_ARGS, _CPU_POOLS)
    args += [_PERIOD, str(_CPU_PERIOD), *["--skip-server-warmup"] * host.fork]
    return args, {
        **cores_for(MAX_EP_SIZE, host),
        kernels.VARIABLE: needed,
        "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",  # each measures at another time
    }


def plan_elastic(
    engine: Engine,
    spec: FleetSpec,
    host: Host,
    settings: Settings,
    shape: str,
    *,
    name: str,
    gpus: Sequence[Device],
    rendezvous: int,
    blocks: Sequence[int],
    reports: Path,
) -> ElasticPlan:
    """Plan the primary and the joiners of a shape such as ``4-6``. Rank N gets ``gpus[N]``.

    ``rendezvous`` is the base of leased ``RENDEZVOUS_PORTS``, and ``blocks`` has the base of leased
    ``ENGINE_PORTS`` for each process. The ranks say what they do in the folder ``reports``.
    """
    sizes = SHAPES[shape]
    groups = list(itertools.pairwise((0, *sizes)))
    dist_host, dist_port = settings.rendezvous or ("127.0.0.1", rendezvous)
    spare = _SPARE_SLOTS if engine.simulated else _spare_slots(str(spec.model), sizes[0])
    shared = [
        *_ARGS,
        *("--ep-num-redundant-experts", str(spare)),
        *("--elastic-ep-initial-size", str(sizes[0])),
        *("--dist-init-addr", join_host_port(dist_host, dist_port)),
    ]
    if any(new - old == 1 for old, new in groups):
        shared += ["--moe-dense-tp-size", "1"]  # a joiner of one rank needs it, on every server
    store = settings.store_port or rendezvous + _STORE
    meeting = (*(dist_port + offset for offset in _DERIVED), store)
    env = {
        _DISPATCH_TOKENS: settings.dispatch_tokens,
        _STORE_PORT: str(store),
        "MASTER_ADDR": None,  # or the ranks would seek that store on the host that it names
        witness.VARIABLE: str(reports),
        kernels.REAL_GROUPS: "1" if settings.real_groups else None,
    }
    if spec.device == "cpu":
        on_cpu, needed = _for_the_cpu(as_served(spec, settings), host)
        shared, env = overridden(shared, on_cpu), env | needed
    if host.fabric is None:  # a PD engine sets it for mooncake_tcp; these have no such flag
        env["MC_FORCE_TCP"] = "1"

    def plan(index: int) -> ProcessPlan:
        """Return the plan of the primary for index 0, and otherwise that of a joiner."""
        old, new = groups[index]
        port, address = (
            settings.ports[index] or blocks[index],
            "127.0.0.1" if index else settings.host,
        )
        args = [
            *("--nccl-port", str(blocks[index] + 1), "--tp-size", str(new - old)),
            *host.install.release.attention_dp_args(new - old),
            *shared,
        ]
        if index:
            args += ["--nnodes", "2", "--node-rank", "1", "--elastic-ep-join-mode", "scale"]
            args += ["--elastic-ep-join-rank-offset", str(old)]
        else:
            args += ["--nnodes", "1", "--node-rank", "0"]
        server = plan_server(spec, host, address, port, gpus[old:new], args, "--mooncake-ib-device")
        planned = replace(
            server,
            name=f"{name}-joiner-{index}" if index else f"{name}-primary",
            argv=(*server.argv, *settings.extra_args),
            env={**server.env, **env},
            role="joiner" if index else "primary",
            ports=server.ports if index else server.ports + meeting,
        )
        return engine._adapt(planned, host)

    def log(index: int) -> Path | None:
        """Return the file to which the user wants this joiner's log, if any."""
        path = settings.joiner_log
        return path.with_stem(f"{path.stem}_step{index}") if path and index > 1 else path

    steps = (
        Step(*groups[index], plan(index), log(index), settings.joiner_delay)
        for index in range(1, len(sizes))
    )
    return ElasticPlan(plan(0), tuple(steps))

"""What a fleet should be, apart from any host."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from splitrig.envhelpers import InputError, UnfitError, split_host_port

Role = Literal["prefill", "decode"]

ROLES: tuple[Role, ...] = get_args(Role)
ENGINE_ROLES = (*ROLES, "spare")  # the keys of `gpu_roles`
MOST_ENGINES = 128

# Flags that an extra argument may not change, each with the way out.
_OWNED = {
    "--port": "ports are leased",
    "--nccl-port": "ports are leased",
    "--disaggregation-bootstrap-port": "ports are leased",
    "--host": "set SLIME_TEST_EXTERNAL_PD_HOST to leave loopback",
    "--model": "name the model with the model option",
    "--model-path": "name the model with the model option",
    "--disaggregation-mode": "the role decides it",
    "--base-gpu-id": "each engine sees only the GPUs leased for it",
    "--api-key": "SGLang would write the key to its log",
    "--admin-api-key": "SGLang would write the key to its log",
}


@dataclass(frozen=True, kw_only=True)
class FleetSpec:
    """``prefill`` + ``decode`` engines of one model behind a router."""

    model: str | Path
    prefill: int = 1
    decode: int = 1
    engine: Literal["sglang", "sim"] = "sglang"
    device: Literal["cpu", "cuda"] = "cpu"
    prefill_args: Sequence[str] = ()
    decode_args: Sequence[str] = ()
    prefill_env: Mapping[str, str] = field(default_factory=dict)
    decode_env: Mapping[str, str] = field(default_factory=dict)
    prefill_tp: int = 1
    decode_tp: int = 1
    spare_gpus: int = 0
    router: Literal["rust", "mini"] = "rust"
    router_args: Sequence[str] = ()
    transfer: Literal["auto", "mooncake", "nixl"] = "auto"
    require_rdma: bool = False
    launch: Literal["auto", "fast", "stock"] = "auto"
    engine_python: str | Path | None = None
    sglang_src: str | Path | None = None
    start_timeout: float = 900.0
    ray_address: str | None = None  # the engines run on this cluster; the router stays here
    spread: bool = False  # prefill and decode on different nodes of it
    overlap: bool | None = None  # SGLang's overlap scheduler; by default on for a GPU only
    share_gpus: bool = False  # every role on one card

    def __post_init__(self) -> None:
        for entry in fields(self):
            value, choices = getattr(self, entry.name), get_args(entry.type)
            if get_origin(entry.type) is Literal and value not in choices:
                raise InputError(f"{entry.name} is {value!r}; choose from {', '.join(choices)}")
        for name in ("prefill", "decode", "prefill_tp", "decode_tp"):
            value = getattr(self, name)
            if not isinstance(value, int) or not 1 <= value <= MOST_ENGINES:
                raise InputError(f"{name} is {value!r}; give a number from 1 to {MOST_ENGINES}")
        if self.spare_gpus < 0:
            raise InputError(f"spare_gpus is {self.spare_gpus}; give 0 or more")
        for name in ("prefill_args", "decode_args", "router_args"):
            args = getattr(self, name)
            if isinstance(args, str) or not all(isinstance(arg, str) for arg in args):
                raise InputError(f"{name} must be a list of strings, such as ['--page-size', '16']")
        for role in ROLES:
            refuse_owned(role_args(self, role), f"the {role} arguments")
            engine_gpus(self, role)
        if flag_value(self.router_args, "--port") is not None:
            raise InputError(f"remove --port from the router's arguments: {_OWNED['--port']}")
        _check_cluster(self.ray_address, self.spread)


def spec_from(given: Mapping[str, Any]) -> FleetSpec:
    known = [entry.name for entry in fields(FleetSpec)]
    if unknown := sorted(given.keys() - known):
        raise InputError(f"a fleet has no option {unknown[0]!r}; choose from {', '.join(known)}")
    return FleetSpec(**given)


def refuse_owned(args: Sequence[str], source: str) -> None:
    for flag in (arg.partition("=")[0] for arg in args):
        if flag in _OWNED:
            raise InputError(f"remove {flag} from {source}: {_OWNED[flag]}")


def _check_cluster(ray_address: str | None, spread: bool) -> None:
    if spread and ray_address is None:
        raise InputError("spread needs a cluster to spread over: give its Ray address")
    if ray_address not in (None, "auto"):
        try:
            split_host_port(str(ray_address))
        except InputError:
            raise InputError(
                f"the Ray address is {ray_address!r}; give HOST:PORT, as for `ray start "
                "--address`, or auto. Run on a node of the cluster: ray:// and http:// do not work"
            ) from None


def role_args(spec: FleetSpec, role: Role) -> Sequence[str]:
    return spec.prefill_args if role == "prefill" else spec.decode_args


def role_env(spec: FleetSpec, role: Role) -> Mapping[str, str]:
    return spec.prefill_env if role == "prefill" else spec.decode_env


def transfer_env(spec: FleetSpec) -> dict[str, str]:
    """What both roles are given that decides whether a backend can use the NICs."""
    names = ("MOONCAKE_PROTOCOL", "SGLANG_DISAGGREGATION_NIXL_BACKEND", "WITH_NVIDIA_PEERMEM")
    return {
        key: it for key, it in spec.prefill_env.items() & spec.decode_env.items() if key in names
    }


def role_tp(spec: FleetSpec, role: Role) -> int:
    return spec.prefill_tp if role == "prefill" else spec.decode_tp


def role_count(spec: FleetSpec, role: Role) -> int:
    return spec.prefill if role == "prefill" else spec.decode


def flag_value(args: Sequence[str], *spellings: str) -> str | None:
    """The value that argparse would take for a flag: that of its last use."""
    found = None
    for arg, following in zip(args, [*args[1:], ""], strict=False):
        flag, equals, value = arg.partition("=")
        if flag in spellings:
            found = value if equals else following
    return found


def engine_gpus(spec: FleetSpec, role: Role) -> int:
    return engine_ranks(spec, role) * (spec.device == "cuda")


def engine_ranks(spec: FleetSpec, role: Role) -> int:
    """Those of one engine, with any parallelism among its extra arguments."""
    args = role_args(spec, role)

    def size(short: str, long: str, default: int = 1) -> int:
        value = flag_value(args, f"--{short}", f"--{short}-size", f"--{long}-parallel-size")
        if value is None:
            return default
        if not value.isdecimal() or int(value) < 1:
            raise InputError(f"--{short}-size of {role} is {value!r}; give a positive number")
        return int(value)

    ranks = size("tp", "tensor", role_tp(spec, role)) * size("pp", "pipeline")
    if "--enable-dp-attention" not in args:  # attention DP divides the ranks, plain DP repeats them
        ranks *= size("dp", "data")
    return ranks


def gpu_roles(spec: FleetSpec) -> dict[str, int]:
    """The GPUs of the whole fleet, by role."""
    roles: dict[str, int] = {r: engine_gpus(spec, r) * role_count(spec, r) for r in ROLES}
    roles["spare"] = spec.spare_gpus if spec.device == "cuda" else 0
    return {role: count for role, count in roles.items() if count}


def shares_a_card(spec: FleetSpec | None) -> bool:
    return spec is not None and spec.share_gpus and spec.device == "cuda"


def cards_for(spec: FleetSpec | None, roles: Mapping[str, int]) -> dict[str, int]:
    """What must be leased for the GPUs of these roles, of the fleet and of what runs beside it."""
    return {"shared": 1} if shares_a_card(spec) and any(roles.values()) else dict(roles)


def sharing_problems(spec: FleetSpec | None, roles: Mapping[str, int]) -> list[str]:
    """NCCL refuses two ranks of one group on one card."""
    if spec is None or not shares_a_card(spec):
        return []
    ranks = {role: count for role, count in roles.items() if role not in ENGINE_ROLES}
    ranks |= {role: engine_gpus(spec, role) for role in ROLES}
    problems = [
        f"shares one GPU, where {role} needs {count} of its own"
        for role, count in ranks.items()
        if count > 1
    ]
    return problems + ["shares one GPU of this host, not of a cluster"] * bool(spec.ray_address)


def refuse_unshareable(spec: FleetSpec | None, roles: Mapping[str, int]) -> None:
    for problem in sharing_problems(spec, roles):
        raise UnfitError(f"this fleet {problem}")

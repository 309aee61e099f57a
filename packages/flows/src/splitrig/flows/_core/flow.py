"""What a flow is, and where the flows are."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from splitrig.envhelpers import InputError
from splitrig.flows import _builtin as _flows
from splitrig.flows._core.parameters import Options
from splitrig.flows._core.profiles import Profile

if TYPE_CHECKING:
    from splitrig.flows._core.run import Run
    from splitrig.pdserver._engines.sglang.argv import ProcessPlan

# What a run recorded with ``Run.see``. Reading a key that it never reached fails the check.
Seen = Mapping[str, Any]
Progress = Callable[[str], None]


@dataclass(frozen=True)
class Finding:
    """A check's answer. ``ok`` is taken as ``bool`` takes it, so None and 0 fail."""

    ok: bool
    summary: str
    details: Mapping[str, Any] = field(default_factory=dict)
    ran: bool = field(default=True, init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "ok", bool(self.ok))

    @classmethod
    def skipped(cls, why: str, details: Mapping[str, Any] | None = None) -> "Finding":
        """For a check that this host gives no way to run."""
        finding = cls(False, f"not run: {why}", details or {})
        object.__setattr__(finding, "ran", False)
        return finding


Check = Callable[[Seen], Finding]


@dataclass(frozen=True)
class Job:
    """A flow as it was asked for, with its profile settled."""

    flow: "Flow"
    profile: Profile
    options: Options
    environ: Mapping[str, str]
    dry: bool = False

    @property
    def simulated_engine(self) -> bool:
        return self.options.engine == "sim"


def profile_model(job: Job) -> str | None:
    return job.profile.model


@dataclass(frozen=True, kw_only=True)
class Flow:
    """``drive`` acts and records; ``checks`` judge the record; every run adds ``nothing_left``."""

    name: str
    summary: str
    drive: Callable[["Run"], None]
    checks: Mapping[str, Check]
    plan: Callable[["Run"], Sequence["ProcessPlan"]]  # for --dry-run; starts nothing
    profiles: tuple[str, ...] = ("gpu", "cpu")  # largest first
    options: frozenset[str] = frozenset()  # those it takes, beyond the common ones
    minutes: int = 15  # a CI job's timeout
    # profile -> the options of each of its CI jobs, where one job with none will not do
    variants: Mapping[str, Sequence[Mapping[str, str]]] = field(default_factory=dict)
    gpus: Callable[[Job], Mapping[str, int]] = lambda job: {}  # by role
    vendors: tuple[str, ...] = ("nvidia",)
    model: Callable[[Job], str | None] = lambda job: None  # the default for --model
    # Why this host cannot run it, beyond GPUs. Asked before anything is installed, so it must not
    # go by what our own environment has; `require` may, and raises UnfitError.
    lacks: Callable[[Job], Sequence[str]] = lambda job: ()
    require: Callable[[Job], None] = lambda job: None
    validate: Callable[[Job], object] = lambda job: None  # raises InputError, before all else
    prepare: Callable[[Job, Progress], object] = lambda job, progress: None  # beyond the model


def flow_names() -> list[str]:
    modules = pkgutil.iter_modules(_flows.__path__)
    return sorted(module.name for module in modules if not module.name.startswith("_"))


def find_flow(name: str) -> Flow:
    if name not in flow_names():
        raise InputError(f"there is no flow {name!r}; choose from {', '.join(flow_names())}")
    flow: Flow = importlib.import_module(f"{_flows.__name__}.{name}").FLOW
    return flow


def all_flows() -> list[Flow]:
    return [find_flow(name) for name in flow_names()]

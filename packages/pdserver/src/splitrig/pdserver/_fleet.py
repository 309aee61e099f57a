"""A running fleet."""

import dataclasses
import itertools
import secrets
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from functools import partial
from pathlib import Path
from typing import Any

from splitrig.envhelpers import InputError, Process, split_host_port
from splitrig.pdserver._client import REQUEST_SECONDS, Client, Generation, RequestError
from splitrig.pdserver._plan import ProcessPlan
from splitrig.pdserver._site import Site
from splitrig.pdserver._spec import ROLES, FleetSpec, Role, role_args, role_count, role_env
from splitrig.pdserver._watch import FleetError, Watch, in_background

_PROBE_SECONDS = 10.0
_GREETING = "Hello"


class Member:
    """One server of a fleet: ``router``, ``prefill-0``, ``decode-0`` and so on."""

    def __init__(self, plan: ProcessPlan, site: Site, process: Process) -> None:
        self._plan, self._site, self._process = plan, site, process
        self.name, self.role, self.url = plan.name, plan.role, str(plan.url)
        self.bootstrap_port = plan.bootstrap_port
        self.client = Client(self.url)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return not self._process.exited.done()

    @property
    def log(self) -> Path:
        assert self._process.log is not None
        return self._process.log

    def __repr__(self) -> str:
        return f"<Member {self.name} at {self.url}>"


@dataclasses.dataclass(frozen=True)
class FleetPlan:
    spec: FleetSpec
    sites: Mapping[str, Site]  # where each role runs
    router: ProcessPlan
    engines: Sequence[ProcessPlan]

    @property
    def processes(self) -> list[ProcessPlan]:
        return [self.router, *self.engines]


def plan_fleet(spec: FleetSpec, sites: Mapping[str, Site]) -> FleetPlan:
    engines = [
        sites[role].plan_engine(spec, f"{role}-{index}", role)
        for role in ROLES
        for index in range(role_count(spec, role))
    ]
    return FleetPlan(spec, sites, sites["router"].plan_router(engines), engines)


class Fleet:
    """Engines behind a router. Get one from ``start_fleet``, ``Rig.fleet`` or the fixture.

    Every call here ends at once with ``MemberDied`` when a member dies unasked.
    """

    def __init__(self, planned: FleetPlan, logs: Path, watch: Watch) -> None:
        self.spec = spec = planned.spec
        self._sites, self._logs, self._watch = planned.sites, logs, watch
        self._members: dict[str, Member] = {}
        self._numbers = {role: itertools.count(role_count(spec, role)) for role in ROLES}

    @property
    def url(self) -> str:
        """The router's."""
        return self["router"].url

    @property
    def members(self) -> list[Member]:
        return list(self._members.values())

    @property
    def engines(self) -> list[Member]:
        return [member for member in self.members if member.role != "router"]

    def __getitem__(self, name: str) -> Member:
        if name not in self._members:
            raise InputError(f"no member is named {name!r}; there are {', '.join(self._members)}")
        return self._members[name]

    def check(self) -> None:
        """Raise ``MemberDied`` if a member has died unasked."""
        self._watch.check()

    def generate(
        self,
        prompt: str | Sequence[int],
        *,
        max_new_tokens: int = 16,
        temperature: float = 0.0,
        timeout: float = REQUEST_SECONDS,
        via: tuple[str, str] | None = None,
    ) -> Generation:
        """Generate through the router, or ``via`` the named prefill and decode engines alone."""

        def ask(member: Member, extra: Mapping[str, object] | None = None) -> Generation:
            return member.client.generate(
                prompt,
                max_new_tokens=max_new_tokens,
                temperature=temperature,
                timeout=timeout,
                extra=extra,
            )

        if via is None:
            return self._watch.call(lambda: ask(self["router"]), None, "a generation")
        prefill, decode = (self[name] for name in via)
        if (prefill.role, decode.role) != ROLES:
            raise InputError(f"via is {via}; name a prefill engine, then a decode engine")
        room = {
            "bootstrap_host": split_host_port(prefill.url.removeprefix("http://"))[0],
            "bootstrap_port": prefill.bootstrap_port,
            "bootstrap_room": secrets.randbits(63),
        }
        second = in_background(lambda: ask(decode, room))
        first = self._watch.call(lambda: ask(prefill, room), None, prefill.name)
        answer = self._watch.wait(second, None, decode.name)
        return dataclasses.replace(answer, input_ids=first.input_ids)

    def kill(self, name: str) -> None:
        """SIGKILL a member and its workers. The router is not told."""
        self._end([self[name]])

    def freeze(self, name: str) -> None:
        """SIGSTOP a member and its workers: its ports stay open, and nothing answers."""
        self[name]._process.send_signal(signal.SIGSTOP)

    def thaw(self, name: str) -> None:
        self[name]._process.send_signal(signal.SIGCONT)

    def restart(self, name: str) -> None:
        """Start a member anew on its ports and GPUs; returns once it has passed a token."""
        member = self[name]
        self._end([member])
        if member.role != "router" and self.spec.router == "rust":
            self._withdraw(member)
        member._process = member._site.start(member._plan, self._logs, self._watch)
        self._admit([member], self.engines if member.role == "router" else [member])

    def add(
        self, role: Role, *, args: Sequence[str] = (), env: Mapping[str, str] | None = None
    ) -> Member:
        """Start one more engine; the router learns of it once it has passed a token."""
        self._need_rust_router("add")
        if role not in ROLES:
            raise InputError(f"role is {role!r}; choose from {', '.join(ROLES)}")
        changes: dict[str, Any] = {
            f"{role}_args": [*role_args(self.spec, role), *args],
            f"{role}_env": {**role_env(self.spec, role), **(env or {})},
        }
        spec = dataclasses.replace(self.spec, **changes)
        plan = self._sites[role].plan_engine(spec, f"{role}-{next(self._numbers[role])}", role)
        member = self._launch(plan)
        try:
            self._admit([member], [member])
        except FleetError:
            self._dismiss(member)
            raise
        return member

    def drain(self, name: str, *, timeout: float = REQUEST_SECONDS) -> None:
        """Take an engine off the router, let its requests finish, then stop it."""
        self._need_rust_router("drain")
        member = self[name]
        if member.role == "router" or not self._others(member):
            raise InputError(f"{name} is the fleet's last {member.role}; add another first")
        self._withdraw(member)
        if member.alive:
            self._watch.until(_idle(member), timeout, f"{name} to finish its requests")
        self._dismiss(member)

    def _start(self, plans: Sequence[ProcessPlan]) -> None:
        for plan in plans:
            self._launch(plan)
        self._admit(self.members, self.engines)

    def _stop(self) -> None:
        self._end(self.members)

    def _launch(self, plan: ProcessPlan) -> Member:
        site = self._sites[plan.role]
        self._members[plan.name] = Member(plan, site, site.start(plan, self._logs, self._watch))
        return self._members[plan.name]

    def _end(self, members: Sequence[Member]) -> None:
        # Engines keep nothing worth saving, and SGLang answers TERM with a five-second drain.
        for member in members:
            self._watch.excuse(member._process)
        wait([in_background(partial(member._process.stop, grace=0)) for member in members])

    def _dismiss(self, member: Member) -> None:
        self._end([member])
        member._site.give_back(member._plan)
        del self._members[member.name]

    def _others(self, member: Member) -> list[Member]:
        return [m for m in self.engines if m.role == member.role and m is not member and m.alive]

    def _need_rust_router(self, verb: str) -> None:
        if self.spec.router != "rust":
            raise InputError(f"the mini router's workers are fixed; use router='rust' to {verb}")

    def _admit(self, started: Sequence[Member], unlisted: Sequence[Member]) -> None:
        """Wait until ``started`` serve and the router lists ``unlisted``, and prove both."""
        deadline = time.monotonic() + self.spec.start_timeout

        def until(probe: Callable[[], object], what: str) -> None:
            self._watch.until(probe, max(0.0, deadline - time.monotonic()), what)

        for member in started:
            until(_healthy(member), f"{member.name} to be healthy (see {member.log})")
            self._watch.emit("healthy", name=member.name)
        # Health checks pass on engines that cannot move KV, so each must also pass a token. In a
        # fleet of two, the one through the router is enough.
        if len(self.engines) > len(ROLES):
            for pair in self._pairs([member for member in started if member.role != "router"]):
                until(self._token(pair), f"a token to pass through {' and '.join(pair)}")
        if self.spec.router == "rust":
            for member in unlisted:
                self._enlist(member)
            urls = {member.url for member in unlisted}
            until(lambda: urls <= self._workers(healthy=True).keys(), "the router to list them")
        if all(any(m.alive for m in self.engines if m.role == role) for role in ROLES):
            until(self._token(None), "a token to pass through router, prefill and decode")

    def _token(self, via: tuple[str, str] | None) -> Callable[[], object]:
        return lambda: self.generate(_GREETING, max_new_tokens=2, via=via).output_ids

    def _pairs(self, members: Sequence[Member]) -> list[tuple[str, str]]:
        """Few (prefill, decode) pairs that take in each of ``members``."""
        prefill, decode = (
            [m.name for m in members if m.role == role]
            or [m.name for m in self.engines if m.role == role and m.alive][:1]
            for role in ROLES
        )
        count = max(len(prefill), len(decode)) if members and prefill and decode else 0
        return [(prefill[i % len(prefill)], decode[i % len(decode)]) for i in range(count)]

    def _workers(self, *, healthy: bool = False) -> dict[str, str]:
        """The router's workers: URL -> id."""
        listed = self["router"].client.get("/workers", timeout=_PROBE_SECONDS)["workers"]
        return {w["url"]: w["id"] for w in listed if w.get("is_healthy", True) or not healthy}

    def _enlist(self, member: Member) -> None:
        worker: dict[str, object] = {"url": member.url, "worker_type": member.role}
        if member.bootstrap_port:
            worker["bootstrap_port"] = member.bootstrap_port
        router = self["router"].client
        self._watch.call(lambda: router.post("/workers", worker), None, "the router")

    def _withdraw(self, member: Member) -> None:
        def withdraw() -> None:
            if worker := self._workers().get(member.url):
                self["router"].client.request("DELETE", f"/workers/{worker}")

        what = f"the router to drop {member.name}"
        self._watch.call(withdraw, None, what)
        self._watch.until(lambda: member.url not in self._workers(), REQUEST_SECONDS, what)


def _healthy(member: Member) -> Callable[[], bool]:
    def probe() -> bool:
        refusal = None
        try:
            member.client.get("/health", timeout=_PROBE_SECONDS)
        except RequestError as error:
            if error.status is None:
                raise
            refusal = error
        port = member._plan.ports[0]
        if stranger := member._site.stranger_on(port, member._process):
            raise FleetError(
                f"port {port} of {member.name} is answered by {stranger}, which this fleet did "
                "not start and has left running"
            )
        if refusal:
            raise refusal
        return True

    return probe


def _idle(member: Member, quiet: float = 1.0) -> Callable[[], bool]:
    """True once the engine has had no request for ``quiet`` seconds, as one may be on its way."""
    since = time.monotonic()

    def probe() -> bool:
        nonlocal since
        loads = member.client.get("/v1/loads", timeout=_PROBE_SECONDS)["loads"]
        if any(_requests(load) for load in loads):
            since = time.monotonic()
        return time.monotonic() - since >= quiet

    return probe


def _requests(load: Mapping[str, Any]) -> int:
    """Running, queued and in-transfer requests; SGLang counts those apart."""
    counts = {**load, **(load.get("disaggregation") or {})}
    return sum(
        value or 0
        for name, value in counts.items()
        if name.endswith("_reqs") and not name.startswith("total")
    )

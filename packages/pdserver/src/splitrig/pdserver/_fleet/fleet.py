"""A running fleet."""

import dataclasses
import itertools
import secrets
import signal
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, as_completed, wait
from functools import partial
from pathlib import Path
from typing import Any

from splitrig.envhelpers import InputError, split_host_port
from splitrig.pdserver._engines.sglang.argv import ProcessPlan
from splitrig.pdserver._fleet.client import REQUEST_SECONDS, Generation
from splitrig.pdserver._fleet.member import (
    Member,
    awake,
    healthy,
    idle_probe,
    listed_workers,
    routed_to,
    until_forgotten,
)
from splitrig.pdserver._fleet.spec import ROLES, FleetSpec, Role, role_args, role_count, role_env
from splitrig.pdserver._fleet.watch import FleetError, MemberDied, Watch, in_background
from splitrig.pdserver._placement.site import Place

# Engines turn healthy after their warm-up, so a first token need not get all of `start_timeout`.
FIRST_TOKEN_SECONDS = 120.0
_GREETING = "Hello"


@dataclasses.dataclass(frozen=True)
class FleetPlan:
    spec: FleetSpec
    sites: Mapping[str, Place]  # where each role runs
    router: ProcessPlan
    engines: Sequence[ProcessPlan]

    @property
    def processes(self) -> list[ProcessPlan]:
        return [self.router, *self.engines]


def plan_fleet(spec: FleetSpec, sites: Mapping[str, Place]) -> FleetPlan:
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
        self._adding = threading.Lock()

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
        pair = [self[name] for name in via]
        if tuple(member.role for member in pair) != ROLES:
            raise InputError(f"via is {via}; name a prefill engine, then a decode engine")
        room = {
            "bootstrap_host": split_host_port(pair[0].url.removeprefix("http://"))[0],
            "bootstrap_port": pair[0].bootstrap_port,
            "bootstrap_room": secrets.randbits(63),
        }

        def ask_both() -> Generation:
            first, second = (in_background(partial(ask, member, room)) for member in pair)
            for half in as_completed([first, second]):
                half.result()  # when one half fails, the other would wait minutes for it
            return dataclasses.replace(second.result(), input_ids=first.result().input_ids)

        return self._watch.call(ask_both, None, "a generation")

    def kill(self, name: str) -> None:
        """SIGKILL a member and its workers. The router is not told.

        On a member that has died unasked, this says that its death was expected.
        """
        self._end([self[name]])

    def freeze(self, name: str) -> None:
        """SIGSTOP a member and its workers: its ports stay open, and nothing answers."""
        self._signal(self[name], signal.SIGSTOP)

    def thaw(self, name: str) -> None:
        """Let a frozen member go on."""
        self._signal(self[name], signal.SIGCONT)

    def restart(self, name: str) -> None:
        """Start a member anew on its ports and GPUs; returns once it has passed a token."""
        member = self[name]
        self._end([member])
        if member.role != "router":
            self._withdraw(member)
        if member.role == "prefill" and self.spec.engine == "sglang":
            decodes = [m for m in self.engines if m.role == "decode" and m.alive]
            self._watch.pause(max((until_forgotten(member, m) for m in decodes), default=0))
        member._process = member._site.start(member._plan, self._logs, self._watch)
        member._frozen, member._down_since = False, None
        self._admit([member])

    def add(
        self, role: Role, *, args: Sequence[str] = (), env: Mapping[str, str] | None = None
    ) -> Member:
        """Start one more engine; the router learns of it once it has passed a token.

        An engine that fails to join is stopped, and the fleet goes on without it.
        """
        self._need_rust_router("add")
        if role not in ROLES:
            raise InputError(f"role is {role!r}; choose from {', '.join(ROLES)}")
        if isinstance(args, str):
            raise InputError("args must be a list of strings, such as ['--page-size', '16']")
        changes: dict[str, Any] = {
            f"{role}_args": [*role_args(self.spec, role), *args],
            f"{role}_env": {**role_env(self.spec, role), **(env or {})},
        }
        spec = dataclasses.replace(self.spec, **changes)
        with self._adding:
            name = f"{role}-{next(self._numbers[role])}"
            plan = self._sites[role].plan_engine(spec, name, role)
            try:
                self._admit([self._launch(plan)])
            except BaseException:
                self._dismiss(plan)
                raise
        return self[name]

    def drain(self, name: str, *, timeout: float = REQUEST_SECONDS) -> None:
        """Take an engine off the router, let its requests finish, then stop it."""
        self._need_rust_router("drain")
        member = self[name]
        if member.role == "router":
            raise InputError("only an engine can be drained; kill or restart the router")
        if not any(m.role == member.role and m is not member and awake(m) for m in self.engines):
            raise InputError(f"{name} is the fleet's last {member.role}; add another first")
        self._withdraw(member)
        if awake(member):
            self._watch.until(idle_probe(member), timeout, f"{name} to finish its requests")
        self._dismiss(member._plan)

    def _start(self, plans: Sequence[ProcessPlan]) -> None:
        for plan in plans:
            self._launch(plan)
        self._admit(self.members)

    def _stop(self) -> None:
        self._end(self.members)

    def _halt_on_death(self, over: Future[None]) -> None:
        """Until ``over``, answer a death by stopping the rest, which ends every call to them."""
        while not over.done():
            try:
                self._watch.done(over, None)
            except FleetError:
                with self._adding:  # an engine that dies while it joins is dismissed by then
                    try:
                        self.check()
                    except FleetError as failure:
                        dead = failure.name if isinstance(failure, MemberDied) else None
                        self._end([m for m in self.members if dead and m.name != dead])
                        return

    def _launch(self, plan: ProcessPlan) -> Member:
        site = self._sites[plan.role]
        self._members[plan.name] = Member(plan, site, site.start(plan, self._logs, self._watch))
        return self._members[plan.name]

    def _signal(self, member: Member, number: signal.Signals) -> None:
        self.check()
        if not member.alive:
            raise InputError(f"{member.name} is not running; restart it first")
        member._process.send_signal(number)
        member._frozen = number == signal.SIGSTOP

    def _end(self, members: Sequence[Member]) -> None:
        # Engines keep nothing worth saving, and SGLang answers TERM with a five-second drain.
        for member in members:
            self._watch.excuse(member._process)
        wait([in_background(partial(member._process.stop, grace=0)) for member in members])
        for member in members:
            member._down_since = member._down_since or time.monotonic()

    def _dismiss(self, plan: ProcessPlan) -> None:
        if member := self._members.get(plan.name):
            self._end([member])
            del self._members[plan.name]
        self._sites[plan.role].give_back(plan)

    def _need_rust_router(self, verb: str) -> None:
        if self.spec.router != "rust":
            raise InputError(f"the mini router's workers are fixed; use router='rust' to {verb}")

    def _admit(self, started: Sequence[Member]) -> None:
        """Wait until ``started`` serve, and prove it as far as the other members' state allows."""
        deadline = time.monotonic() + self.spec.start_timeout

        def until(probe: Callable[[], object], what: str, at_most: float = float("inf")) -> None:
            self._watch.until(probe, max(0.0, min(at_most, deadline - time.monotonic())), what)

        def pass_token(via: tuple[str, str] | None, through: str) -> None:
            until(
                lambda: self.generate(_GREETING, max_new_tokens=2, via=via).output_ids,
                f"a token to pass through {through}",
                FIRST_TOKEN_SECONDS,
            )

        for member in started:
            until(partial(healthy, member), f"{member.name} to be healthy (see {member.log})")
            self._watch.emit("healthy", name=member.name)
        router, whole = self["router"], all(map(awake, self.members))
        engines = [member for member in started if member is not router]
        # Health checks pass on engines that cannot move KV, so each must also pass a token. In a
        # whole fleet of two, the one through the router is enough.
        if not whole or len(self.engines) > len(ROLES):
            for pair in self._pairs(engines):
                pass_token(pair, " and ".join(pair))
        if self.spec.router == "rust" and awake(router):
            unlisted = self.engines if router in started else engines
            for member in filter(lambda member: member.alive, unlisted):
                self._enlist(member)
            urls = {member.url for member in unlisted if awake(member)}
            until(lambda: urls <= routed_to(router), "the router to list its engines")
        if whole:  # or the router might choose an engine that was killed on purpose
            pass_token(None, "router, prefill and decode")

    def _pairs(self, engines: Sequence[Member]) -> list[tuple[str, str]]:
        """Few (prefill, decode) pairs that take in each of ``engines``."""
        prefill, decode = (
            [m.name for m in engines if m.role == role]
            or [m.name for m in self.engines if m.role == role and awake(m)][:1]
            for role in ROLES
        )
        count = max(len(prefill), len(decode)) if engines and prefill and decode else 0
        return [(prefill[i % len(prefill)], decode[i % len(decode)]) for i in range(count)]

    def _enlist(self, engine: Member) -> None:
        worker: dict[str, object] = {"url": engine.url, "worker_type": engine.role}
        if engine.bootstrap_port:
            worker["bootstrap_port"] = engine.bootstrap_port
        router = self["router"].client
        self._watch.call(lambda: router.post("/workers", worker), None, "the router")

    def _withdraw(self, engine: Member) -> None:
        router = self["router"]
        if self.spec.router != "rust" or not awake(router):
            return

        def withdraw() -> None:
            if worker := listed_workers(router).get(engine.url):
                router.client.request("DELETE", f"/workers/{worker['id']}")

        what = f"the router to drop {engine.name}"
        self._watch.call(withdraw, None, what)
        self._watch.until(lambda: engine.url not in listed_workers(router), REQUEST_SECONDS, what)

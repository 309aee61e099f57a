"""A running fleet: generate through it, and kill, freeze, restart, add or drain its members."""

import contextlib
import dataclasses
import itertools
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import wait
from functools import partial
from typing import Any

from splitrig.envhelpers import InputError, in_background
from splitrig.pdserver import hooks
from splitrig.pdserver._engines.choice import engine_of
from splitrig.pdserver._engines.sglang.client import Generation
from splitrig.pdserver._engines.sglang.hooked import HookFailed
from splitrig.pdserver._errors import MemberDied, RequestError
from splitrig.pdserver._fleet.compiles import reporting_compiles
from splitrig.pdserver._fleet.member import Member, awake, healthy, idle_probe
from splitrig.pdserver._http import REQUEST_SECONDS
from splitrig.pdserver._placement.base import FleetPlan, Tap
from splitrig.pdserver._plan.process import ProcessPlan
from splitrig.pdserver._plan.spec import ROLES, FleetSpec, Role, role_args, role_count, role_env

# The first token gets less than `start_timeout`, as the engines have compiled their kernels.
FIRST_TOKEN_SECONDS = 120.0
_STOP_SECONDS = 120.0  # a process that outlasts this is reported when its lease is released
_SLACK_SECONDS = 5.0  # added to a wait, so that the request's clearer timeout error comes first
_LONGEST_SECONDS = 86_400.0
_GREETING = (10, 11, 12)  # token ids: a text would also ask for the prompt's logprobs


class Fleet:
    """Engines behind a router. Get one from ``start_fleet``, ``Rig.fleet`` or the fixture.

    Every call here ends at once with ``MemberDied`` when a member dies unasked, and with
    ``UnfitError`` when a hook of splitrig's fails in an engine.
    """

    def __init__(self, planned: FleetPlan) -> None:
        self.spec = spec = planned.spec
        self._planned, self._placement = planned, planned.placement
        self._watch = planned.placement.watch
        self._members: dict[str, Member] = {}
        self._numbers = {role: itertools.count(role_count(spec, role)) for role in ROLES}
        self._changing = threading.RLock()
        # Whether a death stops the others.
        self._halts: Callable[[], bool] = lambda: not planned.placement.keeps

    @property
    def url(self) -> str:
        """Return the router's URL."""
        return self["router"].url

    @property
    def members(self) -> list[Member]:
        """Return every server of the fleet, the router first."""
        return list(self._members.values())

    @property
    def engines(self) -> list[Member]:
        """Return every server but the router."""
        return [member for member in self.members if member.role != "router"]

    def __getitem__(self, name: str) -> Member:
        if name not in self._members:
            raise InputError(f"no member is named {name!r}; there are {', '.join(self._members)}")
        return self._members[name]

    def check(self) -> None:
        """Raise ``MemberDied`` if a member has died unasked."""
        self._placement.read_logs()
        self._watch.check()

    def listed(self) -> dict[str, bool]:
        """Return the names of the engines that the router lists, each with its health."""
        self._need_rust_router("list them")
        ask = self["router"].client._workers
        workers = self._watch.call(ask, REQUEST_SECONDS, "the router's workers")
        listed = (engine for engine in self.engines if engine.url in workers)
        return {m.name: all(rank.healthy for rank in workers[m.url]) for m in listed}

    def pairs(self) -> list[tuple[str, str]]:
        """Return a few (prefill, decode) pairs of names for ``via``, which cover every engine."""
        return self._pairs(self.engines)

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
        asked, room = [self[name] for name in via or ["router"]], {}
        if via is not None:
            if tuple(member.role for member in asked) != ROLES:
                raise InputError(f"via is {via}; name a prefill engine, then a decode engine")
            room = asked[0].transfer_fields()
        settings: dict[str, Any] = {"max_new_tokens": max_new_tokens, "temperature": temperature}
        calls = [
            partial(m.client.generate, prompt, timeout=timeout, extra=room, **settings)
            for m in asked
        ]
        answers = self._watch.gather(
            calls, (timeout or _LONGEST_SECONDS) + _SLACK_SECONDS, "a generation"
        )
        return dataclasses.replace(answers[-1], input_ids=answers[0].input_ids)

    def kill(self, name: str) -> None:
        """SIGKILL a member and its workers. The router is not told.

        If the member has died already, this marks its death as expected.
        """
        self._placement.require_own_servers()
        self._end([self[name]])

    def freeze(self, name: str) -> None:
        """SIGSTOP a member and its workers: its ports stay open, and nothing answers."""
        self._placement.require_own_servers()
        self._signal(self[name], signal.SIGSTOP)

    def thaw(self, name: str) -> None:
        """Let a frozen member go on."""
        self._placement.require_own_servers()
        self._signal(self[name], signal.SIGCONT)

    def restart(self, name: str, *, unannounced: bool = False) -> None:
        """Start a member again on its ports and GPUs, and wait until it has served a token.

        ``unannounced``, it comes back as under a supervisor: at once, with no word to the router,
        and whether or not decode has forgotten it. The wait then ends when it is healthy.
        """
        self._placement.require_own_servers()
        member = self[name]
        self._watch.check_missed()
        self._end([member])
        if unannounced:
            member._start()
            self._await_health([member], self._watch.clock() + self.spec.start_timeout)
            return
        if member.role != "router":
            self._withdraw(member)
        if member.role == "prefill":
            decodes = (m._plan for m in self.engines if m.role == "decode" and m.alive)
            remembered = max(map(engine_of(self.spec)._seconds_to_forget, decodes), default=0)
            self._watch.pause((member._down_since or 0) + remembered - time.monotonic())
        member._start()
        self._admit([member])

    def add(
        self, role: Role, *, args: Sequence[str] = (), env: Mapping[str, str] | None = None
    ) -> Member:
        """Start one more engine, and add it to the router once it has served a token.

        An engine that fails to join is stopped, and the fleet goes on without it.
        """
        self._placement.require_own_servers()
        self._need_rust_router("add")
        if role not in ROLES:
            raise InputError(f"role is {role!r}; choose from {', '.join(ROLES)}")
        if isinstance(args, str):
            raise InputError("args must be a list of strings, such as ['--page-size', '16']")
        changes: dict[str, Any] = {
            f"{role}_args": [*role_args(self.spec, role), *args],
            f"{role}_env": {**role_env(self.spec, role), **(env or {})},
        }
        spec: FleetSpec = dataclasses.replace(self.spec, **changes)
        with self._changing:
            name = f"{role}-{next(self._numbers[role])}"
            plan = self._placement.plan_engine(spec, name, role)
            try:
                self._admit([self._launch(plan)])
            except BaseException:
                self._dismiss(plan)
                raise
        return self[name]

    def drain(self, name: str, *, timeout: float = REQUEST_SECONDS, stop: bool = True) -> None:
        """Take an engine off the router and let its requests finish; then, by default, stop it."""
        self._placement.require_own_servers()
        self._need_rust_router("drain")
        member = self[name]
        if member.role == "router":
            raise InputError("only an engine can be drained; kill or restart the router")
        if not any(m.role == member.role and m is not member for m in self._serving()):
            raise InputError(f"{name} is the fleet's last {member.role}; add another first")
        self._withdraw(member)
        member._drained = True
        if awake(member):
            self._watch.until(idle_probe(member), timeout, f"{name} to finish its requests")
        if stop:
            self._dismiss(member._plan)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Start the servers and wait for them, and stop them when the block ends.

        A death in the block is raised on the way out. Servers that are not ours are only tried, and
        a placement that ``keeps`` its fleet leaves it running.
        """
        placement = self._placement
        if not placement.owns_servers:
            for plan in self._planned.processes:
                self._launch(plan)
            placement.try_servers(self["router"].client, [m.client for m in self.engines])
            yield
            self.check()
            return
        try:
            self._admit([self._launch(plan) for plan in self._planned.processes])
            with self._watch.on_death(self._halt):
                try:
                    yield
                except Exception as error:  # a death is the cause of whatever else went wrong
                    if (death := self._watch.death(after_error=True)) and death is not error:
                        raise death from error
                    raise
            self.check()
        finally:
            if placement.keeps:
                for member in self.members:
                    self._watch.excuse(member._process)
            else:
                self._close()

    def _close(self) -> None:
        """Stop every member, and free the GPUs of the engines that were added later."""
        self._end(self.members)
        for member in self.engines:
            if member._plan not in self._planned.engines:  # those may start again
                self._placement.give_back(member._plan)

    def _halt(self) -> None:
        """Stop the other members after one has died, which ends every call that waits on them."""
        with self._changing:  # an engine that dies while it joins is dismissed by then
            death = self._watch.death()
            if isinstance(death, HookFailed):
                self._end(self.members)
            elif isinstance(death, MemberDied) and self._halts():
                self._end([m for m in self.members if m._process.name != death.name])

    def _require_plugins(self, member: Member) -> None:
        """Raise ``HookFailed`` if a healthy engine lacks one of our plugins.

        SGLang would serve on.
        """
        if hooks.EXPECTED in member._plan.env:
            self._placement.read_logs()
            self._watch.require_plugins(member._process, member._plan.env)

    def _launch(self, plan: ProcessPlan, tap: Tap | None = None) -> Member:
        """Start a server as a member of the fleet, and do not wait for it."""
        self._members[plan.name] = Member(plan, self._placement, tap)
        return self._members[plan.name]

    def _signal(self, member: Member, number: signal.Signals) -> None:
        """Send a signal to a running member, and note whether that leaves it frozen."""
        self._watch.check()
        if not member.alive:
            raise InputError(f"{member.name} is not running; restart it first")
        member._process.send_signal(number)
        member._frozen = number == signal.SIGSTOP

    def _end(self, members: Sequence[Member]) -> None:
        """Kill these members and wait until they are gone. That counts as no death."""
        self._watch.read_logs()  # now, as what they log when they are stopped is no fault
        for member in members:
            self._watch.excuse(member._process)
        # Engines keep nothing worth saving, and SGLang answers TERM with a five-second drain.
        wait([in_background(partial(m._process.stop, grace=0)) for m in members], _STOP_SECONDS)
        for member in members:
            member._down_since = member._down_since or time.monotonic()

    def _dismiss(self, plan: ProcessPlan) -> None:
        """Stop an engine, remove it from the fleet, and free its GPUs."""
        if member := self._members.get(plan.name):
            self._end([member])
            del self._members[plan.name]
        self._placement.give_back(plan)

    def _need_rust_router(self, verb: str) -> None:
        """Raise ``InputError`` if the fleet has the mini router, whose workers are fixed."""
        if self.spec.router != "rust":
            raise InputError(f"the mini router's workers are fixed; use router='rust' to {verb}")

    def _serving(self) -> list[Member]:
        """Return the engines that are running, and neither frozen nor drained."""
        return [member for member in self.engines if awake(member) and not member._drained]

    def _admit(self, started: Sequence[Member]) -> None:
        """Wait until newly started members are healthy, and put them into service.

        Each engine must pass a token, and the router must list it, as far as the state of the other
        members allows.
        """
        deadline = self._watch.clock() + self.spec.start_timeout

        def left() -> float:
            """Return the seconds that remain of the spec's ``start_timeout``."""
            return max(0.0, deadline - self._watch.clock())

        def until(probe: Callable[[], object], what: str, at_most: float = float("inf")) -> None:
            """Repeat a probe until it is true, within what remains of the start timeout."""
            self._watch.until(probe, min(at_most, left()), what)

        def pass_token(via: tuple[str, str] | None, through: str) -> None:
            """Wait until a greedy and a sampled request succeed, through the router or ``via`` a
            pair.
            """
            until(
                lambda: all(
                    self.generate(_GREETING, max_new_tokens=2, temperature=heat, via=via).output_ids
                    for heat in (0.0, 1.0)
                ),
                f"a token to pass through {through}",
                self._planned.first_token_seconds or FIRST_TOKEN_SECONDS,
            )

        self._await_health(started, deadline)
        if self._planned.router is None:  # each engine stands alone
            for member in started:
                until(partial(member.client.generate, _GREETING), f"a token from {member.name}")
            return
        router, whole = self["router"], all(map(awake, self.members))
        engines = [member for member in started if member is not router]
        # Health checks pass on engines that cannot move KV, so each must also pass a token. With
        # just two engines and every member awake, the token through the router is enough.
        if not whole or len(self.engines) > len(ROLES):
            for pair in self._pairs(engines):
                pass_token(pair, " and ".join(pair))
        if self.spec.router == "rust" and awake(router):
            unlisted = [m for m in (self.engines if router in started else engines) if m.alive]
            for member in filter(lambda member: not member._drained, unlisted):
                self._enlist(member)
            names = [member.name for member in self._serving() if member in unlisted]
            until(lambda: all(map(self.listed().get, names)), "the router to list its engines")
        if whole:  # or the router might choose an engine that was killed on purpose
            pass_token(None, "router, prefill and decode")

    def _await_health(self, started: Sequence[Member], deadline: float) -> None:
        """Wait until newly started members are healthy, have our plugins, and are warm."""
        clock = self._watch.clock
        with reporting_compiles(self._placement, started):
            for member in started:
                what = f"{member.name} to be healthy (see {member.log})"
                self._watch.until(partial(healthy, member), max(0.0, deadline - clock()), what)
                self._require_plugins(member)
                self._watch.emit("healthy", name=member._process.name)
            self._warm_up(started, max(0.0, deadline - clock()))

    def _warm_up(self, members: Sequence[Member], timeout: float) -> None:
        """Send each engine a request that makes it compile its remaining kernels.

        Each engine is asked alone, so that no timeout of a router or a peer ends a compile.
        """

        def ask(member: Member) -> None:
            """Send one engine its warm-up request, if it needs one."""
            if body := engine_of(self.spec)._warm_up(member._plan):
                with contextlib.suppress(RequestError):  # the first real token will show a fault
                    member.client.send(body, timeout=timeout + _SLACK_SECONDS)

        calls = [partial(ask, member) for member in members]
        self._watch.gather(calls, timeout, "the engines to sample a token")

    def _pairs(self, engines: Sequence[Member]) -> list[tuple[str, str]]:
        """Return (prefill, decode) pairs of names that cover these engines.

        If they lack a role, one serving engine of that role is taken.
        """
        prefill, decode = (
            [m.name for m in engines if m.role == role]
            or [m.name for m in self._serving() if m.role == role][:1]
            for role in ROLES
        )
        count = max(len(prefill), len(decode)) if engines and prefill and decode else 0
        return [(prefill[i % len(prefill)], decode[i % len(decode)]) for i in range(count)]

    def _enlist(self, engine: Member) -> None:
        """Add an engine to the router's workers."""
        router = self["router"].client
        add = partial(router._add_worker, engine.url, engine.role, engine.bootstrap_port)
        self._watch.call(add, REQUEST_SECONDS, "the router")

    def _withdraw(self, engine: Member) -> None:
        """Remove an engine from the router's workers, and wait until it is no longer listed."""
        router = self["router"]
        if self.spec.router != "rust" or not awake(router):
            return
        what = f"the router to drop {engine.name}"
        self._watch.call(partial(router.client._remove_worker, engine.url), REQUEST_SECONDS, what)
        self._watch.until(lambda: engine.name not in self.listed(), REQUEST_SECONDS, what)

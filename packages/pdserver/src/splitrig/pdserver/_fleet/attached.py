"""A fleet that somebody else started. It is asked, and never signalled or changed."""

import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from splitrig.envhelpers import UnfitError
from splitrig.pdserver._fleet.client import REQUEST_SECONDS, Client
from splitrig.pdserver._fleet.fleet import Fleet
from splitrig.pdserver._fleet.found import FoundSpec, explaining_refusal
from splitrig.pdserver._fleet.member import Member


def _refuse(*_args: Any, **_options: Any) -> NoReturn:
    raise UnfitError("splitrig did not start this fleet, so it leaves its processes alone")


class _Theirs(Member):
    def _start(self) -> None:
        self._frozen = self._drained = False

    @property
    def pid(self) -> int:
        _refuse()

    @property
    def log(self) -> Path:
        _refuse()

    @property
    def alive(self) -> bool:
        return True


class AttachedFleet(Fleet):
    kill = freeze = thaw = restart = add = drain = _refuse

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        assert isinstance(self.spec, FoundSpec)
        for plan in self._planned.processes:
            member = self._members[plan.name] = _Theirs(plan, self._placement, None)
            member.client = Client(member.url, token=self.spec.token)
        with explaining_refusal(router := self["router"].client):  # it may guard this route alone
            ask = partial(router.generate, "Hello", max_new_tokens=2)
            self._watch.call(ask, 2 * REQUEST_SECONDS, "a token from the fleet")
        yield
        self.check()

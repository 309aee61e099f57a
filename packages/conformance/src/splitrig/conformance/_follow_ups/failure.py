"""The failure that a follow-up is about: one of an earlier run, or a known fault."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec

from splitrig.conformance._fleets.configurations import Configuration
from splitrig.conformance._fleets.stage import Stage
from splitrig.conformance._known import KNOWN, account_for, known_in
from splitrig.conformance._known.entry import WRONG_TOKENS, Known
from splitrig.conformance._options import WITH_EVERY_SCENARIO, Conformance
from splitrig.conformance._requests.draw import Draw
from splitrig.conformance._requests.replay import Replay, read_replay
from splitrig.conformance._scenarios import KNOWN_FAULTS
from splitrig.conformance._verdicts.trial import RoundFault
from splitrig.envhelpers import InputError
from splitrig.pdserver import MemberDied

WRONG_TOKEN = {"logprob", *WRONG_TOKENS}  # a wrong token shows as any of these


class _Reported(msgspec.Struct):
    kind: str
    replay: str = ""  # the command that plays it


class _Evidence(msgspec.Struct):
    failures: list[_Reported] = []


class _Check(msgspec.Struct):
    name: str
    ok: bool | None
    evidence: _Evidence


class _Sglang(msgspec.Struct):
    commit: str | None = None


class _Host(msgspec.Struct):
    sglang: _Sglang | None = None


class _Result(msgspec.Struct):
    """What a follow-up reads of a ``result.json``."""

    verdict: str
    checks: list[_Check]
    hosts: list[_Host]


@dataclass
class Failure(Conformance):
    """Stands for the flags of ``pd_conformance`` in a follow-up, which plays one failing round."""

    of: Path | None = None  # the run
    check: str | None = None

    @cached_property
    def known(self) -> Known | None:
        """The known fault that is named, if one is."""
        return next((known for known in KNOWN if known.name == self.check), None)

    @cached_property
    def _result(self) -> _Result:
        try:
            return msgspec.json.decode(
                Path(self.of or "", "result.json").read_bytes(), type=_Result
            )
        except (OSError, msgspec.DecodeError) as error:
            raise InputError(f"{self.of} has no whole result.json: {error}") from None

    @property
    def tested_commit(self) -> str | None:
        """The commit of SGLang that the run tested, with ``-dirty`` if there were changes on it."""
        return next((host.sglang.commit for host in self._result.hosts if host.sglang), None)

    @cached_property
    def _reported(self) -> _Reported:
        """The run's first failure that has a replay, or the first of the check that is named."""
        if not self.of:
            raise InputError(
                f"{self.check} is neither a run's directory nor a known fault; choose from "
                + ", ".join(known.name for known in KNOWN)
            )
        failed = {
            check.name: found
            for check in self._result.checks
            if check.ok is False and (found := [f for f in check.evidence.failures if f.replay])
        }
        if not failed:
            cause = "no failure" if self._result.verdict == "pass" else "no failure with a replay"
            raise InputError(f"{self.of} has {cause}; give a run in which a scenario found a fault")
        if self.check not in (None, *failed):
            raise InputError(f"--check takes a known fault, or one of {', '.join(failed)}")
        return failed[self.check or next(iter(failed))][0]

    @cached_property
    def saved(self) -> Replay | None:
        """The round. That of a known fault has no steps yet, as they are drawn for the model."""
        if known := self.known:
            name = known.configuration or WITH_EVERY_SCENARIO.name
            return Replay(
                scenario=KNOWN_FAULTS, configuration=name, steps=[], triggers=[*known.triggers]
            )
        words = shlex.split(self._reported.replay)
        file = next((Path(word).name for word in words if word.endswith(".json")), "")
        return read_replay(Path(self.of or "", "replays", file), self._table)

    def named_checks(self) -> list[str]:
        return []

    def round_for(self, stage: Stage) -> Replay:
        """Return the round, with its steps."""
        assert self.saved
        if self.known and not self.saved.steps:
            seed = f"{self.seed} {stage.configuration.name} {self.known.name}"
            self.saved.steps = self.known.smallest(Draw(stage.reference, seed))
        return self.saved

    @property
    def fleet_configuration(self) -> Configuration:
        return self.stages()[0]

    def is_the_death(self, death: MemberDied) -> bool:
        """Tell whether a fleet's death as it starts is the known fault that is named."""
        said = death.in_one_line().partition("/")[2]  # without its lane
        return bool(self.known and self.known.at_start and re.search(self.known.says, said))

    def sort(self, stage: Stage, faults: Sequence[RoundFault]) -> tuple[list[RoundFault], bool]:
        """Return those faults that are this failure, and whether any other is not a known one."""
        releases = (stage.run.placement.host.install.release, stage.release)
        listed = [known for release in releases for known in known_in(release.version)]
        new = [fault for fault in faults if not account_for(fault, listed)]
        if self.known:
            same = [fault for fault in faults if self.known.fits(fault)]
        else:
            kind = self._reported.kind
            same = [f for f in new if f.kind == kind or {f.kind, kind} <= WRONG_TOKEN]
        return same, any(fault not in same for fault in new)

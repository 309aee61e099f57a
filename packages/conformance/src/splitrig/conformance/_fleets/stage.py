"""Keeps a fleet of one configuration up, and brings up a new one when a round has broken it."""

import contextlib
import dataclasses
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from splitrig.conformance._fleets.architectures import architecture_of, traits_of
from splitrig.conformance._fleets.configurations import STAGING, Configuration
from splitrig.conformance._fleets.engines import Engines
from splitrig.conformance._fleets.lookout import Played
from splitrig.conformance._fleets.planning import (
    Tree,
    adapter_folders,
    plan_fleet,
    plan_spec,
    release_of,
)
from splitrig.conformance._fleets.player import Player
from splitrig.conformance._requests.limits import Limits
from splitrig.conformance._requests.steps import (
    RESPONSES,
    TWINNED,
    Step,
    changes_weights,
    does_harm,
    sends_in,
)
from splitrig.flows import Run
from splitrig.flows.checks import Reference, describe_engines, dtype_of
from splitrig.oracle import CannotJudge, Oracle, ReplyFault
from splitrig.pdserver import Fleet, FleetSpec, MemberDied
from splitrig.pdserver.seams import FleetPlan, Release, engine_of

_ASK_SECONDS = 300
_FIRST_TOKEN_SECONDS = 12.0  # for a quick fleet, which needs about 1
_WRITING = threading.Lock()  # of the weights that all fleets of one model share


class Stage:
    """The fleet of one configuration. It starts on first use, and again after a round broke it.

    With ``tree`` it runs that SGLang, and with ``unsplit`` it is one engine that does
    both prefill and decode. Raises ``UnfitError`` if this run cannot have the configuration.
    """

    expendable = True  # whether a round may hang or kill the fleet, as another can be started
    _kind, _label = Engines, "default"
    _quick = False  # whether it serves a tiny model on a CPU, which compiles nothing
    _tree: Tree | None = None

    def __init__(
        self,
        run: Run,
        configuration: Configuration,
        *,
        tree: Tree | None = None,
        unsplit: bool = False,
    ) -> None:
        self._unsplit, self._tree = unsplit, tree
        # Any flag may keep a scheduler from meeting a trigger, which is then no fault of SGLang's.
        self.ours = not (run.spec.prefill_args or run.spec.decode_args or configuration.users)
        self._quick = self.ours and run.spec.device == "cpu" and "model" not in run.job.named
        self._begin(run, self._planned(run, plan_spec(run, configuration, tree)), configuration)

    def _planned(self, run: Run, spec: FleetSpec, encoder: str | None = None) -> FleetPlan:
        """Plan the fleet, or its decode engine alone without the split."""
        plan = plan_fleet(run, spec, encoder)
        if self._quick:
            plan = dataclasses.replace(plan, first_token_seconds=_FIRST_TOKEN_SECONDS)
        if not self._unsplit:
            return plan
        alone = engine_of(plan.spec).unsplit(plan.engines[-1])
        return dataclasses.replace(plan, engines=[alone], router=None)

    def _begin(self, run: Run, plan: FleetPlan, planned: Configuration) -> None:
        """Set the state of a stage whose fleet has not started yet."""
        self.run, self._spec, self._plan = run, plan.spec, plan
        self._model = run.model if run.job.attached else Path(plan.spec.model)
        self.planned = self.configuration = planned  # the latter gets the engines' own limits
        self._exits, self._beside = contextlib.ExitStack(), contextlib.ExitStack()
        self.reference = self._beside.enter_context(run.use(Reference).model_for(run, plan.spec))
        config = run.config_of(self._model)
        self.architecture, self._traits = architecture_of(config), traits_of(config)
        self._harmony = config.get("model_type") == "gpt_oss"
        self.window: int = config.get("sliding_window") or 0
        self.features: list[str] = []
        self.dtype, self.engines, self.tags = "float32", "", set[str]()
        self._fleet: Fleet | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._beside:
            self._exits.close()

    def fleet(self) -> Fleet:
        """Return the running fleet, after starting it if there is none."""
        if self._fleet is None:
            self._prepare()
            self._fleet = self._exits.enter_context(self.run.fleet(self._plan))
            if self.expendable:  # as every later round finds them
                self._engines(self._fleet).try_flush()
            if not self.engines:
                self._describe(self._fleet)
        return self._fleet

    def _engines(self, fleet: Fleet) -> Engines:
        """Return the means to call all of a fleet's engines."""
        return self._kind(fleet, self.run.watch, self._quick)

    def _prepare(self) -> None:
        """Write the adapters that the fleet is to load, and start its encoder if it has one."""
        for name, folder in adapter_folders(self.run, self.planned).items():
            with _WRITING:
                if not folder.exists():
                    self.reference.write_adapter(folder, self.planned.adapters[name])
        if self.planned.encoder and not self._unsplit:
            started = self.run.lone_engine("encoder", self._spec, ["--encoder-only"])
            self._plan = self._planned(self.run, self._spec, self._exits.enter_context(started).url)

    @property
    def release(self) -> Release:
        """The known release that is nearest to this fleet's SGLang."""
        return release_of(self.run, self._tree)

    def has(self, need: str) -> bool:
        """Tell whether the running fleet has a feature, or its model a trait."""
        return need in (*self.features, *self._traits)

    def _describe(self, fleet: Fleet) -> None:
        """Ask the engines for their real limits, and describe the fleet for messages."""
        self.dtype = dtype_of(describe_engines(self.run, fleet))
        calls = [engine.client.server_info for engine in fleet.engines]
        infos = self.run.watch.gather(calls, _ASK_SECONDS, "the engines' limits")
        (prefill, decode), spec = (infos[0], infos[-1]), fleet.spec
        self._limits = Limits(prefill, decode)
        self.configuration = self._limits.applied_to(self.planned, self.architecture.state)
        self.tags = {f"{spec.router} router"} if self._plan.router else set()
        self.features = self._limits.features()
        self.features += ["staging"] if STAGING in spec.prefill_env else []
        self.tags.add(self._limits.backend)
        self.tags |= {self.architecture.name, *self.features, f"{self._limits.attention} attention"}
        self.engines = (
            f"{spec.prefill} prefill of TP {prefill.get('tp_size', 1)} to {spec.decode} decode of "
            f"TP {decode.get('tp_size', 1)}, by {self._limits.backend}"
        )

    def cannot_play(self, scenario: str, steps: Sequence[Step]) -> str:
        """Say why this fleet cannot be given a round, or return an empty text."""
        sends = sends_in(list(steps))
        try:
            for send in (send for send in sends if send.path not in TWINNED):
                Oracle(self.reference).check_request(send.path, send.body)
        except CannotJudge as error:
            return str(error)
        if self._harmony and any(send.path == RESPONSES for send in sends):
            return f"GPT-OSS is prompted otherwise on {RESPONSES} than in a chat"
        if does_harm(steps) and not self.release.takes_faults:
            return "it breaks things on purpose, which needs a later SGLang"
        if changes_weights(steps) and self.reference.unsplit:
            return f"the reference cannot follow new weights, as {self.reference.unsplit}"
        return self._limits.obstacle(scenario, sends)

    def play(self, steps: Sequence[Step]) -> Played:
        """Play a round's steps, and stop the fleet if that broke it."""
        fleet, watch = self.fleet(), self.run.watch
        if changes_weights(steps):
            self._write_variants()
        player = Player(self._engines(fleet), self._checkpoint, self._label)
        played = player.played
        try:
            player.play(steps)
            if death := watch.death(after_error=played.broken):
                raise death
        except MemberDied as death:
            prefix = self.run.placement.prefix
            if all(death.name != prefix + member.name for member in fleet.members):
                raise
            played.breaking = [ReplyFault("died", death.in_one_line().removeprefix(prefix))]
        if played.broken:
            self.stop()
        return played

    def stop(self) -> None:
        """Stop the fleet. The next round starts another."""
        self._fleet = None
        with contextlib.suppress(MemberDied):
            self._exits.close()

    def _checkpoint(self, body: bool, head: bool) -> Path:
        """Return the folder of the weights whose body or head differs from the model's."""
        variant = self.run.work / f"{self._model.parent.name}-{self._model.name}-{body:d}{head:d}"
        return variant if body or head else self._model

    def _write_variants(self) -> None:
        """Write the changed weights that updates load, unless they are there."""
        with _WRITING:
            for body, head in ((True, False), (False, True), (True, True)):
                if not (folder := self._checkpoint(body, head)).exists():
                    self.reference.write_variant(folder, body=body, head=head)

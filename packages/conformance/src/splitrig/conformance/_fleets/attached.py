"""Rounds on a fleet that runs already: what its limits are, and what may be played on it."""

import contextlib
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from splitrig.conformance._fleets.configurations import ATTACHED, ROUTER_ARGS, Configuration
from splitrig.conformance._fleets.engines import Engines, Shared, Unflushed, Unwatched
from splitrig.conformance._fleets.lookout import Played
from splitrig.conformance._fleets.planning import Tree
from splitrig.conformance._fleets.stage import Stage
from splitrig.conformance._plugin import census
from splitrig.conformance._plugin.triggers import ARRIVALS
from splitrig.conformance._requests.steps import (
    TWINNED,
    Pause,
    Send,
    Step,
    Wait,
    changes_weights,
    does_harm,
    sends_in,
)
from splitrig.flows import Run
from splitrig.pdserver import Client, FirstWeights, Member, RequestError, Restoration

_SECONDS = 120


def _describe(engine: Member) -> dict[str, Any]:
    """Return an engine's settings, with whether it has our plugin and which keys it wants."""
    info = {**engine.client.server_info(), **engine.client.model_info()}
    with contextlib.suppress(RequestError):
        info["has_census"] = "ranks" in engine.client.get(census.ROUTE)[0]  # an older one has not
    try:
        Client(engine.url).model_info()
    except RequestError as error:
        info["wants_a_key"] = error.status == 401
    info["needs_an_admin_key"] = engine.client.lacks_admin_key()
    return info


def stage_for(run: Run, configuration: Configuration, tree: Tree | None = None) -> Stage:
    """Return a stage for a configuration. A fleet that runs already stands for any."""
    return (
        Stage(run, configuration, tree=tree) if run.placement.owns_servers else AttachedStage(run)
    )


class AttachedStage(Stage):
    """Plays rounds on a fleet that runs already, as far as its limits and ``--allow`` permit."""

    expendable = False

    def __init__(self, run: Run) -> None:
        self._begin(run, run.plan, Configuration(ATTACHED))
        self.ours = False
        self._members = self.fleet().engines
        calls = [partial(_describe, engine) for engine in self._members]
        infos = run.watch.gather(calls, 3 * _SECONDS, "the engines to describe themselves")
        prefill, decode = infos[0], infos[-1]
        self._allowed = run.placement.offers(run.spec)
        self._watched = "admin" in self._allowed and all(info.get("has_census") for info in infos)
        self._kind: type[Engines] = (
            Shared if self._watched else Unwatched if "admin" in self._allowed else Unflushed
        )
        release = run.placement.host.install.release.version
        self._loses_retracted = release in ("0.5.23", "1.0.1") and prefill.get("wants_a_key")
        self._locked = any(info.get("needs_an_admin_key") for info in infos)
        self.served_name = self.fleet()["router"].client.model  # for `model` in a request
        self._label = str(decode.get("weight_version"))
        # An update also renames the model, so only the name of its directory can be put back.
        names = {
            str(info.get(key)) for info in infos for key in ("model_path", "served_model_name")
        }
        self._restorable = names == {str(run.model)}

    def cannot_play(self, scenario: str, steps: Sequence[Step]) -> str:
        sends = sends_in(list(steps))
        steered = any(send.steered or send.path in TWINNED for send in sends)
        steered |= any(isinstance(s, Pause) or (isinstance(s, Wait) and s.running) for s in steps)
        if why := super().cannot_play(scenario, steps):
            return why
        if scenario == "kv_events":
            return "only engines of splitrig's own have their events listened to"
        if does_harm(steps):
            return "it breaks things on purpose, which is for fleets of splitrig's own"
        if steered and not self._watched:
            return f"it needs --allow admin, and engines with this splitrig and {census.VARIABLE}=1"
        if changes_weights(steps) and not {"admin", "weights"} <= self._allowed:
            return "it needs --allow admin,weights"
        if changes_weights(steps) and not self._restorable:
            return f"the engines' model could not be put back, as its name is not {self._model}"
        pauses = {step.mode for step in steps if isinstance(step, Pause)}
        if (pauses or changes_weights(steps)) and self._locked:
            return "the engines pause and update only if they were started with --admin-api-key"
        if "retract" in pauses and self._loses_retracted:
            return "a retracting pause loses its requests, as decode does not give prefill the key"
        cut = pauses - {"in_place"} or any(send.is_cut for send in sends)
        if cut and self._router_retries:
            return f"the router sends aborted requests again; start it with {' '.join(ROUTER_ARGS)}"
        return ""

    @cached_property
    def _router_retries(self) -> bool:
        """Whether the router sends a request again after a 500, as found by aborting one.

        An engine answers some aborts with that status, and no route of the router tells of this.
        """

        def arrivals() -> int:
            calls = [partial(engine.client.get, census.ROUTE) for engine in self._members]
            replies = self.run.watch.gather(calls, _SECONDS, "the engines' census")
            return sum(own["met"].get(ARRIVALS, 0) for reply in replies for own in reply)

        before, body = arrivals(), {"text": "Hello", "sampling_params": {"max_new_tokens": 2}}
        for flight in self.play([Send(body, abort_in="decode.prealloc")]).flights:
            self._abort(flight.rid)  # half of a retry may be waiting
        return arrivals() - before > 2

    def play(self, steps: Sequence[Step]) -> Played:
        paused = any(isinstance(step, Pause) for step in steps)
        played = (
            self._play_and_restore(steps, paused)
            if paused or changes_weights(steps)
            else super().play(steps)
        )
        if not self._watched:
            played.met.update(trigger for f in played.flights for trigger in self._shown(f.events))
        return played

    def _play_and_restore(self, steps: Sequence[Step], paused: bool) -> Played:
        """Play a round that changes the fleet. However it breaks off, the change is undone."""
        first = FirstWeights(str(self._model), self._label, str(self.run.work))
        clients = [engine.client for engine in self._members]
        restoration = Restoration(clients, paused, first if changes_weights(steps) else None)
        undo, whole = restoration.promise(self.run.placement.lease), False
        try:
            played = super().play(steps)
            whole = not played.broken
        finally:
            failures = [] if whole else restoration.perform()
            for failure in failures:
                self.run.warn(failure)
            if not failures:
                undo.cancel()
        return played

    def _shown(self, events: Sequence[Any]) -> list[str]:
        """Return the triggers that a reply itself tells of, for engines without our plugin."""
        meta = events[-1].get("meta_info", {}) if events and isinstance(events[-1], dict) else {}
        cached = meta.get("cached_tokens") or 0
        cache = "prefill" if self.configuration.prefill_cache else "decode"
        facts = {
            f"prefix hit on {cache}": cached > 0,
            "chunked prompt": 0 < self._limits.chunk < (meta.get("prompt_tokens") or 0) - cached,
        }
        return [trigger for trigger, holds in facts.items() if holds]

    def _abort(self, rid: str | None) -> None:
        """Abort a request on every engine, and warn of each engine that refuses."""
        for engine in self._members:
            try:
                engine.client.abort(rid, timeout=_SECONDS)
            except RequestError as error:
                self.run.warn(f"{engine.name} may not be as it was found: {error}")

"""Drives an elastic expert-parallel deployment: start it, scale it up, and probe its ranks."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from splitrig.envhelpers import Device, InputError, Process, UnfitError
from splitrig.pdserver._engines.sglang.argv import ENGINE_PORTS, ProcessPlan
from splitrig.pdserver._engines.sglang.elastic_ep_plan import (
    RENDEZVOUS_PORTS,
    SHAPES,
    ElasticPlan,
    Settings,
    Step,
    plan_elastic,
)
from splitrig.pdserver._engines.sglang.install import Install
from splitrig.pdserver._fleet.client import Client, RequestError
from splitrig.pdserver._fleet.watch import FleetError, Watch, in_background
from splitrig.pdserver._placement.site import Site

# Longer than SGLang's own --elastic-ep-scale-timeout, so that its account of a stall comes first.
SCALE_SECONDS = 660.0

_REQUEST_SECONDS = 60.0
_PROBE_SECONDS = 10.0
_PING_REST_SECONDS = 0.02
_PASSAGE = (
    "The answer is simple. Water boils at one hundred degrees, a week has seven days, and the "
    "sun rises in the east. If a train covers sixty miles in an hour, then in two hours it covers"
)


@dataclass
class Traffic:
    """The one-token requests that were sent during a scale-up."""

    served: int = 0
    failed: int = 0
    first_error: str = ""
    longest: float = 0.0


@dataclass(frozen=True)
class Scaling:
    seconds: float
    phases: tuple[str, ...]  # those that polling saw
    traffic: Traffic


def require_elastic_ep(install: Install) -> None:
    if not install.release.elastic_ep:
        raise UnfitError(f"SGLang {install.version} has no elastic scale-up; use 0.5.23 or later")


def lease_plans(
    site: Site, settings: Settings, shapes: Sequence[str], gpus: Sequence[Device]
) -> dict[str, ElasticPlan]:
    """A plan for each shape. They share the GPUs, so they run one after another."""
    require_elastic_ep(site.host.install)
    return {
        shape: plan_elastic(
            site.spec,
            site.host,
            settings,
            shape,
            gpus=gpus,
            rendezvous=site.take_ports(RENDEZVOUS_PORTS),
            blocks=[site.take_ports(ENGINE_PORTS) for _ in SHAPES[shape]],
        )
        for shape in shapes
    }


class Deployment:
    """A primary and its joiners. Every call ends at once when any of them dies."""

    def __init__(self, plan: ElasticPlan, site: Site, logs: Path, watch: Watch) -> None:
        self.plan, self._site, self._logs, self._watch = plan, site, logs, watch
        self._processes: list[Process] = []
        self.client = Client(str(plan.primary.url))

    def start(self) -> None:
        """Start the primary; returns once it has generated."""
        primary = self.plan.primary
        process = self._launch(primary)

        def serves() -> object:
            self.client.get("/health", timeout=_PROBE_SECONDS)
            if stranger := self._site.stranger_on(primary.ports[0], process):
                raise FleetError(f"{primary.url} is answered by {stranger}, not by {primary.name}")
            return self.client.generate("Hello", max_new_tokens=4, timeout=_REQUEST_SECONDS)

        what = f"{primary.name} to serve (see {process.log})"
        self._watch.until(serves, self._site.spec.start_timeout, what)
        self._watch.emit("healthy", name=primary.name)

    def stop(self) -> None:
        """Joiners go first, newest to oldest, so that none outlives what it joined."""
        for process in self._processes:
            self._watch.excuse(process)
        while self._processes:
            self._processes.pop().stop(grace=0)

    def scale(self, step: Step, *, timeout: float = SCALE_SECONDS) -> Scaling:
        """Start the step's joiner and scale under traffic. Any other end is a ``FleetError``."""
        if step.log:
            _link_log(self._logs / f"{step.joiner.name}.log", step.log)
        joiner = self._launch(step.joiner)
        self._watch.pause(step.delay)
        began = time.monotonic()
        with self._traffic(timeout) as traffic:
            self._request_scale(step)
            phases = self._await_scale(step, timeout, joiner)
            seconds = time.monotonic() - began
        return Scaling(seconds, phases, traffic)

    def prompt_logprobs(self, rank: int) -> list[float]:
        """One rank's logprobs for a fixed passage.

        Unlike generated text, the passage cannot take another turn through rounding.
        """
        body = {
            "text": _PASSAGE,
            "sampling_params": {"max_new_tokens": 4, "temperature": 0},
            "return_logprob": True,
            "top_logprobs_num": 1,
            "logprob_start_len": 0,
            "routed_dp_rank": rank,
        }
        reply = self._post("/generate", body)
        with contextlib.suppress(LookupError, TypeError):
            meta = reply["meta_info"]
            logprobs = [float(entry[0]) for entry in meta["input_token_logprobs"][1:]]
            if logprobs and meta["finish_reason"]["type"] != "abort":
                return logprobs
        raise RequestError(f"the reply has no logprobs for the prompt: {str(reply)[:300]}")

    def _launch(self, plan: ProcessPlan) -> Process:
        self._processes.append(self._site.start(plan, self._logs, self._watch))
        return self._processes[-1]

    def _post(self, path: str, body: object) -> Any:
        return self._watch.call(
            lambda: self.client.post(path, body, timeout=_REQUEST_SECONDS), None, path
        )

    def _request_scale(self, step: Step) -> None:
        try:
            reply = self._post("/scale_elastic_ep", {"new_ep_size": step.new})
        except RequestError as error:
            raise FleetError(f"the scale to {step.new} was not accepted: {error}") from error
        if (reply.get("old_ep_size"), reply.get("new_ep_size")) != (step.old, step.new):
            raise FleetError(f"asked to scale from {step.old} to {step.new}, it said {reply}")

    def _await_scale(self, step: Step, timeout: float, joiner: Process) -> tuple[str, ...]:
        phases: list[str] = []
        what = f"the scale from {step.old} to {step.new}"

        def settled() -> Any:
            state = self.client.get("/is_scaling_elastic_ep", timeout=_PROBE_SECONDS)
            if state["scale_phase"] not in phases[-1:]:
                phases.append(state["scale_phase"])
            return state if state["last_error"] or not state["is_scaling_elastic_ep"] else None

        try:
            state = self._watch.until(settled, timeout, what)
        except FleetError as error:
            self._watch.check()
            stuck = f"it stayed in the phase {phases[-1]}" if phases else "it reported no phase"
            raise FleetError(f"{error}: {stuck}. See {joiner.log}") from None
        # A failure also reads "not scaling", and its size is wrong too: the cause comes first.
        phase, size = state["scale_phase"], state["effective_ep_size"]
        if state["last_error"]:
            raise FleetError(f"{state['last_error']} ({what} ended in {phase}, at size {size})")
        if (phase, size) != ("serving_expanded", step.new):
            raise FleetError(f"{what} ended in {phase}, at size {size}, and gave no error")
        return tuple(phases)

    @contextlib.contextmanager
    def _traffic(self, timeout: float) -> Iterator[Traffic]:
        """A request may wait as long as the scale-up may take: one that is held is not lost."""
        traffic, over = Traffic(), threading.Event()

        def ping() -> None:
            while True:
                began = time.monotonic()
                try:
                    self.client.generate("ping", max_new_tokens=1, timeout=timeout)
                    traffic.served += 1
                except RequestError as error:
                    traffic.failed += 1
                    traffic.first_error = traffic.first_error or str(error)
                traffic.longest = max(traffic.longest, time.monotonic() - began)
                if over.wait(_PING_REST_SECONDS):
                    return

        pinging = in_background(ping)
        try:
            yield traffic
        finally:
            over.set()
        self._watch.wait(pinging, None, "the last request of the scale-up")


def _link_log(link: Path, target: Path) -> None:
    """Send a log where the user wants it, and keep it within reach of the run's record."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.open("ab").close()
        link.symlink_to(target)
    except OSError as error:
        raise InputError(f"cannot write the joiner's log to {target}: {error}") from error

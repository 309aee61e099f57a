"""The trainer of ``external_pd``, as the flow sees it: an outside command and its files."""

import contextlib
import importlib.util
import json
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from splitrig.envhelpers import InputError, Process, UnfitError
from splitrig.flows._assets.prompts import generate_prompts, read_prompts
from splitrig.flows._checks.oracle import torch_env
from splitrig.flows._core.flow import Job
from splitrig.flows._core.parameters import passed_on
from splitrig.flows._core.run import Run
from splitrig.flows._core.serving import local_folder
from splitrig.flows._trainers.ray_job import RayHead
from splitrig.pdserver import FleetError, MemberDied
from splitrig.pdserver._engines.sglang.argv import ProcessPlan
from splitrig.pdserver._fleet.fleet import FleetPlan

Flags = dict[str, Sequence[object]]  # flag -> its values

ROLLOUTS = 3
_TUNABLE = ("--lr", "--max-new-tokens", "--seed", "--timeout")
_GENERATED_PROMPTS = 64
_SILENCE_SECONDS = 1800
_RELAY_SECONDS = 0.1


@dataclass(frozen=True)
class Folders:
    deltas: Path  # the trainer publishes here
    local: Path  # the engines apply them here
    exports: Path

    @classmethod
    def of(cls, run: Run) -> "Folders":
        return cls(run.work / "deltas", local_folder(run, "local"), run.work / "exports")


class Trainer(Protocol):
    @property
    def plans(self) -> Sequence[ProcessPlan]: ...

    @property
    def exports(self) -> Path | None:
        """Where it writes its last two versions whole, as ``v<N>/``, if it does."""

    def started(self) -> contextlib.AbstractContextManager[None]:
        """Encloses the fleet's life, so that slow beginnings overlap."""

    def train(self) -> None:
        """Train against the fleet, which is up, and record ``rollout_versions``."""


def train_flags(given: Sequence[str] | None) -> Flags:
    """The flags of ``--train-arg``. A value follows its flag after a space, a ``=``, or alone."""
    flags: Flags = {}
    values: list[object] | None = None
    for arg in passed_on(given):
        if arg.startswith("--"):
            flag, equals, value = arg.partition("=")
            flags[flag] = values = [value] if equals else []
        elif values is None:
            raise InputError("--train-arg must begin with a flag, as in --train-arg='--lr 1e-5'")
        else:
            values.append(arg)
    return flags


def as_argv(flags: Flags) -> list[str]:
    return [str(word) for flag, values in flags.items() for word in (flag, *values)]


def validate_builtin(job: Job) -> None:
    for flag in train_flags(job.options.train_arg):
        if flag not in _TUNABLE:
            raise InputError(f"the built-in trainer takes {', '.join(_TUNABLE)}, and not {flag}")


def require_builtin(job: Job) -> None:
    if not job.simulated_engine and importlib.util.find_spec("transformers") is None:
        raise UnfitError("the trainer needs torch and transformers: install splitrig[engine]")
    if job.options.launcher == "ray" and importlib.util.find_spec("ray") is None:
        raise UnfitError("--launcher ray needs Ray: install splitrig[ray]")


class BuiltinTrainer:
    """It starts early, to import and load beside the engines, and waits for its cue."""

    def __init__(self, run: Run, planned: FleetPlan, folders: Folders) -> None:
        self._run, self.exports = run, folders.exports
        self._prompts, self._go = run.work / "prompts.jsonl", run.work / "trainer.go"
        self._events = run.dir / "trainer.jsonl"
        gpus = run.gpus.get("train", ())
        argv = [
            sys.executable,
            "-m",
            "splitrig.flows._trainers.grpo",
            "--router",
            planned.router.url,
        ]
        for engine in planned.engines:
            argv += ["--engine", engine.url]
        named = {
            "--model": run.model,
            "--prompts": self._prompts,
            "--delta-dir": folders.deltas,
            "--local-checkpoint-dir": folders.local,
            "--export-dir": folders.exports,
            "--events": self._events,
            "--go": self._go,
            "--rollouts": ROLLOUTS,
            "--device": run.profile.device,
            "--policy": "sim" if run.job.simulated_engine else "torch",
        }
        argv += [str(item) for pair in named.items() for item in pair]
        argv += as_argv(train_flags(run.options.train_arg))
        command, env = tuple(map(str, argv)), torch_env(planned.sites["router"].host, gpus)
        self._head = None
        self.plans = [ProcessPlan("trainer", command, env, gpus=gpus)]
        if run.options.launcher == "ray":
            self._head = RayHead(run, sys.executable, env, gpus)
            self.plans = [self._head.plan, self._head.job(command, {})]

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        given = self._run.options.prompts
        prompts = read_prompts(given) if given else generate_prompts(_GENERATED_PROMPTS, seed=0)
        rows = ({"question": prompt.question, "label": prompt.label} for prompt in prompts)
        self._prompts.write_text("".join(json.dumps(row) + "\n" for row in rows))
        if self._run.job.simulated_engine:
            self._run.simulated("trainer")
        with refusals("trainer"), self._head.running() if self._head else contextlib.nullcontext():
            self._process = self._run.start(self.plans[-1])
            yield

    def train(self) -> None:
        """Give the cue, and copy the trainer's events into the record until it has finished."""
        self._run.step("waiting for the trainer")
        self._events.touch()
        self._go.touch()
        rollouts = []
        for event in _follow(self._run, self._process, self._events):
            kind = event.pop("event")
            if kind == "step":
                self._run.step(event["text"])
            else:
                self._run.watch.emit("trainer", kind=kind, data=event)
            if kind == "rollout":
                rollouts.append(event["weight_versions"])
                self._run.see("rollout_versions", rollouts)


def _follow(run: Run, process: Process, path: Path) -> Iterator[dict[str, Any]]:
    heard = time.monotonic()
    with path.open("rb") as file:
        pending = b""
        while True:
            finished = run.watch.done(process.exited, _RELAY_SECONDS)
            *lines, pending = (pending + file.read()).split(b"\n")
            yield from map(json.loads, lines)
            if finished:
                return
            if lines:
                heard = time.monotonic()
            elif time.monotonic() - heard > _SILENCE_SECONDS:
                raise FleetError(f"the trainer was silent for {_SILENCE_SECONDS} s: {process.log}")


@contextlib.contextmanager
def refusals(name: str) -> Iterator[None]:
    """The named process's exit statuses 2 and 3 mean what ours do, and its last line says why."""
    try:
        yield
    except MemberDied as died:
        kind = {2: InputError, 3: UnfitError}.get(died.status or 0)
        if died.name != name or kind is None:
            raise
        raise kind(died.tail.rpartition("\n")[2]) from died

"""Starts the built-in GRPO trainer as a process of the run, and follows its events."""

import contextlib
import importlib.util
import json
import math
import sys
import time
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from splitrig.envhelpers import InputError, Process, UnfitError
from splitrig.flows._assets.models import read_config
from splitrig.flows._core.run import Run
from splitrig.flows._training.base import Trainer, TrainFlags, as_argv, refusals, train_flags
from splitrig.flows._training.grpo.policy import BETAS, TEMPERATURE, WEIGHT_DECAY
from splitrig.flows._training.learning import splitrig_task as task
from splitrig.flows._training.ray_job import RayHead
from splitrig.flows._training.reports import Adam, Sample, Training
from splitrig.flows._training.schedule import Sync
from splitrig.oracle._siblings import TORCH_ENV
from splitrig.pdserver import FleetError
from splitrig.pdserver._siblings import is_loopback
from splitrig.pdserver.seams import Journal, ProcessPlan, engine_of
from splitrig.weightsync import DeltaError
from splitrig.weightsync._siblings import read_checkpoint

_TUNABLE = ("--lr", "--max-new-tokens", "--seed", "--timeout")
_SILENCE_SECONDS = 1800
_ACTIVATION_BYTES = 13 * 2**28  # of one pass, with the CUDA context
_RELAY_SECONDS = 0.1


class Grpo(Trainer):
    """The part that runs the built-in GRPO trainer.

    The trainer starts early, to load its model while the engines do, and then waits for a file.
    """

    _knows_the_task = True
    syncs = typing.get_args(Sync)

    @property
    def exports(self) -> Path:
        """Return the directory in which the trainer writes its last two versions whole."""
        return self.job.work / "exports"

    def gpu_bytes(self, model: Path) -> int:
        """Return the trainer's GPU memory: float32 weights and gradients, and activations."""
        types: dict[str, str] = {}
        with contextlib.suppress(OSError, DeltaError):  # a dry run has not fetched it
            types |= read_checkpoint(model).types
        if read_config(model).get("tie_word_embeddings"):
            types.pop("lm_head.weight", None)
        shapes = (json.loads(kind[kind.index("[") :]) for kind in types.values())
        return 8 * sum(map(math.prod, shapes)) + _ACTIVATION_BYTES

    def validate(self) -> None:
        """Raise ``InputError`` for several ranks, or a ``--train-arg`` that this trainer lacks."""
        if self.job.profile.train_ranks != 1:
            raise InputError(
                "the built-in trainer has one rank; take train_ranks out of the profile"
            )
        if wrong := [flag for flag in self._tuning() if flag not in _TUNABLE]:
            raise InputError(
                f"the built-in trainer takes {', '.join(_TUNABLE)}, and not {', '.join(wrong)}"
            )
        super().validate()

    def extras(self) -> list[str]:
        """Return the extras that bring torch and Ray, as far as this run needs them."""
        extras = []
        if self._on_torch():
            extras.append("engine" if self.job.spec.device == "cpu" else "engine-cuda")
        if self.launcher == "ray":
            extras.append("ray")
        return extras

    def require(self) -> None:
        """Raise ``UnfitError`` if Transformers or Ray is needed and not installed."""
        if self._on_torch() and importlib.util.find_spec("transformers") is None:
            raise UnfitError("the trainer needs torch and transformers: install splitrig[engine]")
        if self.launcher == "ray" and importlib.util.find_spec("ray") is None:
            raise UnfitError("--launcher ray needs Ray: install splitrig[ray]")

    def plan(self, run: Run) -> list[ProcessPlan]:
        """Plan the trainer's process, or with ``--launcher ray`` a Ray head and a job."""
        router, *engines = run.plan.processes
        argv: list[object] = [sys.executable, "-m", __package__, "--router", router.url]
        for engine in engines:
            argv += ["--engine", engine.url]
        named = {
            "--model": run.model,
            "--prompts": run.work / "prompts.jsonl",
            "--delta-dir": self.deltas,
            "--local-checkpoint-dir": self.local,
            "--export-dir": self.exports,
            "--events": run.dir / "trainer.jsonl",
            "--go": run.work / "trainer.go",
            "--rollouts": self.rollouts,
            "--device": run.spec.device,
            "--policy": engine_of(run.spec).policy,
            "--sync": self.schedule.sync,
        }
        env: dict[str, str | None] = {**TORCH_ENV}
        if self.schedule.sync == "distributed":
            address = run.placement.host.address
            named |= {"--backend": self._backend, "--address": address}
            env |= {"NCCL_CUMEM_ENABLE": "0"}  # as SGLang sets it; all of a group must agree
            env |= {"GLOO_SOCKET_IFNAME": "lo"} if is_loopback(address) else {}
        argv += [item for pair in named.items() for item in pair]
        if self.learn:
            argv.append("--learn")
        if run.spec.share_gpus:
            argv.append("--offload")
        command = (*map(str, argv), *as_argv(self._tuning()))
        gpus = run.placement.gpus.get("train", ())
        env = run.placement.env(gpus) | env
        self._head = RayHead(run, sys.executable, env, gpus) if self.launcher == "ray" else None
        if self._head:
            return [self._head.plan, self._head.job(command, {})]
        return [ProcessPlan("trainer", command, env, gpus=gpus)]

    @contextlib.contextmanager
    def started(self, run: Run) -> Iterator[None]:
        """Write the prompts, and start the trainer, which waits until ``train`` is called."""
        *_, plan = self.plan(run)
        prompts = self._questions(run, "")
        rows = ({"question": prompt.question, "label": prompt.label} for prompt in prompts)
        (run.work / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        self._require_room(run)
        if self.schedule.sync == "distributed":
            why = ", as NCCL takes only one rank on a card" * bool(run.spec.share_gpus)
            run.note("broadcast", f"over {self._backend}{why}")
        if not self._on_torch():
            run.simulated("trainer")
        with refusals("trainer"), self._head.running() if self._head else contextlib.nullcontext():
            self._process = run.start(plan)
            yield

    def train(self, run: Run) -> Training:
        """Tell the trainer to begin, and copy its events into the record until it has finished."""
        run.step("waiting for the trainer")
        (events := run.dir / "trainer.jsonl").touch()
        (run.work / "trainer.go").touch()
        rollouts, lr = [], 0.0
        for event in _follow(run, self._process, events, self.journal(run)):
            kind = event.pop("event")
            if kind == "step":
                run.step(event["text"])
            elif kind == "scored":
                rollouts.append([Sample(**sample) for sample in event["samples"]])
                lr = event["lr"]
            else:
                run.watch.emit("trainer", kind=kind, data=event)
        return Training(rollouts, TEMPERATURE, "float32", Adam(lr, BETAS, WEIGHT_DECAY))

    @property
    def _backend(self) -> str:
        """Return torch's backend for the broadcast of weights."""
        return "gloo" if self.job.spec.device == "cpu" or self.job.spec.share_gpus else "nccl"

    def _tuning(self) -> TrainFlags:
        """Return the trainer's extra flags, from the profile, ``--learn`` and ``--train-arg``."""
        learning: TrainFlags = {
            "--lr": [task.LEARNING_RATE],
            "--max-new-tokens": [task.REPLY_TOKENS],
        }
        flags = train_flags(self.job.profile.train_args) | (learning if self.learn else {})
        return flags | train_flags(self.train_arg)

    def _on_torch(self) -> bool:
        """Tell whether a real model is trained, and not the simulator's stand-in."""
        return engine_of(self.job.spec).policy == "torch"


def _follow(run: Run, process: Process, path: Path, journal: Journal) -> Iterator[dict[str, Any]]:
    """Yield the events that the trainer appends to a file, until it exits or falls silent.

    It reports refusals itself, but for that of a broadcast, in which it would wait for the engine.
    """
    heard = time.monotonic() + run.spec.start_timeout  # Ray may take that long to start
    with path.open("rb") as file:
        pending = b""
        while True:
            finished = run.watch.done(process.exited, _RELAY_SECONDS)
            *lines, pending = (pending + file.read()).split(b"\n")
            yield from map(json.loads, lines)
            if finished:
                return
            try:
                journal.require_accepted(only_broadcasts=True)
            except FleetError:
                run.watch.excuse(process)
                process.stop(grace=0)
                raise
            if lines:
                heard = time.monotonic()
            elif time.monotonic() - heard > _SILENCE_SECONDS:
                raise FleetError(f"the trainer was silent for {_SILENCE_SECONDS} s: {process.log}")

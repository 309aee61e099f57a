"""Reads what the engines have noted of a trainer's calls, and of the samples that they served."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self
from urllib.parse import urlsplit

from splitrig.envhelpers._siblings import LogFollower
from splitrig.pdserver._engines.sglang.overlay import GROUP
from splitrig.pdserver._engines.sglang.sync import SETTINGS, received
from splitrig.pdserver._engines.sglang.sync.middleware import BROADCAST, HOLD, RESUME, digest
from splitrig.pdserver._errors import FleetError
from splitrig.pdserver._plan.process import Plugin, ProcessPlan

_BROADCAST_SECONDS = 90  # for one bucket, of 512 MiB by slime's default
_STAND_INS = {
    "/pull_weights": "/pull_weights, which stock SGLang lacks",
    "/get_weight_version": "/get_weight_version, which stock SGLang lacks",
    "/begin_weight_update": "/begin_weight_update and /end_weight_update around each broadcast, "
    "which SGLang wants and the trainer does not send",
    "routed_experts": "routed experts, which the stock router does not ask for, with the prompt's "
    "joined in from prefill",
}


@dataclass(frozen=True)
class Answer:
    """One engine's reply to a request for a sample."""

    engine: str
    room: int  # the same at prefill and decode
    version: str | None
    prompt: str  # a digest of its tokens
    prompt_tokens: int
    budget: int | None  # the most tokens that were asked for
    output: list[int]
    logprobs: list[float]


class Journal:
    """The lines that a fleet's engines have written so far. ``read`` takes in the new ones."""

    plugin: ClassVar = Plugin("splitrig_sync", Path(__file__).parent, {GROUP: "register"})
    digest = staticmethod(digest)

    def __init__(self, folder: Path, engines: Sequence[ProcessPlan]) -> None:
        self.answers: dict[str, list[Answer]] = {"prefill": [], "decode": []}
        self.loaded: dict[str, list[str]] = {engine.name: [] for engine in engines}  # versions
        self.resumed: dict[str, str] = {}  # the version with which each last left a pause
        self.stand_ins: list[str] = []
        self.held = False
        self._folder, self._engines = folder, engines
        self._files: dict[Path, tuple[LogFollower, bytearray]] = {}
        self._waiting: dict[str, float] = {}  # since when each engine has awaited a broadcast
        self._refusals: dict[str, str] = {}  # the first on each route

    @staticmethod
    def environment(folder: Path, role: str, *, bridges: bool, experts: bool) -> dict[str, str]:
        """Return the variables with which an engine that has ``plugin`` writes into ``folder``."""
        settings = {"folder": str(folder), "role": role, "bridges": bridges, "experts": experts}
        return {SETTINGS: json.dumps(settings)}

    def read(self) -> Self:
        """Take in the lines that are new, and return the journal."""
        for path in sorted(self._folder.glob("*.jsonl")):
            follower, unfinished = self._files.setdefault(path, (LogFollower(path), bytearray()))
            *lines, unfinished[:] = b"".join([unfinished, *follower.pieces()]).split(b"\n")
            for line in map(json.loads, lines):
                self._take(self._engine_at(*line.pop("server")), line.pop("kind"), line)
        return self

    def require_accepted(self, *, only_broadcasts: bool = False) -> None:
        """Raise ``FleetError`` if an engine has refused a call, or awaits a broadcast in vain."""
        for route, refusal in self.read()._refusals.items():
            if route == BROADCAST or not only_broadcasts:
                raise FleetError(refusal)
        for engine, since in self._waiting.items():
            if time.monotonic() - since > _BROADCAST_SECONDS:
                raise FleetError(
                    f"{engine} has waited {_BROADCAST_SECONDS} s in {BROADCAST} for a bucket that "
                    "the trainer announced and never sent"
                )

    def buckets(self, version: int) -> list[Path]:
        """Return the safetensors files of what was broadcast as this version, oldest first."""
        return sorted(received.folder_of(self._folder, version).glob("*.safetensors"))

    def hold_after(self, version: int) -> None:
        """Have decode keep the trainer waiting at the end of this update, until ``release``."""
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / HOLD).write_text(str(version))

    def release(self) -> None:
        """Let the trainer go on."""
        (self._folder / HOLD).unlink(missing_ok=True)

    def _engine_at(self, host: str, port: int) -> str:
        """Return the name of the engine that listens here. Several hosts may use one port."""
        places = ((urlsplit(str(engine.url)), engine.name) for engine in self._engines)
        found = [(url.hostname == host, name) for url, name in places if url.port == port]
        return max(found)[1] if found else f"{host}:{port}"

    def _take(self, engine: str, kind: str, line: dict[str, Any]) -> None:
        """Take in one line of an engine's."""
        loaded = self.loaded.setdefault(engine, [])
        if kind in self.answers:
            self.answers[kind].append(Answer(engine, **line))
        elif kind == "held":
            self.held = True
        elif kind == "waiting":
            self._waiting[engine] = time.monotonic()
        elif kind == "bridged":
            self.stand_ins = list(dict.fromkeys([*self.stand_ins, _STAND_INS[line["gap"]]]))
        elif line["status"] >= 400:
            said = (
                f"{engine} refused {line['route']} with status {line['status']}: {line['reason']}"
            )
            self._refusals.setdefault(line["route"], said)
        else:
            self._waiting.pop(engine, None)
            if line["version"] is not None and line["version"] not in loaded[-1:]:
                loaded.append(line["version"])
            if line["route"] == RESUME and loaded:
                self.resumed[engine] = loaded[-1]

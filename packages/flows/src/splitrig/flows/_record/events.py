"""Defines the events that a run records. Each class is one kind of line in ``events.jsonl``."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import msgspec
from msgspec import UNSET, UnsetType

FORMAT = 1


class Event(msgspec.Struct, kw_only=True, omit_defaults=True, tag_field="event", tag=str.lower):
    """One line of a record. A bare ``Event`` stands for a kind that this release does not know."""

    time: float = 0.0  # since the epoch
    t: float = 0.0  # since the run began


class Start(Event, kw_only=True, omit_defaults=False):
    """The first event of a run, which says what was run, with which flags, and on which code."""

    format: int = FORMAT
    id: str
    flow: str
    profile: str | None = None
    profile_reason: str = ""
    options: dict[str, Any] = {}
    host: str = ""
    splitrig: str | None = None
    checks: list[str] = []  # the names of those that the run will be judged by
    settings: dict[str, Any] | None = None  # the resolved profile
    seed: Any = None  # the value of --seed, given or not
    directory: str | None = None  # the working directory
    digest: str | None = None  # of splitrig's sources
    file: str | None = None  # of a flow that is not built in
    commit: str | None = None  # of the checkout that tracks that file
    seal: str | None = None  # see seal.py: proves that this user's run wrote the record here

    @property
    def name(self) -> str | None:
        """Return the label that ``--name`` gave, on one line."""
        return " ".join(str(self.options.get("name") or "").split()) or None


class Step(Event):
    """The run began its next step."""

    text: str


class Progress(Event):
    """A line of progress within a step, such as that of a download."""

    text: str
    fault: bool = False  # whether it tells of a fault that was just found


class Warned(Event, tag="warning"):
    """A warning, which does not change the verdict."""

    text: str


class Note(Event):
    """A choice that the run made, and its reason."""

    topic: str
    text: str


class Simulated(Event):
    """A part of the run, such as its engines, was simulated."""

    part: str


class Seen(Event):
    """A piece of evidence, as plain data under the key of its class."""

    key: str
    value: Any


class Expect(Event):
    """The run got one more check after it started, such as ``rdma_used``."""

    check: str


class Judged(Event, tag="finding"):
    """The finding of one check."""

    name: str
    ok: bool | None  # None if the check did not run
    evidence: dict[str, Any]  # "summary", and the details


class Error(Event):
    """Something ended the run early, or keeps it from passing."""

    kind: str
    message: str
    process: str | None = None
    status: int | UnsetType | None = UNSET
    log: str | None = None
    tail: str = ""
    host: str | None = None
    hints: list[str] = []


class End(Event):
    """The last event of a run. A record without it is that of a killed or a live run."""


class TrainerReport(Event, tag="trainer"):
    """The trainer reported a rollout, a training step or a published delta."""

    kind: str
    data: dict[str, Any]


class Memory(Event):
    """A sample of the host memory that each process uses."""

    bytes: dict[str, int]  # by process


class Host(Event):
    """What was found on a host of the run: its SGLang, transfer backend, GPUs and NICs."""

    host: str | None = None  # here and below, None is the host that the run began on
    engine: str | None = None
    address: str | None = None
    sglang: dict[str, Any] | UnsetType | None = UNSET
    backend: str | UnsetType | None = UNSET
    rdma: dict[str, Any] | UnsetType | None = UNSET
    notes: dict[str, str] = {}
    warnings: list[str] | None = None
    gpus: list[dict[str, Any]] | None = None
    folder: str | None = None
    roles: list[str] | None = None


class Process(Event):
    """A process was started."""

    name: str
    pid: int | None = None
    host: str | None = None
    url: str | None = None
    argv: list[str] = []
    env: dict[str, str] = {}
    gpus: list[dict[str, Any]] = []
    nics: list[str] = []
    forked: bool = False


class Healthy(Event):
    """A server passed its health check."""

    name: str
    host: str | None = None


class Exit(Event):
    """A process ended."""

    name: str
    status: int
    expected: bool
    host: str | None = None


_KINDS = {kind.__struct_config__.tag: kind for kind in Event.__subclasses__()}
_Kind = TypeVar("_Kind", bound=Event)


def decode(line: Mapping[str, Any]) -> Event:
    """Convert a parsed line of the record into its event.

    Unknown fields are ignored, and a field of the wrong type raises ``ValidationError``.
    """
    kind = _KINDS.get(msgspec.convert(line["event"], str), Event)
    return msgspec.convert({**line, "event": kind.__struct_config__.tag}, kind)


def of_kind(events: Iterable[Event], kind: type[_Kind]) -> list[_Kind]:
    """Return the events of one class, in order."""
    return [event for event in events if isinstance(event, kind)]

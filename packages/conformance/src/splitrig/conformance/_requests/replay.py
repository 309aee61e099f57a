"""The file that holds a failing round, and the command that plays it again."""

import json
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import msgspec

from splitrig.conformance._plugin.faults import FAULTS
from splitrig.conformance._plugin.queues import QUEUES
from splitrig.conformance._requests.steps import Send, Step, sends_in, tags_of
from splitrig.envhelpers import InputError, Secrets

FORMAT = 2  # 1 has no triggers, faults, gateways, kills or switches
MOST_BYTES = 16 * 2**20
MOST_REQUESTS = 4096

_CARRIED = (
    "profile",
    "attach",
    "attach_engine",
    "allow",
    "model",
    "assume_harmless",
    "sglang_src",
    "engine_python",
    "transfer",
    "launch",
    "prefill",
    "decode",
    "prefill_arg",
    "decode_arg",
    "router_arg",
    "prefill_env",
    "decode_env",
)


class Replay(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The content of a replay file: one round, and where it was played."""

    format: int = FORMAT
    scenario: str
    configuration: str
    steps: list[Step]
    triggers: list[str] | None = None  # what must happen for it to provoke its fault


def write_replay(path: Path, replay: Replay, secrets: Secrets | None = None) -> None:
    """Write a replay file, without these secrets."""
    path.parent.mkdir(exist_ok=True)
    content = msgspec.json.decode(msgspec.json.encode(replay))
    path.write_bytes(msgspec.json.encode((secrets or Secrets()).scrub(content)) + b"\n")


def replay_command(path: Path, named: Mapping[str, Any]) -> str:
    """Return the command that plays a file, with a run's flags that say what was tested."""
    words = ["splitrig", "run", "pd_conformance", "--replay", str(path)]
    for name in filter(named.get, _CARRIED):
        values = named[name] if isinstance(named[name], list | tuple) else [named[name]]
        words += [f"--{name.replace('_', '-')}={value}" for value in values]
    return shlex.join(words)


def read_replay(path: Path, configurations: Collection[str]) -> Replay:
    """Read a replay file of any format, or raise ``InputError`` with what is wrong with it."""
    try:
        with path.open("rb") as file:
            if len(data := file.read(MOST_BYTES + 1)) > MOST_BYTES:
                raise ValueError(f"it is over the limit of {MOST_BYTES >> 20} MiB")
        found = json.loads(data)
        if isinstance(found, dict) and found.get("format", FORMAT) not in (1, FORMAT):
            raise ValueError(
                f"it has format {found['format']!r}, and this splitrig reads 1 and {FORMAT}"
            )
        replay = msgspec.convert(found, Replay)
        if replay.configuration not in configurations:
            raise ValueError(f"its configuration must be one of {', '.join(configurations)}")
        if not (sends := sends_in(replay.steps)):
            raise ValueError("it sends no request")
        if len(sends) > MOST_REQUESTS:
            raise ValueError(f"it sends {len(sends)} requests, over the limit of {MOST_REQUESTS}")
        for send in sends:
            _check(send)
    except (OSError, ValueError, TypeError, LookupError, RecursionError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(
            f"cannot replay {path}: {cause}. Give a file from the folder replays of a run"
        ) from None
    return replay


def _check(send: Send) -> None:
    """Raise ``ValueError`` if a saved request cannot be sent as it says."""
    if {"stream", "list"} & tags_of(send) and send.direct:
        raise ValueError("a direct request must be for one prompt, and no stream")
    if unknown := {send.abort_in, send.hang_up_in, *send.slow_in} - {None, *QUEUES}:
        raise ValueError(
            f"it names the queue {min(map(str, unknown))!r}; there are {', '.join(QUEUES)}"
        )
    if send.fault not in (None, *FAULTS):
        raise ValueError(f"it names the fault {send.fault!r}; there are {', '.join(FAULTS)}")
    if send.gateway.alone and not send.gateway.first:
        raise ValueError("a request for one side alone must name that side as `first`")

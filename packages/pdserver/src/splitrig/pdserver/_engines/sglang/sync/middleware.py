"""Stands before an engine's routes, notes what a trainer asks and gets, and bridges three gaps.

- SGLang 0.5.23 takes a broadcast only between ``/begin_weight_update`` and ``/end_weight_update``,
  which slime never sends.
- slime asks for ``/get_weight_version``, which only its patched SGLang has.
- The stock router drops a request's ``return_routed_experts``, and decode has zeros for the
  experts of the prompt, which only prefill computed.
"""

import asyncio
import base64
import contextlib
import hashlib
import json
import os
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from splitrig.pdserver import hooks
from splitrig.pdserver._engines.sglang.sync.asgi import (
    App,
    Message,
    Receive,
    Reply,
    Request,
    Send,
    fields_of,
)

HOLD = "hold"  # a file with the version after which decode keeps the trainer waiting
BROADCAST, RESUME = "/update_weights_from_distributed", "/continue_generation"

_BEGIN, _END, _VERSION = "/begin_weight_update", "/end_weight_update", "/get_weight_version"
_POSTED = (
    *("/pull_weights", "/update_weights_from_disk", "/update_weights_from_tensor", BROADCAST),
    *("/init_weights_update_group", "/post_process_weights", _BEGIN, _END),
    *("/pause_generation", RESUME),
)
_OF_TRAINERS = {("GET", _VERSION), *(("POST", route) for route in _POSTED)}
_REASON_LENGTH = 500
_EXPERTS_SECONDS = 30  # prefill's reply ends when decode has its KV, so this is never waited out
_LOOK_SECONDS = 0.01


def digest(tokens: Sequence[int]) -> str:
    """Return a short name for a prompt's tokens."""
    return hashlib.sha256(json.dumps(list(tokens)).encode()).hexdigest()[:24]


@dataclass
class Middleware:
    """An ASGI app around the engine's own. It appends a line to the journal for each event."""

    app: App
    folder: Path
    role: str
    bridges: bool
    experts: bool  # whether the trainer needs each token's experts

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        route = scope.get("method"), scope.get("path")
        if route != ("POST", "/generate") and route not in _OF_TRAINERS:
            return await self.app(scope, receive, send)
        request = Request(self.app, scope, receive)
        asked = await request.read()
        if route in _OF_TRAINERS:
            reply = await self._call(request, asked)
        elif asked.get("stream"):
            return await request.pass_on(send)
        else:
            reply = await self._generate(request, asked)
        return await reply.send(send)

    def _note(self, request: Request, kind: str, **facts: object) -> None:
        """Append one line to this process's own file of the journal."""
        line = json.dumps({"kind": kind, "server": request.scope["server"], **facts})
        with hooks.ours("the journal of a trainer's calls"):
            self.folder.mkdir(parents=True, exist_ok=True)
            with (self.folder / f"{socket.gethostname()}-{os.getpid()}.jsonl").open("a") as file:
                file.write(f"{line}\n")

    async def _call(self, request: Request, asked: dict[str, Any]) -> Reply:
        """Answer and note a call that moves weights, or that belongs to such a move."""
        route = request.scope["path"]
        if route == BROADCAST:
            self._note(request, "waiting")
        reply = await (self._bridged(request) if self.bridges else request.answer())
        if getattr(request.scope.get("endpoint"), "__module__", "").startswith("splitrig"):
            self._note(request, "bridged", gap=route)
        said = fields_of(reply.body)
        reason = said.get("message") or said.get("detail") or reply.body.decode(errors="replace")
        self._note(
            request,
            "call",
            route=route,
            status=reply.status,
            reason=" ".join(str(reason).split())[-_REASON_LENGTH:],
            version=asked.get("weight_version"),
        )
        if route == RESUME and self.role == "decode":
            await self._hold(request)
        return reply

    async def _bridged(self, request: Request) -> Reply:
        """Answer a trainer's call, with whatever stock SGLang needs before or in place of it."""
        route = request.scope["path"]
        # A file, since the calls of one update may reach different tokenizer workers.
        opened = self.folder / "open-{}-{}".format(*request.scope["server"])
        if route == RESUME and opened.exists():
            opened.unlink()
            if (ended := await request.ask("POST", _END)).status != 200:
                return ended
        reply = await request.answer()
        if route == BROADCAST and reply.status == 400 and _BEGIN[1:].encode() in reply.body:
            if (begun := await request.ask("POST", _BEGIN)).status != 200:
                return begun
            self._note(request, "bridged", gap=_BEGIN)
            opened.touch()
            return await request.answer()
        if route == _VERSION and reply.status == 404:
            self._note(request, "bridged", gap=_VERSION)
            return await request.ask("GET", "/model_info")
        return reply

    async def _hold(self, request: Request) -> None:
        """Keep back the reply that ends an update, for as long as splitrig asks for that."""
        with contextlib.suppress(FileNotFoundError):
            version = (hold := self.folder / HOLD).read_text()
            if (
                fields_of((await request.ask("GET", "/model_info")).body)["weight_version"]
                == version
            ):
                self._note(request, "held")
                while hold.exists():
                    await asyncio.sleep(_LOOK_SECONDS)

    async def _generate(self, request: Request, asked: dict[str, Any]) -> Reply:
        """Answer a request for one sample, and note which version of the weights served it."""
        room, prompt = asked.get("bootstrap_room"), asked.get("input_ids")
        if not (isinstance(room, int) and isinstance(prompt, list)):
            return await request.answer()
        if joins := self.bridges and self.experts and not asked.get("return_routed_experts"):
            request.body = json.dumps({**asked, "return_routed_experts": True}).encode()
        reply = await request.answer()
        meta = (said := fields_of(reply.body)).get("meta_info") or {}
        if joins and await self._join_experts(room, meta):
            self._note(request, "bridged", gap="routed_experts")
            reply.body = json.dumps(said).encode()
        if meta:
            entries = meta.get("output_token_logprobs") or ()
            self._note(
                request,
                self.role,
                room=room,
                version=meta.get("weight_version"),
                prompt=digest(prompt),
                prompt_tokens=len(prompt),
                budget=(asked.get("sampling_params") or {}).get("max_new_tokens"),
                output=[entry[1] for entry in entries],
                logprobs=[entry[0] for entry in entries],
            )
        return reply

    async def _join_experts(self, room: int, meta: dict[str, Any]) -> bool:
        """Hand prefill's experts over in a file, or put them first in decode's ``meta``.

        Return whether ``meta`` has changed.
        """
        file, own = self.folder / f"experts-{room}", meta.get("routed_experts") or ""
        if self.role == "prefill":
            self.folder.mkdir(parents=True, exist_ok=True)
            file.with_suffix(".tmp").write_text(own)
            file.with_suffix(".tmp").replace(file)
            return False
        deadline = time.monotonic() + _EXPERTS_SECONDS
        while own and not file.exists() and time.monotonic() < deadline:
            await asyncio.sleep(_LOOK_SECONDS)
        if not (own and file.exists()):
            return False
        first, whole = base64.b64decode(file.read_text()), base64.b64decode(own)
        file.unlink()
        meta["routed_experts"] = base64.b64encode(first + whole[len(first) :]).decode()
        return True

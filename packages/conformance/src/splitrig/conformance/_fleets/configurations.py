"""Describes a fleet that scenarios run on, with limits so low that boundaries are met at once."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from splitrig.conformance._plugin import census, faults
from splitrig.pdserver import FleetSpec

ATTACHED = "attached"  # names the configuration of a fleet that runs already
ASKED = "asked"  # the one that has as many engines and ranks as the flags or the profile say
ONE_AND_ONE: dict[str, Any] = {"prefill": 1, "decode": 1, "prefill_tp": 1, "decode_tp": 1}
DENSE = "tiny:llama"
LARGEST_CHUNK = 512  # tokens; a prompt of several larger ones would take the reference long
STAGING = "SGLANG_DISAGG_STAGING_BUFFER"
RUNNING = 6  # requests at once
ROUTER_ARGS = ("--disable-retries", "--disable-circuit-breaker")  # either would hide errors

_CHUNKS_IN_A_POOL, _SMALLEST_POOL = 4, 448


@dataclass(frozen=True)
class Configuration:
    """One fleet that scenarios run on: its caches, limits and ranks, and which scenarios."""

    name: str
    scenarios: Sequence[str] | None = None  # None: all of them
    but: Sequence[str] = ()
    prefill_cache: bool = True
    decode_cache: bool = False
    page: int = 16
    chunk: int = 64
    prefill_pool: int = 2048  # tokens
    decode_pool: int = 640
    fields: Mapping[str, Any] = field(default_factory=dict)  # of its FleetSpec
    other_backend: bool = False  # than the run's own
    model: str = ""  # what it serves, if that is not the run's own model
    fits: str = ""  # the trait with which a model that the user names takes the place of that one
    dp_attention: Sequence[str] = ()  # the roles whose two ranks each attend for their own requests
    draft: bool = False  # it decodes speculatively
    draft_model: str = ""  # a tiny one, if the model has no MTP layer to draft with
    adapters: Mapping[str, int] = field(default_factory=dict)  # the rank of each, by its name
    choosy: bool = False  # it has a feature that a user's model or flags may not suit
    refusal: str = ""  # its sides, or its model, may not fit; it then refuses with these words
    storage: bool = False  # its engines keep KV in files
    encoder: bool = False  # a server of its own turns images into embeddings
    users: Mapping[str, Any] = field(default_factory=dict)  # arguments from the user's own table
    usual_on: Sequence[str] = ("cpu", "cuda")  # elsewhere it takes --thorough
    # These are what the running engines report.
    overlap: bool = False
    state: bool = False  # prefill sends a recurrent state or a window, beside the KV
    late_allocation: bool = False  # decode takes pages only once prefill is done
    prefill_replicas: int = 1  # the schedulers of an engine that each have their own requests
    decode_replicas: int = 1
    rank_by_room: bool = True  # or decode asks prefill which of its ranks has a room
    one_writer: bool = True  # each rank of decode is written to by one rank of prefill

    def runs(self, scenario: str) -> bool:
        """Tell whether this configuration plays a scenario, if its fleet has what that needs."""
        return scenario not in self.but and (self.scenarios is None or scenario in self.scenarios)

    def overridden_in(self, spec: FleetSpec) -> str:
        """Say which of the user's flags keeps this fleet from having its shape, if one does."""
        for role, ranks in (("prefill", spec.prefill_tp), ("decode", spec.decode_tp)):
            if (needed := self.fields.get(f"{role}_tp", ranks)) != ranks:
                return f"it needs {needed} ranks of {role}, and your --tp-size overrides that"
        if self.page == 1 and spec.engine_flag("decode", "--page-size") != "1":
            return "it needs pages of one token, and your --page-size overrides that"
        return ""

    @property
    def tiny_models(self) -> list[str]:
        """The tiny models that it needs, beside the run's model."""
        return [name for name in (self.model, self.draft_model) if name.startswith("tiny:")]

    def _suited_to(self, base: FleetSpec) -> "Configuration":
        """Return a copy with the user's page and chunk size, and pools that have room for them."""
        base = dataclasses.replace(base, share_gpus=False)  # whose own limits are not the user's
        page = _number(base, "decode", "--page-size") or _number(base, "prefill", "--page-size")
        page = page or self.page
        chunk = _number(base, "prefill", "--chunked-prefill-size")
        chunk = chunk if 0 < chunk <= LARGEST_CHUNK else max(self.chunk, 2 * page)
        scale = math.ceil(_CHUNKS_IN_A_POOL * chunk / _SMALLEST_POOL)
        return dataclasses.replace(
            self,
            page=page,
            chunk=chunk,
            prefill_pool=scale * self.prefill_pool,
            decode_pool=scale * self.decode_pool,
            decode_cache=self.decode_cache
            and base.engine_flag("decode", "--disable-radix-cache") is None,
        )

    def spec(self, base: FleetSpec, model: Path, more: Sequence[str] = ()) -> FleetSpec:
        """Return the fleet to start, with ``more`` arguments for both roles.

        The user's own arguments come last, and so win.
        """
        own = {key: [*args, *getattr(base, key)] for key, args in self.users.items()}
        base = dataclasses.replace(base, **own)  # type: ignore[arg-type]
        return self._suited_to(base).exact_spec(base, model, more)

    def exact_spec(self, base: FleetSpec, model: Path, more: Sequence[str] = ()) -> FleetSpec:
        """Return the user's spec, with this configuration's model, shape and flags."""
        both = [
            *("--page-size", str(self.page), "--chunked-prefill-size", str(self.chunk)),
            *("--max-running-requests", str(RUNNING), "--constrained-json-disable-any-whitespace"),
            "--return-output-ids",  # the Rust router drops a chat's own request for them
            *more,
        ]
        if base.device == "cuda":
            both += ["--dtype", "bfloat16"]
        prefill = [*both, "--max-total-tokens", str(self.prefill_pool)]
        if not self.prefill_cache:
            prefill.append("--disable-radix-cache")
        decode = [
            *both,
            "--max-total-tokens",
            str(self.decode_pool),
            "--num-reserved-decode-tokens",
            "4",
        ]
        if self.decode_cache:
            decode.append("--disaggregation-decode-enable-radix-cache")
        fields = {**({} if self.name == ASKED else ONE_AND_ONE), **self.fields, "model": model}
        for key, own in (("prefill_args", prefill), ("decode_args", decode)):
            fields[key] = [*own, *fields.get(key, ()), *getattr(base, key)]
        for key in fields.keys() & {"prefill_env", "decode_env"}:
            fields[key] = {**fields[key], **getattr(base, key)}
        return dataclasses.replace(base, **fields)


def _number(spec: FleetSpec, role: Literal["prefill", "decode"], flag: str) -> int:
    """Return a role's value of a flag, or 0 if that is no positive number."""
    value = spec.engine_flag(role, flag) or ""
    return int(value) if value.isdecimal() else 0


def engine_env(device: str) -> dict[str, str]:
    """Return the engines' variables. All configurations share them, and so one import."""
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    on_cpu = {
        "SGLANG_CPU_OMP_THREADS_BIND": "|".join([cores] * 8),  # or no second rank starts
    }
    return {
        **(on_cpu if device == "cpu" else {}),
        census.VARIABLE: "1",
        "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": "1",
        faults.VARIABLE: "1",
        # Seconds, which must stay below those after which a still fleet counts as hung.
        "SGLANG_REQUEST_STATE_WAIT_TIMEOUT": "1",
        "SGLANG_FAILED_SESSION_PROBE_INTERVAL_S": "0.1",
        # No real wait is so long. Where a timeout is due, our plugin moves the clock on.
        "SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT": "3000",
    }

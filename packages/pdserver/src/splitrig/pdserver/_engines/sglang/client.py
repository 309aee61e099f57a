"""The routes of SGLang's engines and routers, as the methods of a client."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from secrets import randbits
from typing import Any
from urllib.parse import urlsplit

from splitrig.envhelpers import Secrets
from splitrig.pdserver._engines.sglang.routers import Worker, models_in, workers_in
from splitrig.pdserver._errors import RequestError
from splitrig.pdserver._http import REQUEST_SECONDS, HttpClient

PROBE_SECONDS = 10.0  # for a question that a server answers without its scheduler's help
HEALTH, HEALTH_GENERATE, WORKERS = "/health", "/health_generate", "/workers"

_GENERATE, _COMPLETIONS, _CHAT = "/generate", "/v1/completions", "/v1/chat/completions"
_UPDATE_WEIGHTS = "/update_weights_from_disk"


@dataclass(frozen=True)
class Generation:
    """A prompt and the tokens that a server generated for it."""

    text: str
    input_ids: tuple[int, ...]
    output_ids: tuple[int, ...]
    logprobs: tuple[float, ...]  # one for each output token
    temperature: float
    weight_version: str | None
    # What was asked for, which the oracle holds the reply to. None if that is not known.
    max_new_tokens: int | None = None
    prompt: str | None = None  # only if it was given as text


class Client(HttpClient):
    """Calls the routes of one SGLang engine or router. A failed call is a ``RequestError``.

    ``get``, ``post`` and ``events`` reach any other route. Where the server refuses ``token``,
    ``admin_token`` is tried. ``model`` is added to each request for a generation that names no
    model, for a router that routes by it. No error quotes ``secrets``.
    """

    def __init__(
        self,
        url: str,
        *,
        token: str | None = None,
        admin_token: str | None = None,
        model: str | None = None,
        secrets: Secrets | None = None,
    ) -> None:
        super().__init__(url, token=token, admin_token=admin_token, secrets=secrets)
        self.model = model

    def _body_for(self, path: str, body: object) -> object:
        """Add the model's name to a request for a generation that has none."""
        if self.model and path in (_GENERATE, _COMPLETIONS, _CHAT) and isinstance(body, dict):
            return {"model": self.model, **body}
        return body

    def generate(
        self,
        prompt: str | Sequence[int],
        *,
        max_new_tokens: int = 16,
        temperature: float = 0.0,
        timeout: float = REQUEST_SECONDS,
        extra: Mapping[str, object] | None = None,
    ) -> Generation:
        """Generate exactly ``max_new_tokens`` tokens, with logprobs. ``extra`` joins the body."""
        body: dict[str, object] = {
            "sampling_params": {
                "max_new_tokens": max_new_tokens,
                "temperature": temperature,
                "ignore_eos": True,
            },
            "return_logprob": True,
        }
        if isinstance(prompt, str):
            body |= {"text": prompt, "logprob_start_len": 0}  # the reply then has its token ids
        else:
            body["input_ids"] = list(prompt)
        reply = self.send({**body, **(extra or {})}, timeout=timeout)
        try:
            meta = reply["meta_info"]
            if meta["finish_reason"]["type"] == "abort":
                why = self.quote(meta["finish_reason"])
                raise RequestError(f"{self.url} aborted a request: {why}")
            output = meta["output_token_logprobs"]
            text = prompt if isinstance(prompt, str) else None
            if isinstance(prompt, str):
                prompt = [entry[1] for entry in meta["input_token_logprobs"]]
            return Generation(
                text=reply["text"],
                input_ids=tuple(prompt),
                output_ids=tuple(entry[1] for entry in output),
                logprobs=tuple(float(entry[0]) for entry in output),
                temperature=temperature,
                weight_version=meta.get("weight_version"),
                max_new_tokens=max_new_tokens,
                prompt=text,
            )
        except (LookupError, TypeError, ValueError, OverflowError):
            raise RequestError(f"{self.url} gave no generation: {self.quote(reply)}") from None

    def send(self, body: Mapping[str, object], *, timeout: float = REQUEST_SECONDS) -> Any:
        """Post a request for a generation in SGLang's native form, and return the reply's JSON."""
        return self.post(_GENERATE, dict(body), timeout=timeout)

    def stream(
        self, body: Mapping[str, object], *, timeout: float = REQUEST_SECONDS
    ) -> Iterator[Any]:
        """Post a request as ``send`` does but streamed, and yield each event as it arrives."""
        return self.events(_GENERATE, {**body, "stream": True}, timeout=timeout)

    def complete(self, body: Mapping[str, object], *, timeout: float = REQUEST_SECONDS) -> Any:
        """Post a request for a completion in OpenAI's form, and return the reply's JSON."""
        return self.post(_COMPLETIONS, dict(body), timeout=timeout)

    def healthy(self) -> bool:
        """Return True if the server passes its health check, or else raise ``RequestError``."""
        self.get(HEALTH, timeout=PROBE_SECONDS)
        return True

    def curl_command(self) -> str:
        """Return a shell command with which a person can ask this server for a few tokens."""
        body = {"text": "Hello", "sampling_params": {"max_new_tokens": 8, "temperature": 0}}
        words = ["curl", "--noproxy", "*", self.url + _GENERATE, "--json", json.dumps(body)]
        return shlex.join(words)

    def server_info(self, *, timeout: float = REQUEST_SECONDS) -> Any:
        """Return the settings that the engine runs with, under SGLang's own names."""
        return self.get("/server_info", timeout=timeout)

    def model_info(self, *, timeout: float = REQUEST_SECONDS) -> Any:
        """Return what the engine says of its model, such as its path and ``weight_version``."""
        return self.get("/model_info", timeout=timeout)

    def models(self, *, timeout: float = REQUEST_SECONDS) -> list[str] | None:
        """Return the names of the models on offer, or None if the reply is no JSON object."""
        reply = self.get("/v1/models", timeout=timeout)
        return models_in(reply) if isinstance(reply, dict) else None

    def abort(self, rid: str | None, *, timeout: float = REQUEST_SECONDS) -> None:
        """Abort the request with this id on the engine."""
        self.post("/abort_request", {"rid": rid}, timeout=timeout)

    def flush_cache(self, *, timeout: float = REQUEST_SECONDS) -> None:
        """Empty the engine's prefix cache. An engine that is busy refuses, with status 400."""
        self.post("/flush_cache", timeout=timeout)

    def pause(self, mode: str = "abort", *, timeout: float = REQUEST_SECONDS) -> None:
        """Pause generation. ``mode`` is SGLang's: ``abort``, ``retract`` or ``in_place``."""
        self.post("/pause_generation", {"mode": mode}, timeout=timeout)

    def resume(self, *, empty_cache: bool = True, timeout: float = REQUEST_SECONDS) -> None:
        """Continue after ``pause``. By default the engine first empties torch's memory cache."""
        body = {} if empty_cache else {"torch_empty_cache": False}
        self.post("/continue_generation", body, timeout=timeout)

    def switch_role(self, role: str, *, timeout: float = REQUEST_SECONDS) -> None:
        """Have an idle engine that runs with ``--enable-pd-role-switch`` take this role."""
        body = {"new_role": role, "decode_cuda_graph_memory_gb": 0}
        self.post("/pd_role_switch", body, timeout=timeout)

    def update_weights(
        self,
        checkpoint: str | Path,
        *,
        version: str | None = None,
        flush_cache: bool = True,
        abort_requests: bool = False,
        timeout: float = REQUEST_SECONDS,
    ) -> None:
        """Have the engine load a checkpoint from disk, and report ``version`` from then on."""
        body: dict[str, object] = {"model_path": str(checkpoint), "flush_cache": flush_cache}
        if version is not None:
            body["weight_version"] = version
        if abort_requests:
            body["abort_all_requests"] = True
        self.post(_UPDATE_WEIGHTS, body, timeout=timeout)

    def pull_weights(
        self, source: Path, local: Path, version: int, *, timeout: float = REQUEST_SECONDS
    ) -> None:
        """Have the engine bring its checkpoint in ``local`` to a version published in ``source``.

        The route is slime's, and splitrig's plugin adds it to stock SGLang.
        """
        places = {"local_checkpoint_dir": str(local), "source_dir": str(source)}
        self.post("/pull_weights", {**places, "target_version": version}, timeout=timeout)

    def weight_checksums(self, *, timeout: float = REQUEST_SECONDS) -> dict[str, str]:
        """Return a checksum of each tensor that the engine holds, keyed as ``RANK/TENSOR``."""
        reply = self.post("/weights_checker", {"action": "checksum"}, timeout=timeout)
        return {
            f"{rank}/{tensor}": value
            for rank, held in enumerate(reply["ranks"])
            for tensor, value in held["checksums"].items()
        }

    def lacks_admin_key(self) -> bool:
        """Tell whether the engine refuses us pauses and updates for want of an admin key."""
        try:  # the wrong method does nothing, and SGLang 1.0 checks the key before the method
            self.get(_UPDATE_WEIGHTS)
        except RequestError as error:
            return error.status == 403
        return False

    def _open_requests(self) -> int:
        """Count the engine's requests that are running, queued or in transfer."""
        total = 0
        for load in self.get("/v1/loads", timeout=PROBE_SECONDS)["loads"]:
            for name, count in {**load, **(load.get("disaggregation") or {})}.items():
                if name.endswith("_reqs") and not name.startswith("total"):
                    total += count or 0
        return total

    def _workers(self, *, timeout: float = PROBE_SECONDS) -> dict[str, list[Worker]]:
        """Return the router's workers by their engine's URL. ``NoWorkerList`` if it lists none."""
        reply = self.get(WORKERS, timeout=timeout)
        if (workers := workers_in(reply)) is None:
            raise NoWorkerList(f"{self.url} gave no list of workers: {self.quote(reply)}")
        return workers

    def _add_worker(self, url: str, role: str, bootstrap_port: int | None) -> None:
        """Tell the router of an engine."""
        worker: dict[str, object] = {"url": url, "worker_type": role}
        if bootstrap_port:
            worker["bootstrap_port"] = bootstrap_port
        self.post(WORKERS, worker)

    def _remove_worker(self, url: str) -> None:
        """Take every rank of an engine off the router's list."""
        for worker in self._workers().get(url, ()):
            self.request("DELETE", f"{WORKERS}/{worker.id}")

    def _passes_a_token(self) -> bool:
        """Tell whether a short request that needs no tokenizer ends without being aborted."""
        sampling = {"max_new_tokens": 2, "temperature": 1}
        reply = self.send({"input_ids": [7, 5, 3], "sampling_params": sampling})
        return bool(reply["meta_info"]["finish_reason"]["type"] != "abort")


class NoWorkerList(RequestError):
    """A server answered the question for its workers with something that is no list of them."""


def transfer_fields(prefill_url: str, bootstrap_port: int | None) -> dict[str, object]:
    """Return the fields that a router adds to a request, so that decode finds prefill's KV."""
    return {
        "bootstrap_host": urlsplit(prefill_url).hostname,
        "bootstrap_port": bootstrap_port,
        "bootstrap_room": randbits(63),
    }

"""HTTP calls to a router or an engine."""

import contextlib
import functools
import socket
import ssl
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import httpx

from splitrig.pdserver._fleet.work import when_given_up

REQUEST_SECONDS = 120.0


class RequestError(RuntimeError):
    """A server refused a request, broke off, or did not answer in time."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Generation:
    text: str
    input_ids: tuple[int, ...]
    output_ids: tuple[int, ...]
    logprobs: tuple[float, ...]  # one an output token
    temperature: float
    weight_version: str | None


@functools.cache
def _certificates(wanted: bool) -> ssl.SSLContext:
    # Our own fleets speak plain HTTP, and loading the system's certificates costs 20 ms.
    return ssl.create_default_context() if wanted else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):  # it has closed already
        connection.shutdown(socket.SHUT_RDWR)


class Client:
    """Talks to one server, never through a proxy. It holds no connection, so needs no closing."""

    def __init__(self, url: str, *, token: str | None = None) -> None:
        self.url, self._token = url.rstrip("/"), token

    @property
    def headers(self) -> dict[str, str]:
        """What each of its requests carries, for those that are sent in another way."""
        return {"Authorization": f"Bearer {self._token}"} if self._token else {}

    @contextlib.contextmanager
    def _reply(
        self, method: str, path: str, body: object, timeout: float
    ) -> Iterator[httpx.Response]:
        call = f"{method} {self.url}{path}"

        def trace(event: str, info: Mapping[str, Any]) -> None:
            if event in ("connection.connect_tcp.complete", "connection.start_tls.complete"):
                connection = info["return_value"].get_extra_info("socket")
                exits.enter_context(when_given_up(lambda: _hang_up(connection)))

        trusted = _certificates(self.url.startswith("https:"))
        http = httpx.Client(trust_env=False, verify=trusted, timeout=timeout, headers=self.headers)
        asked = http.stream(method, self.url + path, json=body, extensions={"trace": trace})
        try:
            with http, contextlib.ExitStack() as exits, asked as reply:
                if not reply.is_success:
                    reply.read()
                    said, status = reply.text.strip()[-500:], reply.status_code
                    raise RequestError(f"{call} gave {status} {said}", status)
                yield reply
        except httpx.TimeoutException as error:
            raise RequestError(f"{call} got no answer in {timeout:g} s") from error
        except httpx.HTTPError as error:
            raise RequestError(f"{call} failed: {error or type(error).__name__}") from error

    def request(
        self, method: str, path: str, body: object = None, *, timeout: float = REQUEST_SECONDS
    ) -> Any:
        """The reply's JSON, or its text if it is not JSON. Any status but 2xx is an error."""
        with self._reply(method, path, body, timeout) as reply:
            reply.read()
        try:
            return reply.json()
        except ValueError:
            return reply.text

    def get(self, path: str, *, timeout: float = REQUEST_SECONDS) -> Any:
        return self.request("GET", path, timeout=timeout)

    def post(self, path: str, body: object = None, *, timeout: float = REQUEST_SECONDS) -> Any:
        return self.request("POST", path, {} if body is None else body, timeout=timeout)

    def lines(self, path: str, body: object, *, timeout: float = REQUEST_SECONDS) -> Iterator[str]:
        """The lines of the reply to a POST, each as it arrives."""
        with self._reply("POST", path, body, timeout) as reply:
            yield from reply.iter_lines()

    def generate(
        self,
        prompt: str | Sequence[int],
        *,
        max_new_tokens: int = 16,
        temperature: float = 0.0,
        timeout: float = REQUEST_SECONDS,
        extra: Mapping[str, object] | None = None,
    ) -> Generation:
        """Exactly ``max_new_tokens`` tokens, with logprobs. ``extra`` joins the request's body."""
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
        reply = self.post("/generate", {**body, **(extra or {})}, timeout=timeout)
        try:
            meta = reply["meta_info"]
            if meta["finish_reason"]["type"] == "abort":
                raise RequestError(f"{self.url} aborted a request: {meta['finish_reason']}")
            output = meta["output_token_logprobs"]
            if isinstance(prompt, str):
                prompt = [entry[1] for entry in meta["input_token_logprobs"]]
            return Generation(
                text=reply["text"],
                input_ids=tuple(prompt),
                output_ids=tuple(entry[1] for entry in output),
                logprobs=tuple(float(entry[0]) for entry in output),
                temperature=temperature,
                weight_version=meta.get("weight_version"),
            )
        except (KeyError, IndexError, TypeError) as error:
            raise RequestError(f"{self.url} gave no generation: {str(reply)[:300]}") from error

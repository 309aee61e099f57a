"""Makes the trainer's HTTP calls to the fleet, as slime makes them. No engine is left paused."""

import contextlib
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from splitrig.flows._training.grpo.policy import TEMPERATURE, Response
from splitrig.flows._training.schedule import Sync
from splitrig.pdserver import Client, FleetError, RequestError
from splitrig.pdserver.seams import Watch

if TYPE_CHECKING:
    from splitrig.flows._training.grpo.broadcast import Broadcaster

RETRY_PAUSE = 1.0
ADMIN_KEY = "SGLANG_ADMIN_API_KEY"  # engines inherit it too, and need no key if it is unset
CONTROL_TIMEOUT = 60.0  # for calls that move no weights
_BUSY = (400, 500, 503)
_SAMPLING = {
    "temperature": TEMPERATURE,
    "top_p": 1.0,
    "top_k": -1,
    "stop": None,
    "stop_token_ids": None,
    "skip_special_tokens": False,
    "no_stop_trim": True,
    "spaces_between_special_tokens": False,
}


@dataclass(frozen=True)
class RemoteFleet:
    """A fleet as the trainer sees it: the URLs of its router and engines, and two directories."""

    router: str
    engines: list[str]
    delta_dir: Path
    local_dir: Path
    timeout: float
    sync: Sync = "delta"
    broadcaster: "Broadcaster | None" = None

    def sample(self, prompts: list[list[int]], max_new_tokens: int) -> list[Response]:
        """Return one sampled response for each prompt. All are requested at once."""
        calls = [partial(self._generate, prompt, max_new_tokens) for prompt in prompts]
        return Watch().gather(calls, 2 * self.timeout, "a rollout")

    def pull(self, version: int) -> None:
        """Have each engine bring its local checkpoint to ``version``, while it still serves."""
        places = {"local_checkpoint_dir": str(self.local_dir), "source_dir": str(self.delta_dir)}
        self._move("/pull_weights", {**places, "target_version": version})

    def prepare(self) -> None:
        """Make the engines ready for updates: copy the base checkpoint, or form a new group."""
        if self.sync == "delta":
            self.pull(0)
        if not (broadcaster := self.broadcaster):
            return
        infos = self._control("/server_info", None)
        ranks = [info["tp_size"] for info in infos]
        group = broadcaster.listen(sum(ranks))
        with contextlib.suppress(RequestError):  # only an engine that was in the last group has one
            self._control("/destroy_weights_update_group", {"group_name": group["group_name"]})
        joins: list[Callable[[], object]] = [
            partial(
                _call,
                url,
                "/init_weights_update_group",
                group | {"rank_offset": 1 + sum(ranks[:n])},
                self.timeout,
            )
            for n, url in enumerate(self.engines)
        ]
        Watch().gather([*joins, broadcaster.join], self.timeout, "the engines to join the group")

    def behind(self, version: int) -> list[str]:
        """Return the engines that do not report this version, as after a restart."""
        said = zip(self.engines, self._control("/model_info", None), strict=True)
        return [url for url, info in said if info.get("weight_version") != str(version)]

    def update(self, version: int, checkpoint: Path) -> None:
        """Load a version of the weights into every engine: pause, flush, load and resume.

        Each call ends on every engine before the next begins, so no pause lands after its resume.
        """
        if self.sync == "delta":
            self.pull(version)
        with _signals_deferred():
            try:
                self._control("/pause_generation", {})
                self._control("/flush_cache", None, attempts=60)
                if self.broadcaster:
                    self._broadcast(self.broadcaster, version, checkpoint)
                else:
                    folder = self.local_dir if self.sync == "delta" else checkpoint
                    load = {"model_path": str(folder), "weight_version": str(version)}
                    self._move("/update_weights_from_disk", load)
            finally:
                try:  # with the long timeout, as --fault restart keeps this reply back
                    self._each("/continue_generation", {}, self.timeout, 3, _BUSY)
                except RequestError as error:
                    raise FleetError(f"an engine may still be paused: {error}") from error

    def _broadcast(self, broadcaster: "Broadcaster", version: int, checkpoint: Path) -> None:
        """Send every engine a checkpoint's tensors. A refusal ends the wait for the broadcast."""
        self._session("/begin_weight_update")
        for fields, bucket in broadcaster.buckets(checkpoint):
            body = {**fields, "weight_version": str(version), "flush_cache": False}
            route = "/update_weights_from_distributed"
            calls = [partial(_call, url, route, body, self.timeout) for url in self.engines]
            Watch().gather([*calls, partial(broadcaster.send, bucket)], self.timeout, "a broadcast")
        self._session("/end_weight_update")

    def _session(self, path: str) -> None:
        """Open or close an update, in a release of SGLang that has routes for that."""
        try:
            self._move(path, {})
        except RequestError as error:
            if error.status != 404:
                raise

    def _generate(self, prompt: list[int], max_new_tokens: int) -> Response:
        """Sample one response through the router, with its tokens and logprobs."""
        sampling = {**_SAMPLING, "max_new_tokens": max_new_tokens}
        body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
        reply = _call(self.router, "/generate", body, self.timeout, 5, (429, 502, 503))
        with contextlib.suppress(ValueError, LookupError, TypeError):
            meta = reply["meta_info"]
            if meta["finish_reason"]["type"] == "abort":
                raise FleetError(
                    f"POST {self.router}/generate was aborted: {meta['finish_reason']}"
                )
            output = meta["output_token_logprobs"]
            ids, logprobs = [int(item[1]) for item in output], [float(item[0]) for item in output]
            if ids and all(map(math.isfinite, logprobs)):
                return Response(str(reply["text"]), ids, logprobs, meta.get("weight_version"))
        raise FleetError(
            f"POST {self.router}/generate gave no tokens with logprobs: {reply!s:.500}"
        )

    def _control(self, path: str, body: object, attempts: int = 1) -> list[Any]:
        """Send every engine a quick call that moves no weights, such as a pause."""
        return self._each(path, body, min(self.timeout, CONTROL_TIMEOUT), attempts, _BUSY)

    def _move(self, path: str, body: object) -> None:
        """Send every engine a call that moves weights, and raise unless each reports success."""
        for url, reply in zip(self.engines, self._each(path, body, self.timeout), strict=True):
            if not isinstance(reply, dict) or reply.get("success") is not True:
                raise FleetError(f"POST {url}{path} reported no success: {reply!s:.2000}")

    def _each(self, *call: Any) -> list[Any]:
        """Make one call on every engine at once, and return the replies once all have ended."""
        with ThreadPoolExecutor(len(self.engines)) as pool:
            replies = [pool.submit(_call, url, *call) for url in self.engines]
        return [reply.result() for reply in replies]


def _call(
    url: str, path: str, body: object, timeout: float, attempts: int = 1, busy: Container[int] = ()
) -> Any:
    """POST ``body`` to a server, or GET if it is None, and return the reply.

    It is tried up to ``attempts`` times while the server is unreachable or answers with a status in
    ``busy``. No attempt begins after ``timeout``.
    """
    deadline, method = time.monotonic() + timeout, "GET" if body is None else "POST"
    client = Client(url, token=None if path == "/generate" else os.environ.get(ADMIN_KEY))
    while True:
        try:
            return client.request(method, path, body, timeout=timeout)
        except RequestError as error:
            attempts -= 1
            if (
                not attempts
                or time.monotonic() > deadline
                or (error.status and error.status not in busy)
            ):
                raise
            Watch().pause(RETRY_PAUSE)  # which raises if this call has been given up
            print(f"trainer: {error}; trying again", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _signals_deferred() -> Iterator[None]:
    """Hold back SIGTERM, SIGINT and SIGHUP until the block ends, and deliver them then."""
    received: list[int] = []
    numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
    before = {n: signal.signal(n, lambda number, _: received.append(number)) for n in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        for arrived in received:
            signal.raise_signal(arrived)

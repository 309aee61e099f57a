"""Move the engines to a new version by slime's five calls, and never leave one paused."""

import asyncio
import signal
import sys
from collections.abc import Coroutine
from dataclasses import dataclass
from pathlib import Path

import httpx

from splitrig.flows._trainers.grpo.calls import FleetError, call, new_client, together

FLUSH_ATTEMPTS = 60
RESUME_ATTEMPTS = 3
CONTROL_TIMEOUT = 60.0  # for calls that move no weights

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


@dataclass(frozen=True)
class Engines:
    urls: list[str]
    delta_dir: Path
    local_dir: Path
    timeout: float

    async def pull(self, version: int) -> None:
        """Have each engine bring its local checkpoint to ``version``, while it still serves."""
        body = {
            "local_checkpoint_dir": str(self.local_dir),
            "source_dir": str(self.delta_dir),
            "target_version": version,
        }
        async with new_client() as client:
            await together(self._move(client, f"{url}/pull_weights", body) for url in self.urls)

    async def update(self, version: int) -> None:
        """Each call finishes on every engine before the next begins."""
        await self.pull(version)
        load = {"model_path": str(self.local_dir), "weight_version": str(version)}
        async with new_client() as client:
            pauses = {
                url: asyncio.create_task(self._control(client, f"{url}/pause_generation", {}))
                for url in self.urls
            }
            try:
                await together(map(asyncio.shield, pauses.values()))
                await together(
                    self._control(client, f"{url}/flush_cache", None, FLUSH_ATTEMPTS)
                    for url in self.urls
                )
                await together(
                    self._move(client, f"{url}/update_weights_from_disk", load) for url in self.urls
                )
            finally:
                resumes = asyncio.gather(*(self._resume(client, *each) for each in pauses.items()))
                try:
                    await asyncio.shield(resumes)
                except asyncio.CancelledError:
                    await resumes
                    raise
        if stuck := [url for url, ok in zip(pauses, resumes.result(), strict=True) if not ok]:
            raise FleetError(f"POST /continue_generation failed on {', '.join(stuck)}")

    async def _resume(
        self, client: httpx.AsyncClient, url: str, pause: "asyncio.Task[None]"
    ) -> bool:
        # A pause that is still on its way would otherwise land after the resume.
        await asyncio.gather(pause, return_exceptions=True)
        try:
            await self._control(client, f"{url}/continue_generation", {}, RESUME_ATTEMPTS)
        except FleetError as error:
            print(f"trainer: {url} may still be paused: {error}", file=sys.stderr, flush=True)
            return False
        return True

    async def _control(
        self, client: httpx.AsyncClient, url: str, body: object, attempts: int = 1
    ) -> None:
        timeout = min(self.timeout, CONTROL_TIMEOUT)
        await call(client, url, body, timeout, attempts, retry_on=(400, 500, 503))

    async def _move(self, client: httpx.AsyncClient, url: str, body: object) -> None:
        reply = await call(client, url, body, self.timeout)
        try:
            succeeded = reply.json()["success"] is True
        except (ValueError, LookupError, TypeError):
            succeeded = False
        if not succeeded:
            raise FleetError(f"POST {url} reported no success: {reply.text[-2000:]}")


def run_with_cleanup(work: Coroutine[None, None, None]) -> None:
    """Run ``work``. A signal to stop cancels it, and takes effect once it has cleaned up."""
    handlers = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    received: list[int] = []
    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        task = loop.create_task(work)

        def defer(number: int, frame: object) -> None:
            if not received:
                loop.call_soon_threadsafe(task.cancel)
            received.append(number)

        try:
            for number, handler in handlers.items():
                if handler != signal.SIG_IGN:
                    signal.signal(number, defer)
            loop.run_until_complete(task)
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
            if received:
                signal.raise_signal(received[0])

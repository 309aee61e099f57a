"""HTTP calls to the fleet, each with a deadline and an error that names it."""

import asyncio
import sys
from collections.abc import Awaitable, Container, Iterable
from typing import TypeVar

import httpx

T = TypeVar("T")

RETRY_PAUSE = 1.0


class FleetError(Exception):
    """The router or an engine failed, refused or did not answer."""


def new_client() -> httpx.AsyncClient:
    """A client that ignores proxy variables, and never reuses a connection that went idle."""
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx.AsyncClient(trust_env=False, timeout=None, limits=limits)


async def call(
    client: httpx.AsyncClient,
    url: str,
    body: object,
    timeout: float,
    attempts: int = 1,
    retry_on: Container[int] = (),
) -> httpx.Response:
    """POST ``body``, or GET if it is None. ``timeout`` covers all attempts together."""
    method = "GET" if body is None else "POST"
    try:
        async with asyncio.timeout(timeout):
            for attempt in range(1, attempts + 1):
                try:
                    reply = await client.request(method, url, json=body)
                except httpx.RequestError as error:
                    problem = f"{method} {url} failed: {str(error) or type(error).__name__}"
                else:
                    if reply.status_code == httpx.codes.OK:
                        return reply
                    problem = f"{method} {url} answered {reply.status_code}: {reply.text[-2000:]}"
                    if reply.status_code not in retry_on:
                        break
                if attempt < attempts:
                    print(f"trainer: {problem}; trying again", file=sys.stderr, flush=True)
                    await asyncio.sleep(RETRY_PAUSE)
    except TimeoutError:
        problem = f"{method} {url} did not succeed within {timeout:g} s"
    raise FleetError(problem)


async def together(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Run the calls at once. The first failure cancels the rest, and is raised."""
    tasks = [asyncio.ensure_future(each) for each in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

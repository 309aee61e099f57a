"""Submit a Ray job, print its log, and exit with its status.

It runs by path in the interpreter that has Ray, which may lack splitrig. ``ray job submit`` would
turn every failure into status 1 and a stopped job into 0, and leave the job running when ended.
"""

import argparse
import asyncio
import contextlib
import json
import logging
import re
import shlex
import signal
import sys
import time
import uuid
from pathlib import Path
from typing import Any

START_SECONDS = 300


def plain(text: str) -> str:
    """Ray colours a task's traceback whatever it is told, and so does the router."""
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


async def follow(client: Any, job: str) -> Any:
    """Print the job's log until the job ends, which the log's stream notices seconds late."""
    printed = 0

    async def stream() -> None:
        nonlocal printed
        async for text in client.tail_job_logs(job):
            printed += len(text)
            print(plain(text), end="", flush=True)

    streaming = asyncio.create_task(stream())
    while not (info := client.get_job_info(job)).status.is_terminal():
        await asyncio.sleep(0.25)
    streaming.cancel()
    print(plain(client.get_job_logs(job)[printed:]), end="", flush=True)
    return info


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", required=True)
    parser.add_argument("--runtime-env-json", type=json.loads, required=True)
    parser.add_argument("--after", type=Path, help="submit once this file exists")
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()

    from ray.job_submission import JobStatus, JobSubmissionClient

    logging.disable(logging.INFO)  # the job's last line stays the last
    deadline = time.monotonic() + START_SECONDS
    while args.after and not args.after.exists():
        if time.monotonic() > deadline:
            sys.exit(f"Ray did not start in {START_SECONDS} s")
        time.sleep(0.1)
    try:
        client = JobSubmissionClient(args.address)
    except ConnectionError as error:
        print(error, file=sys.stderr)
        return 3

    job = f"splitrig-{uuid.uuid4().hex[:12]}"
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        client.submit_job(
            entrypoint=shlex.join(args.command),
            submission_id=job,
            runtime_env=args.runtime_env_json,
        )
        info = asyncio.run(follow(client, job))
    except BaseException:
        with contextlib.suppress(OSError, RuntimeError):
            client.stop_job(job)
        raise
    if info.status == JobStatus.SUCCEEDED:
        return 0
    if status := info.driver_exit_code:
        return int(status if status > 0 else 128 - status)
    sys.exit(f"the job is {info.status}: {info.message}")


if __name__ == "__main__":
    sys.exit(main())

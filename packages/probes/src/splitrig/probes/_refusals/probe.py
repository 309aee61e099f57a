"""Runs each case in a process of its own, and gathers the result."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from splitrig.envhelpers import Lease, UnfitError, describe_exit
from splitrig.probes._refusals.cases import CASES

CASE_LIMIT = 60.0


def probe_refusals(
    lease: Lease,
    *,
    logs: Path | None = None,
    on_case: Callable[[dict[str, Any]], object] | None = None,
) -> dict[str, Any]:
    """Refuse a hand-off in every way on the lease's first GPU, and see what each leaves held.

    Returns ``{"ok", "cases", "device"}``; ``on_case`` gets each case as it ends. Each case's output
    is kept in the directory ``logs``. Raises UnfitError if CUDA cannot use that GPU.
    """
    if not lease.gpus or lease.gpus[0].vendor != "nvidia":
        found = lease.gpus[0].name if lease.gpus else "none"
        raise UnfitError(f"the refusal probe needs a real NVIDIA GPU, and the lease has {found}")
    cases: list[dict[str, Any]] = []
    device = lease.gpus[0].name
    for name in CASES:
        report = run_case(lease, name, logs or lease.scratch())
        if "unfit" in report and not cases:
            raise UnfitError(report["unfit"])
        # A GPU that stops working half-way through is a failure, not an unfit host.
        problems = [report["unfit"]] if "unfit" in report else report["problems"]
        device = report.get("device", device)
        cases.append(
            {
                "case": name,
                "async_fallback_reason": None,
                "region_held": None,
                **report.get("fields", {}),
                "problems": problems,
                "ok": not problems,
            }
        )
        if on_case:
            on_case(cases[-1])
    return {"ok": all(case["ok"] for case in cases), "cases": cases, "device": device}


def refusal_commands(logs: Path) -> dict[str, tuple[str, ...]]:
    """The command of each case, in order. Its last word is the file that it reports to."""
    python = (sys.executable, "-P", "-X", "faulthandler", "-m", "splitrig.probes._refusals.cases")
    return {name: (*python, name, str(logs / f"{name}.json")) for name in CASES}


def run_case(lease: Lease, name: str, logs: Path) -> dict[str, Any]:
    argv = refusal_commands(logs)[name]
    log, report = logs / f"{name}.log", Path(argv[-1])
    report.unlink(missing_ok=True)
    process = lease.spawn(name, argv, env=lease.environment, log=log)
    try:
        status = process.wait(CASE_LIMIT)
        ending = describe_exit(status)
    except TimeoutError:
        status, ending = None, f"was still running after {CASE_LIMIT:g} s"
    finally:
        process.stop(grace=1.0)
    if status == 0 and report.exists():
        return dict(json.loads(report.read_text()))
    output = log.read_text(errors="replace").strip()[-1500:]
    return {"problems": [f"its process {ending}" + (f":\n{output}" if output else "")]}

"""Makes a run's files again from its record, wherever the directory now lies."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from splitrig.envhelpers import InputError
from splitrig.flows._core.flow import find_flow
from splitrig.flows._core.judge import Result, judge
from splitrig.flows._record import store as _record
from splitrig.flows._record import views as _views
from splitrig.flows._record.store import Event


def rebuild(directory: Path) -> tuple[Result, list[Path]]:
    """Returns the run's result and the files written. A live run gets only a page."""
    running = _record.is_running(directory)
    events = _record.read_events(directory)
    judged = os.path.lexists(directory / _record.RESULT)
    names = [_views.REPORT]
    try:
        if judged:
            result = _read_result(directory / _record.RESULT)
        elif running:
            result = judge(events, {}) | {"verdict": "running", "checks": [], "error": None}
        else:
            result = _judge_now(events)
            _record.write_result(directory, result)
            names.append(_record.RESULT)
        if result["verdict"] != "running":
            _views.write_junit(directory, result)
            names.append(_views.JUNIT)
        _views.write_report(directory, events, result)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot write in {directory}: {error.strerror}; use a copy") from error
    except Exception as error:
        raise InputError(
            f"the record in {directory} is not as a run leaves it: {error!r}"
        ) from error
    return result, [directory / name for name in names]


def _judge_now(events: Sequence[Event]) -> Result:
    name = events[0]["flow"]
    return judge(events, {} if name == "up" else find_flow(name).checks)


def _read_result(path: Path) -> Result:
    data = _record.read_bounded(path)
    try:
        result: Result = json.loads(data)
        if result["verdict"] in ("pass", "fail", "unfit"):
            return result
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    raise InputError(f"{path} holds no verdict; move it away, and the record is judged again")

"""Brings pytest's ``--pd-*`` options to the drop-in, which must also work without pytest."""

from __future__ import annotations

import sys
import warnings
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pytest

_configs: list[pytest.Config] = []  # a run of pytest may start another


def pytest_configure(config: pytest.Config) -> None:
    _configs.append(config)
    config.add_cleanup(lambda: _configs.remove(config))


def pytest_runtest_call(item: pytest.Item) -> None:
    if (bench := getattr(getattr(item, "cls", None), "_pd_bench", None)) and bench.simulated:
        item.user_properties.append(("pd_simulated", True))


def option(name: str) -> Any:
    """The value of ``--pd-NAME``; false if it was not given."""
    return _configs[-1].getoption(f"pd_{name}", None) if _configs else None


def tell(text: str) -> None:
    """Add a line to pytest's warnings summary. No filter turns it into an error."""
    if not _configs:
        print(f"splitrig: {text}", file=sys.stderr)
        return
    warning = warnings.WarningMessage(text, UserWarning, "splitrig", 0)
    _configs[-1].hook.pytest_warning_recorded.call_historic(
        kwargs={"warning_message": warning, "when": "runtest", "nodeid": "", "location": None}
    )

"""A CUDA host-memory hand-off, a probe that shows each refusal releases it, and a leak check."""

import importlib
from typing import TYPE_CHECKING

_HOMES = {
    "Handoff": "_handoff",
    "HandoffError": "_handoff",
    "LeakError": "_leaks",
    "leak_check": "_leaks",
    "probe_refusals": "_probe",
}

if TYPE_CHECKING:
    from splitrig.probes._handoff import Handoff, HandoffError
    from splitrig.probes._leaks import LeakError, leak_check
    from splitrig.probes._probe import probe_refusals
else:
    # Lazy, because every pytest run imports this package for its fixture.
    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__():
        return sorted({*globals(), *_HOMES})


__all__ = ["Handoff", "HandoffError", "LeakError", "leak_check", "probe_refusals"]

from ._handoff.handoff import Handoff, HandoffError
from ._leaks import LeakError, leak_check
from ._refusals.probe import probe_refusals, refusal_commands
from ._refusals.protocol import Fault

__all__ = [
    "Fault",
    "Handoff",
    "HandoffError",
    "LeakError",
    "leak_check",
    "probe_refusals",
    "refusal_commands",
]

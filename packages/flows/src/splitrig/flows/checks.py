"""The oracle and the traffic of the built-in flows, for any flow."""

from splitrig.flows._assets.gsm8k import Score, clears, holds_up
from splitrig.flows._checks.exam import Gsm8k
from splitrig.flows._checks.oracle import (
    FLOAT32_WORST_GAP,
    EngineFacts,
    Probed,
    Scored,
    agreement,
    describe_engines,
    gaps,
    in_float32,
    kv_transfer,
    probe,
)
from splitrig.flows._checks.reference import Reference
from splitrig.flows._checks.traffic import (
    Baseline,
    Request,
    Scores,
    Sent,
    Traffic,
    answers_right,
    same_answers,
    steady_traffic,
)

__all__ = [
    "FLOAT32_WORST_GAP",
    "Baseline",
    "EngineFacts",
    "Gsm8k",
    "Probed",
    "Reference",
    "Request",
    "Score",
    "Scored",
    "Scores",
    "Sent",
    "Traffic",
    "agreement",
    "answers_right",
    "clears",
    "describe_engines",
    "gaps",
    "holds_up",
    "in_float32",
    "kv_transfer",
    "probe",
    "same_answers",
    "steady_traffic",
]

"""The oracle and the traffic of the built-in flows, for any flow."""

from splitrig.flows._checks.probes import (
    ROUNDED_MEAN_GAP,
    EngineFacts,
    Gaps,
    Probed,
    describe_engines,
    dtype_of,
    gaps,
    kv_transfer,
    probe,
    replies_right,
)
from splitrig.flows._checks.reference import Reference
from splitrig.flows._checks.traffic import (
    Baseline,
    Request,
    Sent,
    Traffic,
    answers_right,
    same_answers,
    steady_traffic,
)
from splitrig.flows._gsm8k.part import Gsm8k
from splitrig.flows._gsm8k.scoring import Score, clears, holds_up
from splitrig.flows._training.by_version import experts_replayed, review_samples
from splitrig.flows._training.checks import (
    Agreement,
    Moved,
    Rewards,
    agreement_of,
    learns,
    matrices_updated,
    replay,
    steps_bounded,
    task_rewards,
    trainer_agrees,
)
from splitrig.flows._training.origins import Origin, origins_of, resumed_samples
from splitrig.flows._training.restart import Restart, restart_caught_up
from splitrig.flows._training.versions import begun_versions, read_back, versions_whole
from splitrig.oracle import Exchange, Review, Version, write_tiny
from splitrig.oracle._siblings import FLOAT32_WORST_GAP

__all__ = [
    "FLOAT32_WORST_GAP",
    "ROUNDED_MEAN_GAP",
    "Agreement",
    "Baseline",
    "EngineFacts",
    "Exchange",
    "Gaps",
    "Gsm8k",
    "Moved",
    "Origin",
    "Probed",
    "Reference",
    "Request",
    "Restart",
    "Review",
    "Rewards",
    "Score",
    "Sent",
    "Traffic",
    "Version",
    "agreement_of",
    "answers_right",
    "begun_versions",
    "clears",
    "describe_engines",
    "dtype_of",
    "experts_replayed",
    "gaps",
    "holds_up",
    "kv_transfer",
    "learns",
    "matrices_updated",
    "origins_of",
    "probe",
    "read_back",
    "replay",
    "replies_right",
    "restart_caught_up",
    "resumed_samples",
    "review_samples",
    "same_answers",
    "steady_traffic",
    "steps_bounded",
    "task_rewards",
    "trainer_agrees",
    "versions_whole",
    "write_tiny",
]

"""Judges a record from before records held their findings."""

from collections.abc import Sequence

from splitrig.flows._core.flow import find_flow
from splitrig.flows._core.judge import findings
from splitrig.flows._record.events import Event, Judged, Start, of_kind


def judge_released(events: Sequence[Event]) -> list[Judged]:
    name = of_kind(events, Start)[0].flow
    return findings(events, {} if name == "up" else find_flow(name).checks)

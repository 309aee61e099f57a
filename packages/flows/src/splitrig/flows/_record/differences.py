"""How a run differs from the one that it repeats."""

from collections.abc import Sequence

from splitrig.flows._record.events import End, Event, Start, of_kind
from splitrig.flows._record.identity import identify


class Differences:
    """Takes the new run's events. Its code is known at its start, and its engines by its end."""

    def __init__(self, earlier: Sequence[Event]) -> None:
        self._facts, self._doubts = _facts(earlier), identify(earlier).doubts
        self._events: list[Event] = []
        self._said: set[str] = set()

    def __call__(self, event: Event) -> list[str]:
        self._events.append(event)
        if not isinstance(event, Start | End):
            return []
        lines = [
            f"differs: {topic} was {self._facts[topic]}, and is {now}"
            for topic, now in _facts(self._events).items()
            if self._facts.get(topic, now) != now
        ]
        if isinstance(event, End):
            doubts = dict.fromkeys([*self._doubts, *identify(self._events).doubts])
            lines += [f"may differ: {doubt}" for doubt in doubts]
            lines = lines or ["no difference was found in the code, the profile or the host"]
        new = [line for line in lines if line not in self._said]
        self._said.update(new)
        return new


def _facts(events: Sequence[Event]) -> dict[str, str]:
    return {"the host": of_kind(events, Start)[0].host} | identify(events).facts

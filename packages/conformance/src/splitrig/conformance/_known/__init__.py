"""The faults that releases of SGLang and its router are known to have."""

from collections.abc import Collection, Iterable

from splitrig.conformance._known.entry import Known
from splitrig.conformance._known.in_answers import IN_ANSWERS
from splitrig.conformance._known.in_failures import IN_FAILURES
from splitrig.conformance._requests.steps import Send, tags_of
from splitrig.conformance._verdicts.trial import RoundFault

KNOWN = (*IN_ANSWERS, *IN_FAILURES)


def known_in(release: str) -> list[Known]:
    """Return the known faults of one release of SGLang."""
    return [known for known in KNOWN if release in known.releases]


def account_for(fault: RoundFault, listed: Iterable[Known]) -> str | None:
    """Name the known fault that excuses this one. Hardly any excuses a fault of a whole round."""
    able = (known for known in listed if fault.number is not None or known.of_a_round)
    return next((known.name for known in able if known.fits(fault)), None)


def deadly_for(send: Send, listed: Iterable[Known], fleet: Collection[str] = ()) -> str | None:
    """Name the known fault by which this request would hang or kill a fleet with these tags."""
    tags = tags_of(send).union(fleet)
    deadly = (known for known in listed if known.deadly and not known.at_start)
    return next((known.name for known in deadly if tags.issuperset(known.tags)), None)

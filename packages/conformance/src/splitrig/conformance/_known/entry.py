"""What an entry in the list of known faults says, and which faults it excuses."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from splitrig.conformance._requests.draw import Draw
from splitrig.conformance._requests.steps import Step
from splitrig.conformance._verdicts.trial import RoundFault

OLDER, NEWER = ("0.5.22", "0.5.23"), ("1.0.1",)
SINCE_0_5_23 = ("0.5.23", *NEWER)  # where these models and injected faults have run
TRANSFER_FAILED = r"(Prefill|Decode) (bootstrap|handshake|transfer) failed for request"
ROOM_STAYS = (
    r" failure_records |^prefill.* (request_status|transfer_infos|req_to_decode_prefix_len"
    r"|_staging_outstanding|prefetch_requested|prefetched_rooms) "
)
WRONG_TOKENS = ("greedy", "cut_off", "top_logprobs", "named_logprobs")


@dataclass(frozen=True)
class Known:
    """A fault of SGLang's own. It excuses a fault in one request that fits all of its fields."""

    name: str
    kind: str
    tags: Collection[str]  # what the request, its fate and its fleet must have
    smallest: Callable[[Draw], list[Step]]
    says: str = ""  # a regular expression that the fault's text must hold
    releases: Collection[str] = (*OLDER, *NEWER)
    configuration: str = "both_caches"  # one in which the smallest request surely shows it, if any
    other_kinds: Collection[str] = ()  # that it may show as, in other requests
    unless: Collection[str] = ()  # tags with which a fault is not this one
    triggers: Collection[str] = ()  # unless these are met, its absence does not show it fixed
    needs: str = ""  # the feature or trait without which its smallest request cannot be sent
    on_a_gpu: bool = True  # whether its smallest request shows it there too
    of_a_round: bool = False  # it also excuses a fault that is of no one request
    at_start: bool = False  # it shows with any request, so its configuration does not even start

    @property
    def deadly(self) -> bool:
        """Whether this fault hangs or kills an engine, so that the fleet must be replaced."""
        return self.kind in ("hang", "died", "never_idle")

    def fits(self, fault: RoundFault) -> bool:
        """Tell whether a fault that was found is this known one."""
        return (
            fault.kind in (self.kind, *self.other_kinds)
            and fault.tags.isdisjoint(self.unless)
            and fault.tags.issuperset(self.tags)
            and re.search(self.says, fault.text) is not None
        )

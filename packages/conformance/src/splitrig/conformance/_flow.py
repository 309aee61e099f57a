"""``pd_conformance``: its parts and its checks."""

from splitrig.conformance._against import Against
from splitrig.conformance._attached import AttachedConformance
from splitrig.conformance._options import CHECKS, Conformance
from splitrig.conformance._verdicts.comparison import compared
from splitrig.conformance._verdicts.reach import change_reached
from splitrig.conformance._verdicts.results import configurations, scenario_check
from splitrig.flows import Run, flow
from splitrig.flows.checks import Reference

Conformance.when_attached(AttachedConformance)


@flow(fleet={}, uses=[Conformance, Against, Reference])
def pd_conformance(run: Run) -> None:
    """Split serving is right at its edges: pages, caches, stops, pressure, aborts and updates.

    Scenarios run on several small fleets, and every reply is judged by Transformers. The model is
    a tiny one that the flow makes, unless --model names another.
    """
    # Here, or every other flow would wait for it to be imported.
    from splitrig.conformance._verdicts.campaign import Campaign

    Campaign(run).play()


for _name in CHECKS:
    pd_conformance.check(scenario_check(_name), _name)
pd_conformance.check(configurations)
pd_conformance.check(change_reached)
pd_conformance.check(compared)

"""``pd_conformance``: the order of its work."""

import contextlib

from splitrig.conformance._attached import AttachedConformance
from splitrig.conformance._options import CHECKS, Conformance
from splitrig.conformance._requests.steps import Round
from splitrig.conformance._scenarios import FUZZ
from splitrig.conformance._verdicts.results import Results, configurations, scenario_check
from splitrig.flows import Run, flow
from splitrig.flows.checks import Gaps, Reference

Conformance.when_attached(AttachedConformance)


@flow(fleet={}, uses=[Conformance, Reference])
def pd_conformance(run: Run) -> None:
    """Split serving is right at its edges: pages, caches, stops, pressure, aborts and updates.

    Scenarios run on several small fleets, and every reply is judged by Transformers. The model is
    a tiny one that the flow makes, unless --model names another.
    """
    # Here, or every other flow would wait for these to be imported.
    from splitrig.conformance._fleets.planning import applying
    from splitrig.conformance._verdicts import explain
    from splitrig.conformance._verdicts.suite import Suite

    asked = run.use(Conformance)
    stages, saved = applying(run, asked.stages(), asked.named_configurations()), asked.saved
    results = Results(
        asked.strict,
        named=asked.named_configurations(),
        replay_format=saved.format if saved else None,
    )
    deadly = bool(asked.thorough or asked.saved)
    suite = Suite(run, results, asked.seed, deadly)
    try:
        with contextlib.closing(suite.in_each(stages)) as staged:
            for stage in staged:
                for name in asked.checks_in(stage.configuration):
                    if saved:
                        one = Round(saved.steps, saved.triggers or ())
                        suite.play(stage, name, one).strict = False
                    elif name == FUZZ:
                        suite.play_fuzz(stage, asked.fuzz / len(stages))
                    else:
                        suite.play_check(stage, name)
        results.complete = True
        if asked.against:
            explain.compare(suite, asked.against)
        if suite.faulty:
            explain.explain(suite, 0 if asked.saved else asked.shrink)
            if run.placement.keeps:  # the last fleet is the one that is kept
                with suite.stage(suite.faulty[0].configuration) as stage:
                    stage.fleet()
    finally:
        run.see(results)
        run.see(Gaps(results.gaps))


for _name in CHECKS:
    pd_conformance.check(scenario_check(_name), _name)
pd_conformance.check(configurations)

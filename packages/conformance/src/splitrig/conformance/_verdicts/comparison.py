"""The evidence of a comparison with the baseline, and the check that judges it."""

from dataclasses import dataclass

from splitrig.flows import Finding

_SHOWN = 20


@dataclass
class Comparison:
    """Evidence of how the tree under test differs from the baseline in what it does."""

    baseline: str
    rounds: int  # that were played on this tree
    compared: int  # and on the baseline too
    failing: list[str]  # the scenarios and configurations that have a new failure
    new: list[str]  # known faults
    fixed: list[str]  # known faults, and then other failures
    by_the_list: dict[str, list[str]]  # known faults that were not played on both, by state
    problem: str  # why the baseline could not serve
    strict: bool
    complete: bool


def compared(seen: Comparison) -> Finding:
    """Check that nothing fails which passes on the baseline, and list what is fixed."""
    lines = [f"new: {name}" for name in seen.failing]
    lines += [f"new, and on the list of known faults: {name}" for name in seen.new]
    lines += [f"fixed: {text}" for text in seen.fixed[:_SHOWN]]
    lines += [f"and {len(seen.fixed) - _SHOWN} more are fixed"] if len(seen.fixed) > _SHOWN else []
    for state, names in seen.by_the_list.items():
        label = f"known of {'this release' if state == 'new' else 'the baseline'} alone"
        lines += [f"{label}, and not compared: {', '.join(names)}"] if names else []
    lines += [f"the baseline does not serve in {seen.problem}"] if seen.problem else []
    counts = f"{len(seen.failing) + len(seen.new)} new and {len(seen.fixed)} fixed"
    summary = f"{counts}, in the {seen.compared} of {seen.rounds} rounds that were also played on "
    summary += seen.baseline + "".join(f"\n{'':8}{line}" for line in lines)
    details = {"new": [*seen.failing, *seen.new], "fixed": seen.fixed[: 10 * _SHOWN]}
    if not (seen.complete or seen.failing):
        return Finding.skipped("the run ended early")
    if seen.problem and not (seen.compared or seen.failing):
        return Finding.skipped(f"the baseline does not serve in {seen.problem}")
    if seen.problem:
        details["left_out"] = ["part of the comparison"]
    return Finding(not (seen.failing or (seen.strict and seen.new)), summary, details)

from dataclasses import dataclass
from splitrig.flows import Finding, Run, flow

@dataclass(frozen=True)
class Answers:
    before: tuple[int, ...]
    after: tuple[int, ...]

@flow(fleet={"decode": 2}, needs={"faults"})
def comes_back(run: Run, *, victim: str = "decode-0") -> None:
    """A restarted engine gives the tokens that it gave before."""
    with run.fleet() as fleet:
        via = ("prefill-0", victim)
        before = fleet.generate("The capital of France is", via=via)
        run.step(f"restarting {victim}")
        fleet.kill(victim)
        fleet.restart(victim)
        after = fleet.generate("The capital of France is", via=via)
    run.see(Answers(before.output_ids, after.output_ids))

@comes_back.check
def same_tokens(seen: Answers) -> Finding:
    return Finding(seen.before == seen.after, f"{seen.before}, then {seen.after}")

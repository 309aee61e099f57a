"""The smallest flow, and the one to copy."""

from splitrig.flows import Run, flow
from splitrig.flows.checks import Probed, Reference, Scored, describe_engines, kv_transfer, probe


@flow(fleet={}, uses=[Reference])
def pd_smoke(run: Run) -> None:
    """A prefill/decode fleet computes what Transformers does.

    A few prompts go through router, prefill and decode. Transformers then scores the same tokens.
    Decode can match it only if it got the right KV cache.
    """
    with run.fleet() as fleet:
        run.step("generating")
        probes = probe(run, fleet)
        run.see(Probed(describe_engines(run, fleet), probes))
    run.see(Scored(run.use(Reference).logprobs(probes)))


pd_smoke.check(kv_transfer)

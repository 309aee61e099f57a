"""Logprobs as the oracle: what a fleet computed, beside Transformers on the same tokens."""

import dataclasses
import json
import math
import statistics
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from splitrig.envhelpers import Device, Process
from splitrig.flows._core.flow import Finding, Seen
from splitrig.flows._core.run import Run
from splitrig.pdserver import Fleet
from splitrig.pdserver._engines.sglang.argv import Host, ProcessPlan, child_env
from splitrig.pdserver._engines.sim import model as simulated
from splitrig.pdserver._fleet.watch import in_background

# A right float32 fleet is within about 1e-5 on every token; one stale tensor gives 0.03. In
# bfloat16 rounding alone gives a mean of 0.02, so the bound there is slime's own.
FLOAT32_WORST_GAP = 1e-3
ROUNDED_MEAN_GAP = 0.1

PROBES = (
    ("The three longest rivers of the world, and the seas that they reach, are", 0.0),
    ("Mira packs 14 boxes with 6 pears each and sells 23 of the pears. She has", 0.0),
    ("def mean(values):\n    # Return the arithmetic mean of a list of numbers.\n", 0.8),
)
_PROBE_TOKENS = 12
_REFERENCE_SECONDS = 1800

Sequences = list[dict[str, Any]]


def probe(run: Run, fleet: Fleet, like: Sequences | None = None) -> Sequences:
    """Generate through the router. With ``like``, from its token ids, which a cache may hold.

    In a larger fleet the router might pass an engine over, so each is also asked directly.
    """
    routes: list[tuple[str, str] | None] = [None] * len(PROBES)
    if len(fleet.engines) > 2:
        routes += fleet._pairs(fleet.engines)

    def ask(index: int) -> dict[str, Any]:
        text, temperature = PROBES[index % len(PROBES)]
        prompt = like[index]["input_ids"] if like else text
        answer = fleet.generate(
            prompt, max_new_tokens=_PROBE_TOKENS, temperature=temperature, via=routes[index]
        )
        return dataclasses.asdict(answer)

    asked = [in_background(partial(ask, index)) for index in range(len(routes))]
    return [run.watch.wait(answer, None, "a probe") for answer in asked]


def describe_engines(run: Run, fleet: Fleet) -> dict[str, dict[str, Any]]:
    """What each engine says of itself."""

    def describe() -> dict[str, dict[str, Any]]:
        found = {}
        for engine in fleet.engines:
            server, model = engine.client.get("/server_info"), engine.client.get("/model_info")
            found[engine.name] = {
                "url": engine.url,
                "mode": server.get("disaggregation_mode"),
                "dtype": server.get("dtype"),
                "model_path": model.get("model_path"),
                "weight_version": model.get("weight_version"),
            }
        return found

    return run.watch.call(describe, None, "the engines to describe themselves")


def torch_env(host: Host, gpus: Sequence[Device] = ()) -> dict[str, str | None]:
    """For a torch process beside the engines. On busy cores, threads that spin run 7x slower."""
    return {**child_env(host, gpus), "OMP_WAIT_POLICY": "PASSIVE"}


class Reference:
    """The Transformers process. It starts early, to import beside the engines, and answers once."""

    def __init__(self, run: Run, host: Host) -> None:
        self._run = run
        self._jobs, self._out, self._go = (
            run.work / f"reference.{suffix}" for suffix in ("jobs.json", "out.json", "go")
        )
        self._process: Process | None = None
        python = host.install.python  # ours may lack torch when the engines are the user's
        script = Path(__file__).with_name("forward.py")
        self._plan = ProcessPlan(
            name="reference",
            argv=(
                *(python, str(script), "--jobs", str(self._jobs)),
                *("--out", str(self._out), "--go", str(self._go)),
            ),
            env=torch_env(host),
        )

    @property
    def plans(self) -> list[ProcessPlan]:
        return [] if self._run.job.simulated_engine else [self._plan]

    def start(self) -> None:
        for plan in self.plans:
            self._process = self._run.start(plan)

    def logprobs(
        self, checkpoints: Mapping[str, Path], sequences: Sequences
    ) -> dict[str, list[list[float]]]:
        """For each checkpoint, the logprobs of each sequence's output tokens."""
        if self._process is None:
            return {
                label: [
                    simulated.logprobs(path, s["input_ids"], s["output_ids"], s["temperature"])
                    for s in sequences
                ]
                for label, path in checkpoints.items()
            }
        paths = {label: str(path) for label, path in checkpoints.items()}
        self._jobs.write_text(json.dumps({"checkpoints": paths, "sequences": sequences}))
        self._go.touch()
        self._run.watch.wait(self._process.exited, _REFERENCE_SECONDS, "the reference model")
        self._run.watch.check()
        answers: dict[str, list[list[float]]] = json.loads(self._out.read_text())
        return answers


def gaps(sequences: Sequences, reference: Sequence[Sequence[float | None]]) -> list[float]:
    """How far each token's logprob is from the reference's; infinite if one is no number."""
    return [
        math.inf if ours is None or theirs is None else abs(ours - theirs)
        for sequence, expected in zip(sequences, reference, strict=True)
        for ours, theirs in zip(sequence["logprobs"], expected, strict=True)
    ]


def in_float32(engines: Mapping[str, Mapping[str, Any]]) -> bool:
    return all(engine["dtype"] in ("float32", "float") for engine in engines.values())


def agreement(found: Sequence[float], float32: bool) -> Finding:
    mean, worst = statistics.fmean(found), max(found)
    kind, gap, bound = (
        ("worst", worst, FLOAT32_WORST_GAP) if float32 else ("mean", mean, ROUNDED_MEAN_GAP)
    )
    return Finding(
        gap <= bound,
        f"{kind} gap {gap:.1e} over {len(found)} tokens (limit {bound:g})",
        {"tokens": len(found), "mean_gap": mean, "worst_gap": worst, "limit": bound},
    )


def kv_transfer(seen: Seen) -> Finding:
    """Prefill makes only the first token. Decode makes the rest, from the KV that it was sent."""
    engines, sequences = seen["engines"], seen["probes"]
    modes = {name: engine["mode"] for name, engine in engines.items()}
    if set(modes.values()) != {"prefill", "decode"}:
        return Finding(False, f"the engines are not split into prefill and decode: {modes}")
    if min(len(sequence["logprobs"]) for sequence in sequences) < 2:
        return Finding(False, "a reply has under two tokens, so decode computed nothing")
    found = agreement(gaps(sequences, seen["reference"]), in_float32(engines))
    verb = "match" if found.ok else "differ from"
    summary = f"logprobs through router, prefill and decode {verb} the reference: {found.summary}"
    return Finding(found.ok, summary, {**found.details, "engines": modes})

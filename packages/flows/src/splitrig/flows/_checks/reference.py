"""Gives a flow the oracle, with its reference model in a process beside the engines."""

import contextlib
import functools
import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from splitrig.envhelpers import UnfitError
from splitrig.flows._assets.models import locate_model, read_config
from splitrig.flows._checks.identity import require_same_model
from splitrig.flows._core.flow_job import FlowJob
from splitrig.flows._core.memory import available_memory
from splitrig.flows._core.part import Part
from splitrig.flows._core.run import Run
from splitrig.oracle import Exchange, Model, Review
from splitrig.oracle._siblings import (
    TORCH_ENV,
    OfEngine,
    Served,
    Serving,
    check_request,
    connect,
    log_softmax,
    needs_unsplit,
    raise_if_unloadable,
    reference_command,
    review,
    setting_name,
)
from splitrig.pdserver import Client, Fleet, FleetSpec, Generation, MemberDied
from splitrig.pdserver.seams import ProcessPlan, engine_of

_NAME, _UNSPLIT = "reference", "unsplit-reference"
_SCORING = ("--disable-radix-cache",)
_ASK_SECONDS = 300
_TIMES_THE_FILES = 3  # the memory for weights of 16 bits in float32, and for computing with them


@dataclass
class Reference(Part):
    """The part of a flow that judges replies, by Transformers in float32.

    Its process starts beside the engines, and loads the model when it is first asked.
    """

    assume_harmless: Annotated[
        list[str] | None,
        "An engine flag, or a field of a request or reply, that changes no answer; repeatable.",
    ] = None

    def __post_init__(self) -> None:
        self.model: Model
        self.copies = 1  # of its process; a flow that judges in several threads may want more
        self._harmless = frozenset(map(setting_name, self.assume_harmless or ()))

    def fleet(self) -> dict[str, Any]:
        """Ask for the GPUs of an unsplit engine, if the flags or the model may call for one."""
        asked = self.job.asked
        if asked.device == "cpu" or engine_of(asked).logits or self.job.attached:
            return {}
        serving = self._serving_of(asked)
        config = read_config(locate_model(asked.model)) if asked.model else {}
        if not (serving.quantized or config.get("quantization_config")):
            return {}
        return {"spare_gpus": asked.spare_gpus + asked.gpu_roles()["decode"] // asked.decode}

    def validate(self) -> None:
        if self._serving.quantized and not self._may_compare:
            raise needs_unsplit(self._serving.quantized)

    def plan(self, run: Run) -> list[ProcessPlan]:
        if engine_of(run.spec).logits:
            return []
        argv = reference_command(
            run.placement.python,
            run.model,
            _address(run),
            self._serving,
            compared=self._may_compare,
            copies=self.copies,
        )
        return [ProcessPlan(_NAME, tuple(argv), run.placement.env() | TORCH_ENV)]

    @contextlib.contextmanager
    def started(self, run: Run) -> Iterator[None]:
        try:
            self._start(run)
            with self.model_for(run, run.spec) as self.model:
                yield
        except MemberDied as death:
            if death.name == _NAME:
                raise_if_unloadable(run.model, death)
            raise

    @contextlib.contextmanager
    def model_for(self, run: Run, spec: FleetSpec) -> Iterator[Model]:
        """Yield the reference for a fleet that has another model or other flags than the flow's.

        If an unsplit engine must give its logits, that starts when it is first needed, and stops
        when the block ends.
        """
        if not isinstance(self.model, Served) or self.job.attached:
            yield self.model
            return
        with contextlib.ExitStack() as exits:

            @functools.cache
            def engine() -> Client:
                """Start the unsplit engine. With a prefix cache, it would not score every token."""
                return exits.enter_context(run.lone_engine(_UNSPLIT, spec, _SCORING))

            def send(body: Mapping[str, Any]) -> Any:
                """Post a request to the unsplit engine, and return its reply."""
                return run.watch.call(
                    functools.partial(engine().send, body), _ASK_SECONDS, _UNSPLIT
                )

            serving = self._serving_of(spec)
            yield self.model.other(Path(spec.model), serving, send if self._may_compare else None)

    def cannot_hold(self, model: Model) -> str:
        """Say why Transformers cannot compute a model on this host, or return "" if it can."""
        need = _TIMES_THE_FILES * sum(f.stat().st_size for f in model.base.glob("*.safetensors"))
        if need > available_memory():
            return f"the reference would need {need / 1e9:.0f} GB"
        return model.unsplit

    def check_request(
        self, path: str, body: Mapping[str, Any], spec: FleetSpec | None = None
    ) -> None:
        """Raise ``CannotJudge`` if this request would be refused. It starts nothing.

        ``spec`` is the fleet that would get it, if that is not the flow's own.
        """
        other = spec and not self.job.attached and self._serving_of(spec)
        check_request(path, body, other or self._serving)

    def review(
        self,
        answers: Sequence[Exchange | Generation],
        dtype: str = "float32",
        checkpoint: Path | None = None,
        *,
        partial: bool = False,
    ) -> Review:
        """Judge all that these replies say. ``dtype`` is what the engines compute in.

        A ``Generation`` is judged by ``checkpoint``, or else by the model that the run began with.
        A reply that cannot be judged raises ``CannotJudge``, or with ``partial`` is listed in the
        review's ``refused``.
        """
        return review(self.model, answers, dtype, checkpoint, partial=partial)

    def logprobs_by(
        self, checkpoints: Mapping[str, Path], answers: Sequence[Generation]
    ) -> dict[str, list[list[float]]]:
        """Return the right logprob of each output token, by each of several checkpoints."""

        def score(checkpoint: Path, answer: Generation) -> list[float]:
            if not (tokens := answer.output_ids):
                return []
            rows = self.model.logits([*answer.input_ids, *tokens[:-1]], len(tokens), checkpoint)
            heat = 1 if self._serving.original_logprobs else answer.temperature or 1
            scaled = log_softmax(rows / heat)
            return [float(row[token]) for row, token in zip(scaled, tokens, strict=True)]

        return {label: [score(path, a) for a in answers] for label, path in checkpoints.items()}

    @functools.cached_property
    def _sides(self) -> tuple[Serving, Serving]:
        """The settings of prefill and of decode. An attached fleet is asked for them later."""
        return self._sides_of(self.job.spec)

    def _sides_of(self, spec: FleetSpec) -> tuple[Serving, Serving]:
        """Read the settings of a fleet's prefill and decode from their flags."""
        environ = self.job.environ
        if engine_of(spec).logits:
            return (Serving(harmless=self._harmless),) * 2
        return (
            Serving.from_args(spec.prefill_args, {**environ, **spec.prefill_env}, self._harmless),
            Serving.from_args(spec.decode_args, {**environ, **spec.decode_env}, self._harmless),
        )

    @property
    def _serving(self) -> Serving:
        """The settings that the oracle goes by, from those of both sides."""
        prefill, decode = self._sides
        return prefill.with_decode(decode)

    def _serving_of(self, spec: FleetSpec) -> Serving:
        """Return the settings that the oracle goes by, for any fleet."""
        return Serving.with_decode(*self._sides_of(spec))

    @property
    def _may_compare(self) -> bool:
        """Whether this run can start an unsplit engine, and needs only the first weights of it."""
        trains = isinstance(self.job, FlowJob) and any(part._trains for part in self.job.parts)
        return not (trains or self.job.attached or self.job.spec.ray_address)

    def _start(self, run: Run) -> None:
        """Start the reference's process, and set ``model`` to the client for it."""
        if own := engine_of(run.spec).logits:
            self.model = OfEngine(run.model, own, self._serving)
            return
        quantized = read_config(run.model).get("quantization_config")
        why = "their weights are quantized" if quantized else self._serving.quantized
        if why and not self._may_compare:
            raise needs_unsplit(why)
        prefill, decode = self._sides
        for what in prefill.differences(decode):
            run.warn(f"prefill and decode differ in their {what}; the oracle goes by prefill")
        for plan in self.plan(run):
            run.start(plan, may_finish=False)
        self.model = connect(run.model, _address(run), run.watch, self._serving, self.copies)


@Reference.when_attached
class _AttachedReference(Reference):
    """The reference beside a fleet that runs already, whose settings and model it must ask for."""

    def extras(self) -> list[str]:
        """Ask for the engine's packages, which no engine of our own brings torch in with."""
        spec = self.job.spec
        return [] if spec.engine_python or engine_of(spec).logits else ["engine"]

    def require(self) -> None:
        """Raise ``UnfitError`` if the reference would run here without torch and Transformers."""
        if self.extras() and not all(map(importlib.util.find_spec, ("torch", "transformers"))):
            raise UnfitError(
                "the reference needs torch and transformers: install splitrig[engine], or name "
                "an interpreter that has them with --engine-python"
            )

    def _start(self, run: Run) -> None:
        """Start the reference with the engines' settings, and check that it has their model."""
        run.step("comparing the fleet's model with ours")
        with run.fleet(run.plan) as fleet:
            self._sides = self._ask_sides(run, fleet)
            super()._start(run)
            require_same_model(run, fleet, self.model)

    def _ask_sides(self, run: Run, fleet: Fleet) -> tuple[Serving, Serving]:
        """Return the settings that the first prefill and the last decode engine report."""
        calls = [engine.client.server_info for engine in fleet.engines]
        infos = run.watch.gather(calls, _ASK_SECONDS, "the engines' settings")
        sides = [Serving.from_settings(info, run.job.environ, self._harmless) for info in infos]
        return sides[0].without_paths(), sides[-1].without_paths()


def _address(run: Run) -> Path:
    """Return the path of the reference's socket."""
    return run.placement.lease.scratch() / "reference"

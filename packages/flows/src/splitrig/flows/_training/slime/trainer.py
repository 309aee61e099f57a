"""Runs slime as a flow's trainer. Its launch helpers kill processes by name, so none is called."""

import contextlib
import json
import os
import re
import stat
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from typer import Option

from splitrig.envhelpers import Device, InputError, Process, UnfitError
from splitrig.flows._assets.models import locate_model, prepare_model
from splitrig.flows._assets.shelf import Shelf
from splitrig.flows._core.run import Run
from splitrig.flows._training import learning
from splitrig.flows._training.base import Trainer, TrainFlags, as_argv, refusals
from splitrig.flows._training.ray_job import LOOPBACK, RayHead, job_plan
from splitrig.flows._training.reports import Training
from splitrig.flows._training.schedule import Schedule, Sync
from splitrig.flows._training.slime import arguments, dumps, launch
from splitrig.flows._training.slime.assets import Assets
from splitrig.flows._training.slime.failure import cause_in
from splitrig.flows._training.slime.installation import Installation
from splitrig.flows._training.slime.recipe import Recipe
from splitrig.oracle._siblings import is_tiny
from splitrig.pdserver import Client, FleetError, MemberDied
from splitrig.pdserver.seams import Journal, ProcessPlan, engine_of
from splitrig.weightsync import INDEX
from splitrig.weightsync._siblings import version_dir

_TASK_FOLDER = Path(learning.__file__).parent
_MOUNTS = (Path("/root/models"), Path("/root/datasets"))  # those of slime's CI
_EXTERNAL_RAY, _SUBMIT = "SLIME_SCRIPT_EXTERNAL_RAY", "SLIME_SCRIPT_ENABLE_RAY_SUBMIT"
_PROXIES = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
_BOXED = "\nGive the final answer in \\boxed{}."  # slime's math reward reads nothing else
_PROMPTS, _GO = "prompts.jsonl", "slime.go"
_STARTING = "starting slime"
# A forked worker would lack the threads that these libraries start as they are imported.
_NO_THREADS = {"OMP_NUM_THREADS": "1", "JE_ARROW_MALLOC_CONF": "background_thread:false"}
_CHECK_SECONDS = 900
_STAGE_SECONDS = 1800
_LOOK_SECONDS = 0.1


@dataclass
class Slime(Trainer):
    """The part that trains with the user's slime, as a job on Ray.

    Ray and the job start beside the engines. The job stops after its imports until they are up,
    because slime calls them while it parses its arguments.
    """

    slime_dir: Annotated[Path | None, "slime's checkout. Default: as in slime's image."] = None
    slime_python: Annotated[
        Path | None, "The interpreter that has slime. Default: as in slime's image."
    ] = None
    megatron_dir: Annotated[
        Path | None, "Megatron-LM's checkout. Default: as in slime's image."
    ] = None
    models_dir: Annotated[
        Path | None, "A directory that keeps slime's models and conversions between jobs."
    ] = None
    datasets_dir: Annotated[
        Path | None, "A directory that keeps slime's data set between jobs."
    ] = None
    loop: Annotated[
        Literal["sync", "async"],
        "With async, slime's train_async.py runs the next rollout while it takes a step.",
    ] = "sync"
    no_bridges: Annotated[
        bool,
        Option("--no-bridges", help="Add nothing that slime needs and your SGLang lacks."),
    ] = False

    _knows_the_task = True
    syncs = get_args(Sync)

    @cached_property
    def schedule(self) -> Schedule:
        """Return which versions slime makes, and which of them serves each rollout."""
        return arguments.schedule_of(self, asynchronous=self.loop == "async")

    @property
    def _bridges(self) -> bool:
        return not self.no_bridges

    @property
    def _replays_experts(self) -> bool:
        return arguments.REPLAY in arguments.overrides(self)

    def named_checks(self) -> list[str]:
        """Ask for the checks of partial rollouts and of routing replay, if those are on."""
        checks = {arguments.PARTIAL: "resumed_samples", arguments.REPLAY: "experts_replayed"}
        return [check for flag, check in checks.items() if flag in arguments.overrides(self)]

    @cached_property
    def _found(self) -> Installation:
        """Return where slime, Megatron-LM and their interpreter are."""
        places = self.slime_dir, self.megatron_dir, self.slime_python
        return Installation(*places, self.job.environ, on_cpu=not self.job.profile.train_gpus)

    @cached_property
    def _assets(self) -> Assets:
        """Return the object that finds slime's data set and its converted model."""
        shelves = (
            Shelf(Path(os.path.expanduser(named or mount)).absolute(), named is not None)  # noqa: PTH111
            for named, mount in zip((self.models_dir, self.datasets_dir), _MOUNTS, strict=True)
        )
        return Assets(self, self._found, *shelves)

    @property
    def _ranks(self) -> int:
        """Return the number of training ranks: one for each GPU, or the profile's on a CPU."""
        return self.job.profile.train_gpus or self.job.profile.train_ranks

    @property
    def _wants_dataset(self) -> bool:
        """Tell whether the run trains on slime's data set.

        It does not with ``--prompts``, nor with a tiny model, which is meant to need no download.
        """
        return not self.prompts and not is_tiny(self.job.spec.model)

    @property
    def _hub_model(self) -> bool:
        """Tell whether the engines serve a real checkpoint, which slime can convert."""
        return engine_of(self.job.asked).write_model is None

    def fleet(self) -> dict[str, Any]:
        """Give the engines slime's ``--sglang-*`` flags, and its SGLang unless another is named."""
        own = self._hub_model and not self.job.asked.engine_python and self._found.interpreter
        ours = own == sys.executable and not self.slime_python
        fields = super().fleet() | arguments.engine_args(self)
        return fields | ({"engine_python": own} if own and not ours else {})

    def lacks(self) -> list[str]:
        """Return a reason if a checkout is missing, or if slime should not be chosen by default."""
        missing = self._found.lacks()
        if "profile" in self.job.named:
            return [] if self.job.dry else missing
        return missing or (
            [] if self._hub_model else ["must be named with --profile to run on the simulator"]
        )

    def validate(self) -> None:
        """Raise ``InputError`` for flags that slime could not use, or that would do nothing."""
        if refused := arguments.refused(self, asynchronous=self.loop == "async"):
            try:
                with contextlib.suppress(UnfitError):  # then the error has only our own objections
                    self._found.require("ray")
                    self._recipe.check()
            except InputError as error:
                refused.append(str(error))
            raise InputError("; ".join(refused))
        if self.schedule.interval > self.rollouts:
            raise InputError(
                f"no update would follow a step; give --steps {self.schedule.interval} or more"
            )
        arguments.require_ranks(self, self._ranks)
        for shelf in (self._assets.models, self._assets.datasets):
            if shelf.named and shelf.folder.exists() and not shelf.folder.is_dir():
                raise InputError(f"{shelf.folder} is a file; name a directory")
        if self.launcher == "direct":
            raise InputError("slime runs only on Ray; leave --launcher out")
        super().validate()
        if not self._hub_model and "model" not in self.job.named:
            raise InputError("slime cannot convert the simulator's model; name one with --model")
        own_data = not self._wants_dataset or "--prompt-data" in arguments.overrides(self)
        if self.datasets_dir and own_data:
            raise InputError(
                "this run has other prompts than slime's data set, which is all that "
                "--datasets-dir keeps; leave it out"
            )

    def extras(self) -> list[str]:
        """Return the extras that slime needs when it runs on a CPU in splitrig's interpreter."""
        return ["engine", "slime-cpu"] if self._found.on_cpu and not self.slime_python else []

    def require(self) -> None:
        """Raise ``UnfitError`` unless slime, Megatron-LM and Ray are ready to use.

        A dry run also has slime check its flags here.
        """
        self._found.require("ray")
        if self.job.dry:
            self._recipe.check()

    def prepare(self, progress: Callable[[str], None]) -> None:
        """Fetch the model and slime's data set, check the flags, and convert the model."""
        model = prepare_model(self._model(str(self.job.spec.model), None))
        with contextlib.suppress(UnfitError):  # it is asked again once it can be shown its GPUs
            if not (self._found.lacks() or self._recipe.is_taken):
                progress("asking slime about its flags")
                self._recipe.check()
        self._assets.prepare(model, self._wants_dataset, progress)

    def _model(self, name: str, progress: Callable[[str], None] | None) -> str:
        """Return the model's copy in ``--models-dir`` if it has one, and else its name."""
        if progress:
            self._assets.models.stock_model(name, progress)
        place = self._assets.models.place_of(name)
        return str(place) if place and place.exists() else name

    @cached_property
    def _variables(self) -> dict[str, str]:
        """Return the variables with which a process finds slime, and the functions to load."""
        return self._found.variables(_TASK_FOLDER if self.learn else None)

    @cached_property
    def _recipe(self) -> Recipe:
        """Return slime's flags as they can be checked before the run has a fleet or any file."""
        model = locate_model(self._model(str(self.job.spec.model), None))
        own = self._flags(Path("work"), [f"{LOOPBACK}:1"], 1) | {"--ref-load": ["."]}
        if (model / "config.json").exists():  # slime compares it with the flags of the shape
            own["--hf-checkpoint"] = [model]
        flags = arguments.training_flags(self, model, own)
        given = arguments.overrides(self).keys() - (arguments.OF_LEARN if self.learn else set())
        names_files = any(flag.endswith(("-path", "-load", "-config")) for flag in given)
        return Recipe(self._found, flags, self._variables, names_files)

    def plan(self, run: Run) -> list[ProcessPlan]:
        """Plan slime's processes: the check of its flags, the Ray head and the training job."""
        found, environ, gpus = self._found, self.job.environ, run.placement.gpus.get("train", ())
        master = environ.get("MASTER_ADDR") or LOOPBACK
        router = environ.get("SLIME_HOST_IP") or LOOPBACK
        env = {**run.placement.env(gpus), **dict.fromkeys(_PROXIES)}
        direct = ",".join(dict.fromkeys([*str(env["no_proxy"]).split(","), master, router]))
        env |= {"no_proxy": direct, "NO_PROXY": direct}
        job_env = {
            **self._variables,
            "RAY_USE_UVLOOP": "0",
            "CUDA_DEVICE_MAX_CONNECTIONS": "1",
            "NCCL_NVLS_ENABLE": str(int(_has_nvlink(gpus, environ))),
            "MASTER_ADDR": master,
            "SLIME_HOST_IP": router,
            "no_proxy": direct,
            "NO_PROXY": direct,
            launch.GO: str(run.work / _GO),
        }
        if found.on_cpu and run.spec.launch != "stock":
            job_env |= {launch.FORKS: str(run.placement.lease.scratch() / "forks"), **_NO_THREADS}
        engines = [str(engine.url).removeprefix("http://") for engine in run.plan.engines]
        own = self._flags(run.work, engines, run.placement.lease.add_ports(host=router))
        own |= {"--hf-checkpoint": [run.model], "--ref-load": [self._assets.converted(run.model)]}
        self._given = arguments.training_flags(self, run.model, own | _wandb_flags(run))
        self._check = ProcessPlan("flag-check", self._recipe.argv, env | job_env, gpus=gpus)

        script = found.slime / ("train_async.py" if self.loop == "async" else "train.py")
        command = (found.python, launch.__file__, str(script), *as_argv(self._given))
        self._head = None
        if _is_on(environ, _EXTERNAL_RAY, default=False):
            url = environ.get("RAY_API_SERVER_ADDRESS") or f"http://{LOOPBACK}:8265"
            job = job_plan(found.python, url, command, job_env, env | {"RAY_ADDRESS": None})
        else:
            self._head = RayHead(run, found.python, env, gpus, master, self._ranks)
            job = self._head.job(command, job_env)
        self._submitted = job if _is_on(environ, _SUBMIT, default=True) else None
        return [p for p in (self._check, self._head and self._head.plan, self._submitted) if p]

    def _flags(self, work: Path, engines: Sequence[str], router_port: int) -> TrainFlags:
        """Return the flags of slime that depend on the run: its files, addresses and ranks."""
        flags: TrainFlags = {
            "--prompt-data": [self._assets.dataset if self._wants_dataset else work / _PROMPTS],
            "--num-rollout": [self.rollouts],
            "--rollout-external-engine-addrs": engines,
            "--sglang-router-port": [router_port],
            "--actor-num-gpus-per-node": [self._ranks],
            **dumps.flags(work),
        }
        if self.schedule.sync != "distributed":
            flags["--update-weight-disk-dir"] = [work / self.deltas.name]
        if self.schedule.sync == "delta":
            local = self.local if work == self.job.work else work / "local"
            flags["--update-weight-local-checkpoint-dir"] = [local]
        return flags

    @contextlib.contextmanager
    def started(self, run: Run) -> Iterator[None]:
        """Write the prompts, and start Ray and slime's job, which imports beside the engines."""
        found = self._found
        self.plan(run)
        self._require_room(run)
        run.note("slime", f"{found.slime} with {found.megatron}, run by {found.python}")
        if self._head is None:
            run.warn(
                f"{_EXTERNAL_RAY} is set, so the job runs on your Ray, outside the lease: keep "
                "that Ray off the engines' GPUs"
            )
        if not self._wants_dataset:
            rows = (
                {"messages": [{"role": "user", "content": p.question}], "label": p.label}
                for p in self._questions(run, _BOXED)
            )
            (run.work / _PROMPTS).write_text("".join(json.dumps(row) + "\n" for row in rows))
        with (
            refusals("flag-check"),
            refusals("trainer"),
            self._head.running() if self._head else contextlib.nullcontext(),
        ):
            if not self._recipe.is_taken:
                run.step("checking slime's flags")
                checking = run.start(self._check)
                run.watch.wait(checking.exited, _CHECK_SECONDS, "slime to parse its arguments")
                self._recipe.remember()
            self._process = run.start(self._submitted) if self._submitted else None
            yield

    def train(self, run: Run) -> Training:
        """Let slime's job go on, follow it to its end, and return the samples from its dumps."""
        if (process := self._process) is None:
            raise FleetError(f"{_SUBMIT} is off, so no job was submitted and nothing was trained")
        self._seed_writable(run)
        failure, flags, journal = None, self._given, self.journal(run)
        samples = dumps.Samples(run, self._found, flags, self.rollouts)
        (run.work / _GO).touch()
        try:
            self._follow(run, process, journal, samples)
        except FleetError as error:
            ended = isinstance(error, MemberDied) and (error.name, error.status) == (
                process.name,
                1,
            )
            if run.watch.death() and not ended:
                raise
            run.watch.excuse(process)
            process.stop(grace=0)
            if isinstance(error, MemberDied):
                error.cause = cause_in(run.logs / "trainer.log", self._found.slime) or error.cause
            failure = error
            try:
                journal.require_accepted()
            except FleetError as refusal:  # which tells more than slime's traceback
                failure = refusal
        try:
            samples.finish()
        except FleetError as error:
            raise failure or error from None
        return Training(
            samples.rollouts,
            arguments.number(flags, "--rollout-temperature"),
            "float16" if "--fp16" in flags else "bfloat16",
            arguments.optimizer(flags),
            failure,
            budget=int(arguments.number(flags, "--rollout-max-response-len")),
            frozen=any(flag.endswith("-params-name-list") for flag in flags),
            still=arguments.still_steps(flags, samples.rollouts),
        )

    def _seed_writable(self, run: Run) -> None:
        """Have the engines copy a read-only model now, and make that copy writable.

        slime's reader would copy the files with their modes, and then fail to open them for
        writing.
        """
        modes = [file.stat().st_mode for file in run.model.glob("*.safetensors")]
        if self.schedule.sync != "delta" or all(mode & stat.S_IWUSR for mode in modes):
            return
        run.step("copying the base checkpoint")
        for engine in run.plan.engines:
            pull = Client(str(engine.url)).pull_weights
            call = partial(pull, self.deltas, self.local, 0, timeout=_STAGE_SECONDS)
            run.watch.call(call, _STAGE_SECONDS, f"{engine.name} to copy the model")
        run.placement.on_engine_hosts(make_writable, self.local, _STAGE_SECONDS)

    def _stages(
        self, journal: Journal, samples: dumps.Samples
    ) -> Iterator[tuple[str, Callable[[], object]]]:
        """Yield each stage of slime's work, with a probe that is true once it has ended."""

        def sent(version: int) -> bool:
            published = (version_dir(self.deltas, version) / INDEX).exists()
            return published or any(str(version) in each for each in journal.loaded.values())

        schedule = self.schedule
        yield _STARTING, partial(sent, 1) if schedule.due(0) else self.deltas.exists
        for index in range(self.rollouts):
            rolled, trained = dumps.patterns(self._given, index)
            of = f"{index + 1}/{self.rollouts}"
            yield f"rollout {of}", partial(samples.is_dumped, rolled)
            yield f"training step {of}", partial(samples.is_dumped, trained)
            if index + 1 in schedule.steps:
                what = "publishing delta" if schedule.sync == "delta" else "updating the engines"
                yield f"{what} {of}", partial(sent, schedule.newest_after(index + 1))
        yield "waiting for slime to finish", bool

    def _follow(self, run: Run, process: Process, journal: Journal, samples: dumps.Samples) -> None:
        """Record slime's stages as steps of the run, and wait until it has finished.

        A call that an engine refuses ends the wait, since slime might then hang in a broadcast.
        """
        for stage, has_ended in self._stages(journal, samples):
            run.step(stage)
            limit = _STAGE_SECONDS + run.spec.start_timeout * (stage == _STARTING)  # for Ray
            deadline = time.monotonic() + limit
            while not has_ended():
                exited = run.watch.done(process.exited, _LOOK_SECONDS)
                journal.require_accepted()
                samples.take_new()
                if exited and not has_ended():
                    return
                if time.monotonic() > deadline:
                    raise FleetError(f"waited {limit:g} s at '{stage}': {process.log}")


def _wandb_flags(run: Run) -> TrainFlags:
    """Return the flags that turn W&B on, if its key is set. ``--wandb-key`` would be printed."""
    if not run.job.environ.get("WANDB_API_KEY"):
        return {}
    commit = run.job.environ.get("GITHUB_COMMIT_NAME")
    return {
        "--use-wandb": [],
        "--wandb-project": ["slime-test_qwen3_4B_external_pd"],
        "--wandb-group": [run.dir.name if commit is None else f"{run.dir.name}_{commit}"],
        "--wandb-dir": [run.dir],
        "--disable-wandb-random-suffix": [],
    }


def make_writable(folder: Path) -> None:
    """Give the owner permission to write each file in the folder."""
    for file in filter(Path.is_file, folder.iterdir()):
        file.chmod(file.stat().st_mode | stat.S_IWUSR)


def _is_on(environ: Mapping[str, str], name: str, *, default: bool) -> bool:
    """Tell whether a switch in the environment is on, as slime's scripts read it."""
    return environ[name].lower() in ("1", "true") if name in environ else default


def _has_nvlink(gpus: Sequence[Device], environ: Mapping[str, str]) -> bool:
    """Tell whether the host's GPU topology has any NVLink, which is slime's own test."""
    if not gpus or gpus[0].vendor != "nvidia":
        return False
    try:
        done = subprocess.run(
            ["nvidia-smi", "topo", "-m"], env=environ, capture_output=True, timeout=60
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return re.search(rb"NV\d", done.stdout) is not None

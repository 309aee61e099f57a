"""slime as the trainer. Its launch helpers kill by name, so none is called."""

import contextlib
import json
import re
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from splitrig.envhelpers import Device, InputError
from splitrig.flows._assets.prompts import read_prompts
from splitrig.flows._core.run import Run
from splitrig.flows._trainers.base import Flags, Trainer, as_argv, refusals
from splitrig.flows._trainers.ray_job import LOOPBACK, RayHead, job_plan
from splitrig.flows._trainers.slime import arguments, assets
from splitrig.flows._trainers.slime.installation import Installation
from splitrig.pdserver import FleetError
from splitrig.pdserver.seams import ProcessPlan, engine_of
from splitrig.weightsync import INDEX

_FLAG_CHECK = Path(__file__).with_name("flag_check.py")
_EXTERNAL_RAY, _SUBMIT = "SLIME_SCRIPT_EXTERNAL_RAY", "SLIME_SCRIPT_ENABLE_RAY_SUBMIT"
_PROXIES = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
_BOXED = "\nGive the final answer in \\boxed{}."  # slime's math reward reads nothing else
_PROMPTS = "prompts.jsonl"
_CHECK_SECONDS = 900
_ROLLOUT_SECONDS = 1800
_LOOK_SECONDS = 0.5


@dataclass
class Slime(Trainer):
    """Ray starts beside the engines. The job follows them, as slime calls them while it parses."""

    slime_dir: Annotated[Path | None, "slime's checkout. Default: its image's."] = None
    slime_python: Annotated[
        Path | None, "The interpreter that has slime. Default: its image's."
    ] = None
    megatron_dir: Annotated[Path | None, "Megatron-LM's checkout. Default: as for slime."] = None

    @cached_property
    def _found(self) -> Installation:
        return Installation(self.slime_dir, self.megatron_dir, self.slime_python, self.job.environ)

    @property
    def _hub_model(self) -> bool:
        """Whether the engine serves real checkpoints, which slime can convert."""
        return engine_of(self.job.asked).write_model is None

    def fleet(self) -> dict[str, Any]:
        """slime's patched SGLang is the engine, unless another was named."""
        own = self._hub_model and not self.job.asked.engine_python and self._found.interpreter
        return super().fleet() | ({"engine_python": own} if own else {})

    def lacks(self) -> list[str]:
        missing = self._found.lacks()
        if "profile" in self.job.named:
            return [] if self.job.dry else missing
        return missing or ([] if self._hub_model else ["must be named to run on the simulator"])

    def validate(self) -> None:
        arguments.overrides(self)
        if self.launcher == "direct":
            raise InputError("slime runs only on Ray; leave --launcher out")
        if not self._hub_model and "model" not in self.job.named:
            raise InputError("slime cannot convert the simulator's model; name one with --model")
        super().validate()

    def require(self) -> None:
        self._found.require("ray")

    def prepare(self, progress: Callable[[str], None]) -> None:
        assets.prepare(self, self._found, progress)

    def plan(self, run: Run) -> list[ProcessPlan]:
        found, environ, gpus = self._found, self.job.environ, run.placement.gpus["train"]
        master = environ.get("MASTER_ADDR") or LOOPBACK
        router = environ.get("SLIME_HOST_IP") or LOOPBACK
        env = {**run.placement.env(gpus), **dict.fromkeys(_PROXIES)}
        direct = ",".join(dict.fromkeys([*str(env["no_proxy"]).split(","), master, router]))
        env |= {"no_proxy": direct, "NO_PROXY": direct}
        job_env = {
            "PYTHONPATH": found.pythonpath,
            "RAY_USE_UVLOOP": "0",
            "CUDA_DEVICE_MAX_CONNECTIONS": "1",
            "NCCL_NVLS_ENABLE": str(int(_has_nvlink(gpus, environ))),
            "MASTER_ADDR": master,
            "SLIME_HOST_IP": router,
            "no_proxy": direct,
            "NO_PROXY": direct,
        }
        argv = as_argv(arguments.training_flags(self, self._flags(run, router)))
        check = (found.python, str(_FLAG_CHECK), *argv)
        self._check = ProcessPlan("flag-check", check, env | job_env, gpus=gpus)

        command = (found.python, str(found.slime / "train.py"), *argv)
        self._head = None
        if _is_on(environ, _EXTERNAL_RAY, default=False):
            url = environ.get("RAY_API_SERVER_ADDRESS") or f"http://{LOOPBACK}:8265"
            job = job_plan(found.python, url, command, job_env, env | {"RAY_ADDRESS": None})
        else:
            self._head = RayHead(run, found.python, env, gpus, master)
            job = self._head.job(command, job_env)
        self._submitted = job if _is_on(environ, _SUBMIT, default=True) else None
        return [p for p in (self._check, self._head and self._head.plan, self._submitted) if p]

    def _flags(self, run: Run, router: str) -> Flags:
        flags: Flags = {
            "--hf-checkpoint": [run.model],
            "--ref-load": [assets.converted_path(self, run.model)],
            "--prompt-data": [run.work / _PROMPTS if self.prompts else assets.dataset_path()],
            "--num-rollout": [self.rollouts],
            "--rollout-external-engine-addrs": [
                str(engine.url).removeprefix("http://") for engine in run.plan.engines
            ],
            "--sglang-router-port": [run.placement.lease.add_ports(host=router)],
            "--update-weight-disk-dir": [self.deltas],
            "--update-weight-local-checkpoint-dir": [self.local],
            "--actor-num-gpus-per-node": [len(run.placement.gpus["train"])],
        }
        if run.job.environ.get("WANDB_API_KEY"):  # wandb reads it there; --wandb-key is printed
            commit = run.job.environ.get("GITHUB_COMMIT_NAME")
            flags |= {
                "--use-wandb": [],
                "--wandb-project": ["slime-test_qwen3_4B_external_pd"],
                "--wandb-group": [run.dir.name if commit is None else f"{run.dir.name}_{commit}"],
                "--wandb-dir": [run.dir],
                "--disable-wandb-random-suffix": [],
            }
        return flags

    @contextlib.contextmanager
    def started(self, run: Run) -> Iterator[None]:
        found = self._found
        self.plan(run)
        run.note("slime", f"{found.slime} with {found.megatron}, run by {found.python}")
        if self._head is None:
            run.warn(
                f"{_EXTERNAL_RAY} is set, so the job runs on your Ray, outside the lease: keep "
                "that Ray off the engines' GPUs"
            )
        if self.prompts:
            rows = (
                {"messages": [{"role": "user", "content": p.question + _BOXED}], "label": p.label}
                for p in read_prompts(self.prompts)
            )
            (run.work / _PROMPTS).write_text("".join(json.dumps(row) + "\n" for row in rows))
        with (
            refusals("flag-check"),
            refusals("trainer"),
            self._head.running() if self._head else contextlib.nullcontext(),
        ):
            self._checking = run.start(self._check)
            yield

    def train(self, run: Run) -> None:
        """The replies pass through slime's own router, so their versions are not seen."""
        run.step("checking slime's flags")
        run.watch.wait(self._checking.exited, _CHECK_SECONDS, "slime to parse its arguments")
        if self._submitted is None:
            raise FleetError(f"{_SUBMIT} is off, so no job was submitted and nothing was trained")
        process = run.start(self._submitted)
        for version in range(1, self.rollouts + 1):
            run.step(f"rollout {version}/{self.rollouts}")
            published = self.deltas / f"weight_v{version:06}" / INDEX
            deadline = time.monotonic() + _ROLLOUT_SECONDS
            while not published.exists() and not run.watch.done(process.exited, _LOOK_SECONDS):
                if time.monotonic() > deadline:
                    raise FleetError(
                        f"waited {_ROLLOUT_SECONDS} s for slime's version {version}: {process.log}"
                    )
        run.watch.wait(process.exited, _ROLLOUT_SECONDS, "slime to finish")


def _is_on(environ: Mapping[str, str], name: str, *, default: bool) -> bool:
    return environ[name].lower() in ("1", "true") if name in environ else default


def _has_nvlink(gpus: Sequence[Device], environ: Mapping[str, str]) -> bool:
    """By slime's rule: any NVLink in the host's topology."""
    if gpus[0].vendor != "nvidia":
        return False
    try:
        done = subprocess.run(
            ["nvidia-smi", "topo", "-m"], env=environ, capture_output=True, timeout=60
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return re.search(rb"NV\d", done.stdout) is not None

"""slime as the trainer of ``external_pd``. Its launch helpers kill by name, so none is called."""

import contextlib
import json
import re
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from splitrig.envhelpers import Device, InputError
from splitrig.flows._assets.prompts import read_prompts
from splitrig.flows._core.flow import Job
from splitrig.flows._core.run import Run
from splitrig.flows._trainers.ray_job import LOOPBACK, RayHead, job_plan
from splitrig.flows._trainers.slime import arguments, assets, installation
from splitrig.flows._trainers.training import ROLLOUTS, Flags, Folders, as_argv, refusals
from splitrig.pdserver import FleetError
from splitrig.pdserver._engines.sglang.argv import ProcessPlan, child_env
from splitrig.pdserver._fleet.fleet import FleetPlan
from splitrig.weightsync._checkpoint import INDEX

_FLAG_CHECK = Path(__file__).with_name("flag_check.py")
_EXTERNAL_RAY, _SUBMIT = "SLIME_SCRIPT_EXTERNAL_RAY", "SLIME_SCRIPT_ENABLE_RAY_SUBMIT"
_PROXIES = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
_BOXED = "\nGive the final answer in \\boxed{}."  # slime's math reward reads nothing else
_CHECK_SECONDS = 900
_ROLLOUT_SECONDS = 1800
_LOOK_SECONDS = 0.5


def validate(job: Job) -> None:
    arguments.overrides(job)
    if job.options.launcher == "direct":
        raise InputError("slime runs only on Ray; leave --launcher out")
    if job.simulated_engine and not job.options.model:
        raise InputError("slime cannot convert the simulator's model; name one with --model")


class SlimeTrainer:
    """Ray starts beside the engines. The job follows them, as slime calls them while it parses."""

    exports = None

    def __init__(self, run: Run, planned: FleetPlan, folders: Folders) -> None:
        self._run, self._deltas = run, folders.deltas
        self._found = found = installation.locate(run.job)
        self._prompts = run.work / "prompts.jsonl"
        environ, gpus = run.job.environ, run.gpus["train"]
        master = environ.get("MASTER_ADDR") or LOOPBACK
        router = environ.get("SLIME_HOST_IP") or LOOPBACK
        env = {**child_env(planned.sites["router"].host, gpus), **dict.fromkeys(_PROXIES)}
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
        argv = as_argv(arguments.training_flags(run.job, self._flags(planned, folders, router)))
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
        self._job = job if _is_on(environ, _SUBMIT, default=True) else None
        self.plans = [p for p in (self._check, self._head and self._head.plan, self._job) if p]

    def _flags(self, planned: FleetPlan, folders: Folders, router: str) -> Flags:
        run = self._run
        flags: Flags = {
            "--hf-checkpoint": [run.model],
            "--ref-load": [assets.converted_path(run.job, run.model)],
            "--prompt-data": [self._prompts if run.options.prompts else assets.dataset_path()],
            "--num-rollout": [ROLLOUTS],
            "--rollout-external-engine-addrs": [
                str(engine.url).removeprefix("http://") for engine in planned.engines
            ],
            "--sglang-router-port": [run.lease.add_ports(host=router)],
            "--update-weight-disk-dir": [folders.deltas],
            "--update-weight-local-checkpoint-dir": [folders.local],
            "--actor-num-gpus-per-node": [len(run.gpus["train"])],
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
    def started(self) -> Iterator[None]:
        run, found = self._run, self._found
        run.note("slime", f"{found.slime} with {found.megatron}, run by {found.python}")
        if self._head is None:
            run.warn(
                f"{_EXTERNAL_RAY} is set, so the job runs on your Ray, outside the lease: keep "
                "that Ray off the engines' GPUs"
            )
        if run.options.prompts:
            rows = (
                {"messages": [{"role": "user", "content": p.question + _BOXED}], "label": p.label}
                for p in read_prompts(run.options.prompts)
            )
            self._prompts.write_text("".join(json.dumps(row) + "\n" for row in rows))
        with (
            refusals("flag-check"),
            refusals("trainer"),
            self._head.running() if self._head else contextlib.nullcontext(),
        ):
            self._checking = run.start(self._check)
            yield

    def train(self) -> None:
        run = self._run
        run.step("checking slime's flags")
        run.watch.wait(self._checking.exited, _CHECK_SECONDS, "slime to parse its arguments")
        if self._job is None:
            raise FleetError(f"{_SUBMIT} is off, so no job was submitted and nothing was trained")
        run.see("rollout_versions", None)  # they pass through slime's router, unseen
        process = run.start(self._job)
        for version in range(1, ROLLOUTS + 1):
            run.step(f"rollout {version}/{ROLLOUTS}")
            published = self._deltas / f"weight_v{version:06}" / INDEX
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

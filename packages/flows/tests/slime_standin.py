"""A stand-in for slime's checkouts, for what a real one on a CPU cannot show: leased GPUs, a broken
conversion, the job's environment. Its job only notes what it was given, and fails an assertion.

``write`` lays out the checkouts; their scripts call back into this module. STANDIN_FAULT in the
environment names a way for the conversion to go wrong.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from splitrig.flows import Profile
from splitrig.flows._training.schedule import Schedule
from splitrig.flows._training.slime import arguments
from splitrig.pdserver._engines.sim.model import write_model

_ARGUMENTS = """
import slime_standin

def apply_external_engine_info_to_args(args):
    slime_standin.discover(args)

def slime_validate_args(args):
    apply_external_engine_info_to_args(args)

def parse_args():
    args = slime_standin.parse()
    slime_validate_args(args)
    return args
"""
_TRAIN = """
import slime_standin
from slime.utils.arguments import parse_args

if __name__ == "__main__":
    slime_standin.train(parse_args())
"""
_TORCHRUN = """
import runpy, sys

del sys.argv[: next(i for i, arg in enumerate(sys.argv) if i and arg.endswith(".py"))]
runpy.run_path(sys.argv[0])
"""
_FILES = {
    "slime/train.py": _TRAIN,
    "slime/slime/__init__.py": "",
    "slime/slime/backends/megatron_utils/arguments.py": "",
    "slime/slime/utils/arguments.py": _ARGUMENTS,
    "slime/tools/convert_hf_to_torch_dist.py": "import slime_standin\nslime_standin.convert()\n",
    "megatron/megatron/training/__init__.py": "",
    "megatron/torch/__init__.py": "",
    "megatron/torch/distributed/run.py": _TORCHRUN,
    "no_ray/ray/__init__.py": "",
    "no_ray/ray/job_submission.py": "from slime_standin import JobStatus, JobSubmissionClient\n",
}
_OTHER_FLAGS = (
    "--actor-num-gpus-per-node --disable-wandb-random-suffix --hf-checkpoint --num-rollout "
    "--prompt-data --ref-load --rollout-external-engine-addrs --seed --update-weight-disk-dir "
    "--update-weight-local-checkpoint-dir --use-wandb --wandb-dir --wandb-group --wandb-project "
    "--save-debug-rollout-data --save-debug-train-data --untie-embeddings-and-output-weights"
)


def write(folder):
    """Returns the options that name the installation, and the environment of a run on it."""
    for name, text in _FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    shutil.copy(__file__, folder / "slime")
    (folder / "sums.csv").write_text("question,label\nWhat is 2 + 2?,4\n")
    options = [
        "--profile=slime",
        f"--slime-dir={folder / 'slime'}",
        f"--megatron-dir={folder / 'megatron'}",
        f"--slime-python={sys.executable}",
        f"--model={write_model(folder / 'model')}",
        f"--prompts={folder / 'sums.csv'}",
    ]
    env = {
        "SPLITRIG_SIM_GPUS": "8",
        "SPLITRIG_LOCK_DIR": str(folder / "locks"),
        "HF_ASSETS_CACHE": str(folder / "assets"),
        "STANDIN_NOTES": str(folder / "notes.jsonl"),
    }
    return options, env


def without_ray(folder):
    """Variables with which the job goes to a client that runs it as a plain child."""
    return {
        "SLIME_SCRIPT_EXTERNAL_RAY": "1",
        "RAY_API_SERVER_ADDRESS": "http://127.0.0.1:1",
        "PYTHONPATH": f"{folder / 'no_ray'}:{folder / 'slime'}",
    }


def notes(folder, kind):
    path = folder / "notes.jsonl"
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    return [row for row in rows if row["kind"] == kind]


def _note(kind, **facts):
    with Path(os.environ["STANDIN_NOTES"]).open("a") as file:
        file.write(json.dumps({"kind": kind, **facts}) + "\n")


def _fault(name):
    return os.environ.get("STANDIN_FAULT") == name


def parse():
    """Two parsers, each of which skips what it does not know."""
    first, second = (argparse.ArgumentParser(allow_abbrev=False) for _ in range(2))
    first.add_argument("--sglang-router-port", type=int)
    job = SimpleNamespace(environ={}, profile=Profile(name="", train_gpus=4))
    trainer = SimpleNamespace(job=job, train_arg=None, learn=False, prompts=None)
    trainer.schedule = Schedule("delta", 3)
    for flag in (*arguments.training_flags(trainer, Path(), {}), *_OTHER_FLAGS.split()):
        second.add_argument(flag, nargs="*")
    first.parse_known_args()
    args = second.parse_known_args()[0]
    assert args.num_layers != ["3"], "num_layers differs from the model's config"
    return args


def discover(args):
    from splitrig.pdserver._engines.sglang.client import Client

    args.urls = [f"http://{address}" for address in args.rollout_external_engine_addrs]
    args.roles = [Client(url).get("/server_info")["disaggregation_mode"] for url in args.urls]


def convert():
    from splitrig.envhelpers import holders

    save = Path(sys.argv[sys.argv.index("--save") + 1])
    save.mkdir()
    (save / "latest_checkpointed_iteration.txt").write_text("release")
    gpus = os.environ["CUDA_VISIBLE_DEVICES"]
    _note("convert", gpus=gpus, leased=len(holders()), argv=sys.argv, pid=os.getpid())
    if _fault("conversion-hangs"):
        time.sleep(600)
    if _fault("conversion-fails"):
        sys.exit("CUDA out of memory")
    if not _fault("conversion-stops-short"):
        (save / "release").mkdir()


def _worker_environments():
    import ray

    if not hasattr(ray, "init"):
        return [dict(os.environ)]

    @ray.remote(num_gpus=1, num_cpus=1)
    class Worker:
        def environment(self):
            return dict(os.environ)

    workers = [Worker.remote() for _ in range(4)]
    return ray.get([worker.environment.remote() for worker in workers])


def train(args):
    assert Path(*args.ref_load, "release").is_dir()
    shown = ("CUDA_VISIBLE_DEVICES", "HOME", "MASTER_ADDR", "WANDB_API_KEY", "http_proxy")
    workers = [{name: env.get(name) for name in shown} for env in _worker_environments()]
    modes = [
        file.stat().st_mode for file in Path(*args.update_weight_local_checkpoint_dir).glob("*")
    ]
    data = Path(*args.prompt_data).read_text()
    _note("train", args=vars(args), workers=workers, data=data, modes=modes)
    assert not workers, "it cannot train"


class JobStatus(str):
    SUCCEEDED = "0"

    def is_terminal(self):
        return True


class JobSubmissionClient:
    def __init__(self, address):
        pass

    def submit_job(self, entrypoint, submission_id, runtime_env):
        env = {**os.environ, **runtime_env["env_vars"]}
        env["PYTHONPATH"] += f":{os.environ['PYTHONPATH']}"
        self._status = subprocess.call(["sh", "-c", entrypoint], env=env)

    async def tail_job_logs(self, job):
        yield ""

    def get_job_logs(self, job):
        return ""

    def get_job_info(self, job):
        return SimpleNamespace(status=JobStatus(self._status), driver_exit_code=self._status)

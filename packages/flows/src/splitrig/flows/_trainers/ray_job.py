"""Runs a command as a job on a private Ray head, which lives and dies with the run's lease."""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from splitrig.envhelpers import Device, UnfitError, join_host_port
from splitrig.flows._core.run import Run
from splitrig.flows._trainers.ray_job_submit import plain
from splitrig.pdserver.seams import ProcessPlan, is_loopback

Env = Mapping[str, str | None]

LOOPBACK = "127.0.0.1"
_SUBMIT = Path(__file__).with_name("ray_job_submit.py")
_PORT_FLAGS = (
    "--dashboard-port",
    "--port",
    "--node-manager-port",
    "--object-manager-port",
    "--dashboard-agent-listen-port",
    "--dashboard-agent-grpc-port",
    "--runtime-env-agent-port",
    "--metrics-export-port",
    "--ray-client-server-port",
)
_WORKER_PORTS = 48
_SPARE_CPUS = 4  # a logical count: slime places actors beside one CPU for each GPU
_OBJECT_STORE_BYTES = 512 * 2**20
_LONGEST_TEMP_DIR = 35  # Ray's sockets lie up to 72 bytes below it, and a socket's path has 107
_NO_SUCH_GPU = 1000  # an index that Ray accepts, and at which CUDA finds no card
_PLAIN_LOGS = {"RAY_COLOR_PREFIX": "0", "RAY_DEDUP_LOGS": "0", "NO_COLOR": "1"}
_OTHER_RAYS = ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "RAY_REDIS_ADDRESS", "RAY_AUTH_TOKEN_PATH")


def job_plan(
    python: str,
    url: str,
    command: Sequence[str],
    job_env: Mapping[str, str],
    env: Env,
    after: Path | None = None,
) -> ProcessPlan:
    """A process that stands for a job: it submits it, prints its log and takes its status.

    Ray logs ``job_env``, so secrets must not be in it.
    """
    argv = [python, str(_SUBMIT), "--address", url]
    argv += ["--runtime-env-json", json.dumps({"env_vars": {**job_env, **_PLAIN_LOGS}})]
    argv += ["--after", str(after)] if after else []
    return ProcessPlan("trainer", (*argv, "--", *command), env)


class RayHead:
    """Jobs inherit ``env`` and the caller's environment from the head, and see only ``gpus``."""

    def __init__(
        self,
        run: Run,
        python: str,
        env: Env,
        gpus: Sequence[Device],
        address: str = LOOPBACK,
        ranks: int = 0,
    ) -> None:
        """With no ``gpus``, Ray is told of one for each of ``ranks``, so that it places them."""
        slots = len(gpus) or ranks
        if slots and not gpus:
            absent = range(_NO_SUCH_GPU, _NO_SUCH_GPU + slots)
            env = {**env, "CUDA_VISIBLE_DEVICES": ",".join(map(str, absent))}
        self._run, self._python = run, python
        self._temp = run.placement.lease.scratch()
        if len(os.fsencode(self._temp)) > _LONGEST_TEMP_DIR:
            raise UnfitError(
                f"{self._temp} is too long for Ray's sockets; "
                "set TMPDIR to a writable path of at most 19 bytes"
            )
        self._home = run.job.environ.get("HOME") or str(Path.home())
        count = len(_PORT_FLAGS) + 1 + _WORKER_PORTS
        base = run.placement.lease.add_ports(range(count), host=address)
        ports = range(base, base + count)
        self._url = f"http://{join_host_port(LOOPBACK, base)}"
        self._client_env: Env = {
            **env,
            **dict.fromkeys(_OTHER_RAYS),
            # Its API runs any command, and ray.init("auto") finds a head by scanning processes.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        flags = {
            **dict(zip(_PORT_FLAGS, ports, strict=False)),
            "--min-worker-port": ports[-_WORKER_PORTS],
            "--max-worker-port": ports[-1],
            "--node-ip-address": address,
            "--dashboard-host": LOOPBACK,
            "--include-dashboard": "true",  # it serves the Jobs API
            "--temp-dir": self._temp,
            "--num-gpus": slots,
            "--num-cpus": slots + _SPARE_CPUS,
            "--object-store-memory": _OBJECT_STORE_BYTES,
        }
        argv = [python, "-m", "ray.scripts.scripts", "start", "--head", "--block"]
        argv += ["--log-color", "false"]
        argv += ["--no-monitor", "--disable-usage-stats"]
        argv += [str(item) for pair in flags.items() for item in pair]
        head_env = {
            **self._client_env,
            "DASHBOARD_METRIC_PORT": str(ports[len(_PORT_FLAGS)]),
            "RAY_TMPDIR": str(self._temp),
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            # Unless this is off, Ray swaps 127.0.0.1 for the address that has the default route.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0" if is_loopback(address) else "1",
            # With usage stats off, Ray still reports that they are, and asks three clouds'
            # metadata services where it runs unless ~/ray_bootstrap_config.yaml exists.
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",
            "HOME": str(self._temp),
            "PYTHONUSERBASE": run.job.environ.get("PYTHONUSERBASE") or f"{self._home}/.local",
        }
        self.plan = ProcessPlan(
            "ray", tuple(argv), head_env, url=self._url, ports=tuple(ports), gpus=tuple(gpus)
        )

    def job(self, command: Sequence[str], env: Mapping[str, str]) -> ProcessPlan:
        # Until the head has written this file, a job may join any Ray on the host.
        ready = self._temp / "ray_current_cluster"
        job_env = {"HOME": self._home, **env}
        return job_plan(self._python, self._url, command, job_env, self._client_env, ready)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Start the head without waiting for it. Its own logs end up in ``logs/ray/``."""
        (self._temp / "ray_bootstrap_config.yaml").write_text("{}\n")
        process = self._run.start(self.plan, may_finish=False)
        try:
            yield
        finally:
            self._run.watch.excuse(process)
            process.stop(grace=0)
            with contextlib.suppress(OSError):
                logs = self._temp / "session_latest/logs"
                shutil.copytree(logs, self._run.logs / "ray", copy_function=_copy_plain)


def _copy_plain(source: str, target: str) -> None:
    with Path(source).open(errors="replace") as lines, Path(target).open("w") as file:
        file.writelines(map(plain, lines))

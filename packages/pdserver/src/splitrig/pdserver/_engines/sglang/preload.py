"""Fast launch: interpreters that have imported SGLang, kept for every fleet of a rig."""

from collections.abc import Sequence
from pathlib import Path

from splitrig.envhelpers import Lease, Template
from splitrig.pdserver import hooks
from splitrig.pdserver._engines.sglang import unstarted_cuda
from splitrig.pdserver._engines.sglang.overlay import not_installed, write_overlay
from splitrig.pdserver._plan.process import Plugin, ProcessPlan

# Without these, importing numpy and pyarrow starts threads, which a forked process would lack.
_NO_THREADS = {"OPENBLAS_NUM_THREADS": "1", "JE_ARROW_MALLOC_CONF": "background_thread:false"}
_OF_NICS = ("NCCL_IB_HCA", "UCX_NET_DEVICES", "MC_GID_INDEX", "MC_IB_PORT")  # no import reads them
_READ_LATER = (  # nor these
    *("SGLANG_TCP_STORE_PORT", "SGLANG_DISAGG_STAGING_", "SGLANG_MOONCAKE_SEND_AUX_TCP"),
    "SGLANG_MOONCAKE_MAX_TRANSFER_BATCH_INDICES",
    "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR",
)
_MODULES: tuple[str, ...] = (
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.managers.scheduler",
    "sglang.srt.managers.tp_worker",
    "sglang.srt.models.registry",
    "sglang.srt.disaggregation.mooncake.conn",
    "sglang.srt.disaggregation.nixl.conn",
)


class Templates:
    """Keeps the templates: processes that have imported SGLang, from which engines fork.

    They run under ``lease``, which must outlast the fleets that fork from them.
    """

    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self._templates: dict[object, Template] = {}
        self._overlays: dict[object, str | None] = {}

    def overlay(self, plugins: Sequence[Plugin], foreign: bool) -> str | None:
        """Return a folder with the plugins that an interpreter lacks, if it lacks any.

        It lives here, not with a fleet, because a template keeps it on its import path.
        """
        key = (foreign, *((plugin.name, plugin.file) for plugin in plugins))
        if key not in self._overlays:
            folder = self.lease.scratch() / f"plugins-{len(self._overlays)}"
            if lacking := plugins if foreign else not_installed(plugins):
                write_overlay(folder, lacking, foreign=foreign)
            self._overlays[key] = str(folder) if lacking else None
        return self._overlays[key]

    def for_plan(self, plan: ProcessPlan, log: Path) -> tuple[Template, bool]:
        """Return a template that this engine can fork from, and whether it was started just now.

        SGLang reads many variables as it is imported. So engines share a template only when their
        environments agree, apart from the scratch folder, our own variables, a few that are read
        later, and which GPUs of one model they see, with those GPUs' NICs.
        """
        later = ("TMPDIR", "SPLITRIG_", *_READ_LATER, *(_OF_NICS if plan.nics else ()))
        env = {name: value for name, value in plan.env.items() if not name.startswith(later)}
        cards = tuple(gpu.name for gpu in plan.gpus)
        key = (plan.argv[0], cards, frozenset({**env, "CUDA_VISIBLE_DEVICES": None}.items()))
        known = self._templates.get(key)
        refused = (
            known and known.ready.done() and known.ready.exception()
        )  # a new one would fail too
        if known and (refused or known.process.poll() is None):
            return known, False
        env |= {**_NO_THREADS, "TMPDIR": str(self.lease.scratch())}
        env[hooks.RELEASE] = plan.env.get(hooks.RELEASE)
        modules = (f"{unstarted_cuda.__name__}:install", *_MODULES) if cards else _MODULES
        self._templates[key] = self.lease.preload("preload", plan.argv[0], modules, env, log)
        return self._templates[key], True

"""Fast launch: interpreters that have imported SGLang, kept for every fleet of a rig."""

import contextlib
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from splitrig.envhelpers import Lease, Process, Template, UnfitError
from splitrig.pdserver import hooks
from splitrig.pdserver._engines.sglang import fast_launch, unstarted_cuda
from splitrig.pdserver._engines.sglang.overlay import not_installed, write_overlay
from splitrig.pdserver._plan.process import Plugin, ProcessPlan

# Without these, importing numpy and pyarrow starts threads, which a forked process would lack.
NO_THREADS = {"OPENBLAS_NUM_THREADS": "1", "JE_ARROW_MALLOC_CONF": "background_thread:false"}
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

    They run under ``lease``, which must outlast the fleets that fork from them. With
    ``several_trees``, they fork in turn from one that has imported the libraries below SGLang.
    """

    def __init__(self, lease: Lease, several_trees: bool = False) -> None:
        self.lease, self._several_trees = lease, several_trees
        self._templates: dict[object, Template] = {}
        self._paths: dict[object, list[str]] = {}  # the PYTHONPATH of each
        self._overlays: dict[object, str | None] = {}
        self._turn = threading.Lock()

    def overlay(self, plugins: Sequence[Plugin], foreign: bool) -> str | None:
        """Return a folder with the plugins that an interpreter lacks, if it lacks any.

        It lives here, not with a fleet, because a template keeps it on its import path.
        """
        key = (foreign, *((plugin.name, plugin.file) for plugin in plugins))
        with self._turn:
            if key not in self._overlays:
                folder = self.lease.scratch() / f"plugins-{len(self._overlays)}"
                if lacking := plugins if foreign else not_installed(plugins):
                    write_overlay(folder, lacking, foreign=foreign)
                self._overlays[key] = str(folder) if lacking else None
        return self._overlays[key]

    def drop(self, tree: str) -> None:
        """Stop the templates that have imported the SGLang in this folder."""
        with self._turn:
            for key in [key for key, path in self._paths.items() if tree in path]:
                del self._paths[key]
                self._templates.pop(key).process.stop(grace=0)

    def for_plan(self, plan: ProcessPlan, log: Path) -> tuple[Template, list[Process]]:
        """Return a template that this engine can fork from, and the processes started for that.

        SGLang reads many variables as it is imported. So engines share a template only when their
        environments agree, apart from the scratch folder, our own variables, a few that are read
        later, and which GPUs of one model they see, with those GPUs' NICs.
        """
        later = ("TMPDIR", "SPLITRIG_", *_READ_LATER, *(_OF_NICS if plan.nics else ()))
        env = {name: value for name, value in plan.env.items() if not name.startswith(later)}
        cards = tuple(gpu.name for gpu in plan.gpus)
        first = (f"{unstarted_cuda.__name__}:install",) if cards else ()
        started = list[Process]()

        def template(
            modules: Sequence[str], own: Mapping[str, str | None], parent: Template | None = None
        ) -> Template:
            """Return the template with these modules and variables, starting it if need be."""
            variables = frozenset({**own, "CUDA_VISIBLE_DEVICES": None}.items())
            known = self._templates.get(key := (plan.argv[0], cards, modules, variables))
            refused = known and known.ready.done() and known.ready.exception()  # as would a new one
            if known and (refused or known.process.poll() is None):
                return known
            own = {**own, **NO_THREADS, "TMPDIR": str(self.lease.scratch())}
            own[hooks.RELEASE] = plan.env.get(hooks.RELEASE)
            new = self.lease.preload("preload", plan.argv[0], modules, own, log, parent)
            self._templates[key], self._paths[key] = new, _path(own)
            started.append(new.process)
            return new

        with self._turn:
            if self._several_trees:
                libraries = (*first, f"{fast_launch.__name__}:import_libraries")
                with contextlib.suppress(UnfitError):  # then SGLang's own import says why
                    return template(
                        _MODULES, env, template(libraries, _without_sglang(env))
                    ), started
            return template((*first, *_MODULES), env), started


def _path(env: Mapping[str, str | None]) -> list[str]:
    """Return the folders on an engine's PYTHONPATH."""
    return (env.get("PYTHONPATH") or "").split(os.pathsep)


def _without_sglang(env: Mapping[str, str | None]) -> dict[str, str | None]:
    """Return an engine's variables, without SGLang's own and without its tree on the path."""
    others = os.pathsep.join(own for own in _path(env) if not Path(own, "sglang").is_dir())
    kept = {name: value for name, value in env.items() if not name.startswith("SGLANG_")}
    return kept | {"PYTHONPATH": others or None}

"""Settles what a spec leaves open on this host: backend, NICs, address and way of launch."""

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass

from splitrig.envhelpers import InputError, UnfitError, host_address, pinned_address
from splitrig.pdserver._engines.sglang.install import Install, find_install
from splitrig.pdserver._fleet.spec import FleetSpec
from splitrig.rdma import Fabric, RdmaError, choose_fabric, read_inventory

_BACKEND_VARIABLE = "SGLANG_TEST_PD_DISAGG_BACKEND"
_INSTALL_HINT = "run it through ci/nox, install splitrig[engine], or name --engine-python"


@dataclass(frozen=True)
class Survey:
    address: str
    install: Install
    backend: str
    fabric: Fabric | None
    fork: bool
    notes: Mapping[str, str]  # topic -> what was chosen, and why
    warnings: tuple[str, ...]
    problems: tuple[str, ...]  # why the fleet cannot start here; it can still be planned


def survey(spec: FleetSpec, environ: Mapping[str, str], address: str | None = None) -> Survey:
    """Raises ``UnfitError`` when not even a plan can be made.

    A node of a cluster gives its ``address``. Without one, the host of a spec that names a
    cluster is its driver, and is asked only for what the router needs.
    """
    real = spec.engine == "sglang"
    install = find_install(spec.engine_python, spec.sglang_src, environ)
    if spec.ray_address and address is None:
        return Survey(
            address=pinned_address(environ) or "127.0.0.1",
            install=install,
            backend="",
            fabric=None,
            fork=False,
            notes={},
            warnings=(),
            problems=tuple(_router_problems(spec, install)),
        )
    release = install.release
    warnings, problems = [], []
    if real and install.version is None:
        problems.append(f"{install.python} has no SGLang: {_INSTALL_HINT}")
    elif real and install.version != release.version:
        warnings.append(f"SGLang {install.version} is unknown; treating it as {release.version}")
    if real and spec.device == "cpu" and not release.cpu:
        raise UnfitError(f"SGLang {release.version} cannot serve on a CPU; use 0.5.23 or later")
    if not spec.ray_address:
        problems += _router_problems(spec, install)

    fabric, over = _fabric(spec, environ)
    backend, why = _backend(spec, install, environ)
    if real and (problem := install.transfers.get(backend.removesuffix("_tcp"))):
        problems.append(f"{backend} does not load in {install.python}: {problem}{why}")
    if backend == "mooncake_tcp" and fabric:
        fabric, over = None, f"TCP, as {_BACKEND_VARIABLE} asks"
    if spec.require_rdma and fabric is None:
        raise UnfitError(f"RDMA is required, but KV would move over {over}")
    if backend == "mooncake" and fabric is None:
        backend = "mooncake_tcp"
    warnings += fabric.warnings if fabric else ()

    fork, launch = _launch(spec, install)
    return Survey(
        address=address
        or pinned_address(environ)
        or (host_address(environ) if fabric else "127.0.0.1"),
        install=install,
        backend=backend,
        fabric=fabric,
        fork=fork,
        notes={"transfer": f"{backend}{why}", "network": over, "launch": launch},
        warnings=tuple(warnings),
        problems=tuple(problems),
    )


def _router_problems(spec: FleetSpec, install: Install) -> list[str]:
    if spec.engine == "sim" or install.has_router or importlib.util.find_spec("sglang_router"):
        return []
    return [f"sglang-router is not installed: {_INSTALL_HINT}"]


def _backend(spec: FleetSpec, install: Install, environ: Mapping[str, str]) -> tuple[str, str]:
    if spec.transfer != "auto":
        return spec.transfer, ""
    if named := environ.get(_BACKEND_VARIABLE, "").strip():
        return named, f" (from {_BACKEND_VARIABLE})"
    problem = install.transfers["mooncake"]
    if problem and spec.engine == "sglang" and install.version:
        return "nixl", f" (Mooncake does not load: {problem})"
    return "mooncake", ""


def _fabric(spec: FleetSpec, environ: Mapping[str, str]) -> tuple[Fabric | None, str]:
    try:
        fabric = choose_fabric(read_inventory(environ=environ), environ)
    except RdmaError as error:
        raise InputError(str(error)) from error
    if not fabric.usable:
        if named := fabric.ib_device([]):
            return fabric, f"the RDMA devices that were named: {named}"
        return None, f"TCP: {fabric.reason}"
    if spec.engine == "sim":
        return None, "TCP: the simulator has no RDMA"
    if spec.device == "cpu" and not spec.require_rdma:
        return None, "TCP: a CPU fleet uses RDMA only when that is required"
    return fabric, f"RDMA: {fabric.reason}"


def _launch(spec: FleetSpec, install: Install) -> tuple[bool, str]:
    if spec.launch == "stock":
        return False, "stock, as asked"
    if spec.engine == "sim":
        return False, "stock: the simulator has nothing to preload"
    if spec.device != "cpu":
        return False, "stock: importing SGLang starts the CUDA driver, which a fork cannot use"
    shown = install.release.forks and install.version == install.release.version
    if spec.launch == "auto" and (not shown or install.source or install.commit):
        return False, "stock: fast launch has not been shown to give the same tokens on this SGLang"
    return True, "fast: engines fork from one process that has imported SGLang"

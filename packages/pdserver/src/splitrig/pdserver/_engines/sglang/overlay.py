"""Brings our SGLang plugins to an interpreter that lacks them, without installing into it."""

import importlib.metadata
import shutil
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import splitrig
from splitrig.pdserver import hooks
from splitrig.pdserver._plan.process import Plugin

GROUP = "sglang.srt.plugins"

_HERE = Path(__file__).parent
FLEET_PLUGINS = (
    Plugin("splitrig_hooks", Path(hooks.__file__), {}),
    Plugin("splitrig_admin", _HERE / "admin.py", {GROUP: "register"}),
    Plugin("splitrig_cpu", _HERE / "cpu/platform.py", {"sglang.srt.platforms": "activate"}),
    Plugin("splitrig_cpu_kernels", _HERE / "cpu/kernels", {}),
    Plugin("splitrig_cpu_stand_ins", _HERE / "cpu/stand_ins.py", {}),
    Plugin("splitrig_witness", _HERE / "elastic/witness.py", {}),
    Plugin("splitrig_fast_launch", _HERE / "fast_launch.py", {}),
    Plugin("splitrig_fleet", _HERE / "plugin.py", {GROUP: "register"}),
    Plugin("splitrig_loopback", _HERE / "loopback.py", {GROUP: "register"}),
    Plugin("splitrig_worker_app", _HERE / "worker_app.py", {}),
    Plugin("splitrig_unstarted_cuda", _HERE / "unstarted_cuda.py", {}),
)


def own_module(plugin: Plugin) -> str | None:
    """Return the real module name of a plugin that is part of splitrig, and None for a user's."""
    if plugin.top_level:
        return None
    file = plugin.file.resolve()
    for root in (Path(folder).resolve() for folder in splitrig.__path__):
        if file.is_relative_to(root):
            return ".".join(("splitrig", *file.relative_to(root).with_suffix("").parts))
    return None


def not_installed(plugins: Iterable[Plugin]) -> list[Plugin]:
    """Return the plugins that SGLang would not find in our own interpreter."""

    def installed(plugin: Plugin) -> bool:
        """Tell whether our interpreter has this plugin's module and entry points already."""
        points = (importlib.metadata.entry_points(group=group) for group in plugin.groups)
        found = all(plugin.name in each.names for each in points)
        return found and bool(plugin.groups or own_module(plugin))

    return [plugin for plugin in plugins if not installed(plugin)]


def write_overlay(folder: Path, plugins: Sequence[Plugin], *, foreign: bool = True) -> None:
    """Make ``folder`` a distribution that offers the plugins once it is on PYTHONPATH.

    Files and folders of splitrig keep their module names, so they import each other as they do
    here. Only a ``foreign`` interpreter gets copies of them.
    """
    # Of two distributions with one name, Python would find only the first.
    name = f"splitrig_overlay_{zlib.crc32(' '.join(plugin.name for plugin in plugins).encode())}"
    info = folder / f"{name}-0.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    groups = defaultdict(list)
    for plugin in plugins:
        module = own_module(plugin) or plugin.name
        if foreign or module == plugin.name:
            _copy(plugin.file, folder, module)
        for group, function in plugin.groups.items():
            groups[group].append(f"{plugin.name} = {module}:{function}\n")
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 0\n")
    (info / "entry_points.txt").write_text(
        "".join(f"[{group}]\n{''.join(lines)}" for group, lines in groups.items())
    )


def _copy(source: Path, folder: Path, module: str) -> None:
    """Copy a file or a package into the overlay under its dotted module name.

    The packages above it get empty ``__init__`` files, as the real ones import much more.
    """
    path = Path(*module.split("."))
    (folder / path).parent.mkdir(parents=True, exist_ok=True)
    for package in path.parents[:-2]:  # `splitrig` itself stays a namespace
        (folder / package / "__init__.py").touch()
    if source.is_dir():
        caches = shutil.ignore_patterns("__pycache__")
        shutil.copytree(source, folder / path, ignore=caches, dirs_exist_ok=True)
    else:
        shutil.copyfile(source, folder / f"{path}.py")

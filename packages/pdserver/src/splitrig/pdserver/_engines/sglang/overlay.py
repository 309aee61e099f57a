"""Brings our SGLang plugins to an interpreter that lacks splitrig, without installing into it."""

import shutil
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from splitrig.pdserver._fleet.plan import Plugin

_FILE = Path(__file__).with_name("plugin.py")
FLEET_PLUGINS = (
    Plugin("splitrig_cpu", _FILE, {"sglang.srt.platforms": "activate"}),
    Plugin("splitrig_fleet", _FILE, {"sglang.srt.plugins": "register"}),
    Plugin("splitrig_loopback", _FILE.with_name("loopback.py"), {"sglang.srt.plugins": "register"}),
    Plugin("splitrig_unstarted_cuda", _FILE.with_name("unstarted_cuda.py"), {}),
)


def write_overlay(folder: Path, plugins: Iterable[Plugin]) -> None:
    """Make ``folder`` a distribution that offers the plugins once it is on PYTHONPATH."""
    info = folder / "splitrig_overlay-0.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    groups = defaultdict(list)
    for plugin in plugins:
        shutil.copyfile(plugin.file, folder / f"{plugin.name}.py")
        for group, function in plugin.groups.items():
            groups[group].append(f"{plugin.name} = {plugin.name}:{function}\n")
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: splitrig-overlay\nVersion: 0\n")
    (info / "entry_points.txt").write_text(
        "".join(f"[{group}]\n{''.join(lines)}" for group, lines in groups.items())
    )

"""Finds the user's slime, Megatron-LM and interpreter. The defaults are those of slime's image."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from splitrig.envhelpers import InputError, UnfitError
from splitrig.flows._core.flags import flag

# option -> what it names, where slime's image has it, and an entry that it must hold
_CHECKOUTS = {
    "slime_dir": ("slime", Path("/root/slime"), "slime/utils/arguments.py"),
    "megatron_dir": ("Megatron-LM", Path("/root/Megatron-LM"), "megatron/training"),
}
_HAS_MODULE = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"
_PROBE_SECONDS = 120
_CPU_ADAPTER = Path(__file__).with_name("cpu")
_CPU_MODULES = ("torch", "sglang", "ray", "wandb", "pylatexenc")
_PATCHES = "docker/patch"
_TELLING = 30  # characters, from which on a line is unlikely to be there by chance


@dataclass(frozen=True)
class Installation:
    """The paths of slime, Megatron-LM and their interpreter, which need not exist in a dry run."""

    slime_dir: Path | None
    megatron_dir: Path | None
    slime_python: Path | None
    environ: Mapping[str, str]
    on_cpu: bool = False

    @property
    def slime(self) -> Path:
        """Return the directory of slime's checkout."""
        return self._checkout("slime_dir")

    @property
    def megatron(self) -> Path:
        """Return the directory of Megatron-LM's checkout."""
        return self._checkout("megatron_dir")

    @property
    def python(self) -> str:
        """Return slime's interpreter, or ``python3`` if none was found."""
        return self.interpreter or "python3"

    @property
    def pythonpath(self) -> str:
        """Return the two checkouts as a value for ``PYTHONPATH``."""
        return f"{self.slime}{os.pathsep}{self.megatron}"

    def variables(self, *folders: str | Path | None) -> dict[str, str]:
        """Return the environment of a process that runs slime, with ``folders`` on its path too.

        The user's own ``PYTHONPATH`` comes last. On a CPU, the path begins with the adapter that
        lets slime run without CUDA.
        """
        own = filter(None, self.environ.get("PYTHONPATH", "").split(os.pathsep))
        path = [_CPU_ADAPTER if self.on_cpu else None, self.pythonpath, *folders]
        path += [Path(entry).absolute() for entry in own]
        return {
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
            "PYTHONDONTWRITEBYTECODE": "1",  # the checkouts are the user's
        }

    @cached_property
    def interpreter(self) -> str | None:
        """Find slime's interpreter: the named one, ours on a CPU, or the first fit on PATH."""
        path = self.environ.get("PATH", "")
        if named := self.slime_python:
            if (python := shutil.which(named.expanduser(), path=path)) is None:
                raise InputError(f"--slime-python {named} is not a program")
            return str(Path(python).absolute())
        if self.on_cpu:
            return sys.executable
        # The first python3 is often ours: nox puts its own environment ahead of the image's.
        found = (shutil.which("python3", path=folder) for folder in path.split(os.pathsep))
        return next((python for python in found if python and self._has(python, "slime", "")), None)

    def lacks(self) -> list[str]:
        """Return a reason if a checkout is not at its default place.

        A checkout that the user named wrongly raises ``InputError``.
        """
        missing = []
        for option, (name, _, entry) in _CHECKOUTS.items():
            folder = self._checkout(option)
            if os.path.exists(folder / entry):  # noqa: PTH110 (Path's raises below a closed /root)
                continue
            if getattr(self, option):
                raise InputError(
                    f"{flag(option)} {folder} is no checkout of {name}: it has no {entry}"
                )
            missing.append(f"needs {name} in {folder} (or {flag(option)})")
        return missing[:1]

    def require(self, module: str) -> None:
        """Raise ``UnfitError`` unless the checkouts are usable and ``module`` is installed."""
        if missing := self.lacks():
            raise UnfitError(f"training with slime {' and '.join(missing)}")
        if unpatched := self._unpatched():
            raise UnfitError(unpatched)
        if (python := self.interpreter) is None:
            raise UnfitError(
                "no python3 on PATH has slime; name the one that does with --slime-python"
            )
        path = os.pathsep.join(filter(None, [self.pythonpath, self.environ.get("PYTHONPATH")]))
        for name in _CPU_MODULES if self.on_cpu else [module]:
            if not self._has(python, name, path):
                cure = "name slime's interpreter with --slime-python"
                if self.on_cpu:
                    cure = f"run it through ci/nox, install splitrig[engine,slime-cpu], or {cure}"
                raise UnfitError(f"{python} has no {name}; {cure}")

    def _unpatched(self) -> str | None:
        """Return an error message if Megatron-LM lacks slime's patch, or else None.

        A fork may have changed some of the lines that the patch adds, so half of them are enough.
        """
        patches = sorted((self.slime / _PATCHES).glob("*/megatron.patch"))
        if not patches or any(_mostly_in(patch, self.megatron) for patch in patches):
            return None
        latest = next((patch for patch in patches if patch.parent.name == "latest"), patches[-1])
        command = shlex.join(["git", "-C", str(self.megatron), "apply", "--3way", str(latest)])
        return f"{self.megatron} lacks slime's patch on Megatron-LM; apply it: {command}"

    def _checkout(self, option: str) -> Path:
        """Return the directory that an option names, or its default in slime's image."""
        folder: Path = getattr(self, option) or _CHECKOUTS[option][1]
        return folder.expanduser().absolute()

    def _has(self, python: str, module: str, pythonpath: str) -> bool:
        """Tell whether an interpreter can find a module, given this ``PYTHONPATH``."""
        try:
            done = subprocess.run(
                [python, "-c", _HAS_MODULE, module],
                env={**self.environ, "PYTHONPATH": pythonpath},
                cwd="/",
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_PROBE_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired):
            return False
        return done.returncode == 0


def _mostly_in(patch: Path, tree: Path) -> bool:
    """Tell whether a source tree has at least half of the long lines that a patch adds."""
    found, text = [], ""
    for line in patch.read_text(errors="replace").splitlines():
        if line.startswith("+++ b/"):
            file = tree / line.removeprefix("+++ b/")
            text = file.read_text(errors="replace") if file.is_file() else ""
        elif line.startswith("+") and len(added := line[1:].strip()) >= _TELLING:
            found.append(added in text)
    return 2 * sum(found) >= len(found)

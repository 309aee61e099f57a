"""Finds the user's slime, Megatron-LM and interpreter. The defaults are those of slime's image."""

import os
import shutil
import subprocess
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


@dataclass(frozen=True)
class Installation:
    """Where it is, or for a dry run where it would be."""

    slime_dir: Path | None
    megatron_dir: Path | None
    slime_python: Path | None
    environ: Mapping[str, str]

    @property
    def slime(self) -> Path:
        return self._checkout("slime_dir")

    @property
    def megatron(self) -> Path:
        return self._checkout("megatron_dir")

    @property
    def python(self) -> str:
        return self.interpreter or "python3"

    @property
    def pythonpath(self) -> str:
        return f"{self.slime}{os.pathsep}{self.megatron}"

    @property
    def extended_pythonpath(self) -> str:
        return os.pathsep.join(filter(None, [self.pythonpath, self.environ.get("PYTHONPATH")]))

    @cached_property
    def interpreter(self) -> str | None:
        path = self.environ.get("PATH", "")
        if named := self.slime_python:
            if (python := shutil.which(named.expanduser(), path=path)) is None:
                raise InputError(f"--slime-python {named} is not a program")
            return str(Path(python).absolute())
        # The first python3 is often ours: nox puts its own environment ahead of the image's.
        found = (shutil.which("python3", path=folder) for folder in path.split(os.pathsep))
        return next((python for python in found if python and self._has(python, "slime", "")), None)

    def lacks(self) -> list[str]:
        """The first checkout that is not where the image has it. A wrong named one raises."""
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
        """Raise ``UnfitError`` unless it is there and its interpreter has ``module``."""
        if missing := self.lacks():
            raise UnfitError(f"the slime profile {' and '.join(missing)}")
        if (python := self.interpreter) is None:
            raise UnfitError(
                "no python3 on PATH has slime; name the one that does with --slime-python"
            )
        if not self._has(python, module, self.extended_pythonpath):
            raise UnfitError(
                f"{python} has no {module}; name slime's interpreter with --slime-python"
            )

    def _checkout(self, option: str) -> Path:
        folder: Path = getattr(self, option) or _CHECKOUTS[option][1]
        return folder.expanduser().absolute()

    def _has(self, python: str, module: str, pythonpath: str) -> bool:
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

"""Asks slime whether it takes a run's flags, and remembers a yes, as asking is slow."""

import contextlib
import hashlib
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from splitrig.envhelpers import InputError, Secrets, UnfitError
from splitrig.envhelpers._siblings import masked
from splitrig.flows._assets.models import derived_folder
from splitrig.flows._training.base import TrainFlags, as_argv
from splitrig.flows._training.slime.installation import Installation

_SCRIPT = Path(__file__).with_name("flag_check.py")
_SECONDS = 900


@dataclass
class Recipe:
    """slime's flags, with nothing in them that differs from one run to the next."""

    found: Installation
    flags: TrainFlags
    variables: Mapping[str, str]
    names_files: bool  # of the user's, which may have changed since slime was last asked

    def __post_init__(self) -> None:
        self._taken = False

    @property
    def argv(self) -> tuple[str, ...]:
        """Return the command that checks the flags."""
        return (self.found.python, str(_SCRIPT), *as_argv(self.flags))

    @property
    def is_taken(self) -> bool:
        """Tell whether this very slime is known to take these flags."""
        return self._taken or (not self.names_files and self._mark.exists())

    def check(self) -> None:
        """Raise ``InputError`` if slime refuses the flags, or ``UnfitError`` if it does not load.

        It is shown no GPU, since none has been leased.
        """
        if self.is_taken:
            return
        env = {**self.found.environ, **self.variables, "CUDA_VISIBLE_DEVICES": ""}
        try:
            done = subprocess.run(
                self.argv,
                env=env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise UnfitError(
                f"slime could not be asked about its flags: {type(error).__name__}"
            ) from None
        if done.returncode:
            masked(self.argv, found=(secrets := Secrets.inherited(env)))
            last = secrets.scrub(done.stderr.strip().rpartition("\n")[2])
            raise InputError(last) if done.returncode == 2 else UnfitError(last)
        self.remember()

    def remember(self) -> None:
        """Note that slime takes these flags."""
        self._taken = True
        with contextlib.suppress(OSError):  # then the next run asks again
            self._mark.parent.mkdir(parents=True, exist_ok=True)
            self._mark.touch()

    @cached_property
    def _mark(self) -> Path:
        """Return the empty file whose name stands for the command and the checkouts' sources."""
        folders = self.found.slime / "slime", self.found.megatron / "megatron"
        files = sorted([_SCRIPT, *(file for folder in folders for file in folder.rglob("*.py"))])
        facts = self.argv, self.variables, [(file, file.lstat().st_mtime_ns) for file in files]
        key = hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]
        return derived_folder("slime-flags-v1") / key

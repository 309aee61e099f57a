"""The flag ``--against``: the tree to compare with, and the probes on what has changed since."""

import contextlib
import json
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from splitrig.conformance._plugin import probes
from splitrig.conformance._trees.change import Change, change_between
from splitrig.conformance._trees.git import Checkout
from splitrig.conformance._trees.released import VERSION, fetch_release
from splitrig.envhelpers import InputError
from splitrig.flows import Part, Run
from splitrig.pdserver.seams import Install, Plugin, find_install

CHECKS = ("change_reached", "compared")


@dataclass
class Against(Part):
    """The *baseline*, which is the SGLang that a run compares its own with."""

    against: Annotated[
        str | None,
        "The SGLang to compare with: a git revision, a checkout, an interpreter or a released "
        "version. Faults that it has too do not fail.",
    ] = None
    require_reach: Annotated[
        float | None,
        Option(min=0, max=100, metavar="PERCENT", help="Fail if less of the change was executed."),
    ] = None

    def __post_init__(self) -> None:
        # `prepare` sets these: the baseline's fields of a `FleetSpec`, its facts, and its name.
        self.tree: dict[str, Any] = {}
        self.install: Install | None = None
        self.label, self.change = "", Change()
        self.places = self.job.work / "hits" / "places.json"

    def fleet(self) -> dict[str, Any]:
        env = {probes.PLACES: str(self.places)} if self.against else {}
        return {"prefill_env": env, "decode_env": env}

    def validate(self) -> None:
        if self.against is not None:
            _ = self._source
        elif self.require_reach is not None:
            raise InputError("--require-reach needs --against, which says what has changed")

    def unchosen_checks(self) -> tuple[str, ...]:
        return () if self.against else CHECKS

    def runs_several_trees(self) -> bool:
        return bool(self.against)

    def plugins(self) -> list[Plugin]:
        groups = {"sglang.srt.plugins": "register"}
        ours = Plugin("sitecustomize", Path(probes.__file__), groups, top_level=True)
        return [ours] if self.against else []

    def prepare(self, progress: Callable[[str], None]) -> None:
        """Fetch or check out the baseline, and write down where the engines are to be probed."""
        if not self.against:
            return
        kind, found = self._source
        spec, environ, self.label = self.job.spec, self.job.environ, self.against
        self.tree = {"sglang_src": found}
        if kind == "interpreter":
            self.tree = {"engine_python": found, "sglang_src": None}
        elif kind == "version":
            self.tree["sglang_src"] = fetch_release(found, self._ours.python, environ, progress)
        if not self.job.work.exists():  # no run is being prepared
            return
        package = Path(self._ours.path or "")
        if kind == "commit":
            self.tree["sglang_src"] = Checkout(package).clone(self.job.work / "baseline", found)
            self.label = Checkout(package).describe(found)
        python = self.tree.get("engine_python", spec.engine_python)
        self.install = find_install(python, self.tree["sglang_src"], environ)
        progress(f"comparing the source with that of {self.label}")
        self.change = change_between(Path(self.install.path or ""), package)
        places = [(str(package / own.file), own.line, own.column) for own in self.change.statements]
        self.places.parent.mkdir()
        self.places.write_text(json.dumps(places))

    @contextlib.contextmanager
    def started(self, run: Run) -> Iterator[None]:
        """Remove the baseline's clone in the end, which a failed run would otherwise keep."""
        try:
            yield
        finally:
            shutil.rmtree(run.work / "baseline", ignore_errors=True)

    @cached_property
    def _ours(self) -> Install:
        """The SGLang under test."""
        spec = self.job.spec
        return find_install(spec.engine_python, spec.sglang_src, self.job.environ)

    @cached_property
    def _source(self) -> tuple[str, str]:
        """The kind of thing that ``--against`` names, and its path, commit or version."""
        given, environ = self.against or "", self.job.environ
        path, ours = Path(given).expanduser().absolute(), self._ours
        # A checkout has folders such as `test` and `docs`, which may also be names of branches.
        commit = ours.commit and ours.path and given and Checkout(Path(ours.path)).commit(given)
        if commit:
            return "commit", commit
        if given and path.is_dir():
            find_install(ours.python, path, environ)
            return "checkout", str(path)
        if path.is_file():
            if not find_install(path, None, environ).path:
                raise InputError(f"{given} has no SGLang; give --against a python that has it")
            return "interpreter", str(path)
        if version := VERSION.fullmatch(given):
            return "version", version[1]
        why = (
            f"nor a revision of {ours.path}; fetch it, if the clone is shallow"
            if ours.commit
            else "and the SGLang under test is in no git checkout; name one with --sglang-src"
        )
        raise InputError(f"--against {given!r:.200} is no folder, interpreter or version, {why}")

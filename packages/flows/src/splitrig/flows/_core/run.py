"""A run in progress, as a flow sees it."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from splitrig.envhelpers import Device, Guardian, Lease, Process
from splitrig.flows._core.flow import Job
from splitrig.flows._record.store import Record
from splitrig.pdserver._engines.sglang.argv import ProcessPlan
from splitrig.pdserver._engines.sglang.preload import Templates
from splitrig.pdserver._fleet.watch import Watch
from splitrig.pdserver._placement.site import start_process

if TYPE_CHECKING:
    from splitrig.pdserver._placement.ray.reserve import Cluster


class Run:
    """In a dry run the directories are only named, and nothing may be started."""

    def __init__(
        self,
        job: Job,
        record: Record,
        guardian: Guardian,
        lease: Lease,
        gpus: Mapping[str, tuple[Device, ...]],
        model: Path | None,
        cluster: "Cluster | None" = None,
    ) -> None:
        self.job, self.options, self.profile = job, job.options, job.profile
        self.guardian, self.lease, self.gpus = guardian, lease, gpus
        self.dir = record.dir
        self.logs = record.dir / "logs"
        self.work = work_dir(record)  # for large files; removed when the run passes
        self.cluster = cluster  # with one, `gpus` and `lease` are only this host's own
        self._record = record
        self.watch = Watch(self.add)
        self.templates = Templates(lease)
        self._model = model

    @property
    def model(self) -> Path:
        assert self._model is not None, "this flow names no model"
        return self._model

    def add(self, event: dict[str, Any]) -> None:
        """Record an event. One about a process on another host is labelled with that host."""
        name = event.get("name") or event.get("process")
        if self.cluster and name in self.cluster.homes:
            event = {**event, "host": self.cluster.homes[name].name}
        self._record.add(event)

    def step(self, text: str) -> None:
        """Begin the next step. The terminal shows it, and the result times it."""
        self.watch.emit("step", text=text)

    def see(self, key: str, value: Any) -> None:
        """Record an observation for the checks. A later one of the same key replaces it."""
        self.watch.emit("seen", key=key, value=value)

    def note(self, topic: str, text: str) -> None:
        """Record a choice and its reason."""
        self.watch.emit("note", topic=topic, text=text)

    def warn(self, text: str) -> None:
        self.watch.emit("warning", text=text)

    def simulated(self, part: str) -> None:
        """Mark the verdict as resting on a stand-in. Engines and GPUs are marked already."""
        self.watch.emit("simulated", part=part)

    def expect(self, check: str) -> None:
        """Add one of the shared checks to this run."""
        self.watch.emit("expect", check=check)

    def start(self, plan: ProcessPlan, *, may_finish: bool = True) -> Process:
        """Start a process. Its death, other than by status 0 if it may finish, ends the run."""
        return start_process(self.lease, plan, self.logs, self.watch, may_finish=may_finish)


def work_dir(record: Record) -> Path:
    return record.dir / "work"

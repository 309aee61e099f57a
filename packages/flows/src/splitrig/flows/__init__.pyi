from ._core.discovery import list_flows
from ._core.evidence import Finding
from ._core.flow import Flow, flow
from ._core.job import Job
from ._core.part import Part
from ._core.profiles import Profile
from ._core.run import Run
from ._training.base import Trainer
from ._training.reports import Adam, Sample, Training
from ._training.schedule import Schedule

__all__ = [
    "Adam",
    "Finding",
    "Flow",
    "Job",
    "Part",
    "Profile",
    "Run",
    "Sample",
    "Schedule",
    "Trainer",
    "Training",
    "flow",
    "list_flows",
]

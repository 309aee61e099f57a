from ._core.discovery import list_flows
from ._core.evidence import Finding
from ._core.flow import flow
from ._core.job import Job, Part
from ._core.profiles import Profile
from ._core.run import Run
from ._trainers.base import Trainer

__all__ = ["Finding", "Job", "Part", "Profile", "Run", "Trainer", "flow", "list_flows"]

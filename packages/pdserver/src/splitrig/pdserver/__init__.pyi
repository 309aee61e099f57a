from ._fleet.client import Client, Generation, RequestError
from ._fleet.fleet import Fleet
from ._fleet.member import Member
from ._fleet.rig import Rig, attach_fleet, start_fleet
from ._fleet.spec import FleetSpec
from ._fleet.watch import FleetError, MemberDied

__all__ = [
    "Client",
    "Fleet",
    "FleetError",
    "FleetSpec",
    "Generation",
    "Member",
    "MemberDied",
    "RequestError",
    "Rig",
    "attach_fleet",
    "start_fleet",
]

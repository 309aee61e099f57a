"""Choose RDMA NICs and GIDs from a machine's real topology.

``read_inventory`` gathers facts; ``choose_fabric`` turns them into a ``Fabric``, which answers
with flags and variables and says why.
"""

from splitrig.rdma._diagnose import diagnose_log
from splitrig.rdma._fabric import Fabric, choose_fabric, read_counters
from splitrig.rdma._inventory import Inventory, RdmaError
from splitrig.rdma._snapshot import make_snapshot, replay_snapshot
from splitrig.rdma._sysfs import read_inventory

__all__ = [
    "Fabric",
    "Inventory",
    "RdmaError",
    "choose_fabric",
    "diagnose_log",
    "make_snapshot",
    "read_counters",
    "read_inventory",
    "replay_snapshot",
]

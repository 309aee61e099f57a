"""NCCL topology files, in which clouds publish the PCI tree that their hypervisor hides."""

from pathlib import Path
from xml.etree.ElementTree import ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser

from splitrig.rdma._inventory import Place, RdmaError, Topology, bus_id
from splitrig.rdma._text import read_text

LIMIT_MIB = 1
MAX_DEPTH = 32
MAX_DEVICES = 4096


def read_topology(path: str) -> Topology:
    what = f"the topology file {path}"
    try:
        builder = _Builder(what)
        parser = DefusedXMLParser(target=builder)
        parser.feed(read_text(path, what, LIMIT_MIB))
        parser.close()
    except ParseError as error:
        problem = f"{what} is not well-formed XML: {error}"
    except DefusedXmlException:
        problem = f"{what} declares XML entities, which NCCL's format does not have"
    except RdmaError as error:
        problem = str(error)
    else:
        return Topology(Path(path).name, tuple(builder.places))
    raise RdmaError(f"{problem}. Correct NCCL_TOPO_FILE, or unset it to go by sysfs alone.")


class _Builder:
    """Turns nested ``<cpu>`` and ``<pci>`` elements into paths while the parser runs."""

    def __init__(self, what: str) -> None:
        self.what = what
        self.open: list[Place] = []
        self.places: list[Place] = []

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        if not self.open and tag != "system":
            raise RdmaError(f"{self.what} starts with <{tag:.40}>; NCCL's format has <system>")
        if len(self.open) == MAX_DEPTH:
            raise RdmaError(f"{self.what} is nested deeper than the limit of {MAX_DEPTH} levels")
        place = self.open[-1] if self.open else Place()
        if tag == "cpu":
            place = Place(numa=self.numa(attributes.get("numaid", "-1")))
        elif tag == "pci":
            place = self.add(place, attributes.get("busid", ""))
        self.open.append(place)

    def end(self, tag: str) -> None:
        self.open.pop()

    def numa(self, text: str) -> int | None:
        try:
            number = int(text)
        except ValueError:
            raise RdmaError(f"{self.what} has numaid {text[:40]!r}, not a number") from None
        return number if number >= 0 else None

    def add(self, parent: Place, text: str) -> Place:
        address = bus_id(text)
        if address is None:
            raise RdmaError(f"{self.what} has busid {text[:40]!r}, not one like 0000:1a:00.0")
        if len(self.places) == MAX_DEVICES:
            raise RdmaError(f"{self.what} lists more than the limit of {MAX_DEVICES} devices")
        # The format leaves out host bridges and the port above each device, which sysfs shows.
        # Numbering them keeps apart the made-up switches that some files give one address.
        number = len(self.places)
        above = parent.path or (f"host{number}",)
        place = Place((*above, f"port{number}", address), parent.numa)
        self.places.append(place)
        return place

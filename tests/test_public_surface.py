"""Pins what programs may rely on. A line may be added to the list, and never taken from it."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import typer

from splitrig.flows._cli import build_app
from splitrig.flows._core.flow import all_flows

LISTED = Path(__file__).with_name("public_surface.txt")
MODULES = (
    *("envhelpers", "envhelpers.compat", "pdserver", "pdserver.compat"),
    *("probes", "rdma", "rdma.compat", "weightsync"),
)
# Classes that users build themselves. Instances of the others are handed to them.
BUILT = {
    "Client",
    "DeviceMemoryMonitor",
    "FleetSpec",
    "Guardian",
    "Handoff",
    "MemoryMonitor",
    "Rig",
}


def parameters(function):
    signature = inspect.signature(function)
    bare = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def members(path, kind):
    if issubclass(kind, Exception):
        yield f"{path}({kind.__base__.__name__})"
        return
    yield path + (parameters(kind) if kind.__name__ in BUILT else "")
    fields = {f.name for f in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    for name in sorted(fields | vars(kind).keys()):
        if not name.startswith("_"):
            value = getattr(kind, name, None)
            yield f"{path}.{name}" + (parameters(value) if inspect.isroutine(value) else "")


def commands(path, command):
    yield path
    for parameter in command.params:
        described = str(parameter.type_descriptor.annotation)
        choices = "|".join(re.findall(r"'(\w[\w-]*)'", described) if "Literal" in described else ())
        yield f"{path} {'/'.join(parameter.opts)} {choices}".strip()
    for name, below in sorted(getattr(command, "commands", {}).items()):
        yield from commands(f"{path} {name}", below)


def surface():
    for short in MODULES:
        module = importlib.import_module(f"splitrig.{short}")
        for name in sorted(module.__all__):
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            if inspect.isclass(value):
                yield from members(path, value)
            else:
                yield path + parameters(value)
    yield from commands("splitrig", typer.main.get_command(build_app()))
    for flow in all_flows():
        yield from (f"flow {flow.name} --profile {profile}" for profile in flow.profiles)
        yield from (f"flow {flow.name} checks {check}" for check in flow.checks)


def test_the_public_surface_is_the_listed_one():
    assert list(surface()) == LISTED.read_text().splitlines()


def test_every_other_module_is_private():
    packages = Path(__file__).parents[1] / "packages"
    found = (path for path in packages.glob("*/src/splitrig/*/*") if path.name != "py.typed")
    public = {f"{p.parent.name}.{p.stem}" for p in found if not re.match(r"[_.]", p.name)}
    assert public == {name for name in MODULES if "." in name}


if __name__ == "__main__":  # writes the list anew; read its diff for lines that went
    LISTED.write_text("".join(f"{line}\n" for line in surface()))

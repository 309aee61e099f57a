"""The functions that start servers, as a class's modules have imported them."""

import subprocess
import sys
from types import ModuleType


def modules_of(cls: type) -> list[ModuleType]:
    """Those of the class, its bases and its mixins."""
    names = dict.fromkeys(base.__module__ for base in cls.__mro__)
    return [sys.modules[name] for name in names if name in sys.modules]


def importing_sglangs_launcher(cls: type) -> list[ModuleType]:
    """The modules whose ``popen_launch_pd_server`` is SGLang's own."""

    def origin(module: ModuleType) -> str:
        return getattr(vars(module).get("popen_launch_pd_server"), "__module__", "")

    return [module for module in modules_of(cls) if origin(module).startswith("sglang.")]


def other_launcher(cls: type) -> str | None:
    """A name by which the class may start a server that we neither plan nor see."""
    for module in modules_of(cls):
        for name, value in vars(module).items():
            if name == "popen_launch_server" or value is subprocess or value is subprocess.Popen:
                return name
    return None

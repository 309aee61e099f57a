"""``python boot.py MODULE ARGS``: run a sibling's ``main`` without importing splitrig."""

import sys

if __name__ == "__main__":
    package = type(sys)("_splitrig_guard")
    package.__path__ = [__file__.rpartition("/")[0]]
    sys.modules[package.__name__] = package
    if sys.path[0].endswith("/_guard"):
        sys.path[0] = ""
    __import__(f"{package.__name__}.{sys.argv[1]}", fromlist=["main"]).main(*sys.argv[2:])

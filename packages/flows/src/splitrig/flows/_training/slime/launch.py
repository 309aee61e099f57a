"""Import one of slime's training scripts, and run it once the engines are ready.

This file is run by its path in slime's interpreter, with the script and its arguments. slime calls
the engines as it parses those, but its imports need not wait for that.
"""

import gc
import importlib
import os
import runpy
import sys
import time
from pathlib import Path

GO = "SPLITRIG_SLIME_GO"  # the file that says that the engines are ready
FORKS = "SPLITRIG_SLIME_FORKS"  # on a CPU: the socket of the process that Ray's workers fork from


def main() -> None:
    """Run the script as Python would have, apart from the wait after its imports."""
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).parent)
    gc.disable()  # it would take a fifth of the imports' time
    runpy.run_path(sys.argv[0])  # not as __main__, so this only imports
    importlib.import_module("slime.backends.megatron_utils.arguments")
    if address := os.environ.get(FORKS):
        importlib.import_module("splitrig_forks").serve(address)
    gc.freeze()
    gc.enable()
    while not Path(os.environ[GO]).exists():
        time.sleep(0.05)
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()

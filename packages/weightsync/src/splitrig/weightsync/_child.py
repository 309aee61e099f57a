"""``python -m splitrig.weightsync._child BASE SOURCE LOCAL VERSION``: one pull, for the plugin."""

import sys

from splitrig.weightsync import DeltaError, pull

if __name__ == "__main__":
    base, source, local, version = sys.argv[1:]
    try:
        pull(base, source, local, int(version))
    except DeltaError as error:
        sys.exit(str(error))

"""The private names that splitrig's other packages use."""

from splitrig.weightsync._assemble import assemble
from splitrig.weightsync._checkpoint import COMPUTED, Checkpoint, read_checkpoint
from splitrig.weightsync._delta import read_version, version_dir
from splitrig.weightsync._io import read_object
from splitrig.weightsync._sglang_plugin import plugin_file

__all__ = [
    "COMPUTED",
    "Checkpoint",
    "assemble",
    "plugin_file",
    "read_checkpoint",
    "read_object",
    "read_version",
    "version_dir",
]

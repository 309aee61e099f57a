"""The plugin that keeps listeners on loopback. ``e2e`` holds it against Mooncake and torch."""

import subprocess
import sys

import pytest

# Python's own socket module stands for a library that binds every interface.
BIND = """
import _socket, os, socket, sys
from splitrig.pdserver._engines.sglang.loopback import binding_to

def bound():
    with socket.socket(socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET) as server:
        server.bind((sys.argv[1], 0))
        return server.getsockname()[0]

library = os.path.realpath(getattr(_socket, "__file__", sys.executable))
try:
    before = bound()
except OSError:
    sys.exit(77)
with binding_to(sys.argv[2], os.path.dirname(library)) as confined:
    within = bound()
assert bound() == before
print(within) if confined else sys.exit(77)
"""


@pytest.mark.parametrize(
    ("asked", "host", "got"),
    [
        ("0.0.0.0", "127.0.0.1", "127.0.0.1"),
        ("127.0.0.2", "127.0.0.1", "127.0.0.2"),
        ("::", "127.0.0.1", "::ffff:127.0.0.1"),
    ],
)
def test_a_library_binds_loopback_within_the_block(asked, host, got):
    done = subprocess.run([sys.executable, "-c", BIND, asked, host], capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip("no IPv6, or a Python whose offset table is read-only")
    assert (done.stdout.strip(), done.stderr) == (got, "")

"""The ``cuda_leak_check`` fixture. It does nothing to a test that does not ask for it."""

from collections.abc import Iterator

import pytest

from splitrig import probes


@pytest.fixture
def cuda_leak_check() -> Iterator[None]:
    """Fail if the test leaves shared memory open or mapped, or memory registered with CUDA."""
    try:
        with probes.leak_check():
            yield
    except probes.LeakError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None

import pytest


@pytest.fixture(autouse=True, scope="session")
def _not_in_ci():
    """Runs that the tests start are not the CI job's own run."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("CI", "GITHUB_STEP_SUMMARY", "SPLITRIG_OWNER_PID"):
            patch.delenv(name, raising=False)
        yield

import pytest

# A pass of one of these sessions means that all of its tests ran.
NEVER_SKIPPED = {"e2e", "install", "multi_host", "planted", "slime"}


@pytest.fixture(autouse=True, scope="session")
def _not_in_ci():
    """Runs that the tests start are not the CI job's own run."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("CI", "GITHUB_STEP_SUMMARY", "SPLITRIG_OWNER_PID"):
            patch.delenv(name, raising=False)
        yield


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _fail_a_skip((yield), {mark.name for mark in item.iter_markers()})


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    """A file that skips itself shows no marks, so the session's own choice stands for them."""
    return _fail_a_skip((yield), {collector.config.getoption("markexpr")})


def _fail_a_skip(report, marks):
    if report.skipped and not hasattr(report, "wasxfail") and marks & NEVER_SKIPPED:
        path, line, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = (
            f"this host is unfit: {reason.removeprefix('Skipped: ')}\n"
            f"{path}:{line}: no {min(marks & NEVER_SKIPPED)} test may be skipped"
        )
    return report

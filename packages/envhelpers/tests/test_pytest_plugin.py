import os
import subprocess
import sys
import textwrap
from xml.etree import ElementTree

import pytest

from splitrig.envhelpers import Guardian, visible_devices
from splitrig.envhelpers._testing import per_test
from splitrig.envhelpers._vendors.masks import MASK_VARIABLES

PRELUDE = """
import os, time, pytest
from splitrig.envhelpers import holders, visible_devices
from splitrig.envhelpers._vendors.sim import take_memory

kept = []

def take(gib):
    return take_memory(visible_devices()[0].uuid, gib << 30, os.environ)
"""


@pytest.fixture
def environ(tmp_path):
    own = {k: v for k, v in os.environ.items() if k not in MASK_VARIABLES and "PYTEST" not in k}
    return own | {
        "SPLITRIG_LOCK_DIR": str(tmp_path / "locks"),
        "SPLITRIG_SIM_GPUS": "3",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }


def run_pytest(folder, environ, source, *settings):
    """Returns the output, and each test's JUnit element."""
    (folder / "test_it.py").write_text(PRELUDE + textwrap.dedent(source))
    command = [sys.executable, "-m", "pytest", "-p", "splitrig.envhelpers._testing.pytest_plugin"]
    command += ["--strict-markers", "-Werror", "--junitxml=out.xml", "-ogpus_leak_timeout=0.05"]
    command += [f"-o{setting}" for setting in settings]
    done = subprocess.run(command, cwd=folder, env=environ, capture_output=True, text=True)
    cases = ElementTree.parse(folder / "out.xml").iter("testcase")
    return done.stdout + done.stderr, {case.get("name"): case for case in cases}


def outcomes(cases):
    return {
        name: next((part.tag for part in case if part.tag != "properties"), "passed")
        for name, case in cases.items()
    }


def test_marked_tests_get_a_lease_and_a_split_and_others_get_nothing(tmp_path, environ):
    source = """
        @pytest.fixture
        def mask():
            return os.environ.get("CUDA_VISIBLE_DEVICES")

        @pytest.mark.gpus(prefill=1, decode=1)
        def test_split(mask, gpu_split):
            assert mask == "2,1"
            assert {r: [d.index for d in own] for r, own in gpu_split.items()} == {
                "prefill": [2], "decode": [1]}
            assert all("test_split" in holder for holder in holders().values())
            assert len(holders()) == 2

        @pytest.mark.parametrize("n", [pytest.param(1, marks=pytest.mark.gpus(1)), 2])
        def test_some(n, request):
            assert (len(visible_devices()), len(holders())) == (n, 2 - n)
            assert ("_splitrig_gpus" in request.fixturenames) == (n == 1)

        @pytest.mark.gpus(3)
        def test_too_many(): pass

        @pytest.mark.gpus("two")
        def test_wrong_mark(): pass

        def test_no_mark(gpu_split): pass
    """
    output, cases = run_pytest(tmp_path, environ | {"CUDA_VISIBLE_DEVICES": "2,1"}, source)
    assert outcomes(cases) == {
        "test_split": "passed",
        "test_some[1]": "passed",
        "test_some[2]": "passed",
        "test_too_many": "skipped",
        "test_wrong_mark": "error",
        "test_no_mark": "error",
    }, output
    assert "1 missing" in cases["test_too_many"].find("skipped").get("message")
    assert cases["test_some[2]"].find("properties") is None


@pytest.mark.parametrize(("gpus", "next_gets"), [(1, 0), (2, 1)])
def test_the_test_that_leaks_fails_and_the_next_does_not(tmp_path, environ, gpus, next_gets):
    source = f"""
        @pytest.fixture
        def model():
            with take(30):
                yield

        @pytest.mark.gpus(1)
        def test_tidy(model): pass

        @pytest.mark.gpus(1)
        def test_leaky():
            kept.append(take(70))

        @pytest.mark.gpus(1)
        def test_next(gpu_split):
            assert gpu_split["all"][0].index == {next_gets}
    """
    environ["SPLITRIG_SIM_GPUS"] = str(gpus)
    output, cases = run_pytest(tmp_path, environ, source, "gpus_lease_timeout=5")
    expected = {"test_tidy": "passed", "test_leaky": "error", "test_next": "passed"}
    assert outcomes(cases) == expected, output
    assert "3 passed, 1 error in" in output
    assert "70.0 GiB did not come back on GPU 0" in output
    assert "(75161927680 bytes) by pid" in output
    assert "test_it.py::test_leaky: 71680 (simulated)" in output
    recorded = {p.get("name"): p.get("value") for p in cases["test_leaky"].iter("property")}
    assert recorded == {"gpu_peak_mib": "71680", "gpu_simulated": "True"}


def test_other_plugins_and_a_projects_own_names_work_as_without_us(tmp_path, environ):
    (tmp_path / "twice.py").write_text(
        "from _pytest.runner import runtestprotocol\n"
        "def pytest_runtest_protocol(item, nextitem):\n"
        "    runtestprotocol(item, False, nextitem)\n"
        "    return runtestprotocol(item, True, nextitem)\n"
    )
    source = """
        @pytest.fixture
        def gpu_split():
            return "mine"

        @pytest.mark.gpus(1)
        def test_second_attempt(gpu_split):
            kept.append(os.environ["SPLITRIG_LEASE"])
            assert (len(set(kept)), gpu_split) == (2, "mine")

        def test_odd_property(request):
            request.node.user_properties.append((["a", "list"], 1))
    """
    output, _ = run_pytest(tmp_path, environ | {"PYTEST_ADDOPTS": "-p twice"}, source)
    assert "2 passed in" in output


def test_what_only_pytest_holds_is_no_leak(tmp_path, environ):
    source = """
        class Tensor:
            def __init__(self): self.memory = take(9)
            def __del__(self): self.memory.close()

        @pytest.fixture
        def tensor():
            return Tensor()

        @pytest.mark.gpus(1)
        def test_fixture_value(tensor): pass

        @pytest.mark.gpus(1)
        def test_fails_for_its_own_reason():
            local = Tensor()
            raise KeyError
    """
    output, _ = run_pytest(tmp_path, environ, source)
    assert "1 failed, 1 passed in" in output
    assert "leaked" not in output


def test_a_lease_that_does_not_come_is_an_error_and_so_are_required_gpus(tmp_path, environ):
    source = """
        @pytest.mark.gpus(3)
        def test_waits(): pass

        @pytest.mark.gpus(4)
        def test_too_many(): pass
    """
    with Guardian(environ=environ) as guardian, guardian.lease(gpus=1, label="neighbour"):
        _, cases = run_pytest(
            tmp_path, environ, source, "gpus_lease_timeout=0", "gpus_required=true"
        )
    assert "held by neighbour" in cases["test_waits"].find("error").text
    assert "1 missing" in cases["test_too_many"].find("error").text


def test_a_broken_driver_is_an_error_for_marked_tests_only(tmp_path, environ):
    source = """
        import pynvml

        def broken():
            raise pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)
        pynvml.nvmlInit = broken

        @pytest.mark.gpus(1)
        def test_marked(): pass

        def test_plain(): pass
    """
    del environ["SPLITRIG_SIM_GPUS"]
    output, cases = run_pytest(tmp_path, environ, source)
    assert outcomes(cases) == {"test_marked": "error", "test_plain": "passed"}
    assert "runner is broken" in output


def test_once_cuda_has_started_in_the_process_its_cards_are_the_ones_leased(monkeypatch):
    visible = visible_devices({"SPLITRIG_SIM_GPUS": "4"})
    monkeypatch.setattr(per_test, "cuda_devices", lambda: {visible[2].uuid[4:]: True})
    assert per_test._pool(visible, 1, {}) == [visible[2]]
    assert per_test._pool(visible, 2, {}) == [visible[2], visible[0]]

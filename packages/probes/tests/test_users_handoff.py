"""The probe on hand-offs that are not splitrig's: the example, and variants of it."""

import os
import textwrap
from pathlib import Path

import pytest
from probes_fixtures import BOTH

from splitrig.envhelpers import InputError
from splitrig.probes import Fault, refusal_commands
from splitrig.probes._refusals import probe as _probe
from splitrig.probes._refusals.protocol import load

EXAMPLE = Path(__file__).parents[3] / "examples" / "handoff"
HEADER = f"""\
import os, subprocess, sys, threading, time
sys.path.append({str(EXAMPLE)!r})
from unittest import mock
from probed import *
from relay import driver
"""
SLEEPER = "[sys.executable, '-I', '-S', '-c', 'import os, time; os.fork() or time.sleep(99)']"


@pytest.fixture
def variant(probe, tmp_path):
    """Runs one case on a subclass of the example that has this body."""

    def run(case, body):
        file = tmp_path / "mine.py"
        body = textwrap.indent(textwrap.dedent(body), "    ")
        file.write_text(f"{HEADER}class Mine(Probed):\n{body}")
        result = probe(only=[case], handoff=f"{file}:Mine")
        (found,) = result["cases"]
        assert result["ok"] is (found["ok"] is not False)
        return found

    return run


@pytest.mark.parametrize("probe", BOTH, indirect=True)
def test_a_hand_off_that_forgets_to_unregister_fails_and_the_mended_one_passes(probe):
    only = ["selftest_refused", "accepted_released"]
    forgetful = probe(only=only, handoff=f"{EXAMPLE}/probed.py:Forgetful")
    assert not forgetful["ok"]
    for case in forgetful["cases"]:
        assert (case["ok"], case["region_held"], case["registered"]) == (False, [0, 0], 1)
        assert case["problems"][0].startswith("unregister was left out")

    mended = probe(handoff=f"{EXAMPLE}/probed.py:Probed")
    cases = {case["case"]: case for case in mended["cases"]}
    assert [problem for case in cases.values() for problem in case["problems"]] == []
    not_run = {name: case["ok"] for name, case in cases.items() if case["ok"] is not True}
    assert (mended["ok"], not_run) == (True, {"hostflag_refused": None, "proxy_killed": None})
    assert "no proxy" in cases["proxy_killed"]["not_run"]
    assert (cases["accepted"]["region_held"], cases["accepted"]["registered"]) == ([2, 1], 1)
    assert {case["ok_rounds"] for case in cases.values() if case["ok"]} == {3}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "body", "problem"),
    [
        ("proxy_start", "def start_thread(self): raise OSError('injected')", "never reached"),
        ("proxy_start", "fallback_reason = None", "was not refused"),
        ("proxy_start", "fallback_reason = 'another'", "should name 'injected'"),
        ("accepted", "def register(self): self.why_synchronous = 1 / 0", "Mine() raised Zero"),
        ("accepted", "def close(self): sys.exit('no')", "close() raised SystemExit: no ("),
        ("accepted", "def wait(self): os.abort()", "by SIGABRT, in submit() or wait()"),
        ("accepted", "watchdog = 'misspelt'", "no watchdog is running"),
        (
            "accepted",
            "fallback_reason = None\ndef map(self): raise OSError('kept quiet')",
            "no new memfd, /dev/shm file or System V segment it has registered nothing",
        ),
        (
            "accepted_released",
            f"def close(self): super().close(); subprocess.run({SLEEPER})",
            "the proxy is still running",
        ),
    ],
    ids=lambda value: value[:24],
)
def test_a_faulty_hand_off_is_told_what_is_wrong(variant, case, body, problem):
    found = variant(case, body)
    assert found["ok"] is False
    assert problem in " ".join(found["problems"])


@pytest.mark.slow
def test_a_hang_is_placed_and_keeps_what_was_found_before_it(variant, monkeypatch):
    monkeypatch.setattr(_probe, "CASE_LIMIT", 5)
    found = variant("accepted", "watchdog = 'misspelt'\ndef close(self): time.sleep(999)")
    earlier, hang = found["problems"]
    assert earlier == "no watchdog is running"
    assert hang.startswith("its process was still running after 5 s, in close():")
    assert 'mine.py", line 8 in close' in hang


def test_a_file_left_in_dev_shm_is_reported_and_removed(variant):
    file = Path(f"/dev/shm/splitrig-test-{os.getpid()}")
    body = f"""
        def map(self):
            named = os.open({str(file)!r}, os.O_CREAT | os.O_RDWR)
            with mock.patch("os.memfd_create", return_value=named):
                super().map()
    """
    try:
        found = variant("selftest_refused", body)
        assert not file.exists()
    finally:
        file.unlink(missing_ok=True)
    assert found["problems"] == [f"unlink was left out: {file} is still there"]


@pytest.mark.slow
def test_pythons_resource_tracker_is_no_proxy(variant):
    body = """
        def close(self):
            from multiprocessing import resource_tracker
            resource_tracker.ensure_running()
            super().close()
    """
    assert variant("accepted_released", body)["problems"] == []


def test_a_fault_that_comes_before_there_is_a_region_is_not_run(variant):
    found = variant(
        "register_refused", "faults = {'register_refused': Fault(Relay, 'map', refuse)}"
    )
    assert (found["ok"], found["held_at_fault"]) == (None, [0, 0, 0])
    assert "nothing was held around map" in found["not_run"]


@pytest.mark.parametrize("probe", BOTH, indirect=True)
def test_a_fault_may_replace_a_driver_call_that_the_probe_uses_too(variant):
    fault = "Fault(driver, 'cuMemHostRegister', lambda *_: (2,), 'CUresult 2')"
    found = variant("register_refused", f"faults = {{'register_refused': {fault}}}")
    assert (found["problems"], found["ok"], found["held_at_fault"]) == ([], True, [2, 1, 0])


@pytest.mark.slow
def test_a_refusal_may_come_late_and_from_another_thread(variant):
    body = """
        def start_thread(self):
            threading.Timer(0.2, self.start_later).start()
        def start_later(self):
            try:
                self.spawn()
            except RuntimeError as error:
                self.why_synchronous = str(error)
                time.sleep(0.2)
                driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
                self.held.close()
        Relay.spawn = staticmethod(print)
        faults = {"proxy_start": Fault(Relay, "spawn", lambda real: refuse(real, None))}
    """
    found = variant("proxy_start", body)
    assert (found["problems"], found["ok"], found["held_at_fault"]) == ([], True, [2, 1, 1])


@pytest.mark.slow
def test_a_module_without_rounds_is_counted_all_the_same(probe, tmp_path, monkeypatch):
    (tmp_path / "roundless.py").write_text(
        f"{HEADER}class Mine:\n"
        "    faults, fallback_reason = {}, None\n"
        "    def __init__(self, *a, **k): self.inner = Probed(*a, **k)\n"
        "    def close(self): self.inner.close()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    result = probe(only=["proxy_killed", "accepted_released"], handoff="roundless:Mine")
    killed, released = result["cases"]
    assert (killed["ok"], released["ok"], released["ok_rounds"]) == (None, True, 0)
    assert "has no submit" in killed["not_run"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\nimport absent", r"does not import: ModuleNotFoundError.*mine.py, line 2\)"),
        ("import os; os.abort()", "does not import: its process was killed by SIGABRT"),
        (
            f"{HEADER}class Mine(Probed):\n    def fallback_reason(self): pass",
            "Mine cannot be probed: it needs an attribute fallback_reason",
        ),
    ],
    ids=["raises", "crashes", "no reason"],
)
def test_what_cannot_be_probed_ends_the_probe_as_bad_input(probe, tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(InputError, match=message):
        probe(handoff=f"{tmp_path}/mine.py:Mine")


class Fits:
    faults = {}  # noqa: RUF012

    def __init__(self, worker, stream, *, request_bytes, reply_bytes): ...

    def close(self): ...

    async def later(self): ...


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"__init__": lambda self, worker: None}, r"must take \(worker, stream"),
        ({"close": None}, "no method close"),
        ({"close": Fits.later}, "without async"),
        ({"submit": print}, "no method wait"),
        ({"watchdog": True}, "the name of a thread"),
        ({"faults": None}, "needs faults"),
        ({"faults": {"proxy_start": print}}, "needs faults"),
        ({"faults": {"proxy": Fault(Fits, "close", print)}}, "has 'proxy', but only proxy_start"),
        (None, "no class 'Mine'; choose from Fits"),
    ],
)
def test_a_class_that_does_not_fit_is_told_what_it_lacks(monkeypatch, members, message):
    monkeypatch.setitem(globals(), "Mine", members and type("Mine", (Fits,), members))
    with pytest.raises(InputError, match=message):
        load(f"{__name__}:Mine", ["proxy_start"])


@pytest.mark.parametrize(("name", "instead"), [("open", print), ("close", OSError)])
def test_a_fault_needs_two_functions(name, instead):
    with pytest.raises(InputError, match="function"):
        Fault(Fits, name, instead)


@pytest.mark.parametrize(
    ("handoff", "message"),
    [
        *[(name, "FILE.py:NAME or MODULE:NAME") for name in ("", "a.py", "a.py:", "a/b:C", ":C")],
        ("absent.py:Mine", "there is no file"),
        ("absent.module:Mine", "there is no module absent; install it"),
    ],
)
def test_a_wrong_name_is_refused_at_once(handoff, message):
    with pytest.raises(InputError, match=message):
        refusal_commands(Path(), handoff)

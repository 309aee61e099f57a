import pytest
from probes_fixtures import BOTH, NAMES

from splitrig.envhelpers import UnfitError
from splitrig.probes._refusals import probe as _probe


@pytest.mark.parametrize("probe", BOTH, indirect=True)
def test_all_eight_cases_pass(probe):
    result = probe()
    cases = {case["case"]: case for case in result["cases"]}
    assert {name: case["problems"] for name, case in cases.items()} == {name: [] for name in NAMES}
    assert (list(cases), result["ok"]) == (NAMES, True)
    assert [case["region_held"] for case in cases.values()].count([0, 0]) == 7
    assert all(case["ok"] for case in cases.values())
    counts = ("region_held", "registered", "proxy_held")
    assert [cases["accepted"][count] for count in counts] == [[2, 1], 1, [2, 1]]
    assert cases["hostflag_refused"]["held_at_fault"] == [2, 1, 1]
    assert "died" in cases["proxy_killed"]["async_fallback_reason"]
    fields = ("async_after_start", "watchdog_running", "statuses", "ok_rounds")
    assert [cases["proxy_start"][field] for field in fields] == [False, False, [0, 0, 0], 3]


@pytest.mark.parametrize("probe", BOTH, indirect=True)
@pytest.mark.parametrize("step", ["unregister", "unmap", "close"])
def test_a_release_step_that_is_left_out_is_named(probe, step):
    code = (
        "from splitrig.probes._handoff import channel\n"
        f"channel.Region = type('Region', (channel.Region,), dict(_{step}=lambda self: None))"
    )
    result = probe(code, only=["selftest_refused", "accepted_released"])
    assert not result["ok"]
    for case in result["cases"]:
        assert [problem.split(":")[0] for problem in case["problems"]] == [f"{step} was left out"]


@pytest.mark.parametrize(
    ("case", "fault", "problem"),
    [
        ("accepted", "proxy.Link.exchange = lambda self: None", "replies were wrong"),
        ("proxy_start", "proxy.Link.exchange = lambda self: None", "replies were wrong"),
        ("selftest_refused", "api.cuGetProcAddress = lambda *_: (500, 0, 0)", "should name"),
        pytest.param(
            "accepted_released",
            "channel.Channel.free_stream = lambda self: None\n"
            "channel.Channel.hang_up = lambda self: None\n"
            "channel.Channel.watch = lambda self, _: self._words and threading.Event().wait(999)\n"
            "handoff.Handoff.close = lambda self: self._release()",
            "the proxy is still running, and holds [2, 1]",
            marks=pytest.mark.slow,
        ),
        (
            "proxy_killed",
            "watch = channel.Channel.watch\n"
            "channel.Channel.watch = lambda *a: (watch(*a), threading.Event().wait(1.2))[0]",
            "stayed parked",
        ),
        pytest.param(
            "proxy_killed",
            "channel.Channel.watch = lambda *_: threading.Event().wait()",
            "stayed parked for 5",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "proxy_killed",
            "handoff.Handoff.wait = lambda self: None",
            "0 of 3 lost rounds were reported",
            marks=pytest.mark.slow,
        ),
    ],
    ids=[
        "refused",
        "wrong replies",
        "another refusal",
        "proxy left",
        "late watchdog",
        "no watchdog",
        "silent loss",
    ],
)
def test_other_faults_fail_their_case(probe, case, fault, problem):
    imports = "import threading\nfrom splitrig.probes._handoff import channel, handoff, proxy\n"
    if case == "accepted":
        fault += "\nchannel.PROXY_COMMAND = ['/nonexistent']"
    (found,) = probe(imports + fault, only=[case])["cases"]
    assert not found["ok"]
    assert problem in " ".join(found["problems"])


def test_a_crash_or_a_hang_fails_one_case_and_the_rest_run(probe, monkeypatch):
    run_case = _probe.run_case

    def impatient(lease, name, argv):
        monkeypatch.setattr(_probe, "CASE_LIMIT", 0.3 if name == "hostflag_refused" else 60)
        return run_case(lease, name, argv)

    monkeypatch.setattr(_probe, "run_case", impatient)
    code = (
        "import os, time\n"
        "if case == 'register_refused': os.kill(os.getpid(), 9)\n"
        "if case == 'hostflag_refused': time.sleep(999)\n"
        "if case == 'selftest_refused': os._exit(0)"
    )
    result = probe(code, only=NAMES[:4])
    assert [case["problems"] for case in result["cases"]] == [
        ["its process was killed by SIGKILL"],
        ["its process was still running after 0.3 s"],
        ["its process exited with status 0"],
        [],
    ]
    assert not result["ok"]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("sys.modules['cuda.bindings.driver'] = None", "`cuda` extra"),
        ("api.cuInit = lambda flags: (803,)", "CUresult 803"),
    ],
)
def test_a_gpu_that_cuda_cannot_use_is_unfit(probe, code, message):
    with pytest.raises(UnfitError, match=message):
        probe(code)

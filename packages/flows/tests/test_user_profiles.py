"""``[tool.splitrig]`` in a user's pyproject.toml."""

from pathlib import Path

import pytest
from flow_support import enter_project, events_of, splitrig

PROFILES = """
[tool.splitrig.profiles.nightly]
extends = "gpu"
model = "Qwen/Qwen3-8B"
fleet = { decode = 2, prefill_tp = 2, transfer = "nixl" }
ci = { runner = ["self-hosted", "h100"] }

[tool.splitrig.profiles.weekly]
extends = "nightly"
fleet = { prefill = 2 }
ci = { factor = 2 }
"""
FLOW = """
from dataclasses import dataclass
from splitrig.flows import Finding, flow

@dataclass
class Shape:
    sizes: list[int]
    args: list[str]

@flow(fleet={"decode": 3, "decode_tp": 3, "decode_args": ["--of-flow"]})
def mine(run):
    spec = run.spec
    run.see(Shape([spec.prefill, spec.decode, spec.decode_tp], spec.decode_args))

@mine.check
def seen(shape: Shape):
    return Finding(True, "seen")
"""


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    enter_project(tmp_path, monkeypatch)


def save(text):
    Path("pyproject.toml").write_bytes(text if isinstance(text, bytes) else text.encode())


def plan(*args):
    done = splitrig("run", "pd_smoke", "--dry-run", "--json", *args)
    assert done.status == 0, done.stderr
    return done.json


def test_a_profile_extends_another_key_by_key(monkeypatch):
    save(PROFILES)
    jobs = splitrig("matrix", "--flow=pd_smoke", "--profile=nightly,weekly").json["include"]
    assert [(job["name"], job["gpus"], job["runner"], job["timeout"]) for job in jobs] == [
        ("pd_smoke-nightly", 4, ["self-hosted", "h100"], 150),
        ("pd_smoke-weekly", 6, ["self-hosted", "h100"], 165),
    ]
    monkeypatch.setenv("SPLITRIG_SIM_GPUS", "8")
    engines = [p for p in plan("--profile=weekly")["processes"] if p["gpus"]]
    assert [len(engine["gpus"]) for engine in engines] == [2, 2, 1, 1]
    for engine in engines:
        assert "nixl" in engine["argv"]
        assert "Qwen3-8B" in engine["argv"][engine["argv"].index("--model-path") + 1]
    assert plan()["profile"] == "gpu"  # a user's profile is taken only by name


def test_flags_beat_the_flow_which_beats_the_profile_and_the_record_holds_the_outcome():
    save("""
        [tool.splitrig.profiles.own]
        extends = "cpu"
        [tool.splitrig.profiles.own.fleet]
        engine = "sim"
        prefill = 2
        decode = 2
        decode_tp = 2
        decode_args = ["--hf-token", "hunter2"]
        decode_env = { HF_TOKEN = "hunter2", https_proxy = "http://me:hunter2@proxy.invalid" }
    """)
    Path("flows.py").write_text(FLOW.replace("spec.decode_args", "spec.decode_args[2:]"))
    # 1 is also the flag's default.
    done = splitrig("run", "flows.py:mine", "--profile=own", "--decode=1", "--decode-arg=--of-flag")
    assert done.status == 0, done.stderr
    assert events_of("seen")[0]["value"] == {"sizes": [2, 1, 3], "args": ["--of-flow", "--of-flag"]}
    (start,) = events_of("start")
    fleet = start["settings"]["fleet"]
    assert (start["profile"], fleet["device"], fleet["engine"]) == ("own", "cpu", "sim")
    assert (fleet["prefill"], fleet["decode"], fleet["decode_tp"]) == (2, 1, 3)
    assert fleet["decode_args"] == ["--hf-token", "***", "--of-flow", "--of-flag"]
    assert fleet["decode_env"]["HF_TOKEN"] == "***"
    files = [path.read_text() for path in Path("runs/latest/").rglob("*") if path.is_file()]
    assert len(files) >= 4
    assert "hunter2" not in "".join([done.stdout, done.stderr, *files])


def test_the_nearest_file_counts_and_its_paths_begin_at_it(tmp_path, monkeypatch):
    save('[tool.splitrig.profiles.cpu]\nmodel = "tiny"\nfleet = { decode = 2 }\n')
    for folder in ("tiny", "below", "other"):
        Path(folder).mkdir()
    Path("other/pyproject.toml").write_text("[project]\nname = 'other'\n")
    monkeypatch.chdir("below")
    *_, decode, _reference = plan("--profile=cpu")["processes"]
    assert (decode["name"], str(tmp_path / "tiny") in decode["argv"]) == ("decode-1", True)
    monkeypatch.chdir("../other")
    assert plan("--profile=cpu")["processes"][-2]["name"] == "decode-0"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_saved_on_windows_reads_the_same(encoding):
    save(PROFILES)
    usual = splitrig("matrix", "--profile=weekly").json
    save(PROFILES.replace("\n", "\r\n").encode(encoding))
    assert splitrig("matrix", "--profile=weekly").json == usual is not None


A = "[tool.splitrig.profiles.a]\n"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (
            "[tool.splitrig]\nflow = []",
            "tool.splitrig has the unknown key 'flow'; choose from flows",
        ),
        ("[tool.splitrig]\nflows = 'a.py'", "tool.splitrig.flows: Expected `array`, got `str`"),
        (A + "modle = 'x'", "profiles.a has the unknown key 'modle'; choose from extends"),
        (A + "fleet = { decod = 2 }", "profiles.a.fleet has the unknown key 'decod'"),
        (A + "ci = { runer = 'x' }", "profiles.a.ci has the unknown key 'runer'"),
        (A + "fleet = { decode = '2' }", "profiles.a.fleet.decode: Expected `int`, got `str`"),
        (A + "fleet = { decode = 0 }", "profile a: decode is 0; give a number from 1"),
        (A + "fleet = { decode_args = '--x 1' }", "decode_args: Expected `array`, got `str`"),
        (A + "fleet = { decode_env = { A = 1 } }", "decode_env: Expected `str`, got `int`"),
        (
            A + "extends = 'gpus'",
            "it extends 'gpus'; choose from slime, gpu, gpu1, cpu, slime-cpu, a",
        ),
        (A + "extends = 'a'", "it extends itself: a -> a"),
        (A + "extends = 'b'\n[tool.splitrig.profiles.b]\nextends = 'a'", "itself: a -> b -> a"),
        (A + "model = ", "Invalid value"),
        (A.encode("utf-16"), "is not UTF-8 text; save it as UTF-8"),
    ],
)
def test_a_fault_in_the_file_is_exit_2_and_is_named(tmp_path, text, said):
    save(text)
    done = splitrig("run", "pd_smoke", "--profile=cpu", "--engine=sim")
    assert (done.status, done.stdout) == (2, "")
    assert done.stderr.startswith(f"splitrig: {tmp_path / 'pyproject.toml'}")
    assert said in done.stderr


@pytest.mark.parametrize(
    ("table", "profile", "said"),
    [
        ("", "b", "there is no profile 'b'; choose from slime, gpu, gpu1, cpu, slime-cpu, a"),
        ("", "a", "the profile a names no model; add one, or give --model"),
        ("extends = 'cpu'\ntrainer = 'verl'", "a", "the trainer 'verl'; choose from grpo, slime"),
    ],
)
def test_a_profile_that_cannot_be_used_is_exit_2(table, profile, said):
    save(A + table)
    done = splitrig("run", "external_pd", "--dry-run", f"--profile={profile}")
    assert (done.status, said in done.stderr) == (2, True), done.stderr


def test_an_argument_with_its_value_in_one_string_is_split_as_a_flags_is():
    save(A + "extends = 'gpu'\nfleet = { decode_args = ['--tp-size 2'] }")
    (job,) = splitrig("matrix", "--flow=pd_smoke", "--profile=a").json["include"]
    assert job["gpus"] == 3


def test_the_matrix_has_no_job_that_can_prove_nothing():
    save(A + "extends = 'cpu'\nfleet = { engine = 'sim' }")
    names = {job["name"] for job in splitrig("matrix", "--profile=a,cpu").json["include"]}
    assert names >= {"pd_smoke-a", "pd_conformance-cpu"}
    assert not names & {"pd_conformance-a", "pd_perf-cpu"}


def test_flags_reach_the_router_and_one_role_and_keep_their_secrets():
    flags = ["--router-arg=--policy random", "--prefill-env=A=b=c", "--decode-env=HF_TOKEN=hu sh"]
    done = splitrig("run", "pd_smoke", "--engine=sim", "--keep", *flags)
    assert done.status == 0, done.stderr
    router, prefill, decode = events_of("process")
    assert router["argv"][-2:] == ["--policy", "random"]
    assert (prefill["env"]["A"], "A" in decode["env"], decode["env"]["HF_TOKEN"]) == (
        "b=c",
        False,
        "***",
    )
    assert events_of("start")[0]["options"]["decode_env"] == ["HF_TOKEN=***"]


@pytest.mark.parametrize(
    ("flag", "said"), [("--decode-env=hush", "--decode-env NAME=VALUE"), ("--keep", "CI is set")]
)
def test_a_flag_that_cannot_be_followed_is_exit_2(monkeypatch, flag, said):
    monkeypatch.setenv("CI", "true")
    done = splitrig("run", "pd_smoke", "--engine=sim", flag)
    assert (done.status, said in done.stderr, "hush" in done.stderr) == (2, True, False)

"""A start that compiles kernels, and an import that must not start CUDA."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from fleet_support import fleet_environ
from guardian_support import eventually

from splitrig.pdserver import Fleet, FleetError, FleetSpec, Rig
from splitrig.pdserver._engines.sglang import unstarted_cuda
from splitrig.pdserver._fleet import compiles
from splitrig.pdserver._fleet.plan import ProcessPlan


def test_a_fleet_that_only_answers_greedily_is_not_ready(tmp_path, monkeypatch):
    def greedy_only(fleet, *args, temperature=0, **options):
        return SimpleNamespace(output_ids=[] if temperature else [1])

    monkeypatch.setattr(Fleet, "generate", greedy_only)
    monkeypatch.setattr("splitrig.pdserver._fleet.fleet.FIRST_TOKEN_SECONDS", 0.3)
    with (
        Rig(environ=fleet_environ(tmp_path)) as rig,
        pytest.raises(FleetError, match="a token to pass through"),
        rig.fleet(FleetSpec(model="m", engine="sim")),
    ):
        pass


@pytest.mark.parametrize("folder", ["sampling", "sampling/build-1a/.staging-2b"])
def test_a_compile_is_shown_and_named_when_time_runs_out(tmp_path, monkeypatch, folder):
    monkeypatch.setattr(compiles, "_LOOK_SECONDS", 0.02)
    (tmp_path / folder).mkdir(parents=True)
    (ninja := tmp_path / "ninja").symlink_to(shutil.which("sh"))
    argv = ("env", "-C", str(tmp_path / folder), str(ninja), "-c", "sleep 300; true")
    events = []
    with (
        Rig(environ=fleet_environ(tmp_path), listener=events.append) as rig,
        rig.reserve(None) as placement,
    ):
        process = placement.start(ProcessPlan("decode-0", argv, {}))
        engine = SimpleNamespace(name="decode-0", _process=process, _plan=SimpleNamespace(gpus=[0]))

        def wait():
            with compiles.reporting_compiles(placement, [engine]):
                eventually(lambda: any(event["event"] == "progress" for event in events))
                raise FleetError("waited 1 s")

        with pytest.raises(FleetError, match=r"1 s: decode-0 is compiling .* --start-timeout"):
            wait()
    shown = [event["text"] for event in events if event["event"] == "progress"]
    assert shown == ["decode-0 is compiling the kernel sampling"]


TORCH = """
import sys, types
cuda, started, calls = types.ModuleType("cuda"), [], []
def start():
    if not started:
        started.append(1)
        [call() for call in calls]
card = types.SimpleNamespace(name="H", major=9, minor=0, uuid="of this card")
vars(cuda).update(
    is_initialized=lambda: bool(started),
    _lazy_call=calls.append,
    _get_device_index=lambda device, optional: device,
    _get_nvml_device_index=lambda device: "from NVML",
    is_available=lambda: start() or True,
    device_count=lambda: start() or 1,
    current_device=lambda: start() or "the real one",
    get_device_properties=lambda device: start() or card,
)
"""
IMPORT = """
import os, runpy, sys, pytest, torch
runpy.run_path(sys.argv[1])["install"]()
cuda, kept = torch.cuda, torch.cuda.current_device
assert (cuda.is_available(), cuda.device_count(), kept()) == (True, 1, 0)
assert (cuda.get_device_properties().name, os.environ["CUTE_DSL_ARCH"]) == ("H", "sm_90a")
pytest.raises(RuntimeError, cuda._get_nvml_device_index, 0)
assert not torch.started
assert cuda.get_device_properties(0).uuid == "of this card"
assert (kept(), cuda._get_nvml_device_index(0)) == ("the real one", "from NVML")
"""


def test_a_childs_answers_stand_in_until_cuda_really_starts(tmp_path):
    (tmp_path / "torch.py").write_text(TORCH)
    argv = [sys.executable, "-c", IMPORT, unstarted_cuda.__file__]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")

"""Fleets on the simulator: starting, breaking, growing."""

import http.server
import os
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from fleet_support import fleet_environ
from guardian_support import eventually

from splitrig.envhelpers import InputError, UnfitError, holders
from splitrig.pdserver import Client, FleetError, FleetSpec, MemberDied, RequestError, Rig
from splitrig.pdserver._engines.sglang import survey as _survey
from splitrig.pdserver._engines.sim import model
from splitrig.pdserver._fleet import fleet as _fleet
from splitrig.pdserver._fleet.rig import model_argument

NAME = "some-org/some-model"


def sim(**fields):
    return FleetSpec(model=NAME, engine="sim", **fields)


def fault(text):
    return ["--sim-fault", text]


def right(answer):
    expected = model.logprobs(NAME, answer.input_ids, answer.output_ids, 0)
    return len(expected) > 1 and answer.logprobs == pytest.approx(expected)


@pytest.fixture(scope="module")
def environ(tmp_path_factory):
    return fleet_environ(tmp_path_factory.mktemp("fleet"), SPLITRIG_SIM_GPUS="5")


@pytest.fixture(scope="module")
def rig(environ):
    with Rig(environ=environ) as rig:
        yield rig


def test_a_slow_or_early_200_is_not_taken_for_ready(rig, tmp_path):
    spec = sim(
        router="mini",
        router_args=fault("unavailable=2"),
        prefill_args=fault("slow-health=1.1"),
        decode_env={"ONLY_DECODE": "1"},
    )
    with rig.fleet(spec, logs=tmp_path) as fleet:
        assert right(fleet.generate("at the first try"))
        has_it = [m.name for m in fleet.members if "ONLY_DECODE" in psutil.Process(m.pid).environ()]
        assert has_it == ["decode-0"]
        with pytest.raises(InputError, match="mini router's workers are fixed"):
            fleet.add("decode")
    assert not any(member.alive for member in fleet.members)
    assert "fired up" in (tmp_path / "decode-0.log").read_text()


def test_a_stranger_that_answers_the_health_check_is_named_and_left(rig, tmp_path):
    class Healthy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()

    with rig.reserve(sim(), logs=tmp_path) as placement:
        planned = rig.plan(sim(prefill_args=fault("never-listens")), on=placement)
        address = ("127.0.0.1", planned.engines[0].ports[0])
        with http.server.HTTPServer(address, Healthy) as stranger:
            threading.Thread(target=stranger.serve_forever, args=(0.01,), daemon=True).start()
            with (
                pytest.raises(FleetError, match=f"prefill-0 is answered by process {os.getpid()}"),
                rig.fleet(planned),
            ):
                pass
            socket.create_connection(address).close()
            stranger.shutdown()


@pytest.mark.parametrize(("name", "status"), [("exit=3", 3), ("fatal-hang", None)])
def test_decode_dies_while_prefill_is_awaited(rig, name, status):
    spec = sim(prefill_args=fault("never-listens"), decode_args=fault(name))
    with pytest.raises(MemberDied, match="simulated fault") as caught, rig.fleet(spec):
        pass
    assert (caught.value.role, caught.value.status) == ("decode", status)


def test_a_death_ends_a_call_that_the_fleet_knows_nothing_of(rig):
    def evaluate():
        with rig.fleet(sim()) as fleet:
            members.extend(fleet.members)
            fleet["decode-0"].client.post("/sim/fault", {"fault": "crash-on=1"})
            fleet["router"].client.generate("the router would wait for minutes", timeout=1000)

    members = []
    with pytest.raises(MemberDied, match=r"(?s)decode-0 was killed by SIGKILL.*crash on request"):
        evaluate()
    assert [member.alive for member in members] == [False] * 3


def test_a_restart_does_not_hide_a_crash(rig):
    with rig.fleet(sim()) as fleet:
        psutil.Process(fleet["decode-0"].pid).kill()
        while fleet["router"].alive:  # the others are stopped in answer
            time.sleep(0.01)
        with pytest.raises(MemberDied, match="decode-0 was killed"):
            fleet.restart("decode-0")
        fleet.kill("decode-0")


def test_members_are_killed_frozen_and_restarted(rig):
    with rig.fleet(sim()) as fleet:
        before = fleet.generate("the same again")
        fleet.freeze("decode-0")
        with pytest.raises(RequestError, match="no answer"):
            fleet.generate("nobody listens", timeout=0.1)
        fleet.thaw("decode-0")
        assert fleet.generate("the same again") == before

        fleet.kill("decode-0")
        with pytest.raises(RequestError):  # at once, though prefill would wait for its other half
            fleet.generate("half a pair", via=("prefill-0", "decode-0"), timeout=1000)
        with pytest.raises(InputError, match="restart it first"):
            fleet.freeze("decode-0")
        fleet.kill("router")
        old = fleet["decode-0"].pid
        fleet.restart("decode-0")
        fleet.restart("router")
        assert fleet["decode-0"].pid != old
        assert fleet.generate("the same again") == before
        for call, message in [
            (lambda: fleet.kill("decode"), "there are router, prefill-0, decode-0"),
            (lambda: fleet.drain("decode-0"), "last decode"),
            (lambda: fleet.drain("router"), "only an engine"),
            (lambda: fleet.add("router"), "choose from prefill, decode"),
            (lambda: fleet.add("decode", args="--x"), "list of strings"),
            (lambda: fleet.generate("x", via=("decode-0", "prefill-0")), "a prefill engine, then"),
        ]:
            with pytest.raises(InputError, match=message):
                call()


def test_a_fleet_grows_and_drains_within_its_gpus(rig, environ, monkeypatch):
    def gpus(name):
        return psutil.Process(fleet[name].pid).environ()["CUDA_VISIBLE_DEVICES"].split(",")

    with rig.fleet(sim(device="cuda", prefill_tp=2, spare_gpus=1)) as fleet:
        with pytest.raises(MemberDied, match="decode-1 exited with status 3"):
            fleet.add("decode", args=fault("exit=3"))
        with monkeypatch.context() as patch, pytest.raises(FleetError, match="0 and decode-2"):  # noqa: PT012
            patch.setattr(_fleet, "FIRST_TOKEN_SECONDS", 0.2)
            fleet.add("decode", args=fault("never-serves"))
        joiner = fleet.add("decode")
        names = [engine.name for engine in fleet.engines]
        assert names == ["prefill-0", "decode-0", "decode-3"]
        assert [len(gpus(name)) for name in names] == [2, 1, 1]
        assert len({gpu for name in names for gpu in gpus(name)}) == len(holders(environ)) == 4
        with pytest.raises(UnfitError, match="raise spare_gpus"):
            fleet.add("decode")

        old = fleet["decode-0"]
        old.client.post("/sim/fault", {"fault": "token-delay=0.1"})
        with ThreadPoolExecutor() as pool:
            slow = pool.submit(
                fleet.generate, "outlasts a quiet second", via=("prefill-0", old.name)
            )
            eventually(lambda: old.client.get("/v1/loads")["loads"][0]["num_running_reqs"])
            fleet.drain(old.name)
            assert right(slow.result())
        assert (old.alive, joiner.alive) == (False, True)
        assert all(right(fleet.generate("after the drain")) for _ in range(2))
    assert not holders(environ)


def test_an_engine_that_is_drained_and_not_stopped_gets_no_more_requests(rig):
    with rig.fleet(sim(decode=2)) as fleet:
        fleet.drain("decode-0", stop=False)
        assert fleet["decode-0"].alive
        assert fleet.listed() == {"prefill-0": True, "decode-1": True}
        assert right(fleet.generate("it still serves", via=("prefill-0", "decode-0")))
        with pytest.raises(InputError, match="last decode"):
            fleet.drain("decode-1")
        fleet.restart("router")
        assert "decode-0" not in fleet.listed()
        fleet.freeze("decode-0")
        assert all(right(fleet.generate("past it", timeout=30)) for _ in range(2))
        fleet.restart("decode-0")
        assert fleet.listed()["decode-0"]


def test_a_plan_starts_nothing_and_takes_no_gpu(rig, environ):
    spec, events = sim(device="cuda", prefill_tp=2, decode=3), []
    with rig.reserve(None, gpus={"all": 5}), Rig(environ=environ, listener=events.append) as other:
        before, children = holders(environ), psutil.Process().children(recursive=True)
        planned = other.plan(spec)  # it would wait for an hour if it asked for a GPU
        assert holders(environ) == before
        assert set(psutil.Process().children(recursive=True)) <= set(children)
    masks = [process.env["CUDA_VISIBLE_DEVICES"] for process in planned.processes]
    assert masks == ["", "0,1", "2", "3", "4"]
    assert {event["event"] for event in events} == {"simulated", "host", "note"}


def test_a_plan_whose_placement_is_gone_does_not_start(rig):
    planned = rig.plan(sim())
    with pytest.raises(InputError, match="released"), rig.fleet(planned):
        pass


def test_a_host_is_surveyed_once_a_rig(environ, tmp_path):
    python, asked = tmp_path / "python", tmp_path / "asked"
    python.write_text(f'#!/bin/sh\necho >> "{asked}"\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    spec = sim(engine_python=python)
    with Rig(environ=environ) as rig:
        rig.require(spec)
        rig.plan(sim(engine_python=python, decode=2))
        with rig.fleet(spec) as fleet:
            fleet.add("decode")
        assert asked.read_text() == "\n"
        rig.plan(sim(engine_python=python, transfer="nixl"))  # that is another question
    assert asked.read_text() == "\n\n"


def test_a_fleet_on_ipv6_loopback(environ, monkeypatch):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this host has no IPv6 loopback")
    monkeypatch.setattr(_survey, "pinned_address", lambda environ: "::1")
    with Rig(environ=environ) as rig, rig.fleet(sim()) as fleet:
        assert all(member.url.startswith("http://[::1]:") for member in fleet.members)
        assert right(fleet.generate("by the router"))
        assert right(fleet.generate("directly", via=("prefill-0", "decode-0")))


def test_a_model_is_a_directory_or_a_hub_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "local").mkdir()
    assert model_argument(FleetSpec(model="local")) == str(tmp_path / "local")
    assert model_argument(FleetSpec(model=NAME)) == NAME
    for missing in ("./absent", "~/splitrig-absent", "", Path("absent")):
        with pytest.raises(InputError, match="there is no model at"):
            model_argument(FleetSpec(model=missing))


def test_a_rig_must_be_open():
    with pytest.raises(InputError, match="with Rig"), Rig().fleet(sim()):
        pass


def test_a_router_that_lists_an_engine_by_its_ranks(rig, monkeypatch):
    """As slime's does under attention DP. The second rank's id is one that no router has."""
    request, deleted = Client.request, []

    def by_rank(client, method, path, *args, **options):
        if method == "DELETE":
            deleted.append(path)
            if path.endswith("-1st"):
                return None
        reply = request(client, method, path, *args, **options)
        if (method, path) == ("GET", "/workers"):
            reply["workers"] = [
                worker | {"url": f"{worker['url']}@{rank}", "id": worker["id"] + suffix}
                for worker in reply["workers"]
                for rank, suffix in enumerate(("", "-1st"))
            ]
        return reply

    monkeypatch.setattr(Client, "request", by_rank)
    with rig.fleet(sim(decode=2, start_timeout=60)) as fleet:
        fleet.drain("decode-1")
        assert fleet.listed() == {"prefill-0": True, "decode-0": True}
        assert len(deleted) == 2

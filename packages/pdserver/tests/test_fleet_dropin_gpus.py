"""How many of four simulated GPUs a class leases, beside other jobs."""

import pytest
from fleet_support import fleet_environ, run_pytest

USER = """
import threading
import psutil
from splitrig.envhelpers import Guardian, holders
from splitrig.pdserver import Client
from splitrig.pdserver.compat import PDDisaggregationServerBase, popen_launch_pd_server
from unplanned import Mixin


def cards(server):
    return psutil.Process(server.pid).environ()["CUDA_VISIBLE_DEVICES"]


class Base(PDDisaggregationServerBase):
    fleet_options = {"engine": "sim"}
    model = "some-org/some-model"


class TestSizes(Base):
    def test_two_then_more(self):
        assert len(holders()) == 2
        type(self).decode_tp_size = 2
        self.start_prefill()
        assert len(holders()) == 3
        args = ["--disaggregation-mode", "decode", "--base-gpu-id", 3]
        pid = self.process_prefill.pid
        decode = popen_launch_pd_server(self.model, self.decode_url, 1, other_args=args)
        assert (cards(self.process_prefill), cards(decode)) == ("0", "3")
        assert self.process_prefill.pid == pid


class TestSpare(Base):
    fleet_options = {"engine": "sim", "spare_gpus": 1}

    def test_spare(self):
        assert len(holders()) == 3


class TestUnplanned(Mixin, Base):
    def test_unplanned(self):
        assert len(holders()) == 4


class TestRival(Base):
    @classmethod
    def setUpClass(cls):
        cls.guardian = cls.enterClassContext(Guardian())
        cls.rivals = cls.guardian.lease(1)
        super().setUpClass()
        cls.launch_all()

    def test_rival(self):
        def hold_and_wait():
            with self.rivals, self.guardian.lease(3, timeout=20, on_wait=lambda _: queued.set()):
                served.set()

        queued, served = threading.Event(), threading.Event()
        assert cards(self.process_prefill) == "1"
        threading.Thread(target=hold_and_wait).start()
        assert queued.wait(60)
        type(self).decode_tp_size = 3
        self.start_decode()
        assert served.is_set()
        assert (cards(self.process_prefill), cards(self.process_decode)) == ("0", "1,2,3")
        Client(self.prefill_url).get("/health")
        self.wait_server_ready(self.decode_url + "/health")
        assert Client(self.lb_url).generate("through the same router").text


def test_afterwards():
    assert not holders()
"""


def run(folder, chosen):
    (folder / "unplanned.py").write_text("import subprocess\nclass Mixin: ...")
    environ = fleet_environ(folder, SPLITRIG_SIM_GPUS="4")
    return run_pytest(folder, USER, "-k", chosen, environ=environ)


def test_a_class_leases_what_it_needs(tmp_path):
    assert list(run(tmp_path, "not Rival").values()) == [("passed", "")] * 4


@pytest.mark.slow
def test_a_class_that_needs_more_gives_way_to_a_job_that_waits_for_its_gpus(tmp_path):
    assert list(run(tmp_path, "Rival or afterwards").values()) == [("passed", "")] * 2

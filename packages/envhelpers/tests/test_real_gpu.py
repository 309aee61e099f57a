"""Our reading of a real NVIDIA GPU, held against the CUDA driver's."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from fake_drivers import GIB, MIB, cuda_masks
from test_pytest_plugin import outcomes, run_pytest

from splitrig.envhelpers import Guardian, MemoryMonitor, visible_devices, wait_for_memory

pytestmark = pytest.mark.device

ASK_CUDA = """
import ctypes, json
from splitrig.envhelpers._gpu.inprocess import cuda_devices
ctypes.CDLL("libcuda.so.1").cuInit(0)
print(json.dumps(list(cuda_devices())))
"""

HOLD_FOR_100_MS = """
import time
from splitrig.envhelpers._gpu.holder import cuda_memory, open_context
open_context()
print(flush=True)
input()
with cuda_memory(4 << 30):
    time.sleep(0.1)
"""


def python(code, **variables):
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def lease():
    with Guardian() as guardian, guardian.lease(gpus=1, timeout=60) as held:
        assert held.gpus[0].vendor == "nvidia"
        yield held


def test_every_mask_reads_as_the_driver_reads_it():
    uuid = visible_devices({})[0].uuid
    masks = [*cuda_masks(uuid), "0 ", "\t0", "0,,0", "0,99,0", "0x0", "0.5"]
    masks += ["GPU", uuid[:5], uuid[:13], f"{uuid} ", f"{uuid}0"]
    masks += [f"{uuid},0", f"{uuid},", f"{uuid},{uuid[:10]}", f"{uuid[:10]}x"]
    masks += [uuid[4:], f"GPU--{uuid[4:9]}", f"MIG-{uuid[4:9]}", f"{uuid},{uuid}x"]

    def both(mask):
        variables = {"CUDA_VISIBLE_DEVICES": mask, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        ours = [device.uuid[4:] for device in visible_devices(variables)]
        return ours, json.loads(python(ASK_CUDA, **variables))

    with ThreadPoolExecutor(8) as pool:
        answers = dict(zip(masks, pool.map(both, masks), strict=True))
    assert answers["0"][1] == [uuid[4:]]
    differing = {mask: cuda for mask, (ours, cuda) in answers.items() if ours != cuda}
    assert not differing, f"the driver reads these otherwise: {differing}"


def test_figures_equal_nvidia_smis(lease):
    query = ["nvidia-smi", "--query-gpu=name,memory.total,memory.used", "-i", lease.gpus[0].uuid]
    row = subprocess.check_output([*query, "--format=csv,noheader,nounits"], text=True)
    name, total, used = row.split(", ")
    (device,) = visible_devices({"CUDA_VISIBLE_DEVICES": lease.gpus[0].uuid})
    assert device.name == name
    assert device.memory_total / MIB == pytest.approx(int(total), abs=1)
    assert device.memory_used / MIB == pytest.approx(int(used), abs=2)


def test_no_query_starts_cuda():
    code = """
from splitrig.envhelpers import compat
from splitrig.envhelpers._gpu import inprocess
monitor = compat.DeviceMemoryMonitor(0)
monitor.start()
compat.run_post_test_cleanup()
monitor.stop()
print(inprocess.cuda_devices())
"""
    assert python(code).splitlines()[-1] == "{}"


def test_four_gib_held_for_100_ms_are_measured_within_two_percent(lease):
    (device,) = lease.gpus
    environ = os.environ | {"CUDA_VISIBLE_DEVICES": device.uuid}
    command, pipe = [sys.executable, "-c", HOLD_FOR_100_MS], subprocess.PIPE
    with subprocess.Popen(command, env=environ, stdin=pipe, stdout=pipe) as child:
        child.stdout.readline()
        with MemoryMonitor([device]) as monitor:
            child.communicate(b"\n")
    grown = monitor.peak[device.uuid] - monitor.baseline[device.uuid]
    assert grown == pytest.approx(4 * GIB, rel=0.02)
    assert wait_for_memory({device.uuid: device.memory_used + 64 * MIB}, 10) == {}


def test_the_test_whose_child_keeps_memory_is_the_one_that_fails(tmp_path):
    source = """
        import subprocess, sys

        def holder():
            size = visible_devices()[0].memory_total // 2
            command = [sys.executable, "-m", "splitrig.envhelpers._gpu.holder", str(size)]
            child = subprocess.Popen(command, stdout=subprocess.PIPE)
            assert child.stdout.readline()
            return child

        def end(child):
            child.kill()
            child.communicate()

        @pytest.mark.gpus(1)
        def test_tidy(): end(holder())

        @pytest.mark.gpus(1)
        def test_leaky(request):
            child = holder()
            request.config.add_cleanup(lambda: end(child))

        @pytest.mark.gpus(1)
        def test_next(): pass
    """
    output, cases = run_pytest(tmp_path, plugin_alone(), source, "gpus_leak_timeout=2")
    expected = {"test_tidy": "passed", "test_leaky": "error", "test_next": "passed"}
    assert outcomes(cases) == expected, output


def test_the_test_that_keeps_a_tensor_is_the_one_that_fails(tmp_path):
    if python("import importlib.util as u; print(bool(u.find_spec('torch')))") != "True\n":
        pytest.skip("needs torch")
    source = """
        import torch

        @pytest.fixture
        def weights():
            return torch.ones(8192, 8192, device="cuda")

        @pytest.mark.gpus(1)
        def test_first_context(weights):
            assert (weights @ weights).sum() > 0

        @pytest.mark.gpus(1)
        def test_leaky():
            kept.append(torch.ones(1 << 30, device="cuda"))

        @pytest.mark.gpus(1)
        def test_next_loads_more_kernels():
            conv = torch.nn.Conv2d(64, 64, 3).cuda()
            conv(torch.ones(64, 64, 256, 256, device="cuda")).sum().backward()
    """
    output, cases = run_pytest(tmp_path, plugin_alone(), source, "gpus_leak_timeout=2")
    assert list(outcomes(cases).values()) == ["passed", "error", "passed"], output
    assert "4.0 GiB of torch tensors did not come back" in output


def plugin_alone():
    return os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

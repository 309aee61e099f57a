"""What a GPU node must have that pip cannot bring."""

import os
import shutil

import pytest
from fake_drivers import write_tool

from splitrig.pdserver._engines.sglang.toolkit import _tools, cuda_tools

GOOD = {
    "driver": "580.1",
    "driver_cuda": "13.0",
    "torch_cuda": "13.0",
    "nvcc": "/cuda/bin/nvcc",
    "nvcc_cuda": "13.0",
    "links": True,
    "compiler": "/usr/bin/c++",
    "headers": True,
    "unloadable": [],
}
CUDA_12 = {"driver": "550.5", "driver_cuda": "12.4", "nvcc_cuda": "12.4"}


def faults(**facts):
    return {tool.name: tool for tool in _tools(GOOD | facts) if tool.remedy}


def test_a_node_is_held_to_its_own_torch_and_else_to_the_pinned_one():
    assert faults() == faults(torch_cuda=None) == faults(**CUDA_12, torch_cuda="12.8") == {}
    assert "driver 580 or later" in faults(**CUDA_12, torch_cuda=None)["driver"].remedy


@pytest.mark.parametrize(
    ("facts", "name", "remedy", "vital"),
    [
        ({"driver_cuda": None}, "driver", "LD_LIBRARY_PATH", True),
        ({"driver_cuda": "12.8"}, "driver", "driver 580", True),
        ({"nvcc_cuda": None}, "nvcc", "CUDA_HOME", True),
        ({"nvcc_cuda": "14.0"}, "nvcc", "the driver cannot run", True),
        ({"nvcc_cuda": "12.8"}, "nvcc", "torch has CUDA 13", False),
        ({"links": False}, "nvcc", "libcudart.so", False),
        ({"compiler": None}, "C++ compiler", "g++", True),
        ({"headers": False}, "Python.h", "python3-dev", True),
        ({"unloadable": ["libmlx5.so.1"]}, "libmlx5.so.1", "ibverbs-providers", False),
    ],
)
def test_each_fault_has_its_remedy(facts, name, remedy, vital):
    (tool,) = faults(**facts).values()
    assert (tool.name, remedy in tool.remedy, tool.vital) == (name, True, vital)


def test_nvcc_is_found_as_sglang_finds_it(tmp_path):
    def nvcc(**variables):
        environ = {"PATH": str(tmp_path / "a" / "bin"), "CXX": shutil.which("true"), **variables}
        return next(tool for tool in cuda_tools(None, environ) if tool.name == "nvcc")

    for home, release in {"a": "13.1", "b": "13.2"}.items():
        (tmp_path / home / "bin").mkdir(parents=True)
        write_tool(tmp_path / home / "bin" / "nvcc", f"echo tools, release {release}, V1")
    (tmp_path / "b" / "lib64").mkdir()
    (tmp_path / "b" / "lib64" / "libcudart.so").touch()
    wrapper, named = nvcc(), nvcc(CUDA_HOME=str(tmp_path / "b"))
    assert (wrapper.found[:4], "libcudart.so" in wrapper.remedy) == ("13.1", True)
    assert (named.found[:4], named.remedy) == ("13.2", None)
    assert nvcc(CUDA_HOME=os.devnull).found.startswith("none runs")
    (tmp_path / "a" / "bin" / "nvcc").write_bytes(b"\x7fELF, of another processor")
    assert nvcc(CUDA_PATH="").found.startswith("none runs")

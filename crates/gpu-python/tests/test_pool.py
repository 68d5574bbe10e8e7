import os
from pathlib import Path

import pytest
import stand_in
import torch

from gpu_headroom.torch import _shim, use_pool

HERE = Path(__file__).parent
STAND_IN = os.environ.get("HEADROOM_STAND_IN_LIBRARY")


@pytest.fixture(scope="module")
def over_the_stand_in(tmp_path_factory):
    """The environment in which torch finds a device."""
    if not STAND_IN:
        pytest.skip("HEADROOM_STAND_IN_LIBRARY does not name a built libstand_in_cuda.so")
    folder = tmp_path_factory.mktemp("cuda")
    return {**stand_in.environment(Path(STAND_IN), folder), "XDG_CACHE_HOME": folder}


def test_torch_allocates_from_the_pool(python, over_the_stand_in):
    python(
        "-m",
        "pytest",
        "--tb=short",
        "-pno:cacheprovider",
        HERE / "pooled.py",
        env={**over_the_stand_in, "HEADROOM_STAND_IN_DEVICES": "3"},
    )


def test_after_cuda_is_in_use_on_a_t4(python, over_the_stand_in):
    program = """
from gpu_headroom.torch import compile_mode, use_pool
print(compile_mode("reduce-overhead"))
use_pool()
"""
    env = {**over_the_stand_in, "HEADROOM_STAND_IN_ARCH": "sm_75"}
    done = python("-c", program, env=env, check=False)
    assert done.stdout == "default\n"
    assert "must come before the first use of CUDA" in done.stderr


def test_use_pool_does_not_start_the_driver(python, over_the_stand_in):
    program = """
import ctypes
from gpu_headroom.torch import use_pool
use_pool()
print(ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())))
"""
    not_initialized = "3\n"
    assert python("-c", program, env=over_the_stand_in).stdout == not_initialized


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_with_no_driver_it_says_so():
    with pytest.raises(RuntimeError, match=r"NVIDIA driver|CUDA build"):
        use_pool()


def test_with_no_compiler_it_says_so(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(RuntimeError, match="needs a C\\+\\+20 compiler"):
        _shim.build("")

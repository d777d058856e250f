"""Whether this machine can run the GPU tests, and how their processes share its GPU."""

import contextlib
import ctypes
import functools
import os
import subprocess
import sys
import tempfile

from harness.build import LIB
from harness.daemon import Daemon

# See "On a GPU host" in docs/testing.md.
SHARING = os.environ.get("EXPERTD_TEST_GPU", "whole")
assert SHARING in ("whole", "half", "split", "alone", "emulated"), (
    f"EXPERTD_TEST_GPU cannot be {SHARING!r}"
)
EMULATOR = LIB / "emulator"
PRIVATE_MPS = os.environ.get("EXPERTD_TEST_MPS") == "1" or SHARING == "half"
# Killing a client of MPS can take down its server, and every other client with it.
UNDER_MPS = PRIVATE_MPS or "CUDA_MPS_PIPE_DIRECTORY" in os.environ


@functools.cache
def has_gpu():
    if SHARING == "emulated":
        return EMULATOR.exists()
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    if cuda.cuInit(0) != 0 or cuda.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return False
    return count.value > 0


def has_real_gpu():
    return SHARING != "emulated" and has_gpu()


@functools.cache
def ucx_takes_gpus():
    with Daemon("--peers", "127.0.0.1") as daemon:
        return tuple(map(int, daemon.status()["ucx_version"].split(".")[:2])) >= (1, 19)


@contextlib.contextmanager
def private_mps():
    """Processes that start in the block share the GPU through a server of their own."""
    control = "nvidia-cuda-mps-control"
    with tempfile.TemporaryDirectory(prefix="xpd-mps-") as folder:
        os.environ.update(CUDA_MPS_PIPE_DIRECTORY=folder, CUDA_MPS_LOG_DIRECTORY=folder)
        subprocess.run([control, "-d"], check=True, timeout=30)
        try:
            yield
        finally:
            subprocess.run([control], input=b"quit\n", check=True, timeout=30)


@contextlib.contextmanager
def half_held():
    """Under MPS, another process's kernel holds half of the SMs throughout the block."""
    command = [sys.executable, "-m", "harness.holder"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"holding\n"
        yield
        assert holder.poll() is None, "the SMs were not held to the end"


def split(alone):
    """The environment in which processes see four GPUs for one. See split_gpu.c."""
    shim = {"LD_AUDIT": str(LIB / "libpreload_split_gpu.so"), "SPLIT_GPU": "4"}
    return shim | ({"SPLIT_GPU_ALONE": "1"} if alone else {})

"""Whether this machine can run the GPU tests, and how their processes share its GPU."""

import contextlib
import ctypes
import functools
import os
import subprocess
import tempfile

from harness.daemon import Daemon

PRIVATE_MPS = os.environ.get("EXPERTD_TEST_MPS") == "1"
# Killing a client of MPS can take down its server, and every other client with it.
UNDER_MPS = PRIVATE_MPS or "CUDA_MPS_PIPE_DIRECTORY" in os.environ


@functools.cache
def has_gpu():
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    if cuda.cuInit(0) != 0 or cuda.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return False
    return count.value > 0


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

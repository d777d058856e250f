"""Whether this machine can run the GPU tests."""

import ctypes
import functools
import os

from harness.daemon import Daemon

# Killing a client of MPS can take down its server, and every other client with it.
UNDER_MPS = "CUDA_MPS_PIPE_DIRECTORY" in os.environ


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

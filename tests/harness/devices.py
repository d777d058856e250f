"""Memory, streams and graphs of the CPU and, through the driver API, of GPU 0."""

import contextlib
import ctypes
from ctypes import byref, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p

import numpy as np


def host_bytes(address, size):
    return np.frombuffer((c_ubyte * size).from_address(address), np.uint8)


class Host:
    stream = other_stream = None

    def __init__(self):
        self._blocks = {}

    def allocate(self, size):
        block = np.empty(size + 256, np.uint8)
        address = block.ctypes.data + -block.ctypes.data % 256
        self._blocks[address] = block
        return address

    def free(self, address):
        del self._blocks[address]

    def fill(self, address, byte, size):
        ctypes.memset(address, byte, size)

    def write(self, address, data):
        ctypes.memmove(address, data.ctypes.data, data.nbytes)

    def read(self, spans):
        return [host_bytes(address, size).copy() for address, size in spans]

    def reset(self):
        self._blocks.clear()


class Cuda:
    """All copies are on `stream`, so they are ordered with the operations there."""

    def __init__(self):
        self._driver = ctypes.CDLL("libcuda.so.1")
        device, context = c_int(), c_void_p()
        self.call("cuInit", c_uint(0))
        self.call("cuDeviceGet", byref(device), c_int(0))
        self.call("cuDevicePrimaryCtxRetain", byref(context), device)
        self.call("cuCtxSetCurrent", context)
        sms = c_int()
        self.call("cuDeviceGetAttribute", byref(sms), c_int(16), device)  # MULTIPROCESSOR_COUNT
        self.sms = sms.value
        self.stream, self.other_stream = c_void_p(), c_void_p()
        for stream in (self.stream, self.other_stream):
            self.call("cuStreamCreate", byref(stream), c_uint(1))  # Non-blocking.
        self._blocks, self._graphs = set(), []
        self._staging, self._staging_size = c_void_p(), 0

    def call(self, function, *arguments):
        result = getattr(self._driver, function)(*arguments)
        if result != 0:
            name = ctypes.c_char_p()
            self._driver.cuGetErrorName(result, byref(name))
            raise RuntimeError(f"{function} returned {result} ({name.value})")

    def allocate(self, size):
        address = c_uint64()
        self.call("cuMemAlloc_v2", byref(address), c_size_t(size))
        self._blocks.add(address.value)
        return address.value

    def free(self, address):
        self._blocks.remove(address)
        self.call("cuMemFree_v2", c_uint64(address))

    def fill(self, address, byte, size):
        self.call("cuMemsetD8Async", c_uint64(address), c_ubyte(byte), c_size_t(size), self.stream)

    def write(self, address, data):
        # The driver has staged pageable memory by the time that this returns.
        source, size = c_void_p(data.ctypes.data), c_size_t(data.nbytes)
        self.call("cuMemcpyHtoDAsync_v2", c_uint64(address), source, size, self.stream)

    def read(self, spans):
        """Waits once for all spans, since each wait can cost a round of time slices."""
        self._reserve_staging(sum(size for _, size in spans))
        at, staged = self._staging.value, []
        for address, size in spans:
            self.call(
                "cuMemcpyDtoHAsync_v2", c_void_p(at), c_uint64(address), c_size_t(size), self.stream
            )
            staged.append(host_bytes(at, size))
            at += size
        self.call("cuStreamSynchronize", self.stream)
        return [span.copy() for span in staged]

    def _reserve_staging(self, size):
        if size < self._staging_size:
            return
        if self._staging:
            self.call("cuMemFreeHost", self._staging)
        self._staging_size = max(2 * size, 4 << 20)
        self.call("cuMemHostAlloc", byref(self._staging), c_size_t(self._staging_size), c_uint(0))

    @contextlib.contextmanager
    def capture(self):
        """Captures the block's work on `stream`, and gives a function that replays it."""
        graph, executable = c_void_p(), c_void_p()
        self.call("cuStreamBeginCapture_v2", self.stream, c_int(0))  # Global, the strictest mode.
        try:
            yield lambda: self.call("cuGraphLaunch", executable, self.stream)
        except BaseException:
            self._driver.cuStreamEndCapture(self.stream, byref(graph))
            raise
        self.call("cuStreamEndCapture", self.stream, byref(graph))
        self.call("cuGraphInstantiateWithFlags", byref(executable), graph, c_uint64(0))
        self.call("cuGraphDestroy", graph)
        self._graphs.append(executable)

    def reset(self):
        self.call("cuCtxSynchronize")
        while self._graphs:
            self.call("cuGraphExecDestroy", self._graphs.pop())
        for address in list(self._blocks):
            self.free(address)

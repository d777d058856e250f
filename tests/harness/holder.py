"""As a program, it holds half of the GPU's SMs until its input ends."""

import ctypes
import sys
import time
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p

from harness.devices import Cuda

# Each block sets its word, and then waits for the first word.
KERNEL = b"""
.version 7.0
.target sm_80
.address_size 64
.visible .entry hold(.param .u64 words) {
    .reg .u64 first, own;
    .reg .u32 value;
    .reg .pred waits;
    ld.param.u64 first, [words];
    mov.u32 value, %ctaid.x;
    mad.wide.u32 own, value, 4, first;
    st.volatile.u32 [own + 4], 1;
again:
    nanosleep.u32 1000000;
    ld.volatile.u32 value, [first];
    setp.eq.u32 waits, value, 0;
    @waits bra again;
    ret;
}
"""
MOST_SHARED_BYTES, DYNAMIC_SHARED_BYTES, MAPPED = 97, 8, 2


def main():
    gpu, module, kernel, memory, shared = Cuda(), c_void_p(), c_void_p(), c_void_p(), c_int()
    blocks = gpu.sms // 2
    gpu.call("cuModuleLoadData", byref(module), KERNEL)
    gpu.call("cuModuleGetFunction", byref(kernel), module, b"hold")
    # With all of an SM's shared memory, a block has it to itself.
    gpu.call("cuDeviceGetAttribute", byref(shared), MOST_SHARED_BYTES, 0)
    gpu.call("cuFuncSetAttribute", kernel, DYNAMIC_SHARED_BYTES, shared)
    gpu.call("cuMemHostAlloc", byref(memory), c_size_t(4 + 4 * blocks), MAPPED)
    words = (c_uint * (1 + blocks)).from_address(memory.value)
    ctypes.memset(memory, 0, ctypes.sizeof(words))
    arguments = (c_void_p * 1)(ctypes.addressof(memory))
    gpu.call("cuLaunchKernel", kernel, blocks, 1, 1, 1, 1, 1, shared, gpu.stream, arguments, None)
    deadline = time.monotonic() + 60
    while not all(words[1:]) and time.monotonic() < deadline:
        time.sleep(0.01)
    print("holding" if all(words[1:]) else "its blocks did not all start", flush=True)
    sys.stdin.read()
    words[0] = 1
    gpu.call("cuCtxSynchronize")


if __name__ == "__main__":
    main()

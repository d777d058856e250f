"""Recycles daemon-owned memory, which the daemon's kernels use without a copy.

No result is put there, since a forked child would share it, and it counts against a quota.
"""

import ctypes
import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from . import _dtypes
from ._arrays import Array, Spec, round_up
from ._device import import_torch
from ._errors import InvalidError, NoMemoryError
from ._kinds import Kind, Kinds, dense_strides
from ._member import Member
from ._native import lib
from ._watch import Watch

_SMALL_BYTES = 64 << 10  # The least that a block has.
_ALIGNMENT = 256
_MAX_IDLE = 64
_IDLE_BYTES = 256 << 20  # Or twice the largest block, if that is more.


class _Block(NamedTuple):
    address: int
    size: int
    stream: int | None  # Only later work on the same stream is sure to follow its last use.
    pid: int
    # Makes the base of every array in the block, which so lives as long as any view of them.
    lease: Callable[[], object]

    def free(self) -> None:
        if self.pid == os.getpid():
            lib.xpd_free(self.address)


class _GpuLease:
    def __init__(self, address: int, size: int) -> None:
        interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        self.__cuda_array_interface__ = interface


# GPU blocks that outlived their group. Freeing one synchronises the GPU, which a finalizer must
# not do, so they wait for the next join or close.
_orphans: deque[_Block] = deque()


def free_orphans() -> None:
    while True:
        try:
            block = _orphans.popleft()
        except IndexError:
            return
        block.free()


def _bytes(spec: Spec) -> int:
    return math.prod(spec.shape) * _dtypes.ITEM_BYTES[spec.dtype]


def _place(kind: Kind, spec: Spec, memory: Any, offset: int) -> Array:
    layout = spec.shape, dense_strides(spec.shape), kind.dtype(spec.dtype)
    return kind.within(memory, offset, *layout) if _bytes(spec) else kind.allocator()(*layout)


class Recycler:
    def __init__(self, member: Member, exact: bool = False) -> None:
        self.kinds = Kinds(member.device)
        self._member = member
        self._device = member.device
        self._exact = exact
        self._lock = threading.RLock()
        self._lent: Watch[_Block] = Watch()
        self._idle: list[_Block] = []  # The least recently used comes first.
        self._idle_limit = _IDLE_BYTES
        self._bytes = 0  # Lent or idle. While this is within the limit, so are the idle ones.
        self._area: Any = None  # Its memory. Holding it keeps its block from being recycled.
        self._area_bytes = 0

    def map_area(self, size: int) -> None:
        if self._area is not None:
            return
        address = ctypes.c_void_p()
        self._member.call(lib.xpd_in_place_area, ctypes.byref(address))
        # A tensor of bytes takes another dtype only if its length divides. The area is whole MiB.
        self._area = self._lease(self._block(address, round_up(size, _ALIGNMENT), None))
        self._area_bytes = size

    def in_area(self, spec: Spec, offset: int, tensor: bool) -> Array:
        """An array in the in-place area."""
        if self._area is None:
            raise InvalidError("the group did not join with in_place_bytes")
        length, size = _bytes(spec), self._area_bytes
        if offset + length > size:
            raise InvalidError(
                f"the array takes {length} bytes from byte {offset}, but in_place_bytes is {size}"
            )
        return _place(self.kinds.named(tensor), spec, self._area, offset)

    def empty(self, spec: Spec, tensor: bool) -> Array:
        size = round_up(_bytes(spec), _ALIGNMENT)
        return _place(self.kinds.named(tensor), spec, self._lend(size) if size else None, 0)

    def _lend(self, size: int) -> Any:
        """A host buffer, or a GPU tensor of bytes."""
        stream = self._device.stream()
        with self._lock:
            self._idle += self._lent.dropped()
            memory = self._lease(self._reuse(size, stream) or self._allocate(size, stream))
            if len(self._idle) > _MAX_IDLE or self._bytes > self._idle_limit:
                self._trim(_MAX_IDLE)
        return memory

    def _lease(self, block: _Block) -> Any:
        lease = block.lease()
        self._lent.add(lease, block)
        if self._device.is_gpu:
            return import_torch().as_tensor(lease, device=self._device.name)
        return lease

    def _reuse(self, size: int, stream: int | None) -> _Block | None:
        # The most recently used block is the likeliest to be in the cache.
        idle, most = self._idle, 2 * size if size > _SMALL_BYTES else 2 * _SMALL_BYTES
        index = len(idle)
        for block in reversed(idle):
            index -= 1
            if size <= block.size <= most and block.stream == stream:
                return idle.pop(index)
        return None

    def _allocate(self, size: int, stream: int | None) -> _Block:
        if not self._exact:  # Sizes vary with the routing, so leave some room for the next call.
            size = round_up(size, max(_SMALL_BYTES, 1 << size.bit_length() >> 4))
        address = ctypes.c_void_p()
        try:
            self._member.call(lib.xpd_alloc, size, ctypes.byref(address))
        except NoMemoryError:
            if not self._idle:
                raise
            self._trim(0)
            self._member.call(lib.xpd_alloc, size, ctypes.byref(address))
        self._idle_limit = max(self._idle_limit, 2 * size)
        self._bytes += size
        return self._block(address, size, stream)

    def _block(self, pointer: ctypes.c_void_p, size: int, stream: int | None) -> _Block:
        address = pointer.value or 0
        if self._device.is_gpu:
            lease: Callable[[], object] = partial(_GpuLease, address, size)
        else:
            lease = partial((ctypes.c_ubyte * size).from_address, address)
        return _Block(address, size, stream, os.getpid(), lease)

    def _trim(self, count: int) -> None:
        while len(self._idle) > count or sum(b.size for b in self._idle) > self._idle_limit:
            block = self._idle.pop(0)
            self._bytes -= block.size
            block.free()

    def close(self) -> None:
        """Frees what is idle, and the rest when its arrays go."""
        with self._lock:
            self._area = None
            for lease, block in self._lent.clear():
                if lease is None:
                    self._idle.append(block)
                else:
                    dispose = _orphans.append if self._device.is_gpu else _Block.free
                    weakref.finalize(lease, dispose, block).atexit = False
            self._trim(0)

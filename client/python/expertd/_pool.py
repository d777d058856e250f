"""Recycles daemon-owned memory, which the daemon's kernels use without a copy."""

import ctypes
import math
import os
import threading
import weakref
from collections import deque
from typing import NamedTuple

import numpy as np

from . import _arrays, _dtypes
from ._arrays import Array, Spec, round_up
from ._device import import_torch
from ._errors import InvalidError, NoMemoryError, OperatingSystemError
from ._member import Member
from ._native import lib
from ._watch import Watch

_SMALL_BYTES = 64 << 10  # Copying less than this costs less than keeping track of a block.
_ALIGNMENT = 256
_MAX_LENT = 1024  # Leaves most of XPD_MAX_BUFFERS to the library and to Group.empty().
_MAX_IDLE = 64
_IDLE_BYTES = 256 << 20  # Or twice the largest block, if that is more.


class _Block(NamedTuple):
    address: int
    size: int
    stream: int | None  # Only later work on the same stream is sure to follow its last use.
    pid: int

    def free(self) -> None:
        if self.pid == os.getpid():
            lib.xpd_free(self.address)


class _Lease:
    """The base of every array in a block, so it lives as long as any view of them."""

    def __init__(self, block: _Block, size: int, on_gpu: bool) -> None:
        interface = {"shape": (size,), "typestr": "|u1", "data": (block.address, False)}
        if on_gpu:
            self.__cuda_array_interface__ = {**interface, "version": 2}
        else:
            self.__array_interface__ = {**interface, "version": 3}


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


class Pool:
    def __init__(self, member: Member, for_outputs: bool, exact: bool = False) -> None:
        self._member = member
        self._device = member.device
        self._for_outputs = for_outputs
        self._exact = exact
        self._lock = threading.RLock()
        self._lent: Watch[_Block] = Watch()
        self._idle: list[_Block] = []  # The least recently used comes first.
        self._idle_limit = _IDLE_BYTES
        self._area: Array = None  # Its bytes. Holding them keeps its block from being recycled.

    def map_area(self, size: int) -> None:
        address = ctypes.c_void_p()
        self._member.call(lib.xpd_in_place_area, ctypes.byref(address))
        block = _Block(address.value or 0, size, None, os.getpid())
        self._area = self._lease(block, size, tensor=False)

    def in_area(self, spec: Spec, offset: int, tensor: bool) -> Array:
        """An array in the in-place area."""
        if self._area is None:
            raise InvalidError("the group did not join with in_place_bytes")
        length, size = _bytes(spec), len(self._area)
        if offset + length > size:
            raise InvalidError(
                f"the array takes {length} bytes from byte {offset}, but in_place_bytes is {size}"
            )
        if not length:
            return _arrays.empty(spec, self._device, tensor)
        raw = self._area[offset : offset + length]
        from_numpy = tensor and not self._device.is_gpu
        return _arrays.view(import_torch().from_numpy(raw) if from_numpy else raw, spec)

    def outputs(self, specs: dict[str, Spec], tensor: bool) -> dict[str, Array]:
        """The outputs of one call: in one block where that saves a copy, or in ordinary memory."""
        arrays: dict[str, Array] = {}
        if self._for_outputs:
            large = {name: spec for name, spec in specs.items() if _bytes(spec) >= _SMALL_BYTES}
            # A graph would go on writing to a block after it had been recycled.
            if large and not self._device.capturing():
                try:
                    # On a GPU even a small copy is a launch.
                    arrays = self.carve(specs if self._device.is_gpu else large, tensor, _MAX_LENT)
                except (NoMemoryError, OperatingSystemError):
                    pass
        for name, spec in specs.items():
            if name not in arrays:
                arrays[name] = _arrays.empty(spec, self._device, tensor)
        return arrays

    def carve(
        self, specs: dict[str, Spec], tensor: bool, max_lent: float = math.inf
    ) -> dict[str, Array]:
        """Arrays that share one block."""
        starts, size = {}, 0
        for name, spec in specs.items():
            starts[name] = size
            size += round_up(_bytes(spec), _ALIGNMENT)
        raw = self._lend(size, tensor, max_lent) if size else None
        return {
            name: _arrays.view(raw[starts[name] : starts[name] + length], spec)
            if (length := _bytes(spec)) and raw is not None
            else _arrays.empty(spec, self._device, tensor)
            for name, spec in specs.items()
        }

    def _lend(self, size: int, tensor: bool, max_lent: float) -> Array:
        stream = self._device.stream()
        with self._lock:
            self._idle += self._lent.dropped()
            if len(self._lent) >= max_lent:
                raise NoMemoryError(f"{max_lent} blocks are in use")
            block = self._reuse(size, stream) or self._allocate(size, stream)
            raw = self._lease(block, size, tensor)
            self._trim(_MAX_IDLE)
        return raw

    def _lease(self, block: _Block, size: int, tensor: bool) -> Array:
        lease = _Lease(block, size, self._device.is_gpu)
        self._lent.add(lease, block)
        if self._device.is_gpu:
            return import_torch().as_tensor(lease, device=self._device.name)
        raw = np.asarray(lease)
        return import_torch().from_numpy(raw) if tensor else raw

    def _reuse(self, size: int, stream: int | None) -> _Block | None:
        # The most recently used block is the likeliest to be in the cache.
        for index in reversed(range(len(self._idle))):
            block = self._idle[index]
            if block.stream == stream and size <= block.size <= 2 * max(size, _SMALL_BYTES):
                return self._idle.pop(index)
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
        return _Block(address.value or 0, size, stream, os.getpid())

    def _trim(self, count: int) -> None:
        while len(self._idle) > count or sum(b.size for b in self._idle) > self._idle_limit:
            self._idle.pop(0).free()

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

"""What a test's function is given inside a rank's process."""

import contextlib
import ctypes
import functools
import re
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_void_p

import numpy as np

import expertd
from expertd._native import CallShape, Config, GroupInfo, check, lib
from harness.arrays import GUARD, MEMORIES, Array
from harness.devices import Cuda, Host
from harness.gpu import SHARING, UNDER_MPS
from harness.operations import Combine, Dispatch
from harness.reference import DTYPES, Shape, Traffic, ceil_div

DEVICES = ("cpu", "cuda")
EXECUTORS = ("auto", "daemon", "inline")
ARENA_BYTES = 2 << 20


@contextlib.contextmanager
def fails(status, *words):
    """The block must raise this status, with each of the words whole in its message."""
    try:
        yield
    except expertd.Error as error:
        allowed = [status] if isinstance(status, str) else status
        assert error.status in allowed, f"expected {status}, got {error.status}: {error}"
        for word in words:
            found = re.search(rf"(?<!\w){re.escape(str(word))}(?!\w)", str(error))
            assert found, f"{word!r} is missing from: {error}"
    else:
        raise AssertionError(f"expected {status}, but the call succeeded")


@contextlib.contextmanager
def refused_by(group, *words, status="invalid"):
    """As fails(), for a call that publishes. Then it lets the group, or the buffer, go on."""
    with fails(status, *words):
        yield
    group.retry()


@functools.cache
def open_device(name):
    return Cuda() if name == "cuda" else Host()


class Group:
    def __init__(self, pointer, shape, rank, device):
        self.pointer, self.shape, self.rank, self.device = pointer, shape, rank, device
        self.allocations = []
        self._rng = np.random.default_rng([rank, shape.hidden, shape.experts])
        self._next = self._end = 0
        self.area, self._area_used = None, 0

    def info(self):
        info = GroupInfo()
        check(lib.xpd_group_info(self.pointer, byref(info)))
        return info

    def failure(self):
        """The sticky status word, by name."""
        word = ctypes.cast(self.info().failure, ctypes.POINTER(ctypes.c_uint32))[0]
        return lib.xpd_status_name(word).decode()

    def check(self):
        check(lib.xpd_check(self.pointer))

    def retry(self):
        check(lib.xpd_retry(self.pointer))

    def wait(self, stream=None):
        check(lib.xpd_wait(self.pointer, stream or self.device.stream))

    def alloc(self, size):
        memory = c_void_p()
        check(lib.xpd_alloc(self.pointer, size, byref(memory)))
        self.allocations.append(memory.value)
        return memory.value

    def free(self, address):
        self.allocations.remove(address)
        check(lib.xpd_free(address))

    def reserve(self, size):
        """Makes the allocation that the next arrays are carved from."""
        self._next = self.alloc(size)
        self._end = self._next + size

    def carve(self, size):
        """Daemon-owned memory. Small arrays share an allocation, which is slow on a GPU."""
        size = ceil_div(size, 256) * 256
        if self._next + size > self._end:
            if size > ARENA_BYTES // 2:
                return self.alloc(size)
            self.reserve(ARENA_BYTES)
        self._next += size
        return self._next - size

    def carve_area(self, size):
        """Memory in the in-place area, as little aligned as it may be."""
        if not self.area:
            memory = c_void_p()
            check(lib.xpd_in_place_area(self.pointer, byref(memory)))
            self.area = memory.value
            self.allocations.append(self.area)
        start, self._area_used = self._area_used, self._area_used + ceil_div(size, 16) * 16
        return self.area + start

    def array(self, dimensions, dtype, memory=None, guard=GUARD):
        """Without `memory`, a seeded choice."""
        memory = memory or MEMORIES[self._rng.choice(4, p=[0.5, 0.36, 0.07, 0.07])]
        return Array(self, dimensions, dtype, memory, guard)

    def traffic(self, seed=0, **fields):
        return Traffic.random(self.shape, seed, **fields)

    def prepare(self, traffic=0, unfolded=False, biases=0, memory=None, in_place=False, **fields):
        """The dispatch and combine of a round, not yet run. `traffic` may be a seed."""
        if not isinstance(traffic, Traffic):
            traffic = self.traffic(traffic, weighted=not unfolded)
        dispatch = Dispatch(self, traffic, memory, **fields)
        return dispatch, Combine(dispatch, unfolded, biases, memory, in_place)

    def round(self, traffic=0, **fields):
        """Runs and checks a round, and returns its outputs by name."""
        dispatch, combine = self.prepare(traffic, **fields)
        dispatch.run()
        combine.run()
        result = dispatch.verify() | combine.verify()
        dispatch.release()
        return result

    def leave(self):
        pointer, self.pointer = self.pointer, None
        lib.xpd_leave(pointer)


class Rank:
    """Lives for one test, so its functions can keep state on it between calls."""

    def __init__(self, rank, target, socket, name):
        self.rank, self.target, self.socket, self.name = rank, target, socket, name
        self.device_name, self.executor = target.split("-")
        self.on_gpu = self.device_name == "cuda"
        self.group, self._groups, self._used_device = None, [], False
        self.closing = []  # To call at the end of the test.

    @property
    def device(self):
        self._used_device = True
        return open_device(self.device_name)

    def config(self, shape, name=None, socket=None, **fields):
        config = Config()
        config.name, config.socket = (name or self.name).encode(), (socket or self.socket).encode()
        config.rank, config.dtype = self.rank, list(DTYPES).index(shape.dtype)
        config.device = DEVICES.index(self.device_name)
        config.executor = EXECUTORS.index(self.executor)
        for name in ("ranks", "experts", "top_k", "hidden", "max_tokens", "depth", "folded_only"):
            setattr(config, name, getattr(shape, name))
        config.node_folding = shape.folded_nodes is not None
        if shape.placement is not None:
            config.table = np.array(shape.placement, np.int32)
            config.placement = config.table.ctypes.data
        for name, value in fields.items():
            setattr(config, name, value)
        config.sms = config.sms or self.sms(shape.ranks) or 0
        return config

    def sms(self, ranks):
        """A daemon knows only of its own ranks, and a test may keep a second group waiting."""
        if not (UNDER_MPS and self.on_gpu):
            return None
        free = self.device.sms // 2 if SHARING == "half" else self.device.sms
        return max(free // max(2 * ranks, 1), 1)

    def group_bytes(self, shape, node_ranks=0, **fields):
        size = ctypes.c_size_t()
        check(lib.xpd_group_bytes(self.config(shape, **fields), node_ranks, size))
        return size.value

    def join(self, shape=None, config=None, **fields):
        """Joins with the default shape unless given one. `fields` are those of xpd_config_t."""
        shape, device, pointer = shape or Shape(), self.device, c_void_p()
        config = config or self.config(shape, **fields)
        check(lib.xpd_join(byref(config), byref(pointer)))
        self.group = group = Group(pointer, shape, config.rank, device)
        self._groups.append(group)
        # Calls state their shape where `fields` have given the group another.
        own = {name: getattr(shape, name) for name in ("experts", "top_k", "hidden", "max_tokens")}
        own["dtype"] = list(DTYPES).index(shape.dtype)
        differs = any(getattr(config, name) != value for name, value in own.items())
        group.stated = CallShape(**own) if differs else None
        return group

    def close(self):
        while self.closing:
            self.closing.pop()()
        groups, self._groups = self._groups, []
        for group in groups:
            group.leave()
        if self._used_device:
            self.device.reset()
        for group in groups:
            for address in list(group.allocations):
                group.free(address)


def rounds_as_threads(me, sockets, join_timeout_ms):
    """Runs a rank for each socket in this process, through a folded and an unfolded round."""

    def rank(number):
        thread = Rank(number, me.target, sockets[number], me.name)
        group = thread.join(Shape(len(sockets), 100, 3, 24, 4), join_timeout_ms=join_timeout_ms)
        try:
            for unfolded in (False, True):
                traffic = group.traffic(tokens=2, weighted=not unfolded)
                group.round(traffic, unfolded=unfolded, memory="ordinary")
        finally:
            group.leave()

    with ThreadPoolExecutor(len(sockets)) as threads:
        list(threads.map(rank, range(len(sockets))))

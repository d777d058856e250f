"""Owns an xpd_group_t, and keeps every call on it apart from xpd_leave()."""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from . import _interrupt, _native
from ._device import Device
from ._errors import Error, InvalidError, NoMemoryError, OperatingSystemError, UnsupportedError
from ._native import lib

_FAILURES = range(_native.ERR_MISMATCH, _native.ERR_DEVICE + 1)
_REFUSALS = InvalidError, NoMemoryError, OperatingSystemError, UnsupportedError


def _is_out_of_memory(error: BaseException) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(error, (MemoryError, getattr(torch, "OutOfMemoryError", MemoryError)))


class Member:
    def __init__(
        self,
        config: _native.Config | _native.PoolConfig,
        device: Device,
        join: Callable[..., int] = lib.xpd_join,
    ) -> None:
        self.device = device
        self.closed = False
        self.failed = False  # Whether a call has raised the group's failure.
        self._pid = os.getpid()
        self._pointer = ctypes.c_void_p()
        self._streams: dict[int | None, ctypes.c_void_p] = {}
        self._inside: set[int] = set()  # Threads that are in a call.
        self._leaving = threading.RLock()
        self._stop = ctypes.c_bool()
        self._callback = _interrupt.callback(self._stop)
        config.interrupted = ctypes.cast(self._callback, ctypes.c_void_p)
        try:
            self._check(join(config, ctypes.byref(self._pointer)))
        except BaseException:
            self.leave(wait=False)  # Ctrl-C may have come just after a join that worked.
            raise

    def _check(self, status: int) -> None:
        error = _native.last_error(status) if status else None
        if status in _FAILURES:
            self.failed = True
        _interrupt.reraise()
        if error:
            try:
                raise error
            finally:
                del error  # A cycle through this frame would keep the callers' arrays alive.

    def stream(self) -> ctypes.c_void_p:
        """The stream for a call that is about to be made. Each is always the same object."""
        stream = self.device.stream()
        try:
            return self._streams[stream]
        except KeyError:
            return self._streams.setdefault(stream, ctypes.c_void_p(stream))

    def require_open(self) -> None:
        if self.closed:
            raise InvalidError("the group is closed")

    def call(self, function: Callable[..., int], *arguments: Any) -> None:
        thread = threading.get_ident()
        try:
            # leave() does the same two steps in the other order, so one of us sees the other.
            self._inside.add(thread)
            if self.closed:
                self.require_open()
            status = function(self._pointer, *arguments)
            if status or _interrupt.caught:  # Each call that this spares shows in a decode step.
                self._check(status)
        finally:
            self._inside.discard(thread)

    def abandon(self, error: BaseException, sent: bool = False) -> bool:
        """For an exception that ends a call which publishes. Says whether `retry()` is now due."""
        ours = isinstance(error, Error)
        if self.closed or ours and not isinstance(error, _REFUSALS):
            return False
        # A signal handler can raise anything, and at any point.
        refused = not sent and (ours or isinstance(error, TypeError) or _is_out_of_memory(error))
        status = _native.ERR_INVALID if refused else _native.ERR_INTERRUPTED
        cause = str(error) if ours else f"a call was ended by {type(error).__name__}"
        try:
            self.call(lib.xpd_abandon_call, status, cause.encode(errors="replace"))
        except Error as told:
            held = refused and "retry()" in str(told)
            if held and ours and "retry()" not in cause:
                error.args = (f"{cause}{str(told)[str(told).rindex('; this rank') :]}",)
            return held
        return False

    def leave(self, wait: bool) -> None:
        """Ends other threads' waits, optionally waits for GPU work, and leaves."""
        self.closed = True
        if os.getpid() != self._pid:
            return
        self._stop.value = True
        if threading.get_ident() in self._inside:
            return  # A signal handler, on top of a call. A later close, or exit, frees the group.
        with self._leaving:
            while self._inside:
                time.sleep(0.001)
            self._stop.value = False
            pointer, self._pointer = self._pointer, ctypes.c_void_p()
            try:
                if pointer and wait and self.device.is_gpu and not self.failed:
                    # A graph's replays are not seen here, but are usually on the current stream.
                    self.stream()
                    self._wait_for_streams(pointer)
            finally:
                lib.xpd_leave(pointer)

    def _wait_for_streams(self, pointer: ctypes.c_void_p) -> None:
        # A report of skipped input must not cut short the work on the other streams.
        skipped = None
        for stream in tuple(self._streams):
            status = lib.xpd_wait(pointer, stream)
            if status in (_native.ERR_INVALID, _native.ERR_CAPACITY, _native.ERR_UNANSWERED):
                skipped = skipped or _native.last_error(status)
                status = _native.OK
            self._check(status)
        if skipped:
            raise skipped

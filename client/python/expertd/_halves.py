"""What a dispatch and a combine share when they are made in two calls."""

import contextlib
from collections.abc import Callable
from ctypes import c_uint64
from itertools import starmap
from typing import Any, Generic, TypeVar

from . import _native
from ._context import Context
from ._errors import LEAVE_NANS, CapacityError, UnansweredError

T = TypeVar("T")
_ENDINGS = _native.OK, _native.ERR_CAPACITY, _native.ERR_UNANSWERED


class Halves(Generic[T]):
    """Ctrl-C can come between any two steps, so `collect()` and `discard()` may be repeated."""

    __slots__ = ("_context", "_operation", "_outputs", "_statuses", "key")
    _context: Context
    key: int  # In the watch on its `Pending`, once it has one.

    def begin(self) -> None:
        self._operation = c_uint64()  # 0 until it is published.
        self._statuses: list[int] = []

    def publish(self) -> None:
        raise NotImplementedError

    def _prepare(self) -> tuple[Callable[..., int], Any, bytes, object]:
        """The library's collect, its outputs, their struct and the stream."""
        raise NotImplementedError

    def _result(self, outputs: Any) -> T:
        raise NotImplementedError

    def _attach(self, error: Any, outputs: Any) -> None:
        raise NotImplementedError

    def _shrink(self) -> None:
        """Readies it for a collect whose result nobody wants."""
        raise NotImplementedError

    @property
    def in_flight(self) -> bool:
        return bool(self._operation) and not self._has_ended()

    def _has_ended(self) -> bool:
        return bool(self._statuses) and self._statuses[-1] in _ENDINGS

    def _noting(self, group: object, function: Callable[..., int], *arguments: object) -> int:
        # No bytecode, and so no signal handler, runs between the call and the note.
        self._statuses.extend(starmap(function, ((group, *arguments),)))
        return self._statuses[-1]

    def collect(self) -> T:
        try:
            if not self._has_ended():
                function, self._outputs, out, stream = self._prepare()
                self._context.member.call(self._noting, function, self._operation, out, stream)
            elif self._statuses[-1] == _native.ERR_CAPACITY:
                raise CapacityError("rows were dropped, for want of capacity")
            elif self._statuses[-1] != _native.OK:
                raise UnansweredError("a request was not answered")
        except LEAVE_NANS as error:
            self._attach(error, self._outputs)
            raise
        return self._result(self._outputs)

    def discard(self) -> None:
        """Collects, and throws the result away."""
        if self.in_flight:
            self._shrink()
        if self._operation:
            with contextlib.suppress(*LEAVE_NANS):
                self.collect()

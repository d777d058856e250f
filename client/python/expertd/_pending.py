"""An operation between its two halves."""

import threading
from typing import Any, Generic, TypeVar

from ._errors import LEAVE_NANS, Error
from ._halves import Halves
from ._watch import Watch

T = TypeVar("T")


class Pending(Generic[T]):
    """An operation that is published and not yet collected, from `wait=False`.

    If it is dropped, the group's next operation collects it, discards the result and warns.
    """

    def __init__(self, group: object, operation: Halves[T], watch: Watch[Halves[Any]]):
        self._group = group  # A group that becomes garbage leaves.
        self._lock = threading.Lock()
        self._operation: Halves[T] | None = operation
        self._overflow: Error | None = None
        self._watch = watch
        operation.begin()
        self._key = operation.key = watch.add(
            self, operation
        )  # First, so that no exception can strand it.
        operation.publish()

    def wait(self) -> T:
        """Issues the collect, on the current stream, and returns its result.

        Any thread may call this. Later calls give the same result.
        """
        with self._lock:
            if self._operation is not None:
                try:
                    self._result = self._operation.collect()
                except LEAVE_NANS as error:  # Unlike the other errors, these end the operation.
                    self._overflow = error
                self._watch.forget(self._key)
                self._operation = self._group = None
        if self._overflow is not None:
            raise self._overflow
        return self._result

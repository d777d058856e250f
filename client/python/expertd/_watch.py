"""Learns which objects have become garbage, without running code when they do.

A finalizer runs on any thread, in the middle of anything: with a lock held, in a graph capture,
or while the group closes. It also swallows a Ctrl-C. So here it is only `deque.append`.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Watch(Generic[T]):
    def __init__(self) -> None:
        self._watched: dict[int, tuple[weakref.ref[Any], T]] = {}
        self.dead: deque[weakref.ref[Any]] = deque()  # While it is empty, so is dropped().

    def __len__(self) -> int:
        return len(self._watched)

    def add(self, owner: object, value: T) -> int:
        """Keeps `value` until `owner` is garbage. Returns a key for forget()."""
        reference = weakref.ref(owner, self.dead.append)
        self._watched[key := id(reference)] = reference, value
        return key

    def forget(self, key: int) -> None:
        self._watched.pop(key, None)

    def take(self) -> T | None:
        """Takes out a value whose owner has gone, if there is one."""
        while self.dead:
            try:
                return self._watched.pop(id(self.dead.popleft()))[1]
            except LookupError:  # Another thread came first.
                continue
        return None

    def dropped(self) -> Iterator[T]:
        """Takes out all of those."""
        while (value := self.take()) is not None:
            yield value

    def drain(self, finish: Callable[[T], None]) -> None:
        """As `dropped()`, for one thread, but each stays until `finish` has returned."""
        while self.dead:
            key = id(self.dead[0])
            if key in self._watched:
                finish(self._watched[key][1])
                self.forget(key)
            self.dead.popleft()

    def give_up(self, key: int) -> None:
        """Treats an owner as garbage, though a traceback may hold it."""
        if key in self._watched:
            self.dead.append(self._watched[key][0])

    def clear(self) -> Iterator[tuple[object | None, T]]:
        """Takes out every value, with its owner if that still lives."""
        while self._watched:
            reference, value = self._watched.popitem()[1]
            yield reference(), value

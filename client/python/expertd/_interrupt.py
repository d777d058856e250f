"""Lets Ctrl-C, or any signal handler that raises, end a wait inside the library.

Python runs signal handlers between the main thread's bytecodes, so the library must call back
into Python while it waits. But ctypes swallows an exception that leaves a callback, and in a
plain function the handler can run before the first `try`. So the only bytecode that the callback
reaches is a generator that is suspended inside its `try`. The rest is built of C iterators.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Iterator
from itertools import chain, repeat
from typing import Any

from ._native import Interrupted

# Both are keyed by thread, and only ever hold the main thread.
_polls: dict[int, Iterator[int]] = {}
caught: dict[int, BaseException] = {}


def _run_handlers(thread: int) -> Iterator[int]:
    try:
        yield 0  # Apart from the loop, whose backward jump must also land inside the `try`.
        while True:
            yield 0
    except GeneratorExit:
        raise
    except BaseException as exception:
        caught[thread] = exception


def _arm() -> None:
    thread = threading.main_thread().ident or 0
    poll = chain(_run_handlers(thread), repeat(1))
    next(poll)
    _polls[thread] = poll


def callback(stop: ctypes.c_bool) -> Any:
    """A callback for Config.interrupted. Setting `stop` also ends waits, on every thread."""
    polls = map(_polls.get, iter(threading.get_ident, None), repeat(repeat(0)))
    answers: Iterator[Any] = map(max, map(next, polls), map(bool, repeat(stop)))
    return Interrupted(functools.partial(next, answers))


def reraise() -> None:
    """Raises what a signal handler raised during this thread's last call, if anything."""
    if caught and (exception := caught.pop(threading.get_ident(), None)) is not None:
        _arm()
        raise exception


_arm()
os.register_at_fork(after_in_child=_arm)

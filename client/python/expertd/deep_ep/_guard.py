"""Ends the process when a group fails. A graph's replay has no call that could raise."""

import contextlib
import ctypes
import os
import threading
import time
import weakref
from typing import Any

import torch

from .._errors import DeviceError, Error, InterruptError
from .._group import Group, _info
from .._member import Member
from .._native import lib

_POLL_SECONDS = 0.001
EXIT_STATUS = 70
_WAIT_UNTIL_EQUAL = 1
_gated: "weakref.WeakSet[Member]" = weakref.WeakSet()


def guard(group: Group) -> None:
    """Watches the group until it closes."""
    arguments = group._member, f"rank {group.rank} of group {group.name}"
    threading.Thread(target=_watch, args=arguments, name="expertd-guard", daemon=True).start()


def gate(group: Group) -> None:
    """In a capture: a replay goes no further once the group has failed, so nobody reads it."""
    member = group._member
    _gated.add(member)
    stream = torch.cuda.current_stream(member.device.ordinal).cuda_stream
    result = ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2(
        ctypes.c_void_p(stream), ctypes.c_uint64(_info(member).failure), 0, _WAIT_UNTIL_EQUAL
    )
    if result:
        raise DeviceError(f"cuStreamWaitValue32 returned {result}")


def _watch(member: Member, who: str) -> None:
    def check(pointer: Any) -> int:
        # Unless it has failed, xpd_check() would take a report that is meant for the caller.
        return word.value and int(lib.xpd_check(pointer))

    try:
        word = ctypes.c_uint32.from_address(_info(member).failure)
        while True:
            member.call(check)
            time.sleep(_POLL_SECONDS)
    except Error as error:
        # After a KeyboardInterrupt the caller goes on, unless its replays would now hang.
        if member.closed or (isinstance(error, InterruptError) and member not in _gated):
            return
        text = f"expertd: {who} ends its process, as its results are undefined: {error}\n"
        with contextlib.suppress(OSError):
            os.write(2, text.encode(errors="replace"))
        os._exit(EXIT_STATUS)  # Exit handlers would leave time to send those results.

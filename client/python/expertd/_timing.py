"""Marks, and the split of an operation's time."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from . import _native
from ._errors import Error
from ._member import Member
from ._native import lib


@dataclass(frozen=True)
class Timing:
    """Where one operation's time went. Time between its halves is in none of these.

    Attributes:
        epoch: The operation's number in its group, from 1.
        peer_ns: Waiting for a rank to publish, or to free a slot.
        network_ns: Waiting for a parcel that was on its way.
        moving_ns: Moving data.
        last_rank: The rank that was waited for longest, if any.
    """

    epoch: int
    peer_ns: int
    network_ns: int
    moving_ns: int
    last_rank: int | None


def last(member: Member) -> Timing | None:
    split = _native.Timing()
    member.call(lib.xpd_last_timing, split)
    if not split.epoch:
        return None
    last_rank = split.last_rank if split.last_rank >= 0 else None
    return Timing(split.epoch, split.peer_ns, split.network_ns, split.moving_ns, last_rank)


@contextlib.contextmanager
def mark(member: Member, label: bytes) -> Iterator[None]:
    stream = member.stream()
    member.call(lib.xpd_mark, stream, label)
    try:
        yield
    except BaseException:
        with contextlib.suppress(Error):  # It would hide the block's own error.
            member.call(lib.xpd_mark, stream, None)
        raise
    member.call(lib.xpd_mark, stream, None)

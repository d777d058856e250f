"""A buffer's groups. The first holds its reservations and knows which ranks live.

The others are joined as shapes become known.
"""

import contextlib
import itertools
import math
import os
import socket
import weakref
from collections import Counter
from typing import Any

import torch

from .._arguments import wrong_type
from .._device import Device
from .._errors import (
    CapacityError,
    Error,
    InvalidError,
    MismatchError,
    NoMemoryError,
    RankLostError,
    UnsupportedError,
)
from .._group import Group
from .._join import group_bytes, join
from .._names import draw
from ._guard import guard
from ._reservation import Reservation
from ._settings import name_stem
from ._sizes import EXCHANGE_BYTES
from ._streams import Streams


def rank_and_size(group: Any, comm: Any = None) -> tuple[int, int]:
    if isinstance(group, torch.distributed.ProcessGroup):
        return group.rank(), group.size()
    if group is None and hasattr(comm, "allgather"):
        return comm.Get_rank(), comm.Get_size()
    raise wrong_type("group", group, "a ProcessGroup, or None beside an MPI comm")


def _gather(group: Any, comm: Any, value: Any) -> list[Any]:
    if group is None:
        return list(comm.allgather(value))
    values = [None] * group.size()
    torch.distributed.all_gather_object(values, value, group=group)
    return values


class Groups:
    """`agreed` holds the constructor's arguments that must be equal on every rank.

    With `mask_after`, the buffer outlives its ranks. The limits are those of `expertd.join()`.
    """

    def __init__(
        self,
        group: Any,
        comm: Any,
        device: Any,
        agreed: dict[str, Any],
        name: object,
        *,
        timeout: float | None = None,
        join_timeout: float | None = None,
        mask_after: float | None = None,
    ) -> None:
        self.rank, self.ranks = rank_and_size(group, comm)
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        self.where = Device(device)
        self.device = torch.device(self.where.name)
        self.streams = Streams(self.where)
        self.closed = False
        self.refusal: str | None = None  # Until retry().
        self.mask_after = mask_after
        self._timeout, self._join_timeout = timeout, join_timeout
        self._numbers = itertools.count(1)
        self._parts: list[Group | Reservation] = []
        weakref.finalize(self, _finalise, os.getpid(), self.streams, self._parts).atexit = False

        node = socket.gethostname(), os.environ.get("EXPERTD_SOCKET")
        identity = draw(name_stem(name))
        agreed = {**agreed, "device": self.device.type}
        nodes, identities, all_agreed, join_timeouts = zip(
            *_gather(group, comm, (node, identity, agreed, join_timeout)), strict=True
        )
        for key, value in all_agreed[0].items():
            for rank, theirs in enumerate(all_agreed):
                if (other := theirs.get(key)) != value:
                    raise MismatchError(f"{key} is {value} on rank 0, but {other} on rank {rank}")
        # Containers may share a daemon unseen, which only makes this the more careful.
        self.node_ranks = min(Counter(nodes).values())
        self.physical_domain = len(set(nodes)), nodes.count(node)
        self._is_patient = not any(join_timeouts)
        self._name, secret = identities[0]
        self._options = {
            "rank": self.rank,
            "executor": "inline" if self.where.is_gpu else "daemon",
            "secret": secret,
        }
        least = {"experts": 1, "top_k": 1, "hidden": 1, "max_tokens": 1}
        masks = None if mask_after is None else math.inf
        self.first = self.join(f"{self._name}-buffer", masks, **least)

    def require_open(self) -> None:
        if self.closed:
            raise InvalidError("the buffer has been destroyed")

    def _working(self) -> list[Group]:
        return [part for part in self._parts if isinstance(part, Group) and not part._member.failed]

    def abandon(self, error: BaseException) -> None:
        """For an exception that ends a call which publishes."""
        if isinstance(error, CapacityError) and self.where.is_gpu:  # Of an earlier call.
            error = InvalidError(*error.args)
        cause = str(error).partition("; this rank publishes")[0]
        held = [group._member.abandon(error) for group in self._working()]
        if any(held) and self.refusal is None:
            self.refusal = cause

    def retry(self) -> None:
        self.require_open()
        for group in self._working():
            with contextlib.suppress(Error):  # Its next call says so.
                group.retry()
        self.refusal = None

    def reserve(self, name: str, budget: int) -> Reservation:
        try:
            reservation = Reservation(self.first, name, budget)
        except Error as error:
            self.close()
            error.args = (f"cannot reserve {name}, {budget} bytes: {error}",)
            raise
        self._parts.append(reservation)
        return reservation

    def _sized(self, shape: dict[str, Any]) -> dict[str, Any]:
        return {
            "ranks": self.ranks,
            "device": self.where.name,
            "exchange_bytes": EXCHANGE_BYTES,
            **shape,
        }

    def bytes_of(self, **shape: Any) -> int:
        return group_bytes(node_ranks=self.node_ranks, **self._sized(shape))

    def join(
        self,
        name: str,
        mask_after: float | None,
        sms: int | None = None,
        join_timeout: float | None = None,
        **shape: Any,
    ) -> Group:
        group = join(
            name,
            on_failure="fail" if mask_after is None else "mask",
            timeout=self._timeout,
            join_timeout=join_timeout or self._join_timeout,
            mask_after=None if mask_after == math.inf else mask_after,
            sms=sms if self.where.is_gpu else None,
            **self._options,
            **self._sized(shape),
        )
        self._parts.append(group)
        return group

    def _await_ranks(self) -> None:
        """A join cannot tell a slow rank from a dead one, but an operation can."""
        self.streams.follow()
        self.first.barrier()
        self.first.wait()
        if gone := self.first.masked:
            raise RankLostError(
                f"the first dispatch of a shape needs every rank, but rank {gone[0]} is gone"
            )

    def add(
        self,
        reservation: Reservation,
        purpose: str,
        *,
        masks: bool = False,
        sms: int | None = None,
        leave: int = 0,
        **shape: Any,
    ) -> Group:
        """Joins a group within the reservation's budget, less the bytes to `leave` for another."""
        self.require_open()
        if self.where.capturing():
            raise InvalidError(
                "the first dispatch of each shape joins a group, which cannot be captured: "
                "make one call before the capture"
            )
        budget, size = max(reservation.budget - leave, 1), self.bytes_of(**shape)
        # One that masks has no rounds, and a hint cannot know top-k or the nodes, so it may exceed.
        if size > budget and not masks:
            shape["memory_budget"] = budget
            try:
                size = self.bytes_of(**shape)
            except (NoMemoryError, UnsupportedError) as error:
                too_small = f"{reservation.name} is {reservation.budget}, too little for this shape"
                error.args = (f"{too_small}: {error}",)
                raise
        if self._is_patient:
            self._await_ranks()
        before = len(reservation.spare)
        reservation.release(size)
        try:
            # Ranks that disagree on the shape still meet under this name, and are told so.
            name = f"{self._name}-{next(self._numbers)}-{purpose}"
            group = self.join(name, self.mask_after if masks else None, sms, **shape)
        except Error:
            with contextlib.suppress(Error):
                reservation.resize(before)
            raise
        if self.where.is_gpu and not masks:
            guard(group)
        return group

    def close(self) -> None:
        if not self.closed:
            self.closed, self.refusal = True, None
            _close(self.streams, self._parts)


def _close(streams: Streams, parts: list[Group | Reservation]) -> None:
    if streams.private is not None:  # Leaving fails a group, which would hold up queued replays.
        torch.cuda.synchronize(streams.private.device)
    errors = []
    while parts:
        try:
            parts.pop().close()
        except Error as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _finalise(pid: int, streams: Streams, parts: list[Group | Reservation]) -> None:
    """Unlike a dropped Group, this waits for queued work, whose results the caller may hold."""
    if parts and pid == os.getpid():
        with contextlib.suppress(Error):
            _close(streams, parts)

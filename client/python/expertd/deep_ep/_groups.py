"""A buffer's groups. One holds its reservations, and others are joined as shapes become known."""

import contextlib
import itertools
import os
import secrets
import socket
import weakref
from collections import Counter
from typing import Any

import torch

from .._arguments import wrong_type
from .._device import Device
from .._errors import Error, InvalidError, MismatchError, NoMemoryError, UnsupportedError
from .._group import Group
from .._join import group_bytes, join
from ._guard import guard
from ._reservation import Reservation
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
    """`agreed` holds the constructor's arguments that must be equal on every rank."""

    def __init__(
        self,
        group: Any,
        comm: Any,
        device: Any,
        agreed: dict[str, Any],
        timeout: float,
        join_timeout: float | None = None,
    ) -> None:
        self.rank, self.ranks = rank_and_size(group, comm)
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        self.where = Device(device)
        self.device = torch.device(self.where.name)
        self.streams = Streams(self.where)
        self.closed = False
        self._timeout = timeout
        self._numbers = itertools.count(1)
        self._parts: list[Group | Reservation] = []
        weakref.finalize(self, _finalise, os.getpid(), self.streams, self._parts).atexit = False

        node = socket.gethostname(), os.environ.get("EXPERTD_SOCKET")
        tokens = secrets.token_hex(8), secrets.token_hex(32)
        agreed = {**agreed, "device": self.device.type}
        nodes, all_tokens, all_agreed = zip(
            *_gather(group, comm, (node, tokens, agreed)), strict=True
        )
        for name, value in all_agreed[0].items():
            for rank, theirs in enumerate(all_agreed):
                if (other := theirs.get(name)) != value:
                    raise MismatchError(f"{name} is {value} on rank 0, but {other} on rank {rank}")
        # Containers may share a daemon unseen, which only makes this the more careful.
        self.node_ranks = min(Counter(nodes).values())
        self._name = f"deep-ep-{all_tokens[0][0]}"
        self._options = {
            "rank": self.rank,
            "executor": "inline" if self.where.is_gpu else "daemon",
            "secret": all_tokens[0][1],
            "join_timeout": join_timeout,
        }
        least = {"experts": 1, "top_k": 1, "hidden": 1, "max_tokens": 1}
        self.first = self.join(self._name, False, **least)

    def require_open(self) -> None:
        if self.closed:
            raise InvalidError("the buffer has been destroyed")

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

    def join(self, name: str, masks: bool, sms: int | None = None, **shape: Any) -> Group:
        group = join(
            name,
            on_failure="mask" if masks else "fail",
            timeout=None if masks else self._timeout,
            mask_after=self._timeout if masks else None,
            sms=sms if self.where.is_gpu else None,
            **self._options,
            **self._sized(shape),
        )
        self._parts.append(group)
        return group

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
        too_small = f"{reservation.name} is {reservation.budget}, too little for this shape"
        if size > budget:
            if masks:
                raise NoMemoryError(f"{too_small}: with enable_shrink it needs {size} bytes")
            shape["memory_budget"] = budget
            try:
                size = self.bytes_of(**shape)
            except (NoMemoryError, UnsupportedError) as error:
                error.args = (f"{too_small}: {error}",)
                raise
        before = len(reservation.spare)
        reservation.release(size)
        try:
            # Ranks that disagree on the shape still meet under this name, and are told so.
            name = f"{self._name}-{next(self._numbers)}-{purpose}"
            group = self.join(name, masks, sms, **shape)
        except Error:
            with contextlib.suppress(Error):
                reservation.resize(before)
            raise
        if self.where.is_gpu and not masks:
            guard(group)
        return group

    def close(self) -> None:
        if not self.closed:
            self.closed = True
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

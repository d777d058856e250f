"""A buffer's group, and the order of the calls on it."""

import contextlib
import functools
import operator
import os
import sys
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch

from .._arguments import wrong_type
from .._device import Device
from .._errors import CapacityError, Error, InvalidError, MismatchError, NoMemoryError
from .._folding import node_of, pays
from .._group import Group
from .._join import join
from .._kinds import Tensors
from .._names import draw
from . import _sizes
from ._gate import gate
from ._guard import guard
from ._settings import name_stem
from ._streams import Streams

Hook = Callable[[], None]
Method = TypeVar("Method", bound=Callable[..., Any])

_nominal_tokens = functools.lru_cache(1024)(operator.attrgetter("nominal_tokens"))


@dataclass(frozen=True)
class Place:
    """What a process needs to be one of a buffer's ranks."""

    rank: int
    ranks: int
    name: str
    secret: str
    nominal_tokens: int
    physical_domain: tuple[int, int]  # The nodes, and the ranks on this one.
    node_folding: bool
    combine_format: int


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


def default_device(device: Any) -> Device:
    return Device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)


def meet(
    group: Any, comm: Any, where: Device, size: int, agreed: dict[str, Any], name: object
) -> Place:
    """`agreed` holds what must be equal on every rank, with the two settings of combines."""
    rank, ranks = rank_and_size(group, comm)
    device, node = where.name.partition(":")[0], node_of(None)
    told = node, draw(name_stem(name)), {**agreed, "device": device}
    nodes, identities, all_agreed = zip(*_gather(group, comm, told), strict=True)
    for key, value in all_agreed[0].items():
        for other, theirs in enumerate(all_agreed):
            if (found := theirs.get(key)) != value:
                raise MismatchError(f"{key} is {value} on rank 0, but {found} on rank {other}")
    by_node = Counter(nodes)
    folds = agreed["node_folding"]
    if folds is None:  # Only the low-latency mode's weights come late.
        folds = pays(nodes, _sizes.TOP_K, late_weights=bool(agreed.get("low_latency_mode")))
    tokens = _sizes.nominal_tokens(size, ranks, device, set(by_node.values()), folds)
    domain = len(by_node), by_node[node]
    group_name, secret = identities[0]
    return Place(rank, ranks, group_name, secret, tokens, domain, folds, agreed["quantise_combine"])


class Transport:
    """With `mask_after`, which may be infinite, the buffer outlives its ranks.

    Attributes:
        size_name: The arguments that gave the buffer its bytes, for messages.
        lacking: With masks, every collect writes it. So a query in the stream or in a graph sees
            what they lacked.
    """

    def __init__(
        self,
        place: Place,
        where: Device,
        size_name: str,
        size: int,
        *,
        timeout: float | None = None,
        mask_after: float | None = None,
        join_timeout: float | None = None,
    ) -> None:
        self.place, self.rank, self.ranks = place, place.rank, place.ranks
        self.where, self.device = where, torch.device(where.name)
        self.size_name, self.size = size_name, size
        self.mask_after, self._timeout = mask_after, timeout
        self.streams, self.tensors = Streams(where), Tensors(where)
        self.closed = False
        self.lacking = None
        if mask_after is not None:
            with torch.inference_mode(False):
                self.lacking = torch.zeros(self.ranks, dtype=torch.int32, device=self.device)
        self.hooks: deque[Hook] = deque()  # Those that are still to run, oldest first.
        self.sent_weights = False  # Then its hook must run before anything else is published.
        self._collecting = threading.RLock()
        self._held: list[Group] = []
        weakref.finalize(self, _finalise, os.getpid(), self.streams, self._held).atexit = False
        try:
            self.join(join_timeout)
        except NoMemoryError as error:
            error.args = (f"cannot reserve {size_name}, {size} bytes: {error}",)
            raise

    def join(self, join_timeout: float | None) -> None:
        """A masked rank joins again. It closes its old group last, or it would have departed."""
        place, mask_after = self.place, self.mask_after
        self.group = join(
            place.name,
            rank=place.rank,
            secret=place.secret,
            device=self.where.name,
            memory_budget=sys.maxsize,  # So that any call streams. The shape has set the size.
            on_failure="fail" if mask_after is None else "mask",
            mask_after=None if mask_after == float("inf") else mask_after,
            timeout=self._timeout,
            join_timeout=join_timeout,
            **_sizes.nominal_shape(place.ranks, place.nominal_tokens, place.node_folding),
        )
        self._held.append(self.group)
        self.hooks.clear()
        while len(self._held) > 1:
            self._held.pop(0).close()
        # A rank that masks goes on after its own eager failures, but no replay could report one.
        self._is_guarded = not self.where.is_gpu
        if mask_after is None:
            self._guard()

    def _guard(self) -> None:
        if not self._is_guarded:
            self._is_guarded = True
            guard(self.group)

    def protect_graph(self) -> None:
        """Call it just after a combine's collect has been captured."""
        self._guard()
        gate(self.group)

    def require_open(self) -> None:
        if self.closed:
            raise InvalidError("the buffer has been destroyed")

    def fits(self, call: _sizes.Call) -> bool:
        """Whether it goes in one chunk. Otherwise it streams, or is refused if it cannot."""
        group = self.group
        if self.size and _nominal_tokens(call) <= group.max_tokens:
            return True
        least = call._replace(tokens=2).nominal_tokens
        if not self.size or least > self.place.nominal_tokens:
            raise NoMemoryError(f"{self.size_name} is {self.size}, too little for this shape")
        return False

    def run_hooks(self, last: "weakref.ref[Hook] | None" = None) -> None:
        """Runs all, or those up to `last`: collects go in the order of their publishes."""
        if not self.hooks:
            return
        with self._collecting:
            while self.hooks and (last is None or last() in self.hooks):
                try:
                    self.hooks[0]()
                except CapacityError:  # Unlike the other errors, it ends the operation.
                    self.hooks.popleft()
                    raise
                self.hooks.popleft()
            self.sent_weights &= bool(self.hooks)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            _close(self.streams, self._held)


def in_step(method: Method) -> Method:
    """For a buffer's method that publishes: after a refusal, none does until `retry()`."""

    @functools.wraps(method)
    def call(buffer: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            return method(buffer, *arguments, **keywords)
        except BaseException as error:
            transport = buffer._transport
            is_earlier = isinstance(error, CapacityError) and transport.where.is_gpu
            transport.group._member.abandon(InvalidError(*error.args) if is_earlier else error)
            raise

    return cast(Method, call)


def _close(streams: Streams, held: list[Group]) -> None:
    if streams.private is not None:  # Leaving fails a group, which would hold up queued replays.
        torch.cuda.synchronize(streams.private.device)
    while held:
        held.pop().close()


def _finalise(pid: int, streams: Streams, held: list[Group]) -> None:
    """Unlike a dropped Group, this waits for queued work, whose results the caller may hold."""
    if held and pid == os.getpid():
        with contextlib.suppress(Error):
            _close(streams, held)

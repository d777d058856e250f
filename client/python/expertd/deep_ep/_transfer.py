"""The dispatch and the unweighted combine that V1's normal mode and V2 share."""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from .._arguments import integer
from .._arrays import round_up
from .._batch import Batch
from .._combine import Combine
from .._dispatch import Dispatch
from .._errors import InvalidError, TimedOutError
from .._pending import Pending
from . import _inputs
from ._sizes import Call
from ._transport import Transport

Rows = tuple[Tensor, Tensor | None]  # With their scales.


class _TimedOutError(TimedOutError, RuntimeError):
    """DeepEP's callers expect a RuntimeError."""


def _bytes_per_row(*tensors: Tensor | None) -> int:
    sizes = (
        each.element_size() * math.prod(each.shape[1:]) for each in tensors if each is not None
    )
    return sum(round_up(size, 16) for size in sizes)


def _send(
    transport: Transport,
    x: Rows,
    ids: Tensor | None,
    shape: dict[str, Any],
    capacity: int | None,
    *,
    weights: Tensor | None = None,
    layout: str | None = None,
    alignment: int | None = None,
    extra: Tensor | None = None,
    repeat: Batch | None = None,
) -> tuple[Batch, list[int]]:
    """Also gives the counts, if the host waited for them: that is, without a capacity or repeat."""
    (rows, scales), group = x, transport.group
    transport.fits(Call(len(rows), shape["top_k"], _bytes_per_row(rows, scales, extra)))
    is_bytes = rows.element_size() == 1  # The group need not know which kind.
    given = rows.view(torch.uint8) if is_bytes else rows
    shape = shape | {"hidden": rows.shape[1], "dtype": given.dtype}
    group._tidy()
    options = layout, capacity, alignment, None, scales, "row_major", repeat, 0, extra, shape
    operation = Dispatch(group._context, given, ids, weights, *options)
    try:
        if operation.capacity is None:
            batch, counts = Pending(group, operation, group._pending).wait(), operation.counts
        else:
            batch, counts = operation.run(), []
    except TimedOutError as error:
        raise _TimedOutError(*error.args) from None
    except BaseException as error:
        group._abandon(error, operation)
        raise
    if is_bytes:
        batch.rows = batch.rows.view(rows.dtype)
    return batch, counts


def dispatch(
    transport: Transport,
    x: Rows,
    ids: Tensor,
    shape: dict[str, Any],
    capacity: int | None,
    layout: str = "by_token",
    **options: Any,
) -> tuple[Batch, "Route", list[int]]:
    batch, counts = _send(transport, x, ids, shape, capacity, layout=layout, **options)
    return batch, Route(transport, batch, x[0], shape["experts"], shape["top_k"]), counts


def require_blocking_allowed(transport: Transport, remedy: str) -> None:
    if transport.where.capturing():
        raise InvalidError(f"a graph cannot wait for counts: pass {remedy}")


def align(counts: list[int], alignment: int) -> list[int]:
    return [round_up(count, alignment) for count in counts]


class Route:
    """What a handle needs for combines and repeats. It does not keep the rows alive.

    Attributes:
        slots: If there is a row per choice, each row's place among its token's choices.
    """

    def __init__(
        self, transport: Transport, batch: Batch, sent: Tensor, experts: int, top_k: int
    ) -> None:
        self.transport, self.tokens = transport, len(sent)
        self.experts, self.top_k = experts, top_k
        self.batch = kept = copy.copy(batch)
        kept.rows = kept.scales = kept.ids = kept.weights = kept.extra = None
        self.slots: Tensor | None = None
        self._kind = _inputs.answers_to(sent.dtype)

    @property
    def _tensors(self) -> tuple[Any, ...]:
        batch = self.batch
        return batch.counts, batch.offsets, batch.source_counts, batch.sources, self.slots

    def require_of(self, transport: Transport) -> None:
        transport.require_open()
        if transport is not self.transport:
            raise InvalidError("handle comes from another buffer")

    def repeat(self, x: Rows, sms: int, extra: Tensor | None = None) -> Batch:
        rows = x[0]
        if len(rows) != self.tokens:
            raise InvalidError(f"x has {len(rows)} tokens, but handle routes {self.tokens}")
        if rows.element_size() > 1:
            _inputs.take("x", rows, rows.device, self._kind, tuple(rows.shape))
        shape = {"top_k": self.top_k, "sms": sms}
        return _send(self.transport, x, None, shape, None, extra=extra, repeat=self.batch)[0]

    def combine(
        self, x: Any, topk_weights: Any, bias: Any, sms: int, unfolded: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """An `unfolded` one, of a row per choice, rounds only once."""
        transport, device, kind = self.transport, self.transport.device, self._kind
        x = _inputs.take("x", x, device, kind, (self.batch.capacity, "hidden"))
        hidden = integer("the width of x", x.shape[1], 1, _inputs.MAX_HIDDEN)
        biases = [
            _inputs.take("bias", one, device, kind, (self.tokens, hidden))
            for one in (bias if isinstance(bias, tuple | list) else [bias])
            if one is not None
        ]
        extra = None if topk_weights is None else self._by_slot(topk_weights)
        ones = x.new_ones((self.tokens, self.top_k), dtype=torch.float32) if unfolded else None
        transport.fits(Call(self.tokens, self.top_k, _bytes_per_row(x, extra), unfolded))
        shape = {"hidden": hidden, "dtype": x.dtype, "sms": sms}
        options = None, transport.lacking, False, 0, extra, shape
        sums = Combine(transport.group._context, x, self.batch, ones, biases, *options).run()
        if transport.where.capturing():
            transport.protect_graph()
        return (sums, None) if extra is None else sums

    def _by_slot(self, topk_weights: Any) -> Tensor:
        """[rows, top_k]. Where a row is one choice, its other slots are 0."""
        rows, device = self.batch.capacity, self.transport.device
        shape = (rows, "top_k") if self.slots is None else (rows,)
        weights = _inputs.take("topk_weights", topk_weights, device, _inputs.WEIGHTS, shape)
        if self.slots is not None:
            spread = weights.new_zeros((rows, self.top_k))
            return spread.scatter_(1, self.slots[:, None], weights[:, None])
        integer("the width of topk_weights", weights.shape[1], 1, _inputs.MAX_TOP_K)
        return weights

"""The dispatch and the unweighted combine that V1's normal mode and V2 share."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._arguments import integer
from .._arrays import round_up
from .._batch import Batch
from .._combine import Combine
from .._dispatch import Dispatch
from .._errors import InvalidError, TimedOutError
from .._group import Group
from .._pending import Pending
from . import _inputs
from ._gate import gate
from ._groups import Groups


class _TimedOutError(TimedOutError, RuntimeError):
    """DeepEP's callers expect a RuntimeError."""


def dispatch(
    group: Group,
    rows: Tensor,
    scales: Tensor | None,
    ids: Tensor | None = None,
    weights: Tensor | None = None,
    *,
    layout: str | None = None,
    capacity: int | None = None,
    alignment: int | None = None,
    repeat: Batch | None = None,
) -> tuple[Batch, list[int]]:
    """Also gives the counts, if the host waited for them: that is, without a capacity or repeat."""
    group._tidy()
    options = layout, capacity, alignment, None, scales, "row_major"
    operation = Dispatch(group._context, rows, ids, weights, *options, repeat)
    try:
        if operation.capacity is not None:
            return operation.run(), []
        return Pending(group, operation, group._pending).wait(), operation.counts
    except TimedOutError as error:
        raise _TimedOutError(*error.args) from None
    except BaseException as error:
        group._abandon(error, operation)
        raise


def require_blocking_allowed(groups: Groups, remedy: str) -> None:
    if groups.where.capturing():
        raise InvalidError(f"a graph cannot wait for counts: pass {remedy}")


def align(counts: list[int], alignment: int) -> list[int]:
    return [round_up(count, alignment) for count in counts]


class Route:
    """What a handle needs for combines and repeats. It does not keep the rows alive.

    Attributes:
        slots: If there is a row per choice, each row's place among its token's choices.
        unfolded: Whether combines round only once.
    """

    def __init__(self, groups: Groups, group: Group, batch: Batch, tokens: int) -> None:
        self.groups, self.group, self.tokens = groups, group, tokens
        self.batch = copy.copy(batch)
        self.batch.rows = self.batch.scales = self.batch.ids = self.batch.weights = None
        self.slots: Tensor | None = None
        self.unfolded = False

    @property
    def _tensors(self) -> tuple[Any, ...]:
        batch = self.batch
        return batch.counts, batch.offsets, batch.source_counts, batch.sources, self.slots

    def require_of(self, groups: Groups) -> None:
        groups.require_open()
        if groups is not self.groups:
            raise InvalidError("handle comes from another buffer")

    def repeat(self, rows: Tensor, scales: Tensor | None) -> Batch:
        if rows.shape != (wanted := (self.tokens, self.group.hidden)):
            raise InvalidError(f"x has shape {list(rows.shape)}, but handle routes {list(wanted)}")
        if scales is None:
            _inputs.take("x", rows, rows.device, _inputs.rows_of(self.group), wanted)
        return dispatch(self.group, rows, scales, repeat=self.batch)[0]

    def combine(self, x: Any, topk_weights: Any, bias: Any) -> tuple[Tensor, Tensor | None]:
        device, rows, hidden = self.groups.device, self.batch.capacity, self.group.hidden
        kind = _inputs.rows_of(self.group)
        x = _inputs.take("x", x, device, kind, (rows, hidden))
        biases = [
            _inputs.take("bias", one, device, kind, (self.tokens, hidden))
            for one in (bias if isinstance(bias, tuple | list) else [bias])
            if one is not None
        ]
        if topk_weights is None:
            return self._sum(x, biases), None
        shape = (rows, "top_k") if self.slots is None else (rows,)
        weights = _inputs.take("topk_weights", topk_weights, device, _inputs.WEIGHTS, shape)
        if self.slots is None:
            integer("the width of topk_weights", weights.shape[1], 1, _inputs.MAX_TOP_K)
        return self._sum(x, biases), self._return_weights(weights)

    def _sum(self, rows: Tensor, biases: list[Tensor]) -> Tensor:
        ones = None
        if self.unfolded:
            ones = rows.new_ones((self.tokens, self.group.top_k), dtype=torch.float32)
        sums = Combine(self.group._context, rows, self.batch, ones, biases, None, None).run()
        if self.groups.where.capturing():
            gate(self.group)
        return sums

    def _return_weights(self, weights: Tensor) -> Tensor:
        """Float32 weights survive the sum as bytes, each in a column that no other term uses."""
        group = self.group
        if self.slots is None:
            spread = weights.new_zeros((len(weights), group.ranks, weights.shape[1]))
            spread[:, group.rank] = weights
        else:
            spread = weights.new_zeros((len(weights), 1, group.top_k))
            spread[:, 0].scatter_(1, self.slots[:, None], weights[:, None])
        returned = torch.cat(list(self._carry(spread.flatten(1).view(torch.uint8))), 1)
        return returned.view(torch.float32).view(self.tokens, *spread.shape[1:]).sum(1)

    def _carry(self, columns: Tensor) -> Iterator[Tensor]:
        hidden = self.group.hidden
        for part in columns.split(hidden, 1):
            rows = part.new_zeros((len(part), hidden), dtype=getattr(torch, self.group.dtype))
            rows[:, : part.shape[1]] = part
            yield self._sum(rows, [])[:, : part.shape[1]].to(torch.uint8)

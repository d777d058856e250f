"""The dispatch and the unweighted combine that V1's normal mode and V2 share.

The host's time is most of a small call's, so this fills the library's structs itself.
"""

import contextlib
import functools
import math
from ctypes import addressof, byref, c_int32, c_uint64
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _arrays, _native
from .._arguments import INT32_MAX, integer
from .._arrays import round_up
from .._errors import InvalidError, TimedOutError
from .._kinds import dense_strides
from .._packed import packer, unchecked
from . import _inputs
from ._sizes import Call
from ._transport import Transport

Rows = tuple[Tensor, Tensor | None]  # With their scales.

_DISPATCH_IN, _pack_dispatch_in = packer(_native.DispatchIn)
_DISPATCH_OUT, _pack_dispatch_out = packer(_native.DispatchOut)
_COMBINE_IN, _pack_combine_in = packer(_native.CombineIn)
_COMBINE_OUT, _pack_combine_out = packer(_native.CombineOut)


class _TimedOutError(TimedOutError, RuntimeError):
    """DeepEP's callers expect a RuntimeError."""


class Form(NamedTuple):
    """What a dispatch and its repeats have in common."""

    experts: int
    top_k: int
    expands: bool = False  # There is a row for each choice, and not for each token.
    alignment: int = 1
    describes: bool = False  # It gives V2's counts, offsets and sources.


@functools.lru_cache(256)
def _call_shape(
    experts: int, top_k: int, hidden: int, max_tokens: int, dtype: Any, sms: int
) -> _native.CallShape:
    number = _native.FP16 if dtype is torch.float16 else _native.BF16
    return _native.CallShape(
        experts=experts, top_k=top_k, hidden=hidden, max_tokens=max_tokens, dtype=number, sms=sms
    )


def _at(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class Sending:
    """All that a dispatch's inputs say, but for their addresses.

    Attributes:
        kind: Of the rows that a combine takes.
    """

    def __init__(
        self,
        transport: Transport,
        form: Form,
        x: Rows,
        ids: Tensor | None,
        sms: int,
        max_tokens: int = 0,
        extra: Tensor | None = None,
    ) -> None:
        rows, scales = x
        (self.tokens, self.hidden), element = rows.shape, rows.element_size()
        self.form, self.dtype, self.kind = form, rows.dtype, _inputs.answers_to(rows.dtype)
        self.format = _native.FORMAT_PREQUANTISED if element == 1 else _native.FORMAT_PLAIN
        self.long_ids = ids is not None and ids.dtype is torch.int64
        self.words: int = 0 if scales is None else scales.shape[1]
        self.strides: tuple[int, ...] = (0, 0) if scales is None else scales.stride()
        self.side = 0 if extra is None else extra.element_size() * math.prod(extra.shape[1:])
        row_bytes = round_up(self.hidden * element, 16) + round_up(4 * self.words + self.side, 16)
        transport.fits(Call(self.tokens, form.top_k, row_bytes))
        self.stated = _call_shape(
            form.experts, form.top_k, self.hidden, max_tokens, rows.dtype, sms
        )
        self.counts = c_int32 * (form.experts // transport.ranks)


class Received:
    """One dispatch's outputs. Those that it does not give are None."""

    capacity: int
    rows: Tensor
    scales: Any = None
    extra: Any = None
    ids: Any = None
    weights: Any = None
    counts: Any = None
    offsets: Any = None
    source_counts: Any = None
    sources: Any = None
    all_counts: Any = None

    def allocate(
        self, route: "Route", sending: Sending, capacity: int, scales: Any, extra: Any
    ) -> bytes:
        """Gives their xpd_dispatch_out_t."""
        transport, form, width = route.transport, sending.form, sending.hidden
        new, ranks, top_k = transport.tensors.allocator(), transport.ranks, form.top_k
        self.capacity = capacity
        self.rows = new((capacity, width), (width, 1), sending.dtype)
        if width := sending.words:
            self.scales = new((capacity, width), (width, 1), scales.dtype)
        if extra is not None:
            shape = capacity, *extra.shape[1:]
            self.extra = new(shape, dense_strides(shape), extra.dtype)
        fresh = route.first is None
        if not form.expands and (fresh or form.describes):
            self.ids = new((capacity, top_k), (top_k, 1), torch.int64)
            self.weights = new((capacity, top_k), (top_k, 1), torch.float32)
        if form.describes:
            self.counts = new((form.experts // ranks,), (1,), torch.int32)
        if fresh and form.describes:
            self.sources = new((capacity,), (1,), torch.int32)
        if fresh and form.expands:
            self.offsets = new((form.experts // ranks,), (1,), torch.int32)
        if fresh and (form.describes or ranks > _inputs.NODE_RANKS):
            self.source_counts = new((ranks,), (1,), torch.int32)
        elif fresh:
            self.all_counts = new((ranks, ranks), (ranks, 1), torch.int32)
        return _pack_dispatch_out(
            _DISPATCH_OUT,
            _native.LAYOUT_BY_EXPERT if form.expands else _native.LAYOUT_BY_TOKEN,
            capacity,
            form.alignment if form.expands else 0,
            _native.SCALES_ROW_MAJOR,
            self.rows.data_ptr(),
            _at(self.scales),
            _at(self.counts),
            _at(self.offsets),
            _at(self.source_counts),
            _at(self.sources),
            _at(self.weights),
            _at(self.ids),
            _native.INT64,
            0,
            _at(transport.lacking),
            _at(self.extra),
            _at(self.all_counts),
            0,
            0,
        )

    def description(self) -> "Received":
        """Without the rows and what came with them."""
        kept = Received()
        kept.capacity, kept.counts, kept.offsets = self.capacity, self.counts, self.offsets
        kept.source_counts, kept.sources = self.source_counts, self.sources
        kept.all_counts = self.all_counts
        return kept


def require_blocking_allowed(transport: Transport, remedy: str) -> None:
    if transport.where.capturing():
        raise InvalidError(f"a graph cannot wait for counts: pass {remedy}")


def align(counts: list[int], alignment: int) -> list[int]:
    return counts if alignment == 1 else [count + -count % alignment for count in counts]


class Route:
    """A routing: its dispatch, and the repeats and combines of that. It keeps no rows alive.

    Attributes:
        first: The description of what the dispatch received.
        slots: If there is a row per choice, each row's place among its token's choices.
    """

    first: Any = None
    slots: Tensor | None = None

    def __init__(self, transport: Transport, sending: Sending) -> None:
        self.transport, self.form, self.tokens = transport, sending.form, sending.tokens
        self._group, self._handle, self._kind = transport.group, c_uint64(), sending.kind

    @property
    def _tensors(self) -> tuple[Any, ...]:
        return *vars(self.first).values(), self.slots

    def require_of(self, transport: Transport) -> None:
        transport.require_open()
        if transport.group is not self._group:
            raise InvalidError(
                "handle comes from another buffer, or from before this rank was masked"
            )

    def dispatch(
        self,
        sending: Sending,
        x: Rows,
        ids: Tensor | None,
        capacity: int | None,
        weights: Tensor | None = None,
        in_rank: Tensor | None = None,
        extra: Tensor | None = None,
    ) -> tuple[Received, list[int]]:
        """Without a capacity, the host waits for the aligned counts, and gives them too."""
        (rows, scales), context, fresh = x, self._group._context, self.first is None
        token_stride, word_stride = sending.strides
        if scales is not None and not (
            0 < token_stride <= INT32_MAX and 0 < word_stride <= INT32_MAX
        ):
            scales, token_stride, word_stride = _arrays.contiguous(scales), 0, 0
        given = _pack_dispatch_in(
            _DISPATCH_IN,
            sending.tokens,
            sending.format,
            rows.data_ptr(),
            _at(ids),
            _at(weights),
            sending.long_ids,
            sending.words,
            _at(scales),
            token_stride,
            word_stride,
            self._handle.value,
            0,
            sending.side,
            _at(extra),
            addressof(sending.stated),
            _at(in_rank),
            0,
        )
        received, counts, member = Received(), [], context.member
        handle, stream = self._handle if fresh else c_uint64(), member.stream()
        try:
            if capacity is None:
                counts = self._dispatch_exactly(sending, given, stream, received, scales, extra)
            else:
                out = received.allocate(self, sending, capacity, scales, extra)
                member.call(self._tidily, unchecked.xpd_dispatch, given, out, stream, byref(handle))
        except TimedOutError as error:
            raise _TimedOutError(*error.args) from None
        finally:
            if fresh and handle:
                context.handles.add(self, handle)
        if fresh:
            self.first = received.description()
        return received, counts

    def _tidily(self, group: object, function: Any, *arguments: object) -> Any:
        """Shares one entry into the library between the releases and a call."""
        return self._group._context.release_dropped(group) or function(group, *arguments)

    def _dispatch_exactly(
        self,
        sending: Sending,
        given: bytes,
        stream: object,
        received: Received,
        scales: Tensor | None,
        extra: Tensor | None,
    ) -> list[int]:
        transport, form, member = self.transport, self.form, self._group._member
        operation, counts, tokens = c_uint64(), sending.counts(), c_int32()

        def collect() -> list[int]:
            member.call(unchecked.xpd_dispatch_counts, operation, stream, counts, byref(tokens))
            aligned = align(memoryview(counts).cast("B").cast("i").tolist(), form.alignment)
            capacity = integer("the rows", sum(aligned)) if form.expands else tokens.value
            out = received.allocate(self, sending, capacity, scales, extra)
            member.call(unchecked.xpd_dispatch_collect, operation, out, stream)
            return aligned

        try:
            results = byref(self._handle), byref(operation)
            member.call(self._tidily, unchecked.xpd_dispatch_publish, given, stream, *results)
            return collect()
        except BaseException as error:
            if operation:  # That fails the rank, unless it is alone. Then the next call ends this.
                member.abandon(error, sent=True)
                transport.hooks.append(functools.partial(_unless_ended, collect))
            raise

    def repeat(self, x: Rows, sms: int, extra: Tensor | None = None) -> Received:
        rows = x[0]
        if rows.shape[0] != self.tokens:
            raise InvalidError(f"x has {len(rows)} tokens, but handle routes {self.tokens}")
        if rows.element_size() > 1:
            _inputs.take("x", rows, rows.device, self._kind, rows.shape)
        sending = Sending(self.transport, self.form, x, None, sms, extra=extra)
        return self.dispatch(sending, x, None, self.first.capacity, extra=extra)[0]

    def combine(
        self, x: Any, topk_weights: Any, bias: Any, sms: int, unfolded: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """An `unfolded` one, of a row per choice, rounds only once."""
        transport, tokens, top_k = self.transport, self.tokens, self.form.top_k
        x = _inputs.take("x", x, transport.device, self._kind, (self.first.capacity, "hidden"))
        hidden = integer("the width of x", x.shape[1], 1, _inputs.MAX_HIDDEN)
        biases = (None, None) if bias is None else self._take_biases(bias, hidden)
        extra = None if topk_weights is None else self._by_slot(topk_weights)
        width = 0 if extra is None else extra.shape[1]
        row_bytes = round_up(2 * hidden, 16) + round_up(4 * width, 16)
        transport.fits(Call(tokens, top_k, row_bytes, unfolded))

        new, member = transport.tensors.allocator(), self._group._member
        rows = new((tokens, hidden), (hidden, 1), x.dtype)
        sums = None if extra is None else new((tokens, width), (width, 1), torch.float32)
        ones = x.new_ones((tokens, top_k), dtype=torch.float32) if unfolded else None
        stated = _call_shape(0, 0, hidden, 0, x.dtype, sms)
        side = 4 * width, _at(extra), addressof(stated), 0, transport.place.combine_format, 0
        given = _pack_combine_in(
            _COMBINE_IN, self._handle.value, x.data_ptr(), unfolded, 0, 0, *side
        )
        out = _pack_combine_out(
            _COMBINE_OUT,
            rows.data_ptr(),
            _at(ones),
            *map(_at, biases),
            _at(transport.lacking),
            _at(sums),
        )
        member.call(unchecked.xpd_combine, given, out, member.stream())
        if transport.where.capturing():
            transport.protect_graph()
        return rows, sums

    def _take_biases(self, bias: Any, hidden: int) -> list[Tensor | None]:
        """Always two."""
        device, shape = self.transport.device, (self.tokens, hidden)
        listed = bias if isinstance(bias, tuple | list) else [bias]
        given = [one for one in listed if one is not None]
        if len(given) > 2:
            raise InvalidError(f"bias has {len(given)} items, but must be a tensor or a pair")
        taken = [_inputs.take("bias", one, device, self._kind, shape) for one in given]
        return [*taken, None, None][:2]

    def _by_slot(self, topk_weights: Any) -> Tensor:
        """[rows, top_k]. Where a row is one choice, its other slots are 0."""
        rows, device = self.first.capacity, self.transport.device
        shape = (rows, "top_k") if self.slots is None else (rows,)
        weights = _inputs.take("topk_weights", topk_weights, device, _inputs.WEIGHTS, shape)
        if self.slots is not None:
            spread = weights.new_zeros((rows, self.form.top_k))
            return spread.scatter_(1, self.slots[:, None], weights[:, None])
        integer("the width of topk_weights", weights.shape[1], 1, _inputs.MAX_TOP_K)
        return weights


def _unless_ended(collect: Any) -> None:
    """Ctrl-C may have come just after the library had collected."""
    with contextlib.suppress(InvalidError):
        collect()

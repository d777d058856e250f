"""V1's low-latency mode: a padded dispatch and an unfolded combine.

This is the decode path, so it fills the library's structs itself, and adds no kernel unless it is
asked for statistics or given tensors that need converting.
"""

import contextlib
import ctypes
import math
import warnings
import weakref
from collections.abc import Callable, Sequence
from ctypes import addressof, byref, c_void_p
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _dtypes, _native
from .._arguments import wrong_type
from .._arrays import overlap
from .._errors import InvalidError
from .._native import CallShape, CombineIn, CombineOut, DispatchIn, DispatchOut, lib
from .._watch import Watch
from ._inputs import answers_to
from ._outputs import Outputs
from ._sizes import Call
from ._transport import Hook, Transport

_NO_STREAM = object()

# Given addresses, these spare ctypes its checks of pointers.
_dispatch, _dispatch_publish = lib["xpd_dispatch"], lib["xpd_dispatch_publish"]
_dispatch.argtypes = _dispatch_publish.argtypes = [c_void_p] * 5


class Statistics(NamedTuple):
    counts: Tensor | None
    waits: Tensor | None


class Shape(NamedTuple):
    max_tokens: int
    experts: int
    top_k: int
    hidden: int
    dtype: Any


class LowLatencyHandle(Sequence[Any]):
    """Reads like (src_info, layout_range, max tokens, hidden, experts), worked out on demand."""

    __slots__ = ("__weakref__", "_counts", "_id", "_mode", "_sources", "_staging", "_tokens")

    def __init__(
        self, mode: "LowLatency", number: int, tokens: int, counts: Tensor, sources: Tensor
    ) -> None:
        self._mode, self._tokens, self._counts, self._sources = mode, tokens, counts, sources
        self._id = number
        self._staging: tuple[Tensor, bool] | None = None  # And whether it is in place.

    def __len__(self) -> int:
        return 5

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self)[index]
        shape, position = self._mode.stated, range(5)[index]
        if position == 0:
            return self._sources % shape.max_tokens
        if position == 1:
            return self._ranges(self._mode.group.ranks, shape.max_tokens)
        return (shape.max_tokens, shape.hidden, shape.experts)[position - 2]

    def _ranges(self, count: int, max_tokens: int) -> Tensor:
        rows = torch.arange(self._sources.shape[1], device=self._sources.device)
        ranks = (self._sources // max_tokens).clamp(0, count - 1).long()
        lengths = ranks.new_zeros((len(ranks), count))
        lengths.scatter_add_(1, ranks, (rows < self._counts[:, None]).long())
        return (lengths.cumsum(1) - lengths) << 32 | lengths


# With a handle go its sources, and the shape and stream that may reuse them. Callers get copies.
Handles = Watch[tuple[int, Tensor, object]]


class LowLatency:
    """The calls of one shape. All of a buffer's shapes share `handles`.

    Attributes:
        shape: Of the rows that a dispatch gives.
    """

    def __init__(self, transport: Transport, stated: Shape, handles: Handles) -> None:
        self.transport, self.stated, self._handles = transport, stated, handles
        self.group = group = transport.group
        where, lacking = transport.where, transport.lacking
        self._folds = transport.place.node_folding
        call = Call(stated.max_tokens, stated.top_k, 2 * stated.hidden, not self._folds)
        self._fits = transport.fits(call)
        if not self._fits:
            warnings.warn(
                f"{transport.size_name} is too little for {stated.max_tokens} tokens of this shape "
                "at once, so large calls go in chunks, and none overlaps until its hook",
                RuntimeWarning,
                stacklevel=2,
            )
        self._call = group._member.call
        self._follow = transport.streams.follow
        self._hooks = transport.hooks
        self._spare: tuple[Tensor | None, object] = None, _NO_STREAM
        self._capturing = torch._C._cuda_isCurrentStreamCapturing if where.is_gpu else bool

        rows = group.ranks * stated.max_tokens
        self.shape = stated.experts // group.ranks, rows, stated.hidden
        self.rows = answers_to(stated.dtype)
        self._outputs = Outputs(where, self.shape, stated.dtype, direct=False)
        self._current_outputs = Outputs(where, self.shape, stated.dtype, direct=where.is_gpu)
        self._ordinal, self._current = where.ordinal, where.current

        # Calls that publish never overlap, so they share these. A hook takes a copy.
        address = None if lacking is None else lacking.data_ptr()
        dtype = _dtypes.FLOATS[_dtypes.name_of(stated.dtype)]
        self._stated = CallShape(**stated._asdict() | {"dtype": dtype})
        self._dispatch_in = DispatchIn(shape=addressof(self._stated))
        self._dispatch_out = DispatchOut(
            layout=_native.LAYOUT_BY_EXPERT_PADDED,
            capacity=rows,
            lacking=address,
        )
        self._combine_in = CombineIn(unfolded=1, format=transport.place.combine_format)
        self._combine_out = CombineOut(lacking=address)
        self._handle, self._operation = ctypes.c_uint64(), ctypes.c_uint64()
        # Or ctypes would make these references in every call.
        self._dispatch_at = addressof(self._dispatch_in), addressof(self._dispatch_out)
        self._combine_at = byref(self._combine_in), byref(self._combine_out)
        self._results_at = addressof(self._handle), addressof(self._operation)

    def _send(self, group: Any, stream: int | None, halves: bool) -> Any:
        """Shares one entry into the library between the releases and the dispatch."""
        for number, sources, heir in self._handles.dropped():
            lib.xpd_handle_release(group, number)
            self._spare = sources, heir
        (given, out), (handle, operation) = self._dispatch_at, self._results_at
        if halves:
            return _dispatch_publish(group, given, stream, handle, operation)
        return _dispatch(group, given, out, stream, handle)

    def dispatch(
        self,
        x: Tensor,
        ids: Tensor,
        format: int,
        global_scale: Tensor | None,
        statistics: Statistics | None,
        hooked: bool,
    ) -> tuple[Any, Tensor, LowLatencyHandle, Hook | None]:
        captured, halves = self._capturing(), hooked and self._fits
        if self._hooks and (not halves or self.transport.sent_weights):
            self.transport.run_hooks()
        stream, given = self._follow(), self._dispatch_in
        given.tokens = tokens = x.shape[0]
        given.format = format
        given.rows = x.data_ptr()
        given.ids = ids.data_ptr()
        given.id_type = ids.dtype is torch.int64
        given.global_scale = None if global_scale is None else global_scale.data_ptr()

        new = self._current_outputs if self._current() == self._ordinal else self._outputs
        new_rows, new_scales, order = new.by_format[format]
        rows, scales = new_rows(), None if new_scales is None else new_scales()
        counts, (sources, heir) = new.counts(), self._spare
        self._spare = None, _NO_STREAM
        if sources is None or captured or heir != (id(self), stream):
            sources = new.sources()
        if not halves:
            _point(self._dispatch_out, rows, scales, order, counts, sources)
        self._call(self._send, stream, halves)
        handle = LowLatencyHandle(self, self._handle.value, tokens, counts, sources)
        heir = _NO_STREAM if captured else (id(self), stream)
        self._handles.add(handle, (handle._id, sources, heir))
        result = rows if scales is None else (rows, scales)
        finish = None if statistics is None else partial(self._add, statistics, counts)
        if halves:
            outputs = partial(self._outputs_at, rows, scales, order, handle)
            return (
                result,
                counts,
                handle,
                self._hook(
                    lib.xpd_dispatch_collect, outputs, stream, (x, ids, global_scale), finish
                ),
            )
        if finish is not None:
            finish()
        return result, counts, handle, _nothing if hooked else None

    def _outputs_at(
        self, rows: Tensor, scales: Tensor | None, order: int, handle: LowLatencyHandle
    ) -> DispatchOut:
        out = DispatchOut.from_buffer_copy(self._dispatch_out)
        _point(out, rows, scales, order, handle._counts, handle._sources)
        return out

    def staging(self, handle: LowLatencyHandle) -> Tensor:
        """In the in-place area if it can be. Every rank comes to the same answer."""
        self._follow()
        if handle._staging is None:
            size = 2 * math.prod(self.shape)
            with contextlib.suppress(InvalidError), torch.inference_mode(False):
                if not self._capturing():  # That would map memory.
                    self.group.reserve_in_place(size)
                rows = self.group.in_place(self.shape, kind="torch").view(self.stated.dtype)
                handle._staging = rows, True
        if handle._staging is None:  # The area is for a smaller shape, which came first.
            handle._staging = self._outputs.by_format[_native.FORMAT_PLAIN][0](), False
        return handle._staging[0]

    def combine(
        self,
        x: Tensor,
        weights: Tensor,
        handle: LowLatencyHandle,
        target: Tensor | None,
        waits: Tensor | None,
        hooked: bool,
        in_place: bool,
    ) -> tuple[Tensor, Hook | None]:
        captured, halves = self._capturing(), hooked and self._fits
        if self._hooks and (not halves or self.transport.sent_weights):
            self.transport.run_hooks()
        stream = self._follow()
        given, out = self._combine_in, self._combine_out
        given.handle = handle._id
        given.rows = x.data_ptr()
        given.in_place = in_place and not halves
        if target is not None and target.is_contiguous() and not overlap(target, x):
            rows = target
        else:
            rows = x.new_empty(handle._tokens, self.shape[2])
        out.rows = rows.data_ptr()
        given.weights = weights.data_ptr()

        result, finish = rows if target is None else target, None
        if result is not rows or waits is not None or captured:
            finish = partial(self._finish_combine, rows, result, waits, captured)
        given_at, out_at = self._combine_at
        if halves:
            self._call(lib.xpd_combine_publish, given_at, stream, self._operation)
            self.transport.sent_weights = self._folds
            held, own = (x, weights, rows, handle), CombineOut.from_buffer_copy(out)
            return result, self._hook(lib.xpd_combine_collect, lambda: own, stream, held, finish)
        self._call(lib.xpd_combine, given_at, out_at, stream)
        if finish is not None:
            finish()
        return result, _nothing if hooked else None

    def _finish_combine(
        self, rows: Tensor, result: Tensor, waits: Tensor | None, captured: bool
    ) -> None:
        if captured:
            self.transport.protect_graph()
        if result is not rows:
            result.detach().copy_(rows)
        self._add(Statistics(None, waits), None)

    def _hook(
        self,
        collect: Callable[..., int],
        outputs: Callable[[], ctypes.Structure],
        stream: int | None,
        held: object,
        finish: Hook | None,
    ) -> Hook:
        """Keeps the tensors until the collect is queued, on the stream that will reuse them."""
        operation, call = self._operation.value, self._call
        on_gpu = finish is not None and stream is not None
        ours = torch.cuda.current_stream(self.transport.device) if on_gpu else None

        def receive(_held: object = held) -> None:
            call(collect, operation, outputs(), stream)
            if finish is not None:
                with torch.cuda.stream(ours) if on_gpu else contextlib.nullcontext():
                    finish()

        self._hooks.append(receive)
        return partial(self.transport.run_hooks, weakref.ref(receive))

    def _add(self, statistics: Statistics, counts: Tensor | None) -> None:
        if statistics.counts is not None:
            statistics.counts.add_(counts)
        if statistics.waits is not None:
            self.group.wait()  # Only the daemon can turn the kernel's stamps into waits.
            timing = self.group.last_timing()
            if timing is not None and timing.last_rank is not None:
                statistics.waits[timing.last_rank] += timing.peer_ns + timing.network_ns


def _nothing() -> None:
    """The hook of a call that has received already."""


def _point(
    out: DispatchOut,
    rows: Tensor,
    scales: Tensor | None,
    order: int,
    counts: Tensor,
    sources: Tensor,
) -> None:
    out.rows = rows.data_ptr()
    out.scales = None if scales is None else scales.data_ptr()
    out.scale_order = order
    out.counts = counts.data_ptr()
    out.sources = sources.data_ptr()


def mode_of(handle: object, transport: Transport) -> LowLatency:
    if type(handle) is not LowLatencyHandle:
        raise wrong_type("handle", handle, "from low_latency_dispatch()")
    if handle._mode.group is not transport.group:
        raise InvalidError("handle comes from another buffer, or from before this rank was masked")
    return handle._mode

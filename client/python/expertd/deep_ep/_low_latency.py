"""V1's low-latency mode, for one shape: a padded dispatch and an unfolded combine.

This is the decode path, so it fills the library's structs itself, and adds no kernel unless it is
asked for statistics or given tensors that need converting.
"""

import contextlib
import ctypes
from collections.abc import Callable, Sequence
from ctypes import addressof, byref, c_void_p
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._arguments import wrong_type
from .._arrays import overlap
from .._errors import InvalidError
from .._group import Group
from .._native import CombineIn, CombineOut, DispatchIn, DispatchOut, lib
from .._watch import Watch
from ._gate import gate
from ._groups import Groups
from ._guard import guard
from ._inputs import rows_of
from ._outputs import Outputs

Hook = Callable[[], None]
_NO_STREAM = object()

# Given addresses, these spare ctypes its checks of pointers.
_dispatch, _dispatch_publish = lib["xpd_dispatch"], lib["xpd_dispatch_publish"]
_dispatch.argtypes = _dispatch_publish.argtypes = [c_void_p] * 5


class Statistics(NamedTuple):
    counts: Tensor | None
    waits: Tensor | None


class LowLatencyHandle(Sequence[Any]):
    """Reads like (src_info, layout_range, max tokens, hidden, experts), worked out on demand."""

    __slots__ = ("__weakref__", "_counts", "_id", "_mode", "_sources", "_staging", "_tokens")

    def __init__(
        self, mode: "LowLatency", number: int, tokens: int, counts: Tensor, sources: Tensor
    ) -> None:
        self._mode, self._tokens, self._counts, self._sources = mode, tokens, counts, sources
        self._id = number
        self._staging: Tensor | None = None

    def __len__(self) -> int:
        return 5

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self)[index]
        group, position = self._mode.group, range(5)[index]
        if position == 0:
            return self._sources % group.max_tokens
        if position == 1:
            return self._ranges(group)
        return (group.max_tokens, group.hidden, group.experts)[position - 2]

    def _ranges(self, group: Group) -> Tensor:
        rows = torch.arange(self._sources.shape[1], device=self._sources.device)
        ranks = (self._sources // group.max_tokens).clamp(0, group.ranks - 1).long()
        lengths = ranks.new_zeros((len(ranks), group.ranks))
        lengths.scatter_add_(1, ranks, (rows < self._counts[:, None]).long())
        return (lengths.cumsum(1) - lengths) << 32 | lengths


class LowLatency:
    def __init__(self, groups: Groups, group: Group, lacking: Tensor | None) -> None:
        self.groups, self.group = groups, group
        self._call = group._member.call
        self._follow = groups.streams.follow
        # With a handle go its sources, and the stream that may have them next. Callers get copies.
        self._handles: Watch[tuple[int, Tensor, object]] = Watch()
        self._spare: tuple[Tensor | None, object] = None, _NO_STREAM
        self._capturing = torch._C._cuda_isCurrentStreamCapturing if groups.where.is_gpu else bool
        self._lacking = lacking
        # A rank that masks goes on after its own eager failures, but no replay could report one.
        self._guard_in_capture = lacking is not None and groups.where.is_gpu

        rows = group.ranks * group.max_tokens
        self.shape = len(group.local_experts), rows, group.hidden
        self.rows = rows_of(group)
        self._outputs = Outputs(group, direct=False)
        self._current_outputs = Outputs(group, direct=groups.where.is_gpu)
        self._ordinal = groups.where.ordinal
        self._current = torch._C._cuda_getDevice if groups.where.is_gpu else int

        # Calls that publish never overlap, so they share these. A hook takes a copy.
        address = None if lacking is None else lacking.data_ptr()
        self._dispatch_in = DispatchIn()
        self._dispatch_out = DispatchOut(
            layout=_native.LAYOUT_BY_EXPERT_PADDED,
            capacity=rows,
            scale_order=_native.SCALES_COLUMN_MAJOR,
            lacking=address,
        )
        self._combine_in = CombineIn(unfolded=1)
        self._combine_out = CombineOut(lacking=address)
        self._handle, self._operation = ctypes.c_uint64(), ctypes.c_uint64()
        # Or ctypes would make these references in every call.
        self._dispatch_at = addressof(self._dispatch_in), addressof(self._dispatch_out)
        self._combine_at = byref(self._combine_in), byref(self._combine_out)
        self._results_at = addressof(self._handle), addressof(self._operation)

    def _begin_capture(self) -> None:
        if self._guard_in_capture:
            self._guard_in_capture = False
            guard(self.group)

    def _send(self, group: Any, stream: int | None, hooked: bool) -> Any:
        """Shares one entry into the library between the releases and the dispatch."""
        for number, sources, heir in self._handles.dropped():
            lib.xpd_handle_release(group, number)
            self._spare = sources, heir
        (given, out), (handle, operation) = self._dispatch_at, self._results_at
        if hooked:
            return _dispatch_publish(group, given, stream, handle, operation)
        return _dispatch(group, given, out, stream, handle)

    def dispatch(
        self, x: Tensor, ids: Tensor, format: int, statistics: Statistics | None, hooked: bool
    ) -> tuple[Any, Tensor, LowLatencyHandle, Hook | None]:
        if captured := self._capturing():
            self._begin_capture()
        stream, given = self._follow(), self._dispatch_in
        given.tokens = tokens = x.shape[0]
        given.format = format
        given.rows = x.data_ptr()
        given.ids = ids.data_ptr()
        given.id_type = ids.dtype is torch.int64

        new = self._current_outputs if self._current() == self._ordinal else self._outputs
        new_rows, new_scales = new.by_format[format]
        rows, scales = new_rows(), None if new_scales is None else new_scales()
        counts, (sources, heir) = new.counts(), self._spare
        self._spare = None, _NO_STREAM
        if sources is None or captured or heir != stream:
            sources = new.sources()
        if not hooked:
            _point(self._dispatch_out, rows, scales, counts, sources)
        self._call(self._send, stream, hooked)
        handle = LowLatencyHandle(self, self._handle.value, tokens, counts, sources)
        self._handles.add(handle, (handle._id, sources, _NO_STREAM if captured else stream))
        result = rows if scales is None else (rows, scales)
        finish = None if statistics is None else partial(self._add, statistics, counts)
        if hooked:
            outputs = partial(self._outputs_at, rows, scales, handle)
            return (
                result,
                counts,
                handle,
                self._hook(lib.xpd_dispatch_collect, outputs, stream, (x, ids), finish),
            )
        if finish is not None:
            finish()
        return result, counts, handle, None

    def _outputs_at(
        self, rows: Tensor, scales: Tensor | None, handle: LowLatencyHandle
    ) -> DispatchOut:
        out = DispatchOut.from_buffer_copy(self._dispatch_out)
        _point(out, rows, scales, handle._counts, handle._sources)
        return out

    def staging(self, handle: LowLatencyHandle) -> Tensor:
        """Contiguous, because the kernels read it where it is."""
        if handle._staging is None:
            handle._staging = self._outputs.by_format[_native.FORMAT_PLAIN][0]()
        return handle._staging

    def combine(
        self,
        x: Tensor,
        weights: Tensor,
        handle: LowLatencyHandle,
        target: Tensor | None,
        waits: Tensor | None,
        hooked: bool,
    ) -> tuple[Tensor, Hook | None]:
        if captured := self._capturing():
            self._begin_capture()
        stream = self._follow()
        given, out = self._combine_in, self._combine_out
        given.handle = handle._id
        given.rows = x.data_ptr()
        if target is not None and target.is_contiguous() and not overlap(target, x):
            rows = target
        else:
            rows = x.new_empty(handle._tokens, self.shape[2])
        out.rows = rows.data_ptr()
        out.weights = weights.data_ptr()

        result, finish = rows if target is None else target, None
        if result is not rows or waits is not None or captured:
            finish = partial(self._finish_combine, rows, result, waits, captured)
        given_at, out_at = self._combine_at
        if hooked:
            self._call(lib.xpd_combine_publish, given_at, stream, self._operation)
            held, own = (x, weights, rows, handle), CombineOut.from_buffer_copy(out)
            return result, self._hook(lib.xpd_combine_collect, lambda: own, stream, held, finish)
        self._call(lib.xpd_combine, given_at, out_at, stream)
        if finish is not None:
            finish()
        return result, None

    def _finish_combine(
        self, rows: Tensor, result: Tensor, waits: Tensor | None, captured: bool
    ) -> None:
        if captured:
            gate(self.group)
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
        operation = self._operation.value
        pending: tuple[Callable[[], ctypes.Structure], Hook | None, object] | None
        pending = outputs, finish, held
        on_gpu = finish is not None and stream is not None
        ours = torch.cuda.current_stream(self.groups.device) if on_gpu else None

        def hook() -> None:
            nonlocal pending
            if pending is None:
                return
            make_outputs, last, _ = pending
            self._call(collect, operation, make_outputs(), stream)
            pending = None
            if last is not None:
                with torch.cuda.stream(ours) if on_gpu else contextlib.nullcontext():
                    last()

        return hook

    def _add(self, statistics: Statistics, counts: Tensor | None) -> None:
        if statistics.counts is not None:
            statistics.counts.add_(counts)
        if statistics.waits is not None:
            self.group.wait()  # Only the daemon can turn the kernel's stamps into waits.
            timing = self.group.last_timing()
            if timing is not None and timing.last_rank is not None:
                statistics.waits[timing.last_rank] += timing.peer_ns + timing.network_ns


def _point(
    out: DispatchOut, rows: Tensor, scales: Tensor | None, counts: Tensor, sources: Tensor
) -> None:
    out.rows = rows.data_ptr()
    out.scales = None if scales is None else scales.data_ptr()
    out.counts = counts.data_ptr()
    out.sources = sources.data_ptr()


def mode_of(handle: object, groups: Groups) -> LowLatency:
    if type(handle) is not LowLatencyHandle:
        raise wrong_type("handle", handle, "from low_latency_dispatch()")
    if handle._mode.groups is not groups:
        raise InvalidError("handle comes from another buffer")
    return handle._mode

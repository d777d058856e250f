"""V1's low-latency mode, for one shape: a padded dispatch and an unfolded combine.

This is the decode path, so it fills the library's structs itself, and adds no kernel unless it is
asked for statistics or given tensors that need converting.
"""

import contextlib
import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._errors import InvalidError
from .._group import Group
from .._native import CombineIn, CombineOut, DispatchIn, DispatchOut, lib
from ._groups import Groups, prepare
from ._guard import guard

Hook = Callable[[], None]


class Statistics(NamedTuple):
    counts: Tensor | None
    waits: Tensor | None


class _Strided(NamedTuple):
    """An output. Allocating through a tensor of its dtype parses the fewest arguments."""

    allocate: Callable[..., Tensor]
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class LowLatencyHandle(Sequence[Any]):
    """Reads like (src_info, layout_range, max tokens, hidden, experts), worked out on demand."""

    __slots__ = ("__weakref__", "_counts", "_id", "_mode", "_sources", "_staging", "_tokens")

    def __init__(self, mode: "LowLatency", tokens: int, counts: Tensor, sources: Tensor) -> None:
        self._mode, self._tokens, self._counts, self._sources = mode, tokens, counts, sources
        self._id = ctypes.c_uint64()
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
        self._handles = group._context.handles
        self._lacking = lacking
        # A rank that masks goes on after its own eager failures, but no replay could report one.
        self._guard_in_capture = lacking is not None and groups.where.is_gpu

        def strided(dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> _Strided:
            like = torch.empty(0, dtype=dtype, device=groups.device)
            return _Strided(like.new_empty_strided, shape, strides)

        def scales(dtype: Any, channels: int) -> _Strided:
            words = -(-hidden // channels)
            return strided(dtype, (local, rows, words), (rows * words, 1, rows))

        local, rows, hidden = len(group.local_experts), group.ranks * group.max_tokens, group.hidden
        self.shape = local, rows, hidden
        self._plain = strided(torch.bfloat16, self.shape, (rows * hidden, hidden, 1))
        fp8 = strided(torch.float8_e4m3fn, self.shape, self._plain.strides)
        self._by_format = {
            _native.FORMAT_PLAIN: (self._plain, None),
            _native.FORMAT_FP8: (fp8, scales(torch.float32, 128)),
            _native.FORMAT_FP8_POW2: (fp8, scales(torch.float32, 128)),
            _native.FORMAT_FP8_UE8M0: (fp8, scales(torch.int32, 512)),
        }
        self._new_words = strided(torch.int32, (), ()).allocate
        self._counts, self._sources = ((local,), (1,)), ((local, rows), (rows, 1))

        # Each call copies its structs from these, because a hook may run beside another call.
        address = None if lacking is None else lacking.data_ptr()
        self._dispatch_in = bytes(DispatchIn())
        self._dispatch_out = bytes(
            DispatchOut(
                layout=_native.LAYOUT_BY_EXPERT_PADDED,
                capacity=rows,
                scale_order=_native.SCALES_COLUMN_MAJOR,
                lacking=address,
            )
        )
        self._combine_in = bytes(CombineIn(unfolded=1))
        self._combine_out = bytes(CombineOut(lacking=address))

    def _stream(self) -> int | None:
        if self._guard_in_capture and torch.cuda.is_current_stream_capturing():
            self._guard_in_capture = False
            guard(self.group)
        return self._follow()

    def dispatch(
        self, x: Tensor, ids: Tensor, format: int, statistics: Statistics | None, hooked: bool
    ) -> tuple[Any, Tensor, LowLatencyHandle, Hook | None]:
        prepare(self.group)
        stream = self._stream()
        given = DispatchIn.from_buffer_copy(self._dispatch_in)
        given.tokens = tokens = x.shape[0]
        given.format = format
        given.rows = x.data_ptr()
        given.ids = ids.data_ptr()
        given.id_type = ids.dtype is torch.int64

        out = DispatchOut.from_buffer_copy(self._dispatch_out)
        (allocate, shape, strides), scaled = self._by_format[format]
        result = allocate(shape, strides)
        out.rows = result.data_ptr()
        if scaled is not None:
            allocate, shape, strides = scaled
            result = result, allocate(shape, strides)
            out.scales = result[1].data_ptr()
        counts, sources = self._new_words(*self._counts), self._new_words(*self._sources)
        out.counts = counts.data_ptr()
        out.sources = sources.data_ptr()

        handle = LowLatencyHandle(self, tokens, counts, sources)
        finish = None if statistics is None else lambda: self._add(statistics, counts)
        hook = None
        if hooked:
            operation = ctypes.c_uint64()
            self._call(lib.xpd_dispatch_publish, given, stream, handle._id, operation)
            held = x, ids, result, handle
            hook = self._hook(lib.xpd_dispatch_collect, operation, out, stream, held, finish)
        else:
            self._call(lib.xpd_dispatch, given, out, stream, handle._id)
        self._handles.add(handle, handle._id.value)
        if finish is not None and not hooked:
            finish()
        return result, counts, handle, hook

    def staging(self, handle: LowLatencyHandle) -> Tensor:
        """Contiguous, because the kernels read it where it is."""
        if handle._staging is None:
            handle._staging = self._plain.allocate(self.shape, self._plain.strides)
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
        stream = self._stream()
        given = CombineIn.from_buffer_copy(self._combine_in)
        given.handle = handle._id
        given.rows = x.data_ptr()
        hidden = self.shape[2]
        rows = target
        if target is None or not target.is_contiguous() or _overlap(target, x):
            rows = self._plain.allocate((handle._tokens, hidden), (hidden, 1))
        out = CombineOut.from_buffer_copy(self._combine_out)
        out.rows = rows.data_ptr()  # type: ignore[union-attr]
        out.weights = weights.data_ptr()

        def finish() -> None:
            if target is not None and target is not rows:
                target.detach().copy_(rows)
            if waits is not None:
                self._add(Statistics(None, waits), None)

        result = rows if target is None else target
        more = finish if result is not rows or waits is not None else None
        if not hooked:
            self._call(lib.xpd_combine, given, out, stream)
            if more is not None:
                more()
            return result, None
        operation = ctypes.c_uint64()
        self._call(lib.xpd_combine_publish, given, stream, operation)
        held = x, weights, rows, handle
        return result, self._hook(lib.xpd_combine_collect, operation, out, stream, held, more)

    def _hook(
        self,
        collect: Callable[..., int],
        operation: ctypes.c_uint64,
        out: ctypes.Structure,
        stream: int | None,
        held: object,
        finish: Hook | None,
    ) -> Hook:
        """Keeps the tensors until the collect is queued, on the stream that will reuse them."""
        on_gpu = finish is not None and stream is not None
        ours = torch.cuda.current_stream(self.groups.device) if on_gpu else None

        def hook() -> None:
            nonlocal held, finish
            if held is None:
                return
            self._call(collect, operation, out, stream)
            last, held, finish = finish, None, None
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


def _overlap(first: Tensor, second: Tensor) -> bool:
    return bool(-second.nbytes < second.data_ptr() - first.data_ptr() < first.nbytes)


def mode_of(handle: object, groups: Groups) -> LowLatency:
    if type(handle) is not LowLatencyHandle:
        kind = type(handle).__name__
        raise InvalidError(f"handle is a {kind}, but must be from low_latency_dispatch()")
    if handle._mode.groups is not groups:
        raise InvalidError("handle comes from another buffer")
    return handle._mode

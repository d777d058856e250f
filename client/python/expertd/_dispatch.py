"""One dispatch: its arguments, its outputs and its calls."""

import contextlib
import ctypes
from collections.abc import Callable

from . import _arguments, _arrays, _dtypes, _native
from ._arrays import Array, Spec, address
from ._batch import Arrangement, Batch, Routing, row_shape, unpack
from ._context import Context
from ._errors import CapacityError, InvalidError
from ._native import lib

_LAYOUTS = {
    "by_expert": _native.LAYOUT_BY_EXPERT,
    "by_expert_padded": _native.LAYOUT_BY_EXPERT_PADDED,
    "by_token": _native.LAYOUT_BY_TOKEN,
}
_FORMATS = {
    "fp8": _native.FORMAT_FP8,
    "fp8_pow2": _native.FORMAT_FP8_POW2,
    "fp8_ue8m0": _native.FORMAT_FP8_UE8M0,
}
_SCALE_ORDERS = {"row_major": _native.SCALES_ROW_MAJOR, "column_major": _native.SCALES_COLUMN_MAJOR}
_ID_TYPES = {"int32": _native.INT32, "int64": _native.INT64}
_QUANTISED_BLOCK = 128
MAX_ALIGNMENT = 65536  # XPD_MAX_ALIGNMENT


class Dispatch:
    """Call the three `set_` methods in order, then `run()`, or `publish()` and `collect()`."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._member = context.member
        self._device = context.member.device
        self._in = _native.DispatchIn()
        self._inputs: list[Array] = []  # Keeps alive what `_in` points to.
        self._scale_row: Spec | None = None
        self._routing: Routing | None = None
        self._repeated: Arrangement | None = None
        self._operation = ctypes.c_uint64()
        self.counts: list[int] = []  # By local expert, if the host has waited for them.

    def _hold(self, array: Array) -> int | None:
        self._inputs.append(array)
        return address(array)

    def set_rows(self, x: Array, quantise: str | None, scales: Array | None) -> None:
        context = self._context
        if quantise is not None and scales is not None:
            raise InvalidError("quantise and scales exclude each other: scales come with FP8 rows")
        dtype = context.dtype if scales is None else _dtypes.FP8
        x = _arrays.take("x", x, self._device, (dtype,), ("tokens", context.hidden))
        if len(x) > context.max_tokens:
            raise InvalidError(f"x has {len(x)} tokens, but max_tokens is {context.max_tokens}")
        self._tensor = _arrays.is_tensor(x)
        self._in.tokens = len(x)
        self._in.rows = self._hold(x)
        if scales is not None:
            self._set_scales(scales)
        elif quantise is not None:
            self._in.format = _arguments.choice("quantise", quantise, _FORMATS)
            blocks = -(-context.hidden // _QUANTISED_BLOCK)
            packed = quantise == "fp8_ue8m0"
            self._scale_row = (
                Spec((-(-blocks // 4),), "int32") if packed else Spec((blocks,), "float32")
            )
            if not self._tensor:
                _dtypes.for_numpy(_dtypes.FP8)  # If this fails, it must be before the publish.

    def _set_scales(self, scales: Array) -> None:
        dtypes = ("float32", "int32", "uint32")
        _arrays.require("scales", scales, self._device, dtypes, (self._in.tokens, "words"))
        strides = None if _arrays.is_contiguous(scales) else _arrays.strides(scales)
        if strides and max(strides) <= _arguments.INT32_MAX:
            self._in.scale_token_stride, self._in.scale_word_stride = strides
        else:
            scales = _arrays.contiguous(scales)
        self._in.format = _native.FORMAT_PREQUANTISED
        self._in.scale_words = _arguments.integer("the width of scales", scales.shape[1])
        self._in.scales = self._hold(scales)
        self._scale_row = Spec((scales.shape[1],), _dtypes.name_of(scales.dtype))

    def set_routing(self, ids: Array | None, weights: Array | None, repeat: Batch | None) -> None:
        if repeat is not None:
            if ids is not None or weights is not None:
                raise InvalidError("repeat brings its own ids and weights, so pass neither")
            self._routing, self._repeated = unpack("repeat", repeat, self._context)
            if self._in.tokens != self._routing.tokens:
                raise InvalidError(
                    f"x has {self._in.tokens} tokens, but repeat routes {self._routing.tokens}"
                )
            self._in.repeat = self._routing.handle
            self._id_dtype = self._routing.id_dtype
            return
        if ids is None:
            raise InvalidError("ids is needed, unless repeat is given")
        shape = (self._in.tokens, self._context.top_k)
        self._in.ids = self._hold(_arrays.take("ids", ids, self._device, _ID_TYPES, shape))
        self._id_dtype = _dtypes.name_of(ids.dtype)
        self._in.id_type = _ID_TYPES[self._id_dtype]
        self._weighted = weights is not None
        if weights is not None:
            weights = _arrays.take("weights", weights, self._device, ("float32",), shape)
            self._in.weights = self._hold(weights)

    def set_output(
        self, layout: str | None, capacity: int | None, alignment: int | None, scale_order: str
    ) -> None:
        if self._repeated and layout in (None, self._repeated.layout):
            layout = self._repeated.layout
            if alignment in (None, self._repeated.alignment):
                alignment = self._repeated.alignment
                capacity = self._repeated.capacity if capacity is None else capacity
        self._layout = "by_expert" if layout is None else layout
        _arguments.choice("layout", self._layout, _LAYOUTS)
        # The library would refuse a bad output only at the collect, when the rows have been sent.
        alignment = 1 if alignment is None else alignment
        self._alignment = _arguments.integer("alignment", alignment, 1, MAX_ALIGNMENT)
        if self._alignment > 1 and self._layout != "by_expert":
            raise InvalidError(f"alignment is only for the by_expert layout, not {self._layout}")
        self._scale_order = _arguments.choice("scale_order", scale_order, _SCALE_ORDERS)
        if self._scale_order != _native.SCALES_ROW_MAJOR and self._scale_row is None:
            raise InvalidError("scale_order needs FP8 rows, from quantise or scales")
        if capacity is not None:
            parts = self._context.local_experts if self._layout == "by_expert_padded" else 1
            capacity = _arguments.integer(
                "capacity", capacity, 0, _arguments.INT32_MAX // (parts or 1)
            )
        self.capacity = capacity
        self._refuse_counts_in_capture()

    def _refuse_counts_in_capture(self) -> None:
        if self.capacity is None and self._device.capturing():
            raise InvalidError("capacity is needed in a CUDA graph, which cannot wait for counts")

    def _exact_capacity(self) -> int:
        self._refuse_counts_in_capture()
        counts, tokens = (ctypes.c_int32 * self._context.local_experts)(), ctypes.c_int32()
        stream = self._member.stream()
        self._member.call(
            lib.xpd_dispatch_counts, self._operation, stream, counts, ctypes.byref(tokens)
        )
        self.counts = counts[:]
        if self._layout == "by_token":
            return tokens.value
        if self._layout == "by_expert_padded":
            return int(max(counts, default=0))
        total = sum(_arrays.round_up(count, self._alignment) for count in counts)
        return _arguments.integer("the capacity that this alignment needs", total, 0)

    def size_exactly(self, at_least: int) -> None:
        """Between the halves: waits for the counts, and fixes the capacity."""
        self.capacity = max(at_least, self._exact_capacity())

    def _allocate(self, arrangement: Arrangement) -> dict[str, Array]:
        context = self._context
        rows = row_shape(context, arrangement)
        dtype = context.dtype if self._scale_row is None else _dtypes.FP8
        specs = {
            "rows": Spec((*rows, context.hidden), dtype),
            "counts": Spec((context.local_experts,), "int32"),
            "source_counts": Spec((context.ranks,), "int32"),
            "sources": Spec(rows, "int32"),
        }
        if self._layout == "by_token":
            specs["ids"] = Spec((*rows, context.top_k), self._id_dtype)
            specs["weights"] = Spec((*rows, context.top_k), "float32")
        else:
            specs["offsets"] = specs["counts"]
            specs["weights"] = Spec(rows, "float32")
        if context.masks:
            specs["lacking"] = specs["source_counts"]
        column_major = self._scale_order == _native.SCALES_COLUMN_MAJOR
        if self._scale_row is not None:
            words = self._scale_row.shape
            shape = (*rows[:-1], *words, rows[-1]) if column_major else (*rows, *words)
            specs["scales"] = Spec(shape, self._scale_row.dtype)
        arrays = context.pool.outputs(specs, self._tensor)
        if column_major:
            arrays["scales"] = arrays["scales"].swapaxes(-1, -2)
        return arrays

    def _receive(self, capacity: int, call: Callable[[_native.DispatchOut], None]) -> Batch:
        arrangement = Arrangement(self._layout, capacity, self._alignment)
        arrays = self._allocate(arrangement)
        out = _native.DispatchOut(
            layout=_LAYOUTS[self._layout],
            capacity=capacity,
            alignment=self._alignment if self._layout == "by_expert" else 0,
            scale_order=self._scale_order,
            id_type=_ID_TYPES[self._id_dtype],
            **{name: address(array) for name, array in arrays.items()},
        )
        try:
            call(out)
        except CapacityError as error:
            error.batch = self._batch(arrangement, arrays)
            raise
        return self._batch(arrangement, arrays)

    def _batch(self, arrangement: Arrangement, arrays: dict[str, Array]) -> Batch:
        assert self._routing is not None
        self._routing.latest = arrangement
        return Batch(self._routing, arrangement, arrays)

    def _adopt(self, handle: int) -> None:
        if handle and self._routing is None:
            self._routing = Routing(
                self._context, handle, self._in.tokens, self._id_dtype, self._weighted
            )
            self._context.handles.add(self._routing, handle)

    def run(self) -> Batch:
        def call(out: _native.DispatchOut) -> None:
            handle = ctypes.c_uint64()
            try:
                self._member.call(lib.xpd_dispatch, self._in, out, self._member.stream(), handle)
            finally:
                self._adopt(handle.value)

        assert self.capacity is not None
        return self._receive(self.capacity, call)

    def publish(self) -> None:
        handle = ctypes.c_uint64()
        stream = self._member.stream()
        self._member.call(lib.xpd_dispatch_publish, self._in, stream, handle, self._operation)
        self._adopt(handle.value)
        if not self._context.has_rounds:
            self._inputs.clear()

    def collect(self) -> Batch:
        def call(out: _native.DispatchOut) -> None:
            self._member.call(lib.xpd_dispatch_collect, self._operation, out, self._member.stream())

        capacity = self._exact_capacity() if self.capacity is None else self.capacity
        return self._receive(capacity, call)

    def discard(self) -> None:
        if self._repeated is None:
            # The smallest output that drops nothing, in case the one asked for cannot be had.
            self._layout, self._alignment, self.capacity = "by_token", 1, None
        with contextlib.suppress(CapacityError):
            self.collect()

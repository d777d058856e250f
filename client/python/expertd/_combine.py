"""One combine: its arguments, its output and its calls."""

import ctypes

from . import _arrays, _native
from ._arrays import Array, Spec, address
from ._batch import Batch, row_shape, unpack
from ._context import Context
from ._errors import InvalidError
from ._masks import lacking_address
from ._native import lib


class Combine:
    """Call `run()`, or `publish()` and `collect()`."""

    def __init__(
        self,
        context: Context,
        y: Array,
        batch: Batch,
        weights: Array | None,
        bias: Array | None,
        out: Array | None,
        lacking: Array | None,
        in_place: bool = False,
    ) -> None:
        self._context = context
        self._member = context.member
        self._device = context.member.device
        self._operation = ctypes.c_uint64()
        self._routing, arrangement = unpack("batch", batch, context)
        if arrangement != self._routing.latest:
            raise InvalidError("batch has been repeated with another output: combine that batch")
        shape = (*row_shape(context, arrangement), context.hidden)
        self._y = _arrays.take("y", y, self._device, (context.dtype,), shape)
        self._tensor = _arrays.is_tensor(y)
        self._result = Spec((self._routing.tokens, context.hidden), context.dtype)
        self._weights = None if weights is None else self._take_weights(weights, arrangement.layout)
        self._biases = self._take_biases(bias)
        self._out = out
        if out is not None:
            self._check_out(out)
        self._lacking = lacking  # Keeps it alive.
        self._lacking_address = lacking_address(context, lacking)
        self._in = _native.CombineIn(
            handle=self._routing.handle,
            rows=address(self._y),
            unfolded=weights is not None,
            in_place=bool(in_place),
        )

    def _take_weights(self, weights: Array, layout: str) -> Array:
        if self._routing.weighted:
            raise InvalidError("weights came with the dispatch, and cannot be given again")
        if layout == "by_token":
            raise InvalidError("weights cannot be applied to by_token rows, which are sums already")
        shape = (self._routing.tokens, self._context.top_k)
        return _arrays.take("weights", weights, self._device, ("float32",), shape)

    def _take_biases(self, bias: Array | None) -> list[Array]:
        biases = bias if isinstance(bias, tuple | list) else [bias]
        if len(biases) > 2:
            raise InvalidError(f"bias has {len(biases)} items, but must be an array or a pair")
        shape, dtype = self._result
        return [
            _arrays.take("bias", one, self._device, (dtype,), shape)
            for one in biases
            if one is not None
        ]

    def _check_out(self, out: Array) -> None:
        _arrays.require("out", out, self._device, (self._result.dtype,), self._result.shape)
        _arrays.require_writable("out", out)
        inputs = [("y", self._y), ("weights", self._weights), *(("bias", b) for b in self._biases)]
        for name, array in inputs:
            if _arrays.overlap(out, array):
                raise InvalidError(f"out overlaps {name}")

    def _output(self) -> tuple[Array, _native.CombineOut]:
        rows = self._out
        if rows is None:
            rows = self._context.pool.outputs({"rows": self._result}, self._tensor)["rows"]
        out = _native.CombineOut(
            rows=address(rows), weights=address(self._weights), lacking=self._lacking_address
        )
        for index, bias in enumerate(self._biases):
            out.bias[index] = address(bias)
        return rows, out

    def run(self) -> Array:
        rows, out = self._output()
        self._member.call(lib.xpd_combine, self._in, out, self._member.stream())
        return rows

    def publish(self) -> None:
        self._stream = self._member.stream()
        self._member.call(lib.xpd_combine_publish, self._in, self._stream, self._operation)
        if not self._context.has_rounds:
            self._y = None

    def collect(self) -> Array:
        rows, out = self._output()
        stream = self._member.stream()
        if stream != self._stream:
            # These may be our own contiguous copies, which the caller cannot keep alive.
            for tensor in (self._weights, *self._biases):
                if tensor is not None:
                    self._device.keep_for_stream(tensor)
        self._member.call(lib.xpd_combine_collect, self._operation, out, stream)
        return rows

    def discard(self) -> None:
        # The caller may have other uses for its outputs by now.
        self._out, self._lacking_address, self._biases = None, None, []
        self.collect()

"""One combine: its arguments, its output and its calls."""

from ctypes import byref, c_uint64

from . import _arrays, _native
from ._arrays import Array
from ._batch import Batch, unpack
from ._context import Context
from ._errors import InvalidError
from ._masks import lacking_address
from ._packed import packer, unchecked

_FLOAT32 = ("float32",)
_NOTHING = (None, 0)
_NO_BIASES = (_NOTHING, _NOTHING)

_IN_BYTES, _pack_in = packer(_native.CombineIn)
_OUT_BYTES, _pack_out = packer(_native.CombineOut)

Taken = tuple[Array, int]  # An array or None, which this keeps alive, and its address.


class Combine:
    """Call `run()`, or `publish()` and `collect()`."""

    __slots__ = (
        "_biases",
        "_context",
        "_dtype",
        "_in",
        "_kind",
        "_lacking",
        "_operation",
        "_out",
        "_routing",
        "_shape",
        "_stream",
        "_weights",
        "_y",
    )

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
        self._routing = routing = unpack("batch", batch, context)
        if batch._arrangement != routing.latest:
            raise InvalidError("batch has been repeated with another output: combine that batch")
        self._kind = kind = context.kinds[type(y)]
        self._y = y, y_at = kind.take("y", y, context.dtypes, batch._shape)
        self._shape, self._dtype = (routing.tokens, context.hidden), y.dtype
        self._weights = _NOTHING if weights is None else self._take_weights(weights, batch)
        self._biases = _NO_BIASES if bias is None else self._take_biases(bias)
        self._out = _NOTHING if out is None else self._take_out(out)
        self._lacking: Taken = _NOTHING
        if lacking is not None:
            self._lacking = lacking, lacking_address(context, lacking) or 0
        self._in = _pack_in(_IN_BYTES, routing.handle, y_at, weights is not None, bool(in_place))

    def _take_weights(self, weights: Array, batch: Batch) -> Taken:
        if self._routing.weighted:
            raise InvalidError("weights came with the dispatch, and cannot be given again")
        if batch._plan.layout == "by_token":
            raise InvalidError("weights cannot be applied to by_token rows, which are sums already")
        shape = (self._routing.tokens, self._context.top_k)
        return self._kind.take("weights", weights, _FLOAT32, shape)

    def _take_biases(self, bias: Array) -> tuple[Taken, Taken]:
        biases = bias if isinstance(bias, tuple | list) else [bias]
        if len(biases) > 2:
            raise InvalidError(f"bias has {len(biases)} items, but must be an array or a pair")
        take, dtypes = self._kind.take, self._context.dtypes
        taken = [take("bias", one, dtypes, self._shape) for one in biases if one is not None]
        taken += _NO_BIASES
        return taken[0], taken[1]

    def _take_out(self, out: Array) -> Taken:
        _, start = taken = self._kind.take("out", out, self._context.dtypes, self._shape, False)
        _arrays.require_writable("out", out)
        end = start + out.nbytes
        first, second = self._biases
        inputs = ("y", self._y), ("weights", self._weights), ("bias", first), ("bias", second)
        for name, (array, address) in inputs:
            if array is not None and address < end and start < address + array.nbytes:
                raise InvalidError(f"out overlaps {name}")
        return taken

    def _output(self) -> tuple[Array, bytes]:
        rows, address = self._out
        if rows is None:
            kind, dtype = self._kind, self._dtype
            tokens, hidden = shape = self._shape
            new = self._context.pool.allocator(kind, tokens * hidden * dtype.itemsize)
            rows = new(shape, (hidden, 1), dtype)
            address = kind.address(rows)
        first, second = self._biases
        out = _pack_out(
            _OUT_BYTES, address, self._weights[1], first[1], second[1], self._lacking[1]
        )
        return rows, out

    def run(self) -> Array:
        member = self._context.member
        rows, out = self._output()
        member.call(unchecked.xpd_combine, self._in, out, member.stream())
        return rows

    def publish(self) -> None:
        member = self._context.member
        self._stream, self._operation = member.stream(), c_uint64()
        member.call(unchecked.xpd_combine_publish, self._in, self._stream, byref(self._operation))
        if not self._context.has_rounds:
            self._y = _NOTHING

    def collect(self) -> Array:
        member = self._context.member
        rows, out = self._output()
        stream = member.stream()
        if stream is not self._stream:
            # These may be our own contiguous copies, which the caller cannot keep alive.
            for tensor, _ in (self._weights, *self._biases):
                if tensor is not None:
                    member.device.keep_for_stream(tensor)
        member.call(unchecked.xpd_combine_collect, self._operation, out, stream)
        return rows

    def discard(self) -> None:
        # The caller may have other uses for its outputs by now.
        self._out, self._lacking, self._biases = _NOTHING, _NOTHING, _NO_BIASES
        self.collect()

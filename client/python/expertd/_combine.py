"""One combine: its arguments, its output and its calls."""

from collections.abc import Callable, Mapping
from ctypes import byref
from typing import Any

from . import _arrays, _native
from ._arguments import choice, integer
from ._arrays import Array
from ._batch import Batch, unpack
from ._context import Context
from ._errors import CapacityError, InvalidError
from ._formats import COMBINE_FORMATS
from ._halves import Halves
from ._masks import lacking_address
from ._packed import packer, unchecked
from ._shapes import SideData, address_of, read_shape

_FLOAT32 = ("float32",)
_SHAPE = ("hidden", "dtype", "sms")
_NOTHING = (None, 0)
_NO_BIASES = (_NOTHING, _NOTHING)

_IN_BYTES, _pack_in = packer(_native.CombineIn)
_OUT_BYTES, _pack_out = packer(_native.CombineOut)

Held = tuple[Array, int]  # An array or None, which this keeps alive, and its address.


class Combine(Halves[Array]):
    """Call `run()`, or the halves."""

    __slots__ = (
        "_biases",
        "_dtype",
        "_dtypes",
        "_extra",
        "_in",
        "_kind",
        "_lacking",
        "_out",
        "_routing",
        "_shape",
        "_stated",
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
        tag: int = 0,
        extra: Array | None = None,
        shape: Mapping[str, Any] | None = None,
        quantise: str | None = None,
    ) -> None:
        self._context = context
        self._routing = routing = unpack("batch", batch, context)
        if batch._arrangement != routing.latest:
            raise InvalidError("batch has been repeated with another output: combine that batch")
        self._kind = kind = context.kinds[type(y)]
        extents, wanted, self._dtypes = batch._plan.extents, batch._shape, context.dtypes
        stated, sms = None, 0
        if shape is not None:
            extents, _, sms = read_shape(shape, extents, context.extents, _SHAPE)
        if extents is not context.extents:
            wanted, self._dtypes = (*wanted[:-1], extents.hidden), (extents.dtype,)
            self._stated = stated = extents.for_library(False, 0, sms)
        self._y = y, y_at = kind.take("y", y, self._dtypes, wanted)[:2]
        self._shape, self._dtype = (routing.tokens, extents.hidden), y.dtype
        self._extra = side = None if extra is None else SideData(kind, extra, _FLOAT32, wanted[:-1])
        self._weights = _NOTHING if weights is None else self._take_weights(weights, batch)
        self._biases = _NO_BIASES if bias is None else self._take_biases(bias)
        self._out = _NOTHING if out is None else self._take_out(out)
        self._lacking: Held = _NOTHING
        if lacking is not None:
            self._lacking = lacking, lacking_address(context, lacking) or 0
        unfolded, tag = weights is not None, integer("tag", tag) if tag else 0
        self._in = _pack_in(
            _IN_BYTES,
            routing.handle,
            y_at,
            unfolded,
            bool(in_place),
            tag,
            0 if side is None else side.bytes,
            0 if side is None else side.address,
            0 if stated is None else address_of(stated),
            self._weights[1],
            0 if quantise is None else choice("quantise", quantise, COMBINE_FORMATS),
            0,
        )

    def _take_weights(self, weights: Array, batch: Batch) -> Held:
        if self._routing.weighted:
            raise InvalidError("weights came with the dispatch, and cannot be given again")
        if batch._plan.layout == "by_token":
            raise InvalidError("weights cannot be applied to by_token rows, which are sums already")
        shape = (self._routing.tokens, batch._plan.extents.top_k)
        return self._kind.take("weights", weights, _FLOAT32, shape)[:2]

    def _take_biases(self, bias: Array) -> tuple[Held, Held]:
        biases = bias if isinstance(bias, tuple | list) else [bias]
        if len(biases) > 2:
            raise InvalidError(f"bias has {len(biases)} items, but must be an array or a pair")
        take, dtypes = self._kind.take, self._dtypes
        taken = [take("bias", one, dtypes, self._shape)[:2] for one in biases if one is not None]
        taken += _NO_BIASES
        return taken[0], taken[1]

    def _take_out(self, out: Array) -> Held:
        _, start = taken = self._kind.take("out", out, self._dtypes, self._shape, False)[:2]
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
            kind, shape = self._kind, self._shape
            rows = kind.allocator()(shape, (shape[1], 1), self._dtype)
            address = kind.address(rows)
        first, second = self._biases
        extra_at = 0
        if self._extra is not None:
            extra, extra_at = self._extra.output(self._shape[:1])
            rows = rows, extra
        out = _pack_out(_OUT_BYTES, address, 0, first[1], second[1], self._lacking[1], extra_at)
        return rows, out

    def run(self) -> Array:
        member = self._context.member
        rows, out = self._output()
        try:
            member.call(unchecked.xpd_combine, self._in, out, member.stream())
        except CapacityError as error:
            if not member.device.is_gpu:  # There it is of an earlier call, and this one is refused.
                error.out = rows
            raise
        return rows

    def publish(self) -> None:
        member = self._context.member
        self._stream = member.stream()
        member.call(unchecked.xpd_combine_publish, self._in, self._stream, byref(self._operation))
        if not (self._context.streams or self._context.node_folding):
            self._y = _NOTHING

    def _prepare(self) -> tuple[Callable[..., int], Array, bytes, object]:
        member = self._context.member
        rows, out = self._output()
        stream = member.stream()
        if stream is not self._stream:
            # These may be our own contiguous copies, which the caller cannot keep alive.
            for tensor, _ in (self._y, self._weights, *self._biases):
                if tensor is not None:
                    member.device.keep_for_stream(tensor)
        return unchecked.xpd_combine_collect, rows, out, stream

    def _result(self, outputs: Array) -> Array:
        return outputs

    def _attach(self, error: CapacityError, outputs: Array) -> None:
        error.out = outputs

    def _shrink(self) -> None:
        # The caller may have other uses for its outputs by now.
        self._out, self._lacking, self._biases = _NOTHING, _NOTHING, _NO_BIASES

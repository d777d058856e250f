"""A client of a pool."""

from collections.abc import Callable
from ctypes import byref
from typing import Any, Literal, overload

from . import _arrays, _dtypes, _native
from ._arguments import integer
from ._arrays import Array
from ._context import Context
from ._errors import InvalidError, UnansweredError
from ._formats import take_global_scale
from ._halves import Halves
from ._packed import packer, unchecked
from ._pending import Pending
from ._plan import ID_TYPES
from ._pool_member import PoolMember, Rows

_FLOAT32 = ("float32",)
_NOTHING = (None, 0)
_IN_BYTES, _pack_in = packer(_native.DispatchIn)
_OUT_BYTES, _pack_out = packer(_native.CombineOut)


def _take_if_due(
    take: Callable[..., Any], name: str, array: Array, due: tuple[Any, str] | None, tokens: int
) -> tuple[Array, int]:
    if (array is None) != (due is None):
        raise InvalidError(f"{name} must be given to both connect() and run(), or to neither")
    return _NOTHING if due is None else take(name, array, (due[1],), (tokens, *due[0]))[:2]


class Run(Halves[Array]):
    """Call `run()`, or the halves."""

    __slots__ = ("_bias", "_in", "_inputs", "_kind", "_out", "_shape", "_stream")

    def __init__(
        self,
        context: Context,
        rows: Rows,
        x: Array,
        ids: Array,
        weights: Array | None,
        tag: int,
        bias: Array | None,
        out: Array | None,
        global_scale: float | Array | None,
        scales: Array | None,
        extra: Array | None,
    ) -> None:
        self._context = context
        self._kind = kind = context.kinds[type(x)]
        take, dtypes = kind.take, context.dtypes
        x, x_at, (tokens, _), _ = take(
            "x", x, (_dtypes.FP8,) if rows.scales else dtypes, ("tokens", context.hidden)
        )
        self._shape, choices = (tokens, context.hidden), (tokens, context.top_k)
        ids, ids_at, _, id_dtype = take("ids", ids, ID_TYPES, choices)
        weighted = _NOTHING if weights is None else take("weights", weights, _FLOAT32, choices)[:2]
        words = rows.scales and ((rows.scales[0],), rows.scales[1])
        scaled = _take_if_due(take, "scales", scales, words, tokens)
        side = _take_if_due(take, "extra", extra, rows.extra, tokens)
        overall = _NOTHING
        if global_scale is not None or rows.quantise == "nvfp4":
            overall = take_global_scale(kind, rows.quantise, global_scale)
        self._bias = _NOTHING if bias is None else take("bias", bias, dtypes, self._shape)[:2]
        self._inputs = x, ids, weighted[0], scaled[0], side[0], overall[0], self._bias[0]
        self._out = _NOTHING
        if out is not None:
            self._out = take("out", out, dtypes, self._shape, False)[:2]
            _arrays.require_writable("out", out)
            if any(_arrays.overlap(out, array) for array in self._inputs):
                raise InvalidError("out overlaps an input")
        self._in = _pack_in(
            *(_IN_BYTES, tokens, 0, x_at, ids_at, weighted[1], ID_TYPES[id_dtype]),
            *(0, scaled[1], 0, 0, 0, integer("tag", tag), 0, side[1], 0, 0, overall[1]),
        )

    def _output(self) -> tuple[Array, bytes]:
        rows, address = self._out
        if rows is None:
            kind, shape = self._kind, self._shape
            rows = kind.allocator()(shape, (shape[1], 1), kind.dtype(self._context.dtype))
            address = kind.address(rows)
        return rows, _pack_out(_OUT_BYTES, address, 0, self._bias[1], 0, 0, 0)

    def run(self) -> Array:
        member = self._context.member
        rows, out = self._output()
        try:
            member.call(unchecked.xpd_run, self._in, out, member.stream())
        except UnansweredError as error:
            if not member.device.is_gpu:  # There it is of an earlier call, and this one is refused.
                error.out = rows
            raise
        return rows

    def publish(self) -> None:
        member = self._context.member
        self._stream = member.stream()
        member.call(unchecked.xpd_run_publish, self._in, self._stream, byref(self._operation))

    def _prepare(self) -> tuple[Callable[..., int], Array, bytes, object]:
        member = self._context.member
        if (stream := member.stream()) is not self._stream:
            for tensor in self._inputs:  # They may be our own contiguous copies.
                if tensor is not None:
                    member.device.keep_for_stream(tensor)
        return unchecked.xpd_run_collect, *self._output(), stream

    def _result(self, outputs: Array) -> Array:
        return outputs

    def _attach(self, error: Any, outputs: Array) -> None:
        error.out = outputs

    def _shrink(self) -> None:
        self._out = self._bias = _NOTHING  # The caller may have other uses for them by now.


class PoolClient(PoolMember):
    """A client of a pool, from `expertd.connect()`. One thread at a time may call `run()`.

    Attributes:
        max_tokens: The most in one request, which a memory budget may have lowered.
        name, model, shards, experts, top_k, hidden, dtype, device, executor: As connected.
    """

    @overload
    def run(
        self,
        x: Array,
        ids: Array,
        weights: Array | None = ...,
        *,
        tag: int = ...,
        bias: Array | None = ...,
        out: Array | None = ...,
        global_scale: float | Array | None = ...,
        scales: Array | None = ...,
        extra: Array | None = ...,
        wait: Literal[True] = ...,
    ) -> Array: ...

    @overload
    def run(
        self,
        x: Array,
        ids: Array,
        weights: Array | None = ...,
        *,
        tag: int = ...,
        bias: Array | None = ...,
        out: Array | None = ...,
        global_scale: float | Array | None = ...,
        scales: Array | None = ...,
        extra: Array | None = ...,
        wait: Literal[False],
    ) -> Pending[Array]: ...

    def run(
        self,
        x: Array,
        ids: Array,
        weights: Array | None = None,
        *,
        tag: int = 0,
        bias: Array | None = None,
        out: Array | None = None,
        global_scale: float | Array | None = None,
        scales: Array | None = None,
        extra: Array | None = None,
        wait: bool = True,
    ) -> Array | Pending[Array]:
        """Gives each token the weighted sum of its experts' outputs, `[tokens, hidden]`.

        It waits for a shard that has no server. On a GPU it is queued on the current stream, and
        can be captured in a graph. It records no gradients.

        Args:
            x, ids, weights, global_scale, scales, extra: As for `Group.dispatch()`. More than
                `max_tokens` go as several requests.
            tag: Any number, such as the layer's. Servers are told it, and batch only equal ones.
            bias, out: As for `Group.combine()`.
            wait: If false, only sends, and returns a `Pending`. Leave the inputs unchanged until
                its `wait()`. A call of more than `max_tokens` must be the only one in flight.
        """
        group = self._group
        group._tidy()
        others = bias, out, global_scale, scales, extra
        operation = Run(self._context, self._rows, x, ids, weights, tag, *others)
        try:
            return operation.run() if wait else Pending(self, operation, group._pending)
        except BaseException as error:
            group._abandon(error, operation)
            raise

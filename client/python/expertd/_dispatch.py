"""One dispatch: its arguments and its calls."""

from collections.abc import Callable, Mapping
from ctypes import byref, c_int32, c_uint64
from typing import Any

from . import _arrays, _dtypes, _native
from ._arguments import INT32_MAX, integer
from ._arrays import Array
from ._batch import Batch, Routing, unpack
from ._context import Context
from ._errors import CapacityError, InvalidError
from ._formats import take_global_scale
from ._halves import Halves
from ._member import Member
from ._packed import packer, unchecked
from ._plan import ID_TYPES, Plan, find_plan
from ._shapes import SideData, address_of, read_shape

MAX_ALIGNMENT = 65536  # XPD_MAX_ALIGNMENT
_FP8 = (_dtypes.FP8,)
_FLOAT32 = ("float32",)
_SHAPE = ("experts", "top_k", "hidden", "dtype", "max_tokens", "sms")
_SCALE_TYPES = ("float32", "int32", "uint32")

_IN_BYTES, _pack_in = packer(_native.DispatchIn)


def _room_in(context: Context, rows: Array, plan: Plan, capacity: int | None) -> int:
    if plan.layout != "by_token":
        raise InvalidError(f"a dispatch in place needs layout by_token, not {plan.layout}")
    shape = "capacity" if capacity is None else capacity, plan.width
    taken = plan.kind.take("in_place", rows, (plan.row_type,), shape)
    if taken[0] is not rows or context.kinds[type(rows)] is not plan.kind:
        raise InvalidError("in_place must be contiguous, and the same kind of array as x")
    return int(taken[2][0])


def exact_capacity(member: Member, plan: Plan, operation: c_uint64) -> int:
    """Between a dispatch's halves: waits for the counts."""
    counts, tokens = (c_int32 * plan.extents.local_experts)(), (c_int32 * 1)()
    member.call(unchecked.xpd_dispatch_counts, operation, member.stream(), counts, tokens)
    if plan.layout == "by_token":
        return int(tokens[0])
    by_expert: list[int] = counts[:]
    if plan.layout == "by_expert_padded":
        return max(by_expert, default=0)
    if plan.alignment == 1:
        total = sum(by_expert)
    else:
        total = sum(_arrays.round_up(count, plan.alignment) for count in by_expert)
    return integer("the capacity that this alignment needs", total, 0)


class Dispatch(Halves[Batch]):
    """Checks `Group.dispatch()`'s arguments. Then call `run()`, or the halves.

    Attributes:
        capacity: None if the host must wait for the counts, which `run()` cannot do.
    """

    __slots__ = (
        "_extra",
        "_handle",
        "_id_dtype",
        "_in",
        "_in_place",
        "_inputs",
        "_plan",
        "_repeats",
        "_routing",
        "_tokens",
        "_weighted",
        "capacity",
    )

    def __init__(
        self,
        context: Context,
        x: Array,
        ids: Array | None,
        weights: Array | None,
        layout: str | None,
        capacity: int | None,
        alignment: int | None,
        quantise: str | None,
        scales: Array | None,
        scale_order: str,
        repeat: Batch | None,
        tag: int = 0,
        extra: Array | None = None,
        shape: Mapping[str, Any] | None = None,
        in_place: Array | None = None,
        global_scale: float | Array | None = None,
    ) -> None:
        self._context = context
        if quantise is not None and scales is not None:
            raise InvalidError("quantise and scales exclude each other: scales come with FP8 rows")
        kind = context.kinds[type(x)]
        extents, stated, dtypes = context.extents, None, context.dtypes
        max_tokens = sms = 0
        self._routing: Routing | None = None
        if repeat is not None:
            self._routing = unpack("repeat", repeat, context)
            extents = repeat._plan.extents
        if shape is not None:
            extents, max_tokens, sms = read_shape(shape, extents, context.extents, _SHAPE)
        if extents is not context.extents:
            stated = extents.for_library(True, max_tokens, sms)
            dtypes = (extents.opaque or extents.dtype,)
        dtypes = dtypes if scales is None or extents.opaque else _FP8
        x, x_at, (tokens, _), _ = kind.take("x", x, dtypes, ("tokens", extents.hidden))
        self._tokens = tokens
        if tokens > (max_tokens or context.max_tokens) and (
            max_tokens or not (context.streams or repeat)
        ):
            raise InvalidError(
                f"x has {tokens} tokens, but max_tokens is {max_tokens or context.max_tokens}"
            )
        self._extra = side = (
            None if extra is None else SideData(kind, extra, _dtypes.ITEM_BYTES, (tokens,))
        )
        ids_at = weights_at = scales_at = words = token_stride = word_stride = handle = 0
        scale_row = None
        if scales is not None:
            taken = kind.take("scales", scales, _SCALE_TYPES, (tokens, "words"), False)
            _, scales_at, (_, words), scale_dtype = taken
            scale_row = words, scale_dtype
            token_stride, word_stride = kind.strides(scales)
            if not (0 < token_stride <= INT32_MAX and 0 < word_stride <= INT32_MAX):
                scales, token_stride, word_stride = _arrays.contiguous(scales), 0, 0
                scales_at = _arrays.address(scales) or 0

        self._repeats = repeat is not None
        if repeat is not None:
            if ids is not None or weights is not None:
                raise InvalidError("repeat brings its own ids and weights, so pass neither")
            routing = unpack("repeat", repeat, context)
            if tokens != routing.tokens:
                raise InvalidError(f"x has {tokens} tokens, but repeat routes {routing.tokens}")
            handle, id_dtype = routing.handle, routing.id_dtype
            layout, capacity, alignment = repeat._defaults(layout, capacity, alignment)
        elif ids is None:
            raise InvalidError("ids is needed, unless repeat is given")
        else:
            choices = (tokens, extents.top_k)
            ids, ids_at, _, id_dtype = kind.take("ids", ids, ID_TYPES, choices)
            if weights is not None:
                weights, weights_at, _, _ = kind.take("weights", weights, _FLOAT32, choices)
        self._id_dtype, self._weighted = id_dtype, weights is not None

        # The library would refuse a bad output only at the collect, when the rows have been sent.
        layout = "by_expert" if layout is None else layout
        alignment = 1 if alignment is None else integer("alignment", alignment, 1, MAX_ALIGNMENT)
        key = kind, extents, layout, alignment, quantise, scale_order, id_dtype, scale_row
        try:
            plan = find_plan(*key)
        except TypeError:  # An option cannot be hashed. The checks will name it.
            plan = None
        self._plan = plan = plan or Plan(*key)
        global_at = 0
        if global_scale is not None or quantise == "nvfp4":
            scales, global_at = take_global_scale(kind, quantise, global_scale)
        self._in_place = None
        if in_place is not None:
            self._in_place, capacity = in_place, _room_in(context, in_place, plan, capacity)
        if capacity is None:
            self._refuse_counts_in_capture()
        elif type(capacity) is not int or not 0 <= capacity <= plan.max_capacity:
            capacity = integer("capacity", capacity, 0, plan.max_capacity)
        self.capacity = capacity
        self._inputs: object = x, ids, weights, scales, stated  # Keeps alive what `_in` points to.
        self._in = _pack_in(
            _IN_BYTES,
            tokens,
            plan.format,
            x_at,
            ids_at,
            weights_at,
            plan.id_type if repeat is None else 0,
            words,
            scales_at,
            token_stride,
            word_stride,
            handle,
            integer("tag", tag) if tag else 0,
            0 if side is None else side.bytes,
            0 if side is None else side.address,
            0 if stated is None else address_of(stated),
            0,
            global_at,
        )
        self._handle = c_uint64()

    def _refuse_counts_in_capture(self) -> None:
        if self._context.member.device.capturing():
            raise InvalidError("capacity is needed in a CUDA graph, which cannot wait for counts")

    def _exact_capacity(self) -> int:
        self._refuse_counts_in_capture()
        return exact_capacity(self._context.member, self._plan, self._operation)

    def size_exactly(self, at_least: int) -> None:
        """Between the halves: waits for the counts, and fixes the capacity."""
        self.capacity = max(at_least, self._exact_capacity())

    def _adopt(self) -> Routing:
        routing = self._routing
        if routing is None:
            context, handle = self._context, self._handle
            routing = Routing(context, handle.value, self._tokens, self._id_dtype, self._weighted)
            context.handles.add(routing, handle)
            self._routing = routing
        return routing

    def _allocate(self, capacity: int) -> tuple[tuple[Any, ...], bytes]:
        """The outputs, as `_result()` takes them, and their struct."""
        extra, extra_at = None, 0
        if self._extra is not None:
            extra, extra_at = self._extra.output(self._plan.rows(capacity))
        shape, rows, scales, block, out = self._plan.allocate(capacity, extra_at, self._in_place)
        return (shape, rows, scales, block, extra), out

    def run(self) -> Batch:
        member = self._context.member
        assert self.capacity is not None
        outputs, out = self._allocate(self.capacity)
        try:
            member.call(unchecked.xpd_dispatch, self._in, out, member.stream(), byref(self._handle))
            return Batch(self._adopt(), self._plan, *outputs)
        except BaseException as error:
            if self._handle:  # It was sent, though Ctrl-C may have come just after.
                batch = self._result(outputs)
                if isinstance(error, CapacityError):
                    error.batch = batch
            raise

    def publish(self) -> None:
        member = self._context.member
        outputs = byref(self._handle), byref(self._operation)
        member.call(unchecked.xpd_dispatch_publish, self._in, member.stream(), *outputs)
        self._adopt()
        if not self._context.streams:
            self._inputs = None

    def _prepare(self) -> tuple[Callable[..., int], Any, bytes, object]:
        capacity = self._exact_capacity() if self.capacity is None else self.capacity
        outputs, out = self._allocate(capacity)
        return unchecked.xpd_dispatch_collect, outputs, out, self._context.member.stream()

    def _result(self, outputs: Any) -> Batch:
        return Batch(self._adopt(), self._plan, *outputs)

    def _attach(self, error: CapacityError, outputs: Any) -> None:
        error.batch = self._result(outputs)

    def _shrink(self) -> None:
        if not self._repeats:
            # The smallest output that drops nothing, in case the one asked for cannot be had.
            self._plan, self.capacity = self._plan.by_token(), None

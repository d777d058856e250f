"""The result of a dispatch."""

import copy
from ctypes import c_int32
from typing import Any, NoReturn

from ._arguments import wrong_type
from ._arrays import Array
from ._context import Context
from ._errors import InvalidError, UnsupportedError
from ._kinds import Shape
from ._native import lib
from ._plan import Plan

# The layout, capacity and alignment. With the routing, they fix each row's place.
Arrangement = tuple[str, int, int]


class Routing:
    """A handle, shared by a batch and its repeats, and released when this becomes garbage."""

    __slots__ = ("__weakref__", "context", "handle", "id_dtype", "latest", "tokens", "weighted")

    def __init__(
        self, context: Context, handle: int, tokens: int, id_dtype: str, weighted: bool
    ) -> None:
        self.context = context
        self.handle = handle
        self.tokens = tokens
        self.id_dtype = id_dtype
        self.weighted = weighted
        self.latest: Arrangement | None = None


class _InBlock:
    """An attribute that becomes an array when it is first read, since most never are."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, batch: "Batch | None", owner: type | None = None) -> Any:
        if batch is None:
            return self
        array = None
        if batch._block is not None:
            array = batch._plan.view(self._name, batch._block, batch._arrangement[1])
        if array is not None:
            array = batch._plan.kind.apart(array)
        return vars(batch).setdefault(self._name, array)


class Batch:
    """What one dispatch brought to this rank, as arrays of the kind that was dispatched.

    Below, R is `[capacity]`, or `[local experts, capacity]` for the padded layout. Rows that no
    count covers are not written. The arrays stay valid while they are held, even after `release()`
    or the group's `close()`.

    Attributes:
        rows: `R + [hidden]`, by source rank, token and choice within each expert. FP4 rows are
            uint8 and half as wide.
        scales: `R + [scales]`, or None. Column-major scales are a strided view, and those that
            are bytes come four to an int32. Swizzled ones have their capacity rounded up to 128,
            and bytes to 4.
        extra: `R + extra.shape[1:]`, each row's side data, or None.
        counts: `[local experts]` int32, the choices of each expert.
        offsets: `[local experts]` int32, each expert's first row. None for `by_token`.
        source_counts: `[ranks]` int32, the tokens that came from each rank.
        sources: R int32, each row's source rank * `max_tokens` + token.
        weights: R float32. For `by_token`, `[capacity, top_k]`, with 0 where `ids` is -1.
        ids: For `by_token`, `[capacity, top_k]` local expert ids or -1. Otherwise None.
        lacking: Under the mask policy, `[ranks]` int32: 1 for each whose tokens are missing.
        layout: The layout's name.
        capacity: The capacity that was given, or the exact one.
    """

    extra: Array = None
    counts: Array = _InBlock()
    offsets: Array = _InBlock()
    source_counts: Array = _InBlock()
    sources: Array = _InBlock()
    weights: Array = _InBlock()
    ids: Array = _InBlock()
    lacking: Array = _InBlock()

    def __init__(
        self,
        routing: Routing,
        plan: Plan,
        shape: Shape,
        rows: Array,
        scales: Array,
        block: Array,
        extra: Array = None,
    ) -> None:
        if extra is not None:
            self.extra = extra
        self.rows: Array = rows
        self.scales: Array = scales
        self.layout = layout = plan.layout
        self.capacity = capacity = shape[-2]
        self._plan = plan
        self._shape = shape
        self._block = block
        self._arrangement = routing.latest = layout, capacity, plan.alignment
        self._routing: Routing | None = routing

    @property
    def max_tokens(self) -> int:
        """The stride of `sources`: the group's, unless this call had more. It needs the routing."""
        if self._routing is None:
            raise InvalidError("batch has been released")
        most = c_int32()
        self._routing.context.member.call(lib.xpd_handle_max_tokens, self._routing.handle, most)
        return most.value

    def _defaults(
        self, layout: str | None, capacity: int | None, alignment: int | None
    ) -> tuple[str | None, int | None, int | None]:
        """Fills in a repeat's options, as far as those that are given agree with this batch."""
        own_layout, own_capacity, own_alignment = self._arrangement
        if layout not in (None, own_layout):
            return layout, capacity, alignment
        if alignment not in (None, own_alignment):
            return own_layout, capacity, alignment
        return own_layout, own_capacity if capacity is None else capacity, own_alignment

    def release(self) -> None:
        """Gives up the routing, as dropping the batch does. It can no longer be combined."""
        self._routing = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Batch":
        """Copies the arrays, and shares the routing."""
        twin = copy.copy(self)
        for name, value in vars(self).items():
            if name not in ("_plan", "_routing"):
                setattr(twin, name, copy.deepcopy(value, memo))
        return twin

    def __copy__(self) -> "Batch":
        twin = object.__new__(Batch)
        vars(twin).update(vars(self))
        return twin

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(
            "a Batch cannot be pickled, since its routing is the group's: pickle its arrays"
        )

    def __repr__(self) -> str:
        return f"<expertd.Batch {self.layout}, capacity {self.capacity}>"


def unpack(name: str, batch: object, context: Context) -> Routing:
    if not isinstance(batch, Batch):
        raise wrong_type(name, batch, "the Batch from a dispatch")
    routing = batch._routing
    if routing is None:
        raise InvalidError(f"{name} has been released")
    if routing.context is not context:
        raise InvalidError(f"{name} comes from another group")
    return routing

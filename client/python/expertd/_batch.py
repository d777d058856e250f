"""The result of a dispatch."""

from dataclasses import dataclass
from typing import NamedTuple

from ._arguments import wrong_type
from ._arrays import Array
from ._context import Context
from ._errors import InvalidError


class Arrangement(NamedTuple):
    """With the routing, this fixes each row's place."""

    layout: str
    capacity: int
    alignment: int


@dataclass(eq=False)
class Routing:
    """A handle, shared by a batch and its repeats, and released when this becomes garbage."""

    context: Context
    handle: int
    tokens: int
    id_dtype: str
    weighted: bool
    latest: Arrangement | None = None


class Batch:
    """What one dispatch brought to this rank, as arrays of the kind that was dispatched.

    Below, R is `[capacity]`, or `[local experts, capacity]` for the padded layout. Rows that no
    count covers are undefined. The arrays stay valid while they are held, even after `release()`
    or the group's `close()`.

    Attributes:
        rows: `R + [hidden]`, by source rank, token and choice within each expert.
        scales: `R + [words]` for FP8 rows, or None. Column-major scales are a strided view.
        counts: `[local experts]` int32, the choices of each expert.
        offsets: `[local experts]` int32, each expert's first row. None for `by_token`.
        source_counts: `[ranks]` int32, the tokens that came from each rank.
        sources: R int32, each row's source rank * max_tokens + token.
        weights: R float32. For `by_token`, `[capacity, top_k]`, with 0 where `ids` is -1.
        ids: For `by_token`, `[capacity, top_k]` local expert ids or -1. Otherwise None.
        lacking: Under the mask policy, `[ranks]` int32: 1 for each whose tokens are missing.
        layout: The layout's name.
        capacity: The capacity that was given, or the exact one.
    """

    def __init__(
        self, routing: Routing, arrangement: Arrangement, arrays: dict[str, Array]
    ) -> None:
        self.rows: Array = arrays["rows"]
        self.scales: Array = arrays.get("scales")
        self.counts: Array = arrays["counts"]
        self.offsets: Array = arrays.get("offsets")
        self.source_counts: Array = arrays["source_counts"]
        self.sources: Array = arrays["sources"]
        self.weights: Array = arrays["weights"]
        self.ids: Array = arrays.get("ids")
        self.lacking: Array = arrays.get("lacking")
        self.layout = arrangement.layout
        self.capacity = arrangement.capacity
        self._arrangement = arrangement
        self._routing: Routing | None = routing

    def release(self) -> None:
        """Gives up the routing, as dropping the batch does. It can no longer be combined."""
        self._routing = None

    def __repr__(self) -> str:
        return f"<expertd.Batch {self.layout}, capacity {self.capacity}>"


def unpack(name: str, batch: object, context: Context) -> tuple[Routing, Arrangement]:
    if not isinstance(batch, Batch):
        raise wrong_type(name, batch, "the Batch from a dispatch")
    routing = batch._routing
    if routing is None:
        raise InvalidError(f"{name} has been released")
    if routing.context is not context:
        raise InvalidError(f"{name} comes from another group")
    return routing, batch._arrangement


def row_shape(context: Context, arrangement: Arrangement) -> tuple[int, ...]:
    if arrangement.layout == "by_expert_padded":
        return context.local_experts, arrangement.capacity
    return (arrangement.capacity,)

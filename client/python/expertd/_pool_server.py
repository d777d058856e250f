"""A server of a pool."""

from collections.abc import Iterator
from ctypes import byref, c_uint64, c_void_p
from typing import Literal

from ._arguments import choice, integer
from ._arrays import Array
from ._batch import Batch, Routing
from ._dispatch import MAX_ALIGNMENT, exact_capacity
from ._errors import InvalidError
from ._formats import ScaleOrder
from ._group import Group, Layout
from ._kinds import dense_strides
from ._packed import unchecked
from ._plan import Plan
from ._pool_member import PoolMember, Rows


class PoolBatch(Batch):
    """The requests that a server has taken together, as one dispatch from source 0.

    Attributes:
        taken: int32 `[4]` on the server's device, which begins with the tag and the tokens. A graph
            can read them there.
    """

    taken: Array
    _stride: int

    @property
    def tag(self) -> int:
        """That of all its requests. On a GPU this waits for the stream, like the next."""
        return int(self.taken[0])

    @property
    def tokens(self) -> int:
        """0 if no request came for a while. Such a batch needs no answer."""
        return int(self.taken[1])

    @property
    def max_tokens(self) -> int:
        """The server's."""
        return self._stride


class PoolServer(PoolMember):
    """A server of one shard, from `expertd.serve()`. Iterating over it gives its batches.

    Attributes:
        local_experts: The shard's global expert ids, ascending.
        max_tokens: The most in one batch, which a memory budget may have lowered.
        name, model, shard, shards, experts, top_k, hidden, dtype, device, executor: As given.
    """

    def __init__(
        self,
        group: Group,
        model: str,
        shards: int,
        rows: Rows,
        shard: int,
        layout: Layout,
        alignment: int,
        scale_order: ScaleOrder,
        kind: Literal["numpy", "torch"] | None,
    ) -> None:
        super().__init__(group, model, shards, rows)
        self.shard, self.local_experts = shard, group.local_experts
        is_gpu = self._context.member.device.is_gpu
        kinds = {"torch": True} if is_gpu else {"numpy": False, "torch": True}
        self._kind = self._context.kinds.named(
            is_gpu if kind is None else choice("kind", kind, kinds)
        )
        alignment = integer("alignment", alignment, 1, MAX_ALIGNMENT)
        options = layout, alignment, rows.quantise, scale_order, "int32", rows.scales
        self._plan = Plan(self._kind, self._context.extents, *options)
        self._routing = Routing(self._context, 0, 0, "int32", True)  # The library has the handle.
        self._operation = c_uint64()  # A take that an exception has cut short, or 0.
        self._last: PoolBatch | None = None
        self._stopping = False

    @property
    def capacity(self) -> int:
        """The least that suits any batch."""
        if self._plan.layout != "by_expert":
            return self.max_tokens
        experts = len(self.local_experts)
        return self.max_tokens * min(self.top_k, experts) + experts * (self._plan.alignment - 1)

    def take(self, *, capacity: int | None = None) -> PoolBatch:
        """Waits for requests, and takes all that are ready with one tag. Then call `answer()`.

        Args:
            capacity: At least `self.capacity`. By default the host waits for the counts and sizes
                the batch exactly. In a CUDA graph, which cannot, the default is `self.capacity`.
        """
        member, plan, kind = self._context.member, self._plan, self._kind
        if capacity is not None:
            capacity = integer("capacity", capacity, self.capacity, plan.max_capacity)
        elif member.device.capturing():
            capacity = self.capacity
        if capacity is None:
            if not self._operation:
                member.call(unchecked.xpd_take_publish, member.stream(), byref(self._operation))
            capacity = exact_capacity(member, plan, self._operation)
        new, extra = kind.allocator(), None
        if self._rows.extra:
            entries = (*plan.rows(capacity), *self._rows.extra[0])
            extra = new(entries, dense_strides(entries), kind.dtype(self._rows.extra[1]))
        shape, rows, scales, block, out = plan.allocate(
            capacity, 0 if extra is None else kind.address(extra)
        )
        batch = PoolBatch(self._routing, plan, shape, rows, scales, block, extra)
        batch.taken, batch._stride = new((4,), (1,), kind.dtype("int32")), self.max_tokens
        outputs = out, c_void_p(kind.address(batch.taken)), member.stream()
        if self._operation:
            member.call(unchecked.xpd_take_collect, self._operation, *outputs)
            self._operation.value = 0
        else:
            member.call(unchecked.xpd_take, *outputs)
        self._last = batch
        return batch

    def answer(self, y: Array, batch: PoolBatch) -> None:
        """Sends the experts' outputs back. `y` is as for `Group.combine()`, which weights them."""
        if batch is not self._last or batch is None:
            raise InvalidError("batch must be the one that this server has taken last")
        context = self._context
        y, at, _, _ = context.kinds[type(y)].take("y", y, context.dtypes, batch._shape)
        context.member.call(unchecked.xpd_answer, c_void_p(at), context.member.stream())
        self._last = None

    def __iter__(self) -> Iterator[PoolBatch]:
        """Each batch that has tokens, until `stop()`."""
        while not self._stopping:
            batch = self.take()
            if batch.tokens:
                yield batch

    def stop(self) -> None:
        """Ends the iteration once its batch is answered. A signal handler may call it."""
        self._stopping = True

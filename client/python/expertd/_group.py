"""One rank's membership of a group."""

import ctypes
import itertools
import math
import sys
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import TracebackType
from typing import Any, Literal, NoReturn, overload

from . import _arguments, _collectives, _dtypes, _masks, _native, _timing
from ._arrays import Array, Spec
from ._batch import Batch
from ._collectives import Transfers
from ._combine import Combine
from ._context import Context
from ._dispatch import Dispatch
from ._errors import InvalidError, UnsupportedError
from ._formats import Quantise, ScaleOrder
from ._halves import Halves
from ._member import Member
from ._native import lib
from ._pending import Pending
from ._recycler import Recycler, free_orphans
from ._watch import Watch

Layout = Literal["by_expert", "by_expert_padded", "by_token"]

# A compiled torch graph can hold text but no object, so it names its group by a key.
by_key: "weakref.WeakValueDictionary[str, Group]" = weakref.WeakValueDictionary()
_keys = map(str, itertools.count())


def _leave(context: Context, wait: bool) -> None:
    try:
        context.member.leave(wait)
    finally:
        context.recycler.close()


def _discard(operation: Halves[Any]) -> None:
    was_in_flight = operation.in_flight
    operation.discard()
    if was_in_flight:
        message = f"a {type(operation).__name__.lower()} was dropped before its wait()"
        warnings.warn(message, RuntimeWarning, stacklevel=5)


def _info(member: Member) -> _native.GroupInfo:
    info = _native.GroupInfo()
    member.call(lib.xpd_group_info, info)
    if info.warning:
        warnings.warn(f"expertd: {info.warning.decode()}", RuntimeWarning, stacklevel=4)
    return info


def _local_experts(info: _native.GroupInfo) -> tuple[int, ...]:
    experts = ctypes.cast(info.local_experts, ctypes.POINTER(ctypes.c_int32))
    return tuple(experts[: info.local_expert_count])


class Group:
    """One rank's membership of a group, from `expertd.join()`.

    Every rank issues the same sequence of operations, from one thread at a time. On a GPU they
    are queued on torch's current stream. None of them records gradients. Each takes a `tag`: any
    number that must be equal on every rank, such as the layer's. Ranks that are out of step then
    get a `MismatchError`.

    Attributes:
        local_experts: This rank's global expert ids, ascending.
        job: What a replacement must pass to `join()`. None if a secret or nothing stands for it.
        executor: "daemon" or "inline", whichever was chosen.
        device: "cpu" or "cuda:N".
        exchange_bytes: The most that an exchange moves to one peer.
        round_rows: If the memory budget cuts large calls into chunks, the most rows that one moves
            to a rank. Otherwise None.
        host_windows: Whether a GPU's windows and in-place area lie in pinned host memory.
        name, rank, ranks, experts, top_k, hidden, max_tokens, dtype, depth, sms: As joined.
    """

    def __init__(self, member: Member, config: _native.Config, dtype: str) -> None:
        info = _info(member)
        self.local_experts = _local_experts(info)
        self.executor = "inline" if info.executor == _native.EXECUTOR_INLINE else "daemon"
        self.device = member.device.name
        self.name: str = config.name.decode()
        self.job: str | None = config.job and config.job.decode()
        self.rank: int = config.rank
        self.ranks: int = config.ranks
        self.experts: int = config.experts
        self.top_k: int = config.top_k
        self.hidden: int = config.hidden
        self.max_tokens: int = info.max_tokens
        self.dtype = dtype
        self.depth: int = info.depth
        self.sms: int = info.sms
        self.exchange_bytes: int = info.exchange_bytes
        self.round_rows: int | None = info.round_rows or None
        self.host_windows = bool(info.host_windows)
        self._member = member
        self._pending: Watch[Halves[Any]] = Watch()
        self._context = Context(
            member,
            Recycler(member),
            self.rank,
            self.ranks,
            self.experts,
            len(self.local_experts),
            self.top_k,
            self.hidden,
            self.max_tokens,
            dtype,
            streams=config.memory_budget > 0,
            node_folding=bool(config.node_folding),
            masks=config.on_failure == _native.ON_FAILURE_MASK,
        )
        if config.in_place_bytes:
            self._context.recycler.map_area(config.in_place_bytes)
        self._key = next(_keys)
        by_key[self._key] = self
        # The other ranks must not wait for a group that nobody holds. Exiting tells them anyway.
        weakref.finalize(self, _leave, self._context, False).atexit = False

    @overload
    def dispatch(
        self,
        x: Array,
        ids: Array | None = ...,
        weights: Array | None = ...,
        *,
        layout: Layout | None = ...,
        capacity: int | None = ...,
        alignment: int | None = ...,
        quantise: Quantise | None = ...,
        global_scale: float | Array | None = ...,
        scales: Array | None = ...,
        scale_order: ScaleOrder = ...,
        repeat: Batch | None = ...,
        extra: Array | None = ...,
        shape: Mapping[str, Any] | None = ...,
        in_place: Array | None = ...,
        tag: int = ...,
        wait: Literal[True] = ...,
    ) -> Batch: ...

    @overload
    def dispatch(
        self,
        x: Array,
        ids: Array | None = ...,
        weights: Array | None = ...,
        *,
        layout: Layout | None = ...,
        capacity: int | None = ...,
        alignment: int | None = ...,
        quantise: Quantise | None = ...,
        global_scale: float | Array | None = ...,
        scales: Array | None = ...,
        scale_order: ScaleOrder = ...,
        repeat: Batch | None = ...,
        extra: Array | None = ...,
        shape: Mapping[str, Any] | None = ...,
        tag: int = ...,
        wait: Literal[False],
    ) -> Pending[Batch]: ...

    def dispatch(
        self,
        x: Array,
        ids: Array | None = None,
        weights: Array | None = None,
        *,
        layout: Layout | None = None,
        capacity: int | None = None,
        alignment: int | None = None,
        quantise: Quantise | None = None,
        global_scale: float | Array | None = None,
        scales: Array | None = None,
        scale_order: ScaleOrder = "row_major",
        repeat: Batch | None = None,
        extra: Array | None = None,
        shape: Mapping[str, Any] | None = None,
        in_place: Array | None = None,
        tag: int = 0,
        wait: bool = True,
    ) -> Batch | Pending[Batch]:
        """Sends each token to the ranks of its experts, and receives this rank's.

        Args:
            x: `[tokens, hidden]` of the group's dtype. There may be no tokens.
            ids: `[tokens, top_k]` int32 or int64 global expert ids; -1 is an empty choice.
            weights: `[tokens, top_k]` float32, which the combine applies. Default: ones.
            layout: "by_expert" (the default), "by_expert_padded" or "by_token".
            capacity: The rows of output; per expert if padded. By default the host waits for the
                counts and sizes it exactly, which a CUDA graph cannot do. Rows past it are
                dropped, and reported by a `CapacityError`.
            alignment: For "by_expert", each expert starts at a multiple of this many rows.
            quantise: Sends FP8 E4M3 with a scale per 128 channels: a float32 ("fp8"), one that is
                a power of two ("fp8_pow2"), or its exponent, four to an int32 ("fp8_ue8m0").
                "fp8_per_token" has one float32 for each row, and "mxfp8" an exponent byte per 32.
                "nvfp4" is E2M1 with an E4M3 per 16, and "mxfp4" E2M1 with an exponent byte per 32.
            global_scale: For "nvfp4": a number, or one float32 on the device, which saves a kernel.
            scales: `[tokens, words]` float32, int32 or uint32, for an `x` that is FP8 already.
            scale_order: The order of `Batch.scales` in memory: "row_major", "column_major", or
                "swizzled" in the tiles of 128 rows that block-scaled GEMMs take.
            repeat: A batch whose routing to use again, in place of ids and weights. Its layout,
                alignment and capacity become the defaults, and so does its shape.
            extra: `[tokens, ...]` of any dtype. It arrives with each row, as `Batch.extra`.
            shape: This call's own `experts`, `top_k`, `hidden` and `dtype`, equal on every rank.
                Rows of a dtype that `join()` does not take travel as bytes. `max_tokens` is the
                most that any rank has, which only a call with a `capacity` needs to be told.
                `sms` holds its kernels to fewer than the group's.
            in_place: For "by_token", `[capacity, hidden]` from `in_place()`. It becomes
                `Batch.rows`, and sources write straight to it. Every rank gives one, or none.
            wait: If false, only publishes, and returns a `Pending` whose `wait()` collects.
        """
        operation = None
        try:
            self._tidy()
            if in_place is not None and not wait:
                raise InvalidError("only a whole dispatch can be in place, so wait must be true")
            options = layout, capacity, alignment, quantise, scales, scale_order
            others = repeat, tag, extra, shape, in_place, global_scale
            operation = Dispatch(self._context, x, ids, weights, *options, *others)
            if wait and operation.capacity is not None:
                return operation.run()
            pending = Pending(self, operation, self._pending)
            return pending.wait() if wait else pending
        except BaseException as error:
            self._abandon(error, operation)
            raise

    @overload
    def combine(
        self,
        y: Array,
        batch: Batch,
        weights: Array | None = ...,
        *,
        bias: Array | None = ...,
        out: Array | None = ...,
        lacking: Array | None = ...,
        in_place: bool = ...,
        quantise: Literal["fp8"] | None = ...,
        extra: Array | None = ...,
        shape: Mapping[str, Any] | None = ...,
        tag: int = ...,
        wait: Literal[True] = ...,
    ) -> Array: ...

    @overload
    def combine(
        self,
        y: Array,
        batch: Batch,
        weights: Array | None = ...,
        *,
        bias: Array | None = ...,
        out: Array | None = ...,
        lacking: Array | None = ...,
        in_place: bool = ...,
        quantise: Literal["fp8"] | None = ...,
        extra: Array | None = ...,
        shape: Mapping[str, Any] | None = ...,
        tag: int = ...,
        wait: Literal[False],
    ) -> Pending[Array]: ...

    def combine(
        self,
        y: Array,
        batch: Batch,
        weights: Array | None = None,
        *,
        bias: Array | None = None,
        out: Array | None = None,
        lacking: Array | None = None,
        in_place: bool = False,
        quantise: Literal["fp8"] | None = None,
        extra: Array | None = None,
        shape: Mapping[str, Any] | None = None,
        tag: int = 0,
        wait: bool = True,
    ) -> Array | Pending[Array]:
        """Returns the experts' outputs to their tokens, as weighted sums `[tokens, hidden]`.

        Args:
            y: The experts' outputs, of the group's dtype and shaped like `batch.rows`. For
                "by_token", each row is already the weighted sum over this rank's experts.
            batch: The result of the dispatch. It serves any number of combines.
            weights: `[tokens, top_k]` float32, if the dispatch had none. The combine is then
                unfolded: it moves a row per choice and rounds once. Every rank must do the same.
                With `node_folding` they are sent first instead, and the combine is folded.
            bias: `[tokens, hidden]` to add to the sums, or a pair of them.
            out: A contiguous array for the result, which overlaps no input.
            lacking: Under the mask policy, `[ranks]` int32 to fill: 1 for each missing rank.
            in_place: `y` is from `in_place()`, and the node's other ranks read it where it lies.
                Every rank must do the same, with `wait`.
            quantise: "fp8" sends rows in half the bytes, and costs precision. Ranks must agree.
            extra: float32 with an entry for each row of `y`, which is summed as the rows are. The
                result is then a pair: the rows' sums, and these.
            shape: The `hidden` and `dtype` of `y`, if they are not the dispatch's, and `sms`.
            wait: If false, only publishes, and returns a `Pending` whose `wait()` collects. Leave
                `weights` and `bias` unchanged until then.
        """
        operation = None
        try:
            self._tidy()
            options = in_place, tag, extra, shape, quantise
            operation = Combine(self._context, y, batch, weights, bias, out, lacking, *options)
            return operation.run() if wait else Pending(self, operation, self._pending)
        except BaseException as error:
            self._abandon(error, operation)
            raise

    def barrier(self, *, tag: int = 0) -> None:
        """Returns when every rank has called it. On a GPU, the current stream waits instead."""
        with self._publishing():
            tag = _arguments.integer("tag", tag)
            self._member.call(lib.xpd_tagged_barrier, tag, self._member.stream())

    def all_reduce(
        self,
        v: Array,
        op: Literal["sum", "max"] = "sum",
        *,
        out: Array | None = None,
        lacking: Array | None = None,
        tag: int = 0,
    ) -> Array:
        """Reduces an array over the ranks. All get the same bits, on the CPU or a GPU.

        Args:
            v: bfloat16, float16 or float32, whatever the group's dtype, and of any shape. Its
                dtype and number of elements must be the same on every rank.
            op: A "sum" is in float32, by ascending rank, and rounds once. A "max" is NaN if any
                rank has one, and takes +0 to be larger than -0.
            out: A contiguous array for the result: `v` itself, or one that does not overlap it.
            lacking: As for `combine()`.

        A long array takes several operations, and each counts against `depth`. If they do not fit
        beside a `Pending`, the call raises `BusyError` and sends nothing.
        """
        with self._publishing():
            return _collectives.all_reduce(self._context, v, op, out, lacking, tag)

    def exchange(
        self,
        sends: Transfers = (),
        receives: Transfers = (),
        *,
        lacking: Array | None = None,
        tag: int = 0,
    ) -> None:
        """Runs any batch of sends and receives as one operation, which every rank must call.

        A rank's nth send to a peer fills that peer's nth receive from it. Arrays of any dtype
        travel as bytes, and the two must have equally many.

        Args:
            sends: `(peer, array)` pairs. Those for one peer must fit in `exchange_bytes`, where
                each after the first takes up to 19 bytes more than its size.
            receives: `(peer, array)` pairs to fill. The arrays are contiguous, and may overlap
                sends but not each other.
            lacking: As for `combine()`. What a masked rank would have sent arrives as zeros.
        """
        with self._publishing():
            _collectives.exchange(self._context, sends, receives, lacking, tag)

    def retry(self) -> None:
        """Says that this rank's next call repeats the one that was refused.

        A rank that skipped that call would pair its later ones with the wrong calls of the other
        ranks, so until then it publishes nothing. A group of one rank needs none of this.
        """
        self._member.call(lib.xpd_retry)

    def mask(self, rank: int) -> None:
        """Has the whole group go on without another rank, such as one that hangs.

        Under `on_failure="mask"`, ranks that die or leave are masked without this. Any thread may
        call it, also while another waits for that rank, which then gets a `RankLostError`.
        """
        self._member.call(lib.xpd_mask, _arguments.integer("rank", rank))

    @property
    def masked(self) -> tuple[int, ...]:
        """The ranks that are masked by now. A result's `lacking` says which it went without."""
        return _masks.ranks_flagged(self._context, lib.xpd_masked)

    @property
    def departed(self) -> tuple[int, ...]:
        """The masked ranks whose process has ended or closed the group, or whose node is lost."""
        return _masks.ranks_flagged(self._context, lib.xpd_departed)

    def readmit(
        self,
        placement: Sequence[int] | Array | None = None,
        *,
        absent: Iterable[int] = (),
        timeout: float | None = None,
    ) -> None:
        """Starts a new generation. Every survivor calls this, while each replacement joins.

        Nothing may be in flight, and no other thread may use the group meanwhile. Arrays stay
        valid, but earlier batches can no longer be combined. If this raises and `check()` does not,
        the group goes on as it was.

        Args:
            placement: Each expert's rank from now on, as replacements give it. Default: as it is.
            absent: The ranks that get no replacement, and stay masked.
            timeout: Seconds to wait for the others. Default: the join's.
        """
        self._tidy()
        _masks.readmit(self._context, self.experts, placement, absent, timeout)
        info = _info(self._member)
        self.local_experts, self.host_windows = _local_experts(info), bool(info.host_windows)
        self._context.set_local_experts(len(self.local_experts))

    def mark(self, label: str) -> AbstractContextManager[None]:
        """Times a `with` block that holds another library's collective, which all ranks call.

        It then gets statistics and diagnosis like an operation. On a GPU its two stamps are queued
        on the current stream, and can be captured. Blocks do not nest: a new one ends the last.
        """
        return _timing.mark(self._member, _arguments.text("label", label))

    def last_timing(self) -> _timing.Timing | None:
        """Where the newest operation that has ended spent its time. On a GPU, `wait()` first."""
        return _timing.last(self._member)

    def _tidy(self) -> None:
        member = self._member
        if member.closed:
            member.require_open()
        # A graph would collect a dropped operation again in each replay.
        if self._pending.dead and not member.device.capturing():
            self._pending.drain(_discard)
        if self._context.handles.dead:
            member.call(self._context.release_dropped)

    @contextmanager
    def _publishing(self) -> Iterator[None]:
        try:
            self._tidy()
            yield
        except BaseException as error:
            self._member.abandon(error)
            raise

    def _abandon(self, error: BaseException, operation: Halves[Any] | None) -> None:
        sent = False
        if operation is not None and hasattr(operation, "key"):
            self._pending.give_up(operation.key)
            sent = operation.in_flight
        self._member.abandon(error, sent)

    def check(self) -> None:
        """Raises the group's failure, if any, without blocking.

        Otherwise raises, once, for bad input that only a GPU kernel could see: an id out of range
        or too small a capacity. The tokens that it touched combine to NaN, and the group goes on.
        The next call that publishes is refused with that report, unless this has taken it.
        """
        self._member.call(lib.xpd_check)

    def wait(self) -> None:
        """Waits for the work on the current stream, then does `check()`. Ctrl-C ends the wait."""
        if self._member.device.capturing():
            raise InvalidError("wait() cannot be captured in a CUDA graph")
        self._member.call(lib.xpd_wait, self._member.stream())

    def empty(
        self,
        shape: int | Sequence[int],
        dtype: Any = None,
        *,
        kind: Literal["numpy", "torch"] | None = None,
    ) -> Array:
        """An uninitialised array in daemon-owned memory, which the daemon uses without a copy.

        `dtype` defaults to the group's. The array is a tensor on a GPU or for a torch dtype, and
        otherwise a NumPy array, unless `kind` says. On a GPU its memory is recycled in the order
        of the current stream, so hold it until other streams and graphs are done with it.
        """
        spec, tensor = self._plan_array(shape, dtype, kind)
        if self._member.device.capturing():
            raise InvalidError("empty() cannot be captured in a CUDA graph: call it beforehand")
        return self._context.recycler.empty(spec, tensor)

    def reserve_in_place(self, size: int) -> None:
        """Gives a group that has a `memory_budget`, and no area yet, one of `size` bytes besides.

        Every rank calls it before its first call in place, and waits for no other.
        """
        size = _arguments.integer("size", size, 1, sys.maxsize)
        self._member.call(lib.xpd_in_place_reserve, size)
        self._context.recycler.map_area(size)

    def in_place(
        self,
        shape: int | Sequence[int],
        dtype: Any = None,
        *,
        offset: int = 0,
        kind: Literal["numpy", "torch"] | None = None,
    ) -> Array:
        """An array for a dispatch or combine in place, in the area of `join(in_place_bytes=)`.

        It starts `offset` bytes into the area, so arrays share memory unless their offsets keep
        them apart. `dtype` and `kind` are as for `empty()`.
        """
        spec, tensor = self._plan_array(shape, dtype, kind)
        if _arguments.integer("offset", offset, 0, sys.maxsize) % 16:
            raise InvalidError(f"offset is {offset}, but must be a multiple of 16")
        return self._context.recycler.in_area(spec, offset, tensor)

    def _plan_array(
        self, shape: int | Sequence[int], dtype: Any, kind: str | None
    ) -> tuple[Spec, bool]:
        """Also gives whether it is a tensor."""
        self._member.require_open()
        device = self._member.device
        name = self.dtype if dtype is None else _dtypes.parse(dtype)
        _arguments.choice("dtype", name, _dtypes.ITEM_BYTES)
        listed = shape if isinstance(shape, Sequence) else [shape]
        extents = tuple(_arguments.integer("shape", extent, 0, sys.maxsize) for extent in listed)
        _arguments.integer("the product of shape", math.prod(extents), 0, sys.maxsize // 16)
        if kind is None:
            return Spec(extents, name), device.is_gpu or type(dtype).__module__ == "torch"
        kinds = {"torch": True} if device.is_gpu else {"numpy": False, "torch": True}
        return Spec(extents, name), bool(_arguments.choice("kind", kind, kinds))

    def close(self) -> None:
        """Leaves the group. Results stay valid, and closing again does nothing.

        On a GPU it first waits for the current stream and those that operations were issued on,
        and raises any error that is still unreported. Calls that wait on other threads end with
        an error. Graphs that hold the group's operations must not be replayed afterwards.
        """
        self._close(wait=True)

    def _close(self, wait: bool) -> None:
        try:
            _leave(self._context, wait)
        finally:
            self._pending = Watch()
        if self._member.device.is_gpu:
            free_orphans()

    def __enter__(self) -> "Group":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        exception: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """Closes the group, without waiting for GPU work if there is an exception."""
        self._close(wait=kind is None)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        """A copy of a model shares its group."""
        return self

    def __copy__(self) -> "Group":
        return self

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(
            "a Group cannot be pickled, since each process must join for itself; "
            "of a model that holds one, save the state_dict()"
        )

    def __repr__(self) -> str:
        state = "closed" if self._member.closed else f"{self.device}, {self.executor}"
        return f"<expertd.Group {self.name!r}, rank {self.rank} of {self.ranks}, {state}>"

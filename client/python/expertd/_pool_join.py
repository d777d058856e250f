"""Joining a pool."""

import ctypes
import functools
import math
import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar

from . import _dtypes, _native
from ._arguments import choice, integer, integers, milliseconds, placement_table, secret_text, text
from ._arrays import Array
from ._device import Device
from ._errors import InvalidError
from ._formats import COMBINE_FORMATS, FORMATS, Quantise, ScaleOrder
from ._group import Group, Layout
from ._join import EXECUTORS, PRIORITIES
from ._member import Member
from ._pool_client import PoolClient
from ._pool_member import Rows
from ._pool_server import PoolServer
from ._recycler import free_orphans

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")
_SCALE_TYPES = dict.fromkeys(("float32", "int32", "uint32"))


class _Required(TypedDict):
    model: str
    experts: int
    top_k: int
    hidden: int
    max_tokens: int


class Options(_Required, total=False):
    """The keywords of both `connect()` and `serve()`."""

    dtype: Any
    placement: Sequence[int] | Array | None
    quantise: Quantise | None
    quantise_answers: Literal["fp8"] | None
    scales: tuple[int, Any] | None
    extra: tuple[Sequence[int], Any] | None
    secret: str | None
    device: Any
    socket: str | os.PathLike[str] | None
    label: str | None
    executor: Literal["auto", "daemon", "inline"]
    sms: int | None
    memory_budget: int | None
    self_contained_graphs: bool


def _pair(name: str, value: Any, first: str) -> tuple[Any, str]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise InvalidError(f"{name} is {value!r}, but must be a pair of {first} and a dtype")
    return value[0], _dtypes.parse(value[1])


def _read_rows(config: _native.PoolConfig, options: Options) -> Rows:
    quantise, scales, extra = options.get("quantise"), options.get("scales"), options.get("extra")
    if quantise is not None and scales is not None:
        raise InvalidError("quantise and scales exclude each other: scales come with FP8 rows")
    if quantise is not None:
        config.format = choice("quantise", quantise, FORMATS).number
    if (answers := options.get("quantise_answers")) is not None:
        config.answer_format = choice("quantise_answers", answers, COMBINE_FORMATS)
    if scales is not None:
        width, dtype = _pair("scales", scales, "a width")
        choice("the dtype of scales", dtype, _SCALE_TYPES)
        scales = integer("the width of scales", width, 1), dtype
        config.format, config.scale_words = _native.FORMAT_PREQUANTISED, scales[0]
    if extra is None:
        return Rows(quantise, scales, None)
    shape, dtype = _pair("extra", extra, "a shape")
    entry = tuple(integer("extra's shape", n, 1) for n in integers("extra's shape", shape))
    size = math.prod(entry) * choice("the dtype of extra", dtype, _dtypes.ITEM_BYTES)
    config.extra_bytes = integer("the bytes of extra for one row", size, 1, _native.MAX_EXTRA_BYTES)
    return Rows(quantise, scales, (entry, dtype))


def _read(name: str, config: _native.PoolConfig, given: dict[str, Any]) -> None:
    if unknown := sorted(given.keys() - Options.__annotations__.keys()):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    if missing := [key for key in _Required.__annotations__ if key not in given]:
        raise TypeError(f"missing keyword arguments: {', '.join(missing)}")
    config.name, config.model = text("name", name), text("model", given["model"])
    for key in ("experts", "top_k", "hidden", "max_tokens"):
        setattr(config, key, integer(key, given[key]))
    for key in ("socket", "label"):
        if given.get(key) is not None:
            setattr(config, key, text(key, given[key]))
    for key, most in ("sms", 2**31 - 1), ("memory_budget", sys.maxsize):
        if given.get(key) is not None:
            setattr(config, key, integer(key, given[key], 1, most))
    if given.get("placement") is not None:
        config.table = placement_table(given["placement"], config.experts)  # Keeps it alive.
        config.placement = ctypes.addressof(config.table)
    config.secret = secret_text(given.get("secret"))
    config.executor = choice("executor", given.get("executor", "auto"), EXECUTORS)
    config.self_contained_graphs = bool(given.get("self_contained_graphs"))


def _enter(
    name: str,
    config: _native.PoolConfig,
    options: Options,
    serves: bool,
    make: Callable[[Group, str, int, Rows], T],
) -> T:
    _read(name, config, dict(options))
    rows, where = _read_rows(config, options), Device(options.get("device", "cpu"))
    dtype = _dtypes.parse(options.get("dtype", "bfloat16"))
    config.dtype = choice("dtype", dtype, _dtypes.FLOATS)
    config.device = _native.DEVICE_CUDA if where.is_gpu else _native.DEVICE_CPU
    config.gpu = where.ordinal
    if where.is_gpu:
        free_orphans()
    member = Member(config, where, _native.lib.xpd_serve if serves else _native.lib.xpd_connect)
    try:
        info = _native.GroupInfo()
        member.call(_native.lib.xpd_group_info, info)
        as_group = _native.Config(
            rank=serves,
            ranks=2 if serves else 1 + info.shards,
            **{key: getattr(config, key) for key in ("name", "experts", "top_k", "hidden")},
        )
        return make(Group(member, as_group, dtype), config.model.decode(), info.shards, rows)
    except BaseException:
        member.leave(wait=False)
        raise


def connect(
    name: str,
    *,
    shards: int | None = None,
    priority: Literal["low", "normal", "high"] = "normal",
    depth: int = 2,
    timeout: float | None = None,
    patience: float | None = None,
    **options: "Unpack[Options]",
) -> PoolClient:
    """Becomes a client of the named pool.

    Args:
        name: The pool's name within its tenant.
        shards: Their number. Without it, this waits until the pool has a member, and takes theirs.
        priority: Servers take a request before those of lower ones that are up to 1 s older.
        depth: Requests in flight, up to 4.
        timeout: Fails the client if the pool is waited for this many seconds. Default: never.
        patience: Passes over a server that answers nothing for this many seconds. Default: 2.
        options: These must be equal throughout the pool:
            `model`, any text that names the weights; `experts`, `top_k`, `hidden`;
            `dtype`; `placement`, each expert's shard; `secret`; `quantise` and `quantise_answers`,
            as for a dispatch and a combine; `scales`, the width and dtype of those that come with
            FP8 rows; and `extra`, the shape and dtype of one token's side data.
            These are its own, and as for `join()`: `max_tokens`, the most in one request or batch;
            `memory_budget`, which lowers that if need be; `device`, `socket`, `label`, `executor`,
            `sms` and `self_contained_graphs`.
    """
    config = _native.PoolConfig(
        shards=0 if shards is None else integer("shards", shards, 1),
        priority=choice("priority", priority, PRIORITIES),
        depth=integer("depth", depth, 1),
        timeout_ms=milliseconds("timeout", timeout),
        patience_ms=milliseconds("patience", patience),
    )
    return _enter(name, config, options, False, PoolClient)


def serve(
    name: str,
    *,
    shard: int,
    shards: int,
    layout: Layout = "by_expert",
    alignment: int = 1,
    scale_order: ScaleOrder = "row_major",
    kind: Literal["numpy", "torch"] | None = None,
    linger: float = 0,
    idle: float | None = None,
    **options: "Unpack[Options]",
) -> PoolServer:
    """Becomes a server of one shard of the named pool. Requests come once it begins to take them.

    Args:
        name: The pool's name within its tenant.
        shard: Its number, below `shards`, which must be equal throughout the pool.
        layout, alignment, scale_order: Of its batches, as for `Group.dispatch()`.
        kind: Of their arrays. Default: NumPy's on the CPU.
        linger: Seconds, up to 1, that a request may wait for others to fill its batch.
        idle: After this many seconds without a request, a batch is empty. Default: 0.1.
        options: As for `connect()`.
    """
    if isinstance(linger, bool) or not isinstance(linger, int | float) or not 0 <= linger <= 1:
        raise InvalidError(f"linger is {linger!r}, but must be from 0 to 1 s")
    config = _native.PoolConfig(
        shard=integer("shard", shard),
        shards=integer("shards", shards),
        linger_us=math.ceil(linger * 1e6),
        idle_ms=milliseconds("idle", idle),
    )
    make = functools.partial(
        PoolServer,
        shard=config.shard,
        layout=layout,
        alignment=alignment,
        scale_order=scale_order,
        kind=kind,
    )
    return _enter(name, config, options, True, make)

"""Joining a group."""

import ctypes
import os
import sys
from collections.abc import Sequence
from typing import Any, Literal

from . import _dtypes, _native
from ._arguments import choice, integer, milliseconds, placement_table, secret_text, text
from ._arrays import Array
from ._device import Device
from ._group import Group
from ._jobs import shared_job
from ._member import Member
from ._recycler import free_orphans

EXECUTORS = {
    "auto": _native.EXECUTOR_AUTO,
    "daemon": _native.EXECUTOR_DAEMON,
    "inline": _native.EXECUTOR_INLINE,
}
PRIORITIES = {
    "low": _native.PRIORITY_LOW,
    "normal": _native.PRIORITY_NORMAL,
    "high": _native.PRIORITY_HIGH,
}
_POLICIES = {"fail": _native.ON_FAILURE_FAIL, "mask": _native.ON_FAILURE_MASK}
_DEVICES = {"cpu": _native.DEVICE_CPU, "cuda": _native.DEVICE_CUDA}


def _config(
    shape: Sequence[int],
    dtype: Any,
    placement: Sequence[int] | Array | None,
    depth: int,
    folded_only: bool,
    exchange_bytes: int | None,
    memory_budget: int | None,
    node_folding: bool,
    in_place_bytes: int | None,
) -> _native.Config:
    """The fields that decide how much memory a group takes."""
    names = "ranks", "experts", "top_k", "hidden", "max_tokens"
    config = _native.Config(
        **{name: integer(name, value) for name, value in zip(names, shape, strict=True)},
        dtype=choice("dtype", _dtypes.parse(dtype), _dtypes.FLOATS),
        depth=integer("depth", depth, 1),
        folded_only=bool(folded_only),
        node_folding=bool(node_folding),
    )
    if exchange_bytes is not None:
        limits = _native.MIN_EXCHANGE_BYTES, _native.MAX_EXCHANGE_BYTES
        config.exchange_bytes = integer("exchange_bytes", exchange_bytes, *limits)
    if memory_budget is not None:
        config.memory_budget = integer("memory_budget", memory_budget, 1, sys.maxsize)
    if in_place_bytes is not None:
        config.in_place_bytes = integer("in_place_bytes", in_place_bytes, 1, sys.maxsize)
    if placement is not None:
        config.table = placement_table(placement, config.experts)  # Keeps it alive.
        config.placement = ctypes.addressof(config.table)
    return config


def join(
    name: str,
    *,
    rank: int,
    ranks: int,
    experts: int,
    top_k: int,
    hidden: int,
    max_tokens: int,
    job: str | None = None,
    dtype: Any = "bfloat16",
    device: Any = "cpu",
    socket: str | os.PathLike[str] | None = None,
    on_failure: Literal["fail", "mask"] = "fail",
    placement: Sequence[int] | Array | None = None,
    executor: Literal["auto", "daemon", "inline"] = "auto",
    depth: int = 2,
    folded_only: bool = False,
    exchange_bytes: int | None = None,
    sms: int | None = None,
    join_timeout: float | None = None,
    timeout: float | None = None,
    mask_after: float | None = None,
    label: str | None = None,
    priority: Literal["low", "normal", "high"] = "normal",
    secret: str | None = None,
    memory_budget: int | None = None,
    node_folding: bool = False,
    in_place_bytes: int | None = None,
    self_contained_graphs: bool = False,
) -> Group:
    """Joins the named group, and returns when all its ranks have.

    Ranks must agree on everything but `rank`, `socket`, `sms`, `label`, the timeouts,
    `self_contained_graphs` and the GPU's number.

    Args:
        name: The group's name within its job.
        rank: This rank's number, below `ranks`.
        ranks: The ranks in the group.
        experts: The experts on all ranks together.
        top_k: Choices per token.
        hidden: Elements per row.
        max_tokens: The most tokens that one rank dispatches at once, unless there is a budget.
        job: Ranks meet only within their job, so no other run of the program may give this text.
            Default: $EXPERTD_JOB; else the secret stands for it; else ranks that have set up
            torch.distributed agree on one. One rank alone, or a private daemon, needs none.
        dtype: bfloat16, float16 or float32, as text or a NumPy or torch dtype.
        device: "cpu", "cuda", "cuda:N" or a `torch.device`. A GPU takes torch tensors.
        socket: Default: $EXPERTD_SOCKET, or /run/expertd/expertd.sock.
        on_failure: With "fail", a lost rank ends every operation that it has not published.
            With "mask", those go on without it. See `Group.mask()`.
        placement: Each expert's rank. Default: contiguous runs, the longer ones first.
        executor: "auto" is "daemon" on the CPU, and "inline" on a GPU.
        depth: Operations in flight.
        folded_only: Forbids `combine(weights=...)`, for top_k times less memory.
        exchange_bytes: The most that `exchange()` moves to one peer, and the unit of a long
            `all_reduce()`. Default: 1 MiB, or 64 MiB / ranks if that is less.
        sms: SMs per kernel. Default: the group's ranks on this GPU share all but two.
        join_timeout: Seconds to wait for the other ranks. Default: 120.
        timeout: Fails the group if a rank or the daemon is waited for this many seconds.
            Default: never.
        mask_after: With "mask", masks a rank that is waited for this many seconds. Default: never.
        label: Names this process in diagnoses. Default: $EXPERTD_LABEL, or the host name.
        priority: Whose work the daemon does first when groups compete. None is starved.
        secret: Only ranks that give this text can join. Default: $EXPERTD_SECRET, or none.
        memory_budget: The most bytes for each rank, as `group_bytes()` counts them. Calls that
            need more stream in chunks. With one, `wait()` for each `Pending` in order, and leave
            its inputs unchanged until then.
        node_folding: A combine sums within each node first, so that a token crosses the network
            once per node. It implies `folded_only`, and the rules of a budget.
        in_place_bytes: The size of the area for `Group.in_place()`.
        self_contained_graphs: A batch that is dispatched in a CUDA graph serves only that graph.
            All graphs then share a few handles, where each would keep its own.
    """
    where = Device(device)
    shape = ranks, experts, top_k, hidden, max_tokens
    options = exchange_bytes, memory_budget, node_folding, in_place_bytes
    config = _config(shape, dtype, placement, depth, folded_only, *options)
    config.name = text("name", name)
    config.socket = None if socket is None else text("socket", socket)
    config.rank = integer("rank", rank)
    config.device = _native.DEVICE_CUDA if where.is_gpu else _native.DEVICE_CPU
    config.executor = choice("executor", executor, EXECUTORS)
    config.on_failure = choice("on_failure", on_failure, _POLICIES)
    config.gpu = where.ordinal
    config.sms = 0 if sms is None else integer("sms", sms, 1)
    config.join_timeout_ms = milliseconds("join_timeout", join_timeout)
    config.timeout_ms = milliseconds("timeout", timeout)
    config.mask_after_ms = milliseconds("mask_after", mask_after)
    config.label = None if label is None else text("label", label)
    config.priority = choice("priority", priority, PRIORITIES)
    config.self_contained_graphs = bool(self_contained_graphs)
    config.secret = secret_text(secret)
    if job is None:
        job = os.environ.get("EXPERTD_JOB") or None
    if job is None and not (os.environ.get("EXPERTD_SECRET") if secret is None else secret):
        job = shared_job(name, config.rank, config.ranks)
    config.job = None if job is None else text("job", job)
    if where.is_gpu:
        free_orphans()
    member = Member(config, where)
    try:
        return Group(member, config, _dtypes.parse(dtype))
    except BaseException:
        member.leave(wait=False)
        raise


def group_bytes(
    *,
    ranks: int,
    experts: int,
    top_k: int,
    hidden: int,
    max_tokens: int,
    dtype: Any = "bfloat16",
    device: Any = "cpu",
    placement: Sequence[int] | Array | None = None,
    depth: int = 2,
    folded_only: bool = False,
    exchange_bytes: int | None = None,
    memory_budget: int | None = None,
    node_ranks: int | None = None,
    node_folding: bool = False,
    in_place_bytes: int | None = None,
) -> int:
    """The bytes that `join()` would take for each rank, on a node with `node_ranks` of them.

    By default all are on one node. It needs no daemon and no GPU. On a GPU it is an upper bound.
    Under the daemon executor, the arrays of operations come on top.
    """
    shape = ranks, experts, top_k, hidden, max_tokens
    options = exchange_bytes, memory_budget, node_folding, in_place_bytes
    config = _config(shape, dtype, placement, depth, folded_only, *options)
    config.device = choice("device", str(device).partition(":")[0], _DEVICES)
    result = ctypes.c_size_t()
    here = 0 if node_ranks is None else integer("node_ranks", node_ranks, 1)
    _native.check(_native.lib.xpd_group_bytes(config, here, result))
    return result.value

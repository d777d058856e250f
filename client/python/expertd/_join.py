"""Joining a group."""

import ctypes
import os
from collections.abc import Sequence
from typing import Any, Literal

from . import _dtypes, _native
from ._arguments import choice, integer, integers, milliseconds, text
from ._arrays import Array
from ._device import Device
from ._errors import InvalidError
from ._group import Group
from ._member import Member
from ._pool import free_orphans

_EXECUTORS = {
    "auto": _native.EXECUTOR_AUTO,
    "daemon": _native.EXECUTOR_DAEMON,
    "inline": _native.EXECUTOR_INLINE,
}
_PRIORITIES = {
    "low": _native.PRIORITY_LOW,
    "normal": _native.PRIORITY_NORMAL,
    "high": _native.PRIORITY_HIGH,
}
_POLICIES = {"fail": _native.ON_FAILURE_FAIL}


def join(
    name: str,
    *,
    rank: int,
    ranks: int,
    experts: int,
    top_k: int,
    hidden: int,
    max_tokens: int,
    dtype: Any = "bfloat16",
    device: Any = "cpu",
    socket: str | os.PathLike[str] | None = None,
    on_failure: Literal["fail"] = "fail",
    placement: Sequence[int] | Array | None = None,
    executor: Literal["auto", "daemon", "inline"] = "auto",
    depth: int = 2,
    folded_only: bool = False,
    exchange_bytes: int | None = None,
    sms: int | None = None,
    join_timeout: float | None = None,
    timeout: float | None = None,
    label: str | None = None,
    priority: Literal["low", "normal", "high"] = "normal",
    secret: str | None = None,
) -> Group:
    """Joins the named group, and returns when all its ranks have.

    Ranks must agree on everything but `rank`, `socket`, `sms`, `label`, the timeouts and the
    GPU's number.

    Args:
        name: The group's name on the daemon.
        rank: This rank's number, below `ranks`.
        ranks: The ranks in the group.
        experts: The experts on all ranks together.
        top_k: Choices per token.
        hidden: Elements per row.
        max_tokens: The most tokens that one rank dispatches at once.
        dtype: bfloat16, float16 or float32, as text or a NumPy or torch dtype.
        device: "cpu", "cuda", "cuda:N" or a `torch.device`. A GPU takes torch tensors.
        socket: Default: $EXPERTD_SOCKET, or /run/expertd/expertd.sock.
        on_failure: With "fail", a lost rank ends every operation that it has not published.
        placement: Each expert's rank. Default: contiguous runs, the longer ones first.
        executor: "auto" is "daemon" on the CPU or under MPS, and otherwise "inline".
        depth: Operations in flight.
        folded_only: Forbids `combine(weights=...)`, for top_k times less memory.
        exchange_bytes: The most that `exchange()` moves to one peer, and the unit of a long
            `all_reduce()`. Default: 1 MiB, or 64 MiB / ranks if that is less.
        sms: SMs per kernel. Default: an equal share among the group's ranks on this GPU.
        join_timeout: Seconds to wait for the other ranks. Default: 120.
        timeout: Fails the group if a rank is waited for this many seconds. Default: never.
        label: Names this process in diagnoses. Default: $EXPERTD_LABEL, or the host name.
        priority: Whose work the daemon does first when groups compete. None is starved.
        secret: Only ranks that give this text can join. Default: $EXPERTD_SECRET, or none.
    """
    dtype_name = _dtypes.parse(dtype)
    where = Device(device)
    config = _native.Config(
        name=text("name", name),
        socket=None if socket is None else text("socket", socket),
        rank=integer("rank", rank),
        ranks=integer("ranks", ranks),
        experts=integer("experts", experts),
        top_k=integer("top_k", top_k),
        hidden=integer("hidden", hidden),
        max_tokens=integer("max_tokens", max_tokens),
        dtype=choice("dtype", dtype_name, _dtypes.FLOATS),
        device=_native.DEVICE_CUDA if where.is_gpu else _native.DEVICE_CPU,
        executor=choice("executor", executor, _EXECUTORS),
        on_failure=choice("on_failure", on_failure, _POLICIES),
        depth=integer("depth", depth, 1),
        folded_only=bool(folded_only),
        gpu=where.ordinal,
        sms=0 if sms is None else integer("sms", sms, 1),
        join_timeout_ms=milliseconds("join_timeout", join_timeout),
        timeout_ms=milliseconds("timeout", timeout),
        label=None if label is None else text("label", label),
        priority=choice("priority", priority, _PRIORITIES),
    )
    if secret is not None:
        if not isinstance(secret, str) or "\0" in secret:  # The error must not repeat it.
            raise InvalidError("secret must be text without a NUL")
        config.secret = text("secret", secret)
    if exchange_bytes is not None:
        limits = _native.MIN_EXCHANGE_BYTES, _native.MAX_EXCHANGE_BYTES
        config.exchange_bytes = integer("exchange_bytes", exchange_bytes, *limits)
    if placement is not None:
        owners = integers("placement", placement)
        if len(owners) != config.experts:
            raise InvalidError(f"placement has {len(owners)} entries, but experts is {experts}")
        table = (ctypes.c_int32 * len(owners))(*owners)
        config.placement = ctypes.addressof(table)
    if where.is_gpu:
        free_orphans()
    member = Member(config, where)
    try:
        return Group(member, config, dtype_name)
    except BaseException:
        member.leave(wait=False)
        raise

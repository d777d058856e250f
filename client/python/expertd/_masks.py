"""The calls of the mask policy, and the arrays that say what a result lacks."""

import ctypes
from collections.abc import Callable, Iterable, Sequence

from . import _arguments, _arrays, _native
from ._arrays import Array
from ._context import Context
from ._errors import InvalidError
from ._native import lib


def lacking_address(context: Context, lacking: Array | None) -> int | None:
    if lacking is None:
        return None
    if not context.masks:
        raise InvalidError('lacking needs a group with on_failure="mask"')
    _arrays.require("lacking", lacking, context.member.device, ("int32",), (context.ranks,))
    _arrays.require_writable("lacking", lacking)
    return _arrays.address(lacking)


def ranks_flagged(context: Context, query: Callable[..., int]) -> tuple[int, ...]:
    flags = (ctypes.c_int32 * context.ranks)()
    context.member.call(query, flags)
    return tuple(rank for rank, flag in enumerate(flags) if flag)


def readmit(
    context: Context,
    experts: int,
    placement: Sequence[int] | Array | None,
    absent: Iterable[int],
    timeout: float | None,
) -> None:
    flags = (ctypes.c_int32 * context.ranks)()
    listed = list(absent) if isinstance(absent, Iterable) else absent
    for rank in _arguments.integers("absent", listed):
        flags[_arguments.integer("a rank in absent", rank, 0, context.ranks - 1)] = 1
    call = _native.Readmit(
        absent=ctypes.addressof(flags), timeout_ms=_arguments.milliseconds("timeout", timeout)
    )
    if placement is not None:
        table = _arguments.placement_table(placement, experts)
        call.placement = ctypes.addressof(table)
    context.member.call(lib.xpd_readmit, call)

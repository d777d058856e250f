"""All-reduce and exchange: their arguments and their calls."""

import ctypes
import itertools
from collections.abc import Iterable

import numpy as np

from . import _arguments, _arrays, _dtypes, _native
from ._arrays import Array, Spec, address
from ._context import Context
from ._errors import InvalidError
from ._kinds import dense_strides
from ._masks import lacking_address
from ._native import lib

Transfers = Iterable[tuple[int, Array]]

_OPS = {"sum": _native.REDUCE_SUM, "max": _native.REDUCE_MAX}


def all_reduce(
    context: Context, v: Array, op: str, out: Array | None, lacking: Array | None, tag: int
) -> Array:
    member = context.member
    code = _arguments.choice("op", op, _OPS)
    _arrays.require_on("v", v, member.device)
    result = Spec(tuple(v.shape), _dtypes.name_of(v.dtype))
    v = _arrays.take("v", v, member.device, _dtypes.FLOATS, result.shape)
    if out is None:
        out = context.kinds[type(v)].allocator()(result.shape, dense_strides(result.shape), v.dtype)
    else:
        _arrays.require("out", out, member.device, (result.dtype,), result.shape)
        _arrays.require_writable("out", out)
    call = _native.AllReduce(
        out=address(out),
        count=v.nbytes // _dtypes.ITEM_BYTES[result.dtype],
        dtype=_dtypes.FLOATS[result.dtype],
        op=code,
        lacking=lacking_address(context, lacking),
        tag=_arguments.integer("tag", tag),
        **{"in": address(v)},
    )
    member.call(lib.xpd_all_reduce, call, member.stream())
    return out


def _take(context: Context, name: str, transfers: Transfers) -> list[tuple[int, Array]]:
    """Checks a list of sends or receives. A send that is not contiguous is replaced by a copy."""
    if not isinstance(transfers, Iterable):
        raise InvalidError(f"{name} is {transfers!r}, but must be a list of (peer, array) pairs")
    taken = []
    for index, pair in enumerate(transfers):
        item = f"{name}[{index}]"
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InvalidError(f"{item} must be a pair of a peer and an array")
        peer = _arguments.integer(f"the peer of {item}", pair[0], 0, context.ranks - 1)
        array = pair[1]
        _arrays.require_on(item, array, context.member.device)
        if isinstance(array, np.ndarray) and array.dtype.hasobject:
            raise InvalidError(f"{item} holds Python objects, which cannot leave their process")
        if name == "receives":
            _arrays.require_writable(item, array)
        taken.append((peer, _arrays.contiguous(array)))
    return taken


def _table(transfers: list[tuple[int, Array]]) -> "ctypes.Array[_native.Transfer]":
    listed = (_native.Transfer(address(array), array.nbytes, peer) for peer, array in transfers)
    return (_native.Transfer * len(transfers))(*listed)


def _refuse_overlap(receives: "ctypes.Array[_native.Transfer]") -> None:
    spans = sorted((r.data, r.data + r.bytes, i) for i, r in enumerate(receives) if r.bytes)
    for (_, end, first), (start, _, second) in itertools.pairwise(spans):
        if start < end:
            raise InvalidError(f"receives[{first}] overlaps receives[{second}]")


def exchange(
    context: Context, sends: Transfers, receives: Transfers, lacking: Array | None, tag: int
) -> None:
    # These lists keep the arrays, and any copies of them, alive until the call is made.
    sent, received = _take(context, "sends", sends), _take(context, "receives", receives)
    send_table, receive_table = _table(sent), _table(received)
    _refuse_overlap(receive_table)
    call = _native.Exchange(
        sends=send_table,
        receives=receive_table,
        send_count=len(sent),
        receive_count=len(received),
        lacking=lacking_address(context, lacking),
        tag=_arguments.integer("tag", tag),
    )
    context.member.call(lib.xpd_exchange, call, context.member.stream())

"""The shape of a call: its group's, unless the call states another."""

import ctypes
import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from . import _arguments, _dtypes, _native
from ._arrays import Array
from ._errors import InvalidError
from ._kinds import Kind, Shape, Wanted, dense_strides


@dataclass(frozen=True, eq=False)  # To hash its identity is quickest.
class Extents:
    """What a call's arrays depend on. A readmit makes new ones."""

    rank: int
    ranks: int
    experts: int
    local_experts: int
    top_k: int
    hidden: int
    dtype: str
    masks: bool
    opaque: str | None = None  # The dtype of a dispatch's rows, if they travel as mere bytes.

    def for_library(self, dispatches: bool, max_tokens: int = 0, sms: int = 0) -> _native.CallShape:
        width = _dtypes.ITEM_BYTES[self.opaque] if dispatches and self.opaque else 1
        return _native.CallShape(
            experts=self.experts,
            top_k=self.top_k,
            hidden=_arguments.integer("the bytes of a row", self.hidden * width),
            max_tokens=max_tokens,
            dtype=_dtypes.FLOATS[self.dtype],
            sms=sms,
        )


@functools.lru_cache(256)
def _changed(extents: Extents, group: Extents, changes: tuple[tuple[str, Any], ...]) -> Extents:
    fields = dict(changes)
    if fields.get("experts", extents.experts) != extents.experts:
        run, longer = divmod(fields["experts"], group.ranks)
        own = fields["experts"] == group.experts
        fields["local_experts"] = group.local_experts if own else run + (group.rank < longer)
    if fields.get("dtype") in _dtypes.FLOATS:
        fields["opaque"] = None
    elif "dtype" in fields:
        fields["opaque"] = fields.pop("dtype")
    return replace(extents, **fields)


def read_shape(
    shape: Mapping[str, Any], default: Extents, group: Extents, names: tuple[str, ...]
) -> tuple[Extents, int, int]:
    """Also gives its max_tokens and sms, or 0."""
    if not isinstance(shape, Mapping):
        raise _arguments.wrong_type("shape", shape, f"a dict with some of {', '.join(names)}")
    fields: dict[str, Any] = {}
    for name, value in shape.items():
        if name not in names:
            raise InvalidError(f"shape has {name!r}, but this call takes only {', '.join(names)}")
        if name == "dtype":
            fields[name] = _dtypes.parse(value)
            dtypes = _dtypes.ITEM_BYTES if "top_k" in names else _dtypes.FLOATS
            _arguments.choice("dtype", fields[name], dtypes)
        else:
            most = group.experts if name == "experts" else _arguments.INT32_MAX
            fields[name] = _arguments.integer(name, value, 1, most)
    max_tokens, sms = fields.pop("max_tokens", 0), fields.pop("sms", 0)
    return _changed(default, group, tuple(fields.items())), max_tokens, sms


class SideData:
    """An array with an entry of any shape for each token or row, and the making of its like."""

    def __init__(self, kind: Kind, array: Array, dtypes: Any, rows: Shape) -> None:
        self._entry = tuple(getattr(array, "shape", ())[len(rows) :])
        wanted: Wanted = (*rows, *self._entry)
        self.array, self.address, _, dtype = kind.take("extra", array, dtypes, wanted)
        self.bytes = _dtypes.ITEM_BYTES[dtype]
        for extent in self._entry:
            self.bytes *= extent
        _arguments.integer("the bytes of extra for one row", self.bytes, 0, _native.MAX_EXTRA_BYTES)
        self._kind, self._dtype = kind, kind.dtype(dtype)

    def output(self, rows: Shape) -> tuple[Array, int]:
        shape = (*rows, *self._entry)
        array = self._kind.allocator()(shape, dense_strides(shape), self._dtype)
        return array, self._kind.address(array)


def address_of(shape: _native.CallShape | None) -> int:
    return 0 if shape is None else ctypes.addressof(shape)

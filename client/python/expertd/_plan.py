"""What a dispatch's options mean for its outputs, worked out once for each set of options.

Nothing in a plan depends on the tokens or the capacity, which vary from call to call.
"""

import functools

from . import _arguments, _dtypes, _native
from ._arrays import Array, round_up
from ._errors import InvalidError
from ._formats import FORMATS, SCALE_ORDERS, TILE_ROWS
from ._kinds import Kind, Shape
from ._packed import packer
from ._shapes import Extents

_LAYOUTS = {
    "by_expert": _native.LAYOUT_BY_EXPERT,
    "by_expert_padded": _native.LAYOUT_BY_EXPERT_PADDED,
    "by_token": _native.LAYOUT_BY_TOKEN,
}
ID_TYPES = {"int32": _native.INT32, "int64": _native.INT64}
_STEP = 64  # Each array in the block of small outputs starts at a multiple of this many words.
MAX_PLANS = 256

_OUT_BYTES, _pack_out = packer(_native.DispatchOut)


class Plan:
    """Rows and scales are arrays of their own. The other outputs share one block of 4-byte words.

    In it, those of a fixed size come first. Then come sources, weights and ids, by the row.
    """

    def __init__(
        self,
        kind: Kind,
        extents: Extents,
        layout: str,
        alignment: int,
        quantise: str | None,
        scale_order: str,
        id_dtype: str,
        given_scales: tuple[int, str] | None,
    ) -> None:
        self.kind, self.layout, self.alignment = kind, layout, alignment
        self.extents = extents
        self._options = quantise, scale_order, id_dtype, given_scales
        self._layout = _arguments.choice("layout", layout, _LAYOUTS)
        if alignment > 1 and layout != "by_expert":
            raise InvalidError(f"alignment is only for the by_expert layout, not {layout}")
        self._alignment = alignment if layout == "by_expert" else 0
        self._padded, self._by_token = layout == "by_expert_padded", layout == "by_token"
        self._parts = extents.local_experts if self._padded else 1
        self.max_capacity = _arguments.INT32_MAX // (self._parts or 1)
        self.id_type = ID_TYPES[id_dtype]
        self._int32, self._float32 = kind.dtype("int32"), kind.dtype("float32")
        self._id_dtype = kind.dtype(id_dtype)
        self._plan_rows(quantise, scale_order, given_scales)
        self._plan_block()

    def _plan_rows(
        self, quantise: str | None, scale_order: str, scales: tuple[int, str] | None
    ) -> None:
        self._hidden = hidden = self.extents.hidden
        opaque = self.extents.opaque
        plain = scales is None and opaque is None
        self.format = _native.FORMAT_PLAIN if plain else _native.FORMAT_PREQUANTISED
        self.width, self.row_type = hidden, opaque or (self.extents.dtype if plain else _dtypes.FP8)
        if quantise is not None and opaque:
            raise InvalidError(f"quantise takes rows of a float dtype, not {opaque}")
        if quantise is not None:
            format = _arguments.choice("quantise", quantise, FORMATS)
            self.format, scales = format.number, format.scales(hidden)
            self.width, self.row_type = format.row(hidden)
        self._row_dtype = self.kind.dtype(self.row_type)
        self._scale_order = _arguments.choice("scale_order", scale_order, SCALE_ORDERS)
        self._scale_dtype = None
        if scales is not None:
            self._plan_scales(_arguments.integer("the width of scales", scales[0]), scales[1])
        elif self._scale_order != _native.SCALES_ROW_MAJOR:
            raise InvalidError("scale_order needs rows with scales, from quantise or scales")

    def _plan_scales(self, used: int, dtype: str) -> None:
        """Scales that are bytes move four to a word, so in columns they are seen as words."""
        width = round_up(used, 4 // _dtypes.ITEM_BYTES[dtype])
        self._column_major = self._scale_order == _native.SCALES_COLUMN_MAJOR
        if self._column_major and _dtypes.ITEM_BYTES[dtype] == 1:
            width, dtype = width // 4, "int32"
        self._scale_width, self._scale_dtype = width, self.kind.dtype(dtype)
        self._tile = TILE_ROWS if self._scale_order == _native.SCALES_SWIZZLED else 1
        self._used = used if used < width and self._scale_order == _native.SCALES_ROW_MAJOR else 0

    def _plan_block(self) -> None:
        extents = self.extents
        ranks, local_experts, top_k = extents.ranks, extents.local_experts, extents.top_k
        lengths = {"counts": local_experts, "source_counts": ranks}
        if not self._by_token:
            lengths["offsets"] = local_experts
        if extents.masks:
            lengths["lacking"] = ranks
        self._fixed: dict[str, tuple[int, Shape]] = {}  # Each one's first byte and its shape.
        self._head = 0
        for name, length in lengths.items():
            self._fixed[name] = 4 * self._head, (length,)
            self._head += round_up(length, _STEP)
        starts = {name: start for name, (start, _) in self._fixed.items()}
        self._starts = starts["source_counts"], starts.get("offsets"), starts.get("lacking")
        self._weight_words = top_k if self._by_token else 1
        id_words = top_k * self._id_dtype.itemsize // 4 if self._by_token else 0
        self._row_words = 1 + self._weight_words + id_words

    def by_token(self) -> "Plan":
        """The same rows in that layout."""
        return find_plan(self.kind, self.extents, "by_token", 1, *self._options)

    def rows(self, capacity: int) -> Shape:
        """The leading extents of each output that has an entry for every row."""
        return (self._parts, capacity) if self._padded else (capacity,)

    def allocate(
        self, capacity: int, extra_at: int = 0, in_place: Array = None
    ) -> tuple[Shape, Array, Array, Array, bytes]:
        """The shape of a combine's rows, then rows, scales and block, and a struct of those."""
        kind, hidden, parts, head = self.kind, self._hidden, self._parts, self._head
        count = parts * capacity
        room = (count + _STEP - 1) & -_STEP
        words = head + room * self._row_words
        new, address = kind.allocator(), kind.address
        width = self.width
        if self._padded:
            shape: Shape = (parts, capacity, hidden)
            rows = new((parts, capacity, width), (capacity * width, width, 1), self._row_dtype)
        else:
            shape = (capacity, hidden)
            rows = in_place
            if in_place is None:
                rows = new((capacity, width), (width, 1), self._row_dtype)
        scales, scales_at = None, 0
        if self._scale_dtype is not None:
            width, length = self._scale_width, capacity + -capacity % self._tile
            strides: Shape = (1, length) if self._column_major else (width, 1)
            if self._padded:
                scales = new((parts, length, width), (length * width, *strides), self._scale_dtype)
            else:
                scales = new((length, width), strides, self._scale_dtype)
            scales_at = address(scales)
            if self._used:
                scales = scales[..., : self._used]
        block = new((words,), (1,), self._int32)
        counts = address(block)
        source_counts, offsets, lacking = self._starts
        sources = counts + 4 * head
        weights = sources + 4 * room
        out = _pack_out(
            _OUT_BYTES,
            self._layout,
            capacity,
            self._alignment,
            self._scale_order,
            address(rows),
            scales_at,
            counts,
            0 if offsets is None else counts + offsets,
            counts + source_counts,
            sources,
            weights,
            weights + 4 * room * self._weight_words if self._by_token else 0,
            self.id_type,
            0,
            0 if lacking is None else counts + lacking,
            extra_at,
            0,
            in_place is not None,
            0,
        )
        return shape, rows, scales, block, out

    def view(self, name: str, block: Array, capacity: int) -> Array:
        """One of the outputs in a block from allocate(), or None if the plan has no such."""
        within = self.kind.within
        if fixed := self._fixed.get(name):
            return within(block, fixed[0], fixed[1], (1,), self._int32)
        start, room = 4 * self._head, 4 * round_up(self._parts * capacity, _STEP)
        if name == "sources":
            dtype = self._int32
        elif name == "weights":
            start, dtype = start + room, self._float32
        elif name == "ids" and self._by_token:
            start, dtype = start + room * (1 + self._weight_words), self._id_dtype
        else:
            return None
        if self._padded:
            return within(block, start, (self._parts, capacity), (capacity, 1), dtype)
        if self._by_token and name != "sources":
            top_k = self._weight_words
            return within(block, start, (capacity, top_k), (top_k, 1), dtype)
        return within(block, start, (capacity,), (1,), dtype)


# It is typed, so that what merely equals a valid option is still checked. Errors are not kept.
find_plan = functools.lru_cache(MAX_PLANS, typed=True)(Plan)

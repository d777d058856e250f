"""The formats that a dispatch quantises to, and the orders of their scales."""

import math
from typing import Literal, NamedTuple

from . import _dtypes, _native
from ._arguments import wrong_type
from ._arrays import Array
from ._errors import InvalidError
from ._kinds import Kind, Shape

Quantise = Literal["fp8", "fp8_pow2", "fp8_ue8m0", "fp8_per_token", "nvfp4", "mxfp8", "mxfp4"]
ScaleOrder = Literal["row_major", "column_major", "swizzled"]

TILE_ROWS = 128  # Of swizzled scales.
_FLOAT32 = ("float32",)
_NORMAL = 2.0**-126, 3.4e38  # The range of a float32.


class Format(NamedTuple):
    number: int
    channels: int  # Under each element of the scales.
    scale_dtype: str
    per_byte: int = 1  # Channels of a row.

    def row(self, hidden: int) -> tuple[int, str]:
        """Its width and dtype."""
        return -(-hidden // self.per_byte), _dtypes.FP8 if self.per_byte == 1 else "uint8"

    def scales(self, hidden: int) -> tuple[int, str]:
        return -(-hidden // self.channels), self.scale_dtype


FORMATS = {
    "fp8": Format(_native.FORMAT_FP8, 128, "float32"),
    "fp8_pow2": Format(_native.FORMAT_FP8_POW2, 128, "float32"),
    "fp8_ue8m0": Format(_native.FORMAT_FP8_UE8M0, 512, "int32"),
    "fp8_per_token": Format(_native.FORMAT_FP8_PER_TOKEN, 1 << 31, "float32"),
    "nvfp4": Format(_native.FORMAT_NVFP4, 16, _dtypes.FP8, 2),
    "mxfp8": Format(_native.FORMAT_MXFP8, 32, "uint8"),
    "mxfp4": Format(_native.FORMAT_MXFP4, 32, "uint8", 2),
}
COMBINE_FORMATS = {"fp8": _native.FORMAT_FP8}
SCALE_ORDERS = {
    "row_major": _native.SCALES_ROW_MAJOR,
    "column_major": _native.SCALES_COLUMN_MAJOR,
    "swizzled": _native.SCALES_SWIZZLED,
}


def as_tiles(experts: int, rows: int, width: int) -> tuple[Shape, Shape]:
    """The shape and strides that FlashInfer's masked GEMMs give to swizzled bytes of scales."""
    tiles, words, tile = -(-rows // TILE_ROWS), -(-width // 4), 4 * TILE_ROWS
    return (32, 4, tiles, 4, words, experts), (16, 4, words * tile, 1, tile, tiles * words * tile)


def take_global_scale(kind: Kind, quantise: object, scale: Array) -> tuple[Array, int]:
    """An array of it on the device, and its address."""
    if scale is None or quantise != "nvfp4":
        raise InvalidError('quantise="nvfp4" and global_scale go together')
    if getattr(scale, "shape", ()) == () and not hasattr(scale, "data_ptr"):
        if isinstance(scale, bool | str) or not hasattr(scale, "__float__"):
            raise wrong_type("global_scale", scale, "a number or an array of one float32")
        if not _NORMAL[0] <= float(scale) <= _NORMAL[1]:
            raise InvalidError(f"global_scale is {scale}, but must be above 0 and fit a float32")
        array = kind.allocator()((1,), (1,), kind.dtype("float32"))
        array[...] = float(scale)
        return array, kind.address(array)
    shape = tuple(scale.shape) if math.prod(scale.shape) == 1 else (1,)
    return kind.take("global_scale", scale, _FLOAT32, shape)[:2]

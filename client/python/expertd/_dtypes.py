"""Element types, named by the text that NumPy and torch share."""

import functools
import sys
from typing import Any

import numpy as np

from . import _native
from ._errors import InvalidError, UnsupportedError

FLOATS = {"bfloat16": _native.BF16, "float16": _native.FP16, "float32": _native.FP32}
FP8 = "float8_e4m3fn"
ITEM_BYTES = {
    FP8: 1,
    "float8_e5m2": 1,
    "float4_e2m1fn_x2": 1,
    "bool": 1,
    "int8": 1,
    "uint8": 1,
    "int16": 2,
    "bfloat16": 2,
    "float16": 2,
    "float32": 4,
    "int32": 4,
    "uint32": 4,
    "int64": 8,
    "float64": 8,
}


@functools.cache
def name_of(dtype: Any) -> str:
    """The name of an array's dtype. One in the other byte order has a name such as ">f4"."""
    return str(dtype).removeprefix("torch.")


def parse(dtype: Any) -> str:
    """The name of a dtype argument: text, or a NumPy or torch type."""
    if isinstance(dtype, str):
        return dtype
    torch = sys.modules.get("torch")
    if torch and isinstance(dtype, torch.dtype):
        return name_of(dtype)
    try:
        return name_of(np.dtype(dtype))
    except (TypeError, ValueError):
        raise InvalidError(f"dtype is {dtype!r}, but must be a name or a dtype") from None


@functools.cache
def for_numpy(name: str) -> np.dtype[Any]:
    if name == "float4_e2m1fn_x2":
        raise UnsupportedError(f"NumPy has no {name}: use uint8, or torch tensors")
    if name not in ("bfloat16", "float8_e5m2", FP8):
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise UnsupportedError(
            f"NumPy has no {name}: run `pip install ml_dtypes`, or use torch tensors"
        ) from None
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype

"""Allocates a low-latency dispatch's outputs, which is a third of an eager call's host time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._device import Device
from .._formats import FORMATS, as_tiles
from .._kinds import Tensors

Maker = Callable[[], Tensor]


class Outputs:
    """With `direct`, it allocates as compiled code does: sooner, but only on the current GPU.

    Attributes:
        by_format: The makers of rows and of their scales, if there are any, and the order of those.
    """

    def __init__(
        self, device: Device, shape: tuple[int, int, int], row_dtype: Any, direct: bool
    ) -> None:
        def maker(dtype: Any, shape: tuple[int, ...], *strides: int) -> Maker:
            return partial(new, shape, strides, dtype)

        (local, rows, hidden), tensors = shape, Tensors(device)
        new = tensors.direct if direct or not device.is_gpu else tensors.anywhere
        plain, fp8 = (
            maker(dtype, (local, rows, hidden), rows * hidden, hidden, 1)
            for dtype in (row_dtype, torch.float8_e4m3fn)
        )
        self.by_format: dict[int, tuple[Maker, Maker | None, int]] = {
            _native.FORMAT_PLAIN: (plain, None, _native.SCALES_ROW_MAJOR)
        }
        for format in map(FORMATS.__getitem__, ("fp8", "fp8_pow2", "fp8_ue8m0")):
            words, dtype = format.scales(hidden)
            scales = maker(getattr(torch, dtype), (local, rows, words), rows * words, 1, rows)
            self.by_format[format.number] = fp8, scales, _native.SCALES_COLUMN_MAJOR
        # FlashInfer's masked GEMM, which both engines give NVFP4 to, has the experts last.
        format = FORMATS["nvfp4"]
        width = format.row(hidden)[0]
        tiles, strides = as_tiles(local, rows, format.scales(hidden)[0])
        self.by_format[format.number] = (
            maker(torch.uint8, (rows, width, local), width, 1, rows * width),
            maker(torch.float8_e4m3fn, tiles, *strides),
            _native.SCALES_SWIZZLED,
        )
        self.counts = maker(torch.int32, (local,), 1)
        self.sources = maker(torch.int32, (local, rows), rows, 1)

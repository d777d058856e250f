"""Allocates a low-latency dispatch's outputs, which is a third of an eager call's host time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._device import Device
from .._kinds import Tensors
from .._plan import FORMATS

Maker = Callable[[], Tensor]


class Outputs:
    """With `direct`, it allocates as compiled code does: sooner, but only on the current GPU.

    Attributes:
        by_format: The makers of rows and of their scales, if there are any.
    """

    def __init__(
        self, device: Device, shape: tuple[int, int, int], row_dtype: Any, direct: bool
    ) -> None:
        def maker(dtype: Any, shape: tuple[int, ...], *strides: int) -> Maker:
            return partial(new, shape, strides, dtype)

        def scales(dtype: Any, channels: int) -> Maker:
            words = -(-hidden // channels)
            return maker(dtype, (local, rows, words), rows * words, 1, rows)

        (local, rows, hidden), tensors = shape, Tensors(device)
        new = tensors.direct if direct or not device.is_gpu else tensors.anywhere
        plain, fp8 = (
            maker(dtype, (local, rows, hidden), rows * hidden, hidden, 1)
            for dtype in (row_dtype, torch.float8_e4m3fn)
        )
        self.by_format: dict[int, tuple[Maker, Maker | None]] = {
            _native.FORMAT_PLAIN: (plain, None),
            **{
                id: (fp8, scales(getattr(torch, dtype), each))
                for id, each, dtype in FORMATS.values()
            },
        }
        self.counts = maker(torch.int32, (local,), 1)
        self.sources = maker(torch.int32, (local, rows), rows, 1)

"""The device of a group, and its streams. Only a GPU needs torch."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from ._errors import InvalidError, UnsupportedError


def import_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise UnsupportedError("torch is needed for tensors and GPUs, but is missing") from None
    return torch


class Device:
    """The CPU or one GPU.

    Attributes:
        stream: Gives this thread's current stream, or None on the CPU.
        current: Gives this thread's current GPU, which need not be this one. 0 on the CPU.
    """

    def __init__(self, device: object) -> None:
        match = re.fullmatch(r"cpu(?::0)?|(cuda)(?::([0-9]+))?", str(device))
        if not match:
            raise InvalidError(f"device is {device!r}, but must be cpu, cuda or cuda:N")
        self.is_gpu = bool(match[1])
        self.ordinal = 0
        self.name = "cpu"
        self.stream: Callable[[], int | None] = lambda: None
        self.current: Callable[[], int] = int
        if not self.is_gpu:
            return
        torch = import_torch()
        self._cuda = torch.cuda
        if not self._cuda.is_available():
            raise UnsupportedError(f"device is {device}, but torch finds no CUDA GPU")
        self.ordinal = int(match[2]) if match[2] else self._cuda.current_device()
        if self.ordinal >= (count := self._cuda.device_count()):
            raise InvalidError(f"device is {device}, but torch finds only {count} GPUs")
        self.name = f"cuda:{self.ordinal}"
        # The public forms of these take microseconds, to start CUDA and to build objects.
        self._cuda.init()
        self.stream = partial(torch._C._cuda_getCurrentRawStream, self.ordinal)
        self.current = torch._C._cuda_getDevice
        self._capturing: Callable[[], bool] = torch._C._cuda_isCurrentStreamCapturing

    def capturing(self) -> bool:
        if not self.is_gpu:
            return False
        if self.current() == self.ordinal:
            return self._capturing()
        with self._cuda.device(self.ordinal):
            return self._capturing()

    def keep_for_stream(self, tensor: Any) -> None:
        """Stops torch from reusing a tensor's memory before the current stream is done with it."""
        tensor.record_stream(self._cuda.current_stream(self.ordinal))

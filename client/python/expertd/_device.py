"""The device of a group, and its streams. Only a GPU needs torch."""

import re
from typing import Any

from ._errors import InvalidError, UnsupportedError


def import_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise UnsupportedError("torch is needed for tensors and GPUs, but is missing") from None
    return torch


class Device:
    def __init__(self, device: object) -> None:
        match = re.fullmatch(r"cpu(?::0)?|(cuda)(?::([0-9]+))?", str(device))
        if not match:
            raise InvalidError(f"device is {device!r}, but must be cpu, cuda or cuda:N")
        self.is_gpu = bool(match[1])
        self.ordinal = 0
        self.name = "cpu"
        if not self.is_gpu:
            return
        self._cuda = import_torch().cuda
        if not self._cuda.is_available():
            raise UnsupportedError(f"device is {device}, but torch finds no CUDA GPU")
        self.ordinal = int(match[2]) if match[2] else self._cuda.current_device()
        if self.ordinal >= (count := self._cuda.device_count()):
            raise InvalidError(f"device is {device}, but torch finds only {count} GPUs")
        self.name = f"cuda:{self.ordinal}"

    def stream(self) -> int | None:
        """This thread's current stream, or None on the CPU."""
        return int(self._cuda.current_stream(self.ordinal).cuda_stream) if self.is_gpu else None

    def capturing(self) -> bool:
        if not self.is_gpu:
            return False
        with self._cuda.device(self.ordinal):
            return bool(self._cuda.is_current_stream_capturing())

    def keep_for_stream(self, tensor: Any) -> None:
        """Stops torch from reusing a tensor's memory before the current stream is done with it."""
        tensor.record_stream(self._cuda.current_stream(self.ordinal))

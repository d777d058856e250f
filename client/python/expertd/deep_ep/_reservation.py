"""Holds a buffer's bytes from its construction until a shape is known and a group takes them."""

import warnings

import torch
from torch import Tensor

from .._arrays import Spec
from .._group import Group
from .._pool import Pool, free_orphans


class Reservation:
    """Daemon-owned memory, so that it counts against the same GPU and quota as a window will.

    Attributes:
        name: The arguments that gave the bytes, for messages.
        budget: All the bytes.
        spare: A tensor of those that no group has taken.
    """

    def __init__(self, owner: Group, name: str, budget: int) -> None:
        self.name, self.budget = name, budget
        self._owner = owner
        self._pool = Pool(owner._member, exact=True)
        self._hold(budget)

    def _hold(self, size: int) -> None:
        with torch.inference_mode(False):  # Or it could be written only in that mode.
            self.spare: Tensor = self._pool.empty(Spec((size,), "uint8"), True)

    def resize(self, size: int) -> None:
        self.close()
        self._hold(size)
        self._owner.last_timing()  # A free has no reply, but the daemon answers in order.

    def release(self, size: int) -> None:
        """Makes room for a group."""
        left = len(self.spare) - size
        if left < 0:
            warnings.warn(
                f"{self.name} is used up, so a group for this shape takes "
                f"{-left} bytes more than the buffer reserved",
                RuntimeWarning,
                stacklevel=2,
            )
        self.resize(max(left, 0))

    def close(self) -> None:
        """A view that the caller still holds keeps its memory."""
        self.spare = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._pool.close()
        free_orphans()

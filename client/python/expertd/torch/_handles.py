"""Handles as tensors, which is all that a compiled graph can pass on or save for its backward.

The tensor holds a number, in host memory so that reading it waits for no GPU. Its memory owns the
handle, so torch decides how long that lives, as for any other result.
"""

import copy
import itertools
import weakref
from dataclasses import dataclass

import numpy as np
import torch

from .._batch import Batch
from .._errors import InvalidError
from .._group import Group


@dataclass(eq=False)
class Held:
    group: Group
    batch: Batch
    tag: int
    count: int  # Of the group's forward dispatches, up to its own.
    unweighted: Batch | None = None  # The same routing without weights, from a backward pass.

    @property
    def backward_tag(self) -> int:
        """No forward pass has it. It counts back, so that it is the same in a graph's replay."""
        return -1 - (_counts[self.group] - self.count)


class _Owner(np.ndarray[tuple[int], np.dtype[np.int64]]):
    held: Held


_by_number: weakref.WeakValueDictionary[int, Held] = weakref.WeakValueDictionary()
_counts: weakref.WeakKeyDictionary[Group, int] = weakref.WeakKeyDictionary()
_numbers = itertools.count(1)


def without_arrays(batch: Batch) -> Batch:
    """A batch that can be combined, and keeps no rows alive."""
    bare = copy.copy(batch)
    # Those that have not been read yet go with their block.
    vars(bare).update({name: None for name, v in vars(batch).items() if torch.is_tensor(v)})
    return bare


def hold(group: Group, batch: Batch, tag: int) -> torch.Tensor:
    count = _counts[group] = _counts.get(group, 0) + 1
    number = next(_numbers)
    owner = np.array([number], np.int64).view(_Owner)
    owner.held = _by_number[number] = Held(group, without_arrays(batch), tag, count)
    return torch.from_numpy(owner)


def find(handle: torch.Tensor) -> Held:
    held = _by_number.get(int(handle))
    if held is None:
        raise InvalidError(
            "the batch's handle has been released: only a copy of its tensor was kept, "
            "as a hook on saved tensors may do in a compiled graph"
        )
    return held

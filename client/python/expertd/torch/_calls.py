"""The public calls. A compiler traces these, so they look at no tensor's contents."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._arguments import wrong_type
from .._errors import InvalidError
from .._group import Group, Layout
from . import _operations

_HALVES = (torch.bfloat16, torch.float16)
_FLOATS = (*_HALVES, torch.float32)
_SHORT_IDS = (torch.int8, torch.uint8, torch.int16, torch.uint16)


@dataclass(frozen=True, eq=False)
class Batch:
    """What one dispatch brought to this rank. The fields are those of `expertd.Batch`.

    `rows` and `weights` carry gradients. Rows that no count covers are zeros, with a weight of 0
    and a source of -1.
    """

    rows: Tensor
    weights: Tensor
    counts: Tensor
    offsets: Tensor | None
    sources: Tensor
    ids: Tensor | None
    _sent_ids: Tensor
    _handle: Tensor
    _group: Group


def _require(name: str, value: object, kind: type, wanted: str) -> None:
    if not isinstance(value, kind) or isinstance(value, bool):
        raise wrong_type(name, value, wanted)


def _convert(name: str, tensor: Tensor, dtype: torch.dtype, autocasts: bool = False) -> Tensor:
    """Converts where that is exact, or autocast asks for it. The operation refuses other dtypes."""
    _require(name, tensor, Tensor, "a torch tensor")
    if autocasts and tensor.dtype in _FLOATS and autocast_dtype(tensor) is not None:
        return tensor.to(dtype)
    exact = _HALVES if dtype == torch.float32 else _SHORT_IDS if dtype == torch.int32 else ()
    return tensor.to(dtype) if tensor.dtype in exact else tensor


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    device = tensor.device.type
    enabled = not tensor.is_meta and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if enabled else None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def abandon(group: Group, error: BaseException) -> None:
    """For an exception that comes before anything is sent."""
    group._member.abandon(error)


def dispatch(
    group: Group,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    *,
    layout: Layout = "by_expert",
    capacity: int | None = None,
    alignment: int = 1,
    tag: int = 0,
) -> Batch:
    """`Group.dispatch()` as a torch operation, with gradients for `x` and `weights`.

    Args:
        group: From `expertd.join()`.
        x: `[tokens, hidden]` of the group's dtype, to which autocast casts it. There may be
            no tokens.
        ids: `[tokens, top_k]` global expert ids; -1 is an empty choice.
        weights: `[tokens, top_k]`, which the combine applies in float32.
        layout: "by_expert", "by_expert_padded" or "by_token".
        capacity: The rows of output; per expert if padded. By default the host waits for the
            counts and sizes it exactly (if padded, to 2 at least), which a CUDA graph cannot do.
        alignment: For "by_expert", each expert starts at a multiple of this many rows.
        tag: From 0, and equal on every rank. The batch's combines have it too, and a backward
            pass has tags of its own.
    """
    _require("group", group, Group, "the Group from expertd.join()")
    try:
        _require("layout", layout, str, "a layout's name")
        _require("alignment", alignment, int, "an integer")
        _require("tag", tag, int, "an integer")
        if tag < 0:
            raise InvalidError(f"tag is {tag}, but those below 0 are for backward passes")
        if capacity is not None:
            _require("capacity", capacity, int, "an integer")
        x = _convert("x", x, getattr(torch, group.dtype), autocasts=True)
        ids = _convert("ids", ids, torch.int32)
        weights = _convert("weights", weights, torch.float32)
        for name, tensor in (("x", x), ("ids", ids), ("weights", weights)):
            # A meta tensor would select the operation that gives only shapes, and send nothing.
            if tensor.is_meta:
                raise InvalidError(f"{name} is on meta, but the group is on {group.device}")
            if tensor.dim() != 2:
                raise InvalidError(f"{name} has {tensor.dim()} dimensions, but must have 2")
    except InvalidError as error:
        abandon(group, error)
        raise
    rows, row_weights, counts, offsets, sources, row_ids, handle = _operations.dispatch(
        x, ids, weights, group._key, layout, capacity, alignment, len(group.local_experts), tag
    )
    if layout == "by_token":
        return Batch(rows, row_weights, counts, None, sources, row_ids, ids, handle, group)
    return Batch(rows, row_weights, counts, offsets, sources, None, ids, handle, group)


def combine(y: Tensor, batch: Batch) -> Tensor:
    """`Group.combine()` as a torch operation: the weighted sums `[tokens, hidden]`.

    Args:
        y: The experts' outputs, shaped like `batch.rows`. Rows that no count covers are ignored.
            For "by_token", each row is already the sum over this rank's experts, by
            `batch.weights`.
        batch: From `expertd.torch.dispatch()`. It serves any number of combines.
    """
    _require("batch", batch, Batch, "the Batch from expertd.torch.dispatch()")
    try:
        y = _convert("y", y, batch.rows.dtype, autocasts=True)
        if y.device != batch.rows.device:
            raise InvalidError(f"y is on {y.device}, but the group is on {batch.rows.device}")
    except InvalidError as error:
        abandon(batch._group, error)
        raise
    # The weights also tie this to its dispatch, so a backward pass reaches that even on a rank
    # whose `y` owes nothing to its rows.
    return _operations.combine(y, batch.weights, batch._sent_ids, batch._handle)

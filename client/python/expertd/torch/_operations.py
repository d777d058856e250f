"""The `torch.ops.expertd` operations: what each runs, and the shapes that it gives a compiler."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch._library.effects import EffectType

from .. import _group
from .._batch import Batch
from .._dispatch import Dispatch
from .._errors import InvalidError, UnsupportedError
from . import _handles, _inductor, _replication, _rows, _weights

# Rows, weights, counts, offsets, sources, ids and the handle. What a layout lacks is empty.
Dispatched = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]

# Inductor compiles a bmm over a size that depends on data only if it cannot be 0 or 1.
_LEAST_PADDED = 2


def _define(run: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    name = run.__name__.removeprefix("_")

    def trace(*arguments: Any) -> Any:
        _inductor.register(getattr(torch.ops.expertd, name).default)
        _inductor.forbid_recomputing()
        return shapes(*arguments)

    # The compiler's own CUDA graphs replay without running this code, and would hand a backward
    # pass a handle that is long gone. So it must split them here. A caller's capture is safe.
    operation = torch.library.custom_op(
        f"expertd::{name}", run, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
    )
    operation.register_fake(trace)
    # Each rank compiles its own graph. Without this it could drop, merge, repeat or reorder
    # operations, and no longer run those that the others do.
    operation.register_effect(EffectType.ORDERED)
    return operation


def _dispatch(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    key: str,
    layout: str,
    capacity: int | None,
    alignment: int,
    local_experts: int,
    tag: int,
) -> Dispatched:
    group = _group.by_key.get(key)
    if group is None:
        raise InvalidError("the group that this graph was compiled for is gone")
    _replication.refuse_averaged_experts()
    options: Any = {"layout": layout, "capacity": capacity, "alignment": alignment, "tag": tag}
    padded = layout == "by_expert_padded"
    if padded and capacity is None:
        pending = group.dispatch(x, ids, weights, wait=False, **options)
        cast(Dispatch, pending._operation).size_exactly(at_least=_LEAST_PADDED)
        batch = pending.wait()
    else:
        batch = group.dispatch(x, ids, weights, **options)
    if padded or capacity is not None or alignment > 1:
        unused = _rows.unused(batch)
        _rows.clear(batch.rows, unused)
        _rows.clear(batch.weights, unused)
        _rows.clear(batch.sources, unused, -1)
    # On a GPU the small results are views of one block. Torch wants each in memory of its own, and
    # lets callers change one in place only if it is no view, which `data` sees to.
    return (
        batch.rows.data,
        batch.weights.clone(),
        batch.counts.clone(),
        batch.counts.new_empty(0) if batch.offsets is None else batch.offsets.clone(),
        batch.sources.clone(),
        ids.new_empty(0) if batch.ids is None else batch.ids.clone(),
        _handles.hold(group, batch, tag),
    )


def _dispatch_shapes(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    key: str,
    layout: str,
    capacity: int | None,
    alignment: int,
    local_experts: int,
    tag: int,
) -> Dispatched:
    padded, by_token, size = layout == "by_expert_padded", layout == "by_token", capacity
    if size is None:
        size = torch.library.get_ctx().new_dynamic_size(min=_LEAST_PADDED if padded else 0)
    rows = (local_experts, size) if padded else (size,)
    choices = (size, ids.shape[1]) if by_token else rows
    return (
        x.new_empty((*rows, x.shape[1])),
        weights.new_empty(choices),
        x.new_empty(local_experts, dtype=torch.int32),
        x.new_empty(0 if by_token else local_experts, dtype=torch.int32),
        x.new_empty(rows, dtype=torch.int32),
        ids.new_empty(choices if by_token else 0),
        torch.empty(1, dtype=torch.int64, device="cpu"),
    )


def _combine(y: Tensor, row_weights: Tensor, ids: Tensor, handle: Tensor) -> Tensor:
    """The handle has the weights already. They and the ids are here for the backward pass."""
    held = _handles.find(handle)
    return held.group.combine(y, held.batch, tag=held.tag).data


def _combine_shapes(y: Tensor, row_weights: Tensor, ids: Tensor, handle: Tensor) -> Tensor:
    return y.new_empty((ids.shape[0], y.shape[-1]))


def _dispatch_unweighted(held: _handles.Held, x: Tensor, ids: Tensor) -> Batch:
    """Sends rows to the places that the forward pass gave theirs, which depend only on the ids."""
    if held.group._context.masks:
        raise UnsupportedError(
            'gradients need on_failure="fail": a masked rank would move the other ranks\' rows'
        )
    layout, capacity, alignment = held.batch._arrangement
    options: Any = {"layout": layout, "capacity": capacity, "alignment": alignment}
    batch: Batch = held.group.dispatch(x, ids, **options, tag=held.backward_tag)
    held.unweighted = _handles.without_arrays(batch)
    return batch


def _combine_backward(
    grad: Tensor, y: Tensor, row_weights: Tensor, ids: Tensor, handle: Tensor
) -> tuple[Tensor, Tensor]:
    batch = _dispatch_unweighted(_handles.find(handle), grad, ids)
    unused = _rows.unused(batch)
    rows = _rows.clear(batch.rows.data, unused)
    if batch.layout == "by_token":  # The caller has applied the weights.
        return rows, row_weights.new_zeros(row_weights.shape)
    grad_weights = _rows.clear((rows.float() * y).sum(dim=-1).contiguous(), unused)
    return rows.mul_(row_weights.unsqueeze(-1)), grad_weights


def _combine_backward_shapes(
    grad: Tensor, y: Tensor, row_weights: Tensor, ids: Tensor, handle: Tensor
) -> tuple[Tensor, Tensor]:
    return y.new_empty(y.shape), row_weights.new_empty(row_weights.shape)


def _dispatch_backward(
    grad_rows: Tensor, grad_weights: Tensor, ids: Tensor, routes: list[Tensor], handle: Tensor
) -> tuple[Tensor, Tensor]:
    """`routes` is the dispatch's counts, offsets, sources and ids."""
    held = _handles.find(handle)
    group, tag = held.group, held.backward_tag
    # A token's gradient is the plain sum of its rows', but the forward handle would weigh them.
    if held.unweighted is None:
        _dispatch_unweighted(held, grad_rows.new_zeros(len(ids), group.hidden), ids)
    assert held.unweighted is not None
    grad_x = group.combine(grad_rows, held.unweighted, tag=tag).data
    return grad_x, _weights.gradient(group, tag, held.batch.layout, grad_weights, ids, *routes)


def _dispatch_backward_shapes(
    grad_rows: Tensor, grad_weights: Tensor, ids: Tensor, routes: list[Tensor], handle: Tensor
) -> tuple[Tensor, Tensor]:
    grad_x = grad_rows.new_empty((ids.shape[0], grad_rows.shape[-1]))
    return grad_x, grad_weights.new_empty(ids.shape)


dispatch = _define(_dispatch, _dispatch_shapes)
combine = _define(_combine, _combine_shapes)
dispatch_backward = _define(_dispatch_backward, _dispatch_backward_shapes)
combine_backward = _define(_combine_backward, _combine_backward_shapes)


def _save(ctx: Any, *tensors: Tensor) -> None:
    """The handle comes last. A hook on saved tensors may keep only a copy, which owns nothing."""
    ctx.save_for_backward(*tensors)
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
        ctx.handle = tensors[-1].detach()


def _saved(ctx: Any) -> tuple[Tensor, ...]:
    tensors: tuple[Tensor, ...] = ctx.saved_tensors
    handle = getattr(ctx, "handle", None)
    if not torch._C._autograd._get_current_graph_task_keep_graph():
        ctx.handle = None
    if handle is not None and type(handle) is Tensor and torch.equal(handle, tensors[-1]):
        return *tensors[:-1], handle
    return tensors


# Neither formula asks which gradients are needed: the answer might differ between ranks.
def _save_dispatch(ctx: Any, inputs: tuple[Any, ...], output: Dispatched) -> None:
    _save(ctx, inputs[1], *output[2:])


def _differentiate_dispatch(ctx: Any, rows: Tensor, weights: Tensor, *_: Any) -> tuple[Any, ...]:
    ids, *routes, handle = _saved(ctx)
    grad_x, grad_weights = dispatch_backward(rows, weights, ids, routes, handle)
    return grad_x, None, grad_weights, None, None, None, None, None, None


def _save_combine(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    _save(ctx, *inputs)


def _differentiate_combine(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return *combine_backward(grad, *_saved(ctx)), None, None


dispatch.register_autograd(_differentiate_dispatch, setup_context=_save_dispatch)
combine.register_autograd(_differentiate_combine, setup_context=_save_combine)

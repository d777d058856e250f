"""Multiplies each expert's run of rows by its matrix, and reads no matrix whose run is empty.

`ends` has the end of each run. Rows past the last are left unwritten.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula


def has_kernel(matrices: Tensor) -> bool:
    """Whether one kernel does it all, with no wait for the GPU."""
    return bool(
        matrices.is_cuda
        and matrices.dtype == torch.bfloat16
        and 0 < len(matrices) < 1024
        and matrices.shape[1] % 8 == matrices.shape[2] % 8 == 0
        and torch.cuda.get_device_capability(matrices.device)[0] in (9, 10)
    )


def _runs(ends: Tensor) -> Iterator[tuple[int, slice]]:
    start = 0
    for expert, end in enumerate(ends.tolist()):
        if end > start:
            yield expert, slice(start, end)
        start = end


def multiply(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    if len(rows) and has_kernel(matrices):
        return torch._grouped_mm(rows.contiguous(), matrices, ends)
    out = rows.new_empty(len(rows), matrices.shape[2])
    for expert, run in _runs(ends):
        torch.mm(rows[run], matrices[expert], out=out[run])
    return out


grouped_mm = torch.library.custom_op("expertd::grouped_mm", multiply, mutates_args=())


@torch.library.custom_op("expertd::grouped_outer", mutates_args=())  # type: ignore[untyped-decorator]
def _grouped_outer(rows: Tensor, grad: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    if len(rows) and has_kernel(matrices):
        return torch._grouped_mm(rows.contiguous().T, grad.contiguous(), ends)
    out = rows.new_zeros(matrices.shape)
    for expert, run in _runs(ends):
        torch.mm(rows[run].T, grad[run], out=out[expert])
    return out


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    rows, matrices, ends = ctx.saved_tensors
    wants_rows, wants_matrices, _ = ctx.needs_input_grad
    return (
        grouped_mm(grad, matrices.transpose(1, 2), ends) if wants_rows else None,
        _grouped_outer(rows, grad, matrices, ends) if wants_matrices else None,
        None,
    )


grouped_mm.register_fake(lambda rows, matrices, _: rows.new_empty(rows.shape[0], matrices.shape[2]))
_grouped_outer.register_fake(lambda rows, grad, matrices, _: rows.new_empty(matrices.shape))
grouped_mm.register_autograd(_differentiate, setup_context=_save)


@register_flop_formula(torch.ops.expertd.grouped_mm)  # type: ignore[untyped-decorator]
def _flops(rows: torch.Size, matrices: torch.Size, *_: Any, **__: Any) -> int:
    return int(2 * rows[0] * matrices[1] * matrices[2])


@register_flop_formula(torch.ops.expertd.grouped_outer)  # type: ignore[untyped-decorator]
def _outer_flops(rows: torch.Size, grad: torch.Size, *_: Any, **__: Any) -> int:
    return int(2 * rows[0] * rows[1] * grad[1])

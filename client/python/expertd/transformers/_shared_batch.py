"""Tensor-parallel ranks hold the same tokens. Each sends only its share, and gathers the rest.

Each step is the other's gradient, since every rank goes on to compute the same loss.
"""

from typing import Any

import torch
from torch import Tensor


def share_size(tokens: int, ranks: int) -> int:
    """The last shares may be shorter, or empty."""
    return -(-tokens // ranks)


def _take(whole: Tensor, mesh: Any) -> Tensor:
    size = share_size(len(whole), mesh.size())
    start = mesh.get_local_rank() * size
    return whole[start : start + size]


def _gather(share: Tensor, mesh: Any, tokens: int) -> Tensor:
    size = share_size(tokens, mesh.size())
    whole = share.new_empty(mesh.size() * size, share.shape[1])
    if tokens:
        padded = torch.nn.functional.pad(share, (0, 0, 0, size - len(share))).contiguous()
        torch.distributed.all_gather_into_tensor(whole, padded, group=mesh.get_group())
    return whole[:tokens].data  # Callers may add to it in place, which a view would forbid.


class Take(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, whole: Tensor, mesh: Any) -> Tensor:
        ctx.mesh, ctx.tokens = mesh, len(whole)
        return _take(whole, mesh)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _gather(grad, ctx.mesh, ctx.tokens), None


class Gather(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, share: Tensor, mesh: Any, tokens: int) -> Tensor:
        ctx.mesh = mesh
        return _gather(share, mesh, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _take(grad, ctx.mesh), None, None

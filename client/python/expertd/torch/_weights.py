"""Takes the gradients of routing weights from the experts' ranks back to their choices.

They are one float each, so they travel by exchange, in float32 whatever the group's dtype. Its
sizes must be known on the host, so each rank sends each a whole `[max_tokens, top_k]`.

On a GPU, a failed exchange gives bytes of 0xff. So every index from one is clamped: out of range,
it would cost the process its CUDA context.
"""

import itertools

import torch
from torch import Tensor

from .._group import Group


def _all_to_all(group: Group, sends: Tensor, tag: int) -> Tensor:
    """Row r of `[ranks, n]` goes to rank r, and row r of the result comes from it."""
    received = sends.new_empty(sends.shape)
    step = group.exchange_bytes // sends.element_size()
    for out, into in zip(sends.split(step, dim=1), received.split(step, dim=1), strict=True):
        group.exchange(list(enumerate(out)), list(enumerate(into)), tag=tag)
    return received


def _local_ids(group: Group, ids: Tensor, tag: int) -> Tensor:
    """Every rank's choices, as this rank's local ids. Others get the id after the last."""
    elsewhere = len(group.local_experts)
    table = ids.new_full((group.experts + 1,), elsewhere, dtype=torch.int32)
    # Run by run, because a copy from the host could not be captured.
    for shift, run in itertools.groupby(enumerate(group.local_experts), lambda e: e[1] - e[0]):
        local = [index for index, _ in run]
        first, end = local[0], local[-1] + 1
        torch.arange(first, end, out=table[first + shift : end + shift])
    own = table.new_full((group.max_tokens, group.top_k), group.experts)
    # A GPU sends no row for an id that is out of range.
    own[: len(ids)] = torch.where((ids >= 0) & (ids < group.experts), ids, group.experts)
    every = _all_to_all(group, own.view(1, -1).expand(group.ranks, -1), tag)
    return table[every.view(-1).clamp_(0, group.experts)]


def _from_experts(
    group: Group, tag: int, grad: Tensor, ids: Tensor, counts: Tensor, offsets: Tensor
) -> Tensor:
    # An expert's rows ascend by source, token and choice, as a stable sort leaves them.
    expert, choice = _local_ids(group, ids, tag).sort(stable=True)
    number = torch.arange(len(expert), device=ids.device) - torch.searchsorted(expert, expert)
    counts, offsets, grad = (
        torch.nn.functional.pad(array.reshape(-1), (0, 1)) for array in (counts, offsets, grad)
    )
    row = torch.where(number < counts[expert], offsets[expert] + number, len(grad) - 1)
    return grad.new_empty(len(choice)).scatter_(0, choice, grad[row.clamp_(0, len(grad) - 1)])


def _from_tokens(group: Group, grad: Tensor, sources: Tensor, row_ids: Tensor) -> Tensor:
    spare = group.ranks * group.max_tokens
    place = torch.where(sources < 0, spare, sources.clamp(max=spare)).long()
    by_source = grad.new_zeros(spare + 1, group.top_k)
    return by_source.index_copy_(0, place, grad.masked_fill(row_ids < 0, 0))[:spare]


def gradient(
    group: Group,
    tag: int,
    layout: str,
    grad: Tensor,
    ids: Tensor,
    counts: Tensor,
    offsets: Tensor,
    sources: Tensor,
    row_ids: Tensor,
) -> Tensor:
    """The gradient of a dispatch's weights, from that of its batch's."""
    if layout == "by_token":
        by_source = _from_tokens(group, grad, sources, row_ids)
    else:
        by_source = _from_experts(group, tag, grad, ids, counts, offsets)
    by_rank = _all_to_all(group, by_source.view(group.ranks, -1), tag)
    # Only one rank has each choice's expert, so this sum is exact.
    return by_rank.view(group.ranks, group.max_tokens, group.top_k)[:, : len(ids)].sum(dim=0)

"""Between expert ids and the ranks that they send a token to."""

from typing import Any

import torch
from torch import Tensor

from .._errors import UnsupportedError
from .._native import CountChoices
from .._packed import packer, unchecked
from ._inputs import MAX_TOP_K, NODE_RANKS, check_ids, take_ids
from ._transport import Transport

_CALL_BYTES, _pack_call = packer(CountChoices)


def owners(ids: Tensor, experts: int, ranks: int) -> Tensor:
    """Each choice's rank, or `ranks` if it has none."""
    return ids.long().clamp(-1, experts).remainder(experts + 1) // (experts // ranks)


def in_rank(ids: Tensor, experts: int, ranks: int) -> Tensor:
    """[tokens, ranks] bool."""
    flags = ids.new_zeros((len(ids), ranks + 1), dtype=torch.bool)
    return flags.scatter_(1, owners(ids, experts, ranks), True)[:, :ranks]


def layout(transport: Transport, topk_idx: Any, experts: int) -> tuple[Any, ...]:
    """Tokens by rank and by node, choices by expert, and the flags. It is one kernel."""
    ids = take_ids(topk_idx, transport.device, "tokens")
    check_ids(ids, experts)
    (tokens, top_k), ranks, new = ids.shape, transport.ranks, transport.tensors.allocator()
    by_rank, by_expert = new((ranks,), (1,), torch.int32), new((experts,), (1,), torch.int32)
    by_node = new((-(-ranks // NODE_RANKS),), (1,), torch.int32) if ranks > NODE_RANKS else None
    flags = new((tokens, ranks), (ranks, 1), torch.bool)
    call = _pack_call(
        _CALL_BYTES,
        ids.data_ptr(),
        ids.dtype is torch.int64,
        tokens,
        top_k,
        experts,
        NODE_RANKS,
        0,
        by_expert.data_ptr(),
        by_rank.data_ptr(),
        0 if by_node is None else by_node.data_ptr(),
        flags.data_ptr(),
    )
    member = transport.group._member
    member.call(unchecked.xpd_count_choices, call, member.stream())
    flags._made_from = topk_idx, (experts, _version(topk_idx), _version(flags))
    return by_rank, by_node, by_expert, flags


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def follows(flags: Tensor, topk_idx: Tensor, experts: int) -> bool:
    """Whether layout() made the flags from those ids, and torch has seen neither change since."""
    source, versions = getattr(flags, "_made_from", (None, None))
    return source is topk_idx and versions == (experts, _version(topk_idx), _version(flags))


def require_chosen(flags: Tensor, ids: Tensor, experts: int) -> None:
    """The host waits for this."""
    if (flags & ~in_rank(ids, experts, flags.shape[1])).any():
        raise UnsupportedError(
            "is_token_in_rank sends a token to a rank where topk_idx gives it no expert"
        )


def ranks_as_ids(flags: Tensor) -> Tensor:
    """Choices that follow the flags, in a group with one expert on each rank."""
    ranks = flags.shape[1]
    ids = torch.where(flags, torch.arange(ranks, device=flags.device), -1)
    if ranks <= MAX_TOP_K:
        return ids
    if (flags.sum(1) > MAX_TOP_K).any():
        raise UnsupportedError(f"is_token_in_rank sends a token to more than {MAX_TOP_K} ranks")
    return ids.topk(MAX_TOP_K).values

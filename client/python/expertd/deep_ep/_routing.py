"""Between expert ids and the ranks that they send a token to."""

import torch
from torch import Tensor

from .._errors import UnsupportedError
from ._inputs import MAX_TOP_K, NODE_RANKS


def _bins(ids: Tensor, experts: int) -> Tensor:
    """Ids as int64 indices. Empty and bad choices get `experts`, one past the last."""
    return ids.long().clamp(-1, experts).remainder(experts + 1)


def owners(ids: Tensor, experts: int, ranks: int) -> Tensor:
    """Each choice's rank, or `ranks` if it has none."""
    return _bins(ids, experts) // (experts // ranks)


def in_rank(ids: Tensor, experts: int, ranks: int) -> Tensor:
    """[tokens, ranks] bool."""
    flags = ids.new_zeros((len(ids), ranks + 1), dtype=torch.bool)
    return flags.scatter_(1, owners(ids, experts, ranks), True)[:, :ranks]


def layout(ids: Tensor, experts: int, ranks: int) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """Tokens by rank, by node and by expert, and the flags. The host never waits."""
    flags = in_rank(ids, experts, ranks).contiguous()
    bins = _bins(ids, experts).flatten()
    ones = bins.new_ones(1, dtype=torch.int32).expand(len(bins))
    by_expert = ones.new_zeros(experts + 1).scatter_add_(0, bins, ones)[:experts]
    by_node = None
    if ranks > NODE_RANKS:
        nodes = -(-ranks // NODE_RANKS)
        whole = torch.nn.functional.pad(flags, (0, NODE_RANKS * nodes - ranks))
        by_node = whole.view(len(ids), nodes, NODE_RANKS).any(2).sum(0, dtype=torch.int32)
    return flags.sum(0, dtype=torch.int32), by_node, by_expert, flags


def restrict(ids: Tensor, flags: Tensor, experts: int, may_block: bool) -> Tensor:
    """Empties the choices whose rank the flags leave out."""
    ranks = flags.shape[1]
    if may_block:
        chosen = in_rank(ids, experts, ranks)
        if torch.equal(chosen, flags):
            return ids
        if (flags & ~chosen).any():
            raise UnsupportedError(
                "is_token_in_rank sends a token to a rank where topk_idx gives it no expert"
            )
    # Bad ids stay, for the kernel to report.
    allowed = torch.nn.functional.pad(flags, (0, 1), value=True)
    return torch.where(allowed.gather(1, owners(ids, experts, ranks)), ids, -1)


def ranks_as_ids(flags: Tensor) -> Tensor:
    """Choices that follow the flags, in a group with one expert on each rank."""
    ranks = flags.shape[1]
    ids = torch.where(flags, torch.arange(ranks, device=flags.device), -1)
    if ranks <= MAX_TOP_K:
        return ids
    if (flags.sum(1) > MAX_TOP_K).any():
        raise UnsupportedError(f"is_token_in_rank sends a token to more than {MAX_TOP_K} ranks")
    return ids.topk(MAX_TOP_K).values

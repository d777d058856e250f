"""Between a buffer's bytes and the tokens that they are good for.

A buffer's group is joined before any shape is known, so it states a nominal one, which only divides
its bytes between rows and routes.
"""

import bisect
from collections.abc import Iterable
from typing import Any, NamedTuple

from .._arguments import integer
from .._arrays import round_up
from .._join import group_bytes
from ._inputs import MAX_EXPERTS, MAX_HIDDEN, MAX_RANKS, MAX_TOKENS, MAX_TOP_K, NODE_RANKS

TOP_K, _HIDDEN = 8, 512
_EXCHANGE_BYTES = 4 * MAX_EXPERTS  # An all-reduce of counts is the most that a buffer needs.
_LEAST_TOKENS = 8
_LINE = 128
# What a hint assumes where its arguments are silent. A call that needs more goes in chunks.
_LOW_LATENCY_TOP_K = 11  # DeepEP's limit.
_NORMAL_ROWS = 8192  # To all ranks together.


class Call(NamedTuple):
    """What a call takes of the room between two ranks, at worst."""

    tokens: int
    top_k: int
    row_bytes: int  # With its scales and side data.
    unfolded: bool = False

    @property
    def parcel_bytes(self) -> int:
        return self.tokens * (self.top_k if self.unfolded else 1) * round_up(self.row_bytes, _LINE)

    @property
    def nominal_tokens(self) -> int:
        """As many as have that room, for rows and for routes."""
        for_rows = -(-self.parcel_bytes // (TOP_K * 2 * _HIDDEN))
        return max(for_rows, -(-self.tokens * (self.top_k + 1) // (TOP_K + 1)), _LEAST_TOKENS)


def nominal_shape(ranks: int, tokens: int, folds: bool = False) -> dict[str, Any]:
    """Past the limit on tokens, the rows grow wider. Folding leaves a token its room."""
    width = -(-tokens // MAX_TOKENS)
    return {
        "ranks": ranks,
        "experts": MAX_EXPERTS,
        "top_k": TOP_K,
        "hidden": _hidden(folds) * width,
        "max_tokens": tokens // width,
        "exchange_bytes": _EXCHANGE_BYTES,
        "node_folding": folds,
    }


def _hidden(folds: bool) -> int:
    return _HIDDEN * TOP_K if folds else _HIDDEN


def nominal_tokens(
    size: int, ranks: int, device: str, node_sizes: Iterable[int], folds: bool
) -> int:
    """The most that fit in `size` bytes on every node, or the least that a group has."""

    def needed(tokens: int) -> int:
        shape = nominal_shape(ranks, tokens, folds)
        return max(group_bytes(device=device, node_ranks=each, **shape) for each in node_sizes)

    tried = range(_LEAST_TOKENS, MAX_TOKENS * MAX_HIDDEN // _hidden(folds))
    return tried[max(bisect.bisect_right(tried, size, key=needed) - 1, 0)]


def _hint(ranks: Any, call: Call) -> int:
    """On GPUs, which take no less than the CPU, in nodes as DeepEP assumes them."""
    ranks = integer("num_ranks", ranks, 1, MAX_RANKS)
    shape = nominal_shape(ranks, min(call.nominal_tokens, MAX_TOKENS * MAX_HIDDEN // _HIDDEN))
    return round_up(group_bytes(device="cuda", node_ranks=min(ranks, NODE_RANKS), **shape), _LINE)


def low_latency_hint(max_tokens: Any, hidden: Any, ranks: Any, experts: Any) -> int:
    tokens = integer("num_max_dispatch_tokens_per_rank", max_tokens, 1, MAX_TOKENS)
    row_bytes = 2 * integer("hidden", hidden, 1, MAX_HIDDEN)
    top_k = min(integer("num_experts", experts, 1, MAX_EXPERTS), _LOW_LATENCY_TOP_K)
    return _hint(ranks, Call(tokens, top_k, row_bytes, unfolded=True))


def elastic_hint(ranks: int, max_tokens: Any, hidden: Any, top_k: Any, unfolded: bool) -> int:
    tokens = integer("num_max_tokens_per_rank", max_tokens, 1, MAX_TOKENS)
    top_k = integer("num_topk", top_k, 0, MAX_TOP_K) or TOP_K
    row_bytes = 2 * integer("hidden", hidden, 1, MAX_HIDDEN) + 8 * top_k
    return round_up(_hint(ranks, Call(tokens, top_k, row_bytes, unfolded)), 2 << 20)


class Config:
    """Tuning for the normal mode. expertd uses `num_sms`, and has no chunk sizes to tune."""

    def __init__(
        self,
        num_sms: int = 20,
        num_max_nvl_chunked_send_tokens: int = 6,
        num_max_nvl_chunked_recv_tokens: int = 256,
        num_max_rdma_chunked_send_tokens: int = 6,
        num_max_rdma_chunked_recv_tokens: int = 256,
    ) -> None:
        self._sms = integer("num_sms", num_sms, 1)

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Enough for the normal mode alone, with any number of tokens."""
        tokens = _NORMAL_ROWS // integer("num_ranks", num_ranks, 1, MAX_RANKS)
        return _hint(num_ranks, Call(tokens, TOP_K, _row_bytes(hidden_bytes)))

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Room for the mirrors of other nodes' rows. 0 for up to 8 ranks."""
        mirrors = round_up(2 * _NORMAL_ROWS * _row_bytes(hidden_bytes), _LINE)
        return mirrors if integer("num_ranks", num_ranks, 1, MAX_RANKS) > NODE_RANKS else 0


def _row_bytes(hidden_bytes: int) -> int:
    return integer("hidden_bytes", hidden_bytes, 1, 4 * MAX_HIDDEN)

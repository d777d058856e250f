"""Size hints, and how many tokens a number of bytes is good for."""

import bisect
from typing import Any

from .._arguments import integer
from .._arrays import round_up
from .._join import group_bytes
from ._inputs import MAX_EXPERTS, MAX_HIDDEN, MAX_RANKS, MAX_TOKENS, MAX_TOP_K, NODE_RANKS

EXCHANGE_BYTES = 4 * MAX_EXPERTS  # An all-reduce of counts is the most that the facade needs.

# What a hint assumes where its arguments are silent. More than that costs rounds.
_TOP_K = 8
_ROUND_ROWS = 8192  # To all ranks together.
_TOKENS, _ALL_TOKENS = 16384, 1 << 19
_HINT_STEP = 128


def _bytes(ranks: int, **shape: Any) -> int:
    """On a GPU, which takes no less than the CPU."""
    defaults: dict[str, Any] = {"device": "cuda", "node_ranks": min(ranks, NODE_RANKS)}
    return group_bytes(ranks=ranks, exchange_bytes=EXCHANGE_BYTES, **defaults | shape)


def _table_bytes(ranks: int, max_tokens: int, **shape: Any) -> int:
    """Boards, handles and records, which rounds cannot make smaller."""
    return _bytes(ranks, hidden=1, max_tokens=max_tokens, folded_only=True, **shape)


def normal_tokens(budget: int, ranks: int, **shape: Any) -> int:
    """The most tokens whose tables leave half of the budget for rows, and at least one."""
    most = min(MAX_TOKENS, (2**31 - 1) // (ranks * shape["top_k"]))
    fitting = bisect.bisect_right(
        range(1, most + 1), budget // 2, key=lambda tokens: _table_bytes(ranks, tokens, **shape)
    )
    return max(fitting, 1)


def low_latency_hint(max_tokens: Any, hidden: Any, ranks: Any, experts: Any) -> int:
    max_tokens = integer("num_max_dispatch_tokens_per_rank", max_tokens, 1, MAX_TOKENS)
    hidden = integer("hidden", hidden, 1, MAX_HIDDEN)
    experts = integer("num_experts", experts, 1, MAX_EXPERTS)
    needed = _bytes(
        integer("num_ranks", ranks, 1, MAX_RANKS),
        experts=experts,
        top_k=min(experts, _TOP_K),
        hidden=hidden,
        max_tokens=max_tokens,
    )
    return round_up(max(needed, 4 * experts * max_tokens * (2 * hidden + hidden // 32)), _HINT_STEP)


def elastic_hint(ranks: int, max_tokens: Any, hidden: Any, top_k: Any) -> int:
    """The group for rows, and the narrow one for weights."""
    top_k = integer("num_topk", top_k, 0, MAX_TOP_K) or _TOP_K
    shape = {
        "experts": MAX_EXPERTS,
        "top_k": top_k,
        "max_tokens": integer("num_max_tokens_per_rank", max_tokens, 1, MAX_TOKENS),
        "folded_only": True,
    }
    rows = _bytes(ranks, hidden=integer("hidden", hidden, 1, MAX_HIDDEN), **shape)
    return round_up(rows + _bytes(ranks, hidden=top_k, dtype="float32", **shape), 2 << 20)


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
        """Enough for the normal mode alone, with 16,384 tokens on each of up to 32 ranks."""
        ranks = integer("num_ranks", num_ranks, 1, MAX_RANKS)
        tokens = min(_TOKENS, _ALL_TOKENS // ranks)
        tables = _table_bytes(ranks, tokens, experts=MAX_EXPERTS, top_k=_TOP_K)
        return round_up(tables + max(tables, self._round_bytes(hidden_bytes)), _HINT_STEP)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Room for the mirrors of other nodes' rows. 0 for up to 8 ranks."""
        mirrors = round_up(self._round_bytes(hidden_bytes), _HINT_STEP)
        return mirrors if integer("num_ranks", num_ranks, 1, MAX_RANKS) > NODE_RANKS else 0

    @staticmethod
    def _round_bytes(hidden_bytes: int) -> int:
        return 2 * _ROUND_ROWS * integer("hidden_bytes", hidden_bytes, 1, 4 * MAX_HIDDEN)

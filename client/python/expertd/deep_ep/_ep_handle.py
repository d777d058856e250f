"""V2's handle."""

import torch
from torch import Tensor

from .._arrays import round_up
from .._errors import InvalidError, UnsupportedError
from . import _inputs, _routing
from ._transfer import Route


def most_expanded_rows(
    ranks: int, experts: int, top_k: int, max_tokens: int, alignment: int
) -> int:
    local = experts // ranks
    rows = ranks * max_tokens * min(top_k, local)
    return round_up(rows + (alignment - 1) * local, alignment)


class EPHandle:
    """The routing of one `ElasticBuffer.dispatch()`, for its combines and repeats.

    Attributes:
        num_recv_tokens_per_expert_list: Aligned counts. Empty without `do_cpu_sync`.
        psum_num_recv_tokens_per_scaleup_rank: Running totals of tokens, by source rank.
        psum_num_recv_tokens_per_expert: Running totals of the aligned counts or, if expanded,
            the end of each expert's rows.
        num_unaligned_recv_tokens_per_expert: The true counts.
        topk_idx: The dispatch's, or a copy.
        do_expand, expert_alignment, num_experts, num_max_tokens_per_rank, num_sms: As dispatched.
    """

    def __init__(
        self,
        route: Route,
        topk_idx: Tensor,
        counts: list[int],
        max_tokens: int,
        sms: int,
    ) -> None:
        batch, alignment = route.first, route.form.alignment
        self._route = route
        self.topk_idx = topk_idx
        self.do_expand = route.form.expands
        self.expert_alignment = alignment
        self.num_experts = route.form.experts
        self.num_max_tokens_per_rank = max_tokens
        self.num_sms = sms
        self.num_recv_tokens_per_expert_list = counts
        self.num_unaligned_recv_tokens_per_expert = batch.counts
        self._metadata: Tensor | None = None
        # Callers may take these before they wait for the dispatch, so they are queued with it.
        by_rank = batch.source_counts.cumsum(0, dtype=torch.int32)
        if self.do_expand:
            by_expert = batch.offsets + batch.counts
        else:
            aligned = batch.counts if alignment == 1 else -(-batch.counts // alignment) * alignment
            by_expert = aligned.cumsum(0, dtype=torch.int32)
        self.psum_num_recv_tokens_per_scaleup_rank = by_rank
        self.psum_num_recv_tokens_per_expert = by_expert
        self._tensors = route, topk_idx, by_rank, by_expert

    @property
    def num_recv_tokens(self) -> int:
        """The tokens received or, without `do_cpu_sync`, the most that could be."""
        if not self.num_recv_tokens_per_expert_list:
            return self._route.transport.ranks * self.num_max_tokens_per_rank
        return self._count_tokens() if self.do_expand else self._route.first.capacity

    @property
    def num_expanded_tokens(self) -> int:
        """The rows that `do_expand` gives, or would give."""
        if counts := self.num_recv_tokens_per_expert_list:
            return sum(counts)
        shape = self._route.transport.ranks, self.num_experts, self._route.form.top_k
        return most_expanded_rows(*shape, self.num_max_tokens_per_rank, self.expert_alignment)

    def _count_tokens(self) -> int:
        self._route.transport.streams.follow()
        return int(self.psum_num_recv_tokens_per_scaleup_rank[-1])

    def _pad(self, rows: object) -> object:
        """Rows that the caller has cut as it did `recv_src_metadata`, at their first length."""
        if self.do_expand or self._metadata is None or not isinstance(rows, Tensor):
            return rows
        missing = self._route.first.capacity - len(self._metadata)
        if rows.ndim != 2 or len(rows) != len(self._metadata) or not missing:
            return rows
        return torch.nn.functional.pad(rows, (0, 0, 0, missing))

    def _rows(self) -> Tensor:
        batch = self._route.first
        return torch.arange(batch.capacity, dtype=torch.int32, device=batch.offsets.device)

    def _experts(self) -> Tensor:
        """The local expert of each expanded row, or of the rows before a gap."""
        return torch.searchsorted(self._route.first.offsets, self._rows(), right=True) - 1

    def _covered(self) -> Tensor:
        """Which expanded rows hold a token."""
        return self._rows() < self.psum_num_recv_tokens_per_expert[self._experts()]

    @property
    def recv_src_metadata(self) -> Tensor:
        """int32 `[tokens received, top_k + 2]`, worked out on each read, which blocks the host.

        Its columns are source rank * num_max_tokens_per_rank + token, the source rank, and each
        choice's expanded row or -1. It can be assigned a copy, which may lack surplus rows.
        """
        return self._list_sources() if self._metadata is None else self._metadata

    @recv_src_metadata.setter
    def recv_src_metadata(self, table: Tensor) -> None:
        transport = self._route.transport
        if transport.where.capturing():
            raise InvalidError("recv_src_metadata cannot be assigned in a capture")
        tokens, own = self._count_tokens(), self._list_sources()
        shape = "tokens", own.shape[1]
        given = _inputs.take("recv_src_metadata", table, transport.device, _inputs.IDS, shape)
        # Combines follow the routes that the daemon keeps, so they would ignore a change.
        if len(given) > len(own) or not torch.equal(given[:tokens].int(), own[:tokens]):
            raise UnsupportedError(
                f"recv_src_metadata must keep the {tokens} tokens received, in their order"
            )
        self._metadata = table

    def _list_sources(self) -> Tensor:
        route, most = self._route, self.num_max_tokens_per_rank
        sources = route.first.sources
        if route.slots is None:
            table = sources.new_full((len(sources), route.form.top_k + 2), -1)
        else:
            rows = self._covered().nonzero().flatten()
            sources, tokens = sources[rows].unique(return_inverse=True)
            exact = self.num_recv_tokens_per_expert_list
            length = len(sources) if exact else route.transport.ranks * most
            table = sources.new_full((length, route.form.top_k + 2), -1)
            table[tokens, route.slots[rows] + 2] = rows.int()
        table[: len(sources), 0] = sources
        table[: len(sources), 1] = sources // most
        return table

    @property
    def dst_buffer_slot_idx(self) -> Tensor:
        """int32, like `topk_idx`: the token's number among those for that choice's rank, or -1."""
        ids, shape = self.topk_idx, (self.num_experts, self._route.transport.ranks)
        numbers = _routing.in_rank(ids, *shape).cumsum(0, dtype=torch.int32) - 1
        numbers = torch.nn.functional.pad(numbers, (0, 1), value=-1)
        return numbers.gather(1, _routing.owners(ids, *shape))

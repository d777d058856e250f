"""V2's handle."""

import torch
from torch import Tensor

from . import _routing
from ._transfer import Route


class EPHandle:
    """The routing of one `ElasticBuffer.dispatch()`, for its combines and repeats.

    Attributes:
        num_recv_tokens_per_expert_list: Aligned counts. Empty without `do_cpu_sync`.
        psum_num_recv_tokens_per_scaleup_rank: Running totals of tokens, by source rank.
        psum_num_recv_tokens_per_expert: Running totals of the aligned counts or, if expanded,
            the end of each expert's rows.
        topk_idx: The dispatch's, or a copy.
        do_expand, expert_alignment, num_experts, num_max_tokens_per_rank: As dispatched.
    """

    def __init__(
        self, route: Route, topk_idx: Tensor, counts: list[int], alignment: int, max_tokens: int
    ) -> None:
        batch = route.batch
        self._route = route
        self.topk_idx = topk_idx
        self.do_expand = batch.layout == "by_expert"
        self.expert_alignment = alignment
        self.num_experts = route.group.experts
        self.num_max_tokens_per_rank = max_tokens
        self.num_recv_tokens_per_expert_list = counts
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

    def _covered(self) -> Tensor:
        """Which expanded rows hold a token."""
        batch = self._route.batch
        rows = torch.arange(batch.capacity, dtype=torch.int32, device=batch.offsets.device)
        experts = torch.searchsorted(batch.offsets, rows, right=True) - 1
        return rows < self.psum_num_recv_tokens_per_expert[experts]

    @property
    def recv_src_metadata(self) -> Tensor:
        """int32 `[tokens received, top_k + 2]`, worked out on each read, which blocks the host.

        Its columns are source rank * num_max_tokens_per_rank + token, the source rank, and each
        choice's expanded row or -1.
        """
        route, group = self._route, self._route.group
        sources = route.batch.sources
        if route.slots is None:
            table = sources.new_full((len(sources), group.top_k + 2), -1)
        else:
            rows = self._covered().nonzero().flatten()
            sources, tokens = sources[rows].unique(return_inverse=True)
            exact = self.num_recv_tokens_per_expert_list
            length = len(sources) if exact else group.ranks * self.num_max_tokens_per_rank
            table = sources.new_full((length, group.top_k + 2), -1)
            table[tokens, route.slots[rows] + 2] = rows.int()
        ranks = sources // group.max_tokens
        table[: len(sources), 0] = ranks * self.num_max_tokens_per_rank + sources % group.max_tokens
        table[: len(sources), 1] = ranks
        return table

    @property
    def dst_buffer_slot_idx(self) -> Tensor:
        """int32, like `topk_idx`: the token's number among those for that choice's rank, or -1."""
        ids, shape = self.topk_idx, (self.num_experts, self._route.group.ranks)
        numbers = _routing.in_rank(ids, *shape).cumsum(0, dtype=torch.int32) - 1
        numbers = torch.nn.functional.pad(numbers, (0, 1), value=-1)
        return numbers.gather(1, _routing.owners(ids, *shape))

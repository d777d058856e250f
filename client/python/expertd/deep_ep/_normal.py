"""V1's normal mode: one row per token, in groups whose token limit comes from the byte counts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._arguments import wrong_type
from .._batch import Batch
from .._errors import InvalidError
from .._group import Group
from . import _inputs, _routing, _sizes, _transfer
from ._groups import Groups
from ._reservation import Reservation
from ._transfer import Route


class NormalHandle(Sequence[Any]):
    """Reads like DeepEP's tuple. Only the running totals are filled in, when they are read."""

    def __init__(self, route: Route, matrix: Tensor | None) -> None:
        self._route = route
        self._matrix = matrix  # [source, destination] tokens, for up to 8 ranks.
        self._tensors = route, matrix

    def __len__(self) -> int:
        return 10 if self._matrix is None else 6

    def __getitem__(self, index: Any) -> Any:
        if self._matrix is not None:
            return (self._matrix.int().cumsum(0, dtype=torch.int32), *[None] * 5)[index]
        totals = self._route.batch.source_counts.cumsum(0, dtype=torch.int32)
        return (*[None] * 6, totals, *[None] * 3)[index]


def received(batch: Batch) -> Any:
    return batch.rows if batch.scales is None else (batch.rows, batch.scales)


class Normal:
    def __init__(self, groups: Groups, reservation: Reservation) -> None:
        self._groups, self._reservation = groups, reservation
        self._by_shape: dict[tuple[int, int, int, Any], Group] = {}

    def _group(self, experts: int, top_k: int, hidden: int, dtype: Any, sms: int) -> Group:
        groups, key = self._groups, (experts, top_k, hidden, dtype)
        if key not in self._by_shape:
            shape: dict[str, Any] = {"experts": experts, "top_k": top_k}
            tokens = _sizes.normal_tokens(
                self._reservation.budget,
                groups.ranks,
                device=groups.where.name,
                node_ranks=groups.node_ranks,
                **shape,
            )
            shape |= {"hidden": hidden, "dtype": dtype, "max_tokens": tokens, "folded_only": True}
            self._by_shape[key] = groups.add(self._reservation, "normal", sms=sms, **shape)
        return self._by_shape[key]

    def route_of(self, handle: object) -> Route:
        if not isinstance(handle, NormalHandle):
            raise wrong_type("handle", handle, "from dispatch()")
        handle._route.require_of(self._groups)
        return handle._route

    def dispatch(
        self,
        x: Any,
        is_token_in_rank: Any,
        num_tokens_per_expert: Any,
        topk_idx: Any,
        topk_weights: Any,
        alignment: int,
        capacity: int | None,
        sms: int,
    ) -> tuple[Any, ...]:
        device, ranks = self._groups.device, self._groups.ranks
        rows, scales = _inputs.take_rows(x, device)
        tokens, hidden = rows.shape
        flags = _inputs.take(
            "is_token_in_rank", is_token_in_rank, device, _inputs.FLAGS, (tokens, ranks)
        )
        by_expert = _inputs.take(
            "num_tokens_per_expert", num_tokens_per_expert, device, _inputs.IDS, ("experts",)
        )
        experts = _inputs.take_experts("the length of num_tokens_per_expert", len(by_expert), ranks)
        if capacity is None:
            _transfer.require_blocking_allowed(self._groups, "num_worst_tokens")
        if topk_idx is None:
            ids, weights = _routing.ranks_as_ids(flags), None
        else:
            ids = _inputs.take_ids(topk_idx, device, tokens).long()
            weights = _inputs.take("topk_weights", topk_weights, device, _inputs.WEIGHTS, ids.shape)
            _inputs.check_ids(ids, experts)
            ids = _routing.restrict(ids, flags, experts, capacity is None or not ids.is_cuda)

        dtype = _inputs.dtype_for(rows)
        group = self._group(ranks if weights is None else experts, ids.shape[1], hidden, dtype, sms)
        if tokens > group.max_tokens:
            raise InvalidError(
                f"x has {tokens} tokens, but {self._reservation.name} has room for the routes of "
                f"{group.max_tokens}: raise it in proportion"
            )
        batch, counts = _transfer.dispatch(
            group, rows, scales, ids, weights, layout="by_token", capacity=capacity
        )
        handle = NormalHandle(Route(self._groups, group, batch, tokens), _matrix(group, batch))
        if weights is not None:
            counts = _transfer.align(counts, alignment)
            return received(batch), batch.ids, batch.weights, counts, handle
        totals = group.all_reduce(by_expert.float()).view(ranks, -1)[group.rank]
        return (
            received(batch),
            None,
            None,
            _transfer.align(totals.int().tolist(), alignment),
            handle,
        )


def _matrix(group: Group, batch: Batch) -> Tensor | None:
    """A handle's field that needs every rank, so it cannot wait until it is read."""
    if group.ranks > _inputs.NODE_RANKS:
        return None
    matrix = batch.source_counts.new_zeros((group.ranks, group.ranks), dtype=torch.float32)
    matrix[:, group.rank] = batch.source_counts
    return group.all_reduce(matrix, out=matrix)

"""V1's normal mode: one row per token."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._arguments import wrong_type
from .._batch import Batch
from .._group import Group
from . import _inputs, _routing, _transfer
from ._transfer import Route
from ._transport import Transport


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


def route_of(transport: Transport, handle: object) -> Route:
    if not isinstance(handle, NormalHandle):
        raise wrong_type("handle", handle, "from dispatch()")
    handle._route.require_of(transport)
    return handle._route


def dispatch(
    transport: Transport,
    x: Any,
    is_token_in_rank: Any,
    num_tokens_per_expert: Any,
    topk_idx: Any,
    topk_weights: Any,
    alignment: int,
    capacity: int | None,
    sms: int,
) -> tuple[Any, ...]:
    device, ranks, group = transport.device, transport.ranks, transport.group
    rows = _inputs.take_rows(x, device)
    tokens = len(rows[0])
    flags = _inputs.take(
        "is_token_in_rank", is_token_in_rank, device, _inputs.FLAGS, (tokens, ranks)
    )
    by_expert = _inputs.take(
        "num_tokens_per_expert", num_tokens_per_expert, device, _inputs.IDS, ("experts",)
    )
    experts = _inputs.take_experts("the length of num_tokens_per_expert", len(by_expert), ranks)
    if capacity is None:
        _transfer.require_blocking_allowed(transport, "num_worst_tokens")
    if topk_idx is None:
        ids, weights, experts = _routing.ranks_as_ids(flags), None, ranks
    else:
        ids = _inputs.take_ids(topk_idx, device, tokens).long()
        weights = _inputs.take("topk_weights", topk_weights, device, _inputs.WEIGHTS, ids.shape)
        _inputs.check_ids(ids, experts)
        ids = _routing.restrict(ids, flags, experts, capacity is None or not ids.is_cuda)

    shape = {"experts": experts, "top_k": ids.shape[1], "sms": sms}
    if capacity is not None:  # No counts tell it the other ranks' tokens.
        most = min(_inputs.MAX_CALL_TOKENS, (2**31 - 1) // (ranks * ids.shape[1]))
        shape["max_tokens"] = max(min(max(capacity, group.max_tokens), most), tokens)
    batch, route, counts = _transfer.dispatch(
        transport, rows, ids, shape, capacity, weights=weights
    )
    handle = NormalHandle(route, _matrix(group, batch))
    if weights is not None:
        return received(batch), batch.ids, batch.weights, _transfer.align(counts, alignment), handle
    totals = group.all_reduce(by_expert.float()).view(ranks, -1)[group.rank]
    return received(batch), None, None, _transfer.align(totals.int().tolist(), alignment), handle


def _matrix(group: Group, batch: Batch) -> Tensor | None:
    """A handle's field that needs every rank, so it cannot wait until it is read."""
    if group.ranks > _inputs.NODE_RANKS:
        return None
    matrix = batch.source_counts.new_zeros((group.ranks, group.ranks), dtype=torch.float32)
    matrix[:, group.rank] = batch.source_counts
    return group.all_reduce(matrix, out=matrix)

"""V1's normal mode: one row per token."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._arguments import wrong_type
from . import _inputs, _routing, _transfer
from ._transfer import Form, Received, Route
from ._transport import Transport


class NormalHandle(Sequence[Any]):
    """Reads like DeepEP's tuple. Only the running totals are filled in, when they are read."""

    def __init__(self, route: Route) -> None:
        self._route = self._tensors = route

    def __len__(self) -> int:
        return 10 if self._route.first.all_counts is None else 6

    def __getitem__(self, index: Any) -> Any:
        first = self._route.first
        if first.all_counts is not None:
            return (first.all_counts.cumsum(0, dtype=torch.int32), *[None] * 5)[index]
        return (*[None] * 6, first.source_counts.cumsum(0, dtype=torch.int32), *[None] * 3)[index]


def rows_of(received: Received) -> Tensor | tuple[Tensor, Tensor]:
    return received.rows if received.scales is None else (received.rows, received.scales)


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
    tokens = rows[0].shape[0]
    flags = _inputs.take(
        "is_token_in_rank", is_token_in_rank, device, _inputs.FLAGS, (tokens, ranks)
    )
    by_expert = _inputs.take(
        "num_tokens_per_expert", num_tokens_per_expert, device, _inputs.IDS, ("experts",)
    )
    experts = _inputs.take_experts("the length of num_tokens_per_expert", by_expert.shape[0], ranks)
    if capacity is None:
        _transfer.require_blocking_allowed(transport, "num_worst_tokens")
    if topk_idx is None:
        ids = _routing.ranks_as_ids(flags)
        route = Route(transport, Form(ranks, ids.shape[1]), rows[0])
        received = route.dispatch(rows, ids, None, sms)[0]
        totals = group.all_reduce(by_expert.float()).view(ranks, -1)[group.rank]
        counts = _transfer.align(totals.int().tolist(), alignment)
        return rows_of(received), None, None, counts, NormalHandle(route)

    ids = _inputs.take_ids(topk_idx, device, tokens)
    weights = _inputs.take("topk_weights", topk_weights, device, _inputs.WEIGHTS, ids.shape)
    _inputs.check_ids(ids, experts)
    if (capacity is None or not ids.is_cuda) and not _routing.follows(flags, topk_idx, experts):
        _routing.require_chosen(flags, ids, experts)
    top_k, max_tokens = ids.shape[1], 0
    if capacity is not None:  # No counts tell it the other ranks' tokens.
        most = min(_inputs.MAX_CALL_TOKENS, (2**31 - 1) // (ranks * top_k))
        max_tokens = max(min(max(capacity, group.max_tokens), most), tokens)
    route = Route(transport, Form(experts, top_k, False, alignment), rows[0])
    received, counts = route.dispatch(rows, ids, capacity, sms, max_tokens, weights, flags)
    return rows_of(received), received.ids, received.weights, counts, NormalHandle(route)

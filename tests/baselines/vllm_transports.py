"""Inside the workers of vllm_pair.py: times each dispatch and combine, on expertd or on gloo."""

import os
from pathlib import Path
from time import perf_counter_ns as now
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import embedding_bag


class Gloo:
    """What the plug-in's CPU class asks of a group, in three all-to-alls for a pair.

    As in expertd, a token goes once to each rank that needs it, and rows are folded before they
    return.
    """

    def __init__(self, ranks: Any, group: Any) -> None:
        self._ranks, self._rank, self._experts = ranks, group.rank, len(group.local_experts)
        self._first = group.local_experts[0]
        placement = [group.local_experts] * group.ranks
        dist.all_gather_object(placement, group.local_experts, group=ranks)
        self._holds = torch.zeros(group.ranks, group.experts + 1, dtype=torch.bool)  # Then id -1.
        for holds, experts in zip(self._holds, placement, strict=True):
            holds[list(experts)] = True

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        out = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(out, rows, received, sent, group=self._ranks)
        return out

    def dispatch(self, x: Tensor, ids: Tensor, weights: Tensor, tag: int) -> SimpleNamespace:
        top_k, ones = ids.shape[1], [1] * len(self._holds)
        needs = self._holds[:, ids].any(2)
        tokens, counts = needs.nonzero()[:, 1], needs.sum(1, keepdim=True)
        sent = counts.flatten().tolist()
        received = self._exchange(counts, ones, ones).flatten().tolist()
        words = [x.view(torch.int32), ids.int(), weights.view(torch.int32)]
        got = self._exchange(torch.cat(words, 1)[tokens], sent, received)
        ids, weights = got[:, -2 * top_k : -top_k], got[:, -top_k:].view(torch.float32)
        mine = self._holds[self._rank, ids]
        experts, order = ids[mine].sort(stable=True)
        return SimpleNamespace(
            rows=got[mine.nonzero()[order, 0], : -2 * top_k].view(x.dtype),
            counts=(experts - self._first).bincount(minlength=self._experts).int(),
            capacity=len(experts),
            way_back=(order, mine.sum(1), weights[mine], tokens, sent, received),
        )

    def combine(self, y: Tensor, batch: SimpleNamespace, out: Tensor, tag: int) -> None:
        order, choices, weights, tokens, sent, received = batch.way_back
        starts, weights = choices.cumsum(0) - choices, weights.to(y.dtype)
        sums = embedding_bag(order.argsort(), y, starts, mode="sum", per_sample_weights=weights)
        out.zero_().index_add_(0, tokens, self._exchange(sums, received, sent))


class Timed:
    """Writes a line for each pair: the nanoseconds in its dispatch and in its combine."""

    def __init__(self, transport: Any, group: Any, path: Path) -> None:
        self._transport, self._group = transport, group
        self._file = path.open("w", buffering=1)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)

    def dispatch(self, x: Tensor, ids: Tensor, weights: Tensor, tag: int, wait: bool) -> Any:
        start = now()
        batch = self._transport.dispatch(x, ids, weights, tag=tag)
        self._dispatch_ns = now() - start
        return batch

    def combine(self, y: Tensor, batch: Any, out: Tensor, tag: int, wait: bool = True) -> Any:
        start = now()
        self._transport.combine(y, batch, out=out, tag=tag)
        print(self._dispatch_ns, now() - start, file=self._file)
        return SimpleNamespace(wait=lambda: None)


def install() -> None:
    from expertd.vllm._manager import Manager

    join = Manager._join

    def join_timed(manager: Manager, **shape: Any) -> Timed:
        group = join(manager, **shape)
        on_gloo = os.environ["PAIR_TRANSPORT"] == "gloo"
        path = Path(os.environ["PAIR_FOLDER"], str(group.rank))
        return Timed(Gloo(manager.cpu_group, group) if on_gloo else group, group, path)

    Manager._join = join_timed

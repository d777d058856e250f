"""A peer is killed at a random moment, and its survivor reads no finite value that is wrong."""

import random
import time
from functools import partial
from unittest import mock

import pytest
import torch

import expertd
from expertd.torch import combine, dispatch
from harness.targets import LONG

pytestmark = [pytest.mark.gpu, pytest.mark.without_mps, pytest.mark.timeout(600)]

TOKENS, HIDDEN, LANES = 8, 1024, 2
KILLS = 50 if LONG else 1  # For each of the six ways.


def make_pair(side, door, lane):
    """Every token goes to the other rank, which doubles it."""
    ids = torch.full((TOKENS, 1), 1 - side.rank, device="cuda")
    weights = torch.ones(TOKENS, 1, device="cuda")
    if door == "deep_ep":
        hint = expertd.deep_ep.Buffer.get_low_latency_rdma_size_hint(TOKENS, HIDDEN, 2, 2)
        buffer = side.new_buffer(0, hint, True)

        def through_buffer(x):
            rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, TOKENS, 2, use_fp8=False)
            return buffer.low_latency_combine(rows * 2, ids, weights, handle)[0]

        return through_buffer
    shape = dict(experts=2, top_k=1, hidden=HIDDEN, max_tokens=TOKENS, device="cuda")
    group = expertd.join(f"lane-{lane}", rank=side.rank, ranks=2, **shape)
    calls = (
        (group.dispatch, group.combine) if door == "native" else (partial(dispatch, group), combine)
    )

    def through_group(x):
        batch = calls[0](x, ids, weights, capacity=TOKENS)
        return calls[1](batch.rows * 2, batch)

    return through_group


def prepare(door, replayed, me):
    """A kill then finds one group in a call, and the other between two."""
    me.x, me.steps = torch.zeros(TOKENS, HIDDEN, dtype=torch.bfloat16, device="cuda"), []
    # These two would end the process before it could read anything.
    for name in ("_groups.guard", "_low_latency.gate"):
        mock.patch(f"expertd.deep_ep.{name}").start()
    for lane in range(LANES):
        pair = make_pair(me.side, door, lane)
        pair(me.x)
        torch.cuda.synchronize()
        if replayed:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                out = pair(me.x)
            me.steps.append(lambda graph=graph, out=out, _=pair: graph.replay() or out)
        else:
            me.steps.append(partial(pair, me.x))


def loop(me):
    alive, count = dict(enumerate(me.steps)), 0
    while alive:
        for lane, step in list(alive.items()):
            count += 1
            me.x.fill_(count % 100)
            try:
                out = step().float().cpu()
            except expertd.RankLostError:
                del alive[lane]
                continue
            assert (out[~out.isnan()] == 2 * (count % 100)).all(), f"step {count} is wrong"
            if out.isnan().all():
                del alive[lane]


@pytest.mark.parametrize("replayed", [False, True], ids=["eager", "replayed"])
@pytest.mark.parametrize("door", ["native", "torch", "deep_ep"])
@pytest.mark.parametrize("seed", range(KILLS))
def test_what_follows_a_kill_is_right_or_nan_or_an_error(new_ranks, door, replayed, seed):
    ranks = new_ranks(2, "cuda")
    ranks.run(partial(prepare, door, replayed), 120)
    ranks.only(1).start(loop)
    surviving = ranks.only(0).start(loop)
    time.sleep(random.Random(seed).uniform(0.05, 0.2))
    ranks.workers[1].kill()
    surviving.result()
    ranks.workers[0].kill()  # Its groups have failed, and its peer is gone from gloo.

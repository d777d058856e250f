"""A peer is killed at a random moment, and its survivor reads no finite value that is wrong."""

import contextlib
import random
import time
from functools import partial
from unittest import mock

import pytest
import torch
from facade_tools import enter, use

import expertd
from expertd.torch import combine, dispatch
from harness.forked import ForkServer
from harness.pool import Pool
from harness.targets import LONG

pytestmark = [pytest.mark.without_mps, pytest.mark.timeout(900)]

TOKENS, HIDDEN, LANES = 8, 1024, 2
KILLS = 50 if LONG else 2  # For each of the six ways on a GPU.
# Each kill needs a new process, which would take seconds to import torch.
SERVER = ForkServer("expertd.deep_ep", "expertd.torch", with_gpu=True)


def make_pair(me, interface, name):
    """Every token goes to the other rank, which doubles it."""
    side = me.side
    ids = torch.full((TOKENS, 1), 1 - side.rank, device=side.device)
    weights = torch.ones(TOKENS, 1, device=side.device)
    if interface == "deep_ep":
        hint = expertd.deep_ep.Buffer.get_low_latency_rdma_size_hint(TOKENS, HIDDEN, 2, 2)
        buffer = side.new_buffer(0, hint, True)
        me.closing.append(buffer.destroy)

        def through_buffer(x):
            rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, TOKENS, 2, use_fp8=False)
            return buffer.low_latency_combine(rows * 2, ids, weights, handle)[0]

        return through_buffer
    shape = dict(experts=2, top_k=1, hidden=HIDDEN, max_tokens=TOKENS, device=side.device)
    group = expertd.join(name, rank=side.rank, ranks=2, **shape)
    me.closing.append(group.close)
    calls = (
        (group.dispatch, group.combine)
        if interface == "native"
        else (partial(dispatch, group), combine)
    )

    def through_group(x):
        batch = calls[0](x, ids, weights, capacity=TOKENS)
        return calls[1](batch.rows * 2, batch)

    return through_group


def prepare(interface, device, replayed, store, me):
    """A kill then finds one group in a call, and the other between two."""
    enter(2, store, me)
    use(2, device, me)
    me.x, me.steps = me.side.zeros(TOKENS, HIDDEN, dtype=torch.bfloat16), []
    # These two would end the process before it could read anything.
    for name in ("_transport.guard", "_transport.gate"):
        mock.patch(f"expertd.deep_ep.{name}").start()
    for lane in range(LANES):
        pair = make_pair(me, interface, f"lane-{lane}")
        pair(me.x)
        me.side.finish()
        if replayed:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                out = pair(me.x)
            me.steps.append(lambda graph=graph, out=out, _=pair: graph.replay() or out)
        else:
            me.steps.append(partial(pair, me.x))


def loop(me):
    """Gives the number of steps, and how many of them held NaN."""
    alive, count, spoiled = dict(enumerate(me.steps)), 0, 0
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
            spoiled += bool(out.isnan().any())
            if out.isnan().all():
                del alive[lane]
    return count, spoiled


def leave(me):
    me.steps.clear()
    while me.closing:
        with contextlib.suppress(expertd.RankLostError):
            me.closing.pop()()


@pytest.mark.parametrize(
    ("device", "replayed"),
    [
        pytest.param("cpu", False, id="cpu"),
        pytest.param("cuda", False, id="eager", marks=pytest.mark.gpu),
        pytest.param("cuda", True, id="replayed", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("interface", ["native", "torch", "deep_ep"])
def test_what_follows_a_kill_is_right_or_nan_or_an_error(tmp_path, interface, device, replayed):
    moments, results = random.Random(f"{interface} {replayed}"), []
    with contextlib.closing(Pool(SERVER)) as pool:
        ranks = pool.team("cpu-daemon", 2, pool.daemon())
        try:
            for kill in range(KILLS):
                ranks.run(partial(prepare, interface, device, replayed, tmp_path / str(kill)), 120)
                ranks.only(1).start(loop)
                surviving = ranks.only(0).start(loop)
                time.sleep(moments.uniform(0.05, 0.3))
                ranks.workers[1].kill()
                results += surviving.result()
                ranks.only(0).run(leave)
                pool.replace(ranks, 1)
        finally:
            pool.end_test()
    steps, spoiled = map(sum, zip(*results, strict=True))
    print(f"{len(results)} kills, {steps} steps, {spoiled} with NaN")

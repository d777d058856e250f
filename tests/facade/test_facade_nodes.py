"""A buffer across nodes: node folding, a quantised combine, and what they put on the wire."""

import os

import numpy as np
import torch
from facade_tools import MAX_TOKENS, NVL_BYTES, host, nodes_of, run

from expertd import deep_ep
from harness.rank import fails


def folds(buffer):
    return buffer._transport.place.node_folding


def test_hooks_wait_for_nobody_and_two_combines_may_be_outstanding(new_ranks, device):
    def dispatch(side):
        assert folds(side.buffer)
        side.calls, side.hooks = [], []
        for seed in range(2):
            traffic = side.padded(seed)
            x, ids, weights = side.inputs(traffic)
            handle = side.buffer.low_latency_dispatch(x, ids, MAX_TOKENS, side.experts)[2]
            side.calls.append((traffic, (side.expert_rows(traffic), ids, weights, handle)))
        side.finish()

    def publish(side):
        arguments = side.calls[len(side.hooks)][1]
        side.hooks.append(side.buffer.low_latency_combine(*arguments, return_recv_hook=True))
        side.finish() if len(side.hooks) == 1 else None

    def collect(side):
        publish(side)
        for (traffic, arguments), (sums, _, hook) in zip(side.calls, side.hooks, strict=True):
            hook()
            side.check_sums(traffic, sums, nodes, unfolded=True)
            assert torch.equal(side.buffer.low_latency_combine(*arguments)[0], sums)

    team = new_ranks(4, device, nodes=2)
    nodes = nodes_of(team)
    run(team, dispatch)
    for rank in range(4):
        run(team.only(rank), publish)
    run(team, collect)


def test_the_settings_of_combines(new_ranks):
    def check(side):
        def folding(*arguments, **options):
            buffer = side.new_buffer(NVL_BYTES, 0, *arguments, **options)
            buffer.destroy()
            return folds(buffer)

        assert [folding(True), folding(False)] == [True, False]  # A lone rank folds by itself.
        assert folding(node_folding=True) and not folding(True, enable_shrink=True)
        with fails("invalid", "node_folding and enable_shrink"):
            folding(node_folding=True, enable_shrink=True)
        with fails("invalid", "node_folding and allow_multiple_reduction"):
            side.new_elastic(node_folding=True, allow_multiple_reduction=False)
        with fails("mismatch", "quantise_combine"):
            folding(quantise_combine="fp8" if side.rank else None)
        os.environ["EXPERTD_DEEP_EP_NODE_FOLDING"] = " Off"
        assert not folding(True)
        os.environ["EXPERTD_DEEP_EP_QUANTISE_COMBINE"] = "int4"
        with fails("invalid", "$EXPERTD_DEEP_EP_QUANTISE_COMBINE", "int4"):
            folding()

    run(new_ranks(2, "cpu", nodes=2), check)


def test_the_normal_mode_folds_and_quantises(new_ranks, device):
    def check(side):
        buffer = side.new_buffer(NVL_BYTES, node_folding=True, quantise_combine="fp8")
        traffic = side.traffic(0, "by_token")
        handle = side.dispatch(*side.inputs(traffic), buffer=buffer)[4]
        sums = buffer.combine(side.expert_rows(traffic), handle)[0]
        side.check_sums(traffic, sums, seats, fp8=True)
        buffer.destroy()

    team = new_ranks(4, device, nodes=2)
    seats = nodes_of(team)
    run(team, check)


def test_a_decode_on_two_nodes_of_eight_sends_each_row_once(new_ranks):
    """Megabytes for each rank, by the links' own counters."""

    def join(side, quantise):
        size = deep_ep.Buffer.get_low_latency_rdma_size_hint(128, 7168, 16, 256)
        side.own = side.new_buffer(0, size // 8, True, quantise_combine=quantise)
        rng = np.random.default_rng(side.rank)
        side.ids = torch.from_numpy(rng.random((128, 256)).argsort()[:, :8].copy())

    def dispatch(side):
        x, scale = torch.ones(128, 7168, dtype=torch.bfloat16), torch.ones(1)
        options = {"use_nvfp4": True, "x_global_scale": scale}
        _, side.counts, side.handle, *_ = side.own.low_latency_dispatch(
            x, side.ids, 128, 256, **options
        )

    def combine(side):
        y = torch.empty(16, 16 * 128, 7168, dtype=torch.bfloat16)
        y[:, : side.counts.max()] = 1
        sums = side.own.low_latency_combine(y, side.ids, torch.full((128, 8), 0.125), side.handle)
        assert (host(sums[0]) == 1).all()
        side.own.destroy()

    def megabytes(call):
        def sent():
            return sum(int(team.daemon[node].peers()[0]["bytes_sent"]) for node in range(2))

        before = sent()
        run(team, call)
        print(f"{call.__name__}: {(each := (sent() - before) / 16e6):.2f} MB")
        return each

    team = new_ranks(16, "cpu", nodes=2)
    for quantise, least, most in (None, 1.8, 2.0), ("fp8", 0.9, 1.1):
        run(team, lambda side, quantise=quantise: join(side, quantise))
        assert 0.5 < megabytes(dispatch) <= 0.6
        assert least < megabytes(combine) <= most

"""V1's normal mode."""

import contextlib
import dataclasses
from unittest.mock import patch

import numpy as np
import pytest
import torch
from facade_tools import HIDDEN, LOCAL, MAX_TOKENS, NVL_BYTES, TOP_K, aligned, nodes_of, run, same
from torch.utils._python_dispatch import TorchDispatchMode

from expertd import deep_ep
from expertd.deep_ep import _routing
from expertd.deep_ep._transfer import Received
from harness.rank import fails, refused_by
from harness.reference import Shape


def flags_of(traffic, rank):
    homes = np.where(traffic.ids[rank] >= 0, traffic.shape.homes[traffic.ids[rank]], -1)
    return (homes[:, :, None] == np.arange(traffic.shape.ranks)).any(1)


def test_layout_counts_a_token_once_for_each_rank(ranks):
    def check(side):
        traffic = side.traffic(0, "by_token")
        ids, flags = traffic.ids[side.rank], flags_of(traffic, side.rank)
        *found, event = side.buffer.get_dispatch_layout(side.tensor(ids), side.experts)
        by_rank, by_node, by_expert, in_rank = found
        assert by_node is None and event.event is None
        assert (by_rank.dtype, by_expert.dtype) == (torch.int32, torch.int32)
        assert in_rank.dtype == torch.bool and in_rank.is_contiguous()
        same("is_token_in_rank", in_rank, flags)
        same("num_tokens_per_rank", by_rank, flags.sum(0))
        same("num_tokens_per_expert", by_expert, np.bincount(ids[ids >= 0], minlength=side.experts))

    run(ranks, check)


@pytest.mark.parametrize("format", ["plain", "prequantised"])
def test_dispatch_gives_rows_choices_counts_and_a_handle_to_repeat(ranks, format):
    def check(side):
        traffic = side.traffic(1, "by_token", format=format, given_words=5)
        at = traffic.arrivals(side.rank)
        rows, ids, weights, counts, handle, event = side.dispatch(
            *side.inputs(traffic), expert_alignment=4
        )
        side.check_rows(traffic, rows)
        side.check_choices(traffic, ids, weights)
        assert counts == aligned(at.counts, 4) and event.event is None
        if format != "plain":
            assert rows[1].dtype == torch.int32 and rows[1].is_contiguous()
        matrix = np.stack([traffic.arrivals(r).source_counts for r in range(side.ranks)], 1)
        assert len(handle) == 6 and handle[0].dtype == torch.int32
        same("handle[0]", handle[0], matrix.cumsum(0))

        side.normal_round(side.traffic(2, "by_token"))  # The handle outlasts other traffic.
        for seed, again in enumerate(["prequantised", "plain"], 10):
            other = traffic.but(seed=seed, format=again)
            x = side.inputs(other)[0]
            if again != "plain":
                x = x[0], x[1].view(torch.float32)
            repeated, *nothing, _ = side.buffer.dispatch(x, handle)
            assert nothing == [None] * 4
            assert again == "plain" or repeated[1].dtype == torch.float32
            side.check_rows(other, repeated)
            side.check_sums(other, side.buffer.combine(side.expert_rows(other), handle)[0])
        side.check_rows(traffic, rows)  # Results are fresh allocations.

    run(ranks, check)


def test_combine_adds_biases_then_ranks_and_sums_weights_by_slot(ranks):
    def check(side):
        traffic = side.traffic(3, "by_token", tokens=9, empty=0.5)
        traffic.ids[0][0] = -1  # Rank 0 has a token that goes nowhere.
        handle = side.dispatch(*side.inputs(traffic))[4]
        biases = traffic.biases(side.rank, 2)
        payloads = [
            np.random.default_rng(r).integers(-(2**20), 2**20, (traffic.arrivals(r).rows, TOP_K))
            for r in range(side.ranks)
        ]
        payload = side.tensor(payloads[side.rank].astype(np.float32) / 1024)
        for count, bias in enumerate([None, side.tensor(biases[0]), [*map(side.tensor, biases)]]):
            rows, weights = np.zeros((9, HIDDEN), np.float32), np.zeros((9, TOP_K))
            for each in biases[:count]:
                rows += each.astype(np.float32)
            for rank in range(side.ranks):
                at = traffic.arrivals(rank)
                ours = at.source == side.rank
                tokens, first = np.unique(at.token[ours], return_index=True)
                rows[tokens] += traffic.expert_rows(rank)[at.row[ours][first]].astype(np.float32)
                weights[tokens] += payloads[rank][at.row[ours][first]] / 1024
            combined, summed, _ = side.buffer.combine(
                side.expert_rows(traffic), handle, payload if count else None, bias
            )
            same("combined_x", combined, traffic.shape.cast(rows))
            if count:
                same("combined_topk_weights", summed, weights)
            else:
                assert summed is None

    run(ranks, check)


def test_nothing_may_be_sent_or_received(ranks):
    def check(side):
        for traffic in (
            side.traffic(4, "by_token", tokens=0),
            side.traffic(4, "by_token", empty=1),
        ):
            handle = side.normal_round(traffic)
            none = side.zeros(0, TOP_K, dtype=torch.float32)
            weights = side.buffer.combine(side.expert_rows(traffic), handle, none)[1]
            same("weights", weights, np.zeros((traffic.tokens(side.rank), TOP_K)))

    run(ranks, check)


def test_is_token_in_rank_decides_the_routing(ranks):
    def check(side):
        traffic = side.traffic(5, "by_token", tokens=MAX_TOKENS)
        x, ids, weights = side.inputs(traffic)
        fewer = traffic.but(ids=[np.where(each // LOCAL == 1, -1, each) for each in traffic.ids])
        flags = side.tensor(flags_of(fewer, side.rank))
        found = side.dispatch(x, ids, weights, is_token_in_rank=flags)
        side.check_rows(fewer, found[0])
        side.check_choices(fewer, *found[1:3])
        with refused_by(side.buffer, "is_token_in_rank", status="unsupported"):
            side.dispatch(x, side.inputs(fewer)[1], weights, is_token_in_rank=flags | True)

        buffer = side.new_buffer(NVL_BYTES)
        rows, no_ids, no_weights, counts, handle, _ = side.dispatch(
            x, ids, None, buffer, topk_idx=None, expert_alignment=2
        )
        assert no_ids is None and no_weights is None
        assert counts == aligned(traffic.arrivals(side.rank).counts, 2)
        side.check_rows(traffic, rows)
        side.check_sums(traffic, buffer.combine(side.expert_rows(traffic), handle)[0])
        buffer.destroy()

    run(ranks, check)


def test_flags_that_change_after_the_layout_still_decide(ranks):
    def check(side):
        traffic = side.traffic(5, "by_token", tokens=MAX_TOKENS)
        x, ids, weights = side.inputs(traffic)
        fewer = traffic.but(ids=[np.where(each // LOCAL == 1, -1, each) for each in traffic.ids])
        with torch.inference_mode():  # Where torch counts no writes.
            flags = side.buffer.get_dispatch_layout(ids, side.experts)[3]
            flags[:, 1] = False
            found = side.dispatch(x, ids, weights, is_token_in_rank=flags)
        side.check_rows(fewer, found[0])
        side.check_choices(fewer, *found[1:3])
        ids = side.inputs(fewer)[1]
        flags = side.buffer.get_dispatch_layout(ids, side.experts)[3].fill_(True)
        with refused_by(side.buffer, "is_token_in_rank", status="unsupported"):
            side.dispatch(x, ids, weights, is_token_in_rank=flags)

    run(ranks, check)


@pytest.mark.parametrize("format", ["plain", "prequantised"])
def test_tensors_that_resemble_the_last_call_s_are_still_taken_as_they_are(ranks, format):
    def check(side):
        def send(seed, change=lambda *inputs: inputs):
            traffic = side.traffic(seed, "by_token", format=format, given_words=5, tokens=6)
            rows, ids, weights, *_ = side.dispatch(*change(*side.inputs(traffic)))
            side.check_rows(traffic, rows)
            side.check_choices(traffic, ids, weights)

        def refused(x, *rest):
            with refused_by(side.buffer, "x has 1 items"):
                side.dispatch((x if format == "plain" else x[0],), *rest)
            with refused_by(side.buffer, "topk_weights"):
                side.dispatch(x, rest[0], rest[1][:5])
            return x, *rest

        changes = [
            lambda x, ids, weights: (x, ids.int(), weights),
            lambda x, ids, weights: (x, ids.T.contiguous().T, weights),
            lambda x, ids, weights: (x, ids, torch._neg_view(-weights)),
            lambda x, *rest: (x if format == "plain" else (x[0], x[1].contiguous()), *rest),
            refused,
        ]
        for seed, change in enumerate(changes):
            send(3 * seed), send(3 * seed + 1, change), send(3 * seed + 2, change)

    run(ranks, check)


class Spy(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.seen.add(function.__name__)
        return function(*arguments, **keywords or {})


def test_a_layout_a_dispatch_and_a_combine_run_no_torch_operation(ranks):
    def check(side):
        traffic = side.traffic(1, "by_token", format="prequantised", given_words=5)
        (x, ids, weights), y = side.inputs(traffic), side.expert_rows(traffic)
        with Spy() as spy:
            by_rank, by_node, by_expert, flags, _ = side.buffer.get_dispatch_layout(
                ids, side.experts
            )
            found = side.buffer.dispatch(x, None, by_rank, by_node, flags, by_expert, ids, weights)
            sums = side.buffer.combine(y, found[4], found[2])[0]
        side.check_sums(traffic, sums)
        assert not {name for name in spy.seen if not name.startswith(("empty", "detach"))}

    run(ranks, check)


@pytest.mark.parametrize("count", [1, 2])
def test_no_memory_for_the_rows_fails_a_rank_unless_it_is_alone(new_ranks, count):
    def check(side):
        traffic = side.traffic(
            1, "by_token", shape=Shape(count, 4 * count, TOP_K, HIDDEN, MAX_TOKENS)
        )
        if side.rank == 0:
            lack = patch.object(Received, "allocate", side_effect=MemoryError)
            with lack, pytest.raises(MemoryError):
                side.dispatch(*side.inputs(traffic), experts=4 * count)
        status = "rank_lost" if side.rank else "interrupted"
        with fails(status, "MemoryError") if count > 1 else contextlib.nullcontext():
            for _ in range(3):
                side.normal_round(traffic)

    run(new_ranks(count, "cpu"), check)


def test_flags_for_more_than_32_ranks_become_32_choices():
    flags = torch.zeros(2, 40, dtype=torch.bool)
    flags[0, [0, 17, 39]] = True
    assert _routing.ranks_as_ids(flags).tolist() == [[39, 17, 0] + [-1] * 29, [-1] * 32]
    with fails("unsupported", "is_token_in_rank", 32):
        _routing.ranks_as_ids(~flags)


def test_num_worst_tokens_lets_a_graph_hold_the_pair(ranks):
    def check(side):
        worst = side.ranks * MAX_TOKENS

        def make(seed):
            return side.traffic(seed, "by_token", tokens=6, output={"capacity": worst})

        static = [*side.inputs(make(6)), side.expert_rows(make(6))]

        def step():
            rows, ids, weights, counts, handle, event = side.dispatch(
                *static[:3], num_worst_tokens=worst, async_finish=True
            )
            assert counts == []
            event.current_stream_wait()
            return rows, ids, weights, side.buffer.combine(static[3], handle)[0]

        replay = side.replays(step)
        for traffic in map(make, (7, 8)):
            fresh = *side.inputs(traffic), side.expert_rows(traffic)
            for old, new in zip(static, fresh, strict=True):
                old.copy_(new)
            rows, ids, weights, combined = replay()
            side.check_rows(traffic, rows)
            side.check_choices(traffic, ids, weights)
            side.check_sums(traffic, combined)

    run(ranks, check)


def test_a_small_buffer_moves_a_large_batch_in_chunks(two):
    def check(side):
        buffer = side.new_buffer(48 << 20 if side.on_gpu else 12 << 20)
        shape = dataclasses.replace(side.shape, hidden=8192, max_tokens=1 << 16)
        tokens = (1500 if side.on_gpu else 250), 3  # More than the rows that half of it holds.
        side.normal_round(side.traffic(9, "by_token", tokens=tokens, shape=shape), buffer)
        assert buffer._transport.group.max_tokens * 8 * 1024 < tokens[0] * 2 * 8192
        many = side.zeros(262145, TOP_K)
        rows = side.zeros(1, 1, dtype=torch.bfloat16).expand(len(many), 8)
        with refused_by(buffer, 262144):
            side.dispatch(rows, many, many.float(), buffer)
        side.barrier()
        buffer.destroy()

    run(two, check)


def test_a_buffer_of_the_hinted_size_sums_131072_tokens(two):
    def check(side):
        hint = deep_ep.Config().get_nvl_buffer_size_hint(32, side.ranks)
        buffer, tokens = side.new_buffer(hint), 5 if side.rank else 131072
        numbers = torch.arange(tokens, device=side.device)[:, None]
        x = (numbers % 101).bfloat16().expand(tokens, 16)
        ids = torch.cat([numbers % LOCAL, LOCAL + numbers % 2 - 1], 1)  # The second is on 0 or 1.
        ids[:, 1].masked_fill_(ids[:, 0] == ids[:, 1], -1)
        rows, *_, handle, _ = side.dispatch(x, ids, ids.float(), buffer)
        assert torch.equal(buffer.combine(rows, handle)[0], x * (1 + numbers % 2))
        side.barrier()
        buffer.destroy()

    run(two, check)


@pytest.mark.parametrize(
    "dtype, words", [("float8_e4m3fn", 0), ("int8", 1), ("uint8", 4), ("float4_e2m1fn_x2", 4)]
)
def test_rows_of_bytes_arrive_unchanged_and_take_a_wider_combine(two, dtype, words):
    def check(side):
        traffic = side.traffic(0, "by_token", [7, 2])
        _, ids, weights = side.inputs(traffic)
        at = traffic.arrivals(side.rank)
        sent = [
            np.random.default_rng(rank).integers(
                0, 256, (traffic.tokens(rank), 48 + 4 * words), "u1"
            )
            for rank in range(side.ranks)
        ]
        own = side.tensor(sent[side.rank])
        x = own[:, :48].view(getattr(torch, dtype))
        x = (x, own[:, 48:].contiguous().view(torch.int32)) if words else x
        received, *_, handle, _ = side.dispatch(x, ids, weights)
        parts = received if words else (received,)
        assert parts[0].dtype == getattr(torch, dtype)
        found = torch.cat([part.view(torch.uint8) for part in parts], 1)
        same("recv_x", found[at.row], traffic.gather(sent, at))
        side.check_sums(traffic, side.buffer.combine(side.expert_rows(traffic), handle)[0])

    run(two, check)


def test_ten_ranks_on_two_nodes_are_internode(new_ranks, device):
    def check(side):
        shape = Shape(10, 20, 13, 24, MAX_TOKENS)
        buffer = side.new_buffer(NVL_BYTES, NVL_BYTES, True)
        traffic = side.traffic(0, "by_token", shape=shape)
        flags = flags_of(traffic, side.rank)
        by_node = buffer.get_dispatch_layout(side.inputs(traffic)[1], 20)[1]
        same("by node", by_node, [flags[:, :8].any(1).sum(), flags[:, 8:].any(1).sum()])
        handle = side.normal_round(traffic, buffer, nodes)
        assert len(handle) == 10
        same("handle[-4]", handle[-4], traffic.arrivals(side.rank).source_counts.cumsum())
        received = side.dispatch(*side.inputs(traffic), buffer, 20)
        weights = buffer.combine(received[0], received[4], received[2])[1]
        same("weights", weights, np.nan_to_num(traffic.weights[side.rank]))
        side.low_latency_round(side.padded(1, shape=shape), buffer, nodes)
        side.barrier()
        buffer.destroy()

    team = new_ranks(10, device, nodes=2)
    nodes = nodes_of(team)
    run(team, check)

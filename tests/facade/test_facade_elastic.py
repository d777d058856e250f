"""V2's ElasticBuffer."""

import numpy as np
import pytest
import torch
from facade_tools import HIDDEN, LOCAL, MAX_TOKENS, TOP_K, aligned, expanded, host, run, same

from expertd import deep_ep
from harness.rank import fails, refused_by


def send(side, traffic, buffer=None, **options):
    x, ids, weights = side.inputs(traffic)
    return (buffer or side.elastic).dispatch(x, ids, weights, num_experts=side.experts, **options)


def check_handle(side, traffic, handle, alignment, blocks, max_tokens=MAX_TOKENS):
    at = traffic.arrivals(side.rank)
    assert isinstance(handle, deep_ep.EPHandle)
    assert handle.num_recv_tokens_per_expert_list == (aligned(at.counts, alignment) * blocks)
    by_rank = handle.psum_num_recv_tokens_per_scaleup_rank
    by_expert, metadata = handle.psum_num_recv_tokens_per_expert, handle.recv_src_metadata
    assert by_rank.dtype == by_expert.dtype == metadata.dtype == torch.int32
    same("totals by rank", by_rank, at.source_counts.cumsum())
    origins, tokens = np.unique(at.source * max_tokens + at.token, return_inverse=True)
    rows = np.full((at.tokens, TOP_K), -1)
    if traffic.output(side.rank).layout == "by_expert":
        same("totals by expert", by_expert, at.offsets + at.counts)
        rows[tokens, at.choice] = at.row
    else:
        same("totals by expert", by_expert, np.cumsum(aligned(at.counts, alignment)))
    assert len(metadata) == (at.tokens if blocks else side.ranks * max_tokens)
    assert handle.num_recv_tokens == len(metadata) and handle.num_sms >= 4
    same("true counts", handle.num_unaligned_recv_tokens_per_expert, at.counts)
    assert handle.num_unaligned_recv_tokens_per_expert.dtype == torch.int32
    if traffic.output(side.rank).layout == "by_expert":
        assert handle.num_expanded_tokens == at.rows
    elif blocks:
        assert handle.num_expanded_tokens == sum(aligned(at.counts, alignment))
    same("sources", metadata[: at.tokens, 0], origins)
    same("expanded rows", metadata[: at.tokens, 2:], rows)
    same("topk_idx", handle.topk_idx, traffic.ids[side.rank])


def check_return(side, traffic, handle, rows, weights, buffer=None, **how):
    """Combines with one bias, and expects the weights back in their slots."""
    bias = side.tensor(traffic.biases(side.rank, 1)[0])
    combined, restored, _ = (buffer or side.elastic).combine(rows, handle, weights, bias)
    side.check_sums(traffic, combined, biases=1, **how)
    return restored


@pytest.mark.parametrize("blocks", [True, False], ids=["sync", "no_sync"])
def test_unexpanded_rows_come_once_for_each_token(ranks, blocks):
    def check(side):
        counts, wanted = side.zeros(LOCAL), 0
        for seed, most in enumerate([MAX_TOKENS, 7]):  # The limit varies by the step.
            output = {} if blocks else {"capacity": side.ranks * most}
            tokens = np.resize([most, 0, 3], side.ranks)
            traffic = side.traffic(seed, "by_token", tokens, output=output)
            rows, ids, weights, handle, event = send(
                side,
                traffic,
                cumulative_local_expert_recv_stats=counts,
                num_max_tokens_per_rank=most,
                expert_alignment=4,
                do_cpu_sync=None if blocks else False,
            )
            assert event.event is None
            side.check_rows(traffic, rows)
            side.check_choices(traffic, ids, weights)
            check_handle(side, traffic, handle, 4, blocks, most)
            wanted = wanted + traffic.arrivals(side.rank).counts
            same("statistics", counts, wanted)
            restored = check_return(side, traffic, handle, side.expert_rows(traffic), weights)
            same("weights", restored, np.nan_to_num(traffic.weights[side.rank]))

    run(ranks, check)


@pytest.mark.parametrize("blocks", [True, False], ids=["sync", "no_sync"])
def test_expanded_rows_are_aligned_padded_and_summed_without_weights(ranks, blocks):
    def check(side):
        for alignment, format in [(1, "plain"), (6, "prequantised")]:
            traffic = expanded(side, alignment, alignment, blocks, format=format, given_words=3)
            at = traffic.arrivals(side.rank)
            rows, ids, weights, handle, _ = send(
                side,
                traffic,
                expert_alignment=alignment,
                do_cpu_sync=blocks,
                do_expand=True,
                do_zero_padding=True,
                use_tma_aligned_col_major_sf=True,
            )
            side.check_rows(traffic, rows)
            assert ids is None and weights.shape == (at.rows,)
            assert np.array_equal(host(weights)[at.row], at.weight)
            for part in (*rows, weights) if format != "plain" else (rows, weights):
                gaps = np.delete(host(part), at.row, 0)
                assert not np.ascontiguousarray(gaps).view(np.uint8).any()
            if format != "plain" and at.rows:
                assert rows[1].stride() == (1, *aligned([at.rows], 4))
            check_handle(side, traffic, handle, alignment, blocks)
            plain = traffic.but(weighted=False)
            restored = check_return(side, plain, handle, side.expert_rows(plain), weights)
            same("weights", restored, np.nan_to_num(traffic.weights[side.rank]))

    run(ranks, check)


@pytest.mark.parametrize("expand", [False, True], ids=["unexpanded", "expanded"])
def test_a_handle_repeats_its_dispatch_with_new_rows_and_weights(ranks, expand):
    def check(side):
        traffic = expanded(side, 2, 4) if expand else side.traffic(2, "by_token")
        x, ids, _ = side.inputs(traffic)
        options = {"num_experts": side.experts, "expert_alignment": 4, "do_expand": expand}
        _, _, none, handle, _ = side.elastic.dispatch(x, ids, do_handle_copy=expand, **options)
        assert none is None and (handle.topk_idx is ids) != expand
        places = host(handle.dst_buffer_slot_idx)
        assert np.array_equal(places >= 0, traffic.ids[side.rank] >= 0)
        if expand:
            ids.fill_(-1)

        other = traffic.but(seed=3, weights=[2 * each for each in traffic.weights])
        at, (x, _, weights) = other.arrivals(side.rank), side.inputs(other)
        rows, _, weights, again, _ = side.elastic.dispatch(
            x, topk_weights=weights, handle=handle, do_expand=expand
        )
        assert again is handle
        side.check_rows(other, rows)
        assert np.array_equal(host(weights)[at.row if expand else (at.row, at.choice)], at.weight)
        same("dst_buffer_slot_idx", handle.dst_buffer_slot_idx, places)
        with refused_by(side.elastic, "do_expand"):
            side.elastic.dispatch(x, handle=handle, do_expand=not expand)
        with refused_by(side.elastic, "topk_idx"):
            side.elastic.dispatch(x, ids, handle=handle, do_expand=expand)

    run(ranks, check)


def test_without_multiple_reduction_a_sum_is_rounded_once(ranks):
    def check(side):
        size = deep_ep.ElasticBuffer.get_buffer_size_hint(side.group, 16, HIDDEN, TOP_K)
        assert size % (2 << 20) == 0
        buffer = side.new_buffer(
            size, kind=deep_ep.ElasticBuffer, allow_multiple_reduction=False, deterministic=True
        )
        assert (buffer.rank_idx, buffer.num_ranks) == (side.rank, side.ranks)
        assert (buffer.num_bytes, buffer.num_max_tokens_per_rank) == (size, 0)
        assert buffer.num_scaleout_ranks * buffer.num_scaleup_ranks == side.ranks
        sms = buffer.get_theoretical_num_sms(side.experts, TOP_K)
        assert sms >= 4 and sms % 2 == 0 and buffer.get_theoretical_num_qps(sms) > 0

        traffic = expanded(side, 4, 1, weighted=False)
        traffic = traffic.but(weights=[np.ones_like(each) for each in traffic.weights])
        handle = send(side, traffic, buffer, num_max_tokens_per_rank=MAX_TOKENS, do_expand=True)[3]
        check_handle(side, traffic, handle, 1, True)
        rows = side.expert_rows(traffic)
        assert check_return(side, traffic, handle, rows, None, buffer, unfolded=True) is None
        buffer.destroy()
        with fails("invalid", "destroyed"):
            buffer.barrier()

    run(ranks, check)


def test_a_token_limit_that_outgrows_the_constructors_is_served(two):
    def check(side):
        buffer = side.new_elastic(num_bytes=80 << 20, num_max_tokens_per_rank=4)
        traffic = side.traffic(5, "by_token")
        small = side.traffic(6, "by_token", 4)
        handle = send(side, small, buffer)[3]
        rows = send(side, traffic, buffer, num_max_tokens_per_rank=20000)[0]
        side.check_rows(traffic, rows)
        check_return(side, small, handle, side.expert_rows(small), None, buffer)
        buffer.destroy()

    run(two, check)


def test_the_domains_and_a_ranks_place_in_them(new_ranks):
    def check(side):
        buffer, asked = side.elastic, side.new_elastic(num_allocated_qps=9)
        assert (buffer.num_allocated_qps, asked.num_allocated_qps) == (1, 9)
        assert buffer.get_logical_domain_size() == (1, 4)
        assert buffer.get_physical_domain_size() == (2, 2)
        assert (buffer.scaleout_rank_idx, buffer.scaleup_rank_idx) == (0, side.rank)
        assert send(side, side.traffic(0, "by_token"), num_sms=6)[3].num_sms == 6
        side.barrier()

    run(new_ranks(4, "cpu", nodes=2), check)


def test_a_handles_metadata_can_be_cut_to_its_tokens_but_not_reordered(two):
    def check(side):
        tokens = [3, 4]
        traffic = side.traffic(0, "by_token", tokens, output={"capacity": 2 * MAX_TOKENS})
        _, _, weights, handle, _ = send(side, traffic, do_cpu_sync=False)
        count, table = traffic.arrivals(side.rank).tokens, handle.recv_src_metadata
        for changed in (table[:count].flip(0), table[: count - 1]):
            with fails("unsupported", "recv_src_metadata", count):
                handle.recv_src_metadata = changed
        with fails("invalid", "recv_src_metadata"):
            handle.recv_src_metadata = None
        handle.recv_src_metadata = cut = table[:count]
        assert handle.recv_src_metadata is cut
        rows = side.expert_rows(traffic)[:count]
        restored = check_return(side, traffic, handle, rows, weights[:count])
        same("weights", restored, np.nan_to_num(traffic.weights[side.rank]))

    run(two, check)


def test_a_barrier_waits_for_the_last_rank(ranks):
    ranks.name = run(ranks, lambda side: side.elastic._transport.group.name)[0]
    early = ranks.without(0).start(lambda me: me.side.elastic.barrier(with_cpu_sync=True))
    ranks.until_waiting_for(0)
    assert not early.done()
    run(ranks.only(0), lambda side: side.elastic.barrier(False, True, False))
    early.result()

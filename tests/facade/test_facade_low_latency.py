"""V1's low-latency mode."""

import dataclasses
import gc
import time

import numpy as np
import pytest
import torch
from facade_tools import HIDDEN, LOCAL, MAX_TOKENS, host, nodes_of, run, same

from harness.rank import fails, refused_by

OPTIONS = {
    "plain": {"use_fp8": False},
    "fp8": {},
    "fp8_pow2": {"round_scale": True},
    "fp8_ue8m0": {"round_scale": True, "use_ue8m0": True},
}


def start(side, traffic, **options):
    """A dispatch's results, then the arguments of its combine."""
    x, ids, weights = side.inputs(traffic)
    options = OPTIONS.get(traffic.format, {"use_nvfp4": True}) | options
    results = side.buffer.low_latency_dispatch(x, ids, MAX_TOKENS, side.experts, **options)
    return results, (side.expert_rows(traffic), ids, weights, results[2])


def test_dispatch_quantises_and_lays_out_rows_scales_and_handle(ranks):
    def check(side):
        size = side.ranks * MAX_TOKENS
        for seed, format in enumerate(OPTIONS):
            traffic = side.padded(seed, format=format)
            (rows, counts, handle, event, hook), _ = start(side, traffic)
            at = traffic.arrivals(side.rank)
            assert event.event is None and hook is None and counts.dtype == torch.int32
            same("recv_count", counts, at.counts)
            side.check_rows(traffic, rows)
            if format != "plain":
                rows, scales = rows
                words, dtype = (2, torch.int32) if format == "fp8_ue8m0" else (5, torch.float32)
                assert (scales.dtype, scales.shape) == (dtype, (LOCAL, size, words))
                assert scales.stride() == (size * words, 1, size)
            assert rows.shape == (LOCAL, size, HIDDEN) and rows.is_contiguous()

            tokens, ranges, *shape = handle
            assert shape == [MAX_TOKENS, HIDDEN, side.experts] == list(handle[-3:])
            assert (tokens.dtype, tokens.shape) == (torch.int32, (LOCAL, size))
            assert np.array_equal(host(tokens).ravel()[at.row], at.token)
            lengths = np.zeros((LOCAL, side.ranks), np.int64)
            np.add.at(lengths, (at.local, at.source), 1)
            assert ranges.dtype == torch.int64
            same("layout_range", ranges, (lengths.cumsum(1) - lengths) << 32 | lengths)

    run(ranks, check)


def test_nvfp4_arrives_as_flashinfers_masked_gemm_takes_it(ranks):
    def check(side):
        size = side.ranks * MAX_TOKENS
        for seed, shape in enumerate([(), (1,), (LOCAL,)]):
            traffic = side.padded(seed, format="nvfp4")
            scale = torch.full(shape, traffic.global_scale, device=side.device)
            results, combine = start(
                side, traffic, x_global_scale=scale, return_recv_hook=seed == 1
            )
            (rows, scales), hook = results[0], results[4]
            if hook:
                hook()
            assert (rows.dtype, rows.shape) == (torch.uint8, (size, HIDDEN // 2, LOCAL))
            assert scales.shape == (32, 4, -(-size // 128), 4, HIDDEN // 64, LOCAL)
            assert rows.permute(2, 0, 1).is_contiguous()
            assert scales.permute(5, 2, 4, 0, 1, 3).is_contiguous()
            by_row = scales.view(torch.uint8).permute(5, 2, 1, 0, 4, 3).flatten(1, 3).flatten(2)
            at, sent = traffic.arrivals(side.rank), list(map(traffic.sent, range(side.ranks)))
            for index, part in enumerate([rows.permute(2, 0, 1), by_row[:, :size]]):
                wanted = traffic.gather([each[index] for each in sent], at).view(np.uint8)
                same("recv_x", part.flatten(0, 1)[side.tensor(at.row)], wanted)
            side.check_sums(traffic, side.buffer.low_latency_combine(*combine)[0], unfolded=True)

        changed = side.tensor(np.full(3, 2, np.float32))
        start(side, traffic, x_global_scale=changed)
        changed[0] = 1
        for scale, cause in [(None, "x_global_scale"), (changed, "differ")]:
            with refused_by(side.buffer, cause):
                start(side, traffic, x_global_scale=scale)

    run(ranks, check)


def test_one_handle_serves_every_kind_of_combine(ranks):
    def check(side):
        traffic, combine = side.padded(4), side.buffer.low_latency_combine
        _, arguments = start(side, traffic)
        rows, *routing, handle = arguments
        first, event, hook = combine(*arguments)
        assert event.event is None and hook is None
        side.check_sums(traffic, first, unfolded=True)
        wanted = host(first).copy()

        same("use_logfmt", combine(*arguments, use_logfmt=True)[0], wanted)
        result, event, _ = combine(*arguments, async_finish=True)
        event.current_stream_wait()
        same("async_finish", result, wanted)
        wide = side.zeros(len(first), 2 * HIDDEN, dtype=torch.bfloat16)
        inside = rows.clone()
        for x, out in [
            (rows, torch.zeros_like(first)),
            (rows, wide[:, ::2]),
            (inside, inside[0, : len(first)]),
        ]:
            result, _, hook = combine(x, *routing, handle, out=out, return_recv_hook=True)
            hook()
            assert result is out
            same("out", out, wanted)

        staging = side.buffer.get_next_low_latency_combine_buffer(handle)
        assert (staging.dtype, staging.shape) == (torch.bfloat16, rows.shape)
        staging.copy_(rows)
        same("zero_copy", combine(rows * 0, *routing, handle, zero_copy=True)[0], wanted)

    run(ranks, check)


@pytest.mark.parametrize("nodes", [1, 2])
def test_zero_copy_rows_are_read_where_they_lie(new_ranks, device, nodes):
    def pair(side, seed, max_tokens, in_place=True):
        shape = dataclasses.replace(side.shape, max_tokens=max_tokens)
        traffic, buffer = side.padded(seed, tokens=3, shape=shape), side.buffer
        x, ids, weights = side.inputs(traffic)
        handle = buffer.low_latency_dispatch(x, ids, max_tokens, side.experts)[2]
        staging = buffer.get_next_low_latency_combine_buffer(handle)
        staging.copy_(side.expert_rows(traffic))
        combined = buffer.low_latency_combine(staging * 0, ids, weights, handle, zero_copy=True)[0]
        side.check_sums(traffic, combined, folded, unfolded=True)
        assert handle._mode._combine_in.in_place == in_place
        return staging.data_ptr()

    def check(side):
        assert len({pair(side, seed, most) for seed, most in enumerate([10, 10, 4])}) == 1
        pair(side, 3, 200, in_place=False)  # Too large for the area that the first has made.

    team = new_ranks(4, device, nodes=nodes)
    folded = nodes > 1 and nodes_of(team)
    run(team, check)


def test_any_other_call_first_runs_the_hooks_that_are_due(two):
    def check(side):
        traffic = side.padded(0)
        (rows, *_, hook), _ = start(side, traffic, return_recv_hook=True)
        side.normal_round(side.traffic(1, "by_token"))
        hook()
        side.check_rows(traffic, rows)

    run(two, check)


def test_a_shape_that_outgrows_the_buffer_warns_and_leaves_its_inputs_free(two):
    def check(side):
        buffer = side.new_buffer(0, side.hint(), True)
        shape = dataclasses.replace(side.shape, max_tokens=1000)
        traffic = side.padded(0, tokens=1000, shape=shape)
        (x, ids, weights), y = side.inputs(traffic), side.expert_rows(traffic)
        options = {"return_recv_hook": True}
        with pytest.warns(RuntimeWarning, match="num_rdma_bytes is too little for 1000 tokens"):
            rows, _, handle, _, hook = buffer.low_latency_dispatch(
                x, ids, 1000, side.experts, use_fp8=False, **options
            )
        x.zero_()
        hook()
        side.check_rows(traffic, rows)
        combined, _, hook = buffer.low_latency_combine(y, ids, weights, handle, **options)
        y.zero_()
        hook()
        side.check_sums(traffic, combined, unfolded=True)
        side.barrier()
        buffer.destroy()

    run(two, check)


def test_a_call_with_a_hook_waits_for_nobody_and_two_may_be_outstanding(ranks):
    def check(side):
        traffics = [side.padded(seed, format="fp8") for seed in (5, 6)]
        for rank in (0, 1):  # Rank 0 has sent both before any other rank sends.
            if min(side.rank, 1) == rank:
                started = [start(side, each, return_recv_hook=True) for each in traffics]
            side.barrier()
        with fails("busy", "depth"):
            start(side, traffics[0], return_recv_hook=True)
        combines = []
        for traffic, (results, arguments) in zip(traffics, started, strict=True):
            results[4]()
            results[4]()  # Does nothing.
            side.check_rows(traffic, results[0])
            combines.append(side.buffer.low_latency_combine(*arguments, return_recv_hook=True))
        for traffic, (combined, _, hook) in reversed([*zip(traffics, combines, strict=True)]):
            hook()
            side.check_sums(traffic, combined, unfolded=True)

    run(ranks, check)


def test_statistics_accumulate_in_place(ranks):
    def check(side):
        counts, wanted = side.zeros(2 * LOCAL)[::2], 0
        for seed, hooked in enumerate([False, True], 7):
            traffic = side.padded(seed)
            options = {"cumulative_local_expert_recv_stats": counts, "return_recv_hook": hooked}
            hook = start(side, traffic, **options)[0][4]
            if hooked:
                same("counts before the hook", counts, wanted)
                hook()
            wanted = wanted + traffic.arrivals(side.rank).counts
            same("counts", counts, wanted)

    run(ranks, check)


def test_waits_are_charged_to_the_late_rank(ranks, device):
    late, on_gpu = len(ranks.workers) - 1, device == "cuda"

    def dispatch(side):
        side.waits = side.zeros(2, side.ranks, dtype=torch.int64) + 1
        _, side.arguments = start(side, side.padded(9), dispatch_wait_recv_cost_stats=side.waits[0])

    def combine(side):
        side.buffer.low_latency_combine(*side.arguments, combine_wait_recv_cost_stats=side.waits[1])
        return side.waits.tolist()

    def join(side):
        side.low_latency_round(side.padded(0))
        return side.buffer._transport.group.name

    ranks.name = run(ranks, join)[0]
    for call in (dispatch, combine):
        early = ranks.without(late).start(lambda me, call=call: call(me.side))
        ranks.until_waiting_for(late)
        time.sleep(0.3 * on_gpu)  # Ranks that take turns on a GPU must each see that it is last.
        run(ranks.only(late), call)
        results = early.result()
    for waits in np.array(results).reshape(-1, late + 1):
        assert waits[late] > 1 and (waits[:late] == 1).all()


def test_dropped_handles_are_used_again(two):
    def check(side):
        traffic, slots = side.padded(0), set()
        gc.disable()  # Results must not wait for the collector of cycles.
        try:
            for _ in range(40):
                (*_, handle, _, hook), arguments = start(side, traffic, return_recv_hook=True)
                hook()
                side.buffer.low_latency_combine(*arguments, return_recv_hook=True)[2]()
                slots.add(handle._id % 65536)
        finally:
            gc.enable()
        assert len(slots) < 20

    run(two, check)


@pytest.mark.gpu
def test_the_pair_launches_only_two_kernels(lasting):
    def check(side):
        traffic = side.padded(0, tokens=4, format="fp8")
        _, (rows, ids, weights, _) = start(side, traffic)
        x = side.inputs(traffic)[0]
        side.barrier()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            handle = side.buffer.low_latency_dispatch(x, ids, MAX_TOKENS, side.experts)[2]
            side.buffer.low_latency_combine(rows, ids, weights, handle)
            side.finish()
        names = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
        assert names == ["xpd_dispatch_in_lines", "xpd_combine_in_lines"]

    run(lasting.first(2, "cuda"), check)

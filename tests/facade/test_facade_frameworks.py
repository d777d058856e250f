"""The calls that vLLM and SGLang make: each argument in their position or under their keyword."""

import inspect
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from facade_tools import HIDDEN, MAX_TOKENS, NVL_BYTES, TOP_K, aligned, expanded, run, same

from expertd.deep_ep import Buffer, Config, ElasticBuffer
from harness.pool import TIMEOUT

# The engines themselves run on the CPU in tests/engines. These add what only a GPU has.
gpu_only = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])


class Microbatch:
    """Tensors at fixed addresses, as a graph needs them, and checks of what a layer returned."""

    def __init__(self, side, make, seed):
        self._side, self._make = side, make
        self.traffic = make(seed)
        self.x, self.ids, self.weights = side.inputs(self.traffic)
        self.y = side.expert_rows(self.traffic)

    def load(self, seed):
        new = Microbatch(self._side, self._make, seed)
        for name in ("x", "ids", "weights", "y"):
            for old, fresh in zip(*(parts(getattr(b, name)) for b in (self, new)), strict=True):
                old.copy_(fresh)
        self.traffic = new.traffic

    def check(self, rows, combined):
        self._side.check_rows(self.traffic, rows)
        padded = self.traffic.output(0).layout == "by_expert_padded"
        traffic = self.traffic.but(weighted=self.traffic.output(0).layout == "by_token")
        self._side.check_sums(traffic, combined, unfolded=padded)


def parts(rows):
    return rows if isinstance(rows, tuple) else (rows,)


def read(rows):
    """What the experts would see at this point in the stream."""
    return tuple(part.clone() for part in rows) if isinstance(rows, tuple) else rows.clone()


def check_replays(side, batches, step):
    replay = side.replays(step)
    for seed in (20, 30):
        for number, batch in enumerate(batches):
            batch.load(seed + number)
        for batch, results in zip(batches, replay(), strict=True):
            batch.check(*results)


def in_turns(side, layer, batches):
    """Two threads, of which one runs at a time. `switch(hook)` has the other call that hook."""
    turns, hooks = [threading.Semaphore(1), threading.Semaphore(0)], []
    stream = torch.cuda.current_stream() if side.on_gpu else None

    def thread(number):
        def resume():
            assert turns[number].acquire(timeout=TIMEOUT)
            while hooks:
                hooks.pop()()

        def switch(*hook):
            hooks.extend(hook)
            turns[1 - number].release()
            resume()

        with torch.inference_mode(), side.stream(stream):
            resume()
            results = layer(batches[number], switch)
            turns[1 - number].release()
            return results

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(thread, range(2)))


def test_vllm_low_latency(ranks):
    def check(side):
        hint = Buffer.get_low_latency_rdma_size_hint(
            num_max_dispatch_tokens_per_rank=MAX_TOKENS,
            hidden=HIDDEN,
            num_ranks=side.ranks,
            num_experts=side.experts,
        )
        for shrink, format in [(False, "fp8"), (True, "plain")]:
            buffer = Buffer(
                group=side.group,
                num_nvl_bytes=NVL_BYTES,
                num_rdma_bytes=hint,
                low_latency_mode=True,
                num_qps_per_rank=3,
                explicitly_destroy=True,
                allow_nvlink_for_low_latency_mode=True,
                allow_mnnvl=False,
                enable_shrink=shrink,
                **side.where,
            )
            assert weakref.ref(buffer)() is buffer
            with_microbatches(side, buffer, format)
            buffer.destroy()

    def with_microbatches(side, buffer, format):
        def layer(batch, switch):
            rows, _, handle, _, hook = buffer.low_latency_dispatch(
                batch.x,
                batch.ids,
                MAX_TOKENS,
                side.experts,
                use_fp8=format == "fp8",
                round_scale=False,
                use_ue8m0=False,
                async_finish=False,
                return_recv_hook=True,
            )
            switch(hook)
            rows, out = read(rows), torch.empty_like(batch.x)
            _, _, hook = buffer.low_latency_combine(
                batch.y,
                batch.ids,
                batch.weights,
                handle,
                async_finish=False,
                zero_copy=False,
                return_recv_hook=True,
                out=out,
            )
            switch(hook)
            return rows, out

        batches = [Microbatch(side, lambda s: padded(side, s, format), seed) for seed in range(2)]
        check_replays(side, batches, lambda: in_turns(side, layer, batches))
        if buffer.enable_shrink:
            status = side.zeros(side.ranks) + 1
            buffer.low_latency_query_mask_buffer(status)
            assert not status.any()
            buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()
            buffer.low_latency_clean_mask_buffer()
            batches[0].check(*layer(batches[0], lambda hook: hook()))
        side.barrier()

    run(ranks, check)


def padded(side, seed, format):
    return side.padded(seed, tokens=[MAX_TOKENS - r for r in range(side.ranks)], format=format)


def test_vllm_high_throughput(ranks):
    def check(side):
        buffer = Buffer(
            group=side.group,
            num_nvl_bytes=NVL_BYTES,
            num_rdma_bytes=0,
            low_latency_mode=False,
            num_qps_per_rank=1,
            explicitly_destroy=True,
            **side.where,
        )
        Buffer.set_num_sms(20)
        transfers = torch.cuda.Stream() if side.on_gpu else None

        def on_transfers(switch, call):
            """With microbatches, a call is made on a second stream, after a captured event."""
            if switch is None:
                *results, event = call(None, True)
                assert event.event is not None
                event.current_stream_wait()
                return results
            previous = buffer.capture()
            switch()
            with side.stream(transfers):
                *results, event = call(previous, False)
                done = buffer.capture()
            assert event.event is None
            done.current_stream_wait()
            return results

        def layer(batch, switch):
            def dispatch(previous, asynchronous):
                by_rank, by_node, by_expert, flags, _ = buffer.get_dispatch_layout(
                    topk_idx=batch.ids,
                    num_experts=side.experts,
                    previous_event=previous,
                    async_finish=False,
                    allocate_on_comm_stream=False,
                )
                return buffer.dispatch(
                    x=batch.x,
                    handle=None,
                    num_tokens_per_rank=by_rank,
                    num_tokens_per_rdma_rank=by_node,
                    is_token_in_rank=flags,
                    num_tokens_per_expert=by_expert,
                    topk_idx=batch.ids,
                    topk_weights=batch.weights,
                    expert_alignment=1,
                    config=Buffer.get_dispatch_config(side.ranks),
                    previous_event=previous,
                    async_finish=asynchronous,
                    allocate_on_comm_stream=False,
                )

            def combine(previous, asynchronous):
                return buffer.combine(
                    x=batch.y,
                    handle=handle,
                    topk_weights=None,
                    config=Buffer.get_combine_config(side.ranks),
                    previous_event=previous,
                    async_finish=asynchronous,
                    allocate_on_comm_stream=False,
                )

            rows, ids, weights, counts, handle = on_transfers(switch, dispatch)
            assert counts == batch.traffic.arrivals(side.rank).counts.tolist()
            side.check_choices(batch.traffic, ids, weights)
            return read(rows), on_transfers(switch, combine)[0]

        batches = [
            Microbatch(side, lambda s, f=format: side.traffic(s, "by_token", format=f), seed)
            for seed, format in enumerate(["plain", "prequantised"])
        ]
        batches[0].check(*layer(batches[0], None))
        for batch, results in zip(batches, in_turns(side, layer, batches), strict=True):
            batch.check(*results)
        buffer.destroy()

    run(ranks, check)


@gpu_only
def test_sglang_serves_both_modes_with_one_buffer(ranks):
    def check(side):
        tuned = Config(**{"num_sms": Buffer.num_sms, "num_max_nvl_chunked_send_tokens": 16})
        configs = tuned, Buffer.get_combine_config(side.ranks)
        nvl = max(each.get_nvl_buffer_size_hint(2 * HIDDEN, side.ranks) for each in configs)
        rdma = max(
            Buffer.get_low_latency_rdma_size_hint(MAX_TOKENS, HIDDEN, side.ranks, side.experts),
            *(each.get_rdma_buffer_size_hint(2 * HIDDEN, side.ranks) for each in configs),
        )
        assert "use_fabric" in inspect.signature(Buffer.__init__).parameters
        options = {"num_qps_per_rank": 20, "allow_mnnvl": True, "use_fabric": True}
        buffer = Buffer(side.group, nvl, rdma, low_latency_mode=True, **options, **side.where)
        assert buffer.group_size == side.ranks and buffer.low_latency_mode

        def prefill(seed, asynchronous, alignment):
            batch = Microbatch(
                side,
                lambda s: side.traffic(s, "by_token", format="prequantised", given_words=2),
                seed,
            )
            streams = {"async_finish": asynchronous, "allocate_on_comm_stream": asynchronous}
            previous = Buffer.capture() if asynchronous else None
            by_rank, by_node, by_expert, flags, previous = buffer.get_dispatch_layout(
                batch.ids, side.experts, previous_event=previous, **streams
            )
            rows, ids, weights, counts, handle, event = buffer.dispatch(
                batch.x,
                topk_idx=batch.ids,
                topk_weights=batch.weights,
                num_tokens_per_rank=by_rank,
                num_tokens_per_rdma_rank=by_node,
                is_token_in_rank=flags,
                num_tokens_per_expert=by_expert,
                previous_event=previous,
                expert_alignment=alignment,
                config=configs[0],
                **streams,
            )
            if asynchronous:
                event.current_stream_wait()
            assert counts == aligned(batch.traffic.arrivals(side.rank).counts, alignment)
            side.check_choices(batch.traffic, ids, weights)
            previous = Buffer.capture() if asynchronous else None
            combined, _, event = buffer.combine(
                batch.y, handle, previous_event=previous, config=configs[1], **streams
            )
            if asynchronous:
                event.current_stream_wait()
            batch.check(rows, combined)

        def decode(batches, hooked):
            """Both batches are sent before either is received."""
            how = {"async_finish": not hooked, "return_recv_hook": hooked}
            scales = {"use_fp8": True, "round_scale": True, "use_ue8m0": True}
            sent = [
                buffer.low_latency_dispatch(b.x, b.ids, MAX_TOKENS, side.experts, **how, **scales)
                for b in batches
            ]
            returning = []
            for batch, (rows, _, handle, event, hook) in zip(batches, sent, strict=True):
                hook() if hooked else event.current_stream_wait()
                rows = read(rows)
                results = buffer.low_latency_combine(
                    x=batch.y, topk_idx=batch.ids, topk_weights=batch.weights, handle=handle, **how
                )
                returning.append((rows, *results))
            for _, _, event, hook in returning:
                hook() if hooked else event.current_stream_wait()
            return [each[:2] for each in returning]

        batches = [Microbatch(side, lambda s: padded(side, s, "fp8_ue8m0"), n) for n in range(2)]
        for both in (True, False):
            prefill(both, both, 128 if both else 1)
            buffer.clean_low_latency_buffer(MAX_TOKENS, HIDDEN, side.experts)
            check_replays(side, batches, lambda hooked=both: decode(batches, hooked))
        side.barrier()

    run(ranks, check)


def elastic_traffic(side, expand, blocks, alignment, most):
    def make(seed):
        fields = {"tokens": [max(most - r, 0) for r in range(side.ranks)], "format": "prequantised"}
        if expand:
            return expanded(side, seed, alignment, blocks, **fields)
        output = {} if blocks else {"capacity": side.ranks * most}
        return side.traffic(seed, "by_token", output=output, **fields)

    return make


def check_elastic(side, layer, expand, blocks, alignment=1, most=MAX_TOKENS):
    batch = Microbatch(side, elastic_traffic(side, expand, blocks, alignment, most), 0)

    def step():
        return [layer(batch, expand, blocks, alignment, most)]

    def check(rows, combined, counts, by_rank, by_expert):
        Microbatch.check(batch, rows, combined)
        at = batch.traffic.arrivals(side.rank)
        assert counts == aligned(at.counts, alignment) * blocks
        assert by_rank[-1] == at.tokens
        if expand:
            same("ends of the experts", by_expert, at.offsets + at.counts)

    batch.check = check
    check(*step()[0]) if blocks else check_replays(side, [batch], step)


def reads_of(handle):
    totals = handle.psum_num_recv_tokens_per_scaleup_rank, handle.psum_num_recv_tokens_per_expert
    return handle.num_recv_tokens_per_expert_list, *read(totals)


@gpu_only
def test_vllm_elastic(ranks):
    def check(side):
        buffer = ElasticBuffer(
            group=side.group,
            num_max_tokens_per_rank=MAX_TOKENS,
            hidden=HIDDEN,
            num_topk=TOP_K,
            use_fp8_dispatch=True,
            allow_hybrid_mode=False,
            prefer_overlap_with_compute=False,
            allow_multiple_reduction=True,
            num_cpu_timeout_secs=300,
            num_gpu_timeout_secs=100,
            explicitly_destroy=True,
            **side.where,
        )
        assert buffer.get_theoretical_num_sms(num_experts=side.experts, num_topk=TOP_K) >= 4

        def layer(batch, expand, blocks, _, most):
            rows, _, _, handle, event = buffer.dispatch(
                x=batch.x,
                topk_idx=batch.ids,
                topk_weights=batch.weights,
                num_experts=side.experts,
                num_max_tokens_per_rank=most,
                do_expand=expand,
                do_cpu_sync=blocks,
                async_with_compute_stream=False,
            )
            assert event.event is None
            combined, _, event = buffer.combine(
                x=batch.y,
                handle=handle,
                topk_weights=None,
                async_with_compute_stream=True,
                allocate_on_comm_stream=True,
            )
            event.current_stream_wait()
            return rows, combined, *reads_of(handle)

        check_elastic(side, layer, expand=True, blocks=True)
        check_elastic(side, layer, expand=False, blocks=False, most=4)
        buffer.destroy()

    run(ranks, check)


@gpu_only
def test_sglang_elastic(ranks):
    def check(side):
        buffer = ElasticBuffer(
            side.group,
            num_max_tokens_per_rank=MAX_TOKENS,
            hidden=HIDDEN,
            num_topk=TOP_K,
            use_fp8_dispatch=True,
            allow_hybrid_mode=False,
            sl_idx=0,
            prefer_overlap_with_compute=False,
            **side.where,
        )
        assert buffer.num_bytes > 0
        sms = buffer.get_theoretical_num_sms(side.experts, TOP_K)
        tuning = {"num_sms": sms, "num_qps": buffer.get_theoretical_num_qps(sms)}

        def layer(batch, expand, blocks, alignment, most):
            rows, _, weights, handle, event = buffer.dispatch(
                batch.x,
                topk_idx=batch.ids,
                topk_weights=batch.weights,
                num_experts=side.experts,
                num_max_tokens_per_rank=most,
                expert_alignment=alignment,
                use_tma_aligned_col_major_sf=True,
                do_cpu_sync=blocks,
                do_expand=expand,
                **tuning,
            )
            assert event.event is None
            combined = buffer.combine(batch.y, handle=handle, topk_weights=weights, **tuning)[0]
            return rows, combined, *reads_of(handle)

        check_elastic(side, layer, expand=False, blocks=True, alignment=128)
        check_elastic(side, layer, expand=True, blocks=False, alignment=16)
        side.barrier()

    run(ranks, check)

"""Input is converted where that is exact, and otherwise refused by name before anything is sent."""

import pytest
import torch
from facade_tools import HIDDEN, MAX_TOKENS, NVL_BYTES, TOP_K, run

from expertd import deep_ep
from harness.rank import fails, refused_by

SIDE_BRANCHES = {
    "dispatch": "use_nvfp4 x_global_scale",
    "low_latency_dispatch": "topk_weights",
    "low_latency_combine": "overlap packed_recv_count comp_signal block_m threshold num_sms "
    "src_signals src_signal_expect_value",
}


def refused(call, good, changes):
    """Each change is an argument's name, its bad value, and any others that make it bad."""
    for name, value, *more in changes:
        with refused_by(call.__self__, name):
            call(**good | {name: value} | dict(more))


def bad_inputs(x, ids):
    return [
        ("x", x.float()),
        ("x", x.view(torch.int16)),
        ("x", x.flatten()),
        ("x", x.to("meta")),
        ("x", x.to_sparse()),
        ("x", None),
        ("topk_idx", ids.float()),
        ("topk_idx", ids[1:]),
        ("topk_idx", ids.repeat(1, 9)),
        ("topk_idx", ids.tolist()),
    ]


def test_exact_conversions(two):
    def check(side):
        for layout in ("by_token", "by_expert_padded"):
            traffic = (
                side.traffic(0, layout, 5) if layout == "by_token" else side.padded(0, tokens=5)
            )
            traffic = traffic.but(weights=[w.astype("f2").astype("f4") for w in traffic.weights])
            x, ids, weights = side.inputs(traffic)
            x = torch.nn.Parameter(x.T.contiguous().T)
            ids, weights = ids.to("cpu", torch.int16), weights.T.contiguous().T.half()
            y = side.expert_rows(traffic).repeat_interleave(2, -1)[..., ::2]
            if layout == "by_token":
                rows, *choices, _, handle, _ = side.dispatch(x, ids, weights)
                side.check_choices(traffic, *choices)
                combined = side.buffer.combine(y, handle)[0]
            else:
                rows, _, handle, _, _ = side.buffer.low_latency_dispatch(
                    x, ids, MAX_TOKENS, side.experts, use_fp8=False
                )
                combined = side.buffer.low_latency_combine(y, ids, weights, handle)[0]
            side.check_rows(traffic, rows)
            side.check_sums(traffic, combined, unfolded=layout != "by_token")

    run(two, check)


def test_low_latency_refusals(two):
    def check(side):
        buffer, traffic = side.buffer, side.padded(0, tokens=MAX_TOKENS)
        (x, ids, weights), y = side.inputs(traffic), side.expert_rows(traffic)
        most = "num_max_dispatch_tokens_per_rank"
        good = {"x": x, "topk_idx": ids, most: MAX_TOKENS, "num_experts": side.experts}
        handle = buffer.low_latency_dispatch(**good)[2]
        changes = [
            (most, MAX_TOKENS - 1),
            (most, float(MAX_TOKENS)),
            (most, MAX_TOKENS, ("x", x.repeat(2, 1)), ("topk_idx", ids.repeat(2, 1))),
            ("num_experts", 7),
            ("use_ue8m0", True),
            ("async_finish", True, ("return_recv_hook", True)),
            ("cumulative_local_expert_recv_stats", side.zeros(3).long()),
            ("cumulative_local_expert_recv_stats", side.zeros(1).expand(3)),
            ("dispatch_wait_recv_cost_stats", side.zeros(2, 2).long()),
        ]
        if side.rank == 0:  # The other rank makes none of these calls, and is none the worse.
            refused(buffer.low_latency_dispatch, good, bad_inputs(x, ids) + changes)
        good = {"x": y, "topk_idx": ids, "topk_weights": weights, "handle": handle}
        changes = [
            ("x", y[:, 1:]),
            ("x", y.half()),
            ("topk_idx", ids[:, 1:]),
            ("topk_weights", weights.double()),
            ("topk_weights", weights.T.contiguous()),
            ("handle", tuple(handle)),
            ("out", x.float()),
            ("out", x[1:]),
            ("zero_copy", True),
            ("use_logfmt", True, ("zero_copy", True)),
            ("async_finish", True, ("return_recv_hook", True)),
            ("combine_wait_recv_cost_stats", side.zeros(2)),
        ]
        if side.rank == 0:
            refused(buffer.low_latency_combine, good, changes)
        side.check_sums(traffic, buffer.low_latency_combine(**good)[0], unfolded=True)

    run(two, check)


@pytest.mark.parametrize("version", [1, 2])
def test_dispatch_and_combine_refusals(two, version):
    def check(side):
        traffic = side.traffic(0, "by_token", MAX_TOKENS)
        (x, ids, weights), y = side.inputs(traffic), side.expert_rows(traffic)
        fp8, scales = x.to(torch.float8_e4m3fn), side.zeros(MAX_TOKENS, 5)
        good = {"x": x, "topk_idx": ids, "topk_weights": weights}
        changes = [
            ("x", (x, scales)),
            ("x", (fp8, scales.long())),
            ("x", (fp8, scales[1:])),
            ("x", (fp8,)),
            ("topk_weights", weights.double()),
            ("expert_alignment", 0),
        ]
        if version == 1:
            buffer = side.buffer
            _, _, by_expert, flags, _ = buffer.get_dispatch_layout(ids, side.experts)
            good |= {"is_token_in_rank": flags, "num_tokens_per_expert": by_expert}
            changes += [
                ("is_token_in_rank", None),
                ("is_token_in_rank", flags.int()),
                ("num_tokens_per_expert", by_expert[1:]),
                ("topk_weights", None),
                ("num_worst_tokens", 5, ("topk_idx", None), ("topk_weights", None)),
                ("config", 20),
                ("previous_event", 1),
                ("allocate_on_comm_stream", True),
            ]
        else:
            buffer = side.elastic
            good["num_experts"] = side.experts
            changes += [
                ("num_experts", None),
                ("num_max_tokens_per_rank", MAX_TOKENS - 1),
                ("previous_event", buffer.capture()),
            ]
        if not side.on_gpu:
            changes += [("topk_idx", ids + side.experts), ("topk_idx", ids - 9)]
        handle = buffer.dispatch(**good)[-2]
        refused(buffer.dispatch, good, [*bad_inputs(x, ids), *changes, ("handle", handle)])
        with refused_by(buffer, "x", "handle"):
            buffer.dispatch(x[1:], handle=handle)
        with refused_by(buffer, "x", "float16"):
            buffer.dispatch(x.half(), handle=handle)
        changes = [
            ("x", y[1:]),
            ("x", y.float()),
            ("x", y.half()),
            ("bias", x.half()),
            ("handle", None),
            ("bias", x[1:]),
            ("bias", (x, x, x)),
            ("topk_weights", side.zeros(len(y) + 1, TOP_K).float()),
        ]
        refused(buffer.combine, {"x": y, "handle": handle}, changes)
        side.check_sums(traffic, buffer.combine(y, handle)[0])

    run(two, check)


def test_an_id_out_of_range_is_reported(two):
    def check(side):
        x, ids, _ = side.inputs(side.padded(0, tokens=3))
        side.low_latency_round(side.padded(0))
        with refused_by(side.buffer, 99, "retry"):
            for each in (ids * 0 + 99, ids):  # On a GPU, the next call reports it.
                side.buffer.low_latency_dispatch(x, each, MAX_TOKENS, side.experts)
                side.finish()
        side.low_latency_round(side.padded(1))

    run(two, check)


def test_after_a_refusal_no_mode_of_the_buffer_sends_until_it_retries(two):
    def check(side):
        x, ids, _ = side.inputs(side.padded(0, tokens=3))
        if side.rank == 0:
            with fails("invalid", "x", "retry"):
                side.buffer.low_latency_dispatch(x.float(), ids, MAX_TOKENS, side.experts)
            with refused_by(side.buffer, "an earlier call was refused", "float32", "retry"):
                side.normal_round(side.traffic(0, "by_token"))
        side.low_latency_round(side.padded(1))

    run(two, check)


def test_keywords_of_side_branches_are_refused_by_name(ranks):
    def check(side):
        for method, keywords in SIDE_BRANCHES.items():
            for keyword in keywords.split():
                with refused_by(side.buffer, keyword, method, status="unsupported"):
                    getattr(side.buffer, method)(None, None, None, None, **{keyword: True})
        with refused_by(side.elastic, "use_nvfp4", status="unsupported"):
            side.elastic.dispatch(None, use_nvfp4=True)

    run(ranks, check)


def test_misuse_of_a_buffer(two):
    def check(side):
        with fails("invalid", "group"):
            deep_ep.Buffer(None)
        with fails("invalid", "num_nvl_bytes"):
            side.new_buffer(-1)
        with fails("mismatch", "num_nvl_bytes", "rank 1"):
            side.new_buffer(NVL_BYTES + side.rank)

        empty, traffic = side.new_buffer(), side.traffic(0, "by_token")
        with refused_by(empty, "num_nvl_bytes", status="no_memory"):
            side.normal_round(traffic, empty)
        with refused_by(empty, "low_latency_mode"):
            side.low_latency_round(side.padded(0), empty)
        with fails("invalid", "enable_shrink"):
            empty.low_latency_clean_mask_buffer()
        with fails("invalid", "another buffer"):
            empty.combine(side.expert_rows(traffic), side.normal_round(traffic))
        empty.destroy()
        empty.destroy()
        with fails("invalid", "destroyed"):
            side.normal_round(traffic, empty)

    run(two, check)


@pytest.mark.parametrize("what", ["hidden", "top_k", "experts", "dtype", "fp8"])
def test_ranks_that_disagree_on_a_call_are_told_in_what(lasting, what):
    def check(side):
        buffer, differs = side.new_buffer(0, side.hint(), True), {what: side.rank}.get
        x, ids, _ = side.inputs(side.padded(0))
        x = x[:, : HIDDEN - differs("hidden", 0)].to(torch.float16 if differs("dtype") else x.dtype)
        ids, experts = ids[:, differs("top_k", 0) :], side.experts + 2 * differs("experts", 0)
        with fails("mismatch", "ranks disagree", what):
            buffer.low_latency_dispatch(x, ids, MAX_TOKENS, experts, use_fp8=differs("fp8", 0))
        side.barrier()
        buffer.destroy()

    run(lasting.first(2, "cpu"), check)


@pytest.mark.gpu
def test_what_cannot_be_captured_is_refused(lasting):
    def check(side):
        traffic = side.traffic(0, "by_token", 3)
        x, ids, weights = side.inputs(traffic)
        side.normal_round(traffic)
        side.low_latency_round(side.padded(0))
        on_host = ids.cpu()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            with refused_by(side.buffer, "num_worst_tokens"):
                side.dispatch(x, ids, weights)
            with refused_by(side.buffer, "topk_idx", "cpu"):
                side.buffer.low_latency_dispatch(x, on_host, MAX_TOKENS, side.experts)
        side.normal_round(traffic)

    run(lasting.first(2, "cuda"), check)

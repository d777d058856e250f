"""FP16 rows, and tensors that only wrap their values."""

import dataclasses

import numpy as np
import pytest
import torch
from facade_tools import MAX_TOKENS, NVL_BYTES, expanded, run, same
from torch.distributed import _functional_collectives as collectives
from torch.utils._pytree import tree_map_only

from harness.rank import refused_by


def half(side):
    return dataclasses.replace(side.shape, dtype="float16")


def test_fp16_rows_in_both_modes(two):
    def check(side):
        buffer = side.new_buffer(NVL_BYTES, side.hint(), True)
        traffic = side.traffic(0, "by_token", shape=half(side))
        handle = side.normal_round(traffic, buffer)
        side.check_rows(traffic, buffer.dispatch(side.inputs(traffic)[0], handle)[0])
        with refused_by(buffer, "x", "bfloat16", "float16"):
            buffer.combine(side.expert_rows(traffic).bfloat16(), handle)

        side.low_latency_round(side.padded(1, shape=half(side)), buffer)
        traffic = side.padded(2, shape=half(side), format="fp8")
        x, ids, weights = side.inputs(traffic)
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, MAX_TOKENS, side.experts)
        side.check_rows(traffic, rows)
        staging, out = buffer.get_next_low_latency_combine_buffer(handle), torch.empty_like(x)
        staging.copy_(side.expert_rows(traffic))
        buffer.low_latency_combine(staging, ids, weights, handle, zero_copy=True, out=out)
        side.check_sums(traffic, out, unfolded=True)
        side.barrier()
        buffer.destroy()

    run(two, check)


def test_fp16_rows_beside_bf16_in_an_elastic_buffer(two):
    def check(side):
        buffer = side.new_elastic(num_bytes=64 << 20)
        for shape in (half(side), side.shape, half(side)):
            traffic = expanded(side, 0, 4, shape=shape)
            rows, _, weights, handle, _ = buffer.dispatch(
                *side.inputs(traffic), num_experts=side.experts, expert_alignment=4, do_expand=True
            )
            side.check_rows(traffic, rows)
            bias = side.tensor(traffic.biases(side.rank, 1)[0])
            combined, back, _ = buffer.combine(side.expert_rows(traffic), handle, weights, bias)
            side.check_sums(traffic.but(weighted=False), combined, biases=1)
            same("weights", back, np.nan_to_num(traffic.weights[side.rank]))
        side.barrier()
        buffer.destroy()

    run(two, check)


class Lazy(torch.Tensor):
    """Has no memory of its own, and gives its values to any operation."""

    @staticmethod
    def __new__(cls, values):
        made = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=values.device
        )
        made.values_held = values
        return made

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        if function is torch.ops.aten.detach.default:
            return cls(arguments[0].values_held)
        plain = tree_map_only(cls, lambda each: each.values_held, (arguments, keywords or {}))
        return function(*plain[0], **plain[1])


def from_a_collective(side, tensor):
    """The result of a sum over the ranks, which holds each one's tensor in a part of its own."""
    parts = tensor.new_full((side.ranks, 1 << 16), -0.0)  # Adding +0 would change a -0.
    parts[side.rank, : tensor.numel()] = tensor.flatten()
    total = collectives.all_reduce(parts, "sum", side.group)
    result = total[side.rank, : tensor.numel()].view(tensor.shape)
    assert isinstance(result, collectives.AsyncCollectiveTensor) and not result.completed
    return result


@pytest.mark.parametrize("kind", ["collective", "other"])
def test_wrapper_subclasses_are_taken_as_input(two, kind):
    def check(side):
        def wrap(*tensors):
            return [Lazy(t) if kind == "other" else from_a_collective(side, t) for t in tensors]

        buffer, traffic = side.buffer, side.traffic(0, "by_token", 5)
        rows, ids, weights, _, handle, event = side.dispatch(
            *wrap(*side.inputs(traffic)), previous_event=buffer.capture(), async_finish=True
        )
        event.current_stream_wait()
        side.check_rows(traffic, rows)
        side.check_choices(traffic, ids, weights)
        side.check_sums(traffic, buffer.combine(*wrap(side.expert_rows(traffic)), handle)[0])

        rows, _, _, handle, _ = side.elastic.dispatch(
            *wrap(*side.inputs(traffic)), num_experts=side.experts, do_handle_copy=False
        )
        side.check_rows(traffic, rows)
        side.check_sums(traffic, side.elastic.combine(*wrap(side.expert_rows(traffic)), handle)[0])

        traffic = side.padded(1, tokens=5)
        x, ids, weights, y = wrap(*side.inputs(traffic), side.expert_rows(traffic))
        rows, _, handle, _, _ = buffer.low_latency_dispatch(
            x, ids, MAX_TOKENS, side.experts, use_fp8=False
        )
        side.check_rows(traffic, rows)
        with refused_by(buffer, "out", type(x).__name__):
            buffer.low_latency_combine(y, ids, weights, handle, out=x)
        combined = buffer.low_latency_combine(y, ids, weights, handle)[0]
        side.check_sums(traffic, combined, unfolded=True)

    run(two, check)


def test_a_wrapper_with_no_plain_values_is_refused_by_name(lasting):
    def check(side):
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.tensor import DTensor, Partial

        x, ids, _ = side.inputs(side.padded(0, tokens=5))
        partial = DTensor.from_local(x, DeviceMesh.from_group(side.group, "cpu"), [Partial()])
        fake = torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True).from_tensor(x)
        for bad in (partial, fake):
            with refused_by(side.buffer, "x", type(bad).__name__):
                side.buffer.low_latency_dispatch(bad, ids, MAX_TOKENS, side.experts)

    run(lasting.first(2, "cpu"), check)

"""Constructing a buffer, its memory, its hints, its events and its streams."""

import dataclasses
import gc
import os
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from facade_tools import HIDDEN, MAX_TOKENS, run

import expertd
from expertd import deep_ep
from expertd.deep_ep import Buffer, Config, EventHandle, EventOverlap
from harness.pool import until
from harness.rank import fails

MIB = 1 << 20


def test_exports():
    assert deep_ep.topk_idx_t is torch.int64 and deep_ep.__version__.startswith("2.1.0+")
    assert (deep_ep.utils.EventHandle, deep_ep.utils.EventOverlap) == (EventHandle, EventOverlap)
    assert all(isinstance(each, type) for each in (Config, deep_ep.ElasticBuffer, deep_ep.EPHandle))
    assert deep_ep.utils.__path__
    assert Buffer.is_sm90_compiled() is True


def test_num_sms_is_a_class_attribute_and_even(monkeypatch):
    assert Buffer.num_sms == 20
    monkeypatch.setattr(Buffer, "num_sms", 20)
    Buffer.set_num_sms(8)
    with fails("invalid", "new_num_sms", 7):
        Buffer.set_num_sms(7)
    assert Buffer.num_sms == 8


@pytest.mark.parametrize("count", [1, 2, 3, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160, 256])
def test_hints_cover_any_number_of_ranks(count):
    for config in (Buffer.get_dispatch_config(count), Buffer.get_combine_config(count)):
        nvl = config.get_nvl_buffer_size_hint(2 * 7168, count)
        rdma = config.get_rdma_buffer_size_hint(2 * 7168, count)
        assert nvl % 128 == rdma % 128 == 0 and (rdma > 0) == (count > 8)
    shape = {"ranks": count, "node_ranks": min(count, 8), "experts": 8 * count, "top_k": 8}
    tokens = min(16384, (1 << 19) // count)
    budget = {"folded_only": True, "memory_budget": nvl}
    assert expertd.group_bytes(hidden=7168, max_tokens=tokens, **shape, **budget) <= nvl

    hint = Buffer.get_low_latency_rdma_size_hint(128, 7168, count, 8 * count)
    assert hint % 128 == 0 and hint >= expertd.group_bytes(hidden=7168, max_tokens=128, **shape)


@pytest.mark.parametrize(
    "tokens, hidden, count, experts", [(128, 7168, 8, 256), (2048, 5120, 16, 448)]
)
def test_the_low_latency_hint_is_near_what_is_needed(tokens, hidden, count, experts):
    shape = {"ranks": count, "experts": experts, "hidden": hidden, "max_tokens": tokens}
    needed = expertd.group_bytes(top_k=8, node_ranks=8, device="cuda", **shape)
    assert (
        needed
        <= Buffer.get_low_latency_rdma_size_hint(tokens, hidden, count, experts)
        <= 1.5 * needed
    )


def test_an_event_overlap_waits_only_if_it_has_an_event():
    event, tensors = mock.Mock(spec=EventHandle), (torch.zeros(1),)
    overlap = EventOverlap(event, tensors)
    assert overlap.event is event and overlap.extra_tensors is tensors
    with overlap as entered:
        assert entered is overlap and not event.current_stream_wait.called
    overlap.current_stream_wait()
    overlap.current_stream_wait(release_handle=True)
    with overlap:
        assert overlap.event is None
    assert event.current_stream_wait.call_count == 3
    with fails("invalid", "asynchronous"):
        overlap.current_stream_wait()


def test_an_event_overlap_can_release_its_event_after_a_block():
    event = mock.Mock(spec=EventHandle)
    overlap = EventOverlap(event)
    with overlap() as entered:
        assert entered is overlap
    with overlap(release_handle=True):
        assert overlap.event is event
    assert overlap.event is None and event.current_stream_wait.call_count == 2


def test_attributes_an_mpi_communicator_and_both_ways_to_end(ranks):
    def check(side):
        def allgather(value):
            values = [None] * side.ranks
            dist.all_gather_object(values, value, side.group)
            return values

        comm = SimpleNamespace(
            Get_rank=side.group.rank, Get_size=side.group.size, allgather=allgather
        )
        other = Buffer(None, 0, side.hint(), True, 1, True, True, False, False, comm, **side.where)
        assert (other.rank, other.group_size, other.group) == (side.rank, side.ranks, None)
        assert (other.num_nvl_bytes, other.num_rdma_bytes) == (0, side.hint())
        assert other.low_latency_mode and not (other.explicitly_destroy or other.enable_shrink)
        assert side.buffer.group is side.group
        side.low_latency_round(side.padded(0), other)
        side.low_latency_round(side.padded(1))  # Two buffers do not meet.
        with fails("invalid", "explicitly_destroy"):
            other.destroy()
        name, reference = other._transport.group.name, weakref.ref(other)
        side.barrier()
        gc.collect()  # In Python 3.12, fails() leaves a cycle through the refused call's frame.
        gc.disable()
        del other
        gc.enable()
        assert reference() is None
        return name

    (name,) = set(run(ranks, check))

    def gone():
        groups = [group for group in ranks.daemon.groups()[0] if group["name"].startswith(name)]
        return all(group["state"] == "ended" for group in groups)

    until(gone, "the dropped buffer's groups have ended")


def test_the_bytes_are_taken_at_once_and_a_group_takes_no_more(new_ranks, tmp_path_factory):
    socket = str(tmp_path_factory.mktemp("q") / "s")
    team = new_ranks(2, "cpu", flags=("--tenants", f"name=t socket={socket} memory=300MiB"))

    def check(side):
        os.environ["EXPERTD_SOCKET"] = socket
        buffer = side.new_buffer(100 * MIB, 30 * MIB, True)
        side.barrier()
        with fails("no_memory", "num_nvl_bytes", "quota"):
            side.new_buffer(40 * MIB)
        side.barrier()
        side.normal_round(side.traffic(0, "by_token"), buffer)
        side.low_latency_round(side.padded(0), buffer)
        buffer.destroy()

    run(team, check)


def test_smaller_limits_and_other_shapes_take_no_more_memory_or_groups(new_ranks):
    team = new_ranks(2, "cpu")

    def taken():
        (group,) = team.daemon.groups()[0]
        maps = Path(f"/proc/{team.daemon[0].pid}/maps").read_text().splitlines()
        spans = (line.split()[0].split("-") for line in maps if "memfd:" in line)
        return group["name"], sum(int(end, 16) - int(start, 16) for start, end in spans)

    def rounds(limits):
        def check(side):
            for limit in limits:
                shape = dataclasses.replace(side.shape, max_tokens=limit, top_k=1 + limit % 4)
                side.low_latency_round(side.padded(limit, tokens=limit, shape=shape))
                side.normal_round(side.traffic(limit, "by_token", tokens=limit, shape=shape))

        run(team, check)

    rounds([128] * 4)
    before = taken()
    rounds(range(126, 0, -9))
    name, size = taken()
    assert name == before[0] and size <= before[1] + 4 * MIB  # For the copies of arrays.


def test_a_drain_leaves_a_running_buffer_its_first_call_of_another_mode(new_ranks):
    team = new_ranks(2, "cpu")
    run(team, lambda side: side.low_latency_round(side.padded(0)))
    team.daemon[0].ctl("drain")
    run(team, lambda side: side.normal_round(side.traffic(0, "by_token")) and None)


def test_strangers_cannot_join_a_buffers_group(two):
    def check(side):
        buffer = side.new_buffer(0, side.hint(), True)
        assert buffer._transport.group.name != side.buffer._transport.group.name
        if side.rank == 0:
            shape = {"experts": 1, "top_k": 1, "hidden": 1, "max_tokens": 1}
            with fails("denied", "secret"):
                expertd.join(buffer._transport.group.name, rank=1, ranks=2, **shape)
        side.barrier()
        buffer.destroy()

    run(two, check)


def test_the_local_buffer_is_writable_and_harmless(ranks):
    def check(side):
        buffer = side.new_buffer(0, side.hint(), True)
        view = buffer.get_local_buffer_tensor
        side.low_latency_round(side.padded(0), buffer)
        whole = view(dtype=torch.int8, use_rdma_buffer=True)
        assert whole.device.type == side.device and whole.ndim == 1
        whole.fill_(-1)
        view(torch.int16, torch.Size([2, 3]), 4, True).zero_()
        assert whole[:18].tolist() == [-1] * 4 + [0] * 12 + [-1] * 2
        assert buffer.clean_low_latency_buffer(MAX_TOKENS, HIDDEN, side.experts) is None
        side.low_latency_round(side.padded(1), buffer)
        with fails("invalid", "size"):
            view(torch.int16, [len(whole)], 0, True)
        with fails("invalid", "offset"):
            view(torch.int16, None, 1, True)
        side.barrier()
        buffer.destroy()

    run(ranks, check)


def busy(side):
    """Holds the current stream, so that a call that fails to wait for it reads zeros."""
    if side.on_gpu:
        torch.cuda._sleep(20_000_000)


@pytest.mark.parametrize("version", [1, 2])
def test_calls_follow_their_previous_event_or_the_callers_stream(ranks, version):
    def check(side):
        buffer = side.buffer if version == 1 else side.elastic
        assert type(buffer.capture()) is (EventOverlap if version == 1 else EventHandle)
        producer = torch.cuda.Stream() if side.on_gpu else None
        copied = []
        assert isinstance(buffer.get_comm_stream(), type(producer))
        for seed, (previous, asynchronous) in enumerate([(0, 1), (1, 1), (1, 0)]):
            traffic = side.traffic(seed, "by_token")
            (x, ids, weights), y = side.inputs(traffic), side.expert_rows(traffic)

            def later(tensor, previous=previous, asynchronous=asynchronous):
                late = torch.zeros_like(tensor)
                side.finish()
                with side.stream(producer if previous else None):
                    busy(side)
                    late.copy_(tensor)
                    copied.append(tensor)  # Its own stream would reuse it too early.
                    options = {"previous_event": buffer.capture() if previous else None}
                name = "async_finish" if version == 1 else "async_with_compute_stream"
                privately = bool(previous and (asynchronous or version == 2))
                return late, options | {name: asynchronous, "allocate_on_comm_stream": privately}

            x, options = later(x)
            if version == 1:
                rows, *_, handle, event = side.dispatch(x, ids, weights, **options)
            else:
                options["previous_event_before_epilogue"] = buffer.capture()
                rows, *_, handle, event = buffer.dispatch(
                    x, ids, num_experts=side.experts, **options
                )
            assert isinstance(event.event, EventHandle if asynchronous else type(None))
            with event:
                del x
            side.check_rows(traffic, rows)
            y, options = later(y)
            combined, _, event = buffer.combine(y, handle, **options)
            with event:
                del y
            side.check_sums(traffic, combined)

    run(ranks, check)

"""Lost and silent ranks, with and without enable_shrink."""

import dataclasses
import math
import os
import re
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from facade_tools import LOCAL, MAX_TOKENS, Side, run, same

from expertd.deep_ep import Buffer, _guard, _masks, _transport
from harness.happenings import past_events
from harness.pool import TIMEOUT, until
from harness.rank import fails
from harness.targets import long

kills = pytest.mark.without_mps
sizes = pytest.mark.parametrize("count", [2, 4, 8])
modes = pytest.mark.parametrize("mode", ["normal", "low_latency", "elastic"])
MASK_AFTER = "EXPERTD_DEEP_EP_MASK_AFTER"


def prepare(side, shrink, hints=1, buffer=None, **options):
    """A low-latency pair and a query of the masks: on a GPU, as a graph."""
    size = int(hints * side.hint())
    side.own = buffer = buffer or side.new_buffer(0, size, True, enable_shrink=shrink, **options)
    side.sent = traffic = side.padded(0, tokens=MAX_TOKENS, identity=True)
    x, ids, weights = side.inputs(traffic)
    status = side.zeros(side.ranks)

    def step():
        rows, counts, handle, _, _ = buffer.low_latency_dispatch(
            x, ids, MAX_TOKENS, side.experts, use_fp8=False
        )
        combined = buffer.low_latency_combine(rows, ids, weights, handle)[0]
        if shrink:
            buffer.low_latency_query_mask_buffer(status)
        return rows, counts, combined, status

    side.step = step


def capture(side):
    side.step = side.replays(side.step)
    check_without(side)


def check_without(side, *masked):
    ids = [np.where(np.isin(each // LOCAL, masked), -1, each) for each in side.sent.ids]
    for rank in masked:
        ids[rank][:] = -1
    traffic = side.sent.but(ids=ids)
    rows, counts, combined, status = side.step()
    same("recv_count", counts, traffic.arrivals(side.rank).counts)
    side.check_rows(traffic, rows)
    side.check_sums(traffic, combined, unfolded=True)
    same("mask_status", status, np.isin(np.arange(side.ranks), masked))


def query(side):
    status = side.zeros(side.ranks) + 7
    assert side.own.low_latency_query_mask_buffer(status) is None
    return status.tolist()


def test_a_masked_rank_is_skipped_until_all_clean_their_masks(ranks):
    count, survivors = len(ranks.workers), ranks.without(1)

    def start(side):
        prepare(side, True)
        if side.rank != 1:  # It would end its process, for want of a call that could raise.
            side.step = side.replays(side.step)
        elif side.on_gpu:
            side.step()
        check_without(side)
        side.own.low_latency_clean_mask_buffer()
        side.own.low_latency_update_mask_buffer(1, False)

    def go_on(side):
        side.own.low_latency_update_mask_buffer(1, True)
        assert query(side) == [0, 1] + [0] * (count - 2)
        check_without(side, 1)
        with fails("unsupported", "low_latency_clean_mask_buffer"):
            side.own.low_latency_update_mask_buffer(1, False)

    def find_out(side):
        with fails("rank_lost", "masked"):
            side.step()

    def recover(side):
        side.own.low_latency_clean_mask_buffer()
        assert query(side) == [0] * count
        check_without(side)
        side.barrier()
        side.own.destroy()

    run(ranks, start)
    run(survivors, go_on)
    run(ranks.only(1), find_out)
    run(ranks, recover)


@kills
@sizes
def test_with_shrink_replays_go_on_without_a_dead_rank(new_ranks, count, device):
    team = new_ranks(count, device)
    run(team, lambda side: (prepare(side, True), capture(side)))
    team.workers[1].kill()

    def go_on(side):
        check_without(side, 1)
        side.own.low_latency_clean_mask_buffer()
        assert query(side) == [0, 1] + [0] * (count - 2)
        check_without(side, 1)

    run(team.without(1), go_on)
    run(team.without(1), lambda side: side.own.destroy())  # Only now: who leaves is masked too.


def test_with_shrink_a_shape_that_outgrows_the_buffer_streams_and_warns(new_ranks, device):
    def check(side):
        side.shape = dataclasses.replace(side.shape, hidden=2048)
        prepare(side, True, hints=0.01)
        with pytest.warns(RuntimeWarning, match="num_rdma_bytes is too little"):
            check_without(side)
        side.barrier()

    run(new_ranks(2, device), check)


def recover_as_vllm(dead):
    def recover(side):
        side.own.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()
        side.own.low_latency_clean_mask_buffer()
        side.own.low_latency_update_mask_buffer(dead, True)
        assert query(side) == [rank == dead for rank in range(side.ranks)]
        check_without(side, dead)

    return recover


def until_gone(team, rank):
    """The news must be in, or a clean would rightly wait for that rank."""
    run(
        team.without(rank),
        lambda side: until(lambda: side.own._transport.group.departed, "it died"),
    )


@kills
@pytest.mark.parametrize("nodes", [1, 3])
def test_cleaning_the_masks_does_not_wait_for_a_dead_rank(new_ranks, device, nodes):
    team = new_ranks(3, device, nodes=nodes)  # A hint is for full nodes.
    run(team, lambda side: (prepare(side, True, hints=nodes, mask_after=math.inf), capture(side)))
    team.workers[1].kill()
    until_gone(team, 1)
    for _ in range(2):
        run(team.without(1), recover_as_vllm(1))


@kills
def test_a_clean_takes_back_a_living_rank_beside_a_dead_one(new_ranks, device):
    team = new_ranks(4, device)
    run(team, lambda side: (prepare(side, True, mask_after=math.inf), check_without(side)))
    team.workers[0].kill()
    until_gone(team, 0)
    run(team.only(1), lambda side: side.own.low_latency_update_mask_buffer(2, True))
    run(team.only(1, 3), lambda side: check_without(side, 0, 2))
    run(team.without(0), recover_as_vllm(0))


def test_masks_stay_if_a_living_rank_does_not_clean_in_time(new_ranks):
    def go_on(side):
        check_without(side, 1)
        with mock.patch.multiple(_masks, _LEAST_READMIT_SECONDS=0, _NEWS_SECONDS=0):
            side.own.low_latency_clean_mask_buffer()
        assert query(side) == [0, 1]
        check_without(side, 1)

    team = new_ranks(2, "cpu")
    run(team, start_hasty)
    run(team.only(0), go_on)


def last_words(worker):
    """Of a process that its guard ends."""
    assert worker.process.wait(TIMEOUT) == _guard.EXIT_STATUS
    worker.killed = True
    return worker.output().splitlines()[-1]


@kills
@sizes
def test_without_shrink_a_failure_under_replay_ends_the_process(new_ranks, count, device):
    team = new_ranks(count, device)

    def start(side):
        prepare(side, False)
        pair = side.step
        side.step = lambda: [pair() for _ in range(3)][-1]  # Each takes the gate over.
        capture(side)
        if not side.on_gpu:  # Only a GPU's groups are guarded unasked.
            _guard.guard(side.own._transport.group)

    def replay(side):
        if side.on_gpu:
            side.step()
            side.finish()
            print("the replay has ended", flush=True)
        else:
            with fails("rank_lost", "rank 1"):
                side.step()

    run(team, start)
    survivors = team.without(1)
    team.workers[1].kill()
    until(lambda: all(g["state"] != "running" for g in team.daemon.groups()[0]), "groups fail")
    run(survivors, lambda side: side.finish())  # A peer's exit alone ends nobody.
    survivors.start(lambda me: replay(me.side))
    for rank, survivor in survivors.workers.items():
        message = last_words(survivor)
        assert message.startswith(f"expertd: rank {rank} of group") and "rank 1" in message
        assert "the replay has ended" not in survivor.output()


def start_hasty(side, by_variable=False):
    """Only rank 0 is hasty."""
    seconds = math.inf if side.rank else 0.2
    with mock.patch.dict(os.environ, {MASK_AFTER: str(seconds) if by_variable else "1000"}):
        prepare(side, True, **{} if by_variable else {"mask_after": seconds})


@pytest.mark.parametrize("count, by_variable", [(2, True), (4, False), (8, True)])
def test_with_shrink_silent_ranks_are_masked_in_time(new_ranks, count, device, by_variable):
    team = new_ranks(count, device)
    run(team, lambda side: start_hasty(side, by_variable))
    run(team.only(0), lambda side: check_without(side, *range(1, count)))


def test_a_bad_time_until_a_mask_is_refused_by_name(two):
    def check(side):
        for bad in (0, -1, math.nan, "5", True):
            with fails("invalid", "mask_after", repr(bad)):
                side.new_buffer(enable_shrink=True, mask_after=bad)
        with fails("invalid", "mask_after", "enable_shrink"):
            side.new_buffer(mask_after=5)
        for bad in ("0", "-1", "nan", "5 s"):
            with mock.patch.dict(os.environ, {MASK_AFTER: bad}), fails("invalid", MASK_AFTER, bad):
                side.new_buffer(enable_shrink=True)

    run(two, check)


def rounds_of(side, mode):
    if mode == "elastic":
        traffic = side.traffic(0, "by_token")
        rows = side.elastic.dispatch(*side.inputs(traffic), num_experts=side.experts)[0]
        side.check_rows(traffic, rows)
    elif mode == "normal":
        side.normal_round(side.traffic(0, "by_token"))
    else:
        side.low_latency_round(side.padded(0))


def construct(team, mode):
    """Gives the limits that each rank has joined with."""

    def spied(side):
        with mock.patch.object(_transport, "join", wraps=_transport.join) as join:
            group = (side.elastic if mode == "elastic" else side.buffer)._transport.group
        return group.name, [
            (call.kwargs["timeout"], call.kwargs["mask_after"]) for call in join.mock_calls
        ]

    names, limits = zip(*run(team, spied), strict=True)
    team.name = names[0]
    return limits


@modes
def test_by_default_nothing_limits_the_wait_for_a_slow_rank(new_ranks, device, mode):
    team = new_ranks(2, device)
    assert construct(team, mode) == ([(None, None)],) * 2
    early = team.only(0).start(lambda me: rounds_of(me.side, mode))
    team.until_waiting_for(1)
    # It waits in an operation, and not in a join, which would have a deadline.
    assert [group["state"] for group in team.daemon.groups()[0]] == ["running"]
    run(team.only(1), lambda side: rounds_of(side, mode))
    early.result()


@long
def test_a_rank_that_compiles_for_minutes_is_waited_for(new_ranks):
    def compile_then_run(side, seconds):
        time.sleep(seconds * side.rank)
        rounds_of(side, "low_latency")

    team = new_ranks(2, "cpu")
    construct(team, "low_latency")
    for seconds in (125, 105):  # Before the first dispatch, and before a later one.
        team.run(lambda me, seconds=seconds: compile_then_run(me.side, seconds), seconds + TIMEOUT)


@modes
def test_a_first_dispatch_does_not_wait_for_a_dead_rank(new_ranks, mode):
    def wait_in_vain(me):
        with fails("rank_lost", "rank 1"):
            rounds_of(me.side, mode)

    team = new_ranks(2, "cpu")
    construct(team, mode)
    waiting = team.only(0).start(wait_in_vain)
    team.until_waiting_for(1)
    team.workers[1].kill()
    waiting.result()


def test_with_shrink_a_first_dispatch_goes_on_without_a_dead_rank(new_ranks):
    team = new_ranks(2, "cpu")
    run(team, lambda side: prepare(side, True))
    team.workers[1].kill()
    run(team.only(0), lambda side: check_without(side, 1))


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("has_noticed", [False, True])
def test_a_clean_does_not_wait_for_a_rank_that_died_once_masked(new_ranks, nodes, has_noticed):
    def find_out(side):
        with fails("rank_lost", "masked"):
            side.step()

    team = new_ranks(2, "cpu", nodes=nodes)
    run(team, lambda side: prepare(side, True, hints=nodes, mask_after=math.inf))
    run(team.only(0), lambda side: side.own.low_latency_update_mask_buffer(1, True))
    if has_noticed:
        run(team.only(1), find_out)
    assert run(team.only(0), lambda side: side.own._transport.group.departed) == [()]
    team.workers[1].kill()
    until_gone(team, 1)
    run(team.only(0), recover_as_vllm(1))


@kills
@pytest.mark.parametrize("nodes", [1, 3])
def test_a_new_process_takes_a_dead_ranks_place(new_ranks, device, nodes):
    def arrive(me):
        os.environ["EXPERTD_SOCKET"] = me.socket
        torch.set_num_threads(1)
        me.side = Side(SimpleNamespace(rank=lambda: 1, size=lambda: 3), device)
        with fails("invalid", "invite()"):
            Buffer.replace(invitation[:-5])
        prepare(me.side, True, buffer=Buffer.replace(invitation, device=device))

    team = new_ranks(3, device, nodes=nodes)
    run(team, lambda side: (prepare(side, True, hints=nodes), capture(side)))
    team.workers[1].kill()
    run(team.without(1), lambda side: check_without(side, 1))
    (invitation,) = run(team.only(2), lambda side: side.own.invite(1))
    team.pool.replace(team, 1)
    arriving = team.only(1).start(arrive)
    team.without(1).run(lambda me: me.side.own.readmit(), 120)
    arriving.result()
    run(team, check_without)
    run(team, lambda side: side.normal_round(side.traffic(0, "by_token"), side.own) and None)


@pytest.mark.parametrize("shrink", [False, True])
def test_a_server_that_never_destroys_its_buffer_has_not_failed(new_ranks, shrink):
    team = new_ranks(2, "cpu")
    run(team, lambda side: (prepare(side, shrink), side.step()) and None)
    for worker in team.workers.values():
        worker.kill()
    until(lambda: team.daemon.groups() == [[]], "the groups have gone")
    assert {event["kind"] for event in past_events(team.daemon[0])} == {
        "group_started",
        "group_ended",
    }


def test_a_cpu_timeout_bounds_the_first_dispatch(new_ranks):
    def start(side):
        side.own = side.new_elastic(num_cpu_timeout_secs=1)

    def wait_alone(side):
        with fails("timeout", "rank 1"):
            side.own.dispatch(*side.inputs(side.traffic(0, "by_token")), num_experts=side.experts)

    team = new_ranks(2, "cpu")
    run(team, start)
    run(team.only(0), wait_alone)


@sizes
def test_a_gpu_timeout_makes_a_fresh_dispatch_give_up_on_silent_ranks(new_ranks, count, device):
    team = new_ranks(count, device)
    late = r"waited 1000 ms for ranks? 1\b"

    def start(side):
        side.own = side.new_elastic(num_gpu_timeout_secs=1)

    def wait_alone(side):
        with pytest.raises(RuntimeError, match=late) as caught:
            side.own.dispatch(*side.inputs(side.traffic(0, "by_token")), num_experts=side.experts)
        assert caught.value.status == "timeout"

    run(team, start)
    if device == "cpu":
        run(team.only(0), wait_alone)
    else:  # The guard ends the process, whether or not the call has raised by then.
        team.only(0).start(lambda me: wait_alone(me.side))
        assert re.search(late, last_words(team.workers[0]))

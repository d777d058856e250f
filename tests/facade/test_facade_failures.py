"""Lost and silent ranks, with and without enable_shrink."""

import re

import numpy as np
import pytest
from facade_tools import HIDDEN, LOCAL, MAX_TOKENS, NVL_BYTES, TOP_K, run, same

from expertd.deep_ep import _buffer, _guard
from harness.pool import TIMEOUT, until
from harness.rank import fails

kills = pytest.mark.without_mps
sizes = pytest.mark.parametrize("count", [2, 4, 8])


def prepare(side, shrink):
    """A low-latency pair and a query of the masks: on a GPU, as a graph."""
    side.own = buffer = side.new_buffer(0, side.hint(), True, enable_shrink=shrink)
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
        _buffer._TIMEOUT_SECONDS = 0.1
        side.own.low_latency_clean_mask_buffer()  # Nobody comes back.
        assert query(side) == [0, 1] + [0] * (count - 2)
        check_without(side, 1)

    run(team.without(1), go_on)
    run(team.without(1), lambda side: side.own.destroy())  # Only now: who leaves is masked too.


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
            _guard.guard(*(mode.group for mode in side.own._shapes.joined.values()))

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


@sizes
def test_with_shrink_silent_ranks_are_masked_in_time(new_ranks, count, device):
    def start(side):
        # Only the survivor is hasty, and it joins without an operation, which could be as late.
        _buffer._TIMEOUT_SECONDS = 100 if side.rank else 0.2
        prepare(side, True)
        side.own._shapes.get((MAX_TOKENS, side.experts, TOP_K, HIDDEN))

    team = new_ranks(count, device)
    run(team, start)
    run(team.only(0), lambda side: check_without(side, *range(1, count)))


@sizes
def test_silent_ranks_make_a_fresh_dispatch_time_out(new_ranks, count, device):
    team = new_ranks(count, device)
    late = r"waited 200 ms for ranks? 1\b"

    def start(side):
        _buffer._TIMEOUT_SECONDS = 0.2
        side.own = side.new_buffer(NVL_BYTES)
        # Joins without an operation, which a loaded machine could delay that long.
        side.own._normal._group(side.experts, TOP_K, HIDDEN, 20)

    def wait_alone(side):
        with pytest.raises(RuntimeError, match=late) as caught:
            side.normal_round(side.traffic(0, "by_token"), side.own)
        assert caught.value.status == "timeout"

    run(team, start)
    if device == "cpu":
        run(team.only(0), wait_alone)
    else:  # The guard ends the process, whether or not the call has raised by then.
        team.only(0).start(lambda me: wait_alone(me.side))
        assert re.search(late, last_words(team.workers[0]))

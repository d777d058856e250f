"""The mask policy: going on without ranks, and readmitting their replacements."""

import ctypes
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from expertd._native import ON_FAILURE_MASK, Readmit, check, lib
from harness.pool import until
from harness.rank import Rank, fails, refused_by
from harness.reference import Shape
from harness.survivor import EXPERTS, HIDDEN, Survivor, placed
from harness.targets import cpu_only

pytestmark = [pytest.mark.host_path, pytest.mark.usefixtures("may_kill")]


def joined(ranks, size=None, kind=Survivor, **options):
    size = size or len(ranks.workers)
    ranks.run(lambda me: setattr(me, "survivor", kind(me, size, **options)))
    return ranks


def rounds_lack(ranks, *masked):
    """More than `depth` operations, so that slots are reused."""
    results = ranks.run(lambda me: [me.survivor.round(step) for step in (1, 2)])
    assert results == [[[list(masked)] * 3] * 2] * len(results)
    assert set(ranks.run(lambda me: me.survivor.group.masked)) == {masked}


def readmit(ranks, newcomer, kind=Survivor, **options):
    size = len(ranks.workers)
    joining = newcomer.start(lambda me: setattr(me, "survivor", kind(me, size, **options)))
    ranks.without(*newcomer.workers).run(lambda me: me.survivor.readmit(**options))
    joining.result()


@pytest.mark.parametrize("unfolded", [False, True], ids=["folded", "unfolded"])
def test_a_rank_that_is_killed_between_dispatch_and_combine_is_masked(team, unfolded):
    ids, weights = np.array([[9, 10, 11], [0, 4, 11]]), np.float32([[1, 2, 3], [4, 5, 6]])

    def dispatch(me):
        rows = np.full((2, HIDDEN), me.rank + 1, np.float32)
        me.batch = me.survivor.send(rows, ids, None if unfolded else weights)
        assert not me.survivor.get(me.batch.lacking).any()

    def combine(me):
        rank = me.survivor
        lacking, given = rank.put(np.full(4, -1, np.int32)), rank.put(weights) if unfolded else None
        out = rank.get(rank.group.combine(me.batch.rows, me.batch, given, lacking=lacking))
        assert lacking.tolist() == [0, 0, 0, 1]
        assert not out[0].any() and (out[1] == (4 + 5) * (me.rank + 1)).all()

    ranks = joined(team(), placement=np.arange(EXPERTS) // 3)
    ranks.run(dispatch)
    waiting = ranks.without(3).start(combine)
    ranks.until_waiting_for(3)
    ranks.workers[3].kill()
    waiting.result()
    rounds_lack(ranks.without(3), 3)
    status = ranks.status()
    assert (status["state"], status["masked"], status["waiting_for"]) == ("running", [3], [])


def test_what_a_rank_published_before_it_left_still_counts(team):
    def publish_and_leave(me):
        me.survivor.send(np.ones((1, HIDDEN), np.float32), np.int64([[0, 0, 0]]), wait=False)
        me.survivor.group.wait()
        me.survivor.group.close()

    def dispatch(me):
        until(lambda: me.survivor.group.masked == (2,), "rank 2 is masked")
        batch = me.survivor.send(np.ones((0, HIDDEN), np.float32), np.zeros((0, 3), int))
        return batch.lacking.tolist(), len(batch.rows)

    ranks = joined(team(3), placement=np.zeros(EXPERTS, int))
    ranks.only(2).run(publish_and_leave)
    assert ranks.without(2).run(dispatch) == [([0, 0, 0], 3), ([0, 0, 0], 0)]
    rounds_lack(ranks.without(2), 2)


def test_collectives_go_on_without_a_masked_rank(team):
    def body(me):
        group, lacking, put = me.survivor.group, me.survivor.lacking, me.survivor.put
        group.barrier()
        assert me.survivor.all_reduce(1, count=5000) == [0]
        own, got = put(np.full(9, me.rank + 1)), put(np.full((4, 9), -1))
        group.exchange([(r, own) for r in range(4)], list(enumerate(got)), lacking=lacking)
        assert (me.survivor.get(got).T == [0, 2, 3, 4]).all() and lacking.tolist() == [1, 0, 0, 0]

    ranks = joined(team(), exchange_bytes=4096)
    ranks.only(0).run(lambda me: me.survivor.group.close())
    ranks.without(0).run(body)


def test_ranks_past_the_first_32_are_masked_too(pool, target):
    """One process holds every rank, so all publish before any collects."""
    size, absent = 35, [1, 32, 34]
    placement = np.array([0, 1, 2, 31, 32, 33, 34, 33, 2, 32, 0, 33])

    def body(me):
        def join(number):
            rank = Rank(number, me.target, me.socket, me.name)
            rank.closing = me.closing
            return Survivor(rank, size, placement)

        with ThreadPoolExecutor(size) as threads:
            everyone = list(threads.map(join, range(size)))
        for number in absent:
            everyone[number].group.close()
        ranks = [rank for number, rank in enumerate(everyone) if number not in absent]
        for step in (1, 2):
            for rank in ranks:
                rank.start_dispatch(step)
            assert [rank.end_dispatch() for rank in ranks] == [absent] * len(ranks)
            for rank in ranks:
                rank.start_combine()
            assert [rank.end_combine() for rank in ranks] == [absent] * len(ranks)

    pool.team(target, 1).run(body)


@pytest.mark.parametrize("hung", [0, 2])
def test_a_rank_that_hangs_is_masked_by_request_and_then_told(team, hung):
    def ask(me):
        with ThreadPoolExecutor(1) as thread:
            waiting = thread.submit(me.survivor.round, 0)
            me.survivor.group.mask(hung)
            return waiting.result()

    def told(me):
        with fails("rank_lost", f"rank {hung}", "masked"):
            until(me.survivor.group.check, "the rank has failed")

    ranks = joined(team(3))
    ranks.workers[hung].signal(signal.SIGSTOP)
    waiting = ranks.without(hung, 1).start(lambda me: me.survivor.round(0))
    assert ranks.only(1).run(ask) + waiting.result() == [[[hung]] * 3] * 2
    rounds_lack(ranks.without(hung), hung)
    ranks.workers[hung].signal(signal.SIGCONT)
    ranks.only(hung).run(told)


def test_a_silent_rank_is_masked_after_a_time_but_not_those_that_it_holds_up(team):
    """Rank 0 is an operation ahead, so it waits for rank 1 too, which only waits for rank 2."""

    def body(me):
        rank, nothing = me.survivor, (np.ones((0, HIDDEN), np.float32), np.zeros((0, 3), int))
        if me.rank == 0:
            batches = [each.wait() for each in [rank.send(*nothing, wait=False) for _ in range(2)]]
        else:
            batches = [rank.send(*nothing) for _ in range(2)]
        return [rank.get(batch.lacking).tolist() for batch in batches]

    def told(me):
        with fails("rank_lost", "rank 2", "masked"):
            until(me.survivor.group.check, "the rank has failed")

    ranks = team(3)
    ranks.run(
        lambda me: setattr(me, "survivor", Survivor(me, 3, mask_after=None if me.rank else 2))
    )
    held_up = ranks.only(1).start(body)
    until(lambda: any(2 in status["waiting_for"] for status in ranks.statuses()), "rank 1 waits")
    assert ranks.only(0).run(body) + held_up.result() == [[[0, 0, 1]] * 2] * 2
    assert set(ranks.without(2).run(lambda me: me.survivor.group.masked)) == {(2,)}
    ranks.only(2).run(told)
    assert "rank 0 had waited 2000 ms for it" in ranks.daemon[0].log()


def test_a_replacement_is_readmitted_on_another_node_with_a_new_placement(pool, team):
    def before(me):
        me.survivor.dispatch(0)
        me.old, me.array = me.survivor.batch, me.survivor.group.empty(1000)
        me.array[:] = 3

    def after(me):
        group = me.survivor.group
        if me.rank != 2:
            assert (group.all_reduce(me.array, out=me.array) == 3 * 2).all()
            with refused_by(group, "before a readmit"):
                group.combine(me.old.rows, me.old)
        else:
            me.survivor.get(group.all_reduce(me.survivor.put(np.zeros(1000, np.float32))))

    ranks = joined(team(3))
    ranks.run(before)
    ranks.workers[2].kill()
    rounds_lack(ranks.without(2), 2)
    readmit(ranks, pool.replace(ranks, 2, ranks.sockets[0]), placement=placed(3, seed=1))
    rounds_lack(ranks)
    ranks.run(after)

    def generations():
        return [sum(g["name"] == ranks.name for g in groups) for groups in ranks.daemon.groups()]

    until(lambda: sum(generations()) == len(set(ranks.sockets)), "the old generation is gone")


def test_survivors_can_take_over_the_experts_of_an_absent_rank(pool, team):
    ranks = joined(team(3))
    ranks.workers[0].kill()
    survivors = ranks.without(0)
    rounds_lack(survivors, 0)
    survivors.run(lambda me: me.survivor.readmit(placed([1, 2]), absent=[0]))
    rounds_lack(survivors, 0)
    readmit(ranks, pool.replace(ranks, 0), placement=placed(3))
    rounds_lack(ranks)


def test_a_readmit_that_fails_leaves_the_group_as_it_was(pool, team):
    def times_out(me):
        with fails("timeout", "2"):
            me.survivor.readmit(timeout=0.3)

    def disagrees(me):
        with fails("mismatch", "placement"):
            me.survivor.readmit() if me.rank != 2 else Survivor(me, 3, placed(3, seed=1))

    ranks = joined(team(3))
    ranks.workers[2].kill()
    ranks.without(2).run(times_out)
    rounds_lack(ranks.without(2), 2)
    newcomer = pool.replace(ranks, 2)
    ranks.run(disagrees)
    rounds_lack(ranks.without(2), 2)
    readmit(ranks, newcomer)
    rounds_lack(ranks)


@cpu_only
def test_a_readmit_s_timeout_counts_the_time_that_its_daemon_was_frozen(pool, target):
    """Or the library would give the daemon up first, and the rank with it."""

    def times_out(me):
        with fails("timeout", "rank 1"):
            me.survivor.readmit(timeout=5)

    ranks = joined(pool.team(target, 2, pool.daemon(nodes=1)))
    ranks.workers[1].kill()
    rounds_lack(ranks.without(1), 1)
    ranks.daemon[0].signal(signal.SIGSTOP)
    waiting = ranks.without(1).start(times_out)
    time.sleep(2.5)
    ranks.daemon[0].signal(signal.SIGCONT)
    waiting.result()
    rounds_lack(ranks.without(1), 1)


def test_no_address_moves_at_a_readmit(team):
    def body(me):
        group = me.join(Shape(2), on_failure=ON_FAILURE_MASK)
        dispatch, combine = group.prepare(memory="daemon")
        before = bytes(group.info())
        check(lib.xpd_mark(group.pointer, me.device.stream, b"before"))
        check(lib.xpd_readmit(group.pointer, ctypes.byref(Readmit())))
        assert bytes(group.info()) == before and group.failure() == "ok"
        for label in (b"before", None):
            check(lib.xpd_mark(group.pointer, me.device.stream, label))
        dispatch.run().verify(), combine.run().verify()

    ranks = team(2)
    ranks.run(body)
    report = json.loads(ranks.daemon[0].ctl("stats", "--json", "--group", ranks.name).stdout)
    (running,) = (group for group in report["nodes"][0]["groups"] if group["state"] == "running")
    assert "before" in [each["label"] for each in running["members"][0]["operations"]]


def test_masks_outlast_restarts_and_a_rank_that_dies_in_one_is_masked(pool, team, target):
    cluster = pool.daemon("--grace-period", "20s" if target.startswith("cuda") else "8s")
    ranks = joined(team(4, cluster))
    ranks.workers[3].kill()
    rounds_lack(ranks.without(3), 3)
    for daemon in cluster.daemons:
        daemon.end(signal.SIGKILL)
    ranks.workers[0].kill()
    survivors = ranks.only(1, 2)
    for daemon in cluster.daemons:
        daemon.begin()
    if len(cluster.daemons) == 3:  # Nobody is left to resume on the first node.
        survivors.run(lambda me: me.survivor.group.mask(0))
    rounds_lack(survivors, 0, 3)


def test_calls_that_cannot_work_are_refused(team):
    def body(me):
        group, lacking = me.survivor.group, me.survivor.lacking
        for rank, words in ((me.rank, "itself"), (2, "rank is 2")):
            with fails("invalid", words):
                group.mask(rank)
        with fails("invalid", "this one"):
            group.readmit(absent=[me.rank])
        with fails("invalid", "expert 0", "rank 2"):
            group.readmit([2] * EXPERTS)
        pending = me.survivor.send(
            np.ones((0, HIDDEN), np.float32), np.zeros((0, 3), int), wait=False
        )
        with fails("busy", "collected"):
            group.readmit()
        pending.wait()
        with fails("busy", "another process is that rank"):
            Survivor(me, 2)
        with fails("denied", "secret"):
            Survivor(me, 2, secret="another")

        me.name += "-fail"
        with fails("invalid", "mask_after", "on_failure"):
            Survivor(me, 2, on_failure="fail", mask_after=1)
        plain = Survivor(me, 2, on_failure="fail").group
        for call in (
            plain.readmit,
            lambda: plain.mask(1 - me.rank),
            lambda: plain.exchange(lacking=lacking),
        ):
            with fails("invalid", "on_failure", "mask"):
                call()

    ranks = joined(team(2))
    ranks.run(body)
    rounds_lack(ranks)


def test_a_timeout_ends_the_whole_group(team):
    def waits(me):
        with fails("timeout"):
            me.survivor.round(0)

    ranks = joined(team(3), timeout=0.2)
    ranks.only(0).run(waits)
    until(lambda: {status["state"] for status in ranks.statuses()} == {"ended"}, "all know")


@cpu_only
def test_the_tools_name_a_masked_rank_and_blame_no_other(pool, team):
    cluster = pool.daemon()
    ranks = joined(team(4, cluster))
    node = next(daemon for daemon in cluster.daemons if daemon.socket == ranks.sockets[0])
    assert node.ctl("evict", "--group", ranks.name, "--rank", 0).returncode == 0
    rounds_lack(ranks.without(0), 0)
    assert "masked: rank 0" in node.ctl("status").stdout
    assert "rank_masked" in node.ctl("events", "--once").stdout
    findings = json.loads(node.ctl("diagnose", "--json", "--threshold", "60s").stdout)["findings"]
    assert [(each["kind"], each["ranks"]) for each in findings] == [("rank_masked", [0])]
    shown = node.ctl("stats").stdout
    assert "(masked)" in shown and "no reply" not in shown

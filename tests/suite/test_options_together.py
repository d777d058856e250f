"""Masks, budgets, node folding and in place, in any mix, while ranks and daemons are lost."""

import os
import random
import signal
import time

import numpy as np
import pytest

import expertd
from expertd._native import ON_FAILURE_MASK
from harness.arrays import POISON
from harness.nodes import SHORT_GRACE
from harness.operations import Dispatch
from harness.pool import until
from harness.rank import fails
from harness.reference import Shape
from harness.restarts import PATIENT, steps, until_it_advances
from harness.survivor import EXPERTS, MAX_TOKENS, Survivor, inputs

pytestmark = [pytest.mark.host_path, pytest.mark.usefixtures("may_kill")]

SEEDS = int(os.environ.get("EXPERTD_TEST_SEEDS", 8))
CHUNKS = {"memory_budget": 1 << 30, "max_tokens": 6}
OPTIONS = (CHUNKS, {"node_folding": True}, {"in_place_bytes": 4 << 20})
FULL = next(s for s in range(9999) if all(len(inputs(s, r)[0]) == MAX_TOKENS for r in range(4)))


def joined(ranks, **options):
    size = len(ranks.workers)
    ranks.run(lambda me: setattr(me, "survivor", Survivor(me, size, **options)))
    return ranks


@pytest.mark.three_gpu_nodes
@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_losses_leave_no_wrong_row_or_sum(pool, team, tmp_path, seed):
    def body(me):
        try:
            for step in steps(me, tmp_path):
                me.survivor.dispatch(step % 32), me.survivor.combine(), me.survivor.combine()
                if me.rank == 0 and (tmp_path / "mask").exists():
                    me.survivor.group.mask(victim)
        except expertd.RankLostError:
            assert me.rank == victim

    dice, options = random.Random(seed), {}
    for bit, option in enumerate(OPTIONS):
        options |= option if (7 - seed) >> bit & 1 else {}
    options["depth"], victim = dice.randint(1, 3), dice.randint(1, 4)
    ranks = joined(team(5, pool.daemon(*PATIENT)), **options)
    survivors = ranks.without(victim)
    looping = survivors.start(body)
    lost = ranks.only(victim).start(body)
    until_it_advances(ranks)
    if seed % 2:
        time.sleep(dice.uniform(0, 0.02))
        dice.choice(ranks.daemon.daemons).replace(signal.SIGKILL)
        until_it_advances(ranks)
    time.sleep(dice.uniform(0, 0.02))
    if seed % 3 == 2:  # It lives on, and must neither take nor give rows that have changed.
        (tmp_path / "mask").touch()
        lost.result()
        ranks.only(victim).run(lambda me: me.survivor.group._close(wait=False))
    ranks.workers[victim].kill()
    until(
        lambda: all(s["masked"] == [victim] for s in ranks.statuses() if s["state"] == "running"),
        lambda: f"all have masked it: {ranks.statuses()}\n{ranks.daemon.log()}",
    )
    (tmp_path / "stop").touch()
    looping.result(60)
    assert survivors.run(lambda me: me.survivor.round(FULL)) == [[[victim]] * 3] * 4

    newcomer = pool.replace(ranks, victim)
    joining = newcomer.start(lambda me: setattr(me, "survivor", Survivor(me, 5, **options)))
    survivors.run(lambda me: me.survivor.readmit())
    joining.result()
    assert ranks.run(lambda me: me.survivor.round(FULL)) == [[[]] * 3] * 5


@pytest.mark.parametrize("layout", ["by_expert", "by_expert_padded", "by_token"])
def test_rows_that_a_lost_rank_had_promised_are_void(team, layout):
    def send(me, **options):
        rows, ids = np.ones((9, 1024), np.float32), np.zeros((9, 3), int) + [0, -1, -1]
        shape = {"max_tokens": 9}
        return me.survivor.send(rows, ids, layout=layout, capacity=27, shape=shape, **options)

    def body(me):
        get, batch = me.survivor.get, send(me)
        sums = get(me.survivor.group.combine(batch.rows, batch))
        assert (sums == 1).all() and get(batch.lacking).tolist() == [0, 0, 1]
        if me.rank == 0:
            assert get(batch.counts)[0] == 27
            assert get(batch.sources).ravel()[:27].tolist() == [*range(18)] + [-1] * 9
            weights = get(batch.weights)
            assert not (weights[0] if layout == "by_expert_padded" else weights)[18:27].any()
            assert layout != "by_token" or (get(batch.ids)[18:] == -1).all()

    def promise(me):
        me.pending = send(me, wait=False)
        me.survivor.group.wait()

    ranks = joined(team(3), placement=np.zeros(EXPERTS, int), **CHUNKS)
    ranks.only(2).run(promise)
    waiting = ranks.without(2).start(body)
    ranks.until_waiting_for(2)
    ranks.workers[2].kill()
    waiting.result()


def test_rows_that_were_counted_come_though_their_source_is_lost_since(team):
    """With an in-place area, the mask takes in the dispatch, which that rank has not finished."""

    def publish(me):
        group = me.join(Shape(2), on_failure=ON_FAILURE_MASK, in_place_bytes=1 << 20)
        me.dispatch = group.prepare(group.traffic(tokens=5))[0].publish().verify_counts()

    ranks = team(2)
    ranks.run(publish)
    ranks.workers[1].kill()
    until(
        lambda: all(s["masked"] == [1] for s in ranks.statuses() if s["state"] == "running"),
        "it is masked",
    )
    ranks.only(0).run(lambda me: bool(me.dispatch.collect().verify()))


def test_a_lost_relay_takes_its_node_s_terms_from_one_dispatch_only(pool, target):
    """Rank 2 sums its node's answers to rank 0, and rank 3 those to rank 1."""
    ranks = pool.team(target, 4, pool.daemon(nodes=2))
    joined(ranks, placement=np.arange(EXPERTS) % 4, node_folding=True)
    ranks.run(lambda me: me.survivor.dispatch(FULL))
    ranks.workers[2].kill()
    survivors = ranks.without(2)
    assert survivors.run(lambda me: me.survivor.combine()) == [[2, 3], [2], [2]]
    assert survivors.run(lambda me: me.survivor.round(FULL)) == [[[2]] * 3] * 3


def test_an_area_that_is_reserved_late_outlasts_a_restart_and_a_readmit(pool, team):
    def reserve(me):
        group = me.survivor.group
        group.reserve_in_place(4 << 20)
        with fails("invalid", "in_place_bytes"):
            group.reserve_in_place(5 << 20)
        me.survivor.in_place = True

    def all_is_well():
        assert ranks.run(lambda me: me.survivor.round(FULL)) == [[[]] * 3] * 4

    ranks = joined(team(4, pool.daemon(*PATIENT)), **CHUNKS)
    all_is_well()
    ranks.run(reserve)
    all_is_well()
    for daemon in ranks.daemon.daemons:
        daemon.replace(signal.SIGKILL)
    all_is_well()
    ranks.workers[1].kill()
    ranks.without(1).run(lambda me: until(lambda: me.survivor.group.departed == (1,), "it is gone"))
    joining = pool.replace(ranks, 1).start(
        lambda me: (setattr(me, "survivor", Survivor(me, 4, **CHUNKS)), reserve(me))
    )
    ranks.without(1).run(lambda me: me.survivor.readmit())
    joining.result()
    all_is_well()


def test_only_a_group_with_a_budget_reserves_an_area_late(team):
    def body(me):
        with fails("invalid", "memory_budget", "in_place_bytes"):
            me.survivor.group.reserve_in_place(1)

    joined(team(1)).run(body)


def test_a_wait_for_room_ends_when_a_node_that_owes_no_rows_is_lost(pool, target):
    def send(me, tokens, **options):
        rows, ids = np.ones((tokens, 1024), np.float32), np.zeros((tokens, 3), int) + [1, -1, -1]
        me.pending = me.survivor.send(rows, ids, capacity=99, shape={"max_tokens": 48}, **options)
        me.survivor.group.wait()

    def wait_in_vain(me):
        with fails("rank_lost", "rank 1"):
            send(me, 48)

    def give_up(me):
        with fails("daemon_lost"):
            until(me.survivor.group.wait, "its grace period is over")

    ranks = pool.team(target, 2, pool.daemon(*SHORT_GRACE, nodes=2))
    joined(ranks, placement=np.arange(EXPERTS) % 2, on_failure="fail", **CHUNKS)
    ranks.only(1).run(lambda me: send(me, 1, wait=False))
    waiting = ranks.only(0).start(wait_in_vain)
    until(lambda: all(s["epoch"] == 1 for s in ranks.statuses()), "both have published")
    ranks.daemon[1].kill()
    waiting.result()
    ranks.only(1).run(give_up)


@pytest.mark.parametrize("target", [pytest.param("cuda-daemon", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("topology", ["1node"], indirect=True)
@pytest.mark.parametrize("delay", [0.001, 0.02, 0.1])
def test_rows_that_a_failed_rank_overwrites_in_mid_publish_do_not_count(team, delay):
    def prepare(me):
        group = me.join(Shape(2, 4, 2, 4096, 1500), on_failure=1, sms=1)
        me.dispatch = Dispatch(group, group.traffic(tokens=(1, 1500), empty=0), "daemon")
        group.wait()

    def leave(me):
        rows = me.dispatch.run().inputs["rows"]
        me.device.fill(rows.address, POISON, rows.bytes)  # It runs as soon as the call has failed.
        time.sleep(delay)
        me.group.leave()

    def collect(me):
        me.dispatch.run()
        me.group.wait()
        if me.device.read([(me.dispatch.output.source_counts + 4, 4)])[0].any():
            me.dispatch.verify()

    ranks = team(2)
    ranks.run(prepare)
    ranks.only(1).run(leave)
    ranks.only(0).run(collect)

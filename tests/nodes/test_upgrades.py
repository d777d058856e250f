"""A daemon that is stopped is waited for, and one that is frozen outlasts no timeout."""

import random
import signal
import time

import pytest

from harness.nodes import CPU, round_fails
from harness.pool import until
from harness.rank import fails
from harness.reference import Shape
from harness.restarts import steps, until_it_advances
from harness.survivor import Survivor
from harness.targets import LONG


def test_on_default_flags_groups_and_joins_outlast_the_grace_period_after_a_stop(pool):
    def body(me):
        assert me.survivor.round(1) == [[]] * 3

    cluster = pool.daemon(nodes=2)
    failing = pool.team(CPU, 2, cluster).join(Shape(2))
    masking, late = (pool.team(CPU, 2, cluster) for _ in range(2))
    masking.run(lambda me: setattr(me, "survivor", Survivor(me, 2)))
    cluster[0].end(signal.SIGTERM)
    waiting = [
        failing.start(lambda me: me.group.round() and None),
        masking.start(body),
        late.start(lambda me: me.join(Shape(2)).round() and None),
    ]
    time.sleep(12)
    assert not any(pending.done() for pending in waiting)
    cluster[0].begin()
    for pending in waiting:
        pending.result()


def test_the_wait_for_a_successor_ends_with_the_restart_period(pool):
    def join_fails(me):
        with fails("no_daemon"):
            me.join(Shape(1))

    cluster = pool.daemon("--grace-period", "1s", "--restart-period", "2s", nodes=2)
    ranks, late = pool.team(CPU, 2, cluster).join(Shape(2)), pool.team(CPU, 1, cluster)
    cluster[0].end(signal.SIGTERM)
    waiting = [
        ranks.only(0).start(round_fails("took the group over", status="daemon_lost")),
        ranks.only(1).start(round_fails("node-0", "was stopped")),
        late.start(join_fails),
    ]
    for pending in waiting:
        pending.result()


def test_a_join_that_is_under_way_goes_on_with_the_successor(pool):
    ranks = pool.team(CPU, 2, pool.daemon())
    first = ranks.only(0).start(lambda me: me.join(Shape(2)) and None)
    ranks.until_waiting_for(1)
    ranks.daemon[0].replace(signal.SIGTERM)
    ranks.only(1).join(Shape(2))
    first.result()
    ranks.round()


def test_the_library_enforces_its_timeouts_while_the_daemon_is_frozen(pool):
    def join_fails(me):
        with fails("timeout", "frozen"):
            me.join(Shape(1), join_timeout_ms=200)

    cluster = pool.daemon()
    running, late = (
        pool.team(CPU, 1, cluster).join(Shape(1), timeout_ms=200),
        pool.team(CPU, 1, cluster),
    )
    cluster[0].signal(signal.SIGSTOP)
    waiting = running.start(round_fails("frozen", status="timeout")), late.start(join_fails)
    for pending in waiting:
        pending.result()


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("policy", ["fail", "mask"])
def test_replacements_at_any_moment_of_a_takeover_cost_no_rank(pool, tmp_path, policy):
    def body(me):
        for step in steps(me, tmp_path):
            assert me.survivor.round(step % 32) == [[]] * 3

    cluster = pool.daemon(nodes=2)
    ranks = pool.team(CPU, 4, cluster)
    ranks.run(lambda me: setattr(me, "survivor", Survivor(me, 4, on_failure=policy)))
    looping, dice = ranks.start(body), random.Random(policy)
    for _ in range(250 if LONG else 8):
        for _ in range(4):
            victim = dice.choice(cluster.daemons)
            victim.replace(dice.choice([signal.SIGTERM, signal.SIGKILL]))
            time.sleep(dice.uniform(0, dice.choice([0.003, 0.015, 0.05])))
        until(lambda: looping.done() or ranks.statuses(), "the ranks are back")
        assert not looping.done(), looping.result()
        until_it_advances(ranks)
    (tmp_path / "stop").touch()
    looping.result()

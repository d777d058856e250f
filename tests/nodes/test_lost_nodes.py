"""A node is lost when its daemon is silent or says that it stops, and never for being slow."""

import signal
import time

import pytest

from harness.nodes import CPU, GRACE_SECONDS, SHORT_GRACE, round_fails
from harness.pool import until
from harness.rank import fails
from harness.reference import Shape

LONG_GRACE = ("--grace-period", "10m")


def test_a_paused_daemon_is_given_up_after_the_grace_period_and_told_so(pool):
    cluster = pool.daemon(*SHORT_GRACE, nodes=2)
    ranks = pool.team(CPU, 4, cluster).join()
    ranks.round()
    began = time.monotonic()
    cluster[1].signal(signal.SIGSTOP)
    lost = round_fails("ranks 2, 3", "node-1", cluster.addresses[1], "silent for 3 s")
    ranks.only(0, 1).run(lost)
    # Its silence began with its last heartbeat, a little before the signal.
    assert time.monotonic() - began > GRACE_SECONDS / 2

    cluster[1].signal(signal.SIGCONT)
    until(lambda: cluster[1].status()["groups"][0]["state"] == "ended", "node 1 is told")
    ranks.only(2, 3).run(lost)
    ranks.join().round()


def test_a_short_pause_of_a_daemon_ends_nothing(pool):
    cluster = pool.daemon(*LONG_GRACE, nodes=2)
    ranks = pool.team(CPU, 4, cluster).join()
    cluster[1].signal(signal.SIGSTOP)
    waiting = ranks.start(lambda me: me.group.round())
    time.sleep(1.5)
    assert not waiting.done()
    cluster[1].signal(signal.SIGCONT)
    waiting.result()


def test_a_killed_daemon_is_waited_for_and_its_successor_serves_new_groups(pool):
    cluster = pool.daemon(*LONG_GRACE, nodes=2)
    old = pool.team(CPU, 2, cluster).join(Shape(2))
    old.round()
    cluster[1].kill()
    waiting = old.only(0).start(lambda me: me.group.round())
    (peer,) = until(lambda: cluster[0].peers("unreachable"), "its calls fail")
    assert (peer["node"], peer["address"]) == ("node-1", cluster.addresses[1])

    cluster.restart(1)
    pool.team(CPU, 4, cluster).join().round()
    until(
        lambda: sorted(p["state"] for p in cluster[0].status()["peers"]) == ["live", "unreachable"],
        "only the successor shows as live",
    )
    assert not waiting.done()
    old.workers[0].kill()
    old.workers[1].kill()


def test_a_daemon_that_stops_and_has_no_successor_is_named_as_that(pool):
    cluster = pool.daemon(*SHORT_GRACE, nodes=3)
    ranks = pool.team(CPU, 3, cluster).join(Shape(3))
    ranks.round()
    waiting = ranks.only(0, 1).start(round_fails("rank 2", "node-2", "was stopped"))
    ranks.until_waiting_for(2)
    cluster[2].stop()
    waiting.result()
    ranks.only(2).run(round_fails(status="daemon_lost"))

    cluster.restart(2)
    pool.team(CPU, 3, cluster).join(Shape(3)).round()


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_ranks_of_a_node_that_goes_while_others_are_missing_can_join_elsewhere(pool, ending):
    def doomed(me):
        with fails(("daemon_lost", "no_daemon")):
            me.join(Shape(3))

    cluster = pool.daemon(*LONG_GRACE, nodes=3)
    ranks = pool.team(CPU, 4, cluster).place(0, 2, 0, 1)
    first = ranks.only(0).start(lambda me: me.join(Shape(3)).round())
    gone = ranks.only(1).start(doomed)
    until(lambda: cluster[2].status()["groups"], "rank 1 has come")
    ranks.until_waiting_for(2)
    getattr(cluster[2], ending)()
    gone.result()
    replacement = ranks.only(3).start(lambda me: me.join(Shape(3), rank=1).round())
    ranks.only(2).join(Shape(3)).round()
    first.result()
    replacement.result()


def test_a_slow_rank_is_waited_for_past_the_grace_period_and_named_everywhere(pool):
    ranks = pool.team(CPU, 4, pool.daemon(*SHORT_GRACE, nodes=3)).join()
    ranks.workers[2].signal(signal.SIGSTOP)
    waiting = ranks.without(2).start(lambda me: me.group.round())
    ranks.until_waiting_for(2)
    time.sleep(2.2 * GRACE_SECONDS)
    assert [(s["state"], s["waiting_for"]) for s in ranks.statuses()] == [("running", [2])] * 3
    ranks.workers[2].signal(signal.SIGCONT)
    ranks.only(2).round()
    waiting.result()

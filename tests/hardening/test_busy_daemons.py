"""Every thread of the daemon at work at once. scripts/test-threads runs this under TSan."""

import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hardening_tools import RawClient, join_body

from expertd._native import Timing, check, lib
from harness.collectives import AllReduce, Exchange, barrier, ring
from harness.messages import ERROR, JOIN, message
from harness.metrics import metrics_text
from harness.nodes import CPU, round_fails
from harness.pool import TIMEOUT, until, until_met
from harness.reference import Shape

SHAPE = Shape(3, hidden=1024)  # Its parcels take several chunks.
PAST_THE_RING = 1100  # Of records, across nodes.


@contextlib.contextmanager
def questioned(cluster):
    """Asks each daemon everything, over and over, until the block ends."""
    over = threading.Event()
    commands = ["status", "stats --records 64", "diagnose", "events --once", "health"]

    def ask(daemon):
        for command in commands:
            done = daemon.ctl(*command.split(), "--json", "--timeout", 25)
            assert done.returncode == 0, f"{command}: {done.stderr}\n{cluster.log(6000)}"
        assert "expertd_" in metrics_text(daemon, timeout=25)

    def keep_asking(daemon):
        ask(daemon)
        while not over.is_set():
            ask(daemon)

    with ThreadPoolExecutor(len(cluster.daemons)) as threads:
        askers = [threads.submit(keep_asking, daemon) for daemon in cluster.daemons]
        try:
            yield
        finally:
            over.set()
        for asker in askers:
            asker.result()


def come_and_go(me):
    for seed in range(3):
        group = me.join(SHAPE, name=f"{me.name}-{seed}")
        check(lib.xpd_mark(group.pointer, None, b"round"))
        group.round(seed, unfolded=seed == 1)
        check(lib.xpd_last_timing(group.pointer, Timing()))
        group.free(group.alloc(4096))
        AllReduce(group, 100_000).run().verify()
        Exchange(group, ring(SHAPE.ranks, 300_000)).run().verify()
        group.leave()


def meet_often(me):
    for _ in range(PAST_THE_RING):
        check(lib.xpd_mark(me.group.pointer, None, b"barrier"))
        barrier(me.group)


@pytest.mark.parametrize("nodes", [1, 2])
def test_groups_run_stall_and_fail_while_the_daemons_are_questioned(pool, nodes):
    cluster = pool.daemon("--metrics-listen", "127.0.0.1:0", "--stall-after", "50ms", nodes=nodes)
    passing, steady = pool.team(CPU, SHAPE.ranks, cluster), pool.team(CPU, 2, cluster)
    with questioned(cluster):
        steady.join(Shape(2))
        running = passing.start(come_and_go), steady.start(meet_often)
        if nodes > 1:
            probe = cluster[0].ctl("probe", "--messages", 20, "--timeout", 25)
            assert probe.returncode == 0, probe.stdout + probe.stderr
        for pending in running:
            pending.result(120)
        waiting = steady.only(0).start(round_fails("rank 1"))
        steady.until_waiting_for(1)
        steady.workers[1].kill()
        waiting.result()


def test_records_are_read_while_parcels_go_round_their_ring(pool):
    """With no marks and no questions, no lock orders the shippers after the records' readers."""

    def body(me):
        for _ in range(3 * PAST_THE_RING):
            barrier(me.group)

    ranks = pool.team(CPU, 4, pool.daemon(nodes=2)).join()
    ranks.run(body, timeout=120)
    assert ranks.status()["epoch"] == 3 * PAST_THE_RING


def test_a_daemon_that_has_begun_to_stop_seats_nobody(pool):
    """It could not hand that rank's group on, so its peers would see the group fail."""
    cluster = until_met(pool.daemon(nodes=2))
    with RawClient(cluster[0]) as client:
        cluster[0].status()  # By now it has accepted the connection.
        cluster[1].signal(signal.SIGSTOP)  # So that its farewell takes a while.
        cluster[0].signal(signal.SIGTERM)
        until(lambda: not os.path.exists(cluster[0].socket), "it is stopping")
        time.sleep(0.1)
        with contextlib.suppress(BrokenPipeError):
            client.sendall(message(JOIN, join_body("late")))
        cluster[0].process.wait(TIMEOUT)
        assert (client.hear() or [ERROR])[0] == ERROR

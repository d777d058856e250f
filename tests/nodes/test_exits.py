"""A process that ends with no goodbye is a failure only if an operation then lacks it."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness.daemon import PATIENTLY
from harness.happenings import past_events, until_logged
from harness.metrics import metrics_text
from harness.nodes import CPU
from harness.pool import TIMEOUT, until
from harness.rank import fails
from harness.survivor import Survivor

ALARMS = "group_failed", "rank_masked"
policies = pytest.mark.parametrize("policy", ["fail", "mask"])
placements = pytest.mark.parametrize("nodes", [(0, 0, 0), (0, 1, 1), (0, 1, 2)], ids=str)


def start(pool, nodes, policy):
    cluster = pool.daemon("--metrics-listen", "127.0.0.1:0", nodes=max(nodes) + 1)
    ranks = pool.team(CPU, len(nodes), cluster, fresh=True).place(*nodes).until_linked()

    def work(me):
        me.joined = Survivor(me, len(nodes), on_failure=policy).group
        me.joined.barrier()

    ranks.run(work)
    return cluster, ranks


def end(ranks, rank, how="kill"):
    worker = ranks.workers[rank]
    if how == "exit":
        ranks.only(rank).start(lambda me: os._exit(0))
    else:
        worker.signal({"kill": signal.SIGKILL, "term": signal.SIGTERM}[how])
    worker.process.wait(TIMEOUT)
    worker.killed = True


def until_all_know(ranks, rank):
    def know():
        return all(s["state"] == "ended" or rank in s["masked"] for s in ranks.statuses())

    until(know, f"the daemons know of rank {rank}'s exit")


def alarms(daemon):
    return [event["kind"] for event in past_events(daemon) if event["kind"] in ALARMS]


def counted(daemon, kind):
    (line,) = [line for line in metrics_text(daemon).splitlines() if f'kind="{kind}"' in line]
    return float(line.split()[-1])


def findings(daemon):
    result = daemon.ctl("diagnose", "--json", "--threshold", "60s", *PATIENTLY)
    return [(each["kind"], each.get("rank")) for each in json.loads(result.stdout)["findings"]]


def miss(rank):
    def call(me):
        with fails("rank_lost", f"rank {rank}", "died"):
            me.joined.barrier()

    return call


@policies
@placements
@pytest.mark.parametrize("spaced", [False, True], ids=["together", "one_by_one"])
def test_a_group_whose_processes_all_end_idle_has_ended_not_failed(pool, nodes, policy, spaced):
    cluster, ranks = start(pool, nodes, policy)
    for rank, how in [(1, "term"), (0, "exit"), (2, "kill")]:
        end(ranks, rank, how)
        if spaced:
            until_all_know(ranks, rank)
    until(lambda: not ranks.statuses(), "the group has gone")
    for daemon in cluster.daemons:
        assert [counted(daemon, kind) for kind in (*ALARMS, "group_ended")] == [0, 0, 1]
        assert findings(daemon) == []
    for daemon in cluster.daemons:
        daemon.end(signal.SIGTERM)  # It would write any file that is pending.
        assert "exited with nothing in flight" in daemon.log() and "died" not in daemon.log()
        assert not Path(daemon.socket + ".records").exists()


def test_a_program_need_not_close_its_group(daemon):
    shape = "rank=0, ranks=1, experts=2, top_k=1, hidden=16, max_tokens=1"
    program = f"import expertd; g = expertd.join('g', socket={daemon.socket!r}, {shape})"
    subprocess.run([sys.executable, "-c", program + "; g.barrier()"], check=True, timeout=TIMEOUT)
    until_logged(daemon, 'rank 0 of group "g" exited with nothing in flight')
    assert alarms(daemon) == []


@policies
def test_a_node_may_stop_once_its_ranks_have_ended(pool, policy):
    cluster, ranks = start(pool, (0, 1), policy)
    end(ranks, 0)
    until_all_know(ranks, 0)
    cluster[0].stop()
    until_logged(cluster[1], "was stopped")
    ranks.only(1).run(lambda me: me.joined.close())
    until(lambda: not ranks.statuses(), "the group has gone")
    assert alarms(cluster[1]) == []


@placements
def test_a_call_after_a_peer_has_exited_is_a_failure(pool, nodes):
    cluster, ranks = start(pool, nodes, "fail")
    end(ranks, 0)
    until_all_know(ranks, 0)
    assert not any(map(alarms, cluster.daemons))
    ranks.only(2).run(miss(0))
    for daemon in {cluster[node] for node in nodes[1:]}:
        until_logged(daemon, '" are in /')
        assert alarms(daemon) == ["group_failed"] and counted(daemon, "group_failed") == 1
        assert f'rank 0 of group "{ranks.name}" died' in daemon.log()
    for daemon in cluster.daemons:
        assert findings(daemon) == [("rank_lost", 0)]


@placements
def test_an_exit_that_a_rank_waits_for_is_a_failure_from_the_start(pool, nodes):
    cluster, ranks = start(pool, nodes, "fail")
    waiting = ranks.without(0).start(miss(0))
    ranks.until_waiting_for(0)
    end(ranks, 0)
    waiting.result()
    for daemon in cluster.daemons:
        until(lambda daemon=daemon: alarms(daemon), "the failure is an event")
        assert alarms(daemon) == ["group_failed"] and "nothing in flight" not in daemon.log()


def test_ranks_that_end_in_different_operations_have_failed(pool):
    cluster, ranks = start(pool, (0, 0), "fail")
    ranks.only(0).start(lambda me: me.joined.barrier())
    ranks.until_waiting_for(1)
    for rank in range(2):
        end(ranks, rank)
        until_all_know(ranks, rank)
    until(lambda: not ranks.statuses(), "the group has gone")
    assert alarms(cluster[0]) == ["group_failed"]


@placements
@pytest.mark.parametrize("how", ["call", "readmit", "restart"])
def test_going_on_without_a_rank_that_has_exited_is_reported(pool, nodes, how):
    cluster, ranks = start(pool, nodes, "mask")
    daemon, survivors = cluster[nodes[2]], ranks.without(0)
    end(ranks, 0)
    until_all_know(ranks, 0)
    assert not any(map(alarms, cluster.daemons))
    if how == "restart":
        daemon.replace(signal.SIGTERM)
        until_logged(daemon, "is taken over")
    survivors.run(
        lambda me: me.joined.readmit(absent=[0]) if how == "readmit" else me.joined.barrier()
    )
    until_logged(daemon, f'rank 0 of group "{ranks.name}" is gone; the others go on')
    survivors.run(lambda me: me.joined.barrier())
    assert alarms(daemon) == ["rank_masked"]

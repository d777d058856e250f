"""diagnose on real ranks and daemons. Delays dwarf the noise of a loaded machine."""

import dataclasses
import signal
import time

import numpy as np
import pytest

from diagnosis import runs
from diagnosis.runs import diagnose, is_right, perform, start_team, until_found
from harness.happenings import until_logged
from harness.network import private_network
from harness.pool import until
from harness.rank import fails
from harness.targets import takes_the_cores

WIDE = ("--threshold", "40ms")
SOON = ("--stall-after", "200ms")


def kinds(findings):
    return [(finding["kind"], finding.get("cause"), finding.get("rank")) for finding in findings]


@pytest.mark.parametrize("seed", [0, 5, 10, 11, 20, 21])
@takes_the_cores
def test_a_seeded_run_is_diagnosed(pool, seed):
    run = runs.draw(seed)
    run = dataclasses.replace(run, rounds=4 if run.link else 8, every=1, tokens=1, delay=0.2)
    findings = perform(pool, run, *WIDE)
    assert is_right(run, findings), (run, findings)


def test_a_daemon_without_groups_has_no_findings(daemon):
    assert diagnose(daemon) == {"findings": [], "groups": [], "pools": [], "missing": []}
    assert daemon.ctl("diagnose").stdout == "No findings, and no groups.\n"


@takes_the_cores
def test_a_late_rank_is_found_in_marked_calls(pool):
    cluster = pool.daemon(nodes=2)
    team = start_team(pool, cluster, [0, 1, 1])

    def call(me):
        """Another group's barrier stands in for a foreign collective."""
        with runs.join(me, 3, name="foreign") as foreign:
            for _ in range(6):
                time.sleep(0.2 * (me.rank == 1))
                with me.joined.mark("nccl"):
                    foreign.barrier()

    team.run(call)
    (finding,) = diagnose(cluster[0], "--group", team.name, *WIDE)["findings"]
    assert (finding["kind"], finding["rank"], finding["mark"]) == ("late_rank", 1, "nccl")
    team.run(runs.leave)


def test_a_hot_expert_is_found_and_a_leave_is_not(pool):
    cluster = pool.daemon(nodes=2)
    team = start_team(pool, cluster, [0, 1], tokens=64)

    def dispatch(me):
        ids = np.full((64, runs.TOP_K), -1)
        ids[:, 0], ids[:, 1] = 6, np.arange(64) % 6
        for _ in range(300):
            me.joined.dispatch(np.zeros((64, 64), np.float32), ids)

    team.run(dispatch)
    team.run(runs.leave)
    (finding,) = until_found(cluster[0], "hot_expert", "--threshold", "10s")
    assert (finding["expert"], finding["rank"], finding["rows"]) == (6, 1, 128)


def test_a_killed_rank_is_named(pool):
    cluster = pool.daemon(nodes=2)
    team = start_team(pool, cluster, [0, 1, 1])
    team.workers[2].kill()

    def miss_it(me):
        with fails("rank_lost", "rank 2"):
            me.joined.barrier()

    team.without(2).run(miss_it)
    assert kinds(until_found(cluster[0], "rank_lost")) == [("rank_lost", None, 2)]
    team.without(2).run(runs.leave)


def test_ranks_in_different_operations_are_out_of_step(pool):
    cluster = pool.daemon(nodes=2)
    team = start_team(pool, cluster, [0, 1])

    def disagree(me):
        with fails("mismatch"):
            me.joined.barrier() if me.rank else me.joined.all_reduce(np.ones(4, np.float32))
        me.joined.close()

    team.run(disagree)
    (finding,) = until(lambda: diagnose(cluster[0])["findings"], "the group has ended")
    assert finding["kind"] == "out_of_step" and "barrier" in finding["evidence"][0]


def test_a_rank_in_a_marked_call_while_the_others_are_in_ours_is_out_of_step(pool):
    cluster = pool.daemon(*SOON, nodes=2)
    team = start_team(pool, cluster, [0, 1, 1])

    def enter(me):
        me.span = me.joined.mark("nccl")
        me.span.__enter__()

    others = team.without(1).start(lambda me: me.joined.barrier())
    team.only(1).run(enter)
    assert until_found(cluster[0], "out_of_step")[0]["ranks"] == [1]
    team.only(1).run(lambda me: (me.span.__exit__(None, None, None), me.joined.barrier()))
    others.result()
    team.run(runs.leave)


def test_a_frozen_daemon_is_named_and_no_rank(pool):
    cluster = pool.daemon(*SOON, "--grace-period", 120, nodes=2)
    team = start_team(pool, cluster, [0, 1])
    cluster[1].signal(signal.SIGSTOP)
    pending = team.start(lambda me: me.joined.barrier())
    until_logged(cluster[0], "is stalled")
    diagnosis = diagnose(cluster[0], "--timeout", 4)
    cluster[1].signal(signal.SIGCONT)
    assert kinds(diagnosis["findings"]) == [("stall", "no_reply", None)]
    assert [node["node"] for node in diagnosis["missing"]] == ["node-1"]
    pending.result()
    team.run(runs.leave)


def test_a_cut_link_is_named_and_no_rank(pool):
    with private_network(2) as network:
        cluster = pool.daemon(*SOON, "--grace-period", 120, nodes=2, network=network)
        team = start_team(pool, cluster, [0, 1])
        team.run(lambda me: me.joined.barrier())
        network.cut_all_but_grpc(1)
        pending = team.start(lambda me: me.joined.barrier())
        for daemon in cluster.daemons:
            until_logged(daemon, "is stalled")
        findings = diagnose(cluster[0])["findings"]
        network.heal(1)
        pending.result()
        team.run(runs.leave)
        assert kinds(findings) == [("stall", "not_landed", None)]

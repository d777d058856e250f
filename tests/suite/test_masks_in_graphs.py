"""A captured graph goes on through masks, readmits and restarts."""

import signal

import numpy as np
import pytest
from test_masks import joined, readmit, rounds_lack

from harness.gpu import SHARING
from harness.rank import fails
from harness.restarts import PATIENT, steps, until_it_advances
from harness.survivor import EXPERTS, Replayer
from harness.targets import gpu_only

pytestmark = [
    gpu_only,
    pytest.mark.host_path,
    pytest.mark.usefixtures("may_kill"),
    pytest.mark.skipif(SHARING == "emulated", reason="torch cannot use the emulator"),
]


def replays_through(ranks, folder, fault):
    """Returns what each rank's last round lacked. `fault` gives the ranks that it leaves."""
    folder.mkdir()
    ranks.start(lambda me: [me.survivor.round(step) for step in steps(me, folder)][-1])
    until_it_advances(ranks, 10)
    left = fault() or ranks
    until_it_advances(left, 10)
    (folder / "stop").touch()
    return left.pending().result(90)


def test_a_graph_replays_through_a_death_a_readmit_and_a_restart(pool, team, tmp_path):
    def kill_rank():
        ranks.workers[1].kill()
        return ranks.without(1)

    def kill_daemon():
        cluster[0].replace(signal.SIGKILL)

    cluster, placement = pool.daemon(*PATIENT), np.arange(EXPERTS) % 3
    ranks = joined(team(3, cluster), kind=Replayer, placement=placement)
    assert replays_through(ranks, tmp_path / "death", kill_rank) == [[[1]] * 3] * 2
    assert replays_through(ranks.without(1), tmp_path / "vacant", kill_daemon) == [[[1]] * 3] * 2
    # Across nodes it comes back on the other, so that vranks, strides and mirrors all change.
    newcomer = pool.replace(ranks, 1, ranks.sockets[2])
    readmit(ranks, newcomer, Replayer, placement=placement[::-1].copy())
    assert replays_through(ranks, tmp_path / "whole", kill_daemon) == [[[]] * 3] * 3


def test_a_graph_takes_fewer_experts_but_fails_with_more(team):
    def outgrown(me):
        me.survivor.graph.replay()  # No call follows that could tell the daemon.

    def told(me):
        with fails("mismatch", "6 local experts", "given it 9", "capture"):
            me.survivor.group.wait()

    ranks = joined(team(2), kind=Replayer, placement=np.arange(EXPERTS) % 2)
    rounds_lack(ranks)
    ranks.run(lambda me: me.survivor.readmit(np.int64(np.arange(EXPERTS) % 4 > 0)))
    ranks.only(1).run(outgrown)
    rounds_lack(ranks.only(0), 1)
    ranks.only(1).run(told)

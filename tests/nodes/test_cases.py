"""Failures that users of similar libraries have met between nodes."""

import subprocess
import time

import pytest

from harness.build import preload
from harness.cluster import UCX
from harness.daemon import Daemon
from harness.nodes import CPU, GRACE_SECONDS, SHORT_GRACE
from harness.pool import until
from harness.rank import fails
from harness.reference import Shape

GIDS = "mlx5_0 gids=x,x,x,x,x,x,v1/192.0.2.1,v2/192.0.2.1"
# In a user namespace, even root cannot exceed the limit.
LITTLE_LOCKED_MEMORY = ("unshare", "--map-root-user", "sh", "-c", 'ulimit -l 64 && exec "$@"', "sh")


def failed_start(*flags, prefix=()):
    """The log of a daemon that is told to use the mock NIC."""
    flags = "--peers", "127.0.0.1", "--net-devices", "mlx5_0", *flags
    with pytest.raises(RuntimeError, match="expertd: ") as error:
        Daemon(*flags, env=preload("verbs", MOCK_VERBS=GIDS), prefix=prefix).stop()
    return str(error.value)


@pytest.fixture
def little_locked_memory():
    try:
        subprocess.run([*LITTLE_LOCKED_MEMORY, "true"], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("namespaces are not permitted here")
    return LITTLE_LOCKED_MEMORY


@pytest.mark.usefixtures("each_transport")
def test_a_daemon_is_killed_in_the_middle_of_transfers(pool):
    cluster = pool.daemon(*SHORT_GRACE, nodes=2)
    ranks = pool.team(CPU, 4, cluster).join(Shape(hidden=7168))

    def loop(me):
        dispatch, combine = me.group.prepare(me.group.traffic(tokens=128), memory="daemon")
        words = ("ranks 2, 3", "node-1") if me.rank < 2 else ()
        with fails("rank_lost" if me.rank < 2 else "daemon_lost", *words):
            while True:
                dispatch.run()
                combine.run()
                dispatch.release()

    looping = ranks.start(loop)
    until(lambda: int(ranks.status()["epoch"]) > 6, "rounds are running")
    began = time.monotonic()
    cluster[1].kill()
    looping.result()
    assert time.monotonic() - began > GRACE_SECONDS / 2
    assert cluster[0].ctl("health").stdout == "SERVING\n"
    pool.team(CPU, 2, cluster).place(0, 0).join(Shape(2)).round()


@pytest.mark.parametrize("each", [2, 1])
def test_three_daemons(pool, each):
    ranks = pool.team(CPU, 3 * each, pool.daemon(nodes=3)).join(Shape(3 * each, 24))
    ranks.round()
    ranks.run(lambda me: me.group.round(1, unfolded=True))
    assert [len(status["members"]) for status in ranks.statuses()] == [each] * 3


def test_the_roce_v2_gid_is_chosen_and_logged():
    log = failed_start()
    assert "RDMA port mlx5_0:1: active" in log and "GID index 7" in log
    # UCX cannot drive the mock, if a user's limit lets it come to that.
    assert "cannot use mlx5_0:1 for RDMA" in log or "locked-memory limit" in log


def test_an_unreadable_gid_index_fails_at_the_start():
    assert "expertd: GID index 3 of mlx5_0:1" in failed_start("--gid-index", 3)


@pytest.mark.parametrize("which", [1, 4])
def test_a_failed_registration_fails_every_rank_and_the_next_group_works(pool, which):
    def body(me):
        with fails("no_memory", "node-1", "bytes of host memory"):
            me.join()

    env = preload("fail_registration", FAIL_REGISTRATION=str(which))
    ranks = pool.team(CPU, 4, pool.daemon(*UCX, nodes=2, each={1: {"env": env}}))
    ranks.run(body)
    until(lambda: not any(ranks.daemon.groups()), "the group is gone")
    ranks.join().round()


def test_tcp_needs_no_locked_memory(pool, little_locked_memory):
    cluster = pool.daemon(nodes=2, prefix=little_locked_memory)
    ranks = pool.team(CPU, 4, cluster).join(Shape(hidden=7168))
    ranks.round()
    assert int(cluster[0].status()["locked_memory_limit"]) == 65536


def test_rdma_states_the_limit_and_the_bytes_needed(little_locked_memory):
    log = failed_start(prefix=little_locked_memory)
    assert "limit is 65536 bytes" in log and f"needs {128 << 20} bytes" in log

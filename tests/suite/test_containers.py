"""Ranks and daemons that share nothing but the socket's directory."""

import os
import shutil
import subprocess

import pytest

from harness.large import LargeRound
from harness.nodes import round_fails
from harness.reference import Shape

# A user namespace each also takes away the right to trace one another.
ISOLATED = ("unshare", "--map-root-user", "--pid", "--ipc", "--mount-proc", "--kill-child")
SMALL_SHM = (
    *("unshare", "--map-root-user", "--mount", "sh", "-c"),
    *('mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"),
)


def require(prefix):
    if not shutil.which("unshare"):
        pytest.skip("unshare is not installed")
    trial = subprocess.run([*prefix, "true"], capture_output=True, text=True, check=False)
    if trial.returncode:
        pytest.skip(f"namespaces are not permitted here: {trial.stderr.strip()}")


def test_separate_pid_and_ipc_namespaces(pool, team, may_kill):
    require(ISOLATED)
    ranks = team(3, pool.daemon(prefix=ISOLATED), prefix=ISOLATED).join(Shape(3))
    assert len(set(ranks.run(lambda me: os.getpid()))) == 1
    ranks.round()
    ranks.workers[2].kill()
    ranks.without(2).run(round_fails("rank 2"))


def test_a_small_dev_shm_does_not_limit_the_windows(pool, team):
    def body(me):
        shm = os.statvfs("/dev/shm")
        assert shm.f_blocks * shm.f_frsize == 64 << 20
        group = me.join(Shape(2, 4, 2, 7168, 4096, folded_only=1))
        LargeRound(group).verify(unfolded=False)

    require(SMALL_SHM)
    team(2, pool.daemon(prefix=SMALL_SHM), prefix=SMALL_SHM).run(body, timeout=90)

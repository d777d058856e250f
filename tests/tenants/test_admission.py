"""A group that is admitted has the memory to run."""

import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import expertd
from harness.daemon import Daemon
from harness.rank import fails

MIB = 1 << 20
SHAPE = dict(ranks=1, experts=8, top_k=8, hidden=4096, max_tokens=256, dtype="float32")


def join(daemon, name="moe", rank=0, **options):
    return expertd.join(name, rank=rank, socket=daemon.socket, **SHAPE | options)


def test_groups_that_together_outgrow_the_machine_are_refused(daemon):
    shape = dict(hidden=32768, depth=8)
    with pytest.raises(expertd.NoMemoryError) as refusal:
        join(daemon, max_tokens=65536, hidden=32768, depth=8, top_k=32)
    machine = int(re.search(r"(?:machine|cgroup) has (\d+)", str(refusal.value))[1])
    assert machine <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    tokens = int(0.6 * machine * 256 / expertd.group_bytes(**SHAPE | shape))
    with join(daemon, max_tokens=tokens, **shape), fails("no_memory", "host memory"):
        join(daemon, "second", max_tokens=tokens, **shape)
    join(daemon, "second", max_tokens=tokens, **shape).close()


def test_a_cgroup_s_limit_counts_for_groups_and_buffers():
    limit = 64 * MIB + expertd.group_bytes(**SHAPE) * 3 // 2
    script = f"""mount -t tmpfs none /sys/fs/cgroup && mkdir /sys/fs/cgroup/memory &&
        echo {limit} | tee /sys/fs/cgroup/memory.max >/sys/fs/cgroup/memory/memory.limit_in_bytes &&
        exec "$@" """
    prefix = "unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"
    if subprocess.run([*prefix, "true"], check=False).returncode:
        pytest.skip("a mount namespace cannot be made")
    with Daemon(prefix=prefix) as daemon, join(daemon) as group:
        with fails("no_memory", "cgroup", limit):
            join(daemon, "second")
        with fails("no_memory", "cgroup", limit):
            group.empty(limit // 2, "uint8")
        group.barrier()


def test_a_quota_that_admits_a_group_lets_it_run_its_largest_call():
    def run(rank):
        with join(daemon, rank=rank, **shape) as group:
            x, ids = np.ones((256, 4096), np.float32), np.zeros((256, 8), np.int32)
            batches = [group.dispatch(x, ids) for _ in range(3)]
            return [group.combine(batch.rows, batch).min() for batch in batches]

    shape = dict(ranks=2, folded_only=True)
    quota = 2 * expertd.group_bytes(**SHAPE | shape)
    with (
        Daemon("--tenants", f"name=default memory={quota}") as daemon,
        ThreadPoolExecutor(2) as threads,
    ):
        assert list(threads.map(run, range(2))) == [[8] * 3] * 2

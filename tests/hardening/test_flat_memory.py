"""The daemon's memory does not grow with the number of operations."""

import json

import pytest
from hardening_tools import descriptors, is_sanitized

from expertd._native import check, lib
from harness.collectives import AllReduce, Exchange, barrier, ring
from harness.daemon import PATIENTLY, memory_kib
from harness.nodes import CPU
from harness.pool import until
from harness.reference import Shape
from harness.targets import long

STEP = 5  # Operations.
WARM_UP = 5000  # Fills the rings of records and marks, and the histories.
SLACK_KIB = 192  # Less than a leak of 16 bytes for each rank's operation in the short test.


def prepare(me):
    group = me.group
    me.operations = (
        *group.prepare(memory="daemon"),
        AllReduce(group, 16, memory="daemon"),
        Exchange(group, ring(2, 64), memory="daemon"),
    )


def run(me, operations):
    dispatch = me.operations[0]
    for _ in range(operations // STEP):
        for operation in me.operations:
            check(lib.xpd_mark(me.group.pointer, None, b"step"))
            operation.run()
        check(lib.xpd_mark(me.group.pointer, None, None))
        barrier(me.group)
        dispatch.release()
    for operation in me.operations:
        operation.verify()


def holdings(daemon):
    """Not the pages of files, which come and go with the machine's needs."""
    own = "RssAnon", "RssShmem", "VmSwap"
    sizes = [kib for name, kib in memory_kib(daemon.pid).items() if name in own]
    if not sizes:
        pytest.skip("this kernel does not tell a process's own memory from its files")
    return sum(sizes), descriptors(daemon)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("operations", [20_000, pytest.param(1_000_000, marks=long)])
def test_memory_is_flat(pool, nodes, operations):
    cluster = pool.daemon(nodes=nodes)
    if is_sanitized(cluster[0]):
        pytest.skip("a sanitizer keeps what has been freed")
    ranks = pool.team(CPU, 2, cluster).join(Shape(2, max_tokens=8))
    ranks.run(prepare)
    ranks.run(lambda me: run(me, WARM_UP), timeout=300)
    before = [holdings(daemon) for daemon in cluster.daemons]
    ranks.run(lambda me: run(me, operations), timeout=1500)
    # A daemon has a file of sysfs open now and then, for its counters.
    for daemon, (_, files) in zip(cluster.daemons, before, strict=True):
        until(lambda d=daemon, f=files: descriptors(d) <= f, f"it has only {files} descriptors")
    after = [holdings(daemon) for daemon in cluster.daemons]
    print(f"KiB and descriptors of each daemon: {before}, then {after}")

    for (old_kib, _), (kib, _) in zip(before, after, strict=True):
        assert kib <= old_kib + SLACK_KIB, f"{before} became {after}"
    report = json.loads(cluster[0].ctl("stats", "--json", *PATIENTLY).stdout)
    epochs = [m["epoch"] for n in report["nodes"] for g in n["groups"] for m in g["members"]]
    assert epochs == [WARM_UP + operations] * 2
